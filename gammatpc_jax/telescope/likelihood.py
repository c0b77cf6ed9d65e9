"""The factors whose product is the likelihood of one order of a photon's sites.

All functions work element by element, so the search can give them any shapes that broadcast. A vector has its three
components on the first axis. Densities are per keV of each deposit and per mm^3 of each position.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.telescope import cross_sections
from gammatpc_jax.telescope.pointing import cos_scatter
from gammatpc_jax.transport.argon import ATOMS_PER_MM3, ELECTRON_MASS_KEV
from trackjax.errors import InputError
from trackjax.fusion import once

LEAST_KEV = 1.0  # Measured energies can be zero or less; a photon's cannot.
# Argon's Compton profile (Biggs et al., 1975) as three Gaussians, roughly the M, L and K shells.
_SHELL_SHARES, _SHELL_MOMENTA_KEV = (0.436, 0.449, 0.115), (2.89, 12.7, 40.1)
_TYPICAL_MOMENTUM_KEV = 8.0  # Where one Gaussian has to stand for the three.
_RAYLEIGH_KEV = 8.0  # A Rayleigh scatter's momentum transfer, as it shows in the angle at an end of the step.
_MOST_FREE_PATHS = 60.0  # A site further off than this is a stray, however far.
_ELECTRON_RADIUS_MM, _ELECTRONS_PER_MM3, _MM2_PER_BARN = 2.81794e-12, 18 * ATOMS_PER_MM3, 1e-22
_KLEIN_NISHINA_KEV_PER_MM = math.pi * _ELECTRON_RADIUS_MM**2 * _ELECTRONS_PER_MM3 * ELECTRON_MASS_KEV
_WALLS = 24
_FITTED_KEV = (10.0, 20_000.0)
_STRAY_ELECTRONS = 0.15  # The share of directions that are no better than a guess, whatever their cone.


class Assumptions(NamedTuple):
    """What the sites do not tell about the detector."""

    threshold_keV: float  # Scatters that leave less are not seen.
    wall_mm: float  # A typical path from a site out of the argon; infinite if no photon escapes.
    outliers: float  # The share of scatters whose angle means nothing: merged sites, stray photons.
    escape_worth: float  # Of getting an escaped photon's first sites right, against a contained one's.

    def checked(self) -> "Assumptions":
        limits = {
            "threshold_keV": (0, 200),
            "wall_mm": (1, math.inf),
            "outliers": (1e-6, 0.5),
            "escape_worth": (1e-6, 1),
        }
        for name, value in self._asdict().items():
            if not limits[name][0] <= value <= limits[name][1]:
                raise InputError(f"{name} must be from {limits[name][0]:g} to {limits[name][1]:g}, not {value:g}")
        return self


class Energy(NamedTuple):
    """An estimate of a deposit's or a photon's energy."""

    keV: Any
    variance_keV2: Any


class Step(NamedTuple):
    """The straight line from one site to the next."""

    unit: jax.Array  # `[3, ...]`
    length_mm: jax.Array
    log_spread: jax.Array  # Of 1 / (2 pi length^2), blurred by the errors of both ends.


class Corner(NamedTuple):
    """The angle between two steps."""

    cosine: jax.Array
    variance_rad2: jax.Array


class Scatter(NamedTuple):
    """What the energies say about a scatter."""

    before: Energy
    after_keV: jax.Array
    per_before_keV: jax.Array  # The two reciprocals, which keep divisions out of the search's innermost loop.
    per_after_keV: jax.Array
    cosine: jax.Array
    variance: jax.Array  # Of the cosine.
    covariance_keV: jax.Array  # Of the cosine and the energy before.


class Medium(NamedTuple):
    """What the argon does to a photon in flight."""

    sites_per_mm: jax.Array
    kinks_per_mm: jax.Array  # Scatters that leave no site: Rayleigh's, and Compton's under the threshold.
    kink_rad2: jax.Array  # The variance that one of them adds to the angle at either end of its step.
    lost_per_mm: Energy  # The mean and variance of what the scatters under the threshold take.


def dot(a: Any, b: Any) -> jax.Array:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def step_between(start_mm: jax.Array, end_mm: jax.Array, variance_mm2: jax.Array) -> Step:
    """`variance_mm2` is the sum of both ends', on each axis."""
    squared_mm2 = dot(end_mm - start_mm, end_mm - start_mm) + 1e-6
    log_area = jnp.log(squared_mm2**2 + (sum(variance_mm2) / 3) ** 2) / 2
    return Step((end_mm - start_mm) * jax.lax.rsqrt(squared_mm2), jnp.sqrt(squared_mm2), -log_area - math.log(math.tau))


