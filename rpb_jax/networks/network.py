"""A model as a pure function of one example, with each array either random or frozen.

A network's probe is its output on synthetic inputs. A stored run recognises its model by the
probe, and a model is checked with it before it has seen any example.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, by_path, path_name
from rpb_jax.networks.adapters import Adapted
from rpb_jax.networks.packing import Packing
from rpb_jax.networks.pinning import Pinned, pin
from rpb_jax.randomness import keys, noise

# A part of the largest output: above rounding on other hardware, below a change of code.
_PROBE_TOLERANCE = 1e-3
_PROBE_EXAMPLES = 4
# How a jaxpr's text names the types with few digits, and their relative rounding error.
_SHORT_FLOATS = {":bf16[": 2.0**-8, ":f16[": 2.0**-11}


class TargetUnits(NamedTuple):
    """How a last layer's weights in a target's own units come from those for a standard target.

    Attributes:
      shifts: By path, what is added.
      factors: By path, what multiplies first.
      loss: How much lower the loss of exact answers is than that of a constant one.
    """

    shifts: dict[str, np.ndarray]
    factors: dict[str, np.ndarray]
    loss: ArrayLike

    def own(self, params: PyTree) -> PyTree:
        """Standard weights in the target's own units."""
        return _where(self.shifts, lambda leaf, by: leaf + by, self.widened(params))

    def widened(self, deviations: PyTree) -> PyTree:
        """Standard deviations of standard weights, likewise."""
        return _where(self.factors, lambda leaf, by: leaf * by, deviations)

    def standard(self, params: PyTree) -> PyTree:
        """Undoes `own`."""
        centred = _where(self.shifts, lambda leaf, by: leaf - by, params)
        return _where(self.factors, lambda leaf, by: leaf / by, centred)


def _where(numbers: dict[str, np.ndarray], change: Callable, params: PyTree) -> PyTree:
    def changed(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        return change(leaf, numbers[name]) if (name := path_name(path)) in numbers else leaf

    return jax.tree.map_with_path(changed, params)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["mean", "frozen", "units"],
    meta_fields=["adapted", "example", "name", "brings_weights", "is_built_in", "packing"],
)
@dataclasses.dataclass(frozen=True)
class Network:
    """A model as a pure function of one example. Every leaf is either random or frozen.

    Attributes:
      mean: The starting values of the random parameters, with None for frozen ones.
      frozen: All other arrays: under "params" the frozen parameters, under "state" batch
        statistics and the like, and under "offsets" those of `with_offsets`.
      adapted: The model's functions.
      example: The shape and type of one encoded input.
      name: The model's name, for the record.
      brings_weights: Whether the starting values came with the model.
      is_built_in: Whether the model's code is this package's, which reads nothing that can change.
      packing: How an encoded input holds several, if the model takes several.
      units: For training alone: those of a regression's target, which `mean` is in already.
    """

    mean: PyTree
    frozen: PyTree
    adapted: Adapted
    example: jax.ShapeDtypeStruct
    name: str
    brings_weights: bool
    is_built_in: bool = False
    packing: Packing | None = None
    units: TargetUnits | None = None

    def apply(self, params: PyTree, x: jax.Array) -> jax.Array:
        """The outputs (n, outputs) with these values of the random parameters, on encoded `x`."""
        return jax.vmap(lambda example: self.apply_parts(params, self.frozen, example))(x)

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array:
        """The outputs on one example. The model never sees two, so none can affect another."""
        outputs = self.adapted.apply(
            _merged(params, frozen["params"]), frozen["state"], example[None]
        )
        if not isinstance(outputs, jax.Array) or outputs.shape[:1] not in ((), (1,)):
            raise RpbError(
                "the model must return one array with a row for each input, but for a batch of "
                f"one it returns {jax.tree.map(jnp.shape, outputs)}"
            )
        outputs = outputs.reshape(-1).astype(jnp.float32)
        return outputs + frozen["offsets"] if "offsets" in frozen else outputs

    def all_params(self, params: PyTree) -> PyTree:
        """These values of the random parameters, with the frozen ones filled in."""
        return _merged(params, self.frozen["params"])

    def variables(self, params: PyTree) -> PyTree:
        """These values of the random parameters with all frozen arrays, as your model takes them.

        That is the variables of a linen module's `apply`, the parameters of a function, or a pure
        dict for `nnx.update`. Offsets are no part of your model: add `frozen["offsets"]`, if there
        are any, to its logits.
        """
        return self.adapted.variables(self.all_params(params), self.frozen["state"])

    def restarted(self, key: jax.Array) -> PyTree:
        """Another start for the random parameters; the same one if the model brought it."""
        start = partition(self.adapted.init(key)[0], set(by_path(self.mean)).__contains__)[0]
        return start if self.units is None else self.units.own(start)

    def with_random(self, paths: Collection[str]) -> "Network":
        """The same model with these parameters random, and all others frozen."""
        params = jax.tree.map(np.asarray, self.all_params(self.mean))
        mean, frozen = partition(params, paths.__contains__)
        return dataclasses.replace(self, mean=mean, frozen={**self.frozen, "params": frozen})

    def with_offsets(self, offsets: ArrayLike) -> "Network":
        """The same model with fixed numbers, one for each output, added to its outputs.

        They are frozen arrays like any other, and replace earlier offsets.
        """
        offsets = np.asarray(offsets, np.float32)
        outputs = jax.eval_shape(Network.apply_parts, self, self.mean, self.frozen, self.example)
        if offsets.shape != outputs.shape or not np.isfinite(offsets).all():
            raise RpbError(f"offsets must be {outputs.size} finite numbers, not {offsets}")
        return dataclasses.replace(self, frozen={**self.frozen, "offsets": offsets})

    def pinned(self) -> "Network":
        """The network keyed by what the model computes now, so that JAX reuses no older trace."""
        if self.is_built_in:
            return self
        params = jax.eval_shape(_merged, self.mean, self.frozen["params"])
        batch = jax.ShapeDtypeStruct((1, *self.example.shape), self.example.dtype)
        apply = pin(self.adapted.apply, params, self.frozen["state"], batch)
        return dataclasses.replace(self, adapted=self.adapted._replace(apply=apply))

    def check_unchanged(self) -> None:
        """Refuses a model that computes something else now than when it was pinned."""
        if isinstance(self.adapted.apply, Pinned) and self.adapted.apply.has_changed():
            raise RpbError(
                f"the model {self.name} has changed since it was certified: it reads a global "
                "variable or an array that now has another value. Restore the value, or train again"
            )

    def probe(self) -> np.ndarray:
        """Outputs on synthetic inputs, which change when the model's code does.

        The shape is (2, inputs, outputs): first each input alone, then all as one batch.
        Offsets are left out, since they may be chosen after the probe is stored.
        """
        params, x = synthetic(self)
        frozen = {name: self.frozen[name] for name in ("params", "state")}
        return np.asarray(_probed(dataclasses.replace(self, mean=params, frozen=frozen), x))

    def matches_probe(self, stored: np.ndarray) -> bool:
        """Whether `stored`, an earlier `probe()[0]`, differs from today's by rounding alone."""
        return agrees_with_probe(self, stored, _PROBE_TOLERANCE)


