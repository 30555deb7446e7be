"""The labels, predictions and scores of a model that was trained elsewhere, as columns."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import clusters, doubts, labels, limits, pass_fail, roles, unlabelled
from rpb_jax.data.dataset import with_given_columns
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, listing, quote, refusing, warn
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, items_of
from rpb_jax.data.parsing import parse, parse_labels
from rpb_jax.data.readers import frames, kinds, table_files
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import SKIPPED, Parsing, RawTable, Table

# The fields of `ReadOptions` that name columns, and those that say how a file is written.
COLUMN_OPTIONS = ("label_column", "group_column", "subgroup_columns")
FILE_OPTIONS = ("missing", "delimiter", "decimal", "quotes", "encoding", "header_row", "sheet")
NOT_CLASSES = (
    "give them as scores (--score_columns), or turn them into classes first, with argmax or a "
    "threshold that was not chosen on these rows"
)

_DEFAULT_COLUMN = "prediction"
_IN_PLACE_OF_PASSED = ("label_column", "prediction_columns", "score_columns")
_FEWEST_DISAGREEMENTS = 10


@dataclasses.dataclass(frozen=True)
class Columns:
    """Labels and predictions as their source spells them, with any groups and subgroups.

    The `values` of a regression's labels and predictions are arrays of numbers. `scores` has
    numbers by the name of their class. They decide the answers, unless there are `predictions` too.
    Columns of pass or fail have no `label_column`, and stand among the `predictions`.
    """

    source: str
    label_column: str | None
    labels: Coded
    predictions: dict[str, Coded]
    group_column: str | None = None
    groups: Coded | None = None
    subgroups: dict[str, Coded] = dataclasses.field(default_factory=dict)
    table: Table | None = None  # whose inputs are its other columns
    scores: dict[str, np.ndarray] | None = None
    score_columns: dict[str, str] | None = None
    declarations: dict[str, str] = dataclasses.field(default_factory=dict)
    doubts: tuple[Doubt, ...] = ()
    is_held_out: bool = False  # from rows that were searched for copies by their inputs

    @property
    def is_pass_fail(self) -> bool:
        """Whether the rows say if a model passed, and have no labels."""
        return self.label_column is None


def read(
    data: Any,
    *,
    prediction_columns: str | Sequence[str] | None = None,
    score_columns: Any = None,
    scores: Any = None,
    passed_columns: str | Sequence[str] | None = None,
    passed: Any = None,
    groups: Any = None,
    subgroups: Any = None,
    regression: bool = False,
    **options: Any,
) -> Columns:
    """Reads a table, or the pair (labels, predictions). `certify_predictions` has the arguments."""
    declarations = ReadOptions.parse({n: options.pop(n, None) for n in doubts.OPTIONS}).given()
    settings = ReadOptions.parse(options)
    is_pair = isinstance(data, tuple) and len(data) == 2
    is_table = frames.is_frame(data) or isinstance(data, str | os.PathLike)
    if regression and (scores is not None or score_columns is not None):
        raise RpbError("A regression has no scores: its predictions are its numbers.")
    y, predictions = data if is_pair else (data, None)
    of_table = options | {"prediction_columns": prediction_columns, "score_columns": score_columns}
    if passed is not None:
        unused = of_table | {"data": data, "scores": scores, "passed_columns": passed_columns}
        _refuse_given(unused, "has no meaning beside passed")
        columns = _of_passed_arrays(passed)
    elif passed_columns is not None:
        if not is_table:
            raise RpbError("passed_columns is for a file or a frame: give arrays as `passed`.")
        unused = {name: of_table.get(name) for name in _IN_PLACE_OF_PASSED} | {"scores": scores}
        _refuse_given(unused, "has no meaning beside passed_columns")
        columns = _of_passed_table(data, settings, passed_columns)
    elif is_pair or scores is not None:
        _refuse_given(of_table, "is for a file or a frame, and these are arrays")
        if not is_pair and (isinstance(y, str | os.PathLike) or frames.shape_of(y)[1:] > (1,)):
            raise RpbError("A table holds its scores: name them in score_columns.")
        columns = _of_arrays(y, predictions, scores, regression)
    elif is_table:
        columns = _of_table(data, settings, prediction_columns, score_columns, regression)
    else:
        raise RpbError(
            f"Give a file, a frame, or labels and predictions, not one {type(data).__name__} alone."
        )
    arrays = {"labels": y, "predictions": predictions, "scores": scores, "passed": passed}
    unpaired = frames.other_indexes(**arrays, groups=groups, subgroups=subgroups)
    return dataclasses.replace(
        columns,
        **with_given_columns(columns, len(columns.labels.codes), groups, subgroups),
        declarations=declarations,
        doubts=(*unpaired, *columns.doubts),
    )


def _refuse_given(arguments: Mapping[str, object], reason: str) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if given:
        raise RpbError(f"{given[0]} {reason}: leave it out.")


def _of_passed_arrays(passed: Any) -> Columns:
    named = frames.named(passed, "passed")
    _check_one_or_two(named)
    rows = None
    outcomes = {}
    for name, values in named.items():
        raw = frames.one_column(values, name, rows)
        rows = len(raw)
        outcomes[name] = pass_fail.read_outcomes(_classes_in(raw, name, True), name)
    return Columns("arrays", None, pass_fail.expect_passes(rows or 0), outcomes)


def _of_passed_table(table: Any, options: ReadOptions, passed_columns: Any) -> Columns:
    names = _names(passed_columns)
    raw = _read_named_columns(table, names, options)
    outcomes = {name: pass_fail.read_outcomes(_classes_in(raw, name, True), name) for name in names}
    columns = Columns(_name_source(table), None, pass_fail.expect_passes(len(raw)), outcomes)
    return _add_other_columns(columns, raw, names, options)


def _of_arrays(y: Any, predictions: Any, scores: Any, regression: bool) -> Columns:
    name = frames.name_of(y, DEFAULT_LABEL_COLUMN)
    named = {} if predictions is None else frames.named(predictions, _DEFAULT_COLUMN)
    if predictions is not None:
        _check_one_or_two(named)
    if regression:
        with refusing((ValueError,), "The labels are not numbers", "a regression needs them"):
            targets = labels.as_labels(y, name).astype(np.float64)
        return Columns("arrays", name, *_of_regression(targets, name, _numbers(named)))
    labels.check_one_a_row(frames.shape_of(y))
    for shape in (shape for shape in map(frames.shape_of, named.values()) if shape[1:] > (1,)):
        raise RpbError(
            f"The predictions have shape {shape}. If they are probabilities, {NOT_CLASSES}. To "
            "compare two models, give a dict of two arrays."
        )
    coded = _classes_in(frames.one_column(y, name), name)
    n, by_class = len(coded.codes), None
    answers = {k: _classes_in(frames.one_column(v, k, n), k, True) for k, v in named.items()}
    if scores is not None:
        if not frames.is_frame(scores):
            raise RpbError("scores must say whose they are: give dict(zip(classes, scores.T)).")
        by_class = _numbers(frames.named(scores, ""))
        if {numbers.shape for numbers in by_class.values()} != {(n,)}:
            raise RpbError(f"Each class needs {n:,} scores, one for each label.")
    return Columns("arrays", name, coded, answers, scores=by_class)


def _of_table(
    table: Any, options: ReadOptions, prediction_columns: Any, score_columns: Any, regression: bool
) -> Columns:
    by_class = None if score_columns is None else score_columns_named(score_columns)
    predictions = [] if by_class and prediction_columns is None else _names(prediction_columns)
    label = options.label_column or DEFAULT_LABEL_COLUMN
    names = [label, *predictions, *(by_class or {}).values()]
    raw = unlabelled.leave_out(_read_named_columns(table, names, options), column_key(label))
    if regression:
        targets, *outputs = parse(raw, map(column_key, [label, *predictions])).columns.values()
        if targets.texts:
            raise RpbError(
                f"{raw.source}: column {quote(label)} holds texts ({listing(targets.texts, 3)}), "
                "but a regression needs numbers."
            )
        numbers = {name: c.numbers for name, c in zip(predictions, outputs, strict=True)}
        y, answers = _of_regression(targets.numbers, label, numbers)
    else:
        y, answers = _classes_in(raw, label), {n: _classes_in(raw, n, True) for n in predictions}
    scores = None if by_class is None else scores_in(raw, by_class)
    columns = Columns(_name_source(table), label, y, answers, scores=scores, score_columns=by_class)
    return _add_other_columns(columns, raw, names, options)


def _name_source(table: Any) -> str:
    return "a table in memory" if frames.is_frame(table) else resolve_path(table).absolute().name


def _read_named_columns(table: Any, names: Sequence[str], options: ReadOptions) -> RawTable:
    """The table, with these columns and those of its groups and subgroups."""
    usable = {*COLUMN_OPTIONS, "missing"}
    if not frames.is_frame(table):
        usable = {*COLUMN_OPTIONS, *FILE_OPTIONS}.intersection(_table_options(table))
    unusable = options.given().keys() - usable
    if unusable:
        raise RpbError(
            f"--{min(unusable)} has no meaning for the predictions in {_name_source(table)}: leave "
            "it out."
        )
    names = [*names, *filter(None, [options.group_column])]
    if len(set(map(column_key, names))) < len(names):
        raise RpbError(
            f"The columns {listing(names)} must all be different: one column cannot hold two of "
            "the labels, the groups and the predictions."
        )

    def is_identifier(name: str) -> bool:
        return not options.group_column and clusters.looks_like_identifier(name)

    names += items_of(options.subgroup_columns)
    return _check_has(read_table(table, names, options, is_identifier), names)


def _add_other_columns(
    columns: Columns, raw: RawTable, names: Sequence[str], options: ReadOptions
) -> Columns:
    """Adds the groups, the subgroups, and as inputs all columns but those and `names`."""
    group = options.group_column or None
    subgroups = {column_key(name): name for name in items_of(options.subgroup_columns)}
    return dataclasses.replace(
        columns,
        group_column=group,
        groups=None if group is None else roles.groups_in(raw, column_key(group)),
        subgroups={name: roles.subgroups_in(raw, key) for key, name in subgroups.items()},
        table=parse_other_columns(raw, set(map(column_key, filter(None, [*names, group])))),
        doubts=tuple(raw.notes.doubts),
    )


def parse_other_columns(raw: RawTable, left_out: Collection[str]) -> Table:
    """All columns but those with these keys, to search for copies; none if the table is large."""
    others = sorted(raw.by_key.keys() - left_out)
    if SKIPPED in raw.faults.values() or limits.is_large(len(raw) * len(others)):
        others = []
    return parse_as_codes(raw, list(filter(raw.is_readable, others)))


def parse_as_codes(raw: RawTable, keys: Sequence[str]) -> Table:
    """Columns that are only compared, so that no doubt about a decimal mark refuses them."""
    return parse(raw, keys, Parsing(categorical=frozenset(keys)))


def doubt_picked_rows(names: Collection[str], differs: np.ndarray) -> Iterator[Doubt]:
    """Models that disagree on every row were not sampled at random."""
    if len(differs) >= _FEWEST_DISAGREEMENTS and differs.all():
        yield Doubt(
            f"The predictions {listing(names)} differ on every row, so the rows seem to be picked: "
            "give all rows of the sample, also those on which they agree",
            "random_sample",
        )


def load_columns(
    source: Any, names: Sequence[str], *, with_gaps: Collection[str] = (), **options: Any
) -> dict[str, Coded]:
    """Reads some columns of a table as labels, with their spelling, and skips the others.

    Args:
      source: A table file that `load` reads, a frame, a pyarrow table or a dict of columns.
      names: The columns.
      with_gaps: The names of those that may have missing values, which the others may not.
      **options: The fields of `ReadOptions`.

    Returns:
      For each name, `values` and `codes`: the column's different labels in order of appearance
      (None if missing), and for each row the position of its label among them.
    """
    if not isinstance(names, list | tuple) or not names or {type(n) for n in names} != {str}:
        raise RpbError(f"names must be a list of column names, not {quote(names)}.")
    raw = _check_has(read_table(source, names, ReadOptions.parse(options), lambda _: False), names)
    doubts.refuse(raw.notes.doubts, raw.options.given())
    return {name: _classes_in(raw, name, name in with_gaps) for name in names}


def read_table(
    source: Any, names: Sequence[str], options: ReadOptions, is_wanted: Callable[[str], bool]
) -> RawTable:
    """A frame or a file. Of a large file, only the named and the wanted columns are kept."""
    if frames.is_frame(source):
        return frames.read(source, "The table", options)
    keys = set(map(column_key, names))

    def is_needed(name: str) -> bool:
        return column_key(name) in keys or is_wanted(name)

    _table_options(source)
    # A header is recognised by the label column's name, or by the first one that must be there.
    if names and column_key(options.label_column or "") not in keys:
        options = dataclasses.replace(options, label_column=names[0])
    return table_files.read(resolve_path(source), [options], is_needed=is_needed)


def _check_has(raw: RawTable, names: Sequence[str]) -> RawTable:
    absent = [name for name in names if column_key(name) not in raw.by_key]
    if absent:
        raise RpbError(f"{raw.source} has no column {quote(absent[0])}: name one of {raw.choices}.")
    return raw


def _table_options(source: Any) -> tuple[str, ...]:
    if kinds.kind_of(source) not in kinds.TABLES:
        raise RpbError(f"{source} is no table: give a .csv, .xlsx, .jsonl or .parquet file.")
    return kinds.usable_options(source)


def _classes_in(raw: RawTable, name: str, may_be_missing: bool = False) -> Coded:
    column = parse_labels(raw, column_key(name), may_be_missing=may_be_missing)
    return column.merged(labels.class_key)


def scores_in(raw: RawTable, columns: Mapping[str, str]) -> dict[str, np.ndarray]:
    """By class, the numbers of its column, read as those among a run's inputs are."""
    keys = {name: raw.key_of(column, "score_columns") for name, column in columns.items()}
    found = parse(raw, keys.values()).columns
    return {name: found[key].numbers for name, key in keys.items()}


