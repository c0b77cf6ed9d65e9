"""Follows whole tracks inside `jit`.

A fixed number of lanes each follow one track, and a lane whose track ends takes the next from a queue. Every round
adds one row per lane to a log. No shape depends on the number of tracks or of crossings: when the log is full the
kernel returns, and the host empties it and calls again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acts_nav_jax.geometry.outlines import Patch, local_coordinates
from acts_nav_jax.navigators.guided import memory_units
from acts_nav_jax.navigators.scene import CLEARANCE_MM, Probe, Scene, Search, State, Window
from acts_nav_jax.propagation import arcs
from acts_nav_jax.propagation.crossings import height, in_frame_of
from acts_nav_jax.propagation.material import Material, interact
from acts_nav_jax.tracks import Hits, Particles
from acts_nav_jax.vectors import Vec, choose, lookup, lookup_columns
from trackjax import ragged
from trackjax.errors import InputError

QUEUE_TRACKS = 2**14
LOG_ROUNDS = 128
MAX_ROUNDS = 100_000  # For one track.
_MIN_INCIDENCE = 0.02  # The sine of the shallowest angle at which a module counts as an endless slab.


class PathLimit(NamedTuple):
    """Tracks end at whichever comes first; either may be infinite."""

    turns: Any  # In the field at the track's start.
    path_mm: Any


class Queue(NamedTuple):
    """Tracks that wait for a lane."""

    rows: Any  # `[capacity, 7]`: position in mm, direction and q/p.
    size: Any
    limit: PathLimit
    first_track: Any  # The number of the track in row 0.


class Lanes(NamedTuple):
    """The tracks in flight; every array is `[lanes]`."""

    track: jax.Array  # -1 in an idle lane.
    probe: Probe
    qop: jax.Array
    limit_mm: jax.Array
    step_mm: jax.Array  # The next Runge-Kutta step to try.
    crossings: jax.Array
    rounds: jax.Array
    slabs: jax.Array  # How often material has acted.
    owed_mm: jax.Array  # The thickness of a module that is crossed and has yet to act.


class Log(NamedTuple):
    """One round of every lane, or with a leading axis several."""

    track: jax.Array  # `[lanes]`; -1 if the lane crossed nothing.
    crossing: jax.Array  # Its number along the track.
    surface: jax.Array
    guessed: jax.Array
    values: jax.Array  # `[lanes, 10]`: position, direction, q/p, path and two local coordinates.


class Progress(NamedTuple):
    lanes: Lanes
    taken: jax.Array  # Rows of the queue that have had a lane.
    rounds: jax.Array  # Rounds in the log.
    log: Log


def _start(track: jax.Array, columns: list[jax.Array], limit_mm: jax.Array, units: int) -> Lanes:
    position_mm, direction, qop = Vec(*columns[0:3]), Vec(*columns[3:6]), columns[6]
    zero = jnp.zeros_like(qop)
    arc = arcs.Arc(position_mm, direction, Vec(zero, zero, zero), Vec(zero, zero, zero), zero, zero)
    memory = jnp.zeros((units, len(qop)), qop.dtype) if units else None
    probe = Probe(arc, zero, State(jnp.full_like(track, -1), position_mm, direction, qop, memory), zero - 1, zero > 0)
    none = jnp.zeros_like(track)
    return Lanes(track, probe, qop, limit_mm, zero + arcs.MAX_STEP_MM / 4, none, none, none, zero)


def idle_lanes(count: int, units: int = 0) -> Lanes:
    """Returns lanes with no track, but with a harmless state to compute on and `units` of memory."""
    zero, one = jnp.zeros(count, jnp.float32), jnp.ones(count, jnp.float32)
    return _start(jnp.full(count, -1, jnp.int32), [zero, zero, zero, zero, zero, one, zero], zero, units)


def _refill(lanes: Lanes, queue: Queue, limits_mm: jax.Array, taken: jax.Array, units: int) -> tuple[Lanes, jax.Array]:
    idle = lanes.track < 0
    ranks = jnp.cumsum(idle, dtype=jnp.int32)
    rows = taken + ranks - 1
    fresh = _start(queue.first_track + rows, lookup_columns(queue.rows, rows), lookup(limits_mm, rows), units)
    return choose(idle & (rows < queue.size), fresh, lanes), jnp.minimum(taken + ranks[-1], queue.size)


def _renew_arcs(scene: Scene, lanes: Lanes) -> Lanes:
    probe = lanes.probe
    arc, step_mm, is_due = arcs.next_arc(scene.field, probe.arc, lanes.qop, lanes.step_mm)
    arc, step_mm = choose(is_due & (probe.held_mm < 0), (arc, step_mm), (probe.arc, lanes.step_mm))
    return lanes._replace(probe=probe._replace(arc=arc), step_mm=step_mm)


def _decide(window: Window, *, stop_at_crossings: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns whether to log the nearest crossing, how far to move, and the probe's next `held_mm`."""
    first_mm, _, second_mm = window.nearest
    found = first_mm <= window.end_mm
    crowded = found & (second_mm - first_mm <= 2 * CLEARANCE_MM)
    # A crowd is first only noted, so that all of it is then measured from one and the same arc.
    logs = found & ~(crowded & (window.probe.held_mm < 0))
    furthest_mm = jnp.where(found, first_mm, window.end_mm) if stop_at_crossings else window.end_mm
    move_mm = jnp.minimum(jnp.where(found, second_mm, first_mm) - CLEARANCE_MM, furthest_mm + CLEARANCE_MM)
    return logs, jnp.where(crowded, 0, move_mm), jnp.where(crowded, jnp.where(logs, first_mm, 0), -1)


