"""Reads a finished directory of any kind, and checks it without the data or the model."""

from typing import Any, NamedTuple

from rpb_jax.store import comparisons, predictions, runs, streams
from rpb_jax.store.directory import Directory, DirectoryKind


class StoredResult(NamedTuple):
    """What a finished directory states. The types depend on the directory's kind.

    Attributes:
      record: What was recorded at its start: a `RunManifest`, a `StreamManifest`, a
        `PredictionRecord` or a `ComparisonRecord`.
      certificate: Its certificate.
    """

    record: Any
    certificate: Any


def read_stored_result(directory: Directory) -> StoredResult:
    """Reads a finished directory. Refuses it unless its hashes, KLs and bounds check out."""
    kind = directory.kind
    if kind is DirectoryKind.COMPARISON:
        comparison = comparisons.read_comparison(directory)
        return StoredResult(comparison.record, comparison.certificate)
    if kind is DirectoryKind.PREDICTIONS:
        return StoredResult(*predictions.read_certified_predictions(directory))
    if kind is DirectoryKind.STREAM:
        return StoredResult(*streams.read_stream(directory))
    run = runs.read_run_records(directory)
    return StoredResult(run.manifest, run.certificate)
