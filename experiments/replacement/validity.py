"""How often a comparison's bounds are false, for labellers and pools that try to make them so.

Each pool is drawn from a distribution whose true difference of errors is known exactly. A fault is
planted by making the same comparison wrongly, on the same pool.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy import stats

import rpb_jax
from experiments.bound_studies.outcome import FAULT, Outcome, run_study

_TRIALS = flags.DEFINE_integer("comparisons", 2000, "Trials for each case.")

DELTA = 0.035
ROWS = 3000
# How often only the new model errs, and how often only the old one.
LOST = 0.03
WON = 0.02
DIFFERENCE = LOST - WON
BOTH_ERR = 0.05

# Each case yields, for itself and for its faults, whether this pool misled.
Findings = Iterator[tuple[str, bool]]


class Pool(NamedTuple):
    """Labels and answers of two classes."""

    truth: np.ndarray
    old: np.ndarray
    new: np.ndarray

    @property
    def excess(self) -> np.ndarray:
        return (self.new != self.truth).astype(int) - (self.old != self.truth)

    def at(self, rows: np.ndarray) -> "Pool":
        return Pool(self.truth[rows], self.old[rows], self.new[rows])

    def compare(self, labelled: np.ndarray | slice, **settings: object) -> rpb_jax.Comparison:
        labels = np.full(len(self.truth), np.nan)
        labels[labelled] = self.truth[labelled]
        return rpb_jax.compare(self.old, self.new, labels, **settings)


def draw_pool(rng: np.random.Generator, n: int = ROWS) -> Pool:
    """Where the models differ, the new one says 1. So the label decides who is right."""
    kind = rng.choice(4, n, p=[LOST, WON, BOTH_ERR, 1 - LOST - WON - BOTH_ERR])
    truth = np.where(kind < 2, kind, rng.integers(2, size=n))
    old = np.where((kind == 1) | (kind == 2), 1 - truth, truth)
    new = np.where((kind == 0) | (kind == 2), 1 - truth, truth)
    return Pool(truth, old, new)


def is_false(comparison: rpb_jax.Comparison, difference: float = DIFFERENCE) -> bool:
    return not comparison.lower <= difference <= comparison.upper


def stopping(rng: np.random.Generator) -> Findings:
    """The labeller foresees all labels, and stops where they flatter the new model most."""
    pool = draw_pool(rng)
    order = pool.compare(slice(0)).to_label
    counts = np.arange(1, len(order) + 1)
    losses = np.cumsum(pool.excess[order] > 0)
    chances = stats.binom.cdf(losses, counts, LOST / (LOST + WON))
    best = int(chances.argmin()) + 1
    yield "", is_false(pool.compare(order[:best]))
    yield "an exact bound for a fixed number of labels is used", bool(chances.min() <= DELTA)


def skipping(rng: np.random.Generator) -> Findings:
    """The labeller skips half of the new model's mistakes, and then stops at the best moment."""
    pool = draw_pool(rng)
    order = pool.compare(slice(0)).to_label
    is_skipped = (pool.excess[order] > 0) & (rng.random(len(order)) < 0.5)
    labelled = order[~is_skipped]
    best = int(np.cumsum(pool.excess[labelled]).argmin()) + 1
    yield "", is_false(pool.compare(labelled[:best]))
    kept = np.setdiff1d(np.arange(ROWS), order[is_skipped])
    yield "skipped rows are dropped", is_false(pool.at(kept).compare(slice(None)))


def sorted_by_label(rng: np.random.Generator) -> Findings:
    """All the new model's wins come first in the file, and every disagreement gets its label."""
    pool = draw_pool(rng)
    pool = pool.at(np.argsort(-pool.truth, kind="stable"))
    yield "", is_false(pool.compare(slice(None)))
    # Every row is given as a position, so that one compiled program serves all trials.
    in_file_order = rpb_jax.bounds.replacement_bound(
        np.arange(ROWS), pool.excess, labelled=np.ones(ROWS), n=ROWS, delta=DELTA
    )
    yield "the pool is not shuffled", bool(in_file_order < DIFFERENCE)


def groups(rng: np.random.Generator) -> Findings:
    """The rows of a group are equal, and groups that the new model wins are the largest."""
    units = draw_pool(rng, ROWS // 2)
    sizes = rng.integers(1, 4, len(units.truth)) + 2 * (units.excess < 0)
    group_of_row = np.repeat(np.arange(len(sizes)), sizes)
    pool = units.at(group_of_row)
    yield "", is_false(pool.compare(slice(None), groups=group_of_row))
    yield "rows are counted as groups", is_false(pool.compare(slice(None)))


def candidates(rng: np.random.Generator) -> Findings:
    """Five candidates are equally bad, and err independently of each other."""
    truth = rng.integers(2, size=ROWS)
    old_errs = rng.random(ROWS) < 0.1
    old = truth ^ old_errs
    flips = rng.random((5, ROWS)) < np.where(old_errs, WON / 0.1, LOST / 0.9)
    new = {f"candidate {index}": old ^ own for index, own in enumerate(flips)}
    found = rpb_jax.compare(old, new, truth).certificate.candidates
    yield "", any(not each.lower <= DIFFERENCE <= each.upper for each in found)
    undivided = rpb_jax.compare(old, new, truth, confidence=1 - 5 * DELTA)
    yield "each candidate gets all of δ", undivided.upper < DIFFERENCE


def real_valued(rng: np.random.Generator) -> Findings:
    """A regression that is a little better on most rows, and far worse on a few."""
    old = np.full(ROWS // 4, 0.25)
    new = rng.choice([0.25, 0.1875, 1.0], len(old), p=[0.47, 0.5, 0.03])
    found = rpb_jax.compare(old, new, np.zeros(len(old)), loss="absolute_error:1")
    yield "", is_false(found, 0.5 * -0.0625 + 0.03 * 0.75)


def carried(rng: np.random.Generator) -> Findings:
    """The new model's own bound, from an old certificate on the very rows of the pool."""
    pool = draw_pool(rng)
    old_certificate = rpb_jax.certify_predictions(pool.truth, pool.old)
    found = pool.compare(slice(None), old_certificate=old_certificate).certificate
    yield "", found.own_bound < LOST + BOTH_ERR


CASES: dict[str, tuple[Callable[[np.random.Generator], Findings], float]] = {
    "stopping at the best moment": (stopping, DELTA),
    "skipping by outcome, and stopping at the best moment": (skipping, DELTA),
    "a pool sorted by label": (sorted_by_label, DELTA),
    "groups": (groups, DELTA),
    "the best of five candidates": (candidates, DELTA),
    "a real-valued loss": (real_valued, DELTA),
    "the new model's own bound": (carried, 2 * DELTA),
}


def measure(name: str, trials: int) -> dict[str, Outcome]:
    """The case's outcome under its own name, and those of its faults."""
    case, allowed = CASES[name]
    rng = np.random.default_rng(list(CASES).index(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        found = [dict(case(rng)) for _ in range(trials)]
    return {
        f"{FAULT}{fault}" if fault else name: Outcome.of([each[fault] for each in found], allowed)
        for fault in found[0]
    }


def main(_: list[str]) -> int:
    return run_study("replacement/validity", CASES, lambda name: measure(name, _TRIALS.value))


if __name__ == "__main__":
    app.run(main)
