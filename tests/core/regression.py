"""A linear fit with known slopes, small enough to train many times."""

import jax
import numpy as np
from ml_collections import ConfigDict

from trackjax import training
from trackjax.training_config import training_defaults

SLOPES = np.array([[1.0, -2.0], [0.5, 3.0], [0.0, 1.0]], np.float32)


def settings(**changes):
    config = ConfigDict({"seed": 0, "train": training_defaults()})
    config.train.update({"steps": 300, "batch_size": 16, "learning_rate": 0.1, "log_every_steps": 100} | changes)
    return config


def short_settings(**changes):
    """Stops far from the optimum, where a wrong step would still show. Saves at steps 4, 8 and 12."""
    return settings(**{"steps": 12, "log_every_steps": 4, "checkpoint_every_s": 0.0} | changes)


def fit(workdir, config, *, members=1, stop_at=None, poison_at=None, on_step=None):
    """Member `m` of an ensemble learns `m + 1` times the slopes."""

    def batch_at(step):
        if step == stop_at:
            raise KeyboardInterrupt
        if on_step:
            on_step(step)
        inputs = np.random.default_rng(step).normal(size=(16, members, 3)).astype(np.float32)
        targets = inputs @ SLOPES * np.arange(1, members + 1, dtype=np.float32)[:, None]
        targets *= np.nan if step == poison_at else 1
        return (inputs, targets) if members > 1 else (inputs[:, 0], targets[:, 0])

    def loss(params, batch, key):
        residuals = batch[0] @ params["kernel"] - batch[1] - 0.01 * jax.random.normal(key, (16, 2))
        return (residuals**2).sum(axis=1), {"bias": residuals}

    def init(key):
        return {"kernel": jax.random.uniform(key, (3, 2))}

    return training.train(config, workdir, init=init, loss=loss, batch_at=batch_at, members=members)


def kernel(trained):
    return trained.params["kernel"]
