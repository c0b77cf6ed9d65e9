"""Points for the nodes of a graph: their centres, or learnt from which nodes are connected (arXiv:2108.03068, 4.2)."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.navigators.graph import Graph
from acts_nav_jax.navigators.paper import Embedding
from trackjax import training, workdirs


def centres_mm(graph: Graph, modules: Geometry, nodes: np.ndarray, position_mm: np.ndarray) -> np.ndarray:
    """Returns the modules' centres, then for each bin the mean of the given vertices in its slice of z."""
    per_slice = graph.vertex_bins.count // (len(graph.vertex_bins.z_edges_mm) + 1)
    at_vertex = nodes >= len(modules)
    slices, count = (nodes[at_vertex] - len(modules)) // per_slice, graph.vertex_bins.count // per_slice
    sums_mm = np.column_stack([np.bincount(slices, values, count) for values in position_mm[at_vertex].T])
    means_mm = sums_mm / np.maximum(np.bincount(slices, minlength=count), 1)[:, None]
    return np.concatenate([modules.center, np.repeat(means_mm, per_slice, axis=0)])


def _unit(points: jax.Array) -> jax.Array:
    return points * jax.lax.rsqrt((points**2).sum(axis=-1, keepdims=True) + 1e-12)


def pretrain(config: ConfigDict, workdir: Path, graph: Graph) -> np.ndarray:
    """Returns unit vectors whose cosine, shifted and scaled, tells the graph's edges from pairs that are not."""
    nodes, slots = np.nonzero(graph.successors >= 0)
    edges, count = np.column_stack([nodes, graph.successors[nodes, slots]]), len(graph.successors)
    known = np.sort(edges @ np.array([count, 1]))
    settings = ConfigDict({"seed": config.seed, "size": config.embedding.size, "train": config.embedding.train})

    def batch_at(step: int) -> tuple[np.ndarray, np.ndarray]:
        rng, size = np.random.default_rng([config.seed, step]), settings.train.batch_size
        drawn = np.sort(rng.integers(count**2, size=size // 2))  # In order, they are looked up much faster.
        pairs = np.concatenate([edges[rng.integers(len(edges), size=size - size // 2)], np.c_[np.divmod(drawn, count)]])
        by_chance = known.take(np.searchsorted(known, drawn), mode="clip") == drawn
        return pairs.astype(np.int32), np.concatenate([np.ones(size - size // 2), by_chance], dtype=np.float32)

    def init(key: jax.Array) -> dict[str, jax.Array]:
        return {"points": 0.05 * jax.random.normal(key, (count, settings.size)), "line": jnp.array([1.0, 0.0])}

    def loss(params: Any, batch: tuple[jax.Array, jax.Array], _key: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        pairs, connected = batch
        ends = _unit(params["points"])[pairs]
        logits = params["line"][0] * (ends[:, 0] * ends[:, 1]).sum(axis=-1) + params["line"][1]
        return optax.sigmoid_binary_cross_entropy(logits, connected), {"right": (logits > 0) == (connected > 0)}

    inputs = {"edges": workdirs.digest([edges])}
    trained = training.train(settings, workdir, init=init, loss=loss, batch_at=batch_at, inputs=inputs)
    return np.asarray(_unit(trained.params["points"]))


def scaled(points: np.ndarray, nodes: np.ndarray, targets: np.ndarray) -> Embedding:
    """Measures the scales on steps from `nodes` to `targets`."""
    points = points.astype(np.float32)
    middle, some = points.mean(axis=0), slice(100_000)
    stride = np.median(np.linalg.norm(points[targets[some]] - points[nodes[some]], axis=1)) / points.shape[1] ** 0.5
    return Embedding(points, middle, np.float32(np.std(points - middle) or 1), np.float32(stride or 1))
