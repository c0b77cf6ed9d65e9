"""Voxels and their truth, as tables or in HDF5."""

import dataclasses
import logging

import numpy as np

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Truth, Voxels, arrays_of
from gammatpc_jax.io import columns
from trackjax import files, ragged, tables
from trackjax.errors import InputError

_KIND, _VERSION = "gammatpc voxels", 1
_REQUIRED = ("offsets", "xyz_mm", "charge_e", "event")


def write_voxels(path: files.PathLike, voxels: Voxels) -> None:
    """Writes a table, or HDF5 if the name ends in `.h5`. Only HDF5 holds the detector, the truth and empty events."""
    if files.is_hdf5_name(path):
        truth = {} if voxels.truth is None else {"truth": arrays_of(voxels.truth)}
        metadata = {} if voxels.detector is None else {"detector": dataclasses.asdict(voxels.detector)}
        files.write_arrays(path, arrays_of(voxels) | truth, kind=_KIND, version=_VERSION, metadata=metadata)
    else:
        event = np.repeat(voxels.event, np.diff(voxels.offsets))
        tables.write_table(path, {"event": event, **columns.split("{}_mm", voxels.xyz_mm), "charge_e": voxels.charge_e})


def write_truth(path: files.PathLike, voxels: Voxels) -> None:
    """Writes the voxels' truth as a table."""
    assert voxels.truth is not None
    if files.is_hdf5_name(path):
        raise InputError(f"{path}: the truth is a table, so name it .csv; HDF5 voxels hold their truth themselves")
    truth = voxels.truth
    vectors = columns.split("head_{}_mm", truth.head_mm) | columns.split("dir_{}", truth.direction)
    tables.write_table(
        path, {"event": voxels.event, "energy_keV": truth.energy_keV, "drift_mm": truth.drift_mm, **vectors}
    )


def read_voxels(path: files.PathLike, truth: files.PathLike | None = None) -> Voxels:
    """Reads a table, whose rows may be in any order, or HDF5; and a table of truth for its events, if one is named."""
    voxels = _read_hdf5(path) if files.is_hdf5_name(path) else _read_table(path)
    try:
        voxels.check()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    voxels = dataclasses.replace(voxels, offsets=voxels.offsets.astype(np.int64))
    return voxels if truth is None else dataclasses.replace(voxels, truth=_read_truth(truth, voxels.event))


def _read_hdf5(path: files.PathLike) -> Voxels:
    arrays, metadata = files.read_arrays(path, kind=_KIND, version=_VERSION, required=_REQUIRED)
    known = [field.name for field in dataclasses.fields(Truth)]
    if missing := [name for name in known if "truth" in arrays and name not in arrays["truth"]]:
        raise InputError(f"{path}: the group truth lacks {', '.join(missing)}")
    return Voxels(
        **{name: arrays[name] for name in _REQUIRED},
        detector=Detector(**metadata["detector"]) if "detector" in metadata else None,
        truth=Truth(*(arrays["truth"][name] for name in known)) if "truth" in arrays else None,
    )


def _read_table(path: files.PathLike) -> Voxels:
    table = tables.read_table(path, {"event": str} | dict.fromkeys([*columns.names("{}_mm"), "charge_e"], float))
    event, offsets, rows = ragged.group_by_name(table["event"])
    return Voxels(offsets, columns.join("{}_mm", table).take(rows, axis=0), table["charge_e"][rows], event)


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
