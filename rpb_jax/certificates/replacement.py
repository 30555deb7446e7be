"""The evidence of a comparison, in the pool's random order, and the bounds that follow from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax import bounds
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._replacement import BETS, WEIGHTS, list_cuts
from rpb_jax.bounds._values import STEPS
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.outcomes import Outcomes

# Disagreements are padded to this length times a power of four: each is a compiled program.
_SHORTEST = 256
# A trace looks at so many disagreements at least.
_TRACED = 1024
# A forecast takes the models for equally good, with the weight of so many labels.
_PRIOR_LABELS = 20


class Disagreements(NamedTuple):
    """The rows on which a candidate and the old model answer differently, in the pool's order.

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
        """The same evidence about the old model, with the candidate as its reference."""
        own = self.counts
        counts = Counts(own.neither, own.reference_only, own.posterior_only, own.both)
        return self._replace(excess=self.saving, saving=self.excess, counts=counts)


def tally_disagreements(
    positions: np.ndarray, labelled: np.ndarray, new_losses: np.ndarray, old_losses: np.ndarray
) -> Disagreements:
    """The evidence, from both models' losses on those disagreements that are `labelled`."""
    difference = np.zeros(len(positions))
    difference[labelled] = new_losses.astype(np.float64) - old_losses
    counts = Outcomes(new_losses).tally(old_losses).counts if labelled.any() else Counts()
    return Disagreements(
        positions=positions,
        labelled=labelled,
        excess=np.ceil(difference * STEPS).astype(np.int16),
        saving=np.ceil(-difference * STEPS).astype(np.int16),
        counts=counts,
    )


def choose_bets(is_zero_one: bool) -> Bets:
    """The bets of a comparison. They depend on nothing of its pool."""
    if is_zero_one:
        return Bets(BETS, WEIGHTS)
    # Real-valued losses may differ by very little, which calls for large bets.
    halved = tuple(weight / 2 for weight in WEIGHTS)
    return Bets((*BETS, 0.65, 0.85, 0.9975), (*halved, 0.125, 0.125, 0.25))


def bound_excess(evidence: Disagreements, n: int, delta: float, bets: Bets) -> float:
    """An upper bound on the candidate's true loss less the old model's, as a part of 1."""
    length = _SHORTEST
    while length < len(evidence.positions):
        length *= 4
    padding = (0, length - len(evidence.positions))
    arguments = {
        "positions": np.pad(evidence.positions, padding, constant_values=n),
        "excess": np.pad(evidence.excess, padding) / STEPS,
        "labelled": np.pad(evidence.labelled, padding),
        "n": n,
        "delta": delta,
        "bets": bets.sizes,
        "weights": bets.weights,
    }
    bound = float(arithmetic.on_host(bounds.replacement_bound, arguments))
    if math.isnan(bound):
        raise RpbError("the evidence gives no bound: one of its numbers is out of range")
    return bound


def trace_bound(
    evidence: Disagreements, n: int, delta: float, bets: Bets, label_counts: Sequence[int]
) -> list[float]:
    """The bound that the first labels alone give, for each of these rising numbers of labels."""
    labels_so_far = np.cumsum(evidence.labelled)
    total = len(evidence.positions)
    found = []
    for count in label_counts:
        # Far behind the last label, a cut is hardly better than the one that needs no label.
        stop = total
        if 0 < count < evidence.labelled.sum():
            stop = min(total, max(_TRACED, int(np.searchsorted(labels_so_far, count)) + 1))
        first = evidence._replace(
            positions=evidence.positions[:stop],
            labelled=(evidence.labelled & (labels_so_far <= count))[:stop],
            excess=evidence.excess[:stop],
        )
        size = n if stop == total else int(evidence.positions[stop])
        found.append(bound_excess(first, size, delta, bets))
    return np.minimum.accumulate(found).tolist()


def forecast_cut(
    evidence: Disagreements, n: int, delta: float, bets: Bets, goal: float
) -> int | None:
    """How far into the pool labels will likely be needed for a bound of `goal`. No guarantee.

    It takes the open disagreements to turn out as the labelled ones did. It is None if the whole
    pool would then not do.
    """
    seen = evidence.excess[evidence.labelled] / STEPS
    size = np.sqrt(np.mean(seen**2)) if len(seen) >= _PRIOR_LABELS else 1.0
    expected = np.append(seen, np.resize([size, -size], _PRIOR_LABELS))
    cuts = list_cuts(len(evidence.positions))
    open_before = np.append(0, np.cumsum(~evidence.labelled))[cuts]
    sizes = np.append(evidence.positions, n)[cuts]
    log_wealth = np.full(len(cuts), -np.inf)
    for bet, weight in zip(bets.sizes, bets.weights, strict=True):
        known_costs = np.append(0, np.cumsum(-np.log1p(-bet * seen)))[cuts - open_before]
        open_costs = open_before * np.mean(-np.log1p(-bet * expected))
        gains = -sizes * math.log1p(-bet * goal)
        log_wealth = np.logaddexp(log_wealth, math.log(weight) + gains - known_costs - open_costs)
    is_enough = log_wealth > -math.log(delta)
    return int(sizes[is_enough.argmax()]) if is_enough.any() else None
