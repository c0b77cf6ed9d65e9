"""The two networks of arXiv:2108.03068. They see which surface a track is on, but not where on it.

Inputs are shifted and scaled before the first layer. That is linear, so the networks can compute just what the paper's
can, and they learn it much sooner.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from acts_nav_jax.navigators.guided import OnGraph, Ranking
from acts_nav_jax.navigators.scene import Scene, State
from acts_nav_jax.vectors import lookup
from trackjax.precision import bfloat16_matmul

NEIGHBOURS = 10
_START_GAIN, _GAIN = 3.0, 5.0  # Small differences in the inputs decide between neighbouring modules.
_PAIRS_AT_ONCE = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Embedding:
    """A point for each node of the graph, and the scales that the networks measure them in."""

    points: Any  # `[nodes, size]`
    middle: Any  # `[size]`, of all points.
    spread: Any  # Of a coordinate about the middle.
    stride: Any  # A coordinate's typical change from one surface to the next.

    def describe(self, start: jax.Array, track: jax.Array) -> jax.Array:
        """Joins points, `[..., size]`, and `track_parameters` as a network's input."""
        scales = jnp.array([_GAIN, _GAIN, _GAIN, 3 * _GAIN])
        return jnp.concatenate([(start - self.middle) * (_START_GAIN / self.spread), track * scales], axis=-1)

    def offset(self, start: jax.Array, target: jax.Array) -> jax.Array:
        """Returns where a candidate lies from the start, as a network's input."""
        return (target - start) * (_GAIN / self.stride)


def track_parameters(state: State) -> jax.Array:
    """Returns the direction and q/p, `[..., 4]`."""
    return jnp.stack([*state.direction.components(), state.qop], axis=-1)


class Perceptron(nn.Module):
    layers: int
    units: int
    outputs: int
    bfloat16: bool = False  # For the products between hidden layers, which are nearly all the work.

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        # With no bias every unit's kink would pass through the origin, and finer structure would take long to learn.
        hidden = nn.relu(nn.Dense(self.units, bias_init=nn.initializers.normal(1.0))(inputs))
        product = (lambda left, right, *_, **__: bfloat16_matmul(left, right)) if self.bfloat16 else None
        for _ in range(self.layers - 1):
            hidden = nn.relu(nn.Dense(self.units, dot_general=product)(hidden))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.normal(0.01))(hidden)


def perceptron_of(params: Any) -> Perceptron:
    """Returns the float32 network that has these weights."""
    layers = len(params) - 1
    return Perceptron(layers, len(params["Dense_0"]["bias"]), len(params[f"Dense_{layers}"]["bias"]))


def log_shares(logits: jax.Array, candidates: jax.Array, totals: list[jax.Array]) -> jax.Array:
    """Returns log-probabilities in the order of `logits`, `[slots, lanes]`, less the chance of an edge never seen."""
    steps, _, rare = totals
    filled = candidates >= 0
    log_seen = jnp.log(1 - (rare + 1) / (steps + 2))
    return jnp.where(filled, nn.log_softmax(jnp.where(filled, logits, -1e4), axis=0) + log_seen, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class OnEmbedding(OnGraph):
    embedding: Embedding
    params: Any

    def start_of(self, scene: Scene, state: State) -> jax.Array:
        return lookup(self.embedding.points, self.graph.node_of(scene, state))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TargetRanker(OnEmbedding):
    """Predicts the next surface's point, and ranks the modules nearest to it, whether or not they have an edge."""

    def predict(self, start: jax.Array, track: jax.Array, network: Perceptron | None = None) -> jax.Array:
        """Returns the predicted points, `[batch, size]`."""
        network = network or perceptron_of(self.params)
        change: Any = network.apply({"params": self.params}, self.embedding.describe(start, track))
        return start + change * self.embedding.stride

    def rank(self, scene: Scene, state: State) -> Ranking:
        modules = (self.embedding.points[: len(scene.patches)] - self.embedding.middle) / self.embedding.stride
        point = self.predict(self.start_of(scene, state), track_parameters(state))
        point = (point - self.embedding.middle) / self.embedding.stride
        nearness = jnp.matmul(point, modules.T, precision="highest") - (modules**2).sum(axis=1) / 2
        candidates = jax.lax.top_k(nearness, min(NEIGHBOURS, len(modules)))[1].T
        distance2 = ((lookup(modules, candidates) - point) ** 2).sum(axis=-1)
        # Squared error gives no probabilities. Weights of 1 / distance^2 keep the order and claim little.
        log_probability = log_shares(-jnp.log(distance2 + 1e-12), candidates, self.graph.edges_from(scene, state)[2])
        return Ranking(candidates, log_probability, jnp.full_like(state.qop, -jnp.inf))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreRanker(OnEmbedding):
    """Scores each of the graph's successors on its own."""

    def logits(
        self, start: jax.Array, target: jax.Array, track: jax.Array, network: Perceptron | None = None
    ) -> jax.Array:
        """Returns the log-odds that each target is next, `[pairs, 1]`."""
        network = network or perceptron_of(self.params)
        inputs = [self.embedding.describe(start, track), self.embedding.offset(start, target)]
        logits: Any = network.apply({"params": self.params}, jnp.concatenate(inputs, axis=-1))
        return logits

    def rank(self, scene: Scene, state: State) -> Ranking:
        candidates, _, totals = self.graph.edges_from(scene, state)
        start, track, flat = self.start_of(scene, state), track_parameters(state), candidates.ravel()
        # Most slots are empty and the network is large, so only real pairs go through it.
        (pairs,) = jnp.nonzero(flat >= 0, size=len(flat) + _PAIRS_AT_ONCE, fill_value=len(flat))

        def score_block(block: jax.Array, logits: jax.Array) -> jax.Array:
            places = jax.lax.dynamic_slice_in_dim(pairs, block * _PAIRS_AT_ONCE, _PAIRS_AT_ONCE)
            lanes, target = places % len(start), lookup(self.embedding.points, lookup(flat, places))
            return logits.at[places].set(self.logits(start[lanes], target, track[lanes])[:, 0], mode="drop")

        blocks = -(-jnp.sum(flat >= 0) // _PAIRS_AT_ONCE)
        logits = jax.lax.fori_loop(0, blocks, score_block, jnp.zeros(len(flat))).reshape(candidates.shape)
        return Ranking(candidates, log_shares(logits, candidates, totals), jnp.full_like(state.qop, -jnp.inf))