def _numbers(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    with refusing((ValueError, TypeError), f"{listing(arrays)} must be numbers", "give one a row"):
        return {n: np.ma.filled(np.ma.asarray(a, np.float64), np.nan) for n, a in arrays.items()}


def _of_regression(
    targets: np.ndarray, label: str, answers: Mapping[str, np.ndarray]
) -> tuple[Coded, dict[str, Coded]]:
    values, codes = np.unique(labels.as_labels(targets, label), return_inverse=True, axis=0)
    columns = {}
    for name, numbers in answers.items():
        if numbers.shape[:1] != (n := len(targets),) or not numbers.size:
            raise RpbError(f"{quote(name)} needs a prediction for each of the {n:,} labels.")
        outputs = np.where(np.isfinite(numbers), numbers, np.nan).reshape(n, -1)
        if (missing := np.isnan(outputs).any(1).sum()) == n:
            raise RpbError(f"No prediction in {quote(name)} is a number, as a regression needs.")
        if missing:
            warn(
                f"{missing:,} of {n:,} predictions in {quote(name)} are missing or no finite "
                "number; they count as the largest loss."
            )
        columns[name] = Coded(outputs, np.arange(n))
    return Coded(values, codes.ravel()), columns


def _names(given: Any) -> list[str]:
    names = items_of(given) if isinstance(given, str) else given
    names = [_DEFAULT_COLUMN] if names is None else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise RpbError(f"--prediction_columns must be names of columns, not {quote(given)}.")
    _check_one_or_two(names)
    return list(names)


def _check_one_or_two(names: Collection[str]) -> None:
    if len(names) not in (1, 2):
        raise RpbError(
            f"There are {len(names)} columns of predictions: give one, or two to compare. If they "
            f"are the probabilities of the classes, {NOT_CLASSES}."
        )


def score_columns_named(given: Any) -> dict[str, str]:
    """By class, its column, from a dict or a text such as "Yes=p_yes,No=p_no"."""
    if isinstance(given, Mapping):
        pairs = [[str(name), column] for name, column in given.items()]
    else:
        items = items_of(given) if isinstance(given, str) else ()
        pairs = [[part.strip() for part in item.rsplit("=", 1)] for item in items]
    is_named = all(len(pair) == 2 and isinstance(pair[1], str) and all(pair) for pair in pairs)
    if not pairs or not is_named or len({pair[0] for pair in pairs}) < len(pairs):
        raise RpbError(
            "--score_columns names each class once, with its column, as in Yes=p_yes,No=p_no, not "
            f"{quote(given)}."
        )
    return {pair[0]: pair[1] for pair in pairs}
