"""A run's checkpoints: whole arrays with no trace of a device layout, kept by Orbax in process 0 alone."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from trackjax import files, hosts
from trackjax.errors import InputError


class Checkpoint(NamedTuple):
    leaves: list[np.ndarray]  # Of the parameters and the optimiser's state.
    log: dict[str, Any]  # As JSON can hold it.


def _manager(folder: Path) -> ocp.CheckpointManager:
    folder.mkdir(exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        create=False,
        enable_async_checkpointing=False,
        cleanup_tmp_directories=True,  # What a killed run left.
        multiprocessing_options=ocp.options.MultiprocessingOptions(
            active_processes={0} if hosts.are_joined() else None
        ),
    )
    return ocp.CheckpointManager(folder, options=options)


def save(folder: Path, step: int, checkpoint: Checkpoint) -> None:
    """Adds a checkpoint, which appears whole or not at all, and only then removes all but the last two."""
    content = ocp.args.Composite(state=ocp.args.StandardSave(checkpoint.leaves), log=ocp.args.JsonSave(checkpoint.log))
    with files.explaining_full_disk(folder / str(step)), _manager(folder) as manager:
        manager.save(step, args=content)


def restore(folder: Path, like: Any) -> Checkpoint | None:
    """Returns the last checkpoint, if any. The leaves of `like` give the shapes and types."""
    with _manager(folder) as manager:
        if (step := manager.latest_step()) is None:
            return None
        blanks = [np.empty(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(like)]
        wanted = ocp.args.Composite(state=ocp.args.StandardRestore(blanks), log=ocp.args.JsonRestore())
        try:
            saved = manager.restore(step, args=wanted)
        except (ValueError, KeyError, OSError) as error:
            advice = "delete that folder to resume from the one before"
            raise InputError(f"{folder / str(step)} cannot be read ({error!s:.200}); {advice}") from error
    return Checkpoint(saved["state"], saved["log"])
