"""The 3D CNN of Buuck et al.

Three blocks of 3x3x3 convolution, ReLU, batch normalisation and spatial dropout, the first two with 2x2x2 max pooling
after the ReLU; then global average pooling and a dense layer.
"""

import itertools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Voxels
from gammatpc_jax.reconstruction import convolutions
from gammatpc_jax.reconstruction.clusters import Clusters, grid_cells
from gammatpc_jax.reconstruction.convolutions import CELLS, SIDE, Images, sparse_images
from gammatpc_jax.reconstruction.seams import Views, drop
from trackjax import ragged

CHANNELS = (32, 64, 128)
DENSE_WIDTH = 128
NORMALISATION_EPSILON = 1e-3  # As in Keras.


class _Block(nn.Module):
    """The weights of one convolution, with the normalisation and spatial dropout that follow it."""

    inputs: int
    outputs: int
    dropout: float

    def setup(self) -> None:
        self.kernel = self.param("kernel", nn.initializers.glorot_uniform(), (3, 3, 3, self.inputs, self.outputs))
        self.bias = self.param("bias", nn.initializers.zeros, (self.outputs,))
        self.scale = self.param("scale", nn.initializers.ones, (self.outputs,))
        self.shift = self.param("shift", nn.initializers.zeros, (self.outputs,))
        self.moments = self.variable("batch_stats", "moments", jnp.ones, (2, self.outputs))

    @nn.compact
    def affine(self, values: jax.Array, *, positions: int, background: Any = 0.0) -> tuple[jax.Array, jax.Array]:
        """Returns the factor and the offset, `[events, channels]`, that normalise `background + values` and drop out.

        `values` is `[events, listed, channels]`, and zero at the rest of an image's `positions`.
        """
        if self.is_mutable_collection("batch_stats"):
            mean, square = (power.sum(axis=(0, 1)) / (len(values) * positions) for power in (values, values**2))
            self.moments.value = jnp.stack([background + mean, jnp.maximum(square - mean**2, 0)])
        mean, variance = self.moments.value
        factor = self.scale * jax.lax.rsqrt(variance + NORMALISATION_EPSILON)
        kept = drop(self, jnp.ones((len(values), self.outputs)), self.dropout)
        return factor * kept, (self.shift + (background - mean) * factor) * kept


class PaperCNN(nn.Module):
    """An `Encoder` with one view: the 30^3 voxels about the middle of the track's bounding box, noise and all."""

    dropout: float = 0.0  # Of whole channels, after each block.
    dense_dropout: float = 0.0  # After the global pooling.
    events_per_call: ClassVar[int] = 32

    @nn.nowrap
    def look(
        self, voxels: Voxels, clusters: Clusters, blur_variance: np.ndarray, detector: Detector
    ) -> tuple[Views, np.ndarray]:
        cells, charge_e, filled = clusters.points[:, :3], clusters.points[:, 3:], np.diff(clusters.offsets) > 0
        middle = np.zeros((len(voxels), 3), np.int64)
        middle[filled] = (
            sum(end.reduceat(cells, clusters.offsets[:-1][filled]) for end in (np.minimum, np.maximum)) // 2
        )
        owner = ragged.owners(voxels.offsets)
        xyz = grid_cells(voxels, owner, clusters.origin_mm, detector.pitch_mm) - middle[owner] + (SIDE // 2 - 1)
        seen = ((xyz >= 0) & (xyz < SIDE)).all(axis=1) & (voxels.charge_e >= detector.threshold_e)
        # The paper does not give its scaling. The root keeps a faint head visible beside the Bragg peak.
        images = sparse_images(owner[seen], xyz[seen], np.sqrt(voxels.charge_e[seen] / 1000), events=len(voxels))
        total_e = ragged.sum_rows(clusters.offsets, charge_e) + 1e-6
        centroid = ragged.sum_rows(clusters.offsets, cells * charge_e) / total_e
        frame = middle[:, None] + 0.5, np.tile(np.eye(3), (len(voxels), 1, 1, 1))
        rest = (*frame, centroid, total_e[:, 0], blur_variance)
        views = Views._make([images, *(array.astype(np.float32) for array in rest)])
        order = np.argsort((images.cell >= 0).sum(axis=1), kind="stable")  # Neighbours then need like capacities.
        return jax.tree.map(lambda array: array[order], views), np.argsort(order)

    @nn.nowrap
    def trim(self, views: Views) -> Views:
        return views._replace(content=views.content.trimmed())

    @nn.compact
    def __call__(self, views: Views) -> jax.Array:
        images: Images = views.content
        first, second, third = (
            _Block(inputs, outputs, self.dropout, name=f"block{number}")
            for number, (inputs, outputs) in enumerate(itertools.pairwise((1, *CHANNELS)), 1)
        )
        background = nn.relu(first.bias)
        excess = nn.relu(convolutions.first_convolution(images, first.kernel) + first.bias) - background
        excess = jnp.where(images.cell[..., None] >= 0, excess, 0)
        factor, level = first.affine(excess, positions=CELLS**3, background=background)

        # Adding a constant and the ReLU both commute with max pooling.
        x = convolutions.second_convolution(images.cell, excess * factor[:, None], second.kernel)
        x = nn.relu(x + (level @ second.kernel.sum(axis=(0, 1, 2)) + second.bias)[:, None])
        factor, offset = second.affine(x, positions=6**3)

        x = convolutions.third_convolution(x * factor[:, None] + offset[:, None], third.kernel)
        x = nn.relu(x + third.bias).swapaxes(0, 1)
        factor, offset = third.affine(x, positions=4**3)
        x = drop(self, x.mean(axis=1) * factor + offset, self.dense_dropout)
        return nn.relu(nn.Dense(DENSE_WIDTH, name="dense")(x))[:, None]
