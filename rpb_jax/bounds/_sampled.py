"""The split-kl estimate and bound from classifiers that are drawn afresh for every example."""

import operator
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    check_transferable,
    count_along,
    jit_with_floats,
)
from rpb_jax.bounds._complexity import compute_pac_bayes_radius, compute_sampling_radius
from rpb_jax.bounds._kl_bounds import bound_sampled_frequency
from rpb_jax.bounds._split_kl import (
    combine_tail_bounds,
    compute_tail_means,
    count_tails,
    round_tail_means,
)

# `loss_fn(key, example)` draws one classifier, and gives its loss on that example.
LossFn: TypeAlias = Callable[[jax.Array, PyTree], jax.typing.ArrayLike]


def _read_common_length(examples: PyTree) -> int:
    """The length of the first axis, which all arrays must share and which may not be 0."""
    first_axes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(examples)}
    has_scalar_or_empty = () in first_axes or (0,) in first_axes
    if len(first_axes) != 1 or has_scalar_or_empty:
        raise RpbError("examples must be arrays with one common first axis that is not empty.")
    (length,) = first_axes.pop()
    return length


def _draw_losses(
    key: jax.Array, loss_fn: LossFn, examples: PyTree, draws: int, batch_size: int | None
) -> jax.Array:
    """Calls `loss_fn` with a key of its own for each example and draw. The shape is (n, draws)."""
    check_transferable("examples", examples)
    n = _read_common_length(examples)
    if operator.index(draws) < 1 or (batch_size is not None and batch_size < 1):
        raise RpbError(f"draws and batch_size must be positive, not {draws} and {batch_size}.")

    def score_example(keys_and_example: tuple[jax.Array, PyTree]) -> jax.Array:
        keys, example = keys_and_example
        return jnp.asarray(jax.vmap(loss_fn, in_axes=(0, None))(keys, example))

    # Jitted anew at each call. A cache keyed on loss_fn would go on scoring the old posterior
    # after a variable that loss_fn reads had been rebound, and so certify the wrong classifier.
    @jax.jit
    def score_all(key: jax.Array, examples: PyTree) -> jax.Array:
        keys = jax.random.split(key, (n, draws))
        if batch_size is None:
            return jax.vmap(score_example)((keys, examples))
        return jax.lax.map(score_example, (keys, examples), batch_size=batch_size)

    losses = score_all(key, examples)
    if losses.shape != (n, draws):
        raise RpbError(f"loss_fn must return one number, not shape {losses.shape[2:]}.")
    return losses


@jit_with_floats
def _average_drawn_losses(losses: Numbers, support: Numbers) -> jax.Array:
    """The tail means of all these losses together."""
    losses, support = as_floats(losses, support)
    return compute_tail_means(losses.ravel(), support)


@jit_with_floats
def _bound_drawn_losses(
    losses: Numbers, support: Numbers, kl: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    """`sampled_split_kl_bound` from losses of shape (n, draws) that were drawn already."""
    losses, support, kl, delta, delta_mc = as_floats(losses, support, kl, delta, delta_mc)
    n = count_along(losses, axis=0)
    m = n * count_along(losses, axis=1)
    means = round_tail_means(compute_tail_means(losses.ravel(), support), upper=True)
    tails = count_tails(support)
    radius_for_draws = compute_sampling_radius(m, delta_mc, tails)
    radius_for_examples = compute_pac_bayes_radius(kl, n, delta, tails)
    tail_bounds = bound_sampled_frequency(
        means, radius_for_draws[..., None], radius_for_examples[..., None]
    )
    return combine_tail_bounds(tail_bounds, support, upper=True)


def sampled_tail_means(
    key: jax.Array,
    loss_fn: LossFn,
    examples: PyTree,
    support: Numbers,
    *,
    draws: int = 1,
    batch_size: int | None = None,
) -> jax.Array:
    """The sampled split-kl estimate: the K tail means over m = draws·n fresh classifiers.

    The tail means are the means of the indicators of `binary_decomposition`. This is an estimate
    and no bound. Every eager call compiles `loss_fn`: in a loop, call this inside a jitted function
    that takes the posterior as an argument.

    Args:
      key: A JAX key. It is split into one for each example and draw.
      loss_fn: `loss_fn(key, example)` draws one classifier from the posterior, and gives its loss
        on that example as one number. It is jitted, and vmapped over examples and draws.
      examples: A PyTree of arrays with a first axis of n.
      support: The values b_0 ≤ … ≤ b_K of the loss.
      draws: The number of classifiers for each example.
      batch_size: How many examples are in memory at once; all by default. It changes no draw.

    >>> def loss_fn(key, margin):
    ...     return margin + jax.random.normal(key) < 0
    >>> means = sampled_tail_means(jax.random.key(0), loss_fn, jnp.ones(1000), [0, 1], draws=100)
    >>> print(f"{means[0]:.2f}")
    0.16
    """
    losses = _draw_losses(key, loss_fn, examples, draws, batch_size)
    return _average_drawn_losses(losses, support)


def sampled_split_kl_bound(
    key: jax.Array,
    loss_fn: LossFn,
    examples: PyTree,
    support: Numbers,
    *,
    kl: Numbers,
    delta: Numbers,
    delta_mc: Numbers,
    draws: int = 1,
    batch_size: int | None = None,
) -> jax.Array:
    """PAC-Bayes-split-kl from sampled classifiers, valid with probability 1 − δ − δ′.

    L ≤ b_0 + Σ (b_j − b_{j−1})·kl⁺(kl⁺(p̂_j, ln(K/δ′)/m), (KL + ln(2K√n/δ))/n), with the p̂_j of
    `sampled_tail_means` and m = draws·n.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorems 2 and 4, as section 5.1.3 joins them.

    Args:
      key: A JAX key. Neither the posterior nor `draws` may be chosen after seeing its result.
      loss_fn: As for `sampled_tail_means`. All of its randomness must come from its key.
      examples: A PyTree of arrays with a first axis of n i.i.d. examples.
      support: The values b_0 ≤ … ≤ b_K of the loss, fixed before the examples are seen.
      kl: KL(ρ‖π), for a prior that is independent of the examples.
      delta: δ, the probability of failure through the examples.
      delta_mc: δ′, the probability of failure through the draws.
      draws: The number of classifiers for each example.
      batch_size: How many examples are in memory at once; all by default. It changes no draw.

    >>> def loss_fn(key, margin):
    ...     return margin + jax.random.normal(key) < 0
    >>> bound = sampled_split_kl_bound(
    ...     jax.random.key(0), loss_fn, jnp.ones(1000), [0, 1],
    ...     kl=2.0, delta=0.025, delta_mc=0.01, draws=100,
    ... )
    >>> print(f"{bound:.2f}")
    0.22
    """
    losses = _draw_losses(key, loss_fn, examples, draws, batch_size)
    return _bound_drawn_losses(losses, support, kl, delta, delta_mc)
