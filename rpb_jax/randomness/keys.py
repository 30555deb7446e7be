"""Random keys by purpose and stage, so that resuming or adding devices changes no draw."""

import enum
import hashlib
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.randomness import noise

_HASHED_BYTES = 2**22


class Purpose(enum.IntEnum):
    """What a key is for. Stored runs are measured again from these numbers: never change one."""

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


def seed_key(seed: int) -> jax.Array:
    """The Threefry key of a seed, with all its 64 bits, whatever JAX's settings are."""
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**64:
        raise RpbError(f"seed must be a whole number from 0 to 2^64 - 1, not {seed!r}")
    return key_of(np.array(divmod(int(seed), 2**32), np.uint32))


def private_key(key: jax.Array, fingerprint: str = "") -> jax.Array:
    """The root of our own keys: a cryptographic hash of the user's key, out of reach of `split`.

    The user may have drawn the data from keys split off the same seed, and noise that repeats the
    data is not independent of them. Keys that a bound's confidence rests on also take the data's
    `fingerprint`, so that a fixed seed is not lucky or unlucky for every sample alike.
    """
    message = b"rpb_jax key\0" + words_of(key).astype("<u4").tobytes() + fingerprint.encode()
    return key_of(np.frombuffer(hashlib.sha256(message).digest()[:8], "<u4"))


def derive(key: jax.Array, purpose: Purpose, stage: int = 0) -> jax.Array:
    """A Threefry key that is independent of those for other purposes and stages."""
    return fold_in(fold_in(threefry_key(key), purpose), stage)


class Label(enum.IntEnum):
    """What a function of the core wants a key for. See `labelled`."""

    TRAIN = 0x52504200
    POSTERIOR = 0x52504201
    REFERENCE = 0x52504202
    COIN = 0x52504203
    DATA = 0x52504204
    SHUFFLE = 0x52504205
    NETWORK = 0x52504206


def labelled(key: jax.Array, labels: Any, number: ArrayLike = 0) -> jax.Array:
    """A key for each `Label` and this number, which may be traced, out of the user's reach.

    `split` and `fold_in` encipher counters whose first word is small. Here that word is the label.
    """
    number = jnp.asarray(number).astype(np.uint32)
    return _enciphered(threefry_key(key), np.array(labels, np.uint32), number)


def with_hash(key: jax.Array, words: jax.Array) -> jax.Array:
    """A key that changes with the data, from the two words that `hash_rows` gives for them."""
    return _enciphered(labelled(key, Label.DATA), words[0], words[1])


@jax.jit
def _enciphered(key: jax.Array, left: ArrayLike, right: ArrayLike) -> jax.Array:
    first, second = jax.random.key_data(key)
    words = noise.threefry(first, second, left, right)
    # Or XLA would compute the key again for every number that is drawn from it.
    return key_of(jax.lax.optimization_barrier(jnp.stack(words, -1)))


@jax.jit
def hash_rows(tables: list[jax.Array], first_row: ArrayLike) -> jax.Array:
    """Two words that change with every bit of these arrays, and with the order of their rows.

    Each pair of words in a row is the Threefry key that enciphers its own place. The results are
    added up, so the hashes of parts, whose rows count from `first_row`, add up to the whole's.
    """
    # Or XLA would hash data that a `jit` closes over while compiling, in its slow interpreter.
    tables = jax.lax.optimization_barrier(tables)
    n = tables[0].shape[0]
    total_bytes = sum(table.size * table.dtype.itemsize for table in tables)
    if jax.export.is_symbolic_dim(total_bytes) or total_bytes <= _HASHED_BYTES:
        return _hash_block(tables, first_row, 0)

    # XLA holds the enciphered words before it adds them, so large data go a block at a time.
    size = max(1, n * _HASHED_BYTES // total_bytes)

    def hash_from(start: jax.Array) -> jax.Array:
        # The last block begins early, and skips the rows that the one before it has hashed.
        begin = jnp.minimum(start, n - size)
        block = [jax.lax.dynamic_slice_in_dim(table, begin, size) for table in tables]
        return _hash_block(block, jnp.uint32(first_row) + jnp.uint32(begin), start - begin)

    return jax.lax.map(hash_from, np.arange(0, n, size, dtype=np.int32)).sum(0, dtype=np.uint32)


def _hash_block(tables: list[jax.Array], first_row: ArrayLike, skipped: ArrayLike) -> jax.Array:
    """`hash_rows` of all but the first `skipped` rows."""
    words = jnp.concatenate([_as_words(table) for table in tables], 1)
    first, second = jnp.split(words, 2, 1)
    row = jax.lax.broadcasted_iota(np.uint32, first.shape, 0)
    column = jax.lax.broadcasted_iota(np.uint32, first.shape, 1)
    zero = np.uint32(0)
    enciphered = noise.threefry(first, second, row + jnp.uint32(first_row), column)
    sums = jax.lax.reduce(
        tuple(jnp.where(row >= jnp.uint32(skipped), half, zero) for half in enciphered),
        (zero, zero),
        lambda one, other: (one[0] + other[0], one[1] + other[1]),
        (0, 1),
    )
    return jnp.stack(sums)


def _as_words(table: jax.Array) -> jax.Array:
    """The bits of each row as an even number of 32-bit words.

    By shifts, since an export for any number of rows cannot view a type of another width.
    """
    if jax.dtypes.issubdtype(table.dtype, jax.dtypes.prng_key):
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
    rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % (64 // bits)))).astype(np.uint32)
    per_word = 32 // bits
    words = rows[:, ::per_word]
    for place in range(1, per_word):
        words |= rows[:, place::per_word] << (bits * place)
    return words


def fold_in(key: jax.Array, number: int) -> jax.Array:
    """`jax.random.fold_in` for a Threefry key. Outside `jit` it compiles nothing."""
    words = jax.random.key_data(key)
    if isinstance(words, jax.core.Tracer):
        return noise.fold_in(key, np.uint32(number))
    # Arrays, since NumPy's scalars warn when they wrap around.
    operands = np.array([*np.asarray(words), 0, number], np.uint32)[:, None]
    return key_of(np.concatenate(noise.threefry(*operands)))


def host_generator(key: jax.Array, *more: int) -> np.random.PCG64:
    """NumPy's bit generator, seeded by a key and further whole numbers."""
    return np.random.PCG64([*words_of(key).tolist(), *more])


def threefry_key(key: jax.Array) -> jax.Array:
    """A typed Threefry key from one key of any generator, typed or raw."""
    is_array = isinstance(key, jax.Array | np.ndarray)
    is_typed = is_array and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    is_raw = is_array and not is_typed and key.dtype == np.uint32 and key.shape in ((2,), (4,))
    if not (is_raw or (is_typed and key.shape == ())):
        given = f"an array of shape {key.shape} and type {key.dtype}" if is_array else repr(key)
        raise RpbError(f"key must be one JAX key, such as jax.random.key(0), not {given:.80}")
    if key.dtype.name == "key<fry>":
        return key
    return key_of(key if is_raw and key.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32))


def key_of(words: jax.Array | np.ndarray) -> jax.Array:
    """The Threefry key of two 32-bit words."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")  # type: ignore[arg-type]


def words_of(key: jax.Array) -> np.ndarray:
    """Undoes `key_of`, on the host."""
    return np.asarray(jax.random.key_data(threefry_key(key)))
