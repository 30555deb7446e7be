"""Measuring a stage: fresh classifiers for every example, and the counts of their losses."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax import bounds, sampling
from rpb_jax.base import compiling
from rpb_jax.base.arrays import as_float, read_number
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.core import inputs, sharding, shuffling
from rpb_jax.core.losses import PerExample, evaluate_loss, zero_one
from rpb_jax.core.sharding import AxisName, Shards
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness import keys, noise

_MOST_COUNTED = 2**31 - 1


class Losses(NamedTuple):
    """What is counted of a block of rows.

    Attributes:
      posterior: Its losses, of shape (rows, draws).
      reference: Likewise.
      mask: Shape (rows, 1). False marks the rows that do not count.
      coin_keys: A key for each row, for nothing but its coins.
    """

    posterior: jax.Array
    reference: jax.Array
    mask: jax.Array
    coin_keys: jax.Array


# Turns a block's losses into counts, at this γ.
Count = Callable[[Losses, ArrayLike], jax.Array]


class Measurement(NamedTuple):
    """How stages are measured: the arguments of `measure_stage`, and what counts their losses."""

    apply: sampling.Apply
    loss: PerExample
    count_block: Count
    draws: int
    block_bytes: int | None


def measure_stage(
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior | None,
    x: PyTree,
    y: PyTree,
    *,
    start: ArrayLike,
    draws: int = 1,
    loss: PerExample = zero_one,
    block_bytes: int | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """Counts who errs on the rows `start:n`: neither, only the posterior, only the prior, or both.

    **The rows must be shuffled**, as by `shuffle`, and the prior must not depend on those from
    `start` on. Every row gets `draws` fresh classifiers from the posterior, and as many from the
    prior, all independent. Measure once: the best of several measurements is no bound.

    Source: Wu et al., Recursive PAC-Bayes (2024). The counts give the three empirical means in
    Theorem 5's bound on the excess loss, which is the first term of equation (2).

    Args:
      key: A JAX key. The draws also depend on `start` and on a hash of `x` and `y`, so one key may
        serve every stage, and every batch or shard whose counts you add up. Only batches that may
        be equal in every bit need a key each.
      apply: `apply(params, x)`, as for `train_stage`.
      posterior: π_t.
      prior: The reference π_{t−1}, or None for one that never errs.
      x: All n inputs: an array of shape (n, ...), or a PyTree of such arrays. They may be sharded
        on any mesh, whose devices then share the work and draw what one device would.
      y: Their labels, likewise; of shape (n,) for classes.
      start: The first row that is counted. It may be traced.
      draws: More draws tighten the bound's sampling term, as 1/√draws.
      loss: `loss(outputs, label)` of one example, in [0, 1]. A fractional loss counts as an error
        with that probability, and NaN outputs always do.
      block_bytes: About how much memory a device may use for the rows that it takes at a time: by
        default 64 MiB on a CPU and 1 GiB elsewhere. A `vmap` over c keys or posteriors takes c
        times as much. The draws do not depend on it.
      axis_name: Inside `shard_map`, the axes along which the rows are divided. With it, `start` is
        a position in the whole, and every shard returns the counts of the whole. Without it, each
        shard is a sample of its own and returns its own counts, for you to add up.

    Returns:
      Shape (4,), as `bounds.excess_counts`, with the sum `draws * (n - start)`. If a loss is
      outside [0, 1] or a traced `start` outside the rows, they are those of `bounds.mark_invalid`:
      every bound turns them, and any sum that they are in, into NaN.
    """
    measurement = Measurement(apply, loss, count_errors, draws, block_bytes)
    return _measure_on_shards(
        key, measurement, posterior, prior, x, y, start, gamma=0.0, axis_name=axis_name
    )


def measure_values(
    key: jax.Array,
    apply: sampling.Apply,
    posterior: Posterior,
    prior: Posterior | None,
    x: PyTree,
    y: PyTree,
    *,
    start: ArrayLike,
    loss: PerExample,
    draws: int = 10,
    gamma: ArrayLike = 0.0,
    block_bytes: int | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """`measure_stage` for `bounds.betting_bound`: it counts the losses' values, and tosses no coin.

    The arguments and the draws are those of `measure_stage`; `gamma` is the γ of the excess.
    `bounds.clipped_loss` brings a loss in other units into [0, 1].

    Returns:
      Shape (2, values): `bounds.value_counts` of the loss ℓ and of the excess ℓ − γℓ′.
    """
    measurement = Measurement(apply, loss, count_values, draws, block_bytes)
    return _measure_on_shards(key, measurement, posterior, prior, x, y, start, gamma, axis_name)


def _measure_on_shards(
    key: jax.Array,
    measurement: Measurement,
    posterior: Posterior,
    prior: Posterior | None,
    x: PyTree,
    y: PyTree,
    start: ArrayLike,
    gamma: ArrayLike,
    axis_name: AxisName,
) -> jax.Array:
    """Checks the arguments of either public function, and counts wherever the rows are."""
    rows = inputs.read_inputs_and_labels(x, y)
    n = Shards.from_axis_name(axis_name).count * sharding.count_rows(rows)
    shared = (
        keys.convert_to_threefry_key(key),
        inputs.read_posterior("posterior", posterior),
        None if prior is None else inputs.read_posterior("prior", prior),
        inputs.read_row_numbers(n, start=read_number("start", start), n=n),
        inputs.read_setting("gamma", gamma, inputs.FROM_ZERO_TO_ONE),
    )

    def run(shards: Shards, shared: tuple, rows: PyTree) -> jax.Array:
        """Counts on one shard, with a key that depends on the rows of all shards."""
        key, posterior, prior, span, gamma = shared
        data_key = shuffling.bind_key_to_rows(shards, key, rows)
        counts = count_in_blocks(
            shards, data_key, measurement, posterior, prior, rows, span[0], gamma
        )
        return bounds.mark_invalid(counts, inputs.are_in_order(span, n))

    return sharding.run_on_shards(compiling.Runs.OFTEN, run, shared, rows, axis_name)


def count_errors(losses: Losses, gamma: ArrayLike) -> jax.Array:
    """Counts who errs in a block, for `measure_stage`. The counts are the same for every γ.

    A fractional loss becomes an error by the toss of a coin with that probability.
    """
    own = losses.posterior
    other = losses.reference
    if own.dtype != bool:
        own, other = jax.vmap(bounds.loss_coins)(losses.coin_keys, own, other)
    mask = jnp.broadcast_to(losses.mask, own.shape)
    return bounds.excess_counts(own.ravel(), other.ravel(), mask.ravel()).astype(np.int32)


def count_values(losses: Losses, gamma: ArrayLike) -> jax.Array:
    """Counts a block's values of the loss and of the excess loss, for `measure_values`."""
    mask = jnp.broadcast_to(losses.mask, losses.posterior.shape)
    count = functools.partial(bounds.value_counts, losses.posterior, losses.reference, mask=mask)
    return jnp.stack([count(gamma=0.0), count(gamma=gamma)])


