"""Several processes that train one model: how they find each other, and how the first one acts for all."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trackjax.errors import InputError

Result = TypeVar("Result")

_EXPLICIT = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_CLUSTERS = ("slurm", "ompi", "gketpu", "gcetpu")  # JAX's names for its detectors.


def _explicit_settings(environment: Mapping[str, str]) -> dict[str, Any]:
    address, count, index = (environment.get(name, "") for name in _EXPLICIT)
    if not (address.rpartition(":")[2].isdecimal() and ":" in address):
        raise InputError(f"JAX_COORDINATOR_ADDRESS must be HOST:PORT, not {address!r}")
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise InputError(f"JAX_PROCESS_ID ({index!r}) must be a number from 0, below JAX_NUM_PROCESSES ({count!r})")
    return {"coordinator_address": address, "num_processes": int(count), "process_id": int(index)}


def _detected_cluster(environment: Mapping[str, str]) -> str:
    # Only `srun` makes a step. A batch script itself has SLURM_NTASKS too, and would wait for tasks that never start.
    tasks = environment.get("SLURM_STEP_NUM_TASKS", environment.get("SLURM_NTASKS", "1"))
    if "SLURM_STEP_NODELIST" in environment and tasks != "1":
        return "slurm"
    workers = environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES", ""))
    if "," in workers or (workers and environment.get("MEGASCALE_NUM_SLICES", "1") != "1"):
        return "gketpu"
    return "none"


def joining_settings(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a process that is on its own.

    A detector is always named: left to itself, JAX tries each, and some ask a cloud's metadata server.
    """
    cluster = environment.get("TRACKJAX_CLUSTER")
    if cluster and cluster not in (*_CLUSTERS, "none"):
        raise InputError(f"TRACKJAX_CLUSTER is {cluster!r}; choose {', '.join(_CLUSTERS)} or none")
    if not cluster:
        cluster = _detected_cluster(environment)
        # An address alone replaces the one that a detector would choose.
        if any(name in environment for name in (_EXPLICIT if cluster == "none" else _EXPLICIT[1:])):
            return _explicit_settings(environment) | {"cluster_detection_method": "deactivate"}
    return None if cluster == "none" else {"cluster_detection_method": cluster}


def are_joined() -> bool:
    """Returns whether this process is one of a joined set. It neither imports JAX nor takes a device."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def join() -> None:
    """Joins the job's other processes, if the environment says that there are any. Call it before JAX computes."""
    settings = joining_settings(os.environ)
    if settings is None or are_joined():
        return
    import jax

    # With this service on, JAX swallows the SIGTERM by which a scheduler ends a job.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**settings)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the job's other processes: {error}") from error
    from_first(lambda: None)  # CPUs connect at their first exchange, and give up if a host comes to it late.


def is_first() -> bool:
    """Returns whether this is process 0, the only one that writes a run's folder."""
    return not are_joined() or sys.modules["jax"].process_index() == 0


def from_first(action: Callable[[], Result]) -> Result:
    """Runs `action` in process 0 alone, and gives every process its result or its refusal. All must call it."""
    if not are_joined():
        return action()
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all

    outcome: Any = None
    if is_first():
        try:
            outcome = action()
        except (InputError, OSError) as error:
            outcome = InputError(str(error))
    message = pickle.dumps(outcome)
    words = -(-int(broadcast_one_to_all(np.int32(len(message)))) // 4)
    padded = np.frombuffer(message.ljust(4 * words)[: 4 * words], np.uint32)
    outcome = pickle.loads(broadcast_one_to_all(padded).tobytes())
    if isinstance(outcome, InputError):
        raise outcome
    return outcome
