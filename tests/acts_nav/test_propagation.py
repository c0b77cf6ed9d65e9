"""Fields, Runge-Kutta and material, against closed forms, SciPy, the PDG's tables and ACTS."""

import jax
import numpy as np
import pytest

import acts_nav_jax as nav
from acts_nav_jax.navigators.evaluation import crossing_metrics
from acts_nav_jax.propagation import material
from acts_nav_jax.vectors import Vec
from tests.acts_nav import detectors, slow
from trackjax import tables
from trackjax.errors import InputError


def tesla_at(field, points):
    return np.column_stack(field.tesla_at(Vec.from_rows(np.asarray(points, np.float32))).components())


def test_the_ideal_solenoid_follows_biot_and_savart():
    points = np.array([[0, 0, 0], [0, 0, 2000], [500, 0, 1000], [0, -1000, 2900]], float)
    phi, z = np.meshgrid(np.linspace(0, 2 * np.pi, 400, endpoint=False), np.arange(200) * 30 - 2985)
    wire = np.stack([1200 * np.cos(phi), 1200 * np.sin(phi), z], axis=-1).reshape(-1, 3)
    apart = points[:, None] - wire
    expected = (np.cross(np.cross([0, 0, 1], wire), apart) / np.linalg.norm(apart, axis=2)[..., None] ** 3).sum(axis=1)
    np.testing.assert_allclose(
        tesla_at(nav.solenoid(as_in_acts=False), points), 2 * expected / expected[0, 2], atol=1e-5
    )


def test_the_default_solenoid_is_the_map_of_acts():
    acts = pytest.importorskip("acts")
    unit = acts.UnitConstants.T
    coil = acts.SolenoidBField(radius=1200, length=6000, nCoils=200, bMagCenter=2 * unit)
    theirs = acts.solenoidFieldMap(rlim=(0, 1150), zlim=(-3300, 3300), nbins=(24, 67), field=coil)
    points = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [750, 750, 3100]
    values = [theirs.getField(acts.Vector3(*point), theirs.makeCache(acts.MagneticFieldContext())) for point in points]
    np.testing.assert_allclose(
        tesla_at(nav.solenoid(), points), [[v[i] / unit for i in range(3)] for v in values], atol=1e-5
    )


def test_runge_kutta_agrees_with_a_float64_solution():
    field = nav.solenoid()
    particles = nav.Particles(*detectors.particles(0, 12, spread_mm=20, min_gev=0.3, max_gev=3))
    hits = nav.load_navigator(field=field).navigate(*particles)
    assert len(hits.qop) > 100
    for track in np.flatnonzero(np.diff(hits.offsets)):
        ours = hits.take(np.array([track]))
        np.testing.assert_allclose(
            ours.position_mm, slow.in_map(field, *particles.take(track), ours.path_mm), atol=0.03
        )


@pytest.mark.parametrize("method", ["exact", "oracle"])
def test_a_uniform_table_gives_helices_inside_and_lines_outside(tmp_path, method):
    r, z = (values.ravel() for values in np.meshgrid([0, 300, 600], [1000, -1000, 0]))
    tables.write_table(tmp_path / "map.csv", {"r_mm": r, "z_mm": z, "br_tesla": 0 * r, "bz_tesla": 0 * r + 2})
    geometry, field = detectors.discs_and_cylinders(), nav.read_field_map(tmp_path / "map.csv")
    particles = detectors.particles(1, 200)
    mapped = nav.Navigator(geometry, field).navigate(*particles, method=method)
    scores = crossing_metrics(nav.Navigator(geometry, nav.constant_field()).navigate(*particles), mapped)
    assert scores["missed"] == scores["extra"] == 0
    assert scores["error_99_percent_mm"] < 0.01
    np.testing.assert_array_equal(tesla_at(field, [[601, 0, 0], [0, 0, -1001]]), 0)


@pytest.mark.parametrize(
    ("r", "z", "message"),
    [
        ([0, 1, 3, 0, 1, 3], [0, 0, 0, 1, 1, 1], "evenly spaced"),
        ([1, 2, 1, 2], [0, 0, 1, 1], "start at r = 0"),
        ([0, 1, 0, 0], [0, 0, 1, 1], "exactly once"),
    ],
)
def test_a_map_that_is_not_a_grid_is_refused(r, z, message):
    with pytest.raises(InputError, match=message):
        nav.field_map(np.array(r), np.array(z), np.zeros(len(r)), np.ones(len(r)))


