"""`jax.jit` with the compiler's effort matched to how long a program will run.

On a CPU, compiling takes longer than training on a small table. Accelerators keep XLA's defaults.
"""

import contextlib
import contextvars
import enum
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

# XLA's older code generator compiles much faster, and its code is about as quick.
_OLDER_GENERATOR = ("xla_cpu_use_fusion_emitters", False)
_rehearsal: contextvars.ContextVar[threading.Thread] = contextvars.ContextVar("rehearsal")


class Runs(enum.Enum):
    """How much a program runs, with the options of XLA's CPU compiler that suit it."""

    ONCE = (
        _OLDER_GENERATOR,
        ("xla_backend_optimization_level", 0),
        ("xla_llvm_disable_expensive_passes", True),
        ("xla_cpu_parallel_codegen_split_count", 1),
    )
    OFTEN = (_OLDER_GENERATOR, ("xla_backend_optimization_level", 1))
    LONG = ()

    def options(self) -> dict[str, Any]:
        """Those that this version of XLA has, as `compiler_options` for a program on the CPU."""
        return dict(filter(_is_known, self.value))


def jit(runs: Runs, **options: Any) -> Callable[[Callable], Callable]:
    """A decorator like `jax.jit(**options)`, with only as much optimization as will pay."""

    def decorate(function: Callable) -> Callable:
        plain = jax.jit(function, **options)

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            results = function(*args, **kwargs)
            # Compiling comes next, and leaves Python free for seconds.
            if runs is not Runs.ONCE and (thread := _rehearsal.get(None)) and not thread.ident:
                thread.start()
            return results

        @functools.cache
        def tuned() -> Callable:
            return jax.jit(traced, compiler_options=runs.options(), **options)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Only the outermost `jit` may have options. Inside another, even a constant is traced.
            is_plain = jax.default_backend() != "cpu" or isinstance(_zero(), jax.core.Tracer)
            return (plain if is_plain else tuned())(*args, **kwargs)

        return call

    return decorate


@contextlib.contextmanager
def rehearsing(later_work: Callable[[], object]) -> Iterator[None]:
    """Has another thread compile the programs of `later_work`, while this one compiles its own.

    The work is done once for nothing, and only if something is compiled in this context. With
    several devices it is left out, since their programs must all start in one order.
    """

    def rehearse() -> None:
        # Whatever fails here will fail again in the real work, which reports it.
        with contextlib.suppress(Exception):
            later_work()

    if jax.device_count() > 1:
        yield
        return
    token = _rehearsal.set(thread := threading.Thread(target=rehearse))
    try:
        yield
    finally:
        _rehearsal.reset(token)
        if thread.ident:
            thread.join()


@jax.jit
def _zero() -> jax.Array:
    return jax.lax.iota(np.int32, 1)


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go between versions."""
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: ()).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True
