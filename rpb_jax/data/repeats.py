"""Sets of rows with equal inputs, and how much of them chance explains."""

import dataclasses
import functools
import math

import numpy as np

from rpb_jax.data import clusters, hashing, limits
from rpb_jax.data.labels import Coded
from rpb_jax.data.views import ROWS_SAMPLED, View

# Columns depend on each other in many ways, so a row must be this many times too frequent.
_UNLIKELY = 8
# One row that is this many times too frequent is a copy, whatever the others show.
_IMPOSSIBLE = 1e5
_TOO_MANY_UNLIKELY = 0.1  # The share of the rows from which on unlikely repeats are too many.
# The share of chance repeats among those that are taken for copies. Counting a handful of honest
# rows once costs next to nothing, while a refusal stops the user.
_FALSE_TO_MERGE = 0.05
_FALSE_TO_REFUSE = 0.004
_LEAST_SHARE_OF_VALUES_WITH_ONE_LABEL = 0.95
_FEWEST_FOR_A_PATTERN = 20  # different rows, which never all occur twice by chance
_MOST_FACTORS = 2  # columns whose values may be the levels of an experiment
_MOST_CLASSES_JUDGED = 1000  # that are looked at one by one
_MOST_CELLS_JUDGED = 2**21
_COMMONEST_JUDGED = 1024


