"""Dates, times of day and durations as people and programs write them, read one text at a time."""

import contextlib
import datetime
import math
import re

# The two ways to read 01/02/2024: the day first, or the month first.
DATE_ORDERS = ("dmy", "mdy")

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# As in POSIX, a year of two digits lies between 1969 and 2068.
_FIRST_SHORT_YEAR_OF_1900S = 69
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
# By a month's name, or its first three or four letters, its number.
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, len(name))
}

# The parts of a date in lower case.
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_LONG_YEAR = r"(?P<year>\d{4})"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
_ZONE = r"(?:z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?"
_OPTIONAL_TIME = rf"(?:(?:t|,? ){_CLOCK} ?{_ZONE})?"
# With points the year has four digits, or else all parts have two: 1.2.10 is a version.
_NO_VERSION = r"(?!\d\.\d+\.\d\d\b|\d\d\.\d\.\d\d\b)"
_DATE_FORMS = (
    # 2024-12-31, 2024/dec/31
    rf"{_LONG_YEAR}(?P<mark>[-/.])(?P<month>\d\d?|[a-z]{{3}})(?P=mark)(?P<day>\d\d?)",
    # 31.12.2024, 12/31/24
    rf"{_NO_VERSION}(?P<first>\d\d?)(?P<mark>[-/.])(?P<other>\d\d?)(?P=mark){_YEAR}",
    # 31st december 2024, 31-dec-24
    rf"{_DAY}\.?[-/ ]?{_MONTH_NAME},?[-/ ]?{_YEAR}",
    # dec 31, 2024
    rf"{_MONTH_NAME}[- ]{_DAY},?[- ]{_YEAR}",
    # 2024-12
    rf"{_LONG_YEAR}-(?P<month>\d\d)",
    # dec 2024
    rf"{_MONTH_NAME}[- ]{_LONG_YEAR}",
)
_DATE_PATTERNS = [re.compile(_WEEKDAY + form + _OPTIONAL_TIME, re.ASCII) for form in _DATE_FORMS]

# As pandas, Python and NumPy print a duration, or a time of day: 2 days 03:00:00, 5 hours, 9:30 pm.
_DURATION = re.compile(
    r"(?:(-?\d{1,12}) (week|day|hour|minute|second)s?(?:,? \+?|$))?"  # a count and its unit
    r"(?:(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?)?$",  # a clock's time
    re.ASCII,
)
_SECONDS_IN_UNIT = {"": 0, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}

_ZONED_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:[\d:.]+(Z|[+-]\d\d(:?\d\d)?)", re.ASCII)
# Its groups are the day, the clock's time, and any fraction of a second without its final zeros.
_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.0+|(\.\d*[1-9])0*)?", re.ASCII)


def convert_to_utc(text: str) -> str:
    """Rewrites an ISO timestamp that has a zone as one in UTC without. Other texts stay."""
    if _ZONED_TIME.fullmatch(text):
        with contextlib.suppress(ValueError, OverflowError):
            instant = datetime.datetime.fromisoformat(text).astimezone(datetime.UTC)
            return str(instant.replace(tzinfo=None))
    return text


def normalize_timestamp(text: str) -> str:
    """Gives an ISO timestamp without a zone one spelling, whichever program wrote it.

    That has no T, no zeros at the end of a fraction, and no time at midnight. Other texts stay.
    """
    match = _ISO_TIME.fullmatch(text)
    if match is None:
        return text
    day, clock, fraction = match.groups("")
    return f"{day} {clock}{fraction}".removesuffix(" 00:00:00")


def parse_duration(text: str) -> float:
    """Reads a duration in seconds, or a time of day in seconds since midnight; otherwise NaN."""
    match = _DURATION.match(text.lower())
    if not text or match is None:
        return math.nan
    count, unit, hour, minute, second, half = match.groups("")
    hours = _convert_to_24_hours(int(hour or 0), half)
    clock = 3600 * hours + 60 * int(minute or 0) + float(second or 0)
    return int(count or 0) * _SECONDS_IN_UNIT[unit] + clock


def parse_date(text: str) -> tuple[float, float]:
    """Reads a date, with any time, as days since 1970 in UTC, once for each of `DATE_ORDERS`.

    Each is NaN if the text is no date in that order. The two differ only for texts such as
    01/02/2024.
    """
    parts = _match_date(text.lower())
    if parts is None:
        return math.nan, math.nan
    is_order_open = "first" in parts
    if not is_order_open:
        days = _count_days(parts, day=parts.get("day", "1"), month=parts["month"])
        return days, days
    day_first = _count_days(parts, day=parts["first"], month=parts["other"])
    # Wherever dates are written with points, the day comes first.
    if parts["mark"] == "." and not math.isnan(day_first):
        return day_first, day_first
    month_first = _count_days(parts, day=parts["other"], month=parts["first"])
    return day_first, month_first


def _match_date(text: str) -> dict[str, str] | None:
    """Returns the named parts of the first form of date that fits a text in lower case."""
    for pattern in _DATE_PATTERNS:
        match = pattern.fullmatch(text)
        if match:
            return match.groupdict()
    return None


def _count_days(parts: dict[str, str], day: str, month: str) -> float:
    """Counts the days from 1970 to this day and month, at the year, time and zone in `parts`.

    The result is NaN if there is no such moment.
    """
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 2000 if year < _FIRST_SHORT_YEAR_OF_1900S else 1900
    month_number = int(month) if month.isdigit() else _MONTHS.get(month, 0)
    hour = _convert_to_24_hours(int(parts["hour"] or 0), parts["half"])
    minute = int(parts["minute"] or 0)
    offset = parts["offset"] or "Z"
    try:
        zone = datetime.time.fromisoformat(f"00:00{offset}").tzinfo
        moment = datetime.datetime(year, month_number, int(day), hour, minute, tzinfo=zone)
    except ValueError:
        return math.nan
    seconds = (moment - _EPOCH).total_seconds() + float(parts["second"] or 0)
    return seconds / _SECONDS_IN_UNIT["day"]


def _convert_to_24_hours(hour: int, half: str | None) -> int:
    """Applies "am" or "pm" to an hour. Without either, the hour stays as it is."""
    if not half:
        return hour
    return hour % 12 + 12 if half == "pm" else hour % 12
