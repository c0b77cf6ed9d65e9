"""Sweeps: a config file's `get_sweep(variant)` lists changes to its config, and each makes a point."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from trackjax import points
from trackjax.commands import Command
from trackjax.config_files import with_changes
from trackjax.errors import InputError
from trackjax.points import Figures, Measure, Point

__all__ = ["Figures", "Point", "Sweep", "grid"]

Changes = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The points, what is done at each, and what the report plots."""

    points: Sequence[Changes]  # Such as `{"model.members": 5}`; `grid` makes lists of them, which can be added.
    measure: Measure | None = None  # By default, `run` and the product's headline metrics.
    plotted: Sequence[str] = ()  # Figures; all by default. A figure `X_sigma` is the error bar of `X`.
    against: Sequence[str] = ()  # Settings or figures; by default, every setting that varies.


def grid(values: Mapping[str, Sequence[Any]]) -> list[Changes]:
    """Returns every combination of the settings' values; the last setting varies fastest."""
    if bad := [name for name, choices in values.items() if isinstance(choices, str | float | int)]:
        raise InputError(f"the values of {bad[0]} must be a list")
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values())]


def _folder_name(changes: Changes) -> str:
    """Depends on the changes alone, so that points can be added or reordered and keep their folders."""
    fingerprint = hashlib.sha256(json.dumps(changes, sort_keys=True).encode()).hexdigest()[:8]
    words = "-".join(f"{name.rpartition('.')[2]}_{value}" for name, value in sorted(changes.items()))
    return re.sub(r"[^A-Za-z0-9._-]+", "_", words)[:60].strip("_") + f"-{fingerprint}" if changes else "base"


def _plain(changes: Changes) -> Changes:
    """Turns NumPy's numbers, as from `np.linspace`, into Python's."""
    if not isinstance(changes, Mapping):
        raise InputError(f"a sweep's point is a dict of settings and their values, not {changes!r}")

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return tuple(map(plain, value)) if isinstance(value, list | tuple) else value

    changes = {name: plain(value) for name, value in changes.items()}
    try:
        json.dumps(changes, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a point's values must be finite numbers, text or tuples, not {changes!r}") from error
    return changes


def make_points(command: Command, config: ConfigDict, sweep: Sweep, workdir: Path) -> list[Point]:
    """Returns the sweep's points in order; one that is listed twice is kept once."""
    by_name = {_folder_name(changes): changes for changes in map(_plain, sweep.points)}
    if not by_name:
        raise InputError("the sweep has no points")
    return [Point(command, with_changes(config, c), workdir / "points" / name, c) for name, c in by_name.items()]


def run_sweep(everything: Sequence[Point], measure: Measure, *, index: int | None = None) -> list[int]:
    """Runs all points that are not finished, or the one at `index`. Returns the indices of those that failed."""
    if index is not None and not 0 <= index < len(everything):
        raise InputError(f"--index is {index}, and the points go from 0 to {len(everything) - 1}")
    for point in everything:
        point.check_settings()
    chosen = range(len(everything)) if index is None else [index]
    for number in chosen:
        points.run_point(everything[number], measure, label=f"Point {number}")
    return [number for number in chosen if everything[number].record()["status"] == points.FAILED]
