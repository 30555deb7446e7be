"""How often a bound failed, and whether that is more than it may.

Each study of validity also plants faults: it makes a known mistake on purpose, to show that it
would notice one.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

from experiments import common

# The titles of planted faults start with this. A study must catch those, and nothing else.
FAULT = "fault: "
_SIGNIFICANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How often a bound failed.

    Attributes:
      rate: The share of samples on which it was false, or the exact probability of that.
      allowed: The probability with which it may be false.
      samples: How many samples were simulated; None if the rate is exact.
    """

    rate: float
    allowed: float
    samples: int | None = None

    @classmethod
    def from_failures(cls, failed: Sequence[bool], allowed: float) -> "Outcome":
        """Makes the outcome from whether the bound failed on each simulated sample."""
        return cls(float(np.mean(failed)), allowed, len(failed))

    @property
    def is_caught(self) -> bool:
        """Whether the rate is above what is allowed, by more than chance explains at 0.1%."""
        if self.samples is None:
            return self.rate > self.allowed
        failures = round(self.rate * self.samples)
        return bool(stats.binom.sf(failures - 1, self.samples, self.allowed) < _SIGNIFICANCE)


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one simulated sample showed.

    Attributes:
      is_false: Whether the package's own result was false.
      faults: For each planted fault, by its description, whether the result was false with it.
    """

    is_false: bool
    faults: Mapping[str, bool] = dataclasses.field(default_factory=dict)


def tally_trials(
    case: str, trials: Sequence[Trial], allowed: float, fault_suffix: str = ""
) -> dict[str, Outcome]:
    """Returns the outcome of a case under its own name, and then those of its planted faults.

    A trial is one simulated sample, and a planted fault a mistake that is made on purpose.
    `allowed` is the probability with which a result may be false. `fault_suffix` ends the faults'
    titles, to tell apart a fault that several cases plant.
    """
    outcomes = {case: Outcome.from_failures([trial.is_false for trial in trials], allowed)}
    for fault in trials[0].faults:
        failed = [trial.faults[fault] for trial in trials]
        outcomes[FAULT + fault + fault_suffix] = Outcome.from_failures(failed, allowed)
    return outcomes


def judge_study(outcomes: Mapping[str, Outcome]) -> int:
    """Returns a study's exit status: 0 if the planted faults, and only they, are caught, else 1."""
    caught = {title for title, outcome in outcomes.items() if outcome.is_caught}
    planted = {title for title in outcomes if FAULT in title}
    return 0 if caught == planted else 1


def run_study(
    study: str, cases: Iterable[str], measure_case: Callable[[str], dict[str, Outcome]]
) -> int:
    """Measures and stores the cases that the study's file lacks. Returns the exit status."""

    def compute_entry(case: str) -> dict[str, dict]:
        return {title: dataclasses.asdict(found) for title, found in measure_case(case).items()}

    results = common.Results(study)
    outcomes = {}
    for case in cases:
        entry = results.read_or_compute(case, functools.partial(compute_entry, case))
        outcomes |= {f"{case}: {title}": Outcome(**fields) for title, fields in entry.items()}
    return judge_study(outcomes)
