"""Puts each photon's sites in the order in which it made them."""

import dataclasses
import math

import jax
import numpy as np

from gammatpc_jax.sites import Ordering, Sites
from gammatpc_jax.telescope import beam, classic
from gammatpc_jax.telescope.likelihood import Assumptions, Energy
from trackjax import ragged
from trackjax.errors import InputError

METHODS = ("likelihood", "classic")
_EVENTS_BY_CAPACITY = {2: 128, 5: 64, 8: 32, 11: 16, 16: 8}  # Each shape is compiled once.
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
    """Orders each event's sites, knowing neither the source's energy nor its direction."""
    sites.check()
    if method not in METHODS:
        raise InputError(f"method must be {' or '.join(METHODS)}, not {method!r}")
    sites = sites.with_default_errors()
    # The same rows in any order give the same answer, even where two orders tie.
    rows = np.lexsort((*sites.xyz_mm.T, -sites.energy_keV, ragged.owners(sites.offsets)))
    rank = np.argsort(rows)
    sites = sites.in_order(rank)
    if method == "classic":
        ordering = _by_classic_score(sites, max_sites, keep_ambiguous)
    else:
        assumed = Assumptions(float(threshold_keV), float(wall_mm), float(outliers), float(escape_worth))
        ordering = _by_likelihood(sites, beam_width, assumed)
    return ordering._replace(order=ordering.order[rank])


def _unordered(sites: Sites) -> Ordering:
    """Returns every event as rejected, with the sum of its deposits as its energy."""
    assert sites.sigma_keV is not None
    total_keV, variance_keV2 = ragged.sum_rows(sites.offsets, np.column_stack([sites.energy_keV, sites.sigma_keV**2])).T
    probability, escape_probability = np.zeros((2, len(sites)))
    order, scores = np.full(len(sites.energy_keV), -1), np.zeros((len(sites), 2))
    return Ordering(order, total_keV, np.sqrt(variance_keV2), probability, escape_probability, scores)


def _by_classic_score(sites: Sites, max_sites: int, keep_ambiguous: bool) -> Ordering:
    if not 2 <= max_sites <= classic.MOST_SITES:
        raise InputError(f"max_sites must be from 2 to {classic.MOST_SITES}, not {max_sites}")
    ordering = _unordered(sites)
    seen = np.flatnonzero(sites.energy_keV > 0)  # revan drops the other hits.
    sites = sites.where(sites.energy_keV > 0)
    ordering = _unordered(sites)._replace(order=ordering.order)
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
    """Returns the von Mises-Fisher concentration that puts 68.3% within each cone; next to none with no direction."""
    assert sites.direction is not None
    grid = np.geomspace(1e-3, 200.0, 200)  # Bound electrons' own motion blurs a direction by some degrees at least.
    cones_deg = np.degrees(np.arccos(1 + np.log1p(0.683 * np.expm1(-2 * grid)) / grid))
    cone68_deg = np.full(len(sites.direction), 60.0) if sites.cone68_deg is None else sites.cone68_deg
    return np.interp(np.where(sites.direction.any(axis=1), cone68_deg, 180), cones_deg[::-1], grid[::-1])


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


def _as_rows(sites: Sites) -> beam.Block:
    """Returns the search's inputs in float32, as `[..., all events' sites]`."""
    assert sites.sigma_mm is not None and sites.sigma_keV is not None
    centred_mm = sites.xyz_mm - sites.xyz_mm[sites.offsets[ragged.owners(sites.offsets)]]
    deposit = Energy(sites.energy_keV, np.maximum(sites.sigma_keV, _LEAST_SIGMA_KEV) ** 2)
    block = beam.Block(centred_mm.T, sites.sigma_mm.T**2, deposit, None, None)
    if sites.direction is not None and sites.direction.any():
        unit = sites.direction.T / np.maximum(np.linalg.norm(sites.direction, axis=1), 1e-30)
        block = block._replace(direction=unit, concentration=_concentration(sites))
    return jax.tree.map(lambda array: array.astype(np.float32), block)


def _by_likelihood(sites: Sites, width: int, assumed: Assumptions) -> Ordering:
    ordering = _unordered(sites)
    coarse, merged_into = _coarsened(sites, max(_EVENTS_BY_CAPACITY))
    columns, counts, coarse_order = _as_rows(coarse), np.diff(coarse.offsets), np.zeros(len(coarse.energy_keV), int)
    for count in np.unique(counts[counts > 0]).tolist():
        events, capacity = np.flatnonzero(counts == count), next(size for size in _EVENTS_BY_CAPACITY if size >= count)
        parts = []
        for starts in ragged.blocks(coarse.offsets[events], _EVENTS_BY_CAPACITY[capacity]):
            rows = starts + np.minimum(np.arange(capacity), count - 1)[:, None]
            block = jax.tree.map(lambda array, rows=rows: array[..., rows], columns)
            few = count <= 2
            parts.append(
                beam.order_few(block, count, assumed) if few else beam.order_many(block, count, assumed, width=width)
            )
        found = jax.tree.map(lambda *arrays, real=len(events): np.concatenate(arrays, axis=-1)[..., :real], *parts)
        coarse_order[coarse.offsets[events] + found.path[:count]] = np.arange(count)[:, None]
        ordering.energy_keV[events[found.escaped]] = found.incident.keV[found.escaped]
        ordering.sigma_keV[events[found.escaped]] = np.sqrt(found.incident.variance_keV2[found.escaped])
        ordering.probability[events], ordering.escape_probability[events] = found.probability, found.escape_probability
        ordering.scores[events] = found.scores.T
    owner = ragged.owners(sites.offsets)
    ordering.order[np.lexsort((coarse_order[merged_into], owner))] = np.arange(len(owner)) - sites.offsets[owner]
    return ordering
