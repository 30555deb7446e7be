"""Closed-form PAC-Bayes bounds. The relaxations are not clipped at 1, to serve as objectives."""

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
from rpb_jax.bounds._complexity import (
    compute_complexity,
    compute_pac_bayes_radius,
    divide_by_examples,
)
from rpb_jax.bounds._elementary import divide, expm1
from rpb_jax.bounds._rounding import get_float_spacing, round_down, round_up


@jit_with_floats
def mcallester_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers
) -> jax.Array:
    """L ≤ L̂ + √(ε/2), with ε = (KL + ln(2√n/δ))/n, not clipped.

    It follows from `pac_bayes_kl_bound` by Pinsker's inequality, and has the same arguments and
    conditions. The paper trains with it in the place of kl⁺ in its objective, equation (4).

    Source: McAllester (2003), with the constant of Maurer (2004); section 5.1.2 of Wu et al.,
    Recursive PAC-Bayes (2024).

    >>> print(f"{mcallester_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1376
    """
    risk, kl, n, delta = as_floats(empirical_risk, kl, n, delta)
    bound = risk + jnp.sqrt(compute_pac_bayes_radius(kl, n, delta) / 2)
    return nan_unless(is_probability(risk), round_up(bound))


@jit_with_floats
def quadratic_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers
) -> jax.Array:
    """L ≤ (√(L̂ + ε/2) + √(ε/2))², with ε = (KL + ln(2√n/δ))/n, not clipped.

    It follows from `pac_bayes_kl_bound`, and has the same arguments and conditions. Where it is
    below ¼, it is below `mcallester_bound`.

    Source: Rivasplata, Tankasali and Szepesvári (2019).

    >>> print(f"{quadratic_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1268
    """
    risk, kl, n, delta = as_floats(empirical_risk, kl, n, delta)
    half_radius = compute_pac_bayes_radius(kl, n, delta) / 2
    bound = (jnp.sqrt(risk + half_radius) + jnp.sqrt(half_radius)) ** 2
    return nan_unless(is_probability(risk), round_up(bound))


@jit_with_floats
def lambda_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, lam: Numbers | None = None
) -> jax.Array:
    """L ≤ (L̂ + ε/λ)/(1 − λ/2), with ε = (KL + ln(2√n/δ))/n, not clipped.

    It follows from `pac_bayes_kl_bound`, for all λ at once.

    Source: Thiemann, Igel, Wintenberger and Seldin (2017).

    Args:
      empirical_risk: L̂ in [0, 1], the exact average over the posterior.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of examples.
      delta: The probability of failure.
      lam: λ in (0, 2), which may be chosen afterwards. By default the best,
        λ = 2/(√(2L̂/ε + 1) + 1), where the bound equals `quadratic_bound`.

    >>> print(f"{lambda_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1268
    >>> print(f"{lambda_bound(0.1, kl=20.0, n=10_000, delta=0.05, lam=0.5):.4f}")
    0.1409
    """
    if lam is None:
        return quadratic_bound(empirical_risk, kl=kl, n=n, delta=delta)
    risk, kl, n, delta, lam = as_floats(empirical_risk, kl, n, delta, lam)
    # Near λ = 2 the subtraction magnifies the rounding of λ, so λ moves up by a float first.
    half_lam = lam * ((1 + get_float_spacing(lam)) / 2)
    denominator = jnp.maximum(1 - half_lam, 0)
    numerator = risk + divide(compute_pac_bayes_radius(kl, n, delta), lam)
    bound = divide(numerator, denominator)
    valid = is_probability(risk) & (lam > 0) & (lam < 2)
    return nan_unless(valid, round_up(bound))


@jit_with_floats
def catoni_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, c: Numbers
) -> jax.Array:
    """L ≤ (1 − exp(−c·L̂ − (KL + ln(1/δ))/n))/(1 − exp(−c)), for all posteriors at once.

    It saves the ln(2√n) of `pac_bayes_kl_bound`, so it is tighter when c is well guessed.

    Source: Catoni (2007), in the form of Germain, Lacasse, Laviolette and Marchand (2009).

    Args:
      empirical_risk: L̂ in [0, 1], the exact average over the posterior.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of examples.
      delta: The probability of failure.
      c: Positive, and fixed before the data are seen. To choose among G values afterwards, give
        each δ/G.

    >>> print(f"{catoni_bound(0.1, kl=20.0, n=10_000, delta=0.05, c=0.25):.4f}")
    0.1217
    """
    risk, kl, n, delta, c = as_floats(empirical_risk, kl, n, delta, c)
    exponent = round_up(c * risk + divide_by_examples(compute_complexity(kl, delta), n))
    bound = round_up(divide(expm1(-exponent), expm1(-c)))
    valid = is_probability(risk) & (c > 0) & jnp.isfinite(c)
    return nan_unless(valid, bound)


@jit_with_floats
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
    ∝ exp(−ξλr)·π for the empirical risk r. The bound holds for all posteriors with probability
    1 − δ. A denominator that is not positive gives infinity.

    Source: Catoni (2003), A PAC-Bayesian approach to adaptive classification.

    Args:
      empirical_risk: L̂ in [0, 1], the exact average over the posterior.
      kl: The divergence from π itself, which is independent of the examples.
      n: The number of examples.
      delta: The probability of failure.
      lam: λ > 0, fixed before the data are seen.
      xi: ξ in [0, 1), likewise.
      log_partition: At least ln E_π exp(−ξλr). The default, 0, always is, but gains nothing.
        `finite.localized_bound` has the exact value. From m fresh draws of π, use the logarithm of
        `kl_bound(mean of exp(−ξλr), n=m, delta=δ′)`; that of the plain mean is too low, and
        invalid.

    >>> bound = localized_bound(
    ...     0.1, kl=20.0, n=10_000, delta=0.05, lam=1000.0, xi=0.25, log_partition=-43.0
    ... )
    >>> print(f"{bound:.4f}")
    0.1191
    """
    risk, kl, n, delta, lam, xi, log_partition = as_floats(
        empirical_risk, kl, n, delta, lam, xi, log_partition
    )
    # With KL_loc written out, the terms in ξλL̂ cancel in the numerator, and those in ξλ below.
    for_confidence = (1 + xi) * compute_complexity(kl=0.0, delta=delta, inequalities=2)
    size_of_terms = lam * risk + kl - log_partition
    numerator = round_up(
        lam * risk + kl + log_partition + for_confidence, scale=size_of_terms + for_confidence
    )
    growth = (1 + xi) * n * expm1(divide(lam, n))
    denominator = round_down(2 * lam - growth, scale=2 * lam + growth)
    ratio = round_up(divide(numerator, jnp.where(denominator > 0, denominator, 1)))
    # Infinity is added, so that a NaN stays.
    bound = ratio + jnp.where(denominator > 0, jnp.zeros_like(ratio), jnp.inf)

    valid = is_probability(risk, xi) & (xi < 1) & (kl >= 0) & is_size(n)
    valid &= (lam > 0) & jnp.isfinite(lam)
    # A log partition that makes the divergence KL_loc negative cannot be an upper bound.
    localized_kl = round_up(kl + xi * lam * risk + log_partition, scale=size_of_terms)
    valid &= (log_partition <= 0) & (localized_kl >= 0)
    return nan_unless(valid, bound)
