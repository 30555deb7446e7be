"""One look at the data of every command: what was read, and what may void a certificate."""

import collections
import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.data import clusters, copies, hashing, labels, suspicions
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.encoding.encoder import Encoder
from rpb_jax.data.encoding.profile import ColumnProfile
from rpb_jax.data.inputs import Inputs, notes_of
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, listing, quote, warn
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
      warnings: What came up in reading them. They quote no cell.
      profile: By column, its missing values, unknown categories and range, for `check`.
      digest: One hash of all rows in any order, by which `check` knows them again.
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

    def counting(self, found: "Inspection", groups: Coded | None) -> "Reading":
        """The account once the inspection has said which rows count."""
        copied = self.rows - len(found.rows)
        return dataclasses.replace(
            self,
            rows=len(found.rows),
            left_out=self.left_out | ({"copies": copied} if copied else {}),
            groups=None if groups is None else len(np.unique(groups.codes[found.rows])),
            digest=found.digest,
        )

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


class Inspection(NamedTuple):
    """What the inspection of labelled examples found.

    Attributes:
      rows: Those that count: all, but for the copies that --copies=once leaves out.
      doubts: What may void a certificate, whether or not the user has settled it.
      digest: A hash of the rows that count, which does not depend on their order.
    """

    rows: np.ndarray
    doubts: tuple[Doubt, ...]
    digest: str | None = None


def inspect(
    dataset: Dataset,
    *,
    is_for_training: bool = True,
    outcomes: Sequence[np.ndarray] = (),
    roles: Collection[str] = (),
) -> Inspection:
    """Looks at a data set, once however many runs use it.

    Args:
      dataset: The examples. For stored predictions, its inputs are the table's other columns.
      is_for_training: Whether a model will learn from these inputs.
      outcomes: What a certificate counts of each row, beside its label.
      roles: The keys of the columns that those come from, which are no identifiers.
    """
    if is_for_training not in dataset._inspections:
        dataset._inspections[is_for_training] = _inspected(
            dataset, is_for_training, outcomes, roles
        )
    return dataset._inspections[is_for_training]


def _inspected(
    dataset: Dataset, is_for_training: bool, outcomes: Sequence[np.ndarray], roles: Collection[str]
) -> Inspection:
    x, rows, found = dataset.x, np.arange(len(dataset.y)), list(dataset.doubts)
    if dataset.groups is not None:
        found += clusters.groups_spelled_twice(dataset.groups)
    if isinstance(x, Table):
        found += suspicions.rows_of_totals(x)
    has_inputs, digest = not isinstance(x, Table) or bool(x.columns), None
    if has_inputs:
        hashes = hashing.row_hashes(dataset)
        if dataset.read_options.get("copies") == "once":
            rows = copies.first_of_each(hashes, dataset.groups)
        found += copies.within(dataset, hashes, rows)
        found += copies.shared_with_test(dataset, hashes[rows])
        digest = f"{hashing.digest(hashes[rows]):016x}"
    if isinstance(x, Table) or (isinstance(x, np.ndarray) and x.ndim == 2):
        if dataset.groups is None:
            found += clusters.repeated_identifiers(x, [dataset.y, *outcomes], rows, roles)
        if is_for_training:
            found += clusters.counters(x, dataset.y, rows)
            found += suspicions.columns_that_give_the_label_away(x, dataset.y)
    return Inspection(rows, tuple(found), digest)


def of_examples(dataset: Dataset, encoder: Encoder, found: Inspection) -> Reading:
    """The account of labelled examples, as this encoder takes them."""
    x, classes = dataset.x, encoder.classes
    label = x.raw.options.label_column if isinstance(x, Table) else encoder.label_column
    kinds = kinds_of(label, dataset.group_column, dataset.subgroups) | encoder._kinds
    reading = of_source(dataset.name, x, kinds).counting(found, dataset.groups)
    values, counts = np.unique(dataset.y[found.rows], return_counts=True)
    test_notes = notes_of(dataset.x_test).warnings if dataset.x_test is not None else ()
    return dataclasses.replace(
        reading,
        label=label or ("y" if classes is None else None),
        classes={} if classes is None else class_counts(values, counts, classes),
        test_rows=0 if dataset.y_test is None else len(dataset.y_test),
        warnings=(*reading.warnings, *test_notes),
    )


def kinds_of(label: str | None, group: str | None, subgroups: Iterable[str]) -> dict[str, str]:
    """By their keys, what `of_source` calls the columns of these names."""
    named = dict.fromkeys(subgroups, "subgroups") | {label or "": "label", group or "": "groups"}
    return {column_key(name): kind for name, kind in named.items() if name}


def of_inputs(name: str, x: Inputs, encoder: Encoder) -> Reading:
    """The account of the inputs that an encoder uses to predict. They need not be independent."""
    for doubt in suspicions.rows_of_totals(x) if isinstance(x, Table) else ():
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
