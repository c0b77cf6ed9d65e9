"""From file to file, a chunk at a time, with this host's devices taking chunks in turn."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Tracks, Voxels
from gammatpc_jax.io.heads import heads_writer
from gammatpc_jax.io.tracks import track_chunks, tracks_writer
from gammatpc_jax.io.voxels import voxel_chunks, voxels_writer
from gammatpc_jax.response.readout import read_out, tracks_per_chunk
from gammatpc_jax.transport.simulation import DEFAULT_STEP_MM, simulate_chunks
from trackjax import devices, files, streams

if TYPE_CHECKING:  # Flax would slow the start of the verbs that need no network.
    from gammatpc_jax.reconstruction.inference import Model

_MOST_DEPOSITS = 2**21
# Twice the voxels that one event may have, so that the first chunk is a fair sample of the detector.
_VOXEL_LIMIT = streams.Limit(items=2**15, rows=2**21)


def simulate_file(
    key: jax.Array, energy_keV: Sequence[float], out: files.PathLike, *, tracks: int, step_mm: float = DEFAULT_STEP_MM
) -> int:
    """Writes as many `tracks` at each energy, the same that `simulate_tracks` would return; returns their number."""
    with tracks_writer(out) as append:
        for chunk in simulate_chunks(key, energy_keV, repeats=tracks, step_mm=step_mm):
            append(chunk)
    return len(energy_keV) * tracks


def read_out_file(
    key: jax.Array,
    tracks: files.PathLike,
    out: files.PathLike,
    *,
    drift_mm: float = 50.0,
    detector: Detector | None = None,
    truth: files.PathLike | None = None,
) -> tuple[int, int]:
    """Writes the voxels of a file of tracks, and a table of their `truth` if one is named.

    Returns the numbers of events and of voxels.
    """
    files.refuse_overwriting(inputs=[tracks], outputs=[out, truth])
    detector = detector or Detector()
    limit = streams.Limit(tracks_per_chunk(detector, drift_mm), _MOST_DEPOSITS)

    def read_chunk(numbered: tuple[Tracks, int]) -> Voxels:
        return read_out(key, numbered[0], drift_mm, detector, first_track=numbered[1])

    events = rows = 0
    with voxels_writer(out, detector, truth=truth) as append:
        for voxels in devices.spread(read_chunk, track_chunks(tracks, limit)):
            append(voxels)
            events, rows = events + len(voxels), rows + len(voxels.charge_e)
    return events, rows


def predict_file(
    model: "Model", voxels: files.PathLike, out: files.PathLike, *, split: bool = False
) -> collections.Counter[str]:
    """Writes the heads of a file of voxels, as `Model.predict` finds them, and returns how many have each status."""
    files.refuse_overwriting(inputs=[voxels], outputs=[out])
    statuses = collections.Counter[str]()
    chunks = voxel_chunks(voxels, _VOXEL_LIMIT)
    with heads_writer(out) as append:
        for heads in model.predict_chunks(chunks, mixture=files.is_hdf5_name(out), split=split):
            append(heads)
            statuses.update(heads.status.tolist())
    return statuses
