"""The sparse encoder, and what it sees of a track: a few views, each centred on one of its extremities.

Each view is turned by the one of the cube's 48 symmetries that points the rest of the track along +x, then +y. The
network then has a single orientation to learn, and its answer turns and mirrors with the event.
"""

import functools
import itertools
import operator
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Voxels, concatenate
from gammatpc_jax.reconstruction.clusters import Clusters
from gammatpc_jax.reconstruction.seams import Views, drop, turn
from trackjax import ragged

PATCH_SHAPE = (9, 7, 7)  # From three voxels behind the anchor, on every axis.
_PATCH_BEHIND = 3
_PAIRS = np.array(list(itertools.combinations_with_replacement(range(3), 2))).T
_TRIPLES = np.array(list(itertools.combinations_with_replacement(range(3), 3))).T


class Patches(NamedTuple):
    """The content of one event's views."""

    patch: jax.Array  # `[views, 441]`, the root of each nearby voxel's share of their charge.
    summary: jax.Array  # `[views, features]`, the whole track's moments in the view's frame, and the diffusion.


def _squared_distances(cells: jax.Array, point: jax.Array) -> jax.Array:
    """`[3, voxels]` and `[..., 3]` to `[..., voxels]`."""
    x, y, z = ((cells[axis] - point[..., axis, None]) ** 2 for axis in range(3))
    return x + y + z


def _local_centroid(cells: jax.Array, charge: jax.Array, points: jax.Array, variance: jax.Array | float) -> jax.Array:
    weight = charge * jnp.exp(_squared_distances(cells, points) * (-0.5 / variance))
    return (weight[:, None] * cells).sum(axis=-1) / (weight.sum(axis=-1, keepdims=True) + 1e-20)


