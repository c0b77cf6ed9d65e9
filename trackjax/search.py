"""Bayesian search over the space that a config file's `get_search(variant)` declares, by Optuna's TPE sampler.

The trials' folders are the whole state: each proposal comes from a fresh study that is told their outcomes. So a kill
leaves no database to repair, and a resumed search proposes what an unbroken one would.
"""

import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from trackjax import points
from trackjax.commands import Command
from trackjax.config_files import with_changes
from trackjax.errors import InputError
from trackjax.points import Measure, Point


@dataclasses.dataclass(frozen=True)
class Range:
    """Every number from `low` to `high`; whole ones if the setting is an int."""

    low: float
    high: float
    log: bool = False


@dataclasses.dataclass(frozen=True)
class Search:
    """The settings to vary, and the number to make best."""

    space: Mapping[str, Range | Sequence[Any]]  # For each setting, a range or a list of choices.
    objective: str  # A figure of `measure`, or a name in metrics.json such as `overall.head_nll`.
    maximize: bool = False
    trials: int = 20
    random_trials: int = 6  # The first ones, before the outcomes steer the proposals.
    measure: Measure | None = None  # As for a sweep.


def _distribution(config: ConfigDict, name: str, values: Range | Sequence[Any]) -> Any:
    from optuna import distributions

    if isinstance(values, Range):
        with_changes(config, {name: values.low})
        with_changes(config, {name: values.high})
        section, _, leaf = name.rpartition(".")
        is_whole = (config[section] if section else config).get_type(leaf) is int
        kind: Any = distributions.IntDistribution if is_whole else distributions.FloatDistribution
        try:
            return kind(values.low, values.high, log=values.log)
        except (ValueError, TypeError) as error:
            raise InputError(f"the range of {name}: {error}") from error
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"the space of {name} must be a Range or a list of choices")
    for value in values:
        with_changes(config, {name: value})
    return distributions.CategoricalDistribution(range(len(values)))  # Optuna's own choices cannot be tuples.


def objective_of(search: Search, trial: Point) -> float | None:
    """Returns None for a trial that is not finished, or whose objective has no value."""
    record = trial.record()
    if record["status"] != points.FINISHED:
        return None
    known = points.read_metrics(trial.folder) | record["figures"]
    if search.objective not in known:
        nearest = ", ".join(difflib.get_close_matches(search.objective, known, n=5, cutoff=0))
        raise InputError(f"the objective {search.objective!r} is not among the metrics; the nearest are {nearest}")
    return known[search.objective]


def _as_in_a_config(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class Trials:
    """The trials of one search, in numbered folders."""

    def __init__(self, command: Command, config: ConfigDict, search: Search, workdir: Path) -> None:
        if not search.space or search.trials < 1:
            raise InputError("a search needs at least one setting in its space, and at least one trial")
        self._command, self._config, self._search, self._folder = command, config, search, workdir / "trials"
        self._space = {name: _distribution(config, name, values) for name, values in search.space.items()}

    def _trial(self, number: int, changes: Mapping[str, Any]) -> Point:
        return Point(self._command, with_changes(self._config, changes), self._folder / f"{number:04d}", changes)

    def _read(self, number: int) -> Point | None:
        if not (record := points.read_record(self._folder / f"{number:04d}")):
            return None
        return self._trial(number, {n: _as_in_a_config(v) for n, v in record["changes"].items()})

    def proposed(self) -> list[Point]:
        """Returns every trial so far."""
        numbers = sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())
        return [trial for number in numbers if (trial := self._read(number))]

    def _tell(self, study: Any, trial: Point) -> None:
        import optuna

        is_over = trial.record()["status"] != points.WAITING
        value = objective_of(self._search, trial)
        worst = -math.inf if self._search.maximize else math.inf  # Steers the search away from what fails.
        try:
            params = {
                name: trial.config[name]
                if isinstance(values, Range)
                else list(map(_as_in_a_config, values)).index(trial.config[name])
                for name, values in self._search.space.items()
            }
            told = optuna.trial.create_trial(
                state=optuna.trial.TrialState.COMPLETE if is_over else optuna.trial.TrialState.RUNNING,
                value=(worst if value is None else value) if is_over else None,
                params=params,
                distributions=self._space,
            )
        except ValueError:
            return  # The space has been edited since, and the trial lies outside it.
        study.add_trial(told)

    def _propose(self, number: int) -> dict[str, Any]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = (self._config.get("seed", 0) * 2**16 + number) % (2**32 - 1)
        sampler = optuna.samplers.TPESampler(n_startup_trials=self._search.random_trials, seed=seed)
        study = optuna.create_study(sampler=sampler, direction="maximize" if self._search.maximize else "minimize")
        for trial in self.proposed():
            self._tell(study, trial)
        params = study.ask(self._space).params
        return {n: params[n] if isinstance(v, Range) else v[params[n]] for n, v in self._search.space.items()}

    def get(self, number: int) -> Point:
        """Returns a trial, proposing it first if it is new."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / ".lock"):
            if not (trial := self._read(number)):
                trial = self._trial(number, self._propose(number))
                trial.write_record(points.WAITING)
        return trial

    def best(self) -> Point | None:
        """Returns the trial with the best objective, if any has one."""
        scored = [(value, t) for t in self.proposed() if (value := objective_of(self._search, t)) is not None]
        return (max if self._search.maximize else min)(scored, key=lambda pair: pair[0])[1] if scored else None

    def run(self, measure: Measure) -> None:
        """Runs or resumes trials until there are `search.trials`. Several processes may do so at once."""
        for trial in self.proposed():
            trial.check_settings()
        for number in range(self._search.trials):
            trial = self.get(number)
            points.run_point(trial, measure, label=f"Trial {number}")
            objective_of(self._search, trial)  # A misspelt objective shows after one trial.
