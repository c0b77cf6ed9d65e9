"""Scores of a ranker on single steps, and of a navigator on whole tracks."""

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.navigators.graph import states_of
from acts_nav_jax.navigators.guided import Ranker, memory_units
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.navigators.scene import Scene, State
from acts_nav_jax.tracks import Hits, Steps
from trackjax import ragged

TOP = (1, 2, 3, 5, 10)
UNRANKED = 2**30
_BATCH_STEPS = 1024


@jax.jit
def _rank_of_truth(ranker: Ranker, scene: Scene, state: State, target: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    ranking = ranker.rank(scene, state)
    filled = ranking.candidates >= 0
    scores = jnp.vstack([ranking.log_probability, ranking.log_leaves])
    is_truth = jnp.vstack([filled & (ranking.candidates == target), (target < 0) & (ranking.log_leaves > -jnp.inf)])
    truth = jnp.where(is_truth, scores, -jnp.inf).max(axis=0)
    rivals = jnp.vstack([filled, jnp.ones_like(target, bool)]) & ~is_truth
    # A tie counts against the truth, and so does NaN.
    return jnp.where(is_truth.any(axis=0), 1 + (rivals & ~(scores < truth)).sum(axis=0), UNRANKED), ranking.memory


def ranks_of_truth(navigator: Navigator, ranker: Ranker, steps: Steps) -> np.ndarray:
    """Returns the place, from 1, of each step's outcome among the candidates and "leaves"; `UNRANKED` with no edge."""
    examples = states_of(steps, navigator.modules), navigator.modules.rows_of(steps.next_id)
    ranker, units, ranks = jax.device_put(ranker), memory_units(ranker), np.empty(len(steps.qop), np.int32)
    memories = np.zeros((steps.track.max(initial=0) + 1, units), np.float32)
    # A recurrent ranker takes every track's first step, then every second step, and so on.
    depth = np.arange(len(ranks)) - np.searchsorted(steps.track, steps.track) if units else np.zeros_like(ranks)
    for level in np.unique(depth):
        for rows in ragged.blocks(np.flatnonzero(depth == level), _BATCH_STEPS):
            state, target = jax.tree.map(lambda values, rows=rows: values[rows], examples)
            state = state._replace(memory=memories[steps.track[rows]].T if units else None)
            ranks[rows], memory = _rank_of_truth(ranker, navigator.scene, state, target)
            if units:
                memories[steps.track[rows]] = np.asarray(memory).T
    return ranks


def _share(is_so: np.ndarray) -> float | None:
    return float(is_so.mean()) if is_so.size else None


def ranking_metrics(ranks: np.ndarray, steps: Steps) -> dict[str, float | None]:
    """Returns the shares of steps to a surface that were ranked in the top k. Steps that leave are scored apart."""
    to_surface = steps.next_id != 0
    return {f"top{k}": _share(ranks[to_surface] <= k) for k in TOP} | {
        "missing_edge": _share(ranks[to_surface] == UNRANKED),
        "first_step_top1": _share(ranks[to_surface & (steps.geometry_id == 0)] == 1),
        "leaving_top1": _share(ranks[~to_surface] == 1),
        "steps": int(to_surface.sum()),
    }


def match(truth: Hits, found: Hits) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of each that are the same track's same crossing (first, second...) of the same surface."""
    ids = np.unique(np.concatenate([truth.geometry_id, found.geometry_id]))
    most = max(np.diff(hits.offsets).max(initial=1) for hits in (truth, found))

    def keys(hits: Hits) -> np.ndarray:
        pair = hits.track * len(ids) + np.searchsorted(ids, hits.geometry_id)
        order = np.argsort(pair, kind="stable")
        repeat = np.empty_like(pair)
        repeat[order] = np.arange(len(pair)) - np.searchsorted(pair[order], pair[order])
        return pair * most + repeat

    _, in_truth, in_found = np.intersect1d(keys(truth), keys(found), assume_unique=True, return_indices=True)
    order = np.argsort(in_truth)
    return in_truth[order], in_found[order]


def crossing_metrics(truth: Hits, found: Hits) -> dict[str, float | None]:
    """Compares two sets of crossings of the same particles."""
    in_truth, in_found = match(truth, found)
    error_mm = np.linalg.norm(truth.position_mm[in_truth] - found.position_mm[in_found], axis=1)
    crossings = len(truth.geometry_id)
    return {
        "crossings": crossings,
        "found": len(in_truth) / crossings if crossings else None,
        "missed": crossings - len(in_truth),
        "extra": len(found.geometry_id) - len(in_found),
        "out_of_order": int((np.diff(in_found) < 0).sum()),
        "error_99_percent_mm": float(np.quantile(error_mm, 0.99)) if len(error_mm) else None,
        "error_max_mm": float(error_mm.max()) if len(error_mm) else None,
        "searched": None if found.guessed is None else _share(~found.guessed),
    }
