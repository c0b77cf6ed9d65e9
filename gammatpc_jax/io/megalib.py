"""MEGAlib's event files: `.sim` and `.evta` hold hits, and `.tra` holds them in order. They are in cm, keV and s."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
import polars as pl

from gammatpc_jax.io.megalib_lines import CONE68_PER_SIGMA, MM_PER_CM, NAME_COMMENT, Lines, read_lines
from gammatpc_jax.io.megalib_writing import write_evta, write_tra
from gammatpc_jax.sites import DEFAULT_SIGMA_MM, Sites, default_sigma_keV
from trackjax import ragged, streams
from trackjax.errors import InputError
from trackjax.files import PathLike

__all__ = ["MegalibEvents", "is_megalib_name", "read_megalib", "write_evta", "write_tra"]

_FORMATS = ("sim", "evta", "tra")
_EVENT_TYPES = ("CO", "PH", "PA", "MU", "UN", "DY", "PT", "MT")
_HIT_NUMBERS_BY_VERSION = {"21": [9], "200": [9], "201": [11]}
# Columns of a table of hits, in the file's units.
_XYZ, _ENERGY, _SIGMA_XYZ, _SIGMA_ENERGY, _ERRORS = slice(0, 3), 3, slice(4, 7), 7, slice(4, 8)
_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class MegalibEvents:
    """Every event of a file, even those with no sites. The fields that may be None are a `.tra` file's."""

    sites: Sites
    format: str  # "sim", "evta" or "tra".
    is_bad: np.ndarray  # `[events]`, whether it has a `BD` line.
    cut_short: bool  # Whether a file stops without its `EN`.
    order: np.ndarray | None = None  # `[sites]`, from 0.
    scores: np.ndarray | None = None  # `[events, 2]`, from `CT`; NaN where there is none.
    event_type: np.ndarray | None = (
        None  # `[events]`: "CO" for Compton, "PH" for one site, "UN" for rejected, and more.
    )
    energy_keV: np.ndarray | None = None  # `[events]`, of the incident photon, from `CE` or `PE`; NaN if not given.

    def __len__(self) -> int:
        return len(self.sites)


def is_megalib_name(path: PathLike) -> bool:
    """Returns whether the name ends in .sim, .evta or .tra, with or without .gz."""
    return Path(path).name.lower().removesuffix(".gz").endswith(tuple(f".{name}" for name in _FORMATS))


def _require(starts: Lines, found: Lines, key: str, needed: np.ndarray | bool = True) -> None:
    starts.refuse(needed & (np.bincount(found.event, minlength=len(starts)) == 0), f"opens an event with no {key} line")


def _ids(lines: Lines, starts: Lines) -> np.ndarray:
    names = lines.keyed("CC").where(pl.col("text").str.starts_with(f" {NAME_COMMENT}"))
    if len(names) and np.array_equal(names.event, starts.event):
        decoded = ("[" + names.text.str.strip_prefix(f" {NAME_COMMENT}") + "]").str.json_path_match("$[0]")
        names.refuse(decoded.is_null(), "must hold a JSON string")
        return decoded.to_numpy()
    found = lines.single("ID")
    if not len(found):
        if (starts.text == "").all():
            return np.arange(1, len(starts) + 1)
        found = starts  # Old files have the id there.
    _require(starts, found, "ID")
    ids = found.text.str.extract(r"^\s*(\d+)(?:\s+\d+)?$").cast(pl.Int64, strict=False)
    found.refuse(ids.is_null(), "must hold a whole number under 2^63")
    return ids.to_numpy(writable=True)


def _times_ns(lines: Lines, starts: Lines) -> np.ndarray | None:
    if not len(found := lines.single("TI")):
        return None
    _require(starts, found, "TI")
    seconds = found.text.str.strip_chars().cast(pl.Decimal(38, 9), strict=False)
    times_ns = seconds.to_physical().cast(pl.Int64, strict=False)
    found.refuse(times_ns.is_null(), "must hold a time in seconds, under 9e9")
    return times_ns.to_numpy(writable=True)


def _checked(lines: Lines, hits: np.ndarray) -> np.ndarray:
    lines.refuse((hits[:, _ERRORS] < 0).any(axis=1), "has a negative error")
    return hits


def _without_errors(xyz_and_energy: np.ndarray) -> np.ndarray:
    return np.pad(xyz_and_energy, ((0, 0), (0, 4)), constant_values=np.nan)


