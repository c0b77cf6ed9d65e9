"""Finds each event's track: its brightest group of touching voxels.

The sparse encoder sees no other voxel, nor where the track lies across the anode, so neither the noise window nor
the frame's origin can tell it anything.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Voxels
from gammatpc_jax.response import drift
from trackjax import ragged
from trackjax.errors import InputError

MAX_EVENTS = 2**17  # In one call: an event's index and its voxels' cells share a 64-bit key.
_AXIS_BITS = 15
_MIDDLE = 2 ** (_AXIS_BITS - 1)
_RIM = _MIDDLE - 3
_GRID_TOLERANCE_VOXELS = 0.03
_RIVAL_SHARE, _RIVAL_NOISE_SIGMAS = 0.1, 15


class Clusters(NamedTuple):
    offsets: np.ndarray  # `[events + 1]`; an event with no voxels has no rows.
    points: np.ndarray  # `[voxels, 4]`: x, y and z in whole voxels from `origin_mm`, and charge.
    origin_mm: np.ndarray  # `[events, 3]`, the centre of the cluster's brightest voxel.
    has_rival: np.ndarray  # `[events]`, whether another group is bright enough to be a track in its own right.
    lone_e: np.ndarray  # The charges of all voxels that touch no other; these are nearly all noise.


def grid_cells(voxels: Voxels, owner: np.ndarray, origin_mm: np.ndarray, pitch_mm: float) -> np.ndarray:
    """Returns each voxel's whole steps from its event's origin, `[voxels, 3]`, or raises if it is off the grid."""
    steps = (voxels.xyz_mm - origin_mm.take(owner, axis=0)) / pitch_mm
    cells = np.rint(steps)
    if len(off_grid := np.flatnonzero(np.abs(steps - cells) > _GRID_TOLERANCE_VOXELS)):
        row, axis = divmod(off_grid[0], 3)
        raise InputError(
            f"event {voxels.event[owner[row]]} has voxels {abs(steps[row, axis]) * pitch_mm:.4g} mm apart in "
            f"{'xyz'[axis]}, but the model was trained for a pitch of {pitch_mm:g} mm; check the pitch and the units"
        )
    # Voxels farther out than the key can tell are metres from the track; they go to the rim, and are not used.
    return np.clip(cells, -_RIM, _RIM).astype(np.int64)


def blur_variance(drift_mm: np.ndarray, detector: Detector) -> np.ndarray:
    """Returns what diffusion and the voxels' size add to a point's variance, `[events, 3]` in voxels squared."""
    variance_mm2 = np.maximum(drift_mm, 0)[:, None] * np.array(drift.variance_mm2_per_mm(detector))
    return (variance_mm2 / detector.pitch_mm**2 + 1 / 12).astype(np.float32)


def linked(pairs: np.ndarray, count: int) -> np.ndarray:
    """Labels `count` rows by the groups that pairs of them, `[2, pairs]`, form."""
    return connected_components(coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (count, count)), directed=False)[1]


def _label_touching(keys: np.ndarray) -> np.ndarray:
    """Labels sorted voxel keys by their 26-connected group, working on runs of voxels along z."""
    starts = np.flatnonzero(np.diff(keys, prepend=-2) != 1)
    lengths = np.diff(starts, append=len(keys))
    low, high = keys[starts], keys[starts + lengths - 1]
    beyond = np.append(low, np.iinfo(np.int64).max)
    edges = []
    for dx, dy in ((0, 1), (1, -1), (1, 0), (1, 1)):
        shift = ((dx << _AXIS_BITS) + dy) << _AXIS_BITS
        run, other = np.arange(len(starts)), np.searchsorted(high, low + (shift - 1))
        while len(run):  # A run can touch several in the next column, one after another.
            touching = np.flatnonzero(beyond[other] <= high[run] + (shift + 1))
            edges.append((run[touching], other[touching]))
            run, other = edges[-1][0], edges[-1][1] + 1
    return np.repeat(linked(np.concatenate(edges, axis=1), len(starts)), lengths)


def touching_groups(voxels: Voxels, detector: Detector) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows that count, event by event, the group of each, and all rows' cells. There must be some voxel.

    Voxels under the threshold do not count, but an event keeps its brightest.
    """
    assert len(voxels) <= MAX_EVENTS
    owner, brightest = ragged.owners(voxels.offsets), ragged.argmax_rows(voxels.offsets, voxels.charge_e)
    cells = grid_cells(voxels, owner, voxels.xyz_mm[brightest], detector.pitch_mm)
    keys = owner
    for axis in range(3):
        keys = (keys << _AXIS_BITS) + cells[:, axis] + _MIDDLE
    rows = np.argsort(keys)
    if cells.max() == _RIM or cells.min() == -_RIM:
        rows = rows[np.abs(cells[rows]).max(axis=1) < _RIM]
    if len(twice := np.flatnonzero(np.diff(keys[rows]) == 0)):
        row = rows[twice[0]]
        raise InputError(f"event {voxels.event[owner[row]]} has two rows for the voxel at {voxels.xyz_mm[row]} mm")
    peak_e = voxels.charge_e[brightest]
    rows = rows[voxels.charge_e[rows] >= np.minimum(detector.threshold_e, peak_e)[owner[rows]]]
    return rows, _label_touching(keys[rows]), cells


def find_clusters(voxels: Voxels, detector: Detector) -> Clusters:
    """Returns each event's track."""
    if not len(voxels.charge_e):
        nowhere = np.zeros((len(voxels), 3))
        return Clusters(voxels.offsets, np.zeros((0, 4), np.float32), nowhere, np.zeros(len(voxels), bool), np.zeros(0))
    rows, label, cells = touching_groups(voxels, detector)
    charge_e, owner = voxels.charge_e[rows], ragged.owners(voxels.offsets)[rows]
    # Counting only the charge that noise could not easily give lets one bright voxel beat two chance neighbours.
    score = np.bincount(label, charge_e - min(2 * detector.noise_e, detector.threshold_e))[label]
    event_edges = np.arange(len(voxels) + 1)
    best = ragged.argmax_rows(np.searchsorted(owner, event_edges), score)[owner]
    chosen = label == label[best]
    rivals = ~chosen & (score > np.maximum(_RIVAL_SHARE * score[best], _RIVAL_NOISE_SIGMAS * detector.noise_e))
    has_rival, lone_e = np.bincount(owner[rivals], minlength=len(voxels)) > 0, charge_e[np.bincount(label)[label] == 1]
    rows, charge_e, owner = rows[chosen], charge_e[chosen], owner[chosen]
    offsets = np.searchsorted(owner, event_edges)
    centre = rows[ragged.argmax_rows(offsets, charge_e)]
    points = np.column_stack([cells.take(rows, axis=0) - cells.take(centre[owner], axis=0), charge_e]).astype(
        np.float32
    )
    origin_mm = np.where((np.diff(offsets) > 0)[:, None], voxels.xyz_mm[centre], 0.0)
    return Clusters(offsets, points, origin_mm, has_rival, lone_e)
