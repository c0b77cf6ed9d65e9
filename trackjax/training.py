"""The training loop of every model in the project."""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from trackjax import checkpoints, devices, hosts, workdirs
from trackjax.curves import Curves
from trackjax.errors import InputError

PyTree = Any
History = list[dict[str, float]]
_STEPS_AHEAD = 2


class Loss(Protocol):
    def __call__(self, params: PyTree, batch: PyTree, key: jax.Array, /) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns one loss per example, `[batch]`, and named values whose means go in the history."""


class Trained(NamedTuple):
    params: PyTree  # NumPy arrays.
    history: History  # One row per logging interval: `step`, `loss` and the loss function's own values.


def make_optimizer(train: ConfigDict) -> optax.GradientTransformation:
    """Returns the optimiser that `config.train` describes."""
    warmup = max(round(train.warmup_fraction * train.steps), 1)
    decay = max(round(train.decay_fraction * train.steps), 1)

    def schedule(step: Any) -> jax.Array:
        return train.learning_rate * jax.numpy.minimum((step + 1) / warmup, (train.steps - step) / decay).clip(0, 1)

    def hidden_matrices(params: PyTree) -> PyTree:
        def layout(path: tuple[Any, ...], leaf: jax.Array) -> Any:
            is_matrix = jax.tree_util.keystr(path[-1:], simple=True) == "kernel" and leaf.ndim == 2
            return optax.contrib.MuonDimensionNumbers() if is_matrix else None

        return jax.tree.map_with_path(layout, params)

    if train.optimizer == "adamw":
        rule = optax.adamw(schedule, weight_decay=train.weight_decay)
    elif train.optimizer == "muon":
        # An update of RMS 0.2 is AdamW's, so one learning rate serves both kinds of parameter.
        rule = optax.contrib.muon(
            schedule, weight_decay=train.weight_decay, muon_weight_dimension_numbers=hidden_matrices, consistent_rms=0.2
        )
    else:
        raise InputError(f"train.optimizer is {train.optimizer!r}; choose adamw or muon")
    return optax.chain(optax.clip_by_global_norm(train.max_gradient_norm), rule)


def _make_step(loss: Loss, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def take_step(state: PyTree, batch: PyTree, key: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
        def mean_loss(params: PyTree) -> tuple[jax.Array, dict[str, jax.Array]]:
            losses, values = loss(params, batch, key)
            return losses.mean(), {name: value.mean() for name, value in ({"loss": losses} | values).items()}

        gradients, values = jax.grad(mean_loss, has_aux=True)(state["params"])
        updates, optimizer_state = optimizer.update(gradients, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer_state}, values

    return take_step


def _for_members(take_step: Callable[..., Any], members: int, *, at_once: int, shards: int) -> Callable[..., Any]:
    """Lifts a step over an ensemble. Each member has its own optimiser state, clipping and key."""

    def in_turn(by_member: PyTree) -> Any:
        return jax.lax.map(lambda one: take_step(*one), by_member, batch_size=at_once if at_once > 1 else None)

    def take_steps(state: PyTree, batch: PyTree, key: jax.Array) -> Any:
        by_member = state, jax.tree.map(lambda array: array.swapaxes(0, 1), batch), jax.random.split(key, members)
        if not 0 < at_once < members // shards:
            return jax.vmap(take_step)(*by_member)
        if shards == 1:
            return in_turn(by_member)
        # The shards work side by side, each through its own members.
        by_shard = jax.tree.map(lambda array: array.reshape(shards, members // shards, *array.shape[1:]), by_member)
        return jax.tree.map(lambda array: array.reshape(members, *array.shape[2:]), jax.vmap(in_turn)(by_shard))

    return take_steps


class _Stepper:
    """The compiled parts of a run, and where their arrays lie on the mesh."""

    def __init__(self, config: ConfigDict, init: Callable[[jax.Array], PyTree], loss: Loss, members: int) -> None:
        mesh, self._init, self._members = devices.training_mesh(members), init, members
        if config.train.batch_size % mesh.shape["batch"]:
            raise InputError(f"train.batch_size must be a multiple of the {mesh.shape['batch']} devices that share it")
        by_member = ["members"] if members > 1 else []
        self.state_sharding = NamedSharding(mesh, PartitionSpec(*by_member))
        self._batch_sharding = NamedSharding(mesh, PartitionSpec("batch", *by_member))
        self._init_key, step_key = jax.random.split(jax.random.key(config.seed))
        self._optimizer = make_optimizer(config.train)
        one_step = _make_step(loss, self._optimizer)
        if members > 1:
            at_once = config.train.members_at_once
            one_step = _for_members(one_step, members, at_once=at_once, shards=mesh.shape["members"])
        self._take_step = jax.jit(
            lambda state, batch, step: one_step(state, batch, jax.random.fold_in(step_key, step)),
            out_shardings=(self.state_sharding, NamedSharding(mesh, PartitionSpec())),
            donate_argnums=0,
        )

    def fresh_state(self, start: PyTree) -> PyTree:
        def fresh_member(key: jax.Array, given: PyTree) -> PyTree:
            params = self._init(key) if given is None else given
            return {"params": params, "optimizer": self._optimizer.init(params)}

        @functools.partial(jax.jit, out_shardings=self.state_sharding)
        def fresh(key: jax.Array, given: PyTree) -> PyTree:
            if self._members == 1:
                return fresh_member(key, given)
            return jax.vmap(fresh_member)(jax.random.split(key, self._members), given)

        return fresh(self._init_key, start)

    def __call__(self, state: PyTree, batch: PyTree, step: int) -> tuple[PyTree, dict[str, jax.Array]]:
        return self._take_step(state, devices.put(batch, self._batch_sharding), np.int32(step))


class _Journal:
    """The history, and all that a run keeps in its folder. Every host calls it alike; the first one writes."""

    def __init__(self, workdir: Path, settings: ConfigDict) -> None:
        self._folder, self._settings, self._curves = workdir / "checkpoints", settings, Curves(workdir)
        self.history: History = []
        self._wall_times_s: list[float] = []
        self._saved_at_s = time.monotonic()

    def resume(self, fresh: PyTree, sharding: NamedSharding) -> PyTree:
        """Returns the last checkpoint's state, or else `fresh`."""
        if saved := hosts.from_first(lambda: checkpoints.restore(self._folder, fresh)):
            self.history = saved.log["history"]
            self._wall_times_s = saved.log.get("wall_times_s") or [time.time()] * len(self.history)
        hosts.from_first(lambda: self._curves.start(self.history, self._wall_times_s))
        return devices.put(jax.tree.unflatten(jax.tree.structure(fresh), saved.leaves), sharding) if saved else fresh

    def add(self, row: dict[str, float], state: PyTree) -> None:
        """Adds a row to the history, and saves `state` if it is time to."""
        self.history.append(row)
        self._wall_times_s.append(time.time())
        is_due = hosts.from_first(lambda: time.monotonic() - self._saved_at_s >= self._settings.checkpoint_every_s)
        if is_due or row["step"] == self._settings.steps:
            log = {"history": self.history, "wall_times_s": self._wall_times_s}
            checkpoint = checkpoints.Checkpoint(jax.tree.leaves(devices.to_host(state)), log)
            hosts.from_first(lambda: checkpoints.save(self._folder, int(row["step"]), checkpoint))
            self._saved_at_s = time.monotonic()
        hosts.from_first(lambda: self._curves.update(self.history, self._wall_times_s))

    def close(self) -> None:
        self._curves.close()


