"""Computes a network's leading layers once for each example, if nothing in them is random.

Frozen layers and fixed features give the same values in every step and for every draw. The traced
program is cut where it first meets a random leaf. What crosses the cut are the example's features,
and what follows is a network on them with the very same random leaves, noise and outputs.
"""

import dataclasses
import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.base import compiling
from rpb_jax.base.trees import PyTree, cache_per_structure
from rpb_jax.sampling import program as programs
from rpb_jax.sampling.exactness import count_entries
from rpb_jax.sampling.network import PerExampleModel
from rpb_jax.sampling.program import Operation, Program, Variable

# Cheaper leading layers are not worth a program of their own: they must write this many numbers
# for each feature, or have a matrix product.
_LEAST_WORK_PER_FEATURE = 8
_PRODUCTS = ("dot_general", "conv_general_dilated")
# Features are kept as float32, which holds these types exactly.
_EXACT_IN_FLOAT32 = ("float32", "bfloat16", "float16", "bool", "int8", "uint8", "int16", "uint16")
_BYTES_PER_NUMBER = 4
# What one device takes at a time while it computes features.
_CHUNK_BYTES_ON_CPU = 128 * 2**20
_CHUNK_BYTES_ON_ACCELERATORS = 2**30
_MOST_EXAMPLES_PER_CHUNK = 256


def skip_fixed_layers(
    network: PerExampleModel, examples: DeviceExamples
) -> tuple[PerExampleModel, DeviceExamples]:
    """An equivalent network and its inputs, with the fixed leading layers already applied.

    They come back as they are if there are no such layers, or if the features would not fit on
    the devices. The features stay with the examples, for the next call.
    """
    layers = _find_leading_layers(network)
    if layers is None:
        return network, examples
    if _BYTES_PER_NUMBER * layers.width * examples.capacity > examples.budget:
        return network, examples

    frozen = jax.tree.leaves(network.frozen)
    used = [np.asarray(frozen[index]) for index in layers.frozen]
    digest = hashlib.sha256()
    for array in used:
        digest.update(array.tobytes())
    identity = (layers, digest.digest())

    devices = examples.devices
    budget = _CHUNK_BYTES_ON_CPU if devices.platform == "cpu" else _CHUNK_BYTES_ON_ACCELERATORS
    fitting = max(1, budget // (_BYTES_PER_NUMBER * layers.work))
    chunk = min(_MOST_EXAMPLES_PER_CHUNK, fitting) * devices.mesh.size
    # The arrays go to the devices once, and not at all if the features are known already.
    replicate_used = functools.cache(lambda: devices.replicate(used))

    def compute(x: np.ndarray) -> jax.Array:
        return _features(replicate_used(), x, layers=layers, devices=devices)

    return LaterLayers(network, layers.width), examples.map_inputs(identity, compute, chunk)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["whole"], meta_fields=["width"])
@dataclasses.dataclass(frozen=True)
class LaterLayers:
    """The network `whole` from its first random leaf on, as a `PerExampleModel`.

    Its example is a vector of `width` features: the results of the leading layers, end to end.
    """

    whole: PerExampleModel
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
        """The outputs for one example's features, from the operations after the cut."""
        # Traced anew, since a program keeps the precision that it was traced under.
        cut = _Cut.trace(self.whole)
        program = cut.program
        arrays = jax.tree.leaves((params, frozen))
        values = program.constants | dict(zip(program.inputs[:-1], arrays, strict=True))
        start = 0
        for variable in cut.features:
            part = example[start : start + count_entries(variable)]
            values[variable] = part.reshape(variable.aval.shape).astype(variable.aval.dtype)
            start += part.size
        programs.run_operations(cut.later, values, rules={})
        return programs.read_variable(values, program.output)


@dataclasses.dataclass(frozen=True)
class _Cut:
    """A network's traced program, cut in two where it first meets a random leaf.

    Attributes:
      program: The whole. It takes the random leaves, the frozen ones, and last the example.
      leading: The operations that compute the features.
      features: The variables that cross the cut. They depend on the example, and on nothing random.
      later: The operations that compute the outputs from the features and the weights.
    """

    program: Program
    leading: list[Operation]
    features: list[Variable]
    later: list[Operation]

    @classmethod
    def trace(cls, network: PerExampleModel) -> "_Cut":
        """Traces a network whose example is one array, and finds the cut."""
        program = programs.trace(network.apply_parts, network.mean, network.frozen, network.example)
        leaves = program.inputs[: len(jax.tree.leaves(network.mean))]
        random = programs.find_dependents(program.operations, leaves)
        fixed = programs.find_dependents(program.operations, program.inputs[-1:]) - random
        later = programs.find_needed_operations(program.operations, [program.output], known=fixed)
        read = [var for operation in later for var in operation.invars] + [program.output]
        features = [var for var in programs.list_variables(read) if var in fixed]
        return cls(
            program, programs.find_needed_operations(program.operations, features), features, later
        )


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
        """The number of features."""
        return sum(map(count_entries, self.cut.features))

    @property
    def work(self) -> int:
        """How many numbers it writes for one example."""
        return sum(
            count_entries(var) for operation in self.cut.leading for var in operation.outvars
        )

    def __call__(self, frozen: list[jax.Array], example: jax.Array) -> jax.Array:
        """One example's features as a float32 vector, from the values of the `frozen` leaves."""
        program = self.cut.program
        values = program.constants | dict(zip(self.frozen.values(), frozen, strict=True))
        values[program.inputs[-1]] = example
        programs.run_operations(self.cut.leading, values, rules={})
        return jnp.concatenate([values[v].astype(np.float32).ravel() for v in self.cut.features])


@cache_per_structure
def _find_leading_layers(network: PerExampleModel) -> _LeadingLayers | None:
    """The network's fixed leading layers, if computing them ahead is exact and saves work."""
    with jax.default_matmul_precision("highest"):
        cut = _Cut.trace(network)
    if any(operation.effects for operation in cut.program.operations):
        return None
    are_exact = all(var.aval.dtype.name in _EXACT_IN_FLOAT32 for var in cut.features)
    if not cut.features or not are_exact:
        return None
    read = set(
        programs.list_variables(var for operation in cut.leading for var in operation.invars)
    )
    frozen = cut.program.inputs[len(jax.tree.leaves(network.mean)) : -1]
    layers = _LeadingLayers(cut, {i: var for i, var in enumerate(frozen) if var in read})
    has_product = any(operation.primitive.name in _PRODUCTS for operation in cut.leading)
    is_costly = has_product or layers.work >= _LEAST_WORK_PER_FEATURE * layers.width
    return layers if is_costly else None


@compiling.jit(compiling.Runs.OFTEN, static_argnames=("layers", "devices"))
def _features(
    frozen: list[jax.Array], x: jax.Array, *, layers: _LeadingLayers, devices: Devices
) -> jax.Array:
    """The features of a chunk of examples, of which each device computes a part."""
    return devices.map_examples(jax.vmap(layers, (None, 0)), frozen, x)
