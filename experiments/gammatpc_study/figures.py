"""The counterparts of the paper's figures. Each takes one model's test events, with a line for each true energy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from scipy import stats

from gammatpc_jax import Heads, Truth, simulate_tracks
from trackjax import ragged
from trackjax.report import new_figure

_SLICES = 8
_FEWEST_IN_SLICE = 10


class Events(NamedTuple):
    energy_keV: np.ndarray
    off_mm: np.ndarray  # `[events, 3]`, the estimate less the truth.
    sigma_mm: np.ndarray
    cosine: np.ndarray

    @property
    def distance_mm(self) -> np.ndarray:
        return np.linalg.norm(self.off_mm, axis=1)

    def at(self, energy_keV: float) -> "Events":
        return Events._make(values[self.energy_keV == energy_keV] for values in self)

    def by_energy(self) -> Iterator[tuple[str, "Events"]]:
        return ((f"{energy:g} keV", self.at(energy)) for energy in np.unique(self.energy_keV))


def events_of(heads: Heads, truth: Truth) -> Events:
    cosine = (heads.direction * truth.direction).sum(axis=1)
    return Events(truth.energy_keV, heads.head_mm - truth.head_mm, heads.sigma_mm, cosine)


def _finished(figure: Figure, labelled: Axes) -> Figure:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(*labelled.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def histograms(events: Events, quantity: str, label: str, span: tuple[float, float]) -> Figure:
    """Figures 4, 5, 8 and 12. What lies outside `span` is counted in the outer bins."""
    figure = new_figure(8.0, 3.6)
    axes = figure.subplots()
    for name, own in events.by_energy():
        values = {"off_mm": own.off_mm.ravel(), "distance_mm": own.distance_mm, "cosine": own.cosine}[quantity]
        axes.hist(values.clip(*span), bins=20 if quantity == "cosine" else 40, range=span, histtype="step", label=name)
    axes.set(xlabel=label, ylabel="entries", xlim=span)
    return _finished(figure, axes)


def errors_against_drift(groups: list[dict[str, Any]]) -> Figure:
    """Figure 6, whose text says both mean and RMS."""
    figure = new_figure()
    panels = figure.subplots(1, 2, sharey=True)
    for axes, kind in zip(panels, ("mean", "RMS"), strict=True):
        name = f"{kind.lower()}_head_error_mm"
        for energy_keV in sorted({group["energy_keV"] for group in groups}):
            points = [(g["drift_mm"], g[name], g["errors"][name]) for g in groups if g["energy_keV"] == energy_keV]
            x, y, error = np.array(points).T
            axes.errorbar(x, y, error, fmt="o-", markersize=4, label=f"{energy_keV:g} keV")
        axes.set(xlabel="drift, mm", title=f"{kind} head error, mm")
    panels[0].set_ylim(bottom=0)
    return _finished(figure, panels[0])


def straightness(energies_keV: tuple[float, ...], *, tracks: int = 1000) -> Figure:
    """Figure 9: the mean cosine between an electron's direction and its first one, against how far it has come."""
    figure = new_figure(8.0, 3.6)
    axes, edges_mm = figure.subplots(), np.geomspace(0.004, 3, 25)
    for energy_keV in energies_keV:
        own = simulate_tracks(jax.random.key(0), np.full(tracks, energy_keV), direction=[0, 0, 1], step_mm=0.005)
        assert own.length_mm is not None and own.path_mm is not None
        owner, travelled_mm = ragged.owners(own.offsets), np.cumsum(own.length_mm, dtype=np.float64)
        travelled_mm -= np.append(0, travelled_mm)[own.offsets[owner]]
        primary = travelled_mm < own.path_mm[owner] - 1e-4  # A primary's deposits come first, and in order.
        rows = np.flatnonzero(primary[:-1] & primary[1:] & (np.diff(owner) == 0))
        step_mm, distance_mm = own.xyz_mm[rows + 1] - own.xyz_mm[rows], np.linalg.norm(own.xyz_mm[rows], axis=1)
        cosine = step_mm[:, 2] / (np.linalg.norm(step_mm, axis=1) + 1e-12)
        sums, counts = (np.histogram(distance_mm, edges_mm, weights=weights)[0] for weights in (cosine, None))
        enough = counts > tracks / 4
        middles_mm = np.sqrt(edges_mm[1:] * edges_mm[:-1])
        axes.plot(middles_mm[enough], sums[enough] / counts[enough], "o-", markersize=3, label=f"{energy_keV:g} keV")
    axes.set(xlabel="distance from the head, mm", ylabel="mean cosine to the first direction", xscale="log")
    return _finished(figure, axes)


