"""The model that ships in the package. It takes about 105 CPU-minutes, and docs/electron-results.md has its scores.

    gammatpc train --config=configs/gammatpc_shipped.py:first --workdir=runs/first
gammatpc run --config=configs/gammatpc_shipped.py:second --start=runs/first --workdir=runs/shipped
    cp runs/shipped/model.h5 gammatpc_jax/data/
"""

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults


def get_config(variant: str = "first") -> ConfigDict:
    config = defaults.get_config()
    config.model.width = 192
    config.model.blocks = 6
    config.train.steps = 20_000
    config.train.batch_size = 1024
    config.train.learning_rate = 2e-3
    config.train.weight_decay = 0.05
    config.train.warmup_fraction = 0.01
    config.train.decay_fraction = 0.8
    config.calibration.events = 600_000
    config.calibration.energy_bins = 12
    config.calibration.drift_bins = 5
    if variant == "second":  # The same range, with more events near the paper's 50 mm and 0.3 to 1 MeV.
        config.seed = 1
        config.data.energy_knots_keV = (25.0, 110.0, 300.0, 420.0, 560.0, 720.0, 900.0, 1100.0, 1700.0, 3000.0)
        config.data.drift_knots_mm = (8.0, 25.0, 40.0, 50.0, 62.0, 110.0, 220.0)
        config.train.steps, config.train.learning_rate, config.train.decay_fraction = 7000, 6e-4, 0.95
    elif variant != "first":
        raise ValueError(f"unknown variant {variant!r}; choose first or second")
    return config
