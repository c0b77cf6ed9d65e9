"""Fits the paper's two networks, and the recurrent one, to steps that end on a surface."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from acts_nav_jax.navigators import embeddings
from acts_nav_jax.navigators.graph import Graph, nodes_of
from acts_nav_jax.navigators.paper import Embedding, Perceptron, ScoreRanker, TargetRanker
from acts_nav_jax.navigators.recurrent import RecurrentNetwork, RecurrentRanker
from acts_nav_jax.navigators.training import Job
from trackjax import training

WINDOW_STEPS = 32  # The recurrent network learns from runs of this many steps, each from a vertex on.
Losses = tuple[jax.Array, dict[str, jax.Array]]


class Examples(NamedTuple):
    node: Any
    track: Any  # `[..., 4]`, the direction and q/p.
    target: Any

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(values.take(rows, axis=0, mode="wrap") for values in self))


def _prepare(job: Job) -> tuple[Examples, Embedding]:
    steps, modules = job.steps, job.navigator.modules
    nodes, targets = nodes_of(job.graph, job.navigator.scene, steps, modules), modules.rows_of(steps.next_id)
    if job.config.model.embedding == "centres":
        points = embeddings.centres_mm(job.graph, modules, nodes, steps.position_mm)
    else:
        points = embeddings.pretrain(job.config, job.workdir / "embedding", job.graph)
    track = np.column_stack([steps.direction, steps.qop]).astype(np.float32)
    return Examples(nodes, track, targets), jax.device_put(embeddings.scaled(points, nodes, targets))


def _perceptron(job: Job, outputs: int) -> Perceptron:
    model = job.config.model
    return Perceptron(model.layers, model.units, outputs, model.bfloat16)


def train_target(job: Job) -> tuple[TargetRanker, training.History]:
    """Minimises the squared distance from the next surface's point."""
    examples, embedding = _prepare(job)
    size = embedding.points.shape[1]
    network = _perceptron(job, size)

    def loss(params: Any, batch: Examples, _key: jax.Array) -> Losses:
        point = TargetRanker(job.graph, embedding, params).predict(embedding.points[batch.node], batch.track, network)
        return (((point - embedding.points[batch.target]) / embedding.stride) ** 2).mean(axis=-1), {}

    trained = job.fit(
        init=lambda key: network.init(key, jnp.zeros(size + 4))["params"],
        loss=loss,
        batch_at=lambda step: examples.take(job.rows_at(step, len(examples.node))),
    )
    return TargetRanker(job.graph, embedding, trained.params), trained.history


def with_negatives(graph: Graph, batch: Examples, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns each step's target and then other successors of its node, `[1 + count, ...]`, and which to count."""
    successors = jnp.asarray(graph.successors)[batch.node]
    is_target = successors == batch.target[..., None]
    others = (successors >= 0).sum(axis=-1) - is_target.any(axis=-1)
    slot = jax.random.randint(key, (count, *others.shape), 0, jnp.maximum(others, 1))
    slot += is_target.any(axis=-1) & (slot >= is_target.argmax(axis=-1))
    negatives = jnp.take_along_axis(successors[None], slot[..., None], axis=-1, mode="clip")[..., 0]
    counted = jnp.concatenate([jnp.ones_like(others, bool)[None], jnp.broadcast_to(others > 0, slot.shape)])
    return jnp.concatenate([batch.target[None], negatives]), counted


def _cross_entropy(logits: jax.Array, counted: jax.Array) -> Losses:
    """The first of `logits`, `[1 + negatives, ...]`, is the true pair's."""
    labels = jnp.zeros_like(logits).at[0].set(1)
    losses = (optax.sigmoid_binary_cross_entropy(logits, labels) * counted).mean(axis=0)
    return losses, {"above_its_negatives": ((logits[0] > logits[1:]) | ~counted[1:]).all(axis=0)}


def train_score(job: Job) -> tuple[ScoreRanker, training.History]:
    """Tells each step's next surface from a few other successors of the same node."""
    examples, embedding = _prepare(job)
    size, network = embedding.points.shape[1], _perceptron(job, 1)

    def loss(params: Any, batch: Examples, key: jax.Array) -> Losses:
        targets, counted = with_negatives(job.graph, batch, key, job.config.model.negatives)
        start, track = (jnp.tile(values, (len(targets), 1)) for values in (embedding.points[batch.node], batch.track))
        ranker = ScoreRanker(job.graph, embedding, params)
        logits = ranker.logits(start, embedding.points[targets.ravel()], track, network)
        return _cross_entropy(logits.reshape(targets.shape), counted)

    trained = job.fit(
        init=lambda key: network.init(key, jnp.zeros(2 * size + 4))["params"],
        loss=loss,
        batch_at=lambda step: examples.take(job.rows_at(step, len(examples.node))),
    )
    return ScoreRanker(job.graph, embedding, trained.params), trained.history


def train_recurrent(job: Job) -> tuple[RecurrentRanker, training.History]:
    """As `train_score`, on tracks laid end to end, so that no batch has padding."""
    examples, embedding = _prepare(job)
    model, size, modules = job.config.model, embedding.points.shape[1], len(job.navigator.modules)
    network, vertices = RecurrentNetwork(model.layers, model.units), np.flatnonzero(examples.node >= modules)

    def loss(params: Any, batch: Examples, key: jax.Array) -> Losses:
        bound = network.bind({"params": params})
        batch = jax.tree.map(lambda values: values.swapaxes(0, 1), batch)
        start = embedding.points[batch.node]
        described = embedding.describe(start, batch.track)

        def remember(memory: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            memory = jnp.where(step[0][:, None] >= modules, 0, memory)
            after: Any = network.apply({"params": params}, memory, step[1], method=network.remember)
            return after, after

        _, memories = jax.lax.scan(remember, jnp.zeros((start.shape[1], model.units)), (batch.node, described))
        targets, counted = with_negatives(job.graph, batch, key, job.config.model.negatives)
        offsets = embedding.offset(start, embedding.points[targets])
        losses, values = _cross_entropy(bound.score(memories, described, offsets), counted)
        return losses.mean(axis=0), values

    trained = job.fit(
        init=lambda key: network.init(key, jnp.zeros(model.units), jnp.zeros(size + 4), jnp.zeros(size))["params"],
        loss=loss,
        batch_at=lambda step: examples.take(vertices[job.rows_at(step, len(vertices)), None] + np.arange(WINDOW_STEPS)),
    )
    return RecurrentRanker(job.graph, embedding, trained.params), trained.history
