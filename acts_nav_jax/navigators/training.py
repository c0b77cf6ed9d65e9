"""What every ranker is trained from, and the training of ours."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax.navigators.graph import Graph, states_of
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.navigators.network import NetworkRanker, RankingNetwork, features_of
from acts_nav_jax.navigators.scene import State
from acts_nav_jax.tracks import Steps
from trackjax import training


@dataclasses.dataclass(frozen=True)
class Job:
    """One ranker's training."""

    config: ConfigDict
    workdir: Path
    navigator: Navigator  # Gives the geometry and field.
    graph: Graph
    steps: Steps  # Of whole tracks, in order.
    inputs: dict[str, Any]  # Fingerprints of all these, which a resumed run must match.

    def rows_at(self, step: int, count: int) -> np.ndarray:
        """Returns which of `count` examples make up a step's batch."""
        return np.random.default_rng([self.config.seed, step]).integers(count, size=self.config.train.batch_size)

    def fit(
        self, *, init: Callable[[jax.Array], Any], loss: training.Loss, batch_at: Callable[[int], Any]
    ) -> training.Trained:
        return training.train(self.config, self.workdir, init=init, loss=loss, batch_at=batch_at, inputs=self.inputs)


def train_parabola(job: Job) -> tuple[NetworkRanker, training.History]:
    """Maximises the likelihood of each step's next surface.

    The steps must come from other tracks than the graph did: only then do they show how often an edge is missing.
    """
    scene, modules, on_device = job.navigator.scene, job.navigator.modules, jax.device_put(job.graph)
    examples = states_of(job.steps, modules), modules.rows_of(job.steps.next_id)
    network = RankingNetwork(job.config.model.width, job.config.model.context_width)

    def batch_at(step: int) -> tuple[State, np.ndarray]:
        rows = job.rows_at(step, len(job.steps.qop))
        return jax.tree.map(lambda values: values[rows], examples)

    def init(key: jax.Array) -> Any:
        state = jax.tree.map(jnp.asarray, batch_at(0)[0])
        return network.init(key, features_of(scene, on_device, state))["params"]

    def loss(params: Any, batch: tuple[State, jax.Array], _key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        state, target = batch
        outputs: Any = network.apply({"params": params}, features_of(scene, on_device, state))
        ranking, log_unlisted = outputs
        is_target = ranking.candidates == target
        log_listed = jnp.where(is_target, ranking.log_probability, 0).sum(axis=0)
        log_truth = jnp.where(
            target < 0, ranking.log_leaves, jnp.where(is_target.any(axis=0), log_listed, log_unlisted)
        )
        return -log_truth, {"truth_over_half": (log_truth > jnp.log(0.5)).astype(jnp.float32)}

    trained = job.fit(init=init, loss=loss, batch_at=batch_at)
    return NetworkRanker(job.graph, trained.params), trained.history
