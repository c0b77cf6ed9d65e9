"""Geometry readers against ACTS' own table, and the shapes against ACTS' bounds."""

import dataclasses
import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import acts_nav_jax as nav
from acts_nav_jax.geometry.extents import extents_of
from acts_nav_jax.geometry.outlines import Patch, outlines_of, pack
from acts_nav_jax.io.geometries import write_geometry
from acts_nav_jax.vectors import Vec
from tests.acts_nav import detectors, slow
from trackjax.errors import InputError


@pytest.mark.parametrize(
    "name", ["generic_surfaces.h5", "native/generic_detectors.csv.xz", "native/generic_detector.csv.xz"]
)
def test_each_format_gives_the_shipped_modules(acts_files, name):
    geometry, shipped = nav.read_geometry(acts_files / name), nav.read_geometry()
    assert geometry.sensitive.sum() == 18_728
    assert geometry.difference_from(shipped) is None
    np.testing.assert_allclose(geometry.modules().thickness, shipped.modules().thickness, rtol=1e-6)


def test_gen3_json_has_the_same_modules_under_other_ids(acts_files):
    gen3, gen1 = nav.read_geometry(acts_files / "native/generic_gen3_tracking_geometry.json.xz"), nav.read_geometry()
    assert gen3.world == pytest.approx((2, 1050.5335, -3020, 3020))
    assert "geometry_id" in gen3.difference_from(gen1)

    def placed(geometry):
        modules = geometry.modules()
        rows = np.column_stack([modules.center, modules.rotation.reshape(-1, 9), modules.bounds])
        return rows[np.lexsort(rows[:, :3].round(2).T)]

    np.testing.assert_allclose(placed(gen3), placed(gen1), atol=1e-6)


@pytest.mark.parametrize("name", ["detectors.csv", "detector.csv", "gen3_tracking_geometry.json"])
def test_the_telescope_gives_the_hits_of_acts(acts_files, name):
    from acts_nav_jax.io.tracks import read_acts_event

    folder = acts_files / "samples/telescope"
    start, truth = read_acts_event(folder / "event000000000-hits.csv", folder / "event000000000-particles.csv")
    hits = nav.load_navigator(geometry=folder / name).navigate(*start)
    np.testing.assert_array_equal(hits.offsets, truth.offsets)
    np.testing.assert_allclose(hits.position_mm, truth.position_mm, atol=1e-3)


def test_the_shipped_table_is_what_pyacts_builds():
    pytest.importorskip("acts")
    live, shipped = nav.read_geometry("pyacts:generic"), nav.read_geometry()
    assert live.difference_from(shipped) is None
    np.testing.assert_array_equal(live.geometry_id, shipped.geometry_id)
    assert live.world == pytest.approx(shipped.world)


@pytest.mark.parametrize(
    ("shape", "name", "values"),
    [
        ("Rectangle", "RectangleBounds", (-20, -50, 70, 10)),
        ("Trapezoid", "TrapezoidBounds", (20, 60, 50, 0.7)),
        ("Disc", "RadialBounds", (20, 90, 2.2, 2.5)),
        ("Annulus", "AnnulusBounds", (30, 90, -0.4, 0.9, 1.1, 12, -7)),
        ("Cylinder", "CylinderBounds", (40, 60, 1.0, -2.8)),
    ],
)
def test_bounds_hold_the_points_that_acts_says_they_do(shape, name, values):
    acts = pytest.importorskip("acts")
    theirs = getattr(acts, name)(list(map(float, values)))
    x, y, z = np.random.default_rng(0).uniform(-100, 100, (3, 3000))
    r, phi = np.hypot(x, y), np.arctan2(y, x)
    bound = {"Disc": (r, phi), "Annulus": (r, phi), "Cylinder": (40 * phi, z)}.get(shape, (x, y))
    expected = [theirs.inside(acts.Vector2(a, b)) for a, b in zip(*bound, strict=True)]
    point = Vec(x * 40 / r, y * 40 / r, z) if shape == "Cylinder" else Vec(x, y, 0 * z)
    patch = Patch.gather(pack(outlines_of(detectors.build([(shape, (0, 0, 0), np.eye(3), values)]))), np.zeros(1, int))
    assert 100 < sum(expected) < 2900
    np.testing.assert_array_equal(np.minimum(*patch.margins_mm(patch.to_local(point - patch.origin_mm))) >= 0, expected)


