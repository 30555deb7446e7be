"""The kl and PAC-Bayes-kl inequalities, and their split forms for a discrete variable."""

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    Side,
    as_floats,
    broadcast_together,
    compiled,
    nan_unless,
    on_side,
    require_last_axis,
    size_as_float,
    standard_promotion,
    tails,
)
from rpb_jax.bounds._complexity import pac_bayes_radius, sampling_radius
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._inverse import kl_inverse
from rpb_jax.bounds._rounding import blocked_sum, clip_to_unit, round_down, round_up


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


@jax.custom_jvp
def raise_twice(frequency: jax.Array, for_draws: jax.Array, for_examples: jax.Array) -> jax.Array:
    """Bounds an event's probability by kl⁺ with the radius for the draws, then for the examples.

    Every split-kl bound of a run, a stream or the toolbox comes from here.
    """
    frequency, *radii = broadcast_together(frequency, for_draws, for_examples)

    def step(p: jax.Array, radius: jax.Array) -> tuple[jax.Array, None]:
        return kl_inverse(p, radius, upper=True), None

    # As a loop, the inverse is compiled once and not twice.
    return jax.lax.scan(step, frequency, jnp.stack(radii))[0]


@raise_twice.defjvp
@standard_promotion()
def _raise_twice_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Without the loop, in which JAX would lose the inverse's rule for higher derivatives."""

    def unrolled(frequency: jax.Array, for_draws: jax.Array, for_examples: jax.Array) -> jax.Array:
        return kl_inverse(kl_inverse(frequency, for_draws, upper=True), for_examples, upper=True)

    return jax.jvp(unrolled, primals, tangents)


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
    frequency, kl, n, m, delta, delta_mc = as_floats(frequency, kl, n, m, delta, delta_mc)
    return raise_twice(frequency, sampling_radius(m, delta_mc), pac_bayes_radius(kl, n, delta))


def count_tails(support: jax.Array) -> int:
    """K, for a support of K + 1 values on the last axis."""
    if support.ndim == 0 or support.shape[-1] < 2:
        raise RpbError(f"support needs at least two values, not shape {support.shape}.")
    return support.shape[-1] - 1


def _is_ordered(support: jax.Array) -> jax.Array:
    return jnp.all(jnp.diff(support) >= 0, -1) & jnp.all(jnp.isfinite(support), -1)


@compiled
def binary_decomposition(values: Numbers, support: Numbers) -> jax.Array:
    """The K indicators Z_j = [Z ≥ b_j] on a new last axis, so that Z = b_0 + Σ (b_j − b_{j−1})·Z_j.

    The support b_0 ≤ … ≤ b_K is on the last axis. A value between b_{j−1} and b_j gets the
    fraction that keeps the identity exact, so it is never rounded down and the split-kl bounds
    stay valid for it. A value outside [b_0, b_K], or a support out of order, gives NaN.

    Source: Wu et al., Recursive PAC-Bayes (2024), section 3.1.

    >>> binary_decomposition([-0.5, 0.5, 0.75], [-0.5, 0.0, 0.5, 1.0]).tolist()
    [[0.0, 0.0, 0.0], [1.0, 1.0, 0.0], [1.0, 1.0, 0.5]]
    """
    values, support = as_floats(values, support)
    count_tails(support)
    valid = _is_ordered(support) & (values >= support[..., 0]) & (values <= support[..., -1])
    value, below, above = values[..., None], support[..., :-1], support[..., 1:]
    fraction = clip_to_unit(divide(value - below, jnp.where(above > below, above - below, 1)))
    return nan_unless(valid[..., None], jnp.where(value >= above, 1, fraction))


def mean_tails(values: jax.Array, support: jax.Array) -> jax.Array:
    """The K tail means of the values on the last axis, rounded to nearest."""
    count_tails(support)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise RpbError(f"values needs a last axis that is not empty, not shape {values.shape}.")
    indicators = binary_decomposition(values, support[..., None, :])
    return divide(blocked_sum(jnp.swapaxes(indicators, -1, -2)), size_as_float(values, axis=-1))


def widen(means: jax.Array, upper: bool) -> jax.Array:
    """Rounds the result of `mean_tails` outwards."""
    return clip_to_unit(round_up(means) if upper else round_down(means))


def recombine(tail_bounds: jax.Array, support: jax.Array, upper: bool) -> jax.Array:
    """b_0 + Σ (b_j − b_{j−1})·tail_j, rounded outwards and kept within the support."""
    first, last = support[..., 0], support[..., -1]
    rise = blocked_sum(jnp.diff(support) * tail_bounds)
    total = (round_up if upper else round_down)(first + rise, jnp.abs(first) + rise)
    total = jnp.where(total > last, last, jnp.where(total < first, first, total))
    return nan_unless(_is_ordered(support), total)


@compiled
def split_kl_bound(
    values: Numbers, support: Numbers, *, delta: Numbers, side: Side = "upper"
) -> jax.Array:
    """Split-kl: E[Z] ≤ b_0 + Σ (b_j − b_{j−1})·kl⁺(p̂_j, ln(K/δ)/n) with probability 1 − δ.

    The n i.i.d. values are on the last axis and p̂_j is the mean of their j-th indicator; see
    `binary_decomposition`. The support is fixed before the values are seen. `side="lower"` uses
    kl⁻, and `side="both"` stacks the lower and upper bounds, each with δ/2.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 3.

    >>> values = [-1.0] * 20 + [0.0] * 950 + [1.0] * 30
    >>> print(f"{split_kl_bound(values, [-1.0, 0.0, 1.0], delta=0.05):.4f}")
    0.0368
    """
    values, support, delta = as_floats(values, support, delta)
    means = mean_tails(values, support)
    n = size_as_float(values, axis=-1)
    radius = sampling_radius(n, delta, count_tails(support) * tails(side))[..., None]
    return on_side(
        side,
        lambda upper: recombine(kl_inverse(widen(means, upper), radius, upper), support, upper),
    )


@compiled
def pac_bayes_split_kl_bound(
    tail_means: Numbers,
    support: Numbers,
    *,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    side: Side = "upper",
) -> jax.Array:
    """PAC-Bayes-split-kl: L ≤ b_0 + Σ (b_j − b_{j−1})·kl⁺(p̂_j, (KL + ln(2K√n/δ))/n).

    It holds for all posteriors with probability 1 − δ. The last axis holds the K tail means p̂_j,
    exact averages over the posterior and the n examples of the indicators of
    `binary_decomposition`. The prior and the K + 1 support values are independent of the examples.
    `side="both"` stacks the lower and upper bounds at no cost.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 4.

    >>> bound = pac_bayes_split_kl_bound([0.98, 0.03], [-1, 0, 1], kl=5.0, n=10_000, delta=0.05)
    >>> print(f"{bound:.4f}")
    0.0265
    """
    means, support, kl, n, delta = as_floats(tail_means, support, kl, n, delta)
    require_last_axis("tail_means", means, count_tails(support))
    radius = pac_bayes_radius(kl, n, delta, count_tails(support))[..., None]
    return on_side(side, lambda upper: recombine(kl_inverse(means, radius, upper), support, upper))
