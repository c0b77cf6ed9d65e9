"""A spatial index that is derived from the surface list alone.

A k-d tree cuts the r-z plane into cells, first at the gaps between surfaces and then wherever too many overlap. An
occupied cell is cut into equal sectors of phi. Each sector lists every surface whose box comes near it, so a track
that stays within the cell's walls, and within `reach_mm` of where it is, can cross no other. The tree's choices affect
speed only: the lists are complete however the cuts fall.
"""

import collections
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.geometry.extents import Extents, extents_of
from acts_nav_jax.geometry.outlines import NO_LIMIT_MM, Outlines
from acts_nav_jax.geometry.surfaces import World
from acts_nav_jax.vectors import Vec, lookup, lookup_columns
from trackjax import ragged

OVERLAP_MM = 0.5  # Walls stand this far outside their cell, so that reaching one means being in the next cell.
SAFETY_MM = 0.15  # Lists look this far past the walls, to cover rounding and the small overshoot of every step.
_BINS = 8192  # Cuts fall on a grid of this many bins in r and in z.
_WANTED_CANDIDATES = 4
_MAX_CELLS = 4096
_MAX_SECTORS = 2048
_PHI_ERROR = 1e-4  # Of `_azimuth`, with room to spare.
_SMALLEST_REACH_MM = 0.3


class Cell(NamedTuple):
    """The walls around a position, in the frame of the world's axis."""

    min_r_mm: jax.Array
    max_r_mm: jax.Array
    min_z_mm: jax.Array
    max_z_mm: jax.Array
    reach_mm: jax.Array  # How far the track may move sideways, in phi.
    sectors: jax.Array  # 0 in an empty cell.
    first_sector: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Index:
    """The arrays of the index. Positions are given in the frame of the world's axis."""

    grid: jax.Array  # `[3]`: bins per mm in r and in z, and z of the first bin.
    strip_of_r_bin: jax.Array  # `[bins]`; this and the next add up to a place in `cell_of_strips`.
    strip_of_z_bin: jax.Array
    cell_of_strips: jax.Array
    cells: jax.Array  # `[cells, 7]`, the fields of `Cell`.
    offsets: jax.Array  # `[sectors + 1]` into `surfaces`.
    surfaces: jax.Array

    def cell_at(self, position_mm: Vec) -> Cell:
        r_bin = jnp.sqrt(position_mm.dot_xy(position_mm)) * self.grid[0]
        z_bin = (position_mm.z - self.grid[2]) * self.grid[1]
        strips = lookup(self.strip_of_r_bin, r_bin.astype(jnp.int32)) + lookup(
            self.strip_of_z_bin, z_bin.astype(jnp.int32)
        )
        return Cell(*lookup_columns(self.cells, lookup(self.cell_of_strips, strips)))

    def list_at(self, cell: Cell, position_mm: Vec) -> tuple[jax.Array, jax.Array]:
        """Returns where the candidates of a position start and stop in `surfaces`."""
        turns = _azimuth(position_mm) / (2 * np.pi) + 0.5
        sector = (cell.first_sector + jnp.clip(jnp.floor(turns * cell.sectors), 0, cell.sectors - 1)).astype(jnp.int32)
        start = lookup(self.offsets, sector)
        return start, jnp.where(cell.sectors > 0, lookup(self.offsets, sector + 1), start)


def _azimuth(position: Vec) -> jax.Array:
    """Returns atan2(y, x) to 1e-5 at a tenth of its cost (Abramowitz and Stegun 4.4.47)."""
    x, y = jnp.abs(position.x), jnp.abs(position.y)
    t = jnp.minimum(x, y) / jnp.maximum(jnp.maximum(x, y), 1e-20)
    t2 = t * t
    angle = t * (0.9998660 + t2 * (-0.3302995 + t2 * (0.1801410 + t2 * (-0.0851330 + t2 * 0.0208351))))
    angle = jnp.where(y > x, np.pi / 2 - angle, angle)
    angle = jnp.where(position.x < 0, np.pi - angle, angle)
    return jnp.where(position.y < 0, -angle, angle)


class _Node(NamedTuple):
    low: np.ndarray  # `[2]`, bins of r and z; `high` is one past the last.
    high: np.ndarray
    members: np.ndarray


