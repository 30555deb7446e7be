"""Raw examples in their source's order, checked but not yet shuffled or encoded."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Protocol, Unpack

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base.errors import RpbError
from rpb_jax.data import doubts, roles, unlabelled
from rpb_jax.data.inputs import (
    GivenInputs,
    Inputs,
    SeveralInputs,
    are_several,
    as_inputs,
    check_finite_entries,
    get_reader_notes,
)
from rpb_jax.data.labels import Coded, Label, MissingLabelsError, as_labels
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import CELL_OPTIONS, ReadOptions
from rpb_jax.data.parsing import read_labels_by_value
from rpb_jax.data.pictures import Pictures, as_pictures
from rpb_jax.data.read_keywords import DataKeywords, ReadKeywords
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import make_column_key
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
      doubts: Reasons to refuse its source as ambiguous, unless a declaration settles them.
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
    # What `inspection.inspect_dataset` found: a sweep prepares its data many times.
    _inspections: dict[tuple, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        n_test = 0 if self.y_test is None else len(self.y_test)
        return f"<Dataset {self.name!r}: {len(self.y)} examples, {n_test} test examples>"

    @property
    def unit_noun(self) -> str:
        """What messages call its independent units: "examples" or "groups"."""
        return "examples" if self.groups is None else "groups"

    @property
    def lacks_test_groups(self) -> bool:
        """Whether the rows form groups, but none are known for a test set."""
        return self.groups is not None and self.groups_test is None

    @classmethod
    def of(
        cls, name: str, train: roles.Parts, test: roles.Parts, options: ReadOptions, *, prefix: str
    ) -> "Dataset":
        """Checks the inputs and labels that a reader found, and makes a data set of them.

        Args:
          name: The data set's name.
          train: The training examples.
          test: The test examples, or empty parts.
          options: Those that they were read with.
          prefix: Starts each message, to say where the arrays came from.
        """
        if (test.x is None) != (test.y is None):
            raise RpbError(f"{prefix}x_test and y_test belong together: give both or neither.")
        train = _validate_parts(train, prefix, suffix="")
        if test.x is not None:
            test = _validate_parts(test, prefix, suffix="_test")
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
    x: GivenInputs,
    y: ArrayLike | None,
    x_test: GivenInputs = None,
    y_test: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    subgroups: ArrayLike | Mapping[str, ArrayLike] | None = None,
    groups_test: ArrayLike | None = None,
    **options: Unpack[ReadKeywords],
) -> Dataset:
    """Makes a data set of examples that are in memory or memory-mapped, without copying arrays.

    Args:
      x: One example a row: an array, sparse matrix or nested list of numbers, a table (a pandas
        or polars frame, a pyarrow table or a dict of columns), or a list of texts, of Pillow
        images or of paths of pictures. NaN and None are missing. For a model with several inputs, a
        tuple or dict of arrays. Your own model or feature map gets a polars frame of numbers as
        one array, in its columns' order.
      y: A number or string for each row; None if `label_column` names them.
      x_test: Test inputs, like `x`.
      y_test: Their labels.
      groups: A number or string for each row. Rows that share one, such as a patient's visits,
        are not independent, and are split and counted together.
      subgroups: A value for each row, or a dict or frame of such columns, for claims of their own.
      groups_test: The groups of the test rows. If `groups` are given without these, the test error
        is shown, but no bound or alarm rests on it.
      **options: For a table, the fields of `ReadOptions` about its columns and cells, such as
        `ignore_columns`, `categorical_columns`, `group_column` and `subgroup_columns`. For any
        data, `copies` and `assume`.

    Raises:
      RpbError: Also if rows have no label, or if the pandas indexes of the arguments disagree. Rows
        are always paired by position. `assume="missing_at_random"` leaves the unlabelled rows out,
        and `assume="same_order"` accepts the indexes.
    """
    dataset = make_dataset_from_arrays(
        x, y, x_test, y_test, groups=groups, subgroups=subgroups, groups_test=groups_test, **options
    )
    # Classes may yet be declared.
    doubts.refuse_open_doubts(dataset.doubts, dataset.read_options, has_classes=True)
    return dataset


def make_dataset_from_arrays(
    x: GivenInputs,
    y: ArrayLike | None,
    x_test: GivenInputs = None,
    y_test: ArrayLike | None = None,
    **options: Unpack[DataKeywords],
) -> Dataset:
    """Makes a data set as `from_arrays` does, but does not refuse ambiguous data yet.

    The reasons to do so are kept in its `doubts`, so that one later error can list them together
    with those that the inspection finds.
    """
    groups = options.pop("groups", None)
    subgroups = options.pop("subgroups", None)
    groups_test = options.pop("groups_test", None)
    read_options = ReadOptions.parse(options)
    index_doubts = (
        *frames.doubt_differing_indexes(x=x, y=y, groups=groups, subgroups=subgroups),
        *frames.doubt_differing_indexes(x_test=x_test, y_test=y_test, groups_test=groups_test),
    )
    if y is not None and are_several(x, y):
        x = SeveralInputs.of(x, "x")
        if x_test is not None:
            x_test = SeveralInputs.of(x_test, "x_test")
    _check_options_apply(x, read_options)
    if groups_test is not None and (groups is None or x_test is None):
        raise RpbError("groups_test belongs with groups and x_test: give them too.")

    train = _split_into_parts(x, y, read_options, "x")
    if x_test is None:
        test = roles.Parts(y=y_test)
    else:
        test = _split_into_parts(x_test, y_test, read_options, "x_test")
    train = _add_group_arrays(train, groups, subgroups, "groups")
    if groups_test is not None:
        test = dataclasses.replace(test, groups=None)
        test = _add_group_arrays(test, groups_test, subgroups=None, argument="groups_test")

    dataset = Dataset.of("arrays", train, test, read_options, prefix="")
    return dataclasses.replace(
        dataset,
        group_column=dataset.group_column
        if groups is None
        else frames.get_series_name(groups, "groups"),
        doubts=(*dataset.doubts, *index_doubts),
        _frame_columns=tuple(x.columns) if frames.is_polars(x) else (),
    )


def _check_options_apply(x: GivenInputs, options: ReadOptions) -> None:
    """Refuses an option that has no meaning for inputs of this kind in memory."""
    usable = set(doubts.DECLARATION_OPTIONS)
    if frames.is_frame(x):
        usable.update(CELL_OPTIONS)
    elif as_pictures(x):
        usable.add("image_size")
    unusable = options.given().keys() - usable
    if unusable:
        kind = "a table in memory" if frames.is_frame(x) else "an array or list"
        raise RpbError(f"{min(unusable)} has no meaning for {kind}: leave it out.")


def _split_into_parts(
    x: GivenInputs, y: ArrayLike | None, options: ReadOptions, where: str
) -> roles.Parts:
    """Reads the user's inputs. Those in a table may bring their labels and groups as columns."""
    if not frames.is_frame(x):
        return roles.Parts(as_inputs(x, where), y)
    parts = roles.split_by_roles(frames.read_frame(x, where, options))
    if y is None:
        return parts
    if parts.y is not None:
        raise RpbError("y and label_column both name the labels: pass None for y.")
    return dataclasses.replace(parts, y=y)


