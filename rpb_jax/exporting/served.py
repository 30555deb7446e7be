"""The whole ONNX model: the encoder, the network with its offsets, the decision, and metadata."""

from collections.abc import Mapping

import numpy as np
from google.protobuf.message import EncodeError

from rpb_jax.base.records import to_json
from rpb_jax.certificates.base_certificate import closing_words
from rpb_jax.data.messages import first_line
from rpb_jax.engine.predicting import Predictor
from rpb_jax.exporting import refusal
from rpb_jax.exporting.encoding import add_encoder
from rpb_jax.exporting.graph import Graph, integers
from rpb_jax.exporting.network import add_network

_CONVENTIONS = {
    "numbers": "doubles, with NaN for a gap",
    "categories": "strings, in any case and with any stray spaces, with the empty string for a gap",
    "dates": "doubles: seconds since 1970-01-01 00:00 UTC, with NaN for a gap",
}


def build(trained: Predictor, names: Mapping[str, str]) -> bytes:
    """The file's content. Its inputs have these names."""
    graph, certificate, encoder = Graph(), trained.certificate, trained.encoder
    encoded, inputs = add_encoder(graph, encoder, names)
    params = trained._fixed(None, "export").params
    outputs, width = add_network(graph, trained.network, params, encoded)
    decision, scores = trained._decision(), graph.cast(outputs, np.float64)
    if encoder.classes is None:
        shape = [width] * (width > 1)
        graph.output("prediction", graph.reshape(outputs, shape), np.float32, shape)
        if decision.covering is not None:
            ends = np.array([-decision.covering, decision.covering])
            graph.output("interval", graph("Add", scores, ends), np.float64, [2])
    else:
        labels = encoder.decode_labels(np.arange(width))
        best, scores = (
            graph("ArgMax", outputs, axis=1, keepdims=0),
            graph("Softmax", scores, axis=1),
        )
        graph.output("label", graph("Gather", labels, best), labels.dtype)
        graph.output("probabilities", scores, np.float64, [width])
        if decision.confident is not None:
            highest = graph("ReduceMax", scores, integers(1), keepdims=0)
            answered = graph("GreaterOrEqual", highest, np.float64(decision.confident))
            graph.output("answered", answered, bool)
        if decision.covering is not None:
            sets = graph("GreaterOrEqual", scores, np.float64(decision.covering))
            graph.output("label_set", sets, bool, [width])
    graph.output("outputs", outputs, np.float32, [width])
    metadata = {
        "guarantee": "\n".join(closing_words(certificate)),
        "certificate": certificate.to_json(),
        "inputs": to_json([each | {"given_as": _CONVENTIONS[each["kind"]]} for each in inputs]),
        "classes": to_json(encoder.classes),
    }
    if encoder.public_columns:
        metadata["public_columns"] = to_json(encoder.public_columns)
    try:
        return graph.model(metadata).SerializeToString()
    except (ValueError, EncodeError) as error:
        raise refusal(f"it does not fit into one file of 2 GB ({first_line(error)})") from error


def decided(trained: Predictor, outputs: np.ndarray) -> list[np.ndarray]:
    """What the graph's outputs but the last must be, if the network gives these."""
    decision, scores = trained._decision(), trained._scores(outputs)
    if trained.encoder.classes is None:
        intervals = [] if decision.covering is None else [decision.intervals(outputs)]
        return [trained._predictions(outputs, outputs=True), *intervals]
    answered = [] if decision.confident is None else [decision.answered(scores)]
    sets = [] if decision.covering is None else [decision.sets(scores)]
    return [trained.encoder.decode_labels(outputs.argmax(axis=1)), scores, *answered, *sets]
