"""A network as ONNX nodes, from its traced program for one example.

What does not depend on the example is computed here, and becomes a constant. Every other value gets
a first axis for the rows, so the graph takes any number of them, and none can affect another.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.exporting import refusal
from rpb_jax.exporting.graph import Graph, Operand, integers
from rpb_jax.networks import Network
from rpb_jax.sampling import program as programs

_ELEMENTWISE = {
    **{name: name.title() for name in ("abs", "add", "and", "cos", "div", "erf", "exp", "floor")},
    **{name: name.title() for name in ("log", "max", "min", "mul", "neg", "not", "or", "pow")},
    **{name: name.title() for name in ("sign", "sin", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
}
# Each of these holds a program, in the parameter that is named here.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CALLS |= {"remat2": "jaxpr", "checkpoint": "jaxpr"}
# These only move the entries of their first operand.
_MOVES = ("split", "unstack", "rev", "tile", "gather", "dynamic_slice")


class _Value(NamedTuple):
    """A value of the graph or a constant, with the shape and type that it has for one example."""

    operand: Operand
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def has_rows(self) -> bool:
        return isinstance(self.operand, str)


class _UnsupportedError(Exception):
    """An operation, or a way of using it, for which there is no rule."""


def add_network(graph: Graph, network: Network, params: PyTree, inputs: str) -> tuple[str, int]:
    """The outputs, with any offsets, for encoded `inputs`; and how many there are for a row."""
    apply = functools.partial(network.apply_parts, params, network.frozen)
    program = programs.trace(apply, network.example, inline=False)
    values = program.constants | {program.inputs[0]: inputs}
    try:
        _convert(graph, program.operations, values)
        if not isinstance(outputs := programs.read(values, program.output), str):
            raise _UnsupportedError("outputs that ignore the inputs")
    except _UnsupportedError as error:
        raise refusal(f"its model, {network.name}, uses {error}") from None
    return outputs, program.output.aval.shape[0]


def _convert(graph: Graph, operations: Sequence[programs.Operation], values: dict) -> None:
    for operation in operations:
        name, arguments = (
            operation.primitive.name,
            [programs.read(values, v) for v in operation.invars],
        )
        if not any(isinstance(argument, str) for argument in arguments):
            results = programs.bind(operation, *arguments)
        elif not any(variable.aval.size for variable in operation.outvars):
            # Padding makes empty arrays, and to ONNX a length of 0 means something else.
            results = [np.zeros(v.aval.shape, v.aval.dtype) for v in operation.outvars]
        elif name in _CALLS:
            inner = operation.params[_CALLS[name]]
            inner, constants = getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())
            own = dict(zip(inner.constvars, constants, strict=True))
            own |= zip(inner.invars, arguments, strict=True)
            _convert(graph, inner.eqns, own)
            results = [programs.read(own, variable) for variable in inner.outvars]
        elif name in _MOVES and not any(isinstance(argument, str) for argument in arguments[1:]):
            results = _moved(graph, operation, *arguments)
        else:
            operands = list(map(_value, arguments, operation.invars))
            results = [_node(graph, name, operands, operation.outvars[0].aval, operation.params)]
        values.update(zip(operation.outvars, results, strict=True))


def _moved(graph: Graph, operation: programs.Operation, x: str, *others: Any) -> list[str]:
    """The operation is applied to the entries' positions, which shows where each result is from."""
    given = operation.invars[0].aval
    positions = np.arange(given.size, dtype=np.int32).reshape(given.shape)
    sources = [np.asarray(each, np.int64) for each in programs.bind(operation, positions, *others)]
    if any((each < 0).any() for each in sources):
        raise _UnsupportedError("an index that is out of range")
    return [graph("Gather", graph.reshape(x, [given.size]), each, axis=1) for each in sources]


def _value(argument: Any, variable: programs.Variable) -> _Value:
    dtype = np.dtype(variable.aval.dtype)
    if dtype.kind not in "biu" and dtype != np.float32:
        raise _UnsupportedError(f"numbers of the type {dtype}")
    operand = argument if isinstance(argument, str) else np.asarray(argument, dtype)
    return _Value(operand, variable.aval.shape, dtype)


