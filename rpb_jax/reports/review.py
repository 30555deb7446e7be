"""What a reviewer checks: every input of the model, and the hashes of the data and the model."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from rpb_jax.base.errors import make_printable
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.data.spelling import make_column_key
from rpb_jax.reports.subject import Subject

# The kinds of a `Reading`'s columns that a model does not see.
_UNSEEN_KINDS = ("ignored", "groups", "subgroups")
_FINGERPRINT_TITLES = {
    "train": "The data",
    "test": "The test set",
    "predictions": "Labels and predictions",
}
# The names of a directory's files, and what a reviewer would call them.
_BATCH_FILES = {r"batches/batch_(\d+)\.json": r"Batch \1"}
_TRAINED_FILE = r"posteriors/stage_([1-9]\d*)\.npz"
_MODEL_FILES = {
    r"preprocessing\.json": "Preprocessing",
    r"posteriors/frozen\.npz": "Weights that are never trained",
    r"posteriors/stage_0\.npz": "Weights before training",
    _TRAINED_FILE: r"Trained weights \1",
    r"posteriors/network_(\d+)\.npz": r"Drawn network \1",
}
_HOLDOUT_FILES = _MODEL_FILES | {_TRAINED_FILE: "Trained weights"}


class InputColumn(NamedTuple):
    """A column as its file spells it, and whether it nearly decides the label alone."""

    name: str
    is_decisive: bool = False


class TitledHash(NamedTuple):
    """A SHA-256, and what it is of."""

    title: str
    digest: str


def group_inputs_by_kind(subject: Subject) -> dict[str, list[InputColumn]]:
    """The columns that a model which was trained here sees, by kind, such as numbers."""
    if subject.encoder is None or subject.encoder.columns is None:
        return {}
    reading = subject.readings[0]
    if reading is None:  # The first release stored the names in lower case alone.
        return {"columns": [InputColumn(make_printable(name)) for name in subject.encoder.columns]}
    # A stream's column may have proved decisive in any batch.
    decisive: set[str] = set()
    for of_batch in subject.readings:
        if of_batch is not None:
            decisive.update(make_column_key(name) for name in of_batch.decisive)
    return {
        kind: [
            InputColumn(make_printable(name), make_column_key(name) in decisive) for name in names
        ]
        for kind, names in reading.columns.items()
        if kind not in _UNSEEN_KINDS
    }


def list_inputs(subject: Subject) -> list[InputColumn]:
    """The columns that a model which was trained here sees; none if it has no table."""
    return [column for columns in group_inputs_by_kind(subject).values() for column in columns]


def list_decisive_inputs(subject: Subject) -> list[InputColumn]:
    """The inputs that nearly decide the label alone, and so may have leaked it."""
    return [column for column in list_inputs(subject) if column.is_decisive]


def list_unseen_columns(subject: Subject) -> list[str]:
    """The table's columns that the model does not see, but for the label."""
    reading = subject.readings[0]
    columns = {} if reading is None else reading.columns
    return [make_printable(name) for kind in _UNSEEN_KINDS for name in columns.get(kind, ())]


def list_data_hashes(subject: Subject) -> list[TitledHash]:
    """The fingerprints of the examples. A stream's are in the records of its batches."""
    certificate = subject.certificate
    if isinstance(certificate, Certificate):
        fingerprints = certificate.fingerprints.items()
        return [
            TitledHash(_FINGERPRINT_TITLES.get(name, name), digest) for name, digest in fingerprints
        ]
    return _pick_file_hashes(certificate.files, _BATCH_FILES)


def list_model_hashes(subject: Subject) -> list[TitledHash]:
    """The hashes of the files with the weights and the preprocessing, or of the user's own file."""
    certificate = subject.certificate
    if isinstance(certificate, Certificate) and certificate.model_file is not None:
        return [
            TitledHash(
                make_printable(certificate.model_file["name"]), certificate.model_file["sha256"]
            )
        ]
    if certificate.is_holdout:
        return _pick_file_hashes(certificate.files, _HOLDOUT_FILES)
    return _pick_file_hashes(certificate.files, _MODEL_FILES)


def _pick_file_hashes(files: Mapping[str, str], titles: Mapping[str, str]) -> list[TitledHash]:
    """The hashes of the files whose names match a pattern of `titles`, under its title."""
    found = []
    for pattern, title in titles.items():
        for name, digest in files.items():
            match = re.fullmatch(pattern, name)
            if match:
                found.append(TitledHash(match.expand(title), digest))
    return found
