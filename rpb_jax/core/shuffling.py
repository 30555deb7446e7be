"""The shuffle, and the key of all that a bound's confidence rests on. Both depend on the data."""

from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.trees import PyTree
from rpb_jax.core import inputs, sharding
from rpb_jax.core.sharding import AxisName, Shards
from rpb_jax.randomness import keys, noise


class Shuffled(NamedTuple):
    """The inputs and labels in a random order: row i is the given row `order[i]`."""

    x: PyTree
    y: PyTree
    order: jax.Array


def shuffle(key: jax.Array, x: PyTree, y: PyTree, *, axis_name: AxisName = None) -> Shuffled:
    """The rows in the random order that `train_stage` and `measure_stage` need.

    The order depends on the key and on a hash of every bit of the data. One that came from a key
    alone would be the same for every sample: always lucky or always unlucky on a sorted file, and
    perhaps the very stream that the data were drawn from. `recursion` uses this very order.

    Args:
      key: A JAX key.
      x: The inputs: an array of shape (n, ...), or a PyTree of such arrays. Sharded rows stay
        sharded, and no device holds all of them.
      y: Their labels, likewise.
      axis_name: See `measure_stage`. `order` is always that of the whole.
    """

    def run(shards: Shards, key: jax.Array, rows: PyTree) -> tuple[PyTree, jax.Array]:
        return shuffle_rows(shards, bind_key_to_rows(shards, key, rows), rows)

    (x, y), order = sharding.run_on_shards(
        compiling.Runs.OFTEN,
        run,
        keys.convert_to_threefry_key(key),
        inputs.read_inputs_and_labels(x, y),
        axis_name,
        gives_rows=True,
    )
    return Shuffled(x, y, order)


def bind_key_to_rows(shards: Shards, key: jax.Array, rows: PyTree) -> jax.Array:
    """A key that changes with every bit of all shards' rows, but not with how they are divided."""
    own = keys.hash_rows(jax.tree.leaves(rows), shards.find_first_row(rows))
    return keys.bind_key_to_hash(key, shards.sum(own))


def shuffle_rows(shards: Shards, data_key: jax.Array, rows: PyTree) -> tuple[PyTree, jax.Array]:
    """This shard's shuffled rows and the whole order, from the key of `bind_key_to_rows`."""
    first, second = jax.random.key_data(keys.derive_labelled_keys(data_key, keys.KeyLabel.SHUFFLE))
    numbers = jax.lax.iota(np.uint32, shards.count * sharding.count_rows(rows))
    # Threefry is one to one, so no two rows get the same 64 bits to be sorted by.
    sort_keys = noise.encipher_threefry(first, second, np.uint32(0), numbers)
    *_, order = jax.lax.sort((*sort_keys, numbers.astype(np.int32)), num_keys=2)
    return shards.permute(rows, order), order
