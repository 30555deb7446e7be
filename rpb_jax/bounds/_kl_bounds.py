"""The kl and PAC-Bayes-kl inequalities."""

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled
from rpb_jax.bounds._complexity import pac_bayes_radius, sampling_radius
from rpb_jax.bounds._inverse import kl_inverse
from rpb_jax.bounds._sides import Side, on_side, tails


@compiled
def kl_bound(p_hat: Numbers, *, n: Numbers, delta: Numbers, side: Side = "upper") -> jax.Array:
    """The kl inequality, or test-set bound: p ≤ kl⁺(p̂, ln(1/δ)/n) with probability 1 − δ.

    p̂ is the mean of n independent values in [0, 1], and p its expectation: for instance the error
    of a classifier that never saw the n examples. δ = 0 gives 1. `side="lower"` uses kl⁻, and
    `side="both"` stacks the lower and upper bounds, each with δ/2.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 2.

    >>> print(f"{kl_bound(0.1, n=1000, delta=0.05):.4f}")
    0.1248
    >>> low, high = kl_bound(0.1, n=1000, delta=0.05, side="both")
    >>> print(f"{low:.4f} {high:.4f}")
    0.0762 0.1277
    """
    p_hat, n, delta = as_floats(p_hat, n, delta)
    radius = sampling_radius(n, delta, tails(side))
    return on_side(side, lambda upper: kl_inverse(p_hat, radius, upper))


@compiled
def pac_bayes_kl_bound(
    empirical_risk: Numbers, *, kl: Numbers, n: Numbers, delta: Numbers, side: Side = "upper"
) -> jax.Array:
    """PAC-Bayes-kl: L ≤ kl⁺(L̂, (KL + ln(2√n/δ))/n), for all posteriors with probability 1 − δ.

    Losses lie in [0, 1], the prior is independent of the n examples, and L̂ is the exact average
    over the posterior. The inequality is two-sided as it stands, so `side="both"`, which stacks
    the lower and upper bounds, costs nothing.

    Source: Seeger (2002) and Maurer (2004), as Theorem 1 of Wu et al., Recursive PAC-Bayes (2024).

    >>> print(f"{pac_bayes_kl_bound(0.1, kl=20.0, n=10_000, delta=0.05):.4f}")
    0.1241
    """
    risk, kl, n, delta = as_floats(empirical_risk, kl, n, delta)
    radius = pac_bayes_radius(kl, n, delta)
    return on_side(side, lambda upper: kl_inverse(risk, radius, upper))


@jax.jit
def split_kl_kernel(
    frequency: jax.Array,
    kl: jax.Array,
    n: jax.Array,
    m: jax.Array,
    delta: jax.Array,
    delta_mc: jax.Array,
    ways: jax.Array | float = 1,
) -> jax.Array:
    """Bounds each event's probability from its frequency among m drawn classifiers.

    Every split-kl bound of a run, a stream or the toolbox comes from here. The frequency is raised
    twice: for the sampling of classifiers, then for that of examples. `ways` events share δ and δ′.
    """
    radii = sampling_radius(m, delta_mc, ways), pac_bayes_radius(kl, n, delta, ways)
    frequency, *each = jnp.broadcast_arrays(frequency, *radii)
    # As a loop, the inverse is compiled once and not twice.
    return jax.lax.scan(
        lambda p, radius: (kl_inverse(p, radius, upper=True), None), frequency, jnp.stack(each)
    )[0]


@compiled
def sampled_pac_bayes_kl_bound(
    frequency: Numbers, *, kl: Numbers, n: Numbers, m: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """PAC-Bayes-kl from sampled classifiers: kl⁺(kl⁺(p̂, ln(1/δ′)/m), (KL + ln(2√n/δ))/n).

    It holds with probability 1 − δ − δ′. The frequency p̂ averages m losses in [0, 1] that are
    independent given the data. With k fresh classifiers for each example, m = k·n. With S
    classifiers, each scored on all examples, m = S and not S·n. δ = 0 or δ′ = 0 gives 1.

    Source: Theorems 1 and 2 of Wu et al., Recursive PAC-Bayes (2024).

    >>> bound = sampled_pac_bayes_kl_bound(
    ...     0.1, kl=20.0, n=10_000, m=10_000, delta=0.025, delta_mc=0.01
    ... )
    >>> print(f"{bound:.4f}")
    0.1346
    """
    return split_kl_kernel(*as_floats(frequency, kl, n, m, delta, delta_mc))
