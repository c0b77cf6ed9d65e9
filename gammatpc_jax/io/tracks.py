"""Tracks in HDF5."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from gammatpc_jax.events import DEPOSIT_FIELDS, Tracks, arrays_of
from gammatpc_jax.io.penelope import read_penelope
from trackjax import files, streams
from trackjax.errors import InputError

_KIND, _VERSION = "gammatpc tracks", 1
_REQUIRED = ("offsets", "xyz_mm", "edep_keV", "from_photon", "energy_keV", "direction")
_PER_TRACK = [field.name for field in dataclasses.fields(Tracks) if field.name not in ("offsets", *DEPOSIT_FIELDS)]
_FARTHEST_FIRST_DEPOSIT_MM = 1.0
_REACH_AT_1_MEV_MM = 2.3


@contextlib.contextmanager
def tracks_writer(path: files.PathLike) -> Iterator[Callable[[Tracks], None]]:
    """Yields a function that appends tracks to an HDF5 file, which appears only if the block succeeds."""
    if not files.is_hdf5_name(path):
        raise InputError(f"{path}: tracks are written as HDF5, so the name must end in .h5")
    with streams.array_writer(path, kind=_KIND, version=_VERSION) as append:
        yield lambda tracks: append(arrays_of(tracks))


def write_tracks(path: files.PathLike, tracks: Tracks) -> None:
    """Writes HDF5."""
    with tracks_writer(path) as append:
        append(tracks)


def read_tracks(path: files.PathLike) -> Tracks:
    """Reads an HDF5 file of tracks, a PENELOPE track (`.npz` or `.pickle`), or a folder of PENELOPE tracks."""
    [(tracks, _)] = track_chunks(path, streams.WHOLE)
    return tracks


def track_chunks(path: files.PathLike, limit: streams.Limit) -> Iterator[tuple[Tracks, int]]:
    """Yields what `read_tracks` returns in chunks, each with its first track's number. Only HDF5 is read in parts."""
    path, so_far_keV = Path(path), np.zeros(2)
    is_penelope = path.is_dir() or path.suffix in (".npz", ".pickle")
    for tracks, span in (_penelope_chunks if is_penelope else _hdf5_chunks)(path, limit):
        with streams.naming(path):
            tracks.check(span.items.start, span.rows.start)
            _check_lengths(tracks, span.items.start)
            so_far_keV += tracks.edep_keV.sum(dtype=float), tracks.energy_keV.sum(dtype=float)
            if tracks.electrons is None:
                _check_units(*so_far_keV)
        yield tracks, span.items.start


def _penelope_chunks(path: Path, limit: streams.Limit) -> Iterator[tuple[Tracks, streams.Span]]:
    tracks = read_penelope(path)
    return ((tracks.select(np.r_[span.items]), span) for span in streams.spans(tracks.offsets, limit))


def _hdf5_chunks(path: Path, limit: streams.Limit) -> Iterator[tuple[Tracks, streams.Span]]:
    with files.opening_hdf5(path, kind=_KIND, version=_VERSION, required=_REQUIRED) as (file, _), streams.naming(path):
        for arrays, span in streams.read_chunks(file, limit, per_item=_PER_TRACK, per_row=DEPOSIT_FIELDS):
            yield Tracks(**arrays), span


def _check_units(deposited_keV: float, stated_keV: float) -> None:
    if not stated_keV / 100 < deposited_keV < 100 * stated_keV:
        raise InputError(f"edep_keV adds up to {deposited_keV:g} and energy_keV to {stated_keV:g}; give both in keV")


def _check_lengths(tracks: Tracks, first_track: int) -> None:
    """Tracks stored in a detector's frame, or in another unit, would train a wrong model without a sign."""
    squared_mm2 = np.einsum("ij,ij->i", tracks.xyz_mm, tracks.xyz_mm, dtype=np.result_type(tracks.xyz_mm, np.float32))
    if not (counts := np.diff(tracks.offsets)).all():
        raise InputError(f"track {first_track + counts.argmin()} has no deposits")
    nearest_mm = np.sqrt(np.minimum.reduceat(squared_mm2, tracks.offsets[:-1]))
    if (far := nearest_mm > _FARTHEST_FIRST_DEPOSIT_MM).any():
        raise InputError(
            f"track {first_track + far.argmax()} comes no nearer than {nearest_mm[far][0]:.3g} mm to the origin, "
            "where its head must be; subtract each head's position, and give lengths in mm"
        )
    telling = (tracks.energy_keV >= 100) & (counts >= 5)
    reach_mm = np.sqrt(np.maximum.reduceat(squared_mm2, tracks.offsets[:-1]))[telling]
    usual_mm = _REACH_AT_1_MEV_MM * (tracks.energy_keV[telling] / 1000) ** 1.3
    if telling.sum() >= 3 and (share := np.median(reach_mm / usual_mm)) < 0.25:
        raise InputError(
            f"the tracks are {share:.2g} times as long as is usual in argon; is xyz_mm in cm or in metres?"
        )
