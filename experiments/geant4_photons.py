"""The set-up and output of the Geant4 program `photons`, and the statistics by which ours is compared with it."""

import jax
import numpy as np

from gammatpc_jax.keys import host_generator
from gammatpc_jax.telescope.photons import COMPTON, PAIR, PHOTO, Interactions, Source, follow_photons
from gammatpc_jax.telescope.pointing import arm_deg
from gammatpc_jax.telescope.volume import Volume
from gammatpc_jax.telescope.widths import lorentz_fit
from trackjax import ragged
from trackjax.files import PathLike
from trackjax.tables import read_table

SLAB = Volume("slab", width_mm=2000.0, height_mm=350.0)
ZENITH_DEG = 64.0
_TO_SOURCE = Source(1000.0, ZENITH_DEG, 0.0).to_source
_PROCESSES = {"compt": COMPTON, "phot": PHOTO, "conv": PAIR}


def simulate_like_geant4(key: jax.Array, energy_keV: float, count: int) -> Interactions:
    """Starts photons on the middle square metre of the slab's top."""
    start_key, transport_key = jax.random.split(key)
    start_mm = host_generator(start_key).uniform([-500, -500, 174.999], [500, 500, 174.999], (count, 3))
    return follow_photons(transport_key, start_mm, -_TO_SOURCE, energy_keV, SLAB)


def read_geant4(path: PathLike, energy_keV: float, count: int = 0) -> Interactions:
    """Reads the sites of at least `count` photons, without their Rayleigh scatters."""
    vectors = {"xyz_mm": ("x_mm", "y_mm", "z_mm"), "direction": ("recoil_x", "recoil_y", "recoil_z")}
    numbers = dict.fromkeys(["energy_keV", *vectors["xyz_mm"], *vectors["direction"]], float)
    table = read_table(path, {"event": int, "process": str, **numbers})
    process = np.select([table["process"] == name for name in _PROCESSES], list(_PROCESSES.values()), -1)
    table = {name: column[process >= 0] for name, column in table.items()}
    offsets = ragged.offsets_from_counts(np.bincount(table["event"].astype(np.int64), minlength=count))
    return Interactions(
        offsets=offsets,
        energy_keV=table["energy_keV"],
        process=process[process >= 0],
        source=np.zeros(len(offsets) - 1, np.int32),
        incident_keV=np.full(len(offsets) - 1, energy_keV),
        escaped_keV=energy_keV - ragged.sum_rows(offsets, table["energy_keV"]),
        **{name: np.column_stack([table[axis] for axis in axes]) for name, axes in vectors.items()},
    )


def _mean(values: np.ndarray) -> tuple[float, float]:
    return float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64) / np.sqrt(len(values)))


def statistics(photons: Interactions) -> dict[str, tuple[float, float]]:
    """Returns each figure with its statistical error; the last four are of contained photons.

    That program does not follow annihilation photons, so those that make a pair count apart, and never as contained.
    """
    made_pair = ragged.sum_rows(photons.offsets, photons.process == PAIR) > 0
    contained = (ragged.sum_rows(photons.offsets, photons.process == PHOTO) > 0) & ~made_pair
    counts, first = np.diff(photons.offsets)[contained], photons.offsets[:-1][contained]
    scattered = first[counts >= 2]
    first_mm, second_mm = photons.xyz_mm[[scattered, scattered + 1]].astype(np.float64)
    first_keV, total_keV = photons.energy_keV[scattered], photons.incident_keV[contained][counts >= 2]
    fit = lorentz_fit(arm_deg(first_mm, second_mm, first_keV.astype(float), total_keV.astype(float), _TO_SOURCE))
    return {
        "pair share": _mean(made_pair),
        "contained share": _mean(contained),
        "sites": _mean(counts),
        "lever arm, mm": _mean(np.linalg.norm(second_mm - first_mm, axis=1)),
        "first deposit, keV": _mean(photons.energy_keV[first]),
        "ARM FWHM, degrees": (fit.fwhm_deg, fit.fwhm_error_deg),
    }
