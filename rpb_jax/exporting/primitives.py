"""JAX's primitives as ONNX nodes.

A primitive was traced for one example, while the graph's values have the rows as a first axis. So
each axis that a primitive names is one higher in the graph.
"""

import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.exporting.graph import Graph, Operand, as_int64
from rpb_jax.sampling import program as programs

_ELEMENTWISE_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "copy": "Identity",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}
_REDUCING_OPERATORS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}
_MOST_POOLED_AXES = 3
# Einsum's letter for the rows. The axes of an example get the others.
_ROWS_LETTER = "z"


class UnsupportedOperationError(Exception):
    """Names an operation, or a way of using it, for which there is no rule."""


class _TypedOperand(NamedTuple):
    """A value of the graph or a constant, with the shape and type that it has for one example."""

    operand: Operand
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def has_rows(self) -> bool:
        """Whether it depends on the example, and so has a first axis for the rows."""
        return isinstance(self.operand, str)


class _PrimitiveCall(NamedTuple):
    """One use of a primitive: its operands, its parameters, and its result's shape and type."""

    operands: list[_TypedOperand]
    params: Mapping[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype


def add_primitive(graph: Graph, operation: programs.Operation, arguments: Sequence[Operand]) -> str:
    """Adds the nodes of an operation with one result, of whose arguments at least one has rows.

    Raises:
      UnsupportedOperationError: If there is no rule for it.
    """
    name = operation.primitive.name
    result = operation.outvars[0].aval
    operands = list(map(_attach_type, arguments, operation.invars))
    call = _PrimitiveCall(operands, operation.params, result.shape, result.dtype)
    if name in _ELEMENTWISE_OPERATORS:
        return graph(_ELEMENTWISE_OPERATORS[name], *_align_operands(graph, call))
    if name in _PRIMITIVE_RULES:
        return _PRIMITIVE_RULES[name](graph, call)
    return _add_simple_primitive(graph, name, call)


def _attach_type(argument: Operand, variable: programs.Variable) -> _TypedOperand:
    """Pairs an argument with its traced shape and type. Of floats, only float32 is taken."""
    dtype = np.dtype(variable.aval.dtype)
    if not _is_exportable_type(dtype):
        raise UnsupportedOperationError(f"numbers of the type {dtype}")
    operand = argument if isinstance(argument, str) else np.asarray(argument, dtype)
    return _TypedOperand(operand, variable.aval.shape, dtype)


def _is_exportable_type(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or dtype == np.float32


def _align_operands(graph: Graph, call: _PrimitiveCall) -> list[Operand]:
    """The operands of an elementwise operation, shaped so that they broadcast row by row.

    One number for each row gets axes of length 1, or else its rows would meet the last axis.
    """
    aligned = []
    for each in call.operands:
        operand = each.operand
        if isinstance(operand, str) and len(each.shape) < len(call.shape):
            operand = graph.reshape(operand, [1] * len(call.shape))
        aligned.append(operand)
    return aligned


def _transpose_examples(graph: Graph, value: Operand, order: Sequence[int] | np.ndarray) -> str:
    """Puts the axes of each example in this order. The rows stay first."""
    return graph("Transpose", value, perm=[0, *(int(axis) + 1 for axis in order)])


def _add_simple_primitive(graph: Graph, name: str, call: _PrimitiveCall) -> str:
    """Converts a primitive that takes only a node or two."""
    params = call.params
    x = str(call.operands[0].operand)
    one = np.ones((), call.dtype)
    match name:
        case "squeeze":
            return graph.reshape(x, call.shape)
        case "reshape" if params.get("dimensions") is None:
            return graph.reshape(x, call.shape)
        case "convert_element_type" if _is_exportable_type(call.dtype):
            return graph.cast(x, call.dtype)
        case "transpose":
            return _transpose_examples(graph, x, params["permutation"])
        case "reduce_sum" | "reduce_max" | "reduce_min" if params["axes"]:
            axes = as_int64(*params["axes"]) + 1
            return graph(_REDUCING_OPERATORS[name], x, axes, keepdims=0)
        case "select_n" if len(call.operands) == 3 and call.operands[0].dtype == bool:
            condition, if_false, if_true = _align_operands(graph, call)
            return graph("Where", condition, if_true, if_false)
        case "ne":
            return graph("Not", graph("Equal", *_align_operands(graph, call)))
        case "square":
            return graph("Pow", x, one * 2)
        case "integer_pow":
            return graph("Pow", x, one * params["y"])
        case "rsqrt":
            return graph("Reciprocal", graph("Sqrt", x))
        case "log1p":
            return graph("Log", graph("Add", x, one))
        case "expm1":
            return graph("Sub", graph("Exp", x), one)
        case "erfc":
            return graph("Sub", one, graph("Erf", x))
    raise UnsupportedOperationError(f"the operation {name}")


def _add_broadcast(graph: Graph, call: _PrimitiveCall) -> str:
    """`broadcast_in_dim`: inserts axes of length 1, and expands to the result's shape."""
    (x,) = call.operands
    lengths = dict(zip(call.params["broadcast_dimensions"], x.shape, strict=True))
    with_new_axes = [lengths.get(axis, 1) for axis in range(len(call.shape))]
    return graph("Expand", graph.reshape(str(x.operand), with_new_axes), as_int64(1, *call.shape))


def _add_product(graph: Graph, call: _PrimitiveCall) -> str:
    """`dot_general`: a MatMul for a dense layer, and an Einsum for any other product."""
    left, right = call.operands
    (left_summed, right_summed), (left_batch, right_batch) = call.params["dimension_numbers"]
    sums_last_with_first = left_summed == (len(left.shape) - 1,) and right_summed == (0,)
    is_by_constant_matrix = left.has_rows and not right.has_rows and len(right.shape) == 2
    if sums_last_with_first and is_by_constant_matrix and not left_batch:
        return graph("MatMul", left.operand, right.operand)

    letters = iter(string.ascii_lowercase.replace(_ROWS_LETTER, ""))
    left_axes = [next(letters) for _ in left.shape]
    right_axes = [next(letters) for _ in right.shape]
    paired = zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True)
    for left_axis, right_axis in paired:
        right_axes[right_axis] = left_axes[left_axis]
    result_axes = [_ROWS_LETTER]
    result_axes += [left_axes[axis] for axis in left_batch]
    result_axes += [letter for letter in left_axes if letter not in right_axes]
    result_axes += [letter for letter in right_axes if letter not in left_axes]
    if left.has_rows:
        left_axes.insert(0, _ROWS_LETTER)
    if right.has_rows:
        right_axes.insert(0, _ROWS_LETTER)
    equation = f"{''.join(left_axes)},{''.join(right_axes)}->{''.join(result_axes)}"
    return graph("Einsum", left.operand, right.operand, equation=equation)


def _add_convolution(graph: Graph, call: _PrimitiveCall) -> str:
    """`conv_general_dilated` with a constant kernel.

    ONNX wants the axes as (batch, channel, space). An example's own batch axis joins the rows for
    the convolution, and is split off again afterwards.
    """
    x, kernel = call.operands
    params = call.params
    input_order, kernel_order, output_order = params["dimension_numbers"]
    is_transposed = set(params["lhs_dilation"]) != {1}
    if kernel.has_rows or is_transposed or params["batch_group_count"] != 1:
        raise UnsupportedOperationError("a transposed convolution, or one whose kernel is computed")
    planes = _transpose_examples(graph, x.operand, input_order)
    convolved = graph(
        "Conv",
        graph.reshape(planes, [x.shape[axis] for axis in input_order[1:]]),
        np.transpose(np.asarray(kernel.operand), kernel_order),
        strides=list(params["window_strides"]),
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=list(params["rhs_dilation"]),
        group=params["feature_group_count"],
    )
    convolved = graph.reshape(convolved, [call.shape[axis] for axis in output_order])
    return _transpose_examples(graph, convolved, np.argsort(output_order))


def _add_pooling(graph: Graph, call: _PrimitiveCall, *, is_sum: bool) -> str:
    """`reduce_window_sum` or `reduce_window_max`.

    ONNX pools over the last axes, so the others are moved to the front and join the rows meanwhile.
    """
    (x,) = call.operands
    params = call.params
    window = params["window_dimensions"]
    strides = params["window_strides"]
    padding = params["padding"]
    axes = range(len(window))
    pooled_axes = [i for i in axes if window[i] != 1 or strides[i] != 1 or any(padding[i])]
    is_dilated = {*params["base_dilation"], *params["window_dilation"]} != {1}
    if is_dilated or len(pooled_axes) > _MOST_POOLED_AXES:
        raise UnsupportedOperationError("dilated pooling")
    if not pooled_axes:
        return str(x.operand)

    order = [axis for axis in axes if axis not in pooled_axes] + pooled_axes
    planes = _transpose_examples(graph, x.operand, order)
    planes = graph.reshape(planes, [1, *(x.shape[axis] for axis in pooled_axes)])
    pads_before = [padding[axis][0] for axis in pooled_axes]
    pads_after = [padding[axis][1] for axis in pooled_axes]
    attributes = {
        "kernel_shape": [window[axis] for axis in pooled_axes],
        "strides": [strides[axis] for axis in pooled_axes],
        "pads": pads_before + pads_after,
    }
    if is_sum:
        means = graph("AveragePool", planes, count_include_pad=1, **attributes)
        pooled = graph("Mul", means, np.float32(np.prod(window)))
    else:
        pooled = graph("MaxPool", planes, **attributes)
    pooled = graph.reshape(pooled, [call.shape[axis] for axis in order])
    return _transpose_examples(graph, pooled, np.argsort(order))


def _add_slice(graph: Graph, call: _PrimitiveCall) -> str:
    """`slice`: cuts each axis of the example, and leaves the rows as they are."""
    (x,) = call.operands
    starts = as_int64(*call.params["start_indices"])
    stops = as_int64(*call.params["limit_indices"])
    steps = as_int64(*(call.params["strides"] or [1] * len(starts)))
    axes = np.arange(len(starts)) + 1
    return graph("Slice", x.operand, starts, stops, axes, steps)


def _add_padding(graph: Graph, call: _PrimitiveCall) -> str:
    """`pad` with a constant, before and after each axis of the example."""
    x, filling = call.operands
    before, after, between = zip(*call.params["padding_config"], strict=True)
    if filling.has_rows or any(between):
        raise UnsupportedOperationError("padding between entries, or with a computed value")
    return graph("Pad", x.operand, as_int64(0, *before, 0, *after), filling.operand)


def _add_concatenation(graph: Graph, call: _PrimitiveCall) -> str:
    return _join_along(graph, call.operands, call.params["dimension"])


def _add_stacking(graph: Graph, call: _PrimitiveCall) -> str:
    """`stack`: gives each operand the new axis, and concatenates along it."""
    axis = call.params["axis"]
    shape = (*call.shape[:axis], 1, *call.shape[axis + 1 :])
    parts = []
    for part in call.operands:
        if isinstance(part.operand, str):
            parts.append(_TypedOperand(graph.reshape(part.operand, shape), shape, call.dtype))
        else:
            parts.append(_TypedOperand(np.reshape(part.operand, shape), shape, call.dtype))
    return _join_along(graph, parts, axis)


def _join_along(graph: Graph, parts: Sequence[_TypedOperand], axis: int) -> str:
    """Concatenates along an axis of the example. A constant part is repeated for each row."""
    some_value = next(part.operand for part in parts if part.has_rows)
    row_count = graph("Shape", some_value, end=1)
    operands = []
    for part in parts:
        if part.shape[axis] == 0:
            continue
        if part.has_rows:
            operands.append(part.operand)
        else:
            shape = graph("Concat", row_count, as_int64(*part.shape), axis=0)
            operands.append(graph("Expand", part.operand, shape))
    return graph("Concat", *operands, axis=axis + 1)


def _add_embedding(graph: Graph, call: _PrimitiveCall) -> str:
    """A `gather` whose indices depend on the example. It must take whole rows of a constant table.

    As in JAX, an index that is out of range is clipped, or else gives the fill value.
    """
    table, indices = call.operands
    numbers = call.params["dimension_numbers"]
    index_shape = indices.shape[:-1]
    entry_shape = table.shape[1:]
    takes_whole_rows = (
        numbers.start_index_map == (0,)
        and numbers.collapsed_slice_dims == (0,)
        and numbers.offset_dims == tuple(range(len(index_shape), len(call.shape)))
        and call.shape[len(index_shape) :] == entry_shape
    )
    if table.has_rows or not takes_whole_rows:
        raise UnsupportedOperationError("a computed index into anything but the rows of a table")
    wanted = graph.cast(graph.reshape(str(indices.operand), index_shape), np.int64)
    clipped = graph("Clip", wanted, np.int64(0), np.int64(table.shape[0] - 1))
    entries = graph("Gather", table.operand, clipped, axis=0)
    if call.params["mode"].name != "FILL_OR_DROP":
        return entries
    is_in_range = graph("Equal", wanted, clipped)
    is_in_range = graph.reshape(is_in_range, index_shape + (1,) * len(entry_shape))
    return graph("Where", is_in_range, entries, np.asarray(call.params["fill_value"], call.dtype))


_PRIMITIVE_RULES: dict[str, Callable[[Graph, _PrimitiveCall], str]] = {
    "broadcast_in_dim": _add_broadcast,
    "concatenate": _add_concatenation,
    "conv_general_dilated": _add_convolution,
    "dot_general": _add_product,
    "gather": _add_embedding,
    "pad": _add_padding,
    "reduce_window_max": functools.partial(_add_pooling, is_sum=False),
    "reduce_window_sum": functools.partial(_add_pooling, is_sum=True),
    "slice": _add_slice,
    "stack": _add_stacking,
}
