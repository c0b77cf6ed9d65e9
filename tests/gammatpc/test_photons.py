import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

from experiments.geant4_photons import read_geant4, simulate_like_geant4, statistics
from gammatpc_jax.telescope import scattering
from gammatpc_jax.telescope.cross_sections import attenuation_per_mm, photon_data
from gammatpc_jax.telescope.photons import COMPTON, PAIR, PHOTO, Source, follow_photons, simulate_photons
from gammatpc_jax.telescope.volume import Volume
from gammatpc_jax.transport import argon
from trackjax import ragged
from trackjax.errors import InputError

KEY = jax.random.key(0)
MASS_KEV = 510.999
ENDLESS = Volume(width_mm=40_000.0, height_mm=40_000.0)
CYLINDER = Volume("cylinder", width_mm=600.0, height_mm=400.0)


def from_the_origin(energy_keV, count=100_000):
    return follow_photons(KEY, np.zeros((count, 3)), [0, 0, 1], energy_keV, ENDLESS)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def klein_nishina(energy_keV, cosine):
    """In barns per unit of cosine, on 18 free electrons."""
    kept = 1 / (1 + energy_keV / MASS_KEV * (1 - cosine))
    return 18 * np.pi * 0.0794079 * kept**2 * (kept + 1 / kept - 1 + cosine**2)


def test_attenuation_matches_closed_forms_and_the_electrons_photons():
    energy_keV, cosine = np.array([700.0, 1500.0, 3000.0]), np.linspace(-1, 1, 2001)
    free_per_mm = np.trapezoid(klein_nishina(energy_keV[:, None], cosine), cosine) * 2.1045e-3
    np.testing.assert_allclose(jax.jit(attenuation_per_mm)(energy_keV).compton, free_per_mm, rtol=0.005)
    soft_keV = np.array([2.0, 5.0, 10.0, 20.0])  # Where that function is xraylib's photoabsorption, nearly alone.
    rates = attenuation_per_mm(soft_keV)
    np.testing.assert_allclose(rates.depositing, argon.photon_attenuation_per_mm(soft_keV), rtol=0.01)


def test_pair_production_rises_from_its_threshold_as_a_cube():
    none, also_none, low, high = attenuation_per_mm(np.array([500.0, 1021.99, 1022 + 45.25, 1022 + 92.5])).pair
    assert none == also_none == 0
    assert high / low == pytest.approx((92.5 / 45.25) ** 3, rel=0.15)


def test_attenuation_is_finite_at_any_energy():
    assert np.isfinite(attenuation_per_mm(np.array([[-5.0, 0.0], [1e-3, 1e9]])).total).all()


@pytest.mark.parametrize("energy_keV", [662.0, 3000.0])
def test_compton_angles_follow_klein_and_nishina(energy_keV):
    uniform, dither = np.random.default_rng(0).random((2, 200_000), np.float32)
    versine = jax.jit(scattering.sample_versine)(COMPTON, np.full_like(uniform, energy_keV), uniform, dither)
    cosine = np.linspace(-1, 1, 4001)
    below = np.cumsum(klein_nishina(energy_keV, cosine))
    assert stats.kstest(1 - np.asarray(versine), lambda c: np.interp(c, cosine, below / below[-1])).statistic < 0.005


def test_doppler_shifts_give_back_the_compton_profile():
    before_keV, versine = 1000.0, 1.0
    uniform = (np.arange(200_000, dtype=np.float32) + 0.5) / 200_000
    after_keV = jax.jit(scattering.compton_keV)(np.full_like(uniform, before_keV), versine, uniform).__array__(float)
    transfer_keV = np.sqrt(before_keV**2 + after_keV**2 - 2 * before_keV * after_keV * (1 - versine))
    momentum_au = 137.036 * (before_keV * after_keV * versine / MASS_KEV - (before_keV - after_keV)) / transfer_keV
    edges_au = np.array([0, 0.25, 0.5, 1, 2, 4, 8, 16])
    data, fine_au = photon_data(), np.linspace(0, 16, 6401)
    profile = np.interp(fine_au, data["momentum_au"], data["compton_profile"].sum(axis=0))
    assert profile[0] == pytest.approx(5.06, abs=0.02)  # Biggs, Mendelsohn and Mann's J(0).
    expected = np.histogram(fine_au + 1e-6, edges_au, weights=profile)[0] * 0.0025 / 18
    for sign in (1, -1):
        np.testing.assert_allclose(np.histogram(sign * momentum_au, edges_au)[0] / 200_000, expected, rtol=0.015)


@pytest.mark.parametrize("energy_keV", [100.0, 1000.0, 3000.0])
def test_first_sites_follow_the_cross_sections(energy_keV):
    photons, rates = from_the_origin(energy_keV), attenuation_per_mm(energy_keV)
    first = photons.offsets[:-1]
    shares = np.bincount(photons.process[first], minlength=3)[[COMPTON, PHOTO, PAIR]] / len(photons)
    np.testing.assert_allclose(shares, np.array(rates[:3]) / rates.depositing, atol=0.005)
    straight = ~photons.xyz_mm[first, :2].any(axis=1)  # The rest had a Rayleigh scatter on the way.
    assert 1 - straight.mean() == pytest.approx(
        float(rates.rayleigh / rates.total), rel=0.3 if energy_keV > 100 else 0.03
    )
    assert stats.kstest(photons.xyz_mm[first[straight], 2] * float(rates.total), "expon").statistic < 0.006
    assert not photons.escaped_keV.any()


