"""A network as ONNX nodes, from its traced JAX program for one example.

What does not depend on the example is computed here, and becomes a constant. Every other value gets
a first axis for the rows, so the graph takes any number of them, and none can affect another.
"""

import functools
from collections.abc import Sequence

import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.exporting import make_export_error
from rpb_jax.exporting.graph import Graph, Operand
from rpb_jax.exporting.primitives import UnsupportedOperationError, add_primitive
from rpb_jax.networks import Network
from rpb_jax.sampling import program as programs

# The primitives that call a program, each with the parameter that holds it.
_PROGRAM_PARAMETERS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}
# The primitives that only move the entries of their first operand.
_REARRANGING = ("split", "unstack", "rev", "tile", "gather", "dynamic_slice")


def add_network(graph: Graph, network: Network, params: PyTree, inputs: str) -> tuple[str, int]:
    """Applies the network, with any offsets, to encoded `inputs`.

    Returns its outputs, and how many there are for each row. A network that uses an operation
    without a rule here is refused.
    """
    apply = functools.partial(network.apply_parts, params, network.frozen)
    program = programs.trace(apply, network.example, inline=False)
    values = program.constants | {program.inputs[0]: inputs}
    try:
        _add_operations(graph, program.operations, values)
        outputs = programs.read_variable(values, program.output)
        if not isinstance(outputs, str):
            raise UnsupportedOperationError("outputs that ignore the inputs")
    except UnsupportedOperationError as error:
        raise make_export_error(f"its model, {network.name}, uses {error}") from None
    return outputs, program.output.aval.shape[0]


def _add_operations(
    graph: Graph, operations: Sequence[programs.Operation], values: programs.Values
) -> None:
    """Converts the operations in order, and enters their results in `values`.

    There, a variable that depends on the example has a name in the graph, and any other an array.
    """
    for operation in operations:
        arguments = [programs.read_variable(values, variable) for variable in operation.invars]
        results = _add_operation(graph, operation, arguments)
        values.update(zip(operation.outvars, results, strict=True))


def _add_operation(
    graph: Graph, operation: programs.Operation, arguments: Sequence[Operand]
) -> Sequence[Operand]:
    """The results of one operation: arrays if they are known now, or else names in the graph."""
    name = operation.primitive.name
    depends_on_example = [isinstance(argument, str) for argument in arguments]
    if not any(depends_on_example):
        return programs.bind(operation, *arguments)
    results = [variable.aval for variable in operation.outvars]
    if all(result.size == 0 for result in results):
        # Padding makes empty arrays, and to ONNX a length of 0 means something else.
        return [np.zeros(result.shape, result.dtype) for result in results]
    if name in _PROGRAM_PARAMETERS:
        return _add_called_program(graph, operation, arguments)
    if name in _REARRANGING and not any(depends_on_example[1:]):
        return _add_rearrangement(graph, operation, arguments)
    return [add_primitive(graph, operation, arguments)]


def _add_called_program(
    graph: Graph, operation: programs.Operation, arguments: Sequence[Operand]
) -> list[Operand]:
    """Converts the program inside a `jit` or a similar call, and returns its results."""
    called = operation.params[_PROGRAM_PARAMETERS[operation.primitive.name]]
    # Some calls hold a closed program, which brings constants, and others a bare one.
    program = getattr(called, "jaxpr", called)
    constants = getattr(called, "consts", ())
    values = dict(zip(program.constvars, constants, strict=True))
    values.update(zip(program.invars, arguments, strict=True))
    _add_operations(graph, program.eqns, values)
    return [programs.read_variable(values, variable) for variable in program.outvars]


def _add_rearrangement(
    graph: Graph, operation: programs.Operation, arguments: Sequence[Operand]
) -> list[str]:
    """Converts an operation that only moves the entries of its first argument, to a Gather.

    The operation is applied to the entries' positions, which shows where each result comes from.
    """
    x, *constants = arguments
    given = operation.invars[0].aval
    positions = np.arange(given.size, dtype=np.int32).reshape(given.shape)
    results = []
    for moved in programs.bind(operation, positions, *constants):
        sources = np.asarray(moved, np.int64)
        if (sources < 0).any():
            raise UnsupportedOperationError("an index that is out of range")
        results.append(graph("Gather", graph.reshape(str(x), [given.size]), sources, axis=1))
    return results
