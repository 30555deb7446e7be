"""Rows of totals and averages, which are no examples."""

import re
from collections.abc import Iterator

import numpy as np

from rpb_jax.data.messages import Doubt, quote
from rpb_jax.data.table import Table

_ROWS_SAMPLED = 2000
_LAST_ROWS = 3
_COMMON = 0.2
_TOTAL = re.compile(
    r"(?i)((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?|итого|всего|"
    r"合计|总计|合計)( général| general)?:?"
)
_AVERAGE = re.compile(
    r"(?i)((grand|overall) )?(averages?|avg\.?|means?|median|mittelwert|durchschnitt|moyenne|"
    r"promedio|gemiddelde|среднее|平均值?):?"
)


def rows_of_totals(table: Table) -> Iterator[Doubt]:
    """A last row that is called a total or an average, or that holds those of the rows above."""
    for row in range(max(3, len(table) - _LAST_ROWS), len(table)):
        for cause in (*_called_a_summary(table, row), *_holds_a_summary(table, row)):
            yield Doubt(
                f"{table.raw.source}, row {table.raw.row_numbers[row]} {cause}, so it seems to be "
                "no example: delete it, and any other row of totals or averages",
                "no_totals",
            )
            return


def _called_a_summary(table: Table, row: int) -> Iterator[str]:
    for key, _, ((text,), _) in table.spelled(table.raw.by_key, slice(row, row + 1)):
        # Subtotals may stand above a total. An average that does is a rating, as "good" is.
        for pattern, most in ((_TOTAL, 0.05), (_AVERAGE, 0)):
            if pattern.fullmatch(text.strip()):
                ((*_, above),) = table.spelled([key], slice(max(0, row - _ROWS_SAMPLED), row))
                if np.mean(np.array(above.values, object)[above.codes] == text) <= most:
                    yield f"is called {quote(text)}"


def _holds_a_summary(table: Table, row: int) -> Iterator[str]:
    means, chance, columns = [], 1.0, 0
    for column in table.columns.values() if row >= 10 else ():
        value, above = column.numbers[row], column.numbers[:row]
        if np.isnan(value) or len(above := above[~np.isnan(above)]) < 10:
            continue
        is_sum = np.isclose(value, above.sum(), 1e-6, 0) and value > above.max()
        if is_sum and np.sum(above > 0) >= 10:
            yield f"holds the sum of column {quote(column.name)}"
        # The mean, to the digits that are shown. The other rows say how often that is chance.
        digits = next((d for d in range(6) if round(value, d) == value), 6)
        columns += 1
        is_as_close = np.abs(np.append(above, value) - above.mean()) <= 0.501 * 10.0**-digits
        if is_as_close.mean() > _COMMON:
            columns -= is_as_close[-1]  # As 0 is where most cells are: it says nothing.
        elif is_as_close[-1]:
            means.append(column.name)
            chance *= is_as_close.mean()
    if len(means) > max(1, 0.8 * columns) and chance < 1e-4:
        yield f"holds the averages of the columns {quote(means[0])} and {quote(means[1])}"