def test_a_recoil_balances_the_photons_momentum_at_an_even_azimuth():
    photons = from_the_origin(1000.0)
    first = photons.offsets[:-1][np.diff(photons.offsets) > 1]
    scattered = unit(photons.xyz_mm[first + 1] - photons.xyz_mm[first])
    lost = [0, 0, 1000] - (1000 - photons.energy_keV[first, None]) * scattered
    assert np.quantile(np.linalg.norm(unit(lost) - photons.direction[first], axis=1), 0.9) < 1e-3
    counts = np.histogram(np.arctan2(*photons.direction[first, :2].T), 360, (-np.pi, np.pi))[0]
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_pair_leaves_two_photons_back_to_back_and_sites_stay_in_time_order():
    photons = from_the_origin(3000.0)
    pairs = photons.select(np.flatnonzero(photons.process[photons.offsets[:-1]] == PAIR))
    first = pairs.offsets[:-1]
    np.testing.assert_allclose(pairs.energy_keV[first], 3000 - 2 * MASS_KEV, atol=0.01)
    assert (ragged.sum_rows(pairs.offsets, pairs.process == PHOTO) == 2).all()
    one, two = pairs.xyz_mm[[first + 1, first + 2]] - pairs.xyz_mm[first]
    opposite = np.linalg.norm(unit(one) + unit(two), axis=1) < 1e-3
    assert opposite.mean() > 0.3
    assert (np.linalg.norm(one, axis=1) <= np.linalg.norm(two, axis=1) + 1e-3)[opposite].all()
    # The sooner of two flights is half as long as one.
    assert np.linalg.norm(one, axis=1).mean() * attenuation_per_mm(MASS_KEV).depositing == pytest.approx(0.5, rel=0.04)
    np.testing.assert_allclose((unit(one) ** 2).mean(axis=0), 1 / 3, atol=0.015)


@pytest.mark.parametrize("volume", [Volume(), CYLINDER], ids=lambda volume: volume.shape)
def test_energy_is_conserved_and_sites_lie_inside(volume):
    sources = [Source(100.0, 0.0, 0.0), Source(3000.0, 120.0, 200.0), Source(1030.0, 90.0, 45.0)]
    photons = simulate_photons(KEY, sources, 150_000, volume)  # More than one chunk.
    total_keV = ragged.sum_rows(photons.offsets, photons.energy_keV) + photons.escaped_keV
    np.testing.assert_allclose(total_keV, np.array([100, 3000, 1030])[photons.source], rtol=1e-6)
    np.testing.assert_allclose(total_keV, photons.incident_keV, rtol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(photons.direction, axis=1), 1, atol=1e-5)
    assert volume.contains(photons.xyz_mm, margin_mm=1e-3).all() and (photons.energy_keV > 0).all()
    assert (photons.process[photons.offsets[1:][photons.escaped_keV == 0] - 1] == PHOTO).all()


@pytest.mark.parametrize("shape", ["slab", "cylinder"])
@pytest.mark.parametrize("zenith_deg", [0.0, 64.0, 90.0, 150.0])
def test_a_thin_targets_effective_area_is_its_volume_times_the_attenuation(shape, zenith_deg):
    volume, source = Volume(shape, width_mm=12.0, height_mm=6.0), Source(3000.0, zenith_deg, 200.0)
    photons = simulate_photons(KEY, source, 300_000, volume)
    hit = np.diff(photons.offsets) > 0
    size_mm3 = 12 * 12 * 6 * (np.pi / 4 if shape == "cylinder" else 1)
    expected_mm2 = size_mm3 * float(attenuation_per_mm(3000.0).depositing) * 0.982  # Less its own shade.
    assert volume.projected_area_mm2(source.to_source) * hit.mean() == pytest.approx(expected_mm2, rel=0.035)
    first_mm = photons.xyz_mm[photons.offsets[:-1][hit]]
    side_mm = 3 if shape == "cylinder" else 12**0.5
    np.testing.assert_allclose(first_mm.std(axis=0), [side_mm, side_mm, 3**0.5], rtol=0.025)
    assert np.abs(first_mm.mean(axis=0)).max() < 0.15


def test_sources_share_the_photons_by_flux_times_area():
    photons = simulate_photons(KEY, [Source(500.0, 0.0, 0.0), Source(500.0, 90.0, 0.0, weight=2.0)], 40_000)
    assert photons.source.mean() == pytest.approx(2 * 350 / (2 * 350 + 2000), abs=0.007)


