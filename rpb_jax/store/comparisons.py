"""The files of a comparison: its record and order, which never change, and its latest labels."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.certificates.comparison import ComparisonCertificate
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.replacement import Disagreements
from rpb_jax.engine.comparing import ComparisonRecord, Queue, QueueLabels
from rpb_jax.store.directory import CERTIFICATE, Directory, DirectoryKind

_COMPARISON_RECORD = DirectoryKind.COMPARISON.manifest
_ORDER_FILE = "order.npz"
# Named by its content, so that the certificate's own file is there whenever a process is killed.
_EVIDENCE_FILE_PATTERN = re.compile(r"evidence_[0-9a-f]{16}\.npz")
_DISAGREEMENT_ARRAYS = ("positions", "labelled", "excess", "saving")


class StoredComparison(NamedTuple):
    """All that a comparison's directory holds.

    Attributes:
      record: From comparison.json: the settings, and hashes of the pool and the models.
      queue: From order.npz: the disagreements in the order to label them, with the answers.
      labels: From evidence_<hash>.npz: the labels of those rows.
      evidence: From the same file: for each candidate, what the labels show.
      certificate: From certificate.json: the bounds and the verdict.
    """

    record: ComparisonRecord
    queue: Queue
    labels: QueueLabels
    evidence: tuple[Disagreements, ...]
    certificate: ComparisonCertificate


def read_comparison(directory: Directory) -> StoredComparison:
    """Reads a comparison. Checks the files' hashes, and recomputes every bound."""
    stated = directory.read_certificate(DirectoryKind.COMPARISON, ComparisonCertificate)
    record = directory.read_record(_COMPARISON_RECORD, ComparisonRecord)
    names = [name for name in stated.files if _EVIDENCE_FILE_PATTERN.fullmatch(name)]
    if len(names) != 1:
        directory.refuse_if_any(["it does not name its one file of evidence"])
    directory.check_hashes([_ORDER_FILE, *names], stated.files)
    order = directory.read_arrays(_ORDER_FILE)
    arrays = directory.read_arrays(names[0])
    try:
        answers = tuple(order[f"answers/{index}"] for index in range(len(record.models)))
        queue = Queue(order["rows"], order["positions"], answers)
        labels = QueueLabels(arrays["labels"], arrays["is_entered"])
        n_candidates = len(record.plan.candidates)
        evidence = tuple(_unpack_disagreements(arrays, index) for index in range(n_candidates))
    except KeyError as error:
        raise RpbError(f"{directory} is damaged: it lacks the array {error}") from error
    recomputed = record.certify(evidence, stated.margin, stated.old_bound)
    directory.confirm_certificate(stated, recomputed)
    return StoredComparison(record, queue, labels, evidence, stated)


def read_if_finished(directory: Directory) -> StoredComparison | None:
    """Reads the comparison, or returns None if no call of `compare` has ended here yet.

    A directory that holds anything else is refused.
    """
    if directory.kind is not DirectoryKind.COMPARISON:
        directory.refuse_foreign_files(also=[_ORDER_FILE])
        return None
    if directory.has(CERTIFICATE):
        return read_comparison(directory)
    return None


def write_comparison_start(directory: Directory, record: ComparisonRecord, queue: Queue) -> None:
    """Stores the record and the order of the rows, which the first call of `compare` fixes.

    If a call that was cut off left a record, this must have the same pool, models and settings.
    """
    if directory.kind is DirectoryKind.COMPARISON:
        try:
            begun = directory.read_record(_COMPARISON_RECORD, ComparisonRecord)
        except RpbError as error:
            raise RpbError(f"{error}. If it is your own, choose another directory") from error
        if _identify_comparison(begun) != _identify_comparison(record):
            raise directory.make_mismatch_error(
                DirectoryKind.COMPARISON, "another pool, models or settings"
            )
    directory.write(_COMPARISON_RECORD, to_json(record))
    answers = {f"answers/{index}": of_model for index, of_model in enumerate(queue.answers)}
    directory.write_arrays(
        _ORDER_FILE, {"rows": queue.rows, "positions": queue.positions, **answers}
    )


def write_comparison_result(
    directory: Directory,
    labels: QueueLabels,
    evidence: Sequence[Disagreements],
    certificate: ComparisonCertificate,
) -> ComparisonCertificate:
    """Stores the labels, the evidence and the certificate in place of earlier ones.

    The earlier evidence is removed last, so a process that is killed leaves one whole result.
    Returns the certificate with its files' hashes.
    """
    arrays = {"labels": labels.values, "is_entered": labels.is_entered}
    for index, of_model in enumerate(evidence):
        arrays |= {f"{name}/{index}": getattr(of_model, name) for name in _DISAGREEMENT_ARRAYS}
        arrays[f"counts/{index}"] = np.array(dataclasses.astuple(of_model.counts), np.int64)
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).data)
    name = f"evidence_{digest.hexdigest()[:16]}.npz"
    directory.write_arrays(name, arrays)
    sealed = directory.write_certificate(certificate, [_COMPARISON_RECORD, _ORDER_FILE, name])
    for path in directory.path.iterdir():
        if _EVIDENCE_FILE_PATTERN.fullmatch(path.name) and path.name != name:
            directory.remove(path.name)
    return sealed


def _identify_comparison(record: ComparisonRecord) -> tuple[object, ...]:
    """Returns what two records must share to be of the same comparison."""
    models = [model.fingerprint for model in record.models]
    plan = record.plan
    return record.fingerprint, models, record.seed, plan.loss, plan.delta, plan.delta_mc


def _unpack_disagreements(arrays: dict[str, np.ndarray], index: int) -> Disagreements:
    """Takes the evidence of the candidate with this index from the file's arrays."""
    fields = {name: arrays[f"{name}/{index}"] for name in _DISAGREEMENT_ARRAYS}
    return Disagreements(**fields, counts=Counts(*arrays[f"counts/{index}"].tolist()))
