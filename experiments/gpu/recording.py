"""Records every program that a piece of work hands to JAX, as it would be lowered for a GPU.

JAX has no public way to watch its calls, so this replaces the function that compiles and runs a
program. It is known to work with the version of JAX that `constraints.txt` gives Python 3.11.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import pjit
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from experiments.gpu import h100

# The programs that run the network. A GPU's form of them would take a CPU hours, so they give
# made-up results.
_HEAVY_PROGRAMS = ("run_steps", "_vmapped", "_features", "_fresh_outputs", "_fixed_outputs")


class Program(NamedTuple):
    """A program that is lowered for CUDA, and the arguments whose memory its results may take."""

    name: str
    exported: jax.export.Exported
    donated: tuple[int, ...]

    def lower(self) -> jax.stages.Lowered:
        """The program on H100s, each of which holds all arguments, as in a run."""
        arguments = h100.place(self.exported.in_avals, self.exported.nr_devices)
        return jax.jit(self.exported.call, donate_argnums=self.donated).lower(*arguments)


@contextlib.contextmanager
def record_programs() -> Iterator[list[Program]]:
    """Gives a list that fills with the programs of the block. Those for the host are left out."""
    programs: list[Program] = []
    seen: set[ClosedJaxpr] = set()
    compile_and_run = pjit._pjit_call_impl_python

    def record_and_run(*arguments: Any, jaxpr: ClosedJaxpr, name: str, **options: Any) -> tuple:
        """Records a program when it is first called, and runs it or makes up its results."""
        is_for_host = jax.config.jax_default_device is not None
        if not is_for_host and jaxpr not in seen:
            seen.add(jaxpr)
            donated = tuple(np.flatnonzero(options["donated_invars"]).tolist())
            programs.append(Program(name, _export(jaxpr, arguments), donated))
        if name in _HEAVY_PROGRAMS:
            return _make_up_results(jaxpr, arguments), None, None, []
        return compile_and_run(*arguments, jaxpr=jaxpr, name=name, **options)

    jax.clear_caches()  # Or a program that has run before would run again unseen.
    with h100.trace_for_gpu(), mock.patch.object(pjit, "_pjit_call_impl_python", record_and_run):
        yield programs


def _export(jaxpr: ClosedJaxpr, arguments: Sequence[Any]) -> jax.export.Exported:
    return jax.export.export(jax.jit(jaxpr_as_fun(jaxpr)), platforms=["cuda"])(*arguments)


def _make_up_results(jaxpr: ClosedJaxpr, arguments: Sequence[Any]) -> list[jax.Array]:
    """Small random numbers, and zeros for whole numbers, on the devices of the arguments."""
    placed = (array for array in arguments if isinstance(array, jax.Array) and array.committed)
    sharding = next((array.sharding for array in placed), None)
    random = np.random.default_rng(0)
    results = [
        (random.random(result.shape, np.float32) * np.float32(0.01)).astype(result.dtype)
        for result in jaxpr.out_avals
    ]
    return jax.device_put(results, sharding)
