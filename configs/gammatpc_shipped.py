"""The model that ships in the package. It takes about 75 CPU-minutes, and docs/electron-results.md has its scores.

gammatpc train --config=configs/gammatpc_shipped.py --workdir=runs/shipped
cp runs/shipped/model.h5 gammatpc_jax/data/
"""

from ml_collections import ConfigDict

from gammatpc_jax import config as defaults


def get_config() -> ConfigDict:
    config = defaults.get_config()
    config.model.width = 192
    config.model.blocks = 6
    config.train.steps = 20_000
    config.train.batch_size = 1024
    config.train.learning_rate = 2e-3
    config.train.weight_decay = 0.05
    config.train.warmup_fraction = 0.01
    config.train.decay_fraction = 0.8
    return config
