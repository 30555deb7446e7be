"""The pool of a comparison: rows with few or no labels, and any stored answers for them."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import clusters, doubts, hashing, labels, named_columns, roles
from rpb_jax.data.dataset import read_given_groups
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, itemize, quote, refuse_on
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, split_items
from rpb_jax.data.parsing import parse_columns, parse_labels
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.readers import array_files, frames, kinds, sources
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import RawTable, Table

POOL_COLUMN_OPTIONS = ("label_column", "group_column", "ignore_columns")
POOL_OPTIONS = (*POOL_COLUMN_OPTIONS, *named_columns.FILE_OPTIONS, *doubts.DECLARATION_OPTIONS)

# Classes as their source spells them, with None for an empty cell; or a regression's numbers.
PoolValues = Coded | np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool:
    """The rows on which a comparison sets models against each other, as they were read.

    Few of them have labels, or none.

    Attributes:
      source: Its name.
      rows: The number of rows.
      options: The options that it was read with, including the label and group columns.
      table: Its cells, if it has any that a labeller could read.
      inputs: All that describes a row, without labels, groups or answers. None if nothing does.
      answers: By model, the stored answers. A regression's have the shape (rows, outputs).
      labels: Its own column of labels, if it has one.
      groups: The group of each row, if it has groups.
      doubts: Reasons to refuse its source as ambiguous, unless a declaration settles them.
      hidden_keys: The columns that a labeller is not shown: answers, labels and ignored ones.
    """

    source: str
    rows: int
    options: ReadOptions
    table: RawTable | None
    inputs: Inputs | None
    answers: dict[str, PoolValues]
    labels: PoolValues | None
    groups: Coded | None
    doubts: tuple[Doubt, ...]
    hidden_keys: frozenset[str]

    @property
    def label_column(self) -> str:
        """What the labels are called."""
        return self.options.label_column or DEFAULT_LABEL_COLUMN

    @property
    def has_inputs(self) -> bool:
        """Whether anything tells its rows apart, beside the answers."""
        if isinstance(self.inputs, Table):
            return bool(self.inputs.columns)
        return self.inputs is not None

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The keys of the table's columns that are among `inputs`."""
        return tuple(self.inputs.columns) if isinstance(self.inputs, Table) else ()


class PoolRequest(NamedTuple):
    """What is to be read of a pool, the rows on which models are compared.

    Attributes:
      columns: By model, the name of its column of answers.
      arrays: By model, answers that were given as an array.
      encoder: That of a run among the models, which knows how its inputs are read.
      is_regression: Whether answers and labels are numbers.
      needs_all_columns: Whether even a large table is to be read whole.
      input_columns: The keys of the columns that describe a row, if an earlier call fixed them.
    """

    columns: Mapping[str, str]
    arrays: Mapping[str, object]
    encoder: Encoder | None
    is_regression: bool
    needs_all_columns: bool
    input_columns: Sequence[str] | None


def read_pool(data: object, groups: object, options: ReadOptions, request: PoolRequest) -> Pool:
    """Reads a pool with the models' stored answers, and any labels and groups that it has.

    A pool is the rows on which models are compared. Few of them need a label.

    Args:
      data: A file, a frame, or other inputs that a run takes. With None, the pool is just the
        arrays of answers in `request`.
      groups: An array with each row's group, in place of a column; or None.
      options: How the pool is read.
      request: Which answers it holds, and how much else of it is needed.
    """
    table, inputs = _read_pool_source(data, options, request)
    options = _fill_in_pool_columns(
        options, table, request.encoder, has_own_groups=groups is not None
    )
    label_key = make_column_key(options.label_column or DEFAULT_LABEL_COLUMN)
    answers = {
        name: read_pool_array(array, name, request.is_regression)
        for name, array in request.arrays.items()
    }
    own_labels = None
    own_groups = None
    hidden_keys: set[str] = set()
    if table is not None:
        hidden_keys = _check_pool_columns(table, options, request.columns.values())
        for name, column in request.columns.items():
            answers[name] = read_pool_column(table, make_column_key(column), request.is_regression)
        if label_key in table.by_key:
            own_labels = read_pool_column(table, label_key, request.is_regression)
        if options.group_column:
            own_groups = roles.parse_groups(table, make_column_key(options.group_column))
        table = _free_columns(table, map(make_column_key, request.columns.values()))
    elif request.columns or options.group_column:
        column_names = [*request.columns.values(), options.group_column]
        raise RpbError(
            f"{quote(column_names[0])} is no run's directory, and the pool has no columns."
        )
    elif isinstance(data, str | os.PathLike) and kinds.detect_source_kind(data) == "npz":
        own_labels = _read_npz_labels(data, request.is_regression)
    if table is not None and inputs is None:
        left_out = set(hidden_keys)
        if options.group_column:
            left_out.add(make_column_key(options.group_column))
        inputs = _parse_pool_inputs(table, left_out, request)
    rows = _count_pool_rows(inputs, answers)
    if groups is not None:
        own_groups = read_given_groups(groups, rows, "groups")
        options = dataclasses.replace(
            options, group_column=frames.get_series_name(groups, "groups")
        )
    is_file = isinstance(data, str | os.PathLike)
    return Pool(
        source=resolve_path(data).absolute().name if is_file else "arrays",
        rows=rows,
        options=options,
        table=table,
        inputs=inputs,
        answers=answers,
        labels=own_labels,
        groups=own_groups,
        doubts=() if table is None else tuple(table.notes.doubts),
        hidden_keys=frozenset(hidden_keys),
    )


