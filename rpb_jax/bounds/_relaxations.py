"""Closed-form PAC-Bayes bounds. They are not clipped at 1, so they can serve as objectives."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled, is_probability, nan_unless
from rpb_jax.bounds._complexity import complexity, pac_bayes_radius, per_example
from rpb_jax.bounds._rounding import round_up, spacing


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
    bound = (risk + pac_bayes_radius(kl, n, delta) / lam) / denominator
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
    bound = round_up(jnp.expm1(-exponent) / jnp.expm1(-c))
    return nan_unless(is_probability(risk) & (c > 0) & jnp.isfinite(c), bound)
