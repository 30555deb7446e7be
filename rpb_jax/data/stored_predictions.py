"""Reading labels and the predictions of a model that was trained elsewhere."""

import contextlib
import dataclasses
import hashlib
import os
import pathlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import (
    clusters,
    doubts,
    frames,
    inspection,
    labels,
    roles,
    shuffling,
    stored_numbers,
    stored_scores,
)
from rpb_jax.data.cells import Cells
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.frames import column_names, is_frame, other_indexes
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, listing, quote, warn
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions, items_of, joined
from rpb_jax.data.readers import kinds, table_files
from rpb_jax.data.spelling import MISSING_LABELS, NumeralReader, clean_text, column_key, is_marker
from rpb_jax.data.table import RawTable, Table, absent_column

DEFAULT_PREDICTION_COLUMN = "prediction"
# The fields of `ReadOptions` that name columns, and those that say how a file is written.
COLUMN_OPTIONS = ("label_column", "group_column", "subgroup_columns")
FILE_OPTIONS = ("missing", "delimiter", "decimal", "quotes", "encoding", "header_row", "sheet")

_MISSING = -1
_NOT_CLASSES = (
    "give them as scores (--score_columns), or turn them into classes first, with argmax or a "
    "threshold that was not chosen on these rows"
)

# Up to this size a table's other columns are read too, when copies are looked for.
_MOST_CELLS, _MOST_BYTES = 10**7, 2**28
_NOT_SEARCHED = "not searched for copies"
# Two models that disagree on so many rows, and agree on none, were not sampled at random.
_FEWEST_DISAGREEMENTS = 10


@dataclasses.dataclass(frozen=True)
class Columns:
    """Labels and predictions as their source spells them, with any groups and subgroups.

    The `values` of a regression's labels and predictions are arrays of numbers. `scores` has
    numbers by the name of their class. They decide the answers, unless there are `predictions` too.
    """

    source: str
    label_column: str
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


class CountedRows(NamedTuple):
    """One outcome for each independent example: every row, or one random row of each group.

    Attributes:
      labels: Shape (n,). Class indices; −1 for a label that is not among declared classes.
      predictions: For each column, shape (n,). Class indices; −1 for a missing prediction, and the
        number of classes for one that is no class. A regression has its numbers in both, and
        predictions of shape (n, outputs) with NaN for a missing one.
      subgroups: For each column, its values and every example's index among them.
      fingerprint: A hash of all rows, which does not depend on the file's format.
      scores: Shape (n, classes), if the model gave scores in place of predictions.
    """

    labels: np.ndarray
    predictions: dict[str, np.ndarray]
    subgroups: dict[str, Coded]
    fingerprint: str
    scores: np.ndarray | None = None

    def at(self, rows: np.ndarray | slice) -> "CountedRows":
        """Those of some rows."""
        return self._replace(
            labels=self.labels[rows],
            predictions={name: answers[rows] for name, answers in self.predictions.items()},
            subgroups={n: Coded(c.values, c.codes[rows]) for n, c in self.subgroups.items()},
            scores=None if self.scores is None else self.scores[rows],
        )


