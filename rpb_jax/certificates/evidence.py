"""Evidence: all that measuring hands to the certificate."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rpb_jax import bounds
from rpb_jax.base import compiling
from rpb_jax.base.arguments import (
    Natural,
    Whole,
    as_number,
    check_fields,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._values import STEPS
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.confusion import Confusion, merged
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.certificates.wording import UNTOUCHED

MEAN_NETWORK = "the mean network"
_PIECE = 2**15
_Loss = Annotated[int, msgspec.Meta(ge=0, le=STEPS)]
_Excess = Annotated[int, msgspec.Meta(ge=-STEPS, le=STEPS)]
_count = compiling.jit(compiling.Runs.ONCE)(bounds.excess_counts)
_count_values = compiling.jit(compiling.Runs.ONCE)(bounds.value_counts)


@dataclasses.dataclass(frozen=True)
class Counts:
    """How many pairs of draws had each outcome: who erred, the posterior or its reference."""

    neither: int = 0
    posterior_only: int = 0
    reference_only: int = 0
    both: int = 0

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            value = as_number(name, count)
            if not (value >= 0 and value.is_integer()):
                raise RpbError(f"counts must be whole and not negative: {self}")
            object.__setattr__(self, name, int(count))

    @classmethod
    def of(cls, posterior_errs: np.ndarray, reference_errs: np.ndarray) -> "Counts":
        """Counts the outcomes in two boolean arrays of one shape, with `bounds.excess_counts`."""
        pieces = _in_pieces(posterior_errs, reference_errs)
        return sum((cls(*_count(*piece).tolist()) for piece in pieces), cls())

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Counts(*(mine + theirs for mine, theirs in pairs))

    @property
    def total(self) -> int:
        """The number of pairs, m."""
        return self.neither + self.posterior_only + self.reference_only + self.both

    @property
    def errors(self) -> int:
        """The number of the posterior's draws that erred."""
        return self.posterior_only + self.both

    @property
    def posterior_error(self) -> float:
        """The fraction of the posterior's draws that erred."""
        return self.errors / self.total

    @property
    def reference_error(self) -> float:
        """The fraction of the reference's draws that erred."""
        return (self.reference_only + self.both) / self.total


@dataclasses.dataclass(frozen=True)
class LossValues:
    """How often a real-valued loss had each value, rounded up to a multiple of 1/4096.

    Attributes:
      loss: For each number of 4096ths, how many draws had that loss ℓ.
      excess: The same for ℓ − γℓ′, which is rounded as a whole. Empty without a reference.
    """

    loss: dict[_Loss, Whole] = dataclasses.field(default_factory=dict)
    excess: dict[_Excess, Whole] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, counts in vars(self).items():
            object.__setattr__(self, name, dict(sorted(counts.items())))

    @classmethod
    def of(
        cls, losses: ArrayLike, reference_losses: ArrayLike | None = None, gamma: float = 0.0
    ) -> "LossValues":
        """Counts float32 losses in [0, 1] with `bounds.value_counts`, and their excess if γ > 0."""

        def counted(others: ArrayLike, gamma: float) -> dict[int, int]:
            total = np.zeros(len(bounds.value_grid()), np.int64)
            for piece in _in_pieces(losses, others):
                own, other, mask = piece.astype(np.float32)
                counts = np.asarray(_count_values(own, other, gamma=np.float32(gamma), mask=mask))
                if counts[0] < 0:
                    raise RpbError("only losses in [0, 1] can be counted: clip or rescale them")
                total += counts
            return {int(at) - STEPS: int(total[at]) for at in np.flatnonzero(total)}

        if reference_losses is None or not gamma:
            return cls(counted(0, 0))
        return cls(counted(0, 0), counted(reference_losses, gamma))

    def __add__(self, other: "LossValues") -> "LossValues":
        pairs = (self.loss, other.loss), (self.excess, other.excess)
        return LossValues(*(collections.Counter(a) + collections.Counter(b) for a, b in pairs))

    def distance(self, other: "LossValues") -> float:
        """The least sum of changes to single losses, or excesses, that gives the other values."""

        def below(counts: dict[int, int]) -> np.ndarray:
            places = np.fromiter(counts, int, len(counts)) + STEPS
            return np.bincount(places, list(counts.values()), 2 * STEPS + 1).cumsum()

        pairs = (self.loss, other.loss), (self.excess, other.excess)
        return max(float(np.abs(below(a) - below(b)).sum()) for a, b in pairs) / STEPS

    @property
    def total(self) -> int:
        """The number of draws, m."""
        return sum(self.loss.values())

    @property
    def mean(self) -> float:
        """The mean of the rounded losses."""
        return _moment(self.loss, 1)

    @property
    def variance(self) -> float:
        """Their variance."""
        return max(0.0, _moment(self.loss, 2) - self.mean**2)

    @property
    def mean_excess(self) -> float:
        """The mean of the rounded excess, which at γ = 0 is the loss."""
        return _moment(self.excess or self.loss, 1)