def test_the_key_decides_the_result():
    one, same, other = (simulate_photons(jax.random.key(seed), Source(800.0, 30.0, 0.0), 50) for seed in (1, 1, 2))
    np.testing.assert_equal(dataclasses.asdict(one), dataclasses.asdict(same))
    assert one.energy_keV[0] != other.energy_keV[0]


def test_a_photon_that_leaves_at_once_has_no_sites():
    photons = follow_photons(KEY, [[0, 0, 175]], [0, 0, 1], 500.0)
    assert photons.offsets.tolist() == [0, 0] and photons.xyz_mm.shape == (0, 3) and photons.escaped_keV == [500]


def test_cells_and_drift():
    volume = Volume(width_mm=500.0, height_mm=400.0, cell_width_mm=200.0, cell_drift_mm=150.0)
    xyz_mm = np.array([[0, 0, 200], [-250, -250, 51], [101, -99, 49], [250, 250, -200], [-900, 0, 201]])
    np.testing.assert_allclose(volume.drift_mm(xyz_mm), [0, 149, 1, 100, 0])
    assert volume.cell_of(xyz_mm).tolist() == [4, 0, 14, 26, 3]


def assert_close_to(theirs, energy_keV):
    ours = statistics(simulate_like_geant4(KEY, energy_keV, 150_000))
    for name, value in theirs.items():
        assert ours[name][0] == pytest.approx(value, rel=0.1 if "ARM" in name else 0.03), name


def test_agrees_with_geant4s_stored_sites(reference):
    theirs = statistics(read_geant4(reference / "argon" / "geant4_photon_sites.csv.gz", 1000.0, 30_000))
    assert theirs["ARM FWHM, degrees"][0] == pytest.approx(0.85, abs=0.01)
    assert_close_to({name: value for name, (value, _) in theirs.items()}, 1000.0)


@pytest.mark.parametrize("process", [COMPTON, PHOTO])
def test_electrons_leave_at_geant4s_angles(reference, process):
    def cosines(photons):
        later = np.flatnonzero(np.diff(ragged.owners(photons.offsets), prepend=-1) == 0)
        rows = later[photons.process[later] == process]
        steps_mm = photons.xyz_mm[rows] - photons.xyz_mm[rows - 1]
        moved = steps_mm.any(axis=1)
        return (unit(steps_mm[moved]) * photons.direction[rows[moved]]).sum(axis=1)

    theirs = read_geant4(reference / "argon" / "geant4_photon_sites.csv.gz", 1000.0, 30_000)
    assert stats.ks_2samp(cosines(simulate_like_geant4(KEY, 1000.0, 50_000)), cosines(theirs)).statistic < 0.02


@pytest.mark.parametrize(
    ("energy_keV", "figures"),
    [
        (150.0, (0, 0.7036, 3.404, 43.75, 45.98, 4.788)),
        (400.0, (0, 0.5956, 5.943, 68.05, 120.4, 1.834)),
        (3000.0, (0.08478, 0.4718, 7.612, 106.3, 1787, 0.4933)),
    ],
)
def test_agrees_with_geant4_at_other_energies(energy_keV, figures):
    """The figures are Geant4 11.4.2's, from `experiments.benchmark_photons`."""
    names = ("pair share", "contained share", "sites", "lever arm, mm", "first deposit, keV", "ARM FWHM, degrees")
    assert_close_to(dict(zip(names, figures, strict=True)), energy_keV)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate_photons(KEY, Source(99.0, 0, 0), 1), "energy_keV is 99.*100 to 3000"),
        (lambda: simulate_photons(KEY, Source(3001.0, 0, 0), 1), "energy_keV is 3001"),
        (lambda: simulate_photons(KEY, Source(500.0, 181, 0), 1), "zenith_deg"),
        (lambda: simulate_photons(KEY, Source(500.0, 0, np.nan), 1), "azimuth_deg"),
        (lambda: simulate_photons(KEY, Source(500.0, 0, 0, weight=0), 1), "weight"),
        (lambda: simulate_photons(KEY, [], 1), "no sources"),
        (lambda: simulate_photons(KEY, Source(500.0, 0, 0), 0), "number of photons"),
        (lambda: simulate_photons(KEY, Source(500.0, 0, 0), 1, Volume("ball")), "slab or cylinder"),
        (lambda: Volume(cell_drift_mm=0).check(), "cell_drift_mm"),
        (lambda: Volume(height_mm=np.nan).check(), "height_mm"),
        (lambda: follow_photons(KEY, [[290, 290, 0]], [0, 0, 1], 500, CYLINDER), "photon 0 starts.*outside"),
        (lambda: follow_photons(KEY, [[np.nan, 0, 0]], [0, 0, 1], 500), "outside"),
        (lambda: follow_photons(KEY, [0, 0, 0], [0, 0, 1], 500), "start_mm must have shape"),
        (lambda: follow_photons(KEY, [[0, 0, 0]], [0, 0, 0], 500), "direction"),
        (lambda: follow_photons(KEY, [[0, 0, 0]], [0, 0, 1], [500, 600]), "energy_keV must"),
        (lambda: follow_photons(KEY, [[0, 0, 0]], [0, 0, 1], np.nan), "energy_keV is nan"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
