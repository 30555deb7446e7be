"""From the counts of all stages to their bounds. Runs and streams both come through here."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rpb_jax import bounds
from rpb_jax.bounds._recursion import unroll_recursion
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.arithmetic import BoundRequest
from rpb_jax.certificates.bets import Bets, request_betting_bound
from rpb_jax.certificates.evidence import Counts, LossValues
from rpb_jax.certificates.ledger import EVENTS, Share, Use
from rpb_jax.certificates.plan import Reference

# The stages are padded to a power of four, and to this many at least: each length is compiled.
_FEWEST_PADDED_STAGES = 16
# The shares that pay for a bound on a stage's own loss, and for one on its excess loss as a whole.
_PLAIN_USES: tuple[Use, ...] = ("posterior_errs", "betting_loss", "holdout")
_EXCESS_USES: tuple[Use, ...] = ("bernstein_excess", "betting_excess")


class BoundsOfStage(NamedTuple):
    """The bounds of one stage. A bound of 1 says nothing.

    Attributes:
      bound: B_t = E_t + γ·B_{t−1}, the paper's equation (3).
      tightest: The lowest bound on the stage's error that its shares pay for.
      excess_bound: E_t; None for a stage without a reference or without shares.
      reference_bound: The bound on the reference's error that B_t builds on; None likewise.
    """

    bound: float = 1.0
    tightest: float = 1.0
    excess_bound: float | None = None
    reference_bound: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageTerms:
    """All that a stage's bounds are computed from. A stage without shares keeps its `known` ones.

    Attributes:
      counts: The outcomes of its draws.
      values: The values of their losses, if the bets are on those.
      n: The number of examples.
      divergence: The KL, or for a single network its log-ratio.
      is_one_network: Whether one fixed network is certified, so that no sampling is paid for.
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
    is_one_network: bool = False
    gamma: float = 0.0
    reference: Reference = "none"
    shares: Mapping[Use, Share] = dataclasses.field(default_factory=dict)
    loss_bets: Bets | None = None
    excess_bets: Bets | None = None
    known: BoundsOfStage = dataclasses.field(default_factory=BoundsOfStage)

    def request(self, share: Share) -> BoundRequest:
        """Requests the inequality that `share` pays for, on this stage's evidence."""
        counts = self.counts
        match share.claim:
            case "holdout":
                return arithmetic.request_binomial_tail(counts.errors, counts.total, share.total)
            case "reference_test_set":
                reference_errors = counts.reference_only + counts.both
                return arithmetic.request_test_set_kl_bound(
                    reference_errors, counts.total, n=self.n, delta=share.delta
                )
            case "betting_loss":
                return self._request_betting(gamma=0.0, share=share, bets=self.loss_bets)
            case "betting_excess":
                return self._request_betting(self.gamma, share, self.excess_bets)
            case "bernstein_excess":
                return self._request_bernstein(share)
            case _:
                return self._request_event(share)

    def _choose_deltas(self, share: Share) -> tuple[float, float | None]:
        """Returns the δ and δ′ to spend. One network has no sampling step, so its δ′ joins δ."""
        if self.is_one_network:
            return share.total, None
        return share.delta, share.delta_mc

    def _request_event(self, share: Share) -> BoundRequest:
        """Requests PAC-Bayes-kl on the probability of the event that the share is for."""
        delta, delta_mc = self._choose_deltas(share)
        return arithmetic.request_event_bound(
            dataclasses.astuple(self.counts),
            share.claim,
            kl=self.divergence,
            n=self.n,
            delta=delta,
            delta_mc=delta_mc,
        )

    def _request_bernstein(self, share: Share) -> BoundRequest:
        """Requests the unexpected Bernstein bound on the excess loss ℓ − γℓ′."""
        delta, delta_mc = self._choose_deltas(share)
        arguments = {
            "counts": dataclasses.astuple(self.counts),
            "kl": self.divergence,
            "n": self.n,
            "delta": delta,
            "delta_mc": delta_mc,
            "gamma": self.gamma,
        }
        return BoundRequest(bounds.bernstein_excess_bound, arguments)

    def _request_betting(self, gamma: float, share: Share, bets: Bets | None) -> BoundRequest:
        """Requests the betting bound on ℓ − γℓ′: from its values if they were kept, else counts."""
        assert bets is not None
        counts: Sequence[int] | Mapping[int, int]
        if self.values is None:
            counts = dataclasses.astuple(self.counts)
        elif gamma:
            counts = self.values.excess
        else:
            counts = self.values.loss
        return request_betting_bound(
            counts,
            gamma=gamma,
            kl=self.divergence,
            n=self.n,
            delta=share.total,
            draws=None if self.is_one_network else self.counts.total // self.n,
            bets=bets,
        )


