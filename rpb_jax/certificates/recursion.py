"""From the counts of all stages to their bounds. Runs and streams both come through here."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rpb_jax import bounds
from rpb_jax.bounds._recursion import unroll
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.arithmetic import Request
from rpb_jax.certificates.bets import Bets, betting
from rpb_jax.certificates.evidence import Counts, LossValues
from rpb_jax.certificates.ledger import EVENTS, Share, Use
from rpb_jax.certificates.plan import Reference

_FEWEST_PADDED_STAGES = 16
# The shares that pay for a bound on a stage's own loss.
_PLAIN_USES: tuple[Use, ...] = ("posterior_errs", "betting_loss", "holdout")


class StageBounds(NamedTuple):
    """B_t and the tightest bound of a stage, with the parts that B_t is made of."""

    bound: float = 1.0
    tightest: float = 1.0
    excess_bound: float | None = None
    reference_bound: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageTerms:
    """All that a stage's bounds are computed from. Without shares they are the known ones.

    Attributes:
      counts: The outcomes of its draws.
      values: The values of their losses, if the bets are on those.
      n: The number of examples.
      divergence: The KL, or for a single network its log-ratio.
      single: Whether one fixed network is certified, so that there is no sampling to pay for.
      gamma: The γ of B_t.
      reference: What its loss is compared with.
      shares: What each inequality may spend.
      loss_bets: The bets of the share "betting_loss".
      excess_bets: The bets of the share "betting_excess".
      known: Bounds on the stage that hold already, and are kept where they are lower.
    """

    counts: Counts = dataclasses.field(default_factory=Counts)
    values: LossValues | None = None
    n: int = 0
    divergence: float = 0.0
    single: bool = False
    gamma: float = 0.0
    reference: Reference = "none"
    shares: Mapping[Use, Share] = dataclasses.field(default_factory=dict)
    loss_bets: Bets | None = None
    excess_bets: Bets | None = None
    known: StageBounds = dataclasses.field(default_factory=StageBounds)

    def request(self, share: Share) -> Request:
        """The inequality that a share pays for."""
        counts = self.counts
        match share.claim:
            case "holdout":
                return arithmetic.binomial_tail(counts.errors, counts.total, share.total)
            case "reference_test_set":
                errors = counts.reference_only + counts.both
                return arithmetic.held_out_kl(errors, counts.total, n=self.n, delta=share.delta)
            case "betting_loss":
                return self._betting(0.0, share, self.loss_bets)
            case "betting_excess":
                return self._betting(self.gamma, share, self.excess_bets)
            case "bernstein_excess":
                arguments = self._arguments(share) | {"gamma": self.gamma}
                return Request(bounds.bernstein_excess_bound, arguments)
        return arithmetic.event(use=share.claim, **self._arguments(share))

    def _arguments(self, share: Share) -> dict[str, Any]:
        """What the kl and Bernstein inequalities take. A single network adds δ′ to δ."""
        return {
            "counts": dataclasses.astuple(self.counts),
            "kl": self.divergence,
            "n": self.n,
            "delta": share.total if self.single else share.delta,
            "delta_mc": None if self.single else share.delta_mc,
        }

    def _betting(self, gamma: float, share: Share, bets: Bets | None) -> Request:
        assert bets is not None
        counts: Any = dataclasses.astuple(self.counts)
        if self.values is not None:
            counts = self.values.excess if gamma else self.values.loss
        return betting(
            counts,
            gamma=gamma,
            kl=self.divergence,
            n=self.n,
            delta=share.total,
            draws=None if self.single else self.counts.total // self.n,
            bets=bets,
        )


def plain_bounds(stages: Sequence[StageTerms]) -> list[float]:
    """Each stage's bound on its own loss, without the recursion; 1 if it has no share for one."""
    paid = _evaluate_shares(stages)
    return [min(paid.get((index, use), 1.0) for use in _PLAIN_USES) for index in range(len(stages))]


def _evaluate_shares(stages: Sequence[StageTerms]) -> dict[tuple[int, Use], float]:
    return arithmetic.evaluate(
        {
            (index, use): stage.request(share)
            for index, stage in enumerate(stages)
            for use, share in stage.shares.items()
        }
    )


def stage_bounds(stages: Sequence[StageTerms]) -> list[StageBounds]:
    """Evaluates every inequality that has a share, and runs the recursion over the results."""
    paid = _evaluate_shares(stages)

    def inputs(index: int, stage: StageTerms) -> dict[str, Any]:
        def lowest(*uses: Use) -> float:
            return min(paid.get((index, use), 1.0) for use in uses)

        return {
            "tail_bounds": [lowest(event) for event in EVENTS],
            "gamma": 0.0 if stage.reference == "none" else stage.gamma,
            "follows": stage.reference == "previous",
            "known_reference": lowest("reference_test_set"),
            "known_excess": lowest("bernstein_excess", "betting_excess"),
            "known_loss": lowest(*_PLAIN_USES),
            "known_bound": stage.known.bound,
            "known_tightest": stage.known.tightest,
        }

    rows = [inputs(*each) for each in enumerate(stages)]
    if all(stage.reference == "none" for stage in stages):
        # No bound builds on another, so there is no recursion to compile.
        plain = [min(row["known_loss"], row["known_bound"]) for row in rows]
        return [
            StageBounds(bound, min(bound, stage.known.tightest))
            for bound, stage in zip(plain, stages, strict=True)
        ]
    padded = max(_FEWEST_PADDED_STAGES, 4 ** math.ceil(math.log(len(stages), 4)))
    rows += [inputs(len(stages), StageTerms())] * (padded - len(stages))
    columns = arithmetic.on_host(unroll, {name: [row[name] for row in rows] for name in rows[0]})
    results = zip(*(column.tolist() for column in columns), strict=True)
    return [
        StageBounds(*result[: 4 if stage.shares and stage.reference != "none" else 2])
        for stage, result in zip(stages, results, strict=False)
    ]
