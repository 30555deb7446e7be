"""From a plan and its evidence to a certificate, in float64 on the host."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax import bounds
from rpb_jax.certificates.certificate import Certificate, MeanNetworkBound, StageCertificate
from rpb_jax.certificates.evidence import Counts, Evidence, StageEvidence
from rpb_jax.certificates.ledger import EVENTS, Claim, Share, round_down
from rpb_jax.certificates.plan import Plan, Stage
from rpb_jax.errors import RpbError

ASSUMPTIONS = (
    "The examples are independent draws from one distribution, and so are future ones.",
    "The settings and the seed were fixed before any result on these examples was seen.",
)

# A rational number just below 6/π², the normaliser of the prior grid's weights.
_GRID_NORMALISER = Fraction(6079271018, 10**10)


class StageBounds(NamedTuple):
    """B_t and the tightest bound of a stage, with the parts that B_t is made of."""

    bound: float = 1.0
    tightest: float = 1.0
    excess_bound: float | None = None
    reference_bound: float | None = None


def certify(plan: Plan, evidence: Evidence) -> Certificate:
    """Computes every stage's bounds. A pure function: nothing from training enters it."""
    _check_fit(plan, evidence)
    stages = []
    previous = StageBounds()
    for t, (stage, measured) in enumerate(zip(plan.stages, evidence.stages, strict=True), 1):
        shares = plan.ledger.of_stage(t)
        if t == 1 and evidence.prior_index is not None:
            shares = _after_choosing_prior(shares, evidence.prior_index)
        previous = _bounds_of(stage, measured, shares, previous)
        stages.append(_stage_certificate(plan, stage, measured, previous))
    return Certificate(
        method=plan.method,
        delta=plan.ledger.delta,
        delta_mc=plan.ledger.delta_mc,
        confidence=plan.ledger.confidence,
        bound=previous.bound,
        tightest=previous.tightest,
        train_error=evidence.train_error,
        test_error=stages[-1].test_error,
        loss=evidence.loss,
        n=plan.n,
        n_reserved=plan.n_reserved,
        prior_index=evidence.prior_index,
        stages=tuple(stages),
        ledger=plan.ledger.shares,
        mean_network=_mean_network_bound(plan, evidence.mean_network),
        assumptions=(*ASSUMPTIONS, *evidence.assumptions),
        fingerprints=evidence.fingerprints,
    )


def stage_bounds(
    counts: Counts,
    *,
    kl: float,
    n: int,
    gamma: float,
    shares: Mapping[Claim, Share],
    reference: StageBounds | None,
) -> StageBounds:
    """One step of the recursion. `reference` bounds the reference's error, if there is one."""
    m = counts.total
    with float64_on_host():
        events = [m - counts.reference_only, counts.posterior_only + counts.both]
        frequencies = np.array([fraction_up(k, m) for k in (*events, counts.posterior_only)])
        # An event without a share gets delta = 0, and so the trivial bound 1.
        tails = bounds.sampled_pac_bayes_kl_bound(
            frequencies,
            kl=kl,
            n=n,
            m=m,
            delta=np.array([shares[e].delta if e in shares else 0.0 for e in EVENTS]),
            delta_mc=np.array([shares[e].delta_mc if e in shares else 0.0 for e in EVENTS]),
        )
        if reference is None:
            return StageBounds(float(tails[1]), float(tails[1]))

        test_set = 1.0
        if share := shares.get("reference_test_set"):
            error = fraction_up(counts.reference_only + counts.both, m)
            test_set = float(bounds.kl_bound(error, n=n, delta=share.delta))
        carried, best_carried = min(reference.bound, test_set), min(reference.tightest, test_set)

        excess = float(bounds.excess_bound(tails, gamma=gamma))
        if share := shares.get("bernstein_excess"):
            bernstein = bounds.bernstein_excess_bound(
                np.array(dataclasses.astuple(counts)),
                gamma=gamma,
                kl=kl,
                n=n,
                delta=share.delta,
                delta_mc=share.delta_mc,
            )
            excess = float(np.minimum(excess, bernstein))
        at_plan_gamma = bounds.recursion_step(
            excess, np.array([carried, best_carried]), gamma=gamma
        )
        tightest = np.min([*at_plan_gamma, bounds.tightest_step(tails, best_carried)])
        return StageBounds(float(at_plan_gamma[0]), float(tightest), excess, carried)


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """Runs the bound functions in float64 on the CPU: accelerators may have no float64."""
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def _bounds_of(
    stage: Stage, measured: StageEvidence, shares: Mapping[Claim, Share], previous: StageBounds
) -> StageBounds:
    if stage.evaluate is None or measured.counts is None:
        return StageBounds()
    if measured.kl is None:
        share = shares["holdout"]
        bound = _binomial_tail(measured.counts, share.delta, share.delta_mc)
        return StageBounds(bound, bound)
    references = {"none": None, "previous": previous, "deterministic": StageBounds()}
    return stage_bounds(
        measured.counts,
        kl=measured.kl,
        n=len(stage.evaluate),
        gamma=stage.gamma,
        shares=shares,
        reference=references[stage.reference],
    )


