"""Trains a model with the shared loop: on a stream of events that never repeats, or in epochs over given voxels."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax import keys
from gammatpc_jax.config import get_config
from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Tracks, Voxels
from gammatpc_jax.reconstruction import examples
from gammatpc_jax.reconstruction.checks import check_voxels
from gammatpc_jax.reconstruction.clusters import MAX_EVENTS
from gammatpc_jax.reconstruction.inference import Model, load_model, model_path
from gammatpc_jax.reconstruction.networks import expected_head, make_predictor
from gammatpc_jax.reconstruction.seams import Encoder, Labels, Views
from trackjax import training, workdirs
from trackjax.errors import InputError

_EVENTS_PER_BLOCK = 2**14
_BATCHES_FOR_STATISTICS = 32


def _check(config: ConfigDict, own: Tracks | Voxels | None) -> None:
    Detector(**config.detector).check()
    for name in ("energy_knots_keV", "drift_knots_mm"):
        knots = np.asarray(config.data[name], float)
        if knots.ndim != 1 or not knots.size or not (knots > 0).all() or (np.diff(knots) < 0).any():
            raise InputError(f"data.{name} must be positive numbers in rising order")
    if config.train.batch_size < 1:
        raise InputError("train.batch_size must be at least 1")
    if isinstance(own, Voxels):
        if own.truth is None or len(own) > MAX_EVENTS:
            raise InputError(f"voxels to train on need their truth, and may hold at most {MAX_EVENTS:,} events")
        check_voxels(own, Detector(**config.detector))


class Batches:
    """Each step's batch, from the step's number alone. A round is a block of fresh events, or an epoch of voxels."""

    def __init__(self, config: ConfigDict, encoder: Encoder, own: Tracks | Voxels | None, *, members: int) -> None:
        self._config, self._encoder, self._own, self.members = config, encoder, own, members
        size = config.train.batch_size
        if isinstance(own, Voxels):
            self._fixed = examples.examples_of(own, Detector(**config.detector), encoder)
            self._steps_per_round = math.ceil(len(self._fixed.rows) / size)
        else:
            self._steps_per_round = max(min(math.ceil(_EVENTS_PER_BLOCK / size), config.train.steps), 1)
        self._round = functools.lru_cache(maxsize=1)(self._make_round)

    def _make_round(self, number: int) -> examples.Examples:
        """Returns examples whose `rows` are `[events, members]`, in the order to train on them."""
        config, count = self._config, self._steps_per_round * self._config.train.batch_size
        if isinstance(self._own, Voxels):
            pool, pool_number = self._fixed, 0
        else:
            key = jax.random.fold_in(keys.stream_key(config.seed, keys.TRAINING), number)
            pool, pool_number = examples.fresh_examples(key, config, self._encoder, count, self._own), number
        rows = pool.rows[:, None]
        if self.members > 1:  # Each member keeps one resample of a pool, through all its epochs.
            rows = np.random.default_rng([config.seed, 0, pool_number]).choice(pool.rows, (len(rows), self.members))
        if isinstance(self._own, Voxels):
            rows = np.random.default_rng([config.seed, 1, number]).permutation(rows)
        return pool._replace(rows=np.resize(rows, (count, self.members)))

    def __call__(self, step: int) -> tuple[Views, Labels]:
        number, place = divmod(step, self._steps_per_round)
        *pool, rows = self._round(number)
        rows = rows.reshape(self._steps_per_round, -1, self.members)[place]
        views, labels = jax.tree.map(lambda a: a.take(rows if self.members > 1 else rows[:, 0], axis=0), pool)
        return self._encoder.trim(views), labels


def _fit(
    config: ConfigDict,
    workdir: Path,
    network: Any,
    batches: Batches,
    *,
    arguments: Callable[[Views, Labels], tuple[Any, ...]],
    **options: Any,
) -> tuple[dict[str, Any], training.History]:
    """Returns the Flax variables that minimise `network.loss(*arguments(*batch))`; `options` go to the loop."""
    members = batches.members

    def run(params: Any, batch: Any, key: jax.Array) -> Any:
        given = arguments(*batch)
        return network.apply(params, *given, rngs={"dropout": key}, mutable=["batch_stats"], method=network.loss)

    # Before the workdir is claimed, so that settings that cannot be simulated leave no trace.
    first = jax.tree.map(lambda array: array[:, 0] if members > 1 else array, batches(0))
    trained = training.train(
        config,
        workdir,
        init=lambda key: {"params": network.init(key, *arguments(*first), method=network.loss)["params"]},
        loss=lambda *given: run(*given)[0],
        batch_at=batches,
        members=members,
        **options,
    )

    # Batch normalisation gets its statistics from the finished weights; a running mean would lag behind a short run.
    def statistics(params: Any, batch: Any, key: jax.Array) -> Any:
        return run(params, batch, key)[1]

    measure = jax.jit(statistics if members == 1 else jax.vmap(statistics, in_axes=(0, 1, None)))
    steps = range(min(_BATCHES_FOR_STATISTICS, config.train.steps))
    measured = [measure(trained.params, batches(steps[0]), jax.random.key(0))]
    if jax.tree.leaves(measured):
        measured += [measure(trained.params, batches(step), jax.random.key(step)) for step in steps[1:]]
    return trained.params | jax.tree.map(lambda *values: np.mean(values, axis=0), *measured), trained.history


def _spans(config: ConfigDict, own: Tracks | Voxels | None) -> list[tuple[float, float]]:
    """Returns the range of the training events' energies, and of their drifts."""
    energies_keV, drifts_mm = config.data.energy_knots_keV, config.data.drift_knots_mm
    if isinstance(own, Tracks):
        energies_keV = own.energy_keV
    elif own and own.truth:
        energies_keV, drifts_mm = own.truth.energy_keV, own.truth.drift_mm
    return [(float(np.min(values)), float(np.max(values))) for values in (energies_keV, drifts_mm)]


