"""The verbs `config`, `sweep` and `search`, for any product. Imports wait until a verb runs."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from trackjax.commands import Command
from trackjax.errors import InputError


def _headline_figures(headline: Mapping[str, str], point: Any) -> dict[str, Any]:
    metrics = point.run("run")
    return {name: metrics.get(source) for name, source in headline.items()}


def _check_start(workdir: Path, kind: str, varied: Iterable[str], config_file: Any) -> None:
    if both := sorted(config_file.overridden.intersection(varied)):
        raise InputError(f"--config.{both[0]} sets what the {kind} vary; change their values in the config file")
    taken = [name for name in ("results.csv", "report.html", "config.json") if (workdir / name).exists()]
    if taken and not (workdir / kind).is_dir():
        raise InputError(f"{workdir} has a {taken[0]} that is not from {kind} there; use another workdir")


def _gathering(workdir: Path) -> Any:
    """Jobs that end together gather in turn, so that the last one's table has every result."""
    import filelock

    return filelock.FileLock(workdir / ".gather.lock")


def _gather_sweep(workdir: Path, config: Any, sweep: Any, points: Sequence[Any]) -> None:
    from trackjax import sweep_report, workdirs

    with _gathering(workdir):
        settings = [name for name in sweep.against if name in workdirs.flatten(config.to_dict())]
        rows, fields, figures = sweep_report.rows_of(points, settings=settings)
        sweep_report.write_table(workdir, rows)
        against = sweep.against or fields
        plotted = sweep.plotted or [name for name in sweep_report.without_sigmas(figures) if name not in against]
        sections = sweep_report.plot_sections(rows, against, plotted, joined=True)
        sweep_report.write_page(workdir, "Sweep", rows, sections, config)
    finished = sum(row["status"] == "finished" for row in rows)
    print(f"{finished} of {len(rows)} points are finished: {workdir / 'results.csv'}, {workdir / 'report.html'}")


def _gather_search(workdir: Path, config: Any, search: Any, trials: Any) -> None:
    from trackjax import files, points, report, sweep_report
    from trackjax.search import objective_of

    with _gathering(workdir):
        proposed, best, sections = trials.proposed(), trials.best(), []
        rows, fields, _ = sweep_report.rows_of(proposed)
        for row, trial in zip(rows, proposed, strict=True):
            row[search.objective] = objective_of(search, trial)
        sweep_report.write_table(workdir, rows)
        if best:
            value, scored = objective_of(search, best), [row for row in rows if row[search.objective] is not None]
            summary = f"{search.objective} = {value:g} with {points.describe_changes(best.changes)}, in {best.folder}"
            progress = sweep_report.progress_figure(scored, search.objective, maximize=search.maximize)
            sections = [report.Section("Best trial", summary, figures=[progress])]
            sections += sweep_report.plot_sections(scored, fields, [search.objective], joined=False)
            outcome = {"objective": search.objective, "value": value, "changes": best.changes}
            files.write_json(workdir / "best.json", outcome | {"folder": str(best.folder.relative_to(workdir))})
        sweep_report.write_page(workdir, "Search", rows, sections, config)
    if best:
        print(f"Best: {summary}\nReport: {workdir / 'report.html'}")
    elif all(row["status"] != points.WAITING for row in rows):
        raise InputError(f"no trial gave a value of {search.objective}; see {workdir / 'results.csv'}")


@dataclasses.dataclass(frozen=True)
class _SweepVerbs:
    command: Command
    headline: Mapping[str, str]
    starter: Path

    def _measure(self, declared: Any) -> Any:
        return declared.measure or functools.partial(_headline_figures, self.headline)

    def config(self, *, out: Annotated[Path, "the file to write, which must be new"] = Path("study.py")) -> None:
        """Writes a starter config file, with a sweep and a search to edit."""
        from trackjax import files

        if out.exists():
            raise InputError(f"{out} already exists; choose another --out")
        files.write_text(out, self.starter.read_text(encoding="utf-8"))
        print(f"Wrote {out}. Next: {self.command.name} sweep --config={out} --list")

    def sweep(
        self,
        *,
        config: Any,
        config_file: Any,
        workdir: Annotated[Path | None, "folder for the points, results.csv and report.html"] = None,
        index: Annotated[int | None, "runs only this point, counted from 0, as a job of an array would"] = None,
        list: Annotated[bool, "prints a line for each point, with its status if given --workdir; runs none"] = False,
    ) -> None:
        """Runs the points of a config file's get_sweep(), and gathers one table and report.

        Finished points are not run again. The exit status is 1 if a point failed; the others still run.
        """
        from trackjax import sweeps
        from trackjax.points import describe_changes

        declared = config_file.declared("get_sweep", sweeps.Sweep)
        points = sweeps.make_points(self.command, config, declared, workdir or Path())
        if list:
            for number, point in enumerate(points):
                print(number, *([point.record()["status"]] if workdir else []), describe_changes(point.changes))
            return
        if workdir is None:
            raise InputError("give --workdir to run the points, or --list to see them")
        _check_start(workdir, "points", (name for point in points for name in point.changes), config_file)
        failed = sweeps.run_sweep(points, self._measure(declared), index=index)
        _gather_sweep(workdir, config, declared, points)
        if failed:
            raise InputError(f"these points failed, and the same command tries them again: {str(failed)[1:-1]}")

    def search(
        self,
        *,
        config: Any,
        config_file: Any,
        workdir: Annotated[Path, "folder for the trials, best.json, results.csv and report.html"],
        trials: Annotated[int | None, "how many in all, earlier ones included; else as the config file says"] = None,
    ) -> None:
        """Looks for the best settings in the space of a config file's get_search(), by Bayesian optimisation.

        The same command resumes a search, and several copies of it share the work.
        """
        from trackjax.search import Search, Trials

        declared = config_file.declared("get_search", Search)
        declared = declared if trials is None else dataclasses.replace(declared, trials=trials)
        _check_start(workdir, "trials", declared.space, config_file)
        history = Trials(self.command, config, declared, workdir)
        history.run(self._measure(declared))
        _gather_search(workdir, config, declared, history)


def add_sweep_verbs(command: Command, *, headline: Mapping[str, str], starter: Path) -> None:
    """Gives a product the three verbs.

    Args:
        command: the product, which must have a verb `run` that writes `metrics.json` into its workdir.
        headline: a point's figures unless it says otherwise, each with its dotted name in `metrics.json`.
        starter: the file that `config` copies.
    """
    verbs, name = _SweepVerbs(command, headline, starter), command.name
    command.verb(example=f"{name} config --out=study.py")(verbs.config)
    command.verb(example=f"{name} sweep --config=study.py --workdir=runs/sweep")(verbs.sweep)
    command.verb(example=f"{name} search --config=study.py --workdir=runs/search --trials=30")(verbs.search)
