"""The joint mixture for head and direction, and the estimates and regions that summarise it. All are for one event."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from gammatpc_jax.events import Mixture, tfp_distributions

LEVELS = (0.68, 0.95)
AXIS_LEVELS = (math.erf(math.sqrt(0.5)), 0.95)
_CONE_NODES = 40
# A lattice in the unit cube: even along each axis, and with no two axes in step.
_LATTICE = (np.arange(64)[:, None] * np.array([1, 19, 29]) % 64 + 0.5).astype(np.float32) / 64


def gaussian_log_density(residual: jax.Array, log_scale: jax.Array, shear: jax.Array) -> jax.Array:
    """Returns the log density of a 3D Gaussian; all arguments are `[..., 3]`.

    The residual is sheared by a unit upper triangle, and then has independent axes of these scales.
    """
    x, y, z = jnp.unstack(residual, axis=-1)
    sheared = jnp.stack([x + shear[..., 0] * y + shear[..., 1] * z, y + shear[..., 2] * z, z], axis=-1)
    return -((sheared * jnp.exp(-log_scale)) ** 2 / 2 + log_scale).sum(axis=-1) - 1.5 * math.log(2 * math.pi)


def gaussian_factor(log_scale: jax.Array, shear: jax.Array) -> jax.Array:
    """Returns `F`, `[..., 3, 3]`, such that the covariance of `gaussian_log_density` is `F F^T`."""
    a, b, c = jnp.unstack(shear, axis=-1)
    one, zero = jnp.ones_like(a), jnp.zeros_like(a)
    unshear = jnp.stack([one, -a, a * c - b, zero, one, -c, zero, zero, one], axis=-1).reshape(*a.shape, 3, 3)
    return unshear * jnp.exp(log_scale)[..., None, :]


def _log_vmf_peak(concentration: jax.Array) -> jax.Array:
    return jnp.log(concentration / (-2 * math.pi * jnp.expm1(-2 * concentration)))


def concentration_of(pull: jax.Array) -> jax.Array:
    """Returns the length of `[..., 3]`, with a floor that keeps a uniform distribution's gradient finite."""
    return jnp.sqrt((pull**2).sum(axis=-1) + 1e-6)


def vmf_log_density(direction: jax.Array, pull: jax.Array) -> jax.Array:
    """Returns the von Mises-Fisher log density per steradian; `pull` is the mean direction times the concentration."""
    concentration = concentration_of(pull)
    return _log_vmf_peak(concentration) + (pull * direction).sum(axis=-1) - concentration


class Summary(NamedTuple):
    """The fields of `Heads` that follow from the mixture."""

    head_mm: jax.Array
    sigma_mm: jax.Array
    half_width95_mm: jax.Array
    radius68_mm: jax.Array
    radius95_mm: jax.Array
    direction: jax.Array
    cone68_deg: jax.Array
    cone95_deg: jax.Array


def _geometric_median(weight: jax.Array, means: jax.Array, softening: jax.Array, project: Callable) -> jax.Array:
    """Weiszfeld's iteration over components `[3, components]`, with each one's spread softening its distance."""

    def improve(_: int, point: jax.Array) -> jax.Array:
        pull = weight / jnp.sqrt(((means - point[:, None]) ** 2).sum(axis=0) + softening)
        return project((means * pull).sum(axis=1) / pull.sum())

    return jax.lax.fori_loop(0, 16, improve, means[:, jnp.argmax(weight / jnp.sqrt(softening))])


