"""Catoni's bound with a prior localized by the empirical risk."""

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
from rpb_jax.bounds._complexity import complexity
from rpb_jax.bounds._rounding import round_down, round_up


@compiled
def localized_bound(
    empirical_risk: Numbers,
    *,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    lam: Numbers,
    xi: Numbers,
    log_partition: Numbers = 0.0,
) -> jax.Array:
    """L ≤ ((1−ξ)λL̂ + KL_loc + (1+ξ)·ln(2/δ))/((1−ξ)λ − (1+ξ)·n·(e^(λ/n) − 1 − λ/n)), not clipped.

    KL_loc = KL + ξλL̂ + ln E_π exp(−ξλr) is the divergence from the localized prior, which is
    ∝ exp(−ξλr)·π for the empirical risk r; `kl` is the divergence from π itself. The conditions are
    those of `pac_bayes_kl_bound`, with λ > 0 and ξ in [0, 1) fixed before the data are seen. A
    denominator that is not positive gives infinity.

    `log_partition` must be at least ln E_π exp(−ξλr). The default, 0, always is, but gains nothing.
    `finite.localized_bound` has the exact value. From m fresh draws of π, use the logarithm of
    `kl_bound(mean of exp(−ξλr), n=m, delta=δ′)`; that of the plain mean is too low, and invalid.

    Source: Catoni (2003), A PAC-Bayesian approach to adaptive classification.

    >>> bound = localized_bound(
    ...     0.1, kl=20.0, n=10_000, delta=0.05, lam=1000.0, xi=0.25, log_partition=-43.0
    ... )
    >>> print(f"{bound:.4f}")
    0.1191
    """
    risk, kl, n, delta, lam, xi, log_partition = as_floats(
        empirical_risk, kl, n, delta, lam, xi, log_partition
    )
    confidence = (1 + xi) * complexity(0.0, delta, 2)
    scale = lam * risk + kl - log_partition
    numerator = round_up(lam * risk + kl + log_partition + confidence, scale + confidence)
    growth = (1 + xi) * n * jnp.expm1(lam / n)
    denominator = round_down(2 * lam - growth, 2 * lam + growth)
    ratio = round_up(numerator / jnp.where(denominator > 0, denominator, 1))
    bound = ratio + jnp.where(denominator > 0, jnp.zeros_like(ratio), jnp.inf)

    valid = is_probability(risk, xi) & (xi < 1) & (kl >= 0) & is_size(n)
    valid &= (lam > 0) & jnp.isfinite(lam)
    # A log partition that makes the divergence KL_loc negative cannot be an upper bound.
    valid &= (log_partition <= 0) & (round_up(kl + xi * lam * risk + log_partition, scale) >= 0)
    return nan_unless(valid, bound)
