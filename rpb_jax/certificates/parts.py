"""What a run's bounds are made of, for the report."""

import dataclasses

from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.ledger import EVENTS
from rpb_jax.certificates.recursion import StageBounds, StageTerms, stage_bounds

PARTS = ("error", "sampling of classifiers", "confidence", "KL")
# With this many examples the confidence term vanishes, and the sampling term is all that is left.
_ENDLESS = 10**15


def parts_of_bounds(certificate: Certificate) -> dict[int, dict[str, list[float]]]:
    """For each evaluated stage, `bound` and `tightest` as running sums over `PARTS`.

    Each sum is the whole recursion again, with only the parts so far switched on. Only split-kl on
    a randomized classifier has a separate sampling step; elsewhere that part is 0.
    """
    without_kl = [
        StageTerms(
            counts=stage.counts or Counts(),
            n=stage.n_eval,
            single=stage.log_ratio is not None,
            gamma=stage.gamma,
            reference=stage.reference,
            shares={s.claim: s for s in certificate.ledger if s.stage == t and s.index is None},
            loss_bets=stage.loss_bets,
            excess_bets=stage.excess_bets,
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]
    sums: dict[int, dict[str, list[float]]] = {}
    partial = zip(
        *map(stage_bounds, (list(map(_sampling_alone, without_kl)), without_kl)), strict=True
    )
    for t, (stage, pair) in enumerate(zip(certificate.stages, partial, strict=True), 1):
        if stage.counts is None:
            continue
        sums[t] = {}
        for name in ("bound", "tightest"):
            # A negative log-ratio lowers the bound, and is shown as a KL of 0.
            rises = (min(getattr(part, name), getattr(stage, name)) for part in (*pair, stage))
            sums[t][name] = [stage.counts.posterior_error, *rises]
    return sums


def _sampling_alone(terms: StageTerms) -> StageTerms:
    if not terms.shares or (not terms.single and set(terms.shares) & set(EVENTS)):
        return dataclasses.replace(terms, n=_ENDLESS)
    return StageTerms(known=StageBounds(*[terms.counts.posterior_error] * 2))
