"""Dates, times of day and durations as people and programs write them, read one text at a time."""

import contextlib
import datetime
import math
import re

ORDERS = ("dmy", "mdy")

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, len(name))
}
_YEAR, _DAY, _NAME = r"(?P<y>\d{4}|\d\d)", r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"(?P<m>[a-z]{3,9})\.?"
_TIME = (
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[+-]\d\d(?::?\d\d)?)?)?"
)
_LAYOUTS = [
    re.compile(r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?" + layout + _TIME, re.ASCII)
    for layout in (
        r"(?P<y>\d{4})(?P<mark>[-/.])(?P<m>\d\d?|[a-z]{3})(?P=mark)(?P<d>\d\d?)",
        # With points the year has four digits, or else all parts have two: 1.2.10 is a version.
        r"(?!\d\.\d+\.\d\d\b|\d\d\.\d\.\d\d\b)"
        rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<other>\d\d?)(?P=mark){_YEAR}",
        rf"{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
        rf"{_NAME}[- ]{_DAY},?[- ]{_YEAR}",
        r"(?P<y>\d{4})-(?P<m>\d\d)",
        rf"{_NAME}[- ](?P<y>\d{{4}})",
    )
]


# As pandas, Python and NumPy print a duration, or a time of day: 2 days 03:00:00, 5 hours, 9:30 pm.
_DURATION = re.compile(
    r"(?:(-?\d{1,12}) (week|day|hour|minute|second)s?(?:,? \+?|$))?"
    r"(?:(\d{1,4}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?)?$",
    re.ASCII,
)
_SECONDS = {"": 0, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}

_ZONED_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:[\d:.]+(Z|[+-]\d\d(:?\d\d)?)", re.ASCII)
_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:\.0+|(\.\d*[1-9])0*)?", re.ASCII)


def in_utc(text: str) -> str:
    """One spelling for an instant, in whichever zone it was written. Other texts stay."""
    if _ZONED_TIME.fullmatch(text):
        with contextlib.suppress(ValueError, OverflowError):
            instant = datetime.datetime.fromisoformat(text).astimezone(datetime.UTC)
            return str(instant.replace(tzinfo=None))
    return text


def plain_time(text: str) -> str:
    """One spelling for a time, whichever program wrote it: no T, and no zeros at its end."""
    if not (match := _ISO_TIME.fullmatch(text)):
        return text
    day, clock, fraction = match.groups("")
    return f"{day} {clock}{fraction}".removesuffix(" 00:00:00")


def seconds(text: str) -> float:
    """A duration in seconds, which for a time of day are those since midnight; otherwise NaN."""
    if not (text and (match := _DURATION.match(text.lower()))):
        return math.nan
    count, unit, hour, minute, second, half = match.groups("")
    hours = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    clock = 3600 * hours + 60 * int(minute or 0) + float(second or 0)
    return int(count or 0) * _SECONDS[unit] + clock


def readings(text: str) -> tuple[float, float]:
    """Days since 1970 in UTC, for each of `ORDERS`; NaN where the text is no date in that order.

    The two differ only for texts such as 01/02/2024.
    """
    text = text.lower()
    match = next(filter(None, (layout.fullmatch(text) for layout in _LAYOUTS)), None)
    if match is None:
        return math.nan, math.nan
    parts = match.groupdict()
    if "first" not in parts:
        days = _days(parts, parts.get("d", "1"), parts["m"])
        return days, days
    day_first = _days(parts, parts["first"], parts["other"])
    # Wherever dates are written with points, the day comes first.
    if parts["mark"] == "." and not math.isnan(day_first):
        return day_first, day_first
    return day_first, _days(parts, parts["other"], parts["first"])


def _days(parts: dict[str, str], day: str, month: str) -> float:
    year = int(parts["y"])
    if len(parts["y"]) == 2:
        year += 2000 if year < 69 else 1900
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    try:
        moment = datetime.datetime(
            year,
            int(month) if month.isdigit() else _MONTHS.get(month, 0),
            int(day),
            hour,
            int(parts["minute"] or 0),
            tzinfo=datetime.time.fromisoformat(f"00:00{parts['offset'] or 'Z'}").tzinfo,
        )
    except ValueError:
        return math.nan
    return ((moment - _EPOCH).total_seconds() + float(parts["second"] or 0)) / 86400
