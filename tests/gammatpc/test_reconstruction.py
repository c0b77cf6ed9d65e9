import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from gammatpc_jax import (
    Detector,
    Tracks,
    Voxels,
    load_model,
    model_path,
    read_out,
    read_tracks,
    read_voxels,
    simulate_tracks,
)
from gammatpc_jax.config import get_config
from gammatpc_jax.events import arrays_of
from gammatpc_jax.reconstruction import evaluation
from gammatpc_jax.reconstruction.clusters import find_clusters
from gammatpc_jax.reconstruction.examples import fresh_examples, reoriented
from gammatpc_jax.reconstruction.held_out import split_tracks
from gammatpc_jax.reconstruction.networks import make_predictor
from gammatpc_jax.reconstruction.views import make_views
from trackjax import ragged
from trackjax.errors import InputError


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture(scope="module")
def voxels():
    return read_out(jax.random.key(1), simulate_tracks(jax.random.key(0), np.repeat([300, 1000], 300)), 50.0)


def keeping(voxels, rows):
    offsets = np.searchsorted(ragged.owners(voxels.offsets)[rows], np.arange(len(voxels) + 1))
    return dataclasses.replace(voxels, offsets=offsets, xyz_mm=voxels.xyz_mm[rows], charge_e=voxels.charge_e[rows])


def assert_all_finite(heads):
    numbers = arrays_of(heads) | arrays_of(heads.mixture)
    assert all(np.isfinite(array).all() for name, array in numbers.items() if name not in ("event", "status"))


@given(st.integers(0, 999), st.floats(0.02, 0.3))
def test_the_cluster_is_scipys_brightest_connected_component(seed, fill):
    rng = np.random.default_rng(seed)
    images = (rng.random((3, 9, 9, 9)) < fill) * rng.uniform(90, 900, (3, 9, 9, 9))
    event, *cells = np.nonzero(images)
    offsets = np.searchsorted(event, np.arange(4))
    clusters = find_clusters(Voxels(offsets, np.transpose(cells) * 0.5, images[images > 0], np.arange(3)), Detector())
    for image, points, origin_mm in zip(
        images, np.split(clusters.points, clusters.offsets[1:-1]), clusters.origin_mm, strict=True
    ):
        labels, count = ndimage.label(image, np.ones((3, 3, 3)))
        brightest = 1 + np.argmax(ndimage.sum_labels(image - 60, labels, range(1, count + 1)))
        np.testing.assert_array_equal(points[:, :3] + origin_mm / 0.5, np.argwhere(labels == brightest))


def test_padding_changes_no_view(voxels):
    points, blur = find_clusters(voxels.named(400), Detector()).points, np.array([0.5, 0.5, 0.3])
    views = jax.jit(make_views, static_argnames="count")
    plain, padded = views(points, blur, count=4), views(np.pad(points, ((0, 37), (0, 0))), blur, count=4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), plain, padded)


def test_the_training_loss_is_the_predicted_mixtures_likelihood_in_tfp(model):
    config = get_config()
    config.data.energy_knots_keV, config.data.drift_knots_mm = (300.0, 1000.0), (50.0, 50.0)
    network = make_predictor(model.config).network
    views, labels, _ = fresh_examples(jax.random.key(0), config, network.encoder, 16, None)
    _, parts = jax.jit(lambda params: network.apply(params, views, labels, method=network.loss))(model.variables)
    heads, directions = jax.jit(network.apply)(model.variables, views).mixture.to_tfp()
    np.testing.assert_allclose(parts["head_nll"], -jax.jit(lambda: heads.log_prob(labels.head))(), atol=2e-3)
    assert directions.batch_shape == (16,) and directions.event_shape == (3,)


def test_the_shipped_model_is_small_accurate_and_honest_on_fresh_tracks(model, voxels):
    low, high = evaluation.metrics(model.predict(voxels), voxels.truth)["groups"]
    assert model_path().stat().st_size < 5e6
    assert high["mean_head_error_ok_mm"] < 0.27 and high["median_direction_error_deg"] < 38
    for scores in (low, high):
        assert scores["median_energy_ratio"] == pytest.approx(1, abs=0.02)
        assert scores["radius68_coverage"] == pytest.approx(0.68, abs=0.09)
        assert scores["cone95_coverage"] == pytest.approx(0.95, abs=0.04)


