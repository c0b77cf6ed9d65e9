"""Multiple scattering and ionisation loss in modules, all taken as silicon (PDG review, "Passage of particles")."""

import dataclasses

import jax
import jax.numpy as jnp

from acts_nav_jax.vectors import Vec, choose

MUON_MASS_GEV = 0.1056583755
_ELECTRON_MASS_GEV = 0.51099895e-3
_RADIATION_LENGTH_MM = 93.70
_EXCITATION_GEV = 173e-9
_PLASMA_ENERGY_GEV = 31.05e-9
_BETHE_GEV_PER_MM = 0.307075e-3 * 0.49848 * 0.2329  # K Z/A times the density.
_STOPPED_GEV = 1e-4  # Kinetic energy.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Material:
    """What modules do to charged particles of unit charge."""

    key: jax.Array
    mass_gev: float = MUON_MASS_GEV
    thickness_mm: float | None = None  # Of every module, in place of the geometry's.
    scattering: bool = dataclasses.field(default=True, metadata={"static": True})
    energy_loss: bool = dataclasses.field(default=True, metadata={"static": True})


def scattering_angle(path_mm: jax.Array, momentum_gev: jax.Array, mass_gev: float) -> jax.Array:
    """Returns Highland's width of the angle in one plane."""
    beta2 = momentum_gev**2 / (momentum_gev**2 + mass_gev**2)
    lengths = jnp.maximum(path_mm / _RADIATION_LENGTH_MM, 1e-11)
    return 0.0136 / momentum_gev * jnp.sqrt(lengths / beta2) * (1 + 0.038 * jnp.log(lengths / beta2))


def energy_loss_gev(path_mm: jax.Array, momentum_gev: jax.Array, mass_gev: float) -> jax.Array:
    """Returns Bethe's mean loss, with the density effect in its high-energy form."""
    beta_gamma2 = (momentum_gev / mass_gev) ** 2
    beta2, ratio = beta_gamma2 / (1 + beta_gamma2), _ELECTRON_MASS_GEV / mass_gev
    head_on_gev = 2 * _ELECTRON_MASS_GEV * beta_gamma2
    max_transfer_gev = head_on_gev / (1 + 2 * jnp.sqrt(1 + beta_gamma2) * ratio + ratio**2)
    density = jnp.maximum(jnp.log(beta_gamma2 * (_PLASMA_ENERGY_GEV / _EXCITATION_GEV) ** 2) - 1, 0)
    logs = jnp.log(head_on_gev / _EXCITATION_GEV) + jnp.log(max_transfer_gev / _EXCITATION_GEV)
    return path_mm * _BETHE_GEV_PER_MM / beta2 * jnp.maximum((logs - density) / 2 - beta2, 1)


def interact(
    material: Material, direction: Vec, qop: jax.Array, *, path_mm: jax.Array, track: jax.Array, crossing: jax.Array
) -> tuple[Vec, jax.Array, jax.Array]:
    """Returns the direction and q/p after `path_mm` of silicon, and whether the particle stopped in it.

    The random numbers depend on the track's and the crossing's numbers alone, not on how tracks are batched.
    """
    affected = (qop != 0) & (path_mm > 0)
    momentum_gev = 1 / jnp.maximum(jnp.abs(qop), 1e-9)
    stopped = jnp.zeros_like(affected)
    if material.scattering:

        def draw(track: jax.Array, crossing: jax.Array) -> jax.Array:
            key = jax.random.fold_in(jax.random.fold_in(material.key, track), crossing)
            return jax.random.normal(key, (3,), jnp.float32)

        # Across the track, an isotropic Gaussian is two independent ones.
        kick = Vec.from_rows(jax.vmap(draw)(track, crossing)).cross(direction)
        kicked = direction + kick * scattering_angle(path_mm, momentum_gev, material.mass_gev)
        direction = choose(affected, kicked.unit(), direction)
    if material.energy_loss:
        kinetic_gev = momentum_gev**2 / (jnp.hypot(momentum_gev, material.mass_gev) + material.mass_gev)
        kinetic_gev -= energy_loss_gev(path_mm, momentum_gev, material.mass_gev)
        stopped = affected & (kinetic_gev < _STOPPED_GEV)
        slower_qop = jnp.sign(qop) * jax.lax.rsqrt(kinetic_gev * (kinetic_gev + 2 * material.mass_gev))
        qop = jnp.where(affected & ~stopped, slower_qop, qop)
    return direction, qop, stopped
