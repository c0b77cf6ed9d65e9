"""The three 3x3x3 convolutions of the paper's CNN, as matrix products that skip the empty parts of an image.

After the first convolution and its pooling, every cell that no voxel reaches holds one and the same constant. So the
first two run on the one cell in ten that differs from it. Kernels are `[3, 3, 3, inputs, outputs]`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from trackjax import ragged
from trackjax.fusion import once

SIDE = 30
CELLS = 14  # A side, after the first pooling. Cell `i` sees voxels `2 i` to `2 i + 3`.
_CORNERS = np.array(list(itertools.product(range(2), repeat=3)))
_TAPS = np.array(list(itertools.product(range(3), repeat=3)))


class Images(NamedTuple):
    """Sparse images; arrays are `[events, capacity]`, and indices are flat."""

    voxel: jax.Array  # -1 as padding.
    value: jax.Array
    cell: jax.Array  # The cells that any voxel reaches; -1 as padding.

    def trimmed(self) -> "Images":
        """Drops padding from the lists of cells, which decide the cost."""
        return self._replace(cell=self.cell[..., : _capacity(int((self.cell >= 0).sum(axis=-1).max()))])


def _padded(event: np.ndarray, values: np.ndarray, events: int, fill: int) -> np.ndarray:
    counts = np.bincount(event, minlength=events)
    padded = np.full((events, _capacity(counts.max())), fill, values.dtype)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = values
    return padded


def _capacity(count: int) -> int:
    return int(ragged.round_up(count, smallest=256, steps_per_doubling=4))


def sparse_images(event: np.ndarray, xyz: np.ndarray, value: np.ndarray, *, events: int) -> Images:
    """Returns the images that hold `value` at the voxels `xyz`, `[voxels, 3]`; `event` must not fall."""
    reached = np.zeros((events, *(CELLS + 2,) * 3), bool)
    for corner in _CORNERS:
        reached[(event, *(xyz // 2 + corner).T)] = True
    owner, cell = np.nonzero(reached[:, 1:-1, 1:-1, 1:-1].reshape(events, -1))
    return Images._make(
        (
            _padded(event, np.ravel_multi_index(tuple(xyz.T), (SIDE,) * 3).astype(np.int16), events, -1),
            _padded(event, value.astype(np.float32), events, 0),
            _padded(owner, cell.astype(np.int16), events, -1),
        )
    )


def _each_image(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    def in_turn(*batch: jax.Array) -> jax.Array:  # A CPU's cache holds the work of one image.
        return jax.lax.map(lambda one: function(*one), batch)

    return jax.lax.platform_dependent(*arrays, cpu=in_turn, default=jax.vmap(function))


def _cell_xyz(cell: jax.Array) -> jax.Array:
    return jnp.stack(jnp.unravel_index(jnp.maximum(cell, 0).astype(jnp.int32), (CELLS,) * 3), axis=-1)


def _max_pool(values: jax.Array) -> jax.Array:
    """Returns the maximum of `[8, positions, channels]`, keeping a byte of each for the gradient, not eight floats."""
    corners = np.arange(len(values), dtype=np.int8)[:, None, None]
    winner = jnp.where(values == values.max(axis=0), corners, len(values)).min(axis=0)
    return jax.checkpoint(lambda values, winner: jnp.where(winner == corners, values, 0).sum(axis=0))(values, winner)


def first_convolution(images: Images, kernel: jax.Array) -> jax.Array:
    """Returns the pooled convolution at each image's listed cells, `[events, cells, channels]`."""
    shifted = [jnp.pad(kernel[..., 0, :], [*((shift, 1 - shift) for shift in corner), (0, 0)]) for corner in _CORNERS]
    matrices = jnp.stack(shifted).reshape(len(_CORNERS), 4**3, -1)

    def convolve(voxel: jax.Array, value: jax.Array, cell: jax.Array) -> jax.Array:
        image = jnp.zeros(SIDE**3).at[voxel].set(value, mode="drop", wrap_negative_indices=False).reshape((SIDE,) * 3)
        patches = once(jax.vmap(lambda xyz: jax.lax.dynamic_slice(image, 2 * xyz, (4, 4, 4)))(_cell_xyz(cell)))
        return _max_pool(patches.reshape(-1, 4**3) @ matrices)

    return _each_image(convolve, *images)


def second_convolution(cell: jax.Array, excess: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the pooled convolution, `[events, 6^3, channels]`, of `excess` at the listed cells and zero elsewhere."""
    inputs, outputs = kernel.shape[-2:]
    matrix = jnp.moveaxis(kernel, 3, 0).reshape(inputs, -1)
    # The row of the sum that each tap of each cell adds to: by corner of the pooling, with a spare row for the rim.
    target = np.indices((CELLS,) * 3).reshape(3, -1).T[:, None] - _TAPS
    rows = (target % 2) @ [4, 2, 1] * (6**3 + 1) + (target // 2) @ [36, 6, 1]
    rows = jnp.asarray(np.where(((target >= 0) & (target < 12)).all(axis=-1), rows, 6**3), jnp.int32)

    def convolve(cell: jax.Array, excess: jax.Array) -> jax.Array:
        places, terms = rows.take(cell, axis=0, mode="clip").ravel(), once((excess @ matrix).reshape(-1, outputs))
        sums = jnp.zeros((len(_CORNERS) * (6**3 + 1), outputs)).at[places].add(terms, mode="promise_in_bounds")
        return _max_pool(sums.reshape(len(_CORNERS), -1, outputs))[:-1]

    return _each_image(convolve, cell, excess)


def _evaluation(terms: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial in three variables, of so many terms in each, at 6^3 points."""
    angle, power = np.arange(6)[:, None] * np.pi / 6, np.arange(terms)  # Points on a circle round off least.
    one_axis = np.sin(angle) ** power * np.cos(angle) ** power[::-1]
    return np.kron(np.kron(one_axis, one_axis), one_axis)


def third_convolution(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Takes `[events, 6^3, channels]` to `[4^3, events, channels]`.

    By Toom and Cook's rule, the convolution is a product at 216 points, where the direct sum has 1,728 terms.
    """
    product = functools.partial(jnp.einsum, precision="highest")
    at_points = product("pv,evc->pec", np.linalg.inv(_evaluation(6)).T, images)
    kernel_at_points = product("pt,tco->pco", _evaluation(3), kernel.reshape(len(_TAPS), *kernel.shape[-2:]))
    return product("pv,peo->veo", _evaluation(4), product("pec,pco->peo", at_points, kernel_at_points))
