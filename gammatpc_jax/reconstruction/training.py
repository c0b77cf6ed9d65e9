"""Trains the network with the shared loop, on a stream of events that never repeats."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Tracks, arrays_of
from gammatpc_jax.reconstruction.examples import make_examples
from gammatpc_jax.reconstruction.inference import Model
from gammatpc_jax.reconstruction.networks import make_network
from trackjax import training, workdirs
from trackjax.errors import InputError

_TRAINING_STREAM = 1  # Folded into the seed; test events have another.
_EVENTS_PER_BLOCK = 2**14


def _check(config: ConfigDict) -> None:
    Detector(**config.detector).check()
    for name in ("energy_knots_keV", "drift_knots_mm"):
        knots = np.asarray(config.data[name], float)
        if knots.ndim != 1 or not knots.size or not (knots > 0).all() or (np.diff(knots) < 0).any():
            raise InputError(f"data.{name} must be positive numbers in rising order")
    if min(*config.model.values(), config.train.batch_size) < 1:
        raise InputError("train.batch_size and every size under `model` must be at least 1")


def train_model(config: ConfigDict, workdir: Path, own: Tracks | None = None) -> tuple[Model, training.History]:
    """Trains on freshly simulated tracks, or on `own`, and saves the model in `workdir`. An unfinished run resumes."""
    _check(config)
    network, batch_size = make_network(config), config.train.batch_size
    key = jax.random.fold_in(jax.random.key(config.seed), _TRAINING_STREAM)
    steps_per_block = max(min(math.ceil(_EVENTS_PER_BLOCK / batch_size), config.train.steps), 1)

    @functools.lru_cache(maxsize=1)
    def block(index: int) -> tuple[Any, ...]:
        return make_examples(jax.random.fold_in(key, index), config, steps_per_block * batch_size, own)

    def batch_at(step: int) -> Any:
        *examples, rows = block(step // steps_per_block)
        start = step % steps_per_block * batch_size
        return jax.tree.map(lambda array: array.take(rows[start : start + batch_size], axis=0), examples)

    def loss(params: Any, batch: Any, _: jax.Array) -> Any:
        return network.apply(params, *batch, method=network.loss)

    views = batch_at(0)[0]  # Before the workdir is claimed, so that settings that cannot be simulated leave no trace.
    inputs = None if own is None else {"tracks_sha256": workdirs.digest(arrays_of(own).values())}
    trained = training.train(
        config, workdir, init=lambda key: network.init(key, views), loss=loss, batch_at=batch_at, inputs=inputs
    )
    energies_keV = config.data.energy_knots_keV if own is None else own.energy_keV
    model = Model(config, trained.params, (float(np.min(energies_keV)), float(np.max(energies_keV))))
    model.save(workdir)
    return model, trained.history
