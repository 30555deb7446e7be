"""An ONNX graph under construction."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from rpb_jax.exporting import PRODUCER

# The first versions in which a look-up table can be keyed by doubles.
_OPSETS = {"": 20, "ai.onnx.ml": 4}
_IR_VERSION = 9

# A value of the graph by its name, or a constant.
Operand = str | np.ndarray | np.generic


class Graph:
    """Collects ONNX nodes in the order in which they run.

    A value of the graph is passed around as its name, a `str`. Every such value that is no
    constant has the rows as its first axis, and a `shape` here is that of one row.
    """

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._fresh_names = (f"rpb_jax/{number}" for number in itertools.count())

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int] = ()) -> str:
        """Declares an input, and returns its name for use as a value."""
        self._inputs.append(_make_value_info(name, dtype, shape))
        return name

    def add_output(
        self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int] = ()
    ) -> None:
        """Makes a value an output. Its name gains underscores if an input has taken it."""
        input_names = {each.name for each in self._inputs}
        while name in input_names:
            name += "_"
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(_make_value_info(name, dtype, shape))

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Adds a node of this ONNX operator, and returns the name of its result."""
        # Not `isinstance`: a NumPy string is a constant, and no name.
        names = [each if type(each) is str else self.add_constant(each) for each in operands]
        result = next(self._fresh_names)
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def add_constant(self, value: ArrayLike) -> str:
        """Stores an array in the graph, and returns its name."""
        name = next(self._fresh_names)
        self._constants.append(_make_tensor(value, name))
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self("Cast", value, to=_find_element_type(dtype))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        """Gives each row of the value this shape."""
        return self("Reshape", value, as_int64(-1, *shape))

    def match(self, texts: str, pattern: str) -> str:
        """Tests whether each string matches this regular expression (RE2) as a whole."""
        return self("RegexFullMatch", texts, pattern=pattern)

    def fail_if(self, condition: str, message: str, value: str, dtype: DTypeLike) -> str:
        """Passes `value` on, but the run fails with this message if the condition holds anywhere.

        ONNX has no assertion. So the condition indexes an array of length 1, and the message is
        the name of that node, which a runtime's error quotes. The result must be used in place of
        `value`, or the runtime would drop the test.
        """
        zeros = self("Gather", np.zeros(1, dtype), self.cast(condition, np.int64))
        self._nodes[-1].name = message
        return self("Add", value, zeros)

    def look_up(self, value: str, keys: np.ndarray, integers: ArrayLike, default: int) -> str:
        """Maps each entry that is among `keys` to that key's integer, and others to `default`."""
        if not len(keys):  # ONNX allows no empty table.
            keys = np.zeros(1, str if keys.dtype == object else keys.dtype)
            integers = [default]
        return self(
            "LabelEncoder",
            value,
            domain="ai.onnx.ml",
            keys_tensor=_make_tensor(keys),
            values_tensor=_make_tensor(np.asarray(integers, np.int64)),
            default_tensor=_make_tensor(as_int64(default)),
        )

    def to_model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        """The finished ONNX model, with these texts as its metadata."""
        graph = helper.make_graph(
            self._nodes, "certified", self._inputs, self._outputs, self._constants
        )
        opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()]
        model = helper.make_model(
            graph, producer_name=PRODUCER, opset_imports=opsets, ir_version=_IR_VERSION
        )
        helper.set_model_props(model, dict(metadata))
        return model


def as_int64(*values: int) -> np.ndarray:
    """A shape, some axes or some indices, as ONNX takes them."""
    return np.array(values, np.int64)


def _make_tensor(value: ArrayLike, name: str | None = None) -> onnx.TensorProto:
    array = np.asarray(value)
    if array.dtype.kind == "U":
        array = array.astype(object)
    return numpy_helper.from_array(array, name)


def _find_element_type(dtype: DTypeLike) -> int:
    """ONNX's number for a NumPy type. Objects are taken to be strings."""
    if np.dtype(dtype).kind in "UO":
        return onnx.TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _make_value_info(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _find_element_type(dtype), ["rows", *shape])
