"""Rows of totals and averages, which are no examples."""

import re
from collections.abc import Iterator

import numpy as np

from rpb_jax.data.messages import Doubt, quote
from rpb_jax.data.table import Column, Table

# A summary is looked for in this many rows at a table's end, if they have enough rows above them.
_LAST_ROWS = 3
_FEWEST_ROWS_ABOVE = 3

_TOTAL_WORD = re.compile(
    r"(?i)((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?|итого|всего|"
    r"合计|总计|合計)( général| general)?:?"
)
_AVERAGE_WORD = re.compile(
    r"(?i)((grand|overall) )?(averages?|avg\.?|means?|median|mittelwert|durchschnitt|moyenne|"
    r"promedio|gemiddelde|среднее|平均值?):?"
)
# Such a word is an ordinary value if it is common among this many rows above. Subtotals may stand
# above a total, up to this share of the rows. An average that does is a rating, as "good" is.
_ROWS_SEARCHED_FOR_WORD = 2000
_MOST_SUBTOTALS = 0.05

# A number is compared with the sum and the mean of at least this many.
_FEWEST_NUMBERS = 10
_SUM_TOLERANCE = 1e-6
_MOST_DECIMALS = 6
# If more than this share of a column equals its mean, as where most cells are 0, that says nothing.
_COMMON_SHARE = 0.2
# A row of averages has the mean in more than this share of the columns that say anything, and the
# chance that an ordinary row would is below this.
_SHARE_OF_AVERAGES = 0.8
_CHANCE_OF_AVERAGES = 1e-4


def doubt_rows_of_totals(table: Table) -> Iterator[Doubt]:
    """Yields a reason to refuse if one of a table's last rows is, or is called, a total or mean."""
    first_row = max(_FEWEST_ROWS_ABOVE, len(table) - _LAST_ROWS)
    for row in range(first_row, len(table)):
        finding = _describe_summary_row(table, row)
        if finding is not None:
            yield Doubt(
                f"{table.raw.source}, row {table.raw.row_numbers[row]} {finding}, so it seems to "
                "be no example: delete it, and any other row of totals or averages",
                declaration="no_totals",
            )
            return


def _describe_summary_row(table: Table, row: int) -> str | None:
    """Says why a row seems to summarise those above it. Returns None if it does not."""
    word = _find_summary_word(table, row)
    if word is not None:
        return f"is called {quote(word)}"
    columns = [column for column in table.columns.values() if _has_enough_numbers(column, row)]
    for column in columns:
        if _holds_sum(column, row):
            return f"holds the sum of column {quote(column.name)}"
    names = _find_averaged_columns(columns, row)
    if names:
        return f"holds the averages of the columns {quote(names[0])} and {quote(names[1])}"
    return None


def _find_summary_word(table: Table, row: int) -> str | None:
    """Finds a cell of the row that says "total" or "average", if few or none above it do."""
    for column in table.spell_columns(table.raw.by_key, slice(row, row + 1)):
        (text,) = column.cells.values
        if _TOTAL_WORD.fullmatch(text.strip()):
            most_above = _MOST_SUBTOTALS
        elif _AVERAGE_WORD.fullmatch(text.strip()):
            most_above = 0.0
        else:
            continue
        rows_above = slice(max(0, row - _ROWS_SEARCHED_FOR_WORD), row)
        above = table.raw.get_cells(column.key).slice_rows(rows_above).tidy_texts
        share_above = np.mean(np.array(above.values, object)[above.codes] == text)
        if share_above <= most_above:
            return text
    return None


def _get_numbers_above(column: Column, row: int) -> np.ndarray:
    above = column.numbers[:row]
    return above[~np.isnan(above)]


def _has_enough_numbers(column: Column, row: int) -> bool:
    """Whether a column has a number in this row, and enough above to compare it with."""
    if np.isnan(column.numbers[row]):
        return False
    n_above = int(np.count_nonzero(~np.isnan(column.numbers[:row])))
    return n_above >= _FEWEST_NUMBERS


def _holds_sum(column: Column, row: int) -> bool:
    """Whether a cell is the sum of many positive numbers above it, and exceeds each of them."""
    value = column.numbers[row]
    above = _get_numbers_above(column, row)
    if not np.isclose(value, above.sum(), rtol=_SUM_TOLERANCE, atol=0):
        return False
    return bool(value > above.max() and np.sum(above > 0) >= _FEWEST_NUMBERS)


def _find_averaged_columns(columns: list[Column], row: int) -> list[str]:
    """Names the two or more columns whose means a row holds, or none if that may be chance."""
    names = []
    chance = 1.0
    n_telling_columns = 0
    for column in columns:
        value = column.numbers[row]
        above = _get_numbers_above(column, row)
        # The mean, to the digits that are shown. The other rows say how often that is chance.
        rounding = 0.501 * 10.0 ** -_count_decimals(value)
        equals_mean = np.abs(np.append(above, value) - above.mean()) <= rounding
        holds_mean = equals_mean[-1]
        if holds_mean and equals_mean.mean() > _COMMON_SHARE:
            continue
        n_telling_columns += 1
        if holds_mean:
            names.append(column.name)
            chance *= equals_mean.mean()
    are_most = len(names) > max(1, _SHARE_OF_AVERAGES * n_telling_columns)
    return names if are_most and chance < _CHANCE_OF_AVERAGES else []


def _count_decimals(value: float) -> int:
    for n_decimals in range(_MOST_DECIMALS):
        if round(value, n_decimals) == value:
            return n_decimals
    return _MOST_DECIMALS
