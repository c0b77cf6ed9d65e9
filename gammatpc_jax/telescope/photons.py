"""Gamma rays from far sources, followed through the argon until they are absorbed or leave.

One compiled kernel advances a fixed number of lanes, and a lane whose photon is gone takes the next one waiting.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from gammatpc_jax.events import concatenate, select_items
from gammatpc_jax.keys import bulk_key, host_generator
from gammatpc_jax.telescope import flight
from gammatpc_jax.telescope.flight import DIRECTION, ENERGY, PATH, POSITION
from gammatpc_jax.telescope.scattering import COMPTON, PAIR, PHOTO
from gammatpc_jax.telescope.volume import Volume
from gammatpc_jax.transport.argon import ELECTRON_MASS_KEV
from gammatpc_jax.transport.simulation import unit_directions
from trackjax import devices, ragged
from trackjax.errors import InputError

__all__ = ["COMPTON", "PAIR", "PHOTO", "Interactions", "Source", "follow_photons", "simulate_photons"]

ENERGY_RANGE_KEV = (100.0, 3000.0)

_LANES, _FEW_LANES = 4096, 512  # Idle lanes cost as much as busy ones.
_PHOTONS_PER_CHUNK = 2**17
_PER_SITE = ("xyz_mm", "energy_keV", "process", "direction")
_DEFAULT_VOLUME = Volume()


def _check_energies(energy_keV: np.ndarray) -> None:
    least_keV, most_keV = ENERGY_RANGE_KEV
    if (outside := ~((energy_keV >= least_keV) & (energy_keV <= most_keV))).any():
        raise InputError(
            f"energy_keV is {energy_keV[outside][0]:g}; photon transport holds from {least_keV:g} to {most_keV:g} keV"
        )


@dataclasses.dataclass(frozen=True)
class Source:
    """A far point that shines at one energy."""

    energy_keV: float
    zenith_deg: float  # From +z.
    azimuth_deg: float  # From +x towards +y.
    weight: float = 1.0  # Its flux, relative to the other sources'.

    @property
    def to_source(self) -> np.ndarray:
        """The unit vector from the detector to the source."""
        zenith, azimuth = math.radians(self.zenith_deg), math.radians(self.azimuth_deg)
        return np.array([math.sin(zenith) * math.cos(azimuth), math.sin(zenith) * math.sin(azimuth), math.cos(zenith)])

    def check(self) -> None:
        """Raises if a setting is impossible."""
        for name, value in dataclasses.asdict(self).items():
            if not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise InputError(f"a source's {name} is {value!r}, not a finite number")
        _check_energies(np.array([self.energy_keV]))
        if not 0 <= self.zenith_deg <= 180:
            raise InputError(f"a source's zenith_deg is {self.zenith_deg:g}; it must lie between 0 and 180")
        if self.weight <= 0:
            raise InputError(f"a source's weight is {self.weight:g}; it must be above 0")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interactions:
    """Photon `i` owns the sites `offsets[i]:offsets[i + 1]`, in time order; none if it passed through."""

    offsets: np.ndarray  # `[photons + 1]`
    xyz_mm: np.ndarray  # `[sites, 3]`
    energy_keV: np.ndarray  # `[sites]`, deposited.
    process: np.ndarray  # `[sites]`: COMPTON, PHOTO or PAIR.
    direction: np.ndarray  # `[sites, 3]`, of the recoil or photoelectron; at a pair site, of the photon.
    source: np.ndarray  # `[photons]`, an index into the sources.
    incident_keV: np.ndarray  # `[photons]`
    escaped_keV: np.ndarray  # `[photons]`, exactly 0 if the photon is contained.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def select(self, photons: np.ndarray) -> "Interactions":
        """Returns the photons at these indices."""
        return select_items(self, photons, per_row=_PER_SITE)


class _Log(NamedTuple):
    """Sites, in the order in which the kernel made them."""

    packed: np.ndarray  # `[sites, 8]`
    process: np.ndarray
    photon: np.ndarray
    rank: np.ndarray  # Among its photon's sites.


def _run(key: jax.Array, waiting: np.ndarray, volume: Volume) -> tuple[_Log, np.ndarray, np.ndarray]:
    """Follows `[8, photons]` packed photons, but not their annihilation photons.

    Returns their sites, the energy that each took away, and each one's last direction if it made a pair.
    """
    count, key, outline = waiting.shape[1], bulk_key(key), jax.device_put(np.array(volume.outline, np.float32))
    escaped_keV, pair_axis = np.zeros(count, np.float32), np.zeros((3, count), np.float32)
    lanes = _LANES if count > _LANES else _FEW_LANES
    state = np.zeros((flight.FIELDS, lanes), np.float32)
    photon, rank = np.zeros((2, lanes), np.int32)
    logs: list[_Log] = []
    started = 0
    while started < count or state[ENERGY].any():
        free = np.flatnonzero(state[ENERGY] == 0)[: count - started]
        state[:, free] = waiting[:, started : started + len(free)]
        photon[free], rank[free] = np.arange(started, started + len(free)), 0
        started += len(free)
        after, sites, outcome = map(np.asarray, flight.advance(key, np.int32(len(logs)), state, outline))
        state, deposits = after.copy(), outcome <= PAIR
        rows, left, pairs = map(np.flatnonzero, (deposits, outcome == flight.ESCAPED, outcome == PAIR))
        logs.append(_Log(*(array.take(rows, axis=0) for array in (sites, outcome, photon, rank))))
        rank += deposits
        escaped_keV[photon[left]], pair_axis[:, photon[pairs]] = sites[left, ENERGY], state[DIRECTION, pairs]
    return concatenate(logs), escaped_keV, pair_axis


def _annihilate(key: jax.Array, pairs: _Log, axis: np.ndarray, volume: Volume) -> tuple[_Log, np.ndarray]:
    """Follows two photons from each pair site. Returns their sites, ranked after the pair's, and what escaped."""
    photons = np.repeat(pairs.packed.T, 2, axis=1)
    photons[DIRECTION, ::2], photons[DIRECTION, 1::2], photons[ENERGY] = axis, -axis, ELECTRON_MASS_KEV
    log, escaped_keV, _ = _run(key, photons, volume)
    pair = log.photon // 2
    # The bits of a positive float sort as it does, and one key sorts several times faster than two.
    in_time = np.argsort(pair.astype(np.int64) << 32 | log.packed[:, PATH].view(np.int32), kind="stable")
    place = np.empty_like(log.rank)
    place[in_time] = np.arange(len(pair))
    rank = pairs.rank[pair] + 1 + place - ragged.offsets_from_counts(np.bincount(pair))[pair]
    return log._replace(photon=pairs.photon[pair], rank=rank), escaped_keV[::2] + escaped_keV[1::2]


