"""Compares stored evidence with that of measuring again, and allows for rounding alone."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from rpb_jax.certificates.evidence import MEAN_NETWORK, Counts, Evidence, Tally

# The same classifiers are drawn again, but other hardware may break near-ties the other way.
_TIES_PER_DRAW = 2e-4
_TIES = 2
_THRESHOLDS_TOLERANCE = 1e-3


def disagreements(stated: Evidence, again: Evidence, n: int, test_rows: int) -> Iterator[str]:
    """What differs, on n examples and so many rows of a test set.

    Another test set than the run's own, or none, is left out of the comparison.
    """
    if (stated.unit is None) != (again.unit is None):
        yield "the evidence and the data disagree on whether the rows form groups"
    said, found = stated.tallies(), again.tallies()
    if stated.fingerprints != again.fingerprints:
        test_rows = 0
        said.pop(MEAN_NETWORK, None)
    elif stated.n_test != again.n_test:
        yield f"the test set has {again.n_test} independent examples, not {stated.n_test}"
    for name, one in said.items():
        other = found.get(name, Tally())
        yield from _of_counts(name, one, other)
        yield from _of_means(name, one, other, n, test_rows)
        yield from _of_trials(one, other)


def _allowed(outcomes: int) -> float:
    return _TIES + _TIES_PER_DRAW * outcomes


def _of_counts(name: str, one: Tally, other: Tally) -> Iterator[str]:
    """The tables in which more outcomes differ, in all cells together, than ties explain."""
    stated, again = _tables(one), _tables(other)
    for table in stated | again:
        said, found = stated[table], again[table]
        gaps = {cell: abs(said[cell] - found[cell]) for cell in (*said, *found)}
        # An outcome that moves leaves one cell and enters another.
        if sum(gaps.values()) > 2 * _allowed(said.total()):
            cell = max(gaps, key=gaps.__getitem__)
            yield (
                f"{name} counts {cell} is {said[cell]}, but measuring again gives {found[cell]}, "
                f"and {sum(gaps.values()) // 2} outcomes differ in all"
            )
    if (one.values is None) != (other.values is None):
        yield f"the evidence and the plan disagree on whether {name} has values of its losses"
    elif one.values and other.values:
        moved = one.values.distance(other.values)
        if moved > _allowed(one.values.total):
            yield (
                f"the losses of {name} have the mean {one.values.mean:.6f}, but measuring again "
                f"gives {other.values.mean:.6f}, and they differ by {moved:.1f} in all"
            )


def _tables(tally: Tally) -> dict[Any, collections.Counter[str]]:
    """The four counts, each confusion table, and the tables of each column's subgroups together."""
    tables: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    tables[Counts].update(vars(tally.counts))
    for table in tally.confusions:
        where = f"in the confusion table of {table.subgroup or 'all examples'}"
        for part in (table.subgroup, table.subgroup and table.subgroup[0]):
            for label, answer, count in table.cells:
                tables[part][f"{(label, answer)} {where}"] = count
    return tables


def _of_means(name: str, one: Tally, other: Tally, n: int, test_rows: int) -> Iterator[str]:
    """The measured errors that no bound uses, but that alarms and readers do."""
    constant, again = (each.baseline.error if each.baseline else None for each in (one, other))
    for mean, said, found, rows in (
        ("the error on all examples", one.train_error, other.train_error, n),
        ("the baseline", constant, again, n),
        ("the test error", one.test_error, other.test_error, test_rows),
    ):
        if not rows or said is found is None:
            continue
        if said is None or found is None or not abs(said - found) * rows <= _allowed(rows) + 1e-6:
            yield f"{mean} of {name} is {said}, but measuring again gives {found}"


def _of_trials(one: Tally, other: Tally) -> Iterator[str]:
    """The aims whose thresholds, or the counts at them, are not those that the rows give."""
    for said, found in zip(one.trials, other.trials, strict=True):
        if len(said.thresholds) != len(found.thresholds) or not np.allclose(
            said.thresholds, found.thresholds, _THRESHOLDS_TOLERANCE, 1e-12
        ):
            yield "measuring again gives other thresholds"
            continue
        largest = {"counted": said.n, "wrong": said.n, "sizes": max(said.sizes or [0])}
        for name, outcomes in largest.items():
            gaps = np.abs(np.subtract(getattr(said, name), getattr(found, name)))
            if gaps.max(initial=0) > _allowed(outcomes):
                yield f"at a threshold, measuring again changes `{name}` by {gaps.max()}"
