"""One condensed-history step of one electron, and one photon's flight, as pure functions of uniform numbers.

Vectors are triples of scalars, so that `vmap` gives each coordinate its own array, which CPUs vectorise well.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.transport import argon

Vector = tuple[jax.Array, jax.Array, jax.Array]
Array = TypeVar("Array", jax.Array, np.ndarray)

# What a step emits, which is also where an electron comes from.
NOTHING, DELTA_RAY, BREMSSTRAHLUNG, FLUORESCENCE = range(4)

_LOWEST_KEV = 1.0  # The stopping power fails below this, with 0.1 um left to go.
_RANGE_SCALE_MM = 3.3  # Makes `rough_range_mm` right near 1 MeV. It sets the number of steps, never their length.


class Electron(NamedTuple):
    position_mm: Vector
    direction: Vector
    energy_keV: jax.Array  # Zero once it has stopped.
    stride_mm: jax.Array  # How much of `rough_range_mm` each step uses up.
    path_mm: jax.Array


class Deposit(NamedTuple):
    position_mm: Vector
    energy_keV: jax.Array
    length_mm: jax.Array


class Emission(NamedTuple):
    """A particle that sets off from the step's deposit."""

    kind: jax.Array
    energy_keV: jax.Array
    direction: Vector


class Draws(NamedTuple):
    """The independent numbers in (0, 1) that one step uses."""

    straggling: jax.Array
    process: jax.Array
    transfer: jax.Array
    hardest: jax.Array
    mott: jax.Array
    soft: jax.Array
    twist: jax.Array
    emission_polar: jax.Array
    hinge: jax.Array
    azimuth: jax.Array
    emission_azimuth: jax.Array
    shell: jax.Array


class _Loss(NamedTuple):
    middle_keV: jax.Array
    length_mm: jax.Array
    kind: jax.Array
    emitted_keV: jax.Array
    after_keV: jax.Array


class Angle(NamedTuple):
    cosine: jax.Array
    sine: jax.Array


class _Turn(NamedTuple):
    scatter: Angle
    azimuth: Angle
    recoil: Angle
    emission_azimuth: Angle


def rough_range_mm(energy_keV: Array) -> Array:
    """Returns the range if the stopping power went as 1/v^2, which has a closed inverse."""
    tau = energy_keV / argon.ELECTRON_MASS_KEV
    return _RANGE_SCALE_MM * tau * tau / (tau + 1)


def _energy_at_rough_range(range_mm: jax.Array) -> jax.Array:
    x = range_mm / _RANGE_SCALE_MM
    return argon.ELECTRON_MASS_KEV * (x + jnp.sqrt(x * (x + 4))) / 2


def _sine(cosine: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.maximum(1 - cosine * cosine, 0))


def half_turn_cosine(uniform: jax.Array) -> jax.Array:
    """Returns cos(pi u) to 2e-4 by Taylor's series; `jnp.cos` would stop XLA from vectorising the loop on a CPU."""
    x = math.pi * (0.5 - uniform)
    return x * (1 - x * x * (1 / 6 - x * x * (1 / 120 - x * x * (1 / 5040))))


def polar_angle(cosine: jax.Array) -> Angle:
    return Angle(cosine, _sine(cosine))


def _azimuth(uniform: jax.Array) -> Angle:
    cosine = half_turn_cosine(jnp.abs(2 * uniform - 1))
    return Angle(cosine, jnp.where(uniform < 0.5, 1, -1) * _sine(cosine))


def axes_across(direction: Vector, azimuth: Angle) -> Vector:
    """Returns the unit vector perpendicular to `direction` at this azimuth, in the basis of Duff et al. (2017)."""
    x, y, z = direction
    along = azimuth.cosine * x + azimuth.sine * y
    shrink = along / (1 + jnp.abs(z))
    return azimuth.cosine - x * shrink, azimuth.sine - y * shrink, jnp.where(z < 0, along, -along)


def combine(a: jax.Array | float, first: Vector, b: jax.Array | float, second: Vector) -> Vector:
    return a * first[0] + b * second[0], a * first[1] + b * second[1], a * first[2] + b * second[2]


def normalised(vector: Vector) -> Vector:
    x, y, z = vector
    norm = jnp.sqrt(x * x + y * y + z * z)
    return x / norm, y / norm, z / norm