def _follow_chunk(key: jax.Array, photons: np.ndarray, volume: Volume) -> tuple[np.ndarray, ...]:
    """Returns each photon's number of sites and escaped energy, then the fields of the sites."""
    log, escaped_keV, pair_axis = _run(jax.random.fold_in(key, 0), photons, volume)
    if len(rows := np.flatnonzero(log.process == PAIR)):
        pairs = _Log(*(array[rows] for array in log))
        later, escaped_keV[pairs.photon] = _annihilate(
            jax.random.fold_in(key, 1), pairs, pair_axis[:, pairs.photon], volume
        )
        log = concatenate([log, later])
    counts = np.bincount(log.photon, minlength=photons.shape[1])
    order = np.empty(len(log.photon), np.intp)
    order[ragged.offsets_from_counts(counts).take(log.photon) + log.rank] = np.arange(len(order))
    return counts, escaped_keV, log.packed.take(order, axis=0), log.process.take(order)


def _follow(
    key: jax.Array, start_mm: np.ndarray, direction: np.ndarray, energy_keV: np.ndarray, volume: Volume
) -> Interactions:
    photons = np.zeros((flight.FIELDS, len(energy_keV)), np.float32)
    photons[POSITION], photons[DIRECTION], photons[ENERGY] = start_mm.T, direction.T, energy_keV

    def follow_from(start: int) -> tuple[np.ndarray, ...]:
        return _follow_chunk(jax.random.fold_in(key, start), photons[:, start : start + _PHOTONS_PER_CHUNK], volume)

    chunks = devices.spread(follow_from, range(0, len(energy_keV), _PHOTONS_PER_CHUNK))
    counts, escaped_keV, sites, process = concatenate(list(chunks))
    return Interactions(
        offsets=ragged.offsets_from_counts(counts),
        xyz_mm=sites[:, POSITION],
        energy_keV=sites[:, ENERGY],
        process=process,
        direction=sites[:, DIRECTION],
        source=np.zeros(len(counts), np.int32),
        incident_keV=photons[ENERGY].copy(),
        escaped_keV=escaped_keV,
    )