def partition(params: PyTree, is_random: Callable[[str], bool]) -> tuple[PyTree, PyTree]:
    """The random parameters, in float32, and the frozen ones. Each has None for the others."""
    random = jax.tree.map_with_path(
        lambda path, leaf: np.asarray(leaf, np.float32) if is_random(path_name(path)) else None,
        params,
    )
    frozen = jax.tree.map_with_path(
        lambda path, leaf: None if is_random(path_name(path)) else leaf, params
    )
    return random, frozen


def _merged(random: PyTree, frozen: PyTree) -> PyTree:
    return jax.tree.map(
        lambda one, other: one if other is None else jnp.asarray(other),
        random,
        frozen,
        is_leaf=lambda node: node is None,
    )


def synthetic(network: Network) -> tuple[PyTree, np.ndarray]:
    """Weights and inputs made of noise. The weights are moved, as zeros would hide layers.

    Stored runs hold the outputs on them, so they can never change. They are drawn on the host,
    which is quicker than compiling a generator for each leaf.
    """
    key = keys.seed_key(0)
    leaves, structure = jax.tree.flatten(network.mean)
    moved = [
        leaf + 0.05 * noise.host_normal(key, 1 + index, leaf.shape, rounds=8)
        for index, leaf in enumerate(leaves)
    ]
    if network.packing is None:
        x = _synthetic_inputs(key, network.example)
    else:
        parts = enumerate(network.packing.parts)
        x = network.packing.pack([_synthetic_inputs(keys.fold_in(key, i), a) for i, a in parts])
    return jax.tree.unflatten(structure, moved), x


def agrees_with_probe(network: Network, other: np.ndarray, tolerance: float) -> bool:
    """Whether `other` equals the network's outputs on the synthetic inputs, but for rounding.

    Args:
      network: If it computes in 16 bits, it gets the further room that its rounding needs.
      other: Outputs of shape (inputs, outputs).
      tolerance: The room for float32's rounding, as a part of the largest output.
    """
    now = network.probe()[0]
    if other.shape != now.shape:
        return False
    room = tolerance * _largest(now)
    return np.allclose(other, now, 0, room, equal_nan=True) or np.allclose(
        other, now, 0, room + _room_for_short_floats(network, now), equal_nan=True
    )


def _synthetic_inputs(key: jax.Array, example: jax.ShapeDtypeStruct) -> np.ndarray:
    x = noise.host_normal(key, 0, (_PROBE_EXAMPLES, *example.shape))
    if jnp.issubdtype(example.dtype, jnp.floating):
        # Half lie in (0, 1), for models that take a root or a logarithm.
        x[::2] = 1 / (1 + np.exp(-x[::2]))
    else:
        x = x > 0  # The indices 0 and 1 are in every vocabulary.
        if not example.shape:
            x[::2] = True  # It may be a length, which is divided by.
    return x.astype(example.dtype)


@compiling.jit(compiling.Runs.ONCE)
def _probed(network: Network, x: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        alone = together = network.apply(network.mean, x)
        if not network.is_built_in:  # Built-in models never mix the examples of a batch.
            params = network.all_params(network.mean)
            together = network.adapted.apply(params, network.frozen["state"], x)
    return jnp.stack([alone, together.reshape(alone.shape).astype(alone.dtype)])


def _room_for_short_floats(network: Network, now: np.ndarray) -> float:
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

    moves = [_largest(jax.tree.map(shaken, network).probe()[0] - now) for _ in range(4)]
    return 2 * max(*moves, error * _largest(now))


def _largest(values: np.ndarray) -> float:
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
