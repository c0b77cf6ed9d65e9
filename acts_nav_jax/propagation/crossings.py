"""Where arcs cross surfaces, and how long they are sure to stay between walls."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from acts_nav_jax.geometry.index import Cell
from acts_nav_jax.geometry.outlines import NO_LIMIT_MM, Patch
from acts_nav_jax.propagation.arcs import Arc
from acts_nav_jax.vectors import Vec
from trackjax.fusion import once

ON_SURFACE_MM = 1e-3  # A track that starts this near a surface has already crossed it.
_ROUNDING = 2e-7  # Of a position in float32, which passes that beyond 5 m.
_MAX_SAGITTA = 0.02  # In radii of a cylinder.


class Height(NamedTuple):
    """A signed distance from a surface, and its first two derivatives along the path."""

    value_mm: jax.Array
    slope: jax.Array
    curvature: jax.Array


def in_frame_of(patch: Patch, arc: Arc) -> Arc:
    vectors = (arc.position_mm - patch.origin_mm, arc.direction, arc.bend, arc.twist)
    position_mm, direction, bend, twist = map(patch.to_local, vectors)
    return Arc(position_mm, direction, bend, twist, arc.turn2, arc.length_mm)


def height(patch: Patch, local: Arc) -> Height:
    """Returns the height at the start of an arc in the patch's frame: w, or (r^2 - R^2) / 2R over a cylinder."""
    position, direction, bend = local[:3]
    flat = Height(position.z, direction.z, bend.z)
    if patch.round is None:
        return flat
    radius_mm = patch.round.radius_mm
    curved = (
        (position.dot_xy(position) - radius_mm**2) / 2,
        position.dot_xy(direction),
        direction.dot_xy(direction) + position.dot_xy(bend),
    )
    per_mm = 1 / jnp.maximum(radius_mm, 1e-6)
    return Height(*(jnp.where(radius_mm > 0, a * per_mm, b) for a, b in zip(curved, flat, strict=True)))


