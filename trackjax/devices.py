"""How work is laid over devices: the training mesh, and independent blocks on this host's devices."""

import collections
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

Block = TypeVar("Block")
Result = TypeVar("Result")


def training_mesh(members: int = 1) -> Mesh:
    """Returns every host's devices as `members` x `batch`. Members come first, since they exchange no gradients."""
    rows = math.gcd(members, jax.device_count())
    return Mesh(np.reshape(jax.devices(), (rows, -1)), ("members", "batch"))


def put(tree: Any, sharding: NamedSharding) -> Any:
    """Lays out arrays of which every host has the whole."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # Across hosts, `device_put` would send the arrays around to compare them.
    return jax.tree.map(lambda a: jax.make_array_from_process_local_data(sharding, np.asarray(a), np.shape(a)), tree)


def to_host(tree: Any) -> Any:
    """Returns whole NumPy arrays from any layout. All hosts must call it together."""
    if all(leaf.is_fully_addressable or leaf.is_fully_replicated for leaf in jax.tree.leaves(tree)):
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def use_one_cpu_thread() -> None:
    """Keeps XLA to one thread for each CPU device, unless the environment sets a number. Call it before JAX computes.

    XLA hands the parts of even a small loop from thread to thread, which costs CPU time and gains no wall time. Its
    pool is made once for the process, so this slows any training that follows.
    """
    if "NPROC" not in os.environ:
        os.environ.setdefault("PJRT_NPROC", "1")


def spread(work: Callable[[Block], Result], blocks: Iterable[Block]) -> Iterator[Result]:
    """Is `map(work, blocks)`, with this host's devices taking blocks in turn and working at the same time.

    Each device has a thread in which it is the default device, so `work` may be any mix of NumPy and jitted calls, as
    long as it changes nothing shared and no input is committed to a device. At most one block a device is held ahead.
    """
    devices = jax.local_devices()
    if len(devices) == 1 or jax.default_device.value is not None:  # The caller, or an outer `spread`, chose a device.
        yield from map(work, blocks)
        return

    def work_on(device: Any, block: Block) -> Result:
        with jax.default_device(device):
            return work(block)

    with ThreadPoolExecutor(len(devices)) as threads:
        running: collections.deque[Future[Result]] = collections.deque()
        for number, block in enumerate(blocks):
            oldest = [running.popleft().result()] if len(running) == len(devices) else []
            running.append(threads.submit(work_on, devices[number % len(devices)], block))
            yield from oldest
        while running:
            yield running.popleft().result()