def follow_photons(
    key: jax.Array, start_mm: ArrayLike, direction: ArrayLike, energy_keV: ArrayLike, volume: Volume = _DEFAULT_VOLUME
) -> Interactions:
    """Follows given photons. Their `source` is 0.

    Args:
        key: a JAX random key.
        start_mm: `[photons, 3]`, in the volume or on its surface.
        direction: `[photons, 3]` or `[3]`, of flight.
        energy_keV: `[photons]` or one number, from 100 keV to 3 MeV.
        volume: the argon.
    """
    volume.check()
    start_mm, energy_keV = np.asarray(start_mm, np.float64), np.asarray(energy_keV, np.float64)
    if start_mm.ndim != 2 or start_mm.shape[1] != 3 or not (count := len(start_mm)):
        raise InputError(f"start_mm must have shape [photons, 3], with at least one photon, not {start_mm.shape}")
    if len(outside := np.flatnonzero(~volume.contains(start_mm, margin_mm=1e-6 * volume.width_mm))):
        raise InputError(f"photon {outside[0]} starts at {start_mm[outside[0]].tolist()} mm, outside the volume")
    if energy_keV.shape not in ((), (count,)):
        raise InputError(f"energy_keV must be one number or have shape ({count},), not {energy_keV.shape}")
    energy_keV = np.broadcast_to(energy_keV, count)
    _check_energies(energy_keV)
    return _follow(key, start_mm, unit_directions(key, np.asarray(direction), count), energy_keV, volume)


def simulate_photons(
    key: jax.Array, sources: Source | Sequence[Source], count: int, volume: Volume = _DEFAULT_VOLUME
) -> Interactions:
    """Shines `count` photons on the volume, in random order, as parallel beams over its whole projected area.

    A source's share of them is its weight times that area. Its effective area is the area times the share of its own
    photons that an analysis keeps.
    """
    sources = [sources] if isinstance(sources, Source) else list(sources)
    if not sources:
        raise InputError("there are no sources")
    if not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"the number of photons is {count!r}; it must be a whole number, at least 1")
    volume.check()
    for source in sources:
        source.check()
    beam_key, transport_key = jax.random.split(key)
    rng, to_source = host_generator(beam_key), np.array([source.to_source for source in sources])
    rates = volume.projected_area_mm2(to_source) * [source.weight for source in sources]
    which = rng.choice(len(sources), count, p=rates / rates.sum()).astype(np.int32)
    start_mm = np.empty((count, 3), np.float32)
    for index, photons in enumerate(np.bincount(which)):
        start_mm[which == index] = volume.entry_points_mm(rng, to_source[index], photons)
    energy_keV = np.array([source.energy_keV for source in sources], np.float32).take(which)
    followed = _follow(transport_key, start_mm, (-to_source).astype(np.float32).take(which, 0), energy_keV, volume)
    return dataclasses.replace(followed, source=which)
