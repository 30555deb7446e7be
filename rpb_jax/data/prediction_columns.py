"""Reads the labels and the stored predictions of a model that was trained elsewhere.

They come as a table or as arrays, and the predictions are classes, scores, a regression's numbers,
or passes and fails. All of these become one `PredictionColumns`.
"""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import clusters, doubts, labels, named_columns, pass_fail, roles, unlabelled
from rpb_jax.data.dataset import join_given_groups
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, itemize, quote, refuse_on, warn
from rpb_jax.data.named_columns import COLUMN_OPTIONS, FILE_OPTIONS, read_class_column
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, split_items
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.prediction_scores import ADVICE_FOR_SCORES, parse_score_columns, read_scores
from rpb_jax.data.readers import frames, kinds
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import RawTable, Table

_DEFAULT_PREDICTION_COLUMN = "prediction"


@dataclasses.dataclass(frozen=True)
class PredictionColumns:
    """Labels and predictions as their source spells them, with any groups and subgroups.

    Attributes:
      source: The file's name, or words for data in memory.
      label_column: What the labels are called; None for passes and fails.
      labels: The true labels. A regression's `values` are an array of numbers.
      predictions: By the name of each of at most two models, its classes, its numbers, or its
        passes and fails. Empty if there are only scores.
      group_column: What the groups are called, if there are any.
      groups: The group of each row.
      subgroups: By its name, each column whose values get claims of their own.
      table: The table's other columns, by which copies are found. None for arrays.
      scores: By class, a number for each row. They decide the answers, unless there are
        `predictions` too.
      score_columns: By class, the table's column that its scores came from.
      declarations: The options `copies` and `assume`, as far as they were given.
      doubts: Reasons to refuse the source as ambiguous, unless a declaration settles them.
      is_held_out: Whether these rows were held out from data that have been searched for copies
        already, as the scikit-learn estimator does.
    """

    source: str
    label_column: str | None
    labels: Coded
    predictions: dict[str, Coded]
    group_column: str | None = None
    groups: Coded | None = None
    subgroups: dict[str, Coded] = dataclasses.field(default_factory=dict)
    table: Table | None = None
    scores: dict[str, np.ndarray] | None = None
    score_columns: dict[str, str] | None = None
    declarations: dict[str, str] = dataclasses.field(default_factory=dict)
    doubts: tuple[Doubt, ...] = ()
    is_held_out: bool = False

    @property
    def is_pass_fail(self) -> bool:
        """Whether the rows say if a model passed, and have no labels."""
        return self.label_column is None

    @property
    def n_rows(self) -> int:
        """The number of rows, before any copies or further rows of a group are left out."""
        return len(self.labels.codes)


