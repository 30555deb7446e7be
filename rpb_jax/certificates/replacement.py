"""The evidence of a comparison, in the pool's random order, and the bounds that follow from it.

Where two models give the same answer, the difference of their losses is 0 whatever the label. So
only the disagreements need one, and a disagreement without a label counts as the worst case. A
*cut* is a number of the pool's first rows. The bounds of all cuts hold at once; the lowest is used.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax import bounds
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._replacement import REPLACEMENT_BETS, REPLACEMENT_WEIGHTS, list_cuts
from rpb_jax.bounds._values import VALUE_GRID_STEPS
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.outcomes import Outcomes

# Disagreements are padded to this length times a power of four: each is a compiled program.
_SHORTEST_PADDED_LENGTH = 256
# A trace looks at this many disagreements at least.
_FEWEST_TRACED = 1024
# A forecast takes the models for equally good, with the weight of this many labels.
_PRIOR_LABELS = 20
# Real-valued losses may differ by very little, which calls for large bets. These weigh one half.
_LARGE_BETS = (0.65, 0.85, 0.9975)
_WEIGHTS_OF_LARGE_BETS = (0.125, 0.125, 0.25)


class Disagreements(NamedTuple):
    """The rows on which a candidate and the old model answer differently, in the pool's order.

    The pool is the set of examples on which both models answered, in a random order.

    Attributes:
      positions: Their places in the shuffled pool.
      labelled: Whether each has a label.
      excess: The candidate's loss less the old model's, in 4096ths and rounded up; 0 without label.
      saving: The old model's loss less the candidate's, likewise.
      counts: Who erred on the labelled ones. The candidate is the "posterior".
    """

    positions: np.ndarray
    labelled: np.ndarray
    excess: np.ndarray
    saving: np.ndarray
    counts: Counts

    def swap_models(self) -> "Disagreements":
        """Returns the same evidence about the old model, with the candidate as its reference."""
        counts = Counts(
            neither=self.counts.neither,
            posterior_only=self.counts.reference_only,
            reference_only=self.counts.posterior_only,
            both=self.counts.both,
        )
        return self._replace(excess=self.saving, saving=self.excess, counts=counts)


def tally_disagreements(
    positions: np.ndarray, labelled: np.ndarray, new_losses: np.ndarray, old_losses: np.ndarray
) -> Disagreements:
    """Builds the evidence of a comparison.

    The pool is the set of examples on which both models answered.

    Args:
      positions: The places of all disagreements in the shuffled pool, rising.
      labelled: Whether each of them has a label.
      new_losses: The candidate's losses in [0, 1], on the labelled disagreements alone.
      old_losses: The old model's, likewise.
    """
    difference = np.zeros(len(positions))
    difference[labelled] = new_losses.astype(np.float64) - old_losses
    counts = Outcomes(new_losses).tally(old_losses).counts if labelled.any() else Counts()
    return Disagreements(
        positions=positions,
        labelled=labelled,
        excess=np.ceil(difference * VALUE_GRID_STEPS).astype(np.int16),
        saving=np.ceil(-difference * VALUE_GRID_STEPS).astype(np.int16),
        counts=counts,
    )


def choose_bets(is_zero_one: bool) -> Bets:
    """Returns the bets of a comparison. They depend on none of the examples that are compared."""
    if is_zero_one:
        return Bets(REPLACEMENT_BETS, REPLACEMENT_WEIGHTS)
    halved = tuple(weight / 2 for weight in REPLACEMENT_WEIGHTS)
    return Bets((*REPLACEMENT_BETS, *_LARGE_BETS), (*halved, *_WEIGHTS_OF_LARGE_BETS))


def bound_excess(evidence: Disagreements, n: int, delta: float, bets: Bets) -> float:
    """Bounds the candidate's true loss less the old model's from above, as a part of 1.

    `n` is the number of all examples that both answered, agreements included. The bound fails with
    probability `delta`.
    """
    length = _SHORTEST_PADDED_LENGTH
    while length < len(evidence.positions):
        length *= 4
    padding = (0, length - len(evidence.positions))
    arguments = {
        "positions": np.pad(evidence.positions, padding, constant_values=n),
        "excess": np.pad(evidence.excess, padding) / VALUE_GRID_STEPS,
        "labelled": np.pad(evidence.labelled, padding),
        "n": n,
        "delta": delta,
        "bets": bets.sizes,
        "weights": bets.weights,
    }
    return _compute_valid_bound(bounds.replacement_bound, arguments)


def _compute_valid_bound(function: Callable[..., Any], arguments: Mapping[str, Any]) -> float:
    """Calls a function of `rpb_jax.bounds` in float64, and refuses a result of NaN."""
    bound = float(arithmetic.call_on_host(function, arguments))
    if math.isnan(bound):
        raise RpbError("the evidence gives no bound: one of its numbers is out of range")
    return bound


def bound_excess_or_fall_back(evidence: Disagreements, n: int, delta: float, bets: Bets) -> float:
    """`bound_excess`, unless the pool's own mean excess is known to lie above that bound.

    The lowest cut then owes its bound to a lucky start of the order, and is likely to be one of the
    failures that `delta` allows. The last cut, of all n rows, takes its place. It is never lower.
    """
    bound = bound_excess(evidence, n, delta, bets)
    best_case = np.where(evidence.labelled, evidence.excess / VALUE_GRID_STEPS, -1)
    if best_case.sum() / n <= bound:
        return bound
    worst_case = np.where(evidence.labelled, evidence.excess, VALUE_GRID_STEPS)
    counts = np.bincount(worst_case + VALUE_GRID_STEPS, minlength=2 * VALUE_GRID_STEPS + 1)
    counts[VALUE_GRID_STEPS] += n - len(worst_case)  # The agreements, whose excess is 0.
    arguments = {
        "counts": counts,
        "values": bounds.value_grid(),
        "kl": 0.0,
        "n": n,
        "delta": delta,
        "bets": bets.sizes,
        "weights": bets.weights,
    }
    return _compute_valid_bound(bounds.betting_bound, arguments)


def trace_bound(
    evidence: Disagreements, n: int, delta: float, bets: Bets, label_counts: Sequence[int]
) -> list[float]:
    """Computes the bound that the first labels alone give, for each of these rising numbers.

    The other arguments are those of `bound_excess`. The bounds never rise, and none is below the
    one that is certified from all labels.
    """
    labels_so_far = np.cumsum(evidence.labelled)
    n_disagreements = len(evidence.positions)
    found = []
    for count in label_counts:
        # Far behind the last label, a cut is hardly better than the one that needs no label. So the
        # rest of the pool is left out, which is quicker.
        stop = n_disagreements
        if 0 < count < evidence.labelled.sum():
            after_last_label = int(np.searchsorted(labels_so_far, count)) + 1
            stop = min(n_disagreements, max(_FEWEST_TRACED, after_last_label))
        is_among_first_labels = evidence.labelled & (labels_so_far <= count)
        first_part = evidence._replace(
            positions=evidence.positions[:stop],
            labelled=is_among_first_labels[:stop],
            excess=evidence.excess[:stop],
        )
        rows = n if stop == n_disagreements else int(evidence.positions[stop])
        found.append(bound_excess(first_part, rows, delta, bets))
    certified = bound_excess_or_fall_back(evidence, n, delta, bets)
    return np.maximum(np.minimum.accumulate(found), certified).tolist()


def forecast_cut(
    evidence: Disagreements, n: int, delta: float, bets: Bets, goal: float
) -> int | None:
    """Forecasts how far into the pool, in rows, labels will be needed for a bound of `goal`.

    It takes the unlabelled disagreements to turn out as the labelled ones did, and is no guarantee.
    It is None if the whole pool would then not do. The other arguments are those of `bound_excess`.
    The pool is all n examples that both models answered, in their random order. A cut is a number
    of its first rows, and the excess is the candidate's loss less the old model's.
    """
    observed = evidence.excess[evidence.labelled] / VALUE_GRID_STEPS
    typical_size = np.sqrt(np.mean(observed**2)) if len(observed) >= _PRIOR_LABELS else 1.0
    wins_and_losses = np.resize([typical_size, -typical_size], _PRIOR_LABELS)
    expected = np.append(observed, wins_and_losses)

    # For each cut: the disagreements before it, those of them without and with a label, its rows.
    cuts = list_cuts(len(evidence.positions))
    n_unlabelled = np.append(0, np.cumsum(~evidence.labelled))[cuts]
    n_labelled = cuts - n_unlabelled
    rows = np.append(evidence.positions, n)[cuts]

    # A cut gives the bound `goal` once the mixture of bets against `goal` has a wealth of 1/δ.
    log_wealth = np.full(len(cuts), -np.inf)
    for bet, weight in zip(bets.sizes, bets.weights, strict=True):
        known_costs = np.append(0, np.cumsum(-np.log1p(-bet * observed)))[n_labelled]
        expected_costs = n_unlabelled * np.mean(-np.log1p(-bet * expected))
        gains = -rows * math.log1p(-bet * goal)
        log_wealth_of_bet = math.log(weight) + gains - known_costs - expected_costs
        log_wealth = np.logaddexp(log_wealth, log_wealth_of_bet)
    is_enough = log_wealth > -math.log(delta)
    return int(rows[is_enough.argmax()]) if is_enough.any() else None