def variance_against_error(events: Events) -> Figure:
    """Figure 11, with each axis of each event as one entry."""
    off_mm, variance_mm2 = events.off_mm.ravel(), events.sigma_mm.ravel() ** 2
    reach_mm, top_mm2 = np.quantile(np.abs(off_mm), 0.995), np.quantile(variance_mm2, 0.995)
    x_edges, y_edges = np.linspace(-reach_mm, reach_mm, 41), np.linspace(0, top_mm2, 41)
    figure = new_figure(8.0, 5.0)
    panels = figure.subplot_mosaic("x.;my", width_ratios=[4, 1], height_ratios=[1, 4])
    panels["m"].hist2d(off_mm, variance_mm2, (x_edges, y_edges), cmap="Blues", norm=LogNorm(0.3))
    shown = np.abs(off_mm) <= reach_mm
    slope, floor_mm2 = np.polyfit(off_mm[shown] ** 2, variance_mm2[shown], 1)
    label = f"fit: {floor_mm2:.3f} mm² + {slope:.2f} error²"
    panels["m"].plot(x_edges, floor_mm2 + slope * x_edges**2, color="C3", label=label)
    panels["m"].set(xlabel="true error, mm", ylabel="predicted squared error, mm²", ylim=(0, top_mm2))
    panels["x"].hist(off_mm, list(x_edges))
    panels["x"].set(xlim=(-reach_mm, reach_mm), xticklabels=[])
    panels["y"].hist(variance_mm2, list(y_edges), orientation="horizontal")
    panels["y"].set(ylim=(0, top_mm2), yticklabels=[])
    return _finished(figure, panels["m"])


def rms_with_systematic_mm(events: Events) -> tuple[float, float]:
    """Returns the RMS distance, and its error bar by the paper's five steps.

    Slices of the true error hold equal shares. A fit whose tail is too heavy to have a variance gives way to the
    slice's own standard deviation.
    """
    off_mm, variance_mm2 = events.off_mm.ravel(), events.sigma_mm.ravel() ** 2
    slices = np.array_split(variance_mm2[np.argsort(off_mm)], np.clip(len(off_mm) // _FEWEST_IN_SLICE, 1, _SLICES))
    fitted_mm2 = np.array([stats.invgamma.std(*stats.invgamma.fit(values, floc=0)) for values in slices])
    spreads_mm2 = np.where(np.isfinite(fitted_mm2), fitted_mm2, [values.std() for values in slices])
    # A squared distance is three of these entries.
    error_mm2 = 3 * np.average(spreads_mm2, weights=list(map(len, slices))) / np.sqrt(len(off_mm))
    rms_mm = np.sqrt(np.mean(events.distance_mm**2))
    return float(rms_mm), float(error_mm2 / (2 * rms_mm))


def rms_against_drift(by_drift: dict[float, Events]) -> Figure:
    """Figure 13."""
    figure = new_figure(8.0, 3.6)
    axes = figure.subplots()
    for energy_keV in np.unique(next(iter(by_drift.values())).energy_keV):
        own = {drift: events.at(energy_keV) for drift, events in by_drift.items() if energy_keV in events.energy_keV}
        rms_mm, error_mm = np.transpose(list(map(rms_with_systematic_mm, own.values())))
        axes.errorbar(list(own), rms_mm, error_mm, fmt="o-", markersize=3, capsize=3, label=f"{energy_keV:g} keV")
    axes.set(xlabel="drift, mm", ylabel="RMS head error, mm", ylim=(0, None))
    return _finished(figure, axes)


def cut_curves(events: Events) -> Figure:
    """Figure 14: what is left after dropping the events whose three sigmas, in quadrature, pass a threshold."""
    figure = new_figure()
    error, kept = figure.subplots(1, 2, sharex=True)
    for name, own in events.by_energy():
        stated_mm = np.linalg.norm(own.sigma_mm, axis=1)
        order, count = np.argsort(stated_mm), np.arange(1, len(stated_mm) + 1)
        rms_mm = np.sqrt(np.cumsum(own.distance_mm[order] ** 2) / count)
        error.plot(stated_mm[order][_FEWEST_IN_SLICE:], rms_mm[_FEWEST_IN_SLICE:], label=name)
        kept.plot(stated_mm[order], count / len(count))
    reach_mm = np.quantile(np.linalg.norm(events.sigma_mm, axis=1), 0.998)
    for axes, title in ((error, "RMS head error, mm"), (kept, "share of events kept")):
        axes.set(xlabel="threshold on the predicted uncertainty, mm", title=title, xlim=(0, reach_mm), ylim=(0, None))
    return _finished(figure, error)
