"""Split-conformal calibration of any model's regions, in bins of measured energy and drift.

In each bin, a region is scaled by the least factor that makes it hold its share of the calibration events, counted with
one more event that might lie anywhere. New events like those then fall inside at least that often (Vovk et al.,
Algorithmic Learning in a Random World).
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from gammatpc_jax.events import Heads, Truth
from gammatpc_jax.reconstruction.distributions import AXIS_LEVELS, LEVELS
from trackjax.errors import InputError

# The narrower and the wider of each kind of region, and the probabilities that they stand for.
_REGIONS = {
    ("sigma_mm", "half_width95_mm"): AXIS_LEVELS,
    ("radius68_mm", "radius95_mm"): LEVELS,
    ("cone68_deg", "cone95_deg"): LEVELS,
}


def errors(heads: Heads, truth: Truth) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns how far each event is off: on each axis and in all in mm, and in direction in degrees."""
    off_mm = np.abs(heads.head_mm - truth.head_mm)
    cosine = (heads.direction * truth.direction).sum(axis=1) / np.linalg.norm(truth.direction, axis=1)
    return off_mm, np.linalg.norm(off_mm, axis=1), np.degrees(np.arccos(np.clip(cosine, -1, 1)))


def fewest_events(level: float) -> int:
    """Returns how many calibration events it takes to bound a region of this probability."""
    return math.ceil(round(level / (1 - level), 9))


def conformal_quantile(scores: np.ndarray, level: float) -> np.ndarray:
    """Returns the bound that one more score like `[points, ...]` keeps with a probability of at least `level`."""
    rank = math.ceil(round((len(scores) + 1) * level, 9))
    if rank > len(scores):
        raise InputError(
            f"{len(scores)} calibration events cannot bound a {level:.0%} region, which takes at least "
            f"{fewest_events(level)}"
        )
    return np.partition(scores, rank - 1, axis=0)[rank - 1]


def _inner_edges(values: np.ndarray, bins: int) -> np.ndarray:
    edges = np.unique(np.quantile(values, np.arange(1, bins) / bins, method="lower"))
    return edges[edges < values.max()]


class Calibration(NamedTuple):
    energy_edges_keV: np.ndarray  # Between the bins; the outer ones are open.
    drift_edges_mm: np.ndarray
    spans: np.ndarray  # `[2, 2]`: the least and the greatest true energy of its events, and likewise drift.
    factors: dict[str, np.ndarray]  # By field of `Heads`, `[bins, ...]`.

    def bins_of(self, heads: Heads) -> np.ndarray:
        energy = np.searchsorted(self.energy_edges_keV, heads.energy_keV)
        return energy * (len(self.drift_edges_mm) + 1) + np.searchsorted(self.drift_edges_mm, heads.head_mm[:, 2])

    def apply(self, heads: Heads) -> Heads:
        """Returns the same estimates with calibrated regions. Those of lost events stay as wide as they are."""
        bins, regions = self.bins_of(heads), dataclasses.asdict(dataclasses.replace(heads, mixture=None))
        measured = heads.has_signal
        for name, factor in self.factors.items():
            regions[name][measured] *= factor[bins[measured]]
        for narrow, wide in _REGIONS:
            regions[wide] = np.maximum(regions[wide], regions[narrow])
        for cone in ("cone68_deg", "cone95_deg"):
            regions[cone] = np.minimum(regions[cone], 180)
        return dataclasses.replace(heads, **{name: regions[name] for name in self.factors})


def fit_calibration(heads: Heads, truth: Truth, *, energy_bins: int, drift_bins: int) -> Calibration:
    """Returns the calibration of these uncalibrated predictions, of events that the model was not trained on."""
    measured = heads.has_signal
    if min(energy_bins, drift_bins, measured.sum()) < 1:
        raise InputError("calibration needs at least one bin of energy and of drift, and events with a signal")
    edges = _inner_edges(heads.energy_keV[measured], energy_bins), _inner_edges(heads.head_mm[measured, 2], drift_bins)
    spans = np.quantile([truth.energy_keV, truth.drift_mm], [0, 1], axis=1).T
    calibration, sizes = Calibration(*edges, spans, {}), vars(heads)
    bins, count = calibration.bins_of(heads), math.prod(len(inner) + 1 for inner in edges)
    members = [np.flatnonzero(measured & (bins == number)) for number in range(count)]
    for (names, levels), error in zip(_REGIONS.items(), errors(heads, truth), strict=True):
        for name, level in zip(names, levels, strict=True):
            try:
                factors = [conformal_quantile(error[rows] / sizes[name][rows], level) for rows in members]
            except InputError as problem:
                raise InputError(f"in one of {count} bins, {problem}; give more events or ask for fewer bins") from None
            calibration.factors[name] = np.array(factors, np.float32)
    return calibration
