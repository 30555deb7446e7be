"""Measuring a stage: fresh classifiers for every example, and the counts of their losses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import bounds, sampling
from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.core import rows
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import keys, noise

# A function of one example's outputs and its label.
PerExample = Callable[[jax.Array, jax.Array], PyTree]
# Counts a block of rows, as `count(key, losses, reference_losses, mask)`.
Count = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def zero_one(outputs: jax.Array, label: jax.Array) -> jax.Array:
    """Whether the largest output is not the label's. NaN outputs err too. It has no gradient."""
    if len(outputs) < 2:
        raise RpbError("the 0-1 loss needs an output for each class, but the model has only one")
    if jnp.ndim(label):
        raise RpbError(f"the 0-1 loss needs one class a row, not labels of shape {label.shape}")
    return (jnp.argmax(outputs) != label) | jnp.isnan(outputs).any()


def outputs_of_draws(
    key: jax.Array,
    network: sampling.PerExampleModel,
    posterior: Posterior,
    x: jax.Array,
    positions: jax.Array,
    draws: jax.Array,
    *,
    platform: str,
) -> jax.Array:
    """The outputs of an independent classifier for each row and draw, as (rows, draws, outputs).

    Each depends on the key, the draw's number and the example's position alone, and so not on how
    the rows are divided among calls or devices. Sharing one classifier among the examples, and
    still counting each as a draw, would make the bound false.
    """

    def of_draw(draw: jax.Array) -> jax.Array:
        own_keys = jax.vmap(noise.fold_in, (None, 0))(noise.fold_in(key, draw), positions)
        return sampling.fresh_outputs(own_keys, network, posterior, x, platform=platform)

    # All that comes before the first noise is the same for every draw, and `vmap` computes it once.
    return jax.vmap(of_draw)(draws).swapaxes(0, 1)


def scores_of(score: PerExample, outputs: jax.Array, y: jax.Array) -> PyTree:
    """`score(outputs, label)` for each row and draw, in full float32 precision on every device."""
    with jax.default_matmul_precision("highest"):
        return jax.vmap(jax.vmap(score, (0, None)))(outputs, y)


def measure_stage(
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior | None,
    x: ArrayLike,
    y: ArrayLike,
    *,
    start: ArrayLike,
    draws: int = 1,
    loss: PerExample = zero_one,
) -> jax.Array:
    """Counts who errs on the rows `start:n`: neither, only the posterior, only the prior, or both.

    **The rows must be shuffled**, as for `train_stage`, and the prior must not depend on those from
    `start` on. Every row gets `draws` fresh classifiers from the posterior, and as many from the
    prior, all independent. Measure once: the best of several measurements is no bound.

    Args:
      key: A JAX key. The draws also depend on `start` and on a hash of `x` and `y`, so one key may
        serve every stage, and every batch or shard whose counts you add up. Only batches that may
        be equal in every bit need a key each.
      apply: `apply(params, x)`, as for `train_stage`.
      posterior: π_t.
      prior: The reference π_{t−1}, a PyTree like the posterior, or None for one that never errs.
      x: All n inputs, of shape (n, ...).
      y: Their labels, of shape (n,) for classes.
      start: The first row that is counted. It may be traced.
      draws: More draws tighten the bound's sampling term, as 1/√draws.
      loss: `loss(outputs, label)` of one example, in [0, 1]. A fractional loss counts as an error
        with that probability, and NaN outputs always do.

    Returns:
      Shape (4,), as `bounds.excess_counts`, with the sum `draws * (n - start)`. All are −1, which
      every bound turns into NaN, if a loss is outside [0, 1] or a traced `start` outside the rows.
      A sum of batches then falls short, and bounds give NaN on one that is no multiple of n.
    """
    x, y = rows.checked(x, y)
    key = keys.with_data(key, x, y)
    return summed(count_errors, key, apply, posterior, prior, x, y, start, draws, loss)


