"""Columns with many values that recur, and within which rows are alike: subjects, shops, leaks.

A model recognises a patient whom it has seen, also if the patient's number is ignored. So ignored
columns are looked at too. "Likeness" is the share of a variable's variance that the rows with one
value have in common; see `likeness.py`.
"""

import dataclasses
import enum
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from rpb_jax.data import clusters, excerpts, likeness
from rpb_jax.data.excerpts import MOST_ARRAY_PASSES, Excerpt, Heading
from rpb_jax.data.likeness import Clusters, Likeness
from rpb_jax.data.messages import Doubt, Remedy, itemize, quote, suggest_ignoring
from rpb_jax.data.table import Column, Table

# How many values must recur: in general, in a panel, and in a column that is named for people.
_FEWEST_VALUES = 20
_FEWEST_IN_A_PANEL = 10
_FEWEST_PEOPLE = 5
# This many pairs of rows must be due to share both a subject and a wave, for their absence to tell.
_FEWEST_PAIRS = 20
# The shares of the rows that must repeat an earlier value. Measurements tie by chance, too.
_MANY_REPEATS = 0.2
_REPEATS_OF_A_LEAK = 0.5
# Shares of the variance that rows with one value have in common.
_SLIGHT = 0.02
_WEAK = 0.1
_STRONG = 0.5
_FIXED = 0.9
# The gravest findings, with which each of the others is compared.
_MOST_LEADERS = 4


class _Verdict(enum.IntEnum):
    """What is found of a column, from the gravest down."""

    IDENTIFIER = enum.auto()  # It is named like one, and rows that share a value are alike.
    SUBJECT = enum.auto()  # Its name does not tell, but its rows look like those of subjects.
    LEAK = enum.auto()  # It fixes the label, as a measurement that defines the label would.
    CLUSTER = enum.auto()  # Labels are merely alike within it.


class RecurringValues(NamedTuple):
    """What `examine_recurring_values` found.

    Attributes:
      doubts: Reasons to refuse: the columns that seem to say whose row it is, or fix the label.
      alike_within: The names of the columns within whose values labels are alike.
    """

    doubts: tuple[Doubt, ...] = ()
    alike_within: tuple[str, ...] = ()


def examine_recurring_values(
    excerpt: Excerpt, *, is_for_training: bool, has_copies: bool
) -> RecurringValues:
    """Looks at every column with many values that recur.

    Args:
      excerpt: Of the rows that are to be independent.
      is_for_training: Whether a model will learn from the inputs.
      has_copies: Whether copies were found, which have a doubt of their own.
    """
    findings = []
    for candidate in _list_recurring_columns(excerpt):
        kind = _judge_column(candidate, is_for_training=is_for_training, has_copies=has_copies)
        if kind is not None:
            findings.append(_ColumnFinding(kind, candidate))
    doubts = []
    names = []
    for finding, followers in _group_with_followers(findings):
        names.append(finding.candidate.name)
        if finding.kind is not _Verdict.CLUSTER:
            doubts.append(_make_column_doubt(finding, followers))
    return RecurringValues(tuple(doubts), tuple(names))


