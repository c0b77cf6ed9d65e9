"""A run's folder belongs to one configuration, and to one process at a time."""

import contextlib
import hashlib
import importlib.metadata
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from trackjax import files
from trackjax.errors import InputError

RUN_VERSION = 1
_LOCK = ".lock"
_OUTPUTS = ("model.h5", "checkpoints", "history.csv", "metrics.json", "report.html")
_AFTER_TRAINING = ("calibration.", "evaluation.")  # These settings may change from one start to the next.


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Returns a short fingerprint of some data, for `claim`'s `inputs`."""
    fingerprint = hashlib.sha256()
    for values in arrays:
        fingerprint.update(values.tobytes())
    return fingerprint.hexdigest()[:16]


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


@contextlib.contextmanager
def claim(workdir: Path, config: ConfigDict, inputs: dict[str, Any] | None = None) -> Iterator[None]:
    """Locks `workdir` and records the run in `config.json`, or checks that it is the run recorded there.

    `inputs` identifies whatever else decides the result, such as a digest of the user's training data.
    """
    workdir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(workdir / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"another run is writing to {workdir}") from error
    try:
        _record_or_compare(workdir / "config.json", json.loads(config.to_json()), json.loads(json.dumps(inputs or {})))
        yield
    finally:
        lock.release()


def _differences(path: Path, now: dict[str, Any]) -> list[str]:
    try:
        recorded = json.loads(path.read_bytes())
        before = _flatten(recorded["config"] | recorded["inputs"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record of a trackjax run; use another workdir") from error
    return [
        f"{name} ({before.get(name)!r} then, {now.get(name)!r} now)"
        for name in sorted(before | now)
        if before.get(name) != now.get(name) and not name.startswith(_AFTER_TRAINING)
    ]


def _record_or_compare(path: Path, config: dict[str, Any], inputs: dict[str, Any]) -> None:
    folder = path.parent
    if not path.exists():
        if taken := [name for name in _OUTPUTS if (folder / name).exists()]:
            raise InputError(f"{folder} has a {taken[0]} that is not from a run there; use another workdir")
    elif not (changed := _differences(path, _flatten(config | inputs))):
        return
    # A run that failed before it made anything gives way to the corrected one.
    elif any(file.is_file() and file.name not in (path.name, _LOCK) for file in folder.rglob("*")):
        raise InputError(f"{folder} holds a run with other settings: {', '.join(changed)}; use another workdir")
    versions = {name: importlib.metadata.version(name) for name in ("trackjax", "jax", "flax", "optax")}
    files.write_json(path, {"version": RUN_VERSION, "config": config, "inputs": inputs, "versions": versions})