def corner_between(arrival: Step, departure: Step, variances_mm2: tuple[jax.Array, ...]) -> Corner:
    """Carries the errors of the three sites, each per axis, over to the angle at the middle one."""
    cosine = jnp.clip(dot(arrival.unit, departure.unit), -1, 1)
    first, last = 1 / arrival.length_mm, 1 / departure.length_mm
    by_first = (departure.unit - cosine * arrival.unit) * first
    by_last = (arrival.unit - cosine * departure.unit) * last
    slopes = (by_first, by_first - by_last, by_last)
    of_cosine = sum(dot(variance, slope**2) for variance, slope in zip(variances_mm2, slopes, strict=True))
    # In a straight line the plane of the scatter is undefined, and the mean over the axes takes over.
    levers = (first**2, first**2 + last**2 + 2 * cosine * first * last, last**2)
    of_angle = sum(sum(variance) / 3 * lever for variance, lever in zip(variances_mm2, levers, strict=True))
    return Corner(cosine, jnp.clip((of_cosine + 1e-3 * of_angle) / (1.001 - cosine**2), 0, 10.0))


def scatter_into(after: Energy, deposit: Energy) -> Scatter:
    """Adds a site's deposit to the photon that left it."""
    before_keV = jnp.maximum(after.keV + deposit.keV, LEAST_KEV)
    by_deposit = -ELECTRON_MASS_KEV / before_keV**2
    by_after = ELECTRON_MASS_KEV / after.keV**2 + by_deposit
    return Scatter(
        Energy(before_keV, after.variance_keV2 + deposit.variance_keV2),
        after.keV,
        1 / before_keV,
        1 / after.keV,
        cos_scatter(before_keV, after.keV),
        by_after**2 * after.variance_keV2 + by_deposit**2 * deposit.variance_keV2,
        by_after * after.variance_keV2 + by_deposit * deposit.variance_keV2,
    )


def klein_nishina_per_mm_keV(scatter: Scatter, cosine: Any) -> Any:
    """Returns the rate of Compton scatters per keV of deposit."""
    ratios = scatter.before.keV * scatter.per_after_keV + scatter.after_keV * scatter.per_before_keV
    return _KLEIN_NISHINA_KEV_PER_MM * scatter.per_before_keV**2 * (ratios - 1 + cosine**2)


@functools.cache
def _log_polynomial(processes: tuple[str, ...], degree: int) -> np.ndarray:
    fitted = (_FITTED_KEV[0] <= cross_sections.GRID_KEV) & (_FITTED_KEV[1] >= cross_sections.GRID_KEV)
    barns = np.sum([cross_sections.photon_data()[name] for name in processes], axis=0)
    per_mm = barns * _MM2_PER_BARN * ATOMS_PER_MM3
    return np.polyfit(np.log(cross_sections.GRID_KEV[fitted] / 500), np.log(per_mm[fitted]), degree).astype(np.float32)


def _smooth_rate_per_mm(energy_keV: jax.Array, processes: tuple[str, ...], degree: int) -> jax.Array:
    """The tabulated rate within about 2%, as a polynomial: in the search a look-up costs several times as much."""
    place = jnp.log(jnp.clip(energy_keV, *_FITTED_KEV) / 500)
    return jnp.exp(jnp.polyval(_log_polynomial(processes, degree), place, unroll=degree + 1))


