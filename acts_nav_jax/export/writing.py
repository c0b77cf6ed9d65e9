"""Writes a navigator as ONNX, once onnxruntime has been seen to agree with JAX."""

import json
from typing import NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime

from acts_nav_jax.export.interfaces import Interface, interface_of
from acts_nav_jax.export.simplification import simplify
from acts_nav_jax.io.models import kind_of
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.propagation.fields import describe_field
from acts_nav_jax.tracks import Steps
from trackjax import files
from trackjax.errors import InputError

CHECKED_STEPS = 4096
_FORMAT = {"format": "tracker navigator onnx", "version": 1}
_UNITS = "Lengths are in mm, directions are unit vectors, and q/p is in e/GeV. The graph does all other preprocessing."
# Within micrometres of a module's edge a probability is steep enough for float32's rounding to show.
_TYPICAL_ERROR, _LARGEST_ERROR = 1e-4, 0.02


class Exported(NamedTuple):
    nodes: int
    checked_steps: int
    largest_error: float


def largest_error(model: onnx.ModelProto, interface: Interface) -> float:
    """Runs the graph on one step and on all, and raises unless it agrees with JAX."""
    session, errors = onnxruntime.InferenceSession(model.SerializeToString()), []
    for batch in (1, CHECKED_STEPS):
        outputs = session.run(None, {name: values[:batch] for name, values in interface.inputs.items()})
        errors.append(interface.errors(outputs))
        if not all(np.isfinite(values).all() for values in (*outputs, errors[-1])):
            raise InputError(f"the export gives NaN at a batch of {batch}; nothing was written")
    worst, typical = np.quantile(np.concatenate(errors), [1, 0.95])
    if worst > _LARGEST_ERROR or typical > _TYPICAL_ERROR:
        raise InputError(f"the export differs from JAX by up to {worst:.2g}; nothing was written")
    return float(worst)


def write_onnx(path: files.PathLike, navigator: Navigator, steps: Steps) -> Exported:
    """Exports the navigator's ranker, and checks it on the first few thousand of some real `steps`."""
    steps = steps.take(slice(CHECKED_STEPS))
    if not steps.next_id.any():
        raise InputError("no track crosses a module, so the export cannot be checked; give --tracks")
    with jax.default_matmul_precision("highest"):  # Or an accelerator's own rounding would count as a mismatch.
        interface = interface_of(navigator, steps)
    model = simplify(interface.build(), interface.inputs)
    about = {"ranker": kind_of(navigator.require_ranker()), "units": _UNITS, "field": describe_field(navigator.field)}
    metadata = _FORMAT | about | interface.metadata
    onnx.helper.set_model_props(
        model, {name: json.dumps(value, separators=(",", ":")) for name, value in metadata.items()}
    )
    model.producer_name, model.graph.doc_string, model.doc_string = "trackjax", "", ""
    onnx.checker.check_model(model)
    error = largest_error(model, interface)
    with files.atomic_output(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    return Exported(len(model.graph.node), len(next(iter(interface.inputs.values()))), error)
