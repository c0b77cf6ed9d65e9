"""Each ordered event's Compton cone, and how far a direction lies from it."""

from typing import Any, NamedTuple

import numpy as np

from gammatpc_jax.sites import Ordering, Sites
from gammatpc_jax.transport.argon import ELECTRON_MASS_KEV


def cos_scatter(before_keV: Any, after_keV: Any) -> Any:
    """Returns the cosine of the angle that a free electron at rest gives; beyond -1 if it could not."""
    return 1 - ELECTRON_MASS_KEV / after_keV + ELECTRON_MASS_KEV / before_keV


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=-1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def angle_deg(cosine: np.ndarray) -> np.ndarray:
    return np.degrees(np.arccos(np.clip(cosine, -1, 1)))


def arm_deg(
    first_mm: np.ndarray, second_mm: np.ndarray, first_keV: np.ndarray, total_keV: np.ndarray, to_source: np.ndarray
) -> np.ndarray:
    """Returns the angular resolution measure: the first scatter's angle by geometry, less its angle by energy."""
    by_energy_deg = angle_deg(cos_scatter(total_keV, total_keV - first_keV))
    return angle_deg(_dot(_unit(first_mm - second_mm), to_source)) - by_energy_deg


def position_error_deg(
    first_mm: np.ndarray, second_mm: np.ndarray, first_sigma_mm: np.ndarray, second_sigma_mm: np.ndarray
) -> np.ndarray:
    """Returns the error of the cone's axis (Boggs and Jean, 2000), which adds both directions across it."""
    across_mm2 = _dot(first_sigma_mm**2 + second_sigma_mm**2, 1 - _unit(first_mm - second_mm) ** 2)
    return np.degrees(np.sqrt(across_mm2 / np.maximum(_dot(first_mm - second_mm, first_mm - second_mm), 1e-12)))


def energy_error_deg(
    first_keV: np.ndarray, rest_keV: np.ndarray, first_sigma_keV: np.ndarray, rest_sigma_keV: np.ndarray
) -> np.ndarray:
    """Returns the error of the cone's half angle from those of the electron's and the scattered photon's energy."""
    total_keV = first_keV + rest_keV
    by_total = ELECTRON_MASS_KEV / total_keV**2
    cosine_error = np.hypot((ELECTRON_MASS_KEV / rest_keV**2 - by_total) * rest_sigma_keV, by_total * first_sigma_keV)
    # Near 0 and 180 degrees the angle goes as the root of the cosine's error, not as its ratio to the sine.
    sine2 = np.maximum(1 - cos_scatter(total_keV, rest_keV) ** 2, cosine_error / 2 + 1e-30)
    return np.degrees(cosine_error / np.sqrt(sine2))


class Cones(NamedTuple):
    """Events with two ordered sites or more; all arrays are `[cones, ...]`."""

    event: np.ndarray  # Its index among the sites' events.
    axis: np.ndarray  # The unit vector from the second site to the first.
    angle_deg: np.ndarray  # The half angle, by energy.
    position_error_deg: np.ndarray
    energy_error_deg: np.ndarray
    energy_keV: np.ndarray  # Of the incident photon.
    lever_mm: np.ndarray  # Between the first two sites.
    electron: np.ndarray  # The first recoil's direction; zero if not known.
    electron_cone68_deg: np.ndarray
    probability: np.ndarray  # That the first two sites are right.
    escape_probability: np.ndarray

    def take(self, cones: np.ndarray) -> "Cones":
        return Cones(*(values[cones] for values in self))

    @property
    def sigma_deg(self) -> np.ndarray:
        """The ARM's standard deviation from measurement alone. Only one direction across the axis moves it."""
        return np.sqrt(self.position_error_deg**2 / 2 + self.energy_error_deg**2)

    def arm_deg(self, to_source: np.ndarray) -> np.ndarray:
        return angle_deg(_dot(self.axis, to_source)) - self.angle_deg

    def across(self, vectors: np.ndarray) -> np.ndarray:
        """Returns the part of each vector that is perpendicular to the axis."""
        return vectors - self.axis * _dot(self.axis, vectors)[:, None]

    def scatter_plane_deviation_deg(self, to_source: np.ndarray) -> np.ndarray:
        """Returns the angle about the axis from the source to where the electron puts it; NaN with no direction."""
        source, measured = _unit(self.across(to_source)), -_unit(self.across(self.electron))
        deviation = np.arctan2(_dot(np.cross(source, measured), self.axis), _dot(source, measured))
        return np.where(self.electron.any(axis=1), np.degrees(deviation), np.nan)


def cones_of(sites: Sites, ordering: Ordering) -> Cones:
    """Returns the cone of every event that has one."""
    ordered = sites.with_default_errors().in_order(ordering.order)
    assert ordered.sigma_mm is not None and ordered.sigma_keV is not None
    events = np.flatnonzero(np.diff(ordered.offsets) >= 2)
    first_keV = ordered.energy_keV[ordered.offsets[events]]
    events = events[(first_keV > 0) & (ordering.energy_keV[events] > first_keV)]
    first, total_keV = ordered.offsets[events], ordering.energy_keV[events].astype(np.float64)
    first_mm, second_mm, first_keV = ordered.xyz_mm[first], ordered.xyz_mm[first + 1], ordered.energy_keV[first]
    rest_sigma_keV = np.sqrt(np.maximum(ordering.sigma_keV[events] ** 2 - ordered.sigma_keV[first] ** 2, 0))
    directed = ordered.direction is not None and ordered.cone68_deg is not None
    return Cones(
        event=events,
        axis=_unit(first_mm - second_mm),
        angle_deg=angle_deg(cos_scatter(total_keV, total_keV - first_keV)),
        position_error_deg=position_error_deg(first_mm, second_mm, *ordered.sigma_mm[[first, first + 1]]),
        energy_error_deg=energy_error_deg(first_keV, total_keV - first_keV, ordered.sigma_keV[first], rest_sigma_keV),
        energy_keV=total_keV,
        lever_mm=np.linalg.norm(first_mm - second_mm, axis=1),
        electron=np.asarray(ordered.direction)[first] if directed else np.zeros_like(first_mm),
        electron_cone68_deg=np.asarray(ordered.cone68_deg)[first] if directed else np.full(len(first), 180.0),
        probability=ordering.probability[events],
        escape_probability=ordering.escape_probability[events],
    )