def read_prediction_columns(
    data: Any,
    *,
    prediction_columns: str | Sequence[str] | None = None,
    score_columns: str | Mapping[Any, str] | None = None,
    scores: Any = None,
    passed_columns: str | Sequence[str] | None = None,
    passed: Any = None,
    groups: Any = None,
    subgroups: Any = None,
    regression: bool = False,
    **options: Any,
) -> PredictionColumns:
    """Reads stored predictions in any of their forms, and refuses arguments of another form.

    `data` is a table, the pair (labels, predictions), the labels beside `scores`, or None beside
    `passed`. `regression` says that labels and predictions are numbers. `certify_predictions`
    describes the other arguments.
    """
    declared = {name: options.pop(name, None) for name in doubts.DECLARATION_OPTIONS}
    declarations = ReadOptions.parse(declared).given()
    read_options = ReadOptions.parse(options)
    if regression and (scores is not None or score_columns is not None):
        raise RpbError("A regression has no scores: its predictions are its numbers.")
    is_pair = isinstance(data, tuple) and len(data) == 2
    is_file = isinstance(data, str | os.PathLike)
    is_table = is_file or frames.is_frame(data)
    y, predictions = data if is_pair else (data, None)
    for_tables = {
        **options,
        "prediction_columns": prediction_columns,
        "score_columns": score_columns,
    }

    if passed is not None:
        unused = {**for_tables, "data": data, "scores": scores, "passed_columns": passed_columns}
        _refuse_arguments(unused, "has no meaning beside passed")
        columns = _read_pass_fail_arrays(passed)
    elif passed_columns is not None:
        if not is_table:
            raise RpbError("passed_columns is for a file or a frame: give arrays as `passed`.")
        unused = {
            "label_column": options.get("label_column"),
            "prediction_columns": prediction_columns,
            "score_columns": score_columns,
            "scores": scores,
        }
        _refuse_arguments(unused, "has no meaning beside passed_columns")
        columns = _read_pass_fail_table(data, read_options, passed_columns)
    elif is_pair or scores is not None:
        _refuse_arguments(for_tables, "is for a file or a frame, and these are arrays")
        if not is_pair and (is_file or _has_several_columns(y)):
            raise RpbError("A table holds its scores: name them in score_columns.")
        columns = _read_prediction_arrays(y, predictions, scores, regression)
    elif is_table:
        columns = _read_prediction_table(
            data, read_options, prediction_columns, score_columns, regression
        )
    else:
        raise RpbError(
            f"Give a file, a frame, or labels and predictions, not one {type(data).__name__} alone."
        )

    index_doubts = frames.doubt_differing_indexes(
        labels=y,
        predictions=predictions,
        scores=scores,
        passed=passed,
        groups=groups,
        subgroups=subgroups,
    )
    return dataclasses.replace(
        columns,
        **join_given_groups(columns, columns.n_rows, groups, subgroups),
        declarations=declarations,
        doubts=(*index_doubts, *columns.doubts),
    )


def _refuse_arguments(arguments: Mapping[str, object], reason: str) -> None:
    """Refuses the first of these arguments that is not None."""
    given = [name for name, value in arguments.items() if value is not None]
    if given:
        raise RpbError(f"{given[0]} {reason}: leave it out.")


def _read_pass_fail_arrays(passed: Any) -> PredictionColumns:
    """Reads one array of passes and fails, or a dict or frame of two."""
    by_model = frames.collect_named_arrays(passed, "passed")
    _check_one_or_two_models(by_model)
    n_rows = None
    passes = {}
    for name, values in by_model.items():
        raw = frames.read_as_one_column(values, name, n_rows)
        n_rows = len(raw)
        passes[name] = _read_pass_fail_column(raw, name)
    return PredictionColumns(
        "arrays",
        label_column=None,
        labels=pass_fail.label_all_as_pass(n_rows or 0),
        predictions=passes,
    )


def _read_pass_fail_table(
    table: Any, options: ReadOptions, passed_columns: str | Sequence[str]
) -> PredictionColumns:
    """Reads a table with a column of passes and fails for each of one or two models."""
    names = _list_model_columns(passed_columns)
    raw = _read_needed_columns(table, names, options)
    passes = {name: _read_pass_fail_column(raw, name) for name in names}
    y = pass_fail.label_all_as_pass(len(raw))
    columns = PredictionColumns(_name_table(table), label_column=None, labels=y, predictions=passes)
    return _add_other_columns(columns, raw, names, options)


def _read_pass_fail_column(raw: RawTable, name: str) -> Coded:
    return pass_fail.read_passes(read_class_column(raw, name, may_be_missing=True), name)


def _read_prediction_arrays(
    y: Any, predictions: Any, scores: Any, regression: bool
) -> PredictionColumns:
    """Reads an array of labels, with the predictions of one or two models, or scores, or both."""
    label_column = frames.get_series_name(y, DEFAULT_LABEL_COLUMN)
    by_model = {}
    if predictions is not None:
        by_model = frames.collect_named_arrays(predictions, _DEFAULT_PREDICTION_COLUMN)
        _check_one_or_two_models(by_model)
    if regression:
        with refuse_on((ValueError,), "The labels are not numbers", "a regression needs them"):
            targets = labels.as_labels(y, label_column).astype(np.float64)
        true, answers = _code_regression(targets, label_column, _convert_to_floats(by_model))
        return PredictionColumns("arrays", label_column, true, answers)

    labels.check_one_a_row(frames.find_shape(y))
    matrices = [values for values in by_model.values() if _has_several_columns(values)]
    if matrices:
        raise RpbError(
            f"The predictions have shape {frames.find_shape(matrices[0])}. If they are "
            f"probabilities, {ADVICE_FOR_SCORES}. To compare two models, give a dict of two arrays."
        )
    true = read_class_column(frames.read_as_one_column(y, label_column), label_column)
    n_rows = len(true.codes)
    answers = {}
    for name, values in by_model.items():
        raw = frames.read_as_one_column(values, name, n_rows)
        answers[name] = read_class_column(raw, name, may_be_missing=True)
    by_class = None if scores is None else _read_score_arrays(scores, n_rows)
    return PredictionColumns("arrays", label_column, true, answers, scores=by_class)


