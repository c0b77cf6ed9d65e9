"""The training loop of every model in the project."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from trackjax import tables, workdirs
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


def _for_members(take_step: Callable[..., Any], members: int, at_once: int) -> Callable[..., Any]:
    """Lifts a step over an ensemble. Each member has its own optimiser state, clipping and key."""

    def take_steps(state: PyTree, batch: PyTree, key: jax.Array) -> Any:
        by_member = state, jax.tree.map(lambda array: array.swapaxes(0, 1), batch), jax.random.split(key, members)
        if not 0 < at_once < members:
            return jax.vmap(take_step)(*by_member)
        return jax.lax.map(lambda one: take_step(*one), by_member, batch_size=at_once if at_once > 1 else None)

    return take_steps


def _restore(manager: ocp.CheckpointManager, fresh: PyTree) -> tuple[PyTree, History]:
    if manager.latest_step() is None:
        return fresh, []
    # The fresh state gives the shardings, so a checkpoint opens on any number of devices.
    wanted = ocp.args.Composite(state=ocp.args.StandardRestore(jax.tree.leaves(fresh)), log=ocp.args.JsonRestore())
    saved = manager.restore(manager.latest_step(), args=wanted)
    return jax.tree.unflatten(jax.tree.structure(fresh), saved["state"]), saved["log"]["history"]


def _save(manager: ocp.CheckpointManager, state: PyTree, history: History, workdir: Path) -> None:
    content = ocp.args.Composite(
        state=ocp.args.StandardSave(jax.tree.leaves(state)), log=ocp.args.JsonSave({"history": history})
    )
    manager.save(int(history[-1]["step"]), args=content)
    tables.write_table(workdir / "history.csv", {name: [row[name] for row in history] for name in history[0]})


def _summarise(step: int, values: list[dict[str, jax.Array]], state: PyTree) -> dict[str, float]:
    values = jax.device_get(values)
    row = {"step": step} | {name: float(np.mean([value[name] for value in values])) for name in values[0]}
    if not (np.isfinite(row["loss"]) and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state["params"]))):
        raise InputError(f"training diverged by step {step}; the last good checkpoint is kept. Lower the learning rate")
    return row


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

    Args:
        config: the whole run's settings, saved in `workdir`. The loop reads `seed` and `train`.
        workdir: receives `config.json`, `history.csv` and `checkpoints/`.
        init: key to fresh parameters, such as a Flax module's `init`.
        loss: compiled once per batch shape, over a mesh of every device.
        batch_at: step number to a batch, whose leading axes are split over the devices. It must depend on the step
            alone, as the loop's own keys do, for a resumed run to repeat an unbroken one.
        inputs: whatever else decides the result; a resumed run must match it, as it must match `config`.
        members: above 1, trains an ensemble as one `vmap`. `init` and `loss` still see one member; the result gains a
            first axis, and batches are `[batch, members, ...]`.
        start: parameters to go on from, in place of fresh ones.
    """
    settings, workdir = config.train, Path(workdir).resolve()
    if min(settings.steps, settings.batch_size, settings.log_every_steps) < 1:
        raise InputError("train.steps, train.batch_size and train.log_every_steps must be at least 1")
    if settings.batch_size % jax.device_count():
        raise InputError(f"train.batch_size must be a multiple of the {jax.device_count()} devices")
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    replicated, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    init_key, step_key = jax.random.split(jax.random.key(config.seed))
    optimizer = make_optimizer(settings)
    one_step = _make_step(loss, optimizer)
    if members > 1:
        one_step = _for_members(one_step, members, settings.members_at_once)

    @functools.partial(jax.jit, out_shardings=replicated, donate_argnums=0)
    def take_step(state: PyTree, batch: PyTree, step: jax.Array) -> Any:
        return one_step(state, batch, jax.random.fold_in(step_key, step))

    def fresh_member(key: jax.Array, given: PyTree) -> PyTree:
        params = init(key) if given is None else given
        return {"params": params, "optimizer": optimizer.init(params)}

    def fresh_state(key: jax.Array, given: PyTree) -> PyTree:
        if members == 1:
            return fresh_member(key, given)
        return jax.vmap(fresh_member)(jax.random.split(key, members), given)

    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
    with (
        workdirs.claim(workdir, config, inputs),
        ocp.CheckpointManager(workdir / "checkpoints", options=options) as manager,
    ):
        state, history = _restore(manager, jax.jit(fresh_state, out_shardings=replicated)(init_key, start))
        done, saved_at_s, pending = manager.latest_step() or 0, time.monotonic(), []
        with tqdm(total=settings.steps, initial=done, desc="training", unit="step", mininterval=1.0) as progress:
            for step in range(done + 1, settings.steps + 1):
                state, values = take_step(state, jax.device_put(batch_at(step - 1), split), np.int32(step - 1))
                pending.append(values)
                # A long queue of steps holds their batches, and can deadlock XLA's CPU devices in an all-reduce.
                jax.block_until_ready(pending[-_STEPS_AHEAD - 1 : -_STEPS_AHEAD])
                progress.update()
                if step % settings.log_every_steps and step < settings.steps:
                    continue
                history.append(_summarise(step, pending, state))
                pending.clear()
                progress.set_postfix(loss=history[-1]["loss"], refresh=False)
                if step == settings.steps or time.monotonic() - saved_at_s >= settings.checkpoint_every_s:
                    _save(manager, state, history, workdir)
                    saved_at_s = time.monotonic()
    return Trained(jax.device_get(state["params"]), history)
