"""How often a bound failed, and whether that is more than it may."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import stats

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
