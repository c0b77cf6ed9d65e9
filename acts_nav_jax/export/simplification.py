"""Removes the copies that conversion leaves in a graph. They take most of onnxruntime's time."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
import onnxslim
from onnx import helper, numpy_helper

from trackjax import ragged

_BROADCASTING = frozenset("Add Sub Mul Div Max Min Less LessOrEqual Greater GreaterOrEqual Equal And Or Where".split())  # noqa: SIM905
Shapes = dict[str, tuple[int, ...]]
# Two shapes that are alike at both these batch sizes are alike at any.
_PROBE_BATCHES = (2, 3)


def _shapes(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray], batch: int) -> Shapes:
    """Runs the graph to learn the shape of every tensor; inference by rule loses track of the batch."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:], probe.graph.value_info[:]
    names = [name for node in model.graph.node for name in node.output if name]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    tensors = {name: ragged.pad_to(values[:batch], batch) for name, values in inputs.items()}
    results = onnxruntime.InferenceSession(probe.SerializeToString(), options).run(None, tensors)
    tensors |= dict(zip(names, results, strict=True))
    constants = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    return constants | {name: np.shape(values) for name, values in tensors.items()}


def _skip_expansions(graph: onnx.GraphProto, all_shapes: list[Shapes]) -> None:
    """JAX broadcasts every operand by hand; ONNX's arithmetic does it for nothing."""
    unexpanded = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Expand"}
    for node in graph.node:
        for place in range(len(node.input)) if node.op_type in _BROADCASTING else ():
            while node.input[place] in unexpanded:
                operands = [*node.input[:place], unexpanded[node.input[place]], *node.input[place + 1 :]]
                if any(np.broadcast_shapes(*map(own.get, operands)) != own[node.output[0]] for own in all_shapes):  # type: ignore[arg-type]
                    break
                node.input[:] = operands


def _gather_rows(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """A `GatherND` along the first axis alone is a `Gather`, which is several times faster."""
    graph.initializer.append(numpy_helper.from_array(np.array([-1]), "last_axis"))
    nodes = []
    for node in graph.node:
        if node.op_type == "GatherND" and shapes[node.input[1]][-1] == 1 and not any(a.i for a in node.attribute):
            rows = f"{node.output[0]}_rows"
            nodes.append(helper.make_node("Squeeze", [node.input[1], "last_axis"], [rows]))
            node = helper.make_node("Gather", [node.input[0], rows], node.output)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _slim(model: onnx.ModelProto) -> onnx.ModelProto:
    slimmed = onnxslim.slim(model)
    del slimmed.graph.input[:]
    slimmed.graph.input.extend(model.graph.input)  # An input that goes unused is still part of the interface.
    return slimmed


def simplify(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Returns a graph that computes the same. `inputs` are any valid ones."""
    model = _slim(model)
    all_shapes = [_shapes(model, inputs, batch) for batch in _PROBE_BATCHES]
    _skip_expansions(model.graph, all_shapes)
    _gather_rows(model.graph, all_shapes[0])
    del model.graph.value_info[:]
    return _slim(model)