def scattering_cosine(energy_keV: jax.Array, length_mm: jax.Array, draws: Draws) -> jax.Array:
    """Samples the net deflection over a step.

    The step's hardest single scatter is drawn exactly, from the Poisson process of screened Mott scattering, which
    gives the large-angle tail. All the softer ones are lumped into one deflection with their exact mean cosine.
    """
    screen = argon.screening(energy_keV)
    strength = argon.MOTT_FACTOR_BOUND * argon.rutherford_per_mm(energy_keV) * length_mm
    hardest_mu = jnp.clip(strength / (strength / (1 + screen) - jnp.log(draws.hardest)) - screen, 0, 1)
    is_real = draws.mott * argon.MOTT_FACTOR_BOUND < argon.mott_factor(energy_keV, hardest_mu)
    hard = jnp.where(is_real, 1 - 2 * hardest_mu, 1.0)
    mean_cosine = jnp.exp(-length_mm * argon.soft_transport_per_mm(energy_keV, hardest_mu))
    # A power law in (1 + cos) / 2 is a Gaussian at small angles and turns isotropic as the mean cosine vanishes.
    soft = 2 * jnp.exp(jnp.log(draws.soft) * (1 - mean_cosine) / (1 + mean_cosine)) - 1
    return hard * soft + _sine(hard) * _sine(soft) * half_turn_cosine(draws.twist)


def _emit(
    energy_keV: jax.Array, length_mm: jax.Array, xray_per_mm: jax.Array, draws: Draws
) -> tuple[jax.Array, jax.Array]:
    """Samples at most one emission, by thinning: its kind and the energy that it costs."""
    inverse_span = jnp.maximum(1 / argon.DELTA_THRESHOLD_KEV - 2 / energy_keV, 0)
    delta_keV = 1 / (1 / argon.DELTA_THRESHOLD_KEV - draws.transfer * inverse_span)
    moller = argon.moller_factor(energy_keV, jnp.minimum(delta_keV, energy_keV / 2))
    delta_per_mm = argon.landau_xi_keV_per_mm(energy_keV) * inverse_span * moller

    # The spectrum is (1 - k/E) dk/k, scaled to the radiative stopping power.
    log_span = jnp.log(energy_keV / argon.PHOTON_THRESHOLD_KEV)
    photon_keV = argon.PHOTON_THRESHOLD_KEV * jnp.exp(draws.transfer * log_span)
    photon_per_mm = (
        2 * argon.radiative_stopping_keV_per_mm(energy_keV) * log_span * (energy_keV - photon_keV) / energy_keV**2
    )

    drawn_per_mm = draws.process / length_mm
    chosen = [drawn_per_mm < total for total in itertools.accumulate([delta_per_mm, photon_per_mm, xray_per_mm])]
    kind = jnp.where(chosen[0], DELTA_RAY, jnp.where(chosen[1], BREMSSTRAHLUNG, chosen[2] * FLUORESCENCE))
    return kind, jnp.where(chosen[0], delta_keV, jnp.where(chosen[1], photon_keV, chosen[2] * argon.K_XRAY_KEV))


def _straggled_keV(mean_keV: jax.Array, energy_keV: jax.Array, length_mm: jax.Array, uniform: jax.Array) -> jax.Array:
    """Samples the sum of the soft collisions: a log-normal with Bohr's variance, so positive and skewed."""
    variance = (
        argon.landau_xi_keV_per_mm(energy_keV) * length_mm * jnp.minimum(argon.DELTA_THRESHOLD_KEV, energy_keV / 2)
    )
    log_variance = jnp.log(1 + variance / jnp.maximum(mean_keV, 1e-6) ** 2)
    return mean_keV * jnp.exp(jnp.sqrt(2 * log_variance) * jax.lax.erf_inv(2 * uniform - 1) - log_variance / 2)


def _slow_down(stride_mm: jax.Array, energy_keV: jax.Array, draws: Draws) -> tuple[jax.Array, _Loss]:
    """Takes one step in energy, with every rate evaluated at its middle."""
    left_mm = rough_range_mm(energy_keV) - stride_mm
    is_last = left_mm < 0.3 * stride_mm
    mean_loss_keV = energy_keV - _energy_at_rough_range(jnp.where(is_last, 0.0, left_mm))
    middle_keV = jnp.maximum(energy_keV - mean_loss_keV / 2, _LOWEST_KEV)
    xray_per_mm = argon.fluorescence_per_mm(middle_keV)
    stopping = argon.collision_stopping_keV_per_mm(middle_keV, argon.DELTA_THRESHOLD_KEV)
    length_mm = mean_loss_keV / (stopping - xray_per_mm * argon.K_XRAY_KEV)
    kind, emitted_keV = _emit(middle_keV, length_mm, xray_per_mm, draws)
    soft_keV = _straggled_keV(mean_loss_keV, middle_keV, length_mm, draws.straggling)
    after_keV = jnp.where(is_last, 0.0, jnp.maximum(energy_keV - emitted_keV - soft_keV, 0))
    return after_keV, _Loss(middle_keV, length_mm, kind, emitted_keV, after_keV)


