"""What a model with thresholds makes of its scores: its answers, abstentions, sets and intervals.

Measuring, predicting and checking all go through a `Decision`, and an export copies it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rpb_jax.certificates.confusion import UNKNOWN

# Scores are clipped to this size where an infinity must rank above or below all of them.
_LARGEST_SCORE = 1e300


def compute_class_probabilities(logits: np.ndarray) -> np.ndarray:
    """Computes the softmax of logits of shape (rows, classes), in float64: a network's scores."""
    with np.errstate(invalid="ignore"):
        odds = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


class Marks(NamedTuple):
    """For each labelled row, what thresholds made of its scores, which need then not be kept.

    Attributes:
      is_wrong: Whether its answer is not its label, whether or not the model abstained.
      is_answered: Whether the model answered. All are True if it never abstains.
      is_covered: Whether its set or interval holds its label. All are False if there are none.
    """

    is_wrong: np.ndarray
    is_answered: np.ndarray
    is_covered: np.ndarray


class Decision(NamedTuple):
    """Thresholds on scores of shape (rows, classes), or on a regression's (rows, 1).

    Attributes:
      target: A class's index, and the score from which on that class is the answer. Below it the
        best other class is. Without a target the answer is the class with the highest score.
      confident: The score that an answer needs, or else the model abstains.
      covering: The score from which on a class is in the set; or half the width of an interval.
    """

    target: tuple[int, float] | None = None
    confident: float | None = None
    covering: float | None = None

    @classmethod
    def of(cls, thresholds: Iterable[tuple[str, int | None, float | None]]) -> "Decision":
        """Builds the decision from each aim's metric, and its class index and threshold if any.

        An aim is a level for which a threshold was chosen. "coverage" sets `covering`, an aim with
        a class sets `target`, and any other sets `confident`.
        """
        decision = cls()
        for metric, label, threshold in thresholds:
            if metric == "coverage":
                decision = decision._replace(covering=threshold)
            elif label is None:
                decision = decision._replace(confident=threshold)
            elif threshold is not None:
                decision = decision._replace(target=(label, threshold))
        return decision

    def choose_answers(self, scores: np.ndarray) -> np.ndarray:
        """Chooses each row's class index, even where the model abstains; −1 if a score is NaN."""
        ranked = scores
        if self.target is not None:
            label, threshold = self.target
            ranked = scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE)
            ranked[:, label] = np.where(scores[:, label] >= threshold, np.inf, -np.inf)
        has_nan = np.isnan(scores).any(axis=1)
        return np.where(has_nan, UNKNOWN, ranked.argmax(axis=1))

    def score_answers(self, scores: np.ndarray) -> np.ndarray:
        """Returns the score of each row's answer; NaN where it has none."""
        answers = self.choose_answers(scores)
        return np.where(answers == UNKNOWN, np.nan, scores[np.arange(len(scores)), answers])

    def is_answered(self, scores: np.ndarray) -> np.ndarray:
        """Returns for each row whether the model answers, and does not abstain."""
        assert self.confident is not None
        return self.score_answers(scores) >= self.confident

    def build_sets(self, scores: np.ndarray) -> np.ndarray:
        """Returns for each row and class whether the class is in the row's set."""
        assert self.covering is not None
        return scores >= self.covering

    def build_intervals(self, outputs: np.ndarray) -> np.ndarray:
        """Returns the two ends of each row's interval, in shape (rows, 2)."""
        assert self.covering is not None
        return outputs.astype(np.float64) + np.array([-self.covering, self.covering])

    def covers(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns for each row whether its set holds its class, or its interval its target."""
        is_regression = labels.dtype.kind == "f"
        if is_regression:
            low, high = self.build_intervals(scores).T
            return (low <= labels) & (labels <= high)
        is_in_set = self.build_sets(scores)[np.arange(len(labels)), labels]
        is_declared = labels >= 0
        return is_in_set & is_declared

    def mark(self, scores: np.ndarray, labels: np.ndarray) -> Marks:
        """Finds for each labelled row whether it is wrong, answered and covered by its set."""
        every_row = np.ones(len(scores), bool)
        no_row = np.zeros(len(scores), bool)
        return Marks(
            is_wrong=self.choose_answers(scores) != labels,
            is_answered=every_row if self.confident is None else self.is_answered(scores),
            is_covered=no_row if self.covering is None else self.covers(scores, labels),
        )
