import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from gammatpc_jax import simulate_tracks
from gammatpc_jax.transport import argon, simulation, stepping
from gammatpc_jax.transport.shapes import shape_statistics
from trackjax import ragged
from trackjax.errors import InputError

TOLERANCES = {
    "path_mm": 0.02,
    "end_to_end_mm": 0.03,
    "centroid_distance_mm": 0.03,
    "gyration_median_mm": 0.03,
    "projected_depth_mm": 0.04,
    "n_delta_10keV": 0.15,
    "photon_fraction": 0.15,
}
PER_MM = 1.396 * 100  # From MeV cm^2/g to keV/mm.


@pytest.mark.parametrize("energy_keV", [50, 300, 500, 750, 1000])
def test_track_shapes_match_geant4(reference, energy_keV):
    geant4 = json.loads((reference / "argon/geant4_summary.json").read_text())["energies_keV"][str(energy_keV)]
    ours = shape_statistics(simulate_tracks(jax.random.key(energy_keV), np.full(60_000, energy_keV)))
    for name, tolerance in TOLERANCES.items():
        value, error = geant4[name]
        assert ours[name] == pytest.approx(value, abs=tolerance * value + error), name


# Geant4 11.4.2 with Penelope physics, 4,000 to 8,000 tracks: path, end to end, centroid distance, gyration and depth.
OTHER_ENERGIES = {
    20: (0.0095, 0.004525, 0.003481, 0.001563, 0.002326),
    30: (0.01905, 0.009129, 0.006988, 0.003173, 0.004687),
    100: (0.1488, 0.07259, 0.05492, 0.02566, 0.03936),
    150: (0.2883, 0.1433, 0.1072, 0.05114, 0.0769),
    2000: (9.356, 5.224, 3.511, 1.914, 3.386),
    3000: (14.22, 8.282, 5.445, 3.016, 5.632),
}


@pytest.mark.parametrize("energy_keV", OTHER_ENERGIES)
def test_track_shapes_match_geant4_across_the_range(energy_keV):
    ours = shape_statistics(simulate_tracks(jax.random.key(energy_keV), np.full(15_000, energy_keV)))
    for (name, tolerance), value in zip(TOLERANCES.items(), OTHER_ENERGIES[energy_keV], strict=False):
        assert ours[name] == pytest.approx(value, rel=tolerance), name


def test_stopping_powers_match_estar():
    energy_keV = jnp.array([25.0, 80.0, 400.0, 900.0])
    collision = argon.collision_stopping_keV_per_mm(energy_keV) / PER_MM
    np.testing.assert_allclose(collision, [7.61, 3.358, 1.558, 1.381], rtol=0.005)
    radiative = argon.radiative_stopping_keV_per_mm(jnp.array([25.0, 80.0, 400.0, 900.0, 2500.0])) / PER_MM
    np.testing.assert_allclose(radiative, [0.009107, 0.009821, 0.01427, 0.02502, 0.07168], rtol=0.03)


def test_delta_rays_carry_what_the_restricted_stopping_power_leaves_out():
    energy_keV = jnp.array(700.0)
    xi = argon.landau_xi_keV_per_mm(energy_keV)
    hard = integrate.quad(lambda w: xi * argon.moller_factor(energy_keV, w) / w, 10, 350, epsrel=1e-4)[0]
    soft = argon.collision_stopping_keV_per_mm(energy_keV, 10.0)
    np.testing.assert_allclose(soft + hard, argon.collision_stopping_keV_per_mm(energy_keV), rtol=1e-3)


def test_photon_attenuation_matches_xraylib():
    per_mm = argon.photon_attenuation_per_mm(jnp.array([4.0, 15.0, 60.0, 300.0, 700.0]))
    np.testing.assert_allclose(per_mm / 0.1396, [755.5, 19.38, 0.4146, 0.09701, 0.06785], rtol=0.04)


