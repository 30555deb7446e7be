"""The bets of the betting bound. They affect its tightness, and must not depend on its examples."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from rpb_jax import bounds
from rpb_jax.base.arguments import Between, FromZeroToOne, check_fields
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._betting import LARGEST_STAKE, LARGEST_STAKE_PER_DRAW, WIDE_STAKES, WIDE_WEIGHTS
from rpb_jax.bounds._values import STEPS, stakes_for_values
from rpb_jax.certificates.arithmetic import Request

MAX_BETS = 32
# How a guess is hedged: multiples of the stake that would be best if it were right, with weights.
# What is left of 1 goes to the wide grid.
# The best stake goes with the root of the error, so for a plain loss one bet covers a fair guess.
_AROUND_A_LOSS = {1.0: 0.95}
# An excess loss's variance is guessed less well, and a stream's final size is unknown.
_AROUND_A_ROUGH_GUESS = {1.0: 0.36, 0.65: 0.2, 1.55: 0.2, 0.4: 0.06, 2.5: 0.06}
# A last stage's KL is small, but seldom 0.
_EXPECTED_KL = 0.3
_DIGITS = 6
# Values are padded to one of these: each is a compiled program, and the longest is slow to run.
_LENGTHS = (1024, STEPS + 1, 2 * STEPS + 1)


@dataclasses.dataclass(frozen=True)
class Bets:
    """The bets λ_j of one betting bound, and their weights.

    Attributes:
      sizes: The λ_j, each strictly between 0 and 1.
      weights: One for each bet. They are not negative, and sum to at most 1.
    """

    sizes: tuple[Between, ...]
    weights: tuple[FromZeroToOne, ...]

    def __post_init__(self) -> None:
        check_fields(self)
        if not 1 <= len(self.sizes) == len(self.weights) <= MAX_BETS:
            raise RpbError(f"give from 1 to {MAX_BETS} bets, and a weight for each")
        if math.fsum(self.weights) > 1:
            raise RpbError(f"the weights of bets must sum to at most 1: {self.weights}")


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
    """The wide grid, or with a guess the bet that would be best for it and a hedge.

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
    largest = min(LARGEST_STAKE, LARGEST_STAKE_PER_DRAW * (draws or math.inf))
    stakes, weights = WIDE_STAKES / math.sqrt(n), WIDE_WEIGHTS
    if for_values:
        stakes = stakes_for_values(np.array(float(n)), np.array(float(largest)))
        weights = np.full(len(stakes), 1 / len(stakes))
        error_guess = None if gamma or variance_guess is None else error_guess
    if growing:
        stakes = np.append(stakes, stakes[0] / 2.0 ** np.arange(1, 7))
        weights = np.append(0.94 * weights, np.full(6, 0.01))
    if error_guess is not None:
        hedge = _AROUND_A_ROUGH_GUESS if gamma or growing else _AROUND_A_LOSS
        expected = _expected(n, error_guess, gamma, variance_guess if for_values else None)
        best = _best_stake(n, draws, delta, *expected, largest)
        stakes = np.append(stakes, best * np.array(list(hedge)))
        weights = np.append((1 - sum(hedge.values())) * weights, list(hedge.values()))
    # Short decimals read well in the stored plan, and come out the same on every machine.
    merged: dict[float, float] = {}
    for stake, weight in sorted(zip(np.minimum(stakes, largest), weights, strict=True)):
        size = float(f"{-math.expm1(-stake):.{_DIGITS}g}")
        merged[size] = merged.get(size, 0.0) + weight
    rounded = (math.floor(weight * 10**_DIGITS - 1e-3) / 10**_DIGITS for weight in merged.values())
    return Bets(tuple(merged), tuple(rounded))


def betting(
    counts: Sequence[float | Fraction] | Mapping[int, float],
    *,
    gamma: float = 0.0,
    kl: float,
    n: int,
    delta: float,
    draws: int | None,
    bets: Bets,
) -> Request:
    """The betting bound on ℓ − γℓ′, from the four `Counts` or a part of `LossValues`."""
    unused = MAX_BETS - len(bets.sizes)
    arguments = {
        "kl": kl,
        "n": n,
        "delta": delta,
        "bets": bets.sizes + bets.sizes[:1] * unused,
        "weights": bets.weights + (0.0,) * unused,
    }
    if not isinstance(counts, Mapping):
        # `delta` holds the share of δ′ too.
        outcomes = {"counts": counts, "gamma": gamma, "delta_mc": None if draws is None else 0.0}
        return Request(bounds.betting_excess_bound, arguments | outcomes)
    # Only the values that occurred: the whole grid would be several times slower.
    padding = [0] * (min(size for size in _LENGTHS if size >= len(counts)) - len(counts))
    values = {
        "counts": [*counts.values(), *padding],
        "values": [*(step / STEPS for step in counts), *padding],
        "draws": draws,
    }
    return Request(bounds.betting_bound, arguments | values)


def held_out_values(counts: Mapping[int, int], n: int, delta: float) -> Request:
    """The bound from a part of `LossValues`, for one classifier that never saw the n examples."""
    bets = place_bets(n, draws=None, delta=delta, for_values=True)
    return betting(counts, kl=0.0, n=n, delta=delta, draws=None, bets=bets)


def _expected(
    n: int, error: float, gamma: float, variance: float | None
) -> tuple[Sequence[float], Sequence[float]]:
    """The values that the examples would show if the guess were right, and their frequencies."""
    # A guess of 0 comes from too few rows, and staking all on it would be costly.
    error = max(error, 1 / (n + 1))
    if variance is not None:
        high = min(error + variance / error, 1)  # With 0, it gives that mean and that variance.
        return (0, high), (1 - error / high, error / high)
    # Successive stages are taken to share three quarters of their errors.
    error = min(error, 0.75)
    return (0, 1, -gamma, 1 - gamma), (1 - 1.25 * error, error / 4, error / 4, 0.75 * error)


def _best_stake(
    n: int,
    draws: int | None,
    delta: float,
    values: Sequence[float],
    frequencies: Sequence[float],
    largest: float,
) -> float:
    """The stake whose bound would be lowest if the examples showed these values so often."""
    stakes = largest * 1.02 ** -np.arange(600.0)
    sizes = -np.expm1(-stakes)
    costs = -np.log1p(-sizes[:, None] * values)
    if draws is not None:
        costs = -draws * np.log1p(-costs / draws)
    forecasts = -np.expm1(-costs @ frequencies - (_EXPECTED_KL - math.log(delta)) / n) / sizes
    return float(stakes[forecasts.argmin()])