def _simulated_hits(found: Lines) -> np.ndarray:
    found.refuse(~found.text.str.starts_with("sim"), "is a measured hit among simulated ones")
    # The first five numbers are the same in every version; a time and the ids of interactions may follow.
    offsets, values = found.ragged_numbers(after="sim")
    found.refuse(np.diff(offsets) < 5, "must hold at least 5 numbers")
    return _without_errors(values[offsets[:-1, None] + np.arange(1, 5)])


def _measured_hits(found: Lines, version: str | None) -> np.ndarray:
    offsets, values = found.ragged_numbers()
    counts, allowed = np.diff(offsets), _HIT_NUMBERS_BY_VERSION.get(version or "", [9, 11])
    found.refuse(~np.isin(counts, allowed), f"must hold {' or '.join(map(str, allowed))} numbers")
    columns = np.where(counts[:, None] == 11, [1, 2, 3, 4, 6, 7, 8, 9], np.arange(1, 9))  # With a time or without.
    return _checked(found, values[offsets[:-1, None] + columns])


def _sites(lines: Lines, starts: Lines, event: np.ndarray, hits: np.ndarray) -> Sites:
    """Takes hits that are grouped by event. Where only some have errors, the rest get the defaults."""
    energy_keV, given = hits[:, _ENERGY].copy(), ~np.isnan(hits[:, _SIGMA_ENERGY])
    sigma_mm = np.where(given[:, None], MM_PER_CM * hits[:, _SIGMA_XYZ], DEFAULT_SIGMA_MM)
    sigma_keV = np.where(given, hits[:, _SIGMA_ENERGY], default_sigma_keV(energy_keV))
    return Sites(
        offsets=ragged.offsets_from_counts(np.bincount(event, minlength=len(starts))),
        event=_ids(lines, starts),
        xyz_mm=MM_PER_CM * hits[:, _XYZ],
        energy_keV=energy_keV,
        sigma_mm=sigma_mm if given.any() else None,
        sigma_keV=sigma_keV if given.any() else None,
        time_ns=_times_ns(lines, starts),
    )


def _first_two_hits(places: Lines, energies: Lines) -> tuple[np.ndarray, np.ndarray]:
    """For a file with no `CH` lines. The second site gets all of the scattered photon's energy."""
    geometry, energy = places.numbers(18), energies.numbers(4)
    first = _checked(places, np.insert(geometry[:, 0:6], [3, 6], energy[:, 2:], axis=1))
    second = _checked(places, np.insert(geometry[:, 6:12], [3, 6], energy[:, :2], axis=1))
    return np.repeat(places.event, 2), np.hstack([first, second]).reshape(-1, 8)