def _pass_through(scene: Scene, material: Material, lanes: Lanes, crossed: jax.Array) -> Lanes:
    """Applies the material of the module just crossed. Coincident surfaces count once, after the last of them."""
    probe, arc = lanes.probe, lanes.probe.arc
    thickness_mm = lookup(scene.thickness_mm, probe.last.surface)
    if material.thickness_mm is not None:
        thickness_mm = jnp.where(thickness_mm < 0, 0, material.thickness_mm)
    owed_mm = jnp.maximum(lanes.owed_mm, jnp.where(crossed, thickness_mm, 0))
    due = (owed_mm > 0) & (probe.held_mm < 0)
    patch = Patch.gather(scene.patches, probe.last.surface)

    def slope(direction: Vec) -> jax.Array:
        return height(patch, in_frame_of(patch, arc._replace(direction=direction))).slope

    path_mm = jnp.where(due, owed_mm / jnp.maximum(jnp.abs(slope(arc.direction)), _MIN_INCIDENCE), 0)
    direction, qop, stopped = interact(
        material, arc.direction, lanes.qop, path_mm=path_mm, track=lanes.track, crossing=lanes.slabs
    )
    # A grazing track that was kicked back would cross the module, and pay for it, a second time.
    direction = choose(slope(direction) * slope(arc.direction) < 0, arc.direction, direction)
    probe = probe._replace(arc=arc._replace(direction=direction, length_mm=jnp.where(due, 0, arc.length_mm)))
    track, owed_mm = jnp.where(stopped, -1, lanes.track), jnp.where(due, 0, owed_mm)
    return lanes._replace(track=track, probe=probe, qop=qop, owed_mm=owed_mm, slabs=lanes.slabs + due)


def _round(scene: Scene, search: Search, material: Material | None, lanes: Lanes) -> tuple[Lanes, Log]:
    lanes = _renew_arcs(scene, lanes)
    window = search.look(scene, lanes.probe)
    probe, nearest = window.probe, window.nearest
    logs, move_mm, held_mm = _decide(window, stop_at_crossings=material is not None)
    s_mm = jnp.where(logs, nearest.first_mm, 0)
    there, path_mm = probe.arc.after(s_mm), probe.travelled_mm + s_mm
    last = choose(
        logs, State(nearest.surface, there.position_mm, there.direction, lanes.qop, window.memory), probe.last
    )
    alive = (lanes.track >= 0) & ~scene.has_left(probe.arc)
    logs &= alive & (path_mm <= lanes.limit_mm)
    local = local_coordinates(scene.local_frames, last.surface, last.position_mm)
    values = [*last.position_mm.components(), *last.direction.components(), last.qop, path_mm, *local]
    log = Log(jnp.where(logs, lanes.track, -1), lanes.crossings, last.surface, window.guessed, jnp.stack(values, -1))

    probe = Probe(probe.arc.after(move_mm), probe.travelled_mm + move_mm, last, held_mm, probe.familiar)
    alive &= ~scene.has_left(probe.arc) & (probe.travelled_mm < lanes.limit_mm)
    lanes = lanes._replace(
        track=jnp.where(alive, lanes.track, -1), probe=probe, crossings=lanes.crossings + logs, rounds=lanes.rounds + 1
    )
    return (lanes if material is None else _pass_through(scene, material, lanes, logs)), log


