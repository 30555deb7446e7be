"""Random keys by purpose and stage, so that resuming or adding devices changes no draw.

All keys here are typed keys of Threefry-2x32, a cipher whose key is two 32-bit *words*.
"""

import enum
import hashlib
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.arrays import is_key
from rpb_jax.base.errors import RpbError
from rpb_jax.randomness import noise

# XLA holds the enciphered words before it adds them, so larger data are hashed a block at a time.
_BYTES_HASHED_AT_ONCE = 2**22


class Purpose(enum.IntEnum):
    """What a run wants a key for. Keys for different purposes are independent.

    Stored runs are measured again from these numbers: never change one.
    """

    INITIALISE = 0
    TRAIN = 1
    MEASURE = 3
    MEASURE_TEST = 4
    COIN = 5
    COIN_TEST = 6
    PREDICT = 7
    SHUFFLE = 8
    FIXED_NETWORK = 9
    FIRST_PRIOR = 10
    PILOT = 11


def make_seed_key(seed: int) -> jax.Array:
    """The Threefry key of a seed, with all its 64 bits, whatever JAX's settings are."""
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**64:
        raise RpbError(f"seed must be a whole number from 0 to 2^64 - 1, not {seed!r}")
    high_word, low_word = divmod(int(seed), 2**32)
    return wrap_key_words(np.array([high_word, low_word], np.uint32))


def derive_private_key(key: jax.Array, fingerprint: str = "") -> jax.Array:
    """The root of our own keys: a cryptographic hash of the user's key, out of reach of `split`.

    The user may have drawn the data from keys split off the same seed, and noise that repeats the
    data is not independent of them. Keys that a bound's confidence rests on also take the data's
    `fingerprint`, so that a fixed seed is not lucky or unlucky for every sample alike.
    """
    message = b"rpb_jax key\0" + read_key_words(key).astype("<u4").tobytes() + fingerprint.encode()
    digest = hashlib.sha256(message).digest()
    return wrap_key_words(np.frombuffer(digest[:8], "<u4"))


def derive_key(key: jax.Array, purpose: Purpose, stage: int = 0) -> jax.Array:
    """A Threefry key that is independent of those for other purposes and stages."""
    return fold_in_eagerly(fold_in_eagerly(convert_to_threefry_key(key), purpose), stage)


class KeyLabel(enum.IntEnum):
    """What a function of the core wants a key for.

    The numbers begin with "RPB" in ASCII, far from the small counters that `split` and `fold_in`
    use. Stored runs are measured again from them: never change one.
    """

    TRAIN = 0x52504200
    POSTERIOR = 0x52504201
    REFERENCE = 0x52504202
    COIN = 0x52504203
    DATA = 0x52504204
    SHUFFLE = 0x52504205
    NETWORK = 0x52504206


def derive_labelled_keys(
    key: jax.Array, labels: KeyLabel | Sequence[KeyLabel], number: ArrayLike = 0
) -> jax.Array:
    """A key for each label and this number, which a user cannot get from `key` by splitting it.

    `split` and `fold_in` encipher counters whose first word is small. Here that word is the label.

    Args:
      key: One JAX key of any generator.
      labels: One label for one key, or several for an array of keys.
      number: Tells apart the keys of one label, such as those of stages. It may be traced.
    """
    number = jnp.asarray(number).astype(np.uint32)
    return _encipher_to_key(convert_to_threefry_key(key), np.array(labels, np.uint32), number)


def bind_key_to_hash(key: jax.Array, words: jax.Array) -> jax.Array:
    """A key that changes with the data, from the two words that `hash_rows` gives for them."""
    return _encipher_to_key(derive_labelled_keys(key, KeyLabel.DATA), words[0], words[1])


@jax.jit
def _encipher_to_key(key: jax.Array, left: ArrayLike, right: ArrayLike) -> jax.Array:
    """The new key whose two words are `left` and `right`, enciphered under `key`."""
    first, second = jax.random.key_data(key)
    words = noise.encipher_threefry(first, second, left, right)
    # Or XLA would compute the key again for every number that is drawn from it.
    return wrap_key_words(jax.lax.optimization_barrier(jnp.stack(words, -1)))


