"""The study's pictures."""

from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from acts_nav_jax.tracks import Steps
from experiments.acts_study.measurements import CATEGORIES, category_of
from trackjax.report import new_figure

_COLOURS = ("#2166ac", "#67a9cf", "#d9e6c3", "#fdc863", "#e8683a", "#7a1420")
_CELL_MM = 12.0


def categories(shares: dict[str, dict[str, list[float]]]) -> Figure:
    """Figure 2: a panel for each navigator, and in it a bar for each region."""
    figure = new_figure(2 + 2.1 * len(shares), 3.8)
    panels = figure.subplots(1, len(shares), sharey=True, squeeze=False)[0]
    for axes, (name, by_region) in zip(panels, shares.items(), strict=True):
        widths = np.array(list(by_region.values())).T
        for label, colour, width, end in zip(CATEGORIES, _COLOURS, widths, widths.cumsum(axis=0), strict=True):
            axes.barh(list(by_region), width, left=end - width, color=colour, label=label)
        axes.set(title=name, xlim=(0, 1), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def maps(ranks: dict[str, np.ndarray], steps: Steps) -> Figure:
    """Figure 3: the mean category of the steps that start in each cell of the r-z and the x-y plane."""
    figure = new_figure(12.0, 3.3 * len(ranks))
    x_mm, y_mm, z_mm = steps.position_mm.T
    views = {("z", "r"): (z_mm, np.hypot(x_mm, y_mm)), ("x", "y"): (x_mm, y_mm)}
    colours = LinearSegmentedColormap.from_list("categories", _COLOURS)
    rows = figure.subplots(len(ranks), 2, width_ratios=[2.6, 1], squeeze=False)
    for panels, (name, own) in zip(rows, ranks.items(), strict=True):
        for axes, (labels, points_mm) in zip(panels, views.items(), strict=True):
            bins = [np.arange(values.min(), values.max() + 2 * _CELL_MM, _CELL_MM) for values in points_mm]
            bins[0] = bins[0][:: 2 if labels[0] == "z" else 1]
            mean = stats.binned_statistic_2d(*points_mm, category_of(own), bins=bins).statistic
            picture = axes.pcolormesh(*bins, mean.T, cmap=colours, vmin=0, vmax=len(CATEGORIES) - 1)
            axes.set(xlabel=f"{labels[0]} (mm)", ylabel=f"{labels[1]} (mm)")
        panels[0].set_title(name, loc="left")
        panels[1].set_aspect("equal")
        figure.colorbar(picture, ax=panels[1]).set_ticks(range(len(CATEGORIES)), labels=CATEGORIES)
    return figure


def missing_edges(rows: list[dict[str, Any]]) -> Figure:
    figure = new_figure(9.0, 3.4)
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("steps", "first_steps"), strict=True):
        for split in dict.fromkeys(row["split"] for row in rows):
            own = [row for row in rows if row["split"] == split and row[name] > 0]
            axes.loglog([row["tracks"] for row in own], [row[name] for row in own], "o-", label=split)
        axes.set(xlabel="training tracks", title=f"share of {name.replace('_', ' ')} with no edge")
        axes.grid(alpha=0.3)
    axes.legend(title="split")
    return figure
