"""Normal noise from JAX's own generator, Threefry-2x32, in a form that XLA can fuse.

On a CPU `jax.random` runs the rounds as a loop over whole arrays, which costs as much as the
matrix products of a training step. Written out, they are one vectorized pass, twice as fast.
Training, whose noise need not be as good, has a cheaper hash still.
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

Shape = tuple[int, ...]
# `bits` or `training_bits`.
Bits = Callable[[jax.Array, ArrayLike, ArrayLike], jax.Array]

_SMALL = 1024
# Those of Salmon, Moraes, Dror and Shaw (2011).
_ROUNDS = 20
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# The golden ratio, and MurmurHash3's two final multipliers.
_MULTIPLIERS = np.array([0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35], np.uint32)
# A minimax fit of √2·erf⁻¹(u)/u in w = −ln(1 − u²), with a relative error below 1e-8.
_NUMERATOR = (3.5171377e-05, 0.000908044285, 0.0109355382, 0.0839079992, 0.432065903, 1.25331415)
_DENOMINATOR = (1.33275583e-06, 0.000181725392, 0.00185074469, 0.0322021853, 0.0829395758, 1.0)


def bits(key: jax.Array, streams: ArrayLike, counters: ArrayLike) -> jax.Array:
    """Random words. The streams of one key are independent; stream 0 is `jax.random.bits`."""
    first, second = jax.random.key_data(key)
    left, right = threefry(first, second, streams, counters)
    return left ^ right


def training_bits(key: jax.Array, streams: Any, counters: Any) -> jax.Array:
    """`bits` from a much cheaper hash. It is for gradients, and no certificate may rest on it."""
    first, second = jax.random.key_data(key)
    first, second = first + _MULTIPLIERS[1] * streams, second + _MULTIPLIERS[2] * streams
    words = counters * _MULTIPLIERS[0] + first
    for multiplier in (*_MULTIPLIERS[1:], _MULTIPLIERS[0]):
        words = (words ^ (words >> 15) ^ second) * multiplier
    return words


def for_leaves(key: jax.Array, shapes: Mapping[int, Shape], bits: Bits) -> dict[int, jax.Array]:
    """Standard normal noise for a model's random leaves, by their index, in these shapes.

    An entry depends on the key, the leaf and its own place alone, be it for a weight or for an
    activation. Small arrays are made in one go, which is much quicker to trace and to compile.
    """
    sizes = {leaf: math.prod(shape) for leaf, shape in shapes.items()}
    small = [leaf for leaf, size in sizes.items() if size <= _SMALL]
    drawn = {
        leaf: _normal(
            bits, key, np.uint32(leaf + 1), lax.iota(np.uint32, size).reshape(shapes[leaf])
        )
        for leaf, size in sizes.items()
        if size > _SMALL
    }
    if small:
        lengths = [sizes[leaf] for leaf in small]
        streams = np.repeat(np.array(small, np.uint32) + 1, lengths)
        counters = np.concatenate([np.arange(length, dtype=np.uint32) for length in lengths])
        parts = lax.split(_normal(bits, key, streams, counters), lengths)
        drawn |= {leaf: part.reshape(shapes[leaf]) for leaf, part in zip(small, parts, strict=True)}
    return drawn


def like(key: jax.Array, tree: Any) -> Any:
    """`for_leaves` for every weight of a PyTree."""
    leaves, structure = jax.tree.flatten(tree)
    drawn = for_leaves(key, dict(enumerate(map(jnp.shape, leaves))), bits)
    return jax.tree.unflatten(structure, [drawn[leaf] for leaf in range(len(leaves))])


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


@jax.jit
def training_fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """`fold_in` by the hash of `training_bits`, and with the same limit."""
    counters = 2 * jnp.asarray(number).astype(np.uint32) + np.arange(2, dtype=np.uint32)
    words = lax.optimization_barrier(training_bits(key, np.uint32(0), counters))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


# Under `jit`, this and `fold_in` are traced once for each shape, not in every transformation.
@functools.partial(jax.jit, static_argnums=0)
def _normal(bits: Bits, key: jax.Array, streams: ArrayLike, counters: ArrayLike) -> jax.Array:
    """Standard normal float32 values, by the inverse distribution function."""
    return _as_normal(bits(key, streams, counters))


def host_normal(key: jax.Array, stream: int, shape: Shape, rounds: int = _ROUNDS) -> np.ndarray:
    """Normal noise in NumPy, which compiles nothing. The last digit may be rounded another way."""
    # Arrays, since NumPy's scalars warn when they wrap around.
    words = np.array([*np.asarray(jax.random.key_data(key)), stream], np.uint32)
    first, second, streams = words[:, None]
    counters = np.arange(math.prod(shape), dtype=np.uint32)
    left, right = threefry(first, second, streams, counters, rounds)
    return _as_normal(left ^ right).reshape(shape)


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
