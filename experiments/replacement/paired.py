"""The rival of a comparison: an exact paired test on a fixed number of random, labelled rows.

It is the exact unconditional test of a difference of paired proportions, with outcomes ordered by
the score statistic. It gets all of δ. Its size is maximised over a grid of rates of disagreement,
which can only flatter it.
"""

import numpy as np
from scipy import stats

_RATES = 40
_BISECTIONS = 16
_TAIL = 1e-7


def score(lost: np.ndarray, won: np.ndarray, n: int, margin: float) -> np.ndarray:
    """The score statistic against the hypothesis that the new error is `margin` above the old."""
    linear = (2 * n - lost + won) * margin - lost - won
    likeliest_won = (np.sqrt(linear**2 + 8 * n * won * margin * (1 - margin)) - linear) / (4 * n)
    return (lost - won - n * margin) / np.sqrt(n * (2 * likeliest_won + margin * (1 - margin)))


def count_allowed_losses(n: int, margin: float, critical: float) -> np.ndarray:
    """For each number of rows on which just one model errs, the most losses that pass; or −1."""
    totals = np.arange(n + 1)
    passing = np.full(n + 1, -1)
    failing = totals + 1
    while np.any(failing - passing > 1):
        middle = np.maximum((passing + failing) // 2, 0)
        passes = score(middle, totals - middle, n, margin) <= critical
        is_open = failing - passing > 1
        passing = np.where(is_open & passes, middle, passing)
        failing = np.where(is_open & ~passes, middle, failing)
    return passing


def chance_to_pass(allowed: np.ndarray, lost: float, won: float) -> float:
    """The probability of passing, if only the new and only the old model err at these rates."""
    n = len(allowed) - 1
    rate = min(lost + won, 1.0)
    if rate == 0:
        return float(allowed[0] >= 0)
    low, high = stats.binom.ppf([_TAIL, 1 - _TAIL], n, rate).astype(int)
    totals = np.arange(low, high + 1)
    passing = stats.binom.cdf(allowed[totals], totals, lost / (lost + won))
    return float(stats.binom.pmf(totals, n, rate) @ passing)


def find_test(n: int, margin: float, delta: float) -> np.ndarray:
    """`count_allowed_losses` for the largest critical value whose size is at most δ."""
    rates = np.geomspace(margin, 1, _RATES)

    def size(critical: float) -> float:
        allowed = count_allowed_losses(n, margin, critical)
        return max(chance_to_pass(allowed, (r + margin) / 2, (r - margin) / 2) for r in rates)

    valid = -8.0
    invalid = 0.0
    for _ in range(_BISECTIONS):
        middle = (valid + invalid) / 2
        if size(middle) <= delta:
            valid = middle
        else:
            invalid = middle
    return count_allowed_losses(n, margin, valid)


def count_rows_needed(lost: float, won: float, margin: float, delta: float, power: float) -> int:
    """The number of random rows with which the test passes with this probability, to within 1%."""

    def is_enough(n: int) -> bool:
        return chance_to_pass(find_test(n, margin, delta), lost, won) >= power

    enough = 16
    while not is_enough(enough):
        enough *= 2
    too_few = enough // 2
    while enough - too_few > max(1, enough / 100):
        middle = (too_few + enough) // 2
        if is_enough(middle):
            enough = middle
        else:
            too_few = middle
    return enough
