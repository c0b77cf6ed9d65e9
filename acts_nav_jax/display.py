"""The event display and the report of a run."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from acts_nav_jax.geometry.extents import extents_of, world_of
from acts_nav_jax.geometry.outlines import outlines_of
from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.navigators import evaluation
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.propagation.fields import describe_field
from acts_nav_jax.tracks import Tracks, steps_of
from trackjax import report

_SHOWN_TRACKS = 30


def _borders_mm(modules: Geometry) -> list[np.ndarray]:
    """Returns `[surfaces, points, 3]` closed lines around the planes, and around the round shapes."""
    o = outlines_of(modules)
    side_u, side_v = np.array([[-1, 0, 1, 1, 1, 0, -1, -1, -1], [-1, -1, -1, 0, 1, 1, 1, 0, -1]])[:, :, None]
    v = side_v * o.half_v_mm
    planes = np.stack([side_u * (o.half_u_mm + o.taper * v), v, np.zeros_like(v)], axis=-1)
    sweep = np.linspace(-1, 1, 49)
    phi = np.concatenate([sweep, -sweep, [-1]])[:, None] * o.half_phi
    side = np.repeat([-1, 1, -1], [49, 49, 1])[:, None]
    is_cylinder = o.radius_mm > 0
    # Along each ray from the origin, to where it meets a circle about the ring's centre.
    ahead_mm = o.ring_u_mm * np.cos(phi) + o.ring_v_mm * np.sin(phi)
    r_mm = np.where(is_cylinder, o.radius_mm, np.where(side < 0, o.min_r_mm, o.max_r_mm))
    r_mm = ahead_mm + np.sqrt(np.maximum(ahead_mm**2 + r_mm**2 - o.ring_u_mm**2 - o.ring_v_mm**2, 0))
    rounds = np.stack([r_mm * np.cos(phi), r_mm * np.sin(phi), side * is_cylinder * o.half_w_mm], axis=-1)
    return [
        o.origin_mm[chosen, None] + local[:, chosen].transpose(1, 0, 2) @ o.axes[chosen]
        for local, chosen in ((planes, ~o.is_round), (rounds, o.is_round))
    ]


def _views(points_mm: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns points as seen from the side, (z, r), and along the axis, (x, y)."""
    x, y, z = np.moveaxis(np.roll(points_mm, 2 - axis, axis=-1), -1, 0)
    return np.stack([z, np.hypot(x, y)], axis=-1), np.stack([x, y], axis=-1)


def _draw_detector(geometry: Geometry) -> tuple[Figure, list[Axes], int]:
    axis = world_of(geometry).axis
    figure = report.new_figure(12.0, 4.4)
    side, end = panels = figure.subplots(1, 2, width_ratios=[1.9, 1])
    for borders_mm in _borders_mm(geometry.modules()):
        for axes, lines in zip(panels, _views(borders_mm, axis), strict=True):
            lines = np.unique(lines.round(1), axis=0)  # Rings of like modules coincide.
            axes.add_collection(LineCollection(list(lines), colors="0.75", linewidths=0.5, zorder=0, rasterized=True))
            axes.autoscale_view()
    low_mm, high_mm, *_ = extents_of(outlines_of(geometry.modules()), axis)
    pierced = low_mm[:, 0] == 0  # The border of a module around the axis does not show that it reaches r = 0.
    side.vlines((low_mm + high_mm)[pierced, 1] / 2, 0, high_mm[pierced, 0], colors="0.75", linewidths=0.5, zorder=0)
    x, y, z = np.roll(list("xyz"), 2 - axis)
    side.set(xlabel=f"{z} (mm)", ylabel="r (mm)")
    end.set(xlabel=f"{x} (mm)", ylabel=f"{y} (mm)", aspect="equal")
    return figure, list(panels), axis


def tracks_figure(geometry: Geometry, tracks: Tracks | None, *, count: int = _SHOWN_TRACKS) -> Figure:
    """Draws the modules, and the first `count` tracks that cross any as lines from crossing to crossing."""
    figure, panels, axis = _draw_detector(geometry)
    if tracks is None:
        return figure
    start, hits = tracks
    for track in np.flatnonzero(np.diff(hits.offsets))[:count]:
        points_mm = np.vstack(
            [start.position_mm[track], hits.position_mm[hits.offsets[track] : hits.offsets[track + 1]]]
        )
        for axes, line in zip(panels, _views(points_mm, axis), strict=True):
            axes.plot(*line.T, marker="o", markersize=2.5, markevery=slice(1, None), linewidth=0.7)
    return figure


def _mistakes_figure(navigator: Navigator, tracks: Tracks) -> Figure:
    steps = steps_of(tracks)
    steps = steps.take(steps.next_id != 0)  # As in the table; the paper's rankers do not know where a track ends.
    ranks = evaluation.ranks_of_truth(navigator, navigator.require_ranker(), steps)
    figure, panels, axis = _draw_detector(navigator.geometry)
    unranked = ranks == evaluation.UNRANKED
    for chosen, label, colour in (((ranks > 1) & ~unranked, "not ranked first", "C0"), (unranked, "no edge", "C3")):
        for axes, points in zip(panels, _views(steps.position_mm[chosen], axis), strict=True):
            axes.scatter(
                points[:, 0],
                points[:, 1],
                s=5,
                color=colour,
                label=f"{label} ({chosen.sum():,} of {len(ranks):,} steps)",
            )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{100 * share:.3f}%"


def write_run_report(
    path: Path,
    navigator: Navigator,
    tracks: Tracks,
    metrics: dict[str, Any],
    history: list[dict[str, float]],
    config: ConfigDict,
) -> None:
    ranking = [
        {"ranker": name} | {f"in the best {k}": _percent(scores[f"top{k}"]) for k in evaluation.TOP}
        for name, scores in ((config.model.kind, metrics), ("weighted graph", metrics["weighted_graph"]))
    ]
    methods = [
        {"method": name, "found": _percent(scores["found"]), "missed": scores["missed"], "extra": scores["extra"]}
        | {
            "answered by the search": _percent(scores["searched"]),
            "tracks per CPU-second": f"{scores['tracks_per_cpu_s']:,}",
        }
        for name, scores in metrics["navigation"].items()
    ]
    sections = [
        report.Section(
            "Detector",
            f"In {describe_field(navigator.field)}. The lines join the crossings of a few test tracks.",
            navigator.geometry.summary(),
            [tracks_figure(navigator.geometry, tracks)],
        ),
        report.Section(
            "Whole tracks",
            f"{metrics['tracks']:,} tracks that took no part in training. The exact search made them, so its own row "
            "shows only its speed.",
            methods,
        ),
        report.Section(
            "Ranking the next surface",
            f"{metrics['steps']:,} steps. {_percent(metrics['missing_edge'])} have no edge in the graph and count as "
            "misses. The picture shows where each step that was not ranked first began.",
            ranking,
            [_mistakes_figure(navigator, tracks)],
        ),
        *([report.Section("Training", figures=[report.history_figure(history)])] if history else []),
        report.Section("Settings", code=config.to_json(indent=2)),
    ]
    report.write_report(path, "Tracker navigation", sections)