def _summarise(step: int, values: list[dict[str, jax.Array]], state: PyTree) -> dict[str, float]:
    values, params = jax.device_get(values), devices.to_host(state["params"])
    row = {"step": step} | {name: float(np.mean([value[name] for value in values])) for name in values[0]}
    if not (np.isfinite(row["loss"]) and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))):
        raise InputError(f"training diverged by step {step}; the last good checkpoint is kept. Lower the learning rate")
    return row


def _take_steps(
    settings: ConfigDict, stepper: _Stepper, journal: _Journal, state: PyTree, batch_at: Callable[[int], PyTree]
) -> PyTree:
    done, pending = int(journal.history[-1]["step"]) if journal.history else 0, []
    bar = tqdm(
        total=settings.steps, initial=done, desc="training", unit="step", mininterval=1.0, disable=not hosts.is_first()
    )
    with bar:
        for step in range(done + 1, settings.steps + 1):
            state, values = stepper(state, batch_at(step - 1), step - 1)
            pending.append(values)
            # A long queue of steps holds their batches, and can deadlock XLA's CPU devices in an all-reduce.
            jax.block_until_ready(pending[-_STEPS_AHEAD - 1 : -_STEPS_AHEAD])
            bar.update()
            if step % settings.log_every_steps == 0 or step == settings.steps:
                journal.add(_summarise(step, pending, state), state)
                pending.clear()
                bar.set_postfix(loss=journal.history[-1]["loss"], refresh=False)
    return state


def train(
    config: ConfigDict,
    workdir: str | Path,
    *,
    init: Callable[[jax.Array], PyTree],
    loss: Loss,
    batch_at: Callable[[int], PyTree],
    inputs: dict[str, Any] | None = None,
    members: int = 1,
    start: PyTree = None,
) -> Trained:
    """Minimises the mean of `loss`, resuming from `workdir` if it holds part of the same run.

    Of several joined hosts, all make the same call and get the same result; only the first uses `workdir`.

    Args:
        config: the whole run's settings, saved in `workdir`. The loop reads `seed` and `train`.
        workdir: receives `config.json`, `history.csv`, TensorBoard's events and `checkpoints/`.
        init: key to fresh parameters, such as a Flax module's `init`.
        loss: compiled once per batch shape, over a mesh of every device.
        batch_at: step number to a batch, whose leading axes are split over the devices. It must depend on the step
            alone, as the loop's own keys do, for a resumed run to repeat an unbroken one.
        inputs: whatever else decides the result; a resumed run must match it, as it must match `config`.
        members: above 1, trains an ensemble, shared out over the devices. `init` and `loss` still see one member; the
            result gains a first axis, and batches are `[batch, members, ...]`.
        start: parameters to go on from, in place of fresh ones.
    """
    settings, workdir = config.train, Path(workdir).resolve()
    if min(settings.steps, settings.batch_size, settings.log_every_steps) < 1:
        raise InputError("train.steps, train.batch_size and train.log_every_steps must be at least 1")
    stepper = _Stepper(config, init, loss, members)
    with workdirs.claim(workdir, config, inputs), contextlib.closing(_Journal(workdir, settings)) as journal:
        state = journal.resume(stepper.fresh_state(start), stepper.state_sharding)
        state = _take_steps(settings, stepper, journal, state, batch_at)
    return Trained(devices.to_host(state["params"]), journal.history)
