"""How often a comparison's bounds are false, for labellers and pools that try to make them so.

Each pool is drawn from a distribution whose true difference of errors is known exactly. A fault is
planted by making the same comparison wrongly, on the same pool.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from absl import app, flags
from scipy import stats

import rpb_jax
from experiments.bound_studies.outcome import Outcome, Trial, run_study, tally_trials

_TRIALS = flags.DEFINE_integer("comparisons", 2000, "Trials for each case.")

DELTA = 0.035
ROWS = 3000
# How often only the new model errs, and how often only the old one.
LOST = 0.03
WON = 0.02
DIFFERENCE = LOST - WON
BOTH_ERR = 0.05


class Pool(NamedTuple):
    """For each row, its label and the answers of the two models. The classes are 0 and 1."""

    truth: np.ndarray
    old: np.ndarray
    new: np.ndarray

    @property
    def excess(self) -> np.ndarray:
        """For each row, 1 if only the new model errs, −1 if only the old one does, and else 0."""
        return (self.new != self.truth).astype(int) - (self.old != self.truth)

    def take(self, rows: np.ndarray) -> "Pool":
        return Pool(self.truth[rows], self.old[rows], self.new[rows])

    def compare(self, labelled: np.ndarray | slice, **settings: object) -> rpb_jax.Comparison:
        """Compares the two models, with the labels of these rows and no others."""
        labels = np.full(len(self.truth), np.nan)
        labels[labelled] = self.truth[labelled]
        return rpb_jax.compare(self.old, self.new, labels, **settings)


NO_ROWS = slice(0)
ALL_ROWS = slice(None)


def draw_pool(rng: np.random.Generator, n: int = ROWS) -> Pool:
    """Draws n rows. Where the models differ, the new one says 1, so the label says who is right."""
    kind = rng.choice(4, n, p=[LOST, WON, BOTH_ERR, 1 - LOST - WON - BOTH_ERR])
    is_lost = kind == 0
    is_won = kind == 1
    both_err = kind == 2
    truth = rng.integers(2, size=n)
    truth[is_lost] = 0
    truth[is_won] = 1
    old = np.where(is_won | both_err, 1 - truth, truth)
    new = np.where(is_lost | both_err, 1 - truth, truth)
    return Pool(truth, old, new)


def is_false(comparison: rpb_jax.Comparison, difference: float = DIFFERENCE) -> bool:
    """Whether the true difference of the errors is outside the comparison's bounds."""
    return not comparison.lower <= difference <= comparison.upper


def simulate_stopping(rng: np.random.Generator) -> Trial:
    """The labeller foresees all labels, and stops where they flatter the new model most."""
    pool = draw_pool(rng)
    order = pool.compare(NO_ROWS).to_label
    label_counts = np.arange(1, len(order) + 1)
    lost_counts = np.cumsum(pool.excess[order] > 0)
    p_values = stats.binom.cdf(lost_counts, label_counts, LOST / (LOST + WON))
    best_count = int(p_values.argmin()) + 1
    is_fixed_bound_false = bool(p_values.min() <= DELTA)
    return Trial(
        is_false(pool.compare(order[:best_count])),
        faults={"an exact bound for a fixed number of labels is used": is_fixed_bound_false},
    )


def simulate_skipping(rng: np.random.Generator) -> Trial:
    """The labeller skips half of the new model's mistakes, and then stops at the best moment."""
    pool = draw_pool(rng)
    order = pool.compare(NO_ROWS).to_label
    is_skipped = (pool.excess[order] > 0) & (rng.random(len(order)) < 0.5)
    labelled = order[~is_skipped]
    best_count = int(np.cumsum(pool.excess[labelled]).argmin()) + 1
    without_skipped = pool.take(np.setdiff1d(np.arange(ROWS), order[is_skipped]))
    return Trial(
        is_false(pool.compare(labelled[:best_count])),
        faults={"skipped rows are dropped": is_false(without_skipped.compare(ALL_ROWS))},
    )


