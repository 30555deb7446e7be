"""The whole ONNX model: the encoder, the network with its offsets, the decisions, and metadata."""

from collections.abc import Mapping, Sequence

import numpy as np
from google.protobuf.message import EncodeError

from rpb_jax.base.records import to_json
from rpb_jax.data.messages import shorten_error
from rpb_jax.engine.predicting import Predictor
from rpb_jax.exporting import make_export_error
from rpb_jax.exporting.encoding import GraphInput, add_encoder
from rpb_jax.exporting.graph import Graph, as_int64
from rpb_jax.exporting.network import add_network

# How a server must hand over each kind of input.
_INPUT_CONVENTIONS = {
    "numbers": "doubles, with NaN for a missing value",
    "categories": (
        "strings, in any case and with any stray spaces, with the empty string for a missing value"
    ),
    "dates": "doubles: seconds since 1970-01-01 00:00 UTC, with NaN for a missing value",
}


def build_onnx_file(trained: Predictor, input_names: Mapping[str, str], guarantee: str) -> bytes:
    """The content of the ONNX file for a run or a stream with one fixed network.

    Args:
      trained: The run or the stream.
      input_names: For a table, the name to give each column's input, by the column's key.
      guarantee: What is certified in words, for the metadata.
    """
    graph = Graph()
    encoded, inputs = add_encoder(graph, trained.encoder, input_names)
    params = trained._get_fixed_network(stage=None, wanted="export").params
    outputs, width = add_network(graph, trained.network, params, encoded)
    if trained.encoder.classes is None:
        _add_regression_outputs(graph, trained, outputs, width)
    else:
        _add_classifier_outputs(graph, trained, outputs, width)
    graph.add_output("outputs", outputs, np.float32, [width])
    metadata = _make_metadata(trained, inputs, guarantee)
    try:
        return graph.to_model(metadata).SerializeToString()
    except (ValueError, EncodeError) as error:
        cause = f"it does not fit into one file of 2 GB ({shorten_error(error)})"
        raise make_export_error(cause) from error


def compute_due_outputs(trained: Predictor, network_outputs: np.ndarray) -> dict[str, np.ndarray]:
    """What the run makes of its network's outputs: all the file's other outputs, in order."""
    decision = trained._make_decision()
    if trained.encoder.classes is None:
        due = {"prediction": trained._to_predictions(network_outputs, outputs=True)}
        if decision.covering is not None:
            due["interval"] = decision.build_intervals(network_outputs)
        return due
    probabilities = trained._to_scores(network_outputs)
    due = {
        "label": trained.encoder.decode_labels(network_outputs.argmax(axis=1)),
        "probabilities": probabilities,
    }
    if decision.confident is not None:
        due["answered"] = decision.is_answered(probabilities)
    if decision.covering is not None:
        due["label_set"] = decision.build_sets(probabilities)
    return due


def _add_regression_outputs(graph: Graph, trained: Predictor, outputs: str, width: int) -> None:
    """Adds the output `prediction`, and `interval` if a coverage is certified."""
    half_width = trained._make_decision().covering
    in_doubles = graph.cast(outputs, np.float64)
    shape = [width] if width > 1 else []
    graph.add_output("prediction", graph.reshape(outputs, shape), np.float32, shape)
    if half_width is not None:
        interval = graph("Add", in_doubles, np.array([-half_width, half_width]))
        graph.add_output("interval", interval, np.float64, [2])


def _add_classifier_outputs(graph: Graph, trained: Predictor, logits: str, width: int) -> None:
    """Adds `label` and `probabilities`, and `answered` and `label_set` if they are certified."""
    decision = trained._make_decision()
    labels = trained.encoder.decode_labels(np.arange(width))
    in_doubles = graph.cast(logits, np.float64)
    best_class = graph("ArgMax", logits, axis=1, keepdims=0)
    probabilities = graph("Softmax", in_doubles, axis=1)
    graph.add_output("label", graph("Gather", labels, best_class), labels.dtype)
    graph.add_output("probabilities", probabilities, np.float64, [width])
    if decision.confident is not None:
        highest = graph("ReduceMax", probabilities, as_int64(1), keepdims=0)
        is_answered = graph("GreaterOrEqual", highest, np.float64(decision.confident))
        graph.add_output("answered", is_answered, bool)
    if decision.covering is not None:
        is_in_set = graph("GreaterOrEqual", probabilities, np.float64(decision.covering))
        graph.add_output("label_set", is_in_set, bool, [width])


def _make_metadata(
    trained: Predictor, inputs: Sequence[GraphInput], guarantee: str
) -> dict[str, str]:
    """The file's metadata: the guarantee in words, and the other entries as JSON."""
    descriptions = []
    for each in inputs:
        fields = {name: value for name, value in each._asdict().items() if value is not None}
        descriptions.append(fields | {"given_as": _INPUT_CONVENTIONS[each.kind]})
    metadata = {
        "guarantee": guarantee,
        "certificate": trained.certificate.to_json(),
        "inputs": to_json(descriptions),
        "classes": to_json(trained.encoder.classes),
    }
    if trained.encoder.public_columns:
        metadata["public_columns"] = to_json(trained.encoder.public_columns)
    return metadata
