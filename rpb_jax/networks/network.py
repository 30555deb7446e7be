"""A model as a pure function of one example, with each array either random or frozen.

A network's probe is its output on synthetic inputs. A stored run recognises its model by the
probe, and a model is checked with it before it has seen any example.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base import compiling
from rpb_jax.base.arrays import Array
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, flatten_by_path, format_leaf_path
from rpb_jax.networks.adapters import Adapted
from rpb_jax.networks.packing import Packing
from rpb_jax.networks.pinning import Pinned, pin
from rpb_jax.randomness import keys, noise

# A part of the largest output: above rounding on other hardware, below a change of code.
_PROBE_TOLERANCE = 1e-3
# Stored runs hold their probe, so these three can never change.
_PROBED_EXAMPLES = 4
_SPREAD_OF_PROBE_NOISE = 0.05
_ROUNDS_OF_PROBE_NOISE = 8
# How a jaxpr's text names the types with few digits, and their relative rounding error.
_ROUNDING_OF_SHORT_FLOATS = {":bf16[": 2.0**-8, ":f16[": 2.0**-11}
# This many other roundings of the weights are tried, to see how far they move the outputs.
_ROUNDINGS_TRIED = 4


class TargetUnits(NamedTuple):
    """How to scale a last layer from predicting a standardized target to the target's own units.

    A weight in the target's units is `factor × standard weight + shift`.

    Attributes:
      shifts: By path, what is added. Other parameters have no shift.
      factors: By path, what multiplies first. Other parameters have no factor.
      loss: How much lower the loss of exact answers is than that of a constant one.
    """

    shifts: dict[str, np.ndarray]
    factors: dict[str, np.ndarray]
    loss: ArrayLike

    def convert_to_target(self, params: PyTree) -> PyTree:
        """Converts weights for a standardized target to the target's own units."""
        scaled = _combine_by_path(operator.mul, params, self.factors)
        return _combine_by_path(operator.add, scaled, self.shifts)

    def convert_std_to_target(self, deviations: PyTree) -> PyTree:
        """Converts the standard deviations of such weights to the target's own units."""
        return _combine_by_path(operator.mul, deviations, self.factors)

    def convert_to_standard(self, params: PyTree) -> PyTree:
        """Converts weights in the target's own units to those for a standardized target."""
        centred = _combine_by_path(operator.sub, params, self.shifts)
        return _combine_by_path(operator.truediv, centred, self.factors)


