"""Inputs that give the label away, and those that nearly decide it."""

import re
from collections.abc import Iterator

import numpy as np

from rpb_jax.data import clusters, excerpts
from rpb_jax.data.excerpts import MOST_ARRAY_PASSES, Excerpt, Heading
from rpb_jax.data.likeness import Clusters
from rpb_jax.data.messages import Doubt, quote, suggest_ignoring
from rpb_jax.data.pictures import PICTURE_SUFFIXES
from rpb_jax.data.table import Column, Table

_FEWEST_ROWS_FOR_A_COUNTER = 20
_FEWEST_ROWS_FOR_A_TWIN = 50
# Labels are compared within ranges of this many successive values.
_SHORT_RANGE = 4
_MOST_ROWS_COMPARED = 2**16
# The shares of the labels' variance that such ranges explain.
_SHARE_OF_SORTED_LABELS = 0.25
_DECISIVE_SHARE = 0.75
# A folder, a slash, and a name with a suffix; but no URL.
_FILE_PATH = re.compile(r"(?!\w+://)[^\n]{0,200}\w[/\\][^/\\\n]{1,100}\.[a-zA-Z]\w{1,4}")


def find_label_leaks(excerpt: Excerpt) -> Iterator[Doubt]:
    """Yields a reason to refuse for each input that gives the label away.

    Such an input numbers rows that are sorted by label, has one value for each class, or holds the
    paths of files.
    """
    is_table = isinstance(excerpt.x, Table)
    for name, cause in _find_row_counters(excerpt):
        cause = (
            f"Column {quote(name)} {cause}, and the labels are sorted by it. So it gives them "
            "away, which it will not do for new examples"
        )
        if is_table:
            yield Doubt(cause, declaration="known", column=name, remedies=(suggest_ignoring(name),))
        else:
            yield Doubt(f"{cause}: leave it out", declaration="known", column=name)
    if isinstance(excerpt.x, Table):
        yield from _find_twins_of_the_label(excerpt)
        for column in excerpt.x.columns.values():
            if column.declared_text:
                yield from _find_paths_read_as_text(column)


def find_decisive_inputs(excerpt: Excerpt) -> tuple[str, ...]:
    """The names of a table's inputs that alone explain three quarters of the labels' variance."""
    if not isinstance(excerpt.x, Table):
        return ()
    return tuple(
        heading.name
        for heading in excerpt.input_headings
        if _measure_share_explained(excerpt, heading) > _DECISIVE_SHARE
    )


def _measure_share_explained(excerpt: Excerpt, heading: Heading) -> float:
    """The share of the labels' variance that a column's values, or short ranges, explain."""
    values = np.nan_to_num(excerpts.to_sortable_numbers(excerpt.read_column(heading)), nan=np.inf)
    found = Clusters.of(values)
    do_most_values_recur = len(found.rows) >= 0.9 * len(values)
    if not do_most_values_recur:
        found = Clusters.of_ranges(values, _SHORT_RANGE)
    return max(found.measure_likeness(labels).within for labels in excerpt.labels)


def _find_row_counters(excerpt: Excerpt) -> Iterator[tuple[str, str]]:
    """Yields the name of each input that follows the order of rows and labels, and how it does."""
    if len(excerpt.rows) < _FEWEST_ROWS_FOR_A_COUNTER:
        return
    are_sorted = _are_labels_sorted(excerpt.outcomes[0][excerpt.rows])
    n_passes = 0
    for heading in excerpt.input_headings:
        column = excerpt.read_column(heading)
        is_whole = not excerpts.has_fractions(column)
        may_read_all_rows = isinstance(excerpt.x, Table) or n_passes < MOST_ARRAY_PASSES
        if are_sorted and _separates_in_one_direction(excerpt, heading):
            yield heading.name, "numbers the rows" if is_whole else "rises or falls with the rows"
        elif may_read_all_rows and is_whole and _has_many_numbers(column):
            n_passes += 1
            if _counts_sorted_rows(excerpt, heading, are_sorted):
                yield heading.name, "numbers the rows"


def _are_labels_sorted(labels: np.ndarray) -> bool:
    """Whether they stand in a few long runs: about three at most for each class."""
    n_changes = int(np.count_nonzero(labels[1:] != labels[:-1]))
    return 0 < n_changes < min(3 * len(np.unique(labels)), len(labels) / 10)


def _separates_in_one_direction(excerpt: Excerpt, heading: Heading) -> bool:
    """Whether numbers or dates rise or fall through the whole file, and part the classes."""
    column = excerpt.read_column(heading)
    if not _holds_numbers_throughout(column) and not excerpts.holds_dates(column):
        return False
    steps = np.diff(excerpts.to_sortable_numbers(column))
    n_in_one_direction = int(max(np.sum(steps > 0), np.sum(steps < 0)))
    is_monotonic = n_in_one_direction > 0.95 * len(steps) - 1
    return is_monotonic and _measure_share_explained(excerpt, heading) > _DECISIVE_SHARE