def read_pool_column(table: RawTable, key: str, is_regression: bool) -> PoolValues:
    """Reads the column with this key as answers or labels, of which any may be missing."""
    if is_regression:
        return parse_columns(table, [key]).columns[key].numbers[:, None]
    return parse_labels(table, key, may_be_missing=True).merge_by(labels.make_class_key)


def read_pool_array(values: object, name: str, is_regression: bool) -> PoolValues:
    """Reads an array of answers or labels, in which None and NaN are missing."""
    shape = frames.find_shape(values)
    if shape[1:] <= (1,):
        return read_pool_column(
            frames.read_as_one_column(values, name), make_column_key(name), is_regression
        )
    if not is_regression:
        raise RpbError(
            f"{quote(name)} has the shape {shape}: give one class for each row, as argmax does. "
            "Several new models go in a dict."
        )
    with refuse_on((ValueError, TypeError), f"{quote(name)} must be numbers", "give one a row"):
        return np.asarray(values, np.float64).reshape(shape[0], -1)


def count_pool_values(values: PoolValues) -> int:
    """Returns the number of rows that these values are for."""
    return len(values.codes if isinstance(values, Coded) else values)


def fingerprint_pool(pool: Pool) -> str:
    """Hashes the pool's rows in their order. The hash covers neither labels nor answers.

    A pool is the rows on which models are compared.
    """
    digest = hashlib.sha256(str(pool.rows).encode())
    if pool.inputs is not None and pool.has_inputs:
        digest.update(hashing.compute_fingerprint(pool.inputs, np.zeros(1)).encode())
    if pool.groups is not None:
        digest.update(np.ascontiguousarray(pool.groups.codes, "<i4").data)
    return digest.hexdigest()


def fingerprint_answers(answers: PoolValues) -> str:
    """Hashes one model's stored answers, in a way that does not depend on the file's format."""
    if not isinstance(answers, Coded):
        return hashing.compute_fingerprint(np.nan_to_num(answers, nan=np.inf), np.zeros(1))
    names = [None if value is None else labels.make_label_key(value) for value in answers.values]
    digest = hashlib.sha256(json.dumps(names).encode())
    digest.update(np.ascontiguousarray(answers.codes, "<i4").data)
    return digest.hexdigest()


def _read_pool_source(
    data: object, options: ReadOptions, request: PoolRequest
) -> tuple[RawTable | None, Inputs | None]:
    """Reads the rows to compare models on. Returns their cells and inputs; either may be None.

    A table gives only cells, from which the caller parses the inputs. Arrays give only inputs. A
    folder of pictures gives both: its cells are the files' names, for the labeller.
    """
    encoder = request.encoder
    is_file = isinstance(data, str | os.PathLike)
    if data is None:
        if encoder is not None or request.columns:
            raise RpbError("A run or a column needs the pool's rows: give them as `data`.")
        return None, None
    if encoder is None:
        if not (is_file or frames.is_frame(data)):
            raise RpbError(f"The pool must be a table or its file, not {type(data).__name__}.")
        return _read_pool_table(data, options, request), None
    if isinstance(data, tuple) and encoder.packing is None:
        raise RpbError("Give the pool's inputs alone as `data`, and any labels as `labels`.")
    if is_file:
        data = sources.read_source_inputs(data, options.given(), encoder)  # type: ignore[arg-type]
    elif frames.is_frame(data) and encoder.packing is None:
        data = frames.read_frame(data, "The pool", options)
    if isinstance(data, RawTable):
        return data, None
    inputs = encoder.read(data)
    if isinstance(inputs, Table):
        return inputs.raw, None
    if isinstance(inputs, Pictures) and is_file:
        return frames.read_frame({"file": list(map(str, inputs.sources))}, "The pool"), inputs
    return None, inputs


