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
from rpb_jax.engine.comparing import ComparisonRecord, Labels, Queue
from rpb_jax.store.directory import CERTIFICATE, Directory, Kind

_RECORD = Kind.COMPARISON.manifest
_ORDER = "order.npz"
# Named by its content, so that the certificate's own file is there whenever a process is killed.
_EVIDENCE = re.compile(r"evidence_[0-9a-f]{16}\.npz")
_ARRAYS = ("positions", "labelled", "excess", "saving")


class StoredComparison(NamedTuple):
    """All that a comparison's directory holds."""

    record: ComparisonRecord
    queue: Queue
    labels: Labels
    evidence: tuple[Disagreements, ...]
    certificate: ComparisonCertificate


def read(directory: Directory) -> StoredComparison:
    """Checks the files' hashes, and recomputes every bound from the evidence."""
    stated = directory.certificate(Kind.COMPARISON, ComparisonCertificate)
    record = directory.record(_RECORD, ComparisonRecord)
    names = [name for name in stated.files if _EVIDENCE.fullmatch(name)]
    if len(names) != 1:
        directory.refuse(["it does not name its one file of evidence"])
    directory.check_hashes([_ORDER, *names], stated.files)
    order = directory.arrays(_ORDER)
    arrays = directory.arrays(names[0])
    try:
        answers = tuple(order[f"answers/{index}"] for index in range(len(record.models)))
        queue = Queue(order["rows"], order["positions"], answers)
        labels = Labels(arrays["labels"], arrays["is_entered"])
        evidence = tuple(_unpack(arrays, index) for index in range(len(record.plan.candidates)))
    except KeyError as error:
        raise RpbError(f"{directory} is damaged: it lacks the array {error}") from error
    recomputed = record.certify(evidence, stated.margin, stated.old_bound)
    directory.confirmed(stated, recomputed)
    return StoredComparison(record, queue, labels, evidence, stated)


def read_if_finished(directory: Directory) -> StoredComparison | None:
    """The comparison, or None if no call has ended here yet. Refuses a directory in other use."""
    if directory.kind is not Kind.COMPARISON:
        directory.refuse_foreign_files(also=[_ORDER])
        return None
    if directory.has(CERTIFICATE):
        return read(directory)
    return None


def write_start(directory: Directory, record: ComparisonRecord, queue: Queue) -> None:
    """Stores what the first call fixes. After a call that was cut off, it must be the same."""
    if directory.kind is Kind.COMPARISON:
        try:
            begun = directory.record(_RECORD, ComparisonRecord)
        except RpbError as error:
            raise RpbError(f"{error}. If it is your own, choose another directory") from error
        if _identify(begun) != _identify(record):
            raise directory.holding_another(Kind.COMPARISON, "another pool, models or settings")
    directory.write(_RECORD, to_json(record))
    answers = {f"answers/{index}": own for index, own in enumerate(queue.answers)}
    directory.write_arrays(_ORDER, {"rows": queue.rows, "positions": queue.positions, **answers})


def write_result(
    directory: Directory,
    labels: Labels,
    evidence: Sequence[Disagreements],
    certificate: ComparisonCertificate,
) -> ComparisonCertificate:
    """Replaces the earlier result. Returns the certificate with its files' hashes."""
    arrays = {"labels": labels.values, "is_entered": labels.is_entered}
    for index, own in enumerate(evidence):
        arrays |= {f"{name}/{index}": getattr(own, name) for name in _ARRAYS}
        arrays[f"counts/{index}"] = np.array(dataclasses.astuple(own.counts), np.int64)
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).data)
    name = f"evidence_{digest.hexdigest()[:16]}.npz"
    directory.write_arrays(name, arrays)
    sealed = directory.write_certificate(certificate, [_RECORD, _ORDER, name])
    for path in directory.path.iterdir():
        if _EVIDENCE.fullmatch(path.name) and path.name != name:
            directory.remove(path.name)
    return sealed


def _identify(record: ComparisonRecord) -> tuple[object, ...]:
    models = [model.fingerprint for model in record.models]
    plan = record.plan
    return record.fingerprint, models, record.seed, plan.loss, plan.delta, plan.delta_mc


def _unpack(arrays: dict[str, np.ndarray], index: int) -> Disagreements:
    fields = {name: arrays[f"{name}/{index}"] for name in _ARRAYS}
    return Disagreements(**fields, counts=Counts(*arrays[f"counts/{index}"].tolist()))
