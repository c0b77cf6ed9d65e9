"""How well predictions match their truth. Every score has a statistical error, from resampling the events."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gammatpc_jax.events import Heads, Mixture, Truth, concatenate
from gammatpc_jax.reconstruction.calibration import errors
from trackjax import ragged

CURVE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_GROUPS = 8
_RESAMPLES = 100
_COMPONENTS_PER_CALL = 2**16

PerEvent = dict[str, np.ndarray]


@jax.jit
def _at_origin(mixture: Mixture) -> tuple[jax.Array, jax.Array]:
    below = (mixture.weight[..., None] * mixture.axis_marginals().cdf(0.0)).sum(axis=1)
    return -mixture.to_tfp()[0].log_prob(np.zeros(3, np.float32)), abs(2 * below - 1)


def likelihoods(mixture: Mixture, head_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each true head's negative log density per mm^3, and the central interval that just holds it `[.., 3]`."""
    centred = mixture.replace(mean_mm=(mixture.mean_mm - head_mm[:, None]).astype(np.float32))
    blocks = ragged.blocks(centred, max(_COMPONENTS_PER_CALL // mixture.weight.shape[1], 1))
    nll, level = concatenate(jax.device_get([_at_origin(block) for block in blocks]))
    return nll[: len(head_mm)], level[: len(head_mm)]


def _per_event(heads: Heads, truth: Truth) -> PerEvent:
    off_mm, distance_mm, angle_deg = errors(heads, truth)
    values = {
        "ok": heads.status == "ok",
        "distance_mm": distance_mm,
        "angle_deg": angle_deg,
        "energy_ratio": heads.energy_keV / truth.energy_keV,
        "radius68_coverage": distance_mm <= heads.radius68_mm,
        "radius95_coverage": distance_mm <= heads.radius95_mm,
        "cone68_coverage": angle_deg <= heads.cone68_deg,
        "cone95_coverage": angle_deg <= heads.cone95_deg,
        "stretch": off_mm / heads.half_width95_mm,
        "width_mm": 2 * heads.half_width95_mm.mean(axis=1),
    }
    if heads.mixture is not None:
        values["head_nll"], values["level"] = likelihoods(heads.mixture, truth.head_mm)
    return values


def _scores(events: PerEvent) -> dict[str, Any]:
    """Only `..._ok_mm` leaves any event out. Intervals are the 95% ones on x, y and z, taken together."""
    distance_mm, ok = events["distance_mm"], events["ok"]
    scores = {
        "ok_fraction": ok.mean(),
        "mean_head_error_mm": distance_mm.mean(),
        "mean_head_error_ok_mm": distance_mm[ok].mean() if ok.any() else None,
        "rms_head_error_mm": np.sqrt((distance_mm**2).mean()),
        "median_head_error_mm": np.median(distance_mm),
        "median_direction_error_deg": np.median(events["angle_deg"]),
        "median_energy_ratio": np.median(events["energy_ratio"]),
        "interval95_coverage": (events["stretch"] <= 1).mean(),
        "mpiw_mm": events["width_mm"].mean(),
        "mpiw_at_95_coverage_mm": events["width_mm"].mean() * np.quantile(events["stretch"], 0.95),
    }
    scores |= {name: values.mean() for name, values in events.items() if name.endswith(("_coverage", "_nll"))}
    if "level" in events:
        scores["calibration_curve"] = np.searchsorted(np.sort(events["level"].ravel()), CURVE_LEVELS) / (3 * len(ok))
    return scores


def with_errors(score: Callable[[PerEvent], dict[str, Any]], events: PerEvent) -> dict[str, Any]:
    """Returns the scores as plain numbers or lists, and under "errors" their standard deviations over resamples."""
    rng, count = np.random.default_rng(0), len(next(iter(events.values())))
    resamples = (rng.integers(count, size=count) for _ in range(_RESAMPLES))
    trials = [score({name: values.take(rows, axis=0) for name, values in events.items()}) for rows in resamples]
    scores = {name: np.asarray(value).tolist() for name, value in score(events).items()}
    spreads = {
        name: None
        if value is None or count < 2
        else np.std([t[name] for t in trials if t[name] is not None], axis=0).tolist()
        for name, value in scores.items()
    }
    return {"events": count} | scores | {"errors": spreads}


def _group_values(values: np.ndarray) -> np.ndarray:
    """Returns the values themselves if there are few, or else the median of each one's equal-population bin."""
    if len(np.unique(values)) <= 2 * _MOST_GROUPS:
        return values
    which = np.digitize(values, np.quantile(values, np.linspace(0, 1, _MOST_GROUPS + 1)[1:-1]))
    used, which = np.unique(which, return_inverse=True)
    return np.array([np.median(values[which == index]) for index in range(len(used))])[which]


def metrics(heads: Heads, truth: Truth) -> dict[str, Any]:
    """Returns scores over all events, and for each true energy and drift."""
    events = _per_event(heads, truth)
    energy_keV, drift_mm = _group_values(truth.energy_keV), _group_values(truth.drift_mm)
    groups = [
        {"energy_keV": float(energy), "drift_mm": float(drift)}
        | with_errors(_scores, {name: values[chosen] for name, values in events.items()})
        for drift, energy in itertools.product(np.unique(drift_mm), np.unique(energy_keV))
        if (chosen := (energy_keV == energy) & (drift_mm == drift)).any()
    ]
    return {"calibration_levels": CURVE_LEVELS, "overall": with_errors(_scores, events), "groups": groups}
