"""Certificates for stored predictions of classifiers that never saw the examples."""

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction

import msgspec

from rpb_jax.base.arguments import as_tuple, as_whole, check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import aims, arithmetic, claims, thresholds
from rpb_jax.certificates.asking import MAX_CLAIMS, Question, Questions
from rpb_jax.certificates.bets import betting, held_out_values, place_bets
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import Counts, LossValues, check_values
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, Ledger, Share, Use, round_down
from rpb_jax.certificates.wording import ZERO_ONE, Terms

ASSUMPTIONS = (
    "The examples are independent draws from one distribution, and so are future ones.",
    "The claims and the number of examples were fixed before any result on them was seen.",
)


@dataclasses.dataclass(frozen=True)
class PredictedLosses:
    """The losses of stored predictions, where another loss than 0-1 is certified.

    Attributes:
      name: The loss's name.
      values: For each of one or two models by name, its losses. Of two, each has the excess over
        the other at γ = 1.
      baseline: For a regression, the best constant on these examples.
    """

    name: str
    values: dict[str, LossValues]
    baseline: Baseline | None = None


def certify_tables(
    confusions: Mapping[str, Sequence[Confusion]],
    questions: Questions,
    *,
    paired: Counts | None = None,
    delta: float = DELTA,
    delta_mc: float = DELTA_MC,
    unit: str | None = None,
    assumptions: Sequence[str] = (),
    fingerprints: Mapping[str, str] | None = None,
    losses: PredictedLosses | None = None,
    trials: Sequence[thresholds.Trial] = (),
) -> Certificate:
    """Makes claims by exact binomial tails, and compares two classifiers. A pure function.

    The classifiers' errors come first among the claims, and `tightest` is that of the first. If
    there are other claims, the errors keep half of δ + δ′ and the others divide the rest equally.

    Args:
      confusions: For each of one or two classifiers by name, its tables from `tabulate`, with one
        outcome for each independent example.
      questions: The claims to make of each classifier.
      paired: For two classifiers, on how many examples neither errs, only the first, only the
        second, and both. It gives a sign test and a bound on the difference, in each direction.
      delta: δ.
      delta_mc: δ′, which joins δ.
      unit: The group column, if each example is one random row of a group.
      assumptions: What else is taken on trust, in sentences.
      fingerprints: Hashes of the data.
      losses: Takes the place of the errors and of `paired`, and is bounded by betting. A regression
        has no `confusions`.
      trials: The evidence for the aims among the questions. With a target, the tables and losses
        are those of its threshold, on the examples that were not set aside.
    """
    check_instance("confusions", confusions, Mapping)
    check_instance("questions", questions, Questions)
    names = list(confusions if losses is None else losses.values)
    is_paired = paired is not None if losses is None else len(names) == 2 and paired is None
    if len(names) != 1 + is_paired:
        raise RpbError("give one classifier, or two with the counts of their paired errors")
    if len(names) * (questions.count + 1) > MAX_CLAIMS:
        raise RpbError(
            f"two classifiers make {2 * questions.count + 2} claims, and the limit is "
            f"{MAX_CLAIMS}: ask for fewer metrics or subgroups"
        )
    n, overall = _checked(names, confusions, questions, losses)
    if paired is not None:
        _check_pair(paired, overall)

    ledger = ledger_for(len(names), questions, losses is not None, delta, delta_mc)
    shares, rows, met = iter(ledger.shares), n, list[Claim]()
    rules: tuple[aims.Rule, ...] = ()
    if questions.has_target and trials:
        # The answers depend on the threshold, so each claim must hold at all that it might be.
        shares = (share.times(Fraction(1, trials[0].candidates)) for share in ledger.shares)
        rows += trials[0].n_aside
    if questions.aims:
        met, rules = aims.conclude(questions, trials, ledger.of_each_claim(0), rows, names[0])

    def answers(name: str, asked: Sequence[Question]) -> list[Claim]:
        pairs, tables = [(question, next(shares)) for question in asked], confusions.get(name, ())
        return claims.answer(pairs, tables, questions.classes, claims.exact_tail, classifier=name)

    made = [
        _mean_loss(name, losses, next(shares)) if losses else answers(name, [Question("error")])[0]
        for name in names
    ]
    made += [claim for name in names for claim in answers(name, list(questions))]
    if paired is not None:
        swapped = Counts(paired.neither, paired.reference_only, paired.posterior_only, paired.both)
        made += _compare(names[0], names[1], paired, next(shares), next(shares))
        made += _compare(names[1], names[0], swapped, next(shares), next(shares))
    elif is_paired and losses is not None:
        made += [_advantage(a, b, losses, next(shares)) for a, b in (names, reversed(names))]

    baseline = claims.baseline_of(overall[0], questions.classes) if overall else None
    bound = made[0].upper
    assert bound is not None
    return Certificate(
        kind="predictions",
        method="predictions",
        delta=ledger.delta,
        delta_mc=ledger.delta_mc,
        confidence=ledger.confidence,
        bound=bound,
        tightest=bound,
        train_error=None,
        test_error=None,
        loss=ZERO_ONE if losses is None else losses.name,
        n=rows,
        n_reserved=rows - n,
        stages=(),
        ledger=ledger.shares,
        assumptions=(*ASSUMPTIONS, *assumptions),
        fingerprints=dict(fingerprints or {}),
        classifier="single",
        claims=consistent((*made, *met)),
        classes=questions.classes,
        confusion=overall[0] if overall else None,
        baseline=baseline or (losses.baseline if losses else None),
        unit=unit,
        rules=rules,
    ).with_terms()


