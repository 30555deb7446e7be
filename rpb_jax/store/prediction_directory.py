"""The directory of a certificate for stored predictions: one record of counts, and the result."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator

from rpb_jax import files
from rpb_jax.bounds._values import STEPS
from rpb_jax.certificates import Certificate, Confusion, Counts, certify_tables
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.predictions import PredictedLosses, consistent
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.certificates.wording import ZERO_ONE
from rpb_jax.data import Reading
from rpb_jax.errors import RpbError
from rpb_jax.formats import FORMATS, PRESENT, Format
from rpb_jax.store import checks, layout, records


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionRecord:
    """What was asked of stored predictions, and what was counted. It holds no row.

    Attributes:
      dataset: The data's name, for the reader; `fingerprint` identifies them.
      read_options: The options that the table was read with.
      label_column: What the labels are called.
      group_column: What the groups are called, or None.
      fingerprint: The hash of all rows.
      rows: Their number.
      seed: Chooses the row of each group, together with the fingerprint.
      declared_classes: Whether the user declared the classes.
      delta: δ.
      delta_mc: δ′, which joins δ.
      questions: The claims that were asked for, with the classes and the subgroups.
      assumptions: What is taken on trust, in sentences.
      confusions: For each column of predictions, its confusion tables.
      paired: For two columns, how often neither, only the first, only the second and both err.
      reading: What was understood of the source. Formats before 3 have none.
      losses: The values of another loss than 0-1, if that is what is certified.
      score_columns: By class, the columns of the scores that gave the predictions, if any did.
      trials: The evidence for the aims among the questions.
      model_file: The name and SHA-256 of the model's file, if the user gave one.
    """

    format_version: int = PRESENT.version
    dataset: str
    read_options: dict[str, str]
    label_column: str
    group_column: str | None
    fingerprint: str
    rows: int
    seed: int
    declared_classes: bool
    delta: float
    delta_mc: float
    questions: Questions
    assumptions: tuple[str, ...]
    confusions: dict[str, tuple[Confusion, ...]]
    paired: Counts | None
    reading: Reading | None = None
    losses: PredictedLosses | None = None
    score_columns: dict[str, str] | None = None
    trials: tuple[Trial, ...] = ()
    model_file: dict[str, str] | None = None

    @property
    def format(self) -> Format:
        """The rules by which it was counted."""
        return FORMATS[self.format_version]

    @property
    def models(self) -> list[str]:
        """The names of the columns of predictions."""
        return list(self.confusions if self.losses is None else self.losses.values)

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return ZERO_ONE if self.losses is None else self.losses.name

    def certificate(self) -> Certificate:
        """The certificate that these counts give."""
        certificate = certify_tables(
            self.confusions,
            self.questions,
            paired=self.paired,
            delta=self.delta,
            delta_mc=self.delta_mc,
            unit=self.group_column,
            assumptions=self.assumptions,
            fingerprints={"predictions": self.fingerprint},
            losses=self.losses,
            trials=self.trials,
        )
        return dataclasses.replace(certificate, model_file=self.model_file)

    def differences(self, other: "PredictionRecord") -> Iterator[str]:
        """What is not the same in the other record. Where the rows came from is no matter."""
        said, found = (
            {
                "fingerprint": record.fingerprint,
                "prediction columns": record.models,
                "loss": record.loss,
                "confidence": round(1 - record.delta - record.delta_mc, 12),
                **records.as_plain(record),
                **dict.fromkeys(
                    (
                        "dataset",
                        "read_options",
                        "label_column",
                        "reading",
                        "format_version",
                        "losses",
                        "score_columns",
                        "assumptions",
                    )
                ),
            }
            for record in (self, other)
        )
        for where, was, now in records.differences(said, found):
            yield "other data" if where == "fingerprint" else f"{where} = {was}, not {now}"
        if self.losses and other.losses:
            # Other hardware may round a loss into the next step of the grid.
            for one, two in zip(
                self.losses.values.values(), other.losses.values.values(), strict=False
            ):
                if one.total != two.total or one.distance(two) > one.total / STEPS:
                    yield f"a mean loss of {one.mean:.6f}, not {two.mean:.6f}"
            was, now = (e.baseline.error if e.baseline else 0 for e in (self.losses, other.losses))
            if abs(was - now) > 1 / STEPS:
                yield f"a baseline of {was}, not {now}"


def write(workdir: pathlib.Path, record: PredictionRecord, certificate: Certificate) -> Certificate:
    """Stores both, or checks that they are there. Returns the certificate with its file's hash."""
    is_finished = layout.holds_predictions(workdir) and (workdir / layout.CERTIFICATE).exists()
    with contextlib.nullcontext() if is_finished else records.locked(workdir):
        if layout.holds_predictions(workdir):
            try:
                stored = records.read_record(workdir / layout.PREDICTIONS, PredictionRecord)
            except RpbError as error:
                raise RpbError(f"{error}. If it is your own, choose another directory") from error
            for difference in stored.differences(record):
                raise layout.holding_another(workdir, f"a certificate with {difference}")
            if (workdir / layout.CERTIFICATE).exists():
                return read(workdir)[1]
        else:
            layout.refuse_foreign_files(workdir)
            records.write_record(workdir / layout.PREDICTIONS, record)
        hashes = checks.hashes(workdir, [layout.PREDICTIONS])
        certificate = dataclasses.replace(certificate, files=hashes)
        files.write_text(workdir / layout.CERTIFICATE, certificate.to_json())
    return certificate


def read(workdir: pathlib.Path) -> tuple[PredictionRecord, Certificate]:
    """Checks the record's hash, and recomputes every bound from its counts."""
    if not (workdir / layout.CERTIFICATE).exists():
        raise RpbError(f"the certificate in {workdir} is unfinished: repeat `rpb certify`")
    stated = records.read_record(workdir / layout.CERTIFICATE, Certificate)
    checks.check_hashes(workdir, [layout.PREDICTIONS], stated.files)
    record = records.read_record(workdir / layout.PREDICTIONS, PredictionRecord)
    # An earlier release may have stated a claim more weakly, or twice.
    tidied = dataclasses.replace(stated, claims=consistent(stated.claims))
    checked = checks.checked_certificate(workdir, tidied, record.certificate())
    return record, dataclasses.replace(checked, claims=stated.claims)
