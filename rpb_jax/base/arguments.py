"""Checks the types and ranges of arguments, so that a wrong one is refused by name."""

import dataclasses
import functools
import numbers
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from rpb_jax.base.errors import RpbError

_FINITE = sys.float_info.max
Whole = Annotated[int, msgspec.Meta(ge=0, description="a whole number of at least 0")]
Natural = Annotated[int, msgspec.Meta(ge=1, description="a whole number of at least 1")]
Positive = Annotated[float, msgspec.Meta(gt=0, le=_FINITE, description="positive and finite")]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=_FINITE, description="finite and at least 0")]
FromZeroToOne = Annotated[float, msgspec.Meta(ge=0, le=1, description="in [0, 1]")]
BelowOne = Annotated[float, msgspec.Meta(ge=0, lt=1, description="in [0, 1)")]
Between = Annotated[float, msgspec.Meta(gt=0, lt=1, description="strictly between 0 and 1")]


def check_fields(settings: Any) -> None:
    """Brings each field of a frozen dataclass to its annotated type and range, or refuses it."""
    kind: Any = type(settings)
    for name, annotation in _annotations(kind).items():
        object.__setattr__(settings, name, checked(name, getattr(settings, name), annotation))


def checked(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type: lists become tuples, and NumPy's numbers Python's."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    for option in options:
        origin = typing.get_origin(option) or option
        if origin is Any or (origin is Callable and callable(value)):
            return value
        if origin is bool and isinstance(value, int) and value in (0, 1):
            return bool(value)
        if dataclasses.is_dataclass(origin) and isinstance(value, origin):  # type: ignore[arg-type]
            return value
        try:
            if origin is not Callable:
                return msgspec.convert(_plain(value), option)
        except msgspec.ValidationError:
            continue
    expected = " or ".join(_in_words(option) for option in options if option is not type(None))
    raise RpbError(f"{name} must be {expected}, not {value!r:.80}")


def check_instance(name: str, value: Any, kind: type) -> None:
    """Refuses an argument of another class."""
    if not isinstance(value, kind):
        raise RpbError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")


def as_number(name: str, value: Any) -> float:
    """`value` as a float, if it is a real number."""
    return checked(name, int(value) if isinstance(value, bool) else value, float)


def as_whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise RpbError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuses a value that is not among the choices."""
    if not isinstance(value, str) or value not in choices:
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise RpbError(f"{name} must be {listed}, not {value!r}")


def as_tuple(name: str, values: Any, kind: type = object) -> tuple[Any, ...]:
    """The items of a list, tuple or array, each of which must be a `kind`."""
    is_list = isinstance(values, Iterable) and getattr(values, "shape", None) != ()
    if not is_list or isinstance(values, str | bytes | Mapping):
        raise RpbError(f"{name} must be a list, not {values!r}")
    items = tuple(values)
    for item in items:
        check_instance(f"each of {name}", item, kind)
    return items


@functools.cache
def _annotations(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    is_fraction = isinstance(value, numbers.Real) and not isinstance(value, int)
    return float(value) if is_fraction else value


def _in_words(annotation: Any) -> str:
    origin = typing.get_origin(annotation) or annotation
    if origin is Annotated:
        return annotation.__metadata__[0].description
    if origin is Literal:
        return f"one of {', '.join(typing.get_args(annotation))}"
    if origin is tuple and (item := typing.get_args(annotation)[0]) is not Any:
        return f"a list, each item {_in_words(item)}"
    words = {
        int: "a whole number",
        float: "a number",
        str: "text",
        bool: "True or False",
        tuple: "a list",
        dict: "a dict",
        Callable: "a function",
    }
    return words.get(origin, f"a {getattr(origin, '__name__', origin)}")
