"""What each kind of ranker's ONNX file takes and gives, and what JAX says that it should give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from acts_nav_jax.export.conversion import BATCH, to_onnx
from acts_nav_jax.navigators.graph import nodes_of
from acts_nav_jax.navigators.guided import memory_units
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.navigators.paper import ScoreRanker, TargetRanker
from acts_nav_jax.navigators.scene import State
from acts_nav_jax.tracks import Steps
from acts_nav_jax.vectors import Vec

CANDIDATES = 10
_UNKNOWN_ROW = -2
Arrays = dict[str, np.ndarray]


class Interface(NamedTuple):
    inputs: Arrays  # Real ones, in the graph's order.
    build: Callable[[], onnx.ModelProto]
    errors: Callable[[list[np.ndarray]], np.ndarray]  # From the outputs for the first inputs, each row's error.
    metadata: dict[str, Any]


def _row_errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.abs(found - expected[: len(found)]).max(axis=1)


def _signed_ids(geometry_id: np.ndarray) -> np.ndarray:
    """Returns each row's id with the same bits as an int64, and id 0 for row -1."""
    return np.append(geometry_id, np.uint64(0)).view(np.int64)


def _with_ids(model: onnx.ModelProto, geometry_id: np.ndarray, count: int) -> onnx.ModelProto:
    """Puts the 64-bit ids and the sorting, neither of which survives conversion, around a graph of rows."""
    graph, ids = model.graph, _signed_ids(geometry_id)
    rows = {"keys_int64s": ids.tolist(), "values_int64s": [*range(len(ids) - 1), -1], "default_int64": _UNKNOWN_ROW}
    nodes = [
        helper.make_node("LabelEncoder", ["geometry_id"], ["wide_row"], domain="ai.onnx.ml", **rows),
        helper.make_node("Cast", ["wide_row"], ["row"], to=TensorProto.INT32),
        *graph.node,
        helper.make_node("TopK", ["log_probability", "count"], ["best_log_probability", "best_slots"]),
        helper.make_node("GatherElements", ["rows", "best_slots"], ["best_rows"], axis=1),
        helper.make_node("Gather", ["ids", "best_rows"], ["candidates"]),
        helper.make_node("Exp", ["best_log_probability"], ["scores"]),
    ]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend([numpy_helper.from_array(ids, "ids"), numpy_helper.from_array(np.array([count]), "count")])
    graph.input[0].CopyFrom(helper.make_tensor_value_info("geometry_id", TensorProto.INT64, [BATCH]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("candidates", TensorProto.INT64, [BATCH, count]))
    graph.output[1].CopyFrom(helper.make_tensor_value_info("scores", TensorProto.FLOAT, [BATCH, count]))
    del model.opset_import[1:]
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


def _ranking(navigator: Navigator, steps: Steps) -> Interface:
    """From a track's state to geometry ids, best first."""
    ranker, scene, modules = navigator.require_ranker(), navigator.scene, navigator.modules
    state = {name: steps._asdict()[name].astype(np.float32) for name in ("position_mm", "direction", "qop")}
    rows = {"row": modules.rows_of(steps.geometry_id)}

    def rank(row: jax.Array, position_mm: jax.Array, direction: jax.Array, qop: jax.Array, *memory: jax.Array) -> Any:
        vectors = Vec(*position_mm.T), Vec(*direction.T).unit()
        ranking = ranker.rank(scene, State(row, *vectors, qop, *(values.T for values in memory)))
        known = row != _UNKNOWN_ROW
        candidates = jnp.where(known, jnp.vstack([ranking.candidates, jnp.full_like(row, -1)]), -1)
        filled = jnp.where(ranking.candidates >= 0, ranking.log_probability, -jnp.inf)
        log_probability = jnp.where(known, jnp.vstack([filled, ranking.log_leaves]), -jnp.inf)
        return candidates.T, log_probability.T, *([ranking.memory.T] if memory else [])  # type: ignore[union-attr]

    if units := memory_units(ranker):  # What some step left behind is as good a memory as any.
        state["memory"] = np.array(jax.jit(rank)(*(rows | state).values(), np.zeros((len(steps.qop), units), "f"))[2])
    candidates, log_probability, *memory = jax.device_get(jax.jit(rank)(*(rows | state).values()))
    ids, probability = _signed_ids(modules.geometry_id)[candidates], np.exp(log_probability)

    def build() -> onnx.ModelProto:
        model = to_onnx(rank, rows | state, ["rows", "log_probability", "next_memory"][: 2 + len(memory)])
        return _with_ids(model, modules.geometry_id, min(CANDIDATES, ids.shape[1]))

    def errors(outputs: list[np.ndarray]) -> np.ndarray:
        named, scores = outputs[:2]
        # Near ties may swap, so each id is held to its own probability, and the scores to the best that JAX has.
        own = np.where(named[:, :, None] == ids[: len(named), None], probability[: len(named), None], -1).max(axis=2)
        parts = [
            _row_errors(scores, -np.sort(-probability)[:, : scores.shape[1]]),
            _row_errors(scores * (named != 0), own * (named != 0)),
        ]
        return np.max(parts + list(map(_row_errors, outputs[2:], memory)), axis=0)

    return Interface({"geometry_id": steps.geometry_id.view(np.int64)} | state, build, errors, {})


def _tables(navigator: Navigator, ranker: ScoreRanker | TargetRanker) -> dict[str, Any]:
    """Returns what a caller of the paper's graphs needs around them."""
    graph = jax.device_get(ranker.graph)
    cos_like = 1 - np.abs(graph.vertex_bins.phi_edges)
    phi_edges = np.arctan2(np.copysign(1 - np.abs(cos_like), graph.vertex_bins.phi_edges), cos_like)
    return {
        "nodes": "The modules in the order of geometry_ids, then vertex bin (z * thetas + theta) * phis + phi.",
        "geometry_ids": navigator.modules.geometry_id.tolist(),
        "embedding": np.asarray(ranker.embedding.points).astype(str).astype(float).tolist(),  # With no idle digits.
        "successors": [row[row >= 0].tolist() for row in graph.successors],
        "axis": "xyz"[navigator.scene.axis],
        "vertex_z_edges_mm": graph.vertex_bins.z_edges_mm.tolist(),
        "vertex_cos_theta_edges": graph.vertex_bins.cos_theta_edges.tolist(),
        "vertex_phi_edges": phi_edges.tolist(),
    }


def _positional(navigator: Navigator, ranker: ScoreRanker | TargetRanker, steps: Steps) -> Interface:
    """The inputs and outputs that the paper's C++ navigator binds by position."""
    points, steps = np.asarray(ranker.embedding.points), steps.take(steps.next_id != 0)
    nodes = nodes_of(ranker.graph, navigator.scene, steps, navigator.modules)
    inputs, track = {"start": points[nodes]}, np.column_stack([steps.direction, steps.qop]).astype(np.float32)
    function: Callable[..., jax.Array]
    if isinstance(ranker, TargetRanker):
        output, function, unit = "next", ranker.predict, float(ranker.embedding.spread)
    else:
        output, function, unit = "score", lambda *values: jax.nn.sigmoid(ranker.logits(*values)), 1.0
        # The commonest successor is right for some steps, and wrong for others.
        inputs["target"] = points[np.asarray(ranker.graph.successors)[nodes, 0]]
    inputs["track"] = track
    expected = np.asarray(jax.jit(function)(*inputs.values()))
    return Interface(
        inputs,
        lambda: to_onnx(lambda *values: (function(*values),), inputs, [output]),
        lambda outputs: _row_errors(outputs[0], expected) / unit,
        _tables(navigator, ranker),
    )


def interface_of(navigator: Navigator, steps: Steps) -> Interface:
    ranker = navigator.require_ranker()
    return (
        _positional(navigator, ranker, steps)
        if isinstance(ranker, ScoreRanker | TargetRanker)
        else _ranking(navigator, steps)
    )
