"""The plan: all that validity rests on, fixed before the data are seen."""

import dataclasses
import typing
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from rpb_jax import bounds
from rpb_jax.base.arguments import (
    FromZeroToOne,
    NaturalNumber,
    Positive,
    WholeNumber,
    as_number,
    check_fields,
    check_instance,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.asking import Questions
from rpb_jax.certificates.bets import Bets, place_bets
from rpb_jax.certificates.ledger import (
    Ledger,
    Share,
    Use,
    compute_joint_confidence,
    divide_among_runs,
)
from rpb_jax.certificates.metrics import CLAIMABLE_METRICS

Reference = Literal["none", "previous", "deterministic"]


@dataclasses.dataclass(frozen=True)
class Span:
    """The positions `start <= i < stop` of the shuffled examples. It is never empty."""

    start: WholeNumber
    stop: WholeNumber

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
      gamma: The weight γ of the reference's loss in the excess loss, as in the paper's
        decomposition (2).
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

    @property
    def n_eval(self) -> int:
        """The number of examples that it is measured on; 0 if it gets no bound."""
        return 0 if self.evaluate is None else len(self.evaluate)


@dataclasses.dataclass(frozen=True)
class PriorGrid:
    """The variances `largest * exp(-j / resolution)`, j = 1, 2, …, that π_0 may take.

    Stage 1 picks j from its chunk and keeps the fraction 6/(π²j²) of its share of δ.

    Attributes:
      largest: All variances lie below this one.
      resolution: The number of the grid's points over which the variance falls by a factor of e.
    """

    largest: Positive = 0.1
    resolution: Positive = 100.0

    def __post_init__(self) -> None:
        check_fields(self)

    def variance(self, index: int) -> float:
        """Returns the variance at the grid's point j = `index`."""
        variance, _ = self._compute_variance_and_weight(index)
        return variance

    def weight(self, index: int) -> Fraction:
        """Returns the fraction of its share of δ that stage 1 keeps if it picks j = `index`."""
        _, weight = self._compute_variance_and_weight(index)
        return Fraction(weight)

    def _compute_variance_and_weight(self, index: int) -> tuple[float, float]:
        # What is left of a δ of 1 is the point's weight.
        grid = {"index": index, "delta": 1, "scale": self.largest, "resolution": self.resolution}
        variance, weight = arithmetic.call_on_host(bounds.prior_variance_grid, grid)
        return float(variance), float(weight)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which examples train and evaluate each stage, and what each inequality may spend.

    Get one from `recursive` or another method. A plan that would evaluate a stage on examples that
    its prior, its reference or the preprocessing has seen cannot be built.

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
      keeps_values: Whether its bets are on the values of a real-valued loss. Otherwise a loss ℓ is
        counted by a coin, as an error with probability ℓ.
      variance_guess: For such a loss, a guess of its variance beside `error_guess`.
      untouched: The examples on which the model's given weights are tested, as stage 0; or None.
      untouched_bets: The bets of that test, if it is on values.
    """

    method: str
    n: NaturalNumber
    stages: tuple[Stage, ...]
    ledger: Ledger
    draws: NaturalNumber = 1
    n_reserved: WholeNumber = 0
    reference_train: Span | None = None
    prior_grid: PriorGrid | None = None
    classifier: Literal["randomized", "single"] = "randomized"
    error_guess: FromZeroToOne | None = None
    questions: Questions | None = None
    best_of: NaturalNumber = 1
    keeps_values: bool = False
    variance_guess: float | None = None
    untouched: Span | None = None
    untouched_bets: Bets | None = None

    def __post_init__(self) -> None:
        """Refuses a plan under which a bound would not hold, or whose parts do not fit."""
        check_fields(self)
        if not self.stages or self.stages[-1].evaluate is None:
            raise RpbError("a plan needs a last stage that is evaluated")
        if self.classifier == "single" and self.draws != 1:
            raise RpbError("a single network has one outcome for each example: draws must be 1")
        first_stage = 1 if self.untouched is None else 0
        for share in self.ledger.shares:
            if not first_stage <= share.stage <= len(self.stages):
                raise RpbError(f"the ledger has a share for stage {share.stage}, which is absent")
        n_seen = self.n_reserved
        for t, stage in enumerate(self.stages, 1):
            self._check_stage_kind(t, stage)
            self._check_shares(t, stage)
            self._check_examples(t, stage, n_seen)
            n_seen = max(n_seen, stage.train.stop)
        self._check_questions()
        self._check_untouched()
        if self.confidence <= 0:
            raise RpbError(f"the best of {self.best_of} runs has no confidence left: divide delta")

    @property
    def confidence(self) -> float:
        """The probability with which the certificate holds, even if it is the best of its runs."""
        if self.best_of == 1:
            return self.ledger.confidence
        return compute_joint_confidence([(self.ledger.delta, self.ledger.delta_mc)] * self.best_of)

    @property
    def is_one_network(self) -> bool:
        """Whether the last stage certifies one fixed network, which always answers the same."""
        return self.classifier == "single" or self.stages[-1].deterministic

    @property
    def first_evaluated(self) -> int:
        """The first example that any stage is evaluated on. Those before it may decide anything."""
        return min(stage.evaluate.start for stage in self.stages if stage.evaluate is not None)

    @property
    def drawn_stages(self) -> list[int]:
        """The numbers of the stages from whose posterior a single network is drawn."""
        if self.classifier != "single":
            return []
        return [t for t, stage in enumerate(self.stages, 1) if not stage.deterministic]

    def asking(self, questions: Questions) -> "Plan":
        """Returns this plan with claims about its last stage.

        If there are any beside the error, the stages keep half of δ and δ′, and the claims divide
        the other half equally. All claims must be asked for in one call.

        Args:
          questions: From `certificates.questions`.
        """
        check_instance("questions", questions, Questions)
        if self.questions is not None and self.questions.count:
            raise RpbError("the plan has its claims already: ask for all of them at once")
        ledger = self.ledger.with_claims(len(self.stages), questions.count)
        stages = self._adapt_bets_to(ledger) if questions.count else self.stages
        return dataclasses.replace(self, stages=stages, ledger=ledger, questions=questions)

    def keeping_values(
        self, error_guess: float | None = None, variance_guess: float | None = None
    ) -> "Plan":
        """Returns this plan for a real-valued loss: betting and hold-out then count its values.

        That is tighter than counting a loss ℓ by a coin, as an error with probability ℓ. A hold-out
        then bets too, since the binomial tail is for 0-1 outcomes. The kl inequalities keep their
        coins, so a plan that has no others stays as it is. So do bets of your own.

        Args:
          error_guess: A guess of the mean loss, from examples that no stage is evaluated on.
          variance_guess: One of its variance. The bets are centred only if both are given.
        """
        shares = tuple(_replace_holdout_by_betting(share) for share in self.ledger.shares)
        has_betting = any(share.claim.startswith("betting") for share in shares)
        if self.keeps_values or not has_betting:
            return self
        ledger = dataclasses.replace(self.ledger, shares=shares)
        if error_guess is None or variance_guess is None:
            error_guess = self.error_guess
            variance_guess = None

        with_default_bets = place_stage_bets(
            self.stages, self.ledger, self.draws, self.classifier, self.error_guess
        )
        with_bets_on_values = place_stage_bets(
            self.stages,
            ledger,
            self.draws,
            self.classifier,
            error_guess,
            variance_guess,
            for_values=True,
        )
        stages = []
        for position, stage in enumerate(self.stages):
            has_users_bets = stage != with_default_bets[position]
            stages.append(stage if has_users_bets else with_bets_on_values[position])
        return dataclasses.replace(
            self,
            stages=tuple(stages),
            ledger=ledger,
            keeps_values=True,
            error_guess=error_guess,
            variance_guess=variance_guess,
        )

    def testing_untouched(self, part: float, start: int = 0) -> "Plan":
        """Returns this plan with a test of the model's given weights, as stage 0.

        If their bound is below the last stage's, they are certified in its place. Call this last:
        the untouched model gets a share for each of the plan's claims too.

        Args:
          part: The part of δ and δ′ that the test takes from the stages.
          start: The first example that fitted none of the scaling, statistics and offsets.
        """
        if self.untouched is not None or not 0 < as_number("part", part) < 1:
            raise RpbError("the untouched model is tested once, with a part between 0 and 1")
        examples = Span(start, self.n)

        # The test's part is divided as a hold-out would divide the whole budget.
        use: Use = "betting_loss" if self.keeps_values else "holdout"
        whole_budget = Share(
            stage=0, claim=use, delta=self.ledger.delta, delta_mc=self.ledger.delta_mc
        )
        n_claims = 0 if self.questions is None else self.questions.count
        alone = dataclasses.replace(self.ledger, shares=(whole_budget,)).with_claims(
            stage=0, count=n_claims
        )
        test_shares = [share.times(Fraction(part)) for share in alone.shares]
        stage_shares = [share.times(1 - Fraction(part)) for share in self.ledger.shares]
        ledger = dataclasses.replace(self.ledger, shares=(*test_shares, *stage_shares))

        bets = None
        if self.keeps_values:
            delta = test_shares[0].total
            bets = place_bets(len(examples), draws=None, delta=delta, for_values=True)
        return dataclasses.replace(
            self,
            stages=self._adapt_bets_to(ledger),
            ledger=ledger,
            untouched=examples,
            untouched_bets=bets,
        )

    def as_one_of(self, runs: int, delta: float, delta_mc: float) -> "Plan":
        """Returns this plan as one of several runs that divide a budget equally.

        Every share keeps its proportion. Bets stay as they are, so the evidence of this plan holds
        under the new one. The best of the runs, all fixed beforehand, may then be used.

        Args:
          runs: The number of runs.
          delta: δ, for all of them together.
          delta_mc: δ′, likewise.
        """
        ledger = self.ledger.with_budget(
            divide_among_runs(delta, runs), divide_among_runs(delta_mc, runs)
        )
        return dataclasses.replace(self, ledger=ledger, best_of=runs * self.best_of)

    def _adapt_bets_to(self, ledger: Ledger) -> tuple[Stage, ...]:
        """Returns the stages with bets for other shares. Only bets on a guess depend on a share."""
        if self.error_guess is None:
            return self.stages
        return place_stage_bets(
            self.stages,
            ledger,
            self.draws,
            self.classifier,
            self.error_guess,
            self.variance_guess,
            for_values=self.keeps_values,
        )

    def _check_stage_kind(self, t: int, stage: Stage) -> None:
        """Refuses a deterministic stage, or a reference, where the plan cannot have one."""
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

    def _check_shares(self, t: int, stage: Stage) -> None:
        """Refuses shares that do not go with the stage's examples, its bets or its kind."""
        uses = set(self.ledger.of_stage(t))
        is_evaluated = stage.evaluate is not None
        if is_evaluated != bool(uses):
            raise RpbError(f"stage {t} must have both examples to evaluate and a share, or neither")
        for use, bets in (("betting_loss", stage.loss_bets), ("betting_excess", stage.excess_bets)):
            if (use in uses) != (bets is not None):
                raise RpbError(f"stage {t} must have both a share for {use} and bets, or neither")
        invalid = uses - _list_valid_uses(stage)
        if invalid:
            raise RpbError(f"stage {t} cannot use a share for {', '.join(sorted(invalid))}")

    def _check_examples(self, t: int, stage: Stage, n_seen: int) -> None:
        """Refuses to evaluate a stage on an example that its bound must be independent of.

        The preprocessing and the earlier stages have seen the first `n_seen` examples.
        """
        for span in (stage.train, stage.evaluate, self.reference_train):
            if span is not None and span.stop > self.n:
                raise RpbError(f"stage {t} needs {span.stop} examples, but there are {self.n}")
        if stage.reference == "deterministic" and self.reference_train is not None:
            # Training reads the reference's losses, so the posterior depends on what it saw.
            if self.reference_train.stop > stage.train.stop:
                raise RpbError(f"stage {t}'s reference is fitted on examples after its chunk")
            n_seen = max(n_seen, self.reference_train.stop)
        if stage.deterministic:
            # No KL pays for what it learnt from its own chunk.
            n_seen = max(n_seen, stage.train.stop)
        if stage.evaluate is None:
            return
        if stage.evaluate.start < n_seen:
            raise RpbError(
                f"stage {t} would be evaluated from example {stage.evaluate.start} on, but its "
                f"prior, its reference or the preprocessing has seen the first {n_seen}"
            )
        if self.error_guess is not None and stage.evaluate.start == 0:
            raise RpbError(
                f"error_guess must come from examples that no bound uses, but stage {t} is "
                "evaluated on all: reserve the first ones (n_reserved), or leave the guess out"
            )

    def _check_questions(self) -> None:
        """Refuses a claim that has no share, or that cannot hold for the plan's classifier."""
        asked = self.questions or Questions()
        certifiable_stages = [len(self.stages)]
        if self.untouched is not None:
            certifiable_stages.insert(0, 0)
        needed = [(t, index) for t in certifiable_stages for index in range(1, asked.count + 1)]
        claim_shares = [share for share in self.ledger.shares if share.index is not None]
        if [(share.stage, share.index) for share in claim_shares] != needed:
            raise RpbError("every claim needs its own share of the last stage: use Plan.asking")
        if asked.has_target:
            raise RpbError("a run's target comes from its first examples: pass `target` to train")
        if asked.aims and not self.stages[-1].deterministic:
            metric = asked.aims[0].metric
            raise RpbError(
                f"--{metric} chooses a threshold on examples that the model never saw, and "
                "here it trains on them all: use --method=holdout, or `rpb certify` on fresh rows"
            )
        need_one_network = [
            name for name, _ in asked.metrics if CLAIMABLE_METRICS[name].depends_on_answers
        ]
        if need_one_network and not self.is_one_network:
            metric = need_one_network[0]
            raise RpbError(
                f"the {metric} of a randomized classifier cannot be certified, as its answers "
                "change from draw to draw: use --classifier=single or --method=holdout"
            )

    def _check_untouched(self) -> None:
        """Refuses a test of the given weights that lacks its examples or its share.

        The untouched model is the user's model before any training. It counts as stage 0.
        """
        if self.untouched is None:
            return
        if not self.is_one_network:
            raise RpbError("the untouched model can take the place of one fixed network only")
        use = "holdout" if self.untouched_bets is None else "betting_loss"
        if list(self.ledger.of_stage(0)) != [use] or self.untouched.stop > self.n:
            raise RpbError("the untouched model needs examples and a share: use testing_untouched")


def place_stage_bets(
    stages: Sequence[Stage],
    ledger: Ledger,
    draws: int,
    classifier: str,
    error_guess: float | None,
    variance_guess: float | None = None,
    *,
    for_values: bool = False,
) -> tuple[Stage, ...]:
    """Returns the stages with new bets for each betting share that the ledger gives them.

    The arguments are the fields of `Plan`, and `for_values` is its `keeps_values`.
    """

    def place(t: int, stage: Stage, use: Use, gamma: float) -> Bets | None:
        """The bets for this share of stage t; None if it has no such share or no examples."""
        share = ledger.of_stage(t).get(use)
        if share is None or stage.evaluate is None:
            return None
        is_one_network = classifier == "single" or stage.deterministic
        return place_bets(
            stage.n_eval,
            draws=None if is_one_network else draws,
            delta=share.total,
            error_guess=error_guess,
            gamma=gamma,
            for_values=for_values,
            variance_guess=variance_guess,
        )

    return tuple(
        dataclasses.replace(
            stage,
            loss_bets=place(t, stage, "betting_loss", gamma=0.0),
            excess_bets=place(t, stage, "betting_excess", stage.gamma),
        )
        for t, stage in enumerate(stages, 1)
    )


def _list_valid_uses(stage: Stage) -> set[Use]:
    """Returns the names of the inequalities that hold for a stage of this kind."""
    if stage.deterministic:
        return {"holdout", "betting_loss"}
    if stage.reference == "none":
        return {"posterior_errs", "betting_loss"}
    return set(typing.get_args(Use)) - {"holdout"}


def _replace_holdout_by_betting(share: Share) -> Share:
    if share.claim != "holdout":
        return share
    return dataclasses.replace(share, claim="betting_loss")
