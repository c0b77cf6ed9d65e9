import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from gammatpc_jax import Detector, Tracks, read_out, read_tracks, read_voxels, simulate_tracks
from gammatpc_jax.config import get_config
from gammatpc_jax.response import boxes, drift, images
from trackjax import ragged
from trackjax.errors import InputError

SPEED_MM_PER_US, LONGITUDINAL_CM2_PER_S = 1.1594, 6.067


def one_electron_at_a_time(rng, xyz_mm, edep_keV, *, pitch_mm=0.5):
    """Returns the voxel in which each electron lands."""
    quanta = np.rint(rng.normal(edep_keV / 0.022, np.sqrt(0.116 * edep_keV / 0.022))).clip(0).astype(int)
    electrons = rng.binomial(quanta, 0.7 * np.exp(-xyz_mm[:, 2] / SPEED_MM_PER_US / 10_000) * (xyz_mm[:, 2] > 0))
    start_mm = np.repeat(xyz_mm, electrons, axis=0)
    width_mm = np.sqrt(2e-4 * np.array([12, 12, LONGITUDINAL_CM2_PER_S]) * start_mm[:, 2:] / SPEED_MM_PER_US)
    return np.floor(rng.normal(start_mm, width_mm) / pitch_mm).astype(int)


def main_track_only(tracks):
    keep = ~tracks.from_photon
    offsets = ragged.offsets_from_counts(ragged.sum_rows(tracks.offsets, keep).astype(int))
    deposits = tracks.xyz_mm[keep], tracks.edep_keV[keep], tracks.from_photon[keep]
    return Tracks(offsets, *deposits, tracks.energy_keV, tracks.direction)


def test_the_config_and_the_detector_have_the_same_defaults():
    assert Detector(**get_config().detector) == Detector()
    assert set(get_config().detector) == {field.name for field in dataclasses.fields(Detector)}


@pytest.mark.parametrize(
    ("kelvin", "speed", "diffusion"), [(110, 1.1594, 6.067), (89, 1.5931, 6.745), (87, 1.6483, 6.822)]
)
def test_drift_matches_the_groups_code(kelvin, speed, diffusion):
    detector = Detector(temperature_K=kelvin)
    assert drift.drift_speed_mm_per_us(detector) == pytest.approx(speed, rel=2e-4)
    assert drift.longitudinal_diffusion_cm2_per_s(detector) == pytest.approx(diffusion, rel=2e-4)


@pytest.mark.parametrize(("model", "per_ion"), [("birks", 0.698), ("box", 0.706)])
def test_recombination_of_a_minimum_ionising_deposit_is_the_textbook_value(model, per_ion):
    def escaping(edep_keV, **changes):
        return drift.escape_probability(Detector(recombination=model, **changes), jnp.array(edep_keV), jnp.array(0.1))

    assert escaping(21.0) == pytest.approx(per_ion * 22 / 23.6, rel=0.005)
    assert escaping(200.0) < escaping(21.0) < escaping(21.0, field_V_per_cm=700.0)


def test_recombination_by_stopping_power_takes_more_from_slow_tracks():
    tracks = simulate_tracks(jax.random.key(0), [50] * 20 + [1000] * 20)
    voxels = read_out(jax.random.key(0), tracks, 50.0, Detector(recombination="birks"), noise=False)
    per_keV = ragged.sum_rows(voxels.offsets, voxels.charge_e) / tracks.energy_keV
    assert 10 < np.median(per_keV[:20]) < 20 < 25 < np.median(per_keV[20:]) < 30


