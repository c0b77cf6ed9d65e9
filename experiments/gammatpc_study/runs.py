"""Trains each model of the study and keeps its predictions. What is finished is not run again."""

import functools
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from experiments.gammatpc_study import data
from gammatpc_jax import Heads, Voxels, read_heads, train_model, write_heads
from trackjax import files, workdirs


class Result(NamedTuple):
    """One model's predictions at one drift."""

    folder: Path
    sample: data.Sample
    test: Heads
    calibration: Heads | None  # At the drift of the table only.
    cpu_s: float  # Of training, since it was last resumed.


class Study:
    def __init__(self, config: ConfigDict, workdir: Path) -> None:
        self.config, self.workdir = config, workdir
        self.in_figures = [
            f"{config.study.network_in_figures}_{name}" for name in ("deterministic", "tuned_evidential")
        ]
        self._voxels = functools.cache(functools.partial(data.simulate, config))

    def _settings(self, run: ConfigDict, training: Voxels, drift_mm: float) -> ConfigDict:
        settings = ConfigDict({name: value for name, value in self.config.to_dict().items() if name != "runs"})
        settings.model.update(run.model)
        settings.train.update(run.train)
        steps_per_epoch = math.ceil(len(training) / settings.train.batch_size)
        settings.train.steps = math.ceil(run.epochs * steps_per_epoch)
        if drift_mm == self.config.study.table_drift_mm:
            settings.model.direction_steps = math.ceil(run.direction_epochs * steps_per_epoch)
        return settings

    def result(self, name: str, drift_mm: float) -> Result:
        """Returns a run's result at one drift, training it first if need be."""
        run, folder = self.config.runs[name], self.workdir / name / f"{drift_mm:g}mm"
        sample = data.split(self.config, self._voxels(drift_mm), run.test_fraction)
        settings = self._settings(run, sample.training, drift_mm)
        scored = ["test", "calibration"] if drift_mm == self.config.study.table_drift_mm else ["test"]
        # The kept predictions are only good for these very events.
        with workdirs.claim(folder, settings, {"test_events": workdirs.digest([sample.test.charge_e])}):
            if not (folder / "cost.json").exists():
                print(f"Training {name} at {drift_mm:g} mm", flush=True)
                start_s = time.process_time()
                model, _ = train_model(settings, folder / "model", sample.training)
                cpu_s = time.process_time() - start_s
                for part in scored:
                    write_heads(folder / f"{part}.h5", model.predict(sample._asdict()[part]))
                files.write_json(folder / "cost.json", {"cpu_s": cpu_s})
        heads = {part: read_heads(folder / f"{part}.h5") for part in scored}
        cpu_s = json.loads((folder / "cost.json").read_text())["cpu_s"]
        return Result(folder / "model", sample, heads["test"], heads.get("calibration"), cpu_s)

    def results(self, name: str) -> dict[float, Result]:
        """Returns a run's results at the table's drift, and at every other if it makes the figures."""
        study = self.config.study
        drifts_mm = {study.table_drift_mm, *(study.drifts_mm if name in self.in_figures else ())}
        return {drift_mm: self.result(name, drift_mm) for drift_mm in sorted(drifts_mm)}