def _stage_certificate(
    plan: Plan, stage: Stage, measured: StageEvidence, result: StageBounds
) -> StageCertificate:
    counts = measured.counts
    empirical_excess = None
    if counts is not None and stage.reference != "none":
        empirical_excess = counts.posterior_error - stage.gamma * counts.reference_error
    return StageCertificate(
        n_train=len(stage.train),
        n_eval=0 if stage.evaluate is None else len(stage.evaluate),
        draws=plan.draws,
        kl=measured.kl,
        gamma=stage.gamma,
        reference=stage.reference,
        train=stage.train,
        evaluate=stage.evaluate,
        counts=counts,
        empirical_excess=empirical_excess,
        test_error=measured.test_error,
        **result._asdict(),
    )


def _mean_network_bound(plan: Plan, counts: Counts | None) -> MeanNetworkBound | None:
    if counts is None:
        return None
    bound = _binomial_tail(counts, plan.ledger.delta, plan.ledger.delta_mc)
    return MeanNetworkBound(counts.total, counts.posterior_error, bound, plan.ledger.confidence)


def _binomial_tail(counts: Counts, delta: float, delta_mc: float) -> float:
    # A single network has no sampling term, so δ′ is free to join δ.
    budget = round_down(Fraction(delta) + Fraction(delta_mc))
    errors = counts.posterior_only + counts.both
    with float64_on_host():
        return float(bounds.binomial_tail_bound(errors, n=counts.total, delta=budget))


def _after_choosing_prior(shares: Mapping[Claim, Share], index: int) -> dict[Claim, Share]:
    kept = _GRID_NORMALISER / index**2
    return {
        claim: dataclasses.replace(share, delta=round_down(Fraction(share.delta) * kept))
        for claim, share in shares.items()
    }


def fraction_up(count: int, total: int) -> float:
    """count/total, rounded up."""
    return abs(round_down(Fraction(-count, total)))


def _check_fit(plan: Plan, evidence: Evidence) -> None:
    if len(evidence.stages) != len(plan.stages):
        raise RpbError(
            f"the plan has {len(plan.stages)} stages, but the evidence {len(evidence.stages)}"
        )
    index = evidence.prior_index
    if (plan.prior_grid is None) != (index is None) or (index is not None and index < 1):
        raise RpbError("the evidence needs a prior index from 1 on exactly if the plan has a grid")
    for t, (stage, measured) in enumerate(zip(plan.stages, evidence.stages, strict=True), 1):
        if stage.deterministic != (measured.kl is None):
            raise RpbError(
                f"stage {t} must have a KL unless it is deterministic, and none if it is"
            )
        if measured.kl is not None:
            check_kl(t, measured.kl)
        expected = 0 if stage.evaluate is None else len(stage.evaluate) * plan.draws
        check_counts(
            t, measured.counts or Counts(), expected, has_reference=stage.reference != "none"
        )


def check_kl(t: int, kl: float) -> None:
    """Refuses a number that is no KL."""
    if not 0 <= kl < math.inf:
        raise RpbError(f"the KL of stage {t} is {kl}: it must be finite and at least 0")


def check_counts(t: int, counts: Counts, expected: int, *, has_reference: bool) -> None:
    """Refuses counts that the stage's draws cannot have given."""
    if counts.total != expected:
        raise RpbError(f"the counts of stage {t} sum to {counts.total}, not to {expected}")
    if not has_reference and counts.reference_only + counts.both:
        raise RpbError(f"the counts of stage {t} show errors of a reference, but it has none")
