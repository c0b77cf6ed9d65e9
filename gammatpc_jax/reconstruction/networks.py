"""An encoder and a head as one network; ensembles and dropout passes of any; and the paper's direction network."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from gammatpc_jax.detector import Detector
from gammatpc_jax.reconstruction.axis_heads import EvidentialHead, GaussianHead, SquaredHead
from gammatpc_jax.reconstruction.cnn import PaperCNN
from gammatpc_jax.reconstruction.mixture_head import MixtureHead
from gammatpc_jax.reconstruction.seams import Encoder, Head, Labels, Prediction, Views, lost_width_voxels, turn
from gammatpc_jax.reconstruction.views import ViewEncoder
from trackjax.errors import InputError

# What `config.model.encoder` and `config.model.head` may name. Add your own; each is given `config.model`.
ENCODERS: dict[str, Callable[[ConfigDict], Encoder]] = {
    "sparse": lambda model: ViewEncoder(model.width, model.blocks, model.views, model.dropout, model.dense_dropout),
    "cnn": lambda model: PaperCNN(model.dropout, model.dense_dropout),
}
HEADS: dict[str, Callable[[ConfigDict, Detector], Head]] = {
    "mixture": lambda model, detector: MixtureHead(model.components, lost_width_voxels(detector)),
    "squared": lambda model, detector: SquaredHead(lost_width_voxels(detector)),
    "gaussian": lambda model, detector: GaussianHead(lost_width_voxels(detector)),
    "evidential": lambda model, detector: EvidentialHead(
        lost_width_voxels(detector), model.evidential_coefficient * detector.pitch_mm
    ),
}


class Network(nn.Module):
    encoder: Encoder
    head: Head

    def __call__(self, views: Views) -> Prediction:
        return self.head.predict(self.encoder(views), views)

    def loss(self, views: Views, labels: Labels) -> tuple[jax.Array, dict[str, Any]]:
        return self.head.loss(self.encoder(views), views, labels)


class DirectionNetwork(nn.Module):
    """A second encoder with three outputs, which one linear layer combines with the predicted head."""

    encoder: Encoder

    @nn.compact
    def __call__(self, views: Views, head: jax.Array) -> jax.Array:
        """Returns the expected unit vector, `[events, 3]`; the less sure, the shorter."""
        outputs = nn.Dense(3, name="outputs")(self.encoder(views))
        joined = jnp.concatenate([outputs, turn(views.rotation, head[:, None] - views.anchor)], axis=-1)
        in_views = nn.Dense(3, name="joined", kernel_init=nn.initializers.zeros)(joined)
        return turn(views.rotation.mT, in_views).mean(axis=1)

    def loss(self, views: Views, head: jax.Array, labels: Labels) -> tuple[jax.Array, dict[str, Any]]:
        return ((self(views, head) - labels.direction) ** 2).mean(axis=1), {}


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A network as it is run. Its variables are Flax's, with a first axis for `members` above 1."""

    network: Network
    members: int = 1
    passes: int = 1

    @property
    def events_per_call(self) -> int:
        return max(self.network.encoder.events_per_call // self.members, 1)

    @property
    def direction_network(self) -> DirectionNetwork:
        return DirectionNetwork(self.network.encoder)

    def locate(self, variables: Any, views: Views) -> Prediction:
        """Runs every member and pass, and pools their predictions."""

        def passes_of(variables: Any) -> Any:
            if self.passes == 1:
                return jax.tree.map(lambda array: array[None], self.network.apply(variables, views))
            run = functools.partial(self.network.apply, variables, views)
            return jax.lax.map(lambda key: run(rngs={"dropout": key}), jax.random.split(jax.random.key(0), self.passes))

        if self.members == self.passes == 1:
            return self.network.apply(variables, views)  # type: ignore[return-value]
        if self.members == 1:
            return self.network.head.pool(passes_of(variables))
        return self.network.head.pool(jax.tree.map(jnp.concatenate, jax.vmap(passes_of)(variables)))

    def __call__(self, variables: Any, views: Views) -> Prediction:
        """As `locate`, but with the direction network's answer if the variables have one under "direction"."""
        prediction = self.locate({name: tree for name, tree in variables.items() if name != "direction"}, views)
        if "direction" not in variables:
            return prediction
        expected: Any = self.direction_network.apply(variables["direction"], views, expected_head(prediction))
        length = jnp.linalg.norm(expected, axis=1) + 1e-20
        # The von Mises-Fisher with this mean (Banerjee et al., JMLR 6, 1345). A regression can overshoot a length of 1.
        sure = jnp.clip(length, 1e-3, 0.95)
        concentration, mixture = sure * (3 - sure**2) / (1 - sure**2), prediction.mixture
        found = mixture.covariance_mm2[..., 0, 0] < mixture.covariance_mm2[:, -1:, 0, 0]  # Narrower than a lost one.
        mixture = mixture.replace(
            mean_direction=jnp.where(found[..., None], (expected / length[:, None])[:, None], mixture.mean_direction),
            concentration=jnp.where(found, concentration[:, None], mixture.concentration),
        )
        return prediction._replace(mixture=mixture)


def expected_head(prediction: Prediction) -> jax.Array:
    return (prediction.mixture.weight[..., None] * prediction.mixture.mean_mm).sum(axis=1)


def make_predictor(config: ConfigDict) -> Predictor:
    """Returns what a run's settings describe."""
    model = config.model
    for kind, known in (("encoder", ENCODERS), ("head", HEADS)):
        if model[kind] not in known:
            raise InputError(f"model.{kind} is {model[kind]!r}; choose {', '.join(known)}, or register your own first")
    for name in ("views", "width", "blocks", "components", "members", "passes"):
        if model[name] < 1:
            raise InputError(f"model.{name} must be at least 1")
    if not (0 <= model.dropout < 1 and 0 <= model.dense_dropout < 1 and model.evidential_coefficient >= 0):
        raise InputError("dropout rates must be from 0 to under 1, and model.evidential_coefficient at least 0")
    if model.passes > 1 and not (model.dropout or model.dense_dropout):
        raise InputError("without model.dropout or model.dense_dropout, all of model.passes would be the same")
    network = Network(ENCODERS[model.encoder](model), HEADS[model.head](model, Detector(**config.detector)))
    return Predictor(network, model.members, model.passes)
