"""Particles, the crossings along their paths, and the steps between crossings."""

from typing import Any, NamedTuple

import numpy as np

from trackjax import ragged
from trackjax.errors import InputError

MAX_POSITION_MM = 1e6
MAX_QOP = 1e6  # A momentum of 1 keV.


class Particles(NamedTuple):
    """Where tracks start."""

    position_mm: np.ndarray  # `[tracks, 3]`
    direction: np.ndarray  # `[tracks, 3]`, unit vectors.
    qop: np.ndarray  # `[tracks]`, charge over momentum in e/GeV; 0 flies straight.

    def take(self, tracks: np.ndarray | slice) -> "Particles":
        return Particles(*(values[tracks] for values in self))


class Hits(NamedTuple):
    """Crossings. Track `i` owns rows `offsets[i]:offsets[i + 1]`, in path order."""

    offsets: np.ndarray  # `[tracks + 1]`
    geometry_id: np.ndarray  # `[hits]`, uint64.
    position_mm: np.ndarray  # `[hits, 3]`
    direction: np.ndarray  # `[hits, 3]`, on arrival.
    qop: np.ndarray  # `[hits]`, on arrival.
    # The rest is None for hits from another program.
    path_mm: np.ndarray | None = None  # `[hits]`, from the track's start.
    local: np.ndarray | None = None  # `[hits, 2]`, as ACTS: (x, y) on a plane, (r, phi) on a disc, (r phi, z) else.
    guessed: np.ndarray | None = None  # `[hits]`, true where a ranker named the surface, false where a search did.

    @property
    def track(self) -> np.ndarray:
        """`[hits]`, the track that owns each row."""
        return ragged.owners(self.offsets)

    def _rows(self, offsets: np.ndarray, rows: np.ndarray) -> "Hits":
        columns: list[Any] = [None if values is None else values[rows] for values in self[1:]]
        return Hits(offsets, *columns)

    def take(self, tracks: np.ndarray) -> "Hits":
        """Returns the hits of the given tracks, in that order."""
        return self._rows(*ragged.select(self.offsets, tracks))

    def where(self, keep: np.ndarray) -> "Hits":
        """Returns the same tracks with only the rows to `keep`."""
        return self._rows(ragged.offsets_from_counts(keep)[self.offsets], keep)


class Tracks(NamedTuple):
    """Particles with their crossings."""

    start: Particles
    hits: Hits


class Steps(NamedTuple):
    """What rankers learn from: a state, at a vertex or on a surface, and the surface that came next."""

    track: np.ndarray  # `[steps]`, never falling.
    geometry_id: np.ndarray  # `[steps]`; 0 at a vertex.
    position_mm: np.ndarray
    direction: np.ndarray
    qop: np.ndarray
    next_id: np.ndarray  # `[steps]`; 0 if the track crosses nothing more.

    def take(self, rows: np.ndarray | slice) -> "Steps":
        return Steps(*(values[rows] for values in self))


def steps_of(tracks: Tracks) -> Steps:
    """Returns one step from each vertex and one from each crossing."""
    start, hits = tracks
    first, last = hits.offsets[:-1], hits.offsets[1:]
    return Steps(
        track=ragged.owners(hits.offsets + np.arange(len(hits.offsets))),
        geometry_id=np.insert(hits.geometry_id, first, 0),
        position_mm=np.insert(hits.position_mm, first, start.position_mm, axis=0),
        direction=np.insert(hits.direction, first, start.direction, axis=0),
        qop=np.insert(hits.qop, first, start.qop),
        next_id=np.insert(hits.geometry_id, last, 0),
    )


def join_hits(parts: list[Hits]) -> Hits:
    """Returns the tracks of every part, one part after another."""
    if len(parts) == 1:
        return parts[0]
    offsets = ragged.offsets_from_counts(np.concatenate([np.diff(part.offsets) for part in parts]))
    return Hits(offsets, *(np.concatenate(values) for values in zip(*(part[1:] for part in parts), strict=True)))


def make_particles(position_mm: Any, direction: Any, qop: Any, first_track: int = 0) -> Particles:
    """Checks a caller's arrays and normalises the directions. One track may be given without its leading axis."""
    position_mm, direction = (np.atleast_2d(np.asarray(values, np.float64)) for values in (position_mm, direction))
    qop = np.atleast_1d(np.asarray(qop, np.float64))
    if qop.ndim != 1 or not position_mm.shape == direction.shape == (len(qop), 3):
        raise InputError(
            "position_mm and direction must be [tracks, 3] and qop [tracks], "
            f"not {position_mm.shape}, {direction.shape} and {qop.shape}"
        )
    length = np.sqrt(np.einsum("ij,ij->i", direction, direction))
    for valid, problem in (
        (np.abs(position_mm) <= MAX_POSITION_MM, f"a position that is not finite or beyond {MAX_POSITION_MM:g} mm"),
        (np.isfinite(length) & (length > 0), "a direction or momentum that is zero or not finite"),
        (np.abs(qop) <= MAX_QOP, "a q/p that is not finite or a momentum under 1 keV"),
    ):
        if not valid.all():
            raise InputError(f"track {first_track + np.argwhere(~valid)[0, 0]} has {problem}")
    return Particles(position_mm, direction / length[:, None], qop)