class _Sectors(NamedTuple):
    number: int
    reach_mm: float
    first: np.ndarray  # `[members]`, the first sector that lists each.
    spans: np.ndarray  # `[members]`, how many do.

    def longest_list(self) -> int:
        size = 2 * self.number
        changes = np.bincount(self.first, minlength=size) - np.bincount(self.first + self.spans, minlength=size)
        return int(changes.cumsum().reshape(2, -1).sum(axis=0).max())


class _Builder:
    def __init__(self, extents: Extents, world: World) -> None:
        self.extents, self.world = extents, world
        self.origin_mm = np.array([0, world.low_mm])
        self.bin_mm = np.array([world.radius_mm, world.high_mm - world.low_mm]) / _BINS
        self.safety_mm = SAFETY_MM + 1e-6 * max(map(abs, world[1:]))
        pad_mm = OVERLAP_MM + self.safety_mm
        self.low = np.floor((extents.low_mm - pad_mm - self.origin_mm) / self.bin_mm).astype(int).clip(0, _BINS - 1)
        self.high = np.ceil((extents.high_mm + pad_mm - self.origin_mm) / self.bin_mm).astype(int).clip(1, _BINS)
        self.size_mm = (extents.high_mm - extents.low_mm).max(axis=1)

    def leaves(self) -> list[_Node]:
        """Splits breadth first, so that a tree that runs out of cells is still an even one."""
        leaves: list[_Node] = []
        queue = collections.deque([_Node(np.zeros(2, int), np.full(2, _BINS), np.arange(len(self.low)))])
        while queue:
            node = queue.popleft()
            cut = self._cut(node) if len(node.members) and len(leaves) + len(queue) < _MAX_CELLS else None
            if cut is None:
                leaves.append(node)
                continue
            dimension, place = cut
            is_cut = np.arange(2) == dimension
            below, above = self.low[node.members, dimension] < place, self.high[node.members, dimension] > place
            queue.append(_Node(node.low, np.where(is_cut, place, node.high), node.members[below]))
            queue.append(_Node(np.where(is_cut, place, node.low), node.high, node.members[above]))
        return leaves

    def _cut(self, node: _Node) -> tuple[int, int] | None:
        """Returns the dimension and the bin to cut at, or None for a leaf."""
        low = np.sort(np.maximum(self.low[node.members], node.low), axis=0)
        high = np.sort(np.minimum(self.high[node.members], node.high), axis=0)
        # With both ends sorted, nothing covers the space between one's end and the next one's start.
        gap_starts, gap_stops = np.vstack([node.low, high]), np.vstack([low, node.high])
        gaps_mm = (gap_stops - gap_starts) * self.bin_mm
        gap, dimension = divmod(int(gaps_mm.argmax()), 2)
        if gaps_mm[gap, dimension] > 0.1 * self.size_mm[node.members].min():
            return dimension, (gap_starts if gap else gap_stops)[gap, dimension]
        if self.sectors(node).longest_list() <= _WANTED_CANDIDATES:
            return None
        # Tracks enter a cell in proportion to its perimeter; a crowded one costs both more steps and longer ones.
        size_mm = (node.high - node.low) * self.bin_mm
        best, least_cost = None, 0.9 * size_mm.sum() * len(low) ** 2
        for dimension in (0, 1):
            places = np.concatenate([low[:, dimension], high[:, dimension]])
            below = np.searchsorted(low[:, dimension], places)
            above = len(low) - np.searchsorted(high[:, dimension], places, side="right")
            below_mm = (places - node.low[dimension]) * self.bin_mm[dimension]
            costs = (size_mm[1 - dimension] + below_mm) * below**2 + (size_mm.sum() - below_mm) * above**2
            if costs.min() < least_cost:
                best, least_cost = (dimension, places[costs.argmin()]), costs.min()
        return best

    def sectors(self, node: _Node) -> _Sectors:
        """Chooses a cell's sectors: a few to each surface, unless the cell is too near the axis to tell them apart."""
        count = len(node.members)
        first_phi, width = self.extents.first_phi[node.members], self.extents.phi_width[node.members]
        min_r_mm = node.low[0] * self.bin_mm[0] - OVERLAP_MM - self.safety_mm
        if count <= _WANTED_CANDIDATES or min_r_mm < 4 * _SMALLEST_REACH_MM:
            return _Sectors(1, NO_LIMIT_MM, np.zeros(count, int), np.ones(count, int))
        reach_mm = max(min_r_mm * min(width.mean(), 4 * np.pi / count) / 8, _SMALLEST_REACH_MM)
        number = min(int(np.pi * min_r_mm / reach_mm) * 2, _MAX_SECTORS)
        slack = np.arcsin(min((reach_mm + self.safety_mm) / min_r_mm, 1)) + _PHI_ERROR
        first = np.floor((first_phi - slack + np.pi) * number / (2 * np.pi)).astype(int)
        last = np.floor((first_phi + width + slack + np.pi) * number / (2 * np.pi)).astype(int)
        return _Sectors(number, reach_mm, first % number, np.minimum(last - first + 1, number))

    def grown(self, node: _Node, low: np.ndarray, high: np.ndarray) -> _Node:
        """Widens an empty cell until it meets the occupied ones `[cells, 2]`, so that tracks cross it in one step."""
        node = _Node(node.low.copy(), node.high.copy(), node.members)
        for dimension in np.argsort((node.high - node.low) * self.bin_mm):
            beside = (low[:, 1 - dimension] < node.high[1 - dimension]) & (
                high[:, 1 - dimension] > node.low[1 - dimension]
            )
            starts, stops = low[beside, dimension], high[beside, dimension]
            node.low[dimension] = stops[stops <= node.low[dimension]].max(initial=0)
            node.high[dimension] = starts[starts >= node.high[dimension]].min(initial=_BINS)
        return node

    def walls_mm(self, node: _Node) -> list[float]:
        low_mm = np.maximum(node.low * self.bin_mm - OVERLAP_MM, 0) + self.origin_mm
        high_mm = np.minimum(node.high * self.bin_mm + OVERLAP_MM, _BINS * self.bin_mm) + self.origin_mm
        return [low_mm[0], high_mm[0], low_mm[1], high_mm[1]]


