"""From a JAX function to ONNX: jax2tf, then TensorFlow Lite, then tf2onnx.

jax2tf wraps the whole computation in one op that tf2onnx does not know. The Lite converter opens it up.
"""

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from jax.experimental import jax2tf

from trackjax import fusion

OPSET = 18
BATCH = "batch"


def _as_where(graph: Any, node: Any, _name: str, _arguments: Any) -> None:
    """Left alone, tf2onnx selects by multiplying with 0 and 1, which turns an infinity that is not chosen into NaN."""
    node.type = "Where"
    if graph.get_dtype(node.output[0]) == onnx.TensorProto.BOOL:  # Which onnxruntime's `Where` does not take.
        condition, chosen, otherwise = node.input
        pairs = [condition, chosen], [graph.make_node("Not", [condition]).output[0], otherwise]
        node.type = "Or"
        graph.replace_inputs(node, [graph.make_node("And", pair).output[0] for pair in pairs])


def _as_product(graph: Any, node: Any, _name: str, _arguments: Any) -> None:
    """Lite flattens a matrix product's operand by multiplying some of its sizes, and tf2onnx picks the wrong ones."""
    assert node.inputs[2].get_tensor_value() == 1
    places = graph.make_const(f"{node.name}_places", np.flatnonzero(np.equal(node.inputs[1].get_tensor_value(), 0)))
    node.type = "ReduceProd"
    graph.replace_inputs(node, graph.make_node("Gather", [node.input[0], places.output[0]]).output)


def _to_lite(function: Callable[..., Any], examples: Mapping[str, np.ndarray]) -> bytes:
    specs = [tf.TensorSpec((None, *values.shape[1:]), values.dtype, name) for name, values in examples.items()]
    lifted = jax2tf.convert(function, polymorphic_shapes=[f"{BATCH}, ..."] * len(specs), with_gradient=False)
    traced = tf.function(lifted, autograph=False, input_signature=specs)
    with fusion.left_to_the_compiler():
        return tf.lite.TFLiteConverter.from_concrete_functions([traced.get_concrete_function()], traced).convert()


def to_onnx(
    function: Callable[..., Any], examples: Mapping[str, np.ndarray], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Converts a function of batches like `examples`, which returns a tuple, into a graph for any batch size.

    The function must take arrays apart by unpacking: on a batch of unknown size, `x[0]` is a gather that Lite lacks.
    """
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=UserWarning):
        path = Path(folder, "model.tflite")
        path.write_bytes(_to_lite(function, examples))
        handlers: Any = dict.fromkeys(("Select", "SelectV2"), (_as_where, [])) | {
            "UnsortedSegmentProd": (_as_product, [])
        }
        model, _ = tf2onnx.convert.from_tflite(str(path), opset=OPSET, custom_op_handlers=handlers)
    names = {value.name: name for value, name in zip(model.graph.output, outputs, strict=True)}
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    return model