def _read_score_arrays(scores: Any, n_rows: int) -> dict[str, np.ndarray]:
    """Reads a dict or frame that has `n_rows` scores for each class, as floats by class."""
    if not frames.is_frame(scores):
        raise RpbError("scores must say whose they are: give dict(zip(classes, scores.T)).")
    by_class = _convert_to_floats(frames.collect_named_arrays(scores, ""))
    if {numbers.shape for numbers in by_class.values()} != {(n_rows,)}:
        raise RpbError(f"Each class needs {n_rows:,} scores, one for each label.")
    return by_class


def _read_prediction_table(
    table: Any,
    options: ReadOptions,
    prediction_columns: str | Sequence[str] | None,
    score_columns: str | Mapping[Any, str] | None,
    regression: bool,
) -> PredictionColumns:
    """Reads a table of labels, with the predictions of one or two models, or scores, or both."""
    scored = None if score_columns is None else parse_score_columns(score_columns)
    has_only_scores = scored is not None and prediction_columns is None
    models = [] if has_only_scores else _list_model_columns(prediction_columns)
    label_column = options.label_column or DEFAULT_LABEL_COLUMN
    names = [label_column, *models, *(scored or {}).values()]
    raw = _read_needed_columns(table, names, options)
    raw = unlabelled.leave_out_unlabelled(raw, make_column_key(label_column))
    if regression:
        true, answers = _read_regression_columns(raw, label_column, models)
    else:
        true = read_class_column(raw, label_column)
        answers = {name: read_class_column(raw, name, may_be_missing=True) for name in models}
    scores = None if scored is None else read_scores(raw, scored)
    columns = PredictionColumns(
        _name_table(table), label_column, true, answers, scores=scores, score_columns=scored
    )
    return _add_other_columns(columns, raw, names, options)


def _read_regression_columns(
    raw: RawTable, label_column: str, models: Sequence[str]
) -> tuple[Coded, dict[str, Coded]]:
    """Returns a table's targets, and each model's predicted numbers."""
    targets, *outputs = parse_columns(
        raw, map(make_column_key, [label_column, *models])
    ).columns.values()
    if targets.texts:
        raise RpbError(
            f"{raw.source}: column {quote(label_column)} holds texts "
            f"({itemize(targets.texts, most=3)}), but a regression needs numbers."
        )
    by_model = {name: column.numbers for name, column in zip(models, outputs, strict=True)}
    return _code_regression(targets.numbers, label_column, by_model)


def _name_table(table: Any) -> str:
    return "a table in memory" if frames.is_frame(table) else resolve_path(table).absolute().name


def _read_needed_columns(table: Any, names: Sequence[str], options: ReadOptions) -> RawTable:
    """Reads a table that must have these columns, and those of its groups and subgroups."""
    _refuse_options_for_other_tables(table, options)
    needed = list(names)
    if options.group_column:
        needed.append(options.group_column)
    if len(set(map(make_column_key, needed))) < len(needed):
        raise RpbError(
            f"The columns {itemize(needed)} must all be different: one column cannot hold two of "
            "the labels, the groups and the predictions."
        )
    needed += split_items(options.subgroup_columns)

    def may_hold_undeclared_groups(name: str) -> bool:
        return not options.group_column and clusters.looks_like_identifier(name)

    raw = named_columns.read_named_columns(table, needed, options, may_hold_undeclared_groups)
    named_columns.require_columns(raw, needed)
    return raw


