"""The width of an ARM distribution: Lorentz and Voigt fits to its peak, and containment."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

FIT_RANGE_DEG = 10.0
BINS = 100  # As in ComPair's analysis.
LEAST_EVENTS = 50


class Fit(NamedTuple):
    """A Voigt profile, in counts per bin. All is NaN with too few events, or a peak wider than the range."""

    fwhm_deg: float
    fwhm_error_deg: float
    area: float
    centre_deg: float
    lorentz_half_width_deg: float
    gauss_sigma_deg: float

    def counts_at(self, arm_deg: np.ndarray) -> np.ndarray:
        return _profile(arm_deg, *self[2:])


_NO_FIT = Fit(*[np.nan] * 6)


def _profile(arm_deg: np.ndarray, area: float, centre_deg: float, gamma_deg: float, sigma_deg: float = 0) -> np.ndarray:
    return area * special.voigt_profile(arm_deg - centre_deg, abs(sigma_deg), abs(gamma_deg))


def _fwhm_deg(gamma_deg: float, sigma_deg: float = 0.0) -> float:
    """By Olivero and Longbothum's formula, good to 0.02%."""
    return 1.0692 * abs(gamma_deg) + np.sqrt(0.8664 * gamma_deg**2 + 8 * np.log(2) * sigma_deg**2)


def histogram(arm_deg: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the counts that are fitted, and the bins' edges."""
    return np.histogram(arm_deg, BINS, (-FIT_RANGE_DEG, FIT_RANGE_DEG))


def _fit(arm_deg: np.ndarray, first_widths: Callable[[float], list[float]]) -> Fit:
    counts, edges_deg = histogram(arm_deg)
    if counts.sum() < LEAST_EVENTS:
        return _NO_FIT
    middles_deg, typical_deg = (edges_deg[1:] + edges_deg[:-1]) / 2, np.median(np.abs(arm_deg).clip(0, FIT_RANGE_DEG))
    first = [counts.sum() * np.diff(edges_deg)[0], 0.0, *first_widths(typical_deg + 0.05)]
    # Unweighted, as is usual, so that the peak decides the width and not the tails.
    found = optimize.least_squares(lambda values: _profile(middles_deg, *values) - counts, first, x_scale="jac")
    by_count = np.linalg.pinv(found.jac)[2:]  # How the widths move with each bin, whose variance is its count.
    widths_deg = found.x[2:]
    slopes = optimize.approx_fprime(widths_deg, lambda widths: _fwhm_deg(*widths)) @ by_count
    values = [_fwhm_deg(*widths_deg), np.sqrt(slopes**2 @ counts), *found.x[:2], *np.abs(widths_deg), 0.0]
    return Fit(*map(float, values[:6])) if values[0] < 2 * FIT_RANGE_DEG else _NO_FIT


def lorentz_fit(arm_deg: np.ndarray) -> Fit:
    return _fit(arm_deg, lambda typical_deg: [typical_deg])


def voigt_fit(arm_deg: np.ndarray) -> Fit:
    return _fit(arm_deg, lambda typical_deg: [typical_deg / 2, typical_deg / 2])


def containment_deg(error_deg: np.ndarray, share: float = 0.68) -> float:
    """Returns the angle from zero within which `share` of the events lie; NaN if there are none."""
    return float(np.quantile(np.abs(error_deg), share)) if len(error_deg) else np.nan
