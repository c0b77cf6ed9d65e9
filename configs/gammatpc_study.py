"""The studies of arXiv:2207.07805: each uncertainty method on the paper's CNN, and on our sparse encoder.

    python -m experiments.gammatpc_study --config=configs/gammatpc_study.py:VARIANT --workdir=runs/study

    paper  the paper's budgets, for an accelerator: 200 epochs, 20 for the direction, 1,500 for the final model
    cpu    the same data with few epochs, in about 90 CPU-minutes; docs/electron-study.md has its results
    smoke  a few steps of each figure's models, for tests

To compare a method or a network of your own, add an entry to `config.runs`. A run's own `model` and
`train` settings replace the config's: change them as in --config.runs.cnn_mixture.train.learning_rate=1e-3.
"""

from typing import Any

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults

# Changes to `config.model`. The paper's dropout rates are those of its Monte Carlo dropout; it gives no others.
_METHODS: dict[str, dict[str, Any]] = {
    "deterministic": {"head": "squared"},
    "ensemble": {"head": "squared", "members": 15},
    "dropout": {"head": "squared", "dropout": 0.25, "dense_dropout": 0.1, "passes": 50},
    "probabilistic": {"head": "gaussian"},
    "evidential": {"head": "evidential", "evidential_coefficient": 1.0},
    "tuned_evidential": {"head": "evidential", "evidential_coefficient": 0.02},
    "mixture": {"head": "mixture"},
}
_NETWORKS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "cnn": ({"dropout": 0.05}, {"batch_size": 32, "optimizer": "adamw", "learning_rate": 3e-3, "weight_decay": 0.0}),
    "sparse": ({}, {"batch_size": 256, "optimizer": "muon", "learning_rate": 4e-3, "weight_decay": 0.1}),
}
# On so few events, the sparse encoder overfits after a few epochs.
_EPOCHS = {"paper": {"cnn": 200, "sparse": 4}, "cpu": {"cnn": 4, "sparse": 4}, "smoke": {"cnn": 1, "sparse": 1}}


def _run(network: str, method: str, variant: str) -> ConfigDict:
    model, train = _NETWORKS[network]
    run = ConfigDict()
    run.network, run.method = network, method  # Its place in the tables.
    run.model, run.train = ConfigDict({"encoder": network} | model | _METHODS[method]), ConfigDict(train)
    run.epochs = float(_EPOCHS[variant][network])
    run.direction_epochs = min(run.epochs, 20.0) if method == "deterministic" else 0.0
    run.test_fraction = 0.1 if method == "deterministic" else 0.075
    return run


def get_config(variant: str = "cpu") -> ConfigDict:
    if variant not in _EPOCHS:
        raise ValueError(f"unknown variant {variant!r}; choose {', '.join(_EPOCHS)}")
    config = defaults.get_config()
    config.study = study = ConfigDict()
    study.electrons = 24_472
    study.calibration_electrons = 2000
    study.energies_keV = (50.0, 300.0, 500.0, 750.0, 1000.0)
    study.drifts_mm = (10.0, 50.0, 100.0, 200.0)  # Each gets its own model.
    study.table_drift_mm = 50.0
    study.network_in_figures = "cnn"  # Its runs `deterministic` and `tuned_evidential` make the figures.
    networks, methods = list(_NETWORKS), list(_METHODS)
    if variant == "smoke":
        study.electrons, study.calibration_electrons, study.drifts_mm = 800, 100, (50.0, 200.0)
        study.network_in_figures, networks, methods = "sparse", ["sparse"], ["deterministic", "tuned_evidential"]
        config.model.width, config.model.blocks = 32, 1
    config.runs = ConfigDict({f"{n}_{m}": _run(n, m, variant) for n in networks for m in methods})
    if variant == "cpu":
        config.train.members_at_once = 1
    if variant == "paper":
        config.runs.cnn_tuned_evidential.epochs, config.runs.cnn_tuned_evidential.train.learning_rate = 1500.0, 5e-5
    return config
