"""Pieces of track with a closed form: an exact helix, or the cubic through one Runge-Kutta step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from acts_nav_jax.propagation.fields import ConstantField, Field, FieldMap
from acts_nav_jax.vectors import Vec

CURVATURE_PER_MM = 0.299792458e-3  # For 1 T and a q/p of 1 e/GeV.
MAX_TURN = 0.25  # Radians on one arc. Up to here the series in `Arc` are sine and cosine to float32's last bit.
MAX_ARC_MM = 4000.0
MAX_STEP_MM = 300.0  # Of Runge-Kutta, whose error estimate cannot see what lies between its points.
_MIN_STEP_MM = 0.05  # Accepted whatever its error, to get across a jump in the field.
_STEP_TOLERANCE_MM = 1e-3
_LEVER_MM = 50.0  # A short step's error of direction, as at a map's edge, counts as if carried this far.


class Arc(NamedTuple):
    """A curve by its first derivatives in the path length `s`. The third, over -`turn2`, continues a helix."""

    position_mm: Vec
    direction: Vec
    bend: Vec  # The second derivative, 1/mm.
    twist: Vec  # The third, 1/mm^2.
    turn2: jax.Array  # The square of the turning rate, 1/mm^2; 0 for a cubic.
    length_mm: jax.Array  # How far it may be followed.

    def _series(self, s_mm: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns t^2, (1 - cos t) / t^2 and (t - sin t) / t^3 for the angle t turned."""
        t2 = self.turn2 * s_mm * s_mm
        return t2, 1 / 2 - t2 * (1 / 24 - t2 * (1 / 720)), 1 / 6 - t2 * (1 / 120 - t2 * (1 / 5040))

    def after(self, s_mm: jax.Array) -> "Arc":
        """Returns the rest of the arc. The compiler drops whichever fields go unused."""
        t2, second, third = self._series(s_mm)
        cos, sin_mm = 1 - t2 * second, s_mm * (1 - t2 * third)
        return Arc(
            self.position_mm + (self.direction + (self.bend * second + self.twist * (s_mm * third)) * s_mm) * s_mm,
            self.direction + (self.bend * sin_mm + self.twist * (s_mm * s_mm * second)),
            self.bend * cos + self.twist * sin_mm,
            self.twist * cos - self.bend * (self.turn2 * sin_mm),
            self.turn2,
            self.length_mm - s_mm,
        )


def _rotation(field: Field, position_mm: Vec, qop: jax.Array) -> Vec:
    return field.tesla_at(position_mm) * (qop * CURVATURE_PER_MM)


def turn_rate_per_mm(field: Field, position_mm: Vec, qop: jax.Array) -> jax.Array:
    """Returns |qB| / p, the angle turned per mm of path."""
    return _rotation(field, position_mm, qop).norm()


def helix(field: Field, position_mm: Vec, direction: Vec, qop: jax.Array) -> Arc:
    """Returns the helix in the field at `position_mm`."""
    rotation = _rotation(field, position_mm, qop)
    bend, turn2 = direction.cross(rotation), rotation.dot(rotation)
    length_mm = MAX_TURN * jax.lax.rsqrt(jnp.maximum(turn2, (MAX_TURN / MAX_ARC_MM) ** 2))
    return Arc(position_mm, direction, bend, bend.cross(rotation), turn2, length_mm)


def runge_kutta(
    field: Field, position_mm: Vec, direction: Vec, qop: jax.Array, step_mm: jax.Array
) -> tuple[Arc, jax.Array]:
    """Tries one fourth-order Runge-Kutta-Nystrom step, and returns its arc and the next step to try.

    The arc is the cubic with the step's position and direction at both ends. A rejected step has length zero.
    """
    start = helix(field, position_mm, direction, qop)
    if isinstance(field, FieldMap):
        step_mm = jnp.minimum(step_mm, field.longest_step_mm(position_mm, direction))
    h, k1 = jnp.minimum(step_mm, start.length_mm / 2), start.bend
    middle = _rotation(field, position_mm + (direction + k1 * (h / 4)) * (h / 2), qop)
    k2 = (direction + k1 * (h / 2)).cross(middle)
    k3 = (direction + k2 * (h / 2)).cross(middle)
    k4 = (direction + k3 * h).cross(_rotation(field, position_mm + (direction + k3 * (h / 2)) * h, qop))
    error_mm = h * jnp.maximum(h, _LEVER_MM) * (k1 - k2 - k3 + k4).norm()  # Lund et al., JINST 4 (2009) P04001.
    scale = jnp.sqrt(jnp.sqrt(_STEP_TOLERANCE_MM / jnp.maximum(error_mm, 1e-20)))
    accepted = (error_mm <= 4 * _STEP_TOLERANCE_MM) | (h <= _MIN_STEP_MM)
    bend, twist = (k1 * 2 + k2 + k3 - k4) * (1 / 3), (k4 - k1) * (1 / h)
    arc = Arc(position_mm, direction, bend, twist, jnp.zeros_like(h), jnp.where(accepted, h, 0))
    return arc, jnp.clip(h * jnp.clip(scale, 0.25, 4), _MIN_STEP_MM, MAX_STEP_MM)


def next_arc(field: Field, arc: Arc, qop: jax.Array, step_mm: jax.Array) -> tuple[Arc, jax.Array, jax.Array]:
    """Returns a new arc from where `arc` starts, the next step to try, and whether the new arc should replace it."""
    # One Newton step keeps a direction that is nearly a unit vector from drifting.
    direction = arc.direction * (1.5 - 0.5 * arc.direction.dot(arc.direction))
    if isinstance(field, ConstantField):
        return helix(field, arc.position_mm, direction, qop), step_mm, jnp.ones_like(qop, bool)
    # A cubic is only accurate to fourth order at its end.
    return *runge_kutta(field, arc.position_mm, direction, qop, step_mm), arc.length_mm <= 0