def _add_group_arrays(
    parts: roles.Parts, groups: object, subgroups: object, argument: str
) -> roles.Parts:
    """Adds the groups and subgroups that the user gave beside the inputs; each may be None.

    These arrays also have entries for any unlabelled rows that were left out of a frame. Messages
    call the groups `argument`.
    """
    n_left_out = get_reader_notes(parts.x).left_out[unlabelled.UNLABELLED_REASON]

    def drop_left_out_rows(column: Coded) -> Coded:
        return column.at(parts.x.raw.row_numbers) if n_left_out else column

    n_given = len(parts.x) + n_left_out
    given = join_given_groups(
        roles.Parts(groups=parts.groups), n_given, groups, subgroups, argument
    )
    if groups is not None:
        parts = dataclasses.replace(parts, groups=drop_left_out_rows(given["groups"]))
    added = {name: drop_left_out_rows(column) for name, column in given["subgroups"].items()}
    return dataclasses.replace(parts, subgroups=parts.subgroups | added)


class _HasGroups(Protocol):
    """Examples whose table may have columns of groups and of subgroups."""

    @property
    def groups(self) -> Coded | None: ...

    @property
    def subgroups(self) -> Mapping[str, Coded]: ...


def join_given_groups(
    own: _HasGroups, n: int, groups: object, subgroups: object, argument: str = "groups"
) -> dict[str, Any]:
    """Joins the groups and subgroups that the user gave as arrays with those of a table.

    Args:
      own: What the table's own columns gave. If it has groups, `groups` must be None.
      n: How many rows the arrays must have.
      groups: A number or string for each row, or None.
      subgroups: A value for each row, a dict or frame of such columns, or None.
      argument: What messages call `groups`.

    Returns:
      The fields to replace in `own`: "subgroups" and, given `groups`, "groups" and "group_column".
    """
    fields: dict[str, Any] = {}
    if groups is not None:
        if own.groups is not None:
            raise RpbError("groups and group_column both name the groups: give one of them.")
        fields["groups"] = read_given_groups(groups, n, argument)
        fields["group_column"] = frames.get_series_name(groups, "groups")
    fields["subgroups"] = dict(own.subgroups)
    if subgroups is not None:
        for name, values in frames.collect_named_arrays(subgroups, "subgroup").items():
            table = frames.read_as_one_column(values, name, n)
            fields["subgroups"][name] = roles.parse_subgroups(table, make_column_key(name))
    return fields


