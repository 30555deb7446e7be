"""From what a sweep varies and what its runs share to the settings of each cell of its grid."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.engine import inputs
from rpb_jax.engine.config import is_taken_by_method
from rpb_jax.store.sweeps import format_setting, is_plain_setting

_NOT_SETTINGS_OF_RUNS = (*inputs.PROCESS_OPTIONS, "workdir", "progress", "seeds", "data")


class SweepCell(NamedTuple):
    """One cell of the grid.

    Attributes:
      varied: Its own settings.
      shared: Those of the shared settings that apply to it.
    """

    varied: dict[str, Any]
    shared: dict[str, Any]


def list_sweep_cells(vary: object, shared: Mapping[str, Any]) -> list[SweepCell]:
    """Lists the cells of the grid from `vary`, a dict of lists or a list of dicts.

    Where the method is varied, each cell gets only those `shared` settings that its method takes. A
    setting that none of the methods takes is kept, so that it is refused like any other mistake. So
    is one that a list of dicts gives to a method explicitly.
    """
    variations = _list_variations(vary)
    _check_sweep_names({name for varied in variations for name in varied}, shared)
    methods = [_find_cell_method(varied) for varied in variations]
    cells = []
    for varied, method in zip(variations, methods, strict=True):
        applicable = {
            name: value
            for name, value in shared.items()
            if not _is_for_other_methods(name, [value], method, methods)
        }
        cells.append(SweepCell(varied, applicable))
    return cells


def describe_cells(cells: Sequence[SweepCell]) -> list[dict[str, str]]:
    """Returns each cell's varied settings as texts, without the seed.

    Different objects that read alike, such as two lambdas, get " (2)", " (3)" and so on.
    """
    ids_by_text: dict[tuple[str, str], list[int]] = {}

    def describe(name: str, value: object) -> str:
        """Returns a value's text, with a number if an earlier object had the same text."""
        text = format_setting(value)
        if is_plain_setting(value):
            return text
        seen = ids_by_text.setdefault((name, text), [])
        if id(value) not in seen:
            seen.append(id(value))
        number = seen.index(id(value)) + 1
        return text if number == 1 else f"{text} ({number})"

    return [
        {name: describe(name, value) for name, value in cell.varied.items() if name != "seed"}
        for cell in cells
    ]


def _list_variations(vary: object) -> list[dict[str, Any]]:
    """Lists each cell's own settings, from either form of `vary`."""
    if isinstance(vary, Mapping):
        return _combine_varied_values(vary)
    if isinstance(vary, list | tuple) and vary and all(isinstance(each, Mapping) for each in vary):
        return [dict(each) for each in vary]
    raise RpbError(f"vary must be a dict of lists or a list of dicts, not {vary!r}")


def _combine_varied_values(vary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Lists all combinations of the values.

    A method that has no use for a setting gets one cell without it, and not one for each value.
    """
    for name, values in vary.items():
        is_list = hasattr(values, "__len__") and not isinstance(values, str)
        if not is_list or not len(values):
            raise RpbError(f"vary needs a list of values for {name}, not {values!r}")
    lists = {name: list(values) for name, values in vary.items()}
    methods = lists.get("method", [])
    cells = []
    index_ranges = [range(len(values)) for values in lists.values()]
    for indices in itertools.product(*index_ranges):
        index_of = dict(zip(lists, indices, strict=True))
        cell = {name: lists[name][index] for name, index in index_of.items()}
        method = _find_cell_method(cell)
        unused = [
            name for name in cell if _is_for_other_methods(name, lists[name], method, methods)
        ]
        is_first_of_equals = all(index_of[name] == 0 for name in unused)
        if is_first_of_equals:
            cells.append({name: value for name, value in cell.items() if name not in unused})
    return cells


def _find_cell_method(cell: Mapping[str, Any]) -> object:
    """Returns the built-in method that a cell names; None for the default or the user's plan."""
    return cell.get("method") if cell.get("plan") is None else None


def _is_for_other_methods(
    name: str, values: Sequence[object], method: object, methods: Sequence[object]
) -> bool:
    """Whether this method has no use for the setting, and another of the sweep's methods has."""

    def takes_all(method: object) -> bool:
        return all(is_taken_by_method(method, name, value) for value in values)

    return not takes_all(method) and any(map(takes_all, methods))


def _check_sweep_names(varied: set[str], shared: Mapping[str, Any]) -> None:
    """Refuses a name that is no setting of a run, or that is both varied and shared."""
    for name in varied | shared.keys():
        if name in _NOT_SETTINGS_OF_RUNS:
            raise RpbError(f"{name} is no setting of a sweep's runs; shards divide its work")
        if name in shared and name in varied:
            raise RpbError(f"{name} is varied, and also given one value: leave one of them out")
