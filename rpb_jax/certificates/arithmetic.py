"""Evaluates many bounds at once, in float64 on the host, with few compiled programs.

A `BoundRequest` names a function of `rpb_jax.bounds` and its arguments. `evaluate` stacks the
requests for one function into blocks of one fixed size, so each is compiled once in a process,
whatever the number of stages, claims or examples.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from rpb_jax import bounds
from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._binomial import bound_checked_binomial_tail
from rpb_jax.bounds._excess import bound_event_probability
from rpb_jax.certificates.ledger import EVENTS, Use, round_fraction_up

RequestKey = TypeVar("RequestKey", bound=Hashable)

_REQUESTS_PER_BLOCK = 8


class BoundRequest(NamedTuple):
    """One bound that is still to be computed.

    Attributes:
      function: One of `rpb_jax.bounds` that broadcasts over a first axis of all its arguments.
      arguments: Its keyword arguments: numbers, sequences of numbers, or None.
    """

    function: Callable[..., jax.Array]
    arguments: dict[str, Any]


def evaluate(requests: Mapping[RequestKey, BoundRequest]) -> dict[RequestKey, float]:
    """Computes the bound of every request, and returns them under the same keys.

    A bound of NaN, which stands for an argument out of range, is refused.
    """
    keys_by_program: dict[Hashable, list[RequestKey]] = collections.defaultdict(list)
    for key, request in requests.items():
        keys_by_program[_identify_program(request)].append(key)
    values: dict[RequestKey, float] = {}
    for keys in keys_by_program.values():
        for start in range(0, len(keys), _REQUESTS_PER_BLOCK):
            block = keys[start : start + _REQUESTS_PER_BLOCK]
            results = _evaluate_block([requests[key] for key in block])
            values.update(zip(block, results, strict=True))
    return values


def evaluate_one(request: BoundRequest) -> float:
    """Computes the bound of a single request, as `evaluate` does."""
    return _evaluate_block([request])[0]


def _identify_program(request: BoundRequest) -> Hashable:
    """Returns what requests must have in common to be stacked: the function, and the shapes."""
    shapes = tuple(
        (name, None if value is None else np.shape(value))
        for name, value in request.arguments.items()
    )
    return request.function, shapes


def _evaluate_block(requests: list[BoundRequest]) -> list[float]:
    """Computes up to a block of requests for one program. Copies of the last one fill the block."""
    last = requests[-1]
    padded = requests + [last] * (_REQUESTS_PER_BLOCK - len(requests))
    columns = {
        name: None if value is None else [request.arguments[name] for request in padded]
        for name, value in last.arguments.items()
    }
    results = call_on_host(last.function, columns)
    if np.isnan(results).any():
        raise RpbError("the evidence gives no bound: one of its numbers is out of range")
    return results.tolist()[: len(requests)]


def call_on_host(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Calls a function of `rpb_jax.bounds` as one program, and returns its results as NumPy arrays.

    It runs in float64 on the CPU, since accelerators may have no float64.
    """
    arrays = {
        name: None if value is None else np.asarray(value, np.float64)
        for name, value in arguments.items()
    }
    with jax.enable_x64(True), jax.default_device(compiling.get_host_device()):
        return jax.device_get(_jit_bound(function)(arrays))


@functools.cache
def _jit_bound(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` under `jit`, taking its keyword arguments as one dict."""
    # These programs run for a millisecond, so compiling them is all the cost.
    options = compiling.Runs.ONCE.options()
    return jax.jit(lambda arguments: function(**arguments), compiler_options=options)


def divide_rounding_up(count: int, total: int) -> float:
    """Returns the smallest float that is not below count/total."""
    return round_fraction_up(Fraction(count, total))


def request_event_bound(
    counts: Sequence[int], use: Use, *, kl: float, n: int, delta: float, delta_mc: float | None
) -> BoundRequest:
    """Requests the PAC-Bayes-kl bound (the paper's Theorem 1) on the probability of one event.

    Args:
      counts: The four numbers of a `Counts`.
      use: Which of the `EVENTS` is bounded.
      kl: The KL, or a single network's log-ratio.
      n: The number of examples.
      delta: The share for the sampling of examples.
      delta_mc: The share for the sampling of classifiers; None if there is no such step to pay for.
    """
    arguments = {
        "counts": counts,
        "event": EVENTS.index(use),
        "kl": kl,
        "n": n,
        "delta": delta,
        "delta_mc": 1.0 if delta_mc is None else delta_mc,
        "single": delta_mc is None,
    }
    return BoundRequest(bound_event_probability, arguments)


def request_anytime_kl_bound(errors: int, outcomes: int, *, n: int, delta: float) -> BoundRequest:
    """Requests a test-set bound on the rate errors/outcomes that holds for all n at once.

    It is PAC-Bayes-kl with a KL of 0 and no sampling step, whose ln(2√n/δ) pays for looking at it
    after every batch. The classifier must never have seen the n examples.
    """
    counts = (outcomes - errors, errors, 0, 0)
    return request_event_bound(counts, "posterior_errs", kl=0.0, n=n, delta=delta, delta_mc=None)


def request_test_set_kl_bound(errors: int, outcomes: int, *, n: int, delta: float) -> BoundRequest:
    """Requests the kl inequality (the paper's Theorem 2) on the rate errors/outcomes.

    The classifier must never have seen the n examples. It may be drawn several times for each.
    """
    rate = divide_rounding_up(errors, outcomes)
    return BoundRequest(bounds.kl_bound, {"p_hat": rate, "n": n, "delta": delta})


def request_binomial_tail(errors: int, n: int, delta: float) -> BoundRequest:
    """Requests the exact binomial upper bound, for one network that never saw the n examples."""
    return BoundRequest(bound_checked_binomial_tail, {"errors": errors, "n": n, "delta": delta})
