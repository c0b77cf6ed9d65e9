"""Site finding, measurement, pointing and the image."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy import special, stats

import gammatpc_jax as lib
from gammatpc_jax.cli import main
from gammatpc_jax.telescope import calorimetry, directions, pixels, pointing, widths
from gammatpc_jax.telescope.error_tables import fit_errors
from trackjax import ragged, tables

KEY = jax.random.key(41)
MASS_KEV = 510.99895


@pytest.fixture(scope="module")
def model():
    return lib.load_model()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def true_cones(sources, photons, *, sigma_mm=0.3, cone68_deg=180.0):
    """Of contained photons in their true order, with Gaussian errors."""
    seen, rng = lib.simulate_photons(KEY, sources, photons), np.random.default_rng(5)
    seen = seen.select(np.flatnonzero(seen.escaped_keV == 0))
    cones_deg = np.full(len(seen.energy_keV), cone68_deg)
    sites = lib.Sites(
        seen.offsets,
        np.arange(len(seen)),
        rng.normal(seen.xyz_mm, sigma_mm),
        rng.normal(seen.energy_keV, 0.01 * np.sqrt(1000 * seen.energy_keV)),
        sigma_mm=np.full(seen.xyz_mm.shape, sigma_mm),
        direction=directions.scattered(rng, seen.direction, cones_deg),
        cone68_deg=cones_deg,
    )
    total_keV, ones = ragged.sum_rows(sites.offsets, sites.energy_keV), np.ones(len(seen))
    order = pixels.true_deposits(seen).rank
    return lib.cones_of(sites, lib.Ordering(order, total_keV, np.sqrt(total_keV / 10), ones, 0 * ones, ones))


def test_the_error_formulas_give_the_scatter_of_a_monte_carlo():
    rng, count = np.random.default_rng(0), 40_000
    first_mm, second_mm, sigma_mm = np.array([[30.0, 10, 50], [0, 0, 0], [0.2, 0.5, 0.1]])
    axes = unit(rng.normal(first_mm, sigma_mm, (count, 3)) - rng.normal(second_mm, 2 * sigma_mm, (count, 3)))
    expected_deg = pointing.position_error_deg(first_mm, second_mm, sigma_mm, 2 * sigma_mm)
    assert np.sqrt(np.mean(pointing.angle_deg(axes @ unit(first_mm)) ** 2)) == pytest.approx(expected_deg, rel=0.02)
    electron_keV, photon_keV = rng.normal(400, 6, count), rng.normal(600, 4, count)
    angles_deg = np.degrees(np.arccos(1 - MASS_KEV / photon_keV + MASS_KEV / (photon_keV + electron_keV)))
    assert angles_deg.std() == pytest.approx(pointing.energy_error_deg(400.0, 600.0, 6.0, 4.0), rel=0.02)


def test_a_free_electrons_scatter_points_at_its_source():
    to_source, angle = unit(np.array([1.0, 2, 2])), 0.9
    onward = -np.cos(angle) * to_source + np.sin(angle) * unit(np.cross(to_source, [0, 0, 1]))
    after_keV = 800 / (1 + 800 / MASS_KEV * (1 - np.cos(angle)))
    electron = unit(-800 * to_source - after_keV * onward)
    turned = (
        np.cos(0.5) * electron
        + np.sin(0.5) * np.cross(onward, electron)
        + (1 - np.cos(0.5)) * onward * (onward @ electron)
    )
    sites = lib.Sites(
        np.array([0, 2, 4]),
        np.arange(2),
        np.array([70 * onward, 0 * onward] * 2),
        np.array([after_keV, 800 - after_keV] * 2),
        direction=np.array([onward, electron, onward, turned]),
        cone68_deg=np.full(4, 10.0),
    )
    cones = lib.cones_of(sites, lib.Ordering(np.array([1, 0, 1, 0]), np.full(2, 800.0), *np.ones((4, 2))))
    np.testing.assert_allclose(cones.arm_deg(to_source), 0, atol=1e-6)
    np.testing.assert_allclose(np.abs(cones.scatter_plane_deviation_deg(to_source)), [0, np.degrees(0.5)], atol=1e-6)


def test_fits_recover_known_widths_with_honest_errors():
    rng = np.random.default_rng(1)
    fits = [widths.lorentz_fit(0.3 + 1.2 * rng.standard_cauchy(5000)) for _ in range(60)]
    assert np.mean([fit.fwhm_deg for fit in fits]) == pytest.approx(2.4, rel=0.015)
    assert np.std([fit.fwhm_deg for fit in fits]) == pytest.approx(fits[0].fwhm_error_deg, rel=0.3)
    voigt = widths.voigt_fit(0.5 * rng.standard_cauchy(200_000) + rng.normal(0, 1.0, 200_000))
    assert special.voigt_profile(voigt.fwhm_deg / 2, 1.0, 0.5) == pytest.approx(
        special.voigt_profile(0, 1.0, 0.5) / 2, rel=0.02
    )
    assert np.isnan(widths.lorentz_fit(np.zeros(5)).fwhm_deg)


def test_the_image_finds_and_parts_two_sources_five_degrees_apart():
    sources = [lib.Source(1000, 33.0, -117.0), lib.Source(1000, 38.0, -117.0)]
    cones = true_cones(sources, 5000)
    image = lib.sky_image(cones)
    assert image.events.sum() == pytest.approx(len(cones.event), rel=1e-3)
    assert image.area_deg2.sum() == pytest.approx(41_253, rel=2e-3)
    np.testing.assert_allclose(sorted(peak[:2] for peak in image.peaks()), [[33, -117], [38, -117]], atol=0.6)


def test_directions_narrow_cones_to_arcs():
    source = lib.Source(1000, 100.0, 20.0)
    cones = true_cones(source, 100, cone68_deg=10.0)

    def share_near_the_source(cone, use_directions):
        image = lib.sky_image(cones.take([cone]), iterations=1, use_directions=use_directions)
        return image.events[image.direction @ source.to_source > np.cos(0.4)].sum()

    assert np.mean([share_near_the_source(cone, True) - share_near_the_source(cone, False) for cone in range(8)]) > 0.3


@pytest.mark.parametrize(("cells", "least", "most"), [([0, 1, 2], 0.003, 0.02), ([0, 0, 0], 0.02, 0.09)])
def test_energies_have_the_errors_that_they_state(cells, least, most):
    true_keV, cell = np.tile([400.0, 300.0, 40.0], 5000), np.add.outer(3 * np.arange(5000), cells).ravel()
    arguments = true_keV, cell, true_keV > 0, lib.Detector(), lib.Calorimeter()
    energy_keV, sigma_keV, _ = calorimetry.measure_energies(np.random.default_rng(2), *arguments)
    pulls = ((energy_keV - true_keV) / sigma_keV).reshape(-1, 3)
    np.testing.assert_allclose(pulls.std(axis=0), 1, atol=0.05)
    np.testing.assert_allclose(pulls.mean(axis=0), 0, atol=0.15)
    assert least < energy_keV[::3].std() / 400 < most
    assert energy_keV.reshape(-1, 3).sum(axis=1).std() / 740 < 0.012


def test_the_wires_find_what_the_pixels_miss_and_merge_what_is_near():
    xyz_mm = np.array([[0, 0, 50.0], [3, 0, 50], [203, 41, 90], [-400, 0, 20]])
    deposits = calorimetry.Deposits(np.zeros(4, int), xyz_mm, np.array([500, 20, 25, 1.0]), np.array([1, 0, 2, 3]))
    seen = calorimetry.Spots(np.zeros(1, int), xyz_mm[:1], np.ones((1, 3)), np.zeros((1, 3)), np.ones(1))
    setting = {"volume": lib.Volume(), "detector": lib.Detector(), "calorimeter": lib.Calorimeter()}
    sites, rank = calorimetry.gather_sites(np.random.default_rng(3), deposits, seen, photons=2, **setting)
    assert sites.offsets.tolist() == [0, 2, 2] and rank.tolist() == [0, 2]
    np.testing.assert_allclose(sites.energy_keV, [520, 25], atol=12)
    assert sites.xyz_mm[1, :2].tolist() == [205, 45]


def test_a_table_recovers_the_errors_that_made_it():
    rng, count = np.random.default_rng(4), 8000
    truth = lib.Truth(
        np.tile([100.0, 900], count // 2),
        np.repeat([10.0, 90], count // 2),
        np.zeros((count, 3)),
        np.tile([0, 0, 1.0], (count, 1)),
    )
    sigma_mm = rng.lognormal(np.log(truth.energy_keV / 5000), 0.5)[:, None] * np.ones(3)
    fields = dict.fromkeys([field.name for field in dataclasses.fields(lib.Heads)][:11], np.full(count, 30.0))
    fields |= {"event": np.arange(count), "sigma_mm": sigma_mm, "direction": truth.direction}
    heads = lib.Heads(**fields | {"head_mm": sigma_mm * rng.standard_t(4, (count, 3))})
    heads = heads.select(np.flatnonzero((truth.energy_keV > 500) | (rng.random(count) < 0.4)))
    errors = fit_errors(heads, truth, uncertainty_aware=True).at(np.array([100.0, 900]), np.array([10.0, 50]))
    np.testing.assert_allclose(errors.seen, [0.4, 1], atol=0.03)
    np.testing.assert_allclose(np.exp(errors.log_scale), [0.02, 0.18], rtol=0.06)
    np.testing.assert_allclose(errors.width_mm, stats.t.ppf(0.8415, 4), rtol=0.12)
    np.testing.assert_allclose(1 / errors.inverse_degrees, 4, rtol=0.3)
    assert not fit_errors(heads, truth, uncertainty_aware=False).errors.log_scale_sigma.any()


def photon_voxels(energies_keV, places_mm, photons, drift_mm):
    """Reads each site out alone, in its own window of noise, and moves it to its place. Returns the heads too."""
    energy_keV = np.tile(energies_keV, photons)
    tracks = pixels.electron_tracks(
        KEY, energy_keV, unit(np.random.default_rng(6).normal(size=(len(energy_keV), 3))), 0.07
    )
    voxels, shift_mm = lib.read_out(KEY, tracks, drift_mm), np.tile(places_mm, (photons, 1))
    xyz_mm = voxels.xyz_mm + shift_mm[ragged.owners(voxels.offsets)]
    joined = lib.Voxels(voxels.offsets[:: len(energies_keV)], xyz_mm, voxels.charge_e, np.arange(photons))
    return joined, (voxels.truth.head_mm + shift_mm).reshape(photons, -1, 3)


def test_split_finds_each_site_with_honest_errors_and_no_noise(model):
    voxels, truth_mm = photon_voxels([500.0, 120, 24], [[0, 0, 0], [60, 5, 0], [-900, 1500, 0]], 400, 18.0)
    heads = model.predict(voxels, split=True, mixture=False)
    off_mm = heads.head_mm[:, None] - truth_mm[heads.event]
    near = np.linalg.norm(off_mm, axis=2) < 2
    assert (~near.any(axis=1)).sum() < 0.06 * len(voxels)  # Bremsstrahlung is most of it.
    for site, energy_keV in enumerate([500, 120, 24]):
        own = near[:, site]
        assert 0.9 * len(voxels) < own.sum() < 1.02 * len(voxels)
        assert 0.6 < (np.abs(off_mm[own, site]) < heads.sigma_mm[own]).mean() < 0.8
        assert 0.55 < (np.abs(heads.energy_keV[own] - energy_keV) < heads.sigma_keV[own]).mean() < 0.93
    assert (heads.status[near[:, 2]] == "centroid").mean() > 0.8


def test_a_bright_track_at_the_anode_is_a_site_with_an_error_of_its_own_length(model):
    voxels, truth_mm = photon_voxels([600.0], [[0, 0, 0]], 200, 1.5)
    heads = model.predict(voxels, split=True)
    heads = heads.select(np.unique(heads.event, return_index=True)[1])
    assert heads.has_signal.all() and (heads.status == "centroid").any() and np.median(heads.radius68_mm) < 1.2
    assert (np.linalg.norm(heads.head_mm - truth_mm[:, 0], axis=1) < heads.radius95_mm).mean() > 0.8
    assert (model.predict(voxels).status == "drift_out_of_range").mean() > 0.95


def test_photons_that_pass_through_have_no_sites(model):
    photons = lib.simulate_photons(KEY, lib.Source(1000, 0, 0), 200)
    passed = photons.select(np.flatnonzero(np.diff(photons.offsets) == 0))
    assert lib.measure_sites(KEY, passed, model).sites.offsets.tolist() == [0] * (len(passed) + 1) != [0]


def test_split_rows_go_to_sequence_as_they_are(tmp_path):
    voxels, _ = photon_voxels([400.0, 250, 150], [[0, 0, 0], [60, 5, 0], [60, 90, 0]], 20, 40.0)
    lone = lib.Voxels(
        np.append(voxels.offsets, len(voxels.charge_e) + 1),
        np.vstack([voxels.xyz_mm, [0.25, 0.25, 40.25]]),
        np.append(voxels.charge_e, 95),
        np.arange(21),
    )
    lib.write_voxels(tmp_path / "voxels.csv", lone)
    assert main(["predict", str(tmp_path / "voxels.csv"), "--split", f"--out={tmp_path / 'sites.csv'}"]) == 0
    assert main(["sequence", str(tmp_path / "sites.csv"), f"--out={tmp_path / 'ordered.csv'}"]) == 0
    table = tables.read_table(tmp_path / "ordered.csv", {"event": int, "order": float, "status": str})
    assert (table["order"] == 2).sum() == 20
    assert (table["event"][-1], table["order"][-1], table["status"][-1]) == (20, -1, "empty")


def test_the_verb_finds_its_source_and_the_two_measurements_agree(tmp_path, capsys):
    settings = {"sources": "((662, 30, 140),)", "photons": 5000, "table_tracks": 60, "measurements": "('full', 'fast')"}
    words = ["telescope", f"--workdir={tmp_path}", *(f"--config.telescope.{n}={v}" for n, v in settings.items())]
    assert main([*words, "--config.telescope.image.most_cones=500"]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    (peak,) = metrics["peaks"]
    np.testing.assert_allclose([peak["zenith_deg"], peak["azimuth_deg"]], [30, 140], atol=1)
    full, fast = (metrics["measurements"][name]["ordered"] for name in ("full", "fast"))
    assert full["lorentz_fwhm_deg"] == pytest.approx(fast["lorentz_fwhm_deg"], abs=4 * fast["lorentz_fwhm_error_deg"])
    assert full["efficiency"] == pytest.approx(fast["efficiency"], rel=0.05)
    shadow_cm2 = 200 * (200 * np.cos(np.pi / 6) + 35 * 0.5 * (np.cos(np.radians(40)) + np.sin(np.radians(40))))
    assert full["effective_area_cm2"] == pytest.approx(full["efficiency"] * shadow_cm2)
    assert (tmp_path / "report.html").read_text().count("<img") == 3
    assert len(lib.read_megalib(tmp_path / "events.tra.gz").sites) > full["events"]
    assert main(words) == 1 and "most_cones" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("telescope.sources=((50, 0, 0),)", "from 100 to 3000 keV"),
        ("telescope.sources=((500, 0),)", "(keV, zenith, azimuth)"),
        ("telescope.measurements=('slow',)", "full, fast, exact"),
        ("telescope.volume.cell_drift_mm=350", "knows drifts up to 220 mm"),
        ("telescope.calorimeter.light_collection=0", "light_collection"),
        ("detector.pitch_mm=0.3", "another detector: pitch_mm"),
    ],
)
def test_bad_settings_are_named_before_any_work(tmp_path, capsys, flag, message):
    assert main(["telescope", f"--workdir={tmp_path / 'run'}", f"--config.{flag}"]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
