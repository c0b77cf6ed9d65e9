"""Navigation by a ranker's best guesses, with the exact search to fall back on."""

import dataclasses
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from acts_nav_jax.navigators.exact import IndexedSearch, nearest_of
from acts_nav_jax.navigators.graph import Graph
from acts_nav_jax.navigators.scene import CLEARANCE_MM, Probe, Scene, Search, State, Window
from acts_nav_jax.vectors import choose
from trackjax.fusion import once


class Ranking(NamedTuple):
    """What may come next. Whatever probability is left over is that of a surface that is not among the candidates."""

    candidates: jax.Array  # `[slots, lanes]`, rows of the scene, in any order; -1 in an empty slot.
    log_probability: jax.Array  # `[slots, lanes]`, that the candidate is the very next surface.
    log_leaves: jax.Array  # `[lanes]`, that the track crosses nothing more.
    memory: jax.Array | None = None  # `[units, lanes]`, which a recurrent ranker gets back at the next surface.

    def best(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Returns up to `count` candidates and their log-probabilities, `[count, lanes]`, best first."""
        (candidates, left), winners, scores = once(self[:2]), [], []
        for _ in range(min(count, len(candidates))):  # For a few, this is faster than `top_k`.
            scores.append(left.max(axis=0))
            winners.append(jnp.where(left == scores[-1], candidates, -1).max(axis=0))
            left = jnp.where(candidates == winners[-1], -jnp.inf, left)
        return jnp.stack(winners), jnp.stack(scores)


class Ranker(Protocol):
    """Any pytree with these methods can drive a `Navigator`. A recurrent one also has `memory_units`."""

    def rank(self, scene: Scene, state: State) -> Ranking: ...

    def covers(self, scene: Scene, vertex: State) -> jax.Array:
        """Returns whether tracks from these vertices are like those that it learnt from."""


def memory_units(owner: Ranker | Search) -> int:
    return getattr(owner, "memory_units", 0)


@dataclasses.dataclass(frozen=True)
class OnGraph:
    """The base of rankers that learnt from the tracks behind a graph."""

    graph: Graph

    def covers(self, scene: Scene, vertex: State) -> jax.Array:
        return self.graph.covers(scene, vertex)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GraphRanker(OnGraph):
    """Ranks by how often each edge was taken, whatever the track: the weighted graph of arXiv:2108.03068."""

    def rank(self, scene: Scene, state: State) -> Ranking:
        successors, counts, (steps, leaving, _) = self.graph.edges_from(scene, state)
        in_slot_order = 1 - 1e-5 * jnp.arange(len(counts))[:, None]  # Breaks the ties between rare edges.
        return Ranking(successors, jnp.log(counts * in_slot_order / (steps + 1)), jnp.log(leaving / (steps + 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GuidedSearch:
    """Intersects the ranker's best few, and takes the nearest hit unless there is reason to doubt it.

    The exact search answers when the track is unlike the training tracks, when the ranker leaves more than `max_doubt`
    of probability to other surfaces, and when no guess is hit, so "leaves the detector" is always checked. Lanes move
    in lockstep, so all of them pay for one cell of that search; a nearer surface in that cell overrules the ranker.
    """

    ranker: Ranker
    fallback: IndexedSearch
    max_doubt: float
    tries: int | None = dataclasses.field(metadata={"static": True})  # None tries every candidate.
    lanes: ClassVar[int] = 256

    @property
    def memory_units(self) -> int:
        return memory_units(self.ranker)

    def _guesses(self, ranking: Ranking) -> tuple[jax.Array, jax.Array]:
        """Returns the candidates to try, and the probability that the next surface is another."""
        candidates, log_probability = ranking[:2] if self.tries is None else ranking.best(self.tries)
        return once((candidates, 1 - jnp.exp(log_probability).sum(axis=0) - jnp.exp(ranking.log_leaves)))

    def look(self, scene: Scene, probe: Probe) -> Window:
        familiar = jnp.where(probe.last.surface < 0, self.ranker.covers(scene, probe.last), probe.familiar)
        exact = self.fallback.look(scene, probe._replace(familiar=familiar))
        probe = exact.probe
        ranking = self.ranker.rank(scene, probe.last)
        candidates, doubt = self._guesses(ranking)
        guess_end_mm, guess = nearest_of(
            scene,
            probe,
            jnp.maximum(probe.arc.length_mm, exact.end_mm),
            pages=len(candidates),
            page_at=lambda number: jax.lax.dynamic_index_in_dim(candidates, number),
        )
        alone = (guess.second_mm - guess.first_mm > 2 * CLEARANCE_MM) & (probe.held_mm < 0)  # False if none is hit.
        trusted = familiar & (doubt <= self.max_doubt) & alone
        # A track that leaves the world on the way to its guess ends there, even if its arc comes back.
        within = guess.first_mm <= jnp.minimum(guess_end_mm, scene.stay_in_world_mm(probe.arc))
        leaps = trusted & jnp.isinf(exact.nearest.first_mm) & within
        end_mm, nearest = choose(leaps, (guess.first_mm, guess), (exact.end_mm, exact.nearest))
        return Window(probe, end_mm, nearest, trusted & (nearest.surface == guess.surface), ranking.memory)
