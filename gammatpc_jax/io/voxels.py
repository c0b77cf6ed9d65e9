"""Voxels and their truth, as tables or in HDF5."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator

import numpy as np

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Truth, Voxels, arrays_of
from gammatpc_jax.io import columns
from trackjax import files, ragged, streams, tables
from trackjax.errors import InputError

_KIND, _VERSION = "gammatpc voxels", 1
_REQUIRED = ("offsets", "xyz_mm", "charge_e", "event")
_TRUTH_FIELDS = [field.name for field in dataclasses.fields(Truth)]
_NUMBER_COLUMNS = [*columns.names("{}_mm"), "charge_e"]


def _voxel_arrays(voxels: Voxels) -> dict[str, object]:
    return {**arrays_of(voxels), **({} if voxels.truth is None else {"truth": arrays_of(voxels.truth)})}


def _voxel_columns(voxels: Voxels) -> dict[str, np.ndarray]:
    event = np.repeat(voxels.event, np.diff(voxels.offsets))
    return {"event": event, **columns.split("{}_mm", voxels.xyz_mm), "charge_e": voxels.charge_e}


def _truth_columns(voxels: Voxels) -> dict[str, np.ndarray]:
    truth = voxels.truth
    assert truth is not None
    vectors = columns.split("head_{}_mm", truth.head_mm) | columns.split("dir_{}", truth.direction)
    return {"event": voxels.event, "energy_keV": truth.energy_keV, "drift_mm": truth.drift_mm, **vectors}


def _as_truth_name(path: files.PathLike) -> files.PathLike:
    if files.is_hdf5_name(path):
        raise InputError(f"{path}: the truth is a table, so name it .csv; HDF5 voxels hold their truth themselves")
    return path


@contextlib.contextmanager
def voxels_writer(
    path: files.PathLike, detector: Detector | None, *, truth: files.PathLike | None = None
) -> Iterator[Callable[[Voxels], None]]:
    """Yields a function that appends voxels, and their `truth` to a table. Neither appears until both are whole."""
    is_hdf5, metadata = files.is_hdf5_name(path), {"detector": dataclasses.asdict(detector)} if detector else {}
    with contextlib.ExitStack() as stack:
        truth_scratch = stack.enter_context(files.atomic_output(_as_truth_name(truth))) if truth else None
        append_voxels = stack.enter_context(
            streams.array_writer(path, kind=_KIND, version=_VERSION, metadata=metadata)
            if is_hdf5
            else tables.table_writer(path)
        )
        append_truth = stack.enter_context(tables.table_writer(truth_scratch)) if truth_scratch else None

        def append(voxels: Voxels) -> None:
            with files.explaining_full_disk(path):  # Or the truth's writer, which is the innermost, would be blamed.
                append_voxels(_voxel_arrays(voxels) if is_hdf5 else _voxel_columns(voxels))
            if append_truth:
                append_truth(_truth_columns(voxels))

        yield append


def write_voxels(path: files.PathLike, voxels: Voxels) -> None:
    """Writes a table, or HDF5 if the name ends in `.h5`. Only HDF5 holds the detector, the truth and empty events."""
    with voxels_writer(path, voxels.detector) as append:
        append(voxels)


def read_voxels(path: files.PathLike, truth: files.PathLike | None = None) -> Voxels:
    """Reads a table, whose rows may be in any order, or HDF5; and a table of truth for its events, if one is named."""
    [voxels] = voxel_chunks(path, streams.WHOLE)
    return voxels if truth is None else dataclasses.replace(voxels, truth=_read_truth(truth, voxels.event))


def voxel_chunks(path: files.PathLike, limit: streams.Limit) -> Iterator[Voxels]:
    """Yields HDF5 voxels in chunks. A table is one chunk of any size, since an event's rows may be anywhere in it."""
    if not files.is_hdf5_name(path):
        yield _read_table(path)
        return
    opened = files.opening_hdf5(path, kind=_KIND, version=_VERSION, required=_REQUIRED)
    with opened as (file, metadata), streams.naming(path):
        truth_names = [f"truth/{name}" for name in _TRUTH_FIELDS if "truth" in file]
        if missing := [name.removeprefix("truth/") for name in truth_names if name not in file]:
            raise InputError(f"the group truth lacks {', '.join(missing)}")
        detector = Detector(**metadata["detector"]) if "detector" in metadata else None
        chunks = streams.read_chunks(file, limit, per_item=["event", *truth_names], per_row=["charge_e", "xyz_mm"])
        for arrays, span in chunks:
            truth = Truth(*map(arrays.pop, truth_names)) if truth_names else None
            voxels = Voxels(**arrays, detector=detector, truth=truth)
            voxels.check(span.items.start, span.rows.start)
            yield voxels


def _read_table(path: files.PathLike) -> Voxels:
    kinds = {"event": tables.Names} | dict.fromkeys(_NUMBER_COLUMNS, float)
    parts = [chunk.columns(kinds) for chunk in tables.table_chunks(path, kinds)]
    event, offsets, rows = _grouped([part.pop("event") for part in parts])
    xyz_mm, charge_e = np.empty((len(rows), 3)), np.empty(len(rows))
    for name, column in zip(_NUMBER_COLUMNS, (*xyz_mm.T, charge_e), strict=True):  # One at a time saves memory.
        column[:] = np.concatenate([part.pop(name) for part in parts])[rows]
    return Voxels(offsets, xyz_mm, charge_e, event)


def _grouped(chunks: list[tables.Names]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Is `ragged.group_by_name` of all chunks' rows, but sorts only the names that are distinct in each chunk."""
    event, offsets, order = ragged.group_by_name(np.concatenate([names.distinct for names in chunks]))
    starts = np.cumsum([len(names.distinct) for names in chunks])[:-1]
    events = np.split(ragged.owners(offsets)[np.argsort(order)].astype(np.int32), starts)
    owner = np.concatenate([own[names.index_of_row] for own, names in zip(events, chunks, strict=True)])
    return event, ragged.offsets_from_counts(np.bincount(owner)), np.argsort(owner, kind="stable")


def _read_truth(path: files.PathLike, events: np.ndarray) -> Truth:
    numeric = ["energy_keV", "drift_mm", *columns.names("head_{}_mm"), *columns.names("dir_{}")]
    table = tables.read_table(path, {"event": str} | dict.fromkeys(numeric, float))
    row_of = {name: row for row, name in enumerate(table["event"])}
    if len(row_of) < len(table["event"]):
        twice = next(name for row, name in enumerate(table["event"]) if row_of[name] != row)
        raise InputError(f"{path} has two rows for event {twice}")
    if missing := [name for name in map(str, events) if name not in row_of]:
        raise InputError(f"{path} has no row for event {missing[0]}")
    if unused := len(row_of) - len(events):
        logging.getLogger(__name__).warning("%d events in %s have no voxels, and are left out", unused, path)
    rows = np.array([row_of[str(name)] for name in events])
    table = {name: values[rows] for name, values in table.items()}
    truth = Truth(
        table["energy_keV"], table["drift_mm"], columns.join("head_{}_mm", table), columns.join("dir_{}", table)
    )
    if (bad := (truth.energy_keV <= 0) | ~truth.direction.any(axis=1)).any():
        raise InputError(f"{path}: event {events[bad.argmax()]} has no energy or no direction")
    return truth
