"""The split-kl inequalities for a discrete variable: the paper's Theorems 3 and 4.

The variable Z takes the values b_0 ≤ … ≤ b_K, its *support*. It is a weighted sum of K indicators
[Z ≥ b_j], whose means are its *tail means*. Each of those is bounded by kl on its own.
"""

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    count_along,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._complexity import compute_pac_bayes_radius, compute_sampling_radius
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._inverse import invert_kl
from rpb_jax.bounds._rounding import clip_to_unit, round_down, round_up, sum_accurately
from rpb_jax.bounds._sides import Side, bound_sides, count_sides


def _check_support(support: jax.Array) -> None:
    if support.ndim == 0 or support.shape[-1] < 2:
        raise RpbError(f"support needs at least two values, not shape {support.shape}.")


def count_tails(support: jax.Array) -> int:
    """K, for a support of K + 1 values on the last axis. It refuses fewer than two."""
    _check_support(support)
    return support.shape[-1] - 1


def _is_valid_support(support: jax.Array) -> jax.Array:
    """Whether the values on the last axis are finite and never fall."""
    return jnp.all(jnp.diff(support) >= 0, -1) & jnp.all(jnp.isfinite(support), -1)


@jit_with_floats
def binary_decomposition(values: Numbers, support: Numbers) -> jax.Array:
    """The K indicators Z_j = [Z ≥ b_j] on a new last axis, so that Z = b_0 + Σ (b_j − b_{j−1})·Z_j.

    A value between b_{j−1} and b_j gets the fraction that keeps the identity exact, so it is never
    rounded down and the split-kl bounds stay valid for it.

    Source: Wu et al., Recursive PAC-Bayes (2024), section 3.1.

    Args:
      values: Those of Z, in any shape. One outside [b_0, b_K] gives NaN.
      support: b_0 ≤ … ≤ b_K, on the last axis. Values out of order give NaN.

    >>> binary_decomposition([-0.5, 0.5, 0.75], [-0.5, 0.0, 0.5, 1.0]).tolist()
    [[0.0, 0.0, 0.0], [1.0, 1.0, 0.0], [1.0, 1.0, 0.5]]
    """
    values, support = as_floats(values, support)
    _check_support(support)
    valid = _is_valid_support(support) & (values >= support[..., 0]) & (values <= support[..., -1])
    value = values[..., None]
    below = support[..., :-1]
    above = support[..., 1:]
    # A support may repeat a value, and that step has no width to divide by.
    fraction = clip_to_unit(divide(value - below, jnp.where(above > below, above - below, 1)))
    return nan_unless(valid[..., None], jnp.where(value >= above, 1, fraction))


def compute_tail_means(values: jax.Array, support: jax.Array) -> jax.Array:
    """The mean of each of the K indicators of the values on the last axis, rounded to nearest."""
    _check_support(support)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise RpbError(f"values needs a last axis that is not empty, not shape {values.shape}.")
    indicators = binary_decomposition(values, support[..., None, :])
    totals = sum_accurately(jnp.swapaxes(indicators, -1, -2))
    return divide(totals, count_along(values, axis=-1))


def round_tail_means(means: jax.Array, upper: bool) -> jax.Array:
    """Rounds tail means up for an upper bound, or down for a lower one, within [0, 1]."""
    return clip_to_unit(round_up(means) if upper else round_down(means))


def combine_tail_bounds(tail_bounds: jax.Array, support: jax.Array, upper: bool) -> jax.Array:
    """A bound on E[Z] from bounds on its K tail means: b_0 + Σ (b_j − b_{j−1})·tail_bounds[j].

    It is rounded up if `upper`, else down, and kept within the support.
    """
    lowest = support[..., 0]
    highest = support[..., -1]
    rise = sum_accurately(jnp.diff(support) * tail_bounds)
    round_outwards = round_up if upper else round_down
    total = round_outwards(lowest + rise, jnp.abs(lowest) + rise)
    # Unlike `jnp.clip`, this keeps the whole gradient at both ends.
    total = jnp.where(total > highest, highest, jnp.where(total < lowest, lowest, total))
    return nan_unless(_is_valid_support(support), total)


@jit_with_floats
def split_kl_bound(
    values: Numbers, support: Numbers, *, delta: Numbers, side: Side = "upper"
) -> jax.Array:
    """Split-kl: E[Z] ≤ b_0 + Σ (b_j − b_{j−1})·kl⁺(p̂_j, ln(K/δ)/n) with probability 1 − δ.

    p̂_j is the mean of the values' j-th indicator; see `binary_decomposition`.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 3.

    Args:
      values: The n i.i.d. values of Z, on the last axis.
      support: b_0 ≤ … ≤ b_K on the last axis, fixed before the values are seen.
      delta: The probability of failure.
      side: "lower" uses kl⁻. "both" stacks the lower and the upper bound, each with δ/2.

    >>> values = [-1.0] * 20 + [0.0] * 950 + [1.0] * 30
    >>> print(f"{split_kl_bound(values, [-1.0, 0.0, 1.0], delta=0.05):.4f}")
    0.0368
    """
    values, support, delta = as_floats(values, support, delta)
    means = compute_tail_means(values, support)
    n = count_along(values, axis=-1)
    inequalities = count_tails(support) * count_sides(side)
    radius = compute_sampling_radius(n, delta, inequalities)[..., None]

    def bound_one_side(upper: bool) -> jax.Array:
        tail_bounds = invert_kl(round_tail_means(means, upper), radius, upper)
        return combine_tail_bounds(tail_bounds, support, upper)

    return bound_sides(side, bound_one_side)


@jit_with_floats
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

    It holds for all posteriors with probability 1 − δ.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 4. Their training objective, equation
    (4), is this bound on the excess loss but for the constant b_0: with the p̂_j of a stage's own
    chunk, and the n of all the examples that will evaluate it.

    Args:
      tail_means: The K means p̂_j on the last axis: the indicators of `binary_decomposition`,
        averaged exactly over the posterior and the examples. For sampled classifiers, use
        `sampled_split_kl_bound`.
      support: The values b_0 ≤ … ≤ b_K of the loss, on the last axis. They are independent of the
        examples.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of i.i.d. examples.
      delta: The probability of failure.
      side: "lower" uses kl⁻. "both" stacks the lower and the upper bound, at no cost.

    >>> bound = pac_bayes_split_kl_bound([0.98, 0.03], [-1, 0, 1], kl=5.0, n=10_000, delta=0.05)
    >>> print(f"{bound:.4f}")
    0.0265
    """
    means, support, kl, n, delta = as_floats(tail_means, support, kl, n, delta)
    tails = count_tails(support)
    require_last_axis("tail_means", means, tails)
    radius = compute_pac_bayes_radius(kl, n, delta, tails)[..., None]

    def bound_one_side(upper: bool) -> jax.Array:
        return combine_tail_bounds(invert_kl(means, radius, upper), support, upper)

    return bound_sides(side, bound_one_side)