def _refuse_options_for_other_tables(table: Any, options: ReadOptions) -> None:
    """Refuses options that mean nothing for this kind of table, such as a sheet for a .csv file."""
    if frames.is_frame(table):
        usable = {*COLUMN_OPTIONS, "missing"}
    else:
        named_columns.require_table_file(table)
        usable = {*COLUMN_OPTIONS, *FILE_OPTIONS}.intersection(kinds.list_usable_options(table))
    unusable = options.given().keys() - usable
    if unusable:
        raise RpbError(
            f"--{min(unusable)} has no meaning for the predictions in {_name_table(table)}: leave "
            "it out."
        )


def _add_other_columns(
    columns: PredictionColumns, raw: RawTable, names: Sequence[str], options: ReadOptions
) -> PredictionColumns:
    """Adds the table's groups and subgroups, and the columns by which copies are found.

    `names` are the columns that were read already: the labels, the predictions and the scores.
    """
    used_keys = {make_column_key(name) for name in names if name}
    group_column = options.group_column or None
    groups = None
    if group_column is not None:
        groups = roles.parse_groups(raw, make_column_key(group_column))
        used_keys.add(make_column_key(group_column))
    subgroup_names = {make_column_key(name): name for name in split_items(options.subgroup_columns)}
    return dataclasses.replace(
        columns,
        group_column=group_column,
        groups=groups,
        subgroups={name: roles.parse_subgroups(raw, key) for key, name in subgroup_names.items()},
        table=named_columns.parse_other_columns(raw, used_keys),
        doubts=tuple(raw.notes.doubts),
    )


def _has_several_columns(values: Any) -> bool:
    return frames.find_shape(values)[1:] > (1,)


def _convert_to_floats(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns each array in float64, with NaN where an entry is masked."""
    with refuse_on((ValueError, TypeError), f"{itemize(arrays)} must be numbers", "give one a row"):
        return {
            name: np.ma.filled(np.ma.asarray(values, np.float64), np.nan)
            for name, values in arrays.items()
        }


def _code_regression(
    targets: np.ndarray, label_column: str, by_model: Mapping[str, np.ndarray]
) -> tuple[Coded, dict[str, Coded]]:
    """Returns a regression's targets and each model's predictions as `Coded` columns.

    A model's `values` have the shape (rows, outputs), with NaN for what is no finite number.
    """
    values, codes = np.unique(labels.as_labels(targets, label_column), return_inverse=True, axis=0)
    n_rows = len(targets)
    answers = {}
    for name, numbers in by_model.items():
        if numbers.shape[:1] != (n_rows,) or not numbers.size:
            raise RpbError(f"{quote(name)} needs a prediction for each of the {n_rows:,} labels.")
        outputs = np.where(np.isfinite(numbers), numbers, np.nan).reshape(n_rows, -1)
        n_missing = np.isnan(outputs).any(axis=1).sum()
        if n_missing == n_rows:
            raise RpbError(f"No prediction in {quote(name)} is a number, as a regression needs.")
        if n_missing:
            warn(
                f"{n_missing:,} of {n_rows:,} predictions in {quote(name)} are missing or no "
                "finite number; they count as the largest loss."
            )
        answers[name] = Coded(outputs, np.arange(n_rows))
    return Coded(values, codes.ravel()), answers


def _list_model_columns(given: str | Sequence[str] | None) -> list[str]:
    """Returns the one or two columns that a list, or a text with commas, names."""
    if given is None:
        return [_DEFAULT_PREDICTION_COLUMN]
    names = split_items(given) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise RpbError(f"--prediction_columns must be names of columns, not {quote(given)}.")
    _check_one_or_two_models(names)
    return list(names)


def _check_one_or_two_models(names: Collection[str]) -> None:
    """Refuses any other number of columns of predictions than one, or two to compare."""
    if len(names) not in (1, 2):
        raise RpbError(
            f"There are {len(names)} columns of predictions: give one, or two to compare. If they "
            f"are the probabilities of the classes, {ADVICE_FOR_SCORES}."
        )
