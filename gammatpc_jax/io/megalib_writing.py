"""Writes sites as MEGAlib's `.evta`, for revan to order, and ordered events as `.tra`, for mimrec to image."""

import json
from collections.abc import Callable

import numpy as np
import polars as pl
from xopen import xopen

from gammatpc_jax.io.megalib_lines import CONE68_PER_SIGMA, MM_PER_CM, NAME_COMMENT
from gammatpc_jax.sites import Ordering, Sites
from trackjax import ragged
from trackjax.errors import InputError
from trackjax.files import PathLike, atomic_output

_DRIFT_CHAMBER = 5  # MEGAlib's detector type for liquid argon.
_LONGEST_NAME = 900  # MEGAlib reads lines into 1,000 bytes.
_LATEST_NS = (2**31 - 1) * 10**9  # It reads seconds into an int, and ignores their sign.
_NO_TIME_ERROR_S = 1e15  # What revan writes for a detector that does not time its hits.
_LARGEST_SCORE = 1e30
_EVENTS_PER_BLOCK = 2**15

Part = tuple[np.ndarray, pl.Series]  # Lines, and the event that each belongs to.


def _line(key: str, *columns: np.ndarray, separator: str = " ") -> pl.Series:
    """Joins arrays `[lines]` or `[lines, n]`. Seven decimals are a nanometre, and hide the noise of changing units."""
    flat = [column for array in columns for column in (array.T if array.ndim == 2 else [array])]
    table = pl.DataFrame([pl.Series(str(i), c.round(7) if c.dtype == np.float64 else c) for i, c in enumerate(flat)])
    return f"{key} " + table.select(pl.concat_str(pl.all(), separator=separator)).to_series()


def _seconds(time_ns: np.ndarray) -> pl.Series:
    whole, nanoseconds = (pl.Series(part).cast(pl.String) for part in np.divmod(time_ns, 10**9))
    return whole + "." + nanoseconds.str.zfill(9)


def _times_ns(sites: Sites) -> np.ndarray:
    time_ns = np.zeros(len(sites), np.int64) if sites.time_ns is None else np.asarray(sites.time_ns)
    if time_ns.shape != (len(sites),) or time_ns.dtype.kind not in "iu":
        raise InputError(f"time_ns must be {len(sites)} whole numbers, not {time_ns.dtype} of shape {time_ns.shape}")
    if len(bad := np.flatnonzero((time_ns < 0) | (time_ns >= _LATEST_NS))):
        raise InputError(f"event {sites.event[bad[0]]} is at {time_ns[bad[0]]} ns; MEGAlib reads from 0 to 2^31 - 1 s")
    return time_ns.astype(np.int64)


def _id_lines(event: np.ndarray) -> pl.Series:
    """MEGAlib's ids are whole numbers. If any of ours is not, events count from 1 and a comment keeps each name."""
    names = pl.Series([str(name) for name in event.tolist()], dtype=pl.String)
    if (names.str.contains(r"^(0|[1-9][0-9]*)$") & names.cast(pl.Int64, strict=False).is_not_null()).all():
        return "ID " + names
    quoted = pl.Series([json.dumps(name) for name in names])
    if len(long := (quoted.str.len_bytes() > _LONGEST_NAME).arg_true()):
        raise InputError(f"event {names[long[0]][:40]}... has too long a name for a line of MEGAlib's")
    return _line("ID", np.arange(1, len(names) + 1)) + f"\nCC {NAME_COMMENT}" + quoted


def _write(
    path: PathLike,
    sites: Sites,
    header: list[str],
    geometry: PathLike | None,
    types: pl.Series | str,
    parts_of: Callable[[np.ndarray], list[Part]],
) -> None:
    """Writes each event's opening lines, then what `parts_of` gives for a block of events, which it counts from 0."""
    if geometry is not None and not (str(geometry).strip() and str(geometry).isprintable()):
        raise InputError(f"geometry must be a file name on one line, not {geometry!r}")
    time_ns = _times_ns(sites)
    openings = "SE\n" + (types + _id_lines(np.asarray(sites.event))) + "\nTI " + _seconds(time_ns)
    first_s, last_s = _seconds(np.array([time_ns.min(), time_ns.max()] if len(sites) else [0, 0]))
    header = [*header, *([] if geometry is None else [f"Geometry {geometry}"]), "", f"TB {first_s}", "", ""]
    with atomic_output(path) as scratch, xopen(scratch, "wb", threads=0) as stream:
        stream.write("\n".join(header).encode())
        for start in range(0, len(sites), _EVENTS_PER_BLOCK):
            events = np.arange(start, min(start + _EVENTS_PER_BLOCK, len(sites)))
            owners, lines = zip((events - start, openings[events]), *parts_of(events), strict=True)
            in_order = pl.concat(lines).gather(np.argsort(np.concatenate(owners), kind="stable"))
            stream.write((in_order + "\n").str.join().item().encode())
        stream.write(f"EN\n\nTE {last_s}\n".encode())