def simulate_sorted_pool(rng: np.random.Generator) -> Trial:
    """All the new model's wins come first in the file, and every disagreement gets its label."""
    pool = draw_pool(rng)
    pool = pool.take(np.argsort(-pool.truth, kind="stable"))
    # Every row is given as a position, so that one compiled program serves all trials.
    in_file_order = rpb_jax.bounds.replacement_bound(
        np.arange(ROWS), pool.excess, labelled=np.ones(ROWS), n=ROWS, delta=DELTA
    )
    return Trial(
        is_false(pool.compare(ALL_ROWS)),
        faults={"the pool is not shuffled": bool(in_file_order < DIFFERENCE)},
    )


def simulate_groups(rng: np.random.Generator) -> Trial:
    """The rows of a group are equal, and groups that the new model wins are the largest."""
    groups = draw_pool(rng, ROWS // 2)
    sizes = rng.integers(1, 4, len(groups.truth)) + np.where(groups.excess < 0, 2, 0)
    group_of_row = np.repeat(np.arange(len(sizes)), sizes)
    pool = groups.take(group_of_row)
    return Trial(
        is_false(pool.compare(ALL_ROWS, groups=group_of_row)),
        faults={"rows are counted as groups": is_false(pool.compare(ALL_ROWS))},
    )


def simulate_candidates(rng: np.random.Generator) -> Trial:
    """Five candidates are equally bad, and err independently of each other."""
    count = 5
    old_error = 0.1
    truth = rng.integers(2, size=ROWS)
    old_errs = rng.random(ROWS) < old_error
    old = truth ^ old_errs
    chance_to_differ = np.where(old_errs, WON / old_error, LOST / (1 - old_error))
    differences = rng.random((count, ROWS)) < chance_to_differ
    new = {f"candidate {index}": old ^ differs for index, differs in enumerate(differences)}
    candidates = rpb_jax.compare(old, new, truth).certificate.candidates
    undivided = rpb_jax.compare(old, new, truth, confidence=1 - count * DELTA)
    return Trial(
        not all(candidate.lower <= DIFFERENCE <= candidate.upper for candidate in candidates),
        faults={"each candidate gets all of δ": undivided.upper < DIFFERENCE},
    )


def simulate_regression(rng: np.random.Generator) -> Trial:
    """The new regression is a little better on half of the rows, and far worse on a few."""
    n = ROWS // 4
    # Every target is 0, so a prediction is its own loss.
    old_loss = 0.25
    new_losses = np.array([0.25, 0.1875, 1.0])
    chances = np.array([0.47, 0.5, 0.03])
    new = rng.choice(new_losses, n, p=chances)
    comparison = rpb_jax.compare(np.full(n, old_loss), new, np.zeros(n), loss="absolute_error:1")
    return Trial(is_false(comparison, chances @ (new_losses - old_loss)))


def simulate_own_bound(rng: np.random.Generator) -> Trial:
    """The new model's own bound comes from an old certificate on the very rows of the pool."""
    pool = draw_pool(rng)
    old_certificate = rpb_jax.certify_predictions(pool.truth, pool.old)
    certificate = pool.compare(ALL_ROWS, old_certificate=old_certificate).certificate
    return Trial(certificate.own_bound < LOST + BOTH_ERR)


class Case(NamedTuple):
    """A simulation of one pool, and the probability with which its bounds may be false."""

    simulate: Callable[[np.random.Generator], Trial]
    allowed: float = DELTA


# A case's place in this order is its seed.
CASES = {
    "stopping at the best moment": Case(simulate_stopping),
    "skipping by outcome, and stopping at the best moment": Case(simulate_skipping),
    "a pool sorted by label": Case(simulate_sorted_pool),
    "groups": Case(simulate_groups),
    "the best of five candidates": Case(simulate_candidates),
    "a real-valued loss": Case(simulate_regression),
    "the new model's own bound": Case(simulate_own_bound, allowed=2 * DELTA),
}


def measure_case(name: str, pools: int) -> dict[str, Outcome]:
    """Tries a case on a number of pools. Returns its outcome, and those of its faults."""
    case = CASES[name]
    rng = np.random.default_rng(list(CASES).index(name))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rpb_jax.RpbWarning)
        trials = [case.simulate(rng) for _ in range(pools)]
    return tally_trials(name, trials, case.allowed)


def main(_: list[str]) -> int:
    return run_study("replacement/validity", CASES, lambda name: measure_case(name, _TRIALS.value))


if __name__ == "__main__":
    app.run(main)
