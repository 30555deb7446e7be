"""Runs a network on synthetic inputs, to recognise it later and to check it without any example."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax import compiling, noise
from rpb_jax.trees import PyTree

if TYPE_CHECKING:
    from rpb_jax.networks.network import Network

_EXAMPLES = 4
# How a jaxpr's text names the types with few digits, and their relative rounding error.
_SHORT_FLOATS = {":bf16[": 2.0**-8, ":f16[": 2.0**-11}


def synthetic(network: "Network") -> tuple[PyTree, jax.Array]:
    """Weights and inputs made of noise. The weights are moved, as zeros would hide layers.

    Stored runs hold the outputs on them, so they can never change.
    """
    key = jax.random.key(0, impl="threefry2x32")
    leaves, structure = jax.tree.flatten(network.mean)
    moved = [leaf + 0.05 * noise.normal(key, 1 + i, leaf.shape, 8) for i, leaf in enumerate(leaves)]
    if network.packing is None:
        x = _inputs(key, network.example)
    else:
        parts = enumerate(network.packing.parts)
        x = network.packing.pack([_inputs(jax.random.fold_in(key, i), part) for i, part in parts])
    return jax.tree.unflatten(structure, moved), x


def outputs(network: "Network") -> np.ndarray:
    """See `Network.probe`. Offsets are left out: they may be chosen after the probe is stored."""
    frozen = {name: network.frozen[name] for name in ("params", "state")}
    return np.asarray(_outputs(dataclasses.replace(network, frozen=frozen)))


def agrees(network: "Network", other: np.ndarray, tolerance: float) -> bool:
    """Whether `other` equals the network's outputs on the synthetic inputs, but for rounding.

    Args:
      network: If it computes in 16 bits, it gets the further room that its rounding needs.
      other: Outputs of shape (inputs, outputs).
      tolerance: The room for float32's rounding, as a part of the largest output.
    """
    now = outputs(network)[0]
    if other.shape != now.shape:
        return False
    room = tolerance * _largest(now)
    return np.allclose(other, now, 0, room, equal_nan=True) or np.allclose(
        other, now, 0, room + _room_for_short_floats(network, now), equal_nan=True
    )


def _inputs(key: jax.Array, example: jax.ShapeDtypeStruct) -> jax.Array:
    x = noise.normal(key, 0, (_EXAMPLES, *example.shape))
    if jnp.issubdtype(example.dtype, jnp.floating):
        # Half lie in (0, 1), for models that take a root or a logarithm.
        x = x.at[::2].set(jax.nn.sigmoid(x[::2]))
    elif example.shape:
        x = x > 0  # The indices 0 and 1 are in every vocabulary.
    else:
        x = (x > 0).at[::2].set(True)  # It may be a length, which is divided by.
    return x.astype(example.dtype)


@compiling.jit(compiling.Runs.ONCE)
def _outputs(network: "Network") -> jax.Array:
    params, x = synthetic(network)
    with jax.default_matmul_precision("highest"):
        alone = network.apply(params, x)
        together = network.adapted.apply(network.all_params(params), network.frozen["state"], x)
    return jnp.stack([alone, together.reshape(alone.shape).astype(alone.dtype)])


def _room_for_short_floats(network: "Network", now: np.ndarray) -> float:
    """Twice the distance that the outputs move when every weight is rounded another way.

    Rounding grows with a model's depth, so no one tolerance would suit all models.
    """
    program = str(
        jax.make_jaxpr(network.apply_parts)(network.mean, network.frozen, network.example)
    )
    error = max((error for name, error in _SHORT_FLOATS.items() if name in program), default=0)
    if not error:
        return 0.0
    generator = np.random.default_rng(0)

    def shaken(leaf: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return (leaf * (1 + error * generator.normal(size=leaf.shape))).astype(leaf.dtype)

    moves = [_largest(outputs(jax.tree.map(shaken, network))[0] - now) for _ in range(4)]
    return 2 * max(*moves, error * _largest(now))


def _largest(values: np.ndarray) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
