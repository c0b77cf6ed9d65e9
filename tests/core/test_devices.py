from tests.core.processes import run_python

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
