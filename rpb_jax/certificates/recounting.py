"""Compares stored evidence with that of measuring again, and allows for rounding alone."""

import collections
from collections.abc import Hashable, Iterator

import numpy as np

from rpb_jax.certificates.evidence import MEAN_NETWORK, Evidence, Tally
from rpb_jax.certificates.thresholds import Trial

# The same classifiers are drawn again, but other hardware may break near-ties the other way.
_TIES_PER_DRAW = 2e-4
_TIES_IN_ANY_SAMPLE = 2
_THRESHOLDS_RELATIVE_TOLERANCE = 1e-3
_THRESHOLDS_ABSOLUTE_TOLERANCE = 1e-12
# A mean times its number of rows is not exactly the count that it was made from.
_ROUNDING_OF_A_COUNT = 1e-6


def describe_recount_differences(
    stated: Evidence, again: Evidence, n: int, test_rows: int
) -> Iterator[str]:
    """Yields a phrase for each difference between two measurements that near-ties do not explain.

    Args:
      stated: The evidence that was stored.
      again: The evidence from measuring again. If that had another test set than the run's own, or
        none, the figures from the test set are not compared.
      n: The number of examples.
      test_rows: The number of rows in the test set.
    """
    if (stated.unit is None) != (again.unit is None):
        yield "the evidence and the data disagree on whether the rows form groups"
    stated_tallies = stated.tallies()
    new_tallies = again.tallies()
    if stated.fingerprints != again.fingerprints:
        test_rows = 0
        stated_tallies.pop(MEAN_NETWORK, None)
    elif stated.n_test != again.n_test:
        yield f"the test set has {again.n_test} independent examples, not {stated.n_test}"
    for name, stated_tally in stated_tallies.items():
        new_tally = new_tallies.get(name, Tally())
        yield from _compare_counts(name, stated_tally, new_tally)
        yield from _compare_loss_values(name, stated_tally, new_tally)
        yield from _compare_means(name, stated_tally, new_tally, n, test_rows)
        for stated_trial, new_trial in zip(stated_tally.trials, new_tally.trials, strict=True):
            yield from _compare_trials(stated_trial, new_trial)


def _count_allowed_ties(outcomes: int) -> float:
    """Returns how many of the `outcomes` may come out differently on other hardware.

    Those are near-ties: two outputs so close that rounding decides which is the larger.
    """
    return _TIES_IN_ANY_SAMPLE + _TIES_PER_DRAW * outcomes


def _compare_counts(name: str, stated: Tally, again: Tally) -> Iterator[str]:
    """Describes each table in which more outcomes differ, over all cells, than ties explain."""
    stated_tables = _name_counted_cells(stated)
    new_tables = _name_counted_cells(again)
    for table in stated_tables | new_tables:
        said = stated_tables[table]
        found = new_tables[table]
        changes = {cell: abs(said[cell] - found[cell]) for cell in (*said, *found)}
        total_change = sum(changes.values())
        # An outcome that moves leaves one cell and enters another.
        if total_change > 2 * _count_allowed_ties(said.total()):
            cell = max(changes, key=changes.__getitem__)
            yield (
                f"{name} counts {cell} is {said[cell]}, but measuring again gives {found[cell]}, "
                f"and {total_change // 2} outcomes differ in all"
            )


def _name_counted_cells(tally: Tally) -> dict[Hashable, collections.Counter[str]]:
    """Returns the tables to compare, each with its cells under names that can stand in a message.

    They are the four counts, each confusion table, and all tables of one subgroup column together.
    The last keeps small changes to many subgroups from passing as ties.
    """
    tables: dict[Hashable, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    tables["counts"].update(vars(tally.counts))
    for table in tally.confusions:
        keys: list[Hashable] = [table.subgroup]
        if table.subgroup is not None:
            column, _ = table.subgroup
            keys.append((column,))
        where = f"in the confusion table of {table.subgroup or 'all examples'}"
        for key in keys:
            for label, answer, count in table.cells:
                tables[key][f"{(label, answer)} {where}"] = count
    return tables


def _compare_loss_values(name: str, stated: Tally, again: Tally) -> Iterator[str]:
    """Says so if a real-valued loss's values have changed, in sum, by more than ties explain."""
    said = stated.values
    found = again.values
    if said is None and found is None:
        return
    if said is None or found is None:
        yield f"the evidence and the plan disagree on whether {name} has values of its losses"
        return
    change = said.distance(found)
    if change > _count_allowed_ties(said.total):
        yield (
            f"the losses of {name} have the mean {said.mean:.6f}, but measuring again "
            f"gives {found.mean:.6f}, and they differ by {change:.1f} in all"
        )


def _compare_means(name: str, stated: Tally, again: Tally, n: int, test_rows: int) -> Iterator[str]:
    """Describes the changes in the errors that no bound uses, but that alarms and readers do."""
    stated_baseline = None if stated.baseline is None else stated.baseline.error
    new_baseline = None if again.baseline is None else again.baseline.error
    for what, said, found, rows in (
        ("the error on all examples", stated.train_error, again.train_error, n),
        ("the baseline", stated_baseline, new_baseline, n),
        ("the test error", stated.test_error, again.test_error, test_rows),
    ):
        if rows and not _are_means_alike(said, found, rows):
            yield f"{what} of {name} is {said}, but measuring again gives {found}"


def _are_means_alike(said: float | None, found: float | None, rows: int) -> bool:
    """Whether two mean losses on `rows` rows differ by no more than ties, or are both missing."""
    if said is None or found is None:
        return said is None and found is None
    return abs(said - found) * rows <= _count_allowed_ties(rows) + _ROUNDING_OF_A_COUNT


def _compare_trials(said: Trial, found: Trial) -> Iterator[str]:
    """Says so if an aim's thresholds, or the counts at them, are not those that the rows give.

    A trial holds what was counted at each candidate threshold for one aim, such as a coverage.
    `said` is the stored one, and `found` that of measuring again.
    """
    has_same_thresholds = len(said.thresholds) == len(found.thresholds) and np.allclose(
        said.thresholds,
        found.thresholds,
        rtol=_THRESHOLDS_RELATIVE_TOLERANCE,
        atol=_THRESHOLDS_ABSOLUTE_TOLERANCE,
    )
    if not has_same_thresholds:
        yield "measuring again gives other thresholds"
        return
    outcomes_by_field = {"counted": said.n, "wrong": said.n, "sizes": max(said.sizes, default=0)}
    for field, outcomes in outcomes_by_field.items():
        changes = np.abs(np.subtract(getattr(said, field), getattr(found, field)))
        if changes.max(initial=0) > _count_allowed_ties(outcomes):
            yield f"at a threshold, measuring again changes `{field}` by {changes.max()}"
