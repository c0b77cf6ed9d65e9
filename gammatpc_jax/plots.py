"""Event displays and plots of the metrics."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Ellipse, Wedge

from gammatpc_jax.events import Heads, Voxels
from trackjax.report import new_figure

_PLANES = ((0, 1), (0, 2), (1, 2))
_GUESS_DEG = 110  # A 68% cone this wide holds 68% of the sky, so it gets no arrow.
_ESTIMATE, _TRUTH = "#d6341f", "#0b9444"


def _draw_arrow(axes: Axes, start_mm: np.ndarray, step_mm: np.ndarray, colour: str, marker: str) -> None:
    axes.plot(*start_mm, marker, color=colour, markersize=6, markeredgecolor="white", zorder=4)
    axes.annotate(
        "", tuple(start_mm + step_mm), tuple(start_mm), arrowprops={"color": colour, "arrowstyle": "->", "lw": 1.6}
    )


def _draw_charge(
    axes: Axes, offset_mm: np.ndarray, charge_e: np.ndarray, origin_mm: np.ndarray, pitch_mm: float
) -> Any:
    """Draws the sum of charge along the third axis, on the grid of which `origin_mm` is one voxel's centre."""
    cells = np.rint(offset_mm / pitch_mm).astype(int)
    lowest = cells.min(axis=0)
    image = np.zeros(cells.max(axis=0) - lowest + 1)
    np.add.at(image, tuple((cells - lowest).T), charge_e)
    x_mm, y_mm = (origin_mm[i] + (lowest[i] + np.arange(image.shape[i] + 1) - 0.5) * pitch_mm for i in range(2))
    return axes.pcolormesh(
        x_mm, y_mm, np.ma.masked_less_equal(image.T, 0), cmap="Blues", vmin=0, vmax=1.2 * image.max()
    )


def _frame(
    xyz_mm: np.ndarray, charge_e: np.ndarray, heads: Heads, index: int, pitch_mm: float
) -> tuple[np.ndarray, float]:
    """Returns the centre and half width of a cube that holds the estimate and the bright voxels within its range."""
    head_mm, radius_mm = heads.head_mm[index], min(heads.radius68_mm[index], 30 * pitch_mm)
    near = np.linalg.norm(xyz_mm - head_mm, axis=1) < 3 * pitch_mm + heads.energy_keV[index] / 220
    bright = near & (charge_e > 0.2 * charge_e[near].max(initial=0))
    points_mm = np.vstack([xyz_mm[bright], head_mm - radius_mm, head_mm + radius_mm])
    return (points_mm.max(axis=0) + points_mm.min(axis=0)) / 2, np.ptp(points_mm, axis=0).max() / 2 + 2.5 * pitch_mm


def _draw_event(panel: Figure, voxels: Voxels, heads: Heads, index: int, pitch_mm: float) -> None:
    rows, head_mm = slice(*voxels.offsets[index : index + 2]), heads.head_mm[index]
    xyz_mm, charge_e, truth = voxels.xyz_mm[rows], voxels.charge_e[rows], voxels.truth
    middle_mm, reach_mm = _frame(xyz_mm, charge_e, heads, index, pitch_mm)
    near = np.abs(xyz_mm - middle_mm).max(axis=1) < reach_mm + pitch_mm
    for axes, plane in zip(panel.subplots(1, 3), map(list, _PLANES), strict=True):
        if near.any():
            origin_mm = xyz_mm[near][0, plane]
            mesh = _draw_charge(axes, xyz_mm[near][:, plane] - origin_mm, charge_e[near], origin_mm, pitch_mm)
            panel.colorbar(mesh, ax=axes, shrink=0.8, pad=0.02, label="electrons" if plane == [1, 2] else None)
        centre, (along_x, along_y) = tuple(head_mm[plane]), heads.direction[index, plane]
        # A cone's shadow is a wedge, or the whole disc if the cone holds the line of sight.
        sine = np.sin(np.radians(min(heads.cone68_deg[index], 90))) / (np.hypot(along_x, along_y) + 1e-9)
        bearing, half = np.degrees([np.arctan2(along_y, along_x), np.arcsin(sine) if sine < 1 else np.pi])
        arrow_mm = reach_mm / 3 * (heads.cone68_deg[index] < _GUESS_DEG)
        axes.add_patch(Wedge(centre, arrow_mm, bearing - half, bearing + half, color=_ESTIMATE, alpha=0.13, lw=0))
        for radius_mm, style in ((heads.radius68_mm[index], "-"), (heads.radius95_mm[index], "--")):
            axes.add_patch(Circle(centre, radius_mm, fill=False, color=_ESTIMATE, linestyle=style))
        width_mm, height_mm = 2 * heads.sigma_mm[index, plane]
        axes.add_patch(Ellipse(centre, width_mm, height_mm, fill=False, color=_ESTIMATE, linestyle=":"))
        _draw_arrow(axes, head_mm[plane], heads.direction[index, plane] * arrow_mm, _ESTIMATE, "o")
        if truth is not None:
            _draw_arrow(axes, truth.head_mm[index, plane], truth.direction[index, plane] * reach_mm / 3, _TRUTH, "D")
        x_limits, y_limits = ((middle - reach_mm, middle + reach_mm) for middle in middle_mm[plane])
        axes.set(
            xlim=x_limits, ylim=y_limits, xlabel=f"{'xyz'[plane[0]]}, mm", ylabel=f"{'xyz'[plane[1]]}, mm", aspect=1
        )
    title = f"Event {heads.event[index]}: {heads.energy_keV[index]:.0f} keV measured, status {heads.status[index]}"
    if truth is not None:
        error_mm = np.linalg.norm(head_mm - truth.head_mm[index])
        title += f"; truly {truth.energy_keV[index]:.0f} keV, head off by {error_mm:.2f} mm"
    panel.suptitle(title, fontsize=11, parse_math=False)


