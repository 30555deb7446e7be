"""One look at the data of every command: what was read, and what may void a certificate."""

import collections
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.data import hashing, labels, suspicions
from rpb_jax.data.dataset import Dataset, Inputs, Several
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.encoding.profile import ColumnProfile
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import Notes, listing, quote, warn
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import Table

# Hears of each `Reading` at the level DEBUG. The commands print what it hears.
LOG = logging.getLogger("rpb_jax.data")
_ONE = {"categories": "category"} | {
    kind: kind[:-1] for kind in ("numbers", "dates", "groups", "subgroups", "predictions", "scores")
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What was understood of a file, a frame or arrays. Printing it gives a few lines.

    Attributes:
      source: The data's name.
      form: How they are written: the encoding, the sheet or the parts, and where the header is.
      rows: The rows, or pictures, that were used.
      left_out: By reason, how many others were found.
      groups: The number of independent groups that the rows form, if they have groups.
      label: What the labels are called, if they have a name.
      classes: How many rows have each class; empty for a regression, and without labels.
      columns: The names of a table's columns by what they became, such as "numbers" or "ignored".
      test_rows: The rows of a test set that came with them.
      warnings: The doubts that came up in reading and inspecting them.
      profile: By column, its gaps, unknown categories and range, for `check` to compare with.
    """

    source: str
    form: tuple[str, ...]
    rows: int
    left_out: dict[str, int] = dataclasses.field(default_factory=dict)
    groups: int | None = None
    label: str | None = None
    classes: dict[str, int] = dataclasses.field(default_factory=dict)
    columns: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    test_rows: int = 0
    warnings: tuple[str, ...] = ()
    profile: dict[str, ColumnProfile] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Read {quote(self.source)}: {', '.join(self.form)}."
        left_out = sum(self.left_out.values())
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.left_out.items())
        yield (
            f"Rows: {self.rows + left_out:,} found, {self.rows:,} used, {left_out:,} left out"
            + f" ({reasons})" * bool(reasons)
            + "."
            + (
                f" They form {self.groups:,} groups; one row of each is scored."
                if self.groups
                else ""
            )
            + f" The test set has {self.test_rows:,} more." * bool(self.test_rows)
        )
        name = "Label" if self.label is None else f"Label {quote(self.label)}"
        if self.classes:
            shown = [f"{quote(label)} ({n:,})" for label, n in list(self.classes.items())[:10]]
            more = ", …" * (len(self.classes) > len(shown))
            yield f"{name}: {len(self.classes):,} classes, {', '.join(shown)}{more}."
        elif self.label is not None:
            yield f"{name}: numbers."
        if self.columns:
            kinds = (
                f"{len(names):,} {kind if names[1:] else _ONE.get(kind, kind)} "
                f"({listing(names, 12 if kind == 'ignored' else 3)})"
                for kind, names in self.columns.items()
            )
            yield f"Columns: {', '.join(kinds)}."


def inspect(dataset: Dataset, *, is_for_training: bool = True) -> tuple[str, ...]:
    """Gives every warning that applies, unless this data set has had them, and returns them.

    Args:
      dataset: The examples. For stored predictions, its inputs are the table's other columns.
      is_for_training: Whether a model will learn from these inputs.
    """
    if not dataset._doubts:
        dataset._doubts.append(tuple(_doubts(dataset, is_for_training)))
        for message in dataset._doubts[0]:
            warn(message)
    return dataset._doubts[0]


def _doubts(dataset: Dataset, is_for_training: bool) -> Iterator[str]:
    x = dataset.x
    if dataset.groups is not None:
        yield from suspicions.groups_spelled_twice(dataset.groups)
    if isinstance(x, Table):
        yield from suspicions.rows_of_totals(x)
        if not x.keys:
            return
        if dataset.groups is None and is_for_training:
            yield from suspicions.repeated_identifiers(x)
    hashes = hashing.row_hashes(dataset)
    yield from suspicions.copies(dataset, hashes)
    yield from suspicions.shared_with_test(dataset, hashes)
    if is_for_training:
        yield from suspicions.columns_that_give_the_label_away(x, dataset.y)


def of_examples(dataset: Dataset, encoder: Encoder, more: Sequence[str] = ()) -> Reading:
    """The account of labelled examples, as this encoder takes them. Gives `more` warnings too."""
    doubts = inspect(dataset)
    for message in more:
        warn(message)
    roles = {"label": encoder.label_column, "groups": dataset.group_column}
    if isinstance(dataset.x, Table):
        roles["label"] = dataset.x.options.label_column
    reading = _of_inputs(dataset.name, dataset.x, encoder, roles, dataset.subgroups)
    values, counts = np.unique(dataset.y, return_counts=True)
    test_notes = notes_of(dataset.x_test).warnings if dataset.x_test is not None else ()
    return dataclasses.replace(
        reading,
        groups=None if dataset.groups is None else len(dataset.groups.values),
        label=roles["label"] or ("y" if encoder.classes is None else None),
        classes={} if encoder.classes is None else class_counts(values, counts, encoder.classes),
        test_rows=0 if dataset.y_test is None else len(dataset.y_test),
        warnings=(*reading.warnings, *test_notes, *doubts, *more),
    )


def of_inputs(name: str, x: Inputs, encoder: Encoder) -> Reading:
    """The account of the inputs that an encoder uses to predict. They need not be independent."""
    for message in suspicions.rows_of_totals(x) if isinstance(x, Table) else ():
        warn(message)
    return _of_inputs(name, x, encoder, {}, {})


def announced(reading: Reading) -> Reading:
    """The reading, after telling `LOG` of it."""
    LOG.debug("%s", reading)
    return reading


def class_counts(
    values: np.ndarray, counts: np.ndarray, classes: Sequence[Label]
) -> dict[str, int]:
    """How many rows each class has, given how many each different label has."""
    names = [*map(str, classes), "(no class)"]
    found = collections.Counter(dict.fromkeys(names[:-1], 0))
    for position, count in zip(labels.class_positions(values, classes), counts, strict=True):
        found[names[position]] += int(count)
    return dict(found)


def notes_of(x: Inputs) -> Notes:
    """What the reader of these inputs noted."""
    if isinstance(x, np.ndarray | Several):
        arrays = x.arrays if isinstance(x, Several) else [x]
        return Notes([f"{array.dtype} of shape {array.shape}" for array in arrays])
    return x.raw.notes if isinstance(x, Table) else x.notes


def of_source(name: str, x: Inputs, kinds: Mapping[str, str]) -> Reading:
    """The account of any inputs. `kinds` says what a table's columns became, by their keys."""
    notes, columns = notes_of(x), collections.defaultdict[str, Any](tuple)
    for column in x.raw.names if isinstance(x, Table) else ():
        columns[kinds.get(column_key(column), "ignored")] += (column,)
    return Reading(
        source=name,
        form=tuple(notes.form),
        rows=len(x),
        left_out=dict(+notes.left_out),
        columns={k: columns[k] for k in sorted(columns, key="ignored".__eq__) if k != "label"},
        warnings=tuple(notes.warnings),
    )


def _of_inputs(
    name: str, x: Inputs, encoder: Encoder, roles: Mapping[str, str | None], subgroups: Mapping
) -> Reading:
    kinds = {column_key(column): "subgroups" for column in subgroups}
    kinds |= {column_key(column): role for role, column in roles.items() if column}
    return of_source(name, x, kinds | encoder._kinds)
