"""Ragged HDF5 files, read and written a chunk at a time, so that memory does not grow with the file."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from trackjax import files
from trackjax.errors import InputError

_BYTES_PER_STORED_BLOCK = 2**18
_FEWEST_ROWS_PER_STORED_BLOCK = 256


class Limit(NamedTuple):
    """The most in one chunk. An item with more rows than this is a chunk by itself."""

    items: int = 2**62
    rows: int = 2**62


WHOLE = Limit()


class Span(NamedTuple):
    """A chunk's place in the whole."""

    items: slice
    rows: slice
    offsets: np.ndarray  # `[items + 1]`, from 0.


def spans(offsets: np.ndarray | h5py.Dataset, limit: Limit) -> Iterator[Span]:
    """Covers every item in order, looking at one chunk's offsets at a time. No items give one empty span."""
    first, items, rows = 0, len(offsets) - 1, int(offsets[-1])
    while True:
        ahead = offsets[first : min(first + limit.items, items) + 1].astype(np.int64)
        if len(wrong := np.flatnonzero((ahead[1:] < ahead[:-1]) | (ahead[1:] > rows))):
            raise InputError(f"offsets must be rising from 0 to {rows}, but item {first + wrong[0]} ends out of order")
        own = ahead[: max(np.searchsorted(ahead - ahead[0], limit.rows, side="right"), 2)]
        stop = first + len(own) - 1
        yield Span(slice(first, stop), slice(int(own[0]), int(own[-1])), own - own[0])
        if stop == items:
            return
        first = stop


def _common_length(file: h5py.Group, names: Sequence[str]) -> int:
    lengths = {name: getattr(file[name], "shape", None) for name in names}
    for name, shape in lengths.items():
        if not shape:
            raise InputError(f"{name} must be an array, not a group or a single value")
        if shape[0] != len(file[names[0]]):
            raise InputError(f"{name} has {shape[0]} rows, but {names[0]} has {len(file[names[0]])}")
    return len(file[names[0]])


def _offsets(file: h5py.Group, *, items: int, rows: int) -> h5py.Dataset:
    offsets = file["offsets"]
    shaped = getattr(offsets, "shape", None) == (items + 1,) and offsets.dtype.kind in "iu"
    if not shaped or offsets[0] != 0 or offsets[-1] != rows:
        raise InputError(f"offsets must be {items + 1} whole numbers that rise from 0 to {rows}")
    return offsets


def read_chunks(
    file: h5py.Group, limit: Limit, *, per_item: Sequence[str], per_row: Sequence[str] = ()
) -> Iterator[tuple[dict[str, np.ndarray], Span]]:
    """Yields those of the named arrays that the file has, with `offsets` from 0. A name may be `group/array`.

    With no names `per_row`, the file's offsets are not used, and no item has rows.
    """
    per_item, per_row = ([name for name in names if name in file] for names in (per_item, per_row))
    items = _common_length(file, per_item)
    offsets = _offsets(file, items=items, rows=_common_length(file, per_row)) if per_row else None
    for span in spans(np.broadcast_to(0, items + 1) if offsets is None else offsets, limit):
        parts = dict.fromkeys(per_item, span.items) | dict.fromkeys(per_row, span.rows)
        yield {"offsets": span.offsets} | {name: files.load(file[name], part) for name, part in parts.items()}, span


@contextlib.contextmanager
def naming(path: files.PathLike) -> Iterator[None]:
    """Puts the file's name before any complaint about its content."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _extend(group: h5py.Group, name: str, array: np.ndarray) -> None:
    if name not in group:
        row = array.shape[1:]
        most_rows = max(_BYTES_PER_STORED_BLOCK // (array.itemsize * math.prod(row)), 1)
        block = (min(max(len(array), _FEWEST_ROWS_PER_STORED_BLOCK), most_rows), *row)
        group.create_dataset(name, (0, *row), array.dtype, maxshape=(None, *row), chunks=block)
    dataset = group[name]
    start = len(dataset)
    dataset.resize(start + len(array), axis=0)
    dataset[start:] = array


def _append(group: h5py.Group, arrays: Mapping[str, Any]) -> None:
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            _append(group.require_group(name), value)
        elif name == "offsets" and name in group:
            _extend(group, name, np.asarray(value[1:], np.int64) + group[name][-1])
        else:
            _extend(group, name, files.storable(value))


@contextlib.contextmanager
def array_writer(
    path: files.PathLike,
    *,
    kind: str,
    version: int,
    metadata: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that appends a chunk: arrays, or nested mappings of them, with any `offsets` from 0.

    The `fixed` arrays are stored once. The file appears only if the block succeeds.
    """
    with files.creating_hdf5(path, kind=kind, version=version, metadata=metadata) as file:
        files.store(file, fixed or {})
        yield lambda arrays: _append(file, arrays)
