"""Puts the study's report together."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.gammatpc_study import figures, tables
from experiments.gammatpc_study.runs import Result, Study
from experiments.gammatpc_study.tables import truth_of
from gammatpc_jax import Heads, Truth, metrics, plots
from gammatpc_jax.reconstruction.evaluation import CURVE_LEVELS
from trackjax.report import Section, write_results


def _seen(result: Result) -> tuple[Heads, Truth]:
    """Leaves out events flagged as lost, whose error is the size of the noise window, and energies that mostly are."""
    seen, energy_keV = result.test.has_signal, truth_of(result.sample.test).energy_keV
    for energy in np.unique(energy_keV):
        seen[energy_keV == energy] &= seen[energy_keV == energy].mean() > 0.5
    rows = np.flatnonzero(seen)
    return result.test.select(rows), truth_of(result.sample.test.select(rows))


def _events(result: Result) -> figures.Events:
    return figures.events_of(*_seen(result))


def _display(result: Result, *, worst: bool, pitch_mm: float) -> Figure:
    events = figures.events_of(result.test, truth_of(result.sample.test))
    energetic = np.flatnonzero(events.energy_keV == events.energy_keV.max())
    ranked = energetic[np.argsort(events.distance_mm[energetic])]
    return plots.event_display(result.sample.test, result.test, ranked[-1 if worst else 0], pitch_mm=pitch_mm)


def _deterministic(study: Study, by_drift: dict[float, Result], groups: list[dict[str, Any]]) -> list[Section]:
    drift_mm = study.config.study.table_drift_mm
    events, at_drift = _events(by_drift[drift_mm]), [group for group in groups if group["drift_mm"] == drift_mm]
    return [
        Section(
            "Figures 4 and 5: errors of the deterministic network",
            f"At {drift_mm:g} mm of drift. The outer bins hold the overflow.",
            tables.by_energy({"mean head error, mm": at_drift}, "mean_head_error_mm")
            + tables.by_energy({"RMS head error, mm": at_drift}, "rms_head_error_mm"),
            [
                figures.histograms(events, "off_mm", "error on x, y or z, mm", (-1.0, 1.0)),
                figures.histograms(events, "distance_mm", "distance from the true head, mm", (0.0, 2.0)),
            ],
        ),
        Section(
            "Figure 6: error against drift",
            "Each drift has its own network. The paper has just over 0.6 mm at 1 MeV and 50 mm. All figures "
            "leave out events flagged as lost in the noise, and any point at which most are.",
            figures=[figures.errors_against_drift(groups)],
        ),
        Section(
            "Figure 8: the direction network",
            "The table has the median angle from the true direction, in degrees.",
            tables.by_energy({"ours": at_drift}, "median_direction_error_deg"),
            [figures.histograms(events, "cosine", "cosine of the direction's error", (-1.0, 1.0))],
        ),
        Section(
            "Figure 9: how long an electron keeps its direction",
            figures=[figures.straightness(study.config.study.energies_keV)],
        ),
    ]


def _evidential(study: Study, by_drift: dict[float, Result]) -> list[Section]:
    drift_mm, pitch_mm = study.config.study.table_drift_mm, study.config.detector.pitch_mm
    events, top_keV = _events(by_drift[drift_mm]), max(study.config.study.energies_keV)
    return [
        Section(
            "Figure 10: events, by the tuned evidential network",
            f"At {top_keV:g} keV: the worst at {drift_mm:g} mm of drift, and the best at {max(by_drift):g} mm.",
            figures=[
                _display(by_drift[drift_mm], worst=True, pitch_mm=pitch_mm),
                _display(by_drift[max(by_drift)], worst=False, pitch_mm=pitch_mm),
            ],
        ),
        Section(
            "Figures 11 and 12: predicted and true error",
            f"At {drift_mm:g} mm, and in the first picture at {top_keV:g} keV. The predicted error is the half width "
            "of an axis' 68.3% interval.",
            figures=[
                figures.variance_against_error(events.at(top_keV)),
                figures.histograms(events, "distance_mm", "distance from the true head, mm", (0.0, 2.0)),
            ],
        ),
        Section(
            "Figure 13: RMS error against drift",
            "The bars are the paper's systematic ones, from inverse-gamma fits to slices of Figure 11.",
            figures=[figures.rms_against_drift({drift: _events(result) for drift, result in by_drift.items()})],
        ),
        Section("Figure 14: cutting on the uncertainty", f"At {drift_mm:g} mm.", figures=[figures.cut_curves(events)]),
    ]


def _methods(study: Study, scores: dict[str, dict[str, Any]]) -> Section:
    runs, curves = study.config.runs, []
    for network in dict.fromkeys(runs[name].network for name in scores):
        own = {
            name.replace("_", " "): both["raw"]["overall"]
            for name, both in scores.items()
            if runs[name].network == network
        }
        curves.append(plots.calibration_figure(own, CURVE_LEVELS))
    return Section(
        "Table 1: the uncertainty methods",
        f"All energies at {study.config.study.table_drift_mm:g} mm, on the same test events. The RMS error is of the "
        "distance. Coverage is that of 95% intervals on x, y and z; MPIW is their mean width, once stretched until 95% "
        "hold the truth. NLL is in nats, of a density per mm³. The conformal columns are calibrated on other events, "
        "by measured energy. Errors are statistical.",
        tables.table_1(study.config, scores),
        curves,
    )


def _other_program(scores: dict[str, list[dict[str, Any]]]) -> list[Section]:
    return [
        Section("On Geant4's voxels: mean head error, mm", rows=tables.by_energy(scores, "mean_head_error_mm")),
        Section(
            "On Geant4's voxels: median direction error, degrees",
            rows=tables.by_energy(scores, "median_direction_error_deg"),
        ),
    ]


def write_study(study: Study, results: dict[str, dict[float, Result]], geant4: Path) -> None:
    """Writes `metrics.json` and `report.html`, and prints the tables."""
    config, settings = study.config, study.config.study
    at_drift = {name: by_drift[settings.table_drift_mm] for name, by_drift in results.items()}
    plain, tuned = (results[name] for name in study.in_figures)
    groups = [g for result in plain.values() for g in metrics(*_seen(result))["groups"]]
    scores: dict[str, Any] = {"version": 1, "methods": tables.compare_methods(at_drift), "deterministic": groups}
    sections = [_methods(study, scores["methods"]), *_deterministic(study, plain, groups), *_evidential(study, tuned)]
    if geant4.is_dir():
        runs = config.runs
        directed = {n: r for n, r in at_drift.items() if runs[n].direction_epochs or runs[n].model.head == "mixture"}
        scores["geant4"] = tables.on_other_voxels(directed, geant4, settings.table_drift_mm)
        sections += _other_program(scores["geant4"])
    sections.append(Section("Budget", rows=tables.budget(config, results), code=config.to_json(indent=2)))
    write_results(study.workdir, "The GammaTPC paper, rerun", scores, sections)
