"""An electron's measured direction as a von Mises-Fisher distribution, named by the cone that holds 68.3% of it."""

import numpy as np


def concentration_of(cone68_deg: np.ndarray) -> np.ndarray:
    """Returns next to 0 for a cone as wide as a guess's."""
    grid = np.geomspace(1e-3, 200.0, 200)  # Bound electrons' own motion blurs a direction by some degrees at least.
    cones_deg = np.degrees(np.arccos(1 + np.log1p(0.683 * np.expm1(-2 * grid)) / grid))
    return np.interp(cone68_deg, cones_deg[::-1], grid[::-1])


def scattered(rng: np.random.Generator, direction: np.ndarray, cone68_deg: np.ndarray) -> np.ndarray:
    """Draws a unit vector about each of `direction`, `[rows, 3]`."""
    concentration = concentration_of(cone68_deg)[:, None]
    cosine = 1 + np.log1p(rng.random(concentration.shape) * np.expm1(-2 * concentration)) / concentration
    across = np.cross(direction, rng.normal(size=direction.shape))
    return cosine * direction + np.sqrt((1 - cosine**2).clip(0)) * across / np.linalg.norm(
        across, axis=1, keepdims=True
    )
