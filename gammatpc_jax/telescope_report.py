"""The figures and tables of the telescope's page."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, PowerNorm
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from gammatpc_jax.telescope import observation, widths
from gammatpc_jax.telescope.imaging import SkyImage, angles_deg
from gammatpc_jax.telescope.performance import CUTS, Pointing
from gammatpc_jax.telescope.photons import Source
from trackjax.report import Section, new_figure

_ZOOM_DEG = 9.0
_PAPER_CUTS = {"ordered": "with the paper's cut", "line": "without it"}
_HEADINGS = {
    "lorentz_fwhm_deg": "Lorentz FWHM, deg",
    "lorentz_fwhm_error_deg": "its error",
    "voigt_fwhm_deg": "Voigt FWHM, deg",
    "containment68_deg": "68% ARM, deg",
    "spd_containment68_deg": "68% SPD, deg",
    "efficiency": "efficiency",
    "effective_area_cm2": "effective area, cm2",
}


def arm_figure(pointings: dict[str, Pointing]) -> Figure:
    """The paper's Figure 7."""
    figure = new_figure(11.0, 3.8)
    fine_deg = np.linspace(-widths.FIT_RANGE_DEG, widths.FIT_RANGE_DEG, 400)
    for axes, (cut, title) in zip(figure.subplots(1, 2, sharey=True), _PAPER_CUTS.items(), strict=True):
        for number, (name, pointing) in enumerate(pointings.items()):
            arm_deg = pointing.arm_deg[pointing.passes[cut]]
            fit = widths.lorentz_fit(arm_deg)
            axes.stairs(*widths.histogram(arm_deg), color=f"C{number}", alpha=0.5)
            axes.plot(
                fine_deg,
                fit.counts_at(fine_deg),
                f"C{number}",
                lw=1,
                label=f"{name}: {fit.fwhm_deg:.2f}°".replace("$", r"\$"),
            )
        axes.set(xlabel="ARM, degrees", ylabel="events", title=title)
        axes.legend(title="Lorentz FWHM", fontsize=8, frameon=False)
    return figure


def uncertainty_figure(pointing: Pointing, curves: dict[str, list[dict[str, Any]]]) -> Figure:
    """The paper's Figure 15."""
    figure = new_figure(11.0, 3.8)
    plane, cutting = figure.subplots(1, 2)
    keep, label = pointing.passes["ordered"], "pointing error from positions, degrees"
    bins = np.geomspace(0.01, 30, 60), np.linspace(-widths.FIT_RANGE_DEG, widths.FIT_RANGE_DEG, 80)
    counts = np.histogram2d(pointing.cones.position_error_deg[keep], pointing.arm_deg[keep], bins)[0]
    figure.colorbar(plane.pcolormesh(*bins, counts.T, norm=LogNorm(1, max(counts.max(), 2))), label="events")
    plane.set(xscale="log", xlabel=label, ylabel="ARM, degrees", title=_PAPER_CUTS["ordered"])
    kept = cutting.twinx()
    for (cut, title), style in zip(_PAPER_CUTS.items(), ("-", "--"), strict=True):
        most_deg, fwhm_deg, error_deg, area_cm2 = (
            np.array([point[name] for point in curves[cut]], float)
            for name in ("most_error_deg", "lorentz_fwhm_deg", "lorentz_fwhm_error_deg", "effective_area_cm2")
        )
        cutting.errorbar(most_deg + 1e-3, fwhm_deg, error_deg, color="C0", ls=style, label=title)
        kept.plot(most_deg + 1e-3, area_cm2, color="C2", ls=style)
    cutting.set(xscale="log", xlabel=f"cut on the {label}")
    cutting.set_ylabel("Lorentz FWHM, degrees", color="C0")
    kept.set_ylabel("effective area, cm²", color="C2")
    cutting.legend(frameon=False, loc="lower right")
    return figure


def sky_figure(image: SkyImage, sources: Sequence[Source]) -> Figure:
    """The whole sky, and the surroundings of the brightest cell."""
    figure = new_figure(11.0, 3.9)
    whole, zoom = figure.subplots(1, 2, width_ratios=[1.7, 1])
    density = image.events / image.area_deg2
    zenith_deg, azimuth_deg = angles_deg(image.direction[density.argmax()])
    stretch = 1 / max(np.sin(np.radians(zenith_deg)), _ZOOM_DEG / 180)
    near_deg = np.linspace(-_ZOOM_DEG, _ZOOM_DEG, 240)
    for axes, zeniths_deg, azimuths_deg, norm in (
        (
            whole,
            np.linspace(0, 180, 400),
            np.linspace(-180, 180, 800),
            LogNorm(density.max() / 1e5, density.max(), clip=True),
        ),
        (zoom, zenith_deg + near_deg, azimuth_deg + near_deg * stretch, PowerNorm(0.5, 0, density.max())),
    ):
        zenith, azimuth = np.radians(np.meshgrid(zeniths_deg, azimuths_deg, indexing="ij"))
        direction = np.stack([np.sin(zenith) * np.cos(azimuth), np.sin(zenith) * np.sin(azimuth), np.cos(zenith)], -1)
        limits = (*azimuths_deg[[0, -1]], *zeniths_deg[[-1, 0]])
        picture = axes.imshow(image.per_deg2_at(direction), extent=limits, norm=norm, cmap="magma", aspect="auto")
        for source in sources:
            turned_deg = (source.azimuth_deg - azimuths_deg.mean() + 180) % 360 - 180 + azimuths_deg.mean()
            axes.plot(turned_deg, source.zenith_deg, "o", ms=16, mfc="none", mec="cyan", scalex=False, scaley=False)
        axes.set(xlabel="azimuth, degrees", ylabel="zenith, degrees")
        figure.colorbar(picture, label="events per square degree")
    return figure


def _rounded(value: float | None) -> str:
    return "-" if value is None else f"{float(f'{value:.3g}'):,g}"


def sections(config: ConfigDict, seen: observation.Observation) -> list[Section]:
    metrics, (first, pointing) = seen.metrics, next(iter(seen.pointings.items()))
    rows = [
        {"measured": name, "cut": cut} | {heading: _rounded(own[cut][key]) for key, heading in _HEADINGS.items()}
        for cut in CUTS
        for name, own in metrics["measurements"].items()
    ]
    peaks = [
        {name.replace("_deg", ", deg"): round(value, 2) for name, value in peak.items()} for peak in metrics["peaks"]
    ]
    return [
        Section(
            "Sky image",
            f"From the {first} measurement, told nothing of the sources; circles mark where they truly are. The table "
            "lists the peaks that were found."
            if seen.image
            else "No event passed the cuts.",
            peaks,
            [sky_figure(seen.image, seen.sources)] if seen.image else [],
        ),
        Section(
            "Angular resolution",
            f"{metrics['photons']:,} photons on {metrics['projected_area_cm2']:,.0f} cm², of which "
            f"{metrics['contained']:.1%} left all their energy. Measurements: full goes through the electron "
            "transport, readout and network; fast draws its errors from a table; exact is fast with no error in what "
            "the pixels see. Cuts: " + "; ".join(f"{name}, {meaning}" for name, meaning in CUTS.items()) + ".",
            rows,
            [arm_figure(seen.pointings)],
        ),
        Section(
            "Cutting on the uncertainty",
            f"The {first} measurement's events in the energy window, by the error that Boggs and Jean's formula gives.",
            figures=[uncertainty_figure(pointing, metrics["measurements"][first]["by_position_error"])],
        ),
        Section("Settings", code=config.telescope.to_json(indent=2)),
    ]
