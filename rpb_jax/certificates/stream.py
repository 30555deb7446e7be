"""The accounting of a stream: bounds that hold after every batch, whatever its size."""

import dataclasses
import numbers
from fractions import Fraction

from rpb_jax import bounds
from rpb_jax.certificates import accounting
from rpb_jax.certificates.accounting import StageBounds
from rpb_jax.certificates.certificate import (
    FORMAT_VERSION,
    guarantee,
    randomized_classifier,
    to_json,
)
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.ledger import EVENTS, Share, check_budget, confidence_of, round_down
from rpb_jax.certificates.methods import DELTA, DELTA_MC
from rpb_jax.errors import RpbError

ASSUMPTIONS = (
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
      draws: The classifiers drawn for each example.
      gamma: The γ of B_t.
    """

    horizon: int | None = None
    delta: float = DELTA
    delta_mc: float = DELTA_MC
    draws: int = 1
    gamma: float = 0.5

    def __post_init__(self) -> None:
        check_budget(self.delta, self.delta_mc)
        for name, value in (
            ("horizon", 1 if self.horizon is None else self.horizon),
            ("draws", self.draws),
        ):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise RpbError(f"{name} must be a whole number of at least 1, not {value}")
        if not 0 <= self.gamma <= 1:
            raise RpbError(f"gamma must lie in [0, 1], not {self.gamma}")

    def weight(self, t: int) -> Fraction:
        """Stage t's fraction of δ and δ′. Refuses a stage past the horizon."""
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
    """

    n: int
    n_reserved: int = 0
    kl: float | None
    counts: dict[int, Counts]
    test_error: float | None = None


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
      bound: B_t.
      held_out_bound: The test-set bound from the examples that it has never seen.
      tightest: The lowest bound that was paid for: the recursion's at the best γ, or that one.
      test_error: Its error on a test set. It is no guarantee.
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


@dataclasses.dataclass(frozen=True)
class Update:
    """One line of a stream's history: the examples seen so far, and the best stage then."""

    n_seen: int
    best_stage: int
    tightest: float
    test_error: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamCertificate:
    """With probability `confidence`, all bounds of all stages and dates hold together.

    `bound`, `tightest` and `test_error` repeat those of `best_stage`, the one to deploy.
    """

    format_version: int = FORMAT_VERSION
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
    assumptions: tuple[str, ...] = ASSUMPTIONS
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def empty(cls, budget: StreamBudget) -> "StreamCertificate":
        """The certificate before the first batch."""
        confidence = confidence_of(budget.delta, budget.delta_mc)
        return cls(
            delta=budget.delta, delta_mc=budget.delta_mc, confidence=confidence, budget=budget
        )

    def to_json(self) -> str:
        """The text of `certificate.json`."""
        return to_json(self)

    def statement(self, stage: int | None = None) -> str:
        """What is guaranteed of a stage, by default the best, in one sentence."""
        t = stage or self.best_stage
        if not t:
            return "The stream has had no batch yet, and certifies nothing."
        bound = self.stages[t - 1].tightest
        return guarantee(randomized_classifier(t), bound, self.confidence, self.loss)

    def __str__(self) -> str:
        return self.statement()


def certify_update(previous: StreamCertificate, batch: BatchEvidence) -> StreamCertificate:
    """Adds one batch's evidence to a stream's certificate. A pure function."""
    budget, stages = previous.budget, list(previous.stages)
    _check_fit(previous, batch)
    n_before = previous.history[-1].n_seen if previous.history else 0
    if batch.kl is not None:
        budget.weight(len(stages) + 1)
        stages.append(
            StreamStage(
                n_before=n_before,
                n_train=batch.n,
                draws=budget.draws,
                kl=batch.kl,
                gamma=budget.gamma,
                test_error=batch.test_error,
            )
        )
    for t, stage in enumerate(stages, 1):
        if t in batch.counts:
            stage = _with_batch(stage, batch.counts[t], is_new=t > len(previous.stages))
            stages[t - 1] = _with_bounds(budget, t, stage, stages[t - 2] if t > 1 else None)
        elif not stage.retired:
            stages[t - 1] = dataclasses.replace(stage, retired=True)

    # Of equal bounds the later stage wins: it has seen more data.
    best_stage = min(range(len(stages), 0, -1), key=lambda t: stages[t - 1].tightest)
    best = stages[best_stage - 1]
    n_seen = n_before + batch.n
    return dataclasses.replace(
        previous,
        bound=best.bound,
        tightest=best.tightest,
        test_error=best.test_error,
        best_stage=best_stage,
        stages=tuple(stages),
        history=(*previous.history, Update(n_seen, best_stage, best.tightest, best.test_error)),
    )


def _with_batch(stage: StreamStage, counts: Counts, *, is_new: bool) -> StreamStage:
    n = counts.total // stage.draws
    stage = dataclasses.replace(
        stage, n_eval=stage.n_eval + n, n_first=stage.n_first or n, counts=stage.counts + counts
    )
    if is_new:
        return stage
    errors = stage.held_out_errors + counts.posterior_only + counts.both
    return dataclasses.replace(stage, n_held_out=stage.n_held_out + n, held_out_errors=errors)


def _with_bounds(
    budget: StreamBudget, t: int, stage: StreamStage, before: StreamStage | None
) -> StreamStage:
    n = stage.n_eval
    if n == 0:
        return stage
    events = EVENTS if t > 1 else EVENTS[1:2]
    # δ is divided among the events and the held-out bound. Each pays once for all n.
    delta = round_down(Fraction(budget.delta) * budget.weight(t) / (len(events) + 1))
    # δ′ is divided among the events, and again among all n from the first on.
    for_this_n = Fraction(stage.n_first, n * (n + 1))
    delta_mc = round_down(Fraction(budget.delta_mc) * budget.weight(t) / len(events) * for_this_n)
    result = accounting.stage_bounds(
        stage.counts,
        kl=stage.kl,
        n=n,
        gamma=stage.gamma,
        shares={event: Share(t, event, delta, delta_mc) for event in events},
        reference=None if before is None else StageBounds(before.bound, before.tightest),
    )
    held_out = 1.0
    if stage.n_held_out:
        error = accounting.fraction_up(stage.held_out_errors, stage.n_held_out * stage.draws)
        with accounting.float64_on_host():
            # With no KL this is the test-set bound that may be looked at after every batch.
            held_out = float(
                bounds.pac_bayes_kl_bound(error, kl=0.0, n=stage.n_held_out, delta=delta)
            )
    return dataclasses.replace(
        stage, bound=result.bound, held_out_bound=held_out, tightest=min(result.tightest, held_out)
    )


def _check_fit(previous: StreamCertificate, batch: BatchEvidence) -> None:
    scored = {t for t, stage in enumerate(previous.stages, 1) if not stage.retired}
    if batch.kl is not None:
        accounting.check_kl(len(previous.stages) + 1, batch.kl)
        scored.add(len(previous.stages) + 1)
    elif not previous.stages:
        raise RpbError("a stream's first batch must train a stage: there is none to score yet")
    if not 0 <= batch.n_reserved <= (0 if previous.stages else batch.n) or batch.n < 1:
        raise RpbError("a batch needs an example, and only the first can reserve some of its own")
    for t, counts in batch.counts.items():
        if t not in scored:
            raise RpbError(f"stage {t} cannot be scored: it is retired, or does not exist")
        expected = (batch.n - batch.n_reserved) * previous.budget.draws
        accounting.check_counts(t, counts, expected, has_reference=t > 1)
