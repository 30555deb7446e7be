"""Columns with many values that recur, and within which rows are alike: subjects, shops, leaks."""

import dataclasses
import enum
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from rpb_jax.data import clusters, excerpts, likeness
from rpb_jax.data.excerpts import Excerpt, Heading
from rpb_jax.data.likeness import Clusters, Likeness
from rpb_jax.data.messages import Doubt, Remedy, ignoring, listing, quote
from rpb_jax.data.table import Column, Table

_FEWEST_VALUES = 20
_FEWEST_IN_A_PANEL = 10
_FEWEST_PEOPLE = 5
# So many pairs of rows must be due to share both a subject and a wave, for their absence to tell.
_FEWEST_PAIRS = 20
# The shares of the rows that must repeat an earlier value. Measurements tie by chance, too.
_MANY_REPEATS = 0.2
_REPEATS_OF_A_LEAK = 0.5
# Shares of the variance that rows with one value have in common.
_SLIGHT = 0.02
_WEAK = 0.1
_STRONG = 0.5
_FIXED = 0.9
# Of an array, so many columns are followed through all rows. Each takes a pass over it.
_MOST_PASSES = 16
# The gravest findings, with which each of the others is compared.
_MOST_LEADERS = 4


class Kind(enum.IntEnum):
    """What is found of a column, from the gravest down."""

    IDENTIFIER = enum.auto()  # It is named like one, and rows that share a value are alike.
    SUBJECT = enum.auto()  # Its name does not tell, but its rows look like those of subjects.
    LEAK = enum.auto()  # It fixes the label, as a measurement that defines the label would.
    CLUSTER = enum.auto()  # Labels are merely alike within it.


class Recurring(NamedTuple):
    """What `examine` found.

    Attributes:
      doubts: The columns that seem to say whose row it is, or that fix the label.
      alike_within: The names of the columns within whose values labels are alike.
    """

    doubts: tuple[Doubt, ...] = ()
    alike_within: tuple[str, ...] = ()