@pytest.mark.parametrize(("drift_mm", "noise_e"), [(10.0, 0.0), (80.0, 30.0)])
def test_one_track_read_many_times_has_the_mean_and_covariance_of_single_electrons(drift_mm, noise_e):
    rng, repeats, shape = np.random.default_rng(0), 3000, (8, 8, 8)
    track = main_track_only(simulate_tracks(jax.random.key(3), [250]))
    xyz_mm = track.xyz_mm + np.array([2.1, 1.9, drift_mm + 2.05])
    corner = np.array([0, 0, round(drift_mm / 0.5)])
    slow = np.stack(
        [
            np.histogramdd(one_electron_at_a_time(rng, xyz_mm, track.edep_keV) - corner, shape, [(-0.5, 7.5)] * 3)[0]
            for _ in range(repeats)
        ]
    )
    slow = (slow + rng.normal(0, noise_e, slow.shape)).reshape(repeats, -1)

    clouds = drift.drift_to_anode(Detector(), drift.Deposits(jnp.asarray(xyz_mm), jnp.asarray(track.edep_keV)))
    clouds = clouds._replace(centre_voxels=clouds.centre_voxels - corner)
    normals = jax.random.normal(jax.random.key(0), (repeats, *shape))
    ours = np.asarray(jax.vmap(lambda z: images.measured_charge(clouds, noise_e, z))(normals)).reshape(repeats, -1)

    lit = slow.mean(axis=0) > 20
    assert lit.sum() >= 6
    np.testing.assert_allclose(ours.mean(axis=0)[lit], slow.mean(axis=0)[lit], rtol=0.003, atol=3.5)
    np.testing.assert_allclose(ours.std(axis=0)[lit], slow.std(axis=0)[lit], rtol=0.07)
    np.testing.assert_allclose(np.corrcoef(ours[:, lit].T), np.corrcoef(slow[:, lit].T), atol=0.11)
    assert ours[:, lit].sum(axis=1).std() == pytest.approx(slow[:, lit].sum(axis=1).std(), rel=0.05)


def event_statistics(offsets, xyz_mm, charge_e, head_mm):
    """Returns per-event sums over the voxels within 2.5 mm of the head on each axis."""
    offset_mm = xyz_mm - head_mm[ragged.owners(offsets)]
    near = np.abs(offset_mm).max(axis=1) < 2.5
    total = ragged.sum_rows(offsets, charge_e * near)
    spread = ragged.sum_rows(offsets, (charge_e * near)[:, None] * offset_mm**2) / np.maximum(total, 1)[:, None]
    brightest = charge_e[ragged.argmax_rows(offsets, charge_e * near)]
    return {"voxels": ragged.sum_rows(offsets, near), "charge": total, "brightest": brightest} | dict(
        zip("xyz", spread.T, strict=True)
    )


def assert_same_distributions(ours, theirs):
    for name in ours:
        assert stats.ks_2samp(ours[name], theirs[name]).pvalue > 1e-4, name


def test_whole_events_match_a_readout_of_single_electrons():
    rng, tracks = np.random.default_rng(1), main_track_only(simulate_tracks(jax.random.key(1), np.full(600, 400)))
    voxels = read_out(jax.random.key(1), tracks, 100.0)
    events = []
    for index, head_mm in enumerate(voxels.truth.head_mm):
        track, corner = tracks.select(np.array([index])), np.floor(head_mm / 0.5).astype(int) - 15
        cells = one_electron_at_a_time(rng, track.xyz_mm + head_mm, track.edep_keV) - corner
        image = np.histogramdd(cells, (30,) * 3, [(-0.5, 29.5)] * 3)[0] + rng.normal(0, 30, (30,) * 3)
        events.append(((np.argwhere(image >= 90) + corner + 0.5) * 0.5, image[image >= 90]))
    offsets = ragged.offsets_from_counts(np.array([len(charge) for _, charge in events]))
    slow = event_statistics(offsets, *map(np.concatenate, zip(*events, strict=True)), voxels.truth.head_mm)
    assert_same_distributions(
        event_statistics(voxels.offsets, voxels.xyz_mm, voxels.charge_e, voxels.truth.head_mm), slow
    )
    assert np.diff(voxels.offsets).mean() == pytest.approx(np.diff(offsets).mean(), rel=0.02)


