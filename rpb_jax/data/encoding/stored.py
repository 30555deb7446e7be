"""Checked reading of the fields of a stored encoder."""

import math
from collections.abc import Callable
from typing import Any

from rpb_jax.errors import RpbError


def field(record: object, name: str, is_valid: Callable[[Any], bool]) -> Any:
    if not isinstance(record, dict) or name not in record or not is_valid(record[name]):
        raise RpbError(
            f"The stored encoder is damaged ({name!r} is missing or invalid): restore the run's "
            "files."
        )
    return record[name]


def is_number(value: object) -> bool:
    if type(value) is int:
        return abs(value) < 2**1000
    return type(value) is float and math.isfinite(value)


def is_scale(value: Any) -> bool:
    return is_number(value) and value > 0


def is_count(value: object) -> bool:
    return type(value) is int and value > 0


def is_text(value: object) -> bool:
    return isinstance(value, str)


def list_of(is_valid: Callable[[Any], bool], length: int | None = None) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, list) and length in (None, len(value)) and all(map(is_valid, value))
    )
