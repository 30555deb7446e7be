"""The plan: all that validity rests on, fixed before the data are seen."""

import dataclasses
import typing
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from rpb_jax import bounds
from rpb_jax.base.arguments import (
    FromZeroToOne,
    Natural,
    Positive,
    Whole,
    as_number,
    check_fields,
    check_instance,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.bets import Bets, place_bets
from rpb_jax.certificates.ledger import Ledger, Share, Use, divided, joint_confidence
from rpb_jax.certificates.metrics import METRICS

Reference = Literal["none", "previous", "deterministic"]


@dataclasses.dataclass(frozen=True)
class Span:
    """The positions `start <= i < stop` of the shuffled examples."""

    start: Whole
    stop: Whole

    def __post_init__(self) -> None:
        check_fields(self)
        if self.start >= self.stop:
            raise RpbError(f"a span needs 0 <= start < stop, not {self.start} and {self.stop}")

    def __len__(self) -> int:
        return self.stop - self.start


@dataclasses.dataclass(frozen=True)
class Stage:
    """One step from a prior, the previous stage's posterior, to a posterior.

    Attributes:
      train: The stage's chunk. The posterior may depend on all examples before `train.stop`.
      evaluate: The examples that it is measured on, or None if it gets no bound.
      reference: What its loss is compared with: "none", the "previous" posterior, or the plan's
        "deterministic" network h*.
      gamma: The weight γ of the reference's loss in the excess loss.
      deterministic: Whether the stage fits one network instead of a distribution.
      loss_bets: The bets for its share "betting_loss", if it has one.
      excess_bets: The bets for its share "betting_excess", likewise.
    """

    train: Span
    evaluate: Span | None
    reference: Reference = "none"
    gamma: FromZeroToOne = 0.0
    deterministic: bool = False
    loss_bets: Bets | None = None
    excess_bets: Bets | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class PriorGrid:
    """The variances `largest * exp(-j / resolution)`, j = 1, 2, …, that π_0 may take.

    Stage 1 picks j from its chunk and keeps the fraction 6/(π²j²) of its share of δ.
    """

    largest: Positive = 0.1
    resolution: Positive = 100.0

    def __post_init__(self) -> None:
        check_fields(self)

    def variance(self, index: int) -> float:
        """The variance of the grid's point j."""
        return self._point(index)[0]

    def weight(self, index: int) -> Fraction:
        """The fraction of its share of δ that stage 1 keeps if it picks j."""
        return Fraction(self._point(index)[1])

    def _point(self, index: int) -> tuple[float, float]:
        grid = {"index": index, "delta": 1, "scale": self.largest, "resolution": self.resolution}
        variance, weight = arithmetic.on_host(bounds.prior_variance_grid, grid)
        return float(variance), float(weight)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which examples train and evaluate each stage, and what each inequality may spend.

    A plan that would evaluate a stage on examples that its prior, its reference or the
    preprocessing has seen cannot be built.

    Attributes:
      method: A name for the certificate.
      n: The number of examples.
      stages: The stages t = 1 … T.
      ledger: The shares of δ and δ′.
      draws: The classifiers drawn for each example when measuring.
      n_reserved: The first examples, which preprocessing was fitted on. None is evaluated.
      reference_train: The examples that the deterministic reference h* is fitted on.
      prior_grid: The grid that π_0's variance is chosen from, or None if it is fixed.
      classifier: What a stage with a posterior certifies: the "randomized" classifier, or a
        "single" network that is drawn from it once.
      error_guess: The guess that the bets are centred on, made without any evaluated example.
      questions: The classes, and the claims to make about the last stage. See `asking`.
      best_of: The number of runs with this budget, all fixed beforehand, of which the best may be
        used. The certificate then states the confidence with which all of them hold.
      keeps_values: Whether its bets are on the values of a real-valued loss, and not on coins.
      variance_guess: For such a loss, a guess of its variance beside `error_guess`.
      untouched: The examples on which the model's given weights are tested, as stage 0; or None.
      untouched_bets: The bets of that test, if it is on values.
    """

    method: str
    n: Natural
    stages: tuple[Stage, ...]
    ledger: Ledger
    draws: Natural = 1
    n_reserved: Whole = 0
    reference_train: Span | None = None
    prior_grid: PriorGrid | None = None
    classifier: Literal["randomized", "single"] = "randomized"
    error_guess: FromZeroToOne | None = None
    questions: Questions | None = None
    best_of: Natural = 1
    keeps_values: bool = False
    variance_guess: float | None = None
    untouched: Span | None = None
    untouched_bets: Bets | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.stages or self.stages[-1].evaluate is None:
            raise RpbError("a plan needs a last stage that is evaluated")
        if self.classifier == "single" and self.draws != 1:
            raise RpbError("a single network has one outcome for each example: draws must be 1")
        for share in self.ledger.shares:
            if not (0 if self.untouched else 1) <= share.stage <= len(self.stages):
                raise RpbError(f"the ledger has a share for stage {share.stage}, which is absent")
        seen = self.n_reserved
        for t, stage in enumerate(self.stages, 1):
            self._check_kind(t, stage)
            self._check_claims(t, stage)
            self._check_examples(t, stage, seen)
            seen = max(seen, stage.train.stop)
        self._check_questions()
        self._check_untouched()
        if self.confidence <= 0:
            raise RpbError(f"the best of {self.best_of} runs has no confidence left: divide delta")

    @property
    def confidence(self) -> float:
        """The probability with which the certificate holds, even if it is the best of its runs."""
        if self.best_of == 1:
            return self.ledger.confidence
        return joint_confidence([(self.ledger.delta, self.ledger.delta_mc)] * self.best_of)

    @property
    def is_one_network(self) -> bool:
        """Whether the last stage certifies one fixed network, which always answers the same."""
        return self.classifier == "single" or self.stages[-1].deterministic

    @property
    def first_evaluated(self) -> int:
        """The first example that any stage is evaluated on. Those before it may decide anything."""
        return min(stage.evaluate.start for stage in self.stages if stage.evaluate)

    @property
    def drawn_stages(self) -> list[int]:
        """The stages that one network is drawn from."""
        random = [t for t, stage in enumerate(self.stages, 1) if not stage.deterministic]
        return random if self.classifier == "single" else []

    def asking(self, questions: Questions) -> "Plan":
        """This plan with claims about its last stage.

        If there are any beside the error, the stages keep half of δ and δ′, and the claims divide
        the other half equally.

        Args:
          questions: From `certificates.questions`.
        """
        check_instance("questions", questions, Questions)
        if self.questions is not None and self.questions.count:
            raise RpbError("the plan has its claims already: ask for all of them at once")
        ledger = self.ledger.with_claims(len(self.stages), questions.count)
        stages = self._with_bets_for(ledger) if questions.count else self.stages
        return dataclasses.replace(self, stages=stages, ledger=ledger, questions=questions)

    def keeping_values(
        self, error_guess: float | None = None, variance_guess: float | None = None
    ) -> "Plan":
        """This plan for a real-valued loss: betting and hold-out count its values, and not coins.

        A hold-out then bets too, since the binomial tail is for 0-1 outcomes. The kl inequalities
        keep their coins, so a plan that has no others stays as it is. So do bets of your own.

        Args:
          error_guess: A guess of the mean loss, from examples that no stage is evaluated on.
          variance_guess: One of its variance. The bets are centred only if both are given.
        """
        shares = tuple(
            dataclasses.replace(s, claim="betting_loss") if s.claim == "holdout" else s
            for s in self.ledger.shares
        )
        if self.keeps_values or not any(share.claim.startswith("betting") for share in shares):
            return self
        ledger = dataclasses.replace(self.ledger, shares=shares)
        if error_guess is None or variance_guess is None:
            error_guess, variance_guess = self.error_guess, None
        about = self.draws, self.classifier
        usual = with_bets(self.stages, self.ledger, *about, self.error_guess)
        placed = with_bets(
            self.stages, ledger, *about, error_guess, variance_guess, for_values=True
        )
        return dataclasses.replace(
            self,
            stages=tuple(
                new if own == old else own
                for own, old, new in zip(self.stages, usual, placed, strict=True)
            ),
            ledger=ledger,
            keeps_values=True,
            error_guess=error_guess,
            variance_guess=variance_guess,
        )

    def testing_untouched(self, part: float, start: int = 0) -> "Plan":
        """This plan with a test of the model's given weights, which may then be certified instead.

        Call it last: the untouched model gets a share for each of the plan's claims too.

        Args:
          part: The part of δ and δ′ that the test takes from the stages.
          start: The first example that fitted none of the scaling, statistics and offsets.
        """
        if self.untouched is not None or not 0 < as_number("part", part) < 1:
            raise RpbError("the untouched model is tested once, with a part between 0 and 1")
        span, use = Span(start, self.n), "betting_loss" if self.keeps_values else "holdout"
        whole = Share(0, typing.cast(Use, use), self.ledger.delta, self.ledger.delta_mc)
        own = dataclasses.replace(self.ledger, shares=(whole,))
        own = own.with_claims(0, self.questions.count if self.questions else 0)
        taken = [share.times(Fraction(part)) for share in own.shares]
        left = [share.times(1 - Fraction(part)) for share in self.ledger.shares]
        ledger = dataclasses.replace(self.ledger, shares=(*taken, *left))
        bets = None
        if self.keeps_values:
            bets = place_bets(len(span), draws=None, delta=taken[0].total, for_values=True)
        return dataclasses.replace(
            self,
            stages=self._with_bets_for(ledger),
            ledger=ledger,
            untouched=span,
            untouched_bets=bets,
        )

    def as_one_of(self, runs: int, delta: float, delta_mc: float) -> "Plan":
        """This plan with every share in proportion, for a budget that is divided among runs.

        Bets stay as they are, so the run's evidence holds under it. The best of so many runs, all
        fixed beforehand, may then be used.
        """
        ledger = self.ledger.with_budget(*(divided(whole, runs) for whole in (delta, delta_mc)))
        return dataclasses.replace(self, ledger=ledger, best_of=runs * self.best_of)

    def _with_bets_for(self, ledger: Ledger) -> tuple[Stage, ...]:
        """The stages under other shares. Only bets that are centred on a guess depend on them."""
        if self.error_guess is None:
            return self.stages
        about = self.draws, self.classifier, self.error_guess, self.variance_guess
        return with_bets(self.stages, ledger, *about, for_values=self.keeps_values)

    def _check_questions(self) -> None:
        asked = self.questions or Questions()
        paid = [(s.stage, s.index) for s in self.ledger.shares if s.index is not None]
        payers = [0] * (self.untouched is not None) + [len(self.stages)]
        if paid != [(t, index + 1) for t in payers for index in range(asked.count)]:
            raise RpbError("every claim needs its own share of the last stage: use Plan.asking")
        if asked.has_target:
            raise RpbError("a run's target comes from its first examples: pass `target` to train")
        for aim in asked.aims if not self.stages[-1].deterministic else ():
            raise RpbError(
                f"--{aim.metric} chooses a threshold on examples that the model never saw, and "
                "here it trains on them all: use --method=holdout, or `rpb certify` on fresh rows"
            )
        for metric, _ in () if self.is_one_network else asked.metrics:
            if METRICS[metric].depends_on_answers:
                raise RpbError(
                    f"the {metric} of a randomized classifier cannot be certified, as its answers "
                    "change from draw to draw: use --classifier=single or --method=holdout"
                )

    def _check_untouched(self) -> None:
        if self.untouched is None:
            return
        if not self.is_one_network:
            raise RpbError("the untouched model can take the place of one fixed network only")
        use = "holdout" if self.untouched_bets is None else "betting_loss"
        if list(self.ledger.of_stage(0)) != [use] or self.untouched.stop > self.n:
            raise RpbError("the untouched model needs examples and a share: use testing_untouched")

    def _check_kind(self, t: int, stage: Stage) -> None:
        if stage.deterministic and t < len(self.stages):
            raise RpbError(f"stage {t} is deterministic, so it cannot be the next stage's prior")
        if stage.deterministic and self.draws != 1:
            raise RpbError("the hold-out bound takes one outcome for each example: draws must be 1")
        if stage.deterministic and self.prior_grid is not None:
            raise RpbError("a deterministic network has no prior variance to choose from a grid")
        if t == 1 and stage.reference == "previous":
            raise RpbError("stage 1 has no previous stage to use as its reference")
        if stage.reference == "deterministic" and self.reference_train is None:
            raise RpbError(f"stage {t} has a deterministic reference, but no reference_train")

    def _check_claims(self, t: int, stage: Stage) -> None:
        claims = set(self.ledger.of_stage(t))
        if (stage.evaluate is None) != (not claims):
            raise RpbError(f"stage {t} must have both examples to evaluate and a share, or neither")
        allowed: set[Use]
        if stage.deterministic:
            allowed = {"holdout", "betting_loss"}
        elif stage.reference == "none":
            allowed = {"posterior_errs", "betting_loss"}
        else:
            allowed = set(typing.get_args(Use)) - {"holdout"}
        for use, bets in (("betting_loss", stage.loss_bets), ("betting_excess", stage.excess_bets)):
            if (use in claims) != (bets is not None):
                raise RpbError(f"stage {t} must have both a share for {use} and bets, or neither")
        if claims - allowed:
            raise RpbError(
                f"stage {t} cannot use a share for {', '.join(sorted(claims - allowed))}"
            )

    def _check_examples(self, t: int, stage: Stage, seen: int) -> None:
        for span in (stage.train, stage.evaluate, self.reference_train):
            if span is not None and span.stop > self.n:
                raise RpbError(f"stage {t} needs {span.stop} examples, but there are {self.n}")
        if stage.reference == "deterministic" and self.reference_train is not None:
            # Training reads the reference's losses, so the posterior depends on what it saw.
            if self.reference_train.stop > stage.train.stop:
                raise RpbError(f"stage {t}'s reference is fitted on examples after its chunk")
            seen = max(seen, self.reference_train.stop)
        if stage.deterministic:
            seen = max(seen, stage.train.stop)
        if stage.evaluate is not None and stage.evaluate.start < seen:
            raise RpbError(
                f"stage {t} would be evaluated from example {stage.evaluate.start} on, but its "
                f"prior, its reference or the preprocessing has seen the first {seen}"
            )
        if self.error_guess is not None and stage.evaluate and stage.evaluate.start == 0:
            raise RpbError(
                f"error_guess must come from examples that no bound uses, but stage {t} is "
                "evaluated on all: reserve the first ones (n_reserved), or leave the guess out"
            )


def with_bets(
    stages: Sequence[Stage],
    ledger: Ledger,
    draws: int,
    classifier: str,
    error_guess: float | None,
    variance_guess: float | None = None,
    *,
    for_values: bool = False,
) -> tuple[Stage, ...]:
    """The stages, with bets for each betting share that the ledger gives them."""

    def placed(t: int, stage: Stage, use: Use, gamma: float) -> Bets | None:
        share = ledger.of_stage(t).get(use)
        if share is None or stage.evaluate is None:
            return None
        return place_bets(
            len(stage.evaluate),
            draws=None if classifier == "single" or stage.deterministic else draws,
            delta=share.total,
            error_guess=error_guess,
            gamma=gamma,
            for_values=for_values,
            variance_guess=variance_guess,
        )

    return tuple(
        dataclasses.replace(
            stage,
            loss_bets=placed(t, stage, "betting_loss", 0.0),
            excess_bets=placed(t, stage, "betting_excess", stage.gamma),
        )
        for t, stage in enumerate(stages, 1)
    )
