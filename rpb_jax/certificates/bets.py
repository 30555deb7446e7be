"""The bets of the betting bound. They affect its tightness, and must not depend on its examples.

A bet is a number λ between 0 and 1. Bets are chosen here by their *stakes* C = −ln(1 − λ), the
constant of Catoni's bound, since the best stake is near √(2(KL + ln(1/δ))/(n·variance)).
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax import bounds
from rpb_jax.base.arguments import FromZeroToOne, StrictlyBetweenZeroAndOne, check_fields
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._betting import LARGEST_STAKE, LARGEST_STAKE_PER_DRAW, WIDE_STAKES, WIDE_WEIGHTS
from rpb_jax.bounds._values import VALUE_GRID_STEPS, compute_stakes_for_values
from rpb_jax.certificates.arithmetic import BoundRequest

MAX_BETS = 32

# How a guess is hedged: multiples of the stake that would be best if it were right, with weights.
# What is left of 1 goes to the wide grid.
# The best stake goes with the root of the error, so for a plain loss one bet covers a fair guess.
_AROUND_A_LOSS = {1.0: 0.95}
# An excess loss's variance is guessed less well, and a stream's final size is unknown.
_AROUND_A_ROUGH_GUESS = {1.0: 0.36, 0.65: 0.2, 1.55: 0.2, 0.4: 0.06, 2.5: 0.06}

# A growing n wants ever smaller stakes, so the wide grid is continued downwards by halving. The
# weights of the added stakes and that of the grid sum to 1.
_SMALLER_STAKES = 6
_WEIGHT_OF_A_SMALLER_STAKE = 0.01
_WEIGHT_BESIDE_SMALLER_STAKES = 0.94

# The best stake for a guess is sought among this many, each smaller than the last by this factor.
_STAKES_TRIED = 600
_STAKE_RATIO = 1.02
# A last stage's KL is small, but seldom 0.
_EXPECTED_KL = 0.3
# Short decimals read well in the stored plan, and come out the same on every machine.
_BET_DIGITS = 6
# Values are padded to one of these: each is a compiled program, and the longest is slow to run.
_PADDED_LENGTHS = (1024, VALUE_GRID_STEPS + 1, 2 * VALUE_GRID_STEPS + 1)


@dataclasses.dataclass(frozen=True)
class Bets:
    """The bets λ_j of one betting bound, and their weights.

    Any bets give a valid bound if they are fixed without its examples. There may be up to 32.

    Attributes:
      sizes: The λ_j, each strictly between 0 and 1.
      weights: One for each bet. They are not negative, and sum to at most 1.
    """

    sizes: tuple[StrictlyBetweenZeroAndOne, ...]
    weights: tuple[FromZeroToOne, ...]

    def __post_init__(self) -> None:
        """Refuses too few or too many bets, a missing weight, and weights that sum above 1."""
        check_fields(self)
        if not 1 <= len(self.sizes) == len(self.weights) <= MAX_BETS:
            raise RpbError(f"give from 1 to {MAX_BETS} bets, and a weight for each")
        if math.fsum(self.weights) > 1:
            raise RpbError(f"the weights of bets must sum to at most 1: {self.weights}")


class _GuessedLosses(NamedTuple):
    """The values that a loss would take if a guess were right, and how often it would take each."""

    values: tuple[float, ...]
    frequencies: tuple[float, ...]


def place_bets(
    n: int,
    *,
    draws: int | None,
    delta: float,
    error_guess: float | None = None,
    gamma: float = 0.0,
    growing: bool = False,
    for_values: bool = False,
    variance_guess: float | None = None,
) -> Bets:
    """Chooses the bets of one bound: a wide grid, and with a guess most weight near the best bet.

    Args:
      n: The number of examples; for a stream, the number that is expected.
      draws: The classifiers drawn for each example; None if there is no sampling to pay for.
      delta: The bound's share.
      error_guess: A guess of the error, made without these examples.
      gamma: The weight of the reference in the loss that is bounded.
      growing: Whether n may grow without limit, which calls for smaller bets too.
      for_values: Whether the loss is real-valued. Its variance may be small, which calls for bets
        near 1, and its mean alone is no guide.
      variance_guess: A guess of that variance, made like `error_guess`.
    """
    largest = LARGEST_STAKE
    if draws:
        largest = min(LARGEST_STAKE, LARGEST_STAKE_PER_DRAW * draws)

    if for_values:
        stakes = compute_stakes_for_values(np.array(float(n)), np.array(float(largest)))
        weights = np.full(len(stakes), 1 / len(stakes))
        if gamma or variance_guess is None:  # The variance of what is bounded is unknown.
            error_guess = None
    else:
        stakes = WIDE_STAKES / math.sqrt(n)
        weights = WIDE_WEIGHTS
        variance_guess = None

    if growing:
        stakes = np.append(stakes, stakes[0] / 2.0 ** np.arange(1, _SMALLER_STAKES + 1))
        added_weights = np.full(_SMALLER_STAKES, _WEIGHT_OF_A_SMALLER_STAKE)
        weights = np.append(_WEIGHT_BESIDE_SMALLER_STAKES * weights, added_weights)

    if error_guess is not None:
        hedge = _AROUND_A_ROUGH_GUESS if gamma or growing else _AROUND_A_LOSS
        guessed = _guess_losses(n, error_guess, gamma, variance_guess)
        best = _find_best_stake(n, draws, delta, guessed, largest)
        stakes = np.append(stakes, best * np.array(list(hedge)))
        weights = np.append((1 - sum(hedge.values())) * weights, list(hedge.values()))

    return _round_to_bets(np.minimum(stakes, largest), weights)


def _round_to_bets(stakes: np.ndarray, weights: np.ndarray) -> Bets:
    """Turns stakes C into rising bets λ = 1 − exp(−C) in short decimals, and merges equal ones."""
    weight_by_size: dict[float, float] = {}
    for stake, weight in sorted(zip(stakes, weights, strict=True)):
        size = float(f"{-math.expm1(-stake):.{_BET_DIGITS}g}")
        weight_by_size[size] = weight_by_size.get(size, 0.0) + weight
    # Weights are rounded strictly downwards, so that their sum stays below 1.
    scale = 10**_BET_DIGITS
    rounded = [math.floor(weight * scale - 1e-3) / scale for weight in weight_by_size.values()]
    return Bets(tuple(weight_by_size), tuple(rounded))


def _guess_losses(n: int, error: float, gamma: float, variance: float | None) -> _GuessedLosses:
    """Makes up a distribution of the loss ℓ − γℓ′ that fits a guessed error, and any variance."""
    # A guess of 0 comes from too few rows, and staking all on it would be costly.
    error = max(error, 1 / (n + 1))
    if variance is not None:
        # A loss that is either 0 or `high` has that mean and that variance.
        high = min(error + variance / error, 1)
        return _GuessedLosses(values=(0, high), frequencies=(1 - error / high, error / high))
    # Successive stages are taken to share three quarters of their errors. In the order of `Counts`:
    # neither errs, only the posterior, only the reference, both.
    error = min(error, 0.75)
    return _GuessedLosses(
        values=(0, 1, -gamma, 1 - gamma),
        frequencies=(1 - 1.25 * error, error / 4, error / 4, 0.75 * error),
    )


def _find_best_stake(
    n: int, draws: int | None, delta: float, guessed: _GuessedLosses, largest: float
) -> float:
    """Returns the stake up to `largest` whose bound is lowest if the n losses are as guessed.

    The stake of a bet λ is −ln(1 − λ).
    """
    stakes = largest * _STAKE_RATIO ** -np.arange(float(_STAKES_TRIED))
    sizes = -np.expm1(-stakes)
    # What an example with each value costs each bet: −ln(1 − λ·value), and more if it is sampled.
    costs = -np.log1p(-sizes[:, None] * guessed.values)
    if draws is not None:
        costs = -draws * np.log1p(-costs / draws)
    complexity = (_EXPECTED_KL - math.log(delta)) / n
    forecast_bounds = -np.expm1(-costs @ guessed.frequencies - complexity) / sizes
    return float(stakes[forecast_bounds.argmin()])


def request_betting_bound(
    counts: Sequence[float] | Mapping[int, float],
    *,
    gamma: float = 0.0,
    kl: float,
    n: int,
    delta: float,
    draws: int | None,
    bets: Bets,
) -> BoundRequest:
    """Requests the betting bound on the mean of ℓ − γℓ′.

    Args:
      counts: The four numbers of a `Counts`; or the `loss` or the `excess` of a `LossValues`.
      gamma: The weight of the reference in four counts. Values have it in them already.
      kl: The KL, or a single network's log-ratio.
      n: The number of examples.
      delta: The shares of δ and δ′ together.
      draws: The classifiers drawn for each example; None if there is no sampling to pay for.
      bets: Fixed without these examples.
    """
    # Further bets of weight 0 give all requests one shape.
    unused = MAX_BETS - len(bets.sizes)
    common = {
        "kl": kl,
        "n": n,
        "delta": delta,
        "bets": bets.sizes + bets.sizes[:1] * unused,
        "weights": bets.weights + (0.0,) * unused,
    }
    if not isinstance(counts, Mapping):
        # A δ′ of 0 asks for the sampling step, whose share is in `delta` already.
        outcomes = {"counts": counts, "gamma": gamma, "delta_mc": None if draws is None else 0.0}
        return BoundRequest(bounds.betting_excess_bound, common | outcomes)
    # Only the values that occurred: the whole grid would be several times slower.
    padded_length = min(length for length in _PADDED_LENGTHS if length >= len(counts))
    padding = [0] * (padded_length - len(counts))
    values = {
        "counts": list(counts.values()) + padding,
        "values": [step / VALUE_GRID_STEPS for step in counts] + padding,
        "draws": draws,
    }
    return BoundRequest(bounds.betting_bound, common | values)


def request_test_set_betting_bound(counts: Mapping[int, int], n: int, delta: float) -> BoundRequest:
    """Requests the betting bound on the `loss` or the `excess` of a `LossValues`.

    It is for one classifier that never saw the n examples, and bets on the wide grid.
    """
    bets = place_bets(n, draws=None, delta=delta, for_values=True)
    return request_betting_bound(counts, kl=0.0, n=n, delta=delta, draws=None, bets=bets)
