"""The fast measurement: a model's errors by energy and drift, fitted once and then drawn from.

On each axis an error is a scale times a Student's t. An uncertainty-aware model knows each event's scale, which is
log-normal; a deterministic one has one scale for all events of an energy and drift.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from scipy import special
from scipy.interpolate import RegularGridInterpolator

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Heads, Truth
from gammatpc_jax.keys import host_generator
from gammatpc_jax.reconstruction import calibration
from gammatpc_jax.reconstruction.clusters import linked
from gammatpc_jax.reconstruction.inference import Model
from gammatpc_jax.response import drift
from gammatpc_jax.telescope import pixels
from gammatpc_jax.telescope.calorimetry import Deposits, Spots
from gammatpc_jax.telescope.directions import scattered
from gammatpc_jax.telescope.photons import Interactions
from gammatpc_jax.telescope.volume import Volume
from gammatpc_jax.transport.simulation import unit_directions
from trackjax import ragged
from trackjax.errors import InputError

ENERGIES_KEV = np.array([2.0, 5, 10, 15, 22, 30, 40, 55, 75, 110, 200, 350, 600, 1000, 1700, 3000])
_DRIFT_SHARES = np.array([0.005, 0.05, 0.15, 0.35, 0.65, 1.0])  # Of the longest drift.
_CONE_LEVELS = np.linspace(0.02, 0.98, 9)
_DEGREES_OF_FREEDOM = np.geomspace(30, 1, 50)
_LEAST_EVENTS = 20
_REACH_MM_PER_KEV = 0.0011  # Half a track's length from end to end.


class Errors(NamedTuple):
    """The parameters at one energy and drift, or with leading axes at many."""

    seen: np.ndarray  # The share of electrons that the pixels find.
    log_scale: np.ndarray  # Mean and standard deviation.
    log_scale_sigma: np.ndarray
    width_mm: np.ndarray  # `[3]`, holding 68.3% of errors at a scale of 1.
    inverse_degrees: np.ndarray  # Of freedom.
    cones68_deg: np.ndarray  # `[levels]`, quantiles over events.


def _fit_cell(heads: Heads, truth: Truth, seen: float, aware: bool) -> Errors:
    log_scale = np.log((heads.sigma_mm**2).mean(axis=1)) / 2 * aware
    off_mm, _, off_deg = calibration.errors(heads, truth)
    pulls = off_mm / np.exp(log_scale)[:, None]
    width_mm = np.quantile(pulls, 0.683, axis=0)
    tails = special.stdtrit(_DEGREES_OF_FREEDOM, 0.975) / special.stdtrit(_DEGREES_OF_FREEDOM, 0.8415)
    inverse_degrees = np.interp(np.quantile(pulls / width_mm, 0.95), tails, 1 / _DEGREES_OF_FREEDOM)
    cones_deg = heads.cone68_deg if aware else np.quantile(off_deg, [0.683])
    values = seen, log_scale.mean(), log_scale.std(), width_mm, inverse_degrees, np.quantile(cones_deg, _CONE_LEVELS)
    return Errors(*map(np.asarray, values))


@dataclasses.dataclass(frozen=True)
class ErrorTable:
    energies_keV: np.ndarray
    drifts_mm: np.ndarray
    errors: Errors  # `[energies, drifts, ...]`

    def at(self, energy_keV: np.ndarray, drift_mm: np.ndarray) -> Errors:
        """Interpolates, and beyond the table keeps to its edge."""
        axes = np.log(self.energies_keV), np.sqrt(self.drifts_mm)
        points = [
            values.clip(axis[0], axis[-1])
            for values, axis in zip((np.log(energy_keV + 1e-9), np.sqrt(drift_mm)), axes, strict=True)
        ]
        return Errors(*(RegularGridInterpolator(axes, values)(tuple(points)) for values in self.errors))


def fit_errors(heads: Heads, truth: Truth, *, uncertainty_aware: bool) -> ErrorTable:
    """Fits test results on a grid of energies and drifts. `heads.event` indexes `truth`; not all need have a head."""
    distance_mm = np.linalg.norm(heads.head_mm - truth.head_mm[heads.event], axis=1)
    near = np.flatnonzero(distance_mm < 3 + 4 * _REACH_MM_PER_KEV * truth.energy_keV[heads.event])
    heads = heads.select(near[np.unique(heads.event[near], return_index=True)[1]])  # The brightest comes first.
    (energies_keV, energy), (drifts_mm, depth) = (
        np.unique(values, return_inverse=True) for values in (truth.energy_keV, truth.drift_mm)
    )
    cells: list[Errors] = []
    for column in range(len(drifts_mm)):
        for row in reversed(range(len(energies_keV))):
            chosen = (energy == row) & (depth == column)
            own = heads.select(np.flatnonzero(chosen[heads.event]))
            if len(own) >= _LEAST_EVENTS:
                cells.append(
                    _fit_cell(
                        own,
                        jax.tree.map(lambda a, own=own: a[own.event], truth),
                        len(own) / chosen.sum(),
                        uncertainty_aware,
                    )
                )
            elif row == len(energies_keV) - 1:
                raise InputError(f"the model finds too few of its brightest test tracks at {drifts_mm[column]:g} mm")
            else:  # The few that are seen look like those of the next energy.
                cells.append(cells[-1]._replace(seen=np.asarray(len(own) / chosen.sum())))
    shape = len(drifts_mm), len(energies_keV)
    errors = (
        np.reshape(values, (*shape, *values[0].shape)).swapaxes(0, 1)[::-1] for values in zip(*cells, strict=True)
    )
    return ErrorTable(energies_keV, drifts_mm, Errors(*errors))


def error_table(key: jax.Array, model: Model, *, longest_drift_mm: float, tracks: int) -> ErrorTable:
    """Tests a model on this many fresh `tracks` at each energy and drift, and fits the results."""
    if tracks < 2 * _LEAST_EVENTS:
        raise InputError(f"an error table needs at least {2 * _LEAST_EVENTS} tracks at each point")
    direction_key, transport_key, readout_key = jax.random.split(key, 3)
    energy_keV, drift_mm = (
        np.repeat(values, tracks) for values in np.meshgrid(ENERGIES_KEV, _DRIFT_SHARES * longest_drift_mm)
    )
    direction = unit_directions(direction_key, None, len(energy_keV))
    electrons = pixels.electron_tracks(transport_key, energy_keV, direction, model.config.data.step_mm)
    settings = model.config.model
    aware = settings.head != "squared" or max(settings.members, settings.passes) > 1
    return fit_errors(*pixels.find_sites(readout_key, electrons, drift_mm, model), uncertainty_aware=aware)


def _told_apart(sites: Deposits, seen: np.ndarray, drift_mm: np.ndarray, detector: Detector) -> np.ndarray:
    """Returns the rows of the seen sites, of which only the brightest remains where their charge touches."""
    rows = np.flatnonzero(seen)
    blur_mm = np.sqrt(drift_mm[rows] * drift.variance_mm2_per_mm(detector)[0])
    reach_mm = _REACH_MM_PER_KEV * sites.energy_keV[rows] + 1.5 * blur_mm + detector.pitch_mm
    pairs = pixels.near_pairs(sites.photon[rows], sites.xyz_mm[rows], 2 * reach_mm.max(initial=0))
    touch = np.linalg.norm(np.subtract(*sites.xyz_mm[rows][pairs]), axis=1) < reach_mm[pairs].sum(axis=0)
    group = linked(pairs[:, touch], len(rows))
    rows = rows[np.argsort(group, kind="stable")]
    return rows[ragged.argmax_rows(ragged.offsets_from_counts(np.bincount(group)), sites.energy_keV[rows])]


def from_the_table(
    key: jax.Array,
    interactions: Interactions,
    volume: Volume,
    table: ErrorTable,
    detector: Detector,
    *,
    exact: bool = False,
) -> tuple[Deposits, Spots]:
    """Returns where the energy went, and what the pixels saw of it; if `exact`, with no error in what they saw."""
    rng, sites = host_generator(key), pixels.true_deposits(interactions)
    drift_mm = volume.drift_mm(sites.xyz_mm)
    errors = table.at(sites.energy_keV, drift_mm)
    rows = _told_apart(sites, rng.random(len(drift_mm)) < errors.seen, drift_mm, detector)
    errors, count = Errors(*(values[rows] for values in errors)), len(rows)
    sigma_mm = errors.width_mm * np.exp(rng.normal(errors.log_scale, errors.log_scale_sigma))[:, None] * (not exact)
    degrees = 1 / errors.inverse_degrees
    stretch = np.sqrt(degrees / rng.chisquare(degrees)) / special.stdtrit(degrees, 0.8415)
    xyz_mm = sites.xyz_mm[rows] + sigma_mm * rng.normal(size=(count, 3)) * stretch[:, None]
    cone68_deg = errors.cones68_deg[np.arange(count), rng.integers(len(_CONE_LEVELS), size=count)]
    direction = scattered(rng, interactions.direction[rows], cone68_deg)
    return sites, Spots(sites.photon[rows], xyz_mm, sigma_mm, direction, cone68_deg)
