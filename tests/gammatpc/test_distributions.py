import jax
import numpy as np
import pytest
from scipy import optimize, stats

from gammatpc_jax import Mixture
from gammatpc_jax.reconstruction import distributions


def random_mixture(seed, components=5):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(components, 3, 3)) * rng.uniform(0.05, 0.4, (components, 1, 1))
    direction = rng.normal(size=(components, 3)) + np.array([0, 0, seed % 3])
    return Mixture(
        weight=rng.dirichlet(np.ones(components)),
        mean_mm=rng.normal(size=(components, 3)) * rng.choice([0.2, 2.0]),
        covariance_mm2=factor @ factor.mT + 0.01 * np.eye(3),
        mean_direction=direction / np.linalg.norm(direction, axis=1, keepdims=True),
        concentration=np.exp(rng.uniform(-2, 5, components)),
    )


def sample(mixture, count=60_000):
    rng = np.random.default_rng(0)
    parts = list(zip(rng.multinomial(count, mixture.weight), *jax.tree.leaves(mixture)[1:], strict=True))
    heads = [rng.multivariate_normal(mean, covariance, n) for n, mean, covariance, _, _ in parts]
    directions = [stats.vonmises_fisher(mean, kappa).rvs(n, random_state=rng) for n, _, _, mean, kappa in parts if n]
    return np.concatenate(heads), np.concatenate(directions)


def test_densities_match_scipy():
    rng = np.random.default_rng(0)
    for _ in range(10):
        residual, log_scale, shear, direction, pull = rng.normal(size=(5, 3))
        factor = np.asarray(distributions.gaussian_factor(log_scale, shear), float)
        expected = stats.multivariate_normal(cov=factor @ factor.T).logpdf(residual)
        np.testing.assert_allclose(distributions.gaussian_log_density(residual, log_scale, shear), expected, rtol=1e-4)
        direction, pull = direction / np.linalg.norm(direction), pull * np.exp(rng.uniform(-3, 5))
        expected = stats.vonmises_fisher(pull / np.linalg.norm(pull), np.linalg.norm(pull)).logpdf(direction)
        np.testing.assert_allclose(distributions.vmf_log_density(direction, pull), expected, rtol=1e-4, atol=1e-4)


def test_no_pull_is_uniform_with_a_finite_gradient():
    value, gradient = jax.value_and_grad(distributions.vmf_log_density, 1)(np.array([0.0, 0, 1]), np.zeros(3))
    np.testing.assert_allclose(value, -np.log(4 * np.pi), atol=1e-3)
    np.testing.assert_allclose(gradient, [0, 0, 1], atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_regions_hold_their_share_of_samples_and_the_estimate_is_near_the_best(seed):
    mixture = random_mixture(seed)
    summary = jax.device_get(jax.jit(distributions.summarise)(mixture))
    heads, directions = sample(mixture)
    distance = np.linalg.norm(heads - summary.head_mm, axis=1)
    angle = np.degrees(np.arccos(np.clip(directions @ summary.direction, -1, 1)))
    shares = [
        distance < summary.radius68_mm,
        distance < summary.radius95_mm,
        angle < summary.cone68_deg,
        angle < summary.cone95_deg,
    ]
    np.testing.assert_allclose(np.mean(shares, axis=1), [0.68, 0.95, 0.68, 0.95], atol=0.015)
    np.testing.assert_allclose(np.mean(np.abs(heads - summary.head_mm) < summary.sigma_mm, axis=0), 0.6827, atol=0.01)
    best = optimize.minimize(lambda point: np.linalg.norm(heads[::10] - point, axis=1).mean(), heads.mean(axis=0))
    assert distance[::10].mean() < 1.02 * best.fun
    assert np.linalg.norm(summary.direction) == pytest.approx(1, abs=1e-5)
