"""Normal noise from JAX's own generator, Threefry-2x32, in a form that XLA can fuse.

On a CPU `jax.random` runs the rounds as a loop over whole arrays, which costs as much as the
matrix products of a training step. Written out, they are one vectorized pass, twice as fast.
Training, whose noise need not be as good, has a cheaper hash still.

A random 32-bit *word* is a function of a key and two numbers: a *stream*, which tells apart the
arrays that are drawn with the key, and a *counter*, which is the word's place in its array.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from rpb_jax.base.trees import PyTree

Shape = tuple[int, ...]
# Makes random words of a key, streams and counters: by Threefry, or by the hash for training.
WordSource = Callable[[jax.Array, ArrayLike, ArrayLike], jax.Array]
# An array or scalar of uint32, in JAX or NumPy. Their types' operators have no common annotation.
Words = Any

# Arrays of up to this many entries are drawn together, which is much quicker to trace and compile.
_MOST_ENTRIES_OF_SMALL_LEAF = 1024
# The constants of Salmon, Moraes, Dror and Shaw (2011).
_THREEFRY_ROUNDS = 20
_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_ROUNDS_PER_KEY_INJECTION = 4
# The multipliers of the hash for training: the golden ratio, and the last two of MurmurHash3.
_GOLDEN_MULTIPLIER = np.uint32(0x9E3779B9)
_FIRST_MURMUR_MULTIPLIER = np.uint32(0x85EBCA6B)
_SECOND_MURMUR_MULTIPLIER = np.uint32(0xC2B2AE35)
# A minimax fit of √2·erf⁻¹(u)/u in w = −ln(1 − u²), with a relative error below 1e-8.
_QUANTILE_NUMERATOR = (
    3.5171377e-05,
    0.000908044285,
    0.0109355382,
    0.0839079992,
    0.432065903,
    1.25331415,
)
_QUANTILE_DENOMINATOR = (
    1.33275583e-06,
    0.000181725392,
    0.00185074469,
    0.0322021853,
    0.0829395758,
    1.0,
)


def draw_words(key: jax.Array, streams: ArrayLike, counters: ArrayLike) -> jax.Array:
    """A random word for each stream and counter, which are uint32 arrays that broadcast.

    The streams of one Threefry key are independent. Stream 0 is `jax.random.bits`.
    """
    first, second = jax.random.key_data(key)
    left, right = encipher_threefry(first, second, streams, counters)
    return left ^ right


def draw_training_words(key: jax.Array, streams: Words, counters: Words) -> jax.Array:
    """A random word for each stream and counter, from a hash that is much cheaper than Threefry.

    It is for the noise in gradients. No certificate may rest on it.
    """
    first, second = jax.random.key_data(key)
    first = first + _FIRST_MURMUR_MULTIPLIER * streams
    second = second + _SECOND_MURMUR_MULTIPLIER * streams
    words = counters * _GOLDEN_MULTIPLIER + first
    for multiplier in (_FIRST_MURMUR_MULTIPLIER, _SECOND_MURMUR_MULTIPLIER, _GOLDEN_MULTIPLIER):
        words = (words ^ (words >> 15) ^ second) * multiplier
    return words


def draw_leaf_noise(
    key: jax.Array, shapes: Mapping[int, Shape], source: WordSource
) -> dict[int, jax.Array]:
    """Standard normal noise for some of a model's random leaves, by the leaf's index.

    Leaf i has the stream i + 1. So an entry depends on the key, the leaf and its own place alone,
    and not on which other leaves are drawn.

    Args:
      key: A Threefry key.
      shapes: By a leaf's index, the shape of its noise: that of its weights, or of the activations
        that are drawn in their place.
      source: What makes the random words.
    """
    drawn = {}
    small_shapes = {}
    for leaf, shape in shapes.items():
        size = math.prod(shape)
        if size <= _MOST_ENTRIES_OF_SMALL_LEAF:
            small_shapes[leaf] = shape
        else:
            counters = lax.iota(np.uint32, size).reshape(shape)
            drawn[leaf] = _draw_normal(source, key, np.uint32(leaf + 1), counters)
    if small_shapes:
        drawn |= _draw_leaves_together(key, small_shapes, source)
    return drawn


def _draw_leaves_together(
    key: jax.Array, shapes: Mapping[int, Shape], source: WordSource
) -> dict[int, jax.Array]:
    """The noise of several leaves, by their index, drawn as one vector and then cut apart."""
    leaves = list(shapes)
    sizes = [math.prod(shape) for shape in shapes.values()]
    streams = np.repeat(np.array(leaves, np.uint32) + 1, sizes)
    counters = np.concatenate([np.arange(size, dtype=np.uint32) for size in sizes])
    parts = lax.split(_draw_normal(source, key, streams, counters), sizes)
    return {leaf: part.reshape(shapes[leaf]) for leaf, part in zip(leaves, parts, strict=True)}


def draw_normal_like(key: jax.Array, tree: PyTree) -> PyTree:
    """Standard normal float32 noise from Threefry, in the structure and shapes of a PyTree."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = {index: jnp.shape(leaf) for index, leaf in enumerate(leaves)}
    drawn = draw_leaf_noise(key, shapes, draw_words)
    return jax.tree.unflatten(structure, [drawn[index] for index in shapes])


