"""The search for the likeliest order, backwards from the last site, where the photon's energy is known at every step.

A partial order is the end of the photon's path. What can come before it depends only on its set of sites and its two
earliest ones. So the beam has a few slots for each such pair, and a hash of the set chooses the slot. Paths that meet
in a slot compete, with no sorting; with enough slots only equal sets meet, and the search is exact.

Events lie along the last axis, where they fill the SIMD lanes. The axes before it are `[earlier, site, later, slot]`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.telescope import likelihood as terms
from gammatpc_jax.telescope.likelihood import Assumptions, Corner, Energy, Step
from trackjax.fusion import once

_SITE_BITS = 5
_TICKS_PER_NAT = 1024
_DEAD = -30_000.0  # The log-likelihood of an empty slot. In ticks, with a site's index appended, it fits an int32.
_FREE_PATH_MM = 100.0  # Typical; it only steers the search.
_ESCAPED_KEV = np.geomspace(20.0, 20_000.0, 48, dtype=np.float32)


class Block(NamedTuple):
    """Events padded to one capacity; all arrays are `[..., sites, events]`."""

    xyz_mm: Any
    variance_mm2: Any
    deposit: Energy
    direction: Any  # None if no site has one.
    concentration: Any


class Found(NamedTuple):
    """All arrays are `[..., events]`."""

    path: Any  # `[sites, events]`, the first site first.
    escaped: Any  # Whether that path is one of a photon that escaped.
    incident: Energy
    probability: Any
    escape_probability: Any
    scores: Any  # `[2, events]`


class _Beam(NamedTuple):
    """Each slot's path, up to the departure from its earliest site; `[site, later, slot, events]`."""

    log_likelihood: jax.Array
    used: jax.Array  # One bit a site.
    photon: Energy


class _Layout(NamedTuple):
    """What does not change during the search."""

    block: Block
    step: Step  # `[..., from, to, events]`
    corner: Corner  # `[earlier, site, later, 1, events]`
    handicap: jax.Array  # `[sites, events]`
    real: jax.Array  # `[sites, events]`, false for padding.
    width: int  # The slots before this one hold photons that were absorbed; the rest, those that escaped.
    codes: np.ndarray


def _placed(tree: Any, axes: str) -> Any:
    """Spreads arrays `[..., *axes, events]` over `[..., earlier, site, later, slot, events]`, named `ijls`."""
    index = (..., *(slice(None) if axis in axes else None for axis in "ijls"), slice(None))
    return jax.tree.map(lambda array: array[index], tree)


def _take(tree: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda array: array.ravel().at[index].get(mode="promise_in_bounds"), tree)


def _where(condition: Any, tree: Any, otherwise: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), tree, otherwise)


def _steps(block: Block) -> Step:
    xyz_mm, variance_mm2 = block.xyz_mm, block.variance_mm2
    return terms.step_between(xyz_mm[:, :, None], xyz_mm[:, None], variance_mm2[:, :, None] + variance_mm2[:, None])


def _handicaps(step: Step, real: jax.Array) -> jax.Array:
    """Returns about what the steps to and from each site must cost, by Sinkhorn's scaling.

    Paying that back keeps a path that has taken in a remote site from losing to one that has put it off. The sum is
    the same for all whole orders.
    """
    others = real & ~np.eye(len(real), dtype=bool)[..., None]
    nearness = jnp.where(others, jnp.exp(step.log_spread - step.length_mm / _FREE_PATH_MM), 0) + 1e-20
    scale = jnp.ones_like(nearness[0])
    for _ in range(4):
        scale = once(jnp.sqrt(scale / (nearness * scale).sum(axis=1)))
    return jnp.where(real, 2 * jnp.log(scale), 0)


def _layout(block: Block, count: jax.Array, width: int) -> _Layout:
    step, real = once(_steps(block)), jnp.arange(len(block.deposit.keV))[:, None] < count
    variances_mm2 = tuple(_placed(block.variance_mm2, axis) for axis in "ijl")
    corner = once(terms.corner_between(_placed(step, "ij"), _placed(step, "jl"), variances_mm2))
    return _Layout(block, step, corner, once(_handicaps(step, real)), real, width, _codes(len(real), width))


