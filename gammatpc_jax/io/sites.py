"""Sites from a table, a heads file or MEGAlib's formats, and the same rows written back with their order."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from gammatpc_jax.io import columns
from gammatpc_jax.io.heads import read_heads
from gammatpc_jax.io.megalib import is_megalib_name, read_megalib
from gammatpc_jax.io.megalib_writing import write_tra
from gammatpc_jax.sites import Ordering, Sites
from trackjax import files, ragged, streams, tables
from trackjax.errors import InputError

_VECTORS = {"xyz_mm": "{}_mm", "sigma_mm": "sigma_{}_mm", "direction": "dir_{}"}
_SCALARS = ("energy_keV", "sigma_keV", "cone68_deg")
_REQUIRED = ("event", *columns.names("{}_mm"), "energy_keV")
_NUMBERS = (*(name for pattern in _VECTORS.values() for name in columns.names(pattern)), *_SCALARS)
_ALIASES = dict(zip(columns.names("head_{}_mm"), columns.names("{}_mm"), strict=True))
_NOT_SITES = ("empty", "no_signal")
_UNITS_HINT = "if the units are right, give --nocheck_units"


@dataclasses.dataclass(frozen=True)
class Rows:
    """A file's rows, of which some may not be sites."""

    sites: Sites
    own_columns: dict[str, np.ndarray]
    event_of_row: np.ndarray  # `[rows]`, an index into the events.
    row_of_site: np.ndarray  # `[sites]`

    @property
    def from_pixels(self) -> bool:
        """Whether `predict` wrote them."""
        return {"status", "cone68_deg", "sigma_keV"} <= self.own_columns.keys()


def _columns_of(event: np.ndarray, fields: dict[str, Any]) -> dict[str, np.ndarray]:
    table = {"event": event}
    for name, values in fields.items():
        if values is not None:
            table |= columns.split(_VECTORS[name], values) if name in _VECTORS else {name: values}
    return table


def _grouped(names: np.ndarray, is_site: np.ndarray, fields: dict[str, Any], own: dict[str, np.ndarray]) -> Rows:
    """`fields` are those of `Sites`, for the rows that are sites."""
    event, offsets, rows = ragged.group_by_name(names)
    row_of_site = rows[is_site[rows]]
    fields = {name: values[(np.cumsum(is_site) - 1)[row_of_site]] for name, values in fields.items()}
    sites = Sites(ragged.offsets_from_counts(is_site[rows])[offsets], event, **fields)
    return Rows(sites, own, ragged.owners(offsets)[np.argsort(rows)], row_of_site)


def _read_table(path: files.PathLike) -> Rows:
    table = tables.open_table(path, _REQUIRED, _NUMBERS, aliases=_ALIASES)
    own, names = table.text(), table.columns({"event": str})["event"]
    status = list(own.values())[table.header.index("status")] if "status" in table.header else np.full(len(names), "")
    is_site = ~np.isin(np.strings.lower(status.astype(str)), _NOT_SITES)
    numbers = table.where(is_site).columns(dict.fromkeys(_NUMBERS, float))
    fields = {name: numbers[name] for name in _SCALARS if name in numbers}
    for name, pattern in _VECTORS.items():
        if not (missing := [column for column in columns.names(pattern) if column not in numbers]):
            fields[name] = columns.join(pattern, numbers)
        elif len(missing) < 3:
            raise InputError(f"{path}: missing column {', '.join(missing)}; give all three axes or none")
    return _grouped(names, is_site, fields, own)


def _read_hdf5_heads(path: files.PathLike) -> Rows:
    heads = read_heads(path)
    fields = {"xyz_mm": heads.head_mm.astype(np.float64)}
    fields |= {
        name: getattr(heads, name) for name in ("sigma_mm", "direction", *_SCALARS) if getattr(heads, name) is not None
    }
    own = _columns_of(heads.event, fields) | {"status": heads.status}
    return _grouped(heads.event, heads.has_signal, {name: fields[name][heads.has_signal] for name in fields}, own)


def _read_megalib(path: files.PathLike) -> Rows:
    sites = read_megalib(path).sites
    owner = ragged.owners(sites.offsets)
    own = _columns_of(sites.event[owner], {name: getattr(sites, name) for name in (*_VECTORS, *_SCALARS)})
    times = {} if sites.time_ns is None else {"time_ns": sites.time_ns[owner]}
    return Rows(sites, own | times, owner, np.arange(len(owner)))


