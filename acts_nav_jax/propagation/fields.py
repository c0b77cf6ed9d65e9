"""Magnetic fields."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.vectors import Vec, lookup_columns
from trackjax.errors import InputError

MAX_TESLA = 100.0


class Field(Protocol):
    """Any pytree with this method is a field. All but `ConstantField` are integrated with Runge-Kutta."""

    def tesla_at(self, position_mm: Vec) -> Vec: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ConstantField:
    """The same field everywhere, in which tracks are exact helices; straight lines if it is zero."""

    tesla: Any  # `[3]`

    def tesla_at(self, position_mm: Vec) -> Vec:
        return Vec(*(jnp.broadcast_to(self.tesla[i], position_mm.x.shape) for i in range(3)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FieldMap:
    """A field symmetric about z, interpolated bilinearly in an even r-z table as ACTS does, and zero outside it."""

    limits_mm: Any  # `[3]`: the largest r, and the smallest and the largest z.
    tesla: Any  # `[r, z, 2]`: the radial and the axial component.

    def tesla_at(self, position_mm: Vec) -> Vec:
        r_cells, z_cells = self.tesla.shape[0] - 1, self.tesla.shape[1] - 1
        max_r_mm, min_z_mm, max_z_mm = self.limits_mm
        r_mm = jnp.sqrt(position_mm.dot_xy(position_mm))
        r, z = r_mm * (r_cells / max_r_mm), (position_mm.z - min_z_mm) * (z_cells / (max_z_mm - min_z_mm))
        r_cell, z_cell = jnp.minimum(jnp.floor(r), r_cells - 1), jnp.clip(jnp.floor(z), 0, z_cells - 1)
        t = self.tesla
        corners = jnp.concatenate([t[:-1, :-1], t[:-1, 1:], t[1:, :-1], t[1:, 1:]], axis=-1).reshape(-1, 8)
        c = lookup_columns(corners, r_cell.astype(jnp.int32) * z_cells + z_cell.astype(jnp.int32))

        def blend(component: int) -> jax.Array:
            inner, outer = (c[i] + (c[i + 2] - c[i]) * (z - z_cell) for i in (component, component + 4))
            return jnp.where((r <= r_cells) & (z >= 0) & (z <= z_cells), inner + (outer - inner) * (r - r_cell), 0)

        per_mm = blend(0) / jnp.maximum(r_mm, 1e-6)
        return Vec(position_mm.x * per_mm, position_mm.y * per_mm, blend(1))

    def longest_step_mm(self, position_mm: Vec, direction: Vec) -> jax.Array:
        """Returns a step whose two ends and middle cannot all miss a part of the map."""
        max_r_mm, min_z_mm, max_z_mm = self.limits_mm
        r_per_mm, z_per_mm = (self.tesla.shape[0] - 1) / max_r_mm, (self.tesla.shape[1] - 1) / (max_z_mm - min_z_mm)
        cell_mm = jax.lax.rsqrt(direction.dot_xy(direction) * r_per_mm**2 + (direction.z * z_per_mm) ** 2)
        beyond_ends_mm = jnp.maximum(min_z_mm - position_mm.z, position_mm.z - max_z_mm)
        gap_mm = jnp.maximum(jnp.sqrt(position_mm.dot_xy(position_mm)) - max_r_mm, beyond_ends_mm)
        return jnp.where(gap_mm > 0, gap_mm + cell_mm / 4, 3 * cell_mm)


def _checked_tesla(tesla: Any) -> np.ndarray:
    tesla = np.asarray(tesla, np.float32)
    if not (np.abs(tesla) <= MAX_TESLA).all():
        raise InputError(f"a field must be finite and at most {MAX_TESLA:g} T; is this one in gauss?")
    return tesla


def constant_field(bx_tesla: float = 0.0, by_tesla: float = 0.0, bz_tesla: float = 2.0) -> ConstantField:
    return ConstantField(_checked_tesla([bx_tesla, by_tesla, bz_tesla]))


def field_map(r_mm: np.ndarray, z_mm: np.ndarray, br_tesla: np.ndarray, bz_tesla: np.ndarray) -> FieldMap:
    """Returns the map through points, in any order, that fill an even grid from r = 0."""
    (r_values, r_rows), (z_values, z_rows) = (np.unique(values, return_inverse=True) for values in (r_mm, z_mm))
    for name, values in (("r", r_values), ("z", z_values)):
        if len(values) < 2 or np.ptp(np.diff(values)) > 1e-3 * np.diff(values).mean():
            raise InputError(f"a field map needs two or more evenly spaced values of {name}")
    if r_values[0] != 0:
        raise InputError(f"a field map must start at r = 0, not {r_values[0]:g} mm")
    if not len(np.unique(r_rows * len(z_values) + z_rows)) == len(r_mm) == len(r_values) * len(z_values):
        raise InputError(f"a field map needs each point of its {len(r_values)} x {len(z_values)} grid exactly once")
    tesla = np.empty((len(r_values), len(z_values), 2))
    tesla[r_rows, z_rows] = np.column_stack([br_tesla, bz_tesla])
    return FieldMap(np.array([r_values[-1], z_values[0], z_values[-1]], np.float32), _checked_tesla(tesla))


def solenoid(
    *,
    bz_tesla: float = 2.0,
    radius_mm: float = 1200.0,
    length_mm: float = 6000.0,
    coils: int = 200,
    as_in_acts: bool = True,
) -> FieldMap:
    """Returns the field of a row of current loops, tabulated in 24 x 67 points inside them and 5% past each end.

    ACTS' `SolenoidBField` (48.1.0) passes k^2 to elliptic integrals that expect the modulus k, so away from the axis
    it is not the field of a real solenoid. `as_in_acts` does the same, to give ACTS' tracks; without it the field
    follows Biot and Savart.
    """
    from scipy import special  # Slow to import, and only needed here.

    if min(radius_mm, length_mm, coils) <= 0:
        raise InputError("a solenoid needs a positive radius, length and number of coils")
    grid = np.meshgrid(np.arange(24) * radius_mm / 24, np.linspace(-0.55, 0.55, 67) * length_mm, indexing="ij")
    r_mm, z_mm = (values.ravel() for values in grid)
    loops_mm = ((np.arange(coils) + 0.5) / coils - 0.5) * length_mm
    off_axis = r_mm > 0
    r, z = np.where(off_axis, r_mm, radius_mm / 2)[:, None], z_mm[:, None] - loops_mm
    far2, near2 = (radius_mm + r) ** 2 + z**2, (radius_mm - r) ** 2 + z**2
    parameter = (1 - near2 / far2) ** (2 if as_in_acts else 1)
    first, second = special.ellipk(parameter), special.ellipe(parameter)
    radial = (z / r * (second * (radius_mm**2 + r**2 + z**2) / near2 - first) / np.sqrt(far2)).sum(axis=1)
    axial = ((second * (radius_mm**2 - r**2 - z**2) / near2 + first) / np.sqrt(far2)).sum(axis=1)

    def on_axis(z: np.ndarray) -> np.ndarray:
        return (np.pi * radius_mm**2 / (radius_mm**2 + z**2) ** 1.5).sum(axis=-1)

    scale = bz_tesla / on_axis(loops_mm)
    return field_map(r_mm, z_mm, scale * radial * off_axis, scale * np.where(off_axis, axial, on_axis(z)))


def same_field(a: Field, b: Field) -> bool:
    """Returns whether two fields are of one kind and agree to rounding."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return type(a) is type(b) and all(np.shape(x) == np.shape(y) and np.allclose(x, y, atol=1e-6) for x, y in pairs)


def describe_field(field: Field) -> str:
    if isinstance(field, ConstantField):
        return "a constant field of ({:g}, {:g}, {:g}) T".format(*field.tesla)
    if isinstance(field, FieldMap):
        return "a {} x {} field map of up to {:.3g} T".format(*field.tesla.shape[:2], np.abs(field.tesla).max())
    return type(field).__name__
