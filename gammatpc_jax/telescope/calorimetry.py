"""Each site's energy, from its charge on coarse wires and its cell's light, as in the GammaTPC group's detector.

Recombination turns a fluctuating share of the charge into light. A cell's sum of the two is free of that, so a site
that is alone in its cell is measured well, and sites that share one are not.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from gammatpc_jax.detector import Detector
from gammatpc_jax.sites import Sites
from gammatpc_jax.telescope.volume import Volume
from trackjax import ragged
from trackjax.errors import InputError

NO_RANK = 2**30


@dataclasses.dataclass(frozen=True)
class Calorimeter:
    """The defaults are the group's, but for the time resolution, which is ours."""

    recombination_sigma: float = 0.06  # Of a site's quanta.
    light_collection: float = 0.10
    light_noise_pe: float = 0.2
    wire_pitch_mm: float = 10.0
    wire_noise_e: float = 67.0  # On a site's charge: 20 electrons on each of 4 wires, which see 60% of it.
    wire_threshold_sigmas: float = 4.0
    wire_drift_sigma_mm: float = 1.0

    def check(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not (0 < value < math.inf or (value == 0 and name not in ("light_collection", "wire_pitch_mm"))):
                raise InputError(f"the calorimeter's {name} is {value}; it must be finite and positive")
        if self.light_collection > 1:
            raise InputError("the calorimeter's light_collection is a fraction, at most 1")


class Deposits(NamedTuple):
    """True energy, gathered into points."""

    photon: np.ndarray
    xyz_mm: np.ndarray
    energy_keV: np.ndarray
    rank: np.ndarray  # Of the interaction among its photon's; `NO_RANK` for what a bremsstrahlung photon left.


class Spots(NamedTuple):
    """What the pixels, or the wires alone, saw."""

    photon: np.ndarray
    xyz_mm: np.ndarray
    sigma_mm: np.ndarray
    direction: np.ndarray
    cone68_deg: np.ndarray

    def take(self, rows: np.ndarray) -> "Spots":
        return Spots(*(values[rows] for values in self))


class Measured(NamedTuple):
    sites: Sites  # One event for every photon.
    true_rank: np.ndarray  # `[sites]`, of the earliest interaction that went into each.


def apart_by_photon(photon: np.ndarray, xyz_mm: np.ndarray) -> np.ndarray:
    """Adds a fourth coordinate that puts other photons' points out of any search's reach."""
    return np.column_stack([1e6 * photon, xyz_mm])


def _share_out(
    rng: np.random.Generator, deposits: Deposits, seen: Spots, wires: Calorimeter
) -> tuple[Spots, np.ndarray]:
    """Gives each deposit to the nearest spot within a wire pitch, or else to a new one where two wires cross."""
    tree = KDTree(apart_by_photon(seen.photon, seen.xyz_mm), balanced_tree=False)
    spot = tree.query(apart_by_photon(deposits.photon, deposits.xyz_mm), distance_upper_bound=wires.wire_pitch_mm)[1]
    unseen = np.flatnonzero(spot == len(seen.photon))
    boxes = np.column_stack([deposits.photon[unseen], np.floor(deposits.xyz_mm[unseen] / wires.wire_pitch_mm)])
    boxes, box = np.unique(boxes.astype(np.int64), axis=0, return_inverse=True)
    spot[unseen] += box
    xyz_mm, weights = (boxes[:, 1:] + 0.5) * wires.wire_pitch_mm, deposits.energy_keV[unseen] + 1e-9
    xyz_mm[:, 2] = np.bincount(box, weights * deposits.xyz_mm[unseen, 2]) / np.bincount(box, weights)
    xyz_mm[:, 2] += rng.normal(0, wires.wire_drift_sigma_mm, len(boxes))
    sigma_mm = np.tile([*[wires.wire_pitch_mm / 12**0.5] * 2, wires.wire_drift_sigma_mm], (len(boxes), 1))
    coarse = Spots(boxes[:, 0], xyz_mm, sigma_mm, np.zeros_like(xyz_mm), np.full(len(boxes), 180.0))
    return Spots(*map(np.concatenate, zip(seen, coarse, strict=True))), spot


def measure_energies(
    rng: np.random.Generator,
    true_keV: np.ndarray,
    cell: np.ndarray,
    triggered: np.ndarray,
    detector: Detector,
    calorimeter: Calorimeter,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each site's energy, its error, and whether it is found: by the wires, or by the pixels if `triggered`.

    Sites with one value of `cell` share their light.
    """
    per_keV, lit = 1000 / detector.energy_per_quantum_eV, detector.recombination_fraction
    quanta = true_keV * per_keV + rng.normal(0, np.sqrt(detector.fano_factor * true_keV * per_keV))
    swing = rng.normal(0, calorimeter.recombination_sigma * np.abs(quanta))
    charge_e = (1 - lit) * quanta + swing + rng.normal(0, calorimeter.wire_noise_e, len(quanta))
    found = triggered | (charge_e > calorimeter.wire_threshold_sigmas * calorimeter.wire_noise_e)
    cell, collected = np.unique(cell, return_inverse=True)[1], calorimeter.light_collection
    photons = np.rint(np.bincount(cell, lit * quanta - swing).clip(0)).astype(np.int64)
    light = (rng.binomial(photons, collected) + rng.normal(0, calorimeter.light_noise_pe, len(photons))) / collected

    # The least-squares estimate: by charge alone, then corrected by each site's share of the light left unexplained.
    by_charge = found * charge_e.clip(0) / (1 - lit)
    swing2, noise2 = (calorimeter.recombination_sigma * by_charge) ** 2, found * calorimeter.wire_noise_e**2
    light_variance = light.clip(1) * (1 - collected) / collected + (calorimeter.light_noise_pe / collected) ** 2
    residual = (light - lit * np.bincount(cell, by_charge)) * (1 - lit)
    residual_variance = np.bincount(cell, swing2 + lit**2 * noise2) + (1 - lit) ** 2 * light_variance + 1e-12
    together = swing2 + lit * noise2
    estimate = by_charge + together * (residual / residual_variance)[cell] / (1 - lit)
    variance = (swing2 + noise2 - together**2 / residual_variance[cell]) / (1 - lit) ** 2
    return estimate / per_keV, np.sqrt(variance.clip(0) + detector.fano_factor * by_charge) / per_keV, found


def gather_sites(
    rng: np.random.Generator,
    deposits: Deposits,
    seen: Spots,
    *,
    photons: int,
    volume: Volume,
    detector: Detector,
    calorimeter: Calorimeter,
) -> Measured:
    """Completes what the pixels have `seen` with energies, and with the sites that only the wires see."""
    spots, spot = _share_out(rng, deposits, seen, calorimeter)
    count, rank = len(spots.photon), np.full(len(spots.photon), NO_RANK)
    np.minimum.at(rank, spot, deposits.rank)
    true_keV, on_pixels = np.bincount(spot, deposits.energy_keV, count), np.arange(count) < len(seen.photon)
    cell = spots.photon * (volume.layers * volume.cells_across**2) + volume.cell_of(spots.xyz_mm)
    # Pixel noise that passed for a track has no charge on the wires.
    energy_keV, sigma_keV, found = measure_energies(
        rng, true_keV, cell, on_pixels & (true_keV > 0), detector, calorimeter
    )
    rows = np.flatnonzero(found & (energy_keV > 0))
    rows = rows[np.lexsort((-energy_keV[rows], spots.photon[rows]))]  # An order that says nothing of the truth.
    photon, xyz_mm, sigma_mm, direction, cone68_deg = spots.take(rows)
    offsets = ragged.offsets_from_counts(np.bincount(photon, minlength=photons))
    sites = Sites(
        offsets, np.arange(photons), xyz_mm, energy_keV[rows], sigma_mm, sigma_keV[rows], direction, cone68_deg
    )
    return Measured(sites, rank[rows])
