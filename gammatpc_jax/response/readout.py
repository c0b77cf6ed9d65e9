"""From tracks to voxels: places each track, reads out the boxes that hold its charge, and adds voxels of pure noise."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Tracks, Truth, Voxels, concatenate
from gammatpc_jax.keys import bulk_key, host_generator
from gammatpc_jax.response import boxes as covering
from gammatpc_jax.response import drift, images
from trackjax import devices, ragged
from trackjax.errors import InputError

MAX_VOXELS_ACROSS = 400  # Of one deposit's diffusion cloud, or of the noise window.
MAX_DRIFT_MM = 20_000.0

_REACH_SIGMAS = 3.5  # A deposit at a box's edge loses at most 2e-4 of its charge through that face.
_BOX_SHAPES = ((8, 7, 6), (12, 9, 8), (16, 12, 11), (16, 16, 16))
_WINDOW_MARGIN_VOXELS = 4
_MOST_MM_PER_KEV = 0.007
_DEPOSITS_PER_CALL = 2**15
_VOXELS_PER_CALL = 2**17
_VOXELS_PER_CHUNK = 2**28
_NOISE_HITS_PER_CHUNK = 2**21

Shape = tuple[int, int, int]


class _Hits(NamedTuple):
    event: np.ndarray
    cell: np.ndarray  # `[hits, 3]`
    charge_e: np.ndarray


@jax.jit
def _packed_clouds(detector: Detector, deposits: drift.Deposits) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the clouds as rows `[deposits, 8]`, and the first and last voxels that they reach, `[3, deposits]`."""
    clouds = drift.drift_to_anode(detector, deposits)
    first, last = (clouds.centre_voxels.T + side * _REACH_SIGMAS * clouds.width_voxels.T for side in (-1, 1))
    return jnp.column_stack(clouds), jnp.floor(first).astype(jnp.int32), jnp.floor(last).astype(jnp.int32)


@jax.jit
def _normals(key: jax.Array, call: jax.Array) -> jax.Array:
    # A kernel of its own, since XLA would otherwise run the generator again for each use.
    return jax.random.normal(jax.random.fold_in(key, call), (_VOXELS_PER_CALL,))


@functools.partial(jax.jit, static_argnames="shape")
def _read_box_batch(
    packed: jax.Array, corner: jax.Array, axes: jax.Array, noise_e: float, normals: jax.Array | None, shape: Shape
) -> jax.Array:
    """Returns `[boxes, *shape]`, with each box's axes in the order of `axes`, `[boxes, 3]`."""

    def one_box(packed: jax.Array, corner: jax.Array, axes: jax.Array, normals: jax.Array | None) -> jax.Array:
        columns = packed.T
        clouds = drift.Clouds(columns[axes].T - corner[axes], columns[3 + axes].T, columns[6], columns[7])
        if normals is None:
            return images.expected_charge(clouds, shape=shape)
        return images.measured_charge(clouds, noise_e, normals)

    if normals is not None:
        normals = normals[: len(packed) * math.prod(shape)].reshape(-1, *shape)
    return jax.vmap(one_box)(packed, corner, axes, normals)


def _drift(tracks: Tracks, head_mm: np.ndarray, detector: Detector) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    xyz_mm = np.repeat(head_mm.astype(np.float32), np.diff(tracks.offsets), axis=0) + tracks.xyz_mm
    deposits = drift.Deposits(xyz_mm, tracks.edep_keV, tracks.length_mm, tracks.electrons)  # type: ignore[arg-type]
    traced = jax.device_put(jax.tree.map(np.float32, detector))
    parts = [_packed_clouds(traced, block) for block in ragged.blocks(deposits, _DEPOSITS_PER_CALL)]
    packed, first, last = zip(*jax.device_get(parts), strict=True)
    real = slice(len(xyz_mm))
    return np.concatenate(packed)[real], np.concatenate(first, axis=1)[:, real], np.concatenate(last, axis=1)[:, real]


