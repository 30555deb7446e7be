"""The pool of a comparison: rows with few or no labels, and any stored answers for them."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import clusters, doubts, hashing, labels, roles, stored_predictions
from rpb_jax.data.dataset import given_groups
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, listing, quote, refusing
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, items_of
from rpb_jax.data.parsing import parse, parse_labels
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.readers import array_files, frames, kinds, sources
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import RawTable, Table

COLUMN_OPTIONS = ("label_column", "group_column", "ignore_columns")
OPTIONS = (*COLUMN_OPTIONS, *stored_predictions.FILE_OPTIONS, *doubts.OPTIONS)

# Classes as their source spells them, with None for an empty cell; or a regression's numbers.
Values = Coded | np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool:
    """A pool as it was read.

    Attributes:
      source: Its name.
      rows: The number of rows.
      options: Those that it was read with, with the names of the label and group columns.
      table: Its cells, if it has any that a labeller could read.
      inputs: All that describes a row, without labels, groups or answers. None if nothing does.
      answers: By model, the stored answers. A regression's have the shape (rows, outputs).
      labels: Its own column of labels, if it has one.
      groups: The group of each row, if it has groups.
      doubts: What was ambiguous about its source.
      hidden_keys: The columns that a labeller is not shown: answers, labels and ignored ones.
    """

    source: str
    rows: int
    options: ReadOptions
    table: RawTable | None
    inputs: Inputs | None
    answers: dict[str, Values]
    labels: Values | None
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
        return (
            bool(self.inputs.columns) if isinstance(self.inputs, Table) else self.inputs is not None
        )

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The keys of the table's columns that are among `inputs`."""
        return tuple(self.inputs.columns) if isinstance(self.inputs, Table) else ()


class Request(NamedTuple):
    """What is to be read of a pool.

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


def read_pool(data: object, groups: object, options: ReadOptions, request: Request) -> Pool:
    """Reads a file, a frame or a run's inputs. With None, the pool is just the given arrays."""
    table, inputs = _read_source(data, options, request)
    options = _name_columns(options, table, request.encoder, has_own_groups=groups is not None)
    label_key = column_key(options.label_column or DEFAULT_LABEL_COLUMN)
    answers = {
        name: read_array(own, name, request.is_regression) for name, own in request.arrays.items()
    }
    own_labels = None
    own_groups = None
    hidden_keys: set[str] = set()
    if table is not None:
        hidden_keys = _check_columns(table, options, request.columns.values())
        for name, column in request.columns.items():
            answers[name] = read_column(table, column_key(column), request.is_regression)
        if label_key in table.by_key:
            own_labels = read_column(table, label_key, request.is_regression)
        if options.group_column:
            own_groups = roles.groups_in(table, column_key(options.group_column))
        table = _empty_columns(table, map(column_key, request.columns.values()))
    elif request.columns or options.group_column:
        named = [*request.columns.values(), options.group_column][0]
        raise RpbError(f"{quote(named)} is no run's directory, and the pool has no columns.")
    elif isinstance(data, str | os.PathLike) and kinds.kind_of(data) == "npz":
        own_labels = _read_npz_labels(data, request.is_regression)
    if table is not None and inputs is None:
        left_out = {*hidden_keys, column_key(options.group_column or options.label_column or "")}
        inputs = _parse_inputs(table, left_out, request)
    rows = _count_rows(inputs, answers)
    if groups is not None:
        own_groups = given_groups(groups, rows, "groups")
        options = dataclasses.replace(options, group_column=frames.name_of(groups, "groups"))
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


def read_column(table: RawTable, key: str, is_regression: bool) -> Values:
    """A column of answers or labels, of which any may be missing."""
    if is_regression:
        return parse(table, [key]).columns[key].numbers[:, None]
    return parse_labels(table, key, may_be_missing=True).merged(labels.class_key)


def read_array(values: object, name: str, is_regression: bool) -> Values:
    """An array of answers or labels, in which None and NaN are missing."""
    shape = frames.shape_of(values)
    if shape[1:] <= (1,):
        return read_column(frames.one_column(values, name), column_key(name), is_regression)
    if not is_regression:
        raise RpbError(
            f"{quote(name)} has the shape {shape}: give one class for each row, as argmax does. "
            "Several new models go in a dict."
        )
    with refusing((ValueError, TypeError), f"{quote(name)} must be numbers", "give one a row"):
        return np.asarray(values, np.float64).reshape(shape[0], -1)


def count_values(values: Values) -> int:
    """The number of rows that these values are for."""
    return len(values.codes if isinstance(values, Coded) else values)


def fingerprint_pool(pool: Pool) -> str:
    """A hash of the pool's rows in their order. It covers neither labels nor answers."""
    digest = hashlib.sha256(str(pool.rows).encode())
    if pool.inputs is not None and pool.has_inputs:
        digest.update(hashing.fingerprint(pool.inputs, np.zeros(1)).encode())
    if pool.groups is not None:
        digest.update(np.ascontiguousarray(pool.groups.codes, "<i4").data)
    return digest.hexdigest()


def fingerprint_answers(answers: Values) -> str:
    """A hash of one model's stored answers, which does not depend on the file's format."""
    if not isinstance(answers, Coded):
        return hashing.fingerprint(np.nan_to_num(answers, nan=np.inf), np.zeros(1))
    names = [None if value is None else labels.label_key(value) for value in answers.values]
    digest = hashlib.sha256(json.dumps(names).encode())
    digest.update(np.ascontiguousarray(answers.codes, "<i4").data)
    return digest.hexdigest()