def medium_at(energy_keV: jax.Array, assumed: Assumptions) -> Medium:
    depositing_per_mm = _smooth_rate_per_mm(energy_keV, ("compton", "photo", "pair"), 9)
    rayleigh_per_mm = _smooth_rate_per_mm(energy_keV, ("rayleigh",), 4)
    lost_keV = jnp.minimum(assumed.threshold_keV, 2 * energy_keV**2 / (ELECTRON_MASS_KEV + 2 * energy_keV))
    lost_per_mm = lost_keV * 4 / 3 * _KLEIN_NISHINA_KEV_PER_MM / energy_keV**2  # Thomson's mean over the angle.
    lost_per_mm = jnp.minimum(lost_per_mm, 0.9 * depositing_per_mm)
    # A lost scatter moves m x lost_keV of squared momentum on average. Half is in the plane; an end sees a third.
    momentum_keV2 = rayleigh_per_mm * _RAYLEIGH_KEV**2 + lost_per_mm * ELECTRON_MASS_KEV * lost_keV / 6
    kinks_per_mm = rayleigh_per_mm + lost_per_mm
    lost = Energy(lost_per_mm * lost_keV / 2, lost_per_mm * lost_keV**2 / 3)
    return Medium(depositing_per_mm - lost_per_mm, kinks_per_mm, momentum_keV2 / (kinks_per_mm * energy_keV**2), lost)


def before_flight(arriving: Energy, step: Step, assumed: Assumptions) -> Energy:
    """Adds what the photon is expected to have lost unseen on the step."""
    medium = medium_at(arriving.keV, assumed)
    length_mm = jnp.minimum(step.length_mm, 5 / medium.sites_per_mm)
    return Energy(*(own + per_mm * length_mm for own, per_mm in zip(arriving, medium.lost_per_mm, strict=True)))


def log_flight(medium: Medium, step: Step) -> jax.Array:
    """The photon spreads over the sphere, and crosses the step without leaving a site."""
    return step.log_spread - jnp.minimum(medium.sites_per_mm * step.length_mm, _MOST_FREE_PATHS)


def log_absorption(energy_keV: jax.Array, assumed: Assumptions) -> jax.Array:
    """The last site takes all that is left. An outlier is a last scatter merged with the absorption."""
    rates = cross_sections.attenuation_per_mm(energy_keV)
    return jnp.log(rates.photo + rates.pair + assumed.outliers * rates.compton)


def log_escape(energy_keV: jax.Array, assumed: Assumptions) -> jax.Array:
    """The photon reaches a wall, at an exponentially distributed distance, before it leaves another site."""
    return jnp.maximum(-jnp.log(1 + medium_at(energy_keV, assumed).sites_per_mm * assumed.wall_mm), -2000)


def log_source(energy_keV: jax.Array) -> jax.Array:
    """The prior of the incident energy: even in its logarithm, fading below 100 keV and above 10 MeV."""
    return -jnp.log(energy_keV * (1 + (100 / energy_keV) ** 4) * (1 + (energy_keV / 10_000) ** 2))


def _wall_normals(like: jax.Array) -> np.ndarray:
    """Returns `[3, walls, 1, ...]`, spread evenly over the sphere, to go with the vectors `like[:, None]`."""
    z, azimuth = 1 - (2 * np.arange(_WALLS) + 1) / _WALLS, math.pi * (3 - math.sqrt(5)) * np.arange(_WALLS)
    normals = np.stack([np.sqrt(1 - z**2) * np.cos(azimuth), np.sqrt(1 - z**2) * np.sin(azimuth), z], dtype=np.float32)
    return normals.reshape(3, _WALLS, *[1] * (like.ndim - 1))


def least_depths_mm(xyz_mm: jax.Array) -> jax.Array:
    """Turns `[3, sites, ...]` into `[walls, sites, ...]`, the depth under walls that have all the sites inside."""
    height_mm = dot(_wall_normals(xyz_mm), xyz_mm[:, None])
    return height_mm.max(axis=1, keepdims=True) - height_mm


def log_entry(scatter: Scatter, departure: Step, depth_mm: jax.Array, assumed: Assumptions) -> jax.Array:
    """The photon reaches its first site through some wall, from somewhere on its cone.

    This holds for any convex detector, and favours a first site on the outside of the event with a cone that opens
    outwards. The mean is over the walls and over two sides of the cone.
    """
    on_axis = once(-dot(_wall_normals(departure.unit), departure.unit[:, None]))
    cosine = jnp.clip(scatter.cosine, -1, 1)
    per_mm, sine, off_axis = once(
        (
            medium_at(scatter.before.keV, assumed).sites_per_mm,
            jnp.sqrt(1 - cosine**2),
            jnp.sqrt(abs(1 - on_axis**2) / 2),
        )
    )
    slants = (jnp.maximum(on_axis * cosine + side * off_axis * sine, 1e-3) for side in (-1, 1))
    reach = sum(slant * jnp.exp(-jnp.minimum(per_mm * depth_mm / slant, 40)) for slant in slants)
    return jnp.log(2 * jnp.mean(once(reach), axis=0) + 1e-3)


