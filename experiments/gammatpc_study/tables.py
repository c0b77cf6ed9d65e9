"""The study's scores, and its tables beside the paper's figures."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from experiments.gammatpc_study.runs import Result
from gammatpc_jax import Heads, Truth, Voxels, load_model, metrics, read_voxels
from gammatpc_jax.reconstruction.calibration import fit_calibration

Rows = list[dict[str, Any]]

_PAPER_COVERAGE = {"ensemble": 0.22, "evidential": 0.79}
_PAPER_DIRECTION_DEG = {50: 87, 300: 71, 500: 59, 750: 50, 1000: 48}
_CONFORMAL_ENERGY_BINS = 5


def truth_of(voxels: Voxels) -> Truth:
    assert voxels.truth is not None
    return voxels.truth


def _cell(scores: dict[str, Any], name: str, digits: int = 3) -> str:
    return f"{scores[name]:.{digits}f} ± {scores['errors'][name]:.{digits}f}"


def compare_methods(results: dict[str, Result]) -> dict[str, dict[str, Any]]:
    """Scores every run on the events that all of them held out, as it is and after conformal calibration."""
    common = np.arange(min(len(result.test) for result in results.values()))
    scores = {}
    for name, result in results.items():
        assert result.calibration is not None
        heads, truth = result.test.select(common), truth_of(result.sample.test.select(common))
        calibration = fit_calibration(
            result.calibration, truth_of(result.sample.calibration), energy_bins=_CONFORMAL_ENERGY_BINS, drift_bins=1
        )
        conformal: Heads = calibration.apply(dataclasses.replace(heads, mixture=None))
        scores[name] = {"raw": metrics(heads, truth), "conformal": metrics(conformal, truth)}
    return scores


def table_1(config: ConfigDict, scores: dict[str, dict[str, Any]]) -> Rows:
    rows = []
    for name, both in scores.items():
        run, raw, conformal = config.runs[name], both["raw"]["overall"], both["conformal"]["overall"]
        rows.append(
            {
                "network": run.network,
                "method": run.method.replace("_", " "),
                "RMS error, mm": _cell(raw, "rms_head_error_mm"),
                "coverage": _cell(raw, "interval95_coverage"),
                "the paper's": _PAPER_COVERAGE.get(run.method, "") if run.network == "cnn" else "",
                "MPIW at 95%, mm": _cell(raw, "mpiw_at_95_coverage_mm"),
                "NLL": _cell(raw, "head_nll", 2),
                "conformal coverage": _cell(conformal, "interval95_coverage"),
                "conformal MPIW, mm": _cell(conformal, "mpiw_mm"),
            }
        )
    return rows


def by_energy(scores: dict[str, list[dict[str, Any]]], name: str) -> Rows:
    """Returns one row for each model's groups; for the direction, the paper's row comes last."""
    is_direction = name.endswith("_deg")
    rows: Rows = [
        {"model": model.replace("_", " ")}
        | {f"{group['energy_keV']:g} keV": _cell(group, name, 0 if is_direction else 3) for group in groups}
        for model, groups in scores.items()
    ]
    paper = {f"{energy} keV": degrees for energy, degrees in _PAPER_DIRECTION_DEG.items()}
    if is_direction:
        rows.append({column: paper.get(column, "") for column in rows[0]} | {"model": "the paper, on its own data"})
    return rows


def on_other_voxels(results: dict[str, Result], folder: Path, drift_mm: float) -> dict[str, list[dict[str, Any]]]:
    """Scores the given runs and the shipped model on the same voxels from another program."""
    voxels = read_voxels(folder / "voxels.csv.gz", folder / "truth.csv.gz")
    voxels = voxels.select(np.flatnonzero(truth_of(voxels).drift_mm == drift_mm))
    models = {name: load_model(result.folder) for name, result in results.items()} | {"shipped": load_model()}
    return {
        name: metrics(model.predict(voxels, mixture=False), truth_of(voxels))["groups"]
        for name, model in models.items()
    }


def budget(config: ConfigDict, results: dict[str, dict[float, Result]]) -> Rows:
    return [
        {
            "run": name,
            "drifts": len(by_drift),
            "training events": f"{len(next(iter(by_drift.values())).sample.training):,}",
            "epochs": f"{config.runs[name].epochs:g}",
            "direction epochs": f"{config.runs[name].direction_epochs:g}",
            "CPU-minutes of training": f"{sum(result.cpu_s for result in by_drift.values()) / 60:.1f}",
        }
        for name, by_drift in results.items()
    ]
