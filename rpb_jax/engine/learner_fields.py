"""Hashes the fields of a user's learner, so that a stored run is not taken for another's."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import numbers
import os
import types
from collections.abc import Mapping, Set

import jax
import numpy as np

from rpb_jax.engine.identity import hash_arrays, hash_records
from rpb_jax.networks.network import Network
from rpb_jax.networks.pinning import Pinned
from rpb_jax.training.learner import Learner

# The values that are known by their `repr`.
_SIMPLE_VALUE = numbers.Number | str | bytes | range | enum.Enum | os.PathLike | None


def hash_fields(learner: Learner) -> dict[str, str]:
    """Hashes each field of a learner by its value, in a way that is the same in every process.

    Numbers, texts and arrays count, also inside containers, dataclasses and the user's own
    objects. A function counts by its name, its constants and what it closes over, which tells
    apart optax's optimizers too. Any other object, such as a logger, counts by its type alone. A
    dataclass's field with `compare=False` does not count.
    """
    own_module = type(learner).__module__
    return {
        name: hash_records(_describe_field(value, own_module, (id(learner),)))
        for name, value in _collect_fields(learner).items()
    }


def _describe_field(value: object, own_module: str, holders: tuple[int, ...]) -> object:
    """Describes a value as plain data, which differ if the value does.

    Args:
      value: A field, or a part of one.
      own_module: The module of the learner's class, whose objects are the user's own.
      holders: The ids of the objects that hold the value, by which a cycle is noticed.
    """
    if isinstance(value, _SIMPLE_VALUE):
        return repr(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        return hash_arrays({"": np.asarray(value)})
    if isinstance(value, Pinned):
        return value.digest
    name = getattr(value, "__qualname__", type(value).__qualname__)
    # The run knows its network by other means.
    if id(value) in holders or isinstance(value, Network | type):
        return str(name)
    holders = (*holders, id(value))
    parts = [_describe_field(part, own_module, holders) for part in _list_parts(value, own_module)]
    if isinstance(value, Set | Mapping):  # Their order is no part of their value.
        parts.sort(key=repr)
    return str(name), parts


def _list_parts(value: object, own_module: str) -> list[object]:
    """The parts that decide the value of a container, a function or an object."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | Set):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        # The code of this package changes with each release, and a run must resume under the next.
        if (value.__module__ or "").startswith("rpb_jax."):
            return _list_closure(value)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_list_closure(value)]
    if isinstance(value, types.CodeType):
        return [value.co_consts, value.co_names]
    if callable(value) and hasattr(value, "__wrapped__"):  # Such as a jitted function.
        return [value.__wrapped__]
    is_compared_by_value = type(value).__eq__ is not object.__eq__
    is_own = type(value).__module__ == own_module or isinstance(value, Learner)
    if is_compared_by_value or is_own or dataclasses.is_dataclass(value):
        return [_collect_fields(value)]
    return []


def _list_closure(function: types.FunctionType) -> list[object]:
    """The values of the variables that a function closes over."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _collect_fields(instance: object) -> dict[str, object]:
    """A dataclass's compared fields; or an object's attributes, and its class's constants."""
    if dataclasses.is_dataclass(instance):
        names = [field.name for field in dataclasses.fields(instance) if field.compare]
        return {name: getattr(instance, name, None) for name in names}
    fields = {}
    for name, member in inspect.getmembers_static(type(instance)):
        is_slot = inspect.ismemberdescriptor(member) or name in getattr(instance, "_fields", ())
        is_constant = not name.startswith("_") and not hasattr(member, "__get__")
        if (is_slot or is_constant) and not name.startswith("__"):
            fields[name] = getattr(instance, name, None)
    return fields | getattr(instance, "__dict__", {})
