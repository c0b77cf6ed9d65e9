"""A detector as a flat list of surfaces, in ACTS' conventions."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from trackjax.errors import InputError

MAX_SURFACES = 1_000_000
MAX_SIZE_MM = 1e5
BOUND_VALUES = 7

# ACTS' bounds, and the meaning of their values in `Geometry.bounds`.
SHAPES = {
    "Rectangle": ("min_x", "min_y", "max_x", "max_y"),
    "Trapezoid": ("half_x_at_min_y", "half_x_at_max_y", "half_y", "rotation"),
    "Disc": ("min_r", "max_r", "half_phi", "average_phi"),
    "Annulus": ("min_r", "max_r", "min_phi", "max_phi", "average_phi", "origin_x", "origin_y"),
    "Cylinder": ("r", "half_z", "half_phi", "average_phi"),
}

# The first bit and the width of each field of a geometry id.
ID_FIELDS = {
    "volume": (56, 8),
    "boundary": (48, 8),
    "layer": (36, 12),
    "approach": (28, 8),
    "sensitive": (8, 20),
    "extra": (0, 8),
}


def id_field(geometry_id: np.ndarray, name: str) -> np.ndarray:
    """Returns one field of each id."""
    first_bit, bits = ID_FIELDS[name]
    return (geometry_id >> np.uint64(first_bit)) & np.uint64(2**bits - 1)


class World(NamedTuple):
    """The cylinder, about a coordinate axis, that tracks end on leaving."""

    axis: int  # 0, 1 or 2 for x, y or z.
    radius_mm: float
    low_mm: float
    high_mm: float


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """Surfaces in the order of their ids. Build one with `make_geometry`, which checks it."""

    geometry_id: np.ndarray  # `[surfaces]`, uint64.
    sensitive: np.ndarray  # `[surfaces]`
    shape: np.ndarray  # `[surfaces]`, keys of `SHAPES`.
    center: np.ndarray  # `[surfaces, 3]`, mm.
    rotation: np.ndarray  # `[surfaces, 3, 3]`: global = center + rotation @ local; local z is the normal or the axis.
    bounds: np.ndarray  # `[surfaces, 7]`, mm and radians, padded with zeros.
    thickness: np.ndarray  # `[surfaces]`, mm.
    world: World | None = None  # None if the source does not say.

    def __len__(self) -> int:
        return len(self.geometry_id)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: values for name, values in vars(self).items() if name != "world"}

    def modules(self) -> "Geometry":
        """Returns the sensitive surfaces alone."""
        return Geometry(**{name: values[self.sensitive] for name, values in self.arrays().items()}, world=self.world)

    def summary(self) -> list[dict[str, Any]]:
        """Returns one row for each kind of surface."""
        kinds = collections.Counter(zip(self.sensitive.tolist(), self.shape.tolist(), strict=True))
        return [
            {"surfaces": count, "role": "sensitive" if sensitive else "passive", "shape": shape}
            for (sensitive, shape), count in sorted(kinds.items(), reverse=True)
        ]

    def contains(self, geometry_id: np.ndarray) -> np.ndarray:
        return self.geometry_id.take(np.searchsorted(self.geometry_id, geometry_id), mode="clip") == geometry_id

    def rows_of(self, geometry_id: np.ndarray) -> np.ndarray:
        """Returns each id's row, and -1 for id 0, which stands for no surface."""
        rows = np.searchsorted(self.geometry_id, geometry_id)
        unknown = (self.geometry_id.take(rows, mode="clip") != geometry_id) & (geometry_id != 0)
        if unknown.any():
            raise InputError(
                f"surface {geometry_id[unknown][0]} is not in this geometry: the tracks are from another "
                "detector, or from another numbering of it (ACTS' Gen1 and Gen3 ids differ)"
            )
        return np.where(geometry_id == 0, -1, rows).astype(np.int32)

    def difference_from(self, other: "Geometry") -> str | None:
        """Says how the modules of two geometries differ, beyond the rounding of a CSV file; None if they do not."""
        ours, theirs = self.modules(), other.modules()
        if len(ours) != len(theirs):
            return f"{len(ours)} modules against {len(theirs)}"
        for name, tolerance in (
            ("geometry_id", 0),
            ("shape", 0),
            ("center", 1e-3),
            ("rotation", 1e-6),
            ("bounds", 1e-3),
        ):
            a, b = ours.arrays()[name], theirs.arrays()[name]
            differs = np.abs(a - b) > tolerance if tolerance else a != b
            if differs.any():
                return f"module {ours.geometry_id[np.argwhere(differs)[0, 0]]} has another {name}"
        return None


