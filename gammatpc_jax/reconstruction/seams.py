"""What encoders and heads must offer, and what passes between them. Lengths are in voxels from a cluster's origin."""

import math
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gammatpc_jax.detector import Detector
from gammatpc_jax.events import Mixture, Voxels
from gammatpc_jax.reconstruction.clusters import Clusters

NO_SIGNAL_CHANCE = 0.05  # An event is flagged if it is this likely to be lost.


class Views(NamedTuple):
    """What a network sees: one or more views of each event, each in a frame of its own. Arrays are `[events, ...]`."""

    content: Any  # The encoder's own pytree.
    anchor: jax.Array  # `[views, 3]`, the frame's origin.
    rotation: jax.Array  # `[views, 3, 3]`, a signed permutation from the detector's axes to the view's.
    centroid: jax.Array  # `[3]`, of the cluster.
    charge_e: jax.Array  # `[]`
    blur_variance: jax.Array  # `[3]`, what diffusion and the voxels' size add to a point.


class Labels(NamedTuple):
    """The truth; arrays are `[events, ...]`."""

    head: jax.Array
    direction: jax.Array
    log_energy_per_charge: jax.Array  # The true energy over what the cluster's charge would suggest.


class Prediction(NamedTuple):
    mixture: Mixture  # Its last component is the wide one of `with_lost_component`.
    lost: jax.Array  # The chance that the cluster is not the track at all.
    log_energy_per_charge: jax.Array
    aleatoric_variance: jax.Array | None = None  # `[events, 3]`, from a method that tells these two apart.
    epistemic_variance: jax.Array | None = None


class Encoder(Protocol):
    """A Flax module. Dropout is on when it has a "dropout" key, and it is training when "batch_stats" is mutable."""

    @property
    def events_per_call(self) -> int:
        """How many events to predict at once."""

    def look(
        self, voxels: Voxels, clusters: Clusters, blur_variance: np.ndarray, detector: Detector
    ) -> tuple[Views, np.ndarray]:
        """Returns all events' views in any order, as NumPy arrays, and the row in which each event's stand."""

    def trim(self, views: Views) -> Views:
        """Returns a batch of those rows without the padding that only other rows need."""

    def __call__(self, views: Views) -> jax.Array:
        """Returns features `[events, views, width]`."""


class Head(Protocol):
    """A Flax module."""

    def loss(self, features: jax.Array, views: Views, labels: Labels) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns each event's loss, and named parts of it for the history."""

    def predict(self, features: jax.Array, views: Views) -> Prediction:
        """Returns each event's distribution."""

    def pool(self, predictions: Prediction) -> Prediction:
        """Joins the predictions of ensemble members or dropout passes, which are the first axis."""


def turn(rotation: jax.Array, vectors: jax.Array) -> jax.Array:
    """Applies `[..., 3, 3]` to `[..., 3]` in full float32, which a matrix unit would not keep."""
    return (rotation * vectors[..., None, :]).sum(axis=-1)


def drop(module: nn.Module, values: jax.Array, rate: float) -> jax.Array:
    """Applies dropout to `[events, ...]`. Outside training all events share a mask, so none depends on its place."""
    shared = () if module.is_mutable_collection("batch_stats") else (0,)
    return nn.Dropout(rate, broadcast_dims=shared, deterministic=not module.has_rng("dropout"))(values)


def lost_width_voxels(detector: Detector) -> float:
    """Two points anywhere in the noise window differ by this much on each axis."""
    return max(detector.noise_window_voxels, 30) / math.sqrt(6)


def with_lost_component(mixture: Mixture, weight: jax.Array, centre: jax.Array, width_voxels: float) -> Mixture:
    """Appends a wide component, with no direction, that says "not here at all"."""
    tails = None if mixture.degrees_of_freedom is None else jnp.array(1e3)
    lost = Mixture(weight, centre, jnp.eye(3) * width_voxels**2, jnp.eye(3)[2], jnp.array(1e-3), tails)

    def append(found: jax.Array, last: jax.Array) -> jax.Array:
        return jnp.concatenate([found, jnp.broadcast_to(last, found[:, 0].shape)[:, None]], axis=1)

    return jax.tree.map(append, mixture, lost)


def pool_as_mixture(predictions: Prediction) -> Prediction:
    """Returns the even mixture of the members' distributions."""
    members = len(predictions.lost)
    weighted = predictions.mixture.replace(weight=predictions.mixture.weight / members)
    mixture = jax.tree.map(lambda array: jnp.concatenate(list(array), axis=1), weighted)
    pooled = jax.tree.map(lambda array: array.mean(axis=0), predictions)._replace(mixture=mixture)
    if pooled.epistemic_variance is None:
        return pooled
    disagreement = predictions.mixture.mean_mm[:, :, 0].var(axis=0)
    return pooled._replace(epistemic_variance=pooled.epistemic_variance + disagreement)
