import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

from trackjax import training, workdirs
from trackjax.errors import InputError
from trackjax.training_config import training_defaults

SLOPES = np.array([[1.0, -2.0], [0.5, 3.0], [0.0, 1.0]], np.float32)


def settings(**changes):
    config = ConfigDict({"seed": 0, "train": training_defaults()})
    config.train.update({"steps": 300, "batch_size": 16, "learning_rate": 0.1, "log_every_steps": 100} | changes)
    return config


def fit(workdir, config, *, stop_at=None, poison_at=None):
    layer = nn.Dense(2)

    def batch_at(step):
        if step == stop_at:
            raise KeyboardInterrupt
        return np.random.default_rng(step).normal(size=(16, 3)).astype(np.float32) * (
            np.nan if step == poison_at else 1
        )

    def loss(params, batch, key):
        noise = 0.01 * jax.random.normal(key, (16, 2))
        return ((layer.apply(params, batch) - batch @ SLOPES - noise) ** 2).sum(axis=1), {}

    return training.train(config, workdir, init=lambda key: layer.init(key, batch_at(0)), loss=loss, batch_at=batch_at)


def kernel(trained):
    return trained.params["params"]["kernel"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_it_finds_known_slopes_and_a_resumed_run_repeats_an_unbroken_one(tmp_path, optimizer):
    config = settings(optimizer=optimizer, checkpoint_every_s=0.0, learning_rate=0.2)
    unbroken = fit(tmp_path / "unbroken", config)
    np.testing.assert_allclose(kernel(unbroken), SLOPES, atol=0.02)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", config, stop_at=150)
    resumed = fit(tmp_path / "broken", config, stop_at=50)  # Step 50 is not run again.
    np.testing.assert_array_equal(kernel(resumed), kernel(unbroken))
    assert resumed.history == unbroken.history


def test_a_workdir_refuses_other_settings_and_a_second_writer(tmp_path):
    with workdirs.claim(tmp_path, settings()), pytest.raises(InputError, match="another run"):
        fit(tmp_path, settings())
    fit(tmp_path, settings(steps=5))  # The first run left nothing to lose.
    with pytest.raises(InputError, match=r"train.steps \(5 then, 300 now\)"):
        fit(tmp_path, settings())


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(InputError, match="diverged by step 200"):
        fit(tmp_path, settings(checkpoint_every_s=0.0), poison_at=150)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["100"]


def test_four_devices_match_one_and_their_checkpoint_opens_on_one(tmp_path):
    script = (
        "import jax; from tests.core.test_training import fit, settings; "
        f"assert jax.device_count() == 4; fit({str(tmp_path / 'four')!r}, settings())"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
    from_four = fit(tmp_path / "four", settings(), stop_at=1)
    np.testing.assert_allclose(kernel(from_four), kernel(fit(tmp_path / "one", settings())), atol=1e-4)


def test_an_ensemble_is_its_members_trained_apart_however_many_run_at_once(tmp_path):
    layer, signs = nn.Dense(2), np.array([1.0, -1.0, 2.0], np.float32)

    def batch_at(step):
        inputs = np.random.default_rng(step).normal(size=(16, 3, 3)).astype(np.float32)
        return inputs, inputs @ SLOPES * signs[:, None]

    def loss(params, batch, key):
        return ((layer.apply(params, batch[0]) - batch[1]) ** 2).sum(axis=1), {}

    def init(key):
        return layer.init(key, np.ones(3))

    kernels = [
        kernel(
            training.train(
                settings(members_at_once=n), tmp_path / str(n), init=init, loss=loss, batch_at=batch_at, members=3
            )
        )
        for n in (0, 1, 2)
    ]
    np.testing.assert_allclose(kernels[0], SLOPES * signs[:, None, None], atol=0.02)
    np.testing.assert_allclose(kernels[1:], [kernels[0]] * 2, atol=1e-3)
