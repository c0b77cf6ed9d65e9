"""Tracks in HDF5."""

import dataclasses
from pathlib import Path

import numpy as np

from gammatpc_jax.events import Tracks, arrays_of
from gammatpc_jax.io.penelope import read_penelope
from trackjax import files, ragged
from trackjax.errors import InputError

_KIND, _VERSION = "gammatpc tracks", 1
_REQUIRED = ("offsets", "xyz_mm", "edep_keV", "from_photon", "energy_keV", "direction")
_FARTHEST_FIRST_DEPOSIT_MM = 1.0


def write_tracks(path: files.PathLike, tracks: Tracks) -> None:
    """Writes HDF5."""
    if not files.is_hdf5_name(path):
        raise InputError(f"{path}: tracks are written as HDF5, so the name must end in .h5")
    files.write_arrays(path, arrays_of(tracks), kind=_KIND, version=_VERSION)


def read_tracks(path: files.PathLike) -> Tracks:
    """Reads an HDF5 file of tracks, a PENELOPE track (`.npz` or `.pickle`), or a folder of PENELOPE tracks."""
    path = Path(path)
    if path.is_dir() or path.suffix in (".npz", ".pickle"):
        tracks = read_penelope(path)
    else:
        arrays, _ = files.read_arrays(path, kind=_KIND, version=_VERSION, required=_REQUIRED)
        tracks = Tracks(**{field.name: arrays.get(field.name) for field in dataclasses.fields(Tracks)})  # type: ignore[arg-type]
    try:
        tracks.check()
        _check_heads_at_origin(tracks)
        _check_units(tracks)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return dataclasses.replace(tracks, offsets=tracks.offsets.astype(np.int64))


def _check_units(tracks: Tracks) -> None:
    deposited_keV, stated_keV = tracks.edep_keV.sum(dtype=float), tracks.energy_keV.sum(dtype=float)
    if tracks.electrons is None and not stated_keV / 100 < deposited_keV < 100 * stated_keV:
        raise InputError(f"edep_keV adds up to {deposited_keV:g} and energy_keV to {stated_keV:g}; give both in keV")


def _check_heads_at_origin(tracks: Tracks) -> None:
    """Tracks stored in a detector's frame would get a wrong truth, and train a wrong model, without a sign."""
    distance_mm = np.linalg.norm(tracks.xyz_mm, axis=1)
    nearest = ragged.argmax_rows(tracks.offsets.astype(np.int64), -distance_mm)
    if (nearest < 0).any():
        raise InputError(f"track {nearest.argmin()} has no deposits")
    if (far := distance_mm[nearest] > _FARTHEST_FIRST_DEPOSIT_MM).any():
        raise InputError(
            f"track {far.argmax()} comes no nearer than {distance_mm[nearest][far][0]:.3g} mm to the origin, "
            "where its head must be; subtract each head's position, and give lengths in mm"
        )
