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
from rpb_jax.data.options import split_items
from rpb_jax.data.parsing import parse_columns, parse_labels
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import CellRules, Parsing, RawTable, Table

# Row numbers that pandas and R save. In a file sorted by label they would give the label away.
_UNNAMED_KEY = re.compile(r"|unnamed: \d+|index level \d+")
_R_ROW_NAMES = "rownames"
_MISSING_SUBGROUP = "(missing)"
# An unnamed column is left out silently if it is empty in this many rows.
_ROWS_CHECKED_FOR_CONTENT = 1000


@dataclasses.dataclass(frozen=True)
class Parts:
    """Examples by the roles of their columns. With all defaults, it stands for no examples.

    Attributes:
      x: The inputs, in any form that a user may give. They may not be checked yet.
      y: The labels, likewise.
      groups: Each row's group, if rows share any.
      subgroups: By the name of its column, each row's subgroup.
      doubts: What speaks against these examples.
      n_unlabelled: How many rows were left out for lack of a label.
    """

    x: Any = None
    y: Any = None
    groups: Coded | None = None
    subgroups: dict[str, Coded] = dataclasses.field(default_factory=dict)
    doubts: tuple[Doubt, ...] = ()
    n_unlabelled: int = 0


def split_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[Parts, Parts]:
    """Makes the training examples of x and y, and the test examples of any x_test and y_test."""
    train = Parts(arrays["x"], arrays["y"])
    test = Parts(arrays.get("x_test"), arrays.get("y_test"))
    return train, test


def split_by_roles(raw: RawTable) -> Parts:
    """Parses a table of examples into inputs, labels, groups and subgroups, as its options say."""
    label_key = _find_column_key(raw, "label_column")
    group_key = _find_column_key(raw, "group_column")
    if label_key is not None and label_key == group_key:
        raise RpbError("--group_column is the label column: name the patient's or customer's.")
    if label_key is not None:
        raw = unlabelled.leave_out_unlabelled(raw, label_key)
    subgroup_keys = _find_column_keys(raw, "subgroup_columns")
    ignored_keys = _find_column_keys(raw, "ignore_columns")
    _find_column_keys(raw, "categorical_columns")  # Only to refuse an absent one.

    x = parse_inputs(raw)
    for key in _find_column_keys(raw, "text_columns"):
        if key not in x.columns:
            raise RpbError(f"--text_columns names {quote(key)}, which is no input: leave it out.")
    if not x.columns:
        raise RpbError(f"{raw.source} has no column of inputs: add one, or check --delimiter.")
    _warn_of_unused_columns(raw, {*x.columns, *ignored_keys, label_key, group_key, _R_ROW_NAMES})

    y = None
    if label_key is not None:
        coded = parse_labels(raw, label_key)
        y = labels.make_label_array(coded.values)[coded.codes]
    groups = None if group_key is None else parse_groups(raw, group_key)
    subgroups = {raw.get_cells(key).name: parse_subgroups(raw, key) for key in subgroup_keys}
    return Parts(x, y, groups, subgroups)


def parse_inputs(
    table: RawTable | Table, rules: CellRules = CellRules.CURRENT, wanted: Collection[str] = ()
) -> Table:
    """Parses every column that may be an input, in the order of their keys.

    Left out are the labels, the groups, ignored and unnamed columns, and a saved frame's index
    unless it is declared categorical. R's row names are an input only if they are one already, are
    `wanted`, or have a declared kind. The options may name columns that are absent.
    """
    raw = table.raw if isinstance(table, Table) else table
    options = raw.options
    parsing = Parsing.from_options(options, rules)

    excluded = {make_column_key(name) for name in split_items(options.ignore_columns)}
    for name in (options.label_column, options.group_column):
        if name:
            excluded.add(make_column_key(name))
    if rules > CellRules.BY_VALUE:
        excluded |= raw.index_keys - parsing.categorical
    inputs_so_far = table.columns if isinstance(table, Table) else ()
    if _R_ROW_NAMES not in {*inputs_so_far, *wanted, *parsing.categorical, *parsing.free_text}:
        excluded.add(_R_ROW_NAMES)

    keys = [key for key in sorted(raw.by_key.keys() - excluded) if not _UNNAMED_KEY.fullmatch(key)]
    return parse_columns(table, keys, parsing)


def parse_groups(raw: RawTable, key: str) -> Coded:
    """Parses each row's group. A missing one is refused: such a row might belong to any of them."""
    # Not by `make_class_key`: one patient under two spellings would count as two independent ones.
    return parse_labels(raw, key).merge_by(labels.make_label_key)


def parse_subgroups(raw: RawTable, key: str) -> Coded:
    """Parses each row's subgroup as a text. They are sorted by value, and "(missing)" is last."""
    values, codes = parse_labels(raw, key, may_be_missing=True).merge_by(labels.make_class_key)
    positions = range(len(values))
    present = sorted((i for i in positions if values[i] is not None), key=lambda i: values[i])
    missing = [i for i in positions if values[i] is None]
    texts = [str(values[i]) for i in present] + [_MISSING_SUBGROUP for _ in missing]
    new_codes = np.argsort(present + missing)
    return Coded(tuple(texts), new_codes[codes]).merge_by(str)


def _find_column_key(raw: RawTable, option: str) -> str | None:
    """Returns the key of the column that an option names, if it is given. It must be there."""
    name = getattr(raw.options, option)
    return raw.find_key(name, option) if name else None


def _find_column_keys(raw: RawTable, option: str) -> list[str]:
    """Returns the keys of the columns that an option lists. They must be there."""
    return [raw.find_key(name, option) for name in split_items(getattr(raw.options, option))]


def _warn_of_unused_columns(raw: RawTable, accounted_for: Collection[str | None]) -> None:
    """Warns of the columns whose keys are not accounted for: a frame's index, and unnamed ones."""
    for position, name in enumerate(raw.names):
        key = make_column_key(name)
        if key in accounted_for:
            continue
        if not _UNNAMED_KEY.fullmatch(key):
            warn(
                f"{raw.source}: column {quote(name)} is the index of the saved frame and is left "
                "out. If it is an input, save the frame after reset_index()."
            )
            continue
        first_cells = raw.arrow.column(position)[:_ROWS_CHECKED_FOR_CONTENT].drop_null()
        if any(str(cell).strip() for cell in first_cells.to_pylist()):
            warn(f"{raw.source}: column {position + 1} has no name and is left out.")