def _combine_by_path(
    combine: Callable[[Array, Array], Array], params: PyTree, numbers: Mapping[str, np.ndarray]
) -> PyTree:
    """The parameters with `combine(leaf, numbers[path])` for each leaf whose path has numbers."""

    def update(path: jax.tree_util.KeyPath, leaf: Array) -> Array:
        name = format_leaf_path(path)
        return combine(leaf, numbers[name]) if name in numbers else leaf

    return jax.tree.map_with_path(update, params)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["mean", "frozen", "units"],
    meta_fields=["adapted", "example", "name", "brings_weights", "is_built_in", "packing"],
)
@dataclasses.dataclass(frozen=True)
class Network:
    """A model as a pure function of one example. Every leaf is either random or frozen.

    Make one with `build_network`. The random parameters are those that priors and posteriors are
    over, and `params` in the methods is a value for them, shaped like `mean`.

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
        """The outputs on one example, as a float32 vector with any offsets added.

        The model never sees two examples at once, so none can affect another.

        Args:
          params: The values of the random parameters.
          frozen: The network's `frozen`. It is an argument so that JAX can trace it.
          example: One encoded input, without an axis for the batch.
        """
        all_params = _fill_in_frozen(params, frozen["params"])
        outputs = self.adapted.apply(all_params, frozen["state"], example[None])
        is_one_row = isinstance(outputs, jax.Array) and outputs.shape[:1] in ((), (1,))
        if not is_one_row:
            raise RpbError(
                "the model must return one array with a row for each input, but for a batch of "
                f"one it returns {jax.tree.map(jnp.shape, outputs)}"
            )
        outputs = outputs.reshape(-1).astype(jnp.float32)
        return outputs + frozen["offsets"] if "offsets" in frozen else outputs

    def all_params(self, params: PyTree) -> PyTree:
        """These values of the random parameters, with the frozen ones filled in."""
        return _fill_in_frozen(params, self.frozen["params"])

    def variables(self, params: PyTree) -> PyTree:
        """These values of the random parameters with all frozen arrays, as your model takes them.

        That is the variables of a linen module's `apply`, the parameters of a function, or a pure
        dict for `nnx.update`. Offsets are no part of your model: add `frozen["offsets"]`, if there
        are any, to its logits.
        """
        return self.adapted.variables(self.all_params(params), self.frozen["state"])

    def restarted(self, key: jax.Array) -> PyTree:
        """The random parameters as this key initialises them, or as the model brought them."""
        params, _ = self.adapted.init(key)
        start, _ = split_random_and_frozen(params, flatten_by_path(self.mean).keys())
        return start if self.units is None else self.units.convert_to_target(start)

    def with_random(self, paths: Collection[str]) -> "Network":
        """The same model with the parameters at these paths random, and all others frozen."""
        params = jax.tree.map(np.asarray, self.all_params(self.mean))
        mean, frozen = split_random_and_frozen(params, paths)
        return dataclasses.replace(self, mean=mean, frozen={**self.frozen, "params": frozen})

    def with_variables_as_params(self) -> "Network":
        """A linen module's network as a function of all its variables, as `module.apply` is."""
        adapted = self.adapted

        def apply(variables: PyTree, _: PyTree, x: jax.Array) -> jax.Array:
            state = {name: value for name, value in variables.items() if name != "params"}
            return adapted.apply(variables["params"], state, x)

        def init(key: jax.Array) -> tuple[PyTree, PyTree]:
            return adapted.variables(*adapted.init(key)), {}

        variables = self.variables(self.mean)
        mean, frozen = split_random_and_frozen(variables, flatten_by_path(variables).keys())
        return dataclasses.replace(
            self,
            mean=mean,
            frozen={"params": frozen, "state": {}},
            adapted=Adapted(apply, init, variables=lambda params, _: params),
        ).pinned()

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
        """The network with a digest of what its model computes now.

        JAX knows a function by its identity, and would go on running an old trace of a model that
        reads a global variable which has changed since. With the digest it traces the model anew,
        and `check_unchanged` notices later changes. A built-in model needs none.
        """
        if self.is_built_in:
            return self
        params = jax.eval_shape(_fill_in_frozen, self.mean, self.frozen["params"])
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
        params, x = make_probe_arguments(self)
        without_offsets = {"params": self.frozen["params"], "state": self.frozen["state"]}
        probed = dataclasses.replace(self, mean=params, frozen=without_offsets)
        return np.asarray(_apply_alone_and_together(probed, x))

    def matches_probe(self, stored: np.ndarray) -> bool:
        """Whether `stored`, an earlier `probe()[0]`, differs from today's by rounding alone.

        That is by at most 0.1% of the largest output, and more if the model computes in 16 bits. A
        probe is the network's outputs on fixed synthetic inputs.
        """
        return agrees_with_probe(self, stored, _PROBE_TOLERANCE)


def split_random_and_frozen(params: PyTree, random_paths: Collection[str]) -> tuple[PyTree, PyTree]:
    """The parameters at these paths, in float32, and all others. Each tree has None elsewhere."""

    def keep_if_random(path: jax.tree_util.KeyPath, leaf: Array) -> Array | None:
        return np.asarray(leaf, np.float32) if format_leaf_path(path) in random_paths else None

    def keep_if_frozen(path: jax.tree_util.KeyPath, leaf: Array) -> Array | None:
        return None if format_leaf_path(path) in random_paths else leaf

    random = jax.tree.map_with_path(keep_if_random, params)
    frozen = jax.tree.map_with_path(keep_if_frozen, params)
    return random, frozen


def _fill_in_frozen(random: PyTree, frozen: PyTree) -> PyTree:
    """Joins the two trees of `split_random_and_frozen`. The frozen leaves become JAX arrays."""

    def choose(random_leaf: Array | None, frozen_leaf: Array | None) -> Array | None:
        return random_leaf if frozen_leaf is None else jnp.asarray(frozen_leaf)

    return jax.tree.map(choose, random, frozen, is_leaf=lambda node: node is None)