def _node(graph: Graph, name: str, operands: list[_Value], result: Any, params: dict) -> str:
    """One operation, of which at least one operand has rows."""

    def aligned() -> list[Operand]:
        """For an operation on entries. A row's single number must not meet the last axis."""
        ones = [1] * result.ndim
        return [
            graph.reshape(str(v.operand), ones)
            if v.has_rows and len(v.shape) < len(ones)
            else v.operand
            for v in operands
        ]

    x, one = str(operands[0].operand), np.ones((), result.dtype)
    if name in _ELEMENTWISE:
        return graph(_ELEMENTWISE[name], *aligned())
    if name in _RULES:
        return _RULES[name](graph, *operands, result=result, **params)
    match name:
        case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
            return graph.reshape(x, result.shape)
        case "convert_element_type" if result.dtype == np.float32 or result.dtype.kind in "biu":
            return graph.cast(x, result.dtype)
        case "transpose":
            return graph("Transpose", x, perm=[0, *(axis + 1 for axis in params["permutation"])])
        case "reduce_sum" | "reduce_max" | "reduce_min" if params["axes"]:
            return graph(
                name.title().replace("_", ""), x, integers(*params["axes"]) + 1, keepdims=0
            )
        case "select_n" if len(operands) == 3 and operands[0].dtype == bool:
            condition, if_false, if_true = aligned()
            return graph("Where", condition, if_true, if_false)
        case "ne":
            return graph("Not", graph("Equal", *aligned()))
        case "square" | "integer_pow":
            return graph("Pow", x, one * params.get("y", 2))
        case "rsqrt":
            return graph("Reciprocal", graph("Sqrt", x))
        case "log1p":
            return graph("Log", graph("Add", x, one))
        case "expm1":
            return graph("Sub", graph("Exp", x), one)
        case "erfc":
            return graph("Sub", one, graph("Erf", x))
    raise _UnsupportedError(f"the operation {name}")


def _broadcast(graph: Graph, x: _Value, *, result: Any, broadcast_dimensions: Any, **_: Any) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    spread = graph.reshape(str(x.operand), [sizes.get(axis, 1) for axis in range(result.ndim)])
    return graph("Expand", spread, integers(1, *result.shape))


def _product(graph: Graph, a: _Value, b: _Value, *, dimension_numbers: Any, **_: Any) -> str:
    (summed_a, summed_b), (shared_a, shared_b) = dimension_numbers
    if (summed_a, summed_b, shared_a) == ((len(a.shape) - 1,), (0,), ()) and (
        a.has_rows and not b.has_rows and len(b.shape) == 2
    ):
        return graph("MatMul", a.operand, b.operand)
    letters = iter(string.ascii_lowercase[:-1])
    axes_a, axes_b = ([next(letters) for _ in each.shape] for each in (a, b))
    for i, j in zip((*summed_a, *shared_a), (*summed_b, *shared_b), strict=True):
        axes_b[j] = axes_a[i]
    free = [axis for axis in (*axes_a, *axes_b) if (axis in axes_a) != (axis in axes_b)]
    left, right = ("z" * v.has_rows + "".join(axes) for v, axes in ((a, axes_a), (b, axes_b)))
    kept = "".join(["z", *(axes_a[i] for i in shared_a), *free])
    return graph("Einsum", a.operand, b.operand, equation=f"{left},{right}->{kept}")


def _convolution(graph: Graph, x: _Value, kernel: _Value, *, result: Any, **params: Any) -> str:
    given, of_kernel, wanted = params["dimension_numbers"]
    if kernel.has_rows or set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise _UnsupportedError("a transposed convolution, or one whose kernel is computed")
    planes = graph("Transpose", x.operand, perm=[0, *(axis + 1 for axis in given)])
    convolved = graph(
        "Conv",
        graph.reshape(planes, [x.shape[axis] for axis in given[1:]]),
        np.transpose(np.asarray(kernel.operand), of_kernel),
        strides=list(params["window_strides"]),
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=list(params["rhs_dilation"]),
        group=params["feature_group_count"],
    )
    convolved = graph.reshape(convolved, [result.shape[axis] for axis in wanted])
    return graph("Transpose", convolved, perm=[0, *(np.argsort(wanted) + 1).tolist()])