def _check_units(sites: Sites) -> None:
    """Raises if the events of several sites are far too small or too faint to be photons in liquid argon."""
    sites = sites.select(np.flatnonzero(np.diff(sites.offsets) >= 2))
    if not len(sites):
        return
    total_keV, starts = ragged.sum_rows(sites.offsets, sites.energy_keV), sites.offsets[:-1]
    if 0 < total_keV.max() < 12:
        raise InputError(f"no event has over {total_keV.max():.3g} keV: is energy_keV in MeV? ({_UNITS_HINT})")
    if (median_keV := np.median(total_keV)) > 50_000:
        raise InputError(f"the median event has {median_keV:,.0f} keV: is energy_keV in eV? ({_UNITS_HINT})")
    size_mm = np.linalg.norm(
        np.maximum.reduceat(sites.xyz_mm, starts) - np.minimum.reduceat(sites.xyz_mm, starts), axis=1
    )
    size_mm, total_keV = size_mm[size_mm > 0], total_keV[size_mm > 0]
    free_path_mm = 125 * np.sqrt(np.clip(total_keV, 100, 3000) / 1000)
    for unit, least_events, most_paths in (("metres", 3, 0.005), ("centimetres", 20, 0.25)):
        if len(size_mm) >= least_events and np.median(size_mm / free_path_mm) < most_paths:
            raise InputError(
                f"the median event is {np.median(size_mm):.2g} mm across, but such photons fly about"
                f" {np.median(free_path_mm):.0f} mm in liquid argon: are the positions in {unit}? ({_UNITS_HINT})"
            )


def read_rows(path: files.PathLike, check_units: bool) -> Rows:
    if is_megalib_name(path):  # Its units are fixed, and its detectors are often far denser than argon.
        return _read_megalib(path)
    rows = _read_hdf5_heads(path) if files.is_hdf5_name(path) else _read_table(path)
    with streams.naming(path):
        rows.sites.check()
        if check_units:
            _check_units(rows.sites)
    return rows


def read_sites(path: files.PathLike, *, check_units: bool = True) -> Sites:
    """Reads a table whose rows may be in any order, a heads file, or MEGAlib's `.sim`, `.evta` or `.tra`.

    Rows whose `status` is `empty` or `no_signal` are not sites. With `check_units`, a table whose numbers look like
    centimetres, metres, MeV or eV is refused.
    """
    return read_rows(path, check_units).sites


def _with_order(rows: Rows, ordering: Ordering) -> dict[str, np.ndarray]:
    """Returns the file's own columns, then ours. One of its own that has a name of ours gets `input_` before it."""
    order = np.full(len(rows.event_of_row), -1)
    order[rows.row_of_site] = ordering.order
    per_event = {
        "probability": ordering.probability.round(5),
        "incident_keV": ordering.energy_keV.round(3),
        "incident_sigma_keV": ordering.sigma_keV.round(3),
        "escape_probability": ordering.escape_probability.round(5),
        "score": ordering.scores[:, 0].astype(np.float32),
        "runner_up_score": ordering.scores[:, 1].astype(np.float32),
    }
    ours = {"order": order} | {name: values[rows.event_of_row] for name, values in per_event.items()}
    table: dict[str, np.ndarray] = {}
    for own_name, values in rows.own_columns.items():
        name = own_name
        while name.lower() in map(str.lower, ours) or (name != own_name and name in rows.own_columns | table):
            name = f"input_{name}"
        table[name] = values
    return table | ours


def check_order_name(out: files.PathLike) -> None:
    if not _is_tra(out) and (is_megalib_name(out) or files.is_hdf5_name(out)):
        raise InputError(f"{out}: an order is written as .csv or .tra, with or without .gz")


def _is_tra(path: files.PathLike) -> bool:
    return Path(path).name.lower().removesuffix(".gz").endswith(".tra")


def write_order(out: files.PathLike, rows: Rows, ordering: Ordering) -> None:
    """Writes MEGAlib's `.tra`, or each row in its place with its own columns, its `order` and its event's figures."""
    if _is_tra(out):
        write_tra(out, rows.sites, ordering)
    else:
        tables.write_table(out, _with_order(rows, ordering))
