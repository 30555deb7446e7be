"""Raw examples in their source's order, checked but not yet shuffled or encoded."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import doubts, roles, unlabelled
from rpb_jax.data.inputs import Inputs, Several, are_several, as_inputs, check_finite, notes_of
from rpb_jax.data.labels import Coded, Label, MissingLabelsError, as_labels
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import CELL_OPTIONS, ReadOptions
from rpb_jax.data.parsing import labels_by_value
from rpb_jax.data.pictures import Pictures, as_pictures
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import CellRules, Table


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Raw examples, as `load` and `from_arrays` return them.

    Attributes:
      name: The data set's name, the file's name without its folder, or "arrays".
      x: The inputs, one example a row: an array, a memory map, or an opaque table or pictures.
      y: The user's own labels.
      x_test: Test inputs, or None.
      y_test: Test labels, or None.
      classes: The classes, if the data set defines them.
      pixel_moments: The published mean and standard deviation of pixels scaled to [0, 1], if any.
      groups: The group of each row, if several rows come from one patient, customer or the like.
      groups_test: The group of each test row, or None.
      group_column: What the groups are called, or None.
      subgroups: For each subgroup column, the value of each row.
      read_options: The `ReadOptions` that it was read with.
      doubts: What was ambiguous about its source.
      n_unlabelled: How many rows of arrays were left out for want of a label.
    """

    name: str
    x: Inputs
    y: np.ndarray
    x_test: Inputs | None = None
    y_test: np.ndarray | None = None
    classes: tuple[Label, ...] | None = None
    pixel_moments: tuple[float, float] | None = None
    groups: Coded | None = None
    groups_test: Coded | None = None
    group_column: str | None = None
    subgroups: Mapping[str, Coded] = dataclasses.field(default_factory=dict)
    read_options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The names of a polars frame's columns, in its order.
    _frame_columns: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    n_unlabelled: int = 0
    # What `inspection.inspect` found: a sweep prepares its data many times.
    _inspections: dict[tuple, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        n_test = 0 if self.y_test is None else len(self.y_test)
        return f"<Dataset {self.name!r}: {len(self.y)} examples, {n_test} test examples>"

    @classmethod
    def of(
        cls, name: str, train: roles.Parts, test: roles.Parts, options: ReadOptions, *, prefix: str
    ) -> "Dataset":
        """A checked data set. `prefix` starts each message, to say where the arrays came from."""
        if (test.x is None) != (test.y is None):
            raise RpbError(f"{prefix}x_test and y_test belong together: give both or neither.")
        train = _check(train, prefix, "")
        if test.x is not None:
            test = _check(test, prefix, "_test")
        return cls(
            name,
            train.x,
            train.y,
            test.x,
            test.y,
            groups=train.groups,
            groups_test=test.groups,
            group_column=options.group_column or None,
            subgroups=train.subgroups,
            read_options=options.given(),
            doubts=(*train.doubts, *test.doubts),
            n_unlabelled=train.n_unlabelled,
        )


def from_arrays(
    x: Any,
    y: Any,
    x_test: Any = None,
    y_test: Any = None,
    *,
    groups: Any = None,
    subgroups: Any = None,
    groups_test: Any = None,
    **options: Any,
) -> Dataset:
    """Makes a data set of examples that are in memory or memory-mapped, without copying arrays.

    Args:
      x: One example a row: an array, sparse matrix or nested list of numbers, a table (a pandas
        or polars frame, a pyarrow table or a dict of columns), or a list of texts, of Pillow
        images or of paths of pictures. NaN and None are missing. For a model with several inputs, a
        tuple or dict of arrays.
      y: A number or string for each row; None if `label_column` names them.
      x_test: Test inputs, like `x`.
      y_test: Their labels.
      groups: A number or string for each row. Rows that share one, such as a patient's visits,
        are not independent, and are split and counted together.
      subgroups: A value for each row, or a dict or frame of such columns, for claims of their own.
      groups_test: The groups of the test rows.
      **options: For a table, the fields of `ReadOptions` about its columns and cells, such as
        `ignore_columns`, `categorical_columns`, `group_column` and `subgroup_columns`. For any
        data, `copies` and `assume`.
    """
    given = {"groups": groups, "subgroups": subgroups, "groups_test": groups_test}
    dataset = of_arrays(x, y, x_test, y_test, **given, **options)
    # Classes may yet be declared.
    doubts.refuse(dataset.doubts, dataset.read_options, has_classes=True)
    return dataset


def of_arrays(x: Any, y: Any, x_test: Any = None, y_test: Any = None, **options: Any) -> Dataset:
    """`from_arrays`, which leaves its doubts to the inspection."""
    groups, subgroups, groups_test = (
        options.pop(name, None) for name in ("groups", "subgroups", "groups_test")
    )
    settings = ReadOptions.parse(options)
    unpaired = (
        *frames.other_indexes(x=x, y=y, groups=groups, subgroups=subgroups),
        *frames.other_indexes(x_test=x_test, y_test=y_test, groups_test=groups_test),
    )
    if y is not None and are_several(x, y):
        x, x_test = Several.of(x, "x"), None if x_test is None else Several.of(x_test, "x_test")
    usable = CELL_OPTIONS if frames.is_frame(x) else ("image_size",) if as_pictures(x) else ()
    for name in sorted(settings.given().keys() - {*usable, *doubts.OPTIONS}):
        kind = "a table in memory" if frames.is_frame(x) else "an array or list"
        raise RpbError(f"{name} has no meaning for {kind}: leave it out.")
    if groups_test is not None and (groups is None or x_test is None):
        raise RpbError("groups_test belongs with groups and x_test: give them too.")
    train = _parts(x, y, settings, "x")
    test = roles.Parts(y=y_test) if x_test is None else _parts(x_test, y_test, settings, "x_test")
    train = _with_groups(train, groups, subgroups)
    if groups_test is not None:
        test = _with_groups(
            dataclasses.replace(test, groups=None), groups_test, None, "groups_test"
        )
    group_column = settings.group_column or None
    if groups is not None:
        group_column = frames.name_of(groups, "groups")
    dataset = Dataset.of("arrays", train, test, settings, prefix="")
    return dataclasses.replace(
        dataset,
        group_column=group_column,
        doubts=(*dataset.doubts, *unpaired),
        _frame_columns=tuple(x.columns) if frames.is_polars(x) else (),
    )


def _parts(x: Any, y: Any, options: ReadOptions, where: str) -> roles.Parts:
    if not frames.is_frame(x):
        return roles.Parts(as_inputs(x, where), y)
    parts = roles.split(frames.read(x, where, options))
    if y is not None and parts.y is not None:
        raise RpbError("y and label_column both name the labels: pass None for y.")
    return parts if y is None else dataclasses.replace(parts, y=y)


def _with_groups(
    parts: roles.Parts, groups: Any, subgroups: Any, name: str = "groups"
) -> roles.Parts:
    """The parts with these arrays, which have entries for a frame's unlabelled rows too."""
    dropped = notes_of(parts.x).left_out[unlabelled.REASON]
    n = len(parts.x) + dropped

    def kept(column: Coded) -> Coded:
        return column.at(parts.x.raw.row_numbers) if dropped else column

    given = with_given_columns(roles.Parts(groups=parts.groups), n, groups, subgroups, name)
    added = {column: kept(values) for column, values in given["subgroups"].items()}
    coded = kept(given["groups"]) if "groups" in given else parts.groups
    return dataclasses.replace(parts, groups=coded, subgroups=parts.subgroups | added)


def with_given_columns(
    own: Any, n: int, groups: Any, subgroups: Any, argument: str = "groups"
) -> dict[str, Any]:
    """The fields for groups and subgroups, once these arrays have joined a table's `own`."""
    fields: dict[str, Any] = {"subgroups": dict(own.subgroups)}
    if groups is not None:
        if own.groups is not None:
            raise RpbError("groups and group_column both name the groups: give one of them.")
        name = frames.name_of(groups, "groups")
        fields |= {"groups": given_groups(groups, n, argument), "group_column": name}
    for name, values in frames.named({} if subgroups is None else subgroups, "subgroup").items():
        raw = frames.one_column(values, name, n)
        fields["subgroups"][name] = roles.subgroups_in(raw, column_key(name))
    return fields


def given_groups(groups: Any, n: int, name: str) -> Coded:
    return roles.groups_in(frames.one_column(groups, name, n), column_key(name))


def read_by(rules: CellRules, dataset: Dataset, *, regression: bool = False) -> Dataset:
    """The data set as an encoder with these rules sees it."""

    def pair(x: Any, y: Any) -> tuple[Any, Any]:
        if isinstance(x, Table) and x.parsing.rules != rules:
            x = roles.inputs_of(x, rules)
        is_by_value = y is not None and (regression or rules is CellRules.BY_VALUE)
        return x, labels_by_value(x, y) if is_by_value else y

    x, y = pair(dataset.x, dataset.y)
    x_test, y_test = pair(dataset.x_test, dataset.y_test)
    return dataclasses.replace(dataset, x=x, y=y, x_test=x_test, y_test=y_test)


def with_inputs(dataset: Dataset, keys: Collection[str]) -> Dataset:
    """The data set in which these columns are inputs too, as they were for a stored run."""

    def widen(x: Any) -> Any:
        return roles.inputs_of(x, x.parsing.rules, wanted=keys) if isinstance(x, Table) else x

    if not isinstance(dataset.x, Table) or dataset.x.columns.keys() >= set(keys):
        return dataset
    return dataclasses.replace(dataset, x=widen(dataset.x), x_test=widen(dataset.x_test))


def _check(parts: roles.Parts, prefix: str, suffix: str) -> roles.Parts:
    """The parts with checked inputs and labels, and with the doubts about them."""
    inputs = as_inputs(parts.x, f"{prefix}x{suffix}")
    parts = dataclasses.replace(parts, x=inputs, doubts=tuple(notes_of(inputs).doubts))
    where = f"{prefix}y{suffix}"
    try:
        labels = as_labels(parts.y, where)
    except MissingLabelsError as error:
        if len(error.is_missing) != len(inputs) or error.is_missing.all():
            raise
        parts = _without_unlabelled(parts, error.is_missing, where)
        inputs = parts.x
        labels = as_labels(parts.y, where)
    if len(inputs) != len(labels):
        raise RpbError(
            f"{prefix}x{suffix} has {len(inputs):,} rows but y{suffix} has {len(labels):,}: give "
            "one label for each example."
        )
    if isinstance(inputs, Table):
        for column in inputs.columns.values():
            if not column.declared_categorical:
                column.check_finite()
    elif isinstance(inputs, np.ndarray):
        check_finite(inputs, f"{prefix}x{suffix}", allow_missing=True)
    return dataclasses.replace(parts, y=labels)


def _without_unlabelled(parts: roles.Parts, is_missing: np.ndarray, where: str) -> roles.Parts:
    rows = np.flatnonzero(~is_missing)
    count = len(is_missing) - len(rows)
    first = f"{where}[{is_missing.argmax()}]: the label is missing or infinite"
    y = np.array(parts.y, object) if isinstance(parts.y, list | tuple) else np.asarray(parts.y)
    return roles.Parts(
        _inputs_at(parts.x, rows),
        y[rows].tolist() if y.dtype == object else y[rows],
        parts.groups and parts.groups.at(rows),
        {name: column.at(rows) for name, column in parts.subgroups.items()},
        (*parts.doubts, unlabelled.doubt_about(first, count, len(is_missing))),
        count,
    )


def _inputs_at(x: Inputs, rows: np.ndarray) -> Inputs:
    if isinstance(x, Table):
        return roles.inputs_of(x.raw.at(rows))
    if isinstance(x, Several):
        return Several(tuple(array[rows] for array in x.arrays), x.names)
    if isinstance(x, Pictures):
        sources = x.sources
        kept = tuple(sources[row] for row in rows) if isinstance(sources, tuple) else sources[rows]
        return Pictures(kept, x.notes)
    return x[rows]
