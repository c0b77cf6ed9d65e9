"""How many electrons reach the anode, and how far they spread. All of it is differentiable in the `Detector`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.detector import Detector
from gammatpc_jax.transport.argon import DENSITY_G_PER_CM3

_ENERGY_PER_ION_EV = 23.6  # The Birks and box parameters are quoted per ion pair, not per quantum.


class Deposits(NamedTuple):
    xyz_mm: jax.Array  # `[deposits, 3]`; z is the distance to the anode.
    edep_keV: jax.Array
    length_mm: jax.Array | None = None
    electrons: jax.Array | None = None  # If given, these stand in for the energy, and do not recombine.


class Clouds(NamedTuple):
    """Deposits as they reach the anode."""

    centre_voxels: jax.Array  # `[deposits, 3]`; voxel `i` spans `i` to `i + 1`.
    width_voxels: jax.Array  # `[deposits, 3]`
    electrons: jax.Array  # `[deposits]`, the mean number.
    variance_ratio: jax.Array  # `[deposits]`, the variance of that number over its mean.


def mobility_cm2_per_V_s(detector: Detector) -> jax.Array | float:
    """Li et al., arXiv:1508.07059, equation 21, with the coefficients that the GammaTPC group uses."""
    field = detector.field_V_per_cm / 1000
    above = 551.6 + 7953.7 * field + 4440.43 * field**1.5 + 4.29 * field**2.5
    below = 1 + 7953.7 / 551.6 * field + 43.63 * field**2 + 0.2053 * field**3
    return above / below * (detector.temperature_K / 89) ** -1.5


def drift_speed_mm_per_us(detector: Detector) -> jax.Array | float:
    """Returns the electrons' speed towards the anode."""
    return mobility_cm2_per_V_s(detector) * detector.field_V_per_cm * 1e-5


def longitudinal_diffusion_cm2_per_s(detector: Detector) -> jax.Array | float:
    """Li et al., equation 23: the mobility times the electrons' effective longitudinal energy."""
    field = detector.field_V_per_cm / 1000
    energy_eV = (0.0075 + 742.9 * field + 3269.6 * field**2) / (1 + 742.9 / 0.0075 * field + 31678.2 * field**2)
    return mobility_cm2_per_V_s(detector) * energy_eV * detector.temperature_K / 87


def variance_mm2_per_mm(detector: Detector) -> tuple[jax.Array | float, ...]:
    """Returns the variance that a millimetre of drift adds along x, y and z."""
    transverse, longitudinal = detector.transverse_diffusion_cm2_per_s, longitudinal_diffusion_cm2_per_s(detector)
    return tuple(
        2 * cm2_per_s * 1e-4 / drift_speed_mm_per_us(detector) for cm2_per_s in (transverse,) * 2 + (longitudinal,)
    )


def escape_probability(detector: Detector, edep_keV: jax.Array, length_mm: jax.Array | None) -> jax.Array | float:
    """Returns the share of quanta that are free electrons. The Birks and box parameters are those of larnd-sim."""
    if detector.recombination == "constant":
        return 1 - detector.recombination_fraction
    assert length_mm is not None
    stopping_MeV_per_cm = jnp.maximum(edep_keV / jnp.maximum(length_mm, 1e-6) / 100, 1e-3)
    crowding = stopping_MeV_per_cm / (DENSITY_G_PER_CM3 * detector.field_V_per_cm / 1000)
    if detector.recombination == "birks":
        per_ion = 0.800 / (1 + 0.0486 * crowding)
    else:
        per_ion = jnp.log(0.93 + 0.207 * crowding) / (0.207 * crowding)
    return jnp.clip(per_ion * detector.energy_per_quantum_eV / _ENERGY_PER_ION_EV, 0, 1)


def survival_probability(detector: Detector, drift_mm: jax.Array) -> jax.Array:
    """Returns the share of free electrons that arrive; none do from behind the anode."""
    drift_us = jnp.maximum(drift_mm, 0) / drift_speed_mm_per_us(detector)
    return jnp.where(drift_mm >= 0, jnp.exp(-drift_us / detector.lifetime_us), 0.0)


def drift_to_anode(detector: Detector, deposits: Deposits) -> Clouds:
    """Turns energy into quanta with Fano fluctuation, thins them by recombination and lifetime, and diffuses them."""
    drift_mm = deposits.xyz_mm[:, 2]
    kept = survival_probability(detector, drift_mm)
    if deposits.electrons is None:
        quanta, fano = deposits.edep_keV * 1000 / detector.energy_per_quantum_eV, detector.fano_factor
        kept *= escape_probability(detector, deposits.edep_keV, deposits.length_mm)
    else:
        quanta, fano = deposits.electrons, 0.0
    # The floor keeps the width, and its gradient, finite at the anode.
    width_mm = jnp.sqrt(jnp.maximum(drift_mm, 1e-6)[:, None] * jnp.array(variance_mm2_per_mm(detector)))
    return Clouds(
        deposits.xyz_mm / detector.pitch_mm, width_mm / detector.pitch_mm, quanta * kept, 1 - kept + fano * kept
    )


def nominal_energy_keV(detector: Detector, charge_e: np.ndarray, drift_mm: np.ndarray) -> np.ndarray:
    """Returns the energy that would give this charge with constant recombination and no threshold."""
    lifetimes = np.clip(drift_mm / (drift_speed_mm_per_us(detector) * detector.lifetime_us), 0, 10)
    return charge_e * np.exp(lifetimes) * detector.energy_per_quantum_eV / 1000 / (1 - detector.recombination_fraction)