def build_index(outlines: Outlines, world: World) -> Index:
    """Returns the index of any surfaces inside `world`."""
    builder = _Builder(extents_of(outlines, world.axis), world)
    leaves = builder.leaves()
    low, high = np.array([(leaf.low, leaf.high) for leaf in leaves if len(leaf.members)]).transpose(1, 0, 2)
    r_cuts, z_cuts = (np.unique([leaf.low[dimension] for leaf in leaves]) for dimension in (0, 1))
    cell_of_strips = np.empty((len(r_cuts), len(z_cuts)), np.int32)
    cells, counts, surfaces, sector_total = [], [], [], 0
    for number, leaf in enumerate(leaves):
        r_strips, z_strips = (
            slice(*np.searchsorted(cuts, [leaf.low[dimension], leaf.high[dimension]]))
            for dimension, cuts in enumerate((r_cuts, z_cuts))
        )
        cell_of_strips[r_strips, z_strips] = number
        if not len(leaf.members):
            cells.append([*builder.walls_mm(builder.grown(leaf, low, high)), NO_LIMIT_MM, 0, 0])
            continue
        sectors = builder.sectors(leaf)
        offsets = ragged.offsets_from_counts(sectors.spans)
        listed_in = (np.arange(offsets[-1]) + np.repeat(sectors.first - offsets[:-1], sectors.spans)) % sectors.number
        surfaces.append(np.repeat(leaf.members, sectors.spans)[np.argsort(listed_in, kind="stable")])
        counts.append(np.bincount(listed_in, minlength=sectors.number))
        cells.append([*builder.walls_mm(leaf), sectors.reach_mm, sectors.number, sector_total])
        sector_total += sectors.number
    r_strip, z_strip = (np.searchsorted(cuts, np.arange(_BINS), side="right") - 1 for cuts in (r_cuts, z_cuts))
    return Index(
        grid=jnp.asarray(np.array([*1 / builder.bin_mm, world.low_mm], np.float32)),
        strip_of_r_bin=jnp.asarray(np.int32(r_strip * len(z_cuts))),
        strip_of_z_bin=jnp.asarray(np.int32(z_strip)),
        cell_of_strips=jnp.asarray(cell_of_strips.ravel()),
        cells=jnp.asarray(np.array(cells, np.float32)),
        offsets=jnp.asarray(np.int32(ragged.offsets_from_counts(np.concatenate(counts)))),
        surfaces=jnp.asarray(np.int32(np.concatenate(surfaces))),
    )