@pytest.mark.parametrize("energy_keV", [50, 500, 1000])
def test_geant4_tracks_read_out_like_the_reference_voxels(reference, energy_keV):
    theirs = read_voxels(reference / "argon/voxels.csv.gz", reference / "argon/truth.csv.gz")
    tracks = read_tracks(reference / "argon/geant4_tracks.h5")
    tracks = tracks.select(np.flatnonzero(tracks.energy_keV == energy_keV)[:1500])
    for drift_mm in (10.0, 50.0, 100.0, 200.0):
        alike = theirs.select(
            np.flatnonzero((theirs.truth.energy_keV == energy_keV) & (theirs.truth.drift_mm == drift_mm))
        )
        ours = read_out(jax.random.key(0), tracks, drift_mm)
        assert_same_distributions(
            *(event_statistics(v.offsets, v.xyz_mm, v.charge_e, v.truth.head_mm) for v in (ours, alike))
        )
        assert np.diff(ours.offsets).mean() == pytest.approx(np.diff(alike.offsets).mean(), rel=0.04)


@settings(max_examples=8)
@given(st.floats(0.1, 3.0), st.floats(20, 300), st.floats(100, 20_000), st.integers(0, 99))
def test_charge_is_conserved_before_noise_at_any_pitch(pitch_mm, drift_mm, lifetime_us, seed):
    tracks = simulate_tracks(jax.random.key(seed), [30, 400, 1000, 2500])
    detector = Detector(pitch_mm=pitch_mm, lifetime_us=lifetime_us)
    voxels = read_out(jax.random.key(seed), tracks, drift_mm, detector, noise=False)
    xyz_mm = tracks.xyz_mm + voxels.truth.head_mm[ragged.owners(tracks.offsets)]
    arriving = (
        tracks.edep_keV / 0.022 * 0.7 * np.exp(-xyz_mm[:, 2] / SPEED_MM_PER_US / lifetime_us) * (xyz_mm[:, 2] > 0)
    )
    expected = ragged.sum_rows(tracks.offsets, arriving)
    np.testing.assert_allclose(ragged.sum_rows(voxels.offsets, voxels.charge_e), expected, rtol=3e-3)
    assert len(np.unique(np.column_stack([ragged.owners(voxels.offsets), voxels.xyz_mm]), axis=0)) == len(voxels.xyz_mm)


@given(st.integers(0, 999))
def test_boxes_cover_every_reached_voxel_once_with_all_its_deposits(seed):
    rng = np.random.default_rng(seed)
    first = rng.integers(0, 25, (3, 12))
    last = first + rng.integers(0, 9, (3, 12))
    found = boxes.cover(np.array([0, 12]), first, last, largest_side=5)
    owners, reached, supplied = np.zeros((3, 35, 35, 35), int)

    def region(low, high):
        return tuple(slice(a, max(b + 1, a)) for a, b in zip(low, high, strict=True))

    for low, high in zip(first.T, last.T, strict=True):
        reached[region(low, high)] += 1
    for low, high, rows in zip(found.first.T, found.last.T, np.split(found.deposits, found.offsets[1:-1]), strict=True):
        owners[region(low, high)] += 1
        for row in rows:
            supplied[region(np.maximum(low, first[:, row]), np.minimum(high, last[:, row]))] += 1
    assert owners.max() == 1 and found.side.max() <= 5
    np.testing.assert_array_equal(supplied, reached)


def test_pure_noise_is_a_gaussian_tail_in_a_window_that_does_not_mark_the_head():
    tracks = simulate_tracks(jax.random.key(0), np.full(3000, 20))
    voxels = read_out(jax.random.key(0), tracks, 50.0, Detector(lifetime_us=1.0))  # No signal arrives.
    assert np.diff(voxels.offsets).mean() == pytest.approx(30**3 * stats.norm.sf(3), rel=0.015)
    assert voxels.charge_e.mean() == pytest.approx(30 * stats.norm.pdf(3) / stats.norm.sf(3), abs=0.15)
    centre_mm = ragged.sum_rows(voxels.offsets, voxels.xyz_mm) / np.diff(voxels.offsets)[:, None]
    assert ((centre_mm - voxels.truth.head_mm).std(axis=0) > 2).all()
    assert stats.kstest((voxels.truth.head_mm / 0.5 % 1).ravel(), "uniform").pvalue > 1e-3


