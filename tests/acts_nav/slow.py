"""Obvious float64 versions of the kernels, written from ACTS' conventions and sharing no code with the package."""

import numpy as np
from scipy import integrate, interpolate

C = 0.299792458e-3


def helix(position, direction, qop, tesla, s):
    """Returns the positions and directions `[..., 3]` after the paths `s`."""
    s = np.asarray(s, float)[..., None]
    rotation = np.asarray(tesla, float) * qop * C
    rate = np.linalg.norm(rotation)
    if rate == 0:
        return position + s * direction, direction + 0 * s
    axis = rotation / rate
    along = (direction @ axis) * axis
    across, turned = direction - along, np.cross(direction, axis)
    sin, cos = np.sin(rate * s), np.cos(rate * s)
    return position + along * s + (across * sin + turned * (1 - cos)) / rate, along + across * cos + turned * sin


def in_map(field, position, direction, qop, s):
    """Returns the positions after the rising paths `s` in an r-z field map."""
    max_r, min_z, max_z = field.limits_mm
    grid = np.linspace(0, max_r, field.tesla.shape[0]), np.linspace(min_z, max_z, field.tesla.shape[1])
    table = interpolate.RegularGridInterpolator(grid, np.float64(field.tesla))

    def slope(_, state):
        r = np.hypot(*state[:2])
        radial, axial = table([r, state[2]])[0]
        return [*state[3:], *np.cross(state[3:], [*(radial * state[:2] / r), axial]) * qop * C]

    s = np.float64(s)
    return integrate.solve_ivp(slope, (0, s[-1]), [*position, *direction], t_eval=s, rtol=1e-9, atol=1e-9).y[:3].T


def to_local(geometry, row, points):
    return (points - geometry.center[row]) @ geometry.rotation[row]


def height(geometry, row, points):
    x, y, z = np.moveaxis(to_local(geometry, row, points), -1, 0)
    return np.hypot(x, y) - geometry.bounds[row, 0] if geometry.shape[row] == "Cylinder" else z


def wrap(phi):
    return (phi + np.pi) % (2 * np.pi) - np.pi


def margin(shape, b, x, y, z=0.0):
    """Returns about how far a local point is inside the bounds, in mm."""
    r, phi = np.hypot(x, y), np.arctan2(y, x)
    if shape == "Rectangle":
        return min(x - b[0], y - b[1], b[2] - x, b[3] - y)
    if shape == "Trapezoid":
        x, y = r * np.cos(phi + b[3]), r * np.sin(phi + b[3])
        return min(b[2] - abs(y), b[0] + (b[1] - b[0]) * (y + b[2]) / (2 * b[2]) - abs(x))
    if shape == "Annulus":
        phi = wrap(phi - b[4])
        ring = np.hypot(r * np.cos(phi) - b[5], r * np.sin(phi) - b[6])
        return min(ring - b[0], b[1] - ring, r * (phi - b[2]), r * (b[3] - phi))
    wedge = r * (b[2] - abs(wrap(phi - b[3]))) if b[2] < 3.1415 else np.inf
    return min(wedge, r - b[0], b[1] - r) if shape == "Disc" else min(wedge, b[1] - abs(z))


def crossings(geometry, position, direction, qop, tesla, *, limit_mm, world=None, rows=None, step_mm=1.0):
    """Returns `(path, row, margin, incidence)` for every crossing of each surface within 10 um of its bounds."""
    s = np.linspace(0, limit_mm, int(limit_mm / step_mm) + 2)

    def at(s):
        return helix(position, direction, qop, tesla, s)[0]

    points = at(s)
    if world is not None:
        x, y, z = np.roll(points, 2 - world.axis, axis=1).T
        inside = (np.hypot(x, y) < world.radius_mm) & (z > world.low_mm) & (z < world.high_mm)
        if len(exits := np.flatnonzero(inside[:-1] & ~inside[1:])):
            points = points[: exits[0] + 2]
    found = []
    for row in range(len(geometry)) if rows is None else rows:
        above = height(geometry, row, points) > 0
        for i in np.flatnonzero(above[1:] != above[:-1]):
            fine = np.linspace(s[i], s[i + 1], 201)
            heights = height(geometry, row, at(fine))
            j = np.flatnonzero((heights[1:] > 0) != (heights[:-1] > 0))[0]
            slope = (heights[j + 1] - heights[j]) / (fine[j + 1] - fine[j])
            root = fine[j] - heights[j] / slope
            inside_mm = margin(geometry.shape[row], geometry.bounds[row], *to_local(geometry, row, at(root)))
            if inside_mm > -0.01:
                found.append((root, row, inside_mm, abs(slope)))
    return sorted(found)