def _columns(sites: Sites) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns position, energy and their errors, in cm and keV; the default errors if there are none."""
    sites = sites.with_default_errors()
    arrays = sites.xyz_mm, sites.energy_keV, sites.sigma_mm, sites.sigma_keV
    xyz_mm, energy_keV, sigma_mm, sigma_keV = (np.asarray(array, np.float64) for array in arrays)
    return xyz_mm / MM_PER_CM, energy_keV, sigma_mm / MM_PER_CM, sigma_keV


def write_evta(path: PathLike, sites: Sites, *, geometry: PathLike | None = None) -> None:
    """Writes version 200 atomically, gzipped if the name ends in .gz. `geometry` is MEGAlib's, for the header."""

    def hits(events: np.ndarray) -> list[Part]:
        block = sites.select(events)
        detector = np.full(len(block.energy_keV), _DRIFT_CHAMBER)
        return [(ragged.owners(block.offsets), _line("HT", detector, *_columns(block), separator=";"))]

    sites.check()
    _write(path, sites, ["Type EVTA", "Version 200"], geometry, "", hits)


def _electrons(ordered: Sites, first: np.ndarray) -> np.ndarray:
    """Returns the first recoil's direction and the standard deviation of each component, `[events, 6]`."""
    direction = np.zeros((len(first), 3)) if ordered.direction is None else ordered.direction[first].astype(np.float64)
    cone68_deg = np.zeros(len(first)) if ordered.cone68_deg is None else ordered.cone68_deg[first]
    sigma = np.radians(cone68_deg) / CONE68_PER_SIGMA * direction.any(axis=1)
    return np.hstack([direction, sigma[:, None] * np.sqrt(np.maximum(1 - direction**2, 0))])


def _compton_parts(ordered: Sites, events: np.ndarray, ordering: Ordering) -> list[Part]:
    """Takes the sites in order, and the per-event fields of the ordering, of `events` alone."""
    xyz_cm, energy_keV, sigma_cm, sigma_keV = _columns(ordered)
    first, owner = ordered.offsets[:-1], ragged.owners(ordered.offsets)
    index, zeros = np.arange(len(owner)) - first[owner], np.zeros(len(owner), int)
    steps_cm = np.where(index > 0, np.linalg.norm(xyz_cm - np.roll(xyz_cm, 1, axis=0), axis=1), np.inf)
    # The scattered photon's energy includes whatever escaped, so that the cone is the one that we would draw.
    rest_sigma_keV = np.sqrt(np.maximum(ordering.sigma_keV**2 - sigma_keV[first] ** 2, 0))
    scores = np.nan_to_num(ordering.scores).clip(-_LARGEST_SCORE, _LARGEST_SCORE).astype(np.float32)
    sites_cm = (array[row] for row in (first, first + 1) for array in (xyz_cm, sigma_cm))
    per_event = [
        _line("SQ", np.diff(ordered.offsets)),
        _line("CT", scores),
        _line("TL", np.ones(len(first), int)),
        _line("TE", energy_keV[first]),
        _line("CE", ordering.energy_keV - energy_keV[first], rest_sigma_keV, energy_keV[first], sigma_keV[first]),
        _line("CD", *sites_cm, _electrons(ordered, first)),
        _line("LA", np.minimum.reduceat(steps_cm, first)),
    ]
    hits = _line("CH", index, xyz_cm, energy_keV, zeros, sigma_cm, sigma_keV) + f" {_NO_TIME_ERROR_S:g}"
    return [*((events, lines) for lines in per_event), (events[owner], hits)]


def _ordered(sites: Sites, ordering: Ordering) -> Sites:
    """Returns the sites that have a place, in order, and raises if the ordering is not theirs."""
    shapes = {"order": np.shape(sites.energy_keV), "scores": (len(sites), 2)}
    for name in ("order", "energy_keV", "sigma_keV", "scores"):
        if (shape := np.shape(getattr(ordering, name))) != (wanted := shapes.get(name, (len(sites),))):
            raise InputError(f"the ordering's {name} has shape {shape}, and these sites need {wanted}")
    ordered = sites.in_order(np.asarray(ordering.order))
    unknown = (np.diff(ordered.offsets) >= 2) & ~np.isfinite(ordering.energy_keV + ordering.sigma_keV)
    if unknown.any():
        raise InputError(
            f"event {sites.event[unknown.argmax()]} is ordered, but its energy or that error is not finite"
        )
    return ordered


def write_tra(path: PathLike, sites: Sites, ordering: Ordering, *, geometry: PathLike | None = None) -> None:
    """Writes ordered events as CO, those of one site as PH and the rest as UN; otherwise as `write_evta` does."""
    sites.check()
    ordered = _ordered(sites, ordering)
    types = np.select([np.diff(ordered.offsets) >= 2, np.diff(sites.offsets) == 1], ["CO", "PH"], "UN")
    deposited_keV = ragged.sum_rows(sites.offsets, sites.energy_keV)

    def parts_of(events: np.ndarray) -> list[Part]:
        compton, photo, rejected = (np.flatnonzero(types[events] == name) for name in ("CO", "PH", "UN"))
        own = Ordering(ordering.order, *(np.asarray(field, np.float64)[events[compton]] for field in ordering[1:]))
        return [
            *_compton_parts(ordered.select(events[compton]), compton, own),
            (photo, _line("PE", deposited_keV[events[photo]])),
            (photo, _line("PP", _columns(sites.select(events[photo]))[0]) + "\nPW 0"),
            (rejected, _line("BD NoSequence\nPE", deposited_keV[events[rejected]])),
        ]

    _write(path, sites, ["Type tra", "Version 1"], geometry, "ET " + pl.Series(types, dtype=pl.String) + "\n", parts_of)