def test_a_condensed_step_deflects_as_its_single_scatters_do():
    rng, tracks, length_mm, energy_keV = np.random.default_rng(0), 20_000, 0.01, jnp.array(300.0)
    screen, strength = float(argon.screening(energy_keV)), float(argon.rutherford_per_mm(energy_keV))
    # The atomic electrons' share of the deflection, which the reference here takes as more soft nuclear scatters.
    electrons = float(argon.soft_transport_per_mm(energy_keV, jnp.array(0.0)))
    direction, remaining = np.tile([0.0, 0, 1], (tracks, 1)), rng.poisson(1.04 * strength * length_mm / screen, tracks)
    while (remaining > 0).any():
        uniform = rng.random(tracks)
        mu = screen * uniform / (1 + screen - uniform)
        mu *= (remaining > 0) & (1.04 * rng.random(tracks) < np.asarray(argon.mott_factor(energy_keV, mu)))
        across = np.cross(direction, rng.normal(size=(tracks, 3)))
        across /= np.linalg.norm(across, axis=1, keepdims=True)
        direction = (1 - 2 * mu)[:, None] * direction + 2 * np.sqrt(mu * (1 - mu))[:, None] * across
        remaining -= 1
    direction += np.sqrt(electrons * length_mm) * np.cross(direction, rng.normal(size=(tracks, 3)))
    single = direction[:, 2] / np.linalg.norm(direction, axis=1)

    draws = stepping.Draws(*rng.random((len(stepping.Draws._fields), 200_000), np.float32))
    condensed = np.asarray(stepping.scattering_cosine(energy_keV, length_mm, draws))
    assert stats.ks_2samp(single, condensed).statistic < 0.025
    assert np.mean(condensed < 0.7) == pytest.approx(np.mean(single < 0.7), rel=0.2)  # The tail, about 1% of steps.


@given(st.lists(st.floats(20, 3000), min_size=1, max_size=20), st.sampled_from([0.02, 0.07, 0.1]), st.integers(0, 99))
def test_every_track_conserves_energy(energy_keV, step_mm, seed):
    tracks = simulate_tracks(jax.random.key(seed), energy_keV, step_mm=step_mm)
    tracks.check()
    assert tracks.xyz_mm.dtype == tracks.edep_keV.dtype == np.float32
    np.testing.assert_allclose(ragged.sum_rows(tracks.offsets, tracks.edep_keV), energy_keV, rtol=1e-5)
    assert (np.linalg.norm(tracks.end_mm, axis=1) <= tracks.path_mm * 1.001).all()


def test_more_electrons_than_the_kernel_holds_lose_nothing(monkeypatch):
    monkeypatch.setattr(simulation, "_LANES", 16)
    monkeypatch.setattr(simulation, "_TRACKS_PER_CHUNK", 40)
    energy_keV = np.linspace(20, 3000, 90)
    tracks = simulate_tracks(jax.random.key(0), energy_keV)
    np.testing.assert_allclose(ragged.sum_rows(tracks.offsets, tracks.edep_keV), energy_keV, rtol=1e-5)
    from_photons_keV = ragged.sum_rows(tracks.offsets, tracks.edep_keV * tracks.from_photon)
    np.testing.assert_allclose(from_photons_keV, tracks.brems_keV + tracks.fluorescence_keV, atol=1e-2)


def test_bremsstrahlung_is_absorbed_as_far_away_as_in_geant4():
    tracks = simulate_tracks(jax.random.key(0), np.full(20_000, 1000))
    far_keV = ragged.sum_rows(tracks.offsets, tracks.edep_keV * (np.linalg.norm(tracks.xyz_mm, axis=1) > 10))
    assert np.mean(far_keV > 0) == pytest.approx(0.0504, rel=0.2)
    assert far_keV.mean() == pytest.approx(7.67, rel=0.2)


def test_a_key_decides_the_tracks_and_a_direction_is_followed():
    first, again, other = (simulate_tracks(jax.random.key(s), [1000] * 200, direction=[0, 2, 0]) for s in (1, 1, 2))
    np.testing.assert_array_equal(first.xyz_mm, again.xyz_mm)
    assert not np.array_equal(first.end_mm, other.end_mm)
    np.testing.assert_allclose(first.end_mm.mean(axis=0), [0, 1.33, 0], atol=0.25)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"energy_keV": [1.0]}, "from 20 to 3000"),
        ({"energy_keV": [np.nan]}, "nan"),
        ({"energy_keV": []}, "at least one"),
        ({"energy_keV": [50], "direction": [0, 0, 0]}, "not zero"),
        ({"energy_keV": [50], "step_mm": 1.0}, "step_mm"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        simulate_tracks(jax.random.key(0), **arguments)
