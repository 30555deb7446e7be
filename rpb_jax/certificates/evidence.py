"""Evidence: all that measuring hands to the certificate."""

import dataclasses

import numpy as np

from rpb_jax.errors import RpbError


@dataclasses.dataclass(frozen=True)
class Counts:
    """How many pairs of draws had each outcome: who erred, the posterior or its reference."""

    neither: int = 0
    posterior_only: int = 0
    reference_only: int = 0
    both: int = 0

    def __post_init__(self) -> None:
        if not all(count >= 0 and count == int(count) for count in dataclasses.astuple(self)):
            raise RpbError(f"counts must be whole and not negative: {self}")

    @classmethod
    def of(cls, posterior_errs: np.ndarray, reference_errs: np.ndarray) -> "Counts":
        """Counts the outcomes in two boolean arrays."""
        outcomes = np.ravel(posterior_errs + 2 * reference_errs.astype(np.uint8))
        return cls(*np.bincount(outcomes, minlength=4).tolist())

    def __add__(self, other: "Counts") -> "Counts":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Counts(*(mine + theirs for mine, theirs in pairs))

    @property
    def total(self) -> int:
        """The number of pairs, m."""
        return self.neither + self.posterior_only + self.reference_only + self.both

    @property
    def posterior_error(self) -> float:
        """The fraction of the posterior's draws that erred."""
        return (self.posterior_only + self.both) / self.total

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
    """

    kl: float | None
    counts: Counts | None
    test_error: float | None = None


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
    """

    stages: tuple[StageEvidence, ...]
    train_error: float | None = None
    prior_index: int | None = None
    mean_network: Counts | None = None
    loss: str = "zero_one"
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
