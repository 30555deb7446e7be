"""Random keys by purpose and stage, so that resuming or adding devices changes no draw."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.errors import RpbError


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


def seed_key(seed: int) -> jax.Array:
    """The Threefry key of a seed, with all its 64 bits, whatever JAX's settings are."""
    if not 0 <= seed < 2**64:
        raise RpbError(f"seed must be from 0 to 2^64 - 1, not {seed}")
    words = np.array(divmod(int(seed), 2**32), np.uint32)
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def derive(key: jax.Array, purpose: Purpose, stage: int = 0) -> jax.Array:
    """A Threefry key that is independent of those for other purposes and stages."""
    return jax.random.fold_in(jax.random.fold_in(threefry_key(key), purpose), stage)


def threefry_key(key: jax.Array) -> jax.Array:
    """A typed Threefry key from a key of any generator, typed or raw."""
    if key.dtype.name == "key<fry>":
        return key
    if key.dtype.name != "uint32" or key.shape != (2,):
        key = jax.random.bits(key, (2,), jnp.uint32)
    return jax.random.wrap_key_data(key, impl="threefry2x32")
