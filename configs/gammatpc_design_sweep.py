"""The designer's question: head error, direction error and ARM against pixel pitch, drift length and noise.

    gammatpc sweep --config=configs/gammatpc_design_sweep.py[:VARIANT] --workdir=runs/design

    (none)  each setting in turn about the paper's detector, at about a CPU-minute a point
    grid    every combination, with ten times the training and the photons, for a cluster

Each point tunes the shipped model to its detector, tests it on 1 MeV electrons half a cell from the anode, and measures
a 1 MeV source with it. The threshold stays at three times the noise.
"""

import hashlib

from ml_collections import ConfigDict

import gammatpc_jax
from gammatpc_jax import config as defaults
from trackjax.errors import InputError
from trackjax.sweeps import Figures, Point, Sweep, grid

_ERRORS = ("median_head_error_mm", "median_direction_error_deg")
_VALUES = {
    "detector.pitch_mm": [0.25, 0.5, 1.0],
    "telescope.volume.cell_drift_mm": [87.5, 175.0, 350.0],
    "detector.noise_e": [15.0, 30.0, 60.0],
}


def get_config(variant: str = "") -> ConfigDict:
    if variant not in ("", "grid"):
        raise InputError(f"there is no variant {variant!r}; the only one is grid")
    config, scale = defaults.get_config(), 10 if variant else 1
    config.train.update(steps=400 * scale, learning_rate=1e-3)
    config.calibration.update(events=10_000 * scale, energy_bins=4, drift_bins=2)
    config.evaluation.update(energies_keV=(1000.0,), tracks=2000 * scale)
    config.telescope.update(photons=30_000 * scale, measurements=("fast",), table_tracks=100 * scale)
    config.telescope.image.most_cones = 1000
    return config


def _measure(point: Point) -> Figures:
    config = point.config.copy_and_resolve_references()
    longest_mm = config.telescope.volume.cell_drift_mm
    config.detector.threshold_e = 3 * config.detector.noise_e
    config.data.drift_knots_mm = tuple(longest_mm * share for share in (0.03, 0.15, 0.4, 0.7, 1.05))
    config.evaluation.drifts_mm = (longest_mm / 2,)
    electrons = point.run("run", config=config, start=gammatpc_jax.model_path())
    settings = hashlib.sha256(config.telescope.to_json().encode()).hexdigest()[:8]  # Each keeps its own results.
    photons = point.run("telescope", config=config, model=point.folder, workdir=point.folder / f"telescope-{settings}")
    figures: dict[str, float | None] = {}
    for name in _ERRORS:
        figures |= {name: electrons[f"overall.{name}"], f"{name}_sigma": electrons[f"overall.errors.{name}"]}
    arm = f"measurements.{config.telescope.measurements[0]}.line."
    return figures | {
        "arm_fwhm_deg": photons[arm + "lorentz_fwhm_deg"],
        "arm_fwhm_deg_sigma": photons[arm + "lorentz_fwhm_error_deg"],
        "effective_area_cm2": photons[arm + "effective_area_cm2"],
    }


def get_sweep(variant: str = "") -> Sweep:
    middle = {name: values[1] for name, values in _VALUES.items()}
    in_turn = [middle | {name: value} for name, values in _VALUES.items() for value in values[::2]]
    return Sweep(grid(_VALUES) if variant else [middle, *in_turn], _measure, [*_ERRORS, "arm_fwhm_deg"])