def read(
    data: Any,
    *,
    prediction_columns: str | Sequence[str] | None = None,
    score_columns: Any = None,
    scores: Any = None,
    groups: Any = None,
    subgroups: Any = None,
    regression: bool = False,
    **options: Any,
) -> Columns:
    """Reads a table, or the pair (labels, predictions). `certify_predictions` has the arguments."""
    declarations = ReadOptions.parse({n: options.pop(n, None) for n in doubts.OPTIONS}).given()
    settings = ReadOptions.parse(options)
    paired = (
        dict(zip(("labels", "predictions"), data, strict=False))
        if isinstance(data, tuple)
        else {"data": data}
    )
    unpaired = tuple(other_indexes(**paired, scores=scores, groups=groups, subgroups=subgroups))
    is_pair = isinstance(data, tuple) and len(data) == 2
    if scores is not None or score_columns is not None:
        if regression:
            raise RpbError("A regression has no scores: its predictions are its numbers.")
        if score_columns is not None and (is_pair or scores is not None):
            raise RpbError("score_columns is for a table, and scores for arrays: give one of them.")
    if is_pair or scores is not None:
        named_columns = prediction_columns is not None
        for name in [*settings.given(), *["prediction_columns"] * named_columns]:
            raise RpbError(f"{name} is for a file or a frame, and these are arrays: leave it out.")
    if scores is not None and is_pair:
        columns = _from_arrays(*data)
        numbers = stored_scores.given(scores, len(columns.labels.codes))
        columns = dataclasses.replace(columns, scores=numbers)
    elif scores is not None:
        if isinstance(data, str | os.PathLike) or _shape(data)[1:] > (1,):
            raise RpbError("A table holds its scores: name them in score_columns.")
        name = frames.name_of(data, DEFAULT_LABEL_COLUMN)
        y = _array(name, data)
        columns = Columns("arrays", name, y, {}, scores=stored_scores.given(scores, len(y.codes)))
    elif is_pair:
        columns = _numbers_from_arrays(*data) if regression else _from_arrays(*data)
    elif score_columns is not None and (is_frame(data) or isinstance(data, str | os.PathLike)):
        by_class = stored_scores.columns_named(score_columns)
        beside = [] if prediction_columns is None else _prediction_names(prediction_columns)
        columns = _from_table(data, beside, settings, groups, list(by_class.values()))
        assert columns.table is not None
        numbers = stored_scores.from_table(columns.table.raw, by_class, settings)
        columns = dataclasses.replace(columns, scores=numbers, score_columns=by_class)
    elif is_frame(data) or isinstance(data, str | os.PathLike):
        columns = _from_table(data, _prediction_names(prediction_columns), settings, groups)
        if regression and columns.table is not None:
            names = columns.label_column, list(columns.predictions)
            y, answers = stored_numbers.from_table(columns.table.raw, *names, settings)
            columns = dataclasses.replace(columns, labels=y, predictions=answers)
    else:
        raise RpbError(
            f"Give a file, a frame, or labels and predictions, not one {type(data).__name__} alone."
        )
    if groups is not None:
        if columns.groups is not None:
            raise RpbError("groups and group_column both name the groups: give one of them.")
        name = frames.name_of(groups, "groups")
        columns = dataclasses.replace(columns, group_column=name, groups=_array(name, groups))
    named = columns.subgroups | ({} if subgroups is None else _named_arrays(subgroups, "subgroup"))
    n = len(columns.labels.codes)
    for name, column in (*columns.predictions.items(), *named.items(), ("groups", columns.groups)):
        if column is not None and len(column.codes) != n:
            raise RpbError(
                f"{quote(name)} has {len(column.codes):,} values for {n:,} labels: give one for "
                "each."
            )
    if columns.table is not None:
        unpaired += tuple(columns.table.raw.notes.doubts)
    return dataclasses.replace(columns, subgroups=named, declarations=declarations, doubts=unpaired)


def classes_of(columns: Columns, declared: Sequence[Any] | None) -> tuple[Label, ...]:
    """The declared classes; else those that have scores, or that occur among the labels."""
    if declared is None and columns.scores and len(columns.scores) > 1:
        declared = list(columns.scores)
    return labels.classes_of(labels.label_array(columns.labels.values), declared)


