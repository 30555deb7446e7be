"""From the counts of one stage to a bound on its excess loss, by each of the inequalities.

The excess loss, L(posterior) − γ·L(reference), is the first term of the paper's equation (2).
"""

from typing import Protocol

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    is_probability,
    jit_with_floats,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._bernstein import compute_bernstein_width, unexpected_bernstein_bound
from rpb_jax.bounds._betting import betting_bound
from rpb_jax.bounds._complexity import compute_pac_bayes_radius, compute_sampling_radius
from rpb_jax.bounds._counts import (
    OUTCOMES_OF_A_PAIR,
    compute_event_frequencies,
    count_draws,
    list_excess_values,
)
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._inverse import invert_kl
from rpb_jax.bounds._kl_bounds import bound_sampled_frequency
from rpb_jax.bounds._recursion import EXCESS_EVENTS, excess_bound
from rpb_jax.bounds._rounding import round_up
from rpb_jax.bounds._values import bets_for_values, value_grid


class Inequality(Protocol):
    """A bound on L(posterior) − γ·L(reference), which holds with probability 1 − δ − δ′.

    `stage_bounds` takes any function with this signature. It is called with one stage's counts and
    shares, with γ = 0 for the first stage, and with `delta_mc=None` for a single network.
    `split_kl_excess_bound`, `bernstein_excess_bound` and `betting_excess_bound` are examples.
    """

    def __call__(
        self,
        counts: jax.Array,
        /,
        *,
        gamma: jax.Array,
        kl: jax.Array,
        n: jax.Array,
        delta: jax.Array,
        delta_mc: jax.Array | None,
    ) -> jax.typing.ArrayLike:
        """The bound of one stage, as one number. The arguments are `split_kl_excess_bound`'s."""


def bound_event_probability(
    counts: jax.Array,
    *,
    event: jax.Array,
    kl: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    delta_mc: jax.Array,
    single: jax.Array | bool,
) -> jax.Array:
    """An upper bound on the probability of one of the three events of `excess_bound`.

    It holds with probability 1 − δ − δ′. All arguments broadcast, but for the counts' last axis.

    Args:
      counts: Shape (..., 4), as from `excess_counts`. The caller checks that they fit n.
      event: 0, 1 or 2, for U₁, U₂ or U₃.
      kl: KL(posterior‖prior), or the log-ratio of a `single` network.
      n: The number of examples.
      delta: This event's share of δ.
      delta_mc: Its share of δ′.
      single: Whether the counts are of one network, which has no sampling to pay for.
    """
    frequencies = compute_event_frequencies(counts)
    frequency = jnp.where(event == 0, frequencies[..., 0], frequencies[..., 1])
    frequency = jnp.where(event == 2, frequencies[..., 2], frequency)
    radius_for_draws = jnp.where(single, 0, compute_sampling_radius(counts.sum(-1), delta_mc))
    kl = jnp.where(single, _clip_log_ratio(kl), kl)
    radius_for_examples = compute_pac_bayes_radius(kl, n, delta)
    return bound_sampled_frequency(frequency, radius_for_draws, radius_for_examples)


def bound_all_events(
    counts: jax.Array, kl: jax.Array, n: jax.Array, delta: jax.Array, delta_mc: jax.Array | None
) -> jax.Array:
    """U₁, U₂ and U₃ of `excess_bound`, on a new last axis. Each of them spends δ and δ′.

    `delta_mc` is None for a single network, whose log-ratio is then given as `kl`.
    """
    return bound_event_probability(
        counts[..., None, :],
        event=jnp.arange(EXCESS_EVENTS),
        kl=kl[..., None],
        n=n[..., None],
        delta=delta[..., None],
        delta_mc=jnp.ones((), delta.dtype) if delta_mc is None else delta_mc[..., None],
        single=delta_mc is None,
    )


def _clip_log_ratio(log_ratio: jax.Array) -> jax.Array:
    """Raises a negative log-ratio to 0, to stand for a KL. That only loosens a bound."""
    return nan_unless(log_ratio > -jnp.inf, jnp.maximum(log_ratio, 0))


def _count_weighted_events(gamma: jax.Array) -> jax.Array:
    """How many events have weight in the excess loss: one at γ = 0, two at γ = 1, else three."""
    with_weight_gamma = 2 * (gamma > 0).astype(gamma.dtype)
    with_weight_one_minus_gamma = gamma < 1
    return with_weight_gamma + with_weight_one_minus_gamma


