"""Which surface followed which in the training tracks."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.navigators.scene import Scene, State
from acts_nav_jax.tracks import Steps
from acts_nav_jax.vectors import Vec, lookup, lookup_columns
from trackjax.errors import InputError
from trackjax.fusion import once

_RANGE_SLACK = 0.02  # Of the range's width, on each side.


def states_of(steps: Steps, modules: Geometry) -> State:
    """Returns the steps' states in the kernels' form, still as NumPy arrays."""
    position_mm, direction = (
        Vec.from_rows(values.astype(np.float32)) for values in (steps.position_mm, steps.direction)
    )
    return State(modules.rows_of(steps.geometry_id), position_mm, direction, steps.qop.astype(np.float32))  # type: ignore[arg-type]


def nodes_of(graph: "Graph", scene: Scene, steps: Steps, modules: Geometry) -> np.ndarray:
    """Returns the node that each step starts from."""
    nodes, at_vertex = modules.rows_of(steps.geometry_id), steps.geometry_id == 0
    nodes[at_vertex] = jax.jit(Graph.node_of)(graph, scene, states_of(steps.take(at_vertex), modules))
    return nodes


def _traits(state: State, axis: int) -> jax.Array:
    """Returns `[6, ...]`: the position, the direction along the axis, and the logarithms of 1/p and 1/pT."""
    position_mm, direction = state.position_mm.about(axis), state.direction.about(axis)
    log_qop = jnp.log(jnp.abs(state.qop) + 1e-12)
    log_qopt = log_qop - jnp.log(direction.dot_xy(direction) + 1e-12) / 2
    return jnp.stack([*position_mm.components(), direction.z, log_qop, log_qopt])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class VertexBins:
    """Splits vertices, whose successors are too many for one node, into bins of equal population."""

    z_edges_mm: Any  # Along the world's axis, like the next two; inner edges only.
    cos_theta_edges: Any
    phi_edges: Any

    @property
    def count(self) -> int:
        return (len(self.z_edges_mm) + 1) * (len(self.cos_theta_edges) + 1) * (len(self.phi_edges) + 1)

    def of(self, state: State, axis: int) -> jax.Array:
        number = jnp.zeros_like(state.surface)
        all_edges = (self.z_edges_mm, self.cos_theta_edges, self.phi_edges)
        for values, edges in zip(_binned(state, axis), all_edges, strict=True):
            if len(edges):
                number = number * (len(edges) + 1) + jnp.sum(values > edges[:, None], axis=0, dtype=jnp.int32)
        return number


def _binned(state: State, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    direction = state.direction.about(axis)
    # This rises with phi, which is all that bins of equal population need.
    cos_like = direction.x / (jnp.abs(direction.x) + jnp.abs(direction.y) + 1e-20)
    return state.position_mm.about(axis).z, direction.z, jnp.where(direction.y < 0, cos_like - 1, 1 - cos_like)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Graph:
    """The nodes are the modules, then the bins of vertices."""

    successors: Any  # `[nodes, slots]`, the commonest first; -1 in an empty slot.
    counts: Any  # `[nodes, slots]`, how many steps took each edge.
    totals: Any  # `[nodes, 3]`: all steps, those that left the detector, and those on edges seen once or left out.
    vertex_bins: VertexBins
    vertex_range: Any  # `[2, 6]`, the least and the greatest of `_traits` at the training vertices.

    def node_of(self, scene: Scene, state: State) -> jax.Array:
        return jnp.where(state.surface < 0, len(scene.patches) + self.vertex_bins.of(state, scene.axis), state.surface)

    def edges_from(self, scene: Scene, state: State) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        """Returns the successors and their counts, `[slots, lanes]`, and the three totals."""
        node = self.node_of(scene, state)
        successors, counts = once((lookup(self.successors, node).T, lookup(self.counts, node).T))
        return successors, counts, lookup_columns(self.totals, node)

    def covers(self, scene: Scene, vertex: State) -> jax.Array:
        traits, (low, high) = _traits(vertex, scene.axis), self.vertex_range[:, :, None]
        slack = _RANGE_SLACK * (high - low) + 1e-4
        return jnp.all((traits >= low - slack) & (traits <= high + slack), axis=0)


def build_graph(
    batches: Iterable[Steps], modules: Geometry, *, axis: int, slots: int, vertex_split: tuple[int, int, int]
) -> Graph:
    """Counts the edges in any amount of data, a batch at a time. The first batch places the vertex bins."""
    bins, ranges, targets = None, [], len(modules) + 1
    edges = np.zeros(0, np.int64)
    counts: np.ndarray = np.zeros(0)
    for steps in batches:
        at_vertex = steps.geometry_id == 0
        if not at_vertex.any():
            continue
        vertices = states_of(steps.take(at_vertex), modules)
        if bins is None:
            splits = zip(_binned(vertices, axis), vertex_split, strict=True)
            bins = VertexBins(*(np.float32(np.quantile(np.asarray(x), np.arange(1, n) / n)) for x, n in splits))
        traits = np.asarray(_traits(vertices, axis))
        ranges += [traits.min(axis=1), traits.max(axis=1)]
        nodes = modules.rows_of(steps.geometry_id).astype(np.int64)
        nodes[at_vertex] = len(modules) + np.asarray(jax.jit(VertexBins.of, static_argnums=2)(bins, vertices, axis))
        new_edges, new_counts = np.unique(nodes * targets + modules.rows_of(steps.next_id) + 1, return_counts=True)
        edges, places = np.unique(np.concatenate([edges, new_edges]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([counts, new_counts]))
    if bins is None or not (edges % targets).any():
        raise InputError("no training track crosses a module; aim the particles at the detector (config.particles)")
    tables = _tabulate(edges // targets, edges % targets - 1, counts, nodes=len(modules) + bins.count, slots=slots)
    return Graph(*tables, bins, np.stack([np.min(ranges, axis=0), np.max(ranges, axis=0)]))


def _tabulate(
    node: np.ndarray, target: np.ndarray, counts: np.ndarray, *, nodes: int, slots: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    order = np.lexsort((-counts, target < 0, node))
    node, target, counts = node[order], target[order], counts[order]
    slot = np.arange(len(node)) - np.searchsorted(node, node)
    leaves = target < 0
    kept = ~leaves & (slot < slots)
    successors = np.full((nodes, slot[kept].max() + 1), -1, np.int32)
    kept_counts = np.zeros(successors.shape, np.float32)
    successors[node[kept], slot[kept]], kept_counts[node[kept], slot[kept]] = target[kept], counts[kept]
    # Edges seen once estimate the share of those never seen (Good and Turing).
    rare = ~leaves & (~kept | (counts == 1))
    totals = np.column_stack([np.bincount(node, counts * share, minlength=nodes) for share in (1, leaves, rare)])
    return successors, kept_counts, totals.astype(np.float32)