def test_the_shipped_model_beats_the_paper_on_geant4_tracks(model, reference):
    voxels = read_voxels(reference / "argon/voxels.csv.gz", reference / "argon/truth.csv.gz")
    heads = model.predict(voxels)
    groups = {(g["energy_keV"], g["drift_mm"]): g for g in evaluation.metrics(heads, voxels.truth)["groups"]}
    assert groups[1000, 50]["mean_head_error_mm"] <= 0.30 and groups[1000, 50]["median_direction_error_deg"] <= 40
    assert groups[1000, 50]["radius95_coverage"] == pytest.approx(0.95, abs=0.02)
    assert groups[50, 200]["ok_fraction"] < 0.1 and groups[50, 200]["radius95_coverage"] > 0.9
    assert_all_finite(heads)


def test_the_shipped_model_finds_the_heads_of_penelope_tracks(model, reference):
    tracks = read_tracks(reference / "penelope")
    voxels = read_out(jax.random.key(0), tracks.select(np.arange(40) % 8), 50.0)
    low, high = evaluation.metrics(model.predict(voxels), voxels.truth)["groups"]
    assert low["median_head_error_mm"] < 0.4 and high["median_head_error_mm"] < 0.3
    assert high["median_energy_ratio"] == pytest.approx(1, abs=0.1)


def test_neither_the_frame_nor_the_noise_window_nor_the_row_order_tells_the_model_anything(model, voxels):
    heads, rng = model.predict(voxels), np.random.default_rng(0)
    owner = ragged.owners(voxels.offsets)
    near = np.flatnonzero(
        (np.linalg.norm(voxels.xyz_mm - voxels.truth.head_mm[owner], axis=1) < 5.5) | (voxels.charge_e > 200)
    )
    changed = keeping(voxels, near[np.argsort(owner[near] + rng.random(len(near)))])
    shift_mm = np.array([4321.123, -987.6, 0])
    moved = model.predict(dataclasses.replace(changed, xyz_mm=changed.xyz_mm + shift_mm))
    ok = heads.status == "ok"
    np.testing.assert_allclose((moved.head_mm - shift_mm)[ok], heads.head_mm[ok], atol=1e-4)
    np.testing.assert_allclose(moved.radius95_mm[ok], heads.radius95_mm[ok], rtol=1e-2)


def test_a_mirrored_event_gets_the_mirrored_answer(model, voxels):
    mirror = np.array([[0, -1, 0], [-1, 0, 0], [0, 0, 1.0]])
    heads, mirrored = model.predict(voxels), model.predict(dataclasses.replace(voxels, xyz_mm=voxels.xyz_mm @ mirror))
    same_head = np.abs(mirrored.head_mm - heads.head_mm @ mirror).max(axis=1) < 1e-3
    same_direction = np.abs(mirrored.direction - heads.direction @ mirror).max(axis=1) < 1e-2
    assert np.mean(same_head & same_direction) > 0.98  # Exact ties between voxels can break either way.


def test_a_track_that_looks_the_same_from_both_ends_gets_both(model):
    along_mm = np.linspace(-0.9, 0.9, 19)[:, None] * np.array([1.0, 0, 0])
    edep_keV = np.r_[90, np.full(17, 24.0), 90].astype(np.float32)
    rod = Tracks(np.array([0, 19]), along_mm, edep_keV, np.zeros(19, bool), np.array([588.0]), np.eye(3)[:1])
    voxels = read_out(jax.random.key(0), rod.select(np.zeros(40, int)), 50.0)
    mixture = model.predict(voxels).mixture
    x_mm = mixture.mean_mm[..., 0] - voxels.truth.head_mm[:, :1]
    left, right = (mixture.weight * (x_mm < -0.4)).sum(axis=1), (mixture.weight * (x_mm > 0.4)).sum(axis=1)
    assert np.median(np.minimum(left, right)) > 0.1 and np.median(left + right) > 0.5


