"""The split-kl estimate and bound from classifiers that are drawn afresh for every example."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._arguments import (
    Numbers,
    as_floats,
    check_transferable,
    compiled,
    size_as_float,
)
from rpb_jax.bounds._complexity import pac_bayes_radius, sampling_radius
from rpb_jax.bounds._kl_bounds import count_tails, mean_tails, raise_twice, recombine, widen

LossFn: TypeAlias = Callable[[jax.Array, Any], jax.typing.ArrayLike]


def _draw_losses(
    key: jax.Array, loss_fn: LossFn, examples: Any, draws: int, batch_size: int | None
) -> jax.Array:
    """The losses of shape (n, draws), each from its own key."""
    check_transferable("examples", examples)
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(examples)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise RpbError("examples must be arrays with one common first axis that is not empty.")
    if operator.index(draws) < 1 or (batch_size is not None and batch_size < 1):
        raise RpbError(f"draws and batch_size must be positive, not {draws} and {batch_size}.")
    (n,) = sizes.pop()

    def score(item: tuple[jax.Array, Any]) -> jax.Array:
        return jnp.asarray(jax.vmap(loss_fn, in_axes=(0, None))(*item))

    # Jitted anew at each call. A cache keyed on loss_fn would go on scoring the old posterior
    # after a variable that loss_fn reads had been rebound, and so certify the wrong classifier.
    @jax.jit
    def score_all(key: jax.Array, examples: Any) -> jax.Array:
        items = jax.random.split(key, (n, draws)), examples
        if batch_size is None:
            return jax.vmap(score)(items)
        return jax.lax.map(score, items, batch_size=batch_size)

    losses = score_all(key, examples)
    if losses.shape != (n, draws):
        raise RpbError(f"loss_fn must return one number, not shape {losses.shape[2:]}.")
    return losses


@compiled
def _estimate(losses: Numbers, support: Numbers) -> jax.Array:
    losses, support = as_floats(losses, support)
    return mean_tails(losses.ravel(), support)


@compiled
def _bound(
    losses: Numbers, support: Numbers, kl: Numbers, delta: Numbers, delta_mc: Numbers
) -> jax.Array:
    losses, support, kl, delta, delta_mc = as_floats(losses, support, kl, delta, delta_mc)
    n = size_as_float(losses, axis=0)
    m = n * size_as_float(losses, axis=1)
    means = widen(mean_tails(losses.ravel(), support), upper=True)
    for_draws = sampling_radius(m, delta_mc, count_tails(support))
    for_examples = pac_bayes_radius(kl, n, delta, count_tails(support))
    tail_bounds = raise_twice(means, for_draws[..., None], for_examples[..., None])
    return recombine(tail_bounds, support, upper=True)


def sampled_tail_means(
    key: jax.Array,
    loss_fn: LossFn,
    examples: Any,
    support: Numbers,
    *,
    draws: int = 1,
    batch_size: int | None = None,
) -> jax.Array:
    """The sampled split-kl estimate: the K tail means over m = draws·n fresh classifiers.

    `loss_fn(key, example)` draws one classifier from the posterior and gives its loss on that
    example. `examples` is a PyTree with a first axis of n. The function is jitted and vmapped over
    examples and draws, with a key for each pair. `batch_size` limits how many examples are in
    memory at once and does not change the draws. Every eager call compiles `loss_fn`: in a loop,
    call this inside a jitted function that takes the posterior as an argument.

    >>> def loss_fn(key, margin):
    ...     return margin + jax.random.normal(key) < 0
    >>> means = sampled_tail_means(jax.random.key(0), loss_fn, jnp.ones(1000), [0, 1], draws=100)
    >>> print(f"{means[0]:.2f}")
    0.16
    """
    return _estimate(_draw_losses(key, loss_fn, examples, draws, batch_size), support)


def sampled_split_kl_bound(
    key: jax.Array,
    loss_fn: LossFn,
    examples: Any,
    support: Numbers,
    *,
    kl: Numbers,
    delta: Numbers,
    delta_mc: Numbers,
    draws: int = 1,
    batch_size: int | None = None,
) -> jax.Array:
    """PAC-Bayes-split-kl from sampled classifiers, valid with probability 1 − δ − δ′.

    L ≤ b_0 + Σ (b_j − b_{j−1})·kl⁺(kl⁺(p̂_j, ln(K/δ′)/m), (KL + ln(2K√n/δ))/n), with the p̂_j and
    the arguments of `sampled_tail_means`. All randomness of `loss_fn` must come from its key, and
    neither the posterior nor `draws` may be chosen after seeing the result for this `key`.

    Source: Wu et al., Recursive PAC-Bayes (2024), Theorems 2 and 4.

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
    return _bound(losses, support, kl, delta, delta_mc)