def _are_counts_of_examples(counts: jax.Array, n: jax.Array, *, single: bool) -> jax.Array:
    """Whether the counts can come from n examples, of which a single network has one draw each."""
    draws = count_draws(counts, n)
    return draws == 1 if single else draws >= 1


@jit_with_floats
def split_kl_excess_bound(
    counts: Numbers,
    *,
    gamma: Numbers,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    delta_mc: Numbers | None,
) -> jax.Array:
    """A bound on L(posterior) − γ·L(reference) by split-kl, from a stage's counts.

    It holds with probability 1 − δ − δ′. The events that have weight in `excess_bound` (one at
    γ = 0, two at γ = 1, else three) share δ and δ′ equally. The result is at most 1.

    Source: Wu et al., Recursive PAC-Bayes (2024). It is the E_t of Theorem 5 and equation (3), with
    the correction of section 5.1.3 for sampled classifiers.

    Args:
      counts: Shape (..., 4), as from `excess_counts`. Their sum is a multiple of n.
      gamma: γ in [0, 1], fixed before the stage's examples are seen.
      kl: KL(posterior‖prior). For a single network, its log-ratio ln(dρ/dπ), of either sign.
      n: The number of examples, which the prior and the reference never saw.
      delta: The stage's share of δ.
      delta_mc: Its share of δ′. None for a single network that was drawn once from the posterior:
        its counts sum to n, and there is no sampling to pay for.

    >>> bound = split_kl_excess_bound(
    ...     [25200, 1500, 1515, 1785], gamma=0.5, kl=74.2, n=30_000, delta=0.005, delta_mc=0.002
    ... )
    >>> print(f"{bound:.4f}")
    0.0923
    """
    counts, gamma, kl, n, delta = as_floats(counts, gamma, kl, n, delta)
    events = _count_weighted_events(gamma)
    share = nan_unless(delta <= 1, divide(delta, events))
    share_mc = None
    if delta_mc is not None:
        (delta_mc,) = as_floats(delta_mc)
        share_mc = nan_unless(delta_mc <= 1, divide(delta_mc, events))
    bound = excess_bound(bound_all_events(counts, kl, n, share, share_mc), gamma=gamma)
    return nan_unless(_are_counts_of_examples(counts, n, single=delta_mc is None), bound)


@jit_with_floats
def bernstein_excess_bound(
    counts: Numbers,
    *,
    gamma: Numbers,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    delta_mc: Numbers | None,
) -> jax.Array:
    """A bound on L(posterior) − γ·L(reference) by unexpected Bernstein, from a stage's counts.

    It holds with probability 1 − δ − δ′, and takes the arguments of `split_kl_excess_bound`. γ must
    be fixed before the stage's examples are seen, so `tightest_step` does not apply.

    The mean and the second moment of the excess loss are linear in the frequencies of the three
    events of `excess_bound`, and for every η of the grid the bound rises with each of them. So the
    sampling correction raises each frequency by kl⁺, and the events that matter (one at γ = 0, two
    at γ = 1, else three) share δ′ equally. The result is at most 1, and a share of 0 gives 1.

    >>> bound = bernstein_excess_bound(
    ...     [25200, 1500, 1515, 1785], gamma=0.5, kl=74.2, n=30_000, delta=0.005, delta_mc=0.002
    ... )
    >>> print(f"{bound:.4f}")
    0.0862
    """
    counts, gamma, kl, n, delta = as_floats(counts, gamma, kl, n, delta)
    require_last_axis("counts", counts, OUTCOMES_OF_A_PAIR)
    if delta_mc is None:
        bound = _bound_network_by_bernstein(counts, gamma, kl, n, delta)
    else:
        (delta_mc,) = as_floats(delta_mc)
        bound = _bound_draws_by_bernstein(counts, gamma, kl, n, delta, delta_mc)
    valid = is_probability(gamma) & _are_counts_of_examples(counts, n, single=delta_mc is None)
    return nan_unless(valid, jnp.minimum(bound, 1))


