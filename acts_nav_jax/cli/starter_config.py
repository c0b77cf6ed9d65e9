"""Settings, a sweep and a search for `acts-nav`, to edit.

    acts-nav run --config=THIS_FILE --workdir=runs/one
    acts-nav sweep --config=THIS_FILE --workdir=runs/sweep
    acts-nav search --config=THIS_FILE --workdir=runs/search

Each run takes about a minute. With --config=THIS_FILE:smoke, it takes seconds and its model is poor.
"""

from ml_collections import ConfigDict

from acts_nav_jax import config as defaults
from trackjax.search import Range, Search
from trackjax.sweeps import Sweep, grid


def get_config(variant: str = "") -> ConfigDict:
    config = defaults.get_config()  # acts_nav_jax/config.py explains every setting.
    config.model.kind = "parabola"
    if variant == "smoke":
        config.data.graph_tracks, config.data.network_tracks, config.data.test_tracks = 5000, 2000, 500
        config.train.steps, config.train.batch_size, config.train.log_every_steps = 100, 256, 20
    elif variant:
        raise ValueError(f"unknown variant {variant!r}; the only one is 'smoke'")
    return config


def get_sweep(variant: str = "") -> Sweep:
    return Sweep(
        points=grid({"model.slots": [8, 16, 24]}),  # A second setting here gives every combination.
        plotted=["top1", "top3", "missing_edge"],
    )


def get_search(variant: str = "") -> Search:
    return Search(
        space={"train.learning_rate": Range(2e-3, 1e-1, log=True), "model.width": [4, 8, 16]},
        objective="top1",  # Any number in a run's metrics.json.
        maximize=True,
        trials=2 if variant == "smoke" else 12,
    )
