"""Tests a certificate's claims on later examples. A test that passes proves nothing."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.certificates import arithmetic, claims
from rpb_jax.certificates.arithmetic import Request
from rpb_jax.certificates.asking import Question
from rpb_jax.certificates.bets import held_out_values
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import LossValues
from rpb_jax.certificates.outcomes import Outcomes
from rpb_jax.certificates.wording import terms_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One claim beside the later examples.

    Attributes:
      claim: What was certified.
      n: How many of the later examples, or groups, bear on it.
      seen: The value of its metric on them, in the claim's units; None if there are none.
      is_alarm: Whether they contradict the claim by more than chance explains.
    """

    claim: Claim
    n: int
    seen: float | None
    is_alarm: bool


def findings(
    made: Sequence[Claim],
    seen: Mapping[str, Outcomes],
    classes: Sequence[str],
    level: float,
) -> tuple[Finding, ...]:
    """Tests each claim with an equal part of `level`.

    Args:
      made: A certificate's claims, with any loss in its own units.
      seen: By the name that the claims give it, each classifier's outcomes.
      classes: The names of the classes.
      level: The probability of any alarm if all claims are true of these examples.
    """
    tables = {name: outcomes.confusions() for name, outcomes in seen.items()}
    each_level = level / len(made)
    tests = [_test(c, seen, tables[c.classifier], classes, each_level) for c in made]
    requests = {(i, j): each for i, test in enumerate(tests) for j, each in enumerate(test.parts)}
    upper = arithmetic.evaluate({key: request for key, request in requests.items() if request})
    found = []
    for i, (claim, test) in enumerate(zip(made, tests, strict=True)):
        at_most = statistics.fmean(upper.get((i, j), 1.0) for j in range(len(test.parts)))
        found.append(Finding(claim=claim, n=test.n, seen=test.seen, is_alarm=at_most < test.due))
    return tuple(found)


class _Test(NamedTuple):
    """A claim says that a mean of good outcomes is at least `due`, and `parts` bound it from above.

    The mean is over the parts. One without examples is None, and counts as 1.
    """

    n: int
    seen: float | None
    parts: Sequence[Request | None]
    due: float


def _test(
    claim: Claim,
    seen: Mapping[str, Outcomes],
    tables: Sequence[Confusion],
    classes: Sequence[str],
    level: float,
) -> _Test:
    own, scale = seen[claim.classifier], terms_of(claim).scale
    n = len(own.losses)
    if claim.metric == "advantage":
        assert claim.versus is not None and claim.lower is not None
        values = LossValues.of(seen[claim.versus].losses, own.losses, 1)
        gain = float(np.mean(seen[claim.versus].losses - own.losses, dtype=np.float64))
        return _Test(
            n, gain * scale, [held_out_values(values.excess, n, level)], claim.lower / scale
        )
    if claim.loss is not None:
        assert claim.upper is not None
        request = held_out_values(LossValues.of(1 - own.losses).loss, n, level)
        mean = float(own.losses.mean(dtype=np.float64))
        return _Test(n, mean * scale, [request], 1 - claim.upper / scale)
    parts = _mistakes(claim, seen, tables, classes)
    rates = [mistakes / total for mistakes, total in parts if total]
    rate = statistics.fmean(rates) if rates else None
    tails = [
        arithmetic.binomial_tail(total - mistakes, total, level / len(parts)) if total else None
        for mistakes, total in parts
    ]
    total = sum(total for _, total in parts)
    if claim.upper is not None:
        return _Test(total, rate, tails, 1 - claim.upper)
    return _Test(total, None if rate is None else 1 - rate, tails, claim.lower or 0.0)


def _mistakes(
    claim: Claim,
    seen: Mapping[str, Outcomes],
    tables: Sequence[Confusion],
    classes: Sequence[str],
) -> list[tuple[int, int]]:
    """For each part of a claim on a rate, the outcomes that count against it, and all of them."""
    own = seen[claim.classifier]
    if claim.versus is not None:
        wrong = own.losses[own.losses != seen[claim.versus].losses] > 0
    elif claim.metric == "coverage":
        assert own.marks is not None
        wrong = ~own.marks.is_covered
    elif claim.metric == "answered":
        assert own.marks is not None
        wrong = ~own.marks.is_answered
    elif claim.metric == "answered_error":
        assert own.marks is not None
        wrong = own.marks.is_wrong[own.marks.is_answered]
    else:
        label = None if claim.class_ is None else classes.index(claim.class_)
        subgroup = next(iter((claim.subgroup or {}).items()), None)
        return claims.counted(Question(claim.metric, label, subgroup), tables, len(classes))
    return [(int(wrong.sum()), len(wrong))]