@dataclasses.dataclass(frozen=True, eq=False)
class _RecurringColumn:
    """A column, in an excerpt that shows which of its values recur."""

    excerpt: Excerpt
    heading: Heading

    @property
    def name(self) -> str:
        return self.heading.name

    @property
    def column(self) -> Column:
        return self.excerpt.read_column(self.heading)

    @functools.cached_property
    def values(self) -> np.ndarray:
        """The excerpt's cells, as numbers that sort as they do."""
        return excerpts.to_sortable_numbers(self.column)

    @functools.cached_property
    def clusters(self) -> Clusters:
        return Clusters.of(self.values)

    @property
    def share_of_repeats(self) -> float:
        """The share of the excerpt's rows whose value an earlier row has."""
        return self.clusters.repeats / len(self.values)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each value occurs in all rows that count."""
        excerpt = self.excerpt
        values = self.values
        if not excerpt.is_whole:
            values = excerpts.read_whole_column(excerpt.x, self.heading)[excerpt.counted]
        return np.unique(values[~np.isnan(values)], return_counts=True)[1]

    @functools.cached_property
    def labels(self) -> Likeness:
        """How alike the labels are within a value. Of several outcomes, the highest figures."""
        found = [self.clusters.measure_likeness(variable) for variable in self.excerpt.labels]
        within = max(each.within for each in found)
        return Likeness(within, max(each.beyond_neighbours for each in found))

    @functools.cached_property
    def other_inputs(self) -> list[Likeness]:
        """How alike each other input is within a value."""
        return [
            self.clusters.measure_likeness(variable)
            for key, variable in self.excerpt.inputs.items()
            if key != self.heading.key
        ]

    @functools.cached_property
    def may_name_subjects(self) -> bool:
        """Whether its values may stand for individuals, such as patients.

        They may unless they are fractions or dates, or the column is named for places or kinds.
        """
        if clusters.is_name_of_a_place_or_kind(self.name):
            return False
        return not (excerpts.has_fractions(self.column) or excerpts.holds_dates(self.column))

    @functools.cached_property
    def fixes_label(self) -> bool:
        """Whether the rows with one value nearly always have one label."""
        return self.clusters.measure_likeness(self.excerpt.classes).within > _FIXED

    @functools.cached_property
    def is_code(self) -> bool:
        """Whether its values are no amounts: an input jumps with them, or they are equally common.

        Subjects are often numbered class by class, so that their labels alone do not show this.
        """
        filled = self.values[~np.isnan(self.values)]
        # The rows of a value stand together if it changes hardly more often than it must.
        stand_together = np.count_nonzero(np.diff(filled)) < 1.1 * len(np.unique(filled))
        for other in self.other_inputs:
            is_attribute = other.within > _FIXED and other.beyond_neighbours > _STRONG
            if is_attribute or (stand_together and other.beyond_neighbours > _WEAK):
                return True
        sizes = self.clusters.sizes
        return sizes.var() < 2 * sizes.mean() and likeness.are_evenly_frequent(self.counts)

    @property
    def own_likeness(self) -> float:
        """How alike the labels are within a value, as far as no trend in the values explains it."""
        if self.labels.beyond_neighbours > _STRONG:
            return self.labels.within
        if self.labels.within > _WEAK and self.is_code:
            return self.labels.within
        return self.labels.beyond_neighbours

    def add_partner_rows(self) -> Self:
        """Returns the column in an excerpt that also has the other rows of its rare values."""
        return type(self)(self.excerpt.add_partner_rows(self.heading), self.heading)


class _ColumnFinding(NamedTuple):
    """A column, and what is found of it."""

    kind: _Verdict
    candidate: _RecurringColumn


def _list_recurring_columns(excerpt: Excerpt) -> Iterator[_RecurringColumn]:
    """Yields each column, in an excerpt that is widened if its values may recur elsewhere."""
    n_passes = 0
    for heading in excerpt.headings:
        candidate = _RecurringColumn(excerpt, heading)
        may_read_all_rows = isinstance(excerpt.x, Table) or n_passes < MOST_ARRAY_PASSES
        if may_read_all_rows and _may_recur_elsewhere(candidate):
            candidate = candidate.add_partner_rows()
            n_passes += 1
        yield candidate


def _may_recur_elsewhere(candidate: _RecurringColumn) -> bool:
    """Whether it may be a code of which the excerpt shows many values only once."""
    if candidate.excerpt.is_whole:
        return False
    if excerpts.has_fractions(candidate.column):
        return clusters.looks_like_identifier(candidate.name)
    n_lone_rows = np.count_nonzero(candidate.column.is_filled()) - len(candidate.clusters.rows)
    return bool(n_lone_rows > 0.1 * len(candidate.values))


def _judge_column(
    candidate: _RecurringColumn, *, is_for_training: bool, has_copies: bool
) -> _Verdict | None:
    """Says what is found of a column, or None if its rows may well be independent.

    One that is named like an identifier needs only repeats, and likeness in anything. Any other
    needs many values that recur, and labels that are alike within them. It then names subjects if
    it forms a panel, if it fixes the label as no measurement would, or if its rows are much alike.
    An input that fixes the label as a measurement would is a leak. Otherwise it is a mere cluster,
    if it holds categories or its likeness is more than a trend.

    A subject is an individual with several rows, such as a patient. A panel has one row for each
    subject in each wave, such as a year.
    """
    if clusters.looks_like_identifier(candidate.name) and _is_repeated_identifier(candidate):
        return _Verdict.IDENTIFIER
    if len(candidate.clusters) < _FEWEST_IN_A_PANEL or candidate.share_of_repeats < _MANY_REPEATS:
        return None
    if candidate.labels.within < _SLIGHT or (has_copies and _holds_copies(candidate)):
        return None
    if _is_of_a_panel(candidate):
        return _Verdict.SUBJECT
    if len(candidate.clusters) < _FEWEST_VALUES:
        return None

    is_input = candidate.heading.is_input
    if not excerpts.has_fractions(candidate.column) and candidate.fixes_label:
        if candidate.own_likeness > _STRONG:
            return _Verdict.SUBJECT
        if is_input and is_for_training:
            return (
                _Verdict.LEAK
                if candidate.share_of_repeats > _REPEATS_OF_A_LEAK
                else _Verdict.CLUSTER
            )
    if _has_like_rows(candidate):
        return _Verdict.SUBJECT

    column = candidate.column
    is_category = (
        is_input and excerpts.holds_mostly_texts(column) and not excerpts.holds_dates(column)
    )
    # Amounts that people round show a little likeness of their own, beside their trend.
    is_own = candidate.own_likeness > min(_WEAK, candidate.labels.within / 3)
    return _Verdict.CLUSTER if is_category or is_own else None


def _is_repeated_identifier(candidate: _RecurringColumn) -> bool:
    """Whether more than a handful of rows share a value, and those are alike in anything."""
    # A few people are numbered. A few subjects or accounts with names are categories.
    texts = candidate.column.texts[:_FEWEST_VALUES]
    are_numbered = all(any(map(str.isdigit, text)) for text in texts)
    are_people = are_numbered and clusters.is_name_of_a_person(candidate.name)
    fewest = _FEWEST_PEOPLE if are_people else _FEWEST_VALUES
    counts = candidate.counts
    repeats = counts.sum() - len(counts)
    if len(counts) < fewest or repeats <= clusters.count_tolerated_repeats(
        len(candidate.excerpt.counted)
    ):
        return False
    return any(each.within > _WEAK for each in (candidate.labels, *candidate.other_inputs))


def _holds_copies(candidate: _RecurringColumn) -> bool:
    """Whether the rows with one value are mostly equal in all inputs."""
    found = candidate.clusters
    columns = [found.codes]
    for variable in candidate.excerpt.inputs.values():
        # Either the slot or the value is the same in all rows, so their sum tells cells apart.
        columns.append((variable.slots + variable.values)[found.rows])
    n_different_rows = len(np.unique(np.column_stack(columns), axis=0))
    return n_different_rows < 1.5 * len(found)


def _has_like_rows(candidate: _RecurringColumn) -> bool:
    """Whether rows with one value are much alike in the label and, of an input, in most others."""
    if not candidate.may_name_subjects or candidate.own_likeness <= _STRONG:
        return False
    if not candidate.heading.is_input:
        return True
    shares = [other.beyond_neighbours for other in candidate.other_inputs]
    return len(shares) > 2 and statistics.median(shares) > _STRONG


def _is_of_a_panel(candidate: _RecurringColumn) -> bool:
    """Whether labels are alike within a value, and another column, such as the year, never is.

    That other column numbers the waves of the panel: a subject, such as a patient, has at most one
    row in each.
    """
    if not candidate.may_name_subjects or candidate.own_likeness <= _WEAK:
        return False
    found = candidate.clusters
    share_in_clusters = _count_pairs(found.sizes) / math.comb(len(found.rows), 2)
    # The rows of one value rule out most columns quickly.
    probe = found.rows[found.codes == found.sizes.argmax()][:_FEWEST_PAIRS]
    for heading in candidate.excerpt.headings[: excerpts.MOST_COLUMNS]:
        codes = candidate.excerpt.read_codes(heading)
        varies_within_subject = len(set(codes[probe].tolist())) > len(probe) / 2
        has_fewer_values = codes.max() + 1 < len(found)
        if not (varies_within_subject and has_fewer_values):
            continue
        waves = codes[found.rows]
        # This many pairs of rows would share both a subject and a wave, were the two unrelated.
        expected = share_in_clusters * _count_pairs(np.bincount(waves))
        cell_sizes = np.unique(found.codes * len(found) + waves, return_counts=True)[1]
        if expected >= _FEWEST_PAIRS and _count_pairs(cell_sizes) < 0.05 * expected:
            return True
    return False


def _count_pairs(sizes: np.ndarray) -> float:
    """How many pairs of rows lie within one cluster, for clusters of these sizes."""
    return float(sizes @ (sizes - 1.0) / 2)


def _group_with_followers(
    found: Sequence[_ColumnFinding],
) -> list[tuple[_ColumnFinding, list[str]]]:
    """The findings, each with the names of the columns that show nothing more than it does.

    A patient's birthday and postcode recur with the patient, and need no doubts of their own.
    """

    def rank_by_gravity(finding: _ColumnFinding) -> tuple[_Verdict, bool, int]:
        candidate = finding.candidate
        return finding.kind, excerpts.has_fractions(candidate.column), -len(candidate.clusters)

    leaders: list[tuple[_ColumnFinding, list[str]]] = []
    for finding in sorted(found, key=rank_by_gravity):
        for leader, followers in leaders[:_MOST_LEADERS]:
            if _is_explained_by(finding, leader):
                followers.append(finding.candidate.name)
                break
        else:
            leaders.append((finding, []))
    return leaders


def _is_explained_by(finding: _ColumnFinding, leader: _ColumnFinding) -> bool:
    """Whether the finding about one column only reflects the graver one about `leader`'s.

    It does if the column hardly varies within a value of the leader's, and nothing is found of it
    once a single row is kept for each such value.
    """
    if leader.kind is _Verdict.LEAK:
        return False
    excerpt = leader.candidate.excerpt
    heading = finding.candidate.heading
    codes = excerpt.read_codes(leader.candidate.heading)
    first = np.unique(codes, return_index=True)[1]
    # It must hardly vary within the leader's values, or the other rows might show more.
    own_codes = excerpt.read_codes(heading)
    if np.mean(own_codes == own_codes[first][codes]) < 0.95:
        return False
    rows = np.sort(excerpt.rows[first])
    once = _RecurringColumn(dataclasses.replace(excerpt, counted=rows, rows=rows), heading)
    return _judge_column(once, is_for_training=True, has_copies=False) is None


def _make_column_doubt(finding: _ColumnFinding, followers: Sequence[str]) -> Doubt:
    """Makes the reason to refuse a column whose values recur, with its remedies.

    `followers` name the other columns whose values it determines.
    """
    kind, candidate = finding
    name = candidate.name
    counts = candidate.counts
    is_table = isinstance(candidate.excerpt.x, Table)
    fixes_label = kind is not _Verdict.IDENTIFIER and candidate.fixes_label
    seen = "each fixes the label" if fixes_label else "rows that share one are alike"
    cause = (
        f"Column {quote(name)} has {len(counts):,} different values in {counts.sum():,} rows, "
        f"and {seen}"
    )
    if followers:
        cause += f" (it also fixes {itemize(followers, most=3)})"
    cause += ". If it says whose row it is, as a patient's number does, they are not independent"
    remedies = []
    n_missing = len(candidate.excerpt.counted) - counts.sum()
    if is_table:
        advice = "To keep the rows of each value together,"
        if n_missing:
            advice += f" first fill in its {n_missing:,} missing values, and then"
        remedies.append(Remedy(advice, "group_column", name))
    else:
        cause += ": pass it as `groups`"
    if kind is not _Verdict.LEAK:
        # A breed fixes the species as a pig's number fixes its feed, and is known beforehand.
        may_be_known = fixes_label and candidate.heading.is_input
        return Doubt(
            cause,
            declaration="independent",
            column=name,
            remedies=tuple(remedies),
            other_declaration="known" if may_be_known else None,
        )
    cause += ". If the label was made from it, it gives the label away"
    if is_table:
        remedies.insert(0, suggest_ignoring(name))
    return Doubt(
        cause,
        declaration="known",
        column=name,
        remedies=tuple(remedies),
        other_declaration="independent",
    )
