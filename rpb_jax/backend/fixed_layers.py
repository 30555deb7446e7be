"""Computes a network's leading layers once for each example, if nothing in them is random.

Frozen layers and fixed features give the same values in every step and for every draw. The traced
program is cut where it first meets a random leaf. What crosses the cut are the example's features,
and what follows is a network on them with the very same random leaves, noise and outputs.
"""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.base import compiling
from rpb_jax.base.trees import PyTree, per_structure
from rpb_jax.sampling import program as programs
from rpb_jax.sampling.exactness import size_of
from rpb_jax.sampling.network import PerExampleModel
from rpb_jax.sampling.program import Operation, Program, Variable

# Cheaper leading layers are not worth a program of their own: they must write this many numbers
# for each feature, or have a matrix product.
_LEAST_WORK_PER_FEATURE = 8
_PRODUCTS = ("dot_general", "conv_general_dilated")
# Features are kept as float32, which holds these types exactly.
_EXACT_IN_FLOAT32 = ("float32", "bfloat16", "float16", "bool", "int8", "uint8", "int16", "uint16")
_CHUNK_BYTES = {"cpu": 128 * 2**20}
_CHUNK_BYTES_ON_ACCELERATORS = 2**30
_MOST_EXAMPLES_PER_CHUNK = 256


def skip(
    network: PerExampleModel, examples: DeviceExamples
) -> tuple[PerExampleModel, DeviceExamples]:
    """An equivalent network and its inputs, with the fixed leading layers already applied.

    They come back as they are if there are no such layers, or if the features would not fit on
    the devices. The features stay with the examples, for the next call.
    """
    layers = _leading_layers(network)
    if layers is None or 4 * layers.width * examples.capacity > examples.budget:
        return network, examples
    frozen = jax.tree.leaves(network.frozen)
    used = [np.asarray(frozen[index]) for index in layers.frozen]
    digest = hashlib.sha256()
    for array in used:
        digest.update(array.tobytes())
    devices = examples.devices
    budget = _CHUNK_BYTES.get(devices.platform, _CHUNK_BYTES_ON_ACCELERATORS)
    chunk = min(_MOST_EXAMPLES_PER_CHUNK, max(1, budget // (4 * layers.work)))
    on_devices = functools.cache(lambda: devices.replicate(used))
    features = examples.mapped(
        (layers, digest.digest()),
        lambda x: _features(on_devices(), x, layers=layers, devices=devices),
        chunk * devices.mesh.size,
    )
    return LaterLayers(network, layers.width), features


@functools.partial(jax.tree_util.register_dataclass, data_fields=["whole"], meta_fields=["width"])
@dataclasses.dataclass(frozen=True)
class LaterLayers:
    """A network from its first random leaf on. It takes `width` features for an example."""

    whole: Any
    width: int

    @property
    def mean(self) -> PyTree:
        return self.whole.mean

    @property
    def frozen(self) -> PyTree:
        return self.whole.frozen

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.width,), np.float32)

    def apply_parts(self, params: PyTree, frozen: PyTree, example: jax.Array) -> jax.Array:
        # Traced anew, since a program keeps the precision that it was traced under.
        cut = _Cut.of(self.whole)
        program, arrays = cut.program, jax.tree.leaves((params, frozen))
        values = program.constants | dict(zip(program.inputs[:-1], arrays, strict=True))
        start = 0
        for variable in cut.features:
            part = example[start : start + size_of(variable)]
            values[variable] = part.reshape(variable.aval.shape).astype(variable.aval.dtype)
            start += part.size
        programs.run(cut.later, values, {})
        return programs.read(values, program.output)


@dataclasses.dataclass(frozen=True)
class _Cut:
    """A program as the operations that compute the `features`, and those that start from them."""

    program: Program
    leading: list[Operation]
    features: list[Variable]
    later: list[Operation]

    @classmethod
    def of(cls, network: PerExampleModel) -> "_Cut":
        program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
        leaves = program.inputs[: len(jax.tree.leaves(network.mean))]
        random = programs.dependents(program.operations, leaves)
        fixed = programs.dependents(program.operations, program.inputs[-1:]) - random
        later = programs.needed(program.operations, [program.output], known=fixed)
        read = [var for operation in later for var in operation.invars] + [program.output]
        features = [var for var in programs.variables(read) if var in fixed]
        return cls(program, programs.needed(program.operations, features), features, later)


@dataclasses.dataclass(frozen=True, eq=False)
class _LeadingLayers:
    """The function from an example to its features.

    Attributes:
      cut: The traced program.
      frozen: The frozen leaves that it reads: their variables, by their index.
    """

    cut: _Cut
    frozen: dict[int, Variable]

    @property
    def width(self) -> int:
        return sum(map(size_of, self.cut.features))

    @property
    def work(self) -> int:
        """How many numbers it writes for one example."""
        return sum(size_of(var) for operation in self.cut.leading for var in operation.outvars)

    def __call__(self, frozen: list[jax.Array], example: jax.Array) -> jax.Array:
        program = self.cut.program
        values = program.constants | dict(zip(self.frozen.values(), frozen, strict=True))
        values[program.inputs[-1]] = example
        programs.run(self.cut.leading, values, {})
        return jnp.concatenate([values[v].astype(np.float32).ravel() for v in self.cut.features])


@per_structure
def _leading_layers(network: PerExampleModel) -> _LeadingLayers | None:
    with jax.default_matmul_precision("highest"):
        cut = _Cut.of(network)
    if any(operation.effects for operation in cut.program.operations):
        return None
    if not cut.features or any(v.aval.dtype.name not in _EXACT_IN_FLOAT32 for v in cut.features):
        return None
    read = set(programs.variables(var for operation in cut.leading for var in operation.invars))
    frozen = cut.program.inputs[len(jax.tree.leaves(network.mean)) : -1]
    layers = _LeadingLayers(cut, {i: var for i, var in enumerate(frozen) if var in read})
    has_product = any(operation.primitive.name in _PRODUCTS for operation in cut.leading)
    return layers if has_product or layers.work >= _LEAST_WORK_PER_FEATURE * layers.width else None


@compiling.jit(compiling.Runs.OFTEN, static_argnames=("layers", "devices"))
def _features(
    frozen: list[jax.Array], x: jax.Array, *, layers: _LeadingLayers, devices: Devices
) -> jax.Array:
    return devices.divided(jax.vmap(layers, (None, 0)), frozen, x)
