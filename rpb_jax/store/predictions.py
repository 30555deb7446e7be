"""The files of a certificate for stored predictions: one record of counts, and the result."""

import contextlib
import dataclasses

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.predictions import consistent
from rpb_jax.data.copies import CopyRule
from rpb_jax.engine.stored_predictions import PredictionRecord
from rpb_jax.store.directory import CERTIFICATE, Directory, Kind

_RECORD = Kind.PREDICTIONS.manifest


def write(directory: Directory, record: PredictionRecord, certificate: Certificate) -> Certificate:
    """Stores both, or checks that they are there. Returns the certificate with its file's hash.

    Only the margin of a finished certificate may change.
    """
    is_finished = directory.kind is Kind.PREDICTIONS and directory.has(CERTIFICATE)
    only_reads = is_finished and certificate.margin is None
    with contextlib.nullcontext() if only_reads else directory.locked():
        if directory.kind is Kind.PREDICTIONS:
            for difference in _read_record(directory).differences(record):
                raise directory.holding_another(Kind.PREDICTIONS, difference)
        else:
            directory.refuse_foreign_files()
            directory.write(_RECORD, to_json(record))
        if directory.has(CERTIFICATE):
            stated = read(directory)[1]
            if certificate.margin in (None, stated.margin):
                return stated
            certificate = stated.with_margin(certificate.margin)
        return directory.write_certificate(certificate, [_RECORD])


def read_copy_rule(directory: Directory | None) -> CopyRule | None:
    """The rule by which the directory's rows were counted; None if it holds no predictions."""
    if directory is None or directory.kind is not Kind.PREDICTIONS:
        return None
    return _read_record(directory).copy_rule


def _read_record(directory: Directory) -> PredictionRecord:
    try:
        return directory.record(_RECORD, PredictionRecord)
    except RpbError as error:
        raise RpbError(f"{error}. If it is your own, choose another directory") from error


def read(directory: Directory) -> tuple[PredictionRecord, Certificate]:
    """Checks the record's hash, and recomputes every bound from its counts."""
    stated = directory.certificate(Kind.PREDICTIONS, Certificate)
    record = directory.record(_RECORD, PredictionRecord)
    # An earlier release may have stated a claim more weakly, or twice.
    tidied = dataclasses.replace(stated, claims=consistent(stated.claims))
    directory.confirmed(tidied, record.certificate().with_margin(stated.margin))
    return record, stated