def mean_loss(counts: Counts, values: LossValues | None) -> float:
    """The mean loss that was measured: from its values if they were kept, else from its coins."""
    return counts.posterior_error if values is None else values.mean


@dataclasses.dataclass(frozen=True)
class StageEvidence:
    """One stage's measurements.

    Attributes:
      kl: KL(π_t‖π_{t-1}), recomputed from the final parameters; None for a deterministic stage.
      counts: The outcomes on the stage's evaluation examples; None if it is not evaluated.
      test_error: The posterior's error on the test set. No bound uses it.
      log_ratio: ln(dπ_t/dπ_{t-1}) at the stage's one drawn network, if that is what is certified.
      values: The losses of the same draws as `counts`, if the plan keeps them.
    """

    kl: float | None
    counts: Counts | None
    test_error: float | None = None
    log_ratio: float | None = None
    values: LossValues | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tally:
    """What was counted of one classifier. The fields are as in `StageEvidence` and `Evidence`."""

    counts: Counts = Counts()
    values: LossValues | None = None
    confusions: tuple[Confusion, ...] = ()
    train_error: float | None = None
    test_error: float | None = None
    baseline: Baseline | None = None
    trials: tuple[Trial, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self)

    def __add__(self, other: "Tally") -> "Tally":
        """The counts, values and tables of further examples or draws, added to these."""
        kept = [each.values for each in (self, other) if each.values is not None]
        return Tally(
            counts=self.counts + other.counts,
            values=sum(kept, LossValues()) if kept else None,
            confusions=merged((*self.confusions, *other.confusions)),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured:
    """A hash of each thing that `measure` was given, so that its counts go with no other.

    `weights` covers every distribution, and `sample` the data, their order and their subgroups.
    """

    weights: str
    frozen_arrays: str
    encoder: str
    model: str
    loss: str
    sample: str
    plan: str
    key: str

    def differences(self, other: "Measured") -> list[str]:
        """The names, in words, of the things whose hashes differ."""
        names = [name for name, digest in vars(self).items() if digest != getattr(other, name)]
        return [name.replace("_", " ") for name in names]


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The measurements of all stages, and what they were taken on.

    Attributes:
      stages: One entry for each stage of the plan.
      train_error: The last posterior's error on all examples. No bound uses it.
      prior_index: π_0's index j in the plan's prior grid, if it has one.
      mean_network: The test-set outcomes of the last posterior's mean, as one network.
      loss: The name of the loss that was measured.
      fingerprints: Hashes of the data.
      assumptions: What the certificate takes on trust, in sentences.
      n_test: The number of independent test examples behind each `test_error`; 0 if it is
        unknown, and then no alarm rests on them.
      confusions: The last stage's outcomes on its evaluation examples, over all draws: one table
        for all examples and one for each subgroup. See `tabulate`.
      unit: The group column, if the examples are groups of rows.
      mean_network_values: The losses behind `mean_network`, if the plan keeps values.
      baseline: For a regression, the best constant on the last stage's evaluation examples.
      untouched: The measurements of the given weights, if the plan tests them.
      trials: The evidence for each of the plan's aims.
      measured: The hashes of what was measured. Formats before 5 have none.
      identity: The hash of all that decided its run, once it belongs to one. Neither this nor
        `measured` is a result, so `==` ignores both.
    """

    stages: tuple[StageEvidence, ...]
    train_error: float | None = None
    prior_index: Natural | None = None
    mean_network: Counts | None = None
    loss: str = "zero_one"
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    n_test: int | None = None
    confusions: tuple[Confusion, ...] = ()
    unit: str | None = None
    mean_network_values: LossValues | None = None
    baseline: Baseline | None = None
    untouched: Tally | None = None
    trials: tuple[Trial, ...] = ()
    measured: Measured | None = dataclasses.field(default=None, compare=False)
    identity: str | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_fields(self)

    def tallies(self) -> dict[str, Tally]:
        """All that was counted, by the name of the classifier."""
        found = {
            f"stage {t}": Tally(
                counts=s.counts or Counts(), values=s.values, test_error=s.test_error
            )
            for t, s in enumerate(self.stages, 1)
        }
        last = f"stage {len(self.stages)}"
        found[last] = dataclasses.replace(
            found[last],
            confusions=self.confusions,
            train_error=self.train_error,
            baseline=self.baseline,
            trials=self.trials,
        )
        if self.untouched is not None:
            found[f"the {UNTOUCHED}"] = self.untouched
        if self.mean_network is not None:
            found[MEAN_NETWORK] = Tally(counts=self.mean_network, values=self.mean_network_values)
        return found


def check_divergence(t: int, kl: float, log_ratio: float | None, *, single: bool) -> None:
    """Refuses a number that is no KL, and a log-ratio that is missing, not finite or not due."""
    if not 0 <= kl < math.inf:
        raise RpbError(f"the KL of stage {t} is {kl}: it must be finite and at least 0")
    if single != (log_ratio is not None):
        raise RpbError(f"stage {t} needs a log-ratio exactly if one drawn network is certified")
    if log_ratio is not None and not math.isfinite(log_ratio):
        raise RpbError(f"the log-ratio of stage {t} is {log_ratio}: it must be finite")


def check_counts(t: int, counts: Counts, expected: int, *, has_reference: bool) -> None:
    """Refuses counts that the stage's draws cannot have given."""
    if counts.total != expected:
        raise RpbError(f"the counts of stage {t} sum to {counts.total}, not to {expected}")
    if not has_reference and counts.reference_only + counts.both:
        raise RpbError(f"the counts of stage {t} show errors of a reference, but it has none")


def check_values(
    t: int, values: LossValues | None, expected: int, *, are_kept: bool, has_excess: bool = False
) -> None:
    """Refuses values that are missing, not due, or not those of `expected` draws."""
    if (values is not None) != are_kept:
        raise RpbError(f"stage {t} needs the values of its losses exactly if they are to be kept")
    if values and (values.total, sum(values.excess.values())) != (expected, expected * has_excess):
        raise RpbError(f"the values of stage {t} are not those of {expected} draws")


def _in_pieces(one: ArrayLike, other: ArrayLike) -> Iterator[np.ndarray]:
    """Both arrays and a mask of the padding, in pieces of one length, which are compiled once."""
    rows = np.stack(np.broadcast_arrays(one, other, True)).reshape(3, -1)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _PIECE)))
    return (rows[:, start : start + _PIECE] for start in range(0, rows.shape[1], _PIECE))


def _moment(counts: dict[int, int], power: int) -> float:
    total = sum(step**power * count for step, count in counts.items())
    return total / (sum(counts.values()) * STEPS**power)
