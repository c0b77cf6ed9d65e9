"""Runs the study; the same command resumes it.

python -m experiments.gammatpc_study --config=configs/gammatpc_study.py:cpu --workdir=runs/study
"""

from pathlib import Path

from absl import app, flags, logging
from ml_collections import config_flags

from experiments.gammatpc_study.page import write_study
from experiments.gammatpc_study.runs import Study
from trackjax.commands import enable_compilation_cache
from trackjax.errors import InputError

_CONFIG = config_flags.DEFINE_config_file("config", None, "configs/gammatpc_study.py, or a file like it")
_WORKDIR = flags.DEFINE_string("workdir", None, "the folder for models, metrics.json and report.html", required=True)
_ONLY = flags.DEFINE_list("only", None, "trains these of config.runs and writes no report, to share the work out")
_GEANT4 = flags.DEFINE_string(
    "geant4",
    str(Path(__file__).parents[3] / "shared/reference/argon"),
    "a folder with voxels.csv.gz and truth.csv.gz from another program, to compare the networks on if it exists",
)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    enable_compilation_cache()
    study = Study(_CONFIG.value, Path(_WORKDIR.value))
    if unknown := set(_ONLY.value or study.in_figures) - set(study.config.runs):
        raise app.UsageError(f"there is no run {min(unknown)}; choose from {', '.join(study.config.runs)}")
    try:
        results = {name: study.results(name) for name in _ONLY.value or study.config.runs}
        if not _ONLY.value:
            write_study(study, results, Path(_GEANT4.value))
    except InputError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    flags.mark_flag_as_required("config")
    app.run(main)