def make_probe_arguments(network: Network) -> tuple[PyTree, np.ndarray]:
    """The random parameters and the synthetic inputs on which a network is probed.

    The parameters are the network's own plus a little noise, since zeros would hide layers. Stored
    runs hold the outputs on them, so they can never change. They are drawn on the host, which is
    quicker than compiling a generator for each leaf. To probe a network is to compute its outputs
    on these, by which a stored run recognises it.
    """
    key = keys.make_seed_key(0)
    leaves, structure = jax.tree.flatten(network.mean)
    moved = []
    for stream, leaf in enumerate(leaves, 1):
        standard = noise.draw_normal_on_host(key, stream, leaf.shape, _ROUNDS_OF_PROBE_NOISE)
        moved.append(leaf + _SPREAD_OF_PROBE_NOISE * standard)
    params = jax.tree.unflatten(structure, moved)
    if network.packing is None:
        return params, _draw_synthetic_inputs(key, network.example)
    batches = [
        _draw_synthetic_inputs(keys.fold_in_eagerly(key, index), part)
        for index, part in enumerate(network.packing.parts)
    ]
    return params, network.packing.pack(batches)


def agrees_with_probe(network: Network, other: np.ndarray, tolerance: float) -> bool:
    """Whether `other` equals the network's outputs on the synthetic inputs, but for rounding.

    Args:
      network: If it computes in 16 bits, it gets the further room that its rounding needs.
      other: Outputs of shape (inputs, outputs).
      tolerance: The room for float32's rounding, as a part of the largest output.
    """
    outputs = network.probe()[0]
    if other.shape != outputs.shape:
        return False
    room = tolerance * _find_largest_finite_size(outputs)
    if np.allclose(other, outputs, rtol=0, atol=room, equal_nan=True):
        return True
    room += _estimate_short_float_error(network, outputs)
    return np.allclose(other, outputs, rtol=0, atol=room, equal_nan=True)


def _draw_synthetic_inputs(key: jax.Array, example: jax.ShapeDtypeStruct) -> np.ndarray:
    """A small batch of random inputs of this shape and type, which any model should accept."""
    x = noise.draw_normal_on_host(key, stream=0, shape=(_PROBED_EXAMPLES, *example.shape))
    if jnp.issubdtype(example.dtype, jnp.floating):
        # Half lie in (0, 1), for models that take a root or a logarithm.
        x[::2] = 1 / (1 + np.exp(-x[::2]))
    else:
        x = x > 0  # The indices 0 and 1 are in every vocabulary.
        if example.shape == ():
            x[::2] = True  # It may be a length, which is divided by.
    return x.astype(example.dtype)


@compiling.jit(compiling.Runs.ONCE)
def _apply_alone_and_together(network: Network, x: jax.Array) -> jax.Array:
    """The outputs at the network's mean, stacked: for each input alone, and for all as a batch."""
    with jax.default_matmul_precision("highest"):
        alone = network.apply(network.mean, x)
        if network.is_built_in:
            together = alone  # Built-in models never mix the examples of a batch.
        else:
            params = network.all_params(network.mean)
            together = network.adapted.apply(params, network.frozen["state"], x)
    return jnp.stack([alone, together.reshape(alone.shape).astype(alone.dtype)])


def _estimate_short_float_error(network: Network, outputs: np.ndarray) -> float:
    """How far rounding to 16 bits may move the probe's `outputs`; 0 if the model does none.

    It is twice the distance that they move when every weight is rounded another way. Rounding grows
    with a model's depth, so no one tolerance would suit all models. The probe is the network's
    outputs on fixed synthetic inputs.
    """
    program = jax.make_jaxpr(network.apply_parts)(network.mean, network.frozen, network.example)
    text = str(program)
    errors = [error for name, error in _ROUNDING_OF_SHORT_FLOATS.items() if name in text]
    if not errors:
        return 0.0
    error = max(errors)
    generator = np.random.default_rng(0)

    def round_another_way(leaf: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return (leaf * (1 + error * generator.normal(size=leaf.shape))).astype(leaf.dtype)

    moves = []
    for _ in range(_ROUNDINGS_TRIED):
        other_outputs = jax.tree.map(round_another_way, network).probe()[0]
        moves.append(_find_largest_finite_size(other_outputs - outputs))
    rounding_of_outputs = error * _find_largest_finite_size(outputs)
    return 2 * max(*moves, rounding_of_outputs)


def _find_largest_finite_size(values: np.ndarray) -> float:
    """The largest absolute value among the finite ones; 0 if there is none."""
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))
