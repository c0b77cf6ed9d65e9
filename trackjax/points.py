"""One point of a sweep or trial of a search: its folder, its record, and the process that measures it."""

import dataclasses
import json
import math
import multiprocessing
import numbers
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import filelock
from ml_collections import ConfigDict

from trackjax import files, workdirs
from trackjax.commands import Command, enable_compilation_cache
from trackjax.config_files import describe
from trackjax.errors import InputError

Figures = Mapping[str, float | None]
FINISHED, FAILED, WAITING = "finished", "failed", "waiting"
RECORD = "point.json"


def read_metrics(folder: Path) -> dict[str, Any]:
    """Returns the numbers of a folder's `metrics.json`, if any, under names such as `groups.0.ok_fraction`."""

    def indexed(tree: Any) -> Any:
        if isinstance(tree, dict | list):
            return {name: indexed(item) for name, item in (tree.items() if isinstance(tree, dict) else enumerate(tree))}
        return tree

    path = folder / "metrics.json"
    metrics = workdirs.flatten(indexed(json.loads(path.read_bytes()))) if path.exists() else {}
    return {name: value for name, value in metrics.items() if not isinstance(value, str)}


@dataclasses.dataclass(frozen=True)
class Point:
    """What a `measure` function is given."""

    command: Command
    config: ConfigDict  # With the point's changes and the command line's overrides.
    folder: Path
    changes: Mapping[str, Any]

    def run(self, verb: str = "run", *arguments: Any, **flags: Any) -> dict[str, Any]:
        """Runs a verb and returns `read_metrics` of its workdir. `config` and `workdir` default to the point's.

        Give a second verb that writes `metrics.json` a `workdir` below the point's folder.
        """
        defaults = {"config": self.config.copy_and_resolve_references(), "workdir": self.folder}
        self.command.call(verb, *arguments, **flags, defaults=defaults)
        return read_metrics(Path(flags.get("workdir", self.folder)))

    def settings(self) -> dict[str, Any]:
        """Returns the config as its record holds it."""
        return json.loads(self.config.to_json())

    def record(self) -> dict[str, Any]:
        """Returns `status`, and `figures` or `error`. A point measured with other settings is waiting."""
        record = read_record(self.folder)
        return record if record.get("config") == self.settings() else {"status": WAITING}

    def write_record(self, status: str, **outcome: Any) -> None:
        record = {"status": status, "changes": dict(self.changes), **outcome, "config": self.settings()}
        files.write_json(self.folder / RECORD, record)

    def check_settings(self) -> None:
        """Raises if the folder holds the figures of another model."""
        record = read_record(self.folder)
        if record.get("status") == FINISHED and (changed := workdirs.differences(record["config"], self.settings())):
            raise InputError(f"{self.folder} has other settings: {', '.join(changed)}; use another workdir")


Measure = Callable[[Point], Figures]


def read_record(folder: Path) -> dict[str, Any]:
    """Returns a point's record as it was written, or nothing if the point was never started."""
    try:
        return json.loads((folder / RECORD).read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{folder / RECORD} is damaged; delete it to measure the point again") from error


def _as_numbers(figures: Any) -> dict[str, float | None]:
    if not isinstance(figures, Mapping) or not all(v is None or isinstance(v, numbers.Real) for v in figures.values()):
        raise InputError(f"measure must return a dict of numbers or None, not {figures!r:.200}")
    return {str(name): None if v is None or not math.isfinite(v) else float(v) for name, v in figures.items()}


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _measure_here(point: Point, measure: Measure) -> None:
    try:
        point.write_record(FINISHED, figures=_as_numbers(measure(point)))
    except Exception as error:
        if not isinstance(error, InputError | OSError):
            traceback.print_exc()
        point.write_record(FAILED, error=describe(error))


def _child_main(pickled: bytes) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()  # An orphan would keep the folder locked.
    enable_compilation_cache()
    _measure_here(*cloudpickle.loads(pickled))


def _measure_apart(point: Point, measure: Measure) -> None:
    """A process of its own gives back the point's memory and devices, and a crash ends that point alone."""
    point.write_record(WAITING)
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_child_main, args=(cloudpickle.dumps((point, measure)),))
    process.start()
    process.join()
    if point.record()["status"] == WAITING:
        status = process.exitcode or 0
        cause = f"{signal.Signals(-status).name}, perhaps for lack of memory" if status < 0 else f"status {status}"
        point.write_record(FAILED, error=f"its process ended with {cause}")


def run_point(point: Point, measure: Measure, *, label: str) -> None:
    """Measures a point, unless it is finished or another process is at it."""
    if point.record()["status"] == FINISHED:
        return
    point.folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(point.folder / ".point.lock", blocking=False):
            if point.record()["status"] == FINISHED:  # By another process, since the first look.
                return
            print(f"{label}: {describe_changes(point.changes)}", flush=True)
            _measure_apart(point, measure)
    except filelock.Timeout:
        print(f"{label} is being run by another process", flush=True)
        return
    if error := point.record().get("error"):
        print(f"{label} failed: {error}", file=sys.stderr, flush=True)


def describe_changes(changes: Mapping[str, Any]) -> str:
    """Returns one line, such as `model.members=3 seed=1`."""
    return " ".join(f"{name}={value!r}" for name, value in changes.items()) or "no change"
