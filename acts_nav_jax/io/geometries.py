"""Geometries: our own table, ACTS' detectors.csv and its two kinds of JSON, and live pyacts objects."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from acts_nav_jax.geometry.surfaces import BOUND_VALUES, ID_FIELDS, SHAPES, Geometry, World, id_field, make_geometry
from trackjax import files, tables
from trackjax.errors import InputError

GENERIC_DETECTOR = Path(__file__).parents[1] / "data" / "generic_detector.h5"
LIVE_GENERIC = "pyacts:generic"
_FORMAT: dict[str, Any] = {"kind": "tracker geometry", "version": 1}
_ARRAYS = ("geometry_id", "sensitive", "shape", "center", "rotation", "bounds", "thickness")
# Acts::SurfaceBounds::BoundsType, by number.
_BOUNDS_TYPES = (
    *("Cone", "Cylinder", "Diamond", "Disc", "Ellipse", "Line", "Rectangle", "Trapezoid", "Triangle"),
    *("DiscTrapezoid", "ConvexPolygon", "Annulus", "Boundless", "Point", "Other"),
)
_SMALLEST_TRACKER_MM, _SMALLEST_MODULE_MM = 20.0, 1.5
_CENTER = ("cx", "cy", "cz")
_ROTATION = tuple(f"rot_{row}{column}" for row in "xyz" for column in "uvw")
_BOUNDS = tuple(f"bound_param{number}" for number in range(BOUND_VALUES))


def geometry_arrays(geometry: Geometry) -> dict[str, np.ndarray]:
    """Returns the arrays that stand for a geometry in a file."""
    arrays = geometry.arrays() | {"shape": geometry.shape.astype(bytes)}  # Text of fixed width compresses.
    return arrays | ({} if geometry.world is None else {"world": np.array(geometry.world)})


def geometry_from_arrays(arrays: dict[str, Any]) -> Geometry:
    world = World(int(arrays["world"][0]), *map(float, arrays["world"][1:])) if "world" in arrays else None
    return make_geometry(**{name: arrays[name] for name in _ARRAYS}, world=world)


def write_geometry(path: files.PathLike, geometry: Geometry) -> None:
    if not files.is_hdf5_name(path):
        raise InputError(f"{path}: a geometry table is HDF5, so its name must end in .h5")
    files.write_arrays(path, geometry_arrays(geometry), **_FORMAT, compress=True)


def read_geometry(path: files.PathLike = GENERIC_DETECTOR) -> Geometry:
    """Reads any of the formats, told apart by content because ACTS names its surface JSON `detector.csv`."""
    if str(path) == LIVE_GENERIC:
        return _live_generic_detector()
    geometry = _read_file(path)
    modules = geometry.modules()
    # Angles are among the bounds of round shapes, so only the first two values are sure to be lengths.
    if (
        np.abs(modules.center).max() < _SMALLEST_TRACKER_MM
        and np.abs(modules.bounds[:, :2]).max() < _SMALLEST_MODULE_MM
    ):
        raise InputError(
            f"{path}: every module is tiny and within {_SMALLEST_TRACKER_MM:g} mm of the origin; is it in metres?"
        )
    return geometry


def _read_file(path: files.PathLike) -> Geometry:
    if h5py.is_hdf5(path):
        return geometry_from_arrays(files.read_arrays(path, **_FORMAT, required=_ARRAYS)[0])
    content = tables.read_bytes(path)
    if content[:1024].decode("utf-8-sig", errors="replace").lstrip().startswith("{"):
        return _read_json(path, content)
    return _read_csv(path)


def _from_rows(rows: list[dict[str, Any]], world: World | None) -> Geometry:
    """A boundary that two volumes share may be listed by both."""
    boundaries = {row["geometry_id"]: row for row in rows if not row["sensitive"]}
    if clashes := [row for row in rows if not row["sensitive"] and row != boundaries[row["geometry_id"]]]:
        raise InputError(f"surface {clashes[0]['geometry_id']} appears twice")
    rows = [row for row in rows if row["sensitive"]] + list(boundaries.values())
    for row in rows:
        values, wanted = row["bounds"], len(SHAPES.get(row["shape"], ()))
        if row["shape"] == "Cylinder" and any(values[wanted:]):
            row["shape"] = "bevelled Cylinder"
        if row["shape"] in SHAPES and len(values) < wanted - (row["shape"] == "Trapezoid"):  # Once had no rotation.
            raise InputError(f"surface {row['geometry_id']} has {len(values)} bound values, not {wanted}")
        row["bounds"] = [*values, *[0.0] * BOUND_VALUES][:BOUND_VALUES]
    return make_geometry(**{name: [row[name] for row in rows] for name in _ARRAYS}, world=world)


def _read_csv(path: files.PathLike) -> Geometry:
    required = {"geometry_id": int, "bounds_type": int} | dict.fromkeys((*_CENTER, *_ROTATION, *_BOUNDS[:4]), float)
    optional = {"module_id": int, "extra_id": int} | dict.fromkeys((*_BOUNDS[4:], "module_t"), float)
    table = tables.read_table(path, required, optional)
    ids = table["geometry_id"]
    for column, name in (("module_id", "sensitive"), ("extra_id", "extra")):
        if column in table and (rounded := (ids > 2**53) & (id_field(ids, name) != table[column])).any():
            raise InputError(
                f"{path}: geometry_id {ids[rounded][0]} contradicts its {column}; spreadsheets round long ids"
            )
    shape = np.take(_BOUNDS_TYPES, table["bounds_type"].astype(np.int64), mode="clip")
    bounds = np.column_stack([table[name] for name in _BOUNDS if name in table])
    # ACTS writes -1 for a value that the shape does not have.
    bounds[(shape == "Trapezoid") & (bounds[:, 3] == -1), 3] = 0
    bounds[:, 4:][(shape == "Cylinder")[:, None] & (bounds[:, 4:] == -1)] = 0
    columns = {
        "geometry_id": ids,
        "sensitive": table.get("module_id", id_field(ids, "sensitive")) != 0,
        "shape": shape,
        "center": np.column_stack([table[name] for name in _CENTER]),
        "rotation": np.column_stack([table[name] for name in _ROTATION]),
        "bounds": bounds,
        "thickness": np.maximum(table.get("module_t", np.zeros(len(ids))), 0),
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return _from_rows([dict(zip(columns, row, strict=True)) for row in rows], None)


def _packed_id(fields: dict[str, int] | int) -> int:
    if isinstance(fields, int):
        return fields
    if any(not 0 <= value < 2 ** ID_FIELDS[name][1] for name, value in fields.items()):
        raise ValueError(f"{fields} does not fit a geometry id")
    return sum(value << ID_FIELDS[name][0] for name, value in fields.items())


def _json_row(surface: dict[str, Any]) -> dict[str, Any]:
    geometry_id, material = _packed_id(surface["geo_id"]), surface.get("material") or {}
    return {
        "geometry_id": geometry_id,
        "sensitive": bool(surface.get("sensitive", id_field(np.array(geometry_id, np.uint64), "sensitive"))),
        "shape": surface["bounds"]["type"].removesuffix("Bounds").replace("Radial", "Disc"),
        "center": surface["transform"]["translation"] or [0, 0, 0],
        "rotation": surface["transform"]["rotation"] or [1, 0, 0, 0, 1, 0, 0, 0, 1],
        "bounds": surface["bounds"].get("values") or [],
        "thickness": material["data"][0][0]["thickness"] if material.get("type") == "homogeneous" else 0.0,
    }


def _world(kind: str, values: list[float], center_mm: list[float], rotation: Any) -> World | None:
    """Returns the outermost volume if it is a cylinder about z."""
    if kind != "Cylinder" or any(center_mm[:2]) or abs(np.ravel(rotation)[8]) != 1:
        return None
    return World(2, values[1], center_mm[2] - values[2], center_mm[2] + values[2])


def _read_json(path: files.PathLike, content: bytes) -> Geometry:
    try:
        document, world = json.loads(content), None
        surfaces = [entry["value"] for entry in document["entries"]] if "entries" in document else document["surfaces"]
        for volume in document.get("volumes", []):
            if volume["volume_id"] == document["root_volume_id"]:
                bounds, place = volume["bounds"], volume["transform"]
                world = _world(
                    bounds["kind"], bounds["values"], place["translation"] or [0, 0, 0], place["rotation"] or np.eye(3)
                )
        # Gen3 also lists the pieces that its portals were merged from. They have no id, and lie within those portals.
        is_gen3 = "portals" in document
        return _from_rows([_json_row(s) for s in surfaces if not is_gen3 or s.get("geo_id") or s["sensitive"]], world)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not ACTS' surface or geometry JSON: {cause}") from error


def _import_acts() -> Any:
    try:
        import acts.examples
    except ImportError as error:
        raise InputError("this needs pyacts; in a clone of trackjax, run: pip install '.[acts]'") from error
    return acts


def geometry_from_acts(tracking_geometry: Any, context: Any = None) -> Geometry:
    """Copies every surface of a live `acts.TrackingGeometry`, as aligned in `context` or else nominal."""
    context = context or _import_acts().GeometryContext.dangerouslyDefaultConstruct()
    rows: dict[int, dict[str, Any]] = {}

    def placement(placed: Any) -> tuple[list[float], list[float]]:
        transform = placed.localToGlobalTransform(context)
        center, rotation = transform.translation, transform.rotation
        return [center[i] for i in range(3)], [rotation[i, j] for i in range(3) for j in range(3)]

    def visit(surface: Any) -> None:
        values = (surface.geometryId.value, surface.isSensitive, surface.bounds.type.name, *placement(surface))
        rows[values[0]] = dict(zip(_ARRAYS, (*values, surface.bounds.values(), surface.thickness), strict=True))

    tracking_geometry.visitSurfaces(visit, False)
    top = tracking_geometry.highestTrackingVolume
    bounds = top.volumeBounds
    return _from_rows(list(rows.values()), _world(bounds.type().name, bounds.values(), *placement(top)))


def _live_generic_detector() -> Geometry:
    acts = _import_acts()
    detector = acts.examples.GenericDetector(logLevel=acts.logging.WARNING)  # Owns the surfaces; must outlive the copy.
    return geometry_from_acts(detector.trackingGeometry())