class _StepInputs(NamedTuple):
    """One stage's arguments to `unroll_recursion`, which describes them."""

    tail_bounds: list[float]
    gamma: float
    follows: bool
    known_reference: float
    known_excess: float
    known_loss: float
    known_bound: float
    known_tightest: float


def bound_each_stage(stages: Sequence[StageTerms]) -> list[BoundsOfStage]:
    """Evaluates every inequality that has a share, and runs the recursion (3) over the results."""
    proven = _evaluate_shares(stages)
    steps = [_gather_step_inputs(stage, own) for stage, own in zip(stages, proven, strict=True)]
    if all(stage.reference == "none" for stage in stages):
        # No bound builds on another, so there is no recursion to compile.
        return [_bound_without_reference(step) for step in steps]

    unrolled = _unroll_on_host(steps)
    results = []
    for stage, found in zip(stages, unrolled, strict=True):
        has_excess_bound = bool(stage.shares) and stage.reference != "none"
        results.append(found if has_excess_bound else BoundsOfStage(found.bound, found.tightest))
    return results


def bound_plain_losses(stages: Sequence[StageTerms]) -> list[float]:
    """Returns each stage's bound on its own loss, without the recursion; 1 if none was paid for."""
    return [_pick_lowest_bound(proven, _PLAIN_USES) for proven in _evaluate_shares(stages)]


def _evaluate_shares(stages: Sequence[StageTerms]) -> list[dict[Use, float]]:
    """Returns for each stage the bound that each of its shares pays for, by the share's use."""
    requests = {}
    for index, stage in enumerate(stages):
        for use, share in stage.shares.items():
            requests[index, use] = stage.request(share)
    proven: list[dict[Use, float]] = [{} for _ in stages]
    for (index, use), bound in arithmetic.evaluate(requests).items():
        proven[index][use] = bound
    return proven


def _pick_lowest_bound(proven: Mapping[Use, float], uses: Sequence[Use]) -> float:
    """Returns the lowest bound among these uses. One that had no share has the trivial bound 1.

    A use names an inequality, and `proven` holds the bounds of those that had a part of δ.
    """
    return min(proven.get(use, 1.0) for use in uses)


def _gather_step_inputs(stage: StageTerms, proven: Mapping[Use, float]) -> _StepInputs:
    """Arranges the bounds that a stage's shares paid for as the recursion takes them."""
    return _StepInputs(
        tail_bounds=[proven.get(event, 1.0) for event in EVENTS],
        gamma=0.0 if stage.reference == "none" else stage.gamma,
        follows=stage.reference == "previous",
        known_reference=proven.get("reference_test_set", 1.0),
        known_excess=_pick_lowest_bound(proven, _EXCESS_USES),
        known_loss=_pick_lowest_bound(proven, _PLAIN_USES),
        known_bound=stage.known.bound,
        known_tightest=stage.known.tightest,
    )


def _bound_without_reference(step: _StepInputs) -> BoundsOfStage:
    """Returns the bounds of a stage that builds on no other: that on its loss, or a known one."""
    bound = min(step.known_loss, step.known_bound)
    return BoundsOfStage(bound, min(bound, step.known_tightest))


def _unroll_on_host(steps: list[_StepInputs]) -> list[BoundsOfStage]:
    """Runs the recursion in float64. Empty stages are appended, so that few lengths compile."""
    length = max(_FEWEST_PADDED_STAGES, 4 ** math.ceil(math.log(len(steps), 4)))
    empty = _gather_step_inputs(StageTerms(), proven={})
    padded = steps + [empty] * (length - len(steps))
    columns = {name: [getattr(step, name) for step in padded] for name in _StepInputs._fields}
    found = arithmetic.call_on_host(unroll_recursion, columns)
    return [
        BoundsOfStage(
            bound=float(found.bound[index]),
            tightest=float(found.tightest[index]),
            excess_bound=float(found.excess_bound[index]),
            reference_bound=float(found.reference_bound[index]),
        )
        for index in range(len(steps))
    ]