def _holds_numbers_throughout(column: Column) -> bool:
    """Whether hardly any of its cells is a text or a missing value."""
    return bool(np.isnan(column.numbers).mean() <= 0.05)


def _has_many_numbers(column: Column) -> bool:
    """Whether it holds numbers, each of which has fewer than ten rows on average."""
    if not _holds_numbers_throughout(column):
        return False
    return len(np.unique(column.numbers)) > len(column.numbers) / 10


def _counts_sorted_rows(excerpt: Excerpt, heading: Heading, are_sorted: bool) -> bool:
    """Whether a column numbers the rows, and rows with successive numbers have like labels.

    It reads the column in all rows. `are_sorted` says whether the file's labels stand in long runs;
    then a count that starts again is one too, and any likeness beyond chance is enough.
    """
    values = excerpts.read_whole_column(excerpt.x, heading)
    is_counter = _is_serial_number(values, heading.name) or (
        are_sorted and _counts_down_the_file(values)
    )
    if not is_counter:
        return False
    rows = _sample_stretches(excerpt.counted, values)
    numbers = np.nan_to_num(values[rows], nan=np.inf)
    outcomes = excerpt.at(rows).labels
    shares = []
    # Short ranges show short runs of one label. Long ones show a count that starts again.
    for size in (_SHORT_RANGE, len(rows) // 20 + _SHORT_RANGE):
        ranges = Clusters.of_ranges(numbers, size)
        shares += [ranges.measure_likeness(outcome).within for outcome in outcomes]
    return max(shares) > (0 if are_sorted else _SHARE_OF_SORTED_LABELS)


def _is_serial_number(values: np.ndarray, name: str) -> bool:
    """Whether nearly all values differ, and they are evenly spaced or named like an identifier."""
    steps = np.diff(np.sort(values))
    if np.mean(steps > 0) <= 0.95:
        return False
    return _are_mostly_equal_steps(steps) or clusters.looks_like_identifier(name)


def _sample_stretches(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """All these rows or, of a long table, evenly spaced stretches with successive `values`."""
    by_value = rows[np.argsort(values[rows], kind="stable")]
    stretch_of_row = np.arange(len(rows)) // (16 * _SHORT_RANGE)
    step = 1 + len(rows) // _MOST_ROWS_COMPARED
    return np.sort(by_value[stretch_of_row % step == 0])


def _counts_down_the_file(values: np.ndarray) -> bool:
    """Whether it takes equal steps from row to row. It may start again where files were joined."""
    steps = np.diff(values)
    n_restarts = int(min(np.sum(steps > 0), np.sum(steps < 0)))
    return _are_mostly_equal_steps(steps) and n_restarts <= 3 + len(values) / 200


def _are_mostly_equal_steps(steps: np.ndarray) -> bool:
    """Whether more than three quarters of them have one size, which is not 0."""
    usual = np.nanmedian(steps)
    return bool(usual != 0 and np.mean(steps == usual) > 0.75)


def _find_twins_of_the_label(excerpt: Excerpt) -> Iterator[Doubt]:
    """Yields a reason to refuse for each input whose values match the classes one to one."""
    classes, labels = np.unique(excerpt.outcomes[0][excerpt.rows], return_inverse=True)
    n_classes = len(classes)
    # Where there is little else to learn from, such a column is what the task is about.
    has_other_inputs = len(excerpt.input_headings) > 3
    has_enough_rows = len(labels) >= _FEWEST_ROWS_FOR_A_TWIN and len(labels) > 10 * n_classes
    if not (has_other_inputs and has_enough_rows and n_classes > 1):
        return
    for heading in excerpt.input_headings:
        codes = excerpt.read_codes(heading)
        if codes.max() + 1 != n_classes:
            continue
        n_pairs_of_class_and_value = len(np.unique(labels * n_classes + codes))
        if n_pairs_of_class_and_value == n_classes:
            name = heading.name
            cause = f"Column {quote(name)} has one value for each class, so it gives the label away"
            yield Doubt(cause, declaration="known", column=name, remedies=(suggest_ignoring(name),))


def _find_paths_read_as_text(column: Column) -> Iterator[Doubt]:
    """Yields a reason to refuse if a column of free text begins mostly with paths of files."""
    first = [column.texts[code] for code in column.codes[:100]]
    paths = [
        text
        for text in first
        if text.lower().endswith(PICTURE_SUFFIXES) or _FILE_PATH.fullmatch(text)
    ]
    if 2 * len(paths) > len(first):
        yield Doubt(
            f"Column {quote(column.name)} holds paths, which are read as text and may give the "
            "label away: for pictures, give their folder, or a list of pictures' paths alone",
            declaration="known",
            column=column.name,
        )
