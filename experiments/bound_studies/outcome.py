"""How often a bound failed, and whether that is more than it may."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy import stats

from experiments import common

# The names of planted faults start with this. A study must catch those, and nothing else.
FAULT = "fault: "


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How often a bound failed. `samples` is None where all samples were enumerated."""

    rate: float
    allowed: float
    samples: int | None = None

    @classmethod
    def of(cls, failed: Sequence[bool], allowed: float) -> "Outcome":
        """The outcome of simulated samples."""
        return cls(float(np.mean(failed)), allowed, len(failed))

    @property
    def is_caught(self) -> bool:
        """Whether the rate is above what is allowed, by more than chance explains at 0.1%."""
        if self.samples is None:
            return self.rate > self.allowed
        failures = round(self.rate * self.samples)
        return bool(stats.binom.sf(failures - 1, self.samples, self.allowed) < 1e-3)


def run_study(
    study: str, cases: Iterable[str], outcomes: Callable[[str], dict[str, Outcome]]
) -> int:
    """Stores each case's outcomes. Returns 1 unless the faults, and only they, are caught."""
    results, surprises = common.Results(study), 0
    for name in cases:

        def compute(name: str = name) -> dict[str, dict]:
            return {title: dataclasses.asdict(found) for title, found in outcomes(name).items()}

        for title, stored in results.entry(name, compute).items():
            surprises += Outcome(**stored).is_caught != title.startswith(FAULT)
    return int(surprises > 0)
