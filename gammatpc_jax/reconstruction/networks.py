"""The network: an encoder turns views into features, and a head turns those into a loss and a distribution."""

import math
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from gammatpc_jax.events import Mixture
from gammatpc_jax.reconstruction import distributions
from gammatpc_jax.reconstruction.views import Views, turn


class Labels(NamedTuple):
    """The truth in a cluster's own terms; arrays are `[events, ...]`."""

    head: jax.Array  # In voxels from the cluster's origin.
    direction: jax.Array
    log_energy_per_charge: jax.Array  # The true energy over what the cluster's charge would suggest.


class Prediction(NamedTuple):
    mixture: Mixture  # With lengths in voxels from the cluster's origin.
    lost: jax.Array  # The chance that the cluster is not the track at all.
    log_energy_per_charge: jax.Array


class Encoder(Protocol):
    def __call__(self, views: Views) -> jax.Array:
        """Returns features `[events, views, width]`."""


class Head(Protocol):
    def loss(self, features: jax.Array, views: Views, labels: Labels) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns each event's loss, and named parts of it for the history."""

    def predict(self, features: jax.Array, views: Views) -> Prediction:
        """Returns each event's distribution."""


class ViewEncoder(nn.Module):
    """One gated residual MLP for all views; in each block they compare notes through their mean."""

    width: int
    blocks: int

    @nn.compact
    def __call__(self, views: Views) -> jax.Array:
        events, count, _ = views.patch.shape
        patch, summary = (array.reshape(events * count, -1) for array in (views.patch, views.summary))
        x = nn.Dense(self.width)(patch) + nn.Dense(self.width, use_bias=False)(summary)
        # Sums that are linear in the charge, such as local moments, weighted by where the track lies in the patch.
        x += nn.Dense(self.width, use_bias=False)(patch**2 / 3) * nn.Dense(self.width)(summary)
        for _ in range(self.blocks):
            normed = nn.RMSNorm(use_scale=False)(x)
            shared = nn.Dense(self.width)(normed.reshape(events, count, -1).mean(axis=1))
            gate = nn.Dense(self.width, use_bias=False)(normed) + jnp.repeat(shared, count, axis=0)
            hidden = nn.silu(gate) * nn.Dense(self.width)(normed)
            x += nn.Dense(self.width, use_bias=False, kernel_init=nn.initializers.zeros)(hidden)
        return nn.RMSNorm(use_scale=False)(x).reshape(events, count, -1)


class _Votes(NamedTuple):
    """Each view's components in its own frame, `[events, views, components, ...]`, and the event's own outputs."""

    log_weight: jax.Array
    mean: jax.Array  # From the view's anchor.
    log_scale: jax.Array
    shear: jax.Array
    pull: jax.Array
    log_lost: jax.Array
    log_energy_per_charge: jax.Array


