"""Which of a table's columns are inputs, labels, groups and subgroups."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import frames, labels
from rpb_jax.data.cells import CellRules
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import quote, warn
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.spelling import clean_text, column_key
from rpb_jax.data.table import RawTable, Table

# Row numbers that pandas and R save. In a file sorted by label they would give the label away.
_UNNAMED = re.compile(r"|unnamed: \d+|index level \d+")
_GAP = "(missing)"


@dataclasses.dataclass(frozen=True)
class Parts:
    """Examples by the roles of their columns. Inputs and labels are not yet checked."""

    x: Any = None
    y: Any = None
    groups: Coded | None = None
    subgroups: dict[str, Coded] = dataclasses.field(default_factory=dict)


def inputs_of(raw: RawTable, options: ReadOptions, rules: CellRules = CellRules.CURRENT) -> Table:
    """Every column that may be an input. The options may name columns that are absent."""
    single = filter(None, (options.label_column, options.group_column))
    excluded = set(map(column_key, (*single, *items_of(options.ignore_columns))))
    categorical = set(map(column_key, items_of(options.categorical_columns)))
    keys = tuple(
        key
        for key, (cells, *_) in sorted(raw.by_key.items())
        if key not in excluded
        and not _UNNAMED.fullmatch(key)
        and not (cells.is_index and key not in categorical and rules > CellRules.BY_VALUE)
    )
    return Table(raw, options, keys, rules)


def split(raw: RawTable, options: ReadOptions) -> Parts:
    """The parts of a table of examples. Every column that an option names must be there."""

    def keys(flag: str) -> list[str]:
        option = getattr(options, flag)
        names = items_of(option) if flag.endswith("columns") else filter(None, [option])
        return [raw.key_of(name, flag) for name in names]

    label, group, subgroups = keys("label_column"), keys("group_column"), keys("subgroup_columns")
    if label and label == group:
        raise RpbError("--group_column is the label column: name the patient's or customer's.")
    keys("categorical_columns")
    x = inputs_of(raw, options)
    if unused := [key for key in keys("text_columns") if key not in x.keys]:
        raise RpbError(f"--text_columns names {quote(unused[0])}, which is no input: leave it out.")
    if not x.keys:
        raise RpbError(f"{raw.source} has no column of inputs: add one, or check --delimiter.")
    _warn_of_left_out(raw, {*x.keys, *label, *group, *keys("ignore_columns")})
    return Parts(
        x,
        _label_vector(raw.read_labels(label[0], options)) if label else None,
        groups_in(raw, group[0], options) if group else None,
        {raw.reader(key).cells.name: subgroups_in(raw, key, options) for key in subgroups},
    )


def _label_vector(column: Coded) -> np.ndarray:
    return labels.label_array(column.values)[column.codes]


def groups_in(raw: RawTable, key: str, options: ReadOptions) -> Coded:
    """Each row's group. A gap is refused: such a row might belong to any of them."""
    # Not by `class_key`: one patient under two spellings would count as two independent ones.
    return raw.read_labels(key, options).merged(labels.label_key)


def subgroups_in(raw: RawTable, key: str, options: ReadOptions) -> Coded:
    return as_subgroups(raw.read_labels(key, options, gaps_allowed=True))


def as_subgroups(column: Coded) -> Coded:
    """Each row's subgroup, as a text. Gaps are a subgroup of their own, which comes last."""
    values, codes = column.merged(labels.class_key)
    order = sorted(range(len(values)), key=lambda i: (values[i] is None, values[i] or 0))
    texts = tuple(_GAP if values[i] is None else str(values[i]) for i in order)
    return Coded(texts, np.argsort(order)[codes]).merged(str)


def given_labels(values: Any, name: str, where: str, *, gaps_allowed: bool = False) -> Coded:
    """A vector in memory, read as a table's column of labels, groups or subgroups would be."""
    raw = frames.read({name: values}, where)
    return raw.read_labels(column_key(name), ReadOptions(), gaps_allowed=gaps_allowed)


def _warn_of_left_out(raw: RawTable, accounted_for: set[str]) -> None:
    for number, cells in enumerate(raw.cells, 1):
        key = column_key(cells.name)
        if key in accounted_for:
            continue
        if not _UNNAMED.fullmatch(key):
            warn(
                f"{raw.source}: column {quote(cells.name)} is the index of the saved frame and is "
                "left out. If it is an input, save the frame after reset_index()."
            )
        elif cells.values is None or cells.values.null_count < len(cells.values):
            warn(f"{raw.source}: column {number} has no name and is left out.")


def labels_by_value(x: object, y: np.ndarray) -> np.ndarray:
    """Labels without their spelling, which is also how a regression wants them: 1E2 is 100."""
    if y.dtype.kind != "U":
        return y
    distinct, which = np.unique(y, return_inverse=True)
    texts = [clean_text(text) for text in distinct.tolist()]
    if not isinstance(x, Table) or x.options.label_column is None:
        return np.array(texts)[which]
    if x.rules > CellRules.BY_VALUE:  # Refuses a decimal mark in doubt, as among inputs.
        x.raw.read_inputs((*x.keys, column_key(x.options.label_column)), x.options, x.rules)
    numbers = x.raw.read_numerals(texts, x.options)
    return labels.label_array(list(map(_by_value, texts, numbers)))[which]


def _by_value(text: str, number: float) -> labels.Label:
    # As digits, a long integer stays exact and a code keeps its leading zeros.
    if not math.isfinite(number) or text.lstrip("+-").isdigit():
        return labels.label_from_text(text)
    return int(number) if number.is_integer() else number
