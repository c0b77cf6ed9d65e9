"""The default head: a joint mixture for the head and the direction, which can say "this end or that one"."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from gammatpc_jax.events import Mixture
from gammatpc_jax.reconstruction import distributions, seams
from gammatpc_jax.reconstruction.seams import Labels, Prediction, Views, turn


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

        voted = Mixture(
            jnp.exp(votes.log_weight),
            turn(back, votes.mean) + views.anchor[:, :, None],
            turn(factor[..., None, :, :], factor),
            turn(back, votes.pull) / (jnp.linalg.norm(votes.pull, axis=-1, keepdims=True) + 1e-20),
            concentration,
        )
        voted, lost = jax.tree.map(lambda a: a.reshape(events, -1, *a.shape[3:]), voted), jnp.exp(votes.log_lost)
        mixture = seams.with_lost_component(voted, lost, views.centroid, self.lost_width_voxels)
        return Prediction(mixture, lost, votes.log_energy_per_charge)

    @nn.nowrap
    def pool(self, predictions: Prediction) -> Prediction:
        return seams.pool_as_mixture(predictions)