def _pooling(is_sum: bool, graph: Graph, x: _Value, *, result: Any, **params: Any) -> str:
    window, strides, pads = (params[n] for n in ("window_dimensions", "window_strides", "padding"))
    pooled = [i for i in range(len(window)) if (window[i], strides[i], *pads[i]) != (1, 1, 0, 0)]
    if {*params["base_dilation"], *params["window_dilation"]} != {1} or len(pooled) > 3:
        raise _UnsupportedError("dilated pooling")
    if not pooled:
        return str(x.operand)
    order = [axis for axis in range(len(window)) if axis not in pooled] + pooled
    planes = graph("Transpose", x.operand, perm=[0, *(axis + 1 for axis in order)])
    planes = graph(
        "AveragePool" if is_sum else "MaxPool",
        graph.reshape(planes, [1, *(x.shape[axis] for axis in pooled)]),
        kernel_shape=[window[axis] for axis in pooled],
        strides=[strides[axis] for axis in pooled],
        pads=[pads[axis][side] for side in (0, 1) for axis in pooled],
        **({"count_include_pad": 1} if is_sum else {}),
    )
    planes = graph("Mul", planes, np.float32(np.prod(window))) if is_sum else planes
    planes = graph.reshape(planes, [result.shape[axis] for axis in order])
    return graph("Transpose", planes, perm=[0, *(np.argsort(order) + 1).tolist()])


def _slice(graph: Graph, x: _Value, **params: Any) -> str:
    starts, stops = integers(*params["start_indices"]), integers(*params["limit_indices"])
    steps = integers(*(params["strides"] or [1] * len(starts)))
    return graph("Slice", x.operand, starts, stops, np.arange(len(starts)) + 1, steps)


def _pad(graph: Graph, x: _Value, filling: _Value, *, padding_config: Any, **_: Any) -> str:
    before, after, between = zip(*padding_config, strict=True)
    if filling.has_rows or any(between):
        raise _UnsupportedError("padding between entries, or with a computed value")
    return graph("Pad", x.operand, integers(0, *before, 0, *after), filling.operand)


def _concatenate(graph: Graph, *parts: _Value, dimension: int, **_: Any) -> str:
    rows = graph("Shape", next(part.operand for part in parts if part.has_rows), end=1)

    def with_rows(part: _Value) -> str:
        return graph("Expand", part.operand, graph("Concat", rows, integers(*part.shape), axis=0))

    operands = (
        part.operand if part.has_rows else with_rows(part)
        for part in parts
        if part.shape[dimension]
    )
    return graph("Concat", *operands, axis=dimension + 1)


def _stack(graph: Graph, *parts: _Value, result: Any, axis: int, **_: Any) -> str:
    shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
    operands = (
        graph.reshape(str(p.operand), shape) if p.has_rows else np.reshape(p.operand, shape)
        for p in parts
    )
    return _concatenate(graph, *(_Value(x, shape, result.dtype) for x in operands), dimension=axis)


def _embedding(graph: Graph, table: _Value, indices: _Value, *, result: Any, **params: Any) -> str:
    numbers, leading = params["dimension_numbers"], indices.shape[:-1]
    takes_rows = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    is_last = numbers.offset_dims == tuple(range(len(leading), result.ndim))
    if table.has_rows or not (
        takes_rows and is_last and result.shape[len(leading) :] == table.shape[1:]
    ):
        raise _UnsupportedError("a computed index into anything but the rows of a table")
    rows = graph.cast(graph.reshape(str(indices.operand), leading), np.int64)
    within = graph("Clip", rows, np.int64(0), np.int64(table.shape[0] - 1))
    found = graph("Gather", table.operand, within, axis=0)
    if params["mode"].name != "FILL_OR_DROP":
        return found
    is_within = graph.reshape(graph("Equal", rows, within), [*leading, *[1] * len(table.shape[1:])])
    return graph("Where", is_within, found, np.asarray(params["fill_value"], result.dtype))


_RULES: dict[str, Callable[..., str]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "gather": _embedding,
    "pad": _pad,
    "reduce_window_max": functools.partial(_pooling, False),
    "reduce_window_sum": functools.partial(_pooling, True),
    "slice": _slice,
    "stack": _stack,
}
