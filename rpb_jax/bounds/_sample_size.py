"""How many labelled examples a test-set bound needs."""

import bisect
import math
import numbers
from collections.abc import Callable
from fractions import Fraction

import jax

from rpb_jax.bounds._binomial import binomial_tail_bound
from rpb_jax.errors import RpbError

_MOST_EXAMPLES = 10**10


def examples_needed(target: float, *, error: float = 0.0, delta: float) -> int:
    """How many examples `binomial_tail_bound` needs to reach `target`, to within a few.

    A classifier whose true error is `error` shows more than that in about half of all samples, so
    plan with a pessimistic one. This function takes plain numbers and does not work under `jit`.

    Args:
      target: The bound to reach.
      error: The error that the examples will show. Their count of errors is rounded up.
      delta: The probability with which the bound may fail.

    >>> examples_needed(0.01, delta=0.05), examples_needed(0.05, error=0.03, delta=0.05)
    (299, 361)
    """
    given = target, error, delta
    if not all(isinstance(x, numbers.Real) for x in given) or not (
        0 <= error < target < 1 and 0 < delta < 1
    ):
        raise RpbError(f"numbers with 0 <= error < target < 1 and 0 < delta < 1 are due: {given}")
    rate = Fraction(str(error))

    def suffices(errors: int, n: int) -> bool:
        if n > _MOST_EXAMPLES:
            raise RpbError(
                f"a target of {target} at an error of {error} needs billions of examples"
            )
        with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return bool(binomial_tail_bound(errors, n=n, delta=float(delta)) <= target)

    # The bound jumps up with each further error, so first find the errors and then the size.
    errors = _least(lambda k: suffices(k, math.floor(k / rate))) if rate else 0
    return _least(lambda n: suffices(errors, n))


def _least(holds: Callable[[int], bool]) -> int:
    """The least positive number at which a condition holds that stays true from there on."""
    limit = 1
    while not holds(limit):
        limit *= 2
    return bisect.bisect_left(range(limit), True, lo=limit // 2 + 1, key=holds) if limit > 1 else 1
