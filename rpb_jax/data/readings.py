"""The account of what was understood of a file, a frame or arrays, which commands print."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rpb_jax.base import same_values
from rpb_jax.data import (
    labels,
    totals,
    unlabelled,
)
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.doubts import format_list_flag
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.encoding.profile import ColumnProfile
from rpb_jax.data.inputs import Inputs, get_reader_notes
from rpb_jax.data.inspection import Inspection
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import itemize, quote, warn
from rpb_jax.data.shuffling import Units
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Table

# Each `Reading` is logged here at the level DEBUG. The command line prints these records.
LOG = logging.getLogger("rpb_jax.data")
_CLASSES_SHOWN = 10
_SINGULAR_OF_KIND = {
    "categories": "category",
    "numbers": "number",
    "dates": "date",
    "groups": "group",
    "subgroups": "subgroup",
    "predictions": "prediction",
    "scores": "score",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What was understood of a file, a frame or arrays. Printing it gives a few lines.

    Check it before you trust a certificate. A run stores it as `run.reading`, shows it in the
    report, and logs it to `rpb_jax.data` at the level DEBUG.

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
      warnings: What came up in reading them. They quote no cell.
      profile: By column, its missing values, unknown categories and range, for `check`.
      digest: One hash of all rows in any order, by which `check` knows them again.
      alike_within: The columns with many values within which labels are alike. A certificate is
        about new rows with the same values of these.
      decisive: The inputs that nearly decide the label alone.
      public_columns: Those whose values may be stored however rare they are.
      hidden_values: By column, how many values were too rare to be stored, if many were.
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
    digest: str | None = None
    alike_within: tuple[str, ...] = ()
    decisive: tuple[str, ...] = ()
    public_columns: tuple[str, ...] = ()
    hidden_values: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What a certificate on these rows takes for granted about new ones."""
        return same_values.state_same_values_assumptions(self.alike_within)

    @property
    def rows_found(self) -> int:
        """The rows that were used, and those that were left out."""
        return self.rows + sum(self.left_out.values())

    def counting(self, found: Inspection, groups: Coded | None) -> "Reading":
        """Returns this account with what an inspection found, and with copies as left out."""
        left_out = dict(self.left_out)
        n_copies = self.rows - len(found.rows)
        if n_copies:
            left_out["copies"] = n_copies
        return dataclasses.replace(
            self,
            rows=len(found.rows),
            left_out=left_out,
            groups=None if groups is None else len(np.unique(groups.codes[found.rows])),
            digest=found.copies.digest,
            alike_within=found.alike_within,
            decisive=found.decisive,
        )

    def __str__(self) -> str:
        return "\n  ".join(self._write_lines())

    def _write_lines(self) -> Iterator[str]:
        """Yields the lines to print, leaving out those that would have nothing to say."""
        yield f"Read {quote(self.source)}: {', '.join(self.form)}."
        yield self._describe_rows()
        if self.classes or self.label is not None:
            yield self._describe_label()
        if self.columns:
            kinds = (_describe_columns_of_kind(kind, names) for kind, names in self.columns.items())
            yield f"Columns: {', '.join(kinds)}."
        if self.decisive:
            yield f"Nearly deciding the label alone: {itemize(self.decisive)}."
        if self.alike_within:
            yield (
                f"Labels are alike within the values of {itemize(self.alike_within)}, so nothing "
                "is certified about other values."
            )
        if self.public_columns:
            yield (
                f"Declared public, so stored however rare: {itemize(self.public_columns, most=12)}."
            )
        if self.hidden_values:
            yield self._describe_hidden_values()

    def _describe_rows(self) -> str:
        """Writes the line that counts the rows: found, used and left out, and any groups."""
        left_out = sum(self.left_out.values())
        text = f"Rows: {self.rows_found:,} found, {self.rows:,} used, {left_out:,} left out"
        reasons = [f"{reason}: {count:,}" for reason, count in self.left_out.items()]
        text += f" ({', '.join(reasons)})." if reasons else "."
        if self.groups:
            text += f" They form {self.groups:,} groups; one row of each is scored."
        if self.test_rows:
            text += f" The test set has {self.test_rows:,} more."
        return text

    def _describe_label(self) -> str:
        """Writes the line that names the label, with its first classes and their sizes."""
        name = "Label" if self.label is None else f"Label {quote(self.label)}"
        if not self.classes:
            return f"{name}: numbers."
        shown = [f"{quote(label)} ({count:,})" for label, count in self.classes.items()]
        if len(shown) > _CLASSES_SHOWN:
            shown = [*shown[:_CLASSES_SHOWN], "…"]
        return f"{name}: {len(self.classes):,} classes, {', '.join(shown)}."

    def _describe_hidden_values(self) -> str:
        """Writes the line on values too rare to be stored, with the flag that lifts that rule."""
        counts = (f"{n:,} values of {quote(name)}" for name, n in self.hidden_values.items())
        flag = format_list_flag("public_columns", [*self.public_columns, *self.hidden_values])
        return (
            f"Too rare to be stored or learnt from: {', '.join(counts)}. If a column names no "
            f"people, {flag} lifts that rule; choose it before you see any result."
        )


