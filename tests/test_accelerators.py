"""Lowers the hot kernels for CUDA and TPU, which needs no such device and compiles nothing for them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import acts_nav_jax as nav
import gammatpc_jax as tpc
from acts_nav_jax import config as nav_config
from acts_nav_jax.navigators import loop, trainers
from acts_nav_jax.navigators.guided import memory_units
from acts_nav_jax.navigators.training import Job
from acts_nav_jax.tracks import Steps
from gammatpc_jax import config as tpc_config
from gammatpc_jax import keys
from gammatpc_jax.reconstruction import inference, networks, views
from gammatpc_jax.response import drift, readout
from gammatpc_jax.telescope import beam, flight, imaging
from gammatpc_jax.transport import simulation
from trackjax import fusion, training

# The functions whose products are of learned weights or their gradients, and may use a matrix unit's own precision.
OF_WEIGHTS = {
    "Dense.__call__",
    "MixtureHead._votes",
    "AxisHead._outputs",
    "PaperCNN.__call__",
    "first_convolution.<locals>.convolve",
    "second_convolution.<locals>.convolve",
    "Perceptron.__call__.<locals>.<lambda>",  # This and the next are `bfloat16_matmul`.
    "_product",
    "_base_newton_schulz_iteration",  # Optax's Muon.
}


def products(kernel, *arguments, **static):
    """Returns, for each product or convolution, the function that wrote it and whether it keeps all of float32."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(kernel(*jax.tree.unflatten(tree, leaves), **static)))
    exported = jax.export.export(flat, platforms=("cuda", "tpu"))(*leaves)
    found = set()

    def note(operation):
        if operation.name in ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution"):
            writer = re.search(r'"([^"]+)"\("[^"]+\.py"', str(operation.location))
            found.add(
                (writer and writer[1], "HIGHEST, HIGHEST" in str(operation) or "precision HIGHEST" in str(operation))
            )
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        module.operation.walk(note)
    return found


def rounded(kernel, *arguments, **static):
    return {writer for writer, is_full in products(kernel, *arguments, **static) if not is_full}


class Called(Exception):
    pass


def call_of(module, name, run):
    """Returns what `run` first gives a function, which is not run."""

    def stop(*arguments, **options):
        raise Called(arguments, options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Called) as called:
        patch.setattr(module, name, stop)
        run()
    return called.value.args


def rounded_in_call(module, name, run):
    arguments, static = call_of(module, name, run)
    return rounded(getattr(module, name), *arguments, **static)


def floats(*shape):
    return np.ones(shape, np.float32)


def test_a_product_at_default_precision_is_found():
    def careless(x):
        return x @ x

    def blurred(x):
        return jax.lax.conv(x[None], x[None], (1,), "SAME")

    def careful(x):
        return jnp.matmul(x, x, precision="highest")

    found = products(lambda x: (careless(x), blurred(x), careful(x)), floats(4, 4))
    is_full_by_writer = {writer.split(".")[-1]: is_full for writer, is_full in found}
    assert is_full_by_writer == {"careless": False, "blurred": False, "careful": True}


def test_philox_keys_and_barriers_lower():
    assert not products(lambda key: fusion.once(jax.random.normal(keys.bulk_key(key), (8,))), jax.random.key(0))


def test_transport_and_readout_keep_float32():
    stream = keys.bulk_key(jax.random.key(0)), np.int32(0)
    assert not rounded(simulation.advance, *stream, floats(9, 8))
    assert not rounded(simulation._absorb, *stream, floats(8, 9))
    assert not rounded(flight.advance, *stream, floats(flight.FIELDS, 8), np.float32(tpc.Volume().outline))
    assert not rounded(readout._normals, *stream)
    deposits = drift.Deposits(floats(8, 3), floats(8), floats(8))
    assert not rounded(readout._packed_clouds, tpc.Detector(recombination="box"), deposits)
    boxes = floats(2, 40, 8), np.zeros((2, 3), np.int32), np.zeros((2, 3), np.int32), 30.0, floats(1024)
    assert {is_full for _, is_full in products(readout._read_box_batch, *boxes, shape=(8, 7, 6))} == {True}
    assert {is_full for _, is_full in products(views._batch_views, floats(2, 32, 4), floats(2, 3), count=4)} == {True}


