"""The readout of one box of voxels, whose lowest corner is the origin, as pure kernels.

Each cloud's Gaussian is integrated exactly over the voxels, axis by axis, so no electron is drawn one at a time.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gammatpc_jax.response.drift import Clouds


class _Shares(NamedTuple):
    """The chance that an electron of each cloud lands in a given slice (x) and row (y, z)."""

    x: jax.Array  # `[x, deposits]`
    yz: jax.Array  # `[y * z, deposits]`

    def spread(self, amounts: jax.Array) -> jax.Array:
        """`[deposits]` to `[x, y * z]`."""
        return jnp.einsum("xd,rd->xr", amounts * self.x, self.yz, precision="highest")

    def average(self, image: jax.Array) -> jax.Array:
        """`[x, y * z]` to `[deposits]`: the transpose of `spread`."""
        return (jnp.dot(image, self.yz, precision="highest") * self.x).sum(axis=0)


def _shares(clouds: Clouds, shape: tuple[int, ...]) -> _Shares:
    edges = jnp.arange(max(shape) + 1)[:, None] - clouds.centre_voxels.T[:, None]
    below = jax.lax.erf(edges * (math.sqrt(0.5) / clouds.width_voxels.T[:, None]))
    x, y, z = (jnp.maximum(below[axis, 1 : n + 1] - below[axis, :n], 0) / 2 for axis, n in enumerate(shape))
    return _Shares(x, (y[:, None] * z).reshape(len(y) * len(z), -1))


def expected_charge(clouds: Clouds, *, shape: tuple[int, int, int]) -> jax.Array:
    """Returns the mean electrons in each voxel."""
    return _shares(clouds, shape).spread(clouds.electrons).reshape(shape)


def measured_charge(clouds: Clouds, noise_e: float, normals: jax.Array) -> jax.Array:
    """Returns the charge with counting and electronic noise, given a standard normal for each voxel.

    A voxel's count is not Poisson, because a cloud holds a nearly fixed number of electrons: one more here is one
    fewer next door. So noise is drawn as if it were, and then the part that each cloud cannot have supplied is taken
    back from the voxels that it feeds. The total's variance is then exact, and a voxel's is right to a few per cent.
    """
    shares = _shares(clouds, normals.shape)
    mean = shares.spread(clouds.electrons)
    width = jnp.sqrt(mean + noise_e**2 + 1e-12)
    draws = normals.reshape(mean.shape)
    excess = clouds.electrons * shares.average(draws / width)
    return (mean + width * draws - shares.spread((1 - jnp.sqrt(clouds.variance_ratio)) * excess)).reshape(normals.shape)
