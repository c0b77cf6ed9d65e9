"""How well a measurement points: the ARM under each cut, with what the cut costs."""

from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from gammatpc_jax.sites import Ordering
from gammatpc_jax.telescope import widths
from gammatpc_jax.telescope.calorimetry import Measured
from gammatpc_jax.telescope.photons import Interactions
from gammatpc_jax.telescope.pointing import Cones, cones_of
from trackjax import ragged

CUTS = {
    "all": "every event with a cone",
    "line": "in the energy window",
    "ordered": "in the window, first two sites truly right (the paper's cut)",
    "confident": "in the window, likely order, long lever",
}
_CURVE_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class Pointing(NamedTuple):
    """Cones with the truth about them; all arrays are `[cones]`."""

    cones: Cones
    arm_deg: np.ndarray  # From the photon's own source.
    spd_deg: np.ndarray
    passes: dict[str, np.ndarray]  # For each of `CUTS`.


def confident(cones: Cones, cuts: ConfigDict) -> np.ndarray:
    """Returns the cones that an observer would trust, knowing nothing of the source."""
    return (cones.probability >= cuts.least_probability) & (cones.lever_mm >= cuts.least_lever_mm)


def pointing_of(
    measured: Measured, ordering: Ordering, interactions: Interactions, to_sources: np.ndarray, cuts: ConfigDict
) -> Pointing:
    cones = cones_of(measured.sites, ordering)
    # Only the first and the second interaction's own sites can agree with their places.
    agree = (measured.true_rank == ordering.order) & np.isin(ordering.order, (0, 1))
    right = ragged.sum_rows(measured.sites.offsets, agree)[cones.event]
    in_line = np.abs(cones.energy_keV / interactions.incident_keV[cones.event] - 1) <= cuts.energy_window
    masks = np.ones_like(in_line), in_line, in_line & (right == 2), in_line & confident(cones, cuts)
    to_source = to_sources[interactions.source[cones.event]]
    passes = dict(zip(CUTS, masks, strict=True))
    return Pointing(cones, cones.arm_deg(to_source), cones.scatter_plane_deviation_deg(to_source), passes)


def _number(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def resolution(pointing: Pointing, keep: np.ndarray, *, photons: int, area_cm2: float) -> dict[str, float | None]:
    """Returns the widths of the events to `keep`, their share of all `photons` on `area_cm2`, and that share of it."""
    arm_deg, spd_deg = pointing.arm_deg[keep], pointing.spd_deg[keep]
    lorentz, voigt = widths.lorentz_fit(arm_deg), widths.voigt_fit(arm_deg)
    figures = {
        "efficiency": len(arm_deg) / photons,
        "effective_area_cm2": area_cm2 * len(arm_deg) / photons,
        "lorentz_fwhm_deg": lorentz.fwhm_deg,
        "lorentz_fwhm_error_deg": lorentz.fwhm_error_deg,
        "voigt_fwhm_deg": voigt.fwhm_deg,
        "containment68_deg": widths.containment_deg(arm_deg),
        "spd_containment68_deg": widths.containment_deg(spd_deg[np.isfinite(spd_deg)]),
    }
    return {"events": len(arm_deg)} | {name: _number(value) for name, value in figures.items()}


def scores(pointing: Pointing, *, photons: int, area_cm2: float) -> dict[str, Any]:
    """Returns the resolution under each cut, and as events are dropped by position error (the paper's Figure 15)."""
    exposure: dict[str, Any] = {"photons": photons, "area_cm2": area_cm2}
    error_deg, curves = pointing.cones.position_error_deg, {}
    for cut in ("ordered", "line"):
        keep = pointing.passes[cut]
        curves[cut] = [
            {"most_error_deg": float(most_deg), "kept": share}
            | resolution(pointing, keep & (error_deg <= most_deg), **exposure)
            for share in (_CURVE_SHARES if keep.any() else ())
            for most_deg in [np.quantile(error_deg[keep], share)]
        ]
    cuts = {cut: resolution(pointing, keep, **exposure) for cut, keep in pointing.passes.items()}
    return cuts | {"by_position_error": curves}
