"""The exact search and the oracle, against float64 brute force and ACTS."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import acts_nav_jax as nav
from acts_nav_jax.geometry.extents import world_of
from acts_nav_jax.navigators import loop
from acts_nav_jax.navigators.evaluation import crossing_metrics, match
from tests.acts_nav import detectors, slow
from trackjax.errors import InputError

BZ = (0, 0, 2)


def assert_as_brute_force(geometry, tesla, particles, hits, *, turns):
    """Returns how many crossings were compared."""
    compared, world = 0, world_of(geometry)
    for track, (position, direction, qop) in enumerate(zip(*particles, strict=True)):
        rate = abs(qop) * slow.C * np.linalg.norm(tesla)
        limit_mm = min(2 * np.pi * turns / rate if rate else np.inf, 30_000)
        expected = slow.crossings(geometry, position, direction, qop, tesla, limit_mm=limit_mm, world=world)
        ours = hits.take(np.array([track]))
        assert (np.diff(ours.path_mm) >= 0).all()
        rows, unexplained = geometry.rows_of(ours.geometry_id), np.ones(len(ours.qop), bool)
        for path_mm, row, margin_mm, incidence in expected:
            play_mm = 1e-3 * max(turns, 1) / incidence
            same = (rows == row) & (np.abs(ours.path_mm - path_mm) < 2 * play_mm + 2e-6 * path_mm)
            assert same.sum() == 1 or (abs(margin_mm) < play_mm or margin_mm < 0), (track, row, path_mm)
            if same.any():
                assert margin_mm > -play_mm
                point, tangent = slow.helix(position, direction, qop, tesla, path_mm)
                np.testing.assert_allclose(ours.position_mm[same][0], point, atol=2 * play_mm)
                np.testing.assert_allclose(ours.direction[same][0], tangent, atol=2e-5 + 2 * play_mm * rate)
            unexplained &= ~same
        assert not unexplained.any(), track
        compared += len(rows)
    return compared


@pytest.mark.parametrize("method", ["exact", "oracle"])
@pytest.mark.parametrize(
    ("make", "cases"),
    [
        (detectors.discs_and_cylinders, [(BZ, 0.5), (BZ, 3), ((0, 0, 0), 0.5)]),
        (detectors.telescope_along_x, [((0, 1, 0), 0.5), ((1, 0, 0), 2)]),
        (lambda: detectors.jumble(1), [((1.5, -0.7, 0.9), 2)]),
    ],
    ids=["discs", "telescope", "jumble"],
)
def test_any_detector_field_and_start_give_the_brute_force_crossings(make, cases, method):
    geometry, particles = make(), detectors.particles(0, 100)
    for tesla, turns in cases:
        hits = nav.Navigator(geometry, nav.constant_field(*tesla)).navigate(*particles, method=method, turns=turns)
        assert assert_as_brute_force(geometry, tesla, particles, hits, turns=turns) > 40


def test_the_index_loses_nothing_for_displaced_loopers_in_the_generic_detector(shipped):
    particles = detectors.particles(1, 150, min_gev=0.08, max_gev=3)
    scores = crossing_metrics(*(shipped.navigate(*particles, method=m, turns=1.5) for m in ("oracle", "exact")))
    assert scores["crossings"] > 1500
    assert scores["missed"] == scores["extra"] == scores["out_of_order"] == 0


@pytest.mark.parametrize(
    ("name", "method", "count"),
    [
        ("tracks", "exact", 10_000),
        ("tracks_low_pt", "exact", 2000),
        ("tracks", "oracle", 200),
        ("tracks_low_pt", "oracle", 200),
    ],
)
def test_every_crossing_of_acts_is_found_and_every_other_is_real(shipped, acts_files, name, method, count):
    start, truth = nav.read_tracks(acts_files / f"{name}.h5").tracks
    start, truth = start.take(slice(count)), truth.take(np.arange(count))
    hits = shipped.navigate(*start, method=method)
    scores = crossing_metrics(truth, hits)
    assert scores["missed"] == scores["out_of_order"] == 0
    assert scores["error_max_mm"] < 0.01
    for extra in np.setdiff1d(np.arange(len(hits.qop)), match(truth, hits)[1]):
        particle = [values[hits.track[extra]] for values in start]
        rows = shipped.geometry.rows_of(hits.geometry_id[[extra]])
        real = slow.crossings(shipped.geometry, *particle, BZ, limit_mm=hits.path_mm[extra] + 1, rows=rows)
        assert abs(real[-1][0] - hits.path_mm[extra]) < 0.01
        assert real[-1][2] > -1e-3


def test_every_crossing_of_acts_is_found_in_its_solenoid(acts_files):
    start, truth = nav.read_tracks(acts_files / "tracks_solenoid.h5").tracks
    navigator = nav.load_navigator(field=nav.solenoid())
    hits, geometry = navigator.navigate(*start), navigator.geometry
    scores = crossing_metrics(truth, hits)
    assert scores["missed"] == scores["out_of_order"] == 0
    assert scores["extra"] <= 2
    assert scores["error_99_percent_mm"] < 0.1
    # ACTS caches a cell's field as it points where the track entered, so it strays. Where we differ, we are right.
    theirs, ours = match(truth, hits)
    differs = np.linalg.norm(truth.position_mm[theirs] - hits.position_mm[ours], axis=1) > 0.1
    for track in np.unique([*hits.track[ours[differs]], *np.delete(hits.track, ours)]):
        own = hits.take(np.array([track]))
        exact_mm = slow.in_map(navigator.field, *start.take(track), own.path_mm)
        np.testing.assert_allclose(own.position_mm, exact_mm, atol=0.03)
        for row, point_mm in zip(geometry.rows_of(own.geometry_id), exact_mm, strict=True):
            local_mm = slow.to_local(geometry, row, point_mm)
            assert slow.margin(geometry.shape[row], geometry.bounds[row], *local_mm) > -1e-3  # An edge's micrometre.


def test_a_track_restarted_on_a_surface_gives_the_rest_of_its_crossings(shipped):
    hits = shipped.navigate(*detectors.particles(2, 300, spread_mm=1, min_gev=1))
    rows = np.arange(len(hits.qop))
    again = shipped.navigate(hits.position_mm, hits.direction, hits.qop)
    later = [hits.geometry_id[row + 1 : hits.offsets[hits.track[row] + 1]] for row in rows]
    assert len(rows) > 2000
    np.testing.assert_array_equal(again.geometry_id, np.concatenate(later))


@pytest.mark.parametrize("method", ["exact", "oracle"])
def test_coincident_and_nearly_coincident_surfaces_are_each_reported_once(method):
    heights_mm = [100, 100, 100, 100.001, 100.015, 100.03, 100.06, 200, 200]
    geometry = detectors.build([("Rectangle", (0, 0, z), np.eye(3), (-900, -900, 900, 900)) for z in heights_mm])
    position, direction, qop = detectors.particles(3, 500, spread_mm=10, min_gev=0.3)
    direction[:, 2] = 0.5 + np.abs(direction[:, 2])
    hits = nav.Navigator(geometry, nav.constant_field()).navigate(position, direction, qop, method=method)
    np.testing.assert_array_equal(hits.geometry_id, np.tile(geometry.geometry_id, 500))


def test_a_grazing_track_crosses_twice_or_not_at_all():
    navigator = nav.Navigator(detectors.discs_and_cylinders(), nav.constant_field())
    depths_mm = np.array([1, 0.1, 0.01, 0.001, -0.001, -0.01, -1])
    diameters_mm = 160 + depths_mm
    hits = navigator.navigate(np.zeros((7, 3)), np.tile([1, 0, 0], (7, 1)), 1 / (slow.C * diameters_mm), turns=0.9)
    on_third = np.bincount(hits.track[hits.geometry_id == navigator.geometry.geometry_id[2]], minlength=7)
    np.testing.assert_array_equal(on_third, 2 * (depths_mm > 0))


def test_tracks_that_hit_nothing_end_cleanly(shipped):
    position = [[0, 0, 0], [0, 0, 0], [0, 0, 0], [5000, 0, 0], [0, 0, 9000]]
    direction = [[0, 0, 1], [0, 0, -1], [1, 0, 0], [1, 0, 0], [0, 1, 0]]
    assert shipped.navigate(position, direction, [0, 1, 1e5, 0.1, 0]).offsets.tolist() == [0] * 6
    assert shipped.navigate(np.zeros((0, 3)), np.zeros((0, 3)), []).offsets.tolist() == [0]


def test_a_track_from_outside_the_world_flies_in(shipped):
    inwards = shipped.navigate([5000, 3, 7], [-1, 0, 0], 0)
    outwards = shipped.navigate([-1025, 3, 7], [1, 0, 0], 0)
    assert len(inwards.qop) >= 20
    np.testing.assert_array_equal(inwards.geometry_id, outwards.geometry_id[::-1])


def test_the_path_limit_cuts_at_its_value(shipped):
    particles = detectors.particles(4, 200, spread_mm=1, min_gev=1)
    whole, cut = shipped.navigate(*particles), shipped.navigate(*particles, path_limit_mm=300)
    np.testing.assert_array_equal(cut.geometry_id, whole.geometry_id[whole.path_mm <= 300])


def test_passive_surfaces_come_on_request(shipped):
    particles = detectors.particles(5, 50, spread_mm=1, min_gev=1)
    everything, geometry = shipped.navigate(*particles, passive=True), shipped.geometry
    is_module = geometry.sensitive[geometry.rows_of(everything.geometry_id)]
    np.testing.assert_array_equal(everything.geometry_id[is_module], shipped.navigate(*particles).geometry_id)
    beam_pipe = everything.geometry_id == (5 << 56 | 2 << 36)
    assert everything.track[beam_pipe].tolist() == list(range(50))
    np.testing.assert_allclose(np.hypot(*everything.position_mm[beam_pipe, :2].T), 19, atol=1e-4)


def test_local_coordinates_follow_acts():
    geometry = detectors.jumble(1)
    hits = nav.Navigator(geometry, nav.constant_field()).navigate(*detectors.particles(6, 300))
    rows = geometry.rows_of(hits.geometry_id)
    assert len(set(geometry.shape[rows])) == 5
    for row, point, local in zip(rows, hits.position_mm, hits.local, strict=True):
        x, y, z = slow.to_local(geometry, row, point)
        r, phi = np.hypot(x, y), np.arctan2(y, x)
        expected = {"Disc": (r, phi), "Annulus": (r, phi), "Cylinder": (r * phi, z)}.get(geometry.shape[row], (x, y))
        np.testing.assert_allclose(local, expected, atol=1e-3)


def test_batches_of_any_size_share_one_kernel_and_one_answer(shipped):
    particles = nav.Particles(*detectors.particles(7, loop.QUEUE_TRACKS + 77, spread_mm=5, min_gev=0.5))
    whole = shipped.navigate(*particles)
    compiled = loop.follow._cache_size()
    for tracks in (np.array([3]), np.arange(5, 1000), np.arange(loop.QUEUE_TRACKS - 9, loop.QUEUE_TRACKS + 77)):
        jax.tree.map(np.testing.assert_array_equal, shipped.navigate(*particles.take(tracks)), whole.take(tracks))
    assert loop.follow._cache_size() == compiled


def test_a_looper_may_fill_the_log_many_times_but_not_for_ever(monkeypatch):
    navigator = nav.Navigator(detectors.discs_and_cylinders(), nav.constant_field())
    looper = [0, 0, 0], [1, 0, 0], 1 / (slow.C * 200)
    assert len(navigator.navigate(*looper, turns=100).qop) == 100 * 6
    monkeypatch.setattr(loop, "MAX_ROUNDS", 500)
    with pytest.raises(InputError, match="track 0 is still looping"):
        navigator.navigate(*looper, path_limit_mm=np.inf)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_mm": [[0, 0]]}, r"\[tracks, 3\]"),
        ({"position_mm": [[0, np.nan, 0]]}, "track 0 has a position"),
        ({"direction": [[0, 0, 0]]}, "direction or momentum that is zero"),
        ({"qop": [np.inf]}, "q/p"),
        ({"turns": 0}, "turns must be"),
        ({"path_limit_mm": -1}, "path_limit_mm"),
        ({"method": "fast"}, "choose one of"),
    ],
)
def test_bad_calls_are_refused(shipped, change, message):
    with pytest.raises(InputError, match=message):
        shipped.navigate(**{"position_mm": [[0, 0, 0]], "direction": [[1, 0, 0]], "qop": [1.0]} | change)


@pytest.mark.parametrize("method", ["exact", "oracle"])
def test_tracks_aimed_from_afar_at_tilted_cylinders_of_any_size_hit_them(method):
    rng, radii_mm = np.random.default_rng(0), np.geomspace(2, 500, 16)
    turns = Rotation.from_quat(rng.normal(size=(16, 4))).as_matrix()
    rows = [
        ("Cylinder", rng.uniform(-800, 800, 3), turn, (r, 400, np.pi, 0))
        for r, turn in zip(radii_mm, turns, strict=True)
    ]
    geometry, starts, aims = detectors.build(rows, world=nav.World(2, 9000, -9000, 9000)), [], []
    while len(aims) < 3000:
        row, phi, direction = (
            rng.integers(16),
            rng.uniform(0, 7),
            Rotation.from_quat(rng.normal(size=4)).apply([0, 0, 1]),
        )
        outward = turns[row] @ [np.cos(phi), np.sin(phi), 0]
        if abs(outward @ direction) > 0.2:
            point = geometry.center[row] + radii_mm[row] * outward + rng.uniform(-390, 390) * turns[row][:, 2]
            qop, path_mm = rng.choice([-1, 1]) / np.exp(rng.uniform(np.log(0.3), np.log(30))), rng.uniform(1, 1500)
            starts.append((*slow.helix(point, direction, qop, BZ, -path_mm), qop))
            aims.append((geometry.geometry_id[row], path_mm))
    hits = nav.Navigator(geometry, nav.constant_field()).navigate(*zip(*starts, strict=True), method=method)
    ids, paths_mm = (np.array(values)[hits.track] for values in zip(*aims, strict=True))
    on_target = (hits.geometry_id == ids) & (np.abs(hits.path_mm - paths_mm) < 0.01)
    np.testing.assert_array_equal(hits.track[on_target], np.arange(3000))


def test_a_restart_does_not_repeat_its_surface_far_from_the_origin():
    tilt = Rotation.from_rotvec([0.3, 0.2, 0]).as_matrix()
    geometry = detectors.build([("Rectangle", (0, 0, z), tilt, (-900, -900, 900, 900)) for z in (89_000, 90_000)])
    navigator, count = nav.Navigator(geometry, nav.constant_field(0, 0, 0)), 500
    position = np.random.default_rng(0).uniform(-300, 300, (count, 3))
    hits = navigator.navigate(position, np.tile([0, 0, 1], (count, 1)), np.zeros(count))
    np.testing.assert_array_equal(np.diff(navigator.navigate(*hits[2:5]).offsets), [1, 0] * count)
