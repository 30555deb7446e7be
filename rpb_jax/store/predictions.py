"""The directory of a certificate for stored predictions: a record of counts, and the result."""

import contextlib
import dataclasses

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.prediction_claims import reconcile_claims
from rpb_jax.data.copies import CopyRule
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.store.directory import CERTIFICATE, Directory, DirectoryKind

_PREDICTION_RECORD = DirectoryKind.PREDICTIONS.manifest


def write_certified_predictions(
    directory: Directory, record: PredictionRecord, certificate: Certificate
) -> Certificate:
    """Stores the record and its certificate, and returns the latter with the record's hash.

    If the directory holds a record already, it must be of the same data and settings, and its
    certificate is returned. Only the margin of that may change.
    """
    is_finished = directory.kind is DirectoryKind.PREDICTIONS and directory.has(CERTIFICATE)
    only_reads = is_finished and certificate.margin is None
    with contextlib.nullcontext() if only_reads else directory.lock():
        if directory.kind is DirectoryKind.PREDICTIONS:
            difference = next(_read_prediction_record(directory).list_differences(record), None)
            if difference is not None:
                raise directory.make_mismatch_error(DirectoryKind.PREDICTIONS, difference)
        else:
            directory.refuse_foreign_files()
            directory.write(_PREDICTION_RECORD, to_json(record))
        if directory.has(CERTIFICATE):
            _, stated = read_certified_predictions(directory)
            if certificate.margin in (None, stated.margin):
                return stated
            certificate = stated.with_margin(certificate.margin)
        return directory.write_certificate(certificate, [_PREDICTION_RECORD])


def read_certified_predictions(directory: Directory) -> tuple[PredictionRecord, Certificate]:
    """Reads the record and the certificate. Checks the hash, and recomputes every bound."""
    stated = directory.read_certificate(DirectoryKind.PREDICTIONS, Certificate)
    record = directory.read_record(_PREDICTION_RECORD, PredictionRecord)
    # An earlier release may have stated a claim more weakly, or twice.
    reconciled = dataclasses.replace(stated, claims=reconcile_claims(stated.claims))
    directory.confirm_certificate(reconciled, record.certify().with_margin(stated.margin))
    return record, stated


def read_copy_rule(directory: Directory | None) -> CopyRule | None:
    """Reads the rule by which copies were left out; None if no predictions are stored here."""
    if directory is None or directory.kind is not DirectoryKind.PREDICTIONS:
        return None
    return _read_prediction_record(directory).copy_rule


def _read_prediction_record(directory: Directory) -> PredictionRecord:
    """Reads the record alone. A file of that name that is none may be the user's own."""
    try:
        return directory.read_record(_PREDICTION_RECORD, PredictionRecord)
    except RpbError as error:
        raise RpbError(f"{error}. If it is your own, choose another directory") from error