def test_hopeless_events_get_a_status_and_a_wide_finite_estimate_and_spoil_no_other(model):
    tracks = simulate_tracks(jax.random.key(0), [1000, 25, 25, 1000, 1000, 1000])
    tracks = dataclasses.replace(tracks, edep_keV=tracks.edep_keV * ~tracks.from_photon)
    voxels = read_out(jax.random.key(0), tracks, [50, 200, 50, 50, 400, 50])
    owner = ragged.owners(voxels.offsets)
    xyz_mm = voxels.xyz_mm.copy()
    xyz_mm[np.flatnonzero(owner == 5)[:30:2], 0] += 40
    charge_e = np.where((owner == 3) & (voxels.charge_e > 200), 8 * voxels.charge_e, voxels.charge_e)
    voxels = keeping(dataclasses.replace(voxels, xyz_mm=xyz_mm, charge_e=charge_e), np.flatnonzero(owner != 2))
    heads = model.predict(voxels)
    assert list(heads.status) == [
        "ok",
        "no_signal",
        "empty",
        "energy_out_of_range",
        "drift_out_of_range",
        "several_tracks",
    ]
    assert heads.radius95_mm[1] > 10 and heads.radius68_mm[2] > 1000 and heads.cone68_deg[2] > 100
    assert_all_finite(heads)
    np.testing.assert_allclose(heads.head_mm[0], model.predict(voxels.named(0)).head_mm[0], atol=1e-5)
    assert model.predict(voxels.named(2)).status.tolist() == ["empty"]


@pytest.mark.parametrize(
    ("changes", "named", "message"),
    [
        ({"transverse_diffusion_cm2_per_s": 8.0}, True, r"transverse_diffusion_cm2_per_s \(8.0, not 12.0\)"),
        ({"pitch_mm": 0.4}, False, "pitch of 0.5 mm"),
        ({"pitch_mm": 1.0}, False, "1 mm apart"),
        ({"threshold_e": 150.0}, False, "threshold of 90"),
        ({"noise_e": 45.0}, False, "noisier than the 30"),
    ],
)
def test_another_detectors_voxels_are_refused(model, changes, named, message):
    voxels = read_out(
        jax.random.key(0), simulate_tracks(jax.random.key(0), np.full(40, 500)), 50.0, Detector(**changes)
    )
    with pytest.raises(InputError, match=message):
        model.predict(voxels if named else dataclasses.replace(voxels, detector=None))


def test_a_users_tracks_are_split_without_overlap_and_turned_rigidly():
    tracks = simulate_tracks(jax.random.key(0), np.linspace(100, 900, 2000))
    parts = split_tracks(get_config(), tracks)
    assert list(map(len, parts)) == [1600, 200, 200]
    np.testing.assert_array_equal(np.sort(np.concatenate([part.energy_keV for part in parts])), tracks.energy_keV)
    turned = reoriented(np.random.default_rng(0), tracks)

    def depths_mm(t):
        return (t.xyz_mm * t.direction[ragged.owners(t.offsets)]).sum(axis=1)

    np.testing.assert_allclose(depths_mm(turned), depths_mm(tracks), atol=1e-4)
    assert np.abs((turned.direction * tracks.direction).sum(axis=1)).mean() < 0.7


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_the_shipped_model_bears_a_tenth_more_or_less_gain_and_diffusion(model, factor, caplog):
    tracks = simulate_tracks(jax.random.key(0), np.full(2000, 500))

    def scores(detector):
        voxels = read_out(jax.random.key(0), tracks, 50.0, detector)
        return evaluation.metrics(model.predict(voxels, mixture=False), voxels.truth)["overall"]

    usual, off = (
        scores(Detector()),
        scores(Detector(transverse_diffusion_cm2_per_s=12 * factor, energy_per_quantum_eV=22 / factor)),
    )
    assert "trained to bear" in caplog.text
    assert off["median_head_error_mm"] < 1.2 * usual["median_head_error_mm"] and off["radius95_coverage"] > 0.9


def test_voxels_many_metres_away_change_nothing(model, voxels):
    one = voxels.named(400)
    far = dataclasses.replace(one, xyz_mm=one.xyz_mm.copy())
    far.xyz_mm[-2:] = one.xyz_mm[0] + [[9000, 0, 0], [9500, 0, 0]]
    np.testing.assert_allclose(model.predict(far).head_mm, model.predict(one).head_mm, atol=0.05)
