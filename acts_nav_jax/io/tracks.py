"""Particles, hits and tracks: our HDF5 and CSV, ACTS' CSVs, and the logger CSV of the paper's authors."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.io.fields import field_arrays, field_from_arrays
from acts_nav_jax.propagation.fields import Field
from acts_nav_jax.tracks import Hits, Particles, Steps, Tracks, make_particles, steps_of
from trackjax import files, ragged, tables
from trackjax.errors import InputError

_FORMAT: dict[str, Any] = {"kind": "tracker tracks", "version": 1}
_START = tuple(f"start_{name}" for name in Particles._fields)
_HITS = Hits._fields[:5]
_PARTICLE_COLUMNS = dict.fromkeys(("vx", "vy", "vz", "px", "py", "pz", "q"), float)
_BARCODE = dict.fromkeys(
    ("particle_id", *(f"particle_id_{part}" for part in ("pv", "sv", "part", "gen", "subpart"))), int
)
_SENSITIVE_BITS_2021 = np.uint64(2**28 - 1)


class StoredTracks(NamedTuple):
    tracks: Tracks
    field: Field | None  # None if the file does not say.
    settings: dict[str, Any]  # The config's `seed`, `navigate` and `material`, if we made the file.


def write_tracks(path: files.PathLike, stored: StoredTracks) -> None:
    """Writes HDF5 if the name asks for it, and otherwise the hits as CSV."""
    start, hits = stored.tracks
    if files.is_hdf5_name(path):
        arrays: dict[str, Any] = dict(zip(_START, start, strict=True))
        arrays |= {name: values for name, values in hits._asdict().items() if values is not None}
        arrays |= {} if stored.field is None else {"field": field_arrays(stored.field)}
        files.write_arrays(path, arrays, **_FORMAT, metadata=stored.settings)
        return
    columns = {"track": hits.track, "geometry_id": hits.geometry_id}
    columns |= zip(("x_mm", "y_mm", "z_mm"), hits.position_mm.T, strict=True)
    columns |= zip(("dir_x", "dir_y", "dir_z", "qop"), (*hits.direction.T, hits.qop), strict=True)
    if hits.path_mm is not None and hits.local is not None:
        columns |= {"path_mm": hits.path_mm, "loc0": hits.local[:, 0], "loc1": hits.local[:, 1]}
    tables.write_table(path, columns)


def read_tracks(path: files.PathLike) -> StoredTracks:
    """Reads HDF5 tracks."""
    arrays, settings = files.read_arrays(path, **_FORMAT, required=(*_START, *_HITS))
    start = make_particles(*(arrays[name] for name in _START))
    hits = Hits(**{name: arrays[name] for name in Hits._fields if name in arrays})
    if hits.geometry_id.dtype.kind not in "iu" or hits.geometry_id.dtype.itemsize != 8:
        raise InputError(f"{path}: geometry_id is {hits.geometry_id.dtype}, which cannot hold 64-bit ids")
    rows = hits.geometry_id.size
    ragged.check_offsets(hits.offsets, items=len(start.qop), rows=rows)
    for name, shape in (
        ("geometry_id", (rows,)),
        ("position_mm", (rows, 3)),
        ("direction", (rows, 3)),
        ("qop", (rows,)),
    ):
        if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise InputError(f"{path}: {name} must be finite and of shape {shape}")
    hits = hits._replace(offsets=hits.offsets.astype(np.int64), geometry_id=hits.geometry_id.astype(np.uint64))
    return StoredTracks(
        Tracks(start, hits), field_from_arrays(arrays["field"]) if "field" in arrays else None, settings
    )


def _vectors(table: dict[str, np.ndarray], prefix: str) -> np.ndarray:
    return np.column_stack([table[prefix + axis] for axis in "xyz"])


def _particles(position_mm: np.ndarray, momentum_gev: np.ndarray, charge: np.ndarray) -> Particles:
    return make_particles(position_mm, momentum_gev, charge / np.maximum(np.linalg.norm(momentum_gev, axis=1), 1e-300))


def read_particles(path: files.PathLike) -> Particles:
    """Reads ACTS' particles CSV, or the starts of HDF5 tracks."""
    if h5py.is_hdf5(path):
        return read_tracks(path).tracks.start
    table = tables.read_table(path, _PARTICLE_COLUMNS)
    return _particles(_vectors(table, "v"), _vectors(table, "p"), table["q"])


