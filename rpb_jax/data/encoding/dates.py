"""How a column of dates becomes a model's inputs.

A cell has two readings, one with the day first and one with the month first. Each is in days since
1970, or NaN if the cell cannot be read so.
"""

import dataclasses
from typing import Any, Literal, cast

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import dates
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.encoding.numbers import fit_standard_score, standardize
from rpb_jax.data.encoding.restoring import Finite, Scale, dump_without_unset, restore_encoder_part
from rpb_jax.data.messages import quote, warn
from rpb_jax.data.table import Column

SECONDS_A_DAY = 86_400.0

_DateOrder = Literal["dmy", "mdy"]
_DAYS_A_WEEK = 7.0
_DAYS_A_YEAR = 365.2425
# A column holds dates if more than this share of its filled cells do.
_SHARE_OF_DATES = 0.8
# The reserved rows are a sample without its ends, so other rows reach further: by about this many
# of the average steps between two successive dates.
_MARGIN_STEPS = 10
# New data get a warning if more than this share of their dates lie outside those of training.
_TOLERATED_SHARE_OUTSIDE = 0.25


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
    order: _DateOrder | None
    span: tuple[Finite, Finite] | None = None

    @classmethod
    def fit(cls, name: str, column: Column, fitting: Fitting) -> "DateFeature | None":
        """Takes a column whose reserved cells are mostly dates."""
        if column.declared_categorical:
            return None
        rows, units = fitting.reserved
        has_reading = ~np.isnan(column.read_dates(rows))
        n_dates = has_reading.any(axis=1).sum()
        if n_dates <= _SHARE_OF_DATES * column.is_filled(rows).sum():
            return None
        order = column.parsing.date_order or _infer_date_order(has_reading)
        days = _pick_readings(column.read_dates(rows), order)
        present = days[~np.isnan(days)]
        periods: tuple[float, ...] = (_DAYS_A_YEAR, _DAYS_A_WEEK)
        has_times_of_day = (present % 1).any()
        if has_times_of_day:
            periods += (1.0,)
        span = anonymity.find_inner_range(days, units)
        if span is not None:
            first, last = span
            margin = _MARGIN_STEPS * (last - first) / max(1, present.size - _MARGIN_STEPS)
            span = (first - margin, last + margin)
        score = fit_standard_score(days, units)
        return cls(name, *score, periods, cast(_DateOrder | None, order), span)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "DateFeature | None":
        return restore_encoder_part(record, cls) if record.get("kind") == "date" else None

    def to_json(self) -> dict[str, Any]:
        return {"kind": "date", **dump_without_unset(self, "span")}

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + int(self.marks_gaps)

    def write(self, days: np.ndarray, out: np.ndarray) -> None:
        """Fills `out` with the score, the sines, the cosines and any indicator, in this order."""
        within_span = days if self.span is None else days.clip(*self.span)
        out[:, 0] = standardize(within_span, self.mean, self.scale)
        phases = days[:, None] / np.array(self.periods) % 1
        angles = 2 * np.pi * phases
        waves = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        out[:, 1 : 1 + waves.shape[1]] = waves
        if self.marks_gaps:
            out[:, -1] = np.isnan(days)

    def read(self, column: Column) -> np.ndarray:
        """Reads each row's date as days since 1970, with NaN where there is none.

        It refuses a date whose order of day and month is unclear, and warns of cells that are no
        dates and of many dates outside the range of training.
        """
        readings = column.read_dates(slice(None))
        order = column.parsing.date_order or self.order
        _check_date_order(column, readings, order)
        is_unread = column.is_filled() & np.isnan(readings).all(axis=1)
        column.warn_of_unread(is_unread, "a date", "--missing")
        days = _pick_readings(readings, order)
        self._warn_if_outside_training(column, days)
        return days

    def _warn_if_outside_training(self, column: Column, days: np.ndarray) -> None:
        """Warns if many days lie outside the span; without one, three deviations from the mean."""
        first, last = self.span or (self.mean - 3 * self.scale, self.mean + 3 * self.scale)
        is_outside = (days < first) | (days > last)
        if is_outside.mean() > _TOLERATED_SHARE_OUTSIDE:
            warn(
                f"{column.table_cells.source}: {is_outside.sum():,} of {len(days):,} dates in "
                f"column {quote(column.name)} lie outside those of training, so the certificate "
                "holds there only if nothing has changed with time."
            )

    def read_quantities(self, column: Column, rows: np.ndarray) -> np.ndarray:
        return _pick_readings(column.read_dates(rows), order=None)

    def convert_for_export(self, column: Column, days: np.ndarray) -> np.ndarray:
        """An exported model takes seconds since 1970."""
        return days * SECONDS_A_DAY


def _infer_date_order(has_reading: np.ndarray) -> str | None:
    """The order that dates such as 31/12/2024 show; None if none do, or others show the reverse.

    `has_reading` has the shape (rows, 2), and says in which of the two orders each cell is a date.
    """
    shown = []
    for index, order in enumerate(dates.DATE_ORDERS):
        fits_this_alone = has_reading[:, index] & ~has_reading[:, 1 - index]
        if fits_this_alone.any():
            shown.append(order)
    return shown[0] if len(shown) == 1 else None


def _check_date_order(column: Column, readings: np.ndarray, order: str | None) -> None:
    """Refuses a date that contradicts `order` or, without one, is two different days.

    `readings` has the shape (rows, 2): each cell as days since 1970 with the day first, and with
    the month first. NaN is no date in that order.
    """
    has_reading = ~np.isnan(readings)
    if order is None:
        is_doubtful = has_reading.all(axis=1) & (readings[:, 0] != readings[:, 1])
        cause = "may have the day or the month first"
    else:
        is_doubtful = has_reading.any(axis=1) & ~has_reading[:, dates.DATE_ORDERS.index(order)]
        cause = f"does not have the order {order} that the column is read in"
    if is_doubtful.any():
        row = int(np.argmax(is_doubtful))
        raise RpbError(
            f"{column.table_cells.describe_place(row)}: the date "
            f"{quote(column.texts[column.codes[row]])} {cause}: pass --date_order=dmy or "
            "--date_order=mdy, write dates as 2024-12-31, or train with the column in "
            "--categorical_columns."
        )


def _pick_readings(readings: np.ndarray, order: str | None) -> np.ndarray:
    """Each cell's day in this order of day and month; without one, the later possible day.

    `readings` has the shape (rows, 2): with the day first, and with the month first.
    """
    if order is None:
        # `read` then lets only dates pass that have a single reading.
        return np.fmax(readings[:, 0], readings[:, 1])
    return readings[:, dates.DATE_ORDERS.index(order)]
