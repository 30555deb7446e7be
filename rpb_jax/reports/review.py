"""What a reviewer checks: every input of the model, and the hashes of the data and the model."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from rpb_jax.base.errors import printable
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.data.spelling import column_key
from rpb_jax.reports.subject import Subject

# The kinds of a `Reading`'s columns that a model does not see.
_NO_INPUTS = ("ignored", "groups", "subgroups")
_DATA = {"train": "The data", "test": "The test set", "predictions": "Labels and predictions"}
# The names of a directory's files, and what a reviewer would call them.
_BATCH_FILES = {r"batches/batch_(\d+)\.json": r"Batch \1"}
_MODEL_FILES = {
    r"preprocessing\.json": "Preprocessing",
    r"posteriors/frozen\.npz": "Fixed weights",
    r"posteriors/stage_0\.npz": "Starting weights",
    r"posteriors/stage_([1-9]\d*)\.npz": r"Trained weights \1",
    r"posteriors/network_(\d+)\.npz": r"Drawn network \1",
}


class Input(NamedTuple):
    """A column as its file spells it, and whether it nearly decides the label alone."""

    name: str
    is_decisive: bool = False


class Hash(NamedTuple):
    """A SHA-256, and what it is of."""

    title: str
    digest: str


def inputs(subject: Subject) -> dict[str, list[Input]]:
    """The columns that a model which was trained here sees, by what they became."""
    if subject.encoder is None or subject.encoder.columns is None:
        return {}
    reading = subject.readings[0]
    if reading is None:  # The first release stored the names in lower case alone.
        return {"columns": [Input(printable(name)) for name in subject.encoder.columns]}
    readings = (each for each in subject.readings if each is not None)
    decisive = {column_key(name) for each in readings for name in each.decisive}
    return {
        kind: [Input(printable(name), column_key(name) in decisive) for name in names]
        for kind, names in reading.columns.items()
        if kind not in _NO_INPUTS
    }


def decisive_inputs(subject: Subject) -> list[Input]:
    return [each for kind in inputs(subject).values() for each in kind if each.is_decisive]


def unseen_columns(subject: Subject) -> list[str]:
    """The table's other columns, but for the label."""
    reading = subject.readings[0]
    columns = {} if reading is None else reading.columns
    return [printable(name) for kind in _NO_INPUTS for name in columns.get(kind, ())]


def hashes_of_data(subject: Subject) -> list[Hash]:
    """The fingerprints of the examples. A stream's are in the records of its batches."""
    certificate = subject.certificate
    if isinstance(certificate, Certificate):
        fingerprints = certificate.fingerprints.items()
        return [Hash(_DATA.get(name, name), digest) for name, digest in fingerprints]
    return _hashes_of_files(certificate.files, _BATCH_FILES)


def hashes_of_model(subject: Subject) -> list[Hash]:
    """Those of the files that hold the weights and the preprocessing, or of the user's own file."""
    certificate = subject.certificate
    if isinstance(certificate, Certificate) and certificate.model_file is not None:
        return [Hash(printable(certificate.model_file["name"]), certificate.model_file["sha256"])]
    return _hashes_of_files(certificate.files, _MODEL_FILES)


def _hashes_of_files(files: Mapping[str, str], titles: Mapping[str, str]) -> list[Hash]:
    found = []
    for pattern, title in titles.items():
        for name, digest in files.items():
            match = re.fullmatch(pattern, name)
            if match:
                found.append(Hash(match.expand(title), digest))
    return found
