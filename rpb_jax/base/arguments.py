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

_LARGEST = sys.float_info.max

# Annotations for settings. A refusal quotes the description after "must be".
WholeNumber = Annotated[int, msgspec.Meta(ge=0, description="a whole number of at least 0")]
NaturalNumber = Annotated[int, msgspec.Meta(ge=1, description="a whole number of at least 1")]
Positive = Annotated[float, msgspec.Meta(gt=0, le=_LARGEST, description="positive and finite")]
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=_LARGEST, description="finite and at least 0")]
FromZeroToOne = Annotated[float, msgspec.Meta(ge=0, le=1, description="in [0, 1]")]
BelowOne = Annotated[float, msgspec.Meta(ge=0, lt=1, description="in [0, 1)")]
StrictlyBetweenZeroAndOne = Annotated[
    float, msgspec.Meta(gt=0, lt=1, description="strictly between 0 and 1")
]

# What a refusal calls the types that have no description of their own.
_TYPES_IN_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "True or False",
    tuple: "a list",
    dict: "a dict",
    Callable: "a function",
}


def check_fields(settings: object) -> None:
    """Converts each field of a frozen dataclass, in place, to its annotated type and range.

    It is meant for `__post_init__`, and raises `RpbError` for the first field that does not fit.
    """
    kind: type = type(settings)
    for name, annotation in _read_field_annotations(kind).items():
        converted = convert_argument(name, getattr(settings, name), annotation)
        object.__setattr__(settings, name, converted)


def convert_argument(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type: lists become tuples, and NumPy's numbers Python's.

    Args:
      name: What to call the argument in a refusal.
      value: What the user gave.
      annotation: A type, such as `Positive` or `tuple[str, ...] | None`. Of a union, the first
        member that fits is taken.

    Raises:
      RpbError: If the value does not fit. The message says what would.
    """
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    for option in options:
        origin = typing.get_origin(option) or option
        if _fits_unconverted(value, origin):
            return value
        if origin is Callable:
            continue
        if origin is bool and isinstance(value, int) and value in (0, 1):
            return bool(value)
        try:
            return msgspec.convert(_convert_to_builtins(value), option)
        except msgspec.ValidationError:
            continue
    expected = [_describe_annotation(option) for option in options if option is not type(None)]
    raise RpbError(f"{name} must be {' or '.join(expected)}, not {value!r:.80}")


def check_instance(name: str, value: object, kind: type) -> None:
    """Refuses the argument `name` unless it is an instance of `kind`."""
    if not isinstance(value, kind):
        raise RpbError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")


def as_number(name: str, value: object) -> float:
    """The argument `name` as a float. It refuses all but a real number, True or False."""
    if isinstance(value, bool):
        value = int(value)
    return convert_argument(name, value, float)


def as_whole(name: str, value: object, least: int = 1) -> int:
    """The argument `name` as an int. It refuses all but an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise RpbError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuses the argument `name` unless it is one of the choices, of which there are several."""
    if not isinstance(value, str) or value not in choices:
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise RpbError(f"{name} must be {listed}, not {value!r}")


def as_tuple(name: str, values: Any, kind: type = object) -> tuple[Any, ...]:
    """The items of a list, tuple or array, each of which must be a `kind`.

    Text and dicts are refused, since their characters or keys are hardly what the user meant.
    """
    is_array_without_axes = getattr(values, "shape", None) == ()
    is_text_or_dict = isinstance(values, str | bytes | Mapping)
    if not isinstance(values, Iterable) or is_array_without_axes or is_text_or_dict:
        raise RpbError(f"{name} must be a list, not {values!r}")
    items = tuple(values)
    for item in items:
        check_instance(f"each of {name}", item, kind)
    return items


@functools.cache
def _read_field_annotations(kind: type) -> dict[str, Any]:
    """The annotation of each field of a dataclass, with the ranges that `Annotated` adds."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _fits_unconverted(value: object, origin: Any) -> bool:
    """Whether the value is taken as it is: for `Any`, as a function, or as a dataclass's instance.

    `origin` is an annotation without its arguments, such as `Callable` for `Callable[..., int]`.
    """
    if origin is Any:
        return True
    if origin is Callable:
        return callable(value)
    return dataclasses.is_dataclass(origin) and isinstance(value, origin)  # type: ignore[arg-type]


def _convert_to_builtins(value: object) -> object:
    """The value in the types that msgspec converts from, at any depth.

    Arrays, tuples and ranges become lists. NumPy's numbers and fractions become Python's numbers.
    """
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, dict):
        return {_convert_to_builtins(key): _convert_to_builtins(value[key]) for key in value}
    if isinstance(value, list | tuple | range):
        return [_convert_to_builtins(item) for item in value]
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    return value


def _describe_annotation(annotation: Any) -> str:
    """What a value of this type is, in words that can follow "must be"."""
    origin = typing.get_origin(annotation) or annotation
    if origin is Annotated:
        return annotation.__metadata__[0].description
    if origin is Literal:
        return f"one of {', '.join(typing.get_args(annotation))}"
    if origin is tuple:
        item = typing.get_args(annotation)[0]
        if item is not Any:
            return f"a list, each item {_describe_annotation(item)}"
    return _TYPES_IN_WORDS.get(origin, f"a {getattr(origin, '__name__', origin)}")
