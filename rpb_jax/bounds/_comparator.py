"""The generic PAC-Bayes bound, for any convex comparator."""

import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    is_probability,
    jit_with_floats,
    nan_unless,
)
from rpb_jax.bounds._binomial import compute_binomial_log_peak
from rpb_jax.bounds._bisection import bisect_outwards, refuse_derivative
from rpb_jax.bounds._complexity import compute_complexity
from rpb_jax.bounds._divergence import bernoulli_kl, compute_coin_kl
from rpb_jax.bounds._elementary import divide, logsumexp
from rpb_jax.bounds._rounding import (
    get_absolute_margin,
    get_float_spacing,
    get_relative_margin,
    round_down,
    round_up,
)

# D(empirical, true): how far a true risk is from an empirical one.
Comparator: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

# Cells a tenth of the binomial's standard deviation wide, or less, overshoot by under 1%.
_CELLS_PER_ROOT_OF_N = 32
# Float32 can count so far.
_MOST_COMPARATOR_EXAMPLES = 2**23


def _bound_log_moment(comparator: Comparator, n: int, like: jax.Array) -> jax.Array:
    """At least ln sup_p Σ_k Binomial(k; n, p)·exp(n·D(k/n, p)), in the type of `like`.

    A maximum over a grid of p would be too low. So [0, 1] is cut into cells, and the sum is bounded
    over the whole of each.
    """
    k = jnp.arange(n + 1, dtype=like.dtype)
    rate = divide(k, n)
    log_peak = compute_binomial_log_peak(k, jnp.full_like(k, n))
    if comparator is bernoulli_kl:
        # Here p cancels. The cells below would give infinity, since kl is infinite at 0 and 1.
        return logsumexp(round_up(log_peak, scale=jnp.full_like(k, n)))

    def bound_at_edge(edge: jax.Array, center: jax.Array) -> jax.Array:
        """The log of the sum at a cell's edge, with each ln Binomial replaced by a tangent.

        The tangent is taken at the cell's centre, and lies above the concave ln Binomial.
        """
        # ln Binomial is concave in p, so it lies below its tangent at the cell's center. With the
        # tangent in its place the sum is convex in p, and so is largest at an edge of the cell.
        drop_from_peak = n * compute_coin_kl(rate, jnp.full_like(rate, center))
        along_tangent = n * (rate - center) * divide(edge - center, center * (1 - center))
        exponent = n * comparator(rate, jnp.full_like(rate, edge))
        size_of_terms = 2 * n + drop_from_peak + jnp.abs(along_tangent) + jnp.abs(exponent)
        log_terms = log_peak - drop_from_peak + along_tangent + exponent
        return logsumexp(round_up(log_terms, scale=size_of_terms))

    def bound_cell(cell: tuple[jax.Array, jax.Array]) -> jax.Array:
        both_edges, center = cell
        return jax.vmap(bound_at_edge, (0, None))(both_edges, center)

    cells = _CELLS_PER_ROOT_OF_N * (math.isqrt(n) + 1)
    # With these edges a cell's width follows the standard deviation, which is less near 0 and 1.
    edges = jnp.asarray(np.sin(np.linspace(0, np.pi / 2, cells + 1)) ** 2, like.dtype)
    midpoints = (edges[:-1] + edges[1:]) / 2
    centers = jnp.clip(midpoints, get_absolute_margin(like), 1 - get_float_spacing(like))
    edges_of_cells = jnp.stack([edges[:-1], edges[1:]], -1)
    return jax.lax.map(bound_cell, (edges_of_cells, centers)).max()


