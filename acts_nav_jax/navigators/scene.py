"""What every search sees, and what it answers."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.geometry.index import Cell
from acts_nav_jax.geometry.outlines import NO_LIMIT_MM, outlines_of, pack, pack_local_frames
from acts_nav_jax.geometry.surfaces import Geometry, World
from acts_nav_jax.propagation.arcs import Arc
from acts_nav_jax.propagation.crossings import about_axis, stay_mm
from acts_nav_jax.propagation.fields import Field
from acts_nav_jax.vectors import Vec

# A track is only ever restarted this far from any crossing, so rounding can neither drop one nor repeat it.
CLEARANCE_MM = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scene:
    """The surfaces to report, in a field and a world. Surfaces are numbered by their rows."""

    patches: jax.Array  # For `Patch.gather`.
    local_frames: jax.Array
    thickness_mm: jax.Array  # -1 for passive surfaces.
    field: Field
    world_mm: jax.Array  # `[3]`: radius, low end, high end.
    axis: int = dataclasses.field(metadata={"static": True})

    def _beyond_walls(self, position_mm: Vec) -> tuple[jax.Array, jax.Array, jax.Array]:
        radius_mm, low_mm, high_mm = self.world_mm
        return position_mm.dot_xy(position_mm) > radius_mm**2, position_mm.z < low_mm, position_mm.z > high_mm

    def has_left(self, arc: Arc) -> jax.Array:
        """Returns whether a track is outside the world and heading away. One heading towards it flies on."""
        position_mm, direction = arc.position_mm.about(self.axis), arc.direction.about(self.axis)
        wide, low, high = self._beyond_walls(position_mm)
        return (wide & (position_mm.dot_xy(direction) >= 0)) | (low & (direction.z <= 0)) | (high & (direction.z >= 0))

    def world_cell(self, position_mm: Vec) -> tuple[Cell, jax.Array]:
        """Returns the world as one cell, or the empty space beyond its wall, and whether the position is out there."""
        radius_mm, low_mm, high_mm = self.world_mm
        wide, low, high = self._beyond_walls(position_mm)
        outside, zero = wide | low | high, jnp.zeros_like(position_mm.x)
        cell = Cell(
            min_r_mm=jnp.where(wide, radius_mm, zero),
            max_r_mm=jnp.where(outside, NO_LIMIT_MM, radius_mm),
            min_z_mm=jnp.where(wide | low, -NO_LIMIT_MM, jnp.where(high, high_mm, low_mm)),
            max_z_mm=jnp.where(wide | high, NO_LIMIT_MM, jnp.where(low, low_mm, high_mm)),
            reach_mm=zero + NO_LIMIT_MM,
            sectors=zero,
            first_sector=zero,
        )
        return cell, outside

    def stay_in_world_mm(self, arc: Arc) -> jax.Array:
        """Returns a path along the arc over which it surely does not pass the world's edge."""
        arc = about_axis(arc, self.axis)
        return stay_mm(arc, self.world_cell(arc.position_mm)[0], sideways=False)


def make_scene(surfaces: Geometry, field: Field, world: World) -> Scene:
    arrays = (
        pack(outlines_of(surfaces)),
        pack_local_frames(surfaces),
        np.where(surfaces.sensitive, surfaces.thickness, -1),
    )
    patches, local_frames, thickness_mm, field, world_mm = jax.tree.map(
        lambda values: jax.device_put(np.asarray(values, np.float32)), (*arrays, field, np.array(world[1:]))
    )
    return Scene(patches, local_frames, thickness_mm, field, world_mm, world.axis)


class State(NamedTuple):
    """Tracks at their vertex (`surface` -1), or as they arrived at a surface."""

    surface: jax.Array
    position_mm: Vec
    direction: Vec
    qop: jax.Array
    memory: jax.Array | None = None  # `[units, lanes]`, what a recurrent ranker kept of the steps before this one.


class Probe(NamedTuple):
    """The question put to a search: what does each track cross next?"""

    arc: Arc  # From where the track now is.
    travelled_mm: jax.Array
    last: State
    # Crossings too close together to stop between are taken one by one, from an arc that is held still. This is the
    # path to the last one taken; 0 before the first; negative when the arc is not held.
    held_mm: jax.Array
    familiar: jax.Array  # A ranker's note of whether it knows tracks from this vertex.


class Nearest(NamedTuple):
    """The path to the first two crossings, infinite for none, and the first one's surface."""

    first_mm: jax.Array
    surface: jax.Array
    second_mm: jax.Array


class Window(NamedTuple):
    """A search's answer: up to `end_mm` and twice the clearance more, nothing comes before `nearest`."""

    probe: Probe  # The search may have moved it across empty space. The rest is measured from here.
    end_mm: jax.Array
    nearest: Nearest
    guessed: jax.Array  # Whether a ranker named the surface.
    memory: jax.Array | None = None  # For the state at the next crossing.


class Search(Protocol):
    """A pytree that finds crossings in batches. The loop asks again until each track ends."""

    @property
    def lanes(self) -> int:
        """How many tracks to ask about at once."""

    def look(self, scene: Scene, probe: Probe) -> Window: ...