def _compton_hits(lines: Lines, starts: Lines, is_compton: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each hit's event, and the hits in order."""
    found = lines.keyed("CH")
    if not len(found):
        return _first_two_hits(lines.keyed("CD"), lines.keyed("CE"))
    _require(starts, found, "CH", is_compton)
    numbers, counts, lengths = found.numbers(11), np.bincount(found.event, minlength=len(starts)), lines.single("SQ")
    place = np.arange(len(found)) - ragged.offsets_from_counts(counts)[found.event]
    rows = np.lexsort((numbers[:, 0], found.event))
    found.refuse((numbers[rows, 0] != place)[np.argsort(rows)], "breaks its event's count of sites, which runs from 0")
    lengths.refuse(lengths.numbers(1)[:, 0] != counts[lengths.event], "is not the number of CH lines that follow")
    return found.event, _checked(found, numbers[:, [1, 2, 3, 4, 6, 7, 8, 9]])[rows]


def _with_directions(sites: Sites, places: Lines) -> Sites:
    """Gives each first site its electron's direction, if the file has any."""
    numbers, first = places.numbers(18), sites.offsets[places.event]
    length, error = np.linalg.norm(numbers[:, 12:].reshape(-1, 2, 3), axis=2).T
    if not length.any():
        return sites
    direction, cone68_deg = np.zeros_like(sites.xyz_mm), np.full(len(sites.xyz_mm), 180.0)
    direction[first] = numbers[:, 12:15] / np.where(length > 0, length, 1)[:, None]
    cone68_deg[first[error > 0]] = np.degrees(CONE68_PER_SIGMA * error[error > 0] / np.sqrt(2)).clip(max=180)
    return dataclasses.replace(sites, direction=direction, cone68_deg=cone68_deg if error.any() else None)


def _scores(found: Lines, events: int) -> np.ndarray:
    offsets, values = found.ragged_numbers()
    found.refuse(~np.isin(np.diff(offsets), [1, 2]), "must hold 1 or 2 numbers")
    scores = np.full((events, 2), np.nan)
    owner = ragged.owners(offsets)
    scores[found.event[owner], np.arange(len(values)) - offsets[owner]] = values
    return scores


def _read_ordered(lines: Lines, starts: Lines) -> tuple[Sites, dict[str, np.ndarray]]:
    """Returns a `.tra` file's sites, and its own fields of `MegalibEvents`."""
    _require(starts, types := lines.single("ET"), "ET")
    names = types.text.str.strip_chars()
    types.refuse(~names.is_in(_EVENT_TYPES), f"is not one of the types {', '.join(_EVENT_TYPES)}")
    is_compton, is_photo = (names == "CO").to_numpy(), (names == "PH").to_numpy()
    # Other types use the same keys for other things.
    owner = lines.event
    compton, photo = lines.where(is_compton[owner]), lines.where(is_photo[owner])
    for compton_key, photo_key in (("CE", "PE"), ("CD", "PP")):
        _require(starts, compton.single(compton_key), compton_key, is_compton)
        _require(starts, photo.single(photo_key), photo_key, is_photo)
    totals = lines.where(names.is_in(["PH", "UN"]).to_numpy()[owner]).single("PE")
    energy_keV = np.full(len(starts), np.nan)
    energy_keV[totals.event] = totals.numbers(1)[:, 0]
    energy_keV[is_compton] = compton.keyed("CE").numbers(4)[:, ::2].sum(axis=1)
    event, hits = _compton_hits(compton, starts, is_compton)
    event = np.concatenate([event, np.flatnonzero(is_photo)])
    hits = np.vstack([hits, _without_errors(np.column_stack([photo.keyed("PP").numbers(3), energy_keV[is_photo]]))])
    rows = np.argsort(event, kind="stable")
    sites = _with_directions(_sites(lines, starts, event[rows], hits[rows]), compton.keyed("CD"))
    return sites, {
        "order": np.arange(len(rows)) - sites.offsets[event[rows]],
        "scores": _scores(compton.single("CT"), len(starts)),
        "event_type": names.to_numpy(),
        "energy_keV": energy_keV,
    }


def _read_hits(lines: Lines, starts: Lines, file_format: str, version: str | None) -> Sites:
    found = lines.keyed("HT")
    hits = _simulated_hits(found) if file_format == "sim" else _measured_hits(found, version)
    if not (positive := hits[:, _ENERGY] > 0).all():
        _LOG.warning("%s: %d hits with no positive energy are left out, as in revan", lines.paths[0], (~positive).sum())
    return _sites(lines, starts, found.event[positive], hits[positive])


def _format_of(lines: Lines, declared: str | None) -> str:
    """Goes by the lines, since a file may have no header."""
    hits = lines.keyed("HT")
    if len(lines.where(pl.col("key").is_in(["ET", "CH", "CD"]))):
        hits.refuse(np.ones(len(hits), bool), "is a raw hit among reconstructed events")
        return "tra"
    if len(hits):
        return "sim" if hits.text[0].startswith("sim") else "evta"
    if declared not in _FORMATS and len(lines):
        raise InputError(f"{lines.paths[0]} is not a .sim, .evta or .tra file: it has no HT or ET line")
    return declared if declared in _FORMATS else "evta"


def read_megalib(path: PathLike) -> MegalibEvents:
    """Reads a `.sim`, `.evta` or `.tra` file, gzipped or not, with the files that its `IN` and `NF` lines name.

    A file that is cut short gives its whole events, and a logged warning that says how many.
    """
    lines, declared, version, cut_short = read_lines(Path(path))
    starts, file_format = lines.keyed("SE"), _format_of(lines, declared)
    if file_format == "tra":
        sites, ordered = _read_ordered(lines, starts)
    else:
        sites, ordered = _read_hits(lines, starts, file_format, version), {}
    with streams.naming(path):
        sites.check()
    if cut_short:
        names = ", ".join(map(str, cut_short))
        _LOG.warning("%s has no EN line at its end, so it may be cut short; %d events were read", names, len(sites))
    if repeats := len(sites) - len(set(sites.event.tolist())):
        _LOG.warning("%s: %d events repeat an earlier event's id; they are kept apart", path, repeats)
    is_bad = np.bincount(lines.keyed("BD").event, minlength=len(sites)) > 0
    return MegalibEvents(sites, file_format, is_bad, bool(cut_short), **ordered)