def inspected(
    columns: Columns, classes: Sequence[Label], are_declared: bool
) -> tuple[inspection.Reading, np.ndarray, tuple[str, ...]]:
    """Inspects the rows as a run's are: their account, those that count, and any open doubts."""
    values, codes = columns.labels
    groups = columns.groups and columns.groups.merged(labels.label_key)
    answers = _as_classes(columns, classes)
    if columns.declarations.get("copies") == "once" and not (columns.table and columns.table.keys):
        raise RpbError(
            "--copies=once knows copies by a table's other columns, and there are none, or too "
            "many to search: give each example once."
        )
    if (table := columns.table) is None:
        raised = tuple(clusters.groups_spelled_twice(groups)) if groups else ()
        found = inspection.Inspection(np.arange(len(codes)), raised)
        reading = inspection.Reading(source=columns.source, form=("in memory",), rows=len(codes))
    else:
        roles = {columns.label_column: "label", columns.group_column or "": "groups"}
        roles = dict.fromkeys(columns.subgroups, "subgroups") | roles
        roles |= dict.fromkeys(columns.predictions, "predictions")
        roles |= dict.fromkeys((columns.score_columns or {}).values(), "scores")
        by_key = {column_key(name): role for name, role in roles.items() if name}
        reading = inspection.of_source(columns.source, table, by_key)
        y = codes if classes else np.asarray(values)[codes]
        outcomes = [own != answers[0] for own in answers[1:]] + [*(columns.scores or {}).values()]
        dataset = Dataset(
            columns.source, table, y, groups=groups, read_options=columns.declarations
        )
        found = inspection.inspect(dataset, is_for_training=False, outcomes=outcomes[:2])
    raised, counts = (*columns.doubts, *found.doubts), {}
    if classes:
        sizes = np.bincount(codes[found.rows], minlength=len(values))
        counts = inspection.class_counts(labels.label_array(values), sizes, classes)
        raised += tuple(labels.doubts_about(classes))
    if (
        len(answers) == 3
        and len(codes) >= _FEWEST_DISAGREEMENTS
        and np.all(answers[1] != answers[2])
    ):
        raised += (
            Doubt(
                f"The predictions {listing(columns.predictions)} differ on every row, so the rows "
                "seem to be picked: give all rows of the sample, also those on which they agree",
                "random_sample",
            ),
        )
    remarks = () if are_declared else tuple(labels.lone_labels(counts))
    for message in remarks:
        warn(message)
    reading = dataclasses.replace(
        reading.counting(found, groups),
        label=columns.label_column,
        classes=counts,
        warnings=(*reading.warnings, *remarks),
    )
    left = doubts.unsettled(raised, columns.declarations, has_classes=are_declared)
    return reading, found.rows, left


def _as_classes(columns: Columns, classes: Sequence[Label]) -> list[np.ndarray]:
    """The labels and each column of predictions as class indices; nothing for a regression."""
    coded = [columns.labels, *columns.predictions.values()]
    # Probabilities in place of classes are refused later, and would take long here.
    if not classes or any(len(each.values) > 100 * len(classes) for each in coded):
        return []
    known = (["" if value is None else value for value in each.values] for each in coded)
    positions = (labels.class_positions(labels.label_array(each), classes) for each in known)
    return [found[each.codes] for found, each in zip(positions, coded, strict=True)]


def counted_rows(
    columns: Columns, classes: Sequence[Label], seed: int, counted: np.ndarray
) -> CountedRows:
    """Matches the `counted` rows with any classes, and keeps one random row of each group."""
    if classes:
        y = _class_indices(columns.labels, classes)
        answers = {name: _answers(name, c, classes) for name, c in columns.predictions.items()}
    else:
        y = np.asarray(columns.labels.values)[columns.labels.codes]
        answers = {name: np.asarray(c.values) for name, c in columns.predictions.items()}
    scores = None if columns.scores is None else stored_scores.by_class(columns.scores, classes)
    fingerprint = _digest("", [y, *answers.values(), *[scores] * (scores is not None)])
    rows: Any = slice(None)
    if len(counted) < len(y):
        rows, fingerprint = counted, _digest(fingerprint, [counted])
    if columns.groups is not None:
        # One patient under two spellings must not count as two independent ones.
        groups = columns.groups.merged(labels.label_key)
        fingerprint = _digest(fingerprint, [groups.codes])
        rows = shuffling.shuffled(counted, groups, seed, fingerprint).representatives
    # The subgroups come last into the hash, so that asking about them chooses no other rows.
    subgroups = {name: roles.as_subgroups(column) for name, column in columns.subgroups.items()}
    whole = _digest(fingerprint, [column.codes for column in subgroups.values()])
    outcomes = CountedRows(y, answers, subgroups, whole, scores).at(rows)
    if scores is None:
        return outcomes
    # Some first rows may be set aside, so their order must be random.
    return outcomes.at(shuffling.permutation(len(outcomes.labels), seed, fingerprint))


