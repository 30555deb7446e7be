"""Normal noise from JAX's own generator, Threefry-2x32, in a form that XLA can fuse.

On a CPU `jax.random` runs the rounds as a loop over whole arrays, which costs as much as the
matrix products of a training step. Written out, they are one vectorized pass, twice as fast.
Training, whose noise need not be as good, has a cheaper hash still.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

# `normal` or `training_normal`: takes a key, a stream and a shape.
Normal = Callable[[jax.Array, int, tuple[int, ...]], jax.Array]

# Those of Salmon, Moraes, Dror and Shaw (2011).
_ROUNDS = 20
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# The golden ratio, and MurmurHash3's two final multipliers.
_MULTIPLIERS = np.array([0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35], np.uint32)
# A minimax fit of √2·erf⁻¹(u)/u in w = −ln(1 − u²), with a relative error below 1e-8.
_NUMERATOR = (3.5171377e-05, 0.000908044285, 0.0109355382, 0.0839079992, 0.432065903, 1.25331415)
_DENOMINATOR = (1.33275583e-06, 0.000181725392, 0.00185074469, 0.0322021853, 0.0829395758, 1.0)


def bits(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """Random words. The streams of one key are independent; stream 0 is `jax.random.bits`."""
    first, second = jax.random.key_data(key)
    counter = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    left, right = threefry(first, second, np.uint32(stream), counter)
    return left ^ right


@jax.jit
def fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """`jax.random.fold_in` for a Threefry key, in a form that is much quicker to compile."""
    first, second = jax.random.key_data(key)
    words = threefry(first, second, np.uint32(0), jnp.asarray(number).astype(np.uint32))
    # Or XLA would compute the key again for every number that is drawn from it.
    words = lax.optimization_barrier(jnp.stack(words))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def threefry(
    first: Any, second: Any, left: Any, right: Any, rounds: int = _ROUNDS
) -> tuple[Any, Any]:
    """Enciphers two words under the two of a key. All are uint32 arrays of JAX or NumPy."""
    schedule = (first, second, first ^ second ^ _PARITY)
    left, right = first + left, second + right
    for index in range(rounds):
        rotation = _ROTATIONS[index % 8]
        left = left + right
        right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        if index % 4 == 3:
            injection = index // 4 + 1
            left = left + schedule[injection % 3]
            right = right + schedule[(injection + 1) % 3] + np.uint32(injection)
    return left, right


# Under `jit`, this and `fold_in` are traced once for each shape, not in every transformation.
@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal float32 values, by the inverse distribution function."""
    return _as_normal(bits(key, stream, shape))


def host_normal(
    key: jax.Array, stream: int, shape: tuple[int, ...], rounds: int = _ROUNDS
) -> np.ndarray:
    """`normal` in NumPy, which compiles nothing. The last digit may be rounded another way."""
    # Arrays, since NumPy's scalars warn when they wrap around.
    first, second, left = np.array([*np.asarray(jax.random.key_data(key)), stream], np.uint32)[
        :, None
    ]
    words = threefry(first, second, left, np.arange(math.prod(shape), dtype=np.uint32), rounds)
    return _as_normal(np.bitwise_xor(*words)).reshape(shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def training_normal(key: jax.Array, stream: int, shape: tuple[int, ...]) -> jax.Array:
    """`normal` from a much cheaper hash. It is for gradients, and no certificate may rest on it."""
    words = jax.random.key_data(key) + _MULTIPLIERS[1:] * np.uint32(stream)
    return _as_normal(_hashed(words, lax.iota(np.uint32, math.prod(shape)).reshape(shape)))


@jax.jit
def training_fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """`fold_in` by the hash of `training_normal`, and with the same limit."""
    counters = 2 * jnp.asarray(number).astype(np.uint32) + np.arange(2, dtype=np.uint32)
    words = lax.optimization_barrier(_hashed(jax.random.key_data(key), counters))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _hashed(key_words: jax.Array, counters: jax.Array) -> jax.Array:
    first, second = key_words
    words = counters * _MULTIPLIERS[0] + first
    for multiplier in (*_MULTIPLIERS[1:], _MULTIPLIERS[0]):
        words = (words ^ (words >> 15) ^ second) * multiplier
    return words


def for_leaf(key: jax.Array, leaf: int, shape: tuple[int, ...], normal: Normal) -> jax.Array:
    """The noise of a model's random leaf of this index, be it for weights or for activations."""
    return normal(key, leaf + 1, shape)


def _as_normal(words: Any) -> Any:
    odd = (words >> 8 | 1).astype(jnp.int32) - 2**23
    # The midpoints of 2^23 equal cells of (-1, 1): symmetric, and exact in float32.
    return quantile(odd.astype(jnp.float32) * np.float32(2.0**-23))


def quantile(u: jax.Array) -> jax.Array:
    """√2·erf⁻¹(u) for |u| ≤ 1 − 2⁻²³, to float32's precision.

    Faster than XLA's, and the same in every version. It ends in a division, which XLA will not
    compute twice, so a training step draws its noise once for both passes.
    """
    w = -u.__array_namespace__().log((1 - u) * (1 + u))
    return u * horner(_NUMERATOR, w) / horner(_DENOMINATOR, w)


def horner(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """A polynomial, highest power first, written out so that XLA fuses it."""
    highest = x.__array_namespace__().full_like(x, coefficients[0])
    return functools.reduce(lambda total, c: total * x + c, coefficients[1:], highest)
