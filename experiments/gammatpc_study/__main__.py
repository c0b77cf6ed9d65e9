"""Runs the study; the same command resumes it.

python -m experiments.gammatpc_study --config=configs/gammatpc_study.py:cpu --workdir=runs/study
"""

from pathlib import Path

from absl import flags

from experiments import launcher
from experiments.gammatpc_study.page import write_study
from experiments.gammatpc_study.runs import Study

_GEANT4 = flags.DEFINE_string(
    "geant4",
    str(Path(__file__).parents[3] / "shared/reference/argon"),
    "a folder with voxels.csv.gz and truth.csv.gz from another program, to compare the networks on if it exists",
)


def main() -> None:
    study = Study(launcher.CONFIG.value, Path(launcher.WORKDIR.value))
    results = {name: study.results(name) for name in launcher.chosen_runs(study.in_figures)}
    if not launcher.ONLY.value:
        write_study(study, results, Path(_GEANT4.value))


if __name__ == "__main__":
    launcher.run(main)