def read_acts_event(hits_path: files.PathLike, particles_path: files.PathLike) -> Tracks:
    """Joins ACTS' hits and particles CSVs of one event on the particles' barcodes."""
    particles = tables.read_table(particles_path, _PARTICLE_COLUMNS, _BARCODE)
    columns = {"geometry_id": int} | dict.fromkeys(("tx", "ty", "tz", "tpx", "tpy", "tpz", "index"), float)
    hits = tables.read_table(hits_path, columns, _BARCODE | {"tt": float}, may_be_empty=True)
    if not (parts := [name for name in _BARCODE if name in particles and name in hits]):
        raise InputError(f"{hits_path} and {particles_path} share no particle_id column")
    count = len(particles["q"])
    barcodes = np.column_stack([np.concatenate([particles[name], hits[name]]) for name in parts])
    _, first, numbers = np.unique(barcodes, axis=0, return_index=True, return_inverse=True)
    track = first[numbers.ravel()]
    if (track[:count] != np.arange(count)).any():
        raise InputError(f"{particles_path} lists a particle id twice; give one event a file")
    track = track[count:]
    # Time orders the hits where the simulation has left `index` unset.
    rows = np.lexsort((hits.get("tt", hits["index"]), hits["index"], track))[: (track < count).sum()]
    if len(track) and not len(rows):
        raise InputError(f"no hit in {hits_path} belongs to a particle in {particles_path}")
    if len(rows) < len(track):
        warnings.warn(f"{hits_path}: left out {len(track) - len(rows)} hits of unlisted particles", stacklevel=2)
    states = _particles(_vectors(hits, "t")[rows], _vectors(hits, "tp")[rows], particles["q"][track[rows]])
    offsets = ragged.offsets_from_counts(np.bincount(track[rows], minlength=count))
    start = _particles(_vectors(particles, "v"), _vectors(particles, "p"), particles["q"])
    return Tracks(start, Hits(offsets, hits["geometry_id"][rows], *states))


def read_logger_steps(path: files.PathLike, geometry: Geometry) -> Steps:
    """Reads the authors' log, whose rows are steps in path order. Steps via passive surfaces are joined."""
    numbers = (*(prefix + axis for prefix in ("pos_", "dir_") for axis in "xyz"), "qop")
    table = tables.read_table(path, {"start_id": int, "end_id": int} | dict.fromkeys(numbers, float))
    ids = np.stack([table["start_id"], table["end_id"]])
    if ids[0, 0] != 0 or (ids[0, 1:] != ids[1, :-1])[ids[0, 1:] != 0].any():
        raise InputError(f"{path}: each track must open with start_id 0, and each step start where the last one ended")
    # In 2021 the sensitive field lay 8 bits lower.
    modern = (ids & ~_SENSITIVE_BITS_2021) | ((ids & _SENSITIVE_BITS_2021) << np.uint64(8))
    modules = geometry.modules()
    ids = max((ids, modern), key=lambda choice: modules.contains(choice).sum())
    is_passive = ((ids & _SENSITIVE_BITS_2021) == 0) & ~modules.contains(ids)
    track = np.cumsum(ids[0] == 0) - 1
    arrivals = np.append(np.flatnonzero(~is_passive[1]), len(track))
    arrival = arrivals[np.searchsorted(arrivals, np.arange(len(track)))]
    next_id = np.append(ids[1], np.uint64(0))[arrival] * (np.append(track, -1)[arrival] == track)
    states = make_particles(_vectors(table, "pos_"), _vectors(table, "dir_"), table["qop"])
    return Steps(track, ids[0], *states, next_id).take((ids[0] == 0) | ~is_passive[0])


def on_modules(tracks: Tracks, geometry: Geometry) -> Tracks:
    """Drops the crossings of passive surfaces."""
    hits = tracks.hits
    return Tracks(tracks.start, hits.where(geometry.sensitive[geometry.rows_of(hits.geometry_id)]))


def _particles_beside(hits_path: Path) -> Path:
    before, is_hits, after = hits_path.name.rpartition("hits")
    if not is_hits:
        raise InputError(f"{hits_path} is neither HDF5 tracks nor a logger CSV; if it is ACTS' hits, give --particles")
    paths = [hits_path.with_name(f"{before}particles{kind}{after}") for kind in ("_simulated", "_initial", "")]
    return next((path for path in paths if path.exists()), paths[-1])


def read_steps(path: Path, geometry: Geometry, *, particles: Path | None = None) -> tuple[Steps, Field | None]:
    """Reads training data in any form, and its field if the file records one.

    `path` is HDF5 tracks, a logger CSV, ACTS' hits CSV, or a folder of those. ACTS' particles lie beside its hits, with
    "particles", "particles_simulated" or "particles_initial" for "hits" in the name,
    unless `particles` says otherwise.
    """
    if not path.is_dir():
        if h5py.is_hdf5(path):
            stored = read_tracks(path)
            return steps_of(on_modules(stored.tracks, geometry)), stored.field
        if b"start_id" in tables.read_bytes(path)[: 2**16].lower():
            return read_logger_steps(path, geometry), None
    parts, tracks, events = [], 0, sorted(path.glob("*hits.csv*")) if path.is_dir() else [path]
    if particles and len(events) > 1:
        raise InputError(f"--particles is one event's, and {path} holds {len(events)}; put each beside its hits")
    for hits_path in events:
        event = read_acts_event(hits_path, particles or _particles_beside(hits_path))
        steps = steps_of(on_modules(event, geometry))
        parts.append(steps._replace(track=steps.track + tracks))
        tracks += len(event.start.qop)
    if not parts:
        raise InputError(f"{path} holds no *hits.csv")
    return Steps(*map(np.concatenate, zip(*parts, strict=True))), None
