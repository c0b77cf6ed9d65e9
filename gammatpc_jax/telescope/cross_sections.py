"""How often a photon interacts in liquid argon, from NIST XCOM. `experiments/make_photon_tables.py` writes the data."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gammatpc_jax.transport import argon
from trackjax.files import read_arrays
from trackjax.fusion import once

TABLE_PATH = Path(__file__).parents[1] / "data" / "argon_photons.h5"
TABLE_KIND = "argon photon data"
PAIR_THRESHOLD_KEV = 2 * argon.ELECTRON_MASS_KEV

_NODES_PER_OCTAVE = 32
# From 1 keV to 33 MeV, with a node on the pair threshold.
GRID_KEV = PAIR_THRESHOLD_KEV * 2 ** (np.arange(-10 * _NODES_PER_OCTAVE, 5 * _NODES_PER_OCTAVE + 1) / _NODES_PER_OCTAVE)
_MM2_PER_BARN = 1e-22


class Attenuation(NamedTuple):
    """Interactions per mm of path."""

    compton: jax.Array  # On bound electrons.
    photo: jax.Array
    pair: jax.Array
    rayleigh: jax.Array

    @property
    def depositing(self) -> jax.Array:
        """All that leaves a site: everything but Rayleigh scattering."""
        return self.compton + self.photo + self.pair

    @property
    def total(self) -> jax.Array:
        return self.depositing + self.rayleigh


@functools.cache
def photon_data() -> dict[str, np.ndarray]:
    """Returns the shipped arrays: barns per atom on `GRID_KEV`, form factors and Compton profiles."""
    return read_arrays(TABLE_PATH, kind=TABLE_KIND, version=1)[0]


def interpolate(table: np.ndarray, place: jax.Array, row: jax.Array | int = 0) -> jax.Array:
    """Returns `table[row, place]`, linear between columns and constant beyond them; `jnp.interp` would search."""
    columns = table.shape[-1]
    place = jnp.clip(place, 0, columns - 1)
    column = jnp.minimum(place.astype(jnp.int32), columns - 2)
    index, weight = once((row * columns + column, place - column))
    flat = jnp.asarray(table.ravel(), jnp.float32)
    below, above = once((jnp.take(flat, index, mode="clip"), jnp.take(flat[1:], index, mode="clip")))
    return below + weight * (above - below)


def grid_place(energy_keV: ArrayLike) -> jax.Array:
    """Returns the fractional index into `GRID_KEV`."""
    lowest_keV = float(GRID_KEV[0])
    return _NODES_PER_OCTAVE * jnp.log2(jnp.maximum(energy_keV, lowest_keV) / lowest_keV)


def attenuation_per_mm(energy_keV: ArrayLike) -> Attenuation:
    """Returns each process's rate, shaped like `energy_keV`. Below 1 keV and above 33 MeV the rates stay constant."""
    place, per_mm_per_barn = grid_place(energy_keV), _MM2_PER_BARN * argon.ATOMS_PER_MM3
    rates = Attenuation(*(interpolate(photon_data()[name] * per_mm_per_barn, place) for name in Attenuation._fields))
    return rates._replace(pair=jnp.where(jnp.asarray(energy_keV) > PAIR_THRESHOLD_KEV, rates.pair, 0.0))