def _extremities(cells: jax.Array, charge: jax.Array, centroid: jax.Array, count: int) -> jax.Array:
    """Picks the voxel farthest from the centroid, and then each time the one farthest from those picked."""

    def pick(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        score, nearest = state
        voxel = cells[:, jnp.argmax(jnp.where(charge > 0, score, -1))]
        nearest = jnp.minimum(nearest, _squared_distances(cells, voxel))
        # The small second term settles ties between equal distances in a way that turns with the event.
        return (nearest + 0.01 * from_centroid, nearest), voxel

    from_centroid = _squared_distances(cells, centroid)
    return jax.lax.scan(pick, (from_centroid, jnp.full_like(charge, jnp.inf)), length=count)[1]


def _rotation(inward: jax.Array) -> jax.Array:
    """Returns the signed permutation that makes `inward` positive and descending."""
    size, axes = jnp.abs(inward), jnp.arange(3)
    rank = ((size > size[:, None]) | ((size == size[:, None]) & (axes < axes[:, None]))).sum(axis=1)
    return (rank == axes[:, None]) * jnp.where(inward < 0, -1.0, 1.0)


def _patch(cells: jax.Array, charge: jax.Array, centre: jax.Array, rotation: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, y, z = (sum(row[axis] * (cells[axis] - centre[axis]) for axis in range(3)) + _PATCH_BEHIND for row in rotation)
    inside = (charge > 0) & (jnp.minimum(x, jnp.minimum(y, z)) >= 0)
    inside &= (x < PATCH_SHAPE[0]) & (y < PATCH_SHAPE[1]) & (z < PATCH_SHAPE[2])
    size, total = int(np.prod(PATCH_SHAPE)), (charge * inside).sum() + 1
    index = jnp.where(inside, (x * PATCH_SHAPE[1] + y) * PATCH_SHAPE[2] + z, size).astype(jnp.int32)
    return jnp.zeros(size).at[index].set(jnp.sqrt(charge * (size / 4 / total)), mode="drop"), total


def _turned_moment(moment: jax.Array, rotation: jax.Array, entries: np.ndarray) -> jax.Array:
    source, sign = jnp.abs(rotation).argmax(axis=1), rotation.sum(axis=1)
    return moment[tuple(source[entries])] * sign[entries].prod(axis=0)


def make_views(points: jax.Array, blur_variance: jax.Array, *, count: int) -> Views:
    """Returns the views of one cluster.

    Args:
        points: `[voxels, 4]`, as in `Clusters`; padding has no charge and changes nothing.
        blur_variance: `[3]`, what diffusion and the voxels' size add to a point, in voxels squared.
        count: the number of views.
    """
    cells, charge = points[:, :3].T, points[:, 3]
    total = charge.sum() + 1e-6
    centroid = (cells * charge).sum(axis=1) / total
    offset = cells - centroid[:, None]
    pairs = offset[:, None] * offset * (charge / total)
    second = pairs.sum(axis=-1) - jnp.diag(blur_variance)
    third = jnp.einsum("abv,cv->abc", pairs, offset, precision="highest")

    anchors = _extremities(cells, charge, centroid, count)
    for _ in range(2):  # Climbs from the noisy fringe to the track's ridge.
        anchors = _local_centroid(cells, charge, anchors, blur_variance.mean() + 0.4)
    centres = jnp.round(anchors)
    inwards = _local_centroid(cells, charge, anchors, 6.0) - centres
    crowding = jnp.exp(-_squared_distances(anchors.T, anchors)[..., None] / jnp.array([1.0, 8.0])).sum(axis=1)

    def view(anchor: jax.Array, centre: jax.Array, inward: jax.Array, crowd: jax.Array) -> tuple[jax.Array, ...]:
        rotation = _rotation(inward)
        patch, patch_e = _patch(cells, charge, centre, rotation)
        summary = [
            3 * turn(rotation, anchor - centre),
            turn(rotation, inward),
            jnp.arcsinh(turn(rotation, centroid - centre)),
            jnp.log(turn(jnp.abs(rotation), blur_variance)) + 0.7,
            jnp.log(jnp.stack([total / 1e4, patch_e / 1e4, (charge > 0).sum() / 30 + 0.01])),
            crowd - 2,
            jnp.arcsinh(_turned_moment(second, rotation, _PAIRS) / 0.05) / 2,
            jnp.arcsinh(_turned_moment(third, rotation, _TRIPLES) / 0.03) / 2,
        ]
        return patch, jnp.concatenate(summary), rotation

    patch, summary, rotation = jax.vmap(view)(anchors, centres, inwards, crowding)
    return Views(Patches(patch, summary), anchors, rotation, centroid, total, blur_variance)


@functools.partial(jax.jit, static_argnames="count")
def _batch_views(points: jax.Array, blur_variance: jax.Array, count: int) -> Views:
    return jax.vmap(functools.partial(make_views, count=count))(points, blur_variance)


class ViewEncoder(nn.Module):
    """One gated residual MLP for all views; in each block they compare notes through their mean."""

    width: int
    blocks: int
    views: int
    dropout: float = 0.0  # In each block.
    dense_dropout: float = 0.0  # Of the features.
    events_per_call: ClassVar[int] = 256

    @nn.nowrap
    def look(
        self, voxels: Voxels, clusters: Clusters, blur_variance: np.ndarray, detector: Detector
    ) -> tuple[Views, np.ndarray]:
        parts, events = [], []
        for batch in ragged.batches(clusters.offsets, rows_per_batch=2**14, smallest=32, most_items=256):
            views = _batch_views(batch.per_row(clusters.points), batch.per_item(blur_variance), self.views)
            parts.append(jax.tree.map(operator.itemgetter(slice(len(batch.items))), jax.device_get(views)))
            events.append(batch.items)
        return concatenate(parts), np.argsort(np.concatenate(events))

    @nn.nowrap
    def trim(self, views: Views) -> Views:
        return views

    @nn.compact
    def __call__(self, views: Views) -> jax.Array:
        events, count, _ = views.anchor.shape
        patch, summary = (array.reshape(events * count, -1) for array in views.content)
        x = nn.Dense(self.width)(patch) + nn.Dense(self.width, use_bias=False)(summary)
        # Sums that are linear in the charge, such as local moments, weighted by where the track lies in the patch.
        x += nn.Dense(self.width, use_bias=False)(patch**2 / 3) * nn.Dense(self.width)(summary)
        for _ in range(self.blocks):
            normed = nn.RMSNorm(use_scale=False)(x)
            shared = nn.Dense(self.width)(normed.reshape(events, count, -1).mean(axis=1))
            gate = nn.Dense(self.width, use_bias=False)(normed) + jnp.repeat(shared, count, axis=0)
            hidden = nn.silu(gate) * nn.Dense(self.width)(normed)
            hidden = drop(self, hidden.reshape(events, -1), self.dropout).reshape(x.shape)
            x += nn.Dense(self.width, use_bias=False, kernel_init=nn.initializers.zeros)(hidden)
        return drop(self, nn.RMSNorm(use_scale=False)(x).reshape(events, count, -1), self.dense_dropout)
