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
from rpb_jax.randomness.keys import Purpose, derive, host_generator
from rpb_jax.training.losses import Loss

# Draws are scored this many at a time, which bounds the memory and the time between checkpoints.
_DRAWS_AT_ONCE = 32


class Comparison(NamedTuple):
    """What is counted of one classifier. Classifiers go by their stage's number.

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
    """Losses and predicted classes (-1 for NaN outputs), shaped (draw, row), on some rows."""

    rows: range
    losses: np.ndarray
    answers: np.ndarray

    def on(self, rows: range, sample: Sample | None = None) -> Outcomes:
        """The outcomes on some of the rows, with what the sample knows of them, if it is given."""
        part = slice(rows.start - self.rows.start, rows.stop - self.rows.start)
        found = Outcomes(self.losses[:, part], self.answers[:, part])
        if sample is None:
            return found
        at = np.arange(rows.start, rows.stop)
        return found._replace(
            labels=sample.train.at(at).labels,
            n_classes=len(sample.encoder.classes or ()),
            subgroups={name: (c.values, c.codes[at]) for name, c in sample.subgroups.items()},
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

    def on_test_set(self, test: Examples) -> "Meter":
        """The same meter for a test set."""
        examples = DeviceExamples(test, self.examples.devices, resident=False)
        return dataclasses.replace(self, examples=examples, is_test=True)

    def scores(
        self,
        classifiers: Mapping[int, Classifier],
        comparisons: Iterable[Comparison],
        draws: range = range(1),
    ) -> dict[int, Scores]:
        """Scores each classifier once, on all the rows that the comparisons need of it.

        So a stage's own draws serve again as the next one's reference.
        """
        needed: dict[int, list[int]] = collections.defaultdict(list)
        for each in comparisons:
            for t in (each.stage, each.reference):
                if t is not None and each.rows:
                    needed[t] += each.rows.start, each.rows.stop
        return {
            t: self._scores(t, classifiers[t], range(min(ends), max(ends)), draws)
            for t, ends in needed.items()
        }

    def tally(
        self, scores: Mapping[int, Scores], comparison: Comparison, draws: range = range(1)
    ) -> Tally:
        """Counts who errs in one comparison, from the `scores` of these draws."""
        t, rows, reference, gamma, sample = comparison
        if not rows:
            return Tally(values=LossValues() if self.keeps_values else None)
        key = derive(self.key, Purpose.COIN_TEST if self.is_test else Purpose.COIN, t)
        words = [host_generator(key, d).advance(rows.start).random_raw(len(rows)) for d in draws]
        outcomes = scores[t].on(rows, sample)
        return outcomes.tally(
            None if reference is None else scores[reference].on(rows).losses,
            coins=(np.stack(words) >> 11) * 2.0**-53,
            gamma=gamma,
            keeps_values=self.keeps_values,
        )

    def mean_loss(self, t: int, classifier: Classifier) -> float:
        """A classifier's mean loss on all of the examples. No bound uses it."""
        scores = self._scores(t, classifier, range(len(self.examples)), range(1))
        return float(scores.losses.mean(dtype=np.float64))

    def _scores(self, t: int, classifier: Classifier, rows: range, draws: range) -> Scores:
        """Scores a fresh classifier for each draw and row. Refuses a loss outside [0, 1]."""
        score = _LossAndClass(self.loss)
        if isinstance(classifier, FixedNetwork):
            once = self.scorer.fixed_scores(classifier.params, self.examples, rows, score)
            losses, answers = (np.tile(array, (len(draws), 1)) for array in once)
        else:
            key = derive(self.key, Purpose.MEASURE_TEST if self.is_test else Purpose.MEASURE, t)
            losses, answers = self.scorer.scores_of_draws(
                key, classifier, self.examples, rows, score, draws
            )
        return Scores(rows, self.loss.in_range(losses), answers)


def in_groups(draws: int) -> list[range]:
    """The first draw on its own, then the others a few at a time."""
    starts = range(1, draws, _DRAWS_AT_ONCE)
    return [range(1), *(range(start, min(start + _DRAWS_AT_ONCE, draws)) for start in starts)]


@dataclasses.dataclass(frozen=True)
class _LossAndClass:
    """Equal for equal losses, so that `jit` compiles it once."""

    loss: Loss

    def __call__(self, outputs: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        answer = jnp.where(jnp.isnan(outputs).any(), UNKNOWN, jnp.argmax(outputs))
        return self.loss(outputs, label), answer.astype(jnp.int32)
