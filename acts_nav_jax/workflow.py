"""The steps of `acts-nav run`, as functions of a config."""

import importlib.util
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax.config import get_config, with_kind_defaults
from acts_nav_jax.io import models
from acts_nav_jax.io.fields import field_arrays, field_from_config
from acts_nav_jax.io.geometries import GENERIC_DETECTOR, read_geometry
from acts_nav_jax.io.tracks import StoredTracks, on_modules, read_particles, read_steps, read_tracks
from acts_nav_jax.navigators import evaluation
from acts_nav_jax.navigators.navigator import Navigator
from acts_nav_jax.propagation.fields import constant_field
from acts_nav_jax.propagation.gun import shoot
from acts_nav_jax.propagation.material import Material
from acts_nav_jax.tracks import Hits, Particles, Steps, Tracks, steps_of
from trackjax import files, workdirs
from trackjax.errors import InputError

_BATCH_TRACKS = 2**17
_TIMED_TRACKS = 10_000
_EXPORT_TRACKS = 1000
_EXPORT_PACKAGES = ("tensorflow", "tf2onnx", "onnxruntime", "onnxslim")
_QUIET_TENSORFLOW = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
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


def settings_of(config: ConfigDict, **overrides: Any) -> dict[str, Any]:
    """Returns what a file of tracks records of how they were made."""
    return {
        "seed": config.seed,
        "navigate": config.navigate.to_dict() | overrides,
        "material": config.material.to_dict(),
    }


def navigate(
    config: ConfigDict, navigator: Navigator, particles: Particles, *, first_track: int = 0, **overrides: Any
) -> StoredTracks:
    """Follows particles as the config says; `overrides` replace settings of `config.navigate`."""
    settings = settings_of(config, **overrides)
    hits = _follow(navigator, particles, settings, first_track=first_track)
    return StoredTracks(Tracks(particles, hits), navigator.field, settings)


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


def shot_in_batches(config: ConfigDict, count: int) -> Iterator[Particles]:
    """Yields particles like those of `simulate`, and the very same if they fit in one batch."""
    for number, first in enumerate(range(0, max(count, 1), _BATCH_TRACKS)):
        yield _shoot(config, min(_BATCH_TRACKS, count - first), _USER, number)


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


def train(
    config: ConfigDict,
    workdir: Path,
    navigator: Navigator,
    *,
    data: Path | Steps | None = None,
    particles: Path | None = None,
    test: Steps | None = None,
) -> tuple[Navigator, list[dict[str, float]]]:
    """Trains a ranker for a navigator's geometry and field, on `data` or else simulated tracks, and saves the model.

    The `test` steps are used only if `data.graph_from` asks for them.
    """
    from acts_nav_jax.navigators import trainers  # Optax and Orbax would slow every other verb's start.

    config, geometry = with_kind_defaults(config), navigator.geometry
    trainers.check_model(config)
    if config.data.graph_from not in ("training_tracks", "all_tracks")[: 1 if test is None else 2]:
        raise InputError("data.graph_from is training_tracks, or with the verb run, which has test tracks, all_tracks")
    if isinstance(data, Path):
        path, (data, field) = data, read_steps(data, geometry, particles=particles)
        if field is not None and field_from_config(config.field) is None:
            navigator = Navigator(geometry, field)
        models.check_field(field, navigator.field, what=str(path))
    batches: Iterable[Steps]
    if data is None:
        steps = _training_steps(config, navigator, config.data.network_tracks, _NETWORK)
        batches = _simulated_batches(config, navigator) if trainers.knows_leaving(config) else [steps]
    else:
        for_graph, steps = trainers.share_out(config, data)
        batches = [for_graph]
    if test is not None and config.data.graph_from == "all_tracks":
        batches = itertools.chain(batches, [test])
    inputs = {
        "training_data": "simulated" if data is None else workdirs.digest(data),
        "geometry": workdirs.digest(geometry.arrays().values()),
        "field_values": workdirs.digest(field_arrays(navigator.field).values()),
    }
    ranker, history = trainers.train_ranker(
        config, workdir, navigator, graph_batches=batches, steps=steps, inputs=inputs
    )
    models.save_model(workdir, geometry, navigator.field, ranker, config=json.loads(config.to_json()))
    return Navigator(geometry, navigator.field, ranker, **config.learned), history


def evaluate(config: ConfigDict, navigator: Navigator, stored: StoredTracks) -> dict[str, Any]:
    """Scores the ranker on each step of some tracks, and each method on following them from their starts.

    The path limit and material are those that the tracks were made with; the config's, if the file does not say.
    """
    settings = stored.settings or settings_of(config)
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


def export(out: files.PathLike, *, model: Path | None = None, tracks: Path | None = None) -> tuple[int, int, float]:
    """Writes a model as ONNX, and returns the number of its nodes, of steps checked, and their largest error."""
    if missing := [name for name in _EXPORT_PACKAGES if not importlib.util.find_spec(name)]:
        raise InputError(f"exporting needs {', '.join(missing)}; in a clone of trackjax, run: pip install '.[onnx]'")
    navigator, config = models.load_navigator(model), get_config()
    config.particles.update(models.training_config(model)["particles"])
    real = tracks_in(config, navigator, tracks) if tracks else simulate(config, navigator, _EXPORT_TRACKS).tracks
    for name, value in _QUIET_TENSORFLOW.items():
        os.environ.setdefault(name, value)
    from acts_nav_jax.export.writing import write_onnx

    return write_onnx(out, navigator, steps_of(real))


def run(config: ConfigDict, workdir: Path, geometry: Path | None) -> dict[str, Any]:
    """Simulates, trains and evaluates; writes the model, `metrics.json` and `report.html`."""
    from acts_nav_jax import display  # Matplotlib would slow every other verb's start.

    config, navigator = with_kind_defaults(config), bare_navigator(config, geometry)
    test = navigate(config, navigator, _shoot(config, config.data.test_tracks, _TEST), method="exact", passive=False)
    navigator, history = train(config, workdir, navigator, test=steps_of(test.tracks))
    metrics = evaluate(config, navigator, test)
    files.write_json(workdir / "metrics.json", metrics)
    display.write_run_report(workdir / "report.html", navigator, test.tracks, metrics, history, config)
    return metrics