def parabola_root(h: Height, sense: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns where the parabola passes zero rising (`sense` 1) or falling (-1), and its steepness there.

    If it never reaches zero, returns where it comes nearest, and a steepness of 0.
    """
    steepness = jnp.sqrt(jnp.maximum(h.slope**2 - 2 * h.value_mm * h.curvature, 0))
    # Of the two forms of a quadratic's root, this is the one without cancellation.
    same_sense = (sense * h.slope > 0) & (steepness > 0)
    numerator = jnp.where(same_sense, -2 * h.value_mm, sense * steepness - h.slope)
    denominator = jnp.where(same_sense, h.slope + sense * steepness, h.curvature)
    return numerator / jnp.where(denominator == 0, 1e-30, denominator), steepness


def sure_mm(patch: Patch, arc: Arc) -> jax.Array | None:
    """Returns how far along the arc `crossings_mm` is sure to find each patch; None, for no limit, among planes.

    The height over a cylinder is near a parabola only while the arc bends by much less than the radius. An arc that
    is still far from the cylinder cannot reach it, however it bends.
    """
    if patch.round is None:
        return None
    position, _, bend, twist = in_frame_of(patch, arc)[:4]
    radius_mm = patch.round.radius_mm
    curvature = jnp.sqrt(bend.dot_xy(bend)) + jnp.sqrt(twist.dot_xy(twist)) * jnp.maximum(arc.length_mm, 0)
    gap_mm = jnp.abs(jnp.sqrt(position.dot_xy(position)) - radius_mm)
    nearly_straight_mm = jnp.sqrt(2 * _MAX_SAGITTA * radius_mm / (curvature + 1e-20))
    return jnp.where(radius_mm > 0, jnp.maximum(0.9 * gap_mm, nearly_straight_mm), jnp.inf)


def crossings_mm(
    patch: Patch, arc: Arc, *, limit_mm: jax.Array, travelled_mm: jax.Array, refinements: int = 2
) -> jax.Array:
    """Returns the path to the rising and to the falling crossing of each patch, `[2, ...]`; infinite if there is none.

    Each is found by solving the local parabola again and again, which converges cubically and, unlike Newton's
    method, stays on its own root when a track grazes the surface.
    """
    local = in_frame_of(patch, arc)
    vectors = [Vec(v.x, v.y, once(v.z)) for v in local[:4]] if patch.round is None else once(local[:4])
    local = Arc._make([*vectors, *local[4:]])
    sense = jnp.array([1.0, -1.0], jnp.float32).reshape(2, *(1,) * patch.taper.ndim)
    s_mm, steepness = parabola_root(height(patch, local), sense)
    for _ in range(refinements):
        s_mm = once(jnp.clip(s_mm, 0, limit_mm))
        change_mm, steepness = parabola_root(height(patch, local.after(s_mm)), sense)
        s_mm += change_mm
    converged = jnp.abs(change_mm) <= 0.01 * limit_mm + 0.1  # What that last change left out is its cube.
    across_mm, along_mm = patch.margins_mm(local.after(s_mm).position_mm)
    on_surface_mm = jnp.maximum(ON_SURFACE_MM, _ROUNDING * arc.position_mm.norm())
    left_start = (travelled_mm + s_mm) * jnp.maximum(steepness, 0.01) > on_surface_mm
    on_arc = converged & (steepness > 0) & (s_mm > 0) & (s_mm <= limit_mm) & left_start
    return jnp.where(on_arc & (across_mm >= 0) & (along_mm >= 0), s_mm, jnp.inf)


def _time_to_cover(gap: jax.Array, speed: jax.Array, half_acceleration: jax.Array) -> jax.Array:
    """Returns the first s > 0 at which speed s + half_acceleration s^2 reaches the gap; huge if it never does."""
    gap = jnp.maximum(gap, 1e-9)
    discriminant = speed**2 + 4 * half_acceleration * gap
    # The floor on the denominator takes the place of both a branch for no root and the other form of the root.
    denominator = jnp.where(discriminant >= 0, speed + jnp.sqrt(jnp.maximum(discriminant, 0)), 0)
    stable_s = 2 * gap / jnp.maximum(denominator, 1e-20)
    return jnp.where(
        (speed < 0) & (half_acceleration > 0), (denominator - 2 * speed) / (2 * half_acceleration), stable_s
    )


def about_axis(arc: Arc, axis: int) -> Arc:
    position_mm, direction, bend, twist = (vector.about(axis) for vector in arc[:4])
    return Arc(position_mm, direction, bend, twist, arc.turn2, arc.length_mm)


def stay_mm(arc: Arc, cell: Cell, *, sideways: bool) -> jax.Array:
    """Returns a path, at most the arc's length, over which the arc surely stays within the cell's walls.

    The arc is position + s direction + s^2 (bend / 2 + e), with |e| bounded over its length. Each wall then gives a
    quadratic inequality, taken with the worst e.
    """
    x, d, bend, twist = arc[:4]
    r2, outward, across2 = x.dot_xy(x), 2 * x.dot_xy(d), d.dot_xy(d) + 1e-20
    # The bound on e is tighter over a shorter path, and a straight line would be through the outer wall by here.
    horizon_mm = 1 + jnp.sqrt(jnp.maximum(cell.max_r_mm**2 - r2, 0) / across2) + jnp.maximum(-outward, 0) / across2
    length_mm = jnp.clip(arc.length_mm, 0, horizon_mm)
    fade = arc.turn2 * length_mm**2 / 24
    slack_z = jnp.abs(bend.z) * fade + jnp.abs(twist.z) * length_mm / 6
    bend_xy = jnp.abs(bend.x) + jnp.abs(bend.y)
    slack_xy = bend_xy * fade + (jnp.abs(twist.x) + jnp.abs(twist.y)) * length_mm / 6
    # r^2 = r0^2 + 2 s x.d + s^2 (d.d + x.bend + rest)
    swing = across2 + x.dot_xy(bend)
    rest = 2 * slack_xy * (jnp.abs(x.x) + jnp.abs(x.y) + length_mm * (jnp.abs(d.x) + jnp.abs(d.y)))
    rest += length_mm * jnp.abs(d.dot_xy(bend))
    bulge = (length_mm * (bend_xy / 2 + slack_xy)) ** 2
    inner_gap = jnp.where(cell.min_r_mm > 0, r2 - cell.min_r_mm**2, NO_LIMIT_MM**2)
    limits_mm = [
        length_mm,
        _time_to_cover(cell.max_z_mm - x.z, d.z, slack_z + bend.z / 2),
        _time_to_cover(x.z - cell.min_z_mm, -d.z, slack_z - bend.z / 2),
        _time_to_cover(cell.max_r_mm**2 - r2, outward, rest + bulge + swing),
        _time_to_cover(inner_gap, -outward, rest - swing),
    ]
    if sideways:
        drift = jnp.abs(x.x * d.y - x.y * d.x) * jax.lax.rsqrt(jnp.maximum(r2, 1e-12))
        limits_mm.append(_time_to_cover(cell.reach_mm, drift, bend_xy / 2 + slack_xy))
    return functools.reduce(jnp.minimum, limits_mm)
