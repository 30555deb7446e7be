"""Inputs that give the label away, and those that nearly decide it."""

import re
from collections.abc import Iterator

import numpy as np

from rpb_jax.data import clusters, excerpts
from rpb_jax.data.excerpts import Excerpt, Heading
from rpb_jax.data.likeness import Clusters
from rpb_jax.data.messages import Doubt, ignoring, quote
from rpb_jax.data.pictures import SUFFIXES
from rpb_jax.data.table import Column, Table

_FEWEST_ROWS = 20
_FEWEST_ROWS_FOR_A_TWIN = 50
# Labels are compared within ranges of so many successive values.
_RANGE = 4
_MOST_ROWS_COMPARED = 2**16
# Of an array, so many columns are followed through all rows. Each takes a pass over it.
_MOST_PASSES = 16
# The shares of the labels' variance that such ranges explain.
_SORTED = 0.25
_DECISIVE = 0.75
_PATH = re.compile(r"(?!\w+://)[^\n]{0,200}\w[/\\][^/\\\n]{1,100}\.[a-zA-Z]\w{1,4}")


def doubts_about(excerpt: Excerpt) -> Iterator[Doubt]:
    """Inputs that number sorted rows, are the label by another name, or hold paths."""
    is_table = isinstance(excerpt.x, Table)
    for name, cause in _counters(excerpt):
        cause = (
            f"Column {quote(name)} {cause}, and the labels are sorted by it. So it gives them "
            "away, which it will not do for new examples"
        )
        if is_table:
            yield Doubt(cause, "known", name, (ignoring(name),))
        else:
            yield Doubt(f"{cause}: leave it out", "known", name)
    if isinstance(excerpt.x, Table):
        yield from _twins_of_the_label(excerpt)
        for column in excerpt.x.columns.values():
            if column.declared_text:
                yield from _paths_as_text(column)


def decisive_inputs(excerpt: Excerpt) -> tuple[str, ...]:
    """The names of a table's inputs that alone explain three quarters of the labels' variance."""
    if not isinstance(excerpt.x, Table):
        return ()
    return tuple(h.name for h in _inputs(excerpt) if _share_explained(excerpt, h) > _DECISIVE)


def _inputs(excerpt: Excerpt) -> list[Heading]:
    return [heading for heading in excerpt.headings if heading.is_input]


def _share_explained(excerpt: Excerpt, heading: Heading) -> float:
    """The share of the labels' variance that a column's values, or short ranges, explain."""
    values = np.nan_to_num(excerpts.in_order(excerpt.column(heading)), nan=np.inf)
    found = Clusters.of(values)
    if len(found.rows) < 0.9 * len(values):
        found = Clusters.of_ranges(values, _RANGE)
    return max(found.likeness(labels).within for labels in excerpt.labels)


def _counters(excerpt: Excerpt) -> Iterator[tuple[str, str]]:
    """The name of each input that follows the order of the rows and the labels, and how it does."""
    if len(excerpt.rows) < _FEWEST_ROWS:
        return
    labels = excerpt.outcomes[0][excerpt.rows]
    changes = int(np.count_nonzero(labels[1:] != labels[:-1]))
    are_sorted = 0 < changes < min(3 * len(np.unique(labels)), len(labels) / 10)
    passes = 0
    for heading in _inputs(excerpt):
        column = excerpt.column(heading)
        is_whole = not excerpts.has_fractions(column)
        may_pass = isinstance(excerpt.x, Table) or passes < _MOST_PASSES
        if are_sorted and _separates_in_one_direction(excerpt, heading):
            yield heading.name, "numbers the rows" if is_whole else "rises or falls with the rows"
        elif may_pass and is_whole and _has_many_numbers(column):
            passes += 1
            if _counts_sorted_rows(excerpt, heading, are_sorted):
                yield heading.name, "numbers the rows"


