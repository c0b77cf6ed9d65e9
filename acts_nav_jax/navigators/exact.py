"""Two searches that miss nothing: the paper's trial and error, and the same test on an index's short lists."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from acts_nav_jax.geometry.index import Cell, Index
from acts_nav_jax.geometry.outlines import Patch
from acts_nav_jax.navigators.scene import CLEARANCE_MM, Nearest, Probe, Scene, Window
from acts_nav_jax.propagation.crossings import about_axis, crossings_mm, stay_mm, sure_mm
from acts_nav_jax.vectors import choose, lookup
from trackjax.fusion import once

_EMPTY_CELLS_A_STEP = 2
_ORACLE_PAGE = 1024


def _merge(a: Nearest, b: Nearest) -> Nearest:
    """Coincident surfaces are ordered by their rows."""
    a_wins = (a.first_mm < b.first_mm) | ((a.first_mm == b.first_mm) & (a.surface < b.surface))
    second_mm = jnp.minimum(jnp.maximum(a.first_mm, b.first_mm), jnp.minimum(a.second_mm, b.second_mm))
    return Nearest(jnp.minimum(a.first_mm, b.first_mm), jnp.where(a_wins, a.surface, b.surface), second_mm)


def _fold(found: Nearest) -> Nearest:
    """Merges along the first axis, whose length is a power of two."""
    while half := len(found.first_mm) // 2:
        found = _merge(Nearest(*(values[:half] for values in found)), Nearest(*(values[half:] for values in found)))
    return Nearest(*(values[0] for values in found))


def nearest_of(
    scene: Scene, probe: Probe, end_mm: jax.Array, *, pages: jax.Array | int, page_at: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, Nearest]:
    """Intersects the candidates in each `page_at(number)`, `[power of two, lanes]` with -1 for none.

    Also returns how far the answer holds: `end_mm`, or less near a cylinder.
    """

    def try_page(number: jax.Array, so_far: tuple[jax.Array, Nearest]) -> tuple[jax.Array, Nearest]:
        (end_mm, best), surfaces = so_far, page_at(number)
        patch = Patch.gather(scene.patches, surfaces)
        if (reach_mm := sure_mm(patch, probe.arc)) is not None:
            end_mm = jnp.minimum(end_mm, _end_mm(probe, jnp.where(surfaces < 0, jnp.inf, reach_mm).min(axis=0)))
        s_mm = crossings_mm(patch, probe.arc, limit_mm=end_mm + 2 * CLEARANCE_MM, travelled_mm=probe.travelled_mm)
        taken = (s_mm < probe.held_mm) | ((s_mm == probe.held_mm) & (surfaces <= probe.last.surface))
        s_mm = once(jnp.where(taken | (surfaces < 0), jnp.inf, s_mm))
        first_mm = jnp.minimum(s_mm[0], s_mm[1])
        found = Nearest(first_mm, jnp.broadcast_to(surfaces, first_mm.shape), jnp.maximum(s_mm[0], s_mm[1]))
        return end_mm, _merge(best, _fold(found))

    never_mm = jnp.full_like(end_mm, jnp.inf)
    nothing = Nearest(never_mm, jnp.full(end_mm.shape, -1, jnp.int32), never_mm)
    return jax.lax.fori_loop(0, pages, try_page, (end_mm, nothing))


def _end_mm(probe: Probe, stay: jax.Array) -> jax.Array:
    """Returns how far to look: a little past the cell's walls, which the index allows for, so tracks always move."""
    return once(jnp.maximum(stay, probe.held_mm) + 2 * CLEARANCE_MM)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrialAndError:
    """Tries every surface on every step. Slow, and plainly right."""

    lanes: ClassVar[int] = 16

    def look(self, scene: Scene, probe: Probe) -> Window:
        end_mm = _end_mm(probe, scene.stay_in_world_mm(probe.arc))
        count = len(scene.patches)
        size = min(_ORACLE_PAGE, 1 << (count - 1).bit_length())

        def page_at(number: jax.Array) -> jax.Array:
            surfaces = (number * size + jnp.arange(size)).astype(jnp.int32)[:, None]
            return jnp.where(surfaces < count, surfaces, -1)

        end_mm, nearest = nearest_of(scene, probe, end_mm, pages=-(-count // size), page_at=page_at)
        return Window(probe, end_mm, nearest, jnp.zeros(end_mm.shape, bool))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexedSearch:
    """Jumps across empty cells, then tries the few surfaces that the index lists where the track lands."""

    index: Index
    lanes: ClassVar[int] = 512

    def _cell(self, scene: Scene, probe: Probe) -> Cell:
        position_mm = probe.arc.position_mm.about(scene.axis)
        beyond, outside = scene.world_cell(position_mm)
        return choose(outside, beyond, self.index.cell_at(position_mm))

    def _cross_if_empty(self, scene: Scene, probe: Probe) -> Probe:
        cell = self._cell(scene, probe)
        moves = (cell.sectors == 0) & (probe.held_mm < 0) & ~scene.has_left(probe.arc)
        s_mm = once(
            jnp.where(moves, stay_mm(about_axis(probe.arc, scene.axis), cell, sideways=False) + CLEARANCE_MM, 0)
        )
        return probe._replace(arc=probe.arc.after(s_mm), travelled_mm=probe.travelled_mm + s_mm)

    def look(self, scene: Scene, probe: Probe) -> Window:
        probe = jax.lax.fori_loop(0, _EMPTY_CELLS_A_STEP, lambda _, p: self._cross_if_empty(scene, p), probe)
        cell = self._cell(scene, probe)
        end_mm = _end_mm(probe, stay_mm(about_axis(probe.arc, scene.axis), cell, sideways=True))
        start, stop = self.index.list_at(cell, probe.arc.position_mm.about(scene.axis))

        def page_at(number: jax.Array) -> jax.Array:
            places = (start + number)[None]
            return jnp.where(places < stop, lookup(self.index.surfaces, places), -1)

        end_mm, nearest = nearest_of(scene, probe, end_mm, pages=jnp.max(stop - start), page_at=page_at)
        return Window(probe, end_mm, nearest, jnp.zeros(end_mm.shape, bool))
