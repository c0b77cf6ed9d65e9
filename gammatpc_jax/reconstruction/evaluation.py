"""Test events, and how well predictions match their truth."""

import itertools
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Heads, Tracks, Truth, Voxels
from gammatpc_jax.response.readout import read_out
from gammatpc_jax.transport.simulation import simulate_tracks
from trackjax.errors import InputError

_TEST_STREAM = 2  # Folded into the seed. Training folds in 1, so no test event is ever trained on.
_MOST_GROUPS = 8


def split_tracks(config: ConfigDict, tracks: Tracks) -> tuple[Tracks, Tracks]:
    """Returns a user's tracks as those to train on and those held out."""
    if len(tracks) < 2 or not 0 < config.evaluation.held_out_fraction < 1:
        raise InputError("holding tracks out needs at least 2, and an evaluation.held_out_fraction between 0 and 1")
    order = np.random.default_rng(config.seed).permutation(len(tracks))
    held = int(np.clip(round(config.evaluation.held_out_fraction * len(tracks)), 1, len(tracks) - 1))
    return tracks.select(order[held:]), tracks.select(order[:held])


def make_test_voxels(config: ConfigDict, detector: Detector, held_out: Tracks | None = None) -> Voxels:
    """Reads out fresh tracks at each energy of `config.evaluation`, or the given ones, at each of its drifts."""
    transport_key, readout_key = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), _TEST_STREAM))
    settings, drifts = config.evaluation, len(config.evaluation.drifts_mm)
    if settings.tracks < 1 or not drifts:
        raise InputError("evaluation needs at least one track and one drift")
    if held_out is None:
        energy_keV = np.tile(np.repeat(settings.energies_keV, settings.tracks), drifts)
        tracks = simulate_tracks(transport_key, energy_keV, step_mm=config.data.step_mm)
    else:
        tracks = held_out.select(np.tile(np.arange(len(held_out)), drifts))
    return read_out(readout_key, tracks, np.repeat(settings.drifts_mm, len(tracks) // drifts), detector)


def errors(heads: Heads, truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """Returns each event's distance from the true head in mm, and angle from the true direction in degrees."""
    cosine = (heads.direction * truth.direction).sum(axis=1) / np.linalg.norm(truth.direction, axis=1)
    return np.linalg.norm(heads.head_mm - truth.head_mm, axis=1), np.degrees(np.arccos(np.clip(cosine, -1, 1)))


def _group_values(values: np.ndarray) -> np.ndarray:
    """Returns the values themselves if there are few, or else the median of each one's equal-population bin."""
    if len(np.unique(values)) <= 2 * _MOST_GROUPS:
        return values
    which = np.digitize(values, np.quantile(values, np.linspace(0, 1, _MOST_GROUPS + 1)[1:-1]))
    used, which = np.unique(which, return_inverse=True)
    return np.array([np.median(values[which == index]) for index in range(len(used))])[which]


def metrics(heads: Heads, truth: Truth) -> dict[str, Any]:
    """Returns scores over all events and for each energy and drift. Only `..._ok_mm` leaves any event out."""
    distance_mm, angle_deg = errors(heads, truth)
    covered = {
        "radius68_coverage": distance_mm <= heads.radius68_mm,
        "radius95_coverage": distance_mm <= heads.radius95_mm,
        "cone68_coverage": angle_deg <= heads.cone68_deg,
        "cone95_coverage": angle_deg <= heads.cone95_deg,
    }
    ok = heads.status == "ok"

    def scores(chosen: np.ndarray) -> dict[str, Any]:
        count = int(chosen.sum())
        return {
            "events": count,
            "ok_fraction": float(ok[chosen].mean()),
            "mean_head_error_mm": float(distance_mm[chosen].mean()),
            "mean_head_error_uncertainty_mm": float(distance_mm[chosen].std() / np.sqrt(count)),
            "mean_head_error_ok_mm": float(distance_mm[chosen & ok].mean()) if (chosen & ok).any() else None,
            "median_head_error_mm": float(np.median(distance_mm[chosen])),
            "median_direction_error_deg": float(np.median(angle_deg[chosen])),
            "median_energy_ratio": float(np.median(heads.energy_keV[chosen] / truth.energy_keV[chosen])),
        } | {name: float(inside[chosen].mean()) for name, inside in covered.items()}

    energy_keV, drift_mm = _group_values(truth.energy_keV), _group_values(truth.drift_mm)
    groups = [
        {"energy_keV": float(energy), "drift_mm": float(drift)} | scores(chosen)
        for drift, energy in itertools.product(np.unique(drift_mm), np.unique(energy_keV))
        if (chosen := (energy_keV == energy) & (drift_mm == drift)).any()
    ]
    return {"overall": scores(np.ones(len(heads), bool)), "groups": groups}