def _separates_in_one_direction(excerpt: Excerpt, heading: Heading) -> bool:
    """Whether numbers or dates rise or fall through the whole file, and part the classes."""
    column = excerpt.column(heading)
    if np.isnan(column.numbers).mean() > 0.05 and not excerpts.is_date(column):
        return False
    steps = np.diff(excerpts.in_order(column))
    along = int(max(np.sum(steps > 0), np.sum(steps < 0)))
    return along > 0.95 * len(steps) - 1 and _share_explained(excerpt, heading) > _DECISIVE


def _has_many_numbers(column: Column) -> bool:
    numbers = column.numbers
    return np.isnan(numbers).mean() <= 0.05 and len(np.unique(numbers)) > len(numbers) / 10


def _counts_sorted_rows(excerpt: Excerpt, heading: Heading, are_sorted: bool) -> bool:
    """Whether a column counts the rows, and tells of their labels. These may be sorted already."""
    values = excerpts.whole_column(excerpt.x, heading)
    steps = np.diff(np.sort(values))
    is_unique = np.mean(steps > 0) > 0.95
    is_serial = is_unique and (_are_even(steps) or clusters.looks_like_identifier(heading.name))
    if not (is_serial or (are_sorted and _counts_down_the_file(values))):
        return False
    # Of a long table, stretches of successive numbers are compared.
    rows = excerpt.counted[np.argsort(values[excerpt.counted], kind="stable")]
    every = 1 + len(rows) // _MOST_ROWS_COMPARED
    rows = np.sort(rows[np.arange(len(rows)) // (16 * _RANGE) % every == 0])
    numbers = np.nan_to_num(values[rows], nan=np.inf)
    # Short ranges show short runs of one label. Long ones show a count that starts again.
    ranges = [Clusters.of_ranges(numbers, size) for size in (_RANGE, len(rows) // 20 + _RANGE)]
    outcomes = excerpt.at(rows).labels
    share = max(each.likeness(labels).within for each in ranges for labels in outcomes)
    return share > (0 if are_sorted else _SORTED)


def _counts_down_the_file(values: np.ndarray) -> bool:
    """Whether it takes equal steps from row to row. It may start again where files were joined."""
    steps = np.diff(values)
    restarts = int(min(np.sum(steps > 0), np.sum(steps < 0)))
    return _are_even(steps) and restarts <= 3 + len(values) / 200


def _are_even(steps: np.ndarray) -> bool:
    usual = np.nanmedian(steps)
    return bool(usual != 0 and np.mean(steps == usual) > 0.75)


def _twins_of_the_label(excerpt: Excerpt) -> Iterator[Doubt]:
    """Inputs that have one value for each class."""
    classes, labels = np.unique(excerpt.outcomes[0][excerpt.rows], return_inverse=True)
    # Where there is little else to learn from, such a column is what the task is about.
    has_others = len(_inputs(excerpt)) > 3
    has_enough_rows = len(labels) >= max(_FEWEST_ROWS_FOR_A_TWIN, 10 * len(classes) + 1)
    if not (has_others and has_enough_rows and len(classes) > 1):
        return
    for heading in _inputs(excerpt):
        codes = excerpt.codes(heading)
        if codes.max() + 1 == len(classes) == len(np.unique(labels * len(classes) + codes)):
            name = heading.name
            cause = f"Column {quote(name)} has one value for each class, so it gives the label away"
            yield Doubt(cause, "known", name, (ignoring(name),))


def _paths_as_text(column: Column) -> Iterator[Doubt]:
    first = [column.texts[code] for code in column.codes[:100]]
    paths = [text for text in first if text.lower().endswith(SUFFIXES) or _PATH.fullmatch(text)]
    if 2 * len(paths) > len(first):
        yield Doubt(
            f"Column {quote(column.name)} holds paths, which are read as text and may give the "
            "label away: for pictures, give their folder, or a list of pictures' paths alone",
            "known",
            column.name,
        )
