"""Fits the ranking network to steps."""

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


def train_ranker(
    config: ConfigDict, workdir: Path, *, navigator: Navigator, graph: Graph, steps: Steps, inputs: dict[str, Any]
) -> tuple[NetworkRanker, training.History]:
    """Maximises the likelihood of each step's next surface.

    `steps` must come from other tracks than `graph` did: only then do they show how often an edge is missing.
    """
    scene, on_device = navigator.scene, jax.device_put(graph)
    examples = states_of(steps, navigator.modules), navigator.modules.rows_of(steps.next_id)
    network = RankingNetwork(config.model.width, config.model.context_width)

    def batch_at(step: int) -> tuple[State, np.ndarray]:
        rows = np.random.default_rng([config.seed, step]).integers(len(steps.qop), size=config.train.batch_size)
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

    trained = training.train(config, workdir, init=init, loss=loss, batch_at=batch_at, inputs=inputs)
    return NetworkRanker(graph, trained.params), trained.history