def _class_indices(column: Coded, classes: Sequence[Label]) -> np.ndarray:
    values, codes = column
    known = labels.class_positions(labels.label_array(values), classes)
    if (known < 0).all():
        raise RpbError(
            f"No label ({listing(values)}) is among the classes ({listing(classes)}): check them."
        )
    _warn_of(column, known < 0, "labels are not among the classes")
    return known[codes]


def _prediction_names(given: Any) -> list[str]:
    names = items_of(given) if isinstance(given, str) else given
    names = [DEFAULT_PREDICTION_COLUMN] if names is None else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise RpbError(f"--prediction_columns must be names of columns, not {quote(given)}.")
    _check_one_or_two(names)
    return list(names)


def _check_one_or_two(names: Sequence[Any]) -> None:
    if len(names) not in (1, 2):
        raise RpbError(
            f"There are {len(names)} columns of predictions: give one, or two to compare. If they "
            f"are the probabilities of the classes, {_NOT_CLASSES}."
        )


def _from_table(
    table: Any,
    predictions: list[str],
    settings: ReadOptions,
    groups: Any,
    scores: Sequence[str] = (),
) -> Columns:
    usable: Sequence[str] = (*COLUMN_OPTIONS, *FILE_OPTIONS)
    if is_frame(table):
        source, usable = "a table in memory", (*COLUMN_OPTIONS, "missing")
    else:
        source = pathlib.Path(table).absolute().name
        if kinds.kind_of(table) in kinds.TABLES:
            usable = [name for name in usable if name in kinds.usable_options(table)]
    for name in settings.given().keys() - usable:
        raise RpbError(f"--{name} has no meaning for the predictions in {source}: leave it out.")

    label, group = settings.label_column or DEFAULT_LABEL_COLUMN, settings.group_column or None
    complete = [label, *filter(None, [group])]
    keys = [column_key(name) for name in (*complete, *predictions, *scores)]
    if len(set(keys)) < len(keys):
        raise RpbError(
            f"The columns {listing([*complete, *predictions, *scores])} must all be different: "
            "one column cannot hold two of the labels, the groups and the predictions."
        )
    subgroups = list({column_key(n): n for n in items_of(settings.subgroup_columns)}.values())
    names = [*complete, *predictions, *subgroups]
    # With groups from elsewhere, no identifier need be read either.
    options = settings if groups is None else dataclasses.replace(settings, group_column="groups")
    found, raw = _read_columns(
        table, names, set(names) - set(complete), options, whole=True, unread=scores
    )
    others = tuple(sorted(raw.by_key.keys() - keys))
    if len(raw.row_numbers) * len(others) > _MOST_CELLS and _NOT_SEARCHED not in raw.notes.form:
        raw.notes.form.append(_NOT_SEARCHED)
    others = () if _NOT_SEARCHED in raw.notes.form else tuple(filter(raw.is_readable, others))
    roles = joined([*names, *scores])  # The inspection takes none of these for an identifier.
    return Columns(
        source,
        label,
        found[label],
        {name: found[name] for name in predictions},
        group,
        None if group is None else found[group],
        {name: found[name] for name in subgroups},
        # As codes, so that no doubt about a decimal mark refuses a column that is only compared.
        Table(raw, ReadOptions(categorical_columns=joined(others), subgroup_columns=roles), others),
    )


