"""Reads a finished directory of any kind, and checks it without the data or the model."""

from typing import Any

from rpb_jax.store import comparisons, predictions, runs, streams
from rpb_jax.store.directory import Directory, Kind


def read(directory: Directory) -> tuple[Any, Any]:
    """What was recorded at its start, and its certificate, if the hashes, KLs and bounds hold.

    The first is a `RunManifest`, a `StreamManifest`, a `PredictionRecord` or a `ComparisonRecord`.
    """
    if directory.kind is Kind.COMPARISON:
        stored = comparisons.read(directory)
        return stored.record, stored.certificate
    if directory.kind is Kind.PREDICTIONS:
        return predictions.read(directory)
    if directory.kind is Kind.STREAM:
        return streams.read(directory)
    manifest, _, certificate = runs.read(directory)
    return manifest, certificate