def _inputs(own: Tracks | Voxels | None, start: Any) -> dict[str, str]:
    numbers = [array for array in jax.tree.leaves(own) if np.asarray(array).dtype != object]
    given = {"tracks_sha256": numbers, "start_sha256": jax.tree.leaves(start)}
    return {name: workdirs.digest(map(np.asarray, arrays)) for name, arrays in given.items() if arrays}


def _with_network_of(start: Model, config: ConfigDict) -> ConfigDict:
    if config.model.to_dict() not in (get_config().model.to_dict(), start.config.model.to_dict()):
        raise InputError("training that goes on from a model keeps its network, so leave config.model as it is")
    config = config.copy_and_resolve_references()
    config.model = start.config.model
    return config


def train_model(
    config: ConfigDict, workdir: str | Path, own: Tracks | Voxels | None = None, *, start: Model | None = None
) -> tuple[Model, training.History]:
    """Trains on freshly simulated tracks, or on `own`, and saves the model in `workdir`. An unfinished run resumes.

    Given a model to `start` from, it takes that one's network and weights, but not its calibration.
    """
    _check(config, own)
    config, workdir = _with_network_of(start, config) if start else config, Path(workdir)
    predictor, weights = make_predictor(config), {"params": start.variables["params"]} if start else None
    network, inputs = predictor.network, _inputs(own, weights)
    batches = Batches(config, network.encoder, own, members=predictor.members)
    variables, history = _fit(config, workdir, network, batches, arguments=lambda *b: b, inputs=inputs, start=weights)

    if config.model.direction_steps > 0:
        second = config.copy_and_resolve_references()
        second.train.steps, located = config.model.direction_steps, dict(variables)
        variables["direction"], _ = _fit(
            second,
            workdir / "direction",
            predictor.direction_network,
            Batches(second, network.encoder, own, members=1),
            arguments=lambda views, labels: (views, expected_head(predictor.locate(located, views)), labels),
            inputs=inputs,
        )

    if not model_path(workdir).exists():  # One that is there is this run's, and may have been calibrated since.
        energy_range_keV, drift_range_mm = _spans(config, own)
        Model(config, variables, energy_range_keV, drift_range_mm).save(workdir)
    return load_model(workdir), history
