"""Particles, hits and tracks: our HDF5 and CSV, ACTS' CSVs, and the logger CSV of the paper's authors."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from acts_nav_jax.geometry.surfaces import Geometry
from acts_nav_jax.io.fields import field_arrays, field_from_arrays
from acts_nav_jax.propagation.fields import Field
from acts_nav_jax.tracks import Hits, Particles, Steps, Tracks, make_particles, steps_of
from trackjax import files, ragged, streams, tables
from trackjax.errors import InputError

_FORMAT: dict[str, Any] = {"kind": "tracker tracks", "version": 1}
_START = tuple(f"start_{name}" for name in Particles._fields)
_HITS = Hits._fields[:5]
_PARTICLE_COLUMNS = dict.fromkeys(("vx", "vy", "vz", "px", "py", "pz", "q"), float)
_MASS = {"m": float}  # Only a sign of the unit.
_MASSES_MEV = (105.658, 139.570, 493.677, 938.272)  # Of the muon, pion, kaon and proton.
_MOST_USUAL_GEV = 14_000.0
_BARCODE = dict.fromkeys(
    ("particle_id", *(f"particle_id_{part}" for part in ("pv", "sv", "part", "gen", "subpart"))), int
)
_SENSITIVE_BITS_2021 = np.uint64(2**28 - 1)


class StoredTracks(NamedTuple):
    tracks: Tracks
    field: Field | None  # None if the file does not say.
    settings: dict[str, Any]  # The config's `seed`, `navigate` and `material`, if we made the file.


def _track_arrays(tracks: Tracks) -> dict[str, np.ndarray]:
    per_hit = {name: values for name, values in tracks.hits._asdict().items() if values is not None}
    return dict(zip(_START, tracks.start, strict=True)) | per_hit


def _hit_columns(hits: Hits, first_track: int) -> dict[str, np.ndarray]:
    columns = {"track": first_track + hits.track, "geometry_id": hits.geometry_id}
    columns |= zip(("x_mm", "y_mm", "z_mm"), hits.position_mm.T, strict=True)
    columns |= zip(("dir_x", "dir_y", "dir_z", "qop"), (*hits.direction.T, hits.qop), strict=True)
    if hits.path_mm is not None and hits.local is not None:
        columns |= {"path_mm": hits.path_mm, "loc0": hits.local[:, 0], "loc1": hits.local[:, 1]}
    return columns


@contextlib.contextmanager
def tracks_writer(
    path: files.PathLike, field: Field | None, settings: dict[str, Any]
) -> Iterator[Callable[[Tracks], None]]:
    """Yields a function that appends tracks to a file, which appears only if the block succeeds."""
    if files.is_hdf5_name(path):
        fixed = {} if field is None else {"field": field_arrays(field)}
        with streams.array_writer(path, **_FORMAT, metadata=settings, fixed=fixed) as append_arrays:
            yield lambda tracks: append_arrays(_track_arrays(tracks))
        return
    written = 0

    def append(tracks: Tracks) -> None:
        nonlocal written
        append_columns(_hit_columns(tracks.hits, written))
        written += len(tracks.start.qop)

    with tables.table_writer(path) as append_columns:
        yield append


def write_tracks(path: files.PathLike, stored: StoredTracks) -> None:
    """Writes HDF5 if the name asks for it, and otherwise the hits as CSV."""
    with tracks_writer(path, stored.field, stored.settings) as append:
        append(stored.tracks)


def _checked_hits(hits: Hits) -> Hits:
    if hits.geometry_id.dtype.kind not in "iu" or hits.geometry_id.dtype.itemsize != 8:
        raise InputError(f"geometry_id is {hits.geometry_id.dtype}, which cannot hold 64-bit ids")
    rows = len(hits.geometry_id)
    for name, shape in {
        "geometry_id": (rows,),
        "position_mm": (rows, 3),
        "direction": (rows, 3),
        "qop": (rows,),
    }.items():
        if (values := getattr(hits, name)).shape != shape or not np.isfinite(values).all():
            raise InputError(f"{name} must be finite and of shape {shape}")
    return hits._replace(geometry_id=hits.geometry_id.astype(np.uint64))


def _starts(arrays: dict[str, np.ndarray], first_track: int = 0) -> Particles:
    position_mm, direction, qop = (arrays[name] for name in _START)
    return make_particles(position_mm, direction, qop, first_track)


def read_tracks(path: files.PathLike) -> StoredTracks:
    """Reads HDF5 tracks."""
    with files.opening_hdf5(path, **_FORMAT, required=(*_START, *_HITS)) as (file, settings), streams.naming(path):
        [(arrays, _)] = streams.read_chunks(file, streams.WHOLE, per_item=_START, per_row=Hits._fields[1:])
        hits = _checked_hits(Hits(**{name: arrays[name] for name in Hits._fields if name in arrays}))
        field = field_from_arrays(files.load(file["field"])) if "field" in file else None
        return StoredTracks(Tracks(_starts(arrays), hits), field, settings)


def _vectors(table: dict[str, np.ndarray], prefix: str) -> np.ndarray:
    return np.column_stack([table[prefix + axis] for axis in "xyz"])


def _particles(
    position_mm: np.ndarray, momentum_gev: np.ndarray, charge: np.ndarray, first_track: int = 0
) -> Particles:
    qop = charge / np.maximum(np.linalg.norm(momentum_gev, axis=1), 1e-300)
    return make_particles(position_mm, momentum_gev, qop, first_track)


def particle_chunks(path: files.PathLike, limit: streams.Limit) -> Iterator[Particles]:
    """Yields the starts of HDF5 tracks within the `limit`, or ACTS' particles CSV some megabytes at a time."""
    if h5py.is_hdf5(path):
        with files.opening_hdf5(path, **_FORMAT, required=_START) as (file, _), streams.naming(path):
            for arrays, span in streams.read_chunks(file, limit, per_item=_START):
                yield _starts(arrays, span.items.start)
        return
    first_track = 0
    for chunk in tables.table_chunks(path, _PARTICLE_COLUMNS):
        table = chunk.columns(_PARTICLE_COLUMNS)
        with contextlib.suppress(InputError):  # The masses need not be there, nor be numbers.
            table |= chunk.columns(_MASS)
        if len(table["q"]):
            _check_gev(path, table)
            yield _particles(_vectors(table, "v"), _vectors(table, "p"), table["q"], first_track)
        first_track += len(table["q"])