def _codes(capacity: int, width: int) -> np.ndarray:
    """Returns `[sites, slots]`. A path that gains a site moves to the slot `slot ^ code`, within its own group."""
    groups = []
    for size in (width, max(width // 4, 1)):
        # Single bits come first, so that the hash is one to one for as many sites as can be.
        codes = sorted(range(size), key=lambda code: (code.bit_count() > 1, code.bit_count() % 2 == 0))
        groups.append(np.repeat(np.resize(codes, capacity)[:, None], size, axis=1))
    return np.concatenate(groups, axis=1)


def _on_step(block: Block, site: str, step: Step) -> jax.Array:
    return terms.dot(_placed(block.direction, site), step.unit)


def _log_first(block: Block, step: Step, photon: Energy, assumed: Assumptions) -> tuple[jax.Array, Energy]:
    """Makes `j` the first site, and returns the incident energy too."""
    scatter = once(terms.scatter_into(photon, _placed(block.deposit, "j")))
    rate = terms.end_rate(scatter, assumed)
    if block.direction is not None:
        measured, concentration = _on_step(block, "j", step), _placed(block.concentration, "j")
        rate *= terms.end_electron_odds(scatter, measured, concentration, first=True)
    depth_mm = _placed(once(terms.least_depths_mm(block.xyz_mm)), "j")
    log_arrival = terms.log_source(scatter.before.keV) + terms.log_entry(scatter, step, depth_mm, assumed)
    return jnp.log(rate) + log_arrival, scatter.before


def _log_last_escaped(block: Block, step: Step, arriving: Energy, assumed: Assumptions) -> jax.Array:
    """The photon flies from `j` to `l`, scatters there and escapes."""
    deposit = _placed(block.deposit, "l")
    escaped_keV = jnp.maximum(arriving.keV - deposit.keV, terms.LEAST_KEV)
    # The cosine is far from linear in the energy, so a vague one must not excuse a deposit well beyond the edge.
    scatter = terms.scatter_into(Energy(escaped_keV, jnp.minimum(arriving.variance_keV2, escaped_keV**2 / 25)), deposit)
    rate = terms.end_rate(scatter, assumed)
    if block.direction is not None:
        measured, concentration = _on_step(block, "l", step), _placed(block.concentration, "l")
        rate *= terms.end_electron_odds(scatter, measured, concentration, first=False)
    flight = terms.log_flight(terms.medium_at(arriving.keV, assumed), step)
    return jnp.log(rate) + terms.log_escape(escaped_keV, assumed) + flight


def _last_absorbed(block: Block, step: Step, assumed: Assumptions) -> tuple[jax.Array, Energy]:
    """The photon flies from `j` to `l` and ends there."""
    photon = _placed(block.deposit._replace(keV=jnp.maximum(block.deposit.keV, terms.LEAST_KEV)), "l")
    flight = terms.log_flight(terms.medium_at(photon.keV, assumed), step)
    return terms.log_absorption(photon.keV, assumed) + flight, terms.before_flight(photon, step, assumed)


def _with_electron(rate: jax.Array, layout: _Layout, scatter: terms.Scatter) -> jax.Array:
    if (block := layout.block).direction is None:
        return rate
    on_steps = once([_on_step(block, "j", _placed(layout.step, axes)) for axes in ("ij", "jl")])
    concentration = _placed(block.concentration, "j")
    return rate * terms.interior_electron_odds(scatter, layout.corner.cosine, on_steps, concentration)


def _extended(beam: _Beam, layout: _Layout, assumed: Assumptions) -> jax.Array:
    """Returns the log-likelihood of each path with each earlier site before it."""
    beam, arrival, departure = _placed(beam, "jls"), _placed(layout.step, "ij"), _placed(layout.step, "jl")
    scatter = once(terms.scatter_into(beam.photon, _placed(layout.block.deposit, "j")))
    before, after = once([terms.medium_at(keV, assumed) for keV in (scatter.before.keV, scatter.after_keV)])
    kinks = before.kinks_per_mm * arrival.length_mm + after.kinks_per_mm * departure.length_mm
    rate = terms.interior_rate(scatter, layout.corner, kinks, after.kink_rad2, assumed)
    return beam.log_likelihood + jnp.log(_with_electron(rate, layout, scatter)) + terms.log_flight(before, arrival)


def _escape_start(layout: _Layout, assumed: Assumptions) -> tuple[jax.Array, Energy]:
    """Three sites end a path that escapes: the angle at the middle one gives the energy."""
    deposit, corner = _placed(layout.block.deposit, "j"), layout.corner
    photon, slope_keV = once(terms.energy_by_angle(deposit, corner, assumed))
    scatter = terms.scatter_into(photon, deposit)
    rate = terms.klein_nishina_per_mm_keV(scatter, corner.cosine) * slope_keV
    log_likelihood = jnp.log(_with_electron(rate, layout, scatter))
    log_likelihood += terms.log_flight(terms.medium_at(scatter.before.keV, assumed), _placed(layout.step, "ij"))
    log_likelihood += _log_last_escaped(layout.block, _placed(layout.step, "jl"), photon, assumed)
    return once((log_likelihood + _log_opening(layout), scatter.before))


def _log_opening(layout: _Layout) -> jax.Array:
    """Returns the handicaps of the last two sites, `j` and `l`, if they are two real sites."""
    distinct = _placed(~np.eye(len(layout.real), dtype=bool)[..., None], "jl")
    real = _placed(layout.real, "j") & _placed(layout.real, "l") & distinct
    return jnp.where(real, _placed(layout.handicap, "j") + _placed(layout.handicap, "l"), 2 * _DEAD)


def _is_opening_slot(layout: _Layout, *, escaped: bool) -> np.ndarray:
    """Returns `[site, later, slot, 1]`: whether a path of just those two sites belongs in that slot."""
    slot = np.arange(layout.codes.shape[1])
    return (slot ^ layout.codes[:, None] ^ layout.codes == escaped * layout.width)[..., None]


def _absorbed_start(layout: _Layout, assumed: Assumptions) -> _Beam:
    """Two sites end a path whose photon is absorbed."""
    log_likelihood, photon = _last_absorbed(layout.block, _placed(layout.step, "jl"), assumed)
    log_likelihood = jnp.where(_is_opening_slot(layout, escaped=False), log_likelihood + _log_opening(layout), _DEAD)
    bits = 1 << jnp.arange(len(layout.real))[:, None]
    beam = _Beam(log_likelihood, _placed(bits, "j") | _placed(bits, "l"), photon)
    return jax.tree.map(lambda array: jnp.broadcast_to(array, log_likelihood.shape)[0], beam)


def _survivors(log_likelihood: jax.Array, codes: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the best path into each slot: its log-likelihood, and flat indices of its former slot and its corner."""
    capacity, _, _, slots, events = log_likelihood.shape
    ticks = (jnp.where(log_likelihood > _DEAD, log_likelihood, _DEAD) * _TICKS_PER_NAT).astype(jnp.int32)
    # With the index in the low bits, a plain maximum does the work of the far slower argmax.
    best = once((ticks << _SITE_BITS) | jnp.arange(capacity)[:, None, None]).max(axis=2)
    site, pair = np.arange(capacity)[:, None], np.arange(capacity**2).reshape(capacity, capacity, 1)
    former_slot = (np.arange(slots) ^ codes)[:, None]
    best = once(best.reshape(-1, events)[pair * slots + former_slot])
    later, event = best & (2**_SITE_BITS - 1), jnp.arange(events)
    pointer = ((site[..., None] * capacity + later) * slots + former_slot[..., None]) * events + event
    return once(((best >> _SITE_BITS) / _TICKS_PER_NAT, pointer, (pair[..., None] * capacity + later) * events + event))


def _search(layout: _Layout, count: jax.Array, assumed: Assumptions) -> tuple[_Beam, jax.Array]:
    """Returns the whole paths but for their first scatter, and each turn's pointers to the turn before."""
    escape_start, escape_photon = _escape_start(layout, assumed)
    capacity, slots = layout.codes.shape
    earlier_bit, escapes = _placed(1 << jnp.arange(capacity)[:, None], "i"), jnp.arange(slots)[:, None] >= layout.width
    # The survivors' axes are `[earlier, site, slot, events]`.
    deposit, arrival = jax.tree.map(lambda array: array[..., None, :], (layout.block.deposit, layout.step))

    def advance(turn: jax.Array, state: tuple[_Beam, jax.Array]) -> tuple[_Beam, jax.Array]:
        beam, pointers = state
        opens = (turn == 0) & _is_opening_slot(layout, escaped=True)
        extended = jnp.where(opens, escape_start, _extended(beam, layout, assumed)) + _placed(layout.handicap, "i")
        free = (beam.used & earlier_bit == 0) & _placed(layout.real, "i")
        best, pointer, triple = _survivors(jnp.where(free, extended, _DEAD), layout.codes)
        used, photon = once(_take((beam.used, beam.photon), pointer))
        photon = terms.refined(terms.scatter_into(photon, deposit), once(_take(layout.corner, triple)), assumed)
        photon = jax.lax.cond(turn == 0, lambda: _where(escapes, _take(escape_photon, triple), photon), lambda: photon)
        longer = _Beam(best, used | earlier_bit[:, 0], terms.before_flight(once(photon), arrival, assumed))
        return _where(turn < count - 2, longer, beam), pointers.at[turn].set(pointer)

    start = _absorbed_start(layout, assumed)
    pointers = jnp.zeros((capacity - 2, *start.used.shape), jnp.int32)
    return jax.lax.fori_loop(0, count.max() - 2, advance, (start, pointers))


def _verdict(log_likelihood: jax.Array, incident: Energy, escapes: np.ndarray, worth: Any) -> tuple[jax.Array, Found]:
    """Chooses the first two sites from `[first, second, slot, events]`, and returns their best slot's flat index."""
    slots, events = log_likelihood.shape[2:]
    log_likelihood, event = log_likelihood.reshape(-1, slots, events), jnp.arange(events)
    peak = log_likelihood.max(axis=(0, 1))
    weight = once(jnp.exp(log_likelihood - peak))
    absorbed, escaping = once([(weight * group[:, None]).sum(axis=1) for group in (~escapes, escapes)])
    pair, by_pair = (absorbed + worth * escaping).argmax(axis=0), absorbed + escaping
    chosen, total, escaped = by_pair[pair, event], by_pair.sum(axis=0), (escaping > absorbed)[pair, event]
    slot = jnp.where(escapes == escaped[:, None], log_likelihood[pair, :, event], -jnp.inf).argmax(axis=1)
    index = (pair * slots + slot) * events + event
    runner_up = jnp.where(jnp.arange(len(by_pair))[:, None] == pair, 0, by_pair).max(axis=0)
    scores = -jnp.log(jnp.maximum(jnp.stack([chosen, runner_up]) / total, 1e-30))
    escape_probability = jnp.minimum(escaping.sum(axis=0) / total, 1)
    return index, Found(None, escaped, _take(incident, index), chosen / total, escape_probability, scores)


@functools.partial(jax.jit, static_argnames="width")
def order_many(block: Block, count: jax.Array, assumed: Assumptions, *, width: int) -> Found:
    """Orders events of `count` sites each, three or more, with `width` slots for each pair: a power of two."""
    layout = _layout(block, count, width)
    beam, pointers = _search(layout, count, assumed)
    first, incident = _log_first(block, _placed(layout.step, "jl"), _placed(beam.photon, "jls"), assumed)
    log_likelihood = once(jnp.where(beam.log_likelihood > _DEAD / 2, beam.log_likelihood + first[0], _DEAD))
    index, found = _verdict(log_likelihood, incident, np.arange(layout.codes.shape[1]) >= width, assumed.escape_worth)
    capacity, per_pair = len(layout.handicap), log_likelihood[0, 0].size

    def follow(index: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _take(pointers, jnp.maximum(count - 3 - position, 0) * log_likelihood.size + index), index // per_pair

    _, pairs = jax.lax.scan(follow, index, jnp.arange(capacity - 1))
    return found._replace(path=jnp.concatenate([pairs[:1] // capacity, pairs % capacity]))


@jax.jit
def order_few(block: Block, count: jax.Array, assumed: Assumptions) -> Found:
    """Orders events of one or two sites. No angle tells the energy that escaped, so the slots are a grid of it."""
    step, deposit = _placed(_steps(block), "jl"), _placed(block.deposit, "l")
    cell_keV = _ESCAPED_KEV[:, None] * np.log(_ESCAPED_KEV[1] / _ESCAPED_KEV[0])
    arriving = Energy(jnp.maximum(deposit.keV, 0) + _ESCAPED_KEV[:, None], deposit.variance_keV2 + cell_keV**2 / 12)
    leaving = terms.before_flight(arriving, step, assumed)
    absorbed, contained = _last_absorbed(block, step, assumed)
    last = jnp.concatenate([absorbed, _log_last_escaped(block, step, arriving, assumed) + np.log(cell_keV)], axis=-2)
    photon = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-2), contained, leaving)
    first, incident = _log_first(block, step, photon, assumed)
    # A lone site is the step of no length from site 0 to itself, and its `photon` is the incident one.
    log_likelihood = last + jnp.where(count == 2, first, terms.log_source(photon.keV))
    incident = _where(count == 2, incident, photon)
    real = jnp.where(count == 2, ~np.eye(2, dtype=bool)[..., None], np.diag([True, False])[..., None])
    log_likelihood = once(jnp.where(real[:, :, None], log_likelihood[0], _DEAD))
    index, found = _verdict(log_likelihood, incident, np.arange(len(_ESCAPED_KEV) + 1) > 0, worth=1)
    pair = index // log_likelihood[0, 0].size
    # The energy is only bounded, so its error is the spread over the grid.
    weight = jax.nn.softmax(log_likelihood[:, :, 1:], axis=(0, 1, 2))
    spread_keV2 = (weight * (incident.keV[0, :, :, 1:] - found.incident.keV) ** 2).sum(axis=(0, 1, 2))
    incident = found.incident._replace(variance_keV2=found.incident.variance_keV2 + spread_keV2)
    return found._replace(path=jnp.stack([pair // 2, pair % 2]), incident=incident)
