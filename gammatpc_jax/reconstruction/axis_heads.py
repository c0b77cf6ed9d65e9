"""The paper's heads, which treat x, y and z apart: squared error, Gaussian and evidential."""

import math
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from gammatpc_jax.events import Mixture, tfp_distributions
from gammatpc_jax.reconstruction import seams
from gammatpc_jax.reconstruction.seams import Labels, Prediction, Views, turn

_FARTHEST_HEAD_VOXELS = 15  # From the cluster, on any axis. Beyond it, the cluster is noise or a photon's deposit.
_LARGEST_OUTPUT = 1e4


class Axes(NamedTuple):
    """Independent Gaussians or, given `degrees_of_freedom`, Student's t distributions; all are `[events, 3]`."""

    scale: jax.Array
    degrees_of_freedom: jax.Array | None = None
    aleatoric_variance: jax.Array | None = None
    epistemic_variance: jax.Array | None = None


class Evidence(NamedTuple):
    """A normal-inverse-gamma prior on one coordinate's mean and variance (Amini et al., arXiv:1910.02600)."""

    nu: jax.Array
    alpha: jax.Array
    beta: jax.Array

    @classmethod
    def from_outputs(cls, outputs: jax.Array) -> "Evidence":
        """Takes any `[3, ...]`. Amini et al. have no floors, and their loss is NaN once a softplus underflows."""
        nu, alpha, beta = nn.softplus(jnp.minimum(outputs, _LARGEST_OUTPUT)) + 1e-4
        return cls(nu, 1 + alpha, beta)

    def axes(self) -> Axes:
        """Returns the Student's t that the prior predicts, and the two parts of its variance."""
        aleatoric = self.beta / (self.alpha - 1)
        return Axes(
            jnp.sqrt(self.beta * (1 + 1 / self.nu) / self.alpha), 2 * self.alpha, aleatoric, aleatoric / self.nu
        )


def bounded_scale(output: jax.Array) -> jax.Array:
    """Returns about exp(output), levelling off at e^-8 and e^8."""
    return jnp.exp(8 * jnp.tanh(output / 8))


