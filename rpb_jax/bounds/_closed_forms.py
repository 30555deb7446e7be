"""Closed-form PAC-Bayes bounds. The relaxations are not clipped at 1, to serve as objectives."""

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
from rpb_jax.bounds._complexity import complexity, pac_bayes_radius, per_example
from rpb_jax.bounds._elementary import divide, expm1
from rpb_jax.bounds._rounding import round_down, round_up, spacing


@compiled
def mcallester_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers
) -> jax.Array:
    """L ≤ L̂ + √(ε/2), with ε = (KL + ln(2√n/δ))/n.

    It follows from `pac_bayes_kl_bound`, under the same conditions, by Pinsker's inequality.

    Source: McAllester (2003), with the constant of Maurer (2004).

    >>> print(f"{mcallester_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1376
    """
    risk, kl, n, delta = as_floats(empirical_risk, kl, n, delta)
    bound = risk + jnp.sqrt(pac_bayes_radius(kl, n, delta) / 2)
    return nan_unless(is_probability(risk), round_up(bound))


@compiled
def quadratic_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers
) -> jax.Array:
    """L ≤ (√(L̂ + ε/2) + √(ε/2))², with ε = (KL + ln(2√n/δ))/n.

    It follows from `pac_bayes_kl_bound`, under the same conditions, and is below
    `mcallester_bound` where it is below ¼.

    Source: Rivasplata, Tankasali and Szepesvári (2019).

    >>> print(f"{quadratic_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1268
    """
    risk, kl, n, delta = as_floats(empirical_risk, kl, n, delta)
    half = pac_bayes_radius(kl, n, delta) / 2
    bound = (jnp.sqrt(risk + half) + jnp.sqrt(half)) ** 2
    return nan_unless(is_probability(risk), round_up(bound))


@compiled
def lambda_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, lam: Numbers | None = None
) -> jax.Array:
    """L ≤ (L̂ + ε/λ)/(1 − λ/2), with ε = (KL + ln(2√n/δ))/n.

    It follows from `pac_bayes_kl_bound`, under the same conditions, for all λ in (0, 2) at once.
    Without `lam` it takes the best, λ = 2/(√(2L̂/ε + 1) + 1), where it equals `quadratic_bound`.

    Source: Thiemann, Igel, Wintenberger and Seldin (2017).

    >>> print(f"{lambda_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1268
    >>> print(f"{lambda_bound(0.1, kl=20.0, n=10_000, delta=0.05, lam=0.5):.4f}")
    0.1409
    """
    if lam is None:
        return quadratic_bound(empirical_risk, kl=kl, n=n, delta=delta)
    risk, kl, n, delta, lam = as_floats(empirical_risk, kl, n, delta, lam)
    # Near λ = 2 the subtraction magnifies the rounding of λ, so λ moves up by a float first.
    denominator = jnp.maximum(1 - lam * ((1 + spacing(lam)) / 2), 0)
    bound = divide(risk + divide(pac_bayes_radius(kl, n, delta), lam), denominator)
    return nan_unless(is_probability(risk) & (lam > 0) & (lam < 2), round_up(bound))


@compiled
def catoni_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, c: Numbers
) -> jax.Array:
    """L ≤ (1 − exp(−c·L̂ − (KL + ln(1/δ))/n))/(1 − exp(−c)).

    The conditions are those of `pac_bayes_kl_bound`, and c > 0 is fixed before the data are seen.
    It saves that bound's ln(2√n), so it is tighter when c is well guessed. To choose among G
    values of c afterwards, give each δ/G.

    Source: Catoni (2007), in the form of Germain, Lacasse, Laviolette and Marchand (2009).

    >>> print(f"{catoni_bound(0.1, kl=20.0, n=10_000, delta=0.05, c=0.25):.4f}")
    0.1217
    """
    risk, kl, n, delta, c = as_floats(empirical_risk, kl, n, delta, c)
    exponent = round_up(c * risk + per_example(complexity(kl, delta), n))
    bound = round_up(divide(expm1(-exponent), expm1(-c)))
    return nan_unless(is_probability(risk) & (c > 0) & jnp.isfinite(c), bound)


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
    growth = (1 + xi) * n * expm1(divide(lam, n))
    denominator = round_down(2 * lam - growth, 2 * lam + growth)
    ratio = round_up(divide(numerator, jnp.where(denominator > 0, denominator, 1)))
    bound = ratio + jnp.where(denominator > 0, jnp.zeros_like(ratio), jnp.inf)

    valid = is_probability(risk, xi) & (xi < 1) & (kl >= 0) & is_size(n)
    valid &= (lam > 0) & jnp.isfinite(lam)
    # A log partition that makes the divergence KL_loc negative cannot be an upper bound.
    valid &= (log_partition <= 0) & (round_up(kl + xi * lam * risk + log_partition, scale) >= 0)
    return nan_unless(valid, bound)
