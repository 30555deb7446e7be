"""From classifiers drawn afresh for every example to counts, estimates and their bound."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from rpb_jax.bounds._arguments import Numbers, as_floats, compiled, is_probability, nan_unless
from rpb_jax.bounds._kl_bounds import count_tails, mean_tails, recombine, split_kl_kernel, widen

LossFn: TypeAlias = Callable[[jax.Array, Any], jax.typing.ArrayLike]


def _count_one_draw(posterior: jax.Array, reference: jax.Array, mask: jax.Array) -> jax.Array:
    outcome = (posterior == 1) + 2 * (reference == 1)
    counts = jnp.sum((outcome == jnp.arange(4)[:, None]) & mask, -1)
    is_binary = ((posterior == 0) | (posterior == 1)) & ((reference == 0) | (reference == 1))
    return jnp.where(jnp.all(is_binary | ~mask), counts, -1)


@jax.jit
def _count(posterior: jax.Array, reference: jax.Array, mask: jax.Array) -> jax.Array:
    arrays = jnp.broadcast_arrays(posterior, reference, mask.astype(bool))
    if arrays[0].ndim == 0:
        raise ValueError("excess_counts needs the examples on a last axis, not one number.")
    return jnp.vectorize(_count_one_draw, signature="(n),(n),(n)->(4)")(*arrays)


def excess_counts(
    posterior_errs: Numbers, reference_errs: Numbers, mask: Numbers | None = None
) -> jax.Array:
    """Counts the examples on which neither errs, only the posterior, only the reference, and both.

    The count is vmapped over all leading axes, such as draws or stages, and has shape (..., 4). Sum
    it over the draws before bounding. A value other than 0 or 1 gives counts of −1, which every
    bound turns into NaN: pass losses in between through `loss_coins` first.

    Args:
      posterior_errs: Shape (..., n). Whether a fresh draw from the posterior errs on each example.
      reference_errs: The same for an independent draw from the reference; False if there is none.
      mask: Shape (..., n). False marks padding, which is left out whatever it holds.

    >>> excess_counts([0, 0, 1, 1, 0], [0, 0, 0, 1, 1]).tolist()
    [2, 1, 1, 1]
    """
    arrays = posterior_errs, reference_errs, True if mask is None else mask
    return _count(*(jnp.asarray(x) if isinstance(x, list | tuple) else x for x in arrays))


def loss_coins(
    key: jax.Array, posterior_losses: Numbers, reference_losses: Numbers
) -> tuple[jax.Array, jax.Array]:
    """Turns losses in [0, 1] into errors of 0 or 1 with the same means, for `excess_counts`.

    Each pair of losses gets one fresh uniform u, and a loss counts as an error if it is above u.
    Fixed thresholds would round losses down, and the bound would be false. A loss outside [0, 1]
    gives NaN.

    Args:
      key: A JAX key that was used for nothing else.
      posterior_losses: Any shape.
      reference_losses: A shape that broadcasts with it; 0 if there is no reference.

    >>> errs, _ = loss_coins(jax.random.key(0), jnp.full(100_000, 0.3), 0.0)
    >>> print(f"{errs.mean():.2f}")
    0.30
    """
    own, other = jnp.broadcast_arrays(*as_floats(posterior_losses, reference_losses))
    u = jax.random.uniform(key, own.shape, own.dtype)

    def coin(loss: jax.Array) -> jax.Array:
        return nan_unless(is_probability(loss), (u < loss).astype(loss.dtype))

    return coin(own), coin(other)


def _draw_losses(
    key: jax.Array, loss_fn: LossFn, examples: Any, draws: int, batch_size: int | None
) -> jax.Array:
    """The losses of shape (n, draws), each from its own key."""
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(examples)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError("examples must be arrays with one common first axis that is not empty.")
    if operator.index(draws) < 1 or (batch_size is not None and batch_size < 1):
        raise ValueError(f"draws and batch_size must be positive, not {draws} and {batch_size}.")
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
        raise ValueError(f"loss_fn must return one number, not shape {losses.shape[2:]}.")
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
    n, m = (jnp.asarray(float(size), losses.dtype) for size in (len(losses), losses.size))
    means = widen(mean_tails(losses.ravel(), support), upper=True)
    tail_bounds = split_kl_kernel(
        means, kl[..., None], n, m, delta[..., None], delta_mc[..., None], count_tails(support)
    )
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