def _from_arrays(y: Any, predictions: Any) -> Columns:
    name = frames.name_of(y, DEFAULT_LABEL_COLUMN)
    labels.check_one_a_row(_shape(y))
    if is_frame(predictions):
        _check_one_or_two(column_names(predictions))
    elif len(shape := _shape(predictions)) == 2 and shape[1] > 1:
        raise RpbError(
            f"The predictions have shape {shape}. If they are probabilities, "
            f"{_NOT_CLASSES}. To compare two models, give a dict of two arrays."
        )
    named = _named_arrays(predictions, DEFAULT_PREDICTION_COLUMN)
    return Columns("arrays", name, _array(name, y, gaps=False), named)


def _numbers_from_arrays(y: Any, predictions: Any) -> Columns:
    name = frames.name_of(y, DEFAULT_LABEL_COLUMN)
    targets, answers = stored_numbers.from_arrays(y, name, predictions, DEFAULT_PREDICTION_COLUMN)
    _check_one_or_two(list(answers))
    return Columns("arrays", name, targets, answers)


def _named_arrays(arrays: Any, default: str) -> dict[str, Coded]:
    """One array, or a dict or frame of several. They may have gaps."""
    if not is_frame(arrays):
        arrays = {frames.name_of(arrays, default): arrays}
    names = column_names(arrays)
    return {str(name): _array(str(name), arrays[name], gaps=True) for name in names}


def _array(name: str, values: Any, *, gaps: bool = False) -> Coded:
    if _shape(values)[1:] == (1,):
        values = [row[0] for row in values] if isinstance(values, list) else np.ravel(values)
    return roles.given_labels(values, name, "The table", gaps_allowed=gaps).merged(labels.class_key)


def _shape(values: Any) -> tuple[int, ...]:
    """That of an array, or of a list of rows."""
    if isinstance(values, list) and values and isinstance(values[0], list | tuple | np.ndarray):
        return len(values), len(values[0])
    return tuple(getattr(values, "shape", ()))


def _answers(name: str, column: Coded, classes: Sequence[Label]) -> np.ndarray:
    """Each row's prediction, coded as `CountedRows` describes."""
    is_given = np.array([value is not None for value in column.values])
    given = [value for value in column.values if value is not None]
    if len(given) > 100 * len(classes) and _are_probabilities(given):
        raise _probabilities(name, given)  # Before millions of them are matched one by one.
    known = np.full(len(column.values), _MISSING, np.int32)
    known[is_given] = labels.class_positions(labels.label_array(given), classes)
    is_stray = (known < 0) & np.array(
        [value is not None and not is_marker(str(value), MISSING_LABELS) for value in column.values]
    )
    strays = [column.values[i] for i in np.flatnonzero(is_stray)]
    answered = [column.values[i] for i in np.flatnonzero(is_stray | (known >= 0))]
    if _are_probabilities(answered) and any(0 < number < 1 for number in _numbers(strays)):
        raise _probabilities(name, strays)
    if (known < 0).all():
        raise RpbError(
            f"No prediction in {quote(name)} ({listing(column.values, 4)}) is among the classes "
            f"({listing(classes)}): spell them as the labels are spelt. If they are scores, "
            f"{_NOT_CLASSES}."
        )
    known[is_stray] = len(classes)
    _warn_of(column, is_stray, f"predictions in {quote(name)} are no class")
    _warn_of(column, known == _MISSING, f"predictions in {quote(name)} are missing")
    return known[column.codes]


def _numbers(values: Sequence[Label]) -> list[float]:
    """Each value as a table's cell of inputs would be read; NaN if it is no number."""
    texts = [clean_text(value) for value in values if isinstance(value, str)]
    read = iter(NumeralReader(None, None).read(texts, None, decorated=False))
    return [next(read) if isinstance(value, str) else value for value in values]


def _are_probabilities(values: Sequence[Label]) -> bool:
    return all(0 <= number <= 1 for number in _numbers(values))


def _probabilities(name: str, values: Sequence[Label]) -> RpbError:
    return RpbError(
        f"{quote(name)} holds probabilities ({listing(values, 3)}), not classes: {_NOT_CLASSES}."
    )


