"""Two settings of the GammaTPC paper's uncertainty methods, at 50 mm of drift.

    gammatpc sweep --config=configs/gammatpc_sweeps.py:VARIANT --workdir=runs/VARIANT
    gammatpc search --config=configs/gammatpc_sweeps.py:evidential --workdir=runs/search

    evidential  the coefficient of the evidential regulariser
    ensemble    the number of members of a bootstrap ensemble

The intervals are left uncalibrated, since their honesty is what these settings change. The encoder is the sparse one;
`--config.model.encoder=cnn` takes the paper's. Add `,smoke` to a variant for points that take seconds.
"""

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults
from trackjax.search import Range, Search
from trackjax.sweeps import Sweep, grid

_HEADS = {"evidential": "evidential", "ensemble": "squared"}
_VALUES: dict[str, dict[str, list[float]]] = {
    "evidential": {"model.evidential_coefficient": [0.001, 0.005, 0.02, 0.1, 0.3, 1.0]},
    "ensemble": {"model.members": [2, 3, 5, 10, 15]},
}


def get_config(variant: str = "evidential") -> ConfigDict:
    name, _, size = variant.partition(",")
    if name not in _HEADS:
        raise ValueError(f"unknown variant {name!r}; choose {' or '.join(_HEADS)}")
    config = defaults.get_config(size)
    config.model.head = _HEADS[name]
    config.data.drift_knots_mm, config.evaluation.drifts_mm = (50.0, 50.0), (50.0,)
    config.calibration.events = 0
    return config


def get_sweep(variant: str = "evidential") -> Sweep:
    plotted = ["mean_head_error_mm", "interval95_coverage", "mpiw_at_95_coverage_mm"]
    return Sweep(grid(_VALUES[variant.partition(",")[0]]), plotted=plotted)


def get_search(variant: str = "evidential") -> Search:
    space = {"train.learning_rate": Range(3e-4, 1e-2, log=True), "model.dropout": Range(0.0, 0.2)}
    if variant.startswith("evidential"):
        space["model.evidential_coefficient"] = Range(1e-3, 1.0, log=True)
    return Search(space, objective="overall.mpiw_at_95_coverage_mm", trials=30)
