"""A product with no JAX in it, which is also its own config file. `run` scores a bowl with its bottom at (3, 2)."""

import json
import os
import signal
from pathlib import Path
from typing import Annotated

from ml_collections import ConfigDict

from trackjax.commands import Command
from trackjax.errors import InputError
from trackjax.sweep_verbs import add_sweep_verbs

command = Command("toy", "A toy.", default_config=Path(__file__))
add_sweep_verbs(command, headline={"height": "overall.height"}, starter=Path(__file__))


def get_config(variant=""):
    bowl = {"x": 0.0, "y": 0, "floor": 10.0 if variant == "raised" else 0.0, "shape": (1, 1)}
    return ConfigDict({"seed": 0, "bowl": bowl, "fault": "", "evaluation": {"tracks": 1}})


@command.verb(example="toy run --workdir=.")
def run(*, config, workdir: Annotated[Path, "folder"]):
    """Notes each start in `starts`."""
    with (workdir / "starts").open("a") as starts:
        starts.write("x")
    if config.fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if (workdir / "kill_the_command").exists():
        (workdir / "kill_the_command").unlink()
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()
    if config.fault:
        raise InputError(config.fault)
    height = config.bowl.floor + (config.bowl.x - 3) ** 2 + (config.bowl.y - 2) ** 2
    (workdir / "metrics.json").write_text(json.dumps({"overall": {"height": height}, "groups": [{"depth": -height}]}))


@command.verb(example="toy double --model=. --workdir=double")
def double(*, model: Annotated[Path, "a run's folder"], workdir: Annotated[Path, "folder"]):
    """Doubles a run's height."""
    height = json.loads((model / "metrics.json").read_text())["overall"]["height"]
    workdir.mkdir()
    (workdir / "metrics.json").write_text(json.dumps({"doubled": 2 * height}))
