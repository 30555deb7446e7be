"""What a model with thresholds makes of its scores: its answers, abstentions, sets and intervals.

Measuring, predicting and checking all go through a `Decision`, and an export copies it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rpb_jax.certificates.confusion import UNKNOWN


def probabilities(logits: np.ndarray) -> np.ndarray:
    """A network's scores, in float64 and of shape (rows, classes)."""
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
        """From each aim's metric, the index of its class if it has one, and its threshold."""
        decision = cls()
        for metric, label, threshold in thresholds:
            if metric == "coverage":
                decision = decision._replace(covering=threshold)
            elif label is None:
                decision = decision._replace(confident=threshold)
            elif threshold is not None:
                decision = decision._replace(target=(label, threshold))
        return decision

    def answers(self, scores: np.ndarray) -> np.ndarray:
        """Class indices, whether or not the model abstains; −1 where a score is NaN."""
        ranked = scores
        if self.target is not None:
            (label, threshold), ranked = self.target, scores.clip(-1e300, 1e300)
            ranked[:, label] = np.where(scores[:, label] >= threshold, np.inf, -np.inf)
        return np.where(np.isnan(scores).any(axis=1), UNKNOWN, ranked.argmax(axis=1))

    def confidence(self, scores: np.ndarray) -> np.ndarray:
        """The score of each row's answer; NaN where it has none."""
        answers = self.answers(scores)
        return np.where(answers == UNKNOWN, np.nan, scores[np.arange(len(scores)), answers])

    def answered(self, scores: np.ndarray) -> np.ndarray:
        """Whether the model answers each row, and does not abstain."""
        assert self.confident is not None
        return self.confidence(scores) >= self.confident

    def sets(self, scores: np.ndarray) -> np.ndarray:
        """Whether each class is in each row's set."""
        assert self.covering is not None
        return scores >= self.covering

    def intervals(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's lowest and highest value, in shape (rows, 2)."""
        assert self.covering is not None
        return outputs.astype(np.float64) + np.array([-self.covering, self.covering])

    def covers(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether each row's set holds its class index, or its interval its number."""
        if labels.dtype.kind == "f":
            low, high = self.intervals(scores).T
            return (low <= labels) & (labels <= high)
        return self.sets(scores)[np.arange(len(labels)), labels] & (labels >= 0)

    def mark(self, scores: np.ndarray, labels: np.ndarray) -> Marks:
        """Applies all thresholds to these rows."""
        all_rows = np.ones(len(scores), bool)
        return Marks(
            is_wrong=self.answers(scores) != labels,
            is_answered=all_rows if self.confident is None else self.answered(scores),
            is_covered=~all_rows if self.covering is None else self.covers(scores, labels),
        )