class MixtureHead(nn.Module):
    """Each view votes for a few heads, each with its direction. One more, wide, component says "not here at all"."""

    components: int  # For each view.
    lost_width_voxels: float

    @nn.compact
    def _votes(self, features: jax.Array, views: Views) -> _Votes:
        events, count, width = features.shape
        # Not named `kernel`: an output layer trains better with Adam than with Muon.
        readout = self.param(
            "readout", nn.initializers.normal(0.2 / math.sqrt(width)), (width, 14 * self.components + 2)
        )
        raw = features.reshape(-1, width) @ readout + self.param("bias", nn.initializers.zeros, (readout.shape[1],))
        lost, log_energy = raw[:, -2:].reshape(events, count, 2).mean(axis=1).T
        raw = raw[:, :-2].reshape(events, count, self.components, 14)
        logit, to_centroid, mean, log_scale, shear, pull = jnp.split(raw, [1, 2, 5, 8, 11], axis=-1)
        log_weight = jax.nn.log_softmax(jnp.column_stack([logit.reshape(events, -1), 2 * lost - 2]))
        centroid = turn(views.rotation, views.centroid[:, None] - views.anchor)[:, :, None]
        return _Votes(
            log_weight=log_weight[:, :-1].reshape(events, count, -1),
            mean=mean / 2 + jax.nn.sigmoid(2 * to_centroid - 1) * centroid,
            log_scale=4 * jnp.tanh(log_scale / 4) - 0.5,
            shear=shear / 2,
            pull=pull * jnp.sqrt(1 + (pull**2).sum(axis=-1, keepdims=True)),
            log_lost=log_weight[:, -1],
            log_energy_per_charge=log_energy / 4,
        )

    def loss(self, features: jax.Array, views: Views, labels: Labels) -> tuple[jax.Array, dict[str, jax.Array]]:
        votes = self._votes(features, views)
        head = turn(views.rotation, labels.head[:, None] - views.anchor)[:, :, None]
        at_head = votes.log_weight + distributions.gaussian_log_density(head - votes.mean, votes.log_scale, votes.shear)
        along = distributions.vmf_log_density(turn(views.rotation, labels.direction[:, None])[:, :, None], votes.pull)
        wide = jnp.full(3, math.log(self.lost_width_voxels)), jnp.zeros(3)
        # The floor keeps a photon's deposit, taken for the track half a metre away, from swamping the mean loss.
        lost = votes.log_lost + jnp.maximum(
            distributions.gaussian_log_density(labels.head - views.centroid, *wide), -20
        )
        head_nll = -jnp.logaddexp(jax.nn.logsumexp(at_head, axis=(1, 2)), lost)
        joint_nll = -jnp.logaddexp(jax.nn.logsumexp(at_head + along, axis=(1, 2)), lost - math.log(4 * math.pi))
        energy_error = jnp.abs(votes.log_energy_per_charge - labels.log_energy_per_charge)
        parts = {"head_nll": head_nll, "direction_nll": joint_nll - head_nll, "energy_error": energy_error}
        return joint_nll + energy_error, parts

    def predict(self, features: jax.Array, views: Views) -> Prediction:
        votes, events = self._votes(features, views), len(features)
        back = views.rotation.mT[:, :, None]
        factor = turn(back[..., None, :, :], distributions.gaussian_factor(votes.log_scale, votes.shear).mT).mT
        concentration = distributions.concentration_of(votes.pull)

        def with_lost(voted: jax.Array, lost: jax.Array) -> jax.Array:
            voted = voted.reshape(events, -1, *voted.shape[3:])
            return jnp.concatenate([voted, jnp.broadcast_to(lost, (events, *voted.shape[2:]))[:, None]], axis=1)

        mixture = (
            jnp.exp(with_lost(votes.log_weight, votes.log_lost)),
            with_lost(turn(back, votes.mean) + views.anchor[:, :, None], views.centroid),
            with_lost(turn(factor[..., None, :, :], factor), jnp.eye(3) * self.lost_width_voxels**2),
            with_lost(turn(back, votes.pull) / jnp.linalg.norm(votes.pull, axis=-1, keepdims=True), jnp.eye(3)[2]),
            with_lost(concentration, jnp.array(1e-3)),
        )
        return Prediction(Mixture(*mixture), jnp.exp(votes.log_lost), votes.log_energy_per_charge)  # type: ignore[arg-type]


class Network(nn.Module):
    encoder: Encoder
    head: Head

    def __call__(self, views: Views) -> Prediction:
        return self.head.predict(self.encoder(views), views)

    def loss(self, views: Views, labels: Labels) -> tuple[jax.Array, dict[str, Any]]:
        return self.head.loss(self.encoder(views), views, labels)


def make_network(config: ConfigDict) -> Network:
    """Returns the network that a run's settings describe."""
    # Two points anywhere in the noise window differ by this much on each axis.
    lost_width_voxels = max(config.detector.noise_window_voxels, 30) / math.sqrt(6)
    return Network(
        ViewEncoder(config.model.width, config.model.blocks), MixtureHead(config.model.components, lost_width_voxels)
    )
