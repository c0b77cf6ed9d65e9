"""The steps of `acts-nav run`, as functions of a config."""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax.io import models
from acts_nav_jax.io.fields import field_arrays, field_from_config
from acts_nav_jax.io.geometries import GENERIC_DETECTOR, read_geometry
from acts_nav_jax.io.tracks import StoredTracks, on_modules, read_particles, read_steps, read_tracks
from acts_nav_jax.navigators import evaluation
from acts_nav_jax.navigators.graph import build_graph
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.propagation.fields import constant_field
from acts_nav_jax.propagation.gun import shoot
from acts_nav_jax.propagation.material import Material
from acts_nav_jax.tracks import Hits, Particles, Steps, Tracks, steps_of
from trackjax import files, workdirs
from trackjax.errors import InputError

_BATCH_TRACKS = 2**17
_TIMED_TRACKS = 10_000
# Independent streams of one seed, so that no track is both trained on and scored.
_USER, _GRAPH, _NETWORK, _TEST = range(4)


def open_navigator(config: ConfigDict, *, model: Path | None, geometry: Path | None) -> Navigator:
    return models.load_navigator(model, geometry=geometry, field=field_from_config(config.field), **config.learned)


def bare_navigator(config: ConfigDict, geometry: Path | None) -> Navigator:
    """Returns a navigator with no ranker."""
    field = field_from_config(config.field) or constant_field()
    return Navigator(read_geometry(geometry or GENERIC_DETECTOR), field, **config.learned)


def _follow(navigator: Navigator, particles: Particles, settings: dict[str, Any], **overrides: Any) -> Hits:
    options, material = settings.get("navigate", {}) | overrides, settings.get("material", {})
    if material.get("scattering") or material.get("energy_loss"):
        options["material"] = Material(jax.random.key(settings["seed"]), **material)
    return navigator.navigate(*particles, **options)


def _settings(config: ConfigDict, **overrides: Any) -> dict[str, Any]:
    return {
        "seed": config.seed,
        "navigate": config.navigate.to_dict() | overrides,
        "material": config.material.to_dict(),
    }


def navigate(config: ConfigDict, navigator: Navigator, particles: Particles, **overrides: Any) -> StoredTracks:
    """Follows particles as the config says; `overrides` replace settings of `config.navigate`."""
    settings = _settings(config, **overrides)
    return StoredTracks(Tracks(particles, _follow(navigator, particles, settings)), navigator.field, settings)


def tracks_in(config: ConfigDict, navigator: Navigator, path: Path) -> Tracks:
    """Returns the tracks in an HDF5 file, or those of the particles in a CSV."""
    if files.is_hdf5_name(path):
        return on_modules(read_tracks(path).tracks, navigator.geometry)
    return navigate(config, navigator, read_particles(path)).tracks


def _shoot(config: ConfigDict, count: int, *stream: int, soft_fraction: float = 0.0) -> Particles:
    if count < 1 or config.seed < 0:
        raise InputError(
            f"the number of tracks must be at least 1 and the seed at least 0, not {count} and {config.seed}"
        )
    return shoot(np.random.default_rng([config.seed, *stream]), count, config.particles, soft_fraction=soft_fraction)


def simulate(config: ConfigDict, navigator: Navigator, count: int) -> StoredTracks:
    """Returns random tracks, other than any that `train` simulates."""
    return navigate(config, navigator, _shoot(config, count, _USER))


def _training_steps(config: ConfigDict, navigator: Navigator, count: int, *stream: int) -> Steps:
    particles = _shoot(config, count, *stream, soft_fraction=config.data.soft_fraction)
    reseeded = ConfigDict(
        config.to_dict() | {"seed": int(np.random.default_rng([config.seed, *stream]).integers(2**31))}
    )
    return steps_of(navigate(reseeded, navigator, particles, method="exact", passive=False).tracks)


def _simulated_batches(config: ConfigDict, navigator: Navigator) -> Iterator[Steps]:
    total = config.data.graph_tracks
    for number, first in enumerate(range(0, max(total, 1), _BATCH_TRACKS)):
        yield _training_steps(config, navigator, min(_BATCH_TRACKS, total - first), _GRAPH, number)


