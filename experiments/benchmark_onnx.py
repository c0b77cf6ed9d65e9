"""Times exported navigators in onnxruntime, on one thread and on real steps.

    python -m experiments.benchmark_onnx ours.onnx target.onnx score.onnx

A step of the score network is one row for each successor. A step of the target network leaves out its search for
nearest neighbours, which is not in the file.
"""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from absl import app, flags

from acts_nav_jax import workflow
from acts_nav_jax.config import get_config
from acts_nav_jax.tracks import Steps, steps_of
from experiments.timing import cpu_seconds
from trackjax.report import as_text

_GEOMETRY = flags.DEFINE_string("geometry", None, "that of the models, if it is not the generic detector")
_BATCH_STEPS, _SINGLE_STEPS = 4096, 200


def _nodes(tables: dict[str, Any], steps: Steps) -> np.ndarray:
    """Finds each step's node from a file's metadata alone, as a program in another language would."""
    position_mm, direction = (np.roll(values, 2 - "xyz".index(tables["axis"]), axis=1) for values in steps[2:4])
    values = {"z_edges_mm": position_mm[:, 2], "cos_theta_edges": direction[:, 2]}
    values["phi_edges"] = np.arctan2(direction[:, 1], direction[:, 0])
    edges = [tables[f"vertex_{name}"] for name in values]
    bins = np.ravel_multi_index(list(map(np.searchsorted, edges, values.values())), [len(own) + 1 for own in edges])
    ids = np.array(tables["geometry_ids"], np.uint64)
    return np.where(steps.geometry_id == 0, len(ids) + bins, np.searchsorted(ids, steps.geometry_id))


def inputs_for(session: onnxruntime.InferenceSession, tables: dict[str, Any], steps: Steps) -> dict[str, np.ndarray]:
    """Returns what one call must be given to rank these steps."""
    track = np.column_stack([steps.direction, steps.qop])
    if tables["ranker"] == "target":
        values = [tables["embedding"][_nodes(tables, steps)], track]
    elif tables["ranker"] == "score":
        nodes = _nodes(tables, steps)
        successors = [tables["successors"][node] for node in nodes]
        step = np.repeat(np.arange(len(nodes)), list(map(len, successors)))
        values = [*tables["embedding"][[nodes[step], np.concatenate(successors).astype(int)]], track[step]]
    else:
        memory = [np.zeros((len(track), value.shape[1])) for value in session.get_inputs()[4:]]
        values = [steps.geometry_id, steps.position_mm, steps.direction, steps.qop, *memory]
    return {
        value.name: array.astype(np.int64 if value.type == "tensor(int64)" else np.float32)
        for value, array in zip(session.get_inputs(), values, strict=True)
    }


def open_model(path: str | Path) -> tuple[onnxruntime.InferenceSession, dict[str, Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    tables = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    return session, tables | {"embedding": np.array(tables.get("embedding", []))}


def _row(path: str, steps: Steps) -> dict[str, Any]:
    session, tables = open_model(path)
    singles = [inputs_for(session, tables, steps.take(slice(step, step + 1))) for step in range(_SINGLE_STEPS)]
    batch = inputs_for(session, tables, steps)
    single_s = cpu_seconds(lambda: [session.run(None, inputs) for inputs in singles]) / _SINGLE_STEPS
    batch_s = cpu_seconds(functools.partial(session.run, None, batch)) / _BATCH_STEPS
    return {
        "file": Path(path).name,
        "ranker": tables["ranker"],
        "rows a step": round(len(next(iter(batch.values()))) / _BATCH_STEPS, 1),
        "us a step, batch 1": round(single_s * 1e6, 1),
        f"us a step, batch {_BATCH_STEPS}": round(batch_s * 1e6, 2),
    }


def main(argv: list[str]) -> None:
    if len(argv) < 2:
        raise app.UsageError("name the ONNX files to time")
    config = get_config()
    config.seed = 2718
    navigator = workflow.bare_navigator(config, Path(_GEOMETRY.value) if _GEOMETRY.value else None)
    steps = steps_of(workflow.simulate(config, navigator, 2 * _BATCH_STEPS).tracks)
    steps = steps.take(np.flatnonzero(steps.next_id)[:_BATCH_STEPS])
    print(as_text([_row(path, steps) for path in argv[1:]]))


if __name__ == "__main__":
    app.run(main)
