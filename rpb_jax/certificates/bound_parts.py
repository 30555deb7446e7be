"""What a certificate's bounds are made of, for reports. No guarantee rests on these figures."""

import dataclasses
from typing import Literal

from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Counts, choose_divergence, compute_measured_loss
from rpb_jax.certificates.ledger import EVENTS, select_stage_shares
from rpb_jax.certificates.recursion import (
    BoundsOfStage,
    StageTerms,
    bound_each_stage,
    bound_plain_losses,
)

BOUND_PARTS = ("error", "sampling of classifiers", "confidence", "KL")
Branch = Literal["plain", "recursive"]

# With this many examples the confidence term vanishes, and the sampling term is all that is left.
_ENDLESS_EXAMPLES = 10**15
# A stored bound and the same bound computed again may differ by this much.
_RECOMPUTING_TOLERANCE = 1e-9


def decompose_bounds(certificate: Certificate) -> dict[int, dict[str, list[float]]]:
    """Splits the bounds of each evaluated stage into the `BOUND_PARTS`.

    Returns, by the stage's number and then for "bound" and "tightest", four running sums: the
    measured error, and then the bound as each further part is switched on in the whole recursion.
    Only kl on a randomized classifier has a separate sampling step; elsewhere that part is 0.
    """
    terms_without_kl = [
        dataclasses.replace(terms, divergence=0.0) for terms in _recover_stage_terms(certificate)
    ]
    with_sampling = bound_each_stage([_keep_sampling_alone(terms) for terms in terms_without_kl])
    with_confidence = bound_each_stage(terms_without_kl)
    sums = {}
    for index, stage in enumerate(certificate.stages):
        if stage.counts is None:
            continue
        error = compute_measured_loss(stage.counts, stage.values)
        partial = [with_sampling[index], with_confidence[index]]
        # A negative log-ratio lowers the bound, and is shown as a KL of 0.
        towards_bound = [min(each.bound, stage.bound) for each in partial]
        towards_tightest = [min(each.tightest, stage.tightest) for each in partial]
        sums[index + 1] = {
            "bound": [error, *towards_bound, stage.bound],
            "tightest": [error, *towards_tightest, stage.tightest],
        }
    return sums


def find_tightest_branches(certificate: Certificate) -> list[Branch | None]:
    """Finds which kind of bound gave each stage's `tightest`; None where that is the trivial 1.

    "plain" is a bound on the stage's own loss, and "recursive" one that adds a bound on its excess
    loss to that of its reference.
    """
    plain_bounds = bound_plain_losses(_recover_stage_terms(certificate))
    branches: list[Branch | None] = []
    for stage, plain_bound in zip(certificate.stages, plain_bounds, strict=True):
        # At γ = 0, Bernstein's bound on the excess is one on the stage's own loss.
        is_bernstein_on_loss = stage.gamma == 0 and plain_bound == 1
        is_plain_as_low = plain_bound <= stage.tightest + _RECOMPUTING_TOLERANCE
        if stage.tightest == 1:
            branches.append(None)
        elif stage.reference == "none" or is_bernstein_on_loss or is_plain_as_low:
            branches.append("plain")
        else:
            branches.append("recursive")
    return branches


def _recover_stage_terms(certificate: Certificate) -> list[StageTerms]:
    """Reads from a certificate what its bounds were computed from.

    What stage 1 paid for choosing its prior from a grid is left out.
    """
    return [
        StageTerms(
            counts=stage.counts or Counts(),
            values=stage.values,
            n=stage.n_eval,
            divergence=choose_divergence(stage.kl, stage.log_ratio),
            is_one_network=stage.log_ratio is not None or stage.kl is None,
            gamma=stage.gamma,
            reference=stage.reference,
            shares=select_stage_shares(certificate.ledger, t),
            loss_bets=stage.loss_bets,
            excess_bets=stage.excess_bets,
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]


def _keep_sampling_alone(terms: StageTerms) -> StageTerms:
    """Returns terms whose bounds pay for the sampling of classifiers, but not for that of examples.

    If the stage's inequality has no separate sampling step, its bounds are then its measured loss.
    """
    has_sampling_step = not terms.is_one_network and any(use in EVENTS for use in terms.shares)
    if has_sampling_step or not terms.shares:
        return dataclasses.replace(terms, n=_ENDLESS_EXAMPLES)
    loss = compute_measured_loss(terms.counts, terms.values)
    return StageTerms(known=BoundsOfStage(bound=loss, tightest=loss))
