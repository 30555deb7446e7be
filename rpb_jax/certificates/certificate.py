"""The certificate, as it is stored, and its wording."""

import abc
import dataclasses
import typing
from collections.abc import Sequence
from typing import Any

import msgspec

from rpb_jax.certificates import checks
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.ledger import Share
from rpb_jax.certificates.plan import Reference, Span
from rpb_jax.certificates.wording import classifier_name, guarantee, percent, rounded_up
from rpb_jax.errors import RpbError

FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageCertificate:
    """One stage: its part of the plan, its evidence and its bounds.

    Attributes:
      n_train: The size of its chunk.
      n_eval: The number of examples that it was evaluated on, n_t.
      draws: The pairs of classifiers drawn for each of them.
      kl: KL(π_t‖π_{t-1}); None for a deterministic stage.
      gamma: The plan's γ.
      reference: What its loss was compared with.
      train: Its chunk, as positions in the shuffled data.
      evaluate: Its evaluation examples, likewise.
      counts: The outcomes; None if it was not evaluated.
      empirical_excess: The mean of ℓ − γℓ′ over the counts.
      excess_bound: E_t, the bound on the true excess loss.
      reference_bound: The bound on the reference's error that B_t builds on.
      bound: B_t, at the plan's γ.
      tightest: The bound from the same evidence at the best γ.
      test_error: The posterior's error on the test set. It is no guarantee.
      log_ratio: What a single network pays in place of the KL.
      loss_bets: The plan's bets on the loss, if it has any.
      excess_bets: Its bets on the excess loss, likewise.
    """

    n_train: int
    n_eval: int
    draws: int
    kl: float | None
    gamma: float
    reference: Reference
    train: Span
    evaluate: Span | None
    counts: Counts | None
    empirical_excess: float | None = None
    excess_bound: float | None = None
    reference_bound: float | None = None
    bound: float
    tightest: float
    test_error: float | None
    log_ratio: float | None = None
    loss_bets: Bets | None = None
    excess_bets: Bets | None = None


@dataclasses.dataclass(frozen=True)
class MeanNetworkBound:
    """A separate statement: a test-set bound on the network of the posterior's mean weights."""

    n_test: int
    test_error: float
    bound: float
    confidence: float

    def statement(self) -> str:
        """The statement in words."""
        level = percent(self.confidence)
        return (
            f"The network of mean weights is not the certified classifier. As a separate statement "
            f"at {level} confidence, its error of {self.test_error:.4f} on {self.n_test} test "
            f"examples bounds its own true error by {rounded_up(self.bound)}."
        )


class Stated(abc.ABC):
    """How the certificates of runs and of streams are stored and shown."""

    alarms: tuple[Alarm, ...]

    @abc.abstractmethod
    def guarantee(self, stage: int | None = None) -> str:
        """What is certified of a stage, in one sentence."""

    def statement(self, stage: int | None = None) -> str:
        """Any alarm, then what is guaranteed, of which classifier and at what confidence.

        Args:
          stage: By default the stage that `tightest` is about.
        """
        return " ".join([*map(str, self.alarms), self.guarantee(stage)])

    def to_json(self) -> str:
        """The text of `certificate.json`."""
        return to_json(self)

    def __str__(self) -> str:
        return self.statement()

    def _repr_html_(self) -> str:
        from rpb_jax.certificates.summary import as_html  # That module imports this one.

        return as_html(typing.cast(Any, self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certificate(Stated):
    """With probability `confidence`, all claims and the bounds of all stages hold together.

    Attributes:
      tightest: The certified error, of the last stage.
      bound: That stage's B_T, which is never lower.
      test_error: Its error on the test set. It is no guarantee.
      stages: Every stage's evidence and bounds. A certificate of stored predictions has none.
      best_stage: The stage with the lowest bound. It may be used in place of the last.
      classifier: "randomized", or "single" for a classifier that always answers the same.
      claims: The guarantees about the last stage. The first is `tightest`.
      alarms: Evidence that contradicts the certificate. If there is any, do not rely on it.
      ledger: The shares of δ and δ′.
      classes: The names of the classes, by index.
      confusion: The last stage's outcomes on its evaluation examples, over all draws.
      baseline: The error of always answering the most frequent class, on the same examples.
      unit: The group column, if what is certified is the error on a random row of a new group.
      assumptions: What is taken on trust, in sentences.
      files: The SHA-256 of every file of the run directory that the statement rests on.
    """

    format_version: int = FORMAT_VERSION
    method: str
    delta: float
    delta_mc: float
    confidence: float
    bound: float
    tightest: float
    train_error: float | None
    test_error: float | None
    loss: str
    n: int
    n_reserved: int
    prior_index: int | None = None
    stages: tuple[StageCertificate, ...]
    ledger: tuple[Share, ...]
    mean_network: MeanNetworkBound | None = None
    assumptions: tuple[str, ...]
    fingerprints: dict[str, str]
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    best_stage: int = 0
    classifier: str = "randomized"
    claims: tuple[Claim, ...] = ()
    alarms: tuple[Alarm, ...] = ()
    classes: tuple[str, ...] = ()
    confusion: Confusion | None = None
    baseline: Baseline | None = None
    unit: str | None = None

    def __post_init__(self) -> None:
        # Format 1 did not store it.
        object.__setattr__(self, "best_stage", self.best_stage or lowest_stage(self.stages))

    def guarantee(self, stage: int | None = None) -> str:
        """What is certified of a stage, by default the last, in one sentence."""
        if not self.stages:
            name, bound = f'the model behind "{self.claims[0].classifier}"', self.tightest
        else:
            t = stage_number(stage, len(self.stages), self.stages)
            is_fitted, bound = self.stages[t - 1].kl is None, self.stages[t - 1].tightest
            kind = "randomized" if self.stages[t - 1].log_ratio is None else "single"
            name = "the trained network" if is_fitted else classifier_name(t, kind)
        return guarantee(name, bound, self.confidence, self.loss, self.unit, bool(self.alarms))


def lowest_stage(stages: Sequence[Any]) -> int:
    """The stage with the lowest `tightest`, or 0. Of equals the later wins: it saw more data."""
    return min(range(len(stages), 0, -1), key=lambda t: stages[t - 1].tightest, default=0)


def stage_number(stage: int | None, default: int, stages: Sequence[Any]) -> int:
    """The stage that was asked for, if there is such a one."""
    if checks.whole("stage", stage or default) > len(stages):
        raise RpbError(f"there is no stage {stage}: the stages are 1 to {len(stages)}")
    return stage or default


def to_json(record: object) -> str:
    """Dataclasses and plain data as indented JSON. NumPy's scalars count as Python's."""
    compact = msgspec.json.encode(record, enc_hook=lambda scalar: scalar.item())
    return msgspec.json.format(compact, indent=1).decode() + "\n"
