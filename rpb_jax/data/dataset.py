"""Raw examples in their source's order, checked but not yet shuffled or encoded."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import doubts, frames, limits, roles
from rpb_jax.data.cells import CellRules
from rpb_jax.data.frames import is_frame, is_polars, other_indexes
from rpb_jax.data.labels import Coded, Label, as_labels, label_key
from rpb_jax.data.messages import Doubt, Notes, refusing
from rpb_jax.data.options import CELL_OPTIONS, ReadOptions
from rpb_jax.data.pictures import Pictures, as_pictures, is_list_like
from rpb_jax.data.spelling import FLOAT32_MAX, column_key
from rpb_jax.data.table import Table

_TEXT_COLUMN = "text"


@dataclasses.dataclass(frozen=True, eq=False)
class Several:
    """Arrays with one row for each example, and their keys if they came as a dict."""

    arrays: tuple[np.ndarray, ...]
    names: tuple[str, ...] | None

    def __len__(self) -> int:
        return len(self.arrays[0])

    @classmethod
    def of(cls, x: Any, where: str) -> Self:
        """From a tuple or dict of arrays. A dict is sorted, so that its order does not matter."""
        if isinstance(x, cls):
            return x
        if not isinstance(x, tuple | Mapping) or not x:
            raise RpbError(f"The model takes several inputs: give {where} as a tuple or a dict.")
        if isinstance(x, Mapping) and not all(isinstance(name, str) for name in x):
            raise RpbError(f"The keys of {where} must be texts, the names of the model's inputs.")
        names = tuple(sorted(x)) if isinstance(x, Mapping) else None
        keys: Any = names or range(len(x))
        arrays = tuple(_as_numbers(x[key], f"{where}[{key!r}]") for key in keys)
        if len(lengths := {len(array) for array in arrays}) > 1:
            raise RpbError(
                f"The arrays of {where} have {' and '.join(map(str, sorted(lengths)))} rows: give "
                "each one row for each example."
            )
        return cls(arrays, names)

    def places(self, where: str) -> list[str]:
        """What messages call each array."""
        return [f"{where}[{key!r}]" for key in self.names or range(len(self.arrays))]


def are_several(x: Any, y: Any, inputs_of_model: Collection[str] = ()) -> bool:
    """Whether `x` is several inputs. A tuple can also be rows, and a dict a table's columns.

    Args:
      x: The inputs, as the user gave them.
      y: Their labels.
      inputs_of_model: The names of the inputs that the model asks for, if they are known.
    """
    if isinstance(x, Mapping):
        is_asked_for = len(inputs_of_model) > 1 and x.keys() >= set(inputs_of_model)
        has_wide_array = any(math.prod(_shape(value)[1:]) > 1 for value in x.values())
        return is_asked_for or (len(x) > 1 and has_wide_array)
    if not (isinstance(x, tuple) and len(x) > 1 and all(map(_shape, x))):
        return isinstance(x, Several)
    return len({*map(_shape, x)}) > 1 or (hasattr(y, "__len__") and len(y) == len(x[0]) != len(x))


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _as_numbers(value: Any, where: str) -> np.ndarray:
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:
        raise RpbError(f"The rows of {where} differ in length: pad them to one length.") from None
    array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise RpbError(
            f"{where} has type {array.dtype} and shape {array.shape}: each of several inputs must "
            "be an array of numbers with one row for each example."
        )
    return array


Inputs = np.ndarray | Table | Pictures | Several


def notes_of(x: Inputs) -> Notes:
    """What the reader of these inputs noted."""
    if isinstance(x, np.ndarray | Several):
        arrays = x.arrays if isinstance(x, Several) else [x]
        return Notes([f"{array.dtype} of shape {array.shape}" for array in arrays])
    return x.raw.notes if isinstance(x, Table) else x.notes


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
    # What `inspection.inspect` found: a sweep prepares its data many times.
    _inspections: dict[bool, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        n_test = 0 if self.y_test is None else len(self.y_test)
        return f"<Dataset {self.name!r}: {len(self.y)} examples, {n_test} test examples>"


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
        images or of paths of pictures. NaN and None are gaps. For a model with several inputs, a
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
    options |= {"groups": groups, "subgroups": subgroups, "groups_test": groups_test}
    return unambiguous(of_arrays(x, y, x_test, y_test, **options))


def unambiguous(dataset: Dataset) -> Dataset:
    """The data set, unless a doubt about its source is open. Classes may yet be declared."""
    doubts.refuse(dataset.doubts, dataset.read_options, has_classes=True)
    return dataset


def of_arrays(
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
    """`from_arrays`, which leaves its doubts to the inspection."""
    settings = ReadOptions.parse(options)
    unpaired = (
        *other_indexes(x=x, y=y, groups=groups, subgroups=subgroups),
        *other_indexes(x_test=x_test, y_test=y_test, groups_test=groups_test),
    )
    if y is not None and are_several(x, y):
        x, x_test = Several.of(x, "x"), None if x_test is None else Several.of(x_test, "x_test")
    usable = CELL_OPTIONS if is_frame(x) else ("image_size",) if as_pictures(x) else ()
    for name in settings.given():
        if name not in (*usable, *doubts.OPTIONS):
            kind = "a table in memory" if is_frame(x) else "an array or list"
            raise RpbError(f"{name} has no meaning for {kind}: leave it out.")
    if groups is not None and settings.group_column is not None:
        raise RpbError("groups and group_column both name the groups: give one of them.")
    if groups_test is not None and (groups is None or x_test is None):
        raise RpbError("groups_test belongs with groups and x_test: give them too.")
    train, test = _parts(x, y, settings, "x"), _parts(x_test, y_test, settings, "x_test")
    dataset = from_parts("arrays", train, test, settings, prefix="")
    dataset = dataclasses.replace(dataset, doubts=(*dataset.doubts, *unpaired))
    if is_polars(x):
        dataset = dataclasses.replace(dataset, _frame_columns=tuple(x.columns))
    if groups is not None:
        dataset = dataclasses.replace(
            dataset,
            groups=given_groups(groups, dataset.x, "groups"),
            group_column=frames.name_of(groups, "groups"),
        )
    if groups_test is not None:
        coded = given_groups(groups_test, dataset.x_test, "groups_test")
        dataset = dataclasses.replace(dataset, groups_test=coded)
    if subgroups is not None:
        named = {**dataset.subgroups, **_given_subgroups(subgroups, dataset.x)}
        dataset = dataclasses.replace(dataset, subgroups=named)
    return dataset


def _parts(x: Any, y: Any, options: ReadOptions, where: str) -> roles.Parts:
    if not is_frame(x):
        return roles.Parts(x, y)
    parts = roles.split(frames.read(x, where), options)
    if y is not None and parts.y is not None:
        raise RpbError("y and label_column both name the labels: pass None for y.")
    return parts if y is None else dataclasses.replace(parts, y=y)


def _one_a_row(column: Coded, x: Any, where: str) -> Coded:
    if len(column.codes) != len(x):
        raise RpbError(
            f"{where} has {len(column.codes):,} values for {len(x):,} rows: give one for each."
        )
    return column


def given_groups(groups: Any, x: Any, where: str) -> Coded:
    return _one_a_row(roles.given_labels(groups, "group", where), x, where).merged(label_key)


def _given_subgroups(subgroups: Any, x: Inputs) -> dict[str, Coded]:
    if not is_frame(subgroups):
        subgroups = {frames.name_of(subgroups, "subgroup"): subgroups}
    raw = frames.read(subgroups, "subgroups")
    found = {name: roles.subgroups_in(raw, column_key(name), ReadOptions()) for name in raw.names}
    return {name: _one_a_row(column, x, "subgroups") for name, column in found.items()}


def read_by(rules: CellRules, dataset: Dataset) -> Dataset:
    """The data set as an encoder with these rules sees it."""

    def inputs(x: Any) -> Any:
        if not isinstance(x, Table):
            return x
        if rules > CellRules.BY_VALUE:
            return x.read_with(rules)
        return roles.inputs_of(x.raw, x.options, rules)  # with a saved frame's index

    dataset = dataclasses.replace(dataset, x=inputs(dataset.x), x_test=inputs(dataset.x_test))
    return dataset if rules > CellRules.BY_VALUE else with_labels_by_value(dataset)


def with_labels_by_value(dataset: Dataset) -> Dataset:
    """See `roles.labels_by_value`."""
    y, y_test = roles.labels_by_value(dataset.x, dataset.y), dataset.y_test
    if y_test is not None:
        y_test = roles.labels_by_value(dataset.x_test, y_test)
    return dataclasses.replace(dataset, y=y, y_test=y_test)


def from_parts(
    name: str, train: roles.Parts, test: roles.Parts, options: ReadOptions, *, prefix: str
) -> Dataset:
    """A checked data set that remembers how it was read. See `checked_dataset` for `prefix`."""
    dataset = checked_dataset(name, train.x, train.y, test.x, test.y, prefix=prefix)
    sources = (x for x in (dataset.x, dataset.x_test) if x is not None)
    return dataclasses.replace(
        dataset,
        doubts=tuple(doubt for x in sources for doubt in notes_of(x).doubts),
        groups=train.groups,
        groups_test=test.groups,
        group_column=options.group_column or None,
        subgroups=train.subgroups,
        read_options=options.given(),
    )


def checked_dataset(
    name: str, x: Any, y: Any, x_test: Any = None, y_test: Any = None, *, prefix: str
) -> Dataset:
    """`prefix` starts each message, to say where the arrays came from."""
    if (x_test is None) != (y_test is None):
        raise RpbError(f"{prefix}x_test and y_test belong together: give both or neither.")
    x, y = _checked_pair(x, y, prefix, "")
    if x_test is not None:
        x_test, y_test = _checked_pair(x_test, y_test, prefix, "_test")
    return Dataset(name, x, y, x_test, y_test)


def _checked_pair(x: Any, y: Any, prefix: str, suffix: str) -> tuple[Inputs, np.ndarray]:
    inputs = as_inputs(x, f"{prefix}x{suffix}")
    labels = as_labels(y, f"{prefix}y{suffix}")
    if len(inputs) != len(labels):
        raise RpbError(
            f"{prefix}x{suffix} has {len(inputs):,} rows but y{suffix} has {len(labels):,}: give "
            "one label for each example."
        )
    if isinstance(inputs, Table):
        for column in inputs.columns.values():
            if not column.declared_categorical:
                inputs.check_finite(column)
    elif isinstance(inputs, np.ndarray):
        check_finite(inputs, f"{prefix}x{suffix}", allow_gaps=True)
    return inputs, labels


def is_list_of_texts(x: Any) -> bool:
    """Whether it is a list, vector or pandas column of strings and gaps that names no pictures."""
    if not is_list_like(x) or as_pictures(x):
        return False
    filled = x.dropna() if hasattr(x, "dropna") else [item for item in x if item is not None]
    return len(filled) > 0 and all(isinstance(item, str) for item in filled)


def _are_numerals(texts: Any) -> bool:
    try:
        np.asarray(texts, object).astype(np.float64)
    except (ValueError, TypeError):
        return False
    return True


def as_inputs(x: Any, where: str) -> Inputs:
    """An array of numbers with at least two axes, a table, pictures, or several arrays."""
    if isinstance(x, Table | Several):
        return x
    if is_frame(x):
        return roles.inputs_of(frames.read(x, where), ReadOptions())
    if pictures := as_pictures(x):
        return pictures
    if is_list_of_texts(x) and not _are_numerals(x):
        table = frames.read({_TEXT_COLUMN: x}, where)
        return roles.inputs_of(table, ReadOptions(text_columns=_TEXT_COLUMN))
    if frames.is_sparse(x):
        if (size := math.prod(x.shape) * x.dtype.itemsize) > limits.MAX_ARRAY_BYTES:
            raise RpbError(
                f"{where} is sparse, and would take {size / 2**30:,.0f} GiB as the dense array "
                "that a model needs: keep fewer columns."
            )
        x = x.toarray()
    fix = "give numbers in rows of equal length, or a dict of columns for text"
    with refusing((ValueError, TypeError), f"{where} is not an array of numbers", fix):
        if np.ma.is_masked(x):
            x = x.astype(np.float64).filled(np.nan)
        array = x if isinstance(x, np.memmap) else np.asarray(x)
        if array.dtype == object and array.ndim:
            array = array.astype(np.float64)
        elif array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise RpbError(f"{where} has type {array.dtype} and shape {array.shape}: {fix}.")
    if array.size == 0:
        raise RpbError(f"{where} is empty (shape {array.shape}): give at least one example.")
    if len(array) > limits.MAX_ROWS:
        raise RpbError(f"{where} is over the limit of {limits.MAX_ROWS:,} rows: use a part of it.")
    return array[:, None] if array.ndim == 1 else array


def check_finite(x: np.ndarray, where: str, *, allow_gaps: bool) -> None:
    if x.dtype.kind != "f":
        return
    for rows in limits.row_blocks(len(x), math.prod(x.shape[1:])):
        bad = np.abs(x[rows]) > np.float32(FLOAT32_MAX)
        if not allow_gaps:
            bad |= np.isnan(x[rows])
        if bad.any():
            index = np.argwhere(bad)[0]
            index[0] += rows.start
            value = x[tuple(index)]
            cause = (
                "a gap, and this encoding fills none"
                if np.isnan(value)
                else "infinite or too large for float32"
            )
            raise RpbError(f"{where}{index.tolist()} is {value}, which is {cause}: replace it.")