def measure_values(
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior | None,
    x: ArrayLike,
    y: ArrayLike,
    *,
    start: ArrayLike,
    loss: PerExample,
    draws: int = 10,
    gamma: ArrayLike = 0.0,
) -> jax.Array:
    """`measure_stage` for `bounds.betting_bound`: it counts the losses' values, and tosses no coin.

    The arguments and the draws are those of `measure_stage`; `gamma` is the γ of the excess.
    `bounds.clipped_loss` brings a loss in other units into [0, 1].

    Returns:
      Shape (2, values): `bounds.value_counts` of the loss ℓ and of the excess ℓ − γℓ′.
    """
    x, y = rows.checked(x, y)
    key = keys.with_data(key, x, y)
    return summed(count_values(gamma), key, apply, posterior, prior, x, y, start, draws, loss)


def count_errors(key: jax.Array, own: jax.Array, other: jax.Array, mask: jax.Array) -> jax.Array:
    """The `Count` of `measure_stage`."""
    if own.dtype != bool:
        own, other = bounds.loss_coins(key, own, other)
    counts = bounds.excess_counts(own, other, mask)
    return jnp.where((counts >= 0).all(), counts.sum(0, dtype=np.int32), -1)


def count_values(gamma: ArrayLike) -> Count:
    """The `Count` of `measure_values`."""

    def count(_: jax.Array, own: jax.Array, other: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.stack([bounds.value_counts(own, other, gamma=g, mask=mask) for g in (0, gamma)])

    return count


def summed(
    count: Count,
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior | None,
    x: jax.Array,
    y: jax.Array,
    start: ArrayLike,
    draws: int,
    loss: PerExample,
) -> jax.Array:
    """The sum of `count` over blocks of the rows `start:n`.

    The key must come from `keys.with_data`. Otherwise the batches of one sample would all draw the
    same classifiers, and the sum of their counts would give a false bound.
    """
    n, platform = len(y), jax.default_backend()
    rows.check_sizes(draws=draws)
    if n * draws >= 2**31:
        raise RpbError(f"{draws} draws for each of {n} rows are more than 32-bit counts can hold")
    is_row = rows.in_order(n, start=start, n=n)
    network = sampling.as_network(apply, posterior.mean, x)
    each = sampling.bytes_per_example(network, platform, sampling.is_factorized(posterior))
    size = min(n, sampling.at_once(n, each * draws, platform)[0])
    labels = keys.Label.COIN, keys.Label.POSTERIOR, keys.Label.REFERENCE
    own_keys, sides = keys.labelled(key, labels, start), [posterior] + [prior] * (prior is not None)
    # Stacked, so that one compiled loop serves both.
    stacked = own_keys[1 : 1 + len(sides)], jax.tree.map(lambda *both: jnp.stack(both), *sides)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        # Blocks are counted from the end, so that the rows before `start` need not be visited.
        at = n - (block + 1) * size + jnp.arange(size, dtype=np.int32)
        inputs, numbers = x[at], jnp.arange(draws, dtype=np.uint32)

        def losses(side: tuple[jax.Array, Posterior]) -> jax.Array:
            key, drawn_from = side
            outputs = outputs_of_draws(
                key, network, drawn_from, inputs, at, numbers, platform=platform
            )
            scores = scores_of(loss, outputs, y[at]).reshape(size, draws)
            return jnp.where(jnp.isnan(outputs).any(-1), True, scores).T

        own, *others = jax.lax.map(losses, stacked)
        other = others[0] if others else jnp.zeros_like(own)
        counts = count(noise.fold_in(own_keys[0], block), own, other, at >= start)
        return jnp.where((counts >= 0).all() & (total >= 0).all(), total + counts, -1)

    first = jnp.clip(jnp.asarray(start, np.int32), 0, n)
    needed = -((first - n) // size)
    no_loss = jnp.zeros((1, 1), bool)
    zeros = jnp.zeros(jax.eval_shape(count, key, no_loss, no_loss, no_loss[0]).shape, np.int32)
    total = compiling.repeat(add_block, zeros, -(-n // size), needed)
    return jnp.where(is_row, total, -1)