def _read_source(
    data: object, options: ReadOptions, request: Request
) -> tuple[RawTable | None, Inputs | None]:
    """The cells of a table; or a run's other inputs, with the names of any pictures as cells."""
    encoder = request.encoder
    is_file = isinstance(data, str | os.PathLike)
    if data is None:
        if encoder is not None or request.columns:
            raise RpbError("A run or a column needs the pool's rows: give them as `data`.")
        return None, None
    if encoder is None:
        if not (is_file or frames.is_frame(data)):
            raise RpbError(f"The pool must be a table or its file, not {type(data).__name__}.")
        names = [*request.columns.values(), *filter(None, [options.group_column])]
        also = None
        if not request.needs_all_columns:
            also = [options.label_column or DEFAULT_LABEL_COLUMN, *(request.input_columns or ())]
        return _read_table(data, names, also, options), None
    if isinstance(data, tuple) and encoder.packing is None:
        raise RpbError("Give the pool's inputs alone as `data`, and any labels as `labels`.")
    if is_file:
        data = sources.read_inputs(data, options.given(), encoder)  # type: ignore[arg-type]
    elif frames.is_frame(data) and encoder.packing is None:
        data = frames.read(data, "The pool", options)
    if isinstance(data, RawTable):
        return data, None
    inputs = encoder.read(data)
    if isinstance(inputs, Table):
        return inputs.raw, None
    if isinstance(inputs, Pictures) and is_file:
        return frames.read({"file": list(map(str, inputs.sources))}, "The pool"), inputs
    return None, inputs


def _empty_columns(table: RawTable, keys: Iterable[str]) -> RawTable:
    """Frees the memory of columns that have been read. Their names stay, for the account."""
    import pyarrow as pa

    arrow = table.arrow
    for key in keys:
        place = table.by_key[key][0]
        arrow = arrow.set_column(place, table.names[place], pa.nulls(len(table)))
    return dataclasses.replace(table, arrow=arrow)


def _read_npz_labels(path: str | os.PathLike[str], is_regression: bool) -> Values | None:
    arrays = array_files.read_npz(resolve_path(path), ["x"], ["y"])
    return read_array(arrays["y"], "y", is_regression) if "y" in arrays else None


def _read_table(
    data: object, names: Sequence[str], also: Collection[str] | None, options: ReadOptions
) -> RawTable:
    """A table with these columns. Of a large one `also` are kept too, or with None all."""
    is_frame = frames.is_frame(data)
    usable = ("missing",) if is_frame else kinds.usable_options(data)  # type: ignore[arg-type]
    unusable = options.given().keys() - {*COLUMN_OPTIONS, *doubts.OPTIONS, *usable}
    if unusable:
        raise RpbError(f"--{min(unusable)} has no meaning for this pool: leave it out.")
    kept = None if also is None else set(map(column_key, also))

    def is_wanted(name: str) -> bool:
        if kept is None or column_key(name) in kept:
            return True
        return not options.group_column and clusters.looks_like_identifier(name)

    return stored_predictions.read_table(data, names, options, is_wanted)


def _name_columns(
    options: ReadOptions, table: RawTable | None, encoder: Encoder | None, *, has_own_groups: bool
) -> ReadOptions:
    """The options with the label and group columns that a run remembers, if none are given."""
    if has_own_groups and options.group_column:
        raise RpbError("groups and group_column both name the groups: give one of them.")
    remembered = {} if encoder is None else encoder.read_options
    label_column = options.label_column or remembered.get("label_column") or DEFAULT_LABEL_COLUMN
    group_column = options.group_column
    if group_column is None and not has_own_groups and table is not None:
        of_run = remembered.get("group_column")
        group_column = of_run if of_run and column_key(of_run) in table.by_key else None
    return dataclasses.replace(options, label_column=label_column, group_column=group_column)


def _check_columns(table: RawTable, options: ReadOptions, answers: Collection[str]) -> set[str]:
    """Refuses absent or doubled names. Returns the keys of the columns that no labeller sees."""
    for name in answers:
        if column_key(name) not in table.by_key:
            raise RpbError(
                f"{quote(name)} is no run's directory, and no column of {table.source}, which has "
                f"{table.choices}."
            )
    if options.group_column:
        table.key_of(options.group_column, "group_column")
    names = [*answers, *filter(None, [options.label_column, options.group_column])]
    if len(set(map(column_key, names))) < len(names):
        raise RpbError(
            f"The columns {listing(names)} must all be different: one column cannot hold two of "
            "the labels, the groups and the answers."
        )
    ignored = {table.key_of(name, "ignore_columns") for name in items_of(options.ignore_columns)}
    return {*map(column_key, answers), column_key(options.label_column or ""), *ignored}


def _parse_inputs(table: RawTable, left_out: set[str], request: Request) -> Table:
    if request.input_columns is not None:
        return stored_predictions.parse_as_codes(table, request.input_columns)
    if request.encoder is None:
        return stored_predictions.parse_other_columns(table, left_out)
    # A run is known by its weights, so the pool's hash must cover its inputs, even if large.
    keys = table.by_key.keys() - left_out.difference(request.encoder.columns or ())
    return stored_predictions.parse_as_codes(table, sorted(filter(table.is_readable, keys)))


def _count_rows(inputs: Inputs | None, answers: Mapping[str, Values]) -> int:
    lengths = {quote(name): count_values(own) for name, own in answers.items()}
    if inputs is not None:
        lengths["the pool"] = len(inputs)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
        raise RpbError(
            f"Each model needs one answer for each row, but {found}. "
            "Several new models go in a dict."
        )
    return max(lengths.values())