def _free_columns(table: RawTable, keys: Iterable[str]) -> RawTable:
    """Frees the memory of columns that have been read. Their names stay, to be shown."""
    import pyarrow as pa

    arrow = table.arrow
    for key in keys:
        place = table.by_key[key][0]
        arrow = arrow.set_column(place, table.names[place], pa.nulls(len(table)))
    return dataclasses.replace(table, arrow=arrow)


def _read_npz_labels(path: str | os.PathLike[str], is_regression: bool) -> PoolValues | None:
    """Reads the array `y` of a .npz file, if it has one."""
    arrays = array_files.read_npz(resolve_path(path), ["x"], ["y"])
    return read_pool_array(arrays["y"], "y", is_regression) if "y" in arrays else None


def _read_pool_table(data: Any, options: ReadOptions, request: PoolRequest) -> RawTable:
    """Reads the table of rows to compare models on; of a large file, only the needed columns."""
    usable = ("missing",) if frames.is_frame(data) else kinds.list_usable_options(data)
    unusable = options.given().keys() - {
        *POOL_COLUMN_OPTIONS,
        *doubts.DECLARATION_OPTIONS,
        *usable,
    }
    if unusable:
        raise RpbError(f"--{min(unusable)} has no meaning for this pool: leave it out.")
    needed = list(request.columns.values())
    if options.group_column:
        needed.append(options.group_column)
    wanted = [options.label_column or DEFAULT_LABEL_COLUMN, *(request.input_columns or ())]
    wanted_keys = set(map(make_column_key, wanted))

    def is_wanted(name: str) -> bool:
        if request.needs_all_columns or make_column_key(name) in wanted_keys:
            return True
        # An identifier may show that the rows form groups which were not declared.
        return not options.group_column and clusters.looks_like_identifier(name)

    return named_columns.read_named_columns(data, needed, options, is_wanted)


def _fill_in_pool_columns(
    options: ReadOptions, table: RawTable | None, encoder: Encoder | None, *, has_own_groups: bool
) -> ReadOptions:
    """Fills in the label and group columns that are not given with those that a run remembers.

    `has_own_groups` says that the groups came as an array.
    """
    if has_own_groups and options.group_column:
        raise RpbError("groups and group_column both name the groups: give one of them.")
    remembered = {} if encoder is None else encoder.read_options
    label_column = options.label_column or remembered.get("label_column") or DEFAULT_LABEL_COLUMN
    group_column = options.group_column
    if group_column is None and not has_own_groups and table is not None:
        run_group_column = remembered.get("group_column")
        if run_group_column and make_column_key(run_group_column) in table.by_key:
            group_column = run_group_column
    return dataclasses.replace(options, label_column=label_column, group_column=group_column)


def _check_pool_columns(
    table: RawTable, options: ReadOptions, answers: Collection[str]
) -> set[str]:
    """Refuses columns that are absent or named twice. `answers` names those of the models.

    Returns the keys of the columns that no labeller is shown: answers, labels and ignored ones.
    """
    for name in answers:
        if make_column_key(name) not in table.by_key:
            raise RpbError(
                f"{quote(name)} is no run's directory, and no column of {table.source}, which has "
                f"{table.choices}."
            )
    if options.group_column:
        table.find_key(options.group_column, "group_column")
    names = [*answers]
    names += [name for name in (options.label_column, options.group_column) if name]
    if len(set(map(make_column_key, names))) < len(names):
        raise RpbError(
            f"The columns {itemize(names)} must all be different: one column cannot hold two of "
            "the labels, the groups and the answers."
        )
    ignored = {
        table.find_key(name, "ignore_columns") for name in split_items(options.ignore_columns)
    }
    return {*map(make_column_key, answers), make_column_key(options.label_column or ""), *ignored}


def _parse_pool_inputs(table: RawTable, left_out: set[str], request: PoolRequest) -> Table:
    """Parses the columns that describe a row, by which the pool is hashed and searched for copies.

    They are those of an earlier call, or else those whose keys are not `left_out`.
    """
    if request.input_columns is not None:
        return named_columns.parse_as_codes(table, request.input_columns)
    if request.encoder is None:
        return named_columns.parse_other_columns(table, left_out)
    # A run is known by its weights, so the pool's hash must cover its inputs, even if large.
    keys = table.by_key.keys() - left_out.difference(request.encoder.columns or ())
    return named_columns.parse_as_codes(table, sorted(filter(table.is_readable, keys)))


def _count_pool_rows(inputs: Inputs | None, answers: Mapping[str, PoolValues]) -> int:
    """Returns the number of rows, and refuses inputs and answers that disagree on it."""
    lengths = {quote(name): count_pool_values(values) for name, values in answers.items()}
    if inputs is not None:
        lengths["the pool"] = len(inputs)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise RpbError(
            f"Each model needs one answer for each row, but {found}. "
            "Several new models go in a dict."
        )
    return max(lengths.values())
