"""From steps to a trained ranker of whichever kind the config names."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax.navigators import paper_training
from acts_nav_jax.navigators.graph import Graph, build_graph
from acts_nav_jax.navigators.guided import GraphRanker, Ranker
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.navigators.training import Job, train_parabola
from acts_nav_jax.tracks import Steps
from trackjax import training, workdirs
from trackjax.errors import InputError

TRAINERS: dict[str, Callable[[Job], tuple[Ranker, training.History]]] = {
    "parabola": train_parabola,
    "graph": lambda job: (GraphRanker(job.graph), []),
    "target": paper_training.train_target,
    "score": paper_training.train_score,
    "recurrent": paper_training.train_recurrent,
}


def check_model(config: ConfigDict) -> None:
    model = config.model
    sizes = [model.slots, model.width, model.context_width, model.units, model.negatives, config.embedding.size]
    if len(model.vertex_split) != 3 or any(size is not None and size < 1 for size in (*sizes, *model.vertex_split)):
        raise InputError("model.vertex_split is three numbers, and every size under `model` must be at least 1")
    if model.layers is not None and model.layers < (least := 2 if model.kind == "recurrent" else 1):
        raise InputError(f"model.layers must be at least {least}")
    if model.embedding not in (None, "centres", "pretrained"):
        raise InputError(f"model.embedding is {model.embedding!r}; choose centres or pretrained")


def knows_leaving(config: ConfigDict) -> bool:
    """Returns whether the ranker also learns where tracks end and edges are missing. The paper's learn neither."""
    return config.model.kind == "parabola"


def _learnt_from(config: ConfigDict, steps: Steps) -> Steps:
    return steps if knows_leaving(config) else steps.take(steps.next_id != 0)


def share_out(config: ConfigDict, steps: Steps) -> tuple[Steps, Steps]:
    """Returns the steps for the graph and those for the network: all for both, or whole tracks for one each."""
    if not knows_leaving(config):
        return steps, steps
    tracks = steps.track.max(initial=0) + 1
    for_network = np.random.default_rng(config.seed).permutation(tracks) < config.data.network_fraction * tracks
    if for_network.all() or not for_network.any():
        raise InputError("training needs two tracks or more, and a data.network_fraction between 0 and 1")
    return steps.take(~for_network[steps.track]), steps.take(for_network[steps.track])


def graph_of(config: ConfigDict, navigator: Navigator, batches: Iterable[Steps]) -> Graph:
    return build_graph(
        (_learnt_from(config, steps) for steps in batches),
        navigator.modules,
        axis=navigator.scene.axis,
        slots=config.model.slots,
        vertex_split=config.model.vertex_split,
    )


def train_ranker(
    config: ConfigDict,
    workdir: Path,
    navigator: Navigator,
    *,
    graph_batches: Iterable[Steps],
    steps: Steps,
    inputs: dict[str, Any],
) -> tuple[Ranker, training.History]:
    with workdirs.claim(workdir, config, inputs):  # Refuses a used folder now, not after the graph's simulation.
        graph = graph_of(config, navigator, graph_batches)
    return TRAINERS[config.model.kind](Job(config, workdir, navigator, graph, _learnt_from(config, steps), inputs))
