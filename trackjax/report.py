"""A report as one HTML file that needs no network, script or other file."""

import base64
import dataclasses
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from trackjax import files
from trackjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading, then whichever of a paragraph, a table and figures are given. All text is escaped."""

    heading: str
    text: str = ""
    rows: Sequence[Mapping[str, Any]] = ()  # The first row's keys are the column headings.
    figures: Sequence[Figure] = ()
    code: str = ""  # Shown folded, as it is.


def new_figure(width_in: float = 10.0, height_in: float = 3.6) -> Figure:
    """Returns a figure that is independent of pyplot's global state and of any display."""
    return Figure(figsize=(width_in, height_in), dpi=110, layout="constrained")


def history_figure(history: Sequence[Mapping[str, float]]) -> Figure:
    """Plots each value of a training history against the step."""
    names = [name for name in history[0] if name != "step"]
    figure = new_figure(height_in=2.8)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot([row["step"] for row in history], [row[name] for row in history], marker=".", markersize=3)
        axes.set(xlabel="step", title=name.replace("_", " "))
        axes.grid(alpha=0.3)
    return figure


def write_figure(path: files.PathLike, figure: Figure) -> None:
    """Writes a figure atomically, in the format that the name's suffix asks for."""
    formats = figure.canvas.get_supported_filetypes()
    with files.atomic_output(path) as scratch:
        if scratch.suffix[1:].lower() not in formats:
            raise InputError(f"{path}: a picture's name must end in .png, .svg, .pdf or the like")
        figure.savefig(scratch)


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns a table for a terminal, with headings wrapped so that the columns stay narrow."""
    columns = [
        (
            textwrap.wrap(name, 10),
            [f"{row[name]:g}" if isinstance(row[name], float) else str(row[name]) for row in rows],
        )
        for name in rows[0]
    ]
    depth = max(len(heading) for heading, _ in columns)
    cells = [[""] * (depth - len(heading)) + heading + values for heading, values in columns]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    return "\n".join("  ".join(line) for line in zip(*aligned, strict=True))


def _data_url(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def write_report(path: files.PathLike, title: str, sections: Sequence[Section]) -> None:
    """Writes the page atomically."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("trackjax", "."), autoescape=True)
    environment.filters["data_url"] = _data_url
    files.write_text(path, environment.get_template("report.html.jinja").render(title=title, sections=sections))


def write_results(folder: Path, title: str, metrics: Any, sections: Sequence[Section]) -> None:
    """Writes `metrics.json` and `report.html`, and prints the page's tables."""
    files.write_json(folder / "metrics.json", metrics)
    write_report(folder / "report.html", title, sections)
    for section in sections:
        if section.rows:
            print(f"\n{section.heading}\n{as_text(section.rows)}")
    print(f"\nReport: {folder / 'report.html'}")