def read_given_groups(groups: object, n: int, name: str) -> Coded:
    """Reads the user's array of a group for each of n rows. Messages call it `name`."""
    return roles.parse_groups(frames.read_as_one_column(groups, name, n), make_column_key(name))


def parse_by_rules(rules: CellRules, dataset: Dataset, *, regression: bool = False) -> Dataset:
    """Parses a data set's tables again, if an encoder with these rules reads them otherwise.

    Under the oldest rules, and for a regression, labels count by value and not by spelling.
    """
    are_labels_by_value = regression or rules is CellRules.BY_VALUE

    def parse_again(x: Any, y: Any) -> tuple[Any, Any]:
        """Reads inputs and labels under `rules`. An absent test set stays None."""
        if isinstance(x, Table) and x.parsing.rules != rules:
            x = roles.parse_inputs(x, rules)
        if y is not None and are_labels_by_value:
            y = read_labels_by_value(x, y)
        return x, y

    x, y = parse_again(dataset.x, dataset.y)
    x_test, y_test = parse_again(dataset.x_test, dataset.y_test)
    return dataclasses.replace(dataset, x=x, y=y, x_test=x_test, y_test=y_test)


def add_input_columns(dataset: Dataset, keys: Collection[str]) -> Dataset:
    """Makes inputs of the columns with these keys too, as they were for a stored run."""
    x = dataset.x
    if not isinstance(x, Table) or x.columns.keys() >= set(keys):
        return dataset
    x = roles.parse_inputs(x, x.parsing.rules, wanted=keys)
    x_test = dataset.x_test
    if isinstance(x_test, Table):
        x_test = roles.parse_inputs(x_test, x_test.parsing.rules, wanted=keys)
    return dataclasses.replace(dataset, x=x, x_test=x_test)


def _validate_parts(parts: roles.Parts, prefix: str, suffix: str) -> roles.Parts:
    """Returns the parts with checked inputs and labels, and any reasons to refuse them.

    Rows without a label are left out, with a doubt. Messages call the inputs `{prefix}x{suffix}`.
    """
    x_name = f"{prefix}x{suffix}"
    y_name = f"{prefix}y{suffix}"
    inputs = as_inputs(parts.x, x_name)
    parts = dataclasses.replace(parts, x=inputs, doubts=tuple(get_reader_notes(inputs).doubts))
    try:
        labels = as_labels(parts.y, y_name)
    except MissingLabelsError as error:
        if len(error.is_missing) != len(inputs) or error.is_missing.all():
            raise
        parts = _drop_unlabelled_rows(parts, error.is_missing, y_name)
        inputs = parts.x
        labels = as_labels(parts.y, y_name)
    if len(inputs) != len(labels):
        raise RpbError(
            f"{x_name} has {len(inputs):,} rows but y{suffix} has {len(labels):,}: give one label "
            "for each example."
        )
    if isinstance(inputs, Table):
        for column in inputs.columns.values():
            if not column.declared_categorical:
                column.check_finite()
    elif isinstance(inputs, np.ndarray):
        check_finite_entries(inputs, x_name, allow_missing=True)
    return dataclasses.replace(parts, y=labels)


def _drop_unlabelled_rows(parts: roles.Parts, is_missing: np.ndarray, y_name: str) -> roles.Parts:
    """Leaves out the rows where `is_missing` is true, and adds a doubt: a reason to refuse."""
    rows = np.flatnonzero(~is_missing)
    n_unlabelled = len(is_missing) - len(rows)
    about_first = f"{y_name}[{is_missing.argmax()}]: the label is missing or infinite"
    doubt = unlabelled.make_unlabelled_doubt(about_first, n_unlabelled, len(is_missing))
    # As objects, since NumPy would turn the numbers of a mixed list into texts.
    y = np.array(parts.y, object) if isinstance(parts.y, list | tuple) else np.asarray(parts.y)
    return roles.Parts(
        x=_take_input_rows(parts.x, rows),
        y=y[rows].tolist() if y.dtype == object else y[rows],
        groups=None if parts.groups is None else parts.groups.at(rows),
        subgroups={name: column.at(rows) for name, column in parts.subgroups.items()},
        doubts=(*parts.doubts, doubt),
        n_unlabelled=n_unlabelled,
    )


def _take_input_rows(x: Inputs, rows: np.ndarray) -> Inputs:
    """The rows at these positions, of inputs of any kind."""
    if isinstance(x, Table):
        return roles.parse_inputs(x.raw.take_rows(rows))
    if isinstance(x, SeveralInputs):
        return SeveralInputs(tuple(array[rows] for array in x.arrays), x.names)
    if isinstance(x, Pictures):
        if isinstance(x.sources, tuple):
            return Pictures(tuple(x.sources[row] for row in rows), x.notes)
        return Pictures(x.sources[rows], x.notes)
    return x[rows]
