"""Scores the stages' classifiers on examples, and counts who errs. Runs and streams share it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.feed import Feed
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates import Counts, LossValues
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.keys import Purpose, derive, host_generator
from rpb_jax.training.losses import Loss

# Draws are scored this many at a time, which bounds the memory and the time between checkpoints.
_DRAWS_AT_ONCE = 32


class Comparison(NamedTuple):
    """A stage, the classifier that it is compared with (by number, or None), and its examples."""

    stage: int
    reference: int | None
    rows: range


class Scores(NamedTuple):
    """Losses and predicted classes (-1 for NaN outputs), shaped (draw, row), on some rows."""

    rows: range
    losses: np.ndarray
    predicted: np.ndarray

    def on(self, rows: range) -> "Scores":
        part = slice(rows.start - self.rows.start, rows.stop - self.rows.start)
        return Scores(rows, self.losses[:, part], self.predicted[:, part])


@dataclasses.dataclass(frozen=True)
class Meter:
    """Measures on one set of examples. A draw depends only on the key, its number and its row."""

    key: jax.Array
    scorer: Scorer
    feed: Feed
    loss: Loss

    def count(
        self,
        classifiers: Mapping[int, Classifier],
        comparisons: Sequence[Comparison],
        draws: range,
        also_scored: Mapping[int, range],
    ) -> tuple[dict[int, Counts], dict[int, Scores]]:
        """The four counts of each comparison, and the scores that they were made from.

        A classifier is scored once: a stage's own draws serve again as the next one's reference.
        `also_scored` names classifiers and rows whose scores are wanted besides.
        """
        wanted = [*also_scored.items()]
        wanted += [(t, c.rows) for c in comparisons for t in c[:2] if t is not None]
        scores = {}
        for t in {t for t, rows in wanted if rows}:
            parts = [rows for other, rows in wanted if other == t and rows]
            rows = range(min(r.start for r in parts), max(r.stop for r in parts))
            scores[t] = self.scores(Purpose.MEASURE, t, classifiers[t], rows, draws)
        counts = {comparison.stage: Counts() for comparison in comparisons}
        for t, reference, rows in (c for c in comparisons if c.rows):
            own, u = scores[t].on(rows).losses, self.coins(Purpose.COIN, t, rows, draws)
            other = 0 if reference is None else scores[reference].on(rows).losses
            counts[t] = Counts.of(u < own, u < other)
        return counts, scores

    def scores(
        self, purpose: Purpose, t: int, classifier: Classifier, rows: range, draws: range = range(1)
    ) -> Scores:
        """Scores a fresh classifier for each draw and row. Refuses a loss outside [0, 1]."""
        score, key = _LossAndClass(self.loss), derive(self.key, purpose, t)
        if isinstance(classifier, FixedNetwork):
            once = self.scorer.fixed_scores(classifier.params, self.feed, rows, score)
            losses, predicted = (np.tile(array, (len(draws), 1)) for array in once)
        else:
            losses, predicted = self.scorer.scores_of_draws(
                key, classifier, self.feed, rows, score, draws
            )
        return Scores(rows, self.loss.in_range(losses), predicted)

    def coins(self, purpose: Purpose, t: int, rows: range, draws: range = range(1)) -> np.ndarray:
        """A uniform u in [0, 1) for each draw and row. A loss ℓ counts as an error if u < ℓ.

        A 0-1 loss counts as itself; any other keeps its mean, which fixed thresholds would lower.
        """
        key = derive(self.key, purpose, t)
        words = [host_generator(key, d).advance(rows.start).random_raw(len(rows)) for d in draws]
        return (np.stack(words) >> 11) * 2.0**-53


def values_of(scores: Mapping[int, Scores], comparison: Comparison, gamma: float) -> LossValues:
    """The losses behind a comparison's counts, from the scores that `Meter.count` returned."""
    t, reference, rows = comparison
    if not rows:
        return LossValues()
    others = None if reference is None else scores[reference].on(rows).losses
    return LossValues.of(scores[t].on(rows).losses, others, gamma)


def in_groups(draws: int) -> list[range]:
    """The first draw on its own, then the others a few at a time."""
    starts = range(1, draws, _DRAWS_AT_ONCE)
    return [range(1), *(range(start, min(start + _DRAWS_AT_ONCE, draws)) for start in starts)]


def best_class(outputs: jax.Array) -> jax.Array:
    """The index of the largest output, or -1 if any is NaN."""
    return jnp.where(jnp.isnan(outputs).any(), -1, jnp.argmax(outputs)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class _LossAndClass:
    """Equal for equal losses, so that `jit` compiles it once."""

    loss: Loss

    def __call__(self, outputs: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.loss(outputs, label), best_class(outputs)
