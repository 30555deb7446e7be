"""The methods: Recursive PAC-Bayes and its baselines. Each is a function that makes a `Plan`.

The arguments that they have in common are described in `recursive`.
"""

import itertools
import numbers
import typing
from collections.abc import Sequence
from typing import Literal

from rpb_jax.base.arguments import (
    FromZeroToOne,
    as_number,
    as_tuple,
    as_whole,
    check_choice,
    convert_argument,
)
from rpb_jax.base.errors import RpbError
from rpb_jax.bounds._stages import INEQUALITIES
from rpb_jax.certificates.chunks import ChunkSplit, chunk_sizes
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, EVENTS, Ledger, Use, WeightedUse
from rpb_jax.certificates.plan import Plan, PriorGrid, Span, Stage, place_stage_bets

# The deepest recursion in the paper's experiments.
_DEFAULT_STAGES = 6


def recursive(
    n: int,
    *,
    stages: int | None = None,
    split: ChunkSplit = "geometric",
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
    """Plans Recursive PAC-Bayes: Theorem 5 of Wu, Zhang, Chérief-Abdellatif and Seldin (2024).

    Stage t trains on the t-th chunk, from the posterior of stage t − 1, and is evaluated on that
    chunk and all later ones. Its bound is the paper's equation (3): B_t = E_t + γ·B_{t−1}.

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

    >>> [(len(stage.train), stage.n_eval) for stage in recursive(8000, stages=3).stages]
    [(2000, 8000), (2000, 6000), (4000, 4000)]
    """
    if stages is None and isinstance(split, str):
        stages = _DEFAULT_STAGES
    chunks = _cut_chunks(n, split, stages)
    gammas = _list_for_each_stage("gamma", gamma, len(chunks))
    weights = _list_for_each_stage("shares", 1.0 if shares is None else shares, len(chunks))
    if not all(weight >= 0 for weight in weights) or not weights[-1] > 0:
        raise RpbError(f"shares cannot be negative, and the last must be positive: {weights}")
    if not 0 <= as_number("reference_share", reference_share) < 1:
        raise RpbError(f"reference_share must lie in [0, 1), not {reference_share}")

    planned = []
    entries: list[WeightedUse] = []
    for t, (chunk, stage_gamma, weight) in enumerate(zip(chunks, gammas, weights, strict=True), 1):
        evaluate = _choose_evaluation_span(chunk.start, n, n_reserved) if weight else None
        planned.append(Stage(chunk, evaluate, "previous" if t > 1 else "none", stage_gamma))
        if weight:
            entries += _divide_stage_weight(t, weight, stage_gamma, inequality, reference_share)
    tests_a_reference = any(use == "reference_test_set" for _, use, _ in entries)
    if reference_share and not tests_a_reference:
        raise RpbError(
            "reference_share needs an evaluated stage after the first with gamma above 0"
        )
    return _assemble_plan(
        "recursive",
        n,
        planned,
        Ledger.divide(delta, delta_mc, entries),
        classifier=classifier,
        error_guess=error_guess,
        draws=draws,
        n_reserved=n_reserved,
        prior_grid=prior_grid,
    )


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
    """Plans one stage from a prior that saw no data, with a bound on all examples.

    By default that is PAC-Bayes-kl, the paper's Theorem 1. The arguments are those of `recursive`.
    """
    stage = Stage(
        Span(0, as_whole("n", n)), _choose_evaluation_span(start=0, n=n, n_reserved=n_reserved)
    )
    use = _choose_plain_use("uninformed", inequality)
    return _assemble_plan(
        "uninformed",
        n,
        [stage],
        Ledger.divide(delta, delta_mc, [(1, use, 1)]),
        classifier=classifier,
        error_guess=error_guess,
        draws=draws,
        n_reserved=n_reserved,
        prior_grid=prior_grid,
    )


def informed(
    n: int,
    *,
    split: ChunkSplit = "uniform",
    inequality: str = "split_kl",
    classifier: str = "randomized",
    error_guess: float | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """Plans two stages: a prior is learnt on the first chunk, and a posterior on the second.

    Only the second stage gets a bound, on its own chunk and with all of δ and δ′. The arguments are
    those of `recursive`.
    """
    first, second = _cut_two_chunks("informed", n, split)
    evaluate = _choose_evaluation_span(second.start, n, n_reserved)
    use = _choose_plain_use("informed", inequality)
    return _assemble_plan(
        "informed",
        n,
        [Stage(first, evaluate=None), Stage(second, evaluate)],
        Ledger.divide(delta, delta_mc, [(2, use, 1)]),
        classifier=classifier,
        error_guess=error_guess,
        draws=draws,
        n_reserved=n_reserved,
    )


def informed_excess(
    n: int,
    *,
    split: ChunkSplit = "uniform",
    inequality: str = "split_kl",
    classifier: str = "randomized",
    error_guess: float | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """Plans the stages of `informed`, but bounds the excess loss over one network h*.

    h* is fitted on the first chunk. Half of δ pays for the bound on the excess, at γ = 1, and half
    for a test-set bound on h*; the certificate is their sum. The arguments are those of
    `recursive`.
    """
    first, second = _cut_two_chunks("informed_excess", n, split)
    evaluate = _choose_evaluation_span(second.start, n, n_reserved)
    uses = list_uses(inequality, gamma=1.0)
    entries: list[WeightedUse] = [(2, use, 1) for use in uses]
    entries.append((2, "reference_test_set", len(uses)))
    return _assemble_plan(
        "informed_excess",
        n,
        [Stage(first, evaluate=None), Stage(second, evaluate, "deterministic", gamma=1.0)],
        Ledger.divide(delta, delta_mc, entries),
        classifier=classifier,
        error_guess=error_guess,
        draws=draws,
        n_reserved=n_reserved,
        reference_train=first,
    )


def holdout(
    n: int,
    *,
    split: ChunkSplit = (0.7, 0.3),
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """Plans one network that is fitted on the first chunk and tested on the second.

    Its bound is the exact binomial tail, with δ + δ′. The arguments are those of `recursive`.
    """
    first, second = _cut_two_chunks("holdout", n, split)
    evaluate = _choose_evaluation_span(second.start, n, n_reserved)
    stage = Stage(first, evaluate, deterministic=True)
    ledger = Ledger.divide(delta, delta_mc, [(1, "holdout", 1)])
    return Plan("holdout", n, (stage,), ledger, n_reserved=n_reserved)


def list_uses(inequality: str, gamma: float | None) -> tuple[Use, ...]:
    """Lists the bounds among which a stage's share is divided equally.

    `gamma` is None for a stage without a reference. A term that has no weight in B_t at this γ gets
    no share. `bounds.stage_bounds`, whose γ may be traced, differs in this: under "split_kl" it
    pays for all three events at every γ.
    """
    check_choice("inequality", inequality, INEQUALITIES)
    if inequality == "bernstein" and gamma is not None:
        return ("bernstein_excess",)
    is_betting = inequality == "betting"
    if gamma is None or gamma == 0:
        return ("betting_loss",) if is_betting else ("posterior_errs",)
    if gamma == 1:
        return ("betting_excess",) if is_betting else ("not_reference_only", "posterior_only")
    return ("betting_loss", "betting_excess") if is_betting else EVENTS


def _divide_stage_weight(
    t: int, weight: float, gamma: float, inequality: str, reference_share: float
) -> list[WeightedUse]:
    """Divides the weight of stage t among its bounds and any test of its reference."""
    entries: list[WeightedUse] = []
    has_reference = t > 1
    if has_reference and reference_share and gamma:
        entries.append((t, "reference_test_set", weight * reference_share))
        weight *= 1 - reference_share
    uses = list_uses(inequality, gamma if has_reference else None)
    return entries + [(t, use, weight / len(uses)) for use in uses]


def _choose_plain_use(method: str, inequality: str) -> Use:
    """Returns the name of the one bound on which a method without an excess loss spends δ."""
    (use,) = list_uses(inequality, gamma=None)
    if inequality == "bernstein":
        raise RpbError(f"bernstein bounds an excess loss, and {method} has none: use betting")
    return use


def _assemble_plan(
    method: str,
    n: int,
    stages: Sequence[Stage],
    ledger: Ledger,
    *,
    classifier: str,
    error_guess: float | None,
    draws: int,
    n_reserved: int,
    prior_grid: PriorGrid | None = None,
    reference_train: Span | None = None,
) -> Plan:
    """Places the stages' bets and makes the plan, without any setting that it has no use for."""
    as_whole("draws", draws)
    if classifier == "single":
        draws = 1
    if error_guess is not None:
        error_guess = convert_argument("error_guess", error_guess, FromZeroToOne)
    stages = place_stage_bets(stages, ledger, draws, classifier, error_guess)
    has_bets = any(stage.loss_bets or stage.excess_bets for stage in stages)
    return Plan(
        method,
        n,
        stages,
        ledger,
        draws=draws,
        n_reserved=n_reserved,
        reference_train=reference_train,
        prior_grid=prior_grid,
        # The plan refuses any other name.
        classifier=typing.cast(Literal["randomized", "single"], classifier),
        error_guess=error_guess if has_bets else None,
    )


def _cut_chunks(n: int, split: ChunkSplit, stages: int | None) -> list[Span]:
    """Returns the positions of the chunks whose sizes `chunk_sizes` gives."""
    edges = itertools.accumulate(chunk_sizes(n, split, stages), initial=0)
    return [Span(start, stop) for start, stop in itertools.pairwise(edges)]


def _cut_two_chunks(method: str, n: int, split: ChunkSplit) -> list[Span]:
    if not isinstance(split, str) and len(as_tuple("split", split)) != 2:
        raise RpbError(f"{method} splits the data in two, but split has {len(split)} parts")
    return _cut_chunks(n, split, stages=2)


def _choose_evaluation_span(start: int, n: int, n_reserved: int) -> Span:
    """Returns the examples from `start` to n, without those that are reserved for preprocessing."""
    if as_whole("n_reserved", n_reserved, least=0) >= n:
        raise RpbError(f"preprocessing was fitted on all {n} examples: none is left to evaluate")
    return Span(max(start, n_reserved), n)


def _list_for_each_stage(name: str, value: float | Sequence[float], stages: int) -> list[float]:
    """Returns one number for each stage, from a setting that gives one for all or one for each."""
    is_scalar_array = getattr(value, "shape", None) == ()
    is_one_value = isinstance(value, numbers.Number | str) or is_scalar_array
    values = (value,) * stages if is_one_value else as_tuple(name, value)
    if len(values) != stages:
        raise RpbError(f"{name} lists {len(values)} values for {stages} stages")
    return [as_number(name, item) for item in values]