def _signal_hits(
    key: jax.Array | None, packed: np.ndarray, boxes: covering.Boxes, detector: Detector
) -> Iterator[_Hits]:
    """Reads out every box; with no key, free of noise."""
    corner, sides = boxes.first.T.copy(), (boxes.last - boxes.first + 1).T
    axes = np.argsort(-sides, axis=1).astype(np.int32)  # Longest first, so that a few shapes fit all boxes closely.
    sides, restore = np.take_along_axis(sides, axes, axis=1), np.argsort(axes, axis=1)
    smallest_fit = (sides[:, None] <= np.array(_BOX_SHAPES)).all(axis=2).argmax(axis=1)
    threshold_e = 1e-5 if key is None else max(detector.threshold_e, 0.5)
    calls = map(np.int32, itertools.count())
    for fit, shape in enumerate(_BOX_SHAPES):
        alike, most = np.flatnonzero(smallest_fit == fit), _VOXELS_PER_CALL // math.prod(shape)
        block_cells = np.indices(shape, np.int32).reshape(3, -1).T.copy()
        for batch in ragged.batches(boxes.offsets, rows_per_batch=2**13, smallest=40, items=alike, most_items=most):
            clouds = packed.take(batch.per_row(boxes.deposits), axis=0)
            clouds[..., 6] *= batch.mask
            normals = None if key is None else _normals(key, next(calls))
            placement = batch.per_item(corner), batch.per_item(axes)
            charge = _read_box_batch(clouds, *placement, np.float32(detector.noise_e), normals, shape)
            charge_e = np.asarray(charge)[: len(batch.items)].ravel()
            over = np.flatnonzero(charge_e >= threshold_e)
            slot = over // len(block_cells)
            box, cell = batch.items[slot], block_cells.take(over - slot * len(block_cells), axis=0)
            # The block is larger than the box, and its rim may belong to another box.
            inside = np.flatnonzero(_all_axes(cell < sides.take(box, axis=0)))
            box = box[inside]
            cell = cell.take(restore.take(box, axis=0) + 3 * inside[:, None]) + corner.take(box, axis=0)
            yield _Hits(boxes.event[box], cell, charge_e[over[inside]])


def _all_axes(condition: np.ndarray) -> np.ndarray:
    return condition[:, 0] & condition[:, 1] & condition[:, 2]


def _noise_hit_chance(detector: Detector) -> float:
    return special.ndtr(-max(detector.threshold_e, 0.5) / detector.noise_e)


def _noise_hits(
    rng: np.random.Generator, detector: Detector, first: np.ndarray, last: np.ndarray, boxes: covering.Boxes
) -> _Hits:
    """Draws the voxels of each event's window, outside its boxes, that noise alone lifts over the threshold.

    The window lies anywhere that holds the track, which spans `first` to `last`, and a margin. So it does not mark the
    head, and its edge is never next to the track.
    """
    first, last = first - _WINDOW_MARGIN_VOXELS, last + _WINDOW_MARGIN_VOXELS
    first[2] = np.clip(0, first[2], last[2])  # Nothing is recorded behind the anode.
    extent = last - first + 1
    side = np.maximum(extent, detector.noise_window_voxels)
    lowest = last + 1 - side
    lowest[2] = np.minimum(np.maximum(lowest[2], 0), first[2])
    corner = rng.integers(lowest, first + 1)
    starts = ragged.offsets_from_counts(side.prod(axis=0))
    chance = _noise_hit_chance(detector)
    flat = np.sort(rng.choice(starts[-1], rng.binomial(starts[-1], chance), replace=False, shuffle=False))
    offsets = np.searchsorted(flat, starts)
    event = ragged.owners(offsets)
    xy, z = np.divmod(flat - starts[event], side[2][event])
    cell = np.stack([*np.divmod(xy, side[1][event]), z], axis=1) + corner.T.take(event, axis=0)

    pairs, rows = ragged.select(offsets, boxes.event)
    cells, box = cell.take(rows, axis=0), ragged.owners(pairs)
    free = np.ones(len(flat), bool)
    free[rows[_all_axes((cells >= boxes.first.T.take(box, axis=0)) & (cells <= boxes.last.T.take(box, axis=0)))]] = (
        False
    )
    charge_e = -detector.noise_e * special.ndtri(chance * (1 - rng.random(free.sum())))
    return _Hits(event[free], cell.compress(free, axis=0).astype(np.int32), charge_e.astype(np.float32))


def _read_chunk(key: jax.Array, tracks: Tracks, head_mm: np.ndarray, detector: Detector, noise: bool) -> _Hits:
    packed, first, last = _drift(tracks, head_mm, detector)
    boxes = covering.cover(tracks.offsets, first, last, largest_side=min(_BOX_SHAPES[-1]))
    signal_key, noise_key = jax.random.split(key)
    parts = list(_signal_hits(bulk_key(signal_key) if noise else None, packed, boxes, detector))
    if noise and detector.noise_e > 0:
        # Only a photon carries energy past the electron's range, whether or not the tracks say so.
        range_mm = np.repeat(1 + tracks.energy_keV * _MOST_MM_PER_KEV, np.diff(tracks.offsets))
        beyond = np.einsum("ij,ij->i", tracks.xyz_mm, tracks.xyz_mm) > range_mm**2
        photons = np.flatnonzero(np.logical_or(tracks.from_photon, beyond))
        owner = np.searchsorted(tracks.offsets, photons, side="right") - 1
        first[:, photons] = last[:, photons] = np.floor(head_mm[owner].T / detector.pitch_mm)
        parts.append(
            _noise_hits(host_generator(noise_key), detector, *covering.bounds(tracks.offsets, first, last), boxes)
        )
    hits = concatenate(parts)
    # Brightest first, so that the order of the rows does not tell signal from noise.
    order = np.argsort(hits.event + 1 / (2 + hits.charge_e.astype(np.float64)))
    return _Hits(*(array.take(order, axis=0) for array in hits))


