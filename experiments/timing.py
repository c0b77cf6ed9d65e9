"""CPU-second timing, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def cpu_seconds(job: Callable[[], Any], *, repeats: int = 5) -> float:
    """Returns the median CPU time of `job`, over all threads, after one untimed call that compiles it."""
    jax.block_until_ready(job())
    times_s = []
    for _ in range(repeats):
        start_s = time.process_time()
        jax.block_until_ready(job())
        times_s.append(time.process_time() - start_s)
    return statistics.median(times_s)