def _two_body_cosine(energy_keV: jax.Array, share_keV: jax.Array) -> jax.Array:
    """Returns the cosine at which an electron leaves a collision with a free one, given its share of the energy."""
    two_masses_keV = 2 * argon.ELECTRON_MASS_KEV
    return jnp.sqrt(share_keV * (energy_keV + two_masses_keV) / (energy_keV * (share_keV + two_masses_keV)))


def _emission_angle(loss: _Loss, uniform: jax.Array) -> Angle:
    # A photon is isotropic: an X-ray in the laboratory, bremsstrahlung in the electron's frame.
    boost = (loss.kind == BREMSSTRAHLUNG) * jnp.sqrt(argon.beta_squared(loss.middle_keV))
    photon = (2 * uniform - 1 + boost) / (1 + boost * (2 * uniform - 1))
    return polar_angle(jnp.where(loss.kind == DELTA_RAY, _two_body_cosine(loss.middle_keV, loss.emitted_keV), photon))


def _turn(direction: Vector, turn: _Turn) -> tuple[Vector, tuple[Vector, Vector]]:
    """Scatters, then recoils from a delta ray. Also returns the direction after, and that of the recoil's opposite."""
    scattered = normalised(
        combine(turn.scatter.cosine, direction, turn.scatter.sine, axes_across(direction, turn.azimuth))
    )
    across = axes_across(scattered, turn.emission_azimuth)
    return combine(turn.recoil.cosine, scattered, -turn.recoil.sine, across), (scattered, across)


def take_steps(electron: Electron, draws: Draws) -> tuple[Electron, Deposit, Emission]:
    """Takes one step for each of `draws`, which are `[steps]`, as are the deposits and emissions.

    A step is two straight legs, with every deflection at a random hinge between them. The energy lost equals the
    deposit plus the emission, and a stopped electron stays put and leaves neither. Energy does not depend on direction,
    so each has a short loop of its own; XLA runs these several times faster than one long one.
    """
    energy_keV, loss = jax.lax.scan(functools.partial(_slow_down, electron.stride_mm), electron.energy_keV, draws)
    is_delta = loss.kind == DELTA_RAY
    turns = _Turn(
        polar_angle(scattering_cosine(loss.middle_keV, loss.length_mm, draws)),
        _azimuth(draws.azimuth),
        polar_angle(_two_body_cosine(loss.middle_keV, loss.middle_keV - is_delta * loss.emitted_keV)),
        _azimuth(draws.emission_azimuth),
    )

    def move(state: tuple[Vector, Vector, jax.Array], step: tuple[_Turn, jax.Array, jax.Array, jax.Array]) -> Any:
        (position_mm, before, before_keV), (turn, length_mm, hinge, after_keV) = state, step
        after, frame = _turn(before, turn)
        hinge_mm = combine(1.0, position_mm, hinge * length_mm, before)
        end_mm = combine(1.0, hinge_mm, (1 - hinge) * length_mm, after)
        centre_mm = combine(0.5, combine(hinge, position_mm, 1 - hinge, end_mm), 0.5, hinge_mm)
        return (end_mm, after, after_keV), (centre_mm, frame, before_keV - after_keV)

    start = electron.position_mm, electron.direction, electron.energy_keV
    (position_mm, direction, _), (centre_mm, (scattered, across), lost_keV) = jax.lax.scan(
        move, start, (turns, loss.length_mm, draws.hinge, loss.after_keV)
    )
    emitted_keV = loss.emitted_keV - is_delta * argon.binding_keV(draws.shell)
    angle = _emission_angle(loss, draws.emission_polar)
    return (
        Electron(position_mm, direction, energy_keV, electron.stride_mm, electron.path_mm + loss.length_mm.sum()),
        Deposit(centre_mm, lost_keV - emitted_keV, loss.length_mm),
        Emission(loss.kind, emitted_keV, combine(angle.cosine, scattered, angle.sine, across)),
    )


def absorb_photon(position_mm: jax.Array, direction: jax.Array, energy_keV: jax.Array, key: jax.Array) -> jax.Array:
    """Returns where a photon first interacts, `[3]`. It gives all its energy to one electron there."""
    return position_mm + direction * jax.random.exponential(key) / argon.photon_attenuation_per_mm(energy_keV)