def _split(config: ConfigDict, steps: Steps) -> tuple[Steps, Steps]:
    """Shares whole tracks out between the graph and the network."""
    tracks = steps.track.max(initial=0) + 1
    for_network = np.random.default_rng(config.seed).permutation(tracks) < config.data.network_fraction * tracks
    if for_network.all() or not for_network.any():
        raise InputError("training needs two tracks or more, and a data.network_fraction between 0 and 1")
    return steps.take(~for_network[steps.track]), steps.take(for_network[steps.track])


def train(
    config: ConfigDict, workdir: Path, navigator: Navigator, *, data: Path | None = None, particles: Path | None = None
) -> tuple[Navigator, list[dict[str, float]]]:
    """Trains a ranker for a navigator's geometry and field, on `data` or else simulated tracks, and saves the model."""
    from acts_nav_jax.navigators.training import train_ranker  # Optax and Orbax would slow every other verb's start.

    model, geometry = config.model, navigator.geometry
    if len(model.vertex_split) != 3 or min(model.slots, model.width, model.context_width, *model.vertex_split) < 1:
        raise InputError("model.vertex_split is three numbers, and every size under `model` must be at least 1")
    graph_batches: Iterable[Steps]
    if data is None:
        graph_batches = _simulated_batches(config, navigator)
        network_steps, source = _training_steps(config, navigator, config.data.network_tracks, _NETWORK), "simulated"
    else:
        steps, field = read_steps(data, geometry, particles=particles)
        if field is not None and field_from_config(config.field) is None:
            navigator = Navigator(geometry, field)
        models.check_field(field, navigator.field, what=str(data))
        graph_steps, network_steps = _split(config, steps)
        graph_batches, source = [graph_steps], workdirs.digest(steps)
    inputs = {
        "training_data": source,
        "geometry": workdirs.digest(geometry.arrays().values()),
        "field_values": workdirs.digest(field_arrays(navigator.field).values()),
    }
    with workdirs.claim(workdir, config, inputs):  # Refuses a used folder now, not after the simulation.
        graph = build_graph(
            graph_batches,
            navigator.modules,
            axis=navigator.scene.axis,
            slots=model.slots,
            vertex_split=model.vertex_split,
        )
    ranker, history = train_ranker(
        config, workdir, navigator=navigator, graph=graph, steps=network_steps, inputs=inputs
    )
    models.save_model(workdir, geometry, navigator.field, ranker, config=json.loads(config.to_json()))
    return Navigator(geometry, navigator.field, ranker, **config.learned), history


def evaluate(config: ConfigDict, navigator: Navigator, stored: StoredTracks) -> dict[str, Any]:
    """Scores the ranker on each step of some tracks, and each method on following them from their starts.

    The path limit and material are those that the tracks were made with; the config's, if the file does not say.
    """
    settings = stored.settings or _settings(config)
    rankers = navigator.require_ranker(), navigator.graph_ranker()
    models.check_field(stored.field, navigator.field, what="the file of tracks")
    if not len(stored.tracks.start.qop):
        raise InputError("there are no tracks to evaluate")
    start, truth = tracks = on_modules(stored.tracks, navigator.geometry)
    steps = steps_of(tracks)
    by_network, by_graph = (
        evaluation.ranking_metrics(evaluation.ranks_of_truth(navigator, ranker, steps), steps) for ranker in rankers
    )
    methods = {}
    timed = start.take(slice(_TIMED_TRACKS))
    for method in ("exact", "learned"):
        found = _follow(navigator, start, settings, method=method, passive=False)
        before_s = time.process_time()
        _follow(navigator, timed, settings, method=method, passive=False)
        rate = round(len(timed.qop) / max(time.process_time() - before_s, 1e-6))
        methods[method] = evaluation.crossing_metrics(truth, found) | {"tracks_per_cpu_s": rate}
    return {"version": 1} | by_network | {"tracks": len(start.qop), "weighted_graph": by_graph, "navigation": methods}


def run(config: ConfigDict, workdir: Path, geometry: Path | None) -> dict[str, Any]:
    """Simulates, trains and evaluates; writes the model, `metrics.json` and `report.html`."""
    from acts_nav_jax import display  # Matplotlib would slow every other verb's start.

    particles = _shoot(config, config.data.test_tracks, _TEST)
    navigator, history = train(config, workdir, bare_navigator(config, geometry))
    test = navigate(config, navigator, particles, method="exact", passive=False)
    metrics = evaluate(config, navigator, test)
    files.write_json(workdir / "metrics.json", metrics)
    display.write_run_report(workdir / "report.html", navigator, test.tracks, metrics, history, config)
    return metrics
