"""One look at the data of every command: what was read, and what may void a certificate."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base import same_values
from rpb_jax.data import (
    clusters,
    copies,
    excerpts,
    labels,
    leaks,
    recurring,
    totals,
    unlabelled,
)
from rpb_jax.data.copies import Copies, CopyRule
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.doubts import flag_for
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.encoding.profile import ColumnProfile
from rpb_jax.data.excerpts import Excerpt
from rpb_jax.data.inputs import Inputs, notes_of
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, listing, quote, warn
from rpb_jax.data.shuffling import Units
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import Table
from rpb_jax.data.views import View

# Hears of each `Reading` at the level DEBUG. The commands print what it hears.
LOG = logging.getLogger("rpb_jax.data")
_CLASSES_SHOWN = 10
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
        return same_values.assume(self.alike_within)

    @property
    def rows_found(self) -> int:
        """The rows that were used, and those that were left out."""
        return self.rows + sum(self.left_out.values())

    def counting(self, found: "Inspection", groups: Coded | None) -> "Reading":
        """The account once the inspection has said which rows count."""
        copied = self.rows - len(found.rows)
        return dataclasses.replace(
            self,
            rows=len(found.rows),
            left_out=self.left_out | ({"copies": copied} if copied else {}),
            groups=None if groups is None else len(np.unique(groups.codes[found.rows])),
            digest=found.copies.digest,
            alike_within=found.alike_within,
            decisive=found.decisive,
        )

    def __str__(self) -> str:
        return "\n  ".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Read {quote(self.source)}: {', '.join(self.form)}."
        yield self._about_rows()
        name = "Label" if self.label is None else f"Label {quote(self.label)}"
        if self.classes:
            shown = [f"{quote(label)} ({n:,})" for label, n in self.classes.items()]
            if len(shown) > _CLASSES_SHOWN:
                shown = [*shown[:_CLASSES_SHOWN], "…"]
            yield f"{name}: {len(self.classes):,} classes, {', '.join(shown)}."
        elif self.label is not None:
            yield f"{name}: numbers."
        if self.columns:
            kinds = (_about_kind(kind, names) for kind, names in self.columns.items())
            yield f"Columns: {', '.join(kinds)}."
        if self.decisive:
            yield f"Nearly deciding the label alone: {listing(self.decisive)}."
        if self.alike_within:
            yield (
                f"Labels are alike within the values of {listing(self.alike_within)}, so nothing "
                "is certified about other values."
            )
        if self.public_columns:
            yield f"Declared public, so stored however rare: {listing(self.public_columns, 12)}."
        if self.hidden_values:
            yield self._about_hidden_values()

    def _about_rows(self) -> str:
        left_out = sum(self.left_out.values())
        text = f"Rows: {self.rows_found:,} found, {self.rows:,} used, {left_out:,} left out"
        reasons = [f"{reason}: {count:,}" for reason, count in self.left_out.items()]
        text += f" ({', '.join(reasons)})." if reasons else "."
        if self.groups:
            text += f" They form {self.groups:,} groups; one row of each is scored."
        if self.test_rows:
            text += f" The test set has {self.test_rows:,} more."
        return text

    def _about_hidden_values(self) -> str:
        counts = (f"{n:,} values of {quote(name)}" for name, n in self.hidden_values.items())
        flag = flag_for("public_columns", [*self.public_columns, *self.hidden_values])
        return (
            f"Too rare to be stored or learnt from: {', '.join(counts)}. If a column names no "
            f"people, {flag} lifts that rule; choose it before you see any result."
        )


def _about_kind(kind: str, names: Sequence[str]) -> str:
    shown = listing(names, 12 if kind == "ignored" else 3)
    return f"{len(names):,} {kind if len(names) > 1 else _ONE.get(kind, kind)} ({shown})"


class Inspection(NamedTuple):
    """What the inspection of labelled examples found.

    Attributes:
      copies: Which rows count, and by what rule.
      doubts: What may void a certificate, whether or not the user has settled it.
      alike_within: The columns with many values within which labels are alike.
      decisive: The inputs that nearly decide the label alone.
    """

    copies: Copies
    doubts: tuple[Doubt, ...]
    alike_within: tuple[str, ...] = ()
    decisive: tuple[str, ...] = ()

    @property
    def rows(self) -> np.ndarray:
        """Those that count: all, but for copies."""
        return self.copies.rows


def inspect(
    dataset: Dataset,
    *,
    is_for_training: bool = True,
    outcomes: Sequence[np.ndarray] = (),
    roles: Collection[str] = (),
    copy_rule: CopyRule | None = None,
    views: Sequence[View] | None = None,
) -> Inspection:
    """Looks at a data set, once however many runs use it.

    Args:
      dataset: The examples. For stored predictions, its inputs are the table's other columns.
      is_for_training: Whether a model will learn from these inputs.
      outcomes: What a certificate counts of each row, beside its label.
      roles: The keys of the columns that those come from, which are no identifiers.
      copy_rule: That of a stored result, whose rows then count.
      views: How rows are compared to find copies, if not by their inputs alone.
    """
    asked = is_for_training, copy_rule
    if asked not in dataset._inspections:
        copied = copies.search(dataset, copy_rule, views)
        dataset._inspections[asked] = _inspected(dataset, copied, is_for_training, outcomes, roles)
    return dataset._inspections[asked]


def _inspected(
    dataset: Dataset,
    copied: Copies,
    is_for_training: bool,
    outcomes: Sequence[np.ndarray],
    roles: Collection[str],
) -> Inspection:
    x = dataset.x
    found = list(dataset.doubts)
    if dataset.groups is not None:
        found += clusters.groups_spelled_twice(dataset.groups)
    if isinstance(x, Table):
        found += totals.rows_of_totals(x)
    inspection = Inspection(copied, (*found, *copied.doubts))
    return _with_columns(inspection, dataset, is_for_training, outcomes, roles)


def _with_columns(
    found: Inspection,
    dataset: Dataset,
    is_for_training: bool,
    outcomes: Sequence[np.ndarray],
    roles: Collection[str],
) -> Inspection:
    """Adds what the columns of a table or a matrix show."""
    x = dataset.x
    if not (isinstance(x, Table) or (isinstance(x, np.ndarray) and x.ndim == 2)):
        return found
    # Rows may be alike within a group. It is the groups that must be independent.
    units = found.rows
    if dataset.groups is not None:
        units = np.sort(units[np.unique(dataset.groups.codes[units], return_index=True)[1]])
    excerpt = Excerpt.of(x, excerpts.headings_of(x, roles), [dataset.y, *outcomes], units)
    has_copies = any(doubt.declaration == "copies" for doubt in found.doubts)
    recurs = recurring.examine(excerpt, is_for_training=is_for_training, has_copies=has_copies)
    found = found._replace(doubts=found.doubts + recurs.doubts, alike_within=recurs.alike_within)
    if not is_for_training:
        return found
    raised = found.doubts + tuple(leaks.doubts_about(excerpt))
    return found._replace(doubts=raised, decisive=leaks.decisive_inputs(excerpt))


def of_examples(dataset: Dataset, encoder: Encoder, found: Inspection) -> Reading:
    """The account of labelled examples, as this encoder takes them."""
    x, classes = dataset.x, encoder.classes
    label = _label_as_spelled(x) if isinstance(x, Table) else encoder.label_column
    kinds = kinds_of(label, dataset.group_column, dataset.subgroups) | encoder._kinds
    reading = of_source(dataset.name, x, kinds).counting(found, dataset.groups)
    values, counts = np.unique(dataset.y[found.rows], return_counts=True)
    without = dataset.n_unlabelled
    test_notes = notes_of(dataset.x_test).warnings if dataset.x_test is not None else ()
    return dataclasses.replace(
        reading,
        left_out=reading.left_out | ({unlabelled.REASON: without} if without else {}),
        public_columns=encoder.public_columns,
        hidden_values=encoder.hidden_values,
        label=label or ("y" if classes is None else None),
        classes={} if classes is None else class_counts(values, counts, classes),
        test_rows=len(found.copies.test_rows),
        warnings=(*reading.warnings, *test_notes),
    )


def narrow_to_subset(reading: Reading, dataset: Dataset, encoder: Encoder, used: Units) -> Reading:
    """The account of a run that has a `sample_size`, and so uses only these of the units."""
    values, counts = np.unique(dataset.y[used.rows], return_counts=True)
    return dataclasses.replace(
        reading,
        rows=len(used.rows),
        left_out=reading.left_out | {"not in the random subset": reading.rows - len(used.rows)},
        groups=None if reading.groups is None else len(used),
        classes={} if encoder.classes is None else class_counts(values, counts, encoder.classes),
    )


def _label_as_spelled(table: Table) -> str | None:
    """The name of the label column as the table has it. An option may spell it otherwise."""
    name = table.raw.options.label_column
    places = table.raw.by_key.get(column_key(name)) if name else None
    return table.raw.names[places[0]] if places else name


def kinds_of(label: str | None, group: str | None, subgroups: Iterable[str]) -> dict[str, str]:
    """By their keys, what `of_source` calls the columns of these names."""
    named = dict.fromkeys(subgroups, "subgroups") | {label or "": "label", group or "": "groups"}
    return {column_key(name): kind for name, kind in named.items() if name}


def of_inputs(name: str, x: Inputs, encoder: Encoder) -> Reading:
    """The account of the inputs that an encoder uses to predict. They need not be independent."""
    for doubt in totals.rows_of_totals(x) if isinstance(x, Table) else ():
        warn(f"{doubt.cause}.")
    return of_source(name, x, encoder._kinds)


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
