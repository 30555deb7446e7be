"""H100s that exist only as a description, for which XLA can compile but on which nothing runs."""

import contextlib
import functools
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

# The SXM model. Its memory and bandwidth are the nominal 80 GB and 3.35 TB/s. The other figures are
# the device's own, as the OpenXLA project records them in `target_config/specs/h100_sxm.txtpb`.
_FIGURES = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def load_compiler(folder: pathlib.Path, devices: int) -> None:
    """Lets JAX find the CUDA plugin in this folder. Call it before JAX has done any work.

    Whatever does run, runs on as many CPU devices as there are H100s.
    """
    tools = folder.resolve() / "nvidia" / "cuda_nvcc"
    if not tools.is_dir():
        sys.exit(f"{folder} has no CUDA compiler: `make cuda-compiler` installs one in build/cuda")
    sys.path.append(str(folder.resolve()))
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={tools}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)


@contextlib.contextmanager
def trace_for_gpu() -> Iterator[None]:
    """Inside, the package takes the branches that it takes on a GPU, with an H100's memory."""
    memory = {"bytes_limit": _FIGURES["device_memory_size"] * 3 // 4}  # What JAX takes of it.
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(jax.Device, "memory_stats", lambda _: memory),
    ):
        yield


@functools.cache
def make_mesh(devices: int) -> Mesh:
    """A number of H100s in one host, along the axis "examples"."""
    figures = " ".join(f"{name}: {value}" for name, value in _FIGURES.items())
    description = (
        f"gpu_device_info {{ {figures} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100" '
        "dnn_version_info { major: 9 minor: 8 }"
    )
    host = topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=f"1x1x{devices}"
    )
    return Mesh(np.array(host.devices), ("examples",), axis_types=(AxisType.Auto,))


def place(shapes: Any, devices: int, *, by_rows: bool = False) -> Any:
    """A PyTree of shapes, as arrays that every H100 holds whole, or that they divide by rows."""
    spec = PartitionSpec("examples") if by_rows else PartitionSpec()
    sharding = NamedSharding(make_mesh(devices), spec)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes
    )
