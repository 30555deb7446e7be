"""How a column of dates becomes a model's inputs."""

import dataclasses
from typing import Any, Literal

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates
from rpb_jax.data.cells import Column
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.numbers import fit_score, standardize
from rpb_jax.data.encoding.restoring import Finite, Scale, without_unset
from rpb_jax.data.messages import quote, warn
from rpb_jax.data.table import Table

_DAY, _WEEK, _YEAR = 1.0, 7.0, 365.2425
_GAPS_OF_MARGIN = 10


@dataclasses.dataclass(frozen=True)
class DateFeature:
    """The time as a standard score, a sine and a cosine for each period, then a gap indicator.

    Attributes:
      mean: In days since 1970.
      scale: In days.
      periods: In days: of a year, a week and, if there are times, a day.
      order: That of day and month in 01/02/2024, if the training rows showed it.
      span: The days at which the score stops, so that no trend goes on past the training data.
        Formats before 3 have none.
    """

    name: str
    marks_gaps: bool
    mean: Finite
    scale: Scale
    periods: tuple[Scale, ...]
    order: Literal["dmy", "mdy"] | None
    span: tuple[Finite, Finite] | None = None

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + self.marks_gaps

    def write(self, days: np.ndarray, out: np.ndarray) -> None:
        """Fills `out`, of shape (len(days), width), for some rows of what `read` gave."""
        angles = 2 * np.pi * (days[:, None] / np.array(self.periods) % 1)
        circles = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        out[:, 0] = standardize(
            days if self.span is None else days.clip(*self.span), self.mean, self.scale
        )
        out[:, 1 : 1 + circles.shape[1]] = circles
        if self.marks_gaps:
            out[:, -1] = np.isnan(days)

    def read(self, table: Table, column: Column) -> np.ndarray:
        """Each row's day. It refuses a date whose order is in doubt, and warns of other cells."""
        rows = np.arange(len(table))
        readings, order = column.dates(rows), column.date_order or self.order
        fits = ~np.isnan(readings)
        if order is None:
            doubtful = fits.all(axis=1) & (readings[:, 0] != readings[:, 1])
            cause = "may have the day or the month first"
        else:
            doubtful = fits.any(axis=1) & ~fits[:, dates.ORDERS.index(order)]
            cause = f"does not have the order {order} that the column is read in"
        if doubtful.any():
            row = int(np.argmax(doubtful))
            raise RpbError(
                f"{table.place(row, column)}: the date {quote(column.texts[column.codes[row]])} "
                f"{cause}: pass --date_order=dmy or --date_order=mdy, write dates as 2024-12-31, "
                "or train with the column in --categorical_columns."
            )
        unread = column.is_filled(rows) & ~fits.any(axis=1)
        table.warn_of_unread(column, unread, "a date", "--missing")
        first, last = self.span or (self.mean - 3 * self.scale, self.mean + 3 * self.scale)
        days = _days(column, rows, self.order)
        if (outside := (days < first) | (days > last)).mean() > 0.25:
            warn(
                f"{table.source}: {outside.sum():,} of {len(table):,} dates in column "
                f"{quote(column.name)} lie outside those of training, so the certificate holds "
                "there only if nothing has changed with time."
            )
        return days

    def to_json(self) -> dict[str, Any]:
        return {"kind": "date", **without_unset(self, "span")}


def holds_dates(column: Column, rows: np.ndarray) -> bool:
    is_date = ~np.isnan(column.dates(rows)).all(axis=1)
    return is_date.sum() > 0.8 * column.is_filled(rows).sum()


def _proven_order(column: Column, rows: np.ndarray) -> Any:
    """The order of day and month, if dates such as 31/12/2024 show one and none show the other."""
    fits = ~np.isnan(column.dates(rows))
    proven = [order for i, order in enumerate(dates.ORDERS) if (fits[:, i] > fits[:, 1 - i]).any()]
    return proven[0] if len(proven) == 1 else None


def fit_dates(name: str, column: Column, reserved: anonymity.Reserved) -> DateFeature:
    order: Any = column.date_order or _proven_order(column, reserved.rows)
    days = _days(column, reserved.rows, order)
    known = days[~np.isnan(days)]
    periods = (_YEAR, _WEEK, _DAY) if (known % 1).any() else (_YEAR, _WEEK)
    span = anonymity.inner_range(days, reserved.units)
    if span is not None:
        # These rows are a sample without its ends, and the others reach some gaps further.
        margin = _GAPS_OF_MARGIN * (span[1] - span[0]) / max(1, known.size - _GAPS_OF_MARGIN)
        span = span[0] - margin, span[1] + margin
    return DateFeature(name, *fit_score(days, reserved.units), periods, order, span)


def _days(column: Column, rows: np.ndarray, order: str | None) -> np.ndarray:
    readings, order = column.dates(rows), column.date_order or order
    # Without an order, `read` lets only dates pass that have a single reading.
    return np.fmax(*readings.T) if order is None else readings[:, dates.ORDERS.index(order)]
