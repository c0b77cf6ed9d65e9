"""Score prediction with a memory: a GRU reads the paper's inputs at every surface from the vertex on."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from acts_nav_jax.navigators.guided import Ranking
from acts_nav_jax.navigators.paper import OnEmbedding, Perceptron, log_shares, track_parameters
from acts_nav_jax.navigators.scene import Scene, State
from acts_nav_jax.vectors import lookup


class RecurrentNetwork(nn.Module):
    layers: int
    units: int

    def setup(self) -> None:
        self.encoder = Perceptron(1, self.units, self.units)
        self.cell = nn.GRUCell(self.units)
        self.context = nn.Dense(self.units, use_bias=False)
        self.offset = nn.Dense(self.units, bias_init=nn.initializers.normal(1.0))
        self.scorer = Perceptron(self.layers - 1, self.units, 1)

    def remember(self, memory: jax.Array, step: jax.Array) -> jax.Array:
        return self.cell(memory, self.encoder(step))[0]

    def score(self, memory: jax.Array, step: jax.Array, offsets: jax.Array) -> jax.Array:
        """Returns a logit for each candidate's offset from the start, `[candidates, ..., size]`."""
        context = self.context(jnp.concatenate([memory, step], axis=-1))  # Shared by the candidates.
        return self.scorer(nn.relu(context + self.offset(offsets))).squeeze(-1)

    def __call__(self, memory: jax.Array, step: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        memory = self.remember(memory, step)
        return memory, self.score(memory, step, offsets)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentRanker(OnEmbedding):
    @property
    def memory_units(self) -> int:
        return len(self.params["offset"]["bias"])

    def rank(self, scene: Scene, state: State) -> Ranking:
        assert state.memory is not None
        candidates, _, totals = self.graph.edges_from(scene, state)
        start = self.start_of(scene, state)
        outputs: Any = RecurrentNetwork(len(self.params["scorer"]), self.memory_units).apply(
            {"params": self.params},
            jnp.where(state.surface < 0, 0, state.memory).T,
            self.embedding.describe(start, track_parameters(state)),
            self.embedding.offset(start, lookup(self.embedding.points, candidates)),
        )
        memory, logits = outputs
        return Ranking(candidates, log_shares(logits, candidates, totals), jnp.full_like(state.qop, -jnp.inf), memory.T)
