"""The methods. Each is a plan for the one stage engine.

All take `n`, the number of examples; `delta` and `delta_mc`, the probabilities with which the
sampling of data and of classifiers may mislead; and `n_reserved`, the number of first examples
that preprocessing was fitted on.
"""

import itertools
from collections.abc import Sequence

from rpb_jax.certificates.ledger import EVENTS, Claim, Ledger
from rpb_jax.certificates.plan import Plan, PriorGrid, Span, Stage
from rpb_jax.certificates.splits import Split, chunk_sizes
from rpb_jax.errors import RpbError

DELTA = 0.025
DELTA_MC = 0.01


def recursive(
    n: int,
    *,
    stages: int | None = None,
    split: Split = "geometric",
    gamma: float | Sequence[float] = 0.5,
    shares: Sequence[float] | None = None,
    reference_share: float = 0.0,
    inequality: str = "split_kl",
    prior_grid: PriorGrid | None = None,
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
      inequality: What bounds the excess loss: "split_kl" or (unexpected) "bernstein".
      prior_grid: Lets stage 1 choose π_0's variance from this grid.
      draws: The classifiers drawn for each example.
      delta: δ.
      delta_mc: δ′.
      n_reserved: The examples that preprocessing was fitted on.
    """
    if stages is None and isinstance(split, str):
        stages = 6
    chunks = _chunks(n, split, stages)
    gammas = _per_stage("gamma", gamma, len(chunks))
    weights = _per_stage("shares", 1.0 if shares is None else shares, len(chunks))
    if not all(weight >= 0 for weight in weights) or not weights[-1] > 0:
        raise RpbError(f"shares cannot be negative, and the last must be positive: {weights}")
    if not 0 <= reference_share < 1:
        raise RpbError(f"reference_share must lie in [0, 1), not {reference_share}")
    if inequality not in ("split_kl", "bernstein"):
        raise RpbError(f"inequality must be split_kl or bernstein, not {inequality!r}")

    planned = []
    entries: list[tuple[int, Claim, float]] = []
    for t, (chunk, stage_gamma, weight) in enumerate(zip(chunks, gammas, weights, strict=True), 1):
        evaluate = _from(chunk.start, n, n_reserved) if weight else None
        planned.append(Stage(chunk, evaluate, "previous" if t > 1 else "none", stage_gamma))
        if not weight:
            continue
        if t > 1 and reference_share and stage_gamma:
            entries.append((t, "reference_test_set", weight * reference_share))
            weight *= 1 - reference_share
        claims = _excess_claims(stage_gamma, inequality) if t > 1 else EVENTS[1:2]
        entries += [(t, claim, weight / len(claims)) for claim in claims]
    if reference_share and all(claim != "reference_test_set" for _, claim, _ in entries):
        raise RpbError(
            "reference_share needs an evaluated stage after the first with gamma above 0"
        )
    ledger = Ledger.divide(delta, delta_mc, entries)
    return Plan("recursive", n, tuple(planned), ledger, draws, n_reserved, prior_grid=prior_grid)


def uninformed(
    n: int,
    *,
    prior_grid: PriorGrid | None = None,
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """One stage from a data-free prior, with the PAC-Bayes-kl bound on all examples."""
    stage = Stage(Span(0, n), _from(0, n, n_reserved))
    ledger = Ledger.divide(delta, delta_mc, [(1, "posterior_errs", 1)])
    return Plan("uninformed", n, (stage,), ledger, draws, n_reserved, prior_grid=prior_grid)


def informed(
    n: int,
    *,
    split: Split = "uniform",
    draws: int = 1,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    n_reserved: int = 0,
) -> Plan:
    """A prior learnt on the first part, and the PAC-Bayes-kl bound on the second."""
    first, second = _two_parts("informed", n, split)
    stages = (Stage(first, None), Stage(second, _from(second.start, n, n_reserved)))
    ledger = Ledger.divide(delta, delta_mc, [(2, "posterior_errs", 1)])
    return Plan("informed", n, stages, ledger, draws, n_reserved)


def informed_excess(
    n: int,
    *,
    split: Split = "uniform",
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
    ledger = Ledger.divide(
        delta,
        delta_mc,
        [(2, "not_reference_only", 1), (2, "posterior_only", 1), (2, "reference_test_set", 2)],
    )
    return Plan("informed_excess", n, stages, ledger, draws, n_reserved, reference_train=first)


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


def _excess_claims(gamma: float, inequality: str) -> tuple[Claim, ...]:
    if inequality == "bernstein":
        return ("bernstein_excess",)
    # An event whose weight in the excess loss is zero needs no share.
    return {0: EVENTS[1:2], 1: EVENTS[::2]}.get(gamma, EVENTS)  # type: ignore[call-overload]


def _chunks(n: int, split: Split, stages: int | None) -> list[Span]:
    edges = itertools.accumulate(chunk_sizes(n, split, stages), initial=0)
    return [Span(start, stop) for start, stop in itertools.pairwise(edges)]


def _two_parts(method: str, n: int, split: Split) -> list[Span]:
    if not isinstance(split, str) and len(split) != 2:
        raise RpbError(f"{method} splits the data in two, but split has {len(split)} parts")
    return _chunks(n, split, 2)


def _from(start: int, n: int, n_reserved: int) -> Span:
    if n_reserved >= n:
        raise RpbError(f"preprocessing was fitted on all {n} examples: none is left to evaluate")
    return Span(max(start, n_reserved), n)


def _per_stage(name: str, value: float | Sequence[float], stages: int) -> list[float]:
    values = list(value) if isinstance(value, Sequence) else [value] * stages
    if len(values) != stages:
        raise RpbError(f"{name} lists {len(values)} values for {stages} stages")
    return [float(item) for item in values]
