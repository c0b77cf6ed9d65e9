import os
from pathlib import Path

import numpy as np
import pytest

from tests.core.processes import run_python
from tests.core.regression import fit, kernel, short_settings
from trackjax.commands import Command

ENSEMBLES = [(1, 0), (4, 0), (6, 1)]  # Members, and how many at once.
LAYOUTS = f"""
import sys, pytest
from tests.core.regression import fit, short_settings
from trackjax import devices
from trackjax.errors import InputError

assert [devices.training_mesh(members).devices.shape for members in (1, 4, 6, 15)] == [(1, 4), (4, 1), (2, 2), (1, 4)]
for members, at_once in {ENSEMBLES}:
    with pytest.raises(KeyboardInterrupt):
        fit(f"{{sys.argv[1]}}/four_{{members}}", short_settings(members_at_once=at_once), members=members, stop_at=9)
with pytest.raises(InputError, match="multiple of the 4 devices"):
    fit(sys.argv[1], short_settings(batch_size=6))
"""
SPREAD = """
import threading, jax, jax.numpy as jnp, pytest
from trackjax import devices

together, taken = threading.Barrier(3, timeout=60), []

def blocks():
    for number in range(9):
        taken.append(number)
        yield number

def work(number):
    together.wait()  # Passes only if three blocks are at work at once.
    return jax.jit(jnp.square)(number)

results = devices.spread(work, blocks())
first = next(results)
assert len(taken) == 4
results = [first, *results]
assert [int(result) for result in results] == [number**2 for number in range(9)]
assert [result.device.id for result in results] == [0, 1, 2] * 3
with pytest.raises(ZeroDivisionError):
    list(devices.spread(lambda number: 1 / number, [2, 1, 0, 3, 4]))
"""


def test_blocks_go_to_each_device_in_turn_and_come_back_in_order():
    run_python(SPREAD, JAX_NUM_CPU_DEVICES="3")


def test_four_devices_match_one_and_their_checkpoints_go_on_on_one(tmp_path):
    run_python(LAYOUTS, tmp_path, JAX_NUM_CPU_DEVICES="4")
    for members, at_once in ENSEMBLES:
        config = short_settings(members_at_once=at_once)
        on_one = fit(tmp_path / f"one_{members}", config, members=members)
        moved = fit(tmp_path / f"four_{members}", config, members=members, stop_at=7)  # Only the last steps are left.
        np.testing.assert_allclose(kernel(moved), kernel(on_one), atol=1e-5)
        np.testing.assert_allclose(*([row["loss"] for row in run.history] for run in (moved, on_one)), rtol=1e-5)


@pytest.mark.parametrize(
    ("asks", "chosen", "threads"),
    [(True, {}, "1"), (False, {}, None), (True, {"NPROC": "3"}, None), (True, {"PJRT_NPROC": "3"}, "3")],
)
def test_a_verb_of_small_loops_gets_one_thread_unless_the_user_chose(monkeypatch, asks, chosen, threads):
    monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": os.environ["JAX_COMPILATION_CACHE_DIR"]} | chosen)
    command, seen = Command("demo", "A demo.", default_config=Path()), []

    @command.verb(example="demo look", one_cpu_thread=asks)
    def look():
        seen.append(os.environ.get("PJRT_NPROC"))

    assert command.main(["look"]) == 0 and seen == [threads]
