"""Which of a table's columns are inputs, labels, groups and subgroups."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import labels, unlabelled
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, quote, warn
from rpb_jax.data.options import items_of
from rpb_jax.data.parsing import parse, parse_labels
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import CellRules, Parsing, RawTable, Table

# Row numbers that pandas and R save. In a file sorted by label they would give the label away.
_UNNAMED = re.compile(r"|unnamed: \d+|index level \d+")
_ROW_NAMES = "rownames"
_MISSING_SUBGROUP = "(missing)"


@dataclasses.dataclass(frozen=True)
class Parts:
    """Examples by the roles of their columns. Inputs and labels may not be checked yet."""

    x: Any = None
    y: Any = None
    groups: Coded | None = None
    subgroups: dict[str, Coded] = dataclasses.field(default_factory=dict)
    doubts: tuple[Doubt, ...] = ()
    n_unlabelled: int = 0

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> tuple["Parts", "Parts"]:
        """Those of training and of the test set, from x, y and perhaps x_test and y_test."""
        return cls(arrays["x"], arrays["y"]), cls(arrays.get("x_test"), arrays.get("y_test"))


def inputs_of(
    table: RawTable | Table, rules: CellRules = CellRules.CURRENT, wanted: Collection[str] = ()
) -> Table:
    """Every column that may be an input. The options may name columns that are absent.

    R's row names are an input only if they are one already, are `wanted`, or have a declared kind.
    """
    raw = table.raw if isinstance(table, Table) else table
    options, parsing = raw.options, Parsing.of(raw.options, rules)
    others = filter(None, (options.label_column, options.group_column))
    excluded = set(map(column_key, (*others, *items_of(options.ignore_columns))))
    if rules > CellRules.BY_VALUE:
        excluded |= raw.index_keys - parsing.categorical
    present = table.columns if isinstance(table, Table) else ()
    excluded |= {_ROW_NAMES} - {*present, *wanted, *parsing.categorical, *parsing.free_text}
    keys = (key for key in sorted(raw.by_key.keys() - excluded) if not _UNNAMED.fullmatch(key))
    return parse(table, keys, parsing)


def keys_for(raw: RawTable, flag: str) -> list[str]:
    """The keys of the columns that one of the table's options names. They must be there."""
    option = getattr(raw.options, flag)
    names = items_of(option) if flag.endswith("columns") else filter(None, [option])
    return [raw.key_of(name, flag) for name in names]


def split(raw: RawTable) -> Parts:
    """The parts of a table of examples."""
    label, group = keys_for(raw, "label_column"), keys_for(raw, "group_column")
    if label and label == group:
        raise RpbError("--group_column is the label column: name the patient's or customer's.")
    if label:
        raw = unlabelled.leave_out(raw, label[0])
    subgroups, ignored = keys_for(raw, "subgroup_columns"), keys_for(raw, "ignore_columns")
    keys_for(raw, "categorical_columns")
    x = inputs_of(raw)
    if unused := [key for key in keys_for(raw, "text_columns") if key not in x.columns]:
        raise RpbError(f"--text_columns names {quote(unused[0])}, which is no input: leave it out.")
    if not x.columns:
        raise RpbError(f"{raw.source} has no column of inputs: add one, or check --delimiter.")
    _warn_of_left_out(raw, {*x.columns, *label, *group, *ignored, _ROW_NAMES})
    y = parse_labels(raw, label[0]) if label else None
    return Parts(
        x,
        y and labels.label_array(y.values)[y.codes],
        groups_in(raw, group[0]) if group else None,
        {raw.cells(key).name: subgroups_in(raw, key) for key in subgroups},
    )


def groups_in(raw: RawTable, key: str) -> Coded:
    """Each row's group. A missing one is refused: such a row might belong to any of them."""
    # Not by `class_key`: one patient under two spellings would count as two independent ones.
    return parse_labels(raw, key).merged(labels.label_key)


def subgroups_in(raw: RawTable, key: str) -> Coded:
    """Each row's subgroup, as a text. Missing values are one of their own, which comes last."""
    values, codes = parse_labels(raw, key, may_be_missing=True).merged(labels.class_key)
    order = sorted(range(len(values)), key=lambda i: (values[i] is None, values[i] or 0))
    texts = tuple(_MISSING_SUBGROUP if values[i] is None else str(values[i]) for i in order)
    return Coded(texts, np.argsort(order)[codes]).merged(str)


def _warn_of_left_out(raw: RawTable, accounted_for: set[str]) -> None:
    for place, name in enumerate(raw.names):
        if (key := column_key(name)) in accounted_for:
            continue
        if not _UNNAMED.fullmatch(key):
            warn(
                f"{raw.source}: column {quote(name)} is the index of the saved frame and is left "
                "out. If it is an input, save the frame after reset_index()."
            )
        elif any(str(cell).strip() for cell in raw.arrow[place][:1000].drop_null().to_pylist()):
            warn(f"{raw.source}: column {place + 1} has no name and is left out.")
