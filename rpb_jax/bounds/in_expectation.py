"""Bounds on averages over all possible samples. None of them is a certificate.

They have no δ and say nothing about the classifier trained on one particular sample. They return
gaps and regrets, never a risk. All are for losses in [0, 1] and n i.i.d. examples.
"""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    is_probability,
    is_size,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._elementary import divide, exp, log1p
from rpb_jax.bounds._rounding import round_down, round_up

__all__ = ["generalization_gap", "mutual_information_gap", "selection_regret"]


@jit_with_floats
def generalization_gap(expected_kl: Numbers, *, n: Numbers) -> jax.Array:
    """E[L − L̂] ≤ √(E[KL]/(2n)), with both averages over samples. Not a certificate.

    Source: Catoni (2007); the constant is that of Hoeffding's lemma.

    Args:
      expected_kl: E[KL], for a prior that is independent of the sample. The KL of one run is not
        this average.
      n: The number of examples in a sample.

    >>> print(f"{generalization_gap(20.0, n=1000):.4f}")
    0.1000
    """
    kl, n = as_floats(expected_kl, n)
    valid = is_size(n) & (kl >= 0)
    squared_gap = round_up(divide(kl, 2 * n))
    return nan_unless(valid, round_up(jnp.sqrt(squared_gap)))


def mutual_information_gap(information: Numbers, *, n: Numbers) -> jax.Array:
    """E[L − L̂] ≤ √(I/(2n)), with I the mutual information. Not a certificate.

    This is `generalization_gap` at its best prior, the posterior averaged over samples.

    Source: Russo and Zou (2019).

    Args:
      information: I in nats, between the sample and the classifier that is drawn.
      n: The number of examples in a sample.

    >>> print(f"{mutual_information_gap(0.2, n=1000):.4f}")
    0.0100
    """
    return generalization_gap(information, n=n)


@jit_with_floats
def selection_regret(*, classifiers: Numbers, gap: Numbers, n: Numbers) -> jax.Array:
    """E[L(chosen)] − min L ≤ 16/(nΔ)·ln(1 + M·exp(−nΔ²/32)). Not a certificate.

    The classifier with the least empirical risk is chosen.

    Source: Alquier (2021), User-friendly introduction to PAC-Bayes bounds.

    Args:
      classifiers: M, the number of classifiers to choose from.
      gap: Δ in (0, 1], the smallest positive difference between a true risk and the best one.
      n: The number of examples in a sample.

    >>> print(f"{selection_regret(classifiers=2, gap=0.14, n=10_000):.2e}")
    4.99e-05
    """
    classifiers, gap, n = as_floats(classifiers, gap, n)
    exponent = round_down(n * gap * gap / 32)
    weight_of_others = round_up(classifiers * round_up(exp(-exponent)))
    valid = is_size(classifiers) & is_size(n) & is_probability(gap) & (gap > 0)
    return nan_unless(valid, round_up(divide(16, n * gap) * log1p(weight_of_others)))