def make_geometry(
    *,
    geometry_id: Any,
    shape: Any,
    center: Any,
    rotation: Any,
    bounds: Any,
    sensitive: Any = True,
    thickness: Any = 0.0,
    world: World | None = None,
) -> Geometry:
    """Checks and sorts surfaces. The arguments are `Geometry`'s fields; `bounds` may have fewer columns."""
    geometry_id = np.asarray(geometry_id, None if isinstance(geometry_id, np.ndarray) else np.uint64)
    count = geometry_id.size
    if not 0 < count <= MAX_SURFACES:
        raise InputError(f"a geometry has from 1 to {MAX_SURFACES:,} surfaces, not {count:,}")
    if geometry_id.dtype.kind not in "iu" or geometry_id.ndim != 1:
        raise InputError("geometry ids must be a list of integers; floats lose their digits")
    try:
        bounds = np.asarray(bounds, np.float64)
        arrays = {
            "geometry_id": geometry_id.astype(np.uint64),
            "sensitive": np.broadcast_to(np.asarray(sensitive, bool), count),
            "shape": np.broadcast_to(np.asarray(shape, str), count),
            "center": np.asarray(center, np.float64).reshape(count, 3),
            "rotation": np.asarray(rotation, np.float64).reshape(count, 3, 3),
            "bounds": np.pad(bounds, ((0, 0), (0, BOUND_VALUES - bounds.shape[-1]))).reshape(count, BOUND_VALUES),
            "thickness": np.broadcast_to(np.asarray(thickness, np.float64), count),
        }
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"the arrays do not describe {count} surfaces: {error}") from error
    order = np.argsort(arrays["geometry_id"])
    geometry = Geometry(**{name: values[order] for name, values in arrays.items()}, world=world)
    for name, values in SHAPES.items():
        geometry.bounds[geometry.shape == name, len(values) :] = 0
    _check(geometry)
    return geometry


def _check(geometry: Geometry) -> None:
    ids = geometry.geometry_id
    if (unsupported := ~np.isin(geometry.shape, list(SHAPES))).any():
        raise InputError(
            f"surface {ids[unsupported][0]} has {geometry.shape[unsupported][0]} bounds, which are not supported; "
            f"these are: {', '.join(SHAPES)}"
        )
    numbers = np.column_stack([geometry.center, geometry.bounds, geometry.thickness])
    skew = geometry.rotation @ geometry.rotation.transpose(0, 2, 1) - np.eye(3)
    for valid, problem in (
        (ids != 0, "has id 0, which stands for no surface"),
        (np.append(ids[1:] != ids[:-1], True), "appears twice"),
        ((np.abs(numbers) <= MAX_SIZE_MM).all(axis=1), f"has a value that is not finite or over {MAX_SIZE_MM:g} mm"),
        ((np.abs(skew) < 1e-4).all(axis=(1, 2)), "has a rotation that is not orthonormal"),
        (_has_area(geometry), "has bounds that enclose nothing"),
        (geometry.thickness >= 0, "has a negative thickness"),
    ):
        if not valid.all():
            raise InputError(f"surface {ids[~valid][0]} {problem}")
    if not geometry.sensitive.any():
        raise InputError("the geometry has no sensitive surface")


def _has_area(geometry: Geometry) -> np.ndarray:
    a, b, c, d = geometry.bounds.T[:4]
    tests = {
        "Rectangle": (a < c) & (b < d),
        "Trapezoid": (a >= 0) & (b >= 0) & (a + b > 0) & (c > 0),
        "Disc": (a >= 0) & (a < b) & (c > 0),
        "Annulus": (a >= 0) & (a < b) & (c < d),
        "Cylinder": (a > 0) & (b > 0) & (c > 0),
    }
    return np.any([(geometry.shape == name) & valid for name, valid in tests.items()], axis=0)
