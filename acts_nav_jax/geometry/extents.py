"""Boxes in cylindrical coordinates that are sure to hold each surface, and the world around them."""

from typing import NamedTuple

import numpy as np

from acts_nav_jax.geometry.outlines import Outlines, outlines_of
from acts_nav_jax.geometry.surfaces import Geometry, World

_WORLD_SCALE = 1.1  # Of the surfaces' envelope, when the source gives no world.
_WORLD_SLACK_MM = 0.1  # Keeps surfaces that lie on the world's edge inside it.


class Extents(NamedTuple):
    """About one axis. The columns of `low_mm` and `high_mm` are r and the position along the axis."""

    low_mm: np.ndarray  # `[surfaces, 2]`
    high_mm: np.ndarray  # `[surfaces, 2]`
    first_phi: np.ndarray  # `[surfaces]`
    phi_width: np.ndarray  # `[surfaces]`; 2 pi for a surface around the axis.


def _hull(o: Outlines) -> np.ndarray:
    """Returns `[3, 4 or 8, surfaces]` corners of a prism that holds each surface, in order around each of its ends."""
    offset_mm = np.hypot(o.ring_u_mm, o.ring_v_mm)
    outer_mm = np.where(o.radius_mm > 0, o.radius_mm, o.max_r_mm + offset_mm)
    inner_mm = np.where(o.radius_mm > 0, o.radius_mm, np.maximum(o.min_r_mm - offset_mm, 0))
    back_mm = np.cos(o.half_phi) * np.where(o.half_phi < np.pi / 2, inner_mm, outer_mm)
    side_u, side_v = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]])[:, :, None]
    v = side_v * np.where(o.is_round, outer_mm * np.sin(np.minimum(o.half_phi, np.pi / 2)), o.half_v_mm)
    u = np.where(o.is_round, np.where(side_u > 0, outer_mm, back_mm), side_u * (o.half_u_mm + o.taper * v))
    axes = o.axes.transpose(1, 2, 0)[:, :, None]
    face = o.origin_mm.T[:, None] + axes[0] * u + axes[1] * v
    if not o.radius_mm.any():
        return face
    reach = axes[2] * np.where(o.radius_mm > 0, o.half_w_mm, 0)
    return np.concatenate([face - reach, face + reach], axis=1)


def _distance_to_edges(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the least distance from (0, 0) to the edges of each projected prism."""
    corners = np.arange(len(x))
    first = np.concatenate([corners, corners[:-4]])
    second = np.concatenate([corners // 4 * 4 + (corners + 1) % 4, corners[4:]])
    dx, dy = x[second] - x[first], y[second] - y[first]
    along = np.clip(-(x[first] * dx + y[first] * dy) / np.maximum(dx**2 + dy**2, 1e-30), 0, 1)
    return np.sqrt(((x[first] + along * dx) ** 2 + (y[first] + along * dy) ** 2).min(axis=0))


def _ring_radii(o: Outlines, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns limits on r that are tight for round shapes about the axis, where those of a prism are loose."""
    is_cylinder = o.radius_mm > 0
    center_mm = o.origin_mm + o.ring_u_mm[:, None] * o.axes[:, 0] + o.ring_v_mm[:, None] * o.axes[:, 1]
    sin_tilt = np.linalg.norm(np.delete(o.axes[:, 2], axis, axis=1), axis=1)
    play_mm = np.linalg.norm(np.delete(center_mm, axis, axis=1), axis=1) + is_cylinder * o.half_w_mm * sin_tilt
    inner_mm, outer_mm = (np.where(is_cylinder, o.radius_mm, r_mm) for r_mm in (o.min_r_mm, o.max_r_mm))
    return inner_mm * np.abs(o.axes[:, 2, axis]) - play_mm, outer_mm + play_mm


def extents_of(outlines: Outlines, axis: int) -> Extents:
    """Returns a box around each surface."""
    x, y, z = np.roll(_hull(outlines), 2 - axis, axis=0)
    mean_x, mean_y = x.mean(axis=0), y.mean(axis=0)
    angles = np.arctan2(mean_x * y - mean_y * x, mean_x * x + mean_y * y)
    width = np.ptp(angles, axis=0)
    around = (width > np.pi - 1e-6) | (np.hypot(mean_x, mean_y) < 1e-6)
    inner_mm, outer_mm = _ring_radii(outlines, axis)
    low_r_mm = np.maximum(np.where(around, 0, _distance_to_edges(x, y)), inner_mm)
    high_r_mm = np.minimum(np.sqrt((x**2 + y**2).max(axis=0)), outer_mm)
    return Extents(
        low_mm=np.column_stack([low_r_mm, z.min(axis=0)]),
        high_mm=np.column_stack([high_r_mm, z.max(axis=0)]),
        first_phi=np.arctan2(mean_y, mean_x) + angles.min(axis=0),
        phi_width=np.where(around, 2 * np.pi, width),
    )


def _volume_mm3(extents: Extents) -> float:
    (low_r, low_z), (high_r, high_z) = extents.low_mm.T, extents.high_mm.T
    return float(np.sum((high_r - low_r + 1) * (high_r + low_r) * (high_z - low_z + 1) * extents.phi_width))


def world_of(geometry: Geometry) -> World:
    """Returns the geometry's own world, widened if a surface sticks out of it.

    Without one, the world is a little larger than the surfaces and the origin, about the axis that boxes them best.
    """
    outlines = outlines_of(geometry)
    if geometry.world is not None:
        world = geometry.world
        extents = extents_of(outlines, world.axis)
    else:
        choices = {axis: extents_of(outlines, axis) for axis in (2, 0, 1)}
        axis, extents = min(choices.items(), key=lambda choice: _volume_mm3(choice[1]))
        radius_mm, high_mm = np.maximum(extents.high_mm.max(axis=0), 0) * _WORLD_SCALE
        world = World(axis, radius_mm, min(extents.low_mm[:, 1].min(), 0) * _WORLD_SCALE, high_mm)
    return World(
        world.axis,
        float(max(world.radius_mm, extents.high_mm[:, 0].max()) + _WORLD_SLACK_MM),
        float(min(world.low_mm, extents.low_mm[:, 1].min()) - _WORLD_SLACK_MM),
        float(max(world.high_mm, extents.high_mm[:, 1].max()) + _WORLD_SLACK_MM),
    )
