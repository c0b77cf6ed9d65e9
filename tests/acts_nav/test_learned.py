"""The shipped model, the graph, and the fallback."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import acts_nav_jax as nav
from acts_nav_jax.config import get_config
from acts_nav_jax.io.models import SHIPPED_MODEL
from acts_nav_jax.navigators import evaluation
from acts_nav_jax.navigators.graph import build_graph, states_of
from acts_nav_jax.propagation.gun import shoot
from acts_nav_jax.tracks import Steps, steps_of
from tests.acts_nav import detectors
from trackjax.errors import InputError


@pytest.fixture(scope="module")
def fresh():
    return shoot(np.random.default_rng(987), 10_000, get_config().particles)


@pytest.mark.parametrize(("name", "least"), [("tracks", 0.9999), ("tracks_low_pt", 0.999)])
def test_the_learned_method_finds_the_crossings_of_acts(shipped, acts_files, name, least):
    start, truth = nav.read_tracks(acts_files / f"{name}.h5").tracks
    scores = evaluation.crossing_metrics(truth, shipped.navigate(*start, method="learned"))
    assert scores["found"] >= least
    assert scores["out_of_order"] == 0
    assert scores["error_max_mm"] < 0.01


def test_it_misses_fewer_than_acts_and_the_network_gives_most_answers(shipped, fresh):
    scores = evaluation.crossing_metrics(shipped.navigate(*fresh), shipped.navigate(*fresh, method="learned"))
    assert scores["missed"] / scores["crossings"] <= 13 / 163_140
    assert scores["extra"] <= 1
    assert scores["searched"] < 0.1


@pytest.mark.parametrize("change", ["displaced", "slow", "turns"])
def test_unfamiliar_tracks_go_to_the_exact_search(shipped, fresh, change):
    position, direction, qop = fresh.take(slice(500))
    if change == "displaced":
        position = position + np.array([60, 80, 0])
    if change == "slow":
        qop = np.hypot(*direction[:, :2].T) / 0.06
    options = {"turns": 2} if change == "turns" else {}
    hits = shipped.navigate(position, direction, qop, method="learned", **options)
    assert len(hits.qop) > 2000
    assert not hits.guessed.any()
    np.testing.assert_array_equal(hits.geometry_id, shipped.navigate(position, direction, qop, **options).geometry_id)


def test_the_network_ranks_far_better_than_its_graph(shipped, fresh):
    steps = steps_of(nav.Tracks(fresh, shipped.navigate(*fresh))).take(slice(30_000))
    network, graph = (
        evaluation.ranking_metrics(evaluation.ranks_of_truth(shipped, ranker, steps), steps)
        for ranker in (shipped.ranker, shipped.graph_ranker())
    )
    assert network["top1"] > 0.995
    assert network["top3"] > 0.998
    assert network["leaving_top1"] > 0.99
    assert 0.3 < graph["top1"] < 0.45
    ranking = jax.jit(shipped.ranker.rank)(shipped.scene, states_of(steps.take(slice(500)), shipped.modules))
    assert float((jnp.exp(ranking.log_probability).sum(axis=0) + jnp.exp(ranking.log_leaves)).max()) < 1 + 1e-5


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class AlwaysTheOutermost:
    log_probability: float

    def rank(self, scene, state):
        rows = jnp.full((1, len(state.qop)), 5, jnp.int32)
        return nav.Ranking(rows, self.log_probability + 0.0 * rows, jnp.full(len(state.qop), -jnp.inf))

    def covers(self, scene, vertex):
        return jnp.ones(len(vertex.qop), bool)


def test_any_ranker_can_drive_it_and_is_only_followed_when_sure():
    geometry, particles = detectors.discs_and_cylinders(), detectors.particles(0, 200, spread_mm=1, min_gev=5)

    def follow(probability):
        ranker = AlwaysTheOutermost(np.log(probability))
        return nav.Navigator(geometry, nav.constant_field(), ranker).navigate(*particles, method="learned")

    truth = nav.Navigator(geometry, nav.constant_field()).navigate(*particles)
    assert follow(1.0).guessed.sum() == (truth.geometry_id == geometry.geometry_id[5]).sum() > 50
    assert not follow(0.9).guessed.any()
    np.testing.assert_array_equal(follow(0.9).geometry_id, truth.geometry_id)


def test_the_graph_keeps_the_commonest_edges_of_all_batches():
    modules = detectors.discs_and_cylinders()
    ids = np.append(modules.geometry_id, np.uint64(0))

    def steps(pairs):
        start, end = ids[np.array(pairs).T]
        ones = np.ones((len(pairs), 3))
        return Steps(np.arange(len(pairs)), start, ones, ones, ones[:, 0], end)

    batches = [steps([(-1, 0), (0, 1), (0, 2), (0, 2), (0, -1)]), steps([(-1, 0), (0, 3), (0, 3), (0, 2)])]
    graph = build_graph(batches, modules, axis=2, slots=2, vertex_split=(1, 1, 1))
    assert graph.successors[[0, 1, -1]].tolist() == [[2, 3], [-1, -1], [0, -1]]
    assert graph.counts[0].tolist() == [3, 2]
    assert graph.totals[0].tolist() == [7, 1, 1]


def test_scores_notice_missing_extra_swapped_and_repeated_crossings():
    def hits(offsets, ids):
        points = np.zeros((len(ids), 3))
        return nav.Hits(np.array(offsets), np.array(ids, np.uint64), points, points, points[:, 0])

    scores = evaluation.crossing_metrics(hits([0, 4, 5], [1, 2, 3, 1, 7]), hits([0, 4, 4], [1, 3, 2, 7]))
    assert (scores["missed"], scores["extra"], scores["out_of_order"]) == (2, 1, 1)


def test_a_model_refuses_another_geometry_or_field(shipped):
    assert SHIPPED_MODEL.stat().st_size < 10e6
    center = shipped.geometry.center + np.array([0, 0, 0.01])
    with pytest.raises(InputError, match="has another center"):
        nav.load_navigator(SHIPPED_MODEL, geometry=dataclasses.replace(shipped.geometry, center=center))
    with pytest.raises(InputError, match=r"\(0, 0, 2\) T.*\(0, 0, 3\) T"):
        nav.load_navigator(SHIPPED_MODEL, field=nav.constant_field(bz_tesla=3))
    with pytest.raises(InputError, match="no model for this geometry and field"):
        nav.load_navigator(field=nav.solenoid()).navigate([0, 0, 0], [1, 0, 0], 1, method="learned")
