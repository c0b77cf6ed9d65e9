"""A sky image by list-mode maximum likelihood (expectation maximisation), on cells that split where the sky is bright.

The whole sky starts as the cells of a cube's faces. So nothing is assumed of where sources are, or how many.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

from gammatpc_jax.telescope.directions import concentration_of
from gammatpc_jax.telescope.pointing import Cones
from gammatpc_jax.transport.argon import ELECTRON_MASS_KEV
from trackjax import ragged
from trackjax.errors import InputError

MAX_CONES = 100_000  # The response takes 20 kB for each.
_CELLS_ACROSS_A_FACE, _SPLITS, _CELLS_SPLIT = 24, 3, 120
_DOPPLER_DEG = 0.5  # The scale of the ARM at 1 MeV with no error of measurement.
_WRONG_DIRECTIONS = 0.15  # The share of electrons whose direction says nothing, whatever their cone.
_STRAY_CONES = 0.05
_CONES_PER_BLOCK = 16
_LEAST_RADIUS_DEG, _FAINTEST_SOURCE = 2.0, 0.1


class Peak(NamedTuple):
    zenith_deg: float
    azimuth_deg: float
    events: float  # Within the image's `source_radius_deg`.


def angles_deg(direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the zenith and the azimuth of unit vectors."""
    x, y, z = np.moveaxis(direction, -1, 0)
    return np.degrees(np.arccos(z.clip(-1, 1))), np.degrees(np.arctan2(y, x))


class SkyImage(NamedTuple):
    direction: np.ndarray  # `[cells, 3]`, of their middles.
    area_deg2: np.ndarray
    events: np.ndarray  # How many of the cones each cell explains.
    source_radius_deg: float  # What lies within it counts as one source.

    def per_deg2_at(self, direction: np.ndarray) -> np.ndarray:
        return (self.events / self.area_deg2)[KDTree(self.direction).query(direction)[1]]

    def peaks(self) -> list[Peak]:
        """Returns the points that hold a tenth of the brightest one's events and 1% of all, brightest first."""
        peaks: list[Peak] = []
        tree, left = KDTree(self.direction), self.events.copy()
        while True:
            cells = tree.query_ball_point(
                self.direction[np.argmax(left / self.area_deg2)], np.radians(self.source_radius_deg)
            )
            events, middle = left[cells].sum(), left[cells] @ self.direction[cells]
            if events < max(0.01 * self.events.sum(), _FAINTEST_SOURCE * max([p.events for p in peaks], default=0), 1):
                return sorted(peaks, key=lambda peak: -peak.events)
            middle /= np.linalg.norm(middle)
            peaks.append(Peak(*map(float, (*angles_deg(middle), events))))
            left[tree.query_ball_point(middle, np.radians(1.5 * self.source_radius_deg))], left[cells] = 0, 0


