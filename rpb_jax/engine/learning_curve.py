"""A guess of how the error falls with more examples, and the split that follows from it."""

from typing import NamedTuple

import numpy as np

# A bound lies about this many standard errors above the observed error: fewer with an exact
# binomial tail, more with betting. One value serves both, so that they train the same network.
_STANDARD_ERRORS = 2.3
_LARGEST_FIRST_CHUNK = 0.85


class LearningCurve(NamedTuple):
    """The error after m training examples, as `floor + reducible/√m`."""

    floor: float
    reducible: float

    @classmethod
    def through(
        cls, examples: int, error: float, training_error: float, baseline: float
    ) -> "LearningCurve":
        """The curve through one measured point.

        Args:
          examples: The number of training examples.
          error: The error on other examples.
          training_error: The error on the training examples.
          baseline: The error of always giving the same answer.
        """
        # No error in a few hundred examples does not mean that there is none.
        error = min(max(error, 1 / examples), 1 - 1 / examples)
        # More examples close the gap to the training error from both sides. And a task that is
        # nearly solved has little label noise, so most of its error can still be learnt away.
        overfitted = 0.6 * (error - training_error) / error
        solved = (1 - error / max(baseline, error)) ** 4
        share = max(overfitted, solved)
        return cls(error * (1 - share), error * share * examples**0.5)

    def error(self, examples: np.ndarray | int) -> np.ndarray:
        """The expected error after training on so many examples."""
        return self.floor + self.reducible / np.sqrt(examples)

    def best_cut(self, n: int, earliest: int) -> int:
        """Where the first chunk of n examples should end, for the lowest bound on the rest."""
        cuts = np.linspace(earliest, max(earliest, _LARGEST_FIRST_CHUNK * n), 50).astype(int)
        error, rest = self.error(cuts), n - cuts
        width = _STANDARD_ERRORS * np.sqrt(error * (1 - error) / rest)
        return int(cuts[np.argmin(error + width + _STANDARD_ERRORS**2 / (3 * rest))])
