"""Whole tracks: every electron of every track goes through one compiled kernel, a few steps at a time.

The kernel hands back each electron's state, deposits and emissions. Those still moving queue again and what they emit
forms the next generation, so there is no per-track buffer to fill, and no lane waits for a long track.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from gammatpc_jax.events import Tracks, concatenate
from gammatpc_jax.keys import bulk_key, host_generator
from gammatpc_jax.transport import argon, stepping
from trackjax import devices, ragged
from trackjax.errors import InputError

ENERGY_RANGE_KEV = (20.0, 3000.0)
STEP_RANGE_MM = (0.002, 0.1)  # Longer steps would often hold two delta rays.
DEFAULT_STEP_MM = 0.07

_STEPS_PER_CALL = 4
_LANES = 2048
_TRACKS_PER_CHUNK = 2**14
_FEWEST_PRIMARY_STEPS, _FEWEST_DELTA_STEPS = 24, 2

# Rows of the packed arrays, in the order of the fields of `Electron` and `Emission`.
_POSITION, _DIRECTION, _ENERGY, _STRIDE, _PATH = slice(0, 3), slice(3, 6), 6, 7, 8
_ELECTRON_TREE = jax.tree.structure(stepping.Electron((0, 0, 0), (0, 0, 0), 0, 0, 0))  # type: ignore[arg-type]


@jax.jit
def advance(key: jax.Array, call: jax.Array, electrons: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes a few steps with `[9, lanes]` packed electrons, drawing from the `call`th stream of `key`.

    Returns the electrons, deposits `[lanes, steps, 5]` and emissions `[5, steps, lanes]`.
    """
    keys = jax.random.split(jax.random.fold_in(key, call), len(stepping.Draws._fields) // 2)
    # A loop, since XLA would otherwise run the generator again in every kernel that uses a draw.
    words = jax.lax.map(lambda pair: jax.random.bits(pair, (_STEPS_PER_CALL, electrons.shape[1]), "uint32"), keys)
    # Sixteen bits resolve a step's rarest process, and halve the cost of the random numbers.
    halves = [half for word in words for half in (word >> 16, word & 0xFFFF)]
    draws = stepping.Draws(*((half.astype(jnp.int32) + 0.5) / 2**16 for half in halves))
    take_steps = jax.vmap(stepping.take_steps, in_axes=(0, 1), out_axes=(0, 1, 1))
    state, deposits, emissions = take_steps(jax.tree.unflatten(_ELECTRON_TREE, list(electrons)), draws)
    return (
        jnp.stack(jax.tree.leaves(state)),
        jnp.stack(jax.tree.leaves(deposits)).transpose(),
        jnp.stack(jax.tree.leaves(emissions), dtype=jnp.float32),
    )


@jax.jit
def _absorb(key: jax.Array, call: jax.Array, photons: jax.Array) -> jax.Array:
    keys = jax.random.split(jax.random.fold_in(key, call), len(photons))
    return jax.vmap(stepping.absorb_photon)(photons[:, _POSITION], photons[:, _DIRECTION], photons[:, _ENERGY], keys)


class _Particles(NamedTuple):
    state: np.ndarray  # `[particles, 9]`
    track: np.ndarray
    kind: np.ndarray
    from_photon: np.ndarray

    def take(self, rows: np.ndarray) -> "_Particles":
        return _Particles(*(array.take(rows, axis=0) for array in self))


class _Cascade:
    """Follows one chunk of tracks, generation by generation, and keeps their deposits."""

    def __init__(self, key: jax.Array) -> None:
        self._key, self._calls = bulk_key(key), 0
        self._blocks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def _next_stream(self) -> tuple[jax.Array, np.int32]:
        self._calls += 1
        return self._key, np.int32(self._calls)

    def follow(self, electrons: _Particles) -> tuple[_Particles, _Particles]:
        """Returns the electrons where they stop, and all that they emit."""
        stopped, emitted = [], []
        while len(electrons.track):
            starts = range(0, len(electrons.track), _LANES)
            parts = [_Particles(*(array[start : start + _LANES] for array in electrons)) for start in starts]
            results = [advance(*self._next_stream(), ragged.pad_to(part.state, _LANES).T) for part in parts]
            moved = []
            for part, result in zip(parts, results, strict=True):
                state, deposits, emissions = map(np.asarray, result)
                real = len(part.track)
                self._blocks.append((deposits[:real], part.track, part.from_photon))
                emitted.append(_emitted_by(part, deposits, emissions[..., :real]))
                moved.append(state[:, :real].T)
            electrons = electrons._replace(state=np.concatenate(moved))
            moving = electrons.state[:, _ENERGY] > 0
            if not moving.all():
                stopped.append(electrons.take(np.flatnonzero(~moving)))
                electrons = electrons.take(np.flatnonzero(moving))
        return concatenate(stopped), concatenate(emitted)

    def as_electrons(self, emitted: _Particles) -> _Particles:
        """Flies each photon to where it becomes an electron, and gives every electron its stride."""
        state, photons = emitted.state.copy(), np.flatnonzero(emitted.kind != stepping.DELTA_RAY)
        for start in range(0, len(photons), _LANES):
            rows = photons[start : start + _LANES]
            absorbed_mm = _absorb(*self._next_stream(), ragged.pad_to(state[rows], _LANES))
            state[rows, _POSITION] = np.asarray(absorbed_mm)[: len(rows)]
        fewest_steps = np.where(state[:, _ENERGY] < argon.DELTA_THRESHOLD_KEV, 1, _FEWEST_DELTA_STEPS)
        state[:, _STRIDE] = np.minimum(state[:, _STRIDE], stepping.rough_range_mm(state[:, _ENERGY]) / fewest_steps)
        return emitted._replace(state=state, from_photon=emitted.from_photon | (emitted.kind != stepping.DELTA_RAY))

    def deposits(self, tracks: int) -> dict[str, np.ndarray]:
        """Returns the per-deposit fields of `Tracks`, with each primary's deposits first and in order."""
        blocks, track, from_photon = concatenate(self._blocks)
        order = np.argsort(track, kind="stable")
        rows = blocks.take(order, axis=0).reshape(-1, 5)
        used = np.flatnonzero(rows[:, 3] > 0)
        block_offsets = ragged.offsets_from_counts(np.bincount(track, minlength=tracks))
        rows = rows.take(used, axis=0)
        return {
            "offsets": np.searchsorted(used, block_offsets * _STEPS_PER_CALL),
            "xyz_mm": rows[:, :3],
            "edep_keV": rows[:, 3],
            "length_mm": rows[:, 4],
            "from_photon": np.repeat(from_photon[order], _STEPS_PER_CALL)[used],
        }


def _emitted_by(parents: _Particles, deposits: np.ndarray, emissions: np.ndarray) -> _Particles:
    step, lane = np.divmod(np.flatnonzero(emissions[0] != stepping.NOTHING), emissions.shape[2])
    kind, energy_keV, *direction = emissions[:, step, lane]
    columns = [*deposits[lane, step, :3].T, *direction, energy_keV, parents.state[lane, _STRIDE], np.zeros_like(kind)]
    return _Particles(np.stack(columns, axis=1), parents.track[lane], kind.astype(np.uint8), parents.from_photon[lane])


def _simulate_chunk(key: jax.Array, energy_keV: np.ndarray, direction: np.ndarray, step_mm: float) -> Tracks:
    count = len(energy_keV)
    state = np.zeros((count, 9), np.float32)
    state[:, _DIRECTION], state[:, _ENERGY] = direction, energy_keV
    state[:, _STRIDE] = np.minimum(step_mm, stepping.rough_range_mm(state[:, _ENERGY]) / _FEWEST_PRIMARY_STEPS)
    primaries = _Particles(state, np.arange(count, dtype=np.uint16), np.zeros(count, np.uint8), np.zeros(count, bool))

    cascade = _Cascade(key)
    stopped, emitted = cascade.follow(primaries)
    generations = [emitted]
    while len(generations[-1].track):
        generations.append(cascade.follow(cascade.as_electrons(generations[-1]))[1])

    def radiated_keV(kind: int) -> np.ndarray:
        chosen = (everything.kind == kind) & ~everything.from_photon
        return np.bincount(everything.track[chosen], everything.state[chosen, _ENERGY], count).astype(np.float32)

    everything, ends = concatenate(generations), stopped.state[np.argsort(stopped.track, kind="stable")]
    counted = (emitted.kind == stepping.DELTA_RAY) & (emitted.state[:, _ENERGY] >= argon.DELTA_THRESHOLD_KEV)
    return Tracks(
        **cascade.deposits(count),
        energy_keV=energy_keV,
        direction=direction,
        path_mm=ends[:, _PATH],
        end_mm=ends[:, _POSITION],
        n_delta_10keV=np.bincount(emitted.track[counted], minlength=count).astype(np.int32),
        brems_keV=radiated_keV(stepping.BREMSSTRAHLUNG),
        fluorescence_keV=radiated_keV(stepping.FLUORESCENCE),
    )


def simulate_tracks(
    key: jax.Array, energy_keV: ArrayLike, *, direction: ArrayLike | None = None, step_mm: float = DEFAULT_STEP_MM
) -> Tracks:
    """Simulates electrons that start at the origin of an endless volume of liquid argon.

    Args:
        key: a JAX random key.
        energy_keV: `[tracks]`, from 20 keV to 3 MeV.
        direction: `[tracks, 3]` or `[3]`; isotropic if not given.
        step_mm: about the longest path between deposits. Keep it under the diffusion width.
    """
    return Tracks.concatenate(list(simulate_chunks(key, energy_keV, direction=direction, step_mm=step_mm)))


def simulate_chunks(
    key: jax.Array,
    energy_keV: ArrayLike,
    *,
    repeats: int = 1,
    direction: ArrayLike | None = None,
    step_mm: float = DEFAULT_STEP_MM,
) -> Iterator[Tracks]:
    """Yields the tracks of `simulate_tracks` in chunks, from all local devices, with each energy `repeats` times."""
    energy_keV = np.atleast_1d(np.asarray(energy_keV, np.float32))
    if energy_keV.ndim != 1 or not len(energy_keV):
        raise InputError(f"energy_keV must have shape [tracks], with at least one track, not {energy_keV.shape}")
    if repeats < 1:
        raise InputError(f"there must be at least one track at each energy, not {repeats}")
    if (outside := ~((energy_keV >= ENERGY_RANGE_KEV[0]) & (energy_keV <= ENERGY_RANGE_KEV[1]))).any():
        raise InputError(f"energy_keV is {energy_keV[outside][0]:g}; the transport holds from 20 to 3000 keV")
    if not STEP_RANGE_MM[0] <= step_mm <= STEP_RANGE_MM[1]:
        raise InputError(f"step_mm is {step_mm}; it must lie between {STEP_RANGE_MM[0]} and {STEP_RANGE_MM[1]}")
    direction_key, transport_key = jax.random.split(key)
    count, rng = len(energy_keV) * repeats, host_generator(direction_key)
    given = None if direction is None else unit_directions(key, direction, count)

    def starts() -> Iterator[tuple[jax.Array, np.ndarray, np.ndarray]]:
        for first in range(0, count, _TRACKS_PER_CHUNK):
            own = np.arange(first, min(first + _TRACKS_PER_CHUNK, count))
            unit = unit_directions(key, rng.normal(size=(len(own), 3)), len(own)) if given is None else given[own]
            yield jax.random.fold_in(transport_key, first), energy_keV[own // repeats], unit

    return devices.spread(lambda start: _simulate_chunk(*start, step_mm), starts())


def unit_directions(key: jax.Array, direction: ArrayLike | None, tracks: int) -> np.ndarray:
    vectors = host_generator(key).normal(size=(tracks, 3)) if direction is None else np.asarray(direction, float)
    if vectors.shape not in ((3,), (tracks, 3)):
        raise InputError(f"direction must have shape (3,) or ({tracks}, 3), not {vectors.shape}")
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if not (np.isfinite(norms) & (norms > 0)).all():
        raise InputError("direction must be finite and not zero")
    return np.broadcast_to(vectors / norms, (tracks, 3)).astype(np.float32)
