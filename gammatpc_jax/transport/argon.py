"""Closed-form cross sections of liquid argon. Energies are kinetic, in keV; rates are per mm of path."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

ELECTRON_MASS_KEV = 510.99895
DENSITY_G_PER_CM3 = 1.396
DELTA_THRESHOLD_KEV = 10.0  # Slower electrons travel under 3 um, and count as the parent's own energy loss.
PHOTON_THRESHOLD_KEV = 1.0
K_XRAY_KEV = 2.98  # The mean of the K lines.

_Z = 18
FINE_STRUCTURE = 1 / 137.036
_ELECTRON_RADIUS_MM = 2.81794e-12
ATOMS_PER_MM3 = DENSITY_G_PER_CM3 * 1e-3 / 39.948 * 6.02214e23
_MEAN_EXCITATION_KEV = 0.188
_K_FLUORESCENCE_YIELD = 0.120
K_BINDING_KEV, L_BINDING_KEV, M_BINDING_KEV = 3.206, 0.266, 0.0184  # Geometric means over 2, 8 and 8 electrons.
# Sternheimer's rule: resonances are the binding energies, scaled so that they give the mean excitation energy.
_K_RESONANCE_KEV = (
    K_BINDING_KEV * _MEAN_EXCITATION_KEV / (K_BINDING_KEV**2 * L_BINDING_KEV**8 * M_BINDING_KEV**8) ** (1 / _Z)
)
_THOMSON_PER_MM = 2 * math.pi * _ELECTRON_RADIUS_MM**2 * ATOMS_PER_MM3  # 2 pi r_e^2 n, common to all that follows.

# Photoabsorption in keV and cm^2/g, from xraylib 4.3, on both sides of the K edge.
_PHOTO_KEV = (1.0, 2.0, 3.2, 3.21, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 800.0)
_PHOTO_CM2_PER_G = (3181.0, 509.4, 141.1, 1269.0, 421.0, 62.32, 8.207, 0.4946, 0.0556, 0.0063, 0.00013)

# Radiative stopping power in keV and MeV cm^2/g, from NIST ESTAR. Over the total energy it is nearly flat, so a
# polynomial stands in for a table look-up in the kernel.
_RADIATIVE_GAMMA = 1 + np.array([20, 50, 100, 200, 300, 500, 700, 1000, 1500, 2000, 3000]) / ELECTRON_MASS_KEV
_RADIATIVE = np.array([8.926, 9.54, 10.0, 11.13, 12.58, 16.16, 20.36, 27.48, 40.94, 55.81, 88.31]) * 1e-3
_RADIATIVE_POLYNOMIAL = np.polyfit(
    np.log(_RADIATIVE_GAMMA), _RADIATIVE * DENSITY_G_PER_CM3 * 100 / _RADIATIVE_GAMMA, 3
).tolist()


def beta_squared(energy_keV: jax.Array) -> jax.Array:
    """Returns (v/c)^2."""
    return momentum_squared(energy_keV) / (1 + energy_keV / ELECTRON_MASS_KEV) ** 2


def momentum_squared(energy_keV: jax.Array) -> jax.Array:
    """Returns (p/mc)^2."""
    tau = energy_keV / ELECTRON_MASS_KEV
    return tau * (tau + 2)


def landau_xi_keV_per_mm(energy_keV: jax.Array) -> jax.Array:
    """Returns xi, such that free electrons take an energy W at the rate xi dW / W^2."""
    return _THOMSON_PER_MM * _Z * ELECTRON_MASS_KEV / beta_squared(energy_keV)


def collision_stopping_keV_per_mm(energy_keV: jax.Array, cut_keV: float = math.inf) -> jax.Array:
    """Returns the Berger-Seltzer stopping power from transfers under `cut_keV` (ICRU Report 37)."""
    tau, beta2 = energy_keV / ELECTRON_MASS_KEV, beta_squared(energy_keV)
    eta = jnp.minimum(cut_keV / energy_keV, 0.5)
    leading = jnp.log(2 * tau**2 * (tau + 2) * eta * (1 - eta) * (ELECTRON_MASS_KEV / _MEAN_EXCITATION_KEV) ** 2)
    exchange = 1 / (1 - eta) - 1 - beta2 + (1 - beta2) * ((tau * eta) ** 2 / 2 + (2 * tau + 1) * jnp.log(1 - eta))
    return landau_xi_keV_per_mm(energy_keV) * (leading + exchange - _density_effect(energy_keV))


def _density_effect(energy_keV: jax.Array) -> jax.Array:
    """Sternheimer's form, with the Particle Data Group's parameters for liquid argon."""
    x = jnp.log(momentum_squared(energy_keV)) / (2 * math.log(10))
    return jnp.where(x > 0.2, 2 * math.log(10) * x - 5.2146 + 0.19559 * (3.0 - x) ** 3, 0.0)


def moller_factor(energy_keV: jax.Array, transfer_keV: jax.Array) -> jax.Array:
    """Returns Moller's cross section over xi / W^2."""
    gamma, share = 1 + energy_keV / ELECTRON_MASS_KEV, transfer_keV / energy_keV
    odds = share / (1 - share)
    return 1 + odds**2 + (share * (gamma - 1) / gamma) ** 2 - odds * (2 * gamma - 1) / gamma**2


