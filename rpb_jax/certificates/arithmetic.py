"""Evaluates many bounds at once, in float64 on the host, with few compiled programs.

A `Request` names a function of `rpb_jax.bounds` and its arguments. `evaluate` stacks the requests
for one function into blocks of one fixed size, so each function is compiled once in a process,
whatever the number of stages, claims or examples.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from rpb_jax import bounds
from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._binomial import upper_tail
from rpb_jax.bounds._excess import event_bound
from rpb_jax.certificates.ledger import EVENTS, Use, round_down

Key = TypeVar("Key", bound=Hashable)

_BLOCK = 8


class Request(NamedTuple):
    """One bound to compute: a function that broadcasts, and its keyword arguments."""

    function: Callable[..., Any]
    arguments: dict[str, Any]


def evaluate(requests: Mapping[Key, Request]) -> dict[Key, float]:
    """The value of every request, under the same keys."""
    groups: dict[tuple[Any, ...], list[Key]] = collections.defaultdict(list)
    for key, (function, arguments) in requests.items():
        shapes = tuple((name, _shape_or_none(value)) for name, value in arguments.items())
        groups[function, shapes].append(key)
    values: dict[Key, float] = {}
    for (function, shapes), keys in groups.items():
        for start in range(0, len(keys), _BLOCK):
            block = keys[start : start + _BLOCK]
            rows = [requests[key].arguments for key in block + block[-1:] * (_BLOCK - len(block))]
            columns = {
                name: None if shape is None else [row[name] for row in rows]
                for name, shape in shapes
            }
            results = on_host(function, columns)
            if np.isnan(results).any():
                raise RpbError("the evidence gives no bound: one of its numbers is out of range")
            values.update(zip(block, results.tolist(), strict=False))
    return values


def _shape_or_none(value: Any) -> tuple[int, ...] | None:
    return None if value is None else np.shape(value)


def on_host(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Calls a function of `rpb_jax.bounds` as one program, with NumPy arrays in and out."""
    arrays = {
        name: None if value is None else np.asarray(value, np.float64)
        for name, value in arguments.items()
    }
    with _float64_on_host():
        return jax.device_get(_program(function)(arrays))


@functools.cache
def _program(function: Callable[..., Any]) -> Callable[..., Any]:
    # These programs run for a millisecond, so compiling them is all the cost.
    options = compiling.Runs.ONCE.options()
    return jax.jit(lambda arguments: function(**arguments), compiler_options=options)


@contextlib.contextmanager
def _float64_on_host() -> Iterator[None]:
    """Runs the bound functions in float64 on the CPU: accelerators may have no float64."""
    with jax.enable_x64(True), jax.default_device(compiling.host_device()):
        yield


def fraction_up(count: int, total: int) -> float:
    """count/total, rounded up."""
    return abs(round_down(Fraction(-count, total)))


def event(
    counts: Sequence[int], use: Use, *, kl: float, n: int, delta: float, delta_mc: float | None
) -> Request:
    """PAC-Bayes-kl for one of the `EVENTS`. Without `delta_mc` there is no sampling step."""
    arguments = {
        "counts": counts,
        "event": EVENTS.index(use),
        "kl": kl,
        "n": n,
        "delta": delta,
        "delta_mc": 1.0 if delta_mc is None else delta_mc,
        "single": delta_mc is None,
    }
    return Request(event_bound, arguments)


def exact_kl(hits: int, m: int, *, kl: float, n: int, delta: float) -> Request:
    """PAC-Bayes-kl on the frequency hits/m, without a term for the sampling of classifiers."""
    return event((m - hits, hits, 0, 0), "posterior_errs", kl=kl, n=n, delta=delta, delta_mc=None)


def held_out_kl(hits: int, m: int, *, n: int, delta: float) -> Request:
    """The kl inequality, for a classifier that never saw the n examples."""
    return Request(bounds.kl_bound, {"p_hat": fraction_up(hits, m), "n": n, "delta": delta})


def binomial_tail(errors: int, n: int, delta: float) -> Request:
    """The exact binomial tail, for one network that never saw the n examples."""
    return Request(upper_tail, {"errors": errors, "n": n, "delta": delta})
