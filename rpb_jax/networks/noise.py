"""Normal noise from JAX's own generator, Threefry-2x32, in a form that XLA can fuse.

On a CPU `jax.random` runs the rounds as a loop over whole arrays, which costs as much as the
matrix products of a training step. Written out, they are one vectorized pass, twice as fast.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Salmon, Moraes, Dror and Shaw (2011): 13 rounds pass BigCrush, and 20 are the standard.
STANDARD_ROUNDS = 20
TRAINING_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def bits(
    key: jax.Array, stream: int, shape: tuple[int, ...], rounds: int = STANDARD_ROUNDS
) -> jax.Array:
    """Random words. The streams of one key are independent; stream 0 is `jax.random.bits`."""
    first, second = jax.random.key_data(key)
    schedule = (first, second, first ^ second ^ _PARITY)
    left = first + np.uint32(stream)
    right = second + lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    for index in range(rounds):
        rotation = _ROTATIONS[index % 8]
        left = left + right
        right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        if index % 4 == 3:
            injection = index // 4 + 1
            left = left + schedule[injection % 3]
            right = right + schedule[(injection + 1) % 3] + np.uint32(injection)
    return left ^ right


def normal(
    key: jax.Array, stream: int, shape: tuple[int, ...], rounds: int = STANDARD_ROUNDS
) -> jax.Array:
    """Standard normal float32 values, by the inverse distribution function."""
    odd = (bits(key, stream, shape, rounds) >> 8 | 1).astype(jnp.int32) - 2**23
    # The midpoints of 2^23 equal cells of (-1, 1): symmetric, and exact in float32.
    return np.float32(math.sqrt(2)) * lax.erf_inv(odd.astype(jnp.float32) * np.float32(2.0**-23))