def _solve(
    cdf: Callable[[jax.Array], jax.Array], levels: jax.Array, smallest: jax.Array, largest: jax.Array
) -> jax.Array:
    """Finds the lengths at which a rising function reaches `levels`, by bisecting their logarithms."""

    def halve(_: int, span: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = jnp.sqrt(span[0] * span[1])
        short = cdf(middle) < levels
        return jnp.where(short, middle, span[0]), jnp.where(short, span[1], middle)

    low, high = jax.lax.fori_loop(0, 12, halve, (jnp.full_like(levels, smallest), jnp.full_like(levels, largest)))
    return jnp.sqrt(low * high)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return (1 + jax.lax.erf(x * math.sqrt(0.5))) / 2


def _head_regions(weight: jax.Array, offset: jax.Array, covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns half widths `[levels, 3]` and radii `[levels]`, given means `[3, components]` from the estimate."""
    axis_variance = jnp.stack([covariance[axis, axis] for axis in range(3)])
    # Each component's squared distance is taken as the gamma of its mean and variance, whose cube root is near normal.
    mean = (axis_variance + offset**2).sum(axis=0)
    variance = (2 * covariance**2 + 4 * covariance * offset * offset[:, None]).sum(axis=(0, 1))
    spread = jnp.sqrt(variance) / (3 * mean)
    unit, precision = jnp.exp(jnp.log(mean) / -3), 1 / jnp.sqrt(axis_variance)

    def within_radius(radius: jax.Array) -> jax.Array:
        return (weight * _normal_cdf((radius[:, None] ** (2 / 3) * unit - 1) / spread + spread)).sum(axis=1)

    def within_width(width: jax.Array) -> jax.Array:
        above, below = (_normal_cdf((side * width[..., None] - offset) * precision) for side in (1, -1))
        return (weight * (above - below)).sum(axis=-1)

    span = jnp.sqrt(axis_variance.min()) / 2, 3 * jnp.sqrt(mean.max())
    axis_levels = jnp.broadcast_to(jnp.array(AXIS_LEVELS)[:, None], (len(AXIS_LEVELS), 3))
    return _solve(within_width, axis_levels, *span), _solve(within_radius, jnp.array(LEVELS), *span)


def _cones_deg(weight: jax.Array, cosine: jax.Array, concentration: jax.Array) -> jax.Array:
    """Integrates the exact density of the angle from an axis, given each component's cosine to that axis."""
    edges = math.pi * jnp.linspace(0, 1, _CONE_NODES + 1) ** 2
    angle = ((edges[1:] + edges[:-1]) / 2)[:, None]
    across = concentration * jnp.sqrt(jnp.maximum(1 - cosine**2, 0)) * jnp.sin(angle)
    ring = jnp.exp(_log_vmf_peak(concentration) + concentration * (cosine * jnp.cos(angle) - 1) + across)
    mass = (weight * ring * special.i0e(across)).sum(axis=1) * -jnp.diff(jnp.cos(edges))
    below = jnp.concatenate([jnp.zeros(1), jnp.cumsum(mass) / mass.sum()])
    return jnp.degrees(jnp.interp(jnp.array(LEVELS), below, edges))


def _as_gaussians(mixture: Mixture) -> Mixture:
    """A Student's t is a Gaussian with a gamma-distributed precision, so each becomes a lattice of Gaussians."""
    if mixture.degrees_of_freedom is None:
        return mixture
    half = mixture.degrees_of_freedom[:, None] / 2
    precision = tfp_distributions().Gamma(half, half).quantile(_LATTICE).reshape(-1, 3)
    many = jax.tree.map(lambda a: jnp.repeat(a, len(_LATTICE), axis=0), mixture.replace(degrees_of_freedom=None))
    return many.replace(weight=many.weight / len(_LATTICE), covariance_mm2=many.covariance_mm2 / precision[..., None])


def summarise(mixture: Mixture) -> Summary:
    """Returns the estimates of least expected distance, and the regions about them that hold each of `LEVELS`."""
    arrays = jax.tree.leaves(_as_gaussians(mixture))
    weight, means, covariance, directions, concentration = (jnp.moveaxis(array, 0, -1) for array in arrays)
    median = functools.partial(_geometric_median, weight)
    head_mm = median(means, jnp.trace(covariance), lambda point: point)
    (sigma_mm, half_width95_mm), (radius68_mm, radius95_mm) = _head_regions(
        weight, means - head_mm[:, None], covariance
    )
    mean_length = jnp.where(concentration < 0.1, concentration / 3, 1 / jnp.tanh(concentration) - 1 / concentration)
    direction = median(directions * mean_length, 1 - mean_length**2, lambda v: v / jnp.sqrt((v**2).sum() + 1e-30))
    cone68_deg, cone95_deg = _cones_deg(weight, (directions * direction[:, None]).sum(axis=0), concentration)
    return Summary(head_mm, sigma_mm, half_width95_mm, radius68_mm, radius95_mm, direction, cone68_deg, cone95_deg)
