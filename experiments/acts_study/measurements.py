"""What the study measures on its trained navigators."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax import Navigator
from acts_nav_jax.geometry.outlines import Patch
from acts_nav_jax.geometry.surfaces import id_field
from acts_nav_jax.navigators import evaluation, trainers
from acts_nav_jax.navigators.graph import states_of
from acts_nav_jax.navigators.guided import GraphRanker, memory_units
from acts_nav_jax.navigators.scene import Scene, State
from acts_nav_jax.tracks import Steps
from experiments.acts_study.runs import Study
from experiments.timing import cpu_seconds

CATEGORIES = ("correct", *(f"in best {k}" for k in evaluation.TOP[1:]), "worse")
_VOLUMES_BY_REGION = {
    "beam pipe": (0,),
    "pixel barrel": (8,),
    "pixel ends": (7, 9),
    "short strip barrel": (13,),
    "short strip ends": (12, 14),
    "long strip barrel": (17,),
    "long strip ends": (16, 18),
}
_SPLITS = {"unsplit": (1, 1, 1), "(40,1)": (40, 1, 1), "(400,16)": (400, 1, 16)}


def category_of(ranks: np.ndarray) -> np.ndarray:
    """Returns an index into `CATEGORIES`."""
    return np.searchsorted(evaluation.TOP, ranks)


def shares_by_region(ranks: np.ndarray, steps: Steps) -> dict[str, list[float]]:
    """Returns the share of each category, overall and by where the step starts."""
    volume = id_field(steps.geometry_id, "volume")
    chosen = {"overall": volume >= 0} | {name: np.isin(volume, own) for name, own in _VOLUMES_BY_REGION.items()}
    return {
        name: (np.bincount(category_of(ranks[inside]), minlength=len(CATEGORIES)) / inside.sum()).tolist()
        for name, inside in chosen.items()
        if inside.any()
    }


def missing_edges(study: Study) -> list[dict[str, Any]]:
    """Returns the share of scored steps that a graph from so many training tracks has no edge for."""
    training, scored, rows = study.sample.training, study.sample.scored, []
    for name, split in _SPLITS.items():
        settings = study.settings({"model": {"kind": "graph", "vertex_split": split}})
        for tracks in study.config.study.graph_tracks:
            steps = training.take(slice(np.searchsorted(training.track, tracks)))
            graph = trainers.graph_of(settings, study.navigator, [steps])
            missing = evaluation.ranks_of_truth(study.navigator, GraphRanker(graph), scored) == evaluation.UNRANKED
            shares = {"steps": missing.mean(), "first_steps": missing[scored.geometry_id == 0].mean()}
            rows.append({"split": name, "tracks": tracks} | shares)
    return rows


@jax.jit
def intersect_straight(scene: Scene, state: State, surface: jax.Array) -> jax.Array:
    """Returns the path along a straight line to one plane module each, or infinity if it misses."""
    patch = Patch.gather(scene.patches, surface)
    position_mm, direction = patch.to_local(state.position_mm - patch.origin_mm), patch.to_local(state.direction)
    path_mm = -position_mm.z / direction.z
    return jnp.where(jnp.minimum(*patch.margins_mm(position_mm + direction * path_mm)) >= 0, path_mm, jnp.inf)


def cost_us(navigator: Navigator, steps: Steps) -> dict[str, float]:
    """Returns the CPU time for a step in one batch: to rank its best ten, and to intersect one surface."""
    ranker, scene, units = navigator.require_ranker(), navigator.scene, memory_units(navigator.require_ranker())
    state = states_of(steps, navigator.modules)._replace(memory=jnp.zeros((units, len(steps.qop))) if units else None)
    state, targets = jax.device_put((state, navigator.modules.rows_of(steps.next_id)))
    rank = jax.jit(lambda ranker, scene, state: ranker.rank(scene, state).best(10))
    ranking_s = cpu_seconds(functools.partial(rank, ranker, scene, state))
    intersection_s = cpu_seconds(lambda: [intersect_straight(scene, state, targets) for _ in range(100)]) / 100
    return {"ranking": 1e6 * ranking_s / len(steps.qop), "intersection": 1e6 * intersection_s / len(steps.qop)}


def navigation(study: Study, navigator: Navigator) -> dict[str, Any]:
    """Follows whole tracks with the usual safeguard, and with the best three guesses always trusted."""
    rows = np.arange(study.config.study.navigated_tracks)
    start, truth = study.sample.scored_tracks.start.take(rows), study.sample.scored_tracks.hits.take(rows)
    trusting = Navigator(navigator.geometry, navigator.field, navigator.ranker, max_doubt=1.0)
    return {
        name: evaluation.crossing_metrics(truth, one.navigate(*start, method="learned"))
        for name, one in (("guarded", navigator), ("trusting", trusting))
    }