def test_the_least_energy_loss_is_the_pdgs():
    losses_gev = material.energy_loss_gev(10.0, np.geomspace(0.1, 10, 200), material.MUON_MASS_GEV)
    assert float(losses_gev.min()) == pytest.approx(3.876e-3, rel=0.03)  # Silicon: 1.664 MeV cm^2/g.


@pytest.fixture(scope="module")
def slabs():
    planes = [("Rectangle", (0, 0, z), np.eye(3), (-500, -500, 500, 500)) for z in (100, 200)]
    return nav.Navigator(detectors.build(planes, thickness=0.937), nav.constant_field(0, 0, 0))


def through(slabs, qop, count, key=0):
    start = np.zeros((count, 3)), np.tile([0, 0, 1], (count, 1)), np.full(count, qop)
    return slabs.navigate(*start, material=nav.Material(jax.random.key(key)))


def test_one_per_cent_of_a_radiation_length_kinks_and_slows_as_highland_and_bethe_say(slabs):
    hits = through(slabs, 0.5, 20_000)
    np.testing.assert_array_equal(hits.direction[::2], np.tile([0, 0, 1], (20_000, 1)))
    kinks = hits.direction[1::2, :2]
    np.testing.assert_allclose(kinks.std(axis=0), 0.0136 / 2 * 0.1 * (1 + 0.038 * np.log(0.01)), rtol=0.02)
    np.testing.assert_allclose(hits.position_mm[1::2, :2], 100 * kinks, atol=1e-3)
    np.testing.assert_allclose(2 - 1 / hits.qop[1::2], 0.937 * 0.2329 * 1.9e-3, rtol=0.08)
    assert len(np.unique(kinks, axis=0)) == 20_000


def test_kinks_depend_on_the_key_and_not_on_the_batch(slabs):
    few = through(slabs, 1.0, 5).position_mm
    np.testing.assert_array_equal(few, through(slabs, 1.0, 900).position_mm[:10])
    assert (few != through(slabs, 1.0, 5, key=1).position_mm).any()


def test_slow_particles_stop_and_neutral_ones_pass_untouched(slabs):
    assert through(slabs, 1 / 0.01, 1).position_mm.tolist() == [[0, 0, pytest.approx(100)]]
    np.testing.assert_allclose(through(slabs, 0.0, 1).position_mm, [[0, 0, 100], [0, 0, 200]], atol=1e-4)


def test_a_short_magnet_bends_every_track_alike_wherever_it_starts():
    r, z = (values.ravel() for values in np.meshgrid([0, 500], [1000, 1100]))
    plane = detectors.build([("Rectangle", (0, 0, 2000), np.eye(3), (-900, -900, 900, 900))])
    direction, qop = np.array([0.1, 0, 1]) / np.hypot(0.1, 1), np.ones(301)
    position = np.linspace(0, 300, 301)[:, None] * direction
    hits = nav.Navigator(plane, nav.field_map(r, z, 0 * r, 0 * r + 2)).navigate(position, [direction] * 301, qop)
    point, tangent = slow.helix(1000 * direction / direction[2], direction, 1.0, (0, 0, 2), 100 / direction[2])
    np.testing.assert_allclose(hits.position_mm - point, np.tile(900 * tangent / tangent[2], (301, 1)), atol=0.1)


def test_material_acts_alike_whether_or_not_passive_surfaces_are_reported(shipped):
    particles = detectors.particles(0, 300, spread_mm=1, min_gev=1)
    silicon = nav.Material(jax.random.key(0), thickness_mm=0.5)
    plain, everything = (shipped.navigate(*particles, material=silicon, passive=passive) for passive in (False, True))
    scores = crossing_metrics(plain, everything)
    assert scores["missed"] == 0 and scores["error_99_percent_mm"] < 0.01
    assert crossing_metrics(plain, shipped.navigate(*particles))["error_99_percent_mm"] > 1
