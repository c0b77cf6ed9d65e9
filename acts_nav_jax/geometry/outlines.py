"""Every supported shape in one form, so that kernels need no branches.

A surface gets axes (u, v, w) in which it is symmetric about u = 0 (planes) or v = 0 (round shapes). It is then the
part of the plane w = 0, or of a cylinder about w, that passes all of one set of inequalities. A limit that a shape
does not have is out of reach.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.vectors import Vec, lookup_columns

NO_LIMIT_MM = 1e9
_FULL_CIRCLE = np.pi - 1e-6  # Files round pi to float32.


class Outlines(NamedTuple):
    """The common form of each surface, in float64."""

    origin_mm: np.ndarray  # `[surfaces, 3]`
    axes: np.ndarray  # `[surfaces, 3, 3]`; the rows are u, v and w.
    half_u_mm: np.ndarray  # |u| <= half_u + taper v
    taper: np.ndarray
    half_v_mm: np.ndarray  # |v| <= half_v
    radius_mm: np.ndarray  # Of a cylinder; 0 if flat.
    half_w_mm: np.ndarray  # |w| <= half_w
    half_phi: np.ndarray  # |atan2(v, u)| <= half_phi
    min_r_mm: np.ndarray  # min_r <= |(u, v) - ring| <= max_r
    max_r_mm: np.ndarray
    ring_u_mm: np.ndarray
    ring_v_mm: np.ndarray

    @property
    def is_round(self) -> np.ndarray:
        return self.half_u_mm == NO_LIMIT_MM


def outlines_of(geometry: Geometry) -> Outlines:
    """Converts ACTS' bounds."""
    a, b, c, d, e, f, g = geometry.bounds.T

    def by_shape(otherwise: float, **values: np.ndarray) -> np.ndarray:
        return np.select([geometry.shape == name for name in values], list(values.values()), otherwise)

    turn = by_shape(0, Trapezoid=-d, Disc=d, Cylinder=d, Annulus=e + (c + d) / 2)
    x, y, w = geometry.rotation.transpose(2, 0, 1)
    cos, sin = np.cos(turn)[:, None], np.sin(turn)[:, None]
    shift_mm = by_shape(0, Rectangle=(a + c) / 2)[:, None] * x + by_shape(0, Rectangle=(b + d) / 2)[:, None] * y
    # An annulus is a wedge about the surface's origin, cut by two circles about another point.
    ring_mm = by_shape(0, Annulus=(f + 1j * g) * np.exp(-0.5j * (c + d)))
    half_phi = by_shape(np.pi, Disc=c, Cylinder=c, Annulus=(d - c) / 2)
    return Outlines(
        origin_mm=geometry.center + shift_mm,
        axes=np.stack([cos * x + sin * y, cos * y - sin * x, w], axis=1),
        half_u_mm=by_shape(NO_LIMIT_MM, Rectangle=(c - a) / 2, Trapezoid=(a + b) / 2),
        taper=by_shape(0, Trapezoid=(b - a) / np.where(c > 0, 2 * c, 1)),
        half_v_mm=by_shape(NO_LIMIT_MM, Rectangle=(d - b) / 2, Trapezoid=c),
        radius_mm=by_shape(0, Cylinder=a),
        half_w_mm=by_shape(NO_LIMIT_MM, Cylinder=b),
        half_phi=np.where(half_phi < _FULL_CIRCLE, half_phi, np.pi),
        min_r_mm=by_shape(0, Disc=a, Annulus=a),
        max_r_mm=by_shape(NO_LIMIT_MM, Disc=b, Annulus=b),
        ring_u_mm=ring_mm.real,
        ring_v_mm=ring_mm.imag,
    )


def pack(outlines: Outlines) -> np.ndarray:
    """Returns one float32 row per surface for `Patch.gather`. A detector of planes alone gets shorter rows."""
    o = outlines
    columns = [o.origin_mm, o.axes.reshape(-1, 9), o.half_u_mm, o.taper, o.half_v_mm]
    if o.is_round.any():
        # The cosine of a full circle is out of reach too, or rounding would open a slit at phi = pi.
        cos_half_phi = np.where(o.half_phi < np.pi, np.cos(o.half_phi), -NO_LIMIT_MM)
        min_r_mm = np.where(o.min_r_mm > 0, o.min_r_mm, -NO_LIMIT_MM)
        columns += [o.radius_mm, o.half_w_mm, cos_half_phi, np.sin(o.half_phi), min_r_mm, o.max_r_mm]
        columns += [o.ring_u_mm, o.ring_v_mm]
    return np.column_stack(columns).astype(np.float32)


