import json
import os
import socket
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import pytest

from tests.core.processes import finish, start_python
from tests.core.regression import fit, kernel, short_settings
from trackjax import files, hosts
from trackjax.commands import Command
from trackjax.errors import InputError

command = Command("demo", "A demo.", default_config=Path(__file__))


@command.verb(example="demo train --workdir=.")
def train(
    *,
    workdir: Annotated[Path, "folder"],
    members: Annotated[int, "of the ensemble"],
    steps: Annotated[int, "in all"] = 12,
    stop_at: Annotated[int | None, "a step that must not be reached"] = None,
):
    """Trains, and saves a model, as the products do."""
    trained = fit(workdir, short_settings(steps=steps), members=members, stop_at=stop_at)
    files.write_json(workdir / f"model_{jax.process_index()}.json", kernel(trained).tolist())
    print(f"trained on {jax.device_count()} devices")


HOST = """
import sys
from tests.core.test_hosts import command

def train(name, *words):
    return command.main(["train", f"--workdir={sys.argv[1]}/{name}", *words])

assert train("1", "--members=1") == 0
assert train("1", "--members=1", "--steps=13") == 1  # Process 0 alone can see why, and both refuse.
assert train("2", "--members=2", "--stop_at=1") == 0
"""


def test_two_processes_match_one_device_and_only_the_first_writes(tmp_path):
    with pytest.raises(KeyboardInterrupt):  # The two go on from one device's checkpoint.
        fit(tmp_path / "2", short_settings(), members=2, stop_at=5)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    shared |= {"JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    processes = [start_python(HOST, tmp_path, **shared, JAX_PROCESS_ID=index) for index in "01"]
    try:
        outputs = [finish(process) for process in processes]
    finally:
        processes[1].kill()
    assert [output.count("trained on 4 devices") for output in outputs] == [2, 0]
    assert all("train.steps (12 then, 13 now)" in output for output in outputs)
    for members in (1, 2):
        workdir, expected = (
            tmp_path / str(members),
            kernel(fit(tmp_path / f"alone_{members}", short_settings(), members=members)),
        )
        assert [path.name for path in workdir.glob("model*")] == ["model_0.json"]
        np.testing.assert_allclose(json.loads((workdir / "model_0.json").read_text()), expected, atol=1e-5)
        np.testing.assert_allclose(
            kernel(fit(workdir, short_settings(), members=members, stop_at=11)), expected, atol=1e-5
        )


BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
STEP = BATCH_SCRIPT | {"SLURM_STEP_NODELIST": "node[1-4]", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.fixture
def join(monkeypatch):
    """Returns the detectors that JAX would be asked to use in an environment. Nothing is really joined."""

    def detectors(environment):
        asked = []
        monkeypatch.setattr(
            jax.distributed, "initialize", lambda cluster_detection_method: asked.append(cluster_detection_method)
        )
        monkeypatch.setattr(os, "environ", environment)
        hosts.join()
        return asked

    return detectors


@pytest.mark.parametrize(
    ("environment", "detectors"),
    [
        ({}, []),
        (BATCH_SCRIPT, []),
        (STEP | {"SLURM_ARRAY_TASK_ID": "3", "SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}, []),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, []),
        (STEP | {"TRACKJAX_CLUSTER": "none"}, []),
        (STEP, ["slurm"]),
        ({"KUBERNETES_SERVICE_HOST": "x", "TPU_WORKER_HOSTNAMES": "a"}, []),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, ["gketpu"]),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, ["gketpu"]),
        ({"TRACKJAX_CLUSTER": "gcetpu"}, ["gcetpu"]),
    ],
)
def test_the_environment_alone_decides_whether_to_join(join, environment, detectors):
    assert join(environment) == detectors


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TRACKJAX_CLUSTER": "pbs"}, "choose slurm"),
        ({"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "0"}, "HOST:PORT"),
        (
            {"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "2"},
            "below JAX_NUM_PROCESSES",
        ),
        ({"JAX_COORDINATOR_ADDRESS": "a:1"}, "JAX_PROCESS_ID"),
    ],
)
def test_half_given_settings_are_refused(join, environment, message):
    with pytest.raises(InputError, match=message):
        join(environment)
