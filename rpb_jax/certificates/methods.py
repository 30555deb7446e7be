"""The methods. Each is a plan for the one stage engine.

The arguments that they have in common are described in `recursive`.
"""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

from rpb_jax.base.arguments import (
    FromZeroToOne,
    as_number,
    as_tuple,
    as_whole,
    check_choice,
    checked,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._stages import INEQUALITIES
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, EVENTS, Ledger, Use
from rpb_jax.certificates.plan import Plan, PriorGrid, Span, Stage, with_bets

Split = str | Sequence[float]


def recursive(
    n: int,
    *,
    stages: int | None = None,
    split: Split = "geometric",
    gamma: float | Sequence[float] = 0.5,
    shares: Sequence[float] | None = None,
    reference_share: float = 0.0,
    prior_grid: PriorGrid | None = None,
    inequality: str = "split_kl",
    classifier: str = "randomized",
    error_guess: float | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """Recursive PAC-Bayes: Theorem 5 of Wu, Zhang, Chérief-Abdellatif and Seldin (2024).

    Args:
      n: The number of examples.
      stages: The number of stages T; 6 unless `split` lists the chunks.
      split: See `chunk_sizes`.
      gamma: One γ for all stages, or one for each. Stage 1's bound does not use its γ.
      shares: The stages' weights in δ and δ′; equal by default. Weight 0 skips a stage's bound.
      reference_share: The fraction of a stage's weight that pays for a test-set bound on its
        reference, which replaces B_{t-1} where it is smaller.
      prior_grid: Lets stage 1 choose π_0's variance from this grid.
      inequality: "split_kl", "betting", or (unexpected) "bernstein" for an excess loss.
      classifier: "randomized", or "single" for one network drawn from each posterior.
      error_guess: A guess of the error that centres the bets; other inequalities ignore it. It may
        rest only on the examples before the first that any stage is evaluated on.
      draws: The classifiers drawn for each example. A single network always has 1.
      delta: δ, the probability with which the sampling of examples may mislead.
      delta_mc: δ′, likewise for the sampling of classifiers.
      n_reserved: The first examples, which preprocessing or a pilot has read. None is evaluated.
    """
    if stages is None and isinstance(split, str):
        stages = 6
    chunks = _chunks(n, split, stages)
    gammas = _per_stage("gamma", gamma, len(chunks))
    weights = _per_stage("shares", 1.0 if shares is None else shares, len(chunks))
    if not all(weight >= 0 for weight in weights) or not weights[-1] > 0:
        raise RpbError(f"shares cannot be negative, and the last must be positive: {weights}")
    if not 0 <= as_number("reference_share", reference_share) < 1:
        raise RpbError(f"reference_share must lie in [0, 1), not {reference_share}")

    planned = []
    entries: list[tuple[int, Use, float]] = []
    for t, (chunk, stage_gamma, weight) in enumerate(zip(chunks, gammas, weights, strict=True), 1):
        evaluate = _from(chunk.start, n, n_reserved) if weight else None
        planned.append(Stage(chunk, evaluate, "previous" if t > 1 else "none", stage_gamma))
        if not weight:
            continue
        if t > 1 and reference_share and stage_gamma:
            entries.append((t, "reference_test_set", weight * reference_share))
            weight *= 1 - reference_share
        uses = uses_for(inequality, stage_gamma if t > 1 else None)
        entries += [(t, use, weight / len(uses)) for use in uses]
    if reference_share and all(claim != "reference_test_set" for _, claim, _ in entries):
        raise RpbError(
            "reference_share needs an evaluated stage after the first with gamma above 0"
        )
    ledger = Ledger.divide(delta, delta_mc, entries)
    measuring = classifier, error_guess, draws, n_reserved
    return _plan("recursive", n, planned, ledger, *measuring, prior_grid=prior_grid)


def uninformed(
    n: int,
    *,
    prior_grid: PriorGrid | None = None,
    inequality: str = "split_kl",
    classifier: str = "randomized",
    error_guess: float | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """One stage from a data-free prior, bounded on all examples. Arguments as for `recursive`."""
    stage = Stage(Span(0, as_whole("n", n)), _from(0, n, n_reserved))
    ledger = Ledger.divide(delta, delta_mc, [(1, _plain_use("uninformed", inequality), 1)])
    measuring = classifier, error_guess, draws, n_reserved
    return _plan("uninformed", n, [stage], ledger, *measuring, prior_grid=prior_grid)


def informed(
    n: int,
    *,
    split: Split = "uniform",
    inequality: str = "split_kl",
    classifier: str = "randomized",
    error_guess: float | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """A prior learnt on the first part, and a bound on the second. Arguments as for `recursive`."""
    first, second = _two_parts("informed", n, split)
    stages = (Stage(first, None), Stage(second, _from(second.start, n, n_reserved)))
    ledger = Ledger.divide(delta, delta_mc, [(2, _plain_use("informed", inequality), 1)])
    measuring = classifier, error_guess, draws, n_reserved
    return _plan("informed", n, stages, ledger, *measuring)


def informed_excess(
    n: int,
    *,
    split: Split = "uniform",
    inequality: str = "split_kl",
    classifier: str = "randomized",
    error_guess: float | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """As `informed`, but bounds the excess over a network h* fitted on the first part."""
    first, second = _two_parts("informed_excess", n, split)
    stages = (
        Stage(first, None),
        Stage(second, _from(second.start, n, n_reserved), "deterministic", gamma=1.0),
    )
    uses = uses_for(inequality, 1.0)
    entries: list[tuple[int, Use, float]] = [(2, use, 1) for use in uses]
    ledger = Ledger.divide(delta, delta_mc, [*entries, (2, "reference_test_set", len(uses))])
    measuring = classifier, error_guess, draws, n_reserved
    return _plan("informed_excess", n, stages, ledger, *measuring, reference_train=first)


def holdout(
    n: int,
    *,
    split: Split = (0.7, 0.3),
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """One network fitted on the first part, and the exact binomial tail on the second."""
    first, second = _two_parts("holdout", n, split)
    stage = Stage(first, _from(second.start, n, n_reserved), deterministic=True)
    ledger = Ledger.divide(delta, delta_mc, [(1, "holdout", 1)])
    return Plan("holdout", n, (stage,), ledger, n_reserved=n_reserved)


def chunk_sizes(n: int, split: Split = "geometric", stages: int | None = None) -> tuple[int, ...]:
    """Divides `n` examples into chunks that are never empty, whatever their values.

    Args:
      n: The number of examples.
      split: "geometric" (the last chunk is half of all, the one before it half of the rest, and
        so on), "uniform", sizes that sum to `n`, or fractions that sum to 1.
      stages: The number of chunks. A list of sizes or fractions implies it.

    >>> chunk_sizes(60000, "geometric", 4)
    (7500, 7500, 15000, 30000)
    >>> chunk_sizes(10, (0.7, 0.3))
    (7, 3)
    """
    as_whole("the number of examples", n, least=0)
    if not isinstance(split, str):
        split = [as_number("each part of split", x) for x in as_tuple("split", split)]
        if stages not in (None, len(split)):
            raise RpbError(f"split lists {len(split)} chunks, but stages is {stages}")
        return _listed(n, split)
    if split not in ("geometric", "uniform"):
        raise RpbError(f"split must be geometric, uniform or a list of sizes, not {split!r}")
    stages = as_whole("stages", stages)
    _require_enough(n, stages)
    if split == "uniform":
        return _between([n * t // stages for t in range(1, stages)], n)
    return _between([n >> (stages - t) for t in range(1, stages)], n)


def uses_for(inequality: str, gamma: float | None) -> tuple[Use, ...]:
    """The inequalities that divide a stage's share. `gamma` is None if it has no reference."""
    check_choice("inequality", inequality, INEQUALITIES)
    if inequality == "bernstein" and gamma is not None:
        return ("bernstein_excess",)
    # Whatever has no weight in B_t at this γ needs no share.
    if inequality == "betting":
        both: tuple[Use, ...] = ("betting_loss", "betting_excess")
        return both[:1] if not gamma else both[1:] if gamma == 1 else both
    return EVENTS[1:2] if not gamma else EVENTS[::2] if gamma == 1 else EVENTS


def _plain_use(method: str, inequality: str) -> Use:
    (use,) = uses_for(inequality, None)
    if inequality == "bernstein":
        raise RpbError(f"bernstein bounds an excess loss, and {method} has none: use betting")
    return use


def _plan(
    method: str,
    n: int,
    stages: Sequence[Stage],
    ledger: Ledger,
    classifier: str,
    error_guess: float | None,
    draws: int,
    n_reserved: int,
    **others: Any,
) -> Plan:
    as_whole("draws", draws)
    draws = 1 if classifier == "single" else draws
    guess = None if error_guess is None else checked("error_guess", error_guess, FromZeroToOne)
    stages = with_bets(stages, ledger, draws, classifier, guess)
    has_bets = any(stage.loss_bets or stage.excess_bets for stage in stages)
    others |= {"classifier": classifier, "error_guess": guess if has_bets else None}
    return Plan(method, n, stages, ledger, draws, n_reserved, **others)


def _chunks(n: int, split: Split, stages: int | None) -> list[Span]:
    edges = itertools.accumulate(chunk_sizes(n, split, stages), initial=0)
    return [Span(start, stop) for start, stop in itertools.pairwise(edges)]


def _two_parts(method: str, n: int, split: Split) -> list[Span]:
    if not isinstance(split, str) and len(as_tuple("split", split)) != 2:
        raise RpbError(f"{method} splits the data in two, but split has {len(split)} parts")
    return _chunks(n, split, 2)


def _from(start: int, n: int, n_reserved: int) -> Span:
    if as_whole("n_reserved", n_reserved, least=0) >= n:
        raise RpbError(f"preprocessing was fitted on all {n} examples: none is left to evaluate")
    return Span(max(start, n_reserved), n)


def _per_stage(name: str, value: float | Sequence[float], stages: int) -> list[float]:
    is_one = isinstance(value, numbers.Number | str) or getattr(value, "shape", None) == ()
    values = (value,) * stages if is_one else as_tuple(name, value)
    if len(values) != stages:
        raise RpbError(f"{name} lists {len(values)} values for {stages} stages")
    return [as_number(name, item) for item in values]


def _listed(n: int, split: Sequence[float]) -> tuple[int, ...]:
    if len(split) == 0 or not all(0 < part < math.inf for part in split):
        raise RpbError(f"every part of split must be positive, but it is {list(split)}")
    if sum(split) == n and all(part == int(part) for part in split):
        return tuple(int(part) for part in split)
    if not math.isclose(sum(split), 1):
        raise RpbError(
            f"split sums to {sum(split):g}: give whole sizes that sum to the {n} examples, "
            "or fractions that sum to 1"
        )
    _require_enough(n, len(split))
    return _between([round(n * done) for done in itertools.accumulate(split[:-1])], n)


def _require_enough(n: int, stages: int) -> None:
    if stages > n:
        raise RpbError(f"more stages ({stages}) than examples ({n}): every stage needs one")


def _between(cuts: Sequence[int], n: int) -> tuple[int, ...]:
    """The sizes between `cuts`, each moved as little as leaves every chunk an example."""
    edges = [0]
    for index, cut in enumerate(cuts):
        edges.append(min(max(cut, edges[-1] + 1), n - (len(cuts) - index)))
    return tuple(int(stop - start) for start, stop in itertools.pairwise([*edges, n]))