def _invert_comparator(comparator: Comparator, risk: jax.Array, budget: jax.Array) -> jax.Array:
    """The largest q with D(risk, q) ≤ budget, rounded up, with its implicit derivatives.

    D is the comparator, and `budget` the right side of the inequality in `comparator_bound`.
    """

    def is_beyond(q: jax.Array) -> jax.Array:
        value = comparator(risk, q)
        return round_down(value, scale=jnp.abs(value) + 1) > budget

    # q = risk is always within budget: by Jensen's inequality the log moment is ≥ n·D(p, p).
    start = jax.lax.stop_gradient(jnp.zeros_like(budget) + risk)
    root = bisect_outwards(
        is_beyond,
        inner=start,
        outer=jnp.ones_like(start),
        tolerance=jnp.full_like(start, get_relative_margin(start) / 8),
    )
    is_below_one = root < 1

    # The root is found already. `custom_root` only attaches the derivatives of residual(q) = 0.
    def compute_residual(q: jax.Array) -> jax.Array:
        # A bound of 1 does not move, and the comparator may be infinite there.
        safe_q = jnp.where(is_below_one, q, 0.5)
        return jnp.where(is_below_one, comparator(risk, safe_q) - budget, q - 1)

    def keep_root(residual: Callable[[jax.Array], jax.Array], found: jax.Array) -> jax.Array:
        # The term of 0 makes JAX raise an error if it has lost the rule and differentiates this.
        return found + 0 * refuse_derivative(residual(found))

    def divide_by_slope(linear: Callable[[jax.Array], jax.Array], change: jax.Array) -> jax.Array:
        return change / linear(jnp.ones_like(root))

    return jax.lax.custom_root(compute_residual, root, keep_root, divide_by_slope)


def comparator_bound(
    comparator: Comparator, empirical_risk: Numbers, *, kl: Numbers, n: int, delta: Numbers
) -> jax.Array:
    """The largest L with D(L̂, L) ≤ (KL + ln(I/δ))/n, for a comparator D.

    It holds for all posteriors with probability 1 − δ, for losses in [0, 1].
    I = sup_p Σ_k Binomial(k; n, p)·exp(n·D(k/n, p)) is bounded from above over all of [0, 1], not
    sampled on a grid, at the cost of about 64·n^1.5 values of D. Every eager call compiles; in a
    loop, call this inside a jitted function.

    Source: Germain, Lacasse, Laviolette and Marchand (2009).

    Args:
      comparator: `D(empirical, true)`. It must be jointly convex and fixed before the data are
        seen, neither of which is checked. It must be elementwise, differentiable by JAX, and
        accurate to a few roundings of 1 + |D|. Unless it is finite on [0, 1]², the bound is 1. The
        exception is `bernoulli_kl` itself, whose exact I is used, which is a little tighter than
        the 2√n of `pac_bayes_kl_bound`.
      empirical_risk: L̂ in [0, 1], the exact average over the posterior.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      n: The number of examples: a static integer from 1 to 2²³.
      delta: The probability of failure.

    >>> def squared(empirical, true):
    ...     return 2 * (true - empirical) ** 2
    >>> print(f"{comparator_bound(squared, 0.1, kl=5.0, n=100, delta=0.05):.3f}")
    0.318
    """
    n = operator.index(n)
    if not 1 <= n <= _MOST_COMPARATOR_EXAMPLES:
        raise RpbError(f"n must be between 1 and 2**23, not {n}.")

    # Jitted anew at each call, since the comparator may read variables that have changed.
    @jit_with_floats
    def compute_bound(risk: jax.Array, kl: jax.Array, delta: jax.Array) -> jax.Array:
        """The bound, from arguments that are floats already; NaN where one is invalid."""
        complexity = compute_complexity(kl, delta)
        log_moment = _bound_log_moment(comparator, n, like=risk)
        budget = divide(
            round_up(complexity + log_moment, scale=complexity + jnp.abs(log_moment)), n
        )
        risk, budget = jnp.broadcast_arrays(risk, budget)
        valid = is_probability(risk) & ~jnp.isnan(budget)
        bound = _invert_comparator(comparator, jnp.where(valid, risk, 1), budget)
        return nan_unless(valid, bound)

    return compute_bound(*as_floats(empirical_risk, kl, delta))
