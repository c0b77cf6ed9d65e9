"""The sparse arithmetic of the paper's CNN, against the same network written with XLA's dense convolution."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gammatpc_jax import Detector, read_out, simulate_tracks
from gammatpc_jax.reconstruction.axis_heads import EvidentialHead, SquaredHead
from gammatpc_jax.reconstruction.cnn import PaperCNN
from gammatpc_jax.reconstruction.convolutions import sparse_images
from gammatpc_jax.reconstruction.examples import examples_of
from gammatpc_jax.reconstruction.networks import Network
from gammatpc_jax.reconstruction.seams import Views


def dense_cnn(variables, images, training):
    x, moments = images[..., None], {}
    for name in ("block1", "block2", "block3"):
        weights = variables["params"][name]
        layout = ("NDHWC", "DHWIO", "NDHWC")
        x = jax.lax.conv_general_dilated(x, weights["kernel"], (1, 1, 1), "VALID", dimension_numbers=layout)
        x = nn.relu(x + weights["bias"])
        if name != "block3":
            x = nn.max_pool(x, (2, 2, 2), (2, 2, 2))
        moments[name] = {"moments": jnp.stack([x.mean(axis=(0, 1, 2, 3)), x.var(axis=(0, 1, 2, 3))])}
        mean, variance = (moments if training else variables["batch_stats"])[name]["moments"]
        x = (x - mean) / jnp.sqrt(variance + 1e-3) * weights["scale"] + weights["shift"]
    dense = variables["params"]["dense"]
    return nn.relu(x.mean(axis=(1, 2, 3)) @ dense["kernel"] + dense["bias"]), moments


@pytest.fixture(scope="module")
def case():
    """Three images: a blob with noise and lit corners, a crowded one and an empty one; and weights with no zeros."""
    rng = np.random.default_rng(0)
    images = (rng.random((3, 30, 30, 30)) < np.array([0.002, 0.01, 0])[:, None, None, None]).astype(np.float32)
    images[0, 12:17, 10:19, 13:16] = images[0, ::29, ::29, ::29] = 1
    images *= rng.uniform(0.3, 2, images.shape)
    event, *xyz = np.nonzero(images)
    views = Views(sparse_images(event, np.transpose(xyz), images[images > 0], events=3), *[None] * 5)
    variables = jax.jit(PaperCNN().init)(jax.random.key(0), views)
    variables["params"] = jax.tree.map(lambda a: a + 0.03 * rng.normal(size=a.shape), variables["params"])
    return images, views, variables


def test_it_predicts_what_the_dense_network_does(case):
    images, views, variables = case
    ours = jax.jit(PaperCNN().apply)(variables, views)[:, 0]
    expected, _ = jax.jit(dense_cnn, static_argnums=2)(variables, images, False)
    assert np.abs(expected[0] - expected[2]).max() > 0.1
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_it_has_the_dense_networks_statistics_and_gradients_in_training(case):
    images, views, variables = case
    mix = np.random.default_rng(1).normal(size=(3, 128))

    def ours(params):
        features, state = PaperCNN().apply({"params": params}, views, mutable=["batch_stats"])
        return (features[:, 0] * mix).sum(), state["batch_stats"]

    def dense(params):
        features, moments = dense_cnn({"params": params}, images, True)
        return (features * mix).sum(), moments

    found, expected = (jax.jit(jax.value_and_grad(f, has_aux=True))(variables["params"]) for f in (ours, dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-3 * np.abs(b).max() + 1e-4), found, expected)


@pytest.fixture(scope="module")
def voxels():
    return read_out(jax.random.key(0), simulate_tracks(jax.random.key(0), [1000, 50, 500, 3000]), 50.0)


def test_an_image_holds_each_voxel_where_the_frame_says(voxels):
    views, labels, rows = examples_of(voxels, Detector(), PaperCNN())
    for event, row in enumerate(rows):
        own, lit = voxels.named(event), views.content.voxel[row] >= 0
        from_anchor = np.transpose(np.unravel_index(views.content.voxel[row, lit], (30, 30, 30))) - 14.5
        xyz_mm = (from_anchor + views.anchor[row] - labels.head[row]) * 0.5 + own.truth.head_mm
        nearest = np.linalg.norm(xyz_mm[:, None] - own.xyz_mm, axis=2).argmin(axis=1)
        np.testing.assert_allclose(own.xyz_mm[nearest], xyz_mm, atol=1e-4)
        np.testing.assert_allclose(own.charge_e[nearest], 1000 * views.content.value[row, lit] ** 2, rtol=1e-5)
        assert own.charge_e.argmax() in nearest


@pytest.mark.parametrize(("head", "outputs"), [(SquaredHead(12.0), 3), (EvidentialHead(12.0, 0.01), 12)])
def test_it_has_the_papers_weights(voxels, head, outputs):
    views = examples_of(voxels, Detector(), PaperCNN()).views
    params = jax.eval_shape(Network(PaperCNN(), head).init, jax.random.key(0), views)["params"]
    sizes = [layer["kernel"].size + layer["bias"].size for layer in params["encoder"].values()]
    assert sizes == [896, 55_360, 221_312, 16_512]
    assert params["head"]["readout"].shape == (128, outputs)