@jax.jit
def fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """`jax.random.fold_in` for a Threefry key, in a form that is much quicker to compile."""
    first, second = jax.random.key_data(key)
    words = encipher_threefry(first, second, np.uint32(0), jnp.asarray(number).astype(np.uint32))
    # Or XLA would compute the key again for every number that is drawn from it.
    words = lax.optimization_barrier(jnp.stack(words))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def encipher_threefry(
    first: Words, second: Words, left: Words, right: Words, rounds: int = _THREEFRY_ROUNDS
) -> tuple[Words, Words]:
    """Threefry-2x32: enciphers the words `left` and `right` under the key `first` and `second`.

    All four are uint32 arrays of JAX or NumPy, and broadcast.
    """
    key_schedule = (first, second, first ^ second ^ _THREEFRY_PARITY)
    left = first + left
    right = second + right
    for index in range(rounds):
        rotation = _THREEFRY_ROTATIONS[index % len(_THREEFRY_ROTATIONS)]
        left = left + right
        rotated = (right << rotation) | (right >> (32 - rotation))
        right = rotated ^ left
        injection, rounds_since = divmod(index + 1, _ROUNDS_PER_KEY_INJECTION)
        if rounds_since == 0:
            left = left + key_schedule[injection % 3]
            right = right + key_schedule[(injection + 1) % 3] + np.uint32(injection)
    return left, right


@jax.jit
def fold_in_for_training(key: jax.Array, number: ArrayLike) -> jax.Array:
    """A new key for this number, by the cheap hash for training. No certificate may rest on it."""
    counters = 2 * jnp.asarray(number).astype(np.uint32) + np.arange(2, dtype=np.uint32)
    # Or XLA would compute the key again for every number that is drawn from it.
    words = lax.optimization_barrier(draw_training_words(key, np.uint32(0), counters))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


# Under `jit` it is traced once for each shape, and not again in every transformation.
@functools.partial(jax.jit, static_argnums=0)
def _draw_normal(
    source: WordSource, key: jax.Array, streams: ArrayLike, counters: ArrayLike
) -> jax.Array:
    """A standard normal float32 value for each stream and counter."""
    return _convert_words_to_normal(source(key, streams, counters))


def draw_normal_on_host(
    key: jax.Array, stream: int, shape: Shape, rounds: int = _THREEFRY_ROUNDS
) -> np.ndarray:
    """One stream's standard normal noise from Threefry in NumPy, which compiles nothing.

    It is the noise that JAX would compute, but the last digit may be rounded another way.
    """
    # Arrays of one entry, since NumPy's scalars warn when they wrap around.
    words = np.array([*np.asarray(jax.random.key_data(key)), stream], np.uint32)
    first, second, streams = words[:, None]
    counters = np.arange(math.prod(shape), dtype=np.uint32)
    left, right = encipher_threefry(first, second, streams, counters, rounds)
    return _convert_words_to_normal(left ^ right).reshape(shape)


def _convert_words_to_normal(words: Words) -> Any:
    """Standard normal float32 values from the highest 23 bits of random words, in JAX or NumPy.

    A word is a uniformly random uint32. Each gives one value.
    """
    odd = (words >> 8 | 1).astype(jnp.int32) - 2**23
    # The midpoints of 2²³ equal cells of (−1, 1): symmetric, and exact in float32.
    uniform = odd.astype(jnp.float32) * np.float32(2.0**-23)
    return compute_normal_quantile(uniform)


def compute_normal_quantile(u: jax.Array) -> jax.Array:
    """√2·erf⁻¹(u), which is standard normal for a u that is uniform on (−1, 1).

    u is no probability: the result is the standard normal quantile of (1 + u)/2.

    It has float32's precision for |u| ≤ 1 − 2⁻²³, and also takes a NumPy array. It is faster than
    XLA's, and the same in every version. It ends in a division, which XLA will not compute twice,
    so a training step draws its noise once for both passes.
    """
    library = u.__array_namespace__()
    w = -library.log((1 - u) * (1 + u))
    numerator = u * evaluate_polynomial(_QUANTILE_NUMERATOR, w)
    return numerator / evaluate_polynomial(_QUANTILE_DENOMINATOR, w)


def evaluate_polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """The polynomial with these coefficients, highest power first, at an array of JAX or NumPy.

    Horner's rule is written out, so that XLA fuses it.
    """
    library = x.__array_namespace__()
    total = library.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total
