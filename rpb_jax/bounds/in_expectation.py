"""Bounds on averages over all possible samples. None of them is a certificate.

They have no δ and say nothing about the classifier trained on one particular sample. They return
gaps and regrets, never a risk. All are for losses in [0, 1] and n i.i.d. examples.
"""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    is_size,
    nan_unless,
)
from rpb_jax.bounds._elementary import divide, exp, log1p
from rpb_jax.bounds._rounding import round_down, round_up

__all__ = ["generalization_gap", "mutual_information_gap", "selection_regret"]


@compiled
def generalization_gap(expected_kl: Numbers, *, n: Numbers) -> jax.Array:
    """E[L − L̂] ≤ √(E[KL]/(2n)), with both averages over samples. Not a certificate.

    The prior is independent of the sample. The KL of one run is not E[KL].

    Source: Catoni (2007); the constant is that of Hoeffding's lemma.

    >>> print(f"{generalization_gap(20.0, n=1000):.4f}")
    0.1000
    """
    kl, n = as_floats(expected_kl, n)
    return nan_unless(is_size(n) & (kl >= 0), round_up(jnp.sqrt(round_up(divide(kl, 2 * n)))))


def mutual_information_gap(information: Numbers, *, n: Numbers) -> jax.Array:
    """E[L − L̂] ≤ √(I/(2n)), with I the mutual information in nats. Not a certificate.

    I is between the sample and the classifier drawn. This is `generalization_gap` at its best
    prior, the posterior averaged over samples.

    Source: Russo and Zou (2019).

    >>> print(f"{mutual_information_gap(0.2, n=1000):.4f}")
    0.0100
    """
    return generalization_gap(information, n=n)


@compiled
def selection_regret(*, classifiers: Numbers, gap: Numbers, n: Numbers) -> jax.Array:
    """E[L(chosen)] − min L ≤ 16/(nΔ)·ln(1 + M·exp(−nΔ²/32)). Not a certificate.

    The classifier with the least empirical risk is chosen among M = `classifiers`. Δ = `gap` in
    (0, 1] is the smallest positive difference between a true risk and the best one.

    Source: Alquier (2021), User-friendly introduction to PAC-Bayes bounds.

    >>> print(f"{selection_regret(classifiers=2, gap=0.14, n=10_000):.2e}")
    4.99e-05
    """
    count, gap, n = as_floats(classifiers, gap, n)
    mass = round_up(count * round_up(exp(-round_down(n * gap * gap / 32))))
    valid = is_size(count) & is_size(n) & is_probability(gap) & (gap > 0)
    return nan_unless(valid, round_up(divide(16, n * gap) * log1p(mass)))
