"""The paper's navigators and the recurrent one, on a small telescope."""

import json

import jax
import numpy as np
import pytest

import acts_nav_jax as nav
from acts_nav_jax import workflow
from acts_nav_jax.cli import main
from acts_nav_jax.navigators import evaluation, paper_training
from acts_nav_jax.navigators.graph import nodes_of
from acts_nav_jax.tracks import steps_of
from tests.acts_nav import detectors
from tests.acts_nav.conftest import small_config
from trackjax.errors import InputError
from trackjax.precision import bfloat16_matmul


@pytest.fixture(scope="module")
def fresh(small):
    tracks = workflow.simulate(small_config("graph"), small("graph"), 300).tracks
    return tracks, steps_of(tracks).take(steps_of(tracks).next_id != 0)


def ranks(navigator, steps):
    return evaluation.ranks_of_truth(navigator, navigator.ranker, steps)


def by_hand(ranker, *inputs):
    hidden = np.concatenate(inputs, axis=-1).astype(np.float64)
    *layers, last = (ranker.params[f"Dense_{number}"] for number in range(len(ranker.params)))
    for layer in layers:
        hidden = np.maximum(hidden @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"]), 0)
    return hidden @ np.asarray(last["kernel"]) + np.asarray(last["bias"])


@pytest.mark.parametrize("kind", ["target", "score"])
def test_ranks_are_those_of_a_plain_loop_over_candidates(small, fresh, kind):
    navigator, steps = small(kind), fresh[1].take(slice(200))
    ranker, truth = navigator.ranker, navigator.modules.rows_of(steps.next_id)
    embedding, points, expected = ranker.embedding, np.asarray(ranker.embedding.points), []
    for step, node in enumerate(nodes_of(ranker.graph, navigator.scene, steps, navigator.modules)):
        start = np.asarray(embedding.describe(points[node], np.append(steps.direction[step], steps.qop[step])))
        if kind == "target":
            point = points[node] + by_hand(ranker, start) * float(embedding.stride)
            best = np.argsort(np.linalg.norm(points[: len(navigator.modules)] - point, axis=1))[:10]
        else:
            own = np.array([row for row in np.asarray(ranker.graph.successors)[node] if row >= 0], int)
            offsets = np.asarray(embedding.offset(points[node], points[own]))
            best = own[np.argsort(-by_hand(ranker, np.tile(start, (len(own), 1)), offsets)[:, 0])]
        expected.append(list(best).index(truth[step]) + 1 if truth[step] in best else evaluation.UNRANKED)
    np.testing.assert_array_equal(ranks(navigator, steps), expected)
    assert len(set(expected)) > 2


@pytest.mark.parametrize("kind", ["target", "score", "recurrent"])
def test_the_networks_find_the_first_module_far_better_than_the_graph(small, fresh, kind):
    first = fresh[1].geometry_id == 0
    assert (ranks(small(kind), fresh[1])[first] == 1).mean() > (
        ranks(small("graph"), fresh[1])[first] == 1
    ).mean() + 0.15


@pytest.mark.parametrize("kind", ["graph", "target", "score", "recurrent"])
def test_each_can_drive_navigation(small, fresh, kind):
    navigator, (start, truth) = small(kind), fresh[0]
    guarded = evaluation.crossing_metrics(truth, navigator.navigate(*start, method="learned"))
    assert guarded["missed"] == guarded["extra"] == 0
    trusting = nav.Navigator(navigator.geometry, navigator.field, navigator.ranker, tries=1, max_doubt=1.0)
    hits = trusting.navigate(*start, method="learned")
    # On tracks that lose no crossing, the loop names the surfaces that the evaluation ranks first, but for overlaps.
    whole = np.flatnonzero((np.diff(hits.offsets) == np.diff(truth.offsets)) & (np.diff(truth.offsets) > 0))
    right, guessed = ranks(navigator, fresh[1])[np.isin(fresh[1].track, whole)] == 1, hits.take(whole).guessed
    assert guessed.sum() > 300 and right[guessed].all() and guessed[right].mean() > 0.8


def test_the_recurrent_navigator_uses_its_memory(small, fresh):
    steps = fresh[1]
    forgetful = steps._replace(track=np.arange(len(steps.track)))
    assert (ranks(small("recurrent"), steps) == 1).mean() > (ranks(small("recurrent"), forgetful) == 1).mean() + 0.01


def test_pretraining_brings_connected_nodes_together(small):
    ranker = jax.device_get(small("target").ranker)
    cosines, successors = ranker.embedding.points @ ranker.embedding.points.T, ranker.graph.successors
    nodes, slots = np.nonzero(successors >= 0)
    assert np.quantile(cosines[nodes, successors[nodes, slots]], 0.05) > np.median(cosines)


def test_vertex_bins_have_equal_populations(small):
    navigator = small("score")
    steps = steps_of(workflow.simulate(small_config("score"), navigator, 6000).tracks)
    first = steps.take((steps.geometry_id == 0) & (steps.next_id != 0))
    bins = nodes_of(navigator.ranker.graph, navigator.scene, first, navigator.modules) - len(navigator.modules)
    np.testing.assert_allclose(np.bincount(bins), len(bins) / 8, rtol=0.2)


def test_negatives_are_the_other_successors_evenly(small):
    graph = small("score").ranker.graph
    node = int(np.argmax((graph.successors >= 0).sum(axis=1)))
    own = [row for row in np.asarray(graph.successors)[node] if row >= 0]
    batch = paper_training.Examples(np.full(4000, node), None, np.full(4000, own[1]))
    targets, counted = paper_training.with_negatives(graph, batch, jax.random.key(0), 2)
    rows, counts = np.unique(targets[1:], return_counts=True)
    assert set(rows) == set(own) - {own[1]} and counted.all() and (targets[0] == own[1]).all()
    assert counts.min() > 0.7 * counts.max()


@pytest.mark.parametrize(("source", "has_gaps"), [("training_tracks", True), ("all_tracks", False)])
def test_only_the_papers_way_has_no_missing_edge(tmp_path, source, has_gaps):
    geometry = detectors.write_detectors_csv(tmp_path / "detectors.csv", detectors.telescope_along_x())
    settings = {"model.kind": "graph", "data.graph_from": source, "data.network_tracks": 2000, "data.test_tracks": 2000}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    assert main(["run", f"--workdir={tmp_path / 'run'}", f"--geometry={geometry}", *flags]) == 0
    assert (json.loads((tmp_path / "run/metrics.json").read_text())["missing_edge"] > 0) == has_gaps


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kind": "knn"}, "choose one of parabola"), ({"embedding": "3d"}, "centres or"), ({"layers": 0}, "at least 1")],
)
def test_bad_settings_are_named(small, tmp_path, change, message):
    config = small_config("score")
    config.model.update(change)
    with pytest.raises(InputError, match=message):
        workflow.train(config, tmp_path, small("graph"))


def test_half_width_products_and_their_gradients_are_near_the_full_ones():
    left, right, weights = (
        np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((7, 40), (40, 5), (7, 5))
    )
    ours, exact = (
        jax.value_and_grad(lambda a, b, product=product: (product(a, b) * weights).sum(), (0, 1))(left, right)
        for product in (bfloat16_matmul, jax.numpy.matmul)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.01 * np.abs(b).max() + 0.05), ours, exact)
