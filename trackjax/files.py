"""Outputs that appear whole or not at all, and HDF5 files that carry their format's name and version."""

import contextlib
import errno
import glob
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from trackjax.errors import InputError

PathLike = str | Path
HDF5_SUFFIXES = (".h5", ".hdf5")
_SCRATCH_DIGITS = 8
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_hdf5_name(path: PathLike) -> bool:
    """Returns whether the name asks for HDF5."""
    return Path(path).suffix.lower() in HDF5_SUFFIXES


def refuse_overwriting(*, inputs: Iterable[PathLike | None], outputs: Iterable[PathLike | None]) -> None:
    """Raises if an output is also an input or another output. `None` stands for a file not asked for."""
    taken = {Path(path).resolve() for path in inputs if path is not None}
    for path in filter(None, outputs):
        if Path(path).resolve() in taken:
            raise InputError(f"{path} is already an input or output of this command; choose another name")
        taken.add(Path(path).resolve())


@contextlib.contextmanager
def explaining_full_disk(path: PathLike) -> Iterator[None]:
    """Turns a write's failure for lack of room, in whichever library's words, into a message that says what to do."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        causes = [os.strerror(number) for number in _NO_ROOM if os.strerror(number) in str(error)]
        if not causes:
            raise
        advice = "What was saved before is intact: make room, then run the same command"
        raise InputError(f"the disk has no room for {path} ({causes[0]}). {advice}") from error


def remove_scratch(path: Path) -> None:
    """Removes what killed writers of `path` left. The caller must know that none is at work."""
    for scratch in path.parent.glob(f".{'[0-9a-f]' * _SCRATCH_DIGITS}.{glob.escape(path.name)}"):
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_output(path: PathLike) -> Iterator[Path]:
    """Yields a scratch name with the same suffixes, which replaces `path` only if the block succeeds.

    Nest several to have them all written before any appears.
    """
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; give a file name")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(_SCRATCH_DIGITS // 2)}.{path.name}")
    try:
        with explaining_full_disk(path):
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())  # A network disk may report that it is full only now.
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Writes UTF-8 text atomically."""
    with atomic_output(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: PathLike, content: Any) -> None:
    """Writes indented, strict JSON atomically."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@contextlib.contextmanager
def creating_hdf5(
    path: PathLike, *, kind: str, version: int, metadata: Mapping[str, Any] | None = None
) -> Iterator[h5py.File]:
    """Yields an empty file of format `kind`, with `metadata` as JSON, which appears only if the block succeeds."""
    # With a cache of chunks, a full disk would show only as a dataset closes, where h5py cannot raise.
    with atomic_output(path) as scratch, h5py.File(scratch, "w", rdcc_nbytes=0) as file:
        file.attrs.update(
            format=kind, version=version, metadata=json.dumps(metadata or {}, default=lambda v: v.tolist())
        )
        yield file


@contextlib.contextmanager
def opening_hdf5(
    path: PathLike, *, kind: str, version: int, required: Iterable[str] = ()
) -> Iterator[tuple[h5py.File, dict[str, Any]]]:
    """Yields a file of format `kind`, up to `version`, and its metadata.

    A file with no format mark, as other programs write them, is accepted if it has the `required` arrays.
    """
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with h5py.File(path, "r") as file:
            marks = dict(file.attrs) if {"format", "version", "metadata"} <= set(file.attrs) else {}
            if (found := marks.get("format", kind)) != kind:
                raise InputError(f"{path} holds {found}, not {kind}")
            if (stored := marks.get("version", version)) > version:
                raise InputError(f"{path} is {kind} version {stored}, and this trackjax reads up to {version}: upgrade")
            if missing := [name for name in required if name not in file]:
                raise InputError(f"{path} is not a file of {kind}: it lacks {', '.join(missing)}")
            yield file, json.loads(marks.get("metadata", "{}"))
    except OSError as error:
        raise InputError(f"{path} cannot be read as HDF5: {error}") from error


def storable(value: Any) -> np.ndarray:
    """Returns an array of a type that HDF5 has."""
    array = np.asarray(value)
    return array.astype(object).astype(h5py.string_dtype()) if array.dtype.kind in "UOT" else array


def store(group: h5py.Group, arrays: Mapping[str, Any], *, compress: bool = False) -> None:
    """Adds arrays, or nested mappings of them."""
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            store(group.create_group(name), value, compress=compress)
        else:
            filters = {"compression": "gzip", "shuffle": True} if compress and np.size(value) > 1024 else {}
            group.create_dataset(name, data=storable(value), **filters)


def load(item: h5py.Group | h5py.Dataset, rows: slice | tuple[()] = ()) -> Any:
    """Returns an array, or a group's as nested dictionaries; whole unless `rows` are given."""
    if isinstance(item, h5py.Group):
        return {name: load(child, rows) for name, child in item.items()}
    return np.asarray(item.asstr()[rows], dtype=str) if h5py.check_string_dtype(item.dtype) else item[rows]


def write_arrays(
    path: PathLike,
    arrays: Mapping[str, Any],
    *,
    kind: str,
    version: int,
    metadata: Mapping[str, Any] | None = None,
    compress: bool = False,
) -> None:
    """Writes arrays, or nested mappings of them, as format `kind`, with `metadata` as JSON."""
    with creating_hdf5(path, kind=kind, version=version, metadata=metadata) as file:
        store(file, arrays, compress=compress)


def read_arrays(
    path: PathLike, *, kind: str, version: int, required: Iterable[str] = ()
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns all the arrays and the metadata of a file that `opening_hdf5` accepts."""
    with opening_hdf5(path, kind=kind, version=version, required=required) as (file, metadata):
        return load(file), metadata
