"""Evidence: all that measuring hands to the certificate."""

import dataclasses
import math

import numpy as np

from rpb_jax import bounds, compiling
from rpb_jax.arguments import (
    as_number,
    as_tuple,
    check_instance,
)
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.errors import RpbError

_PIECE = 2**15
_count = compiling.jit(compiling.Runs.ONCE)(bounds.excess_counts)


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
        errs = np.broadcast_arrays(posterior_errs, reference_errs, True)
        rows = np.stack(errs).reshape(3, -1)
        # In pieces of one length, with a mask for the padding, it is compiled once.
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _PIECE)))
        starts = range(0, rows.shape[1], _PIECE)
        pieces = [_count(*rows[:, start : start + _PIECE]) for start in starts]
        return sum((cls(*piece.tolist()) for piece in pieces), cls())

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
class StageEvidence:
    """One stage's measurements.

    Attributes:
      kl: KL(π_t‖π_{t-1}), recomputed from the final parameters; None for a deterministic stage.
      counts: The outcomes on the stage's evaluation examples; None if it is not evaluated.
      test_error: The posterior's error on the test set. No bound uses it.
      log_ratio: ln(dπ_t/dπ_{t-1}) at the stage's one drawn network, if that is what is certified.
    """

    kl: float | None
    counts: Counts | None
    test_error: float | None = None
    log_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.counts is not None:
            check_instance("counts", self.counts, Counts)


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
    """

    stages: tuple[StageEvidence, ...]
    train_error: float | None = None
    prior_index: int | None = None
    mean_network: Counts | None = None
    loss: str = "zero_one"
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    n_test: int | None = None
    confusions: tuple[Confusion, ...] = ()
    unit: str | None = None

    def __post_init__(self) -> None:
        for name, kind in (("stages", StageEvidence), ("confusions", Confusion)):
            object.__setattr__(self, name, as_tuple(name, getattr(self, name), kind))


def check_divergence(t: int, kl: float, log_ratio: float | None, *, single: bool) -> None:
    """Refuses a number that is no KL, and a log-ratio that is missing, not finite or not due."""
    if not 0 <= as_number("kl", kl) < math.inf:
        raise RpbError(f"the KL of stage {t} is {kl}: it must be finite and at least 0")
    if single != (log_ratio is not None):
        raise RpbError(f"stage {t} needs a log-ratio exactly if one drawn network is certified")
    if single and not math.isfinite(as_number("log_ratio", log_ratio)):
        raise RpbError(f"the log-ratio of stage {t} is {log_ratio}: it must be finite")


def check_counts(t: int, counts: Counts, expected: int, *, has_reference: bool) -> None:
    """Refuses counts that the stage's draws cannot have given."""
    check_instance("counts", counts, Counts)
    if counts.total != expected:
        raise RpbError(f"the counts of stage {t} sum to {counts.total}, not to {expected}")
    if not has_reference and counts.reference_only + counts.both:
        raise RpbError(f"the counts of stage {t} show errors of a reference, but it has none")
