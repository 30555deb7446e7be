"""From the counts of one stage to a bound on its excess loss, by each of the inequalities."""

from typing import Protocol

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    compiled,
    is_probability,
    nan_unless,
    require_last_axis,
)
from rpb_jax.bounds._bernstein import unexpected_bernstein_bound, unexpected_bernstein_width
from rpb_jax.bounds._betting import betting_bound
from rpb_jax.bounds._complexity import pac_bayes_radius, sampling_radius
from rpb_jax.bounds._counts import count_draws, event_frequencies, excess_values
from rpb_jax.bounds._elementary import divide
from rpb_jax.bounds._inverse import kl_inverse
from rpb_jax.bounds._kl_bounds import raise_twice
from rpb_jax.bounds._recursion import excess_bound
from rpb_jax.bounds._rounding import round_up
from rpb_jax.bounds._values import bets_for_values, value_grid


class Inequality(Protocol):
    """A bound on L(posterior) − γ·L(reference), which holds with probability 1 − δ − δ′.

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
        """The bound of one stage, with the arguments of `split_kl_excess_bound`."""


def event_bound(
    counts: jax.Array,
    *,
    event: jax.Array,
    kl: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    delta_mc: jax.Array,
    single: jax.Array | bool,
) -> jax.Array:
    """U for the event 0, 1 or 2 of `excess_bound`, from counts that were checked.

    A `single` network has no sampling step, and `kl` is its log-ratio.
    """
    frequencies = event_frequencies(counts)
    frequency = jnp.where(event == 0, frequencies[..., 0], frequencies[..., 1])
    frequency = jnp.where(event == 2, frequencies[..., 2], frequency)
    for_draws = jnp.where(single, 0, sampling_radius(counts.sum(-1), delta_mc))
    for_examples = pac_bayes_radius(jnp.where(single, _at_least_zero(kl), kl), n, delta)
    return raise_twice(frequency, for_draws, for_examples)


def tail_bounds(
    counts: jax.Array, kl: jax.Array, n: jax.Array, delta: jax.Array, delta_mc: jax.Array | None
) -> jax.Array:
    """U₁, U₂ and U₃ on a new last axis. Each of them spends δ and δ′."""
    return event_bound(
        counts[..., None, :],
        event=jnp.arange(3),
        kl=kl[..., None],
        n=n[..., None],
        delta=delta[..., None],
        delta_mc=jnp.ones((), delta.dtype) if delta_mc is None else delta_mc[..., None],
        single=delta_mc is None,
    )


def _at_least_zero(log_ratio: jax.Array) -> jax.Array:
    """A log-ratio in the place of a KL. Raising it only loosens a bound."""
    return nan_unless(log_ratio > -jnp.inf, jnp.maximum(log_ratio, 0))


def _count_events(gamma: jax.Array) -> jax.Array:
    """How many events have weight in the excess loss: one at γ = 0, two at γ = 1, else three."""
    return 2 * (gamma > 0).astype(gamma.dtype) + (gamma < 1)


def _fit_examples(counts: jax.Array, n: jax.Array, *, single: bool) -> jax.Array:
    """Whether the counts can come from n examples, of which a single network has one draw each."""
    draws = count_draws(counts, n)
    return draws == 1 if single else draws >= 1


@compiled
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

    Args:
      counts: Shape (..., 4), as from `excess_counts`. Their sum is a multiple of n.
      gamma: γ in [0, 1], fixed before the stage's examples are seen.
      kl: KL(posterior‖prior). For a single network, its log-ratio ln(dρ/dπ), of either sign.
      n: The number of examples, which the prior and the reference never saw.
      delta: The stage's share of δ.
      delta_mc: Its share of δ′. None for a single network that was drawn once from the posterior:
        its counts sum to n, and there is no sampling to pay for.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorem 5.

    >>> bound = split_kl_excess_bound(
    ...     [25200, 1500, 1515, 1785], gamma=0.5, kl=74.2, n=30_000, delta=0.005, delta_mc=0.002
    ... )
    >>> print(f"{bound:.4f}")
    0.0923
    """
    counts, gamma, kl, n, delta = as_floats(counts, gamma, kl, n, delta)
    events = _count_events(gamma)
    share = nan_unless(delta <= 1, divide(delta, events))
    share_mc = None
    if delta_mc is not None:
        (delta_mc,) = as_floats(delta_mc)
        share_mc = nan_unless(delta_mc <= 1, divide(delta_mc, events))
    bound = excess_bound(tail_bounds(counts, kl, n, share, share_mc), gamma=gamma)
    return nan_unless(_fit_examples(counts, n, single=delta_mc is None), bound)


@compiled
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
    require_last_axis("counts", counts, 4)
    if delta_mc is None:
        bound = _bernstein_of_one_network(counts, gamma, kl, n, delta)
    else:
        bound = _bernstein_of_draws(counts, gamma, kl, n, delta, *as_floats(delta_mc))
    valid = is_probability(gamma) & _fit_examples(counts, n, single=delta_mc is None)
    return nan_unless(valid, jnp.minimum(bound, 1))


def _bernstein_of_one_network(
    counts: jax.Array, gamma: jax.Array, log_ratio: jax.Array, n: jax.Array, delta: jax.Array
) -> jax.Array:
    values = excess_values(gamma)
    terms = divide(counts, n[..., None]) * values
    mean = round_up(terms.sum(-1), jnp.abs(terms).sum(-1))
    moment = round_up((terms * values).sum(-1))
    kl = _at_least_zero(log_ratio)
    return unexpected_bernstein_bound(jnp.minimum(mean, 1), moment, kl=kl, n=n, delta=delta)


def _bernstein_of_draws(
    counts: jax.Array,
    gamma: jax.Array,
    kl: jax.Array,
    n: jax.Array,
    delta: jax.Array,
    delta_mc: jax.Array,
) -> jax.Array:
    radius = sampling_radius(counts.sum(-1), delta_mc, _count_events(gamma))
    raised = kl_inverse(event_frequencies(counts), radius[..., None], upper=True)
    first, second, third = jnp.unstack(raised, axis=-1)
    mean = gamma * (first + third - 1) + (1 - gamma) * second
    # Raising `first` lowers the moment, but by less than it raises the mean: all weights are < 1.
    moment = gamma**2 * (1 - first) + (1 - gamma) ** 2 * second + gamma * (2 - gamma) * third
    width = unexpected_bernstein_width(moment, kl, n, delta)
    return round_up(mean + width, 3 * gamma + second + width)


@compiled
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

    It holds with probability 1 − δ − δ′, and takes the arguments of `split_kl_excess_bound`. γ must
    be fixed before the stage's examples are seen. The last axis of `counts` may also hold the
    `value_counts` of the excess at this γ. `bets` and `weights` are those of `betting_bound`; for
    values the bets are `bets_for_values` by default.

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
    if has_values(counts):
        values = jnp.asarray(value_grid(), counts.dtype)
        if bets is None and weights is None:
            bets = bets_for_values(n, draws)
    else:
        values = excess_values(gamma)
    bound = betting_bound(
        counts, values, kl=kl, n=n, delta=delta, draws=draws, bets=bets, weights=weights
    )
    return nan_unless(is_probability(gamma), bound)


def has_values(counts: jax.Array) -> bool:
    """Whether the last axis holds `value_counts`, and not the four outcomes."""
    if counts.shape[-1:] not in ((4,), value_grid().shape):
        raise RpbError(
            "counts needs the 4 outcomes or the values of value_grid on its last axis, "
            f"not shape {counts.shape}."
        )
    return counts.shape[-1] != 4
