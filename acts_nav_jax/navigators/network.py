"""The learned ranker: one small MLP, shared by every edge of the graph.

Each candidate is described by where the track, continued as a parabola, would pass it. For each, the MLP gives the
chance that the real track hits it, and the chance that a surface missing from the graph comes first. A candidate is
next if it is hit and no nearer one is. Because no weight belongs to one module, rare edges are ranked as well as
common ones.
"""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from acts_nav_jax.geometry.outlines import Patch
from acts_nav_jax.navigators.graph import Graph
from acts_nav_jax.navigators.guided import OnGraph, Ranking
from acts_nav_jax.navigators.scene import Scene, State
from acts_nav_jax.propagation import arcs
from acts_nav_jax.propagation.crossings import height, in_frame_of, parabola_root
from trackjax.fusion import once

_IMPOSSIBLE = -1e4  # A log-probability; finite, so that gradients are too.
_MAX_DISTANCE_MM = 1e4
_TIE = 2.0**-22
_LOGIT_SCALE = 4.0  # Near-certainty needs large logits early in training.


class Features(NamedTuple):
    candidates: jax.Array  # `[slots, lanes]`
    distance_mm: jax.Array  # `[slots, lanes]`, estimated.
    of_candidates: list[jax.Array]  # Each `[slots, lanes]`.
    of_state: jax.Array  # `[lanes, features]`


def _squash(value: jax.Array, scale: jax.Array | float) -> jax.Array:
    return value / (jnp.abs(value) + scale)


def _state_features(scene: Scene, state: State, totals: list[jax.Array]) -> jax.Array:
    position_mm, direction = state.position_mm.about(scene.axis), state.direction.about(scene.axis)
    radius_mm, low_mm, high_mm = scene.world_mm
    r_mm = jnp.sqrt(position_mm.dot_xy(position_mm))
    across = jnp.sqrt(direction.dot_xy(direction)) + 1e-6
    at_vertex = state.surface < 0
    patch = Patch.gather(scene.patches, state.surface)
    margins_mm = patch.margins_mm(patch.to_local(state.position_mm - patch.origin_mm))
    steps, leaving, rare = totals
    features = [
        r_mm / radius_mm,
        (2 * position_mm.z - low_mm - high_mm) / (high_mm - low_mm) * jnp.sign(direction.z),
        jnp.abs(direction.z),
        jnp.where(at_vertex, 1, position_mm.dot_xy(direction) / (r_mm * across + 1e-6)),
        _squash(jnp.abs(state.qop) / across, 1.0),
        _squash(jnp.abs(state.qop) / across, 0.1),
        at_vertex.astype(jnp.float32),
        *(jnp.where(at_vertex, 1, _squash(margin_mm, 3.0)) for margin_mm in margins_mm),
        jnp.log1p(steps) / 5 - 1,
        leaving / (steps + 1),
        jnp.log((rare + 1) / (steps + 1)) / 5 + 1,
    ]
    return jnp.stack(features, axis=-1)


def features_of(scene: Scene, graph: Graph, state: State) -> Features:
    """Returns the network's inputs."""
    candidates, counts, totals = graph.edges_from(scene, state)
    arc = once(arcs.helix(scene.field, state.position_mm, state.direction, state.qop))
    patch = Patch.gather(scene.patches, candidates)
    local = in_frame_of(patch, arc)
    h = once(height(patch, local))
    # From on a surface, the next crossing of it goes the other way.
    sense = -jnp.sign(jnp.where(jnp.abs(h.value_mm) < 0.01, h.slope, h.value_mm))
    distance_mm, steepness = parabola_root(h, sense)
    rate = jnp.sqrt(arc.turn2)
    reach_mm = jnp.minimum(_MAX_DISTANCE_MM, 1.5 / (rate + 1e-12))
    distance_mm = once(jnp.clip(distance_mm, -reach_mm, reach_mm))
    margin_mm = once(jnp.minimum(*patch.margins_mm(local.after(distance_mm).position_mm)))
    turn = jnp.abs(distance_mm) * rate
    features = [
        _squash(margin_mm, 0.03),
        _squash(margin_mm, 2.0),
        _squash(margin_mm, 0.01 + jnp.abs(distance_mm) * turn * turn / 6),  # Against the parabola's own error.
        _squash(distance_mm, 0.1),
        _squash(distance_mm, 100.0),
        _squash(turn, 0.1),
        _squash(steepness, 0.1),
        _squash(counts, 10.0),
    ]
    return Features(candidates, distance_mm, once(features), _state_features(scene, state, totals))


class RankingNetwork(nn.Module):
    """Returns a `Ranking`, and the log-probability of a surface that is not a candidate."""

    width: int  # Of the layer that runs once per candidate.
    context_width: int  # Of the layer that runs once per track.

    @nn.compact
    def __call__(self, features: Features) -> tuple[Ranking, jax.Array]:
        state = nn.relu(nn.Dense(self.context_width, name="state")(features.of_state))
        leaves, *context = once(nn.Dense(self.width + 1, name="context")(state).T)
        inner = self.param("inner", nn.initializers.he_normal(), (len(features.of_candidates), self.width))
        outer = self.param("outer", nn.initializers.lecun_normal(), (self.width, 2))
        # Written out, these small products fuse into one loop, which is several times faster than matrix products.
        hidden = [
            nn.relu(sum(map(jnp.multiply, inner[:, unit], features.of_candidates), context[unit]))
            for unit in range(self.width)
        ]
        logits = once(sum(map(jnp.multiply, _LOGIT_SCALE * outer[:, :, None, None], hidden)))
        log_yes = once(jnp.minimum(logits, 0) - jnp.log(1 + jnp.exp(-jnp.abs(logits))))  # log_sigmoid, without log1p.
        (log_hit, log_preempted), (log_missed, log_first) = log_yes, log_yes - logits

        filled = features.candidates >= 0
        log_missed = once(jnp.where(filled, log_missed, 0))
        # Of two candidates that are equally far, the earlier slot counts as nearer.
        distance_mm = (
            features.distance_mm + (jnp.abs(features.distance_mm) + 1) * _TIE * jnp.arange(len(filled))[:, None]
        )
        distance_mm = once(distance_mm)
        log_reached = sum((other_mm < distance_mm) * log for other_mm, log in zip(distance_mm, log_missed, strict=True))
        log_nearest = once(jnp.where(filled, log_hit + log_reached, _IMPOSSIBLE))
        log_none = log_missed.sum(axis=0)
        log_unlisted = jnp.logaddexp(
            nn.logsumexp(log_nearest + log_preempted, axis=0), log_none + nn.log_sigmoid(-leaves)
        )
        return Ranking(features.candidates, log_nearest + log_first, log_none + nn.log_sigmoid(leaves)), log_unlisted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NetworkRanker(OnGraph):
    params: Any

    def rank(self, scene: Scene, state: State) -> Ranking:
        network = RankingNetwork(self.params["inner"].shape[1], len(self.params["state"]["bias"]))
        outputs: Any = network.apply({"params": self.params}, features_of(scene, self.graph, state))
        return outputs[0]