@jax.jit
def follow(
    scene: Scene, search: Search, material: Material | None, queue: Queue, lanes: Lanes, taken: jax.Array
) -> Progress:
    """Follows tracks until all have ended or the log is full. In that case, call again with the result's lanes."""
    rate_per_mm = arcs.turn_rate_per_mm(scene.field, Vec.from_rows(queue.rows[:, :3]), queue.rows[:, 6])
    limits_mm = jnp.minimum(2 * np.pi * queue.limit.turns / rate_per_mm, queue.limit.path_mm)

    def goes_on(progress: Progress) -> jax.Array:
        return (progress.rounds < LOG_ROUNDS) & ((progress.taken < queue.size) | jnp.any(progress.lanes.track >= 0))

    def one_round(progress: Progress) -> Progress:
        lanes, taken = _refill(progress.lanes, queue, limits_mm, progress.taken, memory_units(search))
        lanes, row = _round(scene, search, material, lanes)
        log = jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, progress.rounds, 0), progress.log, row
        )
        return Progress(lanes, taken, progress.rounds + 1, log)

    numbers = jnp.zeros((LOG_ROUNDS, *lanes.track.shape), jnp.int32)
    log = Log(numbers, numbers, numbers, numbers > 0, jnp.zeros((*numbers.shape, 10), jnp.float32))
    return jax.lax.while_loop(goes_on, one_round, Progress(lanes, taken, jnp.int32(0), log))


_idle_lanes = jax.jit(idle_lanes, static_argnums=(0, 1))


def follow_queue(
    scene: Scene,
    search: Search,
    material: Material | None,
    particles: Particles,
    *,
    limit: PathLimit,
    geometry_id: np.ndarray,
    first_track: int,
) -> Hits:
    """Returns the crossings of at most `QUEUE_TRACKS` particles. `geometry_id` names the scene's surfaces."""
    count = len(particles.qop)
    rows = np.zeros((QUEUE_TRACKS, 7), np.float32)
    rows[:count] = np.column_stack(particles)
    queue = jax.device_put(Queue(rows, np.int32(count), limit, np.int32(first_track)))
    lanes, taken, logs = _idle_lanes(search.lanes, memory_units(search)), jax.device_put(np.int32(0)), []
    while True:
        lanes, taken, rounds, log = follow(scene, search, material, queue, lanes, taken)
        logs.append([np.asarray(values)[: int(rounds)].reshape(-1, *values.shape[2:]) for values in log])
        if int(rounds) < LOG_ROUNDS:
            return _in_path_order(logs, geometry_id, first_track=first_track, count=count)
        track = np.asarray(lanes.track)
        if len(endless := track[(track >= 0) & (np.asarray(lanes.rounds) > MAX_ROUNDS)]):
            raise InputError(f"track {endless[0]} is still looping after {MAX_ROUNDS:,} steps; lower the path limit")


def _in_path_order(logs: list[list[np.ndarray]], geometry_id: np.ndarray, *, first_track: int, count: int) -> Hits:
    track, crossing, surface, guessed, values = (np.concatenate(parts) for parts in zip(*logs, strict=True))
    filled = np.flatnonzero(track >= 0)
    track = track[filled] - first_track
    offsets = ragged.offsets_from_counts(np.bincount(track, minlength=count))
    order = np.empty_like(filled)
    order[offsets[track] + crossing[filled]] = filled
    values = values.take(order, axis=0)
    return Hits(
        offsets=offsets,
        geometry_id=geometry_id[surface[order]],
        position_mm=values[:, 0:3],
        direction=values[:, 3:6],
        qop=values[:, 6],
        path_mm=values[:, 7],
        local=values[:, 8:10],
        guessed=guessed[order],
    )
