"""The uncertainty methods: their losses against SciPy, and each one's way through training and prediction."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from gammatpc_jax import Mixture, load_model, metrics, read_out, simulate_tracks, train_model
from gammatpc_jax.config import get_config
from gammatpc_jax.reconstruction import axis_heads, networks
from gammatpc_jax.reconstruction.axis_heads import Evidence
from gammatpc_jax.reconstruction.distributions import summarise
from gammatpc_jax.reconstruction.examples import examples_of
from gammatpc_jax.reconstruction.training import Batches
from trackjax.errors import InputError


def settings(**model):
    config = get_config("smoke")
    config.model.update(model)
    return config


@pytest.fixture(scope="module")
def voxels():
    return read_out(jax.random.key(1), simulate_tracks(jax.random.key(0), np.linspace(200, 600, 256)), 40.0)


def test_the_gaussian_loss_is_scipys():
    residual, scale = np.array([0.0, -3.0, 40.0]), np.array([0.01, 2.0, 0.5])
    expected = -stats.norm.logpdf(residual, scale=scale)
    np.testing.assert_allclose(axis_heads.gaussian_nll(jnp.array(residual), jnp.array(scale)), expected, rtol=1e-5)


@pytest.mark.parametrize(("residual", "nu", "alpha", "beta"), [(0.3, 2.0, 1.5, 0.1), (-4.0, 0.05, 6.0, 2.0)])
def test_the_evidential_loss_integrates_over_its_prior(residual, nu, alpha, beta):
    prior = stats.invgamma(alpha, scale=beta)
    density, _ = integrate.quad(
        lambda variance: prior.pdf(variance) * stats.norm.pdf(residual, scale=np.sqrt(variance * (1 + 1 / nu))),
        0,
        np.inf,
    )
    evidence = Evidence(*jnp.array([nu, alpha, beta]))
    loss = axis_heads.evidential_loss(jnp.array(residual), evidence, coefficient=0.02)
    assert loss == pytest.approx(-np.log(density) + 0.02 * abs(residual) * (2 * nu + alpha), rel=1e-4)
    scale, degrees_of_freedom, aleatoric, epistemic = map(float, evidence.axes())
    assert aleatoric == pytest.approx(prior.mean(), rel=1e-5)
    assert aleatoric + epistemic == pytest.approx(stats.t.var(degrees_of_freedom, scale=scale), rel=1e-5)


@pytest.mark.parametrize("head", networks.HEADS)
def test_losses_and_gradients_stay_finite_for_extreme_outputs(voxels, head):
    config = settings(head=head)
    network = networks.make_predictor(config).network
    views, labels, _ = examples_of(voxels, voxels.detector, network.encoder)
    features = np.random.default_rng(0).normal(size=(256, 4, 8)) * np.geomspace(1, 1e5, 256)[:, None, None]
    variables = jax.jit(lambda: network.head.init(jax.random.key(0), features, views, labels, method="loss"))()

    def loss(variables, features):
        return network.head.apply(variables, features, views, labels, method="loss")[0].mean()

    result = jax.jit(jax.value_and_grad(loss, (0, 1)))(variables, features)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def test_the_evidential_loss_is_finite_at_the_ends_of_float32():
    ends = jnp.array([-3e38, -200.0, 0.0, 200.0, 3e38])
    outputs = jnp.stack(jnp.meshgrid(ends, ends, ends)).reshape(3, -1, 1)

    def loss(outputs, residual):
        return axis_heads.evidential_loss(residual, Evidence.from_outputs(outputs), coefficient=1.0).mean()

    result = jax.jit(jax.value_and_grad(loss, (0, 1)))(outputs, jnp.array([0.0, 1e-30, -1e6]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def test_the_regions_of_a_students_t_are_scipys():
    scale, freedom = np.array([0.1, 0.3, 0.2]), np.array([2.1, 5.0, 80.0])
    one = Mixture(1.0, np.zeros(3), np.diag(scale**2), np.eye(3)[0], 1e-3, freedom)
    summary = jax.jit(summarise)(jax.tree.map(lambda array: jnp.array(array)[None], one))
    truth = stats.t(freedom, scale=scale)
    np.testing.assert_allclose(summary.sigma_mm, truth.ppf(stats.norm.cdf(1)), rtol=0.01)
    np.testing.assert_allclose(summary.half_width95_mm, truth.ppf(0.975), rtol=0.01)
    radii = np.linalg.norm(truth.rvs((200_000, 3), random_state=0), axis=1)
    assert np.mean(radii < summary.radius68_mm) == pytest.approx(0.68, abs=0.015)
    assert np.mean(radii < summary.radius95_mm) == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize(
    "model",
    [
        {"head": "squared", "direction_steps": 60},
        {"head": "gaussian", "dropout": 0.25, "dense_dropout": 0.1, "passes": 3},
        {"head": "evidential", "members": 2},
        {"head": "mixture", "members": 2, "dropout": 0.1, "passes": 2},
        {"head": "evidential", "encoder": "cnn", "dropout": 0.05},
    ],
    ids=lambda model: "-".join(map(str, model.values())),
)
def test_a_method_learns_and_its_saved_model_predicts_the_same(tmp_path, voxels, model):
    config = settings(**model)
    if "encoder" in model:
        config.train.batch_size, voxels = 8, voxels.select(np.arange(0, 256, 4))
    trained, history = train_model(config, tmp_path, voxels)
    assert history[-1]["loss"] < history[0]["loss"]
    heads = trained.predict(voxels)
    scores = metrics(heads, voxels.truth)["overall"]
    assert scores["mean_head_error_mm"] < 0.6 and scores["interval95_coverage"] > 0.8 and scores["head_nll"] < 4
    knows_direction = model["head"] == "mixture" or "direction_steps" in model
    assert (np.median(heads.cone68_deg) < 108) == knows_direction  # A guess has 111 degrees.
    assert (heads.epistemic_mm is not None) == (model["head"] == "evidential")
    some = np.array([60, 3, 17])  # An event's answer depends neither on its place nor on the others.
    again = load_model(tmp_path).predict(voxels.select(some))
    np.testing.assert_allclose(again.head_mm, heads.head_mm[some], atol=1e-4)
    np.testing.assert_allclose(again.radius95_mm, heads.radius95_mm[some], rtol=0.01)


def test_an_ensemble_of_point_estimates_gives_their_mean_and_spread(tmp_path, voxels):
    ensemble, _ = train_model(settings(head="squared", members=3), tmp_path, voxels)

    def member(number):
        variables = jax.tree.map(lambda array: array[number], ensemble.variables)
        return dataclasses.replace(ensemble, config=settings(head="squared"), variables=variables)

    heads, alone_mm = ensemble.predict(voxels), np.array([member(n).predict(voxels).head_mm for n in range(3)])
    ok = heads.status != "no_signal"
    assert ok.mean() > 0.9
    np.testing.assert_allclose(heads.head_mm[ok], alone_mm.mean(axis=0)[ok], atol=1e-4)
    np.testing.assert_allclose(heads.sigma_mm[ok], alone_mm.std(axis=0, ddof=1)[ok], rtol=0.01, atol=6e-4)


def test_each_member_keeps_its_own_resample_through_the_epochs(voxels):
    config = settings()
    batches = Batches(config, networks.make_predictor(config).network.encoder, voxels, members=15)
    first, second = (np.concatenate([batches(step)[1].direction[..., 0] for step in range(s, s + 8)]) for s in (0, 8))
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(np.sort(first, axis=0), np.sort(second, axis=0))
    resamples = [frozenset(column) for column in first.T]
    assert len(set(resamples)) == 15
    assert np.mean(list(map(len, resamples))) / 256 == pytest.approx(1 - 1 / np.e, abs=0.02)


def test_a_method_of_ones_own_needs_one_class_and_one_name(tmp_path, voxels, monkeypatch):
    class Huber(axis_heads.GaussianHead):
        def axis_loss(self, residual, extras):
            scale = self.axes(extras).scale
            return jnp.sqrt(1 + (residual / scale) ** 2) + jnp.log(scale)

    with monkeypatch.context() as patch:
        patch.setitem(networks.HEADS, "huber", lambda model, detector: Huber(12.0))
        model, _ = train_model(settings(head="huber"), tmp_path, voxels)
        assert np.median(np.linalg.norm(model.predict(voxels).head_mm - voxels.truth.head_mm, axis=1)) < 0.5
    with pytest.raises(InputError, match="'huber'; choose mixture"):
        load_model(tmp_path).predict(voxels)


@pytest.mark.parametrize(
    ("model", "message"),
    [({"encoder": "mlp"}, "choose sparse, cnn"), ({"passes": 9}, "would be the same"), ({"dropout": 1.0}, "under 1")],
)
def test_impossible_models_are_refused(tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        train_model(settings(**model), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_training_can_go_on_from_a_model(tmp_path, voxels):
    config = get_config()
    config.train.update(steps=3, batch_size=32, learning_rate=1e-6)
    shipped = load_model()
    tuned, _ = train_model(config, tmp_path, voxels, start=shipped)
    assert tuned.calibration is None and not tuned.has_weights_of(shipped)
    np.testing.assert_allclose(tuned.predict(voxels).head_mm, shipped.predict(voxels).head_mm, atol=0.02)
    with pytest.raises(InputError, match="keeps its network"):
        train_model(settings(), tmp_path / "other", voxels, start=shipped)
