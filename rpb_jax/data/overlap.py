"""Rows that two samples share, though each should have been drawn by itself."""

from collections.abc import Iterator

import numpy as np

from rpb_jax.data import clusters
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.messages import Doubt

# How often two independent samples may be taken to overlap.
_FALSE_OVERLAP = 1e-5


def count_overlap(old: np.ndarray, times: np.ndarray, new: np.ndarray) -> int:
    """How many `new` hashes came before, if chance does not explain so many; or else 0.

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
    which = np.unique(np.concatenate([old, new]), return_inverse=True)[1]
    before = np.bincount(which[: len(old)], times, which.max() + 1)
    now = np.bincount(which[len(old) :], minlength=len(before))
    part = len(new) / (len(new) + times.sum())
    chances = 1 - part ** (before + now) - (1 - part) ** (before + now)
    tells = (before + now > 1) & (chances < 0.9)
    if not tells.any():
        return 0
    seen = np.mean((before * now > 0)[tells])
    due = chances[tells].mean()
    return shared if clusters.exceeds(seen, due, tells.sum(), _FALSE_OVERLAP) else 0


def is_handful(shared: float, n: int) -> bool:
    """Whether so few of n new rows came before that they are no reason to refuse the others."""
    return shared <= min(clusters.handful(n), n / 2)


def find_shared_rows(trained: np.ndarray, tested: np.ndarray) -> Iterator[Doubt]:
    """A test set whose hashes are among those of training more often than chance explains."""
    shared = count_overlap(*np.unique(trained, return_counts=True), tested)
    if shared:
        yield Doubt(
            f"{shared:,} of {len(tested):,} test examples are also training examples, which chance "
            "does not explain: give a test set that training has not seen, or none",
            "new_rows",
        )


def find_shared_groups(dataset: Dataset) -> Iterator[Doubt]:
    """Groups of the test set that training has too."""
    if dataset.groups is None or dataset.groups_test is None:
        return
    trained = clusters.folded_names(dataset.groups)
    is_known = np.isin(clusters.folded_names(dataset.groups_test), trained)
    if is_known.any():
        yield Doubt(
            f"{is_known.sum():,} of the test set's {len(is_known):,} groups also occur in "
            "training, so it does not show the error on new groups: keep each group on one side",
            "new_rows",
        )