def _doppler_per_keV2(scatter: Scatter, cosine: Any) -> jax.Array:
    """In the impulse approximation the cosine is off by the bound electron's momentum times q / (E E')."""
    before, after = scatter.per_before_keV, scatter.per_after_keV
    return (after - before) ** 2 + 2 * before * after * (1 - cosine)


def _of_cosine(variance_rad2: jax.Array, cosine: jax.Array) -> jax.Array:
    """Turns an angle's variance into its cosine's, which does not vanish at the poles."""
    return variance_rad2 * (1 - cosine**2 + variance_rad2 / 2)


def _gaussians(scatter: Scatter, corner: Corner, kinks: Any, kink_rad2: Any) -> list[tuple[jax.Array, jax.Array]]:
    """Returns the density and the precision of each shell's term, and of one for a path with a kink."""
    middle = (corner.cosine + jnp.clip(scatter.cosine, -1, 1)) / 2
    measured = scatter.variance + _of_cosine(jnp.minimum(corner.variance_rad2, 1), middle) + 1e-10
    variances = [measured + keV**2 * _doppler_per_keV2(scatter, corner.cosine) for keV in _SHELL_MOMENTA_KEV]
    variances.append(variances[1] + _of_cosine(jnp.minimum(kink_rad2, 1), middle))
    straight = jnp.maximum(1 - kinks, 0.3)
    outer, middle_shell, inner = _SHELL_SHARES
    shares: list[Any] = [outer * straight, middle_shell * straight, inner, (1 - inner) * (1 - straight)]
    terms = []
    for share, variance in zip(shares, variances, strict=True):
        inverse = jax.lax.rsqrt(variance)
        falloff = jnp.exp(-jnp.minimum(((corner.cosine - scatter.cosine) * inverse) ** 2 / 2, 40))
        terms.append((share / math.sqrt(math.tau) * inverse * falloff, inverse**2))
    return terms


def interior_rate(scatter: Scatter, corner: Corner, kinks: Any, kink_rad2: Any, assumed: Assumptions) -> jax.Array:
    """Scatters per mm, keV and unit of cosine; `kinks` is how many are expected on the two steps together."""
    density = sum(term for term, _ in _gaussians(scatter, corner, kinks, kink_rad2)) + assumed.outliers / 2
    return klein_nishina_per_mm_keV(scatter, corner.cosine) * density


def refined(scatter: Scatter, corner: Corner, assumed: Assumptions) -> Energy:
    """Corrects the energy before a scatter by its angle: a Kalman update, averaged over the Gaussians."""
    terms = _gaussians(scatter, corner, 0.0, 0.0)[:-1]
    total = sum(density for density, _ in terms) + assumed.outliers / 2
    precision, squared = (sum(density * own**power for density, own in terms) / total for power in (1, 2))
    miss = corner.cosine - scatter.cosine
    gained = scatter.covariance_keV**2 * (precision - miss**2 * (squared - precision**2))
    keV = scatter.before.keV + scatter.covariance_keV * precision * miss
    variance_keV2 = scatter.before.variance_keV2
    return Energy(
        jnp.maximum(keV, jnp.maximum(scatter.before.keV / 2, LEAST_KEV)),
        jnp.clip(variance_keV2 - gained, 1e-4 * variance_keV2, variance_keV2),
    )