def count_in_blocks(
    shards: Shards,
    data_key: jax.Array,
    measurement: Measurement,
    posterior: Posterior,
    reference: Posterior | None,
    rows: tuple[PyTree, PyTree],
    start: jax.Array,
    gamma: ArrayLike,
) -> jax.Array:
    """The counts of the rows `start:n` of the whole. Each shard takes its own, a block at a time.

    The key must come from `shuffling.bind_key_to_rows`. Otherwise the batches of one sample would
    all draw the same classifiers, and the sum of their counts would give a false bound.
    """
    data_key, posterior, reference, rows = sharding.vary_alike(
        (data_key, posterior, reference, rows)
    )
    draws = inputs.read_size("draws", measurement.draws)
    own_rows = sharding.count_rows(rows)
    counts_fit = _check_counts_fit(shards.count * own_rows, draws)
    size = _choose_block_size(measurement, posterior, rows[0], draws)
    first_row = shards.find_first_row(rows)
    own_start = jnp.clip(start - first_row, 0, own_rows)
    labels = keys.KeyLabel.COIN, keys.KeyLabel.POSTERIOR, keys.KeyLabel.REFERENCE
    # As words, since JAX's check for the reuse of keys would object to indexing them in a loop.
    key_words = jax.random.key_data(keys.derive_labelled_keys(data_key, labels, start))

    def score_block(block: jax.Array) -> Losses:
        """The losses of one block of this shard's rows. Block 0 holds the last rows."""
        # Blocks are counted from the end, so that the rows before `start` need not be visited.
        places = own_rows - (block + 1) * size + jnp.arange(size, dtype=np.int32)
        block_rows = sharding.take_rows(rows, jnp.maximum(places, 0))
        positions = first_row + places

        def score(side: tuple[jax.Array, Posterior]) -> jax.Array:
            words, drawn_from = side
            return _score_draws(
                keys.wrap_key_words(words), measurement, drawn_from, block_rows, positions
            )

        own, other = _score_sides(score, key_words[1:], posterior, reference)
        coin_keys = jax.vmap(noise.fold_in, (None, 0))(keys.wrap_key_words(key_words[0]), positions)
        return Losses(own, other, (places >= own_start)[:, None], coin_keys)

    def add_block(block: jax.Array, total: jax.Array) -> jax.Array:
        counts = measurement.count_block(score_block(block), gamma)
        return bounds.mark_invalid(total + counts, (counts >= 0).all() & (total >= 0).all())

    zeros = sharding.vary(
        _make_zero_counts(measurement.count_block, data_key), sharding.find_varying_axes(rows)
    )
    # Both divisions round up.
    needed_blocks = -((own_start - own_rows) // size)
    all_blocks = -(-own_rows // size)
    total = compiling.repeat(add_block, zeros, all_blocks, needed_blocks)
    return bounds.mark_invalid(shards.sum(total), counts_fit)


def draw_outputs_by_position(
    key: jax.Array,
    network: sampling.PerExampleModel,
    posterior: Posterior,
    x: PyTree,
    positions: jax.Array,
    draws: jax.Array,
    *,
    platform: str,
) -> jax.Array:
    """The outputs of an independent classifier for each row and draw, as (rows, draws, ...).

    Each depends on the key, the draw's number and the example's position alone, and so not on how
    the rows are divided among calls or devices. Sharing one classifier among the examples, and
    still counting each as a draw, would make the bound false.
    """

    def draw_once(draw: jax.Array) -> jax.Array:
        own_keys = jax.vmap(noise.fold_in, (None, 0))(noise.fold_in(key, draw), positions)
        return sampling.draw_fresh_outputs(own_keys, network, posterior, x, platform=platform)

    # All that comes before the first noise is the same for every draw, and `vmap` computes it once.
    return jax.vmap(draw_once)(draws).swapaxes(0, 1)


def scores_of(score: PerExample, outputs: jax.Array, y: PyTree) -> PyTree:
    """`score(outputs, label)` for each row and draw, in full float32 precision on every device."""
    with jax.default_matmul_precision("highest"):
        return jax.vmap(jax.vmap(score, (0, None)))(outputs, y)


def _score_draws(
    key: jax.Array,
    measurement: Measurement,
    posterior: Posterior,
    rows: tuple[PyTree, PyTree],
    positions: jax.Array,
) -> jax.Array:
    """The losses of fresh classifiers, of shape (rows, draws). NaN outputs have the loss 1."""

    def score(outputs: jax.Array, label: PyTree) -> jax.Array:
        value = evaluate_loss("loss", measurement.loss, outputs, label)
        return jnp.where(jnp.isnan(outputs).any(), jnp.ones_like(value), value)

    x, y = rows
    network, random = sampling.make_per_example_model(measurement.apply, posterior, x)
    draws = jnp.arange(measurement.draws, dtype=np.uint32)
    platform = jax.default_backend()
    outputs = draw_outputs_by_position(key, network, random, x, positions, draws, platform=platform)
    return scores_of(score, outputs, y)


def _score_sides(
    score: Callable[[tuple[jax.Array, Posterior]], jax.Array],
    side_keys: jax.Array,
    posterior: Posterior,
    reference: Posterior | None,
) -> tuple[jax.Array, jax.Array]:
    """The posterior's losses and the reference's, each drawn with its own key.

    `side_keys` holds the two keys as raw 32-bit words. Without a reference its losses are 0.
    """
    if reference is None:
        own = score((side_keys[0], posterior))
        return own, jnp.zeros_like(own)
    if _describe_types(posterior) != _describe_types(reference):
        own = score((side_keys[0], posterior))
        other = score((side_keys[1], reference))
        return as_float(own), as_float(other)
    # Stacked, so that one compiled loop serves both.
    stacked = jax.tree.map(lambda *both: jnp.stack(both), posterior, reference)
    own, other = jax.lax.map(score, (side_keys, stacked))
    return own, other


def _describe_types(tree: PyTree) -> tuple:
    """The tree's structure, shapes and types. Trees that agree in them can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _make_zero_counts(count: Count, key: jax.Array) -> jax.Array:
    """Zeros in the shape that `count` gives for a block, to start a sum from."""
    no_loss = jnp.zeros((1, 1), bool)
    counts = jax.eval_shape(count, Losses(no_loss, no_loss, no_loss, key[None]), 0.0)
    return jnp.zeros(counts.shape, np.int32)


def _check_counts_fit(n: int, draws: int) -> jax.Array | bool:
    """Refuses more draws than can be counted. A symbolic n is tested when the program runs."""
    if jax.export.is_symbolic_dim(n):
        return jnp.asarray(n) <= _MOST_COUNTED // draws
    if n * draws > _MOST_COUNTED:
        raise RpbError(f"{draws} draws for each of {n} rows are more than 32-bit counts can hold")
    return True


def _choose_block_size(
    measurement: Measurement, posterior: Posterior, x: PyTree, draws: int
) -> int:
    """How many rows a device takes at a time: at most what fits, in blocks of nearly one size."""
    budget = measurement.block_bytes
    if budget is not None:
        budget = inputs.read_size("block_bytes", budget)
    platform = jax.default_backend()
    network, random = sampling.make_per_example_model(measurement.apply, posterior, x)
    samples_activations = sampling.is_factorized(random)
    each = draws * sampling.estimate_bytes_per_example(network, platform, samples_activations)
    n = sharding.count_rows(x)
    if jax.export.is_symbolic_dim(n):
        return sampling.choose_portion(examples=1, each=each, platform=platform, budget=budget).rows
    fitting = sampling.choose_portion(n, each, platform, budget).rows
    blocks = -(-n // fitting)
    return -(-n // blocks)
