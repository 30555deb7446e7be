"""How the pilot guesses the error after more training examples, and where to split the sample.

These are rules of thumb. A bad guess can make a certificate higher, but never false.
"""

from typing import NamedTuple

import numpy as np

# A bound lies about this many standard errors above the observed error: fewer with an exact
# binomial tail, more with betting. One value serves both, so that they train the same network.
_STANDARD_ERRORS = 2.3
# The largest part of the sample that the first chunk may have, and how many sizes are compared.
_LARGEST_FIRST_CHUNK = 0.85
_SIZES_COMPARED = 50
# More examples close the gap between the training error and the true error from both sides, so
# only this part of the gap comes off the true error.
_REDUCIBLE_PART_OF_GAP = 0.6


class LearningCurve(NamedTuple):
    """The error after m training examples, as `floor + reducible/√m`."""

    floor: float
    reducible: float

    @classmethod
    def estimate(
        cls, n_train: int, error: float, training_error: float, baseline: float
    ) -> "LearningCurve":
        """The curve through one measured point, with a guess of how much can be learnt away.

        Args:
          n_train: The number of training examples.
          error: The error on other examples.
          training_error: The error on the training examples.
          baseline: The error of always giving the same answer.
        """
        # No error in a few hundred examples does not mean that there is none.
        error = min(max(error, 1 / n_train), 1 - 1 / n_train)
        share_if_overfitted = _REDUCIBLE_PART_OF_GAP * (error - training_error) / error
        # A task that is nearly solved has little label noise, so most of its error is reducible.
        share_if_solved = (1 - error / max(baseline, error)) ** 4
        reducible_share = max(share_if_overfitted, share_if_solved)
        return cls(
            floor=error * (1 - reducible_share), reducible=error * reducible_share * n_train**0.5
        )

    def predict_error(self, n_train: np.ndarray | int) -> np.ndarray:
        """The expected error after training on `n_train` examples."""
        return self.floor + self.reducible / np.sqrt(n_train)

    def choose_first_chunk(self, n: int, fewest: int, dispersion: float) -> int:
        """How many of n examples to train on, for the lowest expected bound on the rest.

        Args:
          n: The size of the sample.
          fewest: The smallest size that may be chosen.
          dispersion: The loss's variance, as a part of that of a 0-1 loss with the same mean.
        """
        most = max(fewest, _LARGEST_FIRST_CHUNK * n)
        sizes = np.linspace(fewest, most, _SIZES_COMPARED).astype(int)
        errors = self.predict_error(sizes)
        n_eval = n - sizes
        # The two terms of a Bernstein bound.
        variance_term = _STANDARD_ERRORS * np.sqrt(dispersion * errors * (1 - errors) / n_eval)
        range_term = _STANDARD_ERRORS**2 / (3 * n_eval)
        return int(sizes[np.argmin(errors + variance_term + range_term)])
