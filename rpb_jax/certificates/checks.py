"""Refuses settings of the wrong type with an RpbError, before arithmetic trips over them."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rpb_jax.arguments import check_instance
from rpb_jax.errors import RpbError


def number(name: str, value: Any) -> float:
    """`value` as a float, if it is a real number."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise RpbError(f"{name} must be a number, not {value!r}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """`value` as a float, if it lies in [0, 1]."""
    if not 0 <= number(name, value) <= 1:
        raise RpbError(f"{name} must lie in [0, 1], not {value}")
    return float(value)


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise RpbError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuses a value that is not among the choices."""
    if not isinstance(value, str) or value not in choices:
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise RpbError(f"{name} must be {listed}, not {value!r}")


def listed(name: str, values: Any, kind: type = object) -> tuple[Any, ...]:
    """The items of a list, tuple or array, each of which must be a `kind`."""
    is_list = isinstance(values, Iterable) and getattr(values, "shape", None) != ()
    if not is_list or isinstance(values, str | bytes | Mapping):
        raise RpbError(f"{name} must be a list, not {values!r}")
    items = tuple(values)
    for item in items:
        check_instance(f"each of {name}", item, kind)
    return items
