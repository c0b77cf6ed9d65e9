"""Runs the study; the same command resumes it.

python -m experiments.acts_study --config=configs/acts_nav_study.py:cpu --workdir=runs/acts_study
"""

from pathlib import Path

from experiments import launcher
from experiments.acts_study.page import write_study
from experiments.acts_study.runs import Study


def main() -> None:
    study = Study(launcher.CONFIG.value, Path(launcher.WORKDIR.value))
    results = {name: study.result(name) for name in launcher.chosen_runs()}
    if not launcher.ONLY.value:
        write_study(study, results)


if __name__ == "__main__":
    launcher.run(main)