@hypothesis.given(seed=st.integers(0, 10**6), axis=st.integers(0, 2))
def test_every_point_of_a_surface_lies_in_its_box(seed, axis):
    geometry, rng = detectors.jumble(seed, 8), np.random.default_rng(seed)
    boxes = extents_of(outlines_of(geometry), axis)
    for row, (shape, bounds) in enumerate(zip(geometry.shape, geometry.bounds, strict=True)):
        local = rng.uniform(-190, 190, (300, 3)) * [1, 1, shape == "Cylinder"]
        if shape == "Cylinder":
            local[:, :2] *= bounds[0] / np.hypot(*local[:, :2].T)[:, None]
        local = local[[slow.margin(shape, bounds, *point) >= 0 for point in local]]
        x, y, z = np.roll(geometry.center[row] + local @ geometry.rotation[row].T, 2 - axis, axis=1).T
        r_and_z = np.column_stack([np.hypot(x, y), z])
        assert (r_and_z >= boxes.low_mm[row] - 1e-9).all()
        assert (r_and_z <= boxes.high_mm[row] + 1e-9).all()
        assert ((np.arctan2(y, x) - boxes.first_phi[row]) % (2 * np.pi) <= boxes.phi_width[row]).all()


def test_a_detector_or_field_map_in_metres_is_refused(tmp_path):
    geometry = detectors.telescope_along_x()
    in_metres = dataclasses.replace(geometry, center=geometry.center / 1000, bounds=geometry.bounds / 1000)
    with pytest.raises(InputError, match="in metres"):
        nav.read_geometry(detectors.write_detectors_csv(tmp_path / "detectors.csv", in_metres))
    (tmp_path / "map.csv").write_text("r_mm,z_mm,br_tesla,bz_tesla\n0,-3,0,2\n0,3,0,2\n1.2,-3,0,2\n1.2,3,0,2\n")
    with pytest.raises(InputError, match="in metres"):
        nav.read_field_map(tmp_path / "map.csv")


@hypothesis.settings(max_examples=100)
@hypothesis.given(place=st.floats(0, 1), cut=st.integers(0, 40), junk=st.text(',;"-.e019\n\r x', max_size=3))
def test_a_damaged_csv_gives_a_sound_geometry_or_a_message(tmp_path_factory, place, cut, junk):
    path = detectors.write_detectors_csv(tmp_path_factory.mktemp("damaged") / "detectors.csv", detectors.jumble(1, 5))
    text = path.read_text()
    path.write_text(text[: int(place * len(text))] + junk + text[int(place * len(text)) + cut :])
    try:
        geometry = nav.read_geometry(path)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert 0 < len(geometry) <= 5 and np.isfinite(outlines_of(geometry).origin_mm).all()


@hypothesis.settings(max_examples=5)
@hypothesis.given(seed=st.integers(0, 10**6))
def test_any_geometry_survives_a_csv_and_our_table(tmp_path_factory, seed):
    geometry, folder = detectors.jumble(seed, 20), tmp_path_factory.mktemp("geometry")
    write_geometry(folder / "table.h5", nav.read_geometry(detectors.write_detectors_csv(folder / "d.csv.gz", geometry)))
    assert geometry.geometry_id.min() > 2**63
    for name, values in nav.read_geometry(folder / "table.h5").arrays().items():
        np.testing.assert_array_equal(values, geometry.arrays()[name])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bounds_type": [6, 4]}, "has Ellipse bounds, which are not supported"),
        (
            {"bounds_type": [6, 1], "bound_param0": [-5, 5], "bound_param1": [-5, 5], "bound_param4": [0, 0.2]},
            "bevelled",
        ),
        ({"geometry_id": [504403295704449000, 504403295704450000]}, "spreadsheets round"),
        ({"geometry_id": [256, 256]}, "appears twice"),
        ({"rot_xu": [1, 2]}, "not orthonormal"),
        ({"bound_param2": [5, -9]}, "enclose nothing"),
        ({"geometry_id": [1, 2], "module_id": [0, 0]}, "no sensitive surface"),
    ],
)
def test_a_bad_csv_is_refused_with_its_cause(tmp_path, changes, message):
    geometry = detectors.build([("Rectangle", (0, 0, z), np.eye(3), (-5, -5, 5, 5)) for z in (1, 2)])
    with pytest.raises(InputError, match=message):
        nav.read_geometry(detectors.write_detectors_csv(tmp_path / "detectors.csv", geometry, **changes))


def test_bad_json_is_refused_with_its_cause(tmp_path):
    straw = {
        "geo_id": {"volume": 1, "sensitive": 1},
        "bounds": {"type": "LineBounds", "values": [2, 100]},
        "transform": {"rotation": None, "translation": None},
    }
    for text, message in (
        (json.dumps({"entries": [{"value": straw}]}), "has Line bounds"),
        (json.dumps({"entries": [{"value": {"geo_id": 5}}]}), "lacks 'bounds'"),
        ('{"entries": [', "not ACTS' surface or geometry JSON"),
    ):
        (tmp_path / "detector.csv").write_text(text)
        with pytest.raises(InputError, match=message):
            nav.read_geometry(tmp_path / "detector.csv")