class _Cells(NamedTuple):
    face: np.ndarray
    place: np.ndarray  # `[cells, 2]`, angles from the face's middle in radians.
    side: np.ndarray

    def on_the_sky(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the cells' middles and solid angles."""
        u, v = np.tan(self.place).T
        length = np.sqrt(1 + u**2 + v**2)
        vectors = np.column_stack([np.where(self.face < 3, 1, -1), u, v]) / length[:, None]
        direction = np.take_along_axis(vectors, (np.arange(3) + self.face[:, None]) % 3, axis=1)
        return direction, self.side**2 * (1 + u**2) * (1 + v**2) / length**3

    def split(self, chosen: np.ndarray) -> tuple["_Cells", np.ndarray]:
        """Returns the cells with the chosen ones quartered, and each one's former cell."""
        parent = np.concatenate([np.delete(np.arange(len(self.face)), chosen), np.repeat(chosen, 4)])
        cells, quarters = _Cells(*(values[parent] for values in self)), slice(-4 * len(chosen), None)
        cells.side[quarters] /= 2
        cells.place[quarters] += (
            np.tile([[-1, -1], [-1, 1], [1, -1], [1, 1]], (len(chosen), 1)) * cells.side[quarters, None] / 2
        )
        return cells, parent


def _whole_sky() -> _Cells:
    face, *places = np.indices((6, _CELLS_ACROSS_A_FACE, _CELLS_ACROSS_A_FACE)).reshape(3, -1)
    side = np.pi / 2 / _CELLS_ACROSS_A_FACE
    return _Cells(face, (np.column_stack(places) + 0.5) * side - np.pi / 4, np.full(len(face), side))


class _Arcs(NamedTuple):
    axis: jax.Array
    angle: jax.Array
    variance: jax.Array
    towards: jax.Array  # Across the axis, to the likeliest part of the cone; its length is the arc's concentration.
    trust: jax.Array
    weight: jax.Array  # 0 for padding.


def _arcs(cones: Cones, use_directions: bool) -> _Arcs:
    """Returns arrays of `[blocks, cones, ...]`."""
    # The electron leaves on the far side of the axis from the source, at an angle that the energies fix.
    angle, before_keV = np.radians(cones.angle_deg), cones.energy_keV
    after_keV = before_keV / (1 + before_keV / ELECTRON_MASS_KEV * (1 - np.cos(angle)))
    sine = (
        before_keV * np.sin(angle) / np.hypot(before_keV * np.sin(angle), before_keV * np.cos(angle) - after_keV + 1e-9)
    )
    towards = (
        -cones.across(cones.electron) * (use_directions * concentration_of(cones.electron_cone68_deg) * sine)[:, None]
    )
    variance = np.radians(cones.sigma_deg) ** 2 + np.radians(_DOPPLER_DEG * (1000 / before_keV.clip(50)) ** 0.85) ** 2
    values = cones.axis, angle, variance, towards, cones.probability * (1 - _STRAY_CONES)
    size = len(angle) + -len(angle) % _CONES_PER_BLOCK
    padded = [*(ragged.pad_to(array, size) for array in values), np.arange(size) < len(angle)]
    return _Arcs(*(jnp.asarray(a.reshape(-1, _CONES_PER_BLOCK, *a.shape[1:]), jnp.float32) for a in padded))


def _response(arc: _Arcs, direction: jax.Array, side: jax.Array) -> jax.Array:
    """Returns one event's likelihood for a source in each cell, per steradian."""
    cosine, aligned = (sum(map(jnp.multiply, direction, vector), jnp.zeros(())) for vector in (arc.axis, arc.towards))
    variance, concentration = arc.variance + side**2 / 12, jnp.linalg.norm(arc.towards)
    sine = jnp.sqrt(jnp.maximum(1 - cosine**2, variance))
    # A Student's t with two degrees of freedom, for the long tails of Doppler broadening.
    ring = variance * jax.lax.rsqrt(2 * variance + (jnp.arccos(cosine.clip(-1, 1)) - arc.angle) ** 2) ** 3
    along = jnp.exp(jnp.minimum(aligned / sine - concentration, 0)) / jax.scipy.special.i0e(concentration)
    on_cone = ring / (2 * np.pi * sine) * (_WRONG_DIRECTIONS + (1 - _WRONG_DIRECTIONS) * along)
    return arc.trust * on_cone + (1 - arc.trust) / (4 * np.pi)


@jax.jit
def maximise(arcs: _Arcs, direction: jax.Array, side: jax.Array, events: jax.Array, iterations: int) -> jax.Array:
    """Returns each cell's events after more iterations. `direction` is `[3, cells]`."""
    response = jax.lax.map(lambda block: jax.vmap(_response, (0, None, None))(block, direction, side), arcs)

    def iterate(_: jax.Array, events: jax.Array) -> jax.Array:
        def add_block(total: jax.Array, block: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            rows, weight = block  # Both products are taken while these are in the cache.
            share = weight / jnp.matmul(rows, events, precision="highest")
            return total + jnp.matmul(share, rows, precision="highest"), None

        return jnp.maximum(events * jax.lax.scan(add_block, jnp.zeros_like(events), (response, arcs.weight))[0], 1e-9)

    return jax.lax.fori_loop(0, iterations, iterate, events)


def sky_image(cones: Cones, *, iterations: int = 25, use_directions: bool = True) -> SkyImage:
    """Returns the likeliest sky, after this many `iterations` at each of four cell sizes from 3.75 degrees down."""
    if not 0 < len(cones.event) <= MAX_CONES or iterations < 1:
        raise InputError(f"an image needs from 1 to {MAX_CONES:,} cones, not {len(cones.event):,}, and an iteration")
    cells, arcs = _whole_sky(), _arcs(cones, use_directions)
    events = cells.on_the_sky()[1]
    for level in range(_SPLITS + 1):
        if level:
            finest = cells.side == cells.side.min()
            cells, parent = cells.split(np.argsort(-events * finest)[:_CELLS_SPLIT])
            events = events[parent] / np.bincount(parent)[parent]
        direction, area_sr = cells.on_the_sky()
        events = np.asarray(maximise(arcs, *map(np.float32, (direction.T, cells.side, events)), iterations))
    radius_deg = max(_LEAST_RADIUS_DEG, np.degrees(np.sqrt(np.median(arcs.variance))))
    return SkyImage(direction, area_sr * np.degrees(1) ** 2, events, float(radius_deg))