def end_rate(scatter: Scatter, assumed: Assumptions) -> jax.Array:
    """Scatters per mm and keV where no angle is measured: the deposit has only to be under the Compton edge."""
    doppler_per_keV2 = _doppler_per_keV2(scatter, -1)
    allowed = sum(
        share * jax.nn.sigmoid(1.7 * (scatter.cosine + 1) * jax.lax.rsqrt(scatter.variance + keV**2 * doppler_per_keV2))
        for share, keV in zip(_SHELL_SHARES, _SHELL_MOMENTA_KEV, strict=True)
    )
    rate = klein_nishina_per_mm_keV(scatter, jnp.clip(scatter.cosine, -1, 1))
    # Beyond the edge the formula grows without bound as the photon's energy vanishes.
    at_edge = _KLEIN_NISHINA_KEV_PER_MM * scatter.per_before_keV**2 * (2 + 2 * scatter.before.keV / ELECTRON_MASS_KEV)
    return jnp.minimum(rate, at_edge) * (allowed + assumed.outliers / 10)


def energy_by_angle(deposit: Energy, corner: Corner, assumed: Assumptions) -> tuple[Energy, jax.Array]:
    """Returns the energy after a scatter that its angle and deposit imply, and its slope by the cosine in keV."""
    deposit_keV = jnp.maximum(deposit.keV, jnp.sqrt(deposit.variance_keV2) / 2)
    turn = jnp.maximum(1 - corner.cosine, jnp.minimum(corner.variance_rad2, 1) / 2 + 1e-5)
    after_keV = jnp.sqrt(deposit_keV**2 / 4 + ELECTRON_MASS_KEV * deposit_keV / turn) - deposit_keV / 2
    after_keV = jnp.maximum(after_keV, LEAST_KEV)
    scatter = scatter_into(Energy(after_keV, jnp.zeros(())), Energy(deposit_keV, deposit.variance_keV2))
    variance = scatter.variance + _of_cosine(corner.variance_rad2, corner.cosine)
    variance += _TYPICAL_MOMENTUM_KEV**2 * _doppler_per_keV2(scatter, 1 - turn)
    slope_keV = after_keV * scatter.before.keV / (turn * (after_keV + scatter.before.keV))
    return Energy(after_keV, jnp.minimum(variance * slope_keV**2, after_keV**2 / 4)), slope_keV


def electron_odds(along: Any, across: Any, concentration: jax.Array) -> jax.Array:
    """Returns a measured direction's density over an even one: a von Mises-Fisher, averaged round a ring.

    `along` and `across` are the products of the cosines and of the sines of the measured and the expected angle to
    the ring's axis. If the direction itself is expected, it is the axis, and `across` is zero.
    """
    peak = 2 * concentration / -jnp.expm1(-2 * concentration)
    spread = concentration * across
    ring = jax.lax.rsqrt(1 + 2 * spread * (1 + math.pi * spread) / (1 + spread))  # exp(-x) I0(x) at both extremes.
    falloff = jnp.exp(jnp.maximum(concentration * jnp.minimum(along + across - 1, 0), -40))
    return _STRAY_ELECTRONS + (1 - _STRAY_ELECTRONS) * peak * ring * falloff


def _per_transfer_keV(scatter: Scatter, cosine: Any) -> jax.Array:
    """Returns one over the momentum that the photon gives the electron."""
    return scatter.per_before_keV * scatter.per_after_keV * jax.lax.rsqrt(_doppler_per_keV2(scatter, cosine) + 1e-14)


def interior_electron_odds(scatter: Scatter, cosine: Any, on_steps: Any, concentration: Any) -> jax.Array:
    """The electron takes that momentum. `on_steps` are its measured direction's cosines to arrival and departure."""
    along_keV = scatter.before.keV * on_steps[0] - scatter.after_keV * on_steps[1]
    return electron_odds(along_keV * _per_transfer_keV(scatter, cosine), 0.0, concentration)


def end_electron_odds(scatter: Scatter, measured: jax.Array, concentration: jax.Array, *, first: bool) -> jax.Array:
    """At the first site or an escaping photon's last, the energies fix only the electron's angle to the one step."""
    before_keV, after_keV, cosine = scatter.before.keV, scatter.after_keV, jnp.clip(scatter.cosine, -1, 1)
    along_keV = before_keV * cosine - after_keV if first else before_keV - after_keV * cosine
    expected = along_keV * _per_transfer_keV(scatter, cosine)
    across = jnp.sqrt(jnp.maximum((1 - expected**2) * (1 - measured**2), 0))
    return electron_odds(expected * measured, across, concentration)
