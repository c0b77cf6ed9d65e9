"""ONNX files, run with onnxruntime alone."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from acts_nav_jax import workflow
from acts_nav_jax.cli import main
from acts_nav_jax.config import get_config
from acts_nav_jax.navigators import evaluation
from acts_nav_jax.tracks import steps_of
from tests.acts_nav.conftest import small_config
from trackjax.errors import InputError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tf2onnx"), reason="needs the extra onnx")


def to_surfaces(navigator, config, tracks):
    config.seed = 11
    steps = steps_of(workflow.simulate(config, navigator, tracks).tracks)
    return steps.take(steps.next_id != 0)


@pytest.fixture(scope="module")
def shipped_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "navigator.onnx"
    assert main(["export", f"--out={path}"]) == 0
    return path


def test_the_shipped_navigator_ranks_as_in_jax(shipped, shipped_file):
    from experiments.benchmark_onnx import inputs_for, open_model

    session, tables = open_model(shipped_file)
    assert [(value.name, value.type, value.shape) for value in (*session.get_inputs(), *session.get_outputs())] == [
        ("geometry_id", "tensor(int64)", ["batch"]),
        ("position_mm", "tensor(float)", ["batch", 3]),
        ("direction", "tensor(float)", ["batch", 3]),
        ("qop", "tensor(float)", ["batch"]),
        ("candidates", "tensor(int64)", ["batch", 10]),
        ("scores", "tensor(float)", ["batch", 10]),
    ]
    steps = to_surfaces(shipped, get_config(), 500)
    inputs = inputs_for(session, tables, steps)
    candidates, scores = session.run(None, inputs)
    right = candidates[:, 0].view(np.uint64) == steps.next_id
    assert right.mean() > 0.995
    np.testing.assert_array_equal(right, evaluation.ranks_of_truth(shipped, shipped.ranker, steps) == 1)
    assert (np.diff(scores) <= 0).all() and (scores.sum(axis=1) < 1.001).all()
    unknown = session.run(None, inputs | {"geometry_id": inputs["geometry_id"] + 1})
    assert not unknown[0].any() and not unknown[1].any()


def test_the_manuals_example_names_the_first_module(shipped, shipped_file, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
    monkeypatch.chdir(shipped_file.parent)
    names = {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["candidates"][0, 0] == shipped.navigate([0, 0, 0], [0.8, 0.0, 0.6], -0.65).geometry_id[0]


@pytest.mark.parametrize(("kind", "widths"), [("target", [10, 4, 10]), ("score", [3, 3, 4, 1])])
def test_the_papers_files_rank_with_their_own_metadata(small, small_folder, tmp_path, kind, widths):
    from experiments.benchmark_onnx import inputs_for, open_model

    workflow.export(tmp_path / "paper.onnx", model=small_folder(kind))
    session, tables = open_model(tmp_path / "paper.onnx")
    assert [value.shape for value in (*session.get_inputs(), *session.get_outputs())] == [["batch", n] for n in widths]
    steps, right = to_surfaces(small(kind), small_config(kind), 40), []
    modules = tables["embedding"][: len(tables["geometry_ids"])]
    for step in range(len(steps.qop)):
        inputs = inputs_for(session, tables, steps.take(slice(step, step + 1)))
        (output,) = session.run(None, inputs)
        point = output[0] if kind == "target" else inputs["target"][output.argmax()]
        right.append(tables["geometry_ids"][np.linalg.norm(modules - point, axis=1).argmin()] == steps.next_id[step])
    np.testing.assert_array_equal(right, evaluation.ranks_of_truth(small(kind), small(kind).ranker, steps) == 1)


def test_the_recurrent_file_carries_its_memory(small, small_folder, tmp_path):
    from experiments.benchmark_onnx import inputs_for, open_model

    workflow.export(tmp_path / "recurrent.onnx", model=small_folder("recurrent"))
    session, tables = open_model(tmp_path / "recurrent.onnx")
    navigator, right, memory = small("recurrent"), [], {}
    steps = to_surfaces(navigator, small_config("recurrent"), 40)
    for step in range(len(steps.qop)):
        candidates, _, after = session.run(None, inputs_for(session, tables, steps.take([step])) | memory)
        right.append(candidates.view(np.uint64)[0, 0] == steps.next_id[step])
        memory = {"memory": after}
    np.testing.assert_array_equal(right, evaluation.ranks_of_truth(navigator, navigator.ranker, steps) == 1)


@pytest.mark.parametrize(("factor", "message"), [(1.05, "differs from JAX"), (np.nan, "gives NaN")])
def test_a_spoilt_graph_is_not_written(small_folder, tmp_path, monkeypatch, factor, message):
    from onnx import numpy_helper

    from acts_nav_jax.export import writing

    def spoil(model, _inputs):
        weights = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
        weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * np.float32(factor), weights.name))
        return model

    monkeypatch.setattr(writing, "simplify", spoil)
    with pytest.raises(InputError, match=message):
        workflow.export(tmp_path / "spoilt.onnx", model=small_folder("target"))
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "tf2onnx")
    assert main(["export", f"--out={tmp_path / 'navigator.onnx'}"]) == 1
    assert "needs tf2onnx; in a clone of trackjax, run: pip install '.[onnx]'" in capsys.readouterr().err