def _checked_drifts_mm(tracks: Tracks, drift_mm: ArrayLike, detector: Detector) -> np.ndarray:
    detector.check()
    tracks.check()
    drifts_mm = np.asarray(drift_mm, float)
    if drifts_mm.shape not in ((), (len(tracks),)):
        raise InputError(f"drift_mm must be one number or one for each of the {len(tracks)} tracks")
    if not (counts := np.diff(tracks.offsets)).all():
        raise InputError(f"track {counts.argmin()} has no deposits")
    if detector.recombination != "constant" and tracks.length_mm is None and tracks.electrons is None:
        raise InputError(f"{detector.recombination} recombination needs dE/dx, but these tracks have no length_mm")
    return np.broadcast_to(drifts_mm, len(tracks))


def tracks_per_chunk(detector: Detector, drift_mm: ArrayLike) -> int:
    """Returns how many tracks are read out at once, or raises if the detector or a drift is impossible."""
    detector.check()
    drifts_mm = np.asarray(drift_mm, float)
    if not ((drifts_mm > 0) & (drifts_mm <= MAX_DRIFT_MM)).all():
        raise InputError(f"drift_mm must be positive, and at most {MAX_DRIFT_MM:g}")
    width_mm = np.sqrt(max(drift.variance_mm2_per_mm(detector)) * drifts_mm.max())
    across = max(2 * _REACH_SIGMAS * width_mm / detector.pitch_mm, detector.noise_window_voxels, 30)
    if across > MAX_VOXELS_ACROSS:
        raise InputError(
            f"an event would be {across:.0f} voxels across, and the limit is {MAX_VOXELS_ACROSS}: "
            "use a coarser pitch_mm, a shorter drift or a smaller noise window"
        )
    chance = _noise_hit_chance(detector) if detector.noise_e else 0.0
    return max(int(min(_VOXELS_PER_CHUNK, _NOISE_HITS_PER_CHUNK / max(chance, 1e-9)) / across**3), 1)


def read_out(
    key: jax.Array,
    tracks: Tracks,
    drift_mm: ArrayLike = 50.0,
    detector: Detector | None = None,
    *,
    noise: bool = True,
    first_track: int = 0,
) -> Voxels:
    """Returns the voxels over threshold, in whole electrons, with the truth that made them.

    Args:
        key: a JAX random key.
        tracks: each head is put anywhere in a voxel's width about (0, 0, `drift_mm`), so the grid does not mark it.
        drift_mm: the distance to the anode; one number, or `[tracks]`.
        detector: the paper's if not given.
        noise: if false, the result is the expected charge, with no threshold and no rounding.
        first_track: where these tracks start in a longer run, whose event ids and random numbers they continue.
    """
    detector = detector or Detector()
    drifts_mm = _checked_drifts_mm(tracks, drift_mm, detector)
    step, (place_key, noise_key) = tracks_per_chunk(detector, drifts_mm), jax.random.split(key)
    rng = host_generator(place_key)
    rng.bit_generator.advance(3 * first_track)  # type: ignore[attr-defined]
    head_mm = rng.uniform(-0.5, 0.5, (len(tracks), 3)) * detector.pitch_mm
    head_mm[:, 2] = np.abs(head_mm[:, 2] + drifts_mm)

    def read_from(start: int) -> _Hits:
        chosen = np.arange(start, min(start + step, len(tracks)))
        chunk = tracks if len(chosen) == len(tracks) else tracks.select(chosen)
        hits = _read_chunk(jax.random.fold_in(noise_key, first_track + start), chunk, head_mm[chosen], detector, noise)
        return hits._replace(event=hits.event + start)

    hits = concatenate(list(devices.spread(read_from, range(0, len(tracks), step))))
    return Voxels(
        offsets=np.searchsorted(hits.event, np.arange(len(tracks) + 1)),
        xyz_mm=(hits.cell + 0.5) * detector.pitch_mm,
        charge_e=np.rint(hits.charge_e) if noise else hits.charge_e,
        event=first_track + np.arange(len(tracks)),
        detector=detector,
        truth=Truth(np.asarray(tracks.energy_keV), drifts_mm.copy(), head_mm, np.asarray(tracks.direction)),
    )
