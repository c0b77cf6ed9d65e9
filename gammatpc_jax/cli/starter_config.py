"""Settings, a sweep and a search for `gammatpc`, to edit.

    gammatpc run --config=THIS_FILE --workdir=runs/one
    gammatpc sweep --config=THIS_FILE --workdir=runs/sweep
    gammatpc search --config=THIS_FILE --workdir=runs/search

Each run takes a few minutes. With --config=THIS_FILE:smoke, it takes seconds and its model is poor.
"""

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults
from trackjax.search import Range, Search
from trackjax.sweeps import Sweep, grid


def get_config(variant: str = "") -> ConfigDict:
    config = defaults.get_config(variant)  # gammatpc_jax/config.py explains every setting.
    config.detector.pitch_mm = 0.5
    return config


def get_sweep(variant: str = "") -> Sweep:
    return Sweep(
        points=grid({"detector.pitch_mm": [0.3, 0.5, 0.8]}),  # A second setting here gives every combination.
        plotted=["mean_head_error_mm", "median_direction_error_deg"],
    )


def get_search(variant: str = "") -> Search:
    return Search(
        space={"train.learning_rate": Range(3e-4, 1e-2, log=True), "model.width": [64, 128, 192]},
        objective="overall.mean_head_error_mm",  # Any number in a run's metrics.json.
        trials=2 if variant == "smoke" else 12,
    )
