"""How a column of dates becomes a model's inputs."""

import dataclasses
from typing import Any, Literal

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.numbers import fit_score, standardize
from rpb_jax.data.encoding.restoring import Finite, Scale, restored, without_unset
from rpb_jax.data.messages import quote, warn
from rpb_jax.data.table import Column

SECONDS_A_DAY = 86_400.0

_DAY, _WEEK, _YEAR = 1.0, 7.0, 365.2425
_MARGIN_STEPS = 10


@dataclasses.dataclass(frozen=True)
class DateFeature(Feature):
    """The time as a standard score, a sine and a cosine for each period, then any indicator.

    Attributes:
      mean: In days since 1970.
      scale: In days.
      periods: In days: of a year, a week and, if there are times, a day.
      order: That of day and month in 01/02/2024, if the training rows showed it.
      span: The days at which the score stops, so that no trend goes on past the training data.
        Formats before 3 have none.
    """

    kind = "dates"
    name: str
    marks_gaps: bool
    mean: Finite
    scale: Scale
    periods: tuple[Scale, ...]
    order: Literal["dmy", "mdy"] | None
    span: tuple[Finite, Finite] | None = None

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "DateFeature | None":
        rows, units = fitting.reserved
        if column.declared_categorical:
            return None
        fits = ~np.isnan(column.dates(rows))
        if fits.any(axis=1).sum() <= 0.8 * column.is_filled(rows).sum():
            return None
        # Dates such as 31/12/2024 show the order of day and month, unless others show the reverse.
        shown = [
            order for i, order in enumerate(dates.ORDERS) if (fits[:, i] > fits[:, 1 - i]).any()
        ]
        order: Any = column.parsing.date_order or (shown[0] if len(shown) == 1 else None)
        days = _days(column, rows, order)
        known = days[~np.isnan(days)]
        periods = (_YEAR, _WEEK, _DAY) if (known % 1).any() else (_YEAR, _WEEK)
        if (span := anonymity.inner_range(days, units)) is not None:
            # These rows are a sample without its ends, and the others reach some steps further.
            margin = _MARGIN_STEPS * (span[1] - span[0]) / max(1, known.size - _MARGIN_STEPS)
            span = span[0] - margin, span[1] + margin
        return cls(name, *fit_score(days, units), periods, order, span)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "DateFeature | None":
        return restored(record, cls) if record.get("kind") == "date" else None

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + self.marks_gaps

    def write(self, days: np.ndarray, out: np.ndarray) -> None:
        angles = 2 * np.pi * (days[:, None] / np.array(self.periods) % 1)
        circles = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        out[:, 0] = standardize(
            days if self.span is None else days.clip(*self.span), self.mean, self.scale
        )
        out[:, 1 : 1 + circles.shape[1]] = circles
        if self.marks_gaps:
            out[:, -1] = np.isnan(days)

    def read(self, column: Column) -> np.ndarray:
        """Each row's day. It refuses a date whose order is in doubt, and warns of other cells."""
        rows = slice(None)
        readings, order = column.dates(rows), column.parsing.date_order or self.order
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
                f"{column.cells.place(row)}: the date {quote(column.texts[column.codes[row]])} "
                f"{cause}: pass --date_order=dmy or --date_order=mdy, write dates as 2024-12-31, "
                "or train with the column in --categorical_columns."
            )
        unread = column.is_filled(rows) & ~fits.any(axis=1)
        column.warn_of_unread(unread, "a date", "--missing")
        first, last = self.span or (self.mean - 3 * self.scale, self.mean + 3 * self.scale)
        days = _days(column, rows, self.order)
        if (outside := (days < first) | (days > last)).mean() > 0.25:
            warn(
                f"{column.cells.source}: {outside.sum():,} of {len(days):,} dates in column "
                f"{quote(column.name)} lie outside those of training, so the certificate holds "
                "there only if nothing has changed with time."
            )
        return days

    def quantities(self, column: Column, rows: np.ndarray) -> np.ndarray:
        return np.fmax(*column.dates(rows).T)

    def served(self, column: Column, days: np.ndarray) -> np.ndarray:
        return days * SECONDS_A_DAY

    def to_json(self) -> dict[str, Any]:
        return {"kind": "date", **without_unset(self, "span")}


def _days(column: Column, rows: np.ndarray | slice, order: str | None) -> np.ndarray:
    readings, order = column.dates(rows), column.parsing.date_order or order
    # Without an order, `read` lets only dates pass that have a single reading.
    return np.fmax(*readings.T) if order is None else readings[:, dates.ORDERS.index(order)]
