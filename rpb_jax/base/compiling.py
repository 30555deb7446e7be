"""What differs between platforms: the compiler's effort, loops, and where the host is.

On a CPU, compiling takes longer than training on a small table. Accelerators keep XLA's defaults.
"""

import enum
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError

Carry = TypeVar("Carry")
# The name of one of XLA's options, and its value.
_Option = tuple[str, bool | int | str]

# XLA's older code generator compiles much faster, and its code is about as quick.
_OLDER_GENERATOR = ("xla_cpu_use_fusion_emitters", False)
# XLA would stop at 256 bits, even where the processor has more.
_WIDE_VECTORS = ("xla_cpu_prefer_vector_width", 512)
# XLA would cut a program into 32 modules however few cores compile them, and each has its cost.
_MODULE_PER_CORE = ("xla_cpu_parallel_codegen_split_count", min(32, os.cpu_count() or 1))
# The older generator updates weights in place one number at a time. XLA's library of ready-made
# kernels uses vectors for that, and leaves less to compile. Only the first kind is not its default.
_LIBRARY_KINDS = ("ELTWISE", "REDUCE", "INDIVIDUAL_DOT", "INDIVIDUAL_CONVOLUTION")
_LIBRARY_KERNELS = (
    "xla_cpu_experimental_ynn_fusion_type",
    ",".join(f"LIBRARY_FUSION_TYPE_{kind}" for kind in _LIBRARY_KINDS),
)


class Runs(enum.Enum):
    """How much a program runs, with the options of XLA's CPU compiler that suit it.

    `ONCE` is hardly optimized, and `OFTEN` a little. `LONG` runs long enough to repay all of it.
    `OFTEN_TO_TRAIN` is quicker than `OFTEN` but rounds in another way, so it is not for measuring,
    whose counts stored runs must get again.
    """

    ONCE = (
        _OLDER_GENERATOR,
        ("xla_backend_optimization_level", 0),
        ("xla_llvm_disable_expensive_passes", True),
        ("xla_cpu_parallel_codegen_split_count", 1),
    )
    OFTEN = (
        _WIDE_VECTORS,
        _MODULE_PER_CORE,
        _OLDER_GENERATOR,
        ("xla_backend_optimization_level", 1),
    )
    OFTEN_TO_TRAIN = (*OFTEN, _LIBRARY_KERNELS)
    LONG = (_WIDE_VECTORS,)

    def options(self) -> dict[str, bool | int | str]:
        """The options that this version of XLA has, as `compiler_options` for a CPU's program."""
        if _are_options_known(*self.value):
            return dict(self.value)
        return dict(filter(_are_options_known, self.value))


def jit(runs: Runs, **options: Any) -> Callable[[Callable], Callable]:
    """A decorator like `jax.jit(**options)`, with only as much optimization as will pay."""

    def decorate(function: Callable) -> Callable:
        """Wraps the function so that the options apply to outermost calls on a CPU alone."""
        plain = jax.jit(function, **options)

        @functools.cache
        def jit_with_options() -> Callable:
            return jax.jit(function, compiler_options=runs.options(), **options)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Only the outermost `jit` may have options.
            if jax.default_backend() != "cpu" or is_inside_jit():
                return plain(*args, **kwargs)
            return jit_with_options()(*args, **kwargs)

        return call

    return decorate


def is_inside_jit() -> bool:
    """Whether a program is being traced. Only then does a call without inputs give a tracer."""
    return isinstance(_make_zero(), jax.core.Tracer)


def repeat(
    turn: Callable[[jax.Array, Carry], Carry],
    carry: Carry,
    most: int,
    count: ArrayLike | None = None,
) -> Carry:
    """`carry = turn(i, carry)` for each i below `count`, which may be traced, or else below `most`.

    On a GPU a loop with a traced bound waits for the host at every turn. So accelerators take
    `most` turns whatever the count, and drop the results of those that were not asked for.
    """
    if count is not None and jax.default_backend() == "cpu":
        return jax.lax.fori_loop(np.int32(0), jnp.asarray(count, np.int32), turn, carry)

    def take_turn(carry: Carry, index: jax.Array) -> tuple[Carry, None]:
        after = turn(index, carry)
        if count is not None:
            after = jax.tree.map(functools.partial(jax.lax.select, index < count), after, carry)
        return after, None

    return jax.lax.scan(take_turn, carry, jnp.arange(most, dtype=np.int32))[0]


def get_host_device() -> jax.Device:
    """The CPU, on which certificates are computed. Refuses platforms on which JAX cannot start."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except (RuntimeError, AssertionError) as error:  # JAX asserts that it found some device.
        platforms = jax.config.values["jax_platforms"] or ""
        cause = str(error).partition("\n")[0] or "it finds no such device"
        raise RpbError(
            f"JAX cannot work with JAX_PLATFORMS={platforms} ({cause}): unset "
            "that, or name cpu and only such accelerators as this machine has, as in cuda,cpu"
        ) from error


@jax.jit
def _make_zero() -> jax.Array:
    return jax.lax.iota(np.int32, 1)


@functools.cache
def _are_options_known(*options: _Option) -> bool:
    """Whether XLA accepts all these options, which come and go between its versions."""
    try:
        with jax.default_device(get_host_device()):
            compiler_options: dict[str, Any] = dict(options)
            jax.jit(lambda: ()).lower().compile(compiler_options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