class RoundLimits(NamedTuple):
    radius_mm: jax.Array
    half_w_mm: jax.Array
    cos_half_phi: jax.Array
    sin_half_phi: jax.Array
    min_r_mm: jax.Array
    max_r_mm: jax.Array
    ring_u_mm: jax.Array
    ring_v_mm: jax.Array


class Patch(NamedTuple):
    """Surfaces inside a kernel; every array has the shape of the rows that were asked for."""

    origin_mm: Vec
    u: Vec
    v: Vec
    w: Vec
    half_u_mm: jax.Array
    taper: jax.Array
    half_v_mm: jax.Array
    round: RoundLimits | None  # None in a detector of planes.

    @classmethod
    def gather(cls, table: jax.Array, surfaces: jax.Array) -> "Patch":
        c = lookup_columns(table, surfaces)
        limits = RoundLimits(*c[15:]) if len(c) > 15 else None
        return cls(Vec(*c[0:3]), Vec(*c[3:6]), Vec(*c[6:9]), Vec(*c[9:12]), c[12], c[13], c[14], limits)

    def to_local(self, vector: Vec) -> Vec:
        return Vec(vector.dot(self.u), vector.dot(self.v), vector.dot(self.w))

    def margins_mm(self, point_mm: Vec) -> tuple[jax.Array, jax.Array]:
        """Returns how far a local point lies inside each of two pairs of edges; negative outside."""
        across = self.half_u_mm + self.taper * point_mm.y - jnp.abs(point_mm.x)
        along = self.half_v_mm - jnp.abs(point_mm.y)
        if (limits := self.round) is None:
            return across, along
        r_mm = jnp.hypot(point_mm.x - limits.ring_u_mm, point_mm.y - limits.ring_v_mm)
        radial = jnp.minimum(r_mm - limits.min_r_mm, limits.max_r_mm - r_mm)
        wedge = point_mm.x * limits.sin_half_phi - jnp.abs(point_mm.y) * limits.cos_half_phi
        wedge = jnp.where(limits.cos_half_phi < -1, NO_LIMIT_MM, wedge)
        return jnp.minimum(across, wedge), jnp.minimum(
            jnp.minimum(along, radial), limits.half_w_mm - jnp.abs(point_mm.z)
        )


def pack_local_frames(geometry: Geometry) -> np.ndarray:
    """Returns one float32 row per surface for `local_coordinates`."""
    columns = [geometry.center, geometry.rotation[:, :, 0], geometry.rotation[:, :, 1]]
    is_disc, is_cylinder = np.isin(geometry.shape, ["Disc", "Annulus"]), geometry.shape == "Cylinder"
    if (is_disc | is_cylinder).any():
        columns += [geometry.rotation[:, :, 2], is_disc, is_cylinder]
    return np.column_stack(columns).astype(np.float32)


def local_coordinates(frames: jax.Array, surfaces: jax.Array, position_mm: Vec) -> tuple[jax.Array, jax.Array]:
    """Returns ACTS' two bound coordinates of points on surfaces."""
    c = lookup_columns(frames, surfaces)
    offset_mm = position_mm - Vec(*c[0:3])
    x, y = offset_mm.dot(Vec(*c[3:6])), offset_mm.dot(Vec(*c[6:9]))
    if len(c) == 9:
        return x, y
    r, phi, z = jnp.hypot(x, y), jnp.arctan2(y, x), offset_mm.dot(Vec(*c[9:12]))
    is_disc, is_cylinder = c[12] > 0, c[13] > 0
    return jnp.where(is_disc, r, jnp.where(is_cylinder, r * phi, x)), jnp.where(
        is_disc, phi, jnp.where(is_cylinder, z, y)
    )
