"""A stream's budget, evidence and certificate, as they are stored.

Pickles name these classes by this module, and stored files hold the names of their fields.
"""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from typing import Literal

from rpb_jax.base.arguments import (
    FromZeroToOne,
    NaturalNumber,
    WholeNumber,
    check_fields,
    check_instance,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.base_certificate import (
    BaseCertificate,
    CertificateKind,
    Rows,
    resolve_stage,
)
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import Counts, LossValues
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, check_budget, compute_confidence
from rpb_jax.certificates.wording import (
    format_rounded_up,
    format_table_cell,
    get_terms,
    name_stage_classifier,
)

_STREAM_ASSUMPTIONS = (
    "The examples of all batches are independent draws from one distribution, and so are future "
    "ones.",
    "The budget, the model, its first prior and the seed were fixed before any result on these "
    "examples was seen.",
    "Every batch entered once: none was dropped, repeated or rolled back because of its contents "
    "or its scores.",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamBudget:
    """What a stream declares before its first batch, and can never change.

    Attributes:
      horizon: The most stages that it will have, each with 1/horizon of δ and δ′. With None
        there is no limit, and stage t gets 1/(t(t+1)).
      delta: δ, for all stages and dates together.
      delta_mc: δ′, likewise.
      draws: The classifiers drawn for each example. A single network always has 1.
      gamma: The γ of B_t.
      inequality: "split_kl" or "betting".
      classifier: "randomized", or "single" for one network drawn from each posterior.
      keeps_values: Whether the bets are on the values of a real-valued loss, as in `Plan`. A
        stream's first batch sets it, from the loss's type alone.
    """

    horizon: NaturalNumber | None = None
    delta: float = DELTA
    delta_mc: float = DELTA_MC
    draws: NaturalNumber = 1
    gamma: FromZeroToOne = 0.5
    inequality: Literal["split_kl", "betting"] = "split_kl"
    classifier: Literal["randomized", "single"] = "randomized"
    keeps_values: bool = False

    def __post_init__(self) -> None:
        """Refuses settings that do not fit, and sets `draws` to 1 for a single network."""
        check_fields(self)
        check_budget(self.delta, self.delta_mc)
        if self.keeps_values and self.inequality != "betting":
            raise RpbError("only betting can keep the values of a loss")
        if self.classifier == "single":
            object.__setattr__(self, "draws", 1)

    def weight(self, t: int) -> Fraction:
        """Returns stage t's fraction of δ and δ′. Refuses a stage past the horizon."""
        if self.horizon is None:
            return Fraction(1, t * (t + 1))
        if t > self.horizon:
            raise RpbError(
                f"the stream declared a horizon of {self.horizon} stages and has them all: more "
                "batches can only be scored (--score_only)"
            )
        return Fraction(1, self.horizon)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchEvidence:
    """What one update measured.

    Attributes:
      n: The batch's examples.
      n_reserved: Those of a first batch that preprocessing was fitted on, and that are not scored.
      kl: The KL of the stage that was trained on this batch; None if it was only scored.
      counts: The outcomes on this batch, by stage. A stage that is left out is retired for good.
      test_error: The new stage's error on a test set. No bound uses it.
      log_ratio: That of the new stage's drawn network, if a single network is certified.
      deployed_errors: The errors, over all draws, of the stage that was the best before this batch.
        The drift alarm needs them if that stage is not among `counts`.
      assumptions: What the user declared about it, in sentences.
      class_counts: How many of the batch's examples have each class, for the baseline.
      fingerprint: A hash of the batch.
      values: The losses behind `counts`, by stage, if the budget keeps values.
      baseline: For a regression, how the stream's constant answer did on this batch.
    """

    n: NaturalNumber
    n_reserved: WholeNumber = 0
    kl: float | None
    counts: dict[int, Counts]
    test_error: float | None = None
    log_ratio: float | None = None
    deployed_errors: WholeNumber | None = None
    class_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    fingerprint: str | None = None
    values: dict[int, LossValues] = dataclasses.field(default_factory=dict)
    baseline: Baseline | None = None
    assumptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamStage:
    """One stage of a stream, as of the last batch that it was scored on.

    Attributes:
      n_before: The examples that the stream had seen before its batch.
      n_train: The size of the batch that it was trained on.
      n_eval: The examples that it has been scored on: that batch and the later ones.
      n_first: `n_eval` at its first evaluation.
      n_held_out: Those of the later batches alone, which it has never seen.
      held_out_errors: The errors of its draws on them.
      draws: The pairs of classifiers drawn for each example.
      kl: KL(π_t‖π_{t-1}).
      gamma: The γ of `bound`.
      counts: The outcomes on all `n_eval` examples, with π_{t-1} as the reference.
      retired: Whether scoring it has stopped. Its bounds stay valid.
      bound: B_t. This and the next two are the lowest of all dates.
      held_out_bound: The test-set bound from the examples that it has never seen.
      tightest: The lowest bound that was paid for: the recursion's at the best γ, or that one.
      test_error: Its error on a test set. It is no guarantee.
      log_ratio: What a single network pays in place of the KL.
      loss_bets: The bets on its loss, fixed before its own batch. None once it is retired.
      excess_bets: The bets on its excess loss, likewise.
      held_out_bets: The bets of `held_out_bound`, fixed before the first later batch.
      values: The losses behind `counts`, if the budget keeps values. None once it is retired.
      held_out_values: Those of the later batches alone, likewise.
    """

    n_before: int
    n_train: int
    n_eval: int = 0
    n_first: int = 0
    n_held_out: int = 0
    held_out_errors: int = 0
    draws: int
    kl: float
    gamma: float
    counts: Counts = Counts()  # noqa: RUF009 (frozen, so safe to share)
    retired: bool = False
    bound: float = 1.0
    held_out_bound: float = 1.0
    tightest: float = 1.0
    test_error: float | None = None
    log_ratio: float | None = None
    loss_bets: Bets | None = None
    excess_bets: Bets | None = None
    held_out_bets: Bets | None = None
    values: LossValues | None = None
    held_out_values: LossValues | None = None


@dataclasses.dataclass(frozen=True)
class Update:
    """One line of a stream's history: how things stood after one batch.

    Attributes:
      n_seen: The examples in this batch and all before it.
      best_stage: The stage with the lowest bound at that date.
      tightest: That bound.
      test_error: That stage's error on a test set, if it had one.
      error: The error on this batch of the stage that was the best before it; None if unknown.
    """

    n_seen: int
    best_stage: int
    tightest: float
    test_error: float | None
    error: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamCertificate(BaseCertificate):
    """A stream's certificate. With probability `confidence`, all bounds of all dates hold together.

    Attributes:
      best_stage: The stage with the lowest bound, which is the one to deploy; 0 before any batch.
      tightest: Its certified error, or expected loss as a part of 1.
      bound: Its B_t, which is never lower.
      test_error: Its error on a test set. It is no guarantee.
      claims: The claim on its error.
      alarms: Evidence of drift, or a doubt about the data. An alarm stays for good: after it, rely
        on no bound.
      budget: What the stream declared before its first batch.
      stages: Every stage's sums and bounds.
      history: One entry for each batch.
      class_counts: How many of all the examples have each class.
      baseline: How always giving the best single answer does on them.
      assumptions: What is taken on trust, in sentences.
      files: The SHA-256 of every file of the stream's directory that the statement rests on.
    """

    format_version: int = FORMAT_VERSION
    kind: CertificateKind = "stream"
    method: str = "stream"
    delta: float
    delta_mc: float
    confidence: float
    bound: float = 1.0
    tightest: float = 1.0
    train_error: float | None = None
    test_error: float | None = None
    best_stage: int = 0
    loss: str = "zero_one"
    budget: StreamBudget
    stages: tuple[StreamStage, ...] = ()
    history: tuple[Update, ...] = ()
    assumptions: tuple[str, ...] = _STREAM_ASSUMPTIONS
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    claims: tuple[Claim, ...] = ()
    alarms: tuple[Alarm, ...] = ()
    class_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    baseline: Baseline | None = None
    unit: str | None = None

    @classmethod
    def empty(cls, budget: StreamBudget) -> "StreamCertificate":
        """Returns the certificate of a stream that has had no batch yet."""
        check_instance("budget", budget, StreamBudget)
        return cls(
            delta=budget.delta,
            delta_mc=budget.delta_mc,
            confidence=compute_confidence(budget.delta, budget.delta_mc),
            budget=budget,
        )

    @property
    def classifier(self) -> str:
        """What each stage certifies: the "randomized" classifier, or a "single" network."""
        return self.budget.classifier

    def guarantee(self, stage: int | None = None) -> str:
        """States what is certified of a stage, by default the best, in one sentence."""
        if not self.stages:
            return "The stream has had no batch yet, and certifies nothing."
        t = resolve_stage(stage, self.best_stage, self.stages)
        return self._state_guarantee(
            name_stage_classifier(t, self.classifier), self.stages[t - 1].tightest
        )

    def _give_advice(self) -> Iterator[str]:
        """Says which stage to deploy, and how the one deployed so far did on the newest batch."""
        if not self.history:
            return
        newest = self.history[-1]
        if self.best_stage and not self.alarms:
            yield (
                f"After batch {len(self.history)} and {newest.n_seen} examples, deploy stage "
                f"{self.best_stage}."
            )
        if len(self.history) > 1 and newest.error is not None:
            before = self.history[-2]
            terms = get_terms(self)
            yield (
                f"On the newest batch, stage {before.best_stage} had the {terms.measured} "
                f"{terms.format_mean(newest.error)}. Its bound before that was "
                f"{terms.format_bound(before.tightest)}."
            )

    def _tabulate_own_columns(self) -> Rows:
        """Returns a stream's columns of the table of stages, the header first."""
        rows: Rows = [("KL", "B_t", "held_out", "tightest", "test", "")]
        for t, stage in enumerate(self.stages, 1):
            if t == self.best_stage and not self.alarms:
                status = "best"
            elif stage.retired:
                status = "retired"
            else:
                status = ""
            row = (
                f"{stage.kl:.1f}",
                format_rounded_up(stage.bound),
                format_rounded_up(stage.held_out_bound),
                format_rounded_up(stage.tightest),
                format_table_cell(stage.test_error),
                status,
            )
            rows.append(row)
        return rows
