"""The kernel of photon transport: one free flight and the interaction that ends it, for many photons at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gammatpc_jax.telescope.cross_sections import PAIR_THRESHOLD_KEV, Attenuation, attenuation_per_mm
from gammatpc_jax.telescope.scattering import COMPTON, PAIR, PHOTO, RAYLEIGH, compton_keV, sample_versine
from gammatpc_jax.telescope.volume import is_inside
from gammatpc_jax.transport import argon
from gammatpc_jax.transport.stepping import (
    Angle,
    Vector,
    axes_across,
    combine,
    half_turn_cosine,
    normalised,
    polar_angle,
)
from trackjax.fusion import once

ESCAPED, IDLE = RAYLEIGH + 1, RAYLEIGH + 2  # Outcomes besides the processes.
# Rows of a packed photon, and columns of a packed site. Path stands for time.
POSITION, DIRECTION, ENERGY, PATH, FIELDS = slice(0, 3), slice(3, 6), 6, 7, 8


class _Draws(NamedTuple):
    distance: jax.Array
    process: jax.Array
    polar: jax.Array
    electron: jax.Array
    azimuth: jax.Array
    dither: jax.Array


def _draw(key: jax.Array, lanes: int) -> _Draws:
    """Returns numbers in (0, 1). One word's spare bits serve for the dither."""
    # A loop, since XLA would otherwise run the generator again in every kernel that uses a draw.
    words = jax.lax.map(lambda own: jax.random.bits(own, (lanes,), "uint32"), jax.random.split(key, 5))
    fine = [((word >> 9).astype(jnp.int32) + 0.5) / 2**23 for word in words]
    return _Draws(*fine, ((words[0] & 511).astype(jnp.int32) + 0.5) / 2**9)  # type: ignore[call-arg]


def _azimuth(uniform: jax.Array) -> Angle:
    """Doubles a small angle twice. The electrons' cheaper azimuth has gaps of a degree, which a telescope would see."""
    cosine, sine = polar_angle(half_turn_cosine(0.25 + uniform / 2))
    for _ in range(2):
        cosine, sine = cosine * cosine - sine * sine, 2 * sine * cosine
    return Angle(cosine, sine)


def _choose(rates: Attenuation, energy_keV: jax.Array, uniform: jax.Array) -> jax.Array:
    drawn = uniform * rates.total
    scatter = jnp.where(drawn < rates.photo + rates.pair + rates.rayleigh, RAYLEIGH, COMPTON)
    is_photo = (drawn < rates.photo) | (energy_keV < argon.PHOTON_THRESHOLD_KEV)
    return jnp.where(is_photo, PHOTO, jnp.where(drawn < rates.photo + rates.pair, PAIR, scatter))


def _interact(
    process: jax.Array, direction: Vector, energy_keV: jax.Array, draws: _Draws
) -> tuple[Vector, jax.Array, Vector]:
    """Returns the photon's new direction and energy, and the electron's direction."""
    versine = once(sample_versine(process, energy_keV, draws.polar, draws.dither))
    scattered_keV = compton_keV(energy_keV, versine, draws.electron)
    after_keV = once(jnp.where(process == COMPTON, scattered_keV, jnp.where(process == RAYLEIGH, energy_keV, 0.0)))
    across, sine = once((axes_across(direction, _azimuth(draws.azimuth)), jnp.sqrt(versine * (2 - versine))))
    # A recoil takes the momentum that the photon lost, which at a pair site is all of it.
    is_photo = process == PHOTO
    forward = jnp.where(is_photo, 1 - versine, energy_keV - after_keV + after_keV * versine)
    sideways = jnp.where(is_photo, sine, -after_keV * sine)
    turned, electron = combine(1 - versine, direction, sine, across), combine(forward, direction, sideways, across)
    return normalised(turned), after_keV, normalised(electron)


@jax.jit
def advance(
    key: jax.Array, call: jax.Array, photons: jax.Array, outline: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Flies `[8, lanes]` packed photons in `Volume.outline`, drawing from the `call`th stream of `key`.

    Returns the photons, with no energy if they are gone; the sites `[lanes, 8]`, which hold the energy that escaped if
    that is the outcome; and each lane's outcome. After a pair, the photon points along one annihilation photon.
    """
    x, y, z, u, v, w, energy_keV, path_mm = photons
    draws, rates = _draw(jax.random.fold_in(key, call), len(x)), once(attenuation_per_mm(energy_keV))
    distance_mm, process = once((-jnp.log(draws.distance) / rates.total, _choose(rates, energy_keV, draws.process)))
    position_mm = combine(1.0, (x, y, z), distance_mm, (u, v, w))
    direction, after_keV, electron = _interact(process, (u, v, w), energy_keV, draws)
    # The volume is convex, so a flight that ends inside never left it.
    outcome = once(jnp.where(energy_keV > 0, jnp.where(is_inside(position_mm, *outline), process, ESCAPED), IDLE))
    after_keV = jnp.where(outcome < ESCAPED, after_keV, 0.0)
    lost_keV = energy_keV - jnp.where(outcome == PAIR, PAIR_THRESHOLD_KEV, after_keV)
    after, site = once(([*position_mm, *direction, after_keV, path_mm + distance_mm], [*electron, lost_keV]))
    return jnp.stack(after), jnp.stack([*after[POSITION], *site, after[PATH]], axis=1), outcome.astype(jnp.uint8)
