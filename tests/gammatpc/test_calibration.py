"""Conformal calibration and the metrics, on made-up predictions whose right answers are known."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from gammatpc_jax import Heads, Mixture, Truth, metrics
from gammatpc_jax.reconstruction.calibration import conformal_quantile, fit_calibration
from trackjax.errors import InputError

STATED_MM = 0.1


def predictions(seed, count, true_mm):
    """Heads that all claim Gaussian errors of `STATED_MM`; `true_mm(energy, drift)` gives the real ones."""
    rng, one = np.random.default_rng(seed), np.ones(count)
    energy_keV, drift_mm = rng.uniform(100, 900, count), rng.uniform(10, 190, count)
    head_mm, up = np.column_stack([one, one, drift_mm]), np.tile([0.0, 0, 1], (count, 1))
    covariance_mm2 = np.tile(STATED_MM**2 * np.eye(3), (count, 1, 1, 1))
    heads = Heads(
        np.arange(count),
        head_mm,
        *(np.full((count, 3), STATED_MM * sigmas) for sigmas in (1, 1.95996)),
        *(one * STATED_MM * stats.chi(3).ppf(level) for level in (0.68, 0.95)),
        up,
        *(one * 10, one * 20, energy_keV, np.full(count, "ok")),
        Mixture(one[:, None], head_mm[:, None], covariance_mm2, up[:, None], one[:, None]),
    )
    off_mm = rng.normal(size=(count, 3)) * (one * true_mm(energy_keV, drift_mm))[:, None]
    groups = np.where(energy_keV < 500, 300, 700), np.where(drift_mm < 100, 50, 150)
    return heads, Truth(*groups, head_mm + off_mm, up + 0.4 * rng.normal(size=(count, 3)))


def test_the_conformal_bound_holds_exactly_as_often_as_its_rank_says():
    scores = np.random.default_rng(0).exponential(size=(31, 100_000))
    assert np.mean(scores[-1] <= conformal_quantile(scores[:-1], 0.9)) == pytest.approx(28 / 31, abs=0.003)


def test_too_few_points_for_the_level_are_an_error():
    assert conformal_quantile(np.arange(19.0), 0.95) == 18
    with pytest.raises(InputError, match="18 calibration events cannot bound a 95% region, which takes at least 19"):
        conformal_quantile(np.arange(18.0), 0.95)
    with pytest.raises(InputError, match="in one of 4 bins"):
        fit_calibration(*predictions(0, 60, lambda *_: 0.1), energy_bins=2, drift_bins=2)


def test_calibration_restores_coverage_at_every_energy_and_drift():
    def true_mm(energy_keV, drift_mm):
        return np.where(energy_keV < 500, 0.05, 0.2) * np.where(drift_mm < 100, 1, 2)

    calibration = fit_calibration(*predictions(0, 40_000, true_mm), energy_bins=2, drift_bins=2)
    heads, truth = predictions(1, 20_000, true_mm)
    calibrated = calibration.apply(dataclasses.replace(heads, mixture=None))
    np.testing.assert_array_equal(heads.cone68_deg, 10)
    np.testing.assert_array_equal(calibrated.head_mm, heads.head_mm)
    for group in metrics(calibrated, truth)["groups"]:
        for name in ("radius68", "radius95", "cone68", "cone95", "interval95"):
            assert group[f"{name}_coverage"] == pytest.approx(int(name[-2:]) / 100, abs=0.025), name


def test_the_metrics_of_gaussian_errors_have_their_closed_forms():
    count, true_mm = 4000, 0.2
    result = metrics(*predictions(0, count, lambda *_: true_mm))
    scores, distance = result["overall"], stats.chi(3, scale=true_mm)
    halves = stats.norm.ppf(0.5 + np.array(result["calibration_levels"]) / 2) * STATED_MM / true_mm
    expected = {
        "mean_head_error_mm": distance.mean(),
        "rms_head_error_mm": np.sqrt(3) * true_mm,
        "median_head_error_mm": distance.median(),
        "radius95_coverage": distance.cdf(STATED_MM * stats.chi(3).ppf(0.95)),
        "interval95_coverage": 2 * stats.norm.cdf(0.98) - 1,
        "mpiw_mm": 2 * 1.95996 * STATED_MM,
        "mpiw_at_95_coverage_mm": 2 * 1.95996 * true_mm,
        "head_nll": 3 * np.log(np.sqrt(2 * np.pi) * STATED_MM) + 1.5 * (true_mm / STATED_MM) ** 2,
        "calibration_curve": 2 * stats.norm.cdf(halves) - 1,
    }
    for name, value in expected.items():
        assert np.all(np.abs(scores[name] - value) < 3.5 * np.array(scores["errors"][name]) + 1e-9), name
    assert scores["errors"]["mean_head_error_mm"] == pytest.approx(distance.std() / np.sqrt(count), rel=0.2)
