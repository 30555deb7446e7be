"""The plan: all that validity rests on, fixed before the data are seen."""

import dataclasses
import numbers
import typing
from typing import Literal

from rpb_jax.certificates.ledger import Claim, Ledger
from rpb_jax.errors import RpbError

Reference = Literal["none", "previous", "deterministic"]


@dataclasses.dataclass(frozen=True)
class Span:
    """The positions `start <= i < stop` of the shuffled examples."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.stop:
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
    """

    train: Span
    evaluate: Span | None
    reference: Reference = "none"
    gamma: float = 0.0
    deterministic: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.gamma <= 1:
            raise RpbError(f"gamma must lie in [0, 1], not {self.gamma}")
        if self.reference not in typing.get_args(Reference):
            raise RpbError(
                f"reference must be one of {typing.get_args(Reference)}, not {self.reference!r}"
            )


@dataclasses.dataclass(frozen=True)
class PriorGrid:
    """The variances `largest * exp(-j / resolution)`, j = 1, 2, …, that π_0 may take.

    Stage 1 picks j from its chunk and keeps the fraction 6/(π²j²) of its share of δ.
    """

    largest: float = 0.1
    resolution: float = 100.0

    def __post_init__(self) -> None:
        if not (self.largest > 0 and self.resolution > 0):
            raise RpbError("a prior grid needs a positive largest variance and resolution")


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
    """

    method: str
    n: int
    stages: tuple[Stage, ...]
    ledger: Ledger
    draws: int = 1
    n_reserved: int = 0
    reference_train: Span | None = None
    prior_grid: PriorGrid | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", tuple(self.stages))
        if not isinstance(self.draws, numbers.Integral) or self.draws < 1:
            raise RpbError(f"draws must be a whole number of at least 1, not {self.draws}")
        if not self.stages or self.stages[-1].evaluate is None:
            raise RpbError("a plan needs a last stage that is evaluated")
        if self.n_reserved < 0:
            raise RpbError(f"n_reserved cannot be negative, but it is {self.n_reserved}")
        for share in self.ledger.shares:
            if not 1 <= share.stage <= len(self.stages):
                raise RpbError(f"the ledger has a share for stage {share.stage}, which is absent")
        seen = self.n_reserved
        for t, stage in enumerate(self.stages, 1):
            self._check_kind(t, stage)
            self._check_claims(t, stage)
            self._check_examples(t, stage, seen)
            seen = max(seen, stage.train.stop)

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
        allowed: set[Claim]
        if stage.deterministic:
            allowed = {"holdout"}
        elif stage.reference == "none":
            allowed = {"posterior_errs"}
        else:
            allowed = set(typing.get_args(Claim)) - {"holdout"}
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
