"""Rows that two samples share, though each should have been drawn by itself."""

from collections.abc import Iterator

import numpy as np

from rpb_jax.data import clusters
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.messages import Doubt

# How often two independent samples may be taken to overlap.
_FALSE_OVERLAP = 1e-5


def count_overlap(old: np.ndarray, times: np.ndarray, new: np.ndarray) -> int:
    """How many `new` hashes came before, or 0 if chance can explain them.

    If all rows are independent draws, which of the equal ones are the new ones is a matter of
    chance. So they should meet within a sample as readily as across the two.

    Args:
      old: The different hashes of the earlier rows.
      times: How often each came.
      new: A hash of each new row.
    """
    shared = int(np.isin(new, old).sum())
    if is_handful(shared, len(new)):
        return 0
    distinct, value_index_of_row = np.unique(np.concatenate([old, new]), return_inverse=True)
    old_counts = np.bincount(value_index_of_row[: len(old)], times, len(distinct))
    new_counts = np.bincount(value_index_of_row[len(old) :], minlength=len(distinct))
    counts = old_counts + new_counts
    share_of_new = len(new) / (len(new) + times.sum())
    # A value is in both samples unless all its rows are new, or all are old.
    chance_of_both = 1 - share_of_new**counts - (1 - share_of_new) ** counts
    # A value that is nearly sure to be in both says nothing.
    is_telling = (counts > 1) & (chance_of_both < 0.9)
    if not is_telling.any():
        return 0
    is_in_both = (old_counts > 0) & (new_counts > 0)
    observed = np.mean(is_in_both[is_telling])
    expected = chance_of_both[is_telling].mean()
    return (
        shared
        if clusters.is_significantly_above(observed, expected, is_telling.sum(), _FALSE_OVERLAP)
        else 0
    )


def is_handful(shared: float, n: int) -> bool:
    """Whether so few of n new rows came before that they are no reason to refuse the others."""
    return shared <= min(clusters.count_tolerated_repeats(n), n / 2)


def find_shared_rows(trained: np.ndarray, tested: np.ndarray) -> Iterator[Doubt]:
    """Yields a reason to refuse if more test rows equal training rows than chance explains.

    `trained` and `tested` have a hash for each row.
    """
    distinct, times = np.unique(trained, return_counts=True)
    shared = count_overlap(distinct, times, tested)
    if shared:
        yield Doubt(
            f"{shared:,} of {len(tested):,} test examples are also training examples, which chance "
            "does not explain: give a test set that training has not seen, or none",
            declaration="new_rows",
        )


def find_shared_groups(dataset: Dataset) -> Iterator[Doubt]:
    """Yields a reason to refuse if the test set has groups that training has too."""
    if dataset.groups is None or dataset.groups_test is None:
        return
    trained = clusters.fold_group_names(dataset.groups)
    is_known = np.isin(clusters.fold_group_names(dataset.groups_test), trained)
    if is_known.any():
        yield Doubt(
            f"{is_known.sum():,} of the test set's {len(is_known):,} groups also occur in "
            "training, so it does not show the error on new groups: keep each group on one side",
            declaration="new_rows",
        )