def binding_keV(uniform: jax.Array) -> jax.Array:
    """Returns the binding energy of one of the atom's electrons, chosen by a number in (0, 1)."""
    return jnp.where(uniform < 2 / _Z, K_BINDING_KEV, jnp.where(uniform < 10 / _Z, L_BINDING_KEV, M_BINDING_KEV))


def rutherford_per_mm(energy_keV: jax.Array) -> jax.Array:
    """Returns k, such that nuclei deflect by mu = (1 - cos) / 2 at the rate k dmu / (mu + screening)^2."""
    return _THOMSON_PER_MM * _Z**2 / (2 * momentum_squared(energy_keV) * beta_squared(energy_keV))


def screening(energy_keV: jax.Array) -> jax.Array:
    """Returns Moliere's screening parameter, with Seltzer's damping of its second term at low energy."""
    thomas_fermi = (FINE_STRUCTURE * _Z ** (1 / 3) / (2 * 0.88534)) ** 2 / momentum_squared(energy_keV)
    damping = jnp.sqrt(energy_keV / (energy_keV + ELECTRON_MASS_KEV))
    return thomas_fermi * (1.13 + 3.76 * (FINE_STRUCTURE * _Z) ** 2 / beta_squared(energy_keV) * damping)


def mott_factor(energy_keV: jax.Array, mu: jax.Array) -> jax.Array:
    """Returns McKinley and Feshbach's spin correction to Rutherford scattering; it is under `MOTT_FACTOR_BOUND`."""
    beta2 = beta_squared(energy_keV)
    return 1 - beta2 * mu + math.pi * FINE_STRUCTURE * _Z * (jnp.sqrt(beta2 * mu) - jnp.sqrt(beta2) * mu)


MOTT_FACTOR_BOUND = 1.04


def soft_transport_per_mm(energy_keV: jax.Array, largest_mu: jax.Array) -> jax.Array:
    """Returns the rate at which <cos> decays through elastic deflections under `largest_mu` and soft collisions."""
    beta2, screen = beta_squared(energy_keV), screening(energy_keV)
    screened = jnp.log(1 + largest_mu / screen) - largest_mu / (largest_mu + screen)
    spin = (
        math.pi * FINE_STRUCTURE * _Z * jnp.sqrt(beta2) * (2 * jnp.sqrt(largest_mu) - largest_mu) - beta2 * largest_mu
    )
    # Atomic electrons deflect too, up to the angle at which they become delta rays and are followed one by one.
    delta_mu = jnp.minimum(DELTA_THRESHOLD_KEV, energy_keV / 2) / (2 * ELECTRON_MASS_KEV * momentum_squared(energy_keV))
    return 2 * rutherford_per_mm(energy_keV) * (jnp.maximum(screened + spin, 0) + jnp.log(1 + delta_mu / screen) / _Z)


def radiative_stopping_keV_per_mm(energy_keV: jax.Array) -> jax.Array:
    """Returns NIST ESTAR's radiative stopping power, to 3%."""
    gamma = 1 + energy_keV / ELECTRON_MASS_KEV
    return gamma * functools.reduce(lambda total, term: total * jnp.log(gamma) + term, _RADIATIVE_POLYNOMIAL)


def fluorescence_per_mm(energy_keV: jax.Array) -> jax.Array:
    """Returns the rate of K X-rays, from distant and close collisions with the K shell as one oscillator."""
    resonance = _K_RESONANCE_KEV / ELECTRON_MASS_KEV
    distant = jnp.log(2 * momentum_squared(energy_keV) / resonance) - beta_squared(energy_keV)
    both = distant + 1 - 2.5 * _K_RESONANCE_KEV / energy_keV  # To first order in the resonance over the energy.
    return _K_FLUORESCENCE_YIELD * landau_xi_keV_per_mm(energy_keV) * 2 / _Z / _K_RESONANCE_KEV * jnp.maximum(both, 0)


def photon_attenuation_per_mm(energy_keV: jax.Array) -> jax.Array:
    """Returns photoabsorption plus Klein-Nishina scattering."""
    log_table = jnp.log(jnp.array(_PHOTO_KEV)), jnp.log(jnp.array(_PHOTO_CM2_PER_G))
    photo = jnp.exp(jnp.interp(jnp.log(energy_keV), *log_table, right="extrapolate")) * DENSITY_G_PER_CM3 / 10
    k = jnp.maximum(energy_keV / ELECTRON_MASS_KEV, 0.02)  # Below this the formula cancels, and photoabsorption rules.
    log = jnp.log1p(2 * k)
    compton = (1 + k) / k**2 * (2 * (1 + k) / (1 + 2 * k) - log / k) + log / (2 * k) - (1 + 3 * k) / (1 + 2 * k) ** 2
    return photo + _THOMSON_PER_MM * _Z * compton