def _warn_of(column: Coded, is_wrong: np.ndarray, problem: str) -> None:
    """`is_wrong` has an entry for each of the column's different values."""
    if is_wrong.any():
        values = [v for i in np.flatnonzero(is_wrong) if (v := column.values[i]) is not None]
        shown = f" ({listing(values, 4)})" if values else ""
        count, n = is_wrong[column.codes].sum(), len(column.codes)
        warn(f"{count:,} of {n:,} {problem}{shown}; they count as errors.")


def _digest(start: str, arrays: Sequence[Any]) -> str:
    digest = hashlib.sha256(f"{start} {len(arrays)}".encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array, "<f8" if array.dtype.kind == "f" else "<i4").data)
    return digest.hexdigest()


def load_columns(
    source: Any, names: Sequence[str], *, with_gaps: Collection[str] = (), **options: Any
) -> dict[str, Coded]:
    """Reads some columns of a table as labels, with their spelling, and skips the others.

    Args:
      source: A table file that `load` reads, a frame, a pyarrow table or a dict of columns.
      names: The columns.
      with_gaps: The names of those that may have gaps. In the others a gap is refused.
      **options: The fields of `ReadOptions`.

    Returns:
      For each name, `values` and `codes`: the column's different labels in order of appearance
      (None for a gap), and for each row the position of its label among them.
    """
    settings = ReadOptions.parse(options)
    columns, raw = _read_columns(source, names, with_gaps, settings)
    doubts.refuse(raw.notes.doubts, settings.given())
    return columns


def _read_columns(
    source: Any,
    names: Sequence[str],
    with_gaps: Collection[str],
    settings: ReadOptions,
    *,
    whole: bool = False,
    unread: Sequence[str] = (),
) -> tuple[dict[str, Coded], RawTable]:
    """`load_columns`, and the table, which holds the `unread` columns too.

    With `whole` it has all columns, unless it is too large.
    """
    if not isinstance(names, list | tuple) or not names or {type(n) for n in names} != {str}:
        raise RpbError(f"names must be a list of column names, not {quote(names)}.")
    keys = {name: column_key(name) for name in (*names, *unread)}
    if is_frame(source):
        raw = frames.read(source, "The table")
        found = raw.names
    elif kinds.kind_of(source) in kinds.TABLES:
        path = pathlib.Path(source).expanduser()
        # A header is recognised by the label column's name.
        settings = dataclasses.replace(settings, label_column=settings.label_column or names[0])
        raw, found = None, table_files.column_names(path, settings)
    else:
        raise RpbError(f"{source} is no table: give a .csv, .xlsx, .jsonl or .parquet file.")
    for name, key in keys.items():
        if key not in map(column_key, found):
            where, is_typed = (str(source), False) if raw is None else (raw.source, True)
            raise absent_column(where, name, None, found, is_typed)
    identifiers = [] if settings.group_column else filter(clusters.looks_like_identifier, found)
    suspects = [key for key in map(column_key, identifiers) if key not in keys.values()][:3]
    if raw is None:
        raw = table_files.read(path, settings, only={*keys.values(), *suspects})
    columns = {
        name: raw.read_labels(key, settings, gaps_allowed=name in with_gaps).merged(
            labels.class_key
        )
        for name, key in keys.items()
        if name in names
    }
    if whole and len(raw.cells) < len(found):
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")))
        if size <= _MOST_BYTES and len(raw.row_numbers) * len(found) <= _MOST_CELLS:
            # A fault in a column that is not needed must not stop the work.
            with contextlib.suppress(RpbError):
                every = set(map(column_key, found))
                others = table_files.read(path, settings, only=every, quietly=True)
                if len(others.row_numbers) == len(raw.row_numbers):
                    return columns, dataclasses.replace(raw, cells=others.cells)
        skipped = [Cells(name, None) for name in found if column_key(name) not in raw.by_key]
        raw = dataclasses.replace(raw, cells=[*raw.cells, *skipped])
        raw.notes.form.append(_NOT_SEARCHED)
    return columns, raw
