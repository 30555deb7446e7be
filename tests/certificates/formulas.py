"""The certificate's formulas once more, with SciPy, to compare with."""

import math

import numpy as np
from scipy import optimize, special


def upper(p, epsilon):
    def excess(q):
        return special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q) - epsilon

    return optimize.brentq(excess, p, 1 - 1e-15, xtol=1e-15)


def raised(count, *, kl, n, m, d, d_mc):
    sampled = upper(count / m, math.log(1 / d_mc) / m)
    return upper(sampled, (kl + math.log(2 * math.sqrt(n) / d)) / n)


def three_events(counts, **sizes):
    errs = counts.posterior_only + counts.both
    events = (counts.total - counts.reference_only, errs, counts.posterior_only)
    return [raised(count, m=counts.total, **sizes) for count in events]


def betting(counts, bets, *, kl, d, gamma=0, draws=None):
    outcomes = counts.neither, counts.posterior_only, counts.reference_only, counts.both
    sizes = np.array(bets.sizes)
    n = counts.total / (draws or 1)
    costs = -np.log1p(-np.outer(sizes, [0, 1, -gamma, 1 - gamma]))
    if draws:
        costs = -np.log1p(-costs / draws)

    def surplus(mean):
        logs = -n * np.log1p(-sizes * mean) - costs @ outcomes - kl
        return special.logsumexp(logs, b=bets.weights) + math.log(d)

    return optimize.brentq(surplus, -1, 1, xtol=1e-15)
