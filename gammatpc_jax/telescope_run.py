"""The work of `gammatpc telescope`, from models to the files in its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from gammatpc_jax import telescope_report
from gammatpc_jax.io.megalib_writing import write_tra
from gammatpc_jax.reconstruction.inference import load_model
from gammatpc_jax.telescope import observation
from trackjax import workdirs
from trackjax.errors import InputError
from trackjax.report import write_results


def run_telescope(
    config: ConfigDict, workdir: Path, *, model: Path | None = None, compare: Sequence[Path] = ()
) -> dict[str, Any]:
    """Writes `metrics.json`, `report.html` and the first measurement's `events.tra.gz`, and returns the metrics."""
    trained, others = load_model(model), {folder.resolve().name: load_model(folder) for folder in compare}
    if len(others) < len(compare):
        raise InputError("the models to compare are known by their folders' names, which must differ")
    observation.check_settings(config, trained, others)
    weights = [workdirs.digest(jax.tree.leaves(one.variables)) for one in (trained, *others.values())]
    with workdirs.claim(
        workdir, ConfigDict({"seed": config.seed, "observation": config.telescope}), {"models": weights}
    ):
        seen = observation.observe(config, trained, others)
        write_tra(workdir / "events.tra.gz", seen.sites, seen.ordering)
        write_results(workdir, "The telescope", seen.metrics, telescope_report.sections(config, seen))
    return seen.metrics
