"""Evidence: all that measuring hands to the certificate."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rpb_jax import bounds
from rpb_jax.base import compiling
from rpb_jax.base.arguments import (
    NaturalNumber,
    WholeNumber,
    as_number,
    check_fields,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._values import VALUE_GRID_STEPS
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.confusion import Confusion, merge_tables
from rpb_jax.certificates.thresholds import Trial
from rpb_jax.certificates.wording import UNTOUCHED

MEAN_NETWORK = "the mean network"

# Outcomes are counted in pieces of one length, so that the counting is compiled once.
_PIECE_LENGTH = 2**15
# A loss in [0, 1] and an excess loss in [−1, 1], each as a whole number of steps of 1/STEPS.
_LossSteps = Annotated[int, msgspec.Meta(ge=0, le=VALUE_GRID_STEPS)]
_ExcessSteps = Annotated[int, msgspec.Meta(ge=-VALUE_GRID_STEPS, le=VALUE_GRID_STEPS)]

_count_outcomes_of_piece = compiling.jit(compiling.Runs.ONCE)(bounds.excess_counts)
_count_values_of_piece = compiling.jit(compiling.Runs.ONCE)(bounds.value_counts)


@dataclasses.dataclass(frozen=True)
class Counts:
    """How many pairs of draws had each outcome: who erred, the posterior or its reference.

    A pair is one classifier from the posterior and one from the reference, on the same example.
    Without a reference, the last two counts are 0. The counts of further examples add with `+`.

    Attributes:
      neither: Both classifiers were right.
      posterior_only: Only the posterior's erred.
      reference_only: Only the reference's erred.
      both: Both erred.
    """

    neither: int = 0
    posterior_only: int = 0
    reference_only: int = 0
    both: int = 0

    def __post_init__(self) -> None:
        """Makes each count an int, and refuses one that is negative or not whole."""
        for name, count in vars(self).items():
            value = as_number(name, count)
            if not (value >= 0 and value.is_integer()):
                raise RpbError(f"counts must be whole and not negative: {self}")
            object.__setattr__(self, name, int(count))

    @classmethod
    def of(cls, posterior_errs: np.ndarray, reference_errs: np.ndarray) -> "Counts":
        """Counts the outcomes in two boolean arrays that broadcast to one shape."""
        total = cls()
        for own, other, mask in _pad_into_pieces(posterior_errs, reference_errs):
            total += cls(*_count_outcomes_of_piece(own, other, mask).tolist())
        return total

    def __add__(self, other: "Counts") -> "Counts":
        """The counts of both samples together, outcome by outcome."""
        return Counts(
            neither=self.neither + other.neither,
            posterior_only=self.posterior_only + other.posterior_only,
            reference_only=self.reference_only + other.reference_only,
            both=self.both + other.both,
        )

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

    The rounded loss is never below the true one, so a bound on it holds for both. The values of
    further examples add with `+`.

    Attributes:
      loss: For each number of 4096ths, how many draws had that loss ℓ.
      excess: The same for ℓ − γℓ′, which is rounded as a whole. Empty without a reference.
    """

    loss: dict[_LossSteps, WholeNumber] = dataclasses.field(default_factory=dict)
    excess: dict[_ExcessSteps, WholeNumber] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, counts in vars(self).items():
            object.__setattr__(self, name, dict(sorted(counts.items())))

    @classmethod
    def of(
        cls, losses: ArrayLike, reference_losses: ArrayLike | None = None, gamma: float = 0.0
    ) -> "LossValues":
        """Counts float32 losses in [0, 1], and with a reference and γ > 0 their excess too."""
        plain = _count_rounded_excess(losses, reference_losses=0, gamma=0)
        if reference_losses is None or not gamma:
            return cls(plain)
        return cls(plain, _count_rounded_excess(losses, reference_losses, gamma))

    def __add__(self, other: "LossValues") -> "LossValues":
        return LossValues(
            loss=collections.Counter(self.loss) + collections.Counter(other.loss),
            excess=collections.Counter(self.excess) + collections.Counter(other.excess),
        )

    def distance(self, other: "LossValues") -> float:
        """Returns by how much single losses must change, in all, to give the other values.

        That is the earth mover's distance. It is taken of the losses and of the excesses, and the
        larger one is returned.
        """
        of_losses = _count_steps_between(self.loss, other.loss)
        of_excesses = _count_steps_between(self.excess, other.excess)
        return max(of_losses, of_excesses) / VALUE_GRID_STEPS

    @property
    def total(self) -> int:
        """The number of draws, m."""
        return sum(self.loss.values())

    @property
    def mean(self) -> float:
        """The mean of the rounded losses."""
        return _compute_moment(self.loss, power=1)

    @property
    def variance(self) -> float:
        """The variance of the rounded losses."""
        return max(0.0, _compute_moment(self.loss, power=2) - self.mean**2)

    @property
    def mean_excess(self) -> float:
        """The mean of the rounded excess, which at γ = 0 is the loss."""
        return _compute_moment(self.excess or self.loss, power=1)