def examine(excerpt: Excerpt, *, is_for_training: bool, has_copies: bool) -> Recurring:
    """Looks at every column with many values that recur.

    Args:
      excerpt: Of the rows that are to be independent.
      is_for_training: Whether a model will learn from the inputs.
      has_copies: Whether copies were found, which have a doubt of their own.
    """
    judge = functools.partial(_judge, is_for_training=is_for_training, has_copies=has_copies)
    judged = [(judge(candidate), candidate) for candidate in _candidates(excerpt)]
    found = [_Finding(kind, candidate) for kind, candidate in judged if kind is not None]
    leaders = _with_followers(found)
    return Recurring(
        tuple(_doubt(each, others) for each, others in leaders if each.kind is not Kind.CLUSTER),
        tuple(each.candidate.name for each, _ in leaders),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Candidate:
    """A column, in an excerpt that shows which of its values recur."""

    excerpt: Excerpt
    heading: Heading

    @property
    def name(self) -> str:
        return self.heading.name

    @property
    def column(self) -> Column:
        return self.excerpt.column(self.heading)

    @functools.cached_property
    def values(self) -> np.ndarray:
        return excerpts.in_order(self.column)

    @functools.cached_property
    def clusters(self) -> Clusters:
        return Clusters.of(self.values)

    @property
    def share_of_repeats(self) -> float:
        return self.clusters.repeats / len(self.values)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each value occurs in all rows that count."""
        excerpt = self.excerpt
        values = self.values
        if not excerpt.is_whole:
            values = excerpts.whole_column(excerpt.x, self.heading)[excerpt.counted]
        return np.unique(values[~np.isnan(values)], return_counts=True)[1]

    @functools.cached_property
    def labels(self) -> Likeness:
        """That of the outcome which is most alike."""
        found = [self.clusters.likeness(variable) for variable in self.excerpt.labels]
        within = max(each.within for each in found)
        return Likeness(within, max(each.beyond_neighbours for each in found))

    @functools.cached_property
    def other_inputs(self) -> list[Likeness]:
        others = (v for key, v in self.excerpt.inputs.items() if key != self.heading.key)
        return [self.clusters.likeness(variable) for variable in others]

    @functools.cached_property
    def may_name_subjects(self) -> bool:
        """Whether it holds no fractions or dates, and is not named for places or kinds."""
        if clusters.names_a_place_or_kind(self.name):
            return False
        return not (excerpts.has_fractions(self.column) or excerpts.is_date(self.column))

    @functools.cached_property
    def fixes_label(self) -> bool:
        return self.clusters.likeness(self.excerpt.classes).within > _FIXED

    @functools.cached_property
    def is_code(self) -> bool:
        """Whether its values are no amounts: an input jumps with them, or they are equally common.

        Subjects are often numbered class by class, so that their labels alone do not show this.
        """
        filled = self.values[~np.isnan(self.values)]
        stand_together = np.count_nonzero(np.diff(filled)) < 1.1 * len(np.unique(filled))
        for other in self.other_inputs:
            is_attribute = other.within > _FIXED and other.beyond_neighbours > _STRONG
            if is_attribute or (stand_together and other.beyond_neighbours > _WEAK):
                return True
        sizes = self.clusters.sizes
        return sizes.var() < 2 * sizes.mean() and likeness.are_even(self.counts)

    @property
    def own_likeness(self) -> float:
        """How alike the labels are within a value, as far as no trend in the values explains it."""
        if self.labels.beyond_neighbours > _STRONG:
            return self.labels.within
        if self.labels.within > _WEAK and self.is_code:
            return self.labels.within
        return self.labels.beyond_neighbours

    def with_partners(self) -> Self:
        return type(self)(self.excerpt.with_partners(self.heading), self.heading)


class _Finding(NamedTuple):
    kind: Kind
    candidate: _Candidate


def _candidates(excerpt: Excerpt) -> Iterator[_Candidate]:
    passes = 0
    for heading in excerpt.headings:
        candidate = _Candidate(excerpt, heading)
        may_pass = isinstance(excerpt.x, Table) or passes < _MOST_PASSES
        if may_pass and _may_recur_elsewhere(candidate):
            candidate = candidate.with_partners()
            passes += 1
        yield candidate


def _may_recur_elsewhere(candidate: _Candidate) -> bool:
    """Whether it may be a code of which the excerpt shows many values only once."""
    if candidate.excerpt.is_whole:
        return False
    if excerpts.has_fractions(candidate.column):
        return clusters.looks_like_identifier(candidate.name)
    lone = np.count_nonzero(candidate.column.is_filled()) - len(candidate.clusters.rows)
    return bool(lone > 0.1 * len(candidate.values))


def _judge(candidate: _Candidate, *, is_for_training: bool, has_copies: bool) -> Kind | None:
    """Applies the rules that the manual states."""
    if clusters.looks_like_identifier(candidate.name) and _is_repeated_identifier(candidate):
        return Kind.IDENTIFIER
    if len(candidate.clusters) < _FEWEST_IN_A_PANEL or candidate.share_of_repeats < _MANY_REPEATS:
        return None
    if candidate.labels.within < _SLIGHT or (has_copies and _holds_copies(candidate)):
        return None
    if _is_of_a_panel(candidate):
        return Kind.SUBJECT
    if len(candidate.clusters) < _FEWEST_VALUES:
        return None

    is_input = candidate.heading.is_input
    if not excerpts.has_fractions(candidate.column) and candidate.fixes_label:
        if candidate.own_likeness > _STRONG:
            return Kind.SUBJECT
        if is_input and is_for_training:
            return Kind.LEAK if candidate.share_of_repeats > _REPEATS_OF_A_LEAK else Kind.CLUSTER
    if _has_like_rows(candidate):
        return Kind.SUBJECT

    column = candidate.column
    is_category = is_input and np.mean(column.codes >= 0) > 0.5 and not excerpts.is_date(column)
    # Amounts that people round show a little likeness of their own, beside their trend.
    is_own = candidate.own_likeness > min(_WEAK, candidate.labels.within / 3)
    return Kind.CLUSTER if is_category or is_own else None


def _is_repeated_identifier(candidate: _Candidate) -> bool:
    """Whether more than a handful of rows share a value, and those are alike in anything."""
    # A few people are numbered. A few subjects or accounts with names are categories.
    texts = candidate.column.texts[:_FEWEST_VALUES]
    are_numbered = all(any(map(str.isdigit, text)) for text in texts)
    are_people = are_numbered and clusters.names_a_person(candidate.name)
    fewest = _FEWEST_PEOPLE if are_people else _FEWEST_VALUES
    counts = candidate.counts
    repeats = counts.sum() - len(counts)
    if len(counts) < fewest or repeats <= clusters.handful(len(candidate.excerpt.counted)):
        return False
    return any(each.within > _WEAK for each in (candidate.labels, *candidate.other_inputs))


def _holds_copies(candidate: _Candidate) -> bool:
    """Whether the rows with one value are mostly equal in all inputs."""
    found = candidate.clusters
    variables = candidate.excerpt.inputs.values()
    cells = [found.codes, *((v.slots + v.values)[found.rows] for v in variables)]
    return len(np.unique(np.column_stack(cells), axis=0)) < 1.5 * len(found)


def _has_like_rows(candidate: _Candidate) -> bool:
    """Whether rows with one value are much alike in the label and, of an input, in most others."""
    if not candidate.may_name_subjects or candidate.own_likeness <= _STRONG:
        return False
    if not candidate.heading.is_input:
        return True
    shares = [other.beyond_neighbours for other in candidate.other_inputs]
    return len(shares) > 2 and statistics.median(shares) > _STRONG


def _is_of_a_panel(candidate: _Candidate) -> bool:
    """Whether labels are alike within a value, and another column, such as the year, never is."""
    if not candidate.may_name_subjects or candidate.own_likeness <= _WEAK:
        return False
    found = candidate.clusters
    share_in_clusters = _count_pairs(found.sizes) / math.comb(len(found.rows), 2)
    # The rows of one value rule out most columns quickly.
    probe = found.rows[found.codes == found.sizes.argmax()][:_FEWEST_PAIRS]
    for heading in candidate.excerpt.headings[: excerpts.MOST_COLUMNS]:
        codes = candidate.excerpt.codes(heading)
        if len(set(codes[probe].tolist())) <= len(probe) / 2 or codes.max() >= len(found) - 1:
            continue
        waves = codes[found.rows]
        expected = share_in_clusters * _count_pairs(np.bincount(waves))
        both = np.unique(found.codes * len(found) + waves, return_counts=True)[1]
        if expected >= _FEWEST_PAIRS and _count_pairs(both) < 0.05 * expected:
            return True
    return False


def _count_pairs(sizes: np.ndarray) -> float:
    return float(sizes @ (sizes - 1.0) / 2)


def _with_followers(found: Sequence[_Finding]) -> list[tuple[_Finding, list[str]]]:
    """The findings, each with the names of the columns that show nothing more than it does.

    A patient's birthday and postcode recur with the patient, and need no doubts of their own.
    """

    def gravity(finding: _Finding) -> tuple[Kind, bool, int]:
        candidate = finding.candidate
        return finding.kind, excerpts.has_fractions(candidate.column), -len(candidate.clusters)

    leaders: list[tuple[_Finding, list[str]]] = []
    for finding in sorted(found, key=gravity):
        for leader, followers in leaders[:_MOST_LEADERS]:
            if _follows(finding, leader):
                followers.append(finding.candidate.name)
                break
        else:
            leaders.append((finding, []))
    return leaders


def _follows(finding: _Finding, leader: _Finding) -> bool:
    """Whether nothing is found of a column in one row for each value of the leader's."""
    if leader.kind is Kind.LEAK:
        return False
    excerpt = leader.candidate.excerpt
    heading = finding.candidate.heading
    codes = excerpt.codes(leader.candidate.heading)
    first = np.unique(codes, return_index=True)[1]
    # It must hardly vary within the leader's values, or the other rows might show more.
    own_codes = excerpt.codes(heading)
    if np.mean(own_codes == own_codes[first][codes]) < 0.95:
        return False
    rows = np.sort(excerpt.rows[first])
    once = _Candidate(dataclasses.replace(excerpt, counted=rows, rows=rows), heading)
    return _judge(once, is_for_training=True, has_copies=False) is None


def _doubt(finding: _Finding, followers: Sequence[str]) -> Doubt:
    kind, candidate = finding
    name = candidate.name
    counts = candidate.counts
    is_table = isinstance(candidate.excerpt.x, Table)
    fixes_label = kind is not Kind.IDENTIFIER and candidate.fixes_label
    seen = "each fixes the label" if fixes_label else "rows that share one are alike"
    cause = (
        f"Column {quote(name)} has {len(counts):,} different values in {counts.sum():,} rows, "
        f"and {seen}"
    )
    if followers:
        cause += f" (it also fixes {listing(followers, 3)})"
    cause += ". If it says whose row it is, as a patient's number does, they are not independent"
    remedies = []
    gaps = len(candidate.excerpt.counted) - counts.sum()
    if is_table:
        advice = "To keep the rows of each value together,"
        if gaps:
            advice += f" first fill in its {gaps:,} missing values, and then"
        remedies.append(Remedy(advice, "group_column", name))
    else:
        cause += ": pass it as `groups`"
    if kind is not Kind.LEAK:
        # A breed fixes the species as a pig's number fixes its feed, and is known beforehand.
        may_be_known = fixes_label and candidate.heading.is_input
        return Doubt(cause, "independent", name, tuple(remedies), "known" if may_be_known else None)
    cause += ". If the label was made from it, it gives the label away"
    if is_table:
        remedies.insert(0, ignoring(name))
    return Doubt(cause, "known", name, tuple(remedies), "independent")
