"""Scores classifiers on examples, and tallies their outcomes. Runs and streams share it."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.evidence import LossValues, Tally
from rpb_jax.certificates.outcomes import Outcomes
from rpb_jax.data import Examples, Sample
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.randomness.keys import Purpose, derive_key, make_host_generator
from rpb_jax.training.losses import Loss

# Draws are scored this many at a time, which bounds the memory and the time between checkpoints.
_DRAWS_AT_ONCE = 32
# A coin takes as many of a random word's 64 bits as a float64 holds.
_BITS_OF_A_COIN = 53


class CountRequest(NamedTuple):
    """What is to be counted of one classifier. Classifiers go by their stage's number.

    Attributes:
      stage: The classifier.
      rows: The examples.
      reference: The classifier that it is compared with, if any.
      gamma: The weight of that one's loss.
      sample: The sample that the rows are of, if confusion tables are wanted.
    """

    stage: int
    rows: range
    reference: int | None = None
    gamma: float = 0.0
    sample: Sample | None = None


class Scores(NamedTuple):
    """A classifier's results on consecutive rows.

    Attributes:
      rows: Their positions.
      losses: Shape (draws, rows).
      answers: The predicted classes, likewise; `UNKNOWN` for NaN outputs.
    """

    rows: range
    losses: np.ndarray
    answers: np.ndarray

    def select(self, rows: range, sample: Sample | None = None) -> Outcomes:
        """The outcomes on some of the rows. With the sample, also their labels and subgroups."""
        part = slice(rows.start - self.rows.start, rows.stop - self.rows.start)
        outcomes = Outcomes(self.losses[:, part], self.answers[:, part])
        if sample is None:
            return outcomes
        positions = np.arange(rows.start, rows.stop)
        subgroups = {
            name: (column.values, column.codes[positions])
            for name, column in sample.subgroups.items()
        }
        return outcomes._replace(
            labels=sample.train.at(positions).labels,
            n_classes=len(sample.encoder.classes or ()),
            subgroups=subgroups,
        )


@dataclasses.dataclass(frozen=True)
class Meter:
    """Measures on one set of examples. A draw depends only on the key, its number and its row.

    Attributes:
      key: The key of measuring.
      scorer: Runs the model.
      examples: The examples.
      loss: The loss.
      keeps_values: Whether the losses' values are counted too.
      is_test: Whether the examples are a test set, which gets other draws.
    """

    key: jax.Array
    scorer: Scorer
    examples: DeviceExamples
    loss: Loss
    keeps_values: bool
    is_test: bool = False

    def switch_to_test_set(self, test: Examples) -> "Meter":
        """The same meter for a test set."""
        examples = DeviceExamples(test, self.examples.devices, resident=False)
        return dataclasses.replace(self, examples=examples, is_test=True)

    def score_classifiers(
        self,
        classifiers: Mapping[int, Classifier],
        comparisons: Iterable[CountRequest],
        draws: range = range(1),
    ) -> dict[int, Scores]:
        """Scores each classifier once, on all the rows that the comparisons need of it.

        So a stage's own draws serve again as the next one's reference.
        """
        needed: dict[int, list[range]] = collections.defaultdict(list)
        for comparison in comparisons:
            if not comparison.rows:
                continue
            needed[comparison.stage].append(comparison.rows)
            if comparison.reference is not None:
                needed[comparison.reference].append(comparison.rows)
        scores = {}
        for t, parts in needed.items():
            rows = range(min(part.start for part in parts), max(part.stop for part in parts))
            scores[t] = self._score_rows(t, classifiers[t], rows, draws)
        return scores

    def tally(
        self, scores: Mapping[int, Scores], comparison: CountRequest, draws: range = range(1)
    ) -> Tally:
        """Counts who errs in one comparison, from the `scores` of these draws."""
        rows = comparison.rows
        if not rows:
            return Tally(values=LossValues() if self.keeps_values else None)
        outcomes = scores[comparison.stage].select(rows, comparison.sample)
        reference_losses = None
        if comparison.reference is not None:
            reference_losses = scores[comparison.reference].select(rows).losses
        return outcomes.tally(
            reference_losses,
            coins=self._draw_coins(comparison.stage, rows, draws),
            gamma=comparison.gamma,
            keeps_values=self.keeps_values,
        )

    def measure_mean_loss(self, t: int, classifier: Classifier) -> float:
        """A classifier's mean loss on all of the examples. No bound uses it."""
        scores = self._score_rows(t, classifier, range(len(self.examples)), range(1))
        return float(scores.losses.mean(dtype=np.float64))

    def _draw_coins(self, t: int, rows: range, draws: range) -> np.ndarray:
        """Uniform numbers in [0, 1), shaped (draws, rows), that turn fractional losses into errors.

        Each depends on the key, the stage, its draw and its row alone.
        """
        key = derive_key(self.key, Purpose.COIN_TEST if self.is_test else Purpose.COIN, t)
        words = [
            make_host_generator(key, d).advance(rows.start).random_raw(len(rows)) for d in draws
        ]
        return (np.stack(words) >> (64 - _BITS_OF_A_COIN)) * 2.0**-_BITS_OF_A_COIN

    def _score_rows(self, t: int, classifier: Classifier, rows: range, draws: range) -> Scores:
        """Scores a fresh classifier for each draw and row. Refuses a loss outside [0, 1]."""
        score = _LossAndClass(self.loss)
        if isinstance(classifier, FixedNetwork):
            once = self.scorer.score_fixed_network(classifier.params, self.examples, rows, score)
            losses, answers = (np.tile(array, (len(draws), 1)) for array in once)
        else:
            key = derive_key(self.key, Purpose.MEASURE_TEST if self.is_test else Purpose.MEASURE, t)
            losses, answers = self.scorer.score_draws(
                key, classifier, self.examples, rows, score, draws
            )
        return Scores(rows, self.loss.in_range(losses), answers)


def group_draws(draws: int) -> list[range]:
    """Splits the indices 0 … draws − 1 into groups: the first alone, then a few at a time."""
    groups = [range(1)]
    for start in range(1, draws, _DRAWS_AT_ONCE):
        groups.append(range(start, min(start + _DRAWS_AT_ONCE, draws)))
    return groups


@dataclasses.dataclass(frozen=True)
class _LossAndClass:
    """Scores one example with its loss and its predicted class.

    Unlike a closure it is equal for equal losses, so that `jit` compiles it once.
    """

    loss: Loss

    def __call__(self, outputs: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        answer = jnp.where(jnp.isnan(outputs).any(), UNKNOWN, jnp.argmax(outputs))
        return self.loss(outputs, label), answer.astype(jnp.int32)