def event_display(voxels: Voxels, heads: Heads, index: int, *, pitch_mm: float) -> Figure:
    """Shows one event in three projections, with the estimate, its uncertainty, and the truth if known."""
    figure = new_figure(11.0, 3.8)
    _draw_event(figure, voxels, heads, index, pitch_mm)
    entries = [
        Line2D([], [], color=_ESTIMATE, marker="o", label="estimate, with its 68% cone shaded"),
        Line2D([], [], color=_ESTIMATE, linestyle=":", label="sigma on each axis"),
        Line2D([], [], color=_ESTIMATE, label="68% radius"),
        Line2D([], [], color=_ESTIMATE, linestyle="--", label="95% radius"),
        *([Line2D([], [], color=_TRUTH, marker="D", label="truth")] if voxels.truth else []),
    ]
    figure.legend(handles=entries, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _against_energy(groups: list[dict[str, Any]], panels: dict[str, str]) -> tuple[Figure, list[Axes]]:
    figure = new_figure(11.0, 3.6)
    all_axes = list(figure.subplots(1, len(panels)))
    for axes, (name, title) in zip(all_axes, panels.items(), strict=True):
        for drift_mm in sorted({group["drift_mm"] for group in groups}):
            points = [(g["energy_keV"], g[name], g["errors"][name]) for g in groups if g["drift_mm"] == drift_mm]
            x, y, error = np.array(points, float).T
            axes.errorbar(x, y, error, fmt="o-", markersize=4, label=f"{drift_mm:.0f} mm drift")
        axes.set(xlabel="energy, keV", title=title)
        axes.grid(alpha=0.3)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False)
    return figure, all_axes


def error_figure(groups: list[dict[str, Any]]) -> Figure:
    """Plots head and direction error against energy, for each drift."""
    panels = {
        "mean_head_error_ok_mm": "mean head error (status ok), mm",
        "median_direction_error_deg": "median direction error, degrees",
    }
    figure, (head, direction) = _against_energy(groups, panels)
    head.set_ylim(bottom=0)
    direction.set_ylim(0, 100)
    return figure


def coverage_figure(groups: list[dict[str, Any]]) -> Figure:
    """Plots how often each radius and cone holds the truth, beside its stated probability."""
    regions = [(shape, level) for shape in ("radius", "cone") for level in (68, 95)]
    figure, all_axes = _against_energy(
        groups, {f"{shape}{level}_coverage": f"{level}% {shape}" for shape, level in regions}
    )
    lowest = min(0.5, *(group[f"{shape}{level}_coverage"] - 0.02 for group in groups for shape, level in regions))
    for axes, (_, level) in zip(all_axes, regions, strict=True):
        axes.axhline(level / 100, color="black", linestyle="--", linewidth=1)
        axes.set_ylim(lowest, 1.01)
    all_axes[0].set_ylabel("share that holds the truth")
    return figure


def calibration_figure(scores: dict[str, dict[str, Any]], levels: tuple[float, ...]) -> Figure:
    """Plots how often central intervals hold the truth against their stated probability, for each named set."""
    figure = new_figure(7.5, 4.2)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="black", linestyle="--", linewidth=1)
    for name, score in scores.items():
        curve, error = score["calibration_curve"], score["errors"]["calibration_curve"]
        axes.errorbar(levels, curve, error, fmt="o-", markersize=3, label=name)
    axes.set(xlabel="stated probability", ylabel="share that holds the truth", xlim=(0, 1), ylim=(0, 1), aspect=1)
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False)
    return figure