def _describe_columns_of_kind(kind: str, names: Sequence[str]) -> str:
    """Writes a phrase such as "2 numbers ('amount', 'rate')". It names more ignored columns."""
    noun = kind if len(names) > 1 else _SINGULAR_OF_KIND.get(kind, kind)
    most_shown = 12 if kind == "ignored" else 3
    return f"{len(names):,} {noun} ({itemize(names, most_shown)})"


def make_reading_of_examples(dataset: Dataset, encoder: Encoder, found: Inspection) -> Reading:
    """Makes the printed account of labelled examples: their rows, classes and columns.

    The encoder tells what each column became, and `found` which rows count.
    """
    x = dataset.x
    label = _find_label_name(x) if isinstance(x, Table) else encoder.label_column
    kinds = name_column_roles(label, dataset.group_column, dataset.subgroups) | encoder._kinds
    reading = make_reading_of_source(dataset.name, x, kinds).counting(found, dataset.groups)
    left_out = dict(reading.left_out)
    if dataset.n_unlabelled:
        left_out[unlabelled.UNLABELLED_REASON] = dataset.n_unlabelled
    if not label:
        # Without a name, a regression's labels would have no line.
        label = "y" if encoder.classes is None else None
    test_warnings = () if dataset.x_test is None else get_reader_notes(dataset.x_test).warnings
    return dataclasses.replace(
        reading,
        left_out=left_out,
        public_columns=encoder.public_columns,
        hidden_values=encoder.hidden_values,
        label=label,
        classes=_count_labels_by_class(dataset.y[found.rows], encoder.classes),
        test_rows=len(found.copies.test_rows),
        warnings=(*reading.warnings, *test_warnings),
    )


def narrow_to_subset(reading: Reading, dataset: Dataset, encoder: Encoder, used: Units) -> Reading:
    """Corrects the account of what was read, for a run that uses only a random subset.

    `used` are the rows, or groups, that its `sample_size` kept.
    """
    return dataclasses.replace(
        reading,
        rows=len(used.rows),
        left_out=reading.left_out | {"not in the random subset": reading.rows - len(used.rows)},
        groups=None if reading.groups is None else len(used),
        classes=_count_labels_by_class(dataset.y[used.rows], encoder.classes),
    )


def _count_labels_by_class(y: np.ndarray, classes: Sequence[Label] | None) -> dict[str, int]:
    """How many of these labels each class has; nothing for a regression."""
    if classes is None:
        return {}
    values, counts = np.unique(y, return_counts=True)
    return count_rows_by_class(values, counts, classes)


def _find_label_name(table: Table) -> str | None:
    """The name of the label column as the table has it. An option may spell it otherwise."""
    name = table.raw.options.label_column
    if not name or make_column_key(name) not in table.raw.by_key:
        return name
    place = table.raw.by_key[make_column_key(name)][0]
    return table.raw.names[place]


def name_column_roles(
    label: str | None, group: str | None, subgroups: Iterable[str]
) -> dict[str, str]:
    """Maps the keys of the columns with these names to what a `Reading` calls their roles."""
    kind_by_name: dict[str | None, str] = dict.fromkeys(subgroups, "subgroups")
    kind_by_name[label] = "label"
    kind_by_name[group] = "groups"
    return {make_column_key(name): kind for name, kind in kind_by_name.items() if name}


def make_reading_of_inputs(name: str, x: Inputs, encoder: Encoder) -> Reading:
    """Makes the printed account of inputs to predict for. Rows of totals only get a warning."""
    if isinstance(x, Table):
        for doubt in totals.doubt_rows_of_totals(x):
            warn(f"{doubt.cause}.")
    return make_reading_of_source(name, x, encoder._kinds)


def log_reading(reading: Reading) -> Reading:
    """Logs the account of what was read, so that the command line prints it, and returns it."""
    LOG.debug("%s", reading)
    return reading


def count_rows_by_class(
    values: np.ndarray, counts: np.ndarray, classes: Sequence[Label]
) -> dict[str, int]:
    """Counts the rows of each class, given the different labels and how many rows each has.

    Labels that are no class, if there are any, count as "(no class)".
    """
    names = [str(label) for label in classes]
    count_by_name = dict.fromkeys(names, 0)
    for position, count in zip(labels.find_class_positions(values, classes), counts, strict=True):
        name = "(no class)" if position < 0 else names[position]
        count_by_name[name] = count_by_name.get(name, 0) + int(count)
    return count_by_name


def make_reading_of_source(name: str, x: Inputs, kinds: Mapping[str, str]) -> Reading:
    """Makes the printed account of any inputs from their reader's notes, without any labels.

    `kinds` says by their keys what a table's columns became. The others count as ignored.
    """
    notes = get_reader_notes(x)
    return Reading(
        source=name,
        form=tuple(notes.form),
        rows=len(x),
        left_out={reason: count for reason, count in notes.left_out.items() if count > 0},
        columns=_group_columns_by_kind(x, kinds) if isinstance(x, Table) else {},
        warnings=tuple(notes.warnings),
    )


def _group_columns_by_kind(table: Table, kinds: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The names of a table's columns by their kind: the ignored ones last, without the label."""
    names_by_kind = collections.defaultdict(list)
    for name in table.raw.names:
        names_by_kind[kinds.get(make_column_key(name), "ignored")].append(name)
    names_by_kind.pop("label", None)
    ignored_last = sorted(names_by_kind, key=lambda kind: kind == "ignored")
    return {kind: tuple(names_by_kind[kind]) for kind in ignored_last}