@jax.jit
def hash_rows(tables: list[jax.Array], first_row: ArrayLike) -> jax.Array:
    """Two words that change with every bit of these arrays, and with the order of their rows.

    Each pair of words in a row is the Threefry key that enciphers its own row and column number.
    The results are added up, so the hashes of parts add up to the hash of the whole.

    Args:
      tables: Arrays of any types, with one common first axis of rows.
      first_row: The number that their first row has in the whole.
    """
    # Or XLA would hash data that a `jit` closes over while compiling, in its slow interpreter.
    tables = jax.lax.optimization_barrier(tables)
    n = tables[0].shape[0]
    total_bytes = sum(table.size * table.dtype.itemsize for table in tables)
    if jax.export.is_symbolic_dim(total_bytes) or total_bytes <= _BYTES_HASHED_AT_ONCE:
        return _hash_block_of_rows(tables, first_row, skipped=0)

    block_size = max(1, n * _BYTES_HASHED_AT_ONCE // total_bytes)

    def hash_from(start: jax.Array) -> jax.Array:
        # The last block begins early, and skips the rows that the one before it has hashed.
        begin = jnp.minimum(start, n - block_size)
        block = [jax.lax.dynamic_slice_in_dim(table, begin, block_size) for table in tables]
        first_row_of_block = jnp.uint32(first_row) + jnp.uint32(begin)
        return _hash_block_of_rows(block, first_row_of_block, skipped=start - begin)

    starts = np.arange(0, n, block_size, dtype=np.int32)
    return jax.lax.map(hash_from, starts).sum(0, dtype=np.uint32)


def _hash_block_of_rows(
    tables: list[jax.Array], first_row: ArrayLike, skipped: ArrayLike
) -> jax.Array:
    """`hash_rows` of all but the first `skipped` rows, in one piece."""
    words = jnp.concatenate([_pack_into_words(table) for table in tables], 1)
    first, second = jnp.split(words, 2, 1)
    row = jax.lax.broadcasted_iota(np.uint32, first.shape, 0)
    column = jax.lax.broadcasted_iota(np.uint32, first.shape, 1)
    left, right = noise.encipher_threefry(first, second, row + jnp.uint32(first_row), column)
    zero = np.uint32(0)
    left = jnp.where(row >= jnp.uint32(skipped), left, zero)
    right = jnp.where(row >= jnp.uint32(skipped), right, zero)

    def add_pairs(one: Sequence[jax.Array], other: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return one[0] + other[0], one[1] + other[1]

    # Both words in one reduction, over rows and columns. The sums wrap around.
    sums = jax.lax.reduce((left, right), (zero, zero), add_pairs, (0, 1))
    return jnp.stack(sums)


def _pack_into_words(table: jax.Array) -> jax.Array:
    """The bits of each row as an even number of 32-bit words, padded with zeros.

    It uses shifts, since an export for any number of rows cannot view a type of another width.
    """
    if is_key(table):
        table = jax.random.key_data(table)
    elif table.dtype == bool:
        table = table.astype(np.uint8)
    elif jax.dtypes.itemsize_bits(table.dtype) < 8:
        table = table.astype(np.float32)
    elif jnp.iscomplexobj(table):
        table = jnp.stack([table.real, table.imag], -1)
    n = table.shape[0]
    bits = 8 * table.dtype.itemsize
    rows = table.reshape(n, math.prod(table.shape[1:])).view(f"uint{bits}")
    if bits == 64:
        halves = jnp.stack([rows, rows >> 32], -1).astype(np.uint32)
        return halves.reshape(n, 2 * rows.shape[1])
    entries_per_word = 32 // bits
    padding = -rows.shape[1] % (2 * entries_per_word)
    rows = jnp.pad(rows, ((0, 0), (0, padding))).astype(np.uint32)
    words = rows[:, ::entries_per_word]
    for place in range(1, entries_per_word):
        words |= rows[:, place::entries_per_word] << (bits * place)
    return words


def fold_in_eagerly(key: jax.Array, number: int) -> jax.Array:
    """`jax.random.fold_in` for a Threefry key and a plain number.

    A key that is not traced is folded in NumPy, so that nothing is compiled.
    """
    words = jax.random.key_data(key)
    if isinstance(words, jax.core.Tracer):
        return noise.fold_in(key, np.uint32(number))
    # Arrays of one entry, since NumPy's scalars warn when they wrap around.
    first, second, left, right = np.array([*np.asarray(words), 0, number], np.uint32)[:, None]
    return wrap_key_words(np.concatenate(noise.encipher_threefry(first, second, left, right)))


def make_host_generator(key: jax.Array, *more: int) -> np.random.PCG64:
    """NumPy's bit generator, seeded by a key and further whole numbers."""
    return np.random.PCG64([*read_key_words(key).tolist(), *more])


def convert_to_threefry_key(key: jax.Array) -> jax.Array:
    """A typed Threefry key from one key of any generator, typed or raw.

    A Threefry key keeps its words. Of any other generator, two random words are drawn.

    Raises:
      RpbError: If this is not one JAX key, but a seed or an array of keys, for instance.
    """
    _check_is_one_key(key)
    if key.dtype.name == "key<fry>":
        return key
    is_raw_threefry = key.shape == (2,)
    if is_raw_threefry:
        return wrap_key_words(key)
    return wrap_key_words(jax.random.bits(key, (2,), jnp.uint32))


def _check_is_one_key(key: object) -> None:
    """Refuses all but a typed key without axes, or a raw key of two or four words."""
    if isinstance(key, jax.Array | np.ndarray):
        is_typed_key = is_key(key) and key.shape == ()
        is_raw_key = not is_key(key) and key.dtype == np.uint32 and key.shape in ((2,), (4,))
        if is_typed_key or is_raw_key:
            return
        given = f"an array of shape {key.shape} and type {key.dtype}"
    else:
        given = repr(key)
    raise RpbError(f"key must be one JAX key, such as jax.random.key(0), not {given:.80}")


def wrap_key_words(words: jax.Array | np.ndarray) -> jax.Array:
    """Makes a typed Threefry key from its raw data, which is two uint32 on the last axis."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")  # type: ignore[arg-type]


def read_key_words(key: jax.Array) -> np.ndarray:
    """The two 32-bit words of a key, as a NumPy array. The key may not be traced."""
    return np.asarray(jax.random.key_data(convert_to_threefry_key(key)))