def _check_gev(path: files.PathLike, table: dict[str, np.ndarray]) -> None:
    """A few rows, or rows of one momentum, may be stiff on purpose."""
    momenta = np.linalg.norm(_vectors(table, "p"), axis=1)[table["q"] != 0]
    if len(momenta) >= 5 and np.median(momenta) > _MOST_USUAL_GEV and momenta.max() > 1.01 * momenta.min():
        raise InputError(f"{path}: the median momentum is {np.median(momenta):,.0f} GeV; is the file in MeV?")
    if np.isclose(table.get("m", np.zeros(1))[:, None], _MASSES_MEV, rtol=1e-3).any():
        raise InputError(f"{path}: the masses in m are in MeV; give momenta in GeV, and masses too or none")


def read_particles(path: files.PathLike) -> Particles:
    """Reads ACTS' particles CSV, or the starts of HDF5 tracks."""
    return Particles(*map(np.concatenate, zip(*particle_chunks(path, streams.WHOLE), strict=True)))


def read_acts_event(hits_path: files.PathLike, particles_path: files.PathLike) -> Tracks:
    """Joins ACTS' hits and particles CSVs of one event on the particles' barcodes."""
    particles = tables.read_table(particles_path, _PARTICLE_COLUMNS, _BARCODE | _MASS)
    _check_gev(particles_path, particles)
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
        if b"start_id" in tables.opening_bytes(path).lower():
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