def consistent(made: Sequence[Claim]) -> tuple[Claim, ...]:
    """Claims that hold together, without those that another makes look doubtful or says better.

    A model that the sign test shows to be the better one has an advantage of at least 0. Of a
    target and the same metric, the stronger claim stays.
    """
    tests = {c.classifier: c for c in made if c.metric == "wins" and c.bound > 0.5}
    best: dict[tuple, Claim] = {}
    for c in made:
        if c.metric == "advantage" and c.bound < 0 and c.classifier in tests:
            c = msgspec.structs.replace(c, lower=0.0, delta=tests[c.classifier].delta)
        about = c.classifier, c.metric, c.class_, *(c.subgroup or {}).items()
        stronger = max if c.upper is None else min
        best[about] = stronger(best.get(about, c), c, key=lambda claim: claim.bound)
    return tuple(best.values())


def ledger_for(
    models: int, questions: Questions, has_losses: bool, delta: float, delta_mc: float
) -> Ledger:
    """The shares of one or two models' errors, then of their other claims and comparisons."""
    if questions.aims and models > 1:
        raise RpbError("thresholds are chosen for one model at a time: certify each on its own")
    use: Use = "betting_loss" if has_losses else "holdout"
    whole = Ledger.divide(delta, delta_mc, [(0, use, 1)]).shares[0]
    errors = [whole.times(Fraction(1, models))] * models
    errors[1:] = [dataclasses.replace(share, claim="claim", index=1) for share in errors[1:]]
    # The sign test says nothing about the mean of a real-valued loss.
    others = models * questions.count + (models > 1) * (2 if has_losses else 4)
    return Ledger(float(delta), float(delta_mc), tuple(errors)).with_claims(0, others)


def _checked(
    names: Sequence[str],
    confusions: Mapping[str, Sequence[Confusion]],
    questions: Questions,
    losses: PredictedLosses | None,
) -> tuple[int, list[Confusion]]:
    """The number of examples, and each classifier's table of them all, if there are classes."""
    if losses is None:
        first = as_tuple("the tables", confusions[names[0]], Confusion)
        n = max((table.total for table in first), default=0)
    else:
        n = losses.values[names[0]].total
        for values in losses.values.values():
            check_values(0, values, n, are_kept=True, has_excess=len(names) > 1)
    as_whole("the number of examples", n)
    if losses is not None and not questions.classes:
        return n, []
    return n, [claims.check_tables(confusions.get(name, ()), questions, n) for name in names]


def _mean_loss(name: str, losses: PredictedLosses, share: Share) -> Claim:
    values = losses.values[name]
    request = held_out_values(values.loss, values.total, share.total)
    return Claim(
        metric="error",
        n=values.total,
        estimate=values.mean,
        upper=arithmetic.evaluate({0: request})[0],
        delta=share.total,
        classifier=name,
        loss=losses.name,
    )


def _advantage(name: str, versus: str, losses: PredictedLosses, share: Share) -> Claim:
    """By at least how much the mean loss of `name` is the lower one, in the loss's own units."""
    values, scale = losses.values[name], Terms(losses.name).scale
    excess = arithmetic.evaluate({0: held_out_values(values.excess, values.total, share.total)})[0]
    return Claim(
        metric="advantage",
        n=values.total,
        estimate=(losses.values[versus].mean - values.mean) * scale,
        lower=round_down(-Fraction(excess) * Fraction(scale)),
        delta=share.total,
        classifier=name,
        versus=versus,
        loss=losses.name,
    )


def _compare(name: str, versus: str, counts: Counts, sign: Share, margin: Share) -> list[Claim]:
    """Whether `name`, the posterior of the counts, is the better one, and by at least how much."""
    lost, won, n = counts.posterior_only, counts.reference_only, counts.total
    bets = place_bets(n, draws=None, delta=margin.total)
    outcomes = dataclasses.astuple(counts)
    requests = {
        "excess": betting(outcomes, gamma=1, kl=0, n=n, delta=margin.total, draws=None, bets=bets)
    }
    if lost + won:
        requests["lost"] = claims.exact_tail(lost, lost + won, sign)
    upper = arithmetic.evaluate(requests)
    wins = Claim(
        metric="wins",
        n=lost + won,
        estimate=won / (lost + won) if lost + won else None,
        lower=round_down(1 - Fraction(upper.get("lost", 1))),
        delta=sign.total,
        classifier=name,
        versus=versus,
    )
    advantage = Claim(
        metric="advantage",
        n=n,
        estimate=(won - lost) / n,
        lower=-upper["excess"],
        delta=margin.total,
        classifier=name,
        versus=versus,
    )
    return [wins, advantage]


def _check_pair(paired: Counts, tables: Sequence[Confusion]) -> None:
    check_instance("paired", paired, Counts)
    found = paired.total, paired.errors, paired.reference_only + paired.both
    if found != (tables[0].total, tables[0].errors, tables[1].errors):
        raise RpbError("the paired counts and the confusion tables do not show the same errors")