def compute_measured_loss(counts: Counts, values: LossValues | None) -> float:
    """Returns the measured mean loss: from its values if they were kept, else from the counts."""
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
    """What was counted of one classifier.

    Attributes:
      counts: Its outcomes on its evaluation examples, over all draws.
      values: The losses behind `counts`, if their values are kept.
      confusions: The same outcomes by label and answer, from `tabulate`.
      train_error: Its error on all examples. No bound uses it.
      test_error: Its error on the test set. No bound uses it.
      baseline: For a regression, the best constant on its evaluation examples.
      trials: The evidence for each aim that chooses a threshold.
    """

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
        """Adds the counts, values and tables of further examples or draws. The rest is dropped."""
        kept = [tally.values for tally in (self, other) if tally.values is not None]
        return Tally(
            counts=self.counts + other.counts,
            values=sum(kept, LossValues()) if kept else None,
            confusions=merge_tables((*self.confusions, *other.confusions)),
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
        """Lists the things whose hashes differ, by names that can stand in a message."""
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
    prior_index: NaturalNumber | None = None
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
        """Returns all that was counted of each classifier, by its name, such as "stage 2"."""
        by_name = {}
        for t, stage in enumerate(self.stages, 1):
            by_name[f"stage {t}"] = Tally(
                counts=stage.counts or Counts(), values=stage.values, test_error=stage.test_error
            )
        last = f"stage {len(self.stages)}"
        by_name[last] = dataclasses.replace(
            by_name[last],
            confusions=self.confusions,
            train_error=self.train_error,
            baseline=self.baseline,
            trials=self.trials,
        )
        if self.untouched is not None:
            by_name[f"the {UNTOUCHED}"] = self.untouched
        if self.mean_network is not None:
            by_name[MEAN_NETWORK] = Tally(counts=self.mean_network, values=self.mean_network_values)
        return by_name


def choose_divergence(kl: float | None, log_ratio: float | None) -> float:
    """Returns what a stage's bounds pay for its training: a drawn network's log-ratio, or the KL.

    A deterministic stage has neither, and pays 0.
    """
    divergence = kl if log_ratio is None else log_ratio
    return divergence or 0.0


def check_divergence(t: int, kl: float, log_ratio: float | None, *, is_drawn: bool) -> None:
    """Refuses a KL of stage t that is negative or not finite, and a log-ratio that does not fit.

    The stage needs a finite log-ratio if one network `is_drawn` from it, and must have none else.
    """
    if not 0 <= kl < math.inf:
        raise RpbError(f"the KL of stage {t} is {kl}: it must be finite and at least 0")
    if is_drawn != (log_ratio is not None):
        raise RpbError(f"stage {t} needs a log-ratio exactly if one drawn network is certified")
    if log_ratio is not None and not math.isfinite(log_ratio):
        raise RpbError(f"the log-ratio of stage {t} is {log_ratio}: it must be finite")


def check_counts(t: int, counts: Counts, expected: int, *, has_reference: bool) -> None:
    """Refuses counts that the `expected` draws of stage t cannot have given."""
    if counts.total != expected:
        raise RpbError(f"the counts of stage {t} sum to {counts.total}, not to {expected}")
    reference_errors = counts.reference_only + counts.both
    if reference_errors and not has_reference:
        raise RpbError(f"the counts of stage {t} show errors of a reference, but it has none")


def check_values(
    t: int, values: LossValues | None, expected: int, *, are_kept: bool, has_excess: bool = False
) -> None:
    """Refuses loss values of stage t that are not those of its `expected` draws.

    They must be there exactly if they `are_kept`, and their excess exactly if it `has_excess`.
    """
    if (values is not None) != are_kept:
        raise RpbError(f"stage {t} needs the values of its losses exactly if they are to be kept")
    if values is None:
        return
    expected_excesses = expected if has_excess else 0
    if values.total != expected or sum(values.excess.values()) != expected_excesses:
        raise RpbError(f"the values of stage {t} are not those of {expected} draws")


def _pad_into_pieces(own: ArrayLike, other: ArrayLike) -> Iterator[np.ndarray]:
    """Flattens two arrays that broadcast, and yields them in pieces of shape (3, _PIECE_LENGTH).

    The rows of a piece are `own`, `other`, and a mask that is 0 where the last piece is padded.
    """
    rows = np.stack(np.broadcast_arrays(own, other, True)).reshape(3, -1)
    padding = -rows.shape[1] % _PIECE_LENGTH
    rows = np.pad(rows, ((0, 0), (0, padding)))
    for start in range(0, rows.shape[1], _PIECE_LENGTH):
        yield rows[:, start : start + _PIECE_LENGTH]


def _count_rounded_excess(
    losses: ArrayLike, reference_losses: ArrayLike, gamma: float
) -> dict[int, int]:
    """Counts the values of ℓ − γℓ′ by their number of steps, rounded up. Zeros are left out."""
    total = np.zeros(len(bounds.value_grid()), np.int64)
    for piece in _pad_into_pieces(losses, reference_losses):
        own, other, mask = piece.astype(np.float32)
        counts = np.asarray(_count_values_of_piece(own, other, gamma=np.float32(gamma), mask=mask))
        is_marked_invalid = counts[0] < 0
        if is_marked_invalid:
            raise RpbError("only losses in [0, 1] can be counted: clip or rescale them")
        total += counts
    # The grid starts at −1, which is −STEPS steps.
    return {int(index) - VALUE_GRID_STEPS: int(total[index]) for index in np.flatnonzero(total)}


def _count_steps_between(one: Mapping[int, int], other: Mapping[int, int]) -> float:
    """Returns the earth mover's distance between two sets of counted values, in steps."""
    return float(np.abs(_accumulate_over_grid(one) - _accumulate_over_grid(other)).sum())


def _accumulate_over_grid(counts: Mapping[int, int]) -> np.ndarray:
    """Returns for each value of the grid from −1 to 1 how many counted values are at most that."""
    indices = np.fromiter(counts, int, len(counts)) + VALUE_GRID_STEPS
    return np.bincount(
        indices, weights=list(counts.values()), minlength=2 * VALUE_GRID_STEPS + 1
    ).cumsum()


def _compute_moment(counts: Mapping[int, int], power: int) -> float:
    """Returns the mean of value**power, where `counts` has the values by their number of steps."""
    total = sum(step**power * count for step, count in counts.items())
    return total / (sum(counts.values()) * VALUE_GRID_STEPS**power)
