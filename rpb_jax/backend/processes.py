"""What several processes need to act as one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np

from rpb_jax.base.compiling import get_host_device
from rpb_jax.base.errors import RpbError

TreeOfArrays = TypeVar("TreeOfArrays")

# JAX's names for the ways in which processes find each other.
CLUSTERS = {"slurm": "slurm", "tpu": "gcetpu", "gke_tpu": "gketpu"}
# What `srun` sets for each task.
_SLURM_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_NTASKS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
)

# Sent in place of a length, if the first process has read nothing.
_NO_CONTENT = -1

# The second keeps the compilation cache from answering with a program that has call stacks.
_WITHOUT_CALL_STACKS = {
    "jax_traceback_in_locations_limit": 0,
    "jax_compilation_cache_include_metadata_in_key": True,
}


def join_processes(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    cluster: str | None = None,
) -> None:
    """Joins the other processes of a run. With no argument there are none.

    Args:
      coordinator: HOST:PORT of process 0, which listens on that address alone.
      num_processes: How many there are.
      process_id: This one's number, from 0.
      cluster: One of `CLUSTERS`, which is asked for whichever of the three is not given. Slurm's
        tasks then get one GPU each. Without it, nothing in the surroundings is probed.
    """
    if any(given is not None for given in (coordinator, num_processes, process_id, cluster)):
        _check_cluster_settings(coordinator, num_processes, process_id, cluster)
        _connect_processes(coordinator, num_processes, process_id, cluster)
    # Starts JAX, so that a platform that is missing stops the run before any work.
    get_host_device()


def _check_cluster_settings(
    coordinator: str | None, num_processes: int | None, process_id: int | None, cluster: str | None
) -> None:
    """Refuses settings by which the processes cannot find each other."""
    if cluster is None:
        if not coordinator or process_id is None or not 0 <= process_id < (num_processes or 0):
            raise RpbError(
                "several processes need --coordinator, --num_processes and a --process_id below "
                "that, or --cluster"
            )
    elif cluster not in CLUSTERS:
        raise RpbError(f"--cluster must be one of {', '.join(CLUSTERS)}, not {cluster!r}")
    elif cluster == "slurm":
        missing = [name for name in _SLURM_VARIABLES if name not in os.environ]
        if missing:
            raise RpbError(
                f"--cluster=slurm needs a task that srun started: {missing[0]} is not set"
            )
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise RpbError(f"--coordinator must be HOST:PORT, not {coordinator!r}")


def _connect_processes(
    coordinator: str | None, num_processes: int | None, process_id: int | None, cluster: str | None
) -> None:
    """Starts JAX's distributed runtime, and waits for the other processes."""
    # Only process 0 would write the cache. Next time it would skip compiling, while the others
    # wait for its share of tuning the GPUs' kernels.
    jax.config.update("jax_enable_compilation_cache", False)
    # That service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    # Under Slurm JAX takes the device numbered SLURM_LOCALID, which a task with one GPU lacks.
    names_devices = "JAX_LOCAL_DEVICE_IDS" in os.environ
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    sees_one_gpu = visible_gpus != "" and "," not in visible_gpus
    takes_first_device = cluster == "slurm" and sees_one_gpu and not names_devices
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=[0] if takes_first_device else None,
            cluster_detection_method="deactivate" if cluster is None else CLUSTERS[cluster],
            coordinator_bind_address=coordinator,
        )
    except (ValueError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise RpbError(f"the processes could not find each other ({cause})") from error


def is_first_process() -> bool:
    """Whether this process reads and writes the files: the one that was started as number 0.

    On a TPU pod `jax.process_index()` may be another number, and may change on a restart.
    """
    if not jax.distributed.is_initialized():
        return jax.process_index() == 0
    # JAX has no public way to ask for the number that `initialize` was given.
    from jax._src.distributed import global_state

    return global_state.process_id == 0


@contextlib.contextmanager
def suspend_users_mesh() -> Iterator[None]:
    """Suspends a user's `jax.set_mesh`, which would apply to our programs and their own mesh."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(None) if has_mesh else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def keep_programs_identical() -> Iterator[None]:
    """Has all processes compile the very same programs, from whichever line or path they call.

    A compiled program records the Python call stack, and jax 0.12 tags the messages between CPU
    processes with a hash of the program. With unequal tags each waits for the other.
    """
    settings = _WITHOUT_CALL_STACKS if jax.process_count() > 1 else {}
    before = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    try:
        with suspend_users_mesh():
            yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@keep_programs_identical()
def broadcast_from_first_process(tree: TreeOfArrays) -> TreeOfArrays:
    """The first process's arrays in place of these, so that all go on with the same rounding."""
    if jax.process_count() == 1:
        return tree
    from jax.experimental import multihost_utils

    def broadcast(leaf: np.ndarray) -> np.ndarray:
        # As bytes: 64-bit numbers would be narrowed on the way.
        leaf = np.asarray(leaf)
        own = np.frombuffer(leaf.tobytes(), np.uint8)
        sent = multihost_utils.broadcast_one_to_all(own, is_source=is_first_process())
        return np.asarray(sent, np.uint8).view(leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(broadcast, tree)


def read_by_first(read: Callable[[], bytes | None]) -> bytes | None:
    """What `read` gives in the first process, so that hosts need share no disk. All must ask."""
    content = read() if is_first_process() else None
    if jax.process_count() == 1:
        return content
    # The others need the length first, since all must pass an array of one shape.
    own_size = _NO_CONTENT if content is None else len(content)
    size = int(broadcast_from_first_process(np.array(own_size)))
    if size == _NO_CONTENT:
        return None
    if size == 0:
        return b""
    own_bytes = bytes(size) if content is None else content
    return broadcast_from_first_process(np.frombuffer(own_bytes, np.uint8)).tobytes()


@keep_programs_identical()
def holds_in_any_process(condition: bool) -> bool:
    """Whether the condition holds in at least one process. All of them must ask."""
    if jax.process_count() == 1:
        return condition
    from jax.experimental import multihost_utils

    return bool(np.any(multihost_utils.process_allgather(np.array(condition))))