def _bound_network_by_bernstein(
    counts: jax.Array, gamma: jax.Array, log_ratio: jax.Array, n: jax.Array, delta: jax.Array
) -> jax.Array:
    """`bernstein_excess_bound` for one network, whose counts give the mean and moment exactly."""
    values = list_excess_values(gamma)
    terms = divide(counts, n[..., None]) * values
    mean = round_up(terms.sum(-1), scale=jnp.abs(terms).sum(-1))
    moment = round_up((terms * values).sum(-1))
    kl = _clip_log_ratio(log_ratio)
    return unexpected_bernstein_bound(jnp.minimum(mean, 1), moment, kl=kl, n=n, delta=delta)


def _bound_draws_by_bernstein(
    counts: jax.Array,
    gamma: jax.Array,
    kl: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    delta_mc: jax.Array,
) -> jax.Array:
    """`bernstein_excess_bound` for sampled classifiers.

    The three events' frequencies are first raised by kl⁺ with δ′, to cover the exact averages over
    the posterior. The mean and the second moment of the excess loss are then made from those.
    """
    radius = compute_sampling_radius(counts.sum(-1), delta_mc, _count_weighted_events(gamma))
    raised = invert_kl(compute_event_frequencies(counts), radius[..., None], upper=True)
    u1, u2, u3 = jnp.unstack(raised, axis=-1)
    mean = gamma * (u1 + u3 - 1) + (1 - gamma) * u2
    # Raising u1 lowers the moment, but by less than it raises the mean: for every η of the grid,
    # the factor on the moment is below 1.
    moment = gamma**2 * (1 - u1) + (1 - gamma) ** 2 * u2 + gamma * (2 - gamma) * u3
    width = compute_bernstein_width(moment, kl, n, delta)
    return round_up(mean + width, scale=3 * gamma + u2 + width)


@jit_with_floats
def betting_excess_bound(
    counts: Numbers,
    *,
    gamma: Numbers,
    kl: Numbers,
    n: Numbers,
    delta: Numbers,
    delta_mc: Numbers | None,
    bets: Numbers | None = None,
    weights: Numbers | None = None,
) -> jax.Array:
    """A bound on L(posterior) − γ·L(reference) by `betting_bound`, from a stage's counts.

    It holds with probability 1 − δ − δ′.

    Args:
      counts: Shape (..., 4), as from `excess_counts`; or on the last axis the `value_counts` of the
        excess at this γ. Their sum is a multiple of n.
      gamma: γ in [0, 1], fixed before the stage's examples are seen.
      kl: KL(posterior‖prior). For a single network, its log-ratio ln(dρ/dπ), of either sign.
      n: The number of examples, which the prior and the reference never saw.
      delta: The stage's share of δ.
      delta_mc: Its share of δ′, which is added to δ, since one inequality covers the examples and
        the draws. None for a single network, whose counts sum to n.
      bets: As for `betting_bound`. For counts of values they are `bets_for_values` by default.
      weights: As for `betting_bound`.

    >>> bound = betting_excess_bound(
    ...     [25200, 1500, 1515, 1785], gamma=0.5, kl=74.2, n=3000, delta=0.005, delta_mc=0.002
    ... )
    >>> print(f"{bound:.4f}")
    0.1335
    """
    counts, gamma, kl, n, delta = as_floats(counts, gamma, kl, n, delta)
    draws = None
    if delta_mc is not None:
        (delta_mc,) = as_floats(delta_mc)
        draws = count_draws(counts, n)
        delta = nan_unless(is_probability(delta, delta_mc), delta + delta_mc)
    if are_value_counts(counts):
        values = jnp.asarray(value_grid(), counts.dtype)
        if bets is None and weights is None:
            bets = bets_for_values(n, draws)
    else:
        values = list_excess_values(gamma)
    bound = betting_bound(
        counts, values, kl=kl, n=n, delta=delta, draws=draws, bets=bets, weights=weights
    )
    return nan_unless(is_probability(gamma), bound)


def are_value_counts(counts: jax.Array) -> bool:
    """Whether the last axis holds `value_counts`, and not the four outcomes. Refuses all else."""
    if counts.shape[-1:] not in ((OUTCOMES_OF_A_PAIR,), value_grid().shape):
        raise RpbError(
            "counts needs the 4 outcomes or the values of value_grid on its last axis, "
            f"not shape {counts.shape}."
        )
    return counts.shape[-1] != OUTCOMES_OF_A_PAIR