@dataclasses.dataclass(frozen=True)
class Repeats:
    """Rows, divided into sets of equal ones. Within a group, equal rows stand here only once.

    Attributes:
      view: How they are compared.
      rows: Their positions in the source.
      labels: Their labels.
      sets: The set of each.
      first: For each set, the position of one of its rows in `rows`.
      times: For each set, how many rows it has.
    """

    view: View
    rows: np.ndarray
    labels: np.ndarray
    sets: np.ndarray
    first: np.ndarray
    times: np.ndarray

    @classmethod
    def among(cls, view: View, rows: np.ndarray, y: np.ndarray, groups: Coded | None) -> "Repeats":
        """Divides some `rows` of a source into sets. `y` and `groups` are those of all its rows."""
        if groups is not None:
            in_group = hashing.mix_in_numbers(view.hashes[rows], groups.codes[rows])
            rows = rows[np.sort(np.unique(in_group, return_index=True)[1])]
        sets, first, times = _divide_into_sets(view.hashes[rows])
        y = y if view.classes is None else view.classes.codes
        return cls(view, rows, y[rows], sets, first, times)

    @property
    def count(self) -> int:
        """How many rows repeat another one."""
        return len(self.rows) - len(self.times)

    @functools.cached_property
    def classes(self) -> Coded | None:
        """The class of each row, or None if the labels are measurements."""
        if self.labels.ndim > 1:
            return None
        values = np.unique(self.labels)
        are_measurements = values.dtype.kind == "f" and np.any(values % 1 > 0)
        if are_measurements or len(values) > _MOST_CLASSES_JUDGED:
            return None
        codes = np.searchsorted(values, self.labels).astype(np.int16)
        if self.view.classes is None:
            return Coded(values.tolist(), codes)
        return Coded([self.view.classes.values[code] for code in values], codes)

    def are_too_many(self) -> bool:
        """Whether chance fails to explain more than a handful, of all rows or of one class."""
        # So few are allowed in a sample of any size.
        if self.count <= clusters.count_tolerated_repeats(n=0):
            return False
        if self.is_written_twice() and not self.view.disregards_outputs:
            return True
        if not self._is_handful(self._select_copies(_FALSE_TO_REFUSE)):
            return True
        # Without its own number, a row may well be the second one about a place or a product.
        if self.view.own_numbers:
            return False
        weights, expected = self._weights_and_expected_repeats
        # For each set, its repeats beyond a generous multiple of those that chance explains.
        unlikely = weights * np.maximum(self.times - 1 - _UNLIKELY * expected, 0)
        allowed = np.maximum(_TOO_MANY_UNLIKELY * self._sum_by_class(self.times), self._handfuls)
        return bool(np.any(self._sum_by_class(unlikely) > allowed))

    def find_copies(self) -> np.ndarray:
        """The hashes of the sets that chance cannot explain, where those are not too many."""
        if not self.count:
            return self.view.hashes[:0]
        are_copies = self._select_copies(_FALSE_TO_MERGE)
        if not self._is_handful(are_copies):
            are_copies = self._select_copies(_FALSE_TO_REFUSE)
        return self.view.hashes[self.rows[self.first[are_copies]]]

    def count_lost(self) -> int:
        """How many independent examples would go with the copies, if that is material; else 0.

        Merging them would make common rows rare, and so change what a certificate is about.
        """
        # For each set, its rows before the whole table was written out again, if it was.
        examples = self.times / _count_rounds(self.times)
        if examples.max() == 1:
            return 0
        # Rows that occur once are judged too: many small chances add up to some repeats.
        weights, chances = self._judge_sets(np.arange(len(self.times)))
        due = np.maximum(len(self.times) * chances, 1e-12)
        further = due / -np.expm1(-due) - 1  # The mean of a Poisson count above 0, less one.
        by_chance = weights * np.minimum(further, examples)
        lost_by_set = np.where(self._are_common(), examples - 1, by_chance)

        # From here on, the first entry is that of all rows, and each other one that of a class.
        lost = np.minimum(self._sum_by_class(lost_by_set), self._sum_by_class(examples - 1))
        kept = self._sum_by_class(np.ones(len(self.times)))
        dropped = self._sum_by_class(self.times - 1)
        tolerated = np.maximum(
            np.minimum(np.sqrt(kept), dropped) / 4, clusters.count_tolerated_repeats(n=0)
        )
        return math.ceil(lost[0]) if np.any(lost > tolerated) else 0

    def is_written_twice(self) -> bool:
        """Whether every row occurs twice, or any other number of times, or a multiple of that.

        Labels count here, since a designed experiment has the same inputs equally often.
        """
        if len(self.times) > len(self.rows) / 2:
            return False
        row_hashes = hashing.mix_in_labels(self.view.hashes[self.rows], self.labels)
        times = np.unique(row_hashes, return_counts=True)[1]
        are_all_equal = len(times) == 1 and self.view.width > 0
        return are_all_equal or _count_rounds(times) > 1

    @functools.cached_property
    def _weights_and_expected_repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """For each set, its weight as in `_judge_sets`, and the repeats that chance would give it.

        Only sets of several rows are judged.
        """
        weights, chances = self._judge_sets(np.flatnonzero(self.times > 1))
        return weights, len(self.rows) * chances

    @functools.cached_property
    def _handfuls(self) -> np.ndarray:
        """How many repeats are a mere handful: among all rows, and then in each class."""
        return np.array(
            [clusters.count_tolerated_repeats(round(n)) for n in self._sum_by_class(self.times)]
        )

    def _is_handful(self, are_copies: np.ndarray) -> bool:
        """Whether the marked sets have a mere handful of repeats, in all and in every class."""
        weights, _ = self._weights_and_expected_repeats
        extra = self._sum_by_class(weights * (self.times - 1) * are_copies)
        return bool(np.all(extra.round() <= self._handfuls))

    def _select_copies(self, false_discoveries: float) -> np.ndarray:
        """For each set, whether it is too unlikely: by itself, or as one of many such.

        Of the latter, chance may account for the share `false_discoveries`.
        """
        weights, expected = self._weights_and_expected_repeats
        is_judged = weights > 0
        is_impossible = is_judged & (self.times - 1 > _IMPOSSIBLE * expected)
        # Benjamini and Hochberg's rule. A set has two rows, so there are half as many trials.
        ranked = np.sort(expected[is_judged])
        allowed = false_discoveries * np.arange(1, len(ranked) + 1) / (len(self.rows) / 2)
        threshold = ranked[ranked <= allowed].max(initial=-1)
        is_discovered = is_judged & (expected <= threshold)
        # Where many of these have other labels, it is rather the estimate of chance that errs.
        have_one_label = ~self._have_several_labels[is_discovered]
        if have_one_label.sum() < _LEAST_SHARE_OF_VALUES_WITH_ONE_LABEL * len(have_one_label):
            return is_impossible
        return is_impossible | is_discovered

    @functools.cached_property
    def _have_several_labels(self) -> np.ndarray:
        """For each set, whether its rows differ in their labels."""
        differs = self.labels != self.labels[self.first][self.sets]
        have_several = np.zeros(len(self.times), bool)
        have_several[self.sets[differs.reshape(len(differs), -1).any(axis=1)]] = True
        return have_several

    def _are_levels(self) -> bool:
        """Whether the inputs are a few values with varying labels, as an experiment's doses are."""
        are_few = 0 < self.view.width <= _MOST_FACTORS and len(self.times) < _FEWEST_FOR_A_PATTERN
        return are_few and bool(np.mean(self._have_several_labels) > 0.5)

    def _are_common(self) -> np.ndarray:
        """For each set, whether it is far larger than copying made the others, as defaults are."""
        usual = np.median(self.times[self.times > 1])
        # Rows with several labels are no plain copies. They stand out even if no others repeat.
        usual = np.where(self._have_several_labels, np.median(self.times), usual)
        return self.times > _UNLIKELY * usual

    def _judge_sets(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Estimates for the given sets the chance that an independent row has their inputs.

        Of very many, the commonest are judged, and a sample of the others.

        Returns:
          Two vectors with an entry for every set: its weight, which is how many of the given sets
          it stands for and 0 if it was not judged; and its chance.
        """
        if self._are_levels():
            return np.bincount(sets, minlength=len(self.times)), self.times / len(self.rows)
        most = max(ROWS_SAMPLED, _MOST_CELLS_JUDGED // max(self.view.width, 1))
        sets = sets[np.argsort(-self.times[sets], kind="stable")]
        others = sets[_COMMONEST_JUDGED:]
        sampled = np.random.default_rng(0).permutation(others)[:most]
        weights = np.zeros(len(self.times))
        weights[sets[:_COMMONEST_JUDGED]] = 1
        weights[sampled] = len(others) / max(len(sampled), 1)
        judged = np.flatnonzero(weights)
        chances = np.zeros(len(self.times))
        chances[judged] = self.view.estimate_chances(self.rows[self.first[judged]], self.rows)
        return weights, chances

    def _sum_by_class(self, amounts: np.ndarray) -> np.ndarray:
        """The sum of an amount for each set: over all rows, and then over those of each class.

        The claims about a rare class rest on its own rows alone.
        """
        if self.classes is None:
            return np.array([amounts.sum()])
        of_each_row = amounts / self.times
        n_classes = len(self.classes.values)
        by_class = sum(
            np.bincount(self.classes.codes[block], of_each_row[self.sets[block]], n_classes)
            for block in limits.make_row_blocks(len(self.sets), row_size=1)
        )
        return np.concatenate([[amounts.sum()], by_class])


def _divide_into_sets(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `sets`, `first` and `times` of `Repeats`, in half the memory that `np.unique` takes."""
    order = np.argsort(hashes, kind="stable").astype(np.int32)
    hashes = hashes[order]
    is_first = np.ones(len(hashes), bool)
    is_first[1:] = hashes[1:] != hashes[:-1]
    sets = np.empty(len(order), np.int32)
    sets[order] = np.cumsum(is_first, dtype=np.int32) - 1
    return sets, order[is_first], np.diff(np.flatnonzero(is_first), append=len(order))


def have_repeats(hashes: np.ndarray) -> bool:
    """Whether any two are equal. This takes a small part of what `Repeats.among` does."""
    return not np.diff(np.sort(hashes)).all()


def select_impossible(view: View, rows: np.ndarray, n_others: int) -> np.ndarray:
    """Selects the rows that none of `n_others` independent rows would equal by chance."""
    if not len(rows):
        return rows
    chances = view.estimate_chances(rows, np.arange(len(view.hashes)))
    return rows[_IMPOSSIBLE * n_others * chances < 1]


def _count_rounds(times: np.ndarray) -> int:
    """How often a table was written out whole, by how often each of its different rows occurs."""
    return int(np.gcd.reduce(times)) if len(times) >= _FEWEST_FOR_A_PATTERN else 1
