"""An ONNX graph under construction."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rpb_jax.exporting import PRODUCER

# The first versions in which a table can be keyed by doubles.
_OPSETS = {"": 20, "ai.onnx.ml": 4}
_IR_VERSION = 9

# A value of the graph by its name, or a constant.
Operand = str | np.ndarray | np.generic


class Graph:
    """Nodes in the order in which they run. Every value that is no constant has the rows first."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._names = (f"rpb_jax/{number}" for number in itertools.count())

    def input(self, name: str, dtype: type, shape: Sequence[int] = ()) -> str:
        self._inputs.append(_described(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int] = ()) -> str:
        """Makes a value an output. Its name gains underscores if a column has taken it."""
        while name in (each.name for each in self._inputs):
            name += "_"
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(_described(name, dtype, shape))
        return name

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Adds a node, and returns the name of its result."""
        names = [each if type(each) is str else self.constant(each) for each in operands]
        result = next(self._names)
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def constant(self, value: Any) -> str:
        self._constants.append(_tensor(value, name := next(self._names)))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=_element_type(dtype))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        """The value with this shape for each row."""
        return self("Reshape", value, integers(-1, *shape))

    def matches(self, texts: str, pattern: str) -> str:
        """Whether each string matches this regular expression as a whole."""
        return self("RegexFullMatch", texts, pattern=pattern)

    def unless(self, condition: str, message: str, value: str, dtype: type) -> str:
        """The value, but the run fails with this message if the condition holds anywhere."""
        # ONNX has no assertion. A runtime's error names the node whose index is out of range.
        zeros = self("Gather", np.zeros(1, dtype), self.cast(condition, np.int64))
        self._nodes[-1].name = message
        return self("Add", value, zeros)

    def look_up(self, value: str, keys: np.ndarray, values: Any, default: int) -> str:
        """For each entry, the integer that stands at its key."""
        if not len(keys):  # A table may not be empty.
            keys, values = np.zeros(1, str if keys.dtype == object else keys.dtype), [default]
        return self(
            "LabelEncoder",
            value,
            domain="ai.onnx.ml",
            keys_tensor=_tensor(keys),
            values_tensor=_tensor(np.asarray(values, np.int64)),
            default_tensor=_tensor(integers(default)),
        )

    def model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes, "certified", self._inputs, self._outputs, self._constants
        )
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        model = helper.make_model(
            graph, producer_name=PRODUCER, opset_imports=opsets, ir_version=_IR_VERSION
        )
        helper.set_model_props(model, dict(metadata))
        return model


def integers(*values: int) -> np.ndarray:
    """A shape, some axes or some indices, as ONNX takes them."""
    return np.array(values, np.int64)


def _tensor(value: Any, name: str | None = None) -> onnx.TensorProto:
    array = np.asarray(value)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)


def _element_type(dtype: Any) -> int:
    is_text = np.dtype(dtype).kind in "UO"
    return onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["rows", *shape])
