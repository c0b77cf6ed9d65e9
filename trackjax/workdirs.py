"""A run's folder belongs to one configuration, and to one process at a time."""

import contextlib
import contextvars
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from trackjax import files, hosts
from trackjax.errors import InputError

RUN_VERSION = 1
MODEL_FILE = "model.h5"
_OUTPUTS = (MODEL_FILE, "checkpoints", "history.csv", "metrics.json", "report.html")
# A run that left only these, or hidden files, or half a checkpoint, has nothing to lose.
_BOOKKEEPING = (".*", "config.json", "point.json", "history.csv", "events.out.tfevents.*", "*.orbax-checkpoint-tmp*")
_MAY_CHANGE = ("calibration.", "evaluation.", "telescope.", "train.checkpoint_every_s")  # None changes the weights.
_LIBRARIES = ("trackjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")

_kept_locks: contextvars.ContextVar[dict[Path, filelock.BaseFileLock]] = contextvars.ContextVar("kept_locks")


def model_file(model: files.PathLike) -> Path:
    """Returns the file of a model that is given by its folder or by the file itself."""
    return Path(model) if Path(model).is_file() else Path(model, MODEL_FILE)


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Returns a short fingerprint of some data, for `claim`'s `inputs`."""
    fingerprint = hashlib.sha256()
    for values in arrays:
        fingerprint.update(values.tobytes())
    return fingerprint.hexdigest()[:16]


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested mappings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def differences(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Describes each setting that differs and would make another model."""
    before, now = flatten(recorded), flatten(wanted)
    return [
        f"{name} ({before.get(name)!r} then, {now.get(name)!r} now)"
        for name in sorted(before | now)
        if before.get(name) != now.get(name) and not name.startswith(_MAY_CHANGE)
    ]


@contextlib.contextmanager
def keeping_locks() -> Iterator[None]:
    """Keeps each folder that is claimed in the block locked to the block's end, and lets the block claim it again."""
    token = _kept_locks.set({})
    try:
        yield
    finally:
        for lock in _kept_locks.get().values():
            lock.release(force=True)
        _kept_locks.reset(token)


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Keeps other processes from writing to a folder."""
    workdir.mkdir(parents=True, exist_ok=True)
    kept = _kept_locks.get(None)
    lock: filelock.BaseFileLock = filelock.FileLock(workdir / ".lock")
    if kept is not None:
        lock = kept.setdefault(workdir.resolve(), lock)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"another run is writing to {workdir}") from error
    try:
        yield
    finally:
        if kept is None:
            lock.release()


@contextlib.contextmanager
def claim(workdir: Path, config: ConfigDict, inputs: dict[str, Any] | None = None) -> Iterator[None]:
    """Locks `workdir` and records the run in `config.json`, or checks that it is the run recorded there.

    `inputs` identifies whatever else decides the result, such as a digest of the user's training data. Of several
    hosts, all must call this, and the first one acts.
    """
    with contextlib.ExitStack() as stack:

        def take() -> None:
            stack.enter_context(locked(workdir))
            _record_or_compare(workdir, json.loads(config.to_json()), json.loads(json.dumps(inputs or {})))
            for name in ("config.json", *_OUTPUTS):
                files.remove_scratch(workdir / name)

        hosts.from_first(take)
        yield


def _has_results(folder: Path) -> bool:
    entries = (entry for entry in folder.iterdir() if not any(map(entry.match, _BOOKKEEPING)))
    return any(entry.is_file() or _has_results(entry) for entry in entries if entry.exists())


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        return record | {"config": dict(record["config"]), "inputs": dict(record["inputs"])}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record of a trackjax run; use another workdir") from error


def _record_or_compare(folder: Path, config: dict[str, Any], inputs: dict[str, Any]) -> None:
    path = folder / "config.json"
    if path.exists():
        record = _read_record(path)
        if not (changed := differences(record["config"] | record["inputs"], config | inputs)):
            if record["config"] != config:
                files.write_json(path, record | {"config": config})
            return
        if _has_results(folder):  # Otherwise, a run that failed gives way to the corrected one.
            raise InputError(f"{folder} holds a run with other settings: {', '.join(changed)}; use another workdir")
    elif taken := [name for name in _OUTPUTS if (folder / name).exists()]:
        raise InputError(f"{folder} has a {taken[0]} that is not from a run there; use another workdir")
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    files.write_json(path, {"version": RUN_VERSION, "config": config, "inputs": inputs, "versions": versions})
