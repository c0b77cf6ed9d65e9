"""The GammaTPC group's PENELOPE tracks: a `.npz` of points in metres beside a `.pickle` of the truth."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core import multiarray

from gammatpc_jax.events import Tracks
from trackjax.errors import InputError

_MOST_UNPACKED_BYTES = 2**30
_ALLOWED: dict[tuple[str, str], Any] = {("numpy", "ndarray"): np.ndarray, ("numpy", "dtype"): np.dtype} | {
    (module, function.__name__): function
    for module in ("numpy.core.multiarray", "numpy._core.multiarray")
    for function in (multiarray._reconstruct, multiarray.scalar)
}


class _PlainDataUnpickler(pickle.Unpickler):
    """Builds dictionaries, numbers and NumPy arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is allowed")
        return _ALLOWED[module, name]


def _read_truth(path: Path) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the origin in metres, the direction and the energy in keV."""
    if not path.is_file():
        raise InputError(f"{path} is missing; it holds the track's origin, direction and energy")
    try:
        with path.open("rb") as stream:
            content = _PlainDataUnpickler(stream).load()
        truth, particle = content["truth"], str(content.get("meta", {}).get("initial_particle", "electron"))
        energy_keV = float(truth["initial_particle_energy" if "initial_particle_energy" in truth else "track_energy"])
        origin_m, direction = (np.asarray(truth[name], float).reshape(3) for name in ("origin", "initial_direction"))
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is not a PENELOPE track's truth: {error!r}") from error
    if not particle.startswith("electron"):
        raise InputError(f"{path} is an event of {particle}; only electron tracks have a head")
    return origin_m, direction, energy_keV


def _read_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns positions `[points, 3]` in metres, and the electrons at each."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 1 GiB")
        with np.load(path, allow_pickle=False) as arrays:
            position_m, electrons = arrays["r"].astype(float), arrays["num_e"].astype(np.float32)
        if electrons.ndim != 1 or position_m.shape != (3, len(electrons)) or not electrons.sum() > 0:
            raise ValueError(
                f"r has shape {position_m.shape}, and num_e {electrons.shape} with {electrons.sum()} in all"
            )
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a PENELOPE track with arrays r and num_e: {error}") from error
    return position_m.T, electrons


def _read_one(path: Path) -> Tracks:
    stem = path.name.removesuffix(".pickle").removesuffix(".npz").removesuffix(".c")
    position_m, electrons = _read_points(path if path.suffix == ".npz" else path.with_name(f"{stem}.npz"))
    origin_m, direction, energy_keV = _read_truth(path.with_name(f"{stem}.pickle"))
    return Tracks(
        offsets=np.array([0, len(electrons)]),
        xyz_mm=(1000 * (position_m - origin_m)).astype(np.float32),
        edep_keV=electrons
        * np.float32(energy_keV / electrons.sum()),  # The file has no energies; the readout needs none.
        from_photon=np.zeros(len(electrons), bool),
        energy_keV=np.array([energy_keV], np.float32),
        direction=direction[None].astype(np.float32),
        electrons=electrons,
    )


def read_penelope(path: Path) -> Tracks:
    """Reads one track, or all in a folder and those below it in order of name.

    In a folder, the `.c.npz` and `.p.npz` files are other forms of the same tracks, and are passed over.
    """
    if not path.is_dir():
        return _read_one(path)
    found = [file for file in sorted(path.rglob("*.npz")) if not file.name.endswith((".c.npz", ".p.npz"))]
    found = [file for file in found if not file.name.startswith("._")]  # What macOS leaves beside each file.
    if not found:
        raise InputError(f"{path} holds no PENELOPE .npz tracks")
    return Tracks.concatenate([_read_one(file) for file in found])