def test_a_gradient_recovers_the_diffusion_constant():
    rng, track = np.random.default_rng(0), main_track_only(simulate_tracks(jax.random.key(2), [800]))
    xyz_mm, shape = track.xyz_mm + np.array([5, 5, 105]), (20, 20, 20)
    cells = np.concatenate([one_electron_at_a_time(rng, xyz_mm, track.edep_keV) for _ in range(10)]) - [0, 0, 200]
    observed = np.histogramdd(cells, shape, [(-0.5, 19.5)] * 3)[0] / 10

    @jax.jit
    @jax.value_and_grad
    def misfit(detector):
        clouds = drift.drift_to_anode(detector, drift.Deposits(jnp.asarray(xyz_mm), jnp.asarray(track.edep_keV)))
        clouds = clouds._replace(centre_voxels=clouds.centre_voxels - jnp.array([0, 0, 200]))
        return ((images.expected_charge(clouds, shape=shape) - observed) ** 2).mean()

    def along_diffusion(value):
        loss, gradient = misfit(Detector(transverse_diffusion_cm2_per_s=float(value[0])))
        return float(loss), [float(gradient.transverse_diffusion_cm2_per_s)]

    assert optimize.minimize(along_diffusion, [5.0], jac=True, method="L-BFGS-B").x[0] == pytest.approx(12, rel=0.02)
    gradient = misfit(Detector(transverse_diffusion_cm2_per_s=5.0))[1]
    for name in ("pitch_mm", "field_V_per_cm", "temperature_K", "lifetime_us", "recombination_fraction"):
        assert np.isfinite(getattr(gradient, name)) and getattr(gradient, name) != 0, name


def test_the_dense_view_holds_the_sparse_voxels():
    voxels = read_out(jax.random.key(0), simulate_tracks(jax.random.key(0), [300, 900]), 50.0, noise=False)
    dense, corner_mm = voxels.dense(30)
    for event in range(2):
        one = voxels.named(event)
        cells = np.rint((one.xyz_mm - corner_mm[event]) / 0.5).astype(int)
        np.testing.assert_array_equal(dense[event][tuple(cells.T)], one.charge_e)
        assert dense[event].max() == dense[event, 15, 15, 15] and np.count_nonzero(dense[event]) == len(cells)


@pytest.mark.parametrize(
    ("drift_mm", "changes", "message"),
    [
        (-5.0, {}, "drift_mm must be positive"),
        ([1.0, 2.0, 3.0], {}, "one for each"),
        (50.0, {"pitch_mm": 0.0}, "pitch_mm is 0"),
        (50.0, {"pitch_mm": 0.001}, "voxels across"),
        (50.0, {"recombination": "nest"}, "choose constant, birks, box"),
        (50.0, {"recombination": "box"}, "needs dE/dx"),
    ],
)
def test_bad_arguments_are_refused(drift_mm, changes, message):
    with pytest.raises(InputError, match=message):
        read_out(
            jax.random.key(0), main_track_only(simulate_tracks(jax.random.key(0), [99])), drift_mm, Detector(**changes)
        )


def test_a_far_deposit_does_not_widen_the_noise_window_even_if_unmarked():
    tracks = simulate_tracks(jax.random.key(0), np.full(300, 1000))
    assert np.abs(tracks.xyz_mm).max() > 100
    unmarked = dataclasses.replace(tracks, from_photon=np.zeros_like(tracks.from_photon))
    assert np.diff(read_out(jax.random.key(0), unmarked, 50.0).offsets).max() < 250
