"""The rival of a comparison: an exact paired test on a fixed number of random, labelled rows.

It is the exact unconditional test of a difference of paired proportions, with outcomes ordered by
the score statistic. It gets all of δ. Its size is maximised over a grid of rates of disagreement,
which can only flatter it.
"""

import numpy as np
from scipy import stats

# The size of the grid of rates of disagreement.
_RATES = 40
_BISECTIONS = 16
# Sums over the number of disagreements leave out this much probability at each end.
_TAIL = 1e-7


def compute_score(lost: np.ndarray, won: np.ndarray, n: int, margin: float) -> np.ndarray:
    """Returns the score statistic for the hypothesis that the new error is `margin` above the old.

    Of n rows, only the new model errs on `lost` and only the old one on `won`. A low score speaks
    for the new model.
    """
    linear = (2 * n - lost + won) * margin - lost - won
    likeliest_won = (np.sqrt(linear**2 + 8 * n * won * margin * (1 - margin)) - linear) / (4 * n)
    return (lost - won - n * margin) / np.sqrt(n * (2 * likeliest_won + margin * (1 - margin)))


def count_allowed_losses(n: int, margin: float, critical: float) -> np.ndarray:
    """Tabulates the test that passes a score of at most `critical`, by bisection.

    Entry k is for k rows on which just one model errs. It says on how many of them at most that may
    be the new model, and is −1 if the test fails even with none.
    """
    totals = np.arange(n + 1)
    passing = np.full(n + 1, -1)
    failing = totals + 1
    while np.any(failing - passing > 1):
        middle = np.maximum((passing + failing) // 2, 0)
        passes = compute_score(middle, totals - middle, n, margin) <= critical
        is_open = failing - passing > 1
        passing = np.where(is_open & passes, middle, passing)
        failing = np.where(is_open & ~passes, middle, failing)
    return passing


def compute_chance_to_pass(allowed: np.ndarray, lost: float, won: float) -> float:
    """Returns the probability of passing a test that `count_allowed_losses` tabulated.

    `lost` and `won` are the true rates at which only the new model errs, and only the old one.
    """
    n = len(allowed) - 1
    rate = min(lost + won, 1.0)
    if rate == 0:
        return float(allowed[0] >= 0)
    low, high = stats.binom.ppf([_TAIL, 1 - _TAIL], n, rate).astype(int)
    totals = np.arange(low, high + 1)
    passing = stats.binom.cdf(allowed[totals], totals, lost / (lost + won))
    return float(stats.binom.pmf(totals, n, rate) @ passing)


def find_test(n: int, margin: float, delta: float) -> np.ndarray:
    """Returns `count_allowed_losses` for the largest critical value whose size is at most δ."""
    rates = np.geomspace(margin, 1, _RATES)

    def compute_size(critical: float) -> float:
        allowed = count_allowed_losses(n, margin, critical)
        return max(
            compute_chance_to_pass(allowed, lost=(rate + margin) / 2, won=(rate - margin) / 2)
            for rate in rates
        )

    valid = -8.0
    invalid = 0.0
    for _ in range(_BISECTIONS):
        middle = (valid + invalid) / 2
        if compute_size(middle) <= delta:
            valid = middle
        else:
            invalid = middle
    return count_allowed_losses(n, margin, valid)


def count_rows_needed(lost: float, won: float, margin: float, delta: float, power: float) -> int:
    """Returns, to within 1%, how many random rows the test needs to pass with chance `power`."""

    def is_enough(n: int) -> bool:
        return compute_chance_to_pass(find_test(n, margin, delta), lost, won) >= power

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
