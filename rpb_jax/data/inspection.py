"""One look at the data of every command, for what may void a certificate."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.data import (
    clusters,
    copies,
    excerpts,
    leaks,
    recurring,
    totals,
)
from rpb_jax.data.copies import Copies, CopyRule
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.excerpts import Excerpt
from rpb_jax.data.messages import Doubt
from rpb_jax.data.table import Table
from rpb_jax.data.views import View


class Inspection(NamedTuple):
    """What the inspection of labelled examples found.

    Attributes:
      copies: Which rows count, and by what rule.
      doubts: The reasons to refuse the data, whether or not the user has settled them.
      alike_within: The columns with many values within which labels are alike.
      decisive: The inputs that nearly decide the label alone.
    """

    copies: Copies
    doubts: tuple[Doubt, ...]
    alike_within: tuple[str, ...] = ()
    decisive: tuple[str, ...] = ()

    @property
    def rows(self) -> np.ndarray:
        """The rows that count: all but the copies that are left out."""
        return self.copies.rows


def inspect_dataset(
    dataset: Dataset,
    *,
    is_for_training: bool = True,
    outcomes: Sequence[np.ndarray] = (),
    roles: Collection[str] = (),
    copy_rule: CopyRule | None = None,
    views: Sequence[View] | None = None,
) -> Inspection:
    """Looks for copies, dependent rows and leaks of the label. It refuses nothing by itself.

    The result is kept with the data set, for each `is_for_training` and `copy_rule`, since a sweep
    prepares its data many times. So the other arguments must be the same at every call.

    Args:
      dataset: The examples. For stored predictions, its inputs are the table's other columns.
      is_for_training: Whether a model will learn from these inputs.
      outcomes: What a certificate counts of each row, beside its label.
      roles: The keys of the columns that those come from, which are no identifiers.
      copy_rule: That of a stored result, whose rows then count.
      views: How rows are compared to find copies, if not by their inputs alone.
    """
    cache_key = (is_for_training, copy_rule)
    if cache_key not in dataset._inspections:
        found = _inspect_rows(dataset, copy_rule, views)
        found = _inspect_columns(found, dataset, is_for_training, outcomes, roles)
        dataset._inspections[cache_key] = found
    return dataset._inspections[cache_key]


def _inspect_rows(
    dataset: Dataset, copy_rule: CopyRule | None, views: Sequence[View] | None
) -> Inspection:
    """Looks for copies, groups with two spellings and rows of totals. See `inspect_dataset`."""
    found_copies = copies.search_for_copies(dataset, copy_rule, views)
    doubts = list(dataset.doubts)
    if dataset.groups is not None:
        doubts += clusters.find_groups_spelled_twice(dataset.groups)
    if isinstance(dataset.x, Table):
        doubts += totals.doubt_rows_of_totals(dataset.x)
    doubts += found_copies.doubts
    return Inspection(found_copies, tuple(doubts))


def _inspect_columns(
    found: Inspection,
    dataset: Dataset,
    is_for_training: bool,
    outcomes: Sequence[np.ndarray],
    roles: Collection[str],
) -> Inspection:
    """Adds to `found` the columns that say whose row it is, or that give the label away.

    Only a table or a matrix has columns. The other arguments are those of `inspect_dataset`.
    """
    x = dataset.x
    if not isinstance(x, Table | np.ndarray) or (isinstance(x, np.ndarray) and x.ndim != 2):
        return found
    rows = found.rows
    if dataset.groups is not None:
        # Rows may be alike within a group. It is the groups that must be independent.
        first_of_each_group = np.unique(dataset.groups.codes[rows], return_index=True)[1]
        rows = np.sort(rows[first_of_each_group])
    excerpt = Excerpt.of(x, excerpts.list_headings(x, roles), [dataset.y, *outcomes], rows)
    has_copies = any(doubt.declaration == "copies" for doubt in found.doubts)
    recurring_values = recurring.examine_recurring_values(
        excerpt, is_for_training=is_for_training, has_copies=has_copies
    )
    found = found._replace(
        doubts=found.doubts + recurring_values.doubts, alike_within=recurring_values.alike_within
    )
    if not is_for_training:
        return found
    return found._replace(
        doubts=(*found.doubts, *leaks.find_label_leaks(excerpt)),
        decisive=leaks.find_decisive_inputs(excerpt),
    )
