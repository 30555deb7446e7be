"""The kl and PAC-Bayes-kl inequalities: the paper's Theorems 2 and 1, and the two together."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import (
    Numbers,
    allow_promotion,
    as_floats,
    broadcast_together,
    jit_with_floats,
)
from rpb_jax.bounds._complexity import compute_pac_bayes_radius, compute_sampling_radius
from rpb_jax.bounds._inverse import invert_kl
from rpb_jax.bounds._sides import Side, bound_sides, count_sides


@jit_with_floats
def kl_bound(p_hat: Numbers, *, n: Numbers, delta: Numbers, side: Side = "upper") -> jax.Array:
    """The kl inequality, or test-set bound: p ≤ kl⁺(p̂, ln(1/δ)/n) with probability 1 − δ.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 2.

    Args:
      p_hat: The mean of n independent values in [0, 1], whose expectation is p. For instance, the
        error of a classifier that never saw the n examples.
      n: The number of values.
      delta: The probability of failure. At 0 the bound is 1.
      side: "lower" uses kl⁻. "both" stacks the lower and the upper bound, each with δ/2.

    >>> print(f"{kl_bound(0.1, n=1000, delta=0.05):.4f}")
    0.1248
    >>> low, high = kl_bound(0.1, n=1000, delta=0.05, side="both")
    >>> print(f"{low:.4f} {high:.4f}")
    0.0762 0.1277
    """
    p_hat, n, delta = as_floats(p_hat, n, delta)
    radius = compute_sampling_radius(n, delta, count_sides(side))
    return bound_sides(side, lambda upper: invert_kl(p_hat, radius, upper))


@jit_with_floats
def pac_bayes_kl_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, side: Side = "upper"
) -> jax.Array:
    """PAC-Bayes-kl: L ≤ kl⁺(L̂, (KL + ln(2√n/δ))/n), for all posteriors with probability 1 − δ.

    Source: Seeger (2002) and Maurer (2004), as Theorem 1 of Wu et al., Recursive PAC-Bayes (2024).

    Args:
      empirical_risk: L̂, the exact average over the posterior of losses in [0, 1]. A sampled one is
        invalid here: use `sampled_pac_bayes_kl_bound`.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of i.i.d. examples.
      delta: The probability of failure.
      side: "lower" uses kl⁻. "both" stacks the lower and the upper bound, which costs nothing,
        since the inequality is two-sided as it stands.

    >>> print(f"{pac_bayes_kl_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1241
    """
    risk, kl, n, delta = as_floats(empirical_risk, kl, n, delta)
    radius = compute_pac_bayes_radius(kl, n, delta)
    return bound_sides(side, lambda upper: invert_kl(risk, radius, upper))


@jax.custom_jvp
def bound_sampled_frequency(
    frequency: jax.Array, radius_for_draws: jax.Array, radius_for_examples: jax.Array
) -> jax.Array:
    """kl⁺(kl⁺(frequency, radius_for_draws), radius_for_examples): a bound on a true probability.

    The inner step goes from the classifiers that were drawn to the whole posterior (the paper's
    section 5.1.3), and the outer one from these examples to all (Theorem 1). Every split-kl bound
    of a run, a stream or the toolbox comes from here.
    """
    frequency, *radii = broadcast_together(frequency, radius_for_draws, radius_for_examples)

    def raise_by(p: jax.Array, radius: jax.Array) -> tuple[jax.Array, None]:
        return invert_kl(p, radius, upper=True), None

    # As a loop, the inverse is compiled once and not twice.
    bound, _ = jax.lax.scan(raise_by, frequency, jnp.stack(radii))
    return bound


@bound_sampled_frequency.defjvp
@allow_promotion()
def _differentiate_sampled_frequency(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The bound and its tangent, from the two inverses written out.

    In the loop, JAX would lose the inverse's own rule for higher derivatives.
    """

    def bound_without_loop(
        frequency: jax.Array, radius_for_draws: jax.Array, radius_for_examples: jax.Array
    ) -> jax.Array:
        over_posterior = invert_kl(frequency, radius_for_draws, upper=True)
        return invert_kl(over_posterior, radius_for_examples, upper=True)

    return jax.jvp(bound_without_loop, primals, tangents)


@jit_with_floats
def sampled_pac_bayes_kl_bound(
    frequency: Numbers, *, kl: Numbers, n: Numbers, m: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """PAC-Bayes-kl from sampled classifiers: kl⁺(kl⁺(p̂, ln(1/δ′)/m), (KL + ln(2√n/δ))/n).

    It holds with probability 1 − δ − δ′. If δ or δ′ is 0, the bound is 1.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorems 1 and 2, as section 5.1.3 joins them.

    Args:
      frequency: p̂, the mean of m losses in [0, 1] that are independent given the data.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of i.i.d. examples.
      m: The number of independent draws. With k fresh classifiers for each example it is k·n. With
        S classifiers, each scored on all examples, it is S and not S·n.
      delta: δ, the probability of failure through the examples.
      delta_mc: δ′, the probability of failure through the draws.

    >>> bound = sampled_pac_bayes_kl_bound(
    ...     0.1, kl=20.0, n=10_000, m=10_000, delta=0.025, delta_mc=0.01
    ... )
    >>> print(f"{bound:.4f}")
    0.1346
    """
    frequency, kl, n, m, delta, delta_mc = as_floats(frequency, kl, n, m, delta, delta_mc)
    radius_for_draws = compute_sampling_radius(m, delta_mc)
    radius_for_examples = compute_pac_bayes_radius(kl, n, delta)
    return bound_sampled_frequency(frequency, radius_for_draws, radius_for_examples)