def gaussian_nll(residual: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns the negative log-likelihood of each element."""
    return -tfp_distributions().Normal(0.0, scale).log_prob(residual)


def evidential_loss(residual: jax.Array, evidence: Evidence, *, coefficient: float) -> jax.Array:
    """Returns each element's negative log-likelihood, plus the penalty on evidence for a wrong answer."""
    scale, degrees_of_freedom, *_ = evidence.axes()
    nll = -tfp_distributions().StudentT(degrees_of_freedom, 0.0, scale).log_prob(residual)
    return nll + coefficient * jnp.abs(residual) * (2 * evidence.nu + evidence.alpha)


class AxisHead(nn.Module):
    """A `Head` with one linear layer. A method subclasses it and says what the outputs beside the mean are for.

    These methods know no direction. The energy, and whether the event is lost in the noise, come from a small network
    on the side that sees only the cluster's charge and blur.
    """

    lost_width_voxels: float
    extra_outputs: ClassVar[int]  # For each axis.

    def axes(self, extras: jax.Array) -> Axes:
        """Returns the distribution about the mean, given `[extra_outputs, events, 3]`."""
        raise NotImplementedError

    def axis_loss(self, residual: jax.Array, extras: jax.Array) -> jax.Array:
        """Returns `[events, 3]`."""
        raise NotImplementedError

    def _extras(self, outputs: jax.Array) -> jax.Array:
        return outputs

    @nn.compact
    def _outputs(self, features: jax.Array, views: Views) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Returns the mean, the extras, the logit of being lost and the energy's logarithm per charge."""
        events, count, width = features.shape
        size = 3 * (1 + self.extra_outputs) + (count > 1)  # Several views are weighted by one more output.
        readout = self.param("readout", nn.initializers.normal(0.2 / math.sqrt(width)), (width, size))
        raw = features @ readout + self.param("bias", nn.initializers.zeros, (size,))
        weight, back = nn.softmax(raw[..., -1:], axis=1), views.rotation.mT
        per_axis = jnp.moveaxis(raw[..., : size // 3 * 3].reshape(events, count, -1, 3), 2, 0)
        mean = (weight * (turn(back, per_axis[0]) + views.anchor)).sum(axis=1)
        extras = self._extras((weight * turn(jnp.abs(back), per_axis[1:])).sum(axis=2))

        gauges = jnp.log(jnp.stack([views.charge_e / 1e3 + 0.01, views.blur_variance.mean(axis=1)], axis=1))
        lost, log_energy = nn.Dense(2, name="gauges")(jnp.tanh(nn.Dense(16, name="side")(gauges))).T
        return mean, extras, 2 * lost - 5, log_energy / 4

    def loss(self, features: jax.Array, views: Views, labels: Labels) -> tuple[jax.Array, dict[str, jax.Array]]:
        mean, extras, lost_logit, log_energy = self._outputs(features, views)
        found = (jnp.abs(labels.head - views.centroid) <= _FARTHEST_HEAD_VOXELS).all(axis=1)
        residual = jnp.where(found[:, None], labels.head - mean, 0)
        head_loss = found * self.axis_loss(residual, extras).mean(axis=1)
        energy_error = jnp.abs(log_energy - labels.log_energy_per_charge)
        parts = {"head_error_voxels": jnp.sqrt((residual**2).sum(axis=1)), "energy_error": energy_error}
        return head_loss + energy_error + optax.sigmoid_binary_cross_entropy(lost_logit, 1.0 - found), parts

    def predict(self, features: jax.Array, views: Views) -> Prediction:
        mean, extras, lost_logit, log_energy = self._outputs(features, views)
        axes, lost = self.axes(extras), nn.sigmoid(lost_logit)
        mixture = self._mixture(mean, axes, lost, views.centroid)
        return Prediction(mixture, lost, log_energy, axes.aleatoric_variance, axes.epistemic_variance)

    @nn.nowrap
    def _mixture(self, mean: jax.Array, axes: Axes, lost: jax.Array, centroid: jax.Array) -> Mixture:
        lost = jnp.where(lost > seams.NO_SIGNAL_CHANCE, lost, 0)  # Any other event gets the method's answer alone.
        covariance, nowhere = axes.scale[..., None] ** 2 * jnp.eye(3), jnp.zeros_like(mean).at[:, 2].set(1)
        one = Mixture(1 - lost, mean, covariance, nowhere, jnp.full_like(lost, 1e-3), axes.degrees_of_freedom)
        one = jax.tree.map(lambda array: array[:, None], one)
        return seams.with_lost_component(one, lost, centroid, self.lost_width_voxels)

    @nn.nowrap
    def pool(self, predictions: Prediction) -> Prediction:
        return seams.pool_as_mixture(predictions)


class SquaredHead(AxisHead):
    """A point estimate. Alone it gives every event one width; members or passes give their spread, as in the paper."""

    extra_outputs: ClassVar[int] = 0

    def _extras(self, outputs: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.param("log_scale", nn.initializers.zeros, ()), (1, *outputs.shape[1:]))

    def axes(self, extras: jax.Array) -> Axes:
        return Axes(bounded_scale(4 * extras[0]))  # The factor lets one number keep up with a falling error.

    def axis_loss(self, residual: jax.Array, extras: jax.Array) -> jax.Array:
        fit = gaussian_nll(jax.lax.stop_gradient(residual), self.axes(extras).scale)
        return residual**2 + (fit - jax.lax.stop_gradient(fit))  # Fits the width, and adds nothing to the loss.

    @nn.nowrap
    def pool(self, predictions: Prediction) -> Prediction:
        pooled = jax.tree.map(lambda array: array.mean(axis=0), predictions)
        means, centroid = predictions.mixture.mean_mm[:, :, 0], pooled.mixture.mean_mm[:, -1]
        spread = Axes(jnp.sqrt(means.var(axis=0, ddof=1) + 1e-6))
        return pooled._replace(mixture=self._mixture(means.mean(axis=0), spread, pooled.lost, centroid))


class GaussianHead(AxisHead):
    """The probabilistic network: a mean and a width on each axis."""

    extra_outputs: ClassVar[int] = 1

    def axes(self, extras: jax.Array) -> Axes:
        return Axes(bounded_scale(extras[0]))

    def axis_loss(self, residual: jax.Array, extras: jax.Array) -> jax.Array:
        return gaussian_nll(residual, self.axes(extras).scale)


class EvidentialHead(AxisHead):
    """Evidential regression."""

    coefficient_per_voxel: float  # Of the regulariser.
    extra_outputs: ClassVar[int] = 3

    def axes(self, extras: jax.Array) -> Axes:
        return Evidence.from_outputs(extras).axes()

    def axis_loss(self, residual: jax.Array, extras: jax.Array) -> jax.Array:
        return evidential_loss(residual, Evidence.from_outputs(extras), coefficient=self.coefficient_per_voxel)
