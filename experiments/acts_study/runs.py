"""Trains each navigator of the study and keeps its ranks of the truth. What is finished is not run again."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from acts_nav_jax import Navigator, Tracks, load_navigator, workflow
from acts_nav_jax.config import with_kind_defaults
from acts_nav_jax.navigators import evaluation, trainers
from acts_nav_jax.tracks import Steps, steps_of
from trackjax import files, workdirs
from trackjax.errors import InputError

GRAPHS = ("training_tracks", "all_tracks")
_FORMAT: dict[str, Any] = {"kind": "tracker study ranks", "version": 1}


class Sample(NamedTuple):
    """The study's tracks, split whole."""

    training: Steps
    test: Steps
    scored_tracks: Tracks  # The first of the test tracks.
    scored: Steps  # Their steps that end on a surface.


class Result(NamedTuple):
    settings: ConfigDict
    navigator: Navigator
    ranks: dict[str, np.ndarray]  # Of each scored step's truth, by where the graph came from.
    cpu_s: float  # Of training, since it was last resumed.


class Study:
    def __init__(self, config: ConfigDict, workdir: Path) -> None:
        self.config, self.workdir = config, workdir
        self.navigator = workflow.bare_navigator(config, None)

    @functools.cached_property
    def sample(self) -> Sample:
        study = self.config.study
        training_tracks = study.tracks - round(study.test_fraction * study.tracks)
        if not 0 < study.scored_tracks <= study.tracks - training_tracks:
            raise InputError("study.scored_tracks must be from 1 to the number of test tracks")
        start, hits = tracks = workflow.simulate(self.config, self.navigator, study.tracks).tracks
        steps, rows = steps_of(tracks), training_tracks + np.arange(study.scored_tracks)
        scored_tracks = Tracks(start.take(rows), hits.take(rows))
        scored, first_test = steps_of(scored_tracks), np.searchsorted(steps.track, training_tracks)
        parts = steps.take(slice(first_test)), steps.take(slice(first_test, None))
        return Sample(*parts, scored_tracks, scored.take(scored.next_id != 0))

    def settings(self, changes: Any) -> ConfigDict:
        settings = ConfigDict({name: value for name, value in self.config.items() if name not in ("runs", "study")})
        settings = ConfigDict(settings.to_dict())
        settings.update(changes)
        return with_kind_defaults(settings)

    def _ranks(self, settings: ConfigDict, navigator: Navigator) -> dict[str, np.ndarray]:
        """Scores one trained network twice. The paper's way lets the test tracks into its graph, and nothing else."""
        ranker: Any = navigator.require_ranker()
        for_graph, _ = trainers.share_out(settings, self.sample.training)
        whole = dataclasses.replace(ranker, graph=trainers.graph_of(settings, navigator, [for_graph, self.sample.test]))
        return {
            name: evaluation.ranks_of_truth(navigator, one, self.sample.scored)
            for name, one in zip(GRAPHS, (ranker, whole), strict=True)
        }

    def result(self, name: str) -> Result:
        """Returns a run's result, training it first if need be."""
        settings, folder = self.settings(self.config.runs[name]), self.workdir / name
        # The kept ranks are only good for these very tracks.
        with workdirs.claim(
            folder, settings, {"tracks": workdirs.digest([self.sample.test.qop, self.sample.scored.qop])}
        ):
            if not (folder / "ranks.h5").exists():
                print(f"Training {name}", flush=True)
                start_s = time.process_time()
                navigator, _ = workflow.train(settings, folder / "model", self.navigator, data=self.sample.training)
                cost = {"cpu_s": time.process_time() - start_s}
                files.write_arrays(folder / "ranks.h5", self._ranks(settings, navigator), **_FORMAT, metadata=cost)
        ranks, cost = files.read_arrays(folder / "ranks.h5", **_FORMAT)
        return Result(settings, load_navigator(folder / "model"), ranks, cost["cpu_s"])
