"""Puts each photon's sites in the order in which it made them."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gammatpc_jax.io.sites import check_order_name, read_rows, write_order
from gammatpc_jax.sites import Ordering, Sites
from gammatpc_jax.telescope import beam, classic, pairs
from gammatpc_jax.telescope.directions import concentration_of
from gammatpc_jax.telescope.likelihood import Assumptions, Energy
from trackjax import files, ragged
from trackjax.errors import InputError

_PIXEL_THRESHOLD_KEV = 40.0  # About what the default pixels find half the time, over a cell's drifts.
METHODS = ("likelihood", "classic")
_CAPACITIES = (2, 8, 11, 16)  # Each takes 0.4 s to trace and load, even from a warm cache.
_EVENTS_PER_BLOCK = 32  # With fewer, XLA's loops over them stay scalar.
_WIDTHS = tuple(2**power for power in range(7))
_LARGEST = 1e7
_LEAST_SIGMA_KEV = 0.15  # A deposit measured as zero is not known exactly.


def sequence(
    sites: Sites,
    *,
    method: str = "likelihood",
    beam_width: int = 4,
    threshold_keV: float = 0.0,
    wall_mm: float = 300.0,
    outliers: float = 0.001,
    escape_worth: float = 0.05,
    max_sites: int = 5,
    keep_ambiguous: bool = False,
) -> Ordering:
    """Orders each event's sites, knowing neither the source's energy nor its direction.

    Args:
        sites: in any order; those with no errors get the default ones.
        method: "likelihood", or "classic" for revan's score.
        beam_width: paths kept for each pair of sites; a power of two. This and the next four are the likelihood's.
        threshold_keV: the least deposit that the detector sees.
        wall_mm: a typical path from a site out of the argon; infinite if no photon escapes.
        outliers: the share of scatters whose angle means nothing, as when two sites are merged.
        escape_worth: what the right first sites of a photon that escaped are worth, against a contained one's. With 1
            the likeliest pair is chosen. Probabilities do not depend on it, other than through that choice.
        max_sites: classic: events with more are rejected.
        keep_ambiguous: classic: whether to order the two-site events that kinematics allows either way.
    """
    sites.check()
    if method not in METHODS:
        raise InputError(f"method must be {' or '.join(METHODS)}, not {method!r}")
    if beam_width not in _WIDTHS:
        raise InputError(f"beam_width must be a power of two from 1 to {_WIDTHS[-1]}, not {beam_width}")
    if max_sites not in range(2, classic.MOST_SITES + 1):
        raise InputError(f"max_sites must be from 2 to {classic.MOST_SITES}, not {max_sites}")
    assumed = Assumptions(float(threshold_keV), float(wall_mm), float(outliers), float(escape_worth)).checked()
    sites = sites.with_default_errors()
    # The same rows in any order give the same answer, even where two orders tie.
    rows = np.lexsort((*sites.xyz_mm.T, -sites.energy_keV, ragged.owners(sites.offsets)))
    rank = np.argsort(rows)
    sites = sites.in_order(rank)
    if method == "classic":
        ordering = _by_classic_score(sites, max_sites, keep_ambiguous)
    else:
        ordering = _by_likelihood(sites, int(beam_width), assumed)
    return ordering._replace(order=ordering.order[rank])


def _unordered(sites: Sites) -> Ordering:
    """Returns every event as rejected, with the sum of its deposits as its energy."""
    assert sites.sigma_keV is not None
    total_keV, variance_keV2 = ragged.sum_rows(sites.offsets, np.column_stack([sites.energy_keV, sites.sigma_keV**2])).T
    probability, escape_probability = np.zeros((2, len(sites)))
    order, scores = np.full(len(sites.energy_keV), -1), np.zeros((len(sites), 2))
    return Ordering(order, total_keV, np.sqrt(variance_keV2), probability, escape_probability, scores)


def _by_classic_score(sites: Sites, max_sites: int, keep_ambiguous: bool) -> Ordering:
    order, seen = np.full(len(sites.energy_keV), -1), np.flatnonzero(sites.energy_keV > 0)  # revan drops the others.
    sites = sites.where(sites.energy_keV > 0)
    ordering = _unordered(sites)._replace(order=order)
    counts = np.diff(sites.offsets)
    for count in np.unique(counts[(counts > 0) & (counts <= max_sites)]):
        events = np.flatnonzero(counts == count)
        rows = sites.offsets[events, None] + np.arange(count)
        if count == 1:
            paths, scores = np.zeros_like(rows), np.zeros((len(events), 2))
        elif count == 2:
            paths, scores = classic.two_site_orders(sites.energy_keV[rows], keep_ambiguous=keep_ambiguous)
        else:
            paths, scores = classic.best_orders(sites.xyz_mm[rows], sites.energy_keV[rows])
        accepted = paths[:, 0] >= 0
        ordering.order[seen[rows[accepted]]] = np.argsort(paths[accepted], axis=1)
        ordering.probability[events], ordering.scores[events] = accepted, scores
    return ordering


def _concentration(sites: Sites) -> np.ndarray:
    assert sites.direction is not None
    cone68_deg = np.full(len(sites.direction), 60.0) if sites.cone68_deg is None else sites.cone68_deg
    return concentration_of(np.where(sites.direction.any(axis=1), cone68_deg, 180))


def _coarsened(sites: Sites, most: int) -> tuple[Sites, np.ndarray]:
    """Merges crowded events down to `most` sites, and returns the row that each former row went into."""
    assert sites.sigma_mm is not None and sites.sigma_keV is not None
    anchor = np.arange(len(sites.energy_keV))
    crowded = np.flatnonzero(np.diff(sites.offsets) > most)
    offsets, rows = ragged.select(sites.offsets, crowded)
    owner, xyz_mm, distance_mm = ragged.owners(offsets), sites.xyz_mm[rows], np.full(len(rows), 1e30)
    # A photon's first sites are far apart and rich, and its last crowded and poor: those are the ones to merge.
    richness, is_anchor = np.sqrt(np.maximum(sites.energy_keV[rows], 0) + 10), np.zeros(len(rows), bool)
    for _ in range(most if len(crowded) else 0):
        chosen = ragged.argmax_rows(offsets, np.where(is_anchor, -1, distance_mm * richness))
        is_anchor[chosen], to_chosen_mm = True, np.linalg.norm(xyz_mm - xyz_mm[chosen[owner]], axis=1)
        nearer = to_chosen_mm < distance_mm
        nearer[chosen] = True
        anchor[rows[nearer]], distance_mm[nearer] = rows[chosen[owner[nearer]]], to_chosen_mm[nearer]
    blur_mm = np.zeros(len(anchor))
    np.maximum.at(blur_mm, anchor[rows], distance_mm)
    merged = dataclasses.replace(
        sites,
        energy_keV=np.bincount(anchor, sites.energy_keV, len(anchor)),
        sigma_keV=np.sqrt(np.bincount(anchor, sites.sigma_keV**2, len(anchor))),
        sigma_mm=np.hypot(sites.sigma_mm, blur_mm[:, None] / 2),
    )
    kept = anchor == np.arange(len(anchor))
    return merged.where(kept), (np.cumsum(kept) - 1)[anchor]


def _as_columns(sites: Sites) -> beam.Block:
    """Returns the search's inputs as `[..., all events' sites]`, in float32 and within its range."""
    assert sites.sigma_mm is not None and sites.sigma_keV is not None
    centred_mm = sites.xyz_mm - sites.xyz_mm[sites.offsets[ragged.owners(sites.offsets)]]
    deposit = Energy(sites.energy_keV, np.maximum(sites.sigma_keV, _LEAST_SIGMA_KEV) ** 2)
    block = beam.Block(centred_mm.T, sites.sigma_mm.T**2, deposit, None, None)
    if sites.direction is not None:
        unit = sites.direction.T / np.maximum(np.linalg.norm(sites.direction, axis=1), 1e-30)
        block = block._replace(direction=unit, concentration=_concentration(sites))
    return jax.tree.map(lambda array: array.clip(-_LARGEST, _LARGEST).astype(np.float32), block)


def _searches(sites: Sites, width: int, assumed: Assumptions) -> Iterator[tuple[np.ndarray, beam.Found]]:
    """Yields the events that go with each capacity, and what the search finds for them."""
    columns, counts = _as_columns(sites), np.diff(sites.offsets).astype(np.int32)
    by_count = np.argsort(counts, kind="stable")  # A block takes as many turns as its largest event needs.
    for below, capacity in itertools.pairwise((0, *_CAPACITIES)):
        events, parts = by_count[(counts[by_count] > below) & (counts[by_count] <= capacity)], []
        search = beam.order_few if capacity == 2 else functools.partial(beam.order_many, width=width)
        for starts, count in ragged.blocks((sites.offsets[events], counts[events]), _EVENTS_PER_BLOCK):
            rows = starts + np.minimum(np.arange(capacity)[:, None], count - 1)
            parts.append(search(jax.tree.map(operator.itemgetter((..., rows)), columns), count, assumed))
        if parts:
            found = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *parts)
            yield events, jax.tree.map(operator.itemgetter((..., slice(len(events)))), found)


def _by_likelihood(sites: Sites, width: int, assumed: Assumptions) -> Ordering:
    ordering, owner = _unordered(sites), ragged.owners(sites.offsets)
    coarse, merged_into = _coarsened(sites, _CAPACITIES[-1])
    place = np.zeros(len(coarse.energy_keV), int)
    for events, found in _searches(coarse, width, assumed):
        position, event = np.nonzero(np.arange(len(found.path))[:, None] < np.diff(coarse.offsets)[events])
        place[coarse.offsets[events[event]] + found.path[position, event]] = position
        ordering.energy_keV[events[found.escaped]] = found.incident.keV[found.escaped]
        ordering.sigma_keV[events[found.escaped]] = np.sqrt(found.incident.variance_keV2[found.escaped])
        ordering.probability[events], ordering.escape_probability[events] = found.probability, found.escape_probability
        ordering.scores[events] = found.scores.T
    ordering.order[np.lexsort((place[merged_into], owner))] = np.arange(len(owner)) - sites.offsets[owner]
    return ordering._replace(probability=ordering.probability / (1 + pairs.pair_odds(sites)))


def sequence_file(
    path: files.PathLike,
    out: files.PathLike,
    *,
    check_units: bool = True,
    threshold_keV: float | None = None,
    **options: Any,
) -> Ordering:
    """Orders a file's sites, with the `options` of `sequence`, and writes a table or MEGAlib's `.tra`."""
    files.refuse_overwriting(inputs=[path], outputs=[out])
    check_order_name(out)
    rows = read_rows(path, check_units)
    if threshold_keV is None:
        threshold_keV = _PIXEL_THRESHOLD_KEV if rows.from_pixels else 0.0
    ordering = sequence(rows.sites, threshold_keV=threshold_keV, **options)
    write_order(out, rows, ordering)
    return ordering
