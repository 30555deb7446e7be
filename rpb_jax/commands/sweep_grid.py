"""From what a sweep varies and what its runs share to the settings of each cell of its grid."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.engine import inputs
from rpb_jax.engine.config import method_takes
from rpb_jax.store.sweeps import as_text, is_plain

Settings = Mapping[str, Any]

_NO_SETTINGS = (*inputs.PROCESS_OPTIONS, "workdir", "progress", "seeds", "data")


class Choice(NamedTuple):
    """One cell of the grid.

    Attributes:
      varied: Its own settings.
      shared: Those of the shared settings that apply to it.
    """

    varied: dict[str, Any]
    shared: dict[str, Any]


def list_choices(vary: object, shared: Settings) -> list[Choice]:
    """The cells of the grid. Where the method is varied, each gets only the settings that it takes.

    A setting that none of the methods takes is kept, so that it is refused like any other mistake.
    So is one that a list of settings gives to a method in so many words.
    """
    if isinstance(vary, Mapping):
        cells = _combine(vary)
    elif isinstance(vary, list | tuple) and vary and all(isinstance(c, Mapping) for c in vary):
        cells = [dict(cell) for cell in vary]
    else:
        raise RpbError(f"vary must be a dict of lists or a list of dicts, not {vary!r}")
    _check_names({name for cell in cells for name in cell}, shared)

    methods = [_find_method(cell) for cell in cells]
    choices = []
    for cell, method in zip(cells, methods, strict=True):
        applicable = {
            name: value
            for name, value in shared.items()
            if not _is_for_other_methods(name, [value], method, methods)
        }
        choices.append(Choice(cell, applicable))
    return choices


def describe_choices(choices: Sequence[Choice]) -> list[dict[str, str]]:
    """The varied settings but the seed, as texts. Objects that read alike are numbered in order."""
    alike: dict[tuple[str, str], list[int]] = {}

    def describe(name: str, value: object) -> str:
        text = as_text(value)
        if is_plain(value):
            return text
        seen = alike.setdefault((name, text), [])
        if id(value) not in seen:
            seen.append(id(value))
        number = seen.index(id(value)) + 1
        return text if number == 1 else f"{text} ({number})"

    return [
        {name: describe(name, value) for name, value in choice.varied.items() if name != "seed"}
        for choice in choices
    ]


def _combine(vary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """All combinations of the values. A method runs once for all values that it has no use for."""
    for name, values in vary.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise RpbError(f"vary needs a list of values for {name}, not {values!r}")
    lists = {name: list(values) for name, values in vary.items()}
    methods = lists.get("method", [])
    cells = []
    for numbers in itertools.product(*(range(len(values)) for values in lists.values())):
        number_of = dict(zip(lists, numbers, strict=True))
        cell = {name: lists[name][number] for name, number in number_of.items()}
        method = _find_method(cell)
        unused = [
            name for name in cell if _is_for_other_methods(name, lists[name], method, methods)
        ]
        if all(number_of[name] == 0 for name in unused):
            cells.append({name: value for name, value in cell.items() if name not in unused})
    return cells


def _find_method(cell: Settings) -> object:
    """The built-in method that a cell names; None for the default, and for the user's own plan."""
    return cell.get("method") if cell.get("plan") is None else None


def _is_for_other_methods(
    name: str, values: Sequence[object], method: object, methods: Sequence[object]
) -> bool:
    """Whether this method has no use for the setting, and another of the sweep's methods has."""

    def takes_all(method: object) -> bool:
        return all(method_takes(method, name, value) for value in values)

    return not takes_all(method) and any(map(takes_all, methods))


def _check_names(varied: set[str], shared: Settings) -> None:
    for name in varied | shared.keys():
        if name in _NO_SETTINGS:
            raise RpbError(f"{name} is no setting of a sweep's runs; shards divide its work")
        if name in shared and name in varied:
            raise RpbError(f"{name} is varied, and also given one value: leave one of them out")
