"""A model's file: its geometry, field, graph and weights."""

import dataclasses
from pathlib import Path
from typing import Any

from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.io.fields import field_arrays, field_from_arrays
from acts_nav_jax.io.geometries import geometry_arrays, geometry_from_arrays, read_geometry
from acts_nav_jax.navigators.graph import Graph, VertexBins
from acts_nav_jax.navigators.guided import GraphRanker, Ranker
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.navigators.network import NetworkRanker
from acts_nav_jax.navigators.paper import Embedding, ScoreRanker, TargetRanker
from acts_nav_jax.navigators.recurrent import RecurrentRanker
from acts_nav_jax.propagation.fields import Field, describe_field, same_field
from trackjax import files, workdirs
from trackjax.errors import InputError

SHIPPED_MODEL = Path(__file__).parents[1] / "data" / workdirs.MODEL_FILE
_FORMAT: dict[str, Any] = {"kind": "tracker navigator", "version": 2}
# Each is a dataclass of a graph and more arrays, in nested dicts or an `Embedding`.
RANKERS: dict[str, Any] = {
    "parabola": NetworkRanker,
    "graph": GraphRanker,
    "target": TargetRanker,
    "score": ScoreRanker,
    "recurrent": RecurrentRanker,
}


def kind_of(ranker: Ranker) -> str | None:
    return next((kind for kind, form in RANKERS.items() if type(ranker) is form), None)


def save_model(folder: Path, geometry: Geometry, field: Field, ranker: Any, *, config: dict[str, Any]) -> None:
    arrays = {"geometry": geometry_arrays(geometry), "field": field_arrays(field)} | dataclasses.asdict(ranker)
    metadata = {"config": config, "ranker": kind_of(ranker)}
    files.write_arrays(folder / workdirs.MODEL_FILE, arrays, **_FORMAT, metadata=metadata, compress=True)


def _ranker_from(path: Path, arrays: dict[str, Any], metadata: dict[str, Any]) -> Ranker:
    kind = metadata.get("ranker", "parabola")  # The only one in version 1.
    if kind not in RANKERS:
        raise InputError(f"{path} holds a ranker of the kind {kind!r}, which is not among {', '.join(RANKERS)}")
    parts = {field.name: arrays[field.name] for field in dataclasses.fields(RANKERS[kind])}
    parts["graph"] = Graph(**parts["graph"] | {"vertex_bins": VertexBins(**parts["graph"]["vertex_bins"])})
    if "embedding" in parts:
        parts["embedding"] = Embedding(**parts["embedding"])
    return RANKERS[kind](**parts)


def model_file(model: files.PathLike | None) -> Path:
    """Returns the file of a model given by its folder, by the file itself, or as None for the shipped one."""
    return workdirs.model_file(model or SHIPPED_MODEL)


def training_config(model: files.PathLike | None) -> dict[str, Any]:
    """Returns the settings that a model was trained with."""
    return files.read_arrays(model_file(model), **_FORMAT)[1]["config"]


def check_field(found: Field | None, expected: Field, *, what: str) -> None:
    """Raises if `what` has another field than the model."""
    if found is not None and not same_field(found, expected):
        raise InputError(
            f"the model is for {describe_field(expected)}, and {what} has another: {describe_field(found)}"
        )


def load_navigator(
    model: files.PathLike | None = None,
    *,
    geometry: Geometry | files.PathLike | None = None,
    field: Field | None = None,
    **options: Any,
) -> Navigator:
    """Returns a navigator: by default the shipped one, for the generic detector in 2 T along z.

    A `model` that was trained in another `geometry` or `field` than those given is refused. With no `model`, they give
    a navigator without a ranker, which has the exact search and the oracle. `options` go to `Navigator`.
    """
    path = model_file(model)
    arrays, metadata = files.read_arrays(path, **_FORMAT, required=("geometry", "field", "graph"))
    own_geometry, own_field = geometry_from_arrays(arrays["geometry"]), field_from_arrays(arrays["field"])
    if geometry is not None and not isinstance(geometry, Geometry):
        geometry = read_geometry(geometry)
    difference = None if geometry is None else own_geometry.difference_from(geometry)
    geometry, field = geometry or own_geometry, field or own_field
    if model is None and (difference or not same_field(field, own_field)):
        return Navigator(geometry, field, **options)
    if difference:
        raise InputError(f"the model in {path} is for another geometry: {difference}")
    check_field(field, own_field, what="this call")
    return Navigator(geometry, field, _ranker_from(path, arrays, metadata), **options)