@pytest.mark.parametrize(("kernel", "count"), [("order_few", 2), ("order_many", 3)])
def test_sequencing_keeps_float32(kernel, count):
    xyz_mm = 10 * np.eye(3)[:count]
    sites = tpc.Sites(np.array([0, count]), np.arange(1), xyz_mm, np.full(count, 200.0), direction=xyz_mm)
    assert not rounded_in_call(beam, kernel, lambda: tpc.sequence(sites))


def test_imaging_keeps_float32():
    arcs = imaging._Arcs(floats(2, 5, 3), floats(2, 5), floats(2, 5), floats(2, 5, 3), floats(2, 5), floats(2, 5))
    assert {is_full for _, is_full in products(imaging.maximise, arcs, floats(3, 8), floats(8), floats(8), 2)} == {True}


def lower_training(config, _workdir, *, init, loss, batch_at, **_):
    """Stands in for `training.train`: lowers its step, and returns weights of the right shapes."""
    optimizer, key = training.make_optimizer(config.train), jax.random.key(0)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(init, key))
    state = {"params": params, "optimizer": jax.eval_shape(optimizer.init, params)}
    writers = rounded(training._make_step(loss, optimizer), state, batch_at(0), key)
    assert writers and writers <= OF_WEIGHTS
    return training.Trained(params, [])


@pytest.mark.parametrize(("encoder", "head"), [("sparse", "mixture"), ("cnn", "evidential")])
def test_the_electron_networks_round_only_their_weights(tmp_path, encoder, head):
    config = tpc_config.get_config("smoke")
    config.model.update(encoder=encoder, head=head)
    truth = tpc.Truth(np.array([300.0]), np.array([50.0]), floats(1, 3), floats(1, 3))
    voxels = tpc.Voxels(np.array([0, 3]), np.eye(3) / 2, np.full(3, 500.0), np.arange(1), tpc.Detector(), truth)
    arguments, options = call_of(training, "train", lambda: tpc.train_model(config, tmp_path, voxels))
    lower_training(*arguments, **options)
    predictor, seen = networks.make_predictor(config), options["batch_at"](0)[0]
    variables = jax.eval_shape(predictor.network.init, jax.random.key(0), seen)
    assert rounded(lambda *given: inference.predict_views(predictor, *given), variables, seen) <= OF_WEIGHTS


@pytest.fixture(scope="module")
def shipped():
    return nav.load_navigator()


def test_navigation_keeps_float32(shipped):
    track, material = ([0, 0, 0], [1, 0, 0], 1.0), nav.Material(jax.random.key(0))
    grid_mm, tesla = np.meshgrid([0.0, 1e3], [-3e3, 3e3]), np.ones(4)
    in_a_map = nav.Navigator(shipped.geometry, nav.field_map(*map(np.ravel, grid_mm), 0 * tesla, tesla))
    assert not rounded_in_call(loop, "follow", lambda: in_a_map.navigate(*track, method="oracle", material=material))
    # The learned method holds the exact search, as its fallback.
    assert rounded_in_call(loop, "follow", lambda: shipped.navigate(*track, method="learned")) == {"Dense.__call__"}


@pytest.mark.parametrize("kind", ["parabola", "target", "score", "recurrent"])
def test_the_rankers_round_only_their_weights(monkeypatch, tmp_path, shipped, kind):
    config = nav_config.get_config()
    config.model.update(kind=kind, embedding="centres", layers=2, units=8, width=2, bfloat16=kind == "score")
    config.train.update(batch_size=4, optimizer="adamw")
    ids = np.insert(shipped.modules.geometry_id[:3], 0, 0)
    steps = Steps(np.zeros(3, int), ids[:-1], floats(3, 3), np.eye(3), floats(3), ids[1:])
    monkeypatch.setattr(training, "train", lower_training)
    job = Job(nav_config.with_kind_defaults(config), tmp_path, shipped, shipped.ranker.graph, steps, {})
    ranker, _ = trainers.TRAINERS[kind](job)
    state = jax.eval_shape(lambda: loop.idle_lanes(8, memory_units(ranker)).probe.last)
    assert rounded(type(ranker).rank, ranker, shipped.scene, state) == {"Dense.__call__"}
