"""The table and the page that gather a sweep's points or a search's trials."""

import collections
import difflib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trackjax import report, tables
from trackjax.errors import InputError
from trackjax.points import FINISHED, Point

Row = dict[str, Any]
_SIGMA = "_sigma"
_PANELS_ACROSS = 3


def rows_of(points: Sequence[Point], *, settings: Sequence[str] = ()) -> tuple[list[Row], list[str], list[str]]:
    """Returns a row for each point, the names of its settings (those changed or asked for), and those of figures."""
    records = [point.record() for point in points]
    fields = list(dict.fromkeys([*(name for point in points for name in point.changes), *settings]))
    figures = list(dict.fromkeys(name for record in records for name in record.get("figures", {})))
    rows = [
        {"index": index, "status": record["status"]}
        | {name: point.config[name] for name in fields}
        | {name: record.get("figures", {}).get(name) for name in figures}
        | {"folder": f"{point.folder.parent.name}/{point.folder.name}", "error": record.get("error")}
        for index, (point, record) in enumerate(zip(points, records, strict=True))
    ]
    return rows, fields, figures


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _label(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _series(rows: Sequence[Row], x: str, others: Sequence[str]) -> dict[str, list[Row]]:
    """Returns, under their labels, the sets of rows in which only `x` varies."""
    alike = collections.defaultdict(list)
    for row in rows:
        alike[tuple(_label(row[name]) for name in others)].append(row)
    lines = {held: members for held, members in alike.items() if len({_label(row[x]) for row in members}) > 1}
    telling = [place for place in range(len(others)) if len({held[place] for held in lines}) > 1]
    return {", ".join(f"{others[i]} = {held[i]}" for i in telling): members for held, members in lines.items()}


def _draw(axes: Axes, series: Mapping[str, Sequence[Row]], x: str, y: str, *, style: str) -> None:
    values = [row[x] for rows in series.values() for row in rows]
    names = None if all(map(_is_number, values)) else list(dict.fromkeys(map(_label, values)))
    for label, rows in series.items():
        places = np.array([names.index(_label(row[x])) if names else row[x] for row in rows])
        heights, sigmas = (np.array([row.get(name) for row in rows], float) for name in (y, y + _SIGMA))
        order = np.argsort(places, kind="stable")
        axes.errorbar(places[order], heights[order], abs(sigmas[order]), fmt=style, capsize=3, label=label)
    if names:
        axes.set_xticks(range(len(names)), names, rotation=30 if sum(map(len, names)) > 30 else 0)
    elif min(values) > 0 and max(values) >= 30 * min(values):
        axes.set_xscale("log")
    elif all(isinstance(value, int) for value in values):
        axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.3)


@matplotlib.rc_context({"text.parse_math": False})  # A dollar sign in a name or value is only that.
def figure_against(rows: Sequence[Row], x: str, plotted: Sequence[str], *, others: Sequence[str] | None) -> Figure:
    """Plots each figure against `x`. Lines join rows that agree on the `others`; with None, nothing is joined."""
    lines = {} if others is None else _series(rows, x, others)
    across, down = min(len(plotted), _PANELS_ACROSS), -(-len(plotted) // _PANELS_ACROSS)
    figure = report.new_figure(width_in=min(1.5 + 3.6 * across, 10.0), height_in=3.1 * down + 0.3 * (len(lines) > 1))
    for place, y in enumerate(plotted, 1):
        _draw(figure.add_subplot(down, across, place), lines or {"": rows}, x, y, style="o-" if lines else "o")
    if len(lines) > 1:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def progress_figure(rows: Sequence[Row], objective: str, *, maximize: bool) -> Figure:
    """Plots a search's objective by trial, with the best so far."""
    figure = figure_against(rows, "index", [objective], others=None)
    best = list(itertools.accumulate((row[objective] for row in rows), max if maximize else min))
    figure.axes[0].step([row["index"] for row in rows], best, where="post", label="best so far")
    figure.axes[0].set_xlabel("trial")
    figure.axes[0].legend(frameon=False)
    return figure


def plot_sections(
    rows: Sequence[Row], against: Sequence[str], plotted: Sequence[str], *, joined: bool
) -> list[report.Section]:
    """Returns a section for each of `against` that varies among the finished rows."""
    finished = [row for row in rows if row["status"] == FINISHED]
    if not finished or not plotted:
        return []
    if unknown := [name for name in (*against, *plotted) if name not in rows[0]]:
        nearest = ", ".join(difflib.get_close_matches(unknown[0], rows[0], cutoff=0))
        raise InputError(f"{unknown[0]!r} cannot be plotted: it is no setting or figure. The nearest are {nearest}")
    return [
        report.Section(
            f"Against {x}",
            figures=[figure_against(finished, x, plotted, others=[n for n in against if n != x] if joined else None)],
        )
        for x in against
        if len({_label(row[x]) for row in finished}) > 1
    ]


def without_sigmas(figures: Sequence[str]) -> list[str]:
    """Leaves out the figures that are other figures' error bars."""
    return [name for name in figures if not (name.endswith(_SIGMA) and name.removesuffix(_SIGMA) in figures)]


def _cell(value: Any) -> Any:
    return "" if value is None else value if _is_number(value) else str(value)


def write_table(workdir: Path, rows: Sequence[Row]) -> None:
    """Writes `results.csv`, with NaN for a figure that is not known."""

    def column(name: str) -> Any:
        values = [row[name] for row in rows]
        if name != "error" and all(value is None or isinstance(value, float) for value in values):
            return np.array(values, float)
        return [str(_cell(value)) for value in values]

    tables.write_table(workdir / "results.csv", {name: column(name) for name in rows[0]})


def write_page(workdir: Path, title: str, rows: Sequence[Row], sections: Sequence[report.Section], base: Any) -> None:
    """Writes `report.html`: the given sections, every row, and the settings that the points start from."""
    counts = ", ".join(f"{count} {status}" for status, count in collections.Counter(r["status"] for r in rows).items())
    shown = without_sigmas([name for name in rows[0] if name != "error"])
    closing = [
        report.Section("Results", f"{counts}.", rows=[{name: _cell(row[name]) for name in shown} for row in rows]),
        *(report.Section(f"Why number {row['index']} failed", row["error"]) for row in rows if row["error"]),
        report.Section("Settings before the changes", code=json.dumps(json.loads(base.to_json()), indent=2)),
    ]
    report.write_report(workdir / "report.html", title, [*sections, *closing])
