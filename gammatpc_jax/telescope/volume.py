"""The argon: its outline and its drift cells. It is centred on the origin, with z up."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trackjax.errors import InputError

SHAPES = ("slab", "cylinder")
_LENGTH_RANGE_MM = (1.0, 100_000.0)  # Photons are followed in float32, which resolves 4 um at 50 m.


def is_inside(xyz_mm: Any, half_width_mm: Any, half_height_mm: Any, is_round: Any) -> Any:
    """Tests a triple of coordinates, NumPy's or JAX's. The surface counts as inside."""
    x, y, z = xyz_mm
    in_box = (abs(x) <= half_width_mm) & (abs(y) <= half_width_mm) & (abs(z) <= half_height_mm)
    return in_box & (is_round * (x * x + y * y) <= half_width_mm**2)


@dataclasses.dataclass(frozen=True)
class Volume:
    """Square cells on a grid centred on the axis, in layers counted from the top; the outline cuts the last ones short.

    Each layer's anode is its upper face, so electrons drift along +z. Walls and electrodes have no thickness.
    """

    shape: str = "slab"
    width_mm: float = 2000.0  # A slab's side, or a cylinder's diameter.
    height_mm: float = 350.0
    cell_width_mm: float = 175.0
    cell_drift_mm: float = 175.0

    def check(self) -> None:
        """Raises if a setting is impossible."""
        if self.shape not in SHAPES:
            raise InputError(f"the volume's shape is {self.shape!r}; it must be {' or '.join(SHAPES)}")
        least_mm, most_mm = _LENGTH_RANGE_MM
        for name in ("width_mm", "height_mm", "cell_width_mm", "cell_drift_mm"):
            length_mm = getattr(self, name)
            if not (isinstance(length_mm, numbers.Real) and least_mm <= float(length_mm) <= most_mm):
                raise InputError(f"{name} is {length_mm!r}; it must lie between {least_mm:g} and {most_mm:,.0f}")

    @property
    def outline(self) -> tuple[float, float, bool]:
        """The arguments that `is_inside` takes after the point."""
        return self.width_mm / 2, self.height_mm / 2, self.shape == "cylinder"

    @property
    def cells_across(self) -> int:
        return math.ceil(round(self.width_mm / self.cell_width_mm, 9))

    @property
    def longest_drift_mm(self) -> float:
        return min(self.cell_drift_mm, self.height_mm)

    @property
    def layers(self) -> int:
        return math.ceil(round(self.height_mm / self.cell_drift_mm, 9))

    def contains(self, xyz_mm: ArrayLike, *, margin_mm: float = 0.0) -> np.ndarray:
        """Returns whether points `[..., 3]` lie in the argon, or within `margin_mm` of it."""
        half_width_mm, half_height_mm, is_round = self.outline
        coordinates = np.moveaxis(np.asarray(xyz_mm), -1, 0)
        return is_inside(coordinates, half_width_mm + margin_mm, half_height_mm + margin_mm, is_round)

    def _depth_and_layer(self, xyz_mm: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        depth_mm = self.height_mm / 2 - np.asarray(xyz_mm, np.float64)[..., 2]
        return depth_mm, np.clip(np.floor(depth_mm / self.cell_drift_mm), 0, self.layers - 1).astype(np.int64)

    def drift_mm(self, xyz_mm: ArrayLike) -> np.ndarray:
        """Returns the distance from points `[..., 3]` up to their cell's anode; zero above the volume."""
        depth_mm, layer = self._depth_and_layer(xyz_mm)
        return np.maximum(depth_mm - layer * self.cell_drift_mm, 0)

    def cell_of(self, xyz_mm: ArrayLike) -> np.ndarray:
        """Returns (layer x `cells_across` + row in y) x `cells_across` + column in x; outside, the nearest cell's."""
        across = self.cells_across
        place = np.asarray(xyz_mm, np.float64)[..., :2] / self.cell_width_mm + across / 2
        column, row = np.moveaxis(np.clip(np.floor(place), 0, across - 1).astype(np.int64), -1, 0)
        return (self._depth_and_layer(xyz_mm)[1] * across + row) * across + column

    def _lit_areas_mm2(self, to_source: ArrayLike) -> np.ndarray:
        """Returns the projected area of each lit face, `[..., faces]`, with the flat top or bottom last."""
        x, y, z = np.moveaxis(np.abs(to_source) / np.linalg.norm(to_source, axis=-1, keepdims=True), -1, 0)
        side_mm2, top_mm2 = self.width_mm * self.height_mm, self.width_mm**2
        if self.shape == "cylinder":
            return np.stack([side_mm2 * np.hypot(x, y), math.pi / 4 * top_mm2 * z], axis=-1)
        return np.stack([side_mm2 * x, side_mm2 * y, top_mm2 * z], axis=-1)

    def projected_area_mm2(self, to_source: ArrayLike) -> np.ndarray:
        """Returns the area of the volume's shadow in light from the directions `[..., 3]`."""
        return self._lit_areas_mm2(to_source).sum(axis=-1)

    def entry_points_mm(self, rng: np.random.Generator, to_source: np.ndarray, count: int) -> np.ndarray:
        """Draws where a parallel beam from one direction enters, `[count, 3]`, evenly over the projected area."""
        areas_mm2 = self._lit_areas_mm2(to_source)
        face = rng.choice(len(areas_mm2), count, p=areas_mm2 / areas_mm2.sum())
        points = rng.uniform(-1, 1, (3, count))  # In half widths and half heights.
        if self.shape == "cylinder":
            on_side = face == 0
            # Seen from the source, the side is evenly filled in the sine of the angle from its middle.
            angle = np.where(on_side, np.arcsin(points[0]), math.pi * points[0]) + np.arctan2(*to_source[1::-1])
            radius = np.where(on_side, 1, np.sqrt(np.abs(points[1])))
            points[0], points[1] = radius * np.cos(angle), radius * np.sin(angle)
            points[2, ~on_side] = np.sign(to_source[2])
        else:
            points[face, np.arange(count)] = np.sign(to_source)[face]
        return points.T * [self.width_mm / 2, self.width_mm / 2, self.height_mm / 2]
