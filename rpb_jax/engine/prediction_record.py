"""The record of a certificate for stored predictions: what was asked, and what was counted."""

import dataclasses
from collections.abc import Iterator

from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.base.records import as_plain, find_changed_entries
from rpb_jax.bounds._values import VALUE_GRID_STEPS
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.prediction_claims import PredictedLosses, certify_tables
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.data import Reading
from rpb_jax.data.copies import CopyRule
from rpb_jax.training.losses import ZERO_ONE

# Where the rows came from is no matter to a certificate, and losses are compared more loosely.
_FIELDS_NOT_COMPARED = (
    "dataset",
    "read_options",
    "label_column",
    "score_columns",
    "reading",
    "assumptions",
    "format_version",
    "losses",
    "declared_classes",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictionRecord:
    """What was asked of stored predictions, and what was counted. It holds no row.

    Attributes:
      format_version: The version of the format in which it was stored.
      dataset: The data's name, for the reader; `fingerprint` identifies them.
      read_options: The options that the table was read with.
      label_column: What the labels are called; None for columns of pass or fail.
      group_column: What the groups are called, or None.
      fingerprint: The hash of all rows.
      rows: Their number.
      copy_rule: The rule by which copies were left out, which finds the same rows again.
      seed: Chooses the row of each group, together with the fingerprint.
      declared_classes: Whether the user declared the classes.
      delta: δ.
      delta_mc: δ′. No classifier is drawn at random here, so it is added to δ.
      questions: The claims that were asked for, with the classes and the subgroups.
      assumptions: What is taken on trust, in sentences.
      confusions: For each column of predictions, its confusion tables.
      paired: For two columns, how often neither, only the first, only the second and both err.
      reading: The account of how the data were read: their rows, columns and form.
      losses: The values of another loss than 0-1, if that is what is certified.
      score_columns: By class, the columns of the scores that gave the predictions, if any did.
      trials: For each threshold that was asked for, the counts at the values that were tried.
      model_file: The name and SHA-256 of the model's file, if the user gave one.
    """

    format_version: int = FORMAT_VERSION
    dataset: str
    read_options: dict[str, str]
    label_column: str | None
    group_column: str | None
    fingerprint: str
    rows: int
    copy_rule: CopyRule = dataclasses.field(default_factory=CopyRule)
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
    def models(self) -> list[str]:
        """The names of the columns of predictions."""
        return list(self.confusions if self.losses is None else self.losses.values)

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return ZERO_ONE.name if self.losses is None else self.losses.name

    @property
    def is_pass_fail(self) -> bool:
        """Whether the rows said if a model passed, and had no labels."""
        return self.label_column is None

    def certify(self) -> Certificate:
        """Computes the certificate from these counts."""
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
        if self.is_pass_fail:
            # The classes "pass" and "fail" only served the counting.
            certificate = dataclasses.replace(
                certificate, classes=(), confusion=None, baseline=None
            )
        return dataclasses.replace(certificate, model_file=self.model_file)

    def list_differences(self, other: "PredictionRecord") -> Iterator[str]:
        """Says in words what is not the same in the other record, such as "seed = 0, not 1"."""
        for where, was, now in find_changed_entries(self._list_compared(), other._list_compared()):
            yield "other data" if where == "fingerprint" else f"{where} = {was}, not {now}"
        if self.losses is not None and other.losses is not None:
            yield from _list_loss_differences(self.losses, other.losses)

    def _list_compared(self) -> dict[str, object]:
        """Returns what two records must share, as plain data. The likeliest causes come first."""
        return {
            "fingerprint": self.fingerprint,
            "prediction columns": self.models,
            "loss": self.loss,
            "confidence": round(1 - self.delta - self.delta_mc, 12),
            **as_plain(self),
            **dict.fromkeys(_FIELDS_NOT_COMPARED),
        }


def _list_loss_differences(stored: PredictedLosses, other: PredictedLosses) -> Iterator[str]:
    """Says in words where losses differ by more than rounding explains.

    Losses are counted on a grid of `VALUE_GRID_STEPS` steps, and other hardware may round one into
    the next.
    """
    for was, now in zip(stored.values.values(), other.values.values(), strict=False):
        if was.total != now.total or was.distance(now) > was.total / VALUE_GRID_STEPS:
            yield f"a mean loss of {was.mean:.6f}, not {now.mean:.6f}"
    stored_baseline = stored.baseline.error if stored.baseline else 0
    other_baseline = other.baseline.error if other.baseline else 0
    if abs(stored_baseline - other_baseline) > 1 / VALUE_GRID_STEPS:
        yield f"a baseline of {stored_baseline}, not {other_baseline}"
