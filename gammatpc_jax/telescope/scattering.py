"""What one interaction does to a photon, as pure functions of uniform numbers, by inverse distribution tables.

Angles are kept as versines, 1 - cos, which lose no digits near the forward direction.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import cumulative_trapezoid

from gammatpc_jax.telescope.cross_sections import GRID_KEV, grid_place, interpolate, photon_data
from gammatpc_jax.transport import argon
from gammatpc_jax.transport.stepping import Array

COMPTON, PHOTO, PAIR, RAYLEIGH = range(4)

_KEV_ANGSTROM = 12.398420  # hc
_BINDING_KEV = (argon.K_BINDING_KEV, argon.L_BINDING_KEV, argon.M_BINDING_KEV)
_ENERGY_STRIDE = 4  # Angles are tabulated at every fourth node of `GRID_KEV`.
_ANGLE_KEV = GRID_KEV[GRID_KEV < 3400][::_ENERGY_STRIDE]
_ANGLE_NODES, _MOMENTUM_NODES = 257, 1025
_MOMENTUM_SCALE = 2 * argon.FINE_STRUCTURE  # Two atomic units, in mc. Tables are even in p / (|p| + scale).


def _cumulative(density: np.ndarray, variable: np.ndarray) -> np.ndarray:
    integral = cumulative_trapezoid(density, variable, initial=0)
    return integral / integral[..., -1:]


def _angular_densities(versine: np.ndarray) -> dict[int, np.ndarray]:
    """Returns each process's density per solid angle, `[energies, angles]`, up to a factor."""
    data, energy_keV = photon_data(), _ANGLE_KEV[:, None]
    transfer = np.sqrt(versine / 2) * energy_keV / _KEV_ANGSTROM
    form_factor = np.interp(transfer, data["transfer_per_angstrom"], data["form_factor"])
    free_electrons = np.interp(transfer, data["transfer_per_angstrom"], data["scattering_function"])
    k, sine2 = energy_keV / argon.ELECTRON_MASS_KEV, versine * (2 - versine)
    kept = 1 / (1 + k * versine)
    retarded = 1 - np.sqrt(k * (k + 2)) / (1 + k) * (1 - versine)
    return {
        COMPTON: kept**2 * (kept + 1 / kept - sine2) * free_electrons,  # Klein and Nishina, times S(q).
        PHOTO: sine2 / retarded**4 * (1 + (1 + k) * k * (k - 1) * retarded / 2),  # Sauter, for the electron.
        PAIR: np.ones_like(kept),  # For the annihilation photons.
        RAYLEIGH: (2 - sine2) * form_factor**2,
    }


@functools.cache
def _versine_table() -> np.ndarray:
    """Returns quantiles `[processes, energies, nodes]`, which crowd towards the long tail at large angles."""
    versine = 2 * np.linspace(0, 1, 2048) ** 4
    levels, densities = 1 - np.linspace(1, 0, _ANGLE_NODES) ** 2, _angular_densities(versine)
    return np.array(
        [[np.interp(levels, row, versine) for row in _cumulative(densities[p], versine)] for p in sorted(densities)]
    )


def sample_versine(process: jax.Array, energy_keV: jax.Array, uniform: jax.Array, dither: jax.Array) -> jax.Array:
    """Samples the polar angle. `dither` picks between the two nearest energies, which interpolates on average."""
    node = jnp.minimum((grid_place(energy_keV) / _ENERGY_STRIDE + dither).astype(jnp.int32), len(_ANGLE_KEV) - 1)
    place = (_ANGLE_NODES - 1) * (1 - jnp.sqrt(1 - uniform))
    return interpolate(_versine_table(), place, process * len(_ANGLE_KEV) + node)


class _Shells(NamedTuple):
    electrons_below: np.ndarray  # `[shells, nodes]`, by squeezed momentum from -1 to 1.
    squeezed_momentum: np.ndarray  # `[shells, nodes]`, by the share of the shell's electrons below it.
    electrons: list[float]


def _squeezed(momentum: Array) -> Array:
    return momentum / (abs(momentum) + _MOMENTUM_SCALE)


@functools.cache
def _shells() -> _Shells:
    half_au, half_profile = photon_data()["momentum_au"].astype(np.float64), photon_data()["compton_profile"]
    momentum_au, profile = np.append(-half_au[:0:-1], half_au), np.hstack([half_profile[:, :0:-1], half_profile])
    squeezed, shares = _squeezed(momentum_au * argon.FINE_STRUCTURE), _cumulative(profile, momentum_au)
    electrons, even = np.rint(np.trapezoid(profile, momentum_au)), np.linspace(0, 1, _MOMENTUM_NODES)
    return _Shells(
        electrons[:, None] * [np.interp(2 * even - 1, squeezed, share) for share in shares],
        np.array([np.interp(even, share, squeezed) for share in shares]),
        electrons.tolist(),
    )


def _electrons_within_reach(shell: int, energy_keV: jax.Array, versine: jax.Array) -> jax.Array:
    """Returns how many of a shell's electrons move so that this scatter gives them more than their binding energy."""
    binding_keV, mass_keV = _BINDING_KEV[shell], argon.ELECTRON_MASS_KEV
    product = energy_keV * jnp.maximum(energy_keV - binding_keV, 0) * versine
    highest = (product / mass_keV - binding_keV) / jnp.sqrt(2 * product + binding_keV**2)
    place = (_squeezed(highest) + 1) * ((_MOMENTUM_NODES - 1) / 2)
    return interpolate(_shells().electrons_below[shell], place)


def compton_keV(energy_keV: jax.Array, versine: jax.Array, uniform: jax.Array) -> jax.Array:
    """Samples the scattered photon's energy in the impulse approximation (Ribberfors, 1975).

    One number picks an electron among those within reach: its shell, and its momentum along the transfer.
    """
    in_k, in_l, in_m = (_electrons_within_reach(shell, energy_keV, versine) for shell in range(3))
    drawn = uniform * (in_k + in_l + in_m)
    is_k, is_l = drawn < in_k, drawn < in_k + in_l

    def of_shell(*values: jax.Array | float) -> jax.Array:
        return jnp.where(is_k, values[0], jnp.where(is_l, values[1], values[2]))

    share = (drawn - of_shell(0.0, in_k, in_k + in_l)) / of_shell(*_shells().electrons)
    squeezed = interpolate(_shells().squeezed_momentum, share * (_MOMENTUM_NODES - 1), of_shell(0, 1, 2))
    momentum = _MOMENTUM_SCALE * squeezed / (1 - jnp.abs(squeezed))
    kept = 1 / (1 + energy_keV / argon.ELECTRON_MASS_KEV * versine)  # By an electron at rest.
    moved2 = (momentum * kept) ** 2
    transfer = jnp.sqrt((1 - kept) ** 2 + 2 * kept * versine - moved2 * versine * (2 - versine))
    doppler = (1 - momentum**2 * kept * (1 - versine) + momentum * transfer) / (1 - moved2)
    return jnp.minimum(energy_keV * kept * doppler, energy_keV - of_shell(*_BINDING_KEV))
