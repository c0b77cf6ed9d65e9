"""Scores a model on events with known truth, and writes the metrics and the page that shows them."""

from pathlib import Path
from typing import Any

import numpy as np

from gammatpc_jax import plots
from gammatpc_jax.events import Heads, Voxels
from gammatpc_jax.reconstruction import evaluation
from gammatpc_jax.reconstruction.calibration import errors
from gammatpc_jax.reconstruction.inference import Model
from trackjax import files, report
from trackjax.errors import InputError

_HEADINGS = {
    "energy_keV": "keV",
    "drift_mm": "drift, mm",
    "events": "events",
    "ok_fraction": "status ok",
    "mean_head_error_ok_mm": "mean head error (ok), mm",
    "mean_head_error_mm": "mean (all), mm",
    "median_head_error_mm": "median, mm",
    "median_direction_error_deg": "median direction error, deg",
    "radius68_coverage": "68% radius",
    "radius95_coverage": "95% radius",
    "cone68_coverage": "68% cone",
    "cone95_coverage": "95% cone",
}


def table_rows(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the main scores under headings for people."""
    return [
        {heading: "-" if group[name] is None else round(group[name], 3) for name, heading in _HEADINGS.items()}
        for group in groups
    ]


def _events_to_show(voxels: Voxels, heads: Heads) -> list[int]:
    """Picks, among the more energetic events, a good one, a typical one and a poor one."""
    assert voxels.truth is not None
    usable = heads.status == "ok" if (heads.status == "ok").any() else np.ones(len(heads), bool)
    energetic = np.flatnonzero(usable & (voxels.truth.energy_keV >= np.quantile(voxels.truth.energy_keV[usable], 0.9)))
    ranked = energetic[np.argsort(errors(heads, voxels.truth)[1][energetic])]
    return [int(ranked[int(quantile * len(ranked))]) for quantile in (0.1, 0.5, 0.98)]


def _sections(model: Model, voxels: Voxels, heads: Heads, metrics: dict[str, Any]) -> list[report.Section]:
    groups = metrics["groups"]
    displays = [
        plots.event_display(voxels, heads, i, pitch_mm=model.detector.pitch_mm) for i in _events_to_show(voxels, heads)
    ]
    return [
        report.Section(
            "Events",
            "Three of the most energetic test events, at the 10th, 50th and 98th percentile of head error.",
            figures=displays,
        ),
        report.Section(
            "Error against energy",
            "A direction error of 90 degrees is a guess. An event is not 'ok' if it is lost in the noise, or if a "
            "bremsstrahlung photon made a second track that could be taken for the first.",
            figures=[plots.error_figure(groups)],
        ),
        report.Section(
            "Coverage",
            "How often each stated region holds the truth, over all events. An honest model lies on the dashed lines.",
            figures=[plots.coverage_figure(groups)],
        ),
        report.Section(
            "Calibration curve",
            "The same for central intervals on each axis of the network's own distribution, before any calibration.",
            figures=[plots.calibration_figure({"all events": metrics["overall"]}, metrics["calibration_levels"])],
        ),
        report.Section("Scores", rows=table_rows(groups)),
    ]


def evaluate_model(
    model: Model, voxels: Voxels, metrics_path: Path | None, page_path: Path | None, history: Any = None
) -> dict[str, Any]:
    """Returns the model's metrics on these voxels, and writes whichever of the two files are named."""
    if voxels.truth is None:
        raise InputError("these voxels have no truth to compare with; name its table with --truth")
    heads = model.predict(voxels)
    metrics = evaluation.metrics(heads, voxels.truth)
    if page_path:
        sections = _sections(model, voxels, heads, metrics)
        if history:
            sections.append(report.Section("Training", figures=[report.history_figure(history)]))
        sections.append(report.Section("The model's settings", code=model.config.to_json(indent=2)))
        report.write_report(page_path, "Electron track reconstruction", sections)
    if metrics_path:
        files.write_json(metrics_path, {"version": 1} | metrics)
    return metrics
