"""Tests a certificate's claims on new examples. A test that passes proves nothing."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.certificates import answering, arithmetic
from rpb_jax.certificates.arithmetic import BoundRequest
from rpb_jax.certificates.asking import Question
from rpb_jax.certificates.bets import request_test_set_betting_bound
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import LossValues
from rpb_jax.certificates.outcomes import Outcomes
from rpb_jax.certificates.wording import get_terms


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One claim beside the new examples.

    Attributes:
      claim: What was certified.
      n: How many of the new examples, or groups, bear on it.
      seen: The value of its metric on them, in the claim's units; None if there are none.
      is_alarm: Whether they contradict the claim by more than chance explains.
    """

    claim: Claim
    n: int
    seen: float | None
    is_alarm: bool


class _ClaimTest(NamedTuple):
    """A claim, restated as: the mean of some good outcome is at least `promised`.

    The new examples contradict it if an upper bound on that mean is below `promised`.

    Attributes:
      n: As in `Finding`.
      seen: As in `Finding`.
      upper_bounds: A request for an upper bound on each part, such as each class of a balanced
        error. The mean is over the parts. A part without examples has None, and counts as 1.
      promised: The least that the claim allows.
    """

    n: int
    seen: float | None
    upper_bounds: Sequence[BoundRequest | None]
    promised: float


def check_claims_on_new_data(
    certified_claims: Sequence[Claim],
    outcomes: Mapping[str, Outcomes],
    classes: Sequence[str],
    level: float,
) -> tuple[Finding, ...]:
    """Tests each claim on new examples, with an equal part of `level`.

    Args:
      certified_claims: A certificate's claims, with any loss in its own units. At least one.
      outcomes: Each classifier's outcomes on the new examples, by the name that the claims give it.
      classes: The names of the classes.
      level: The probability of any alarm if all claims are true of these examples.
    """
    confusions = {name: each.tabulate_answers() for name, each in outcomes.items()}
    level_of_each = level / len(certified_claims)
    tests = []
    for claim in certified_claims:
        if claim.metric == "advantage":
            tests.append(_restate_advantage(claim, outcomes, level_of_each))
        elif claim.loss is not None:
            tests.append(_restate_loss(claim, outcomes[claim.classifier], level_of_each))
        else:
            counts = _count_mistakes_by_part(claim, outcomes, confusions[claim.classifier], classes)
            tests.append(_restate_rate(claim, counts, level_of_each))

    # All bounds are computed in one call.
    requests = {}
    for index, test in enumerate(tests):
        for part, request in enumerate(test.upper_bounds):
            if request is not None:
                requests[index, part] = request
    bounds = arithmetic.evaluate(requests)

    found = []
    for index, (claim, test) in enumerate(zip(certified_claims, tests, strict=True)):
        parts = range(len(test.upper_bounds))
        at_most = statistics.fmean(bounds.get((index, part), 1.0) for part in parts)
        is_alarm = at_most < test.promised
        found.append(Finding(claim=claim, n=test.n, seen=test.seen, is_alarm=is_alarm))
    return tuple(found)


def _restate_advantage(claim: Claim, outcomes: Mapping[str, Outcomes], level: float) -> _ClaimTest:
    """For a claim on one classifier's lead. The good outcome is the other's loss less its own."""
    assert claim.versus is not None and claim.lower is not None
    own_losses = outcomes[claim.classifier].losses
    other_losses = outcomes[claim.versus].losses
    n = len(own_losses)
    scale = get_terms(claim).scale
    differences = LossValues.of(other_losses, own_losses, gamma=1).excess
    lead = float(np.mean(other_losses - own_losses, dtype=np.float64))
    request = request_test_set_betting_bound(differences, n, level)
    return _ClaimTest(n, lead * scale, [request], promised=claim.lower / scale)


def _restate_loss(claim: Claim, outcomes: Outcomes, level: float) -> _ClaimTest:
    """For a claim on an expected loss. The good outcome is 1 minus the loss."""
    assert claim.upper is not None
    n = len(outcomes.losses)
    scale = get_terms(claim).scale
    request = request_test_set_betting_bound(LossValues.of(1 - outcomes.losses).loss, n, level)
    mean_loss = float(outcomes.losses.mean(dtype=np.float64))
    return _ClaimTest(n, mean_loss * scale, [request], promised=1 - claim.upper / scale)


def _restate_rate(claim: Claim, counts: Sequence[tuple[int, int]], level: float) -> _ClaimTest:
    """For a claim on a rate, from each part's mistakes and total. A right answer is good."""
    requests: list[BoundRequest | None] = []
    rates = []
    for mistakes, total in counts:
        if total == 0:
            requests.append(None)
            continue
        requests.append(
            arithmetic.request_binomial_tail(total - mistakes, total, level / len(counts))
        )
        rates.append(mistakes / total)
    n = sum(total for _, total in counts)
    rate_of_mistakes = statistics.fmean(rates) if rates else None
    if claim.upper is not None:
        return _ClaimTest(n, rate_of_mistakes, requests, promised=1 - claim.upper)
    rate_of_successes = None if rate_of_mistakes is None else 1 - rate_of_mistakes
    return _ClaimTest(n, rate_of_successes, requests, promised=claim.lower or 0.0)


def _count_mistakes_by_part(
    claim: Claim,
    outcomes: Mapping[str, Outcomes],
    confusions: Sequence[Confusion],
    classes: Sequence[str],
) -> Sequence[tuple[int, int]]:
    """For each part of a claim on a rate: the outcomes that count against it, and all of them.

    A balanced error has a part for each class, and any other rate has one. `marks` say for each
    example whether, under the certificate's thresholds, it was wrong, answered and covered.
    """
    own = outcomes[claim.classifier]
    if claim.versus is not None:
        just_one_errs = own.losses != outcomes[claim.versus].losses
        is_mistake = own.losses[just_one_errs] > 0
    elif claim.metric == "coverage":
        assert own.marks is not None
        is_mistake = ~own.marks.is_covered
    elif claim.metric == "answered":
        assert own.marks is not None
        is_mistake = ~own.marks.is_answered
    elif claim.metric == "answered_error":
        assert own.marks is not None
        is_mistake = own.marks.is_wrong[own.marks.is_answered]
    else:
        label = None if claim.class_ is None else classes.index(claim.class_)
        subgroup = next(iter(claim.subgroup.items())) if claim.subgroup else None
        question = Question(claim.metric, label, subgroup)
        return answering.count_mistakes(question, confusions, len(classes))
    return [(int(is_mistake.sum()), len(is_mistake))]
