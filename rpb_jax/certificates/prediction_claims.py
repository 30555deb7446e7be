"""The claims about stored predictions of one or two classifiers that never saw the examples.

Each row is then an independent trial, so a rate is bounded by the exact binomial tail, and the mean
of another loss by betting. No prior or KL is involved.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import msgspec

from rpb_jax.base.arguments import as_tuple, as_whole, check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import aims, answering, arithmetic, thresholds
from rpb_jax.certificates.asking import MAX_CLAIMS, Question, Questions
from rpb_jax.certificates.bets import (
    place_bets,
    request_betting_bound,
    request_test_set_betting_bound,
)
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import Counts, LossValues, check_values
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, Ledger, Share, Use, round_fraction_down
from rpb_jax.certificates.wording import ZERO_ONE_NAME, Terms

_PREDICTION_ASSUMPTIONS = (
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
      delta_mc: δ′. No classifier is drawn at random here, so it is added to δ.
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
    names = _list_classifiers(confusions, questions, paired, losses)
    n_counted = _count_predicted_examples(names, confusions, losses)
    overall_tables = []
    if losses is None or questions.classes:
        for name in names:
            tables = confusions.get(name, ())
            overall_tables.append(answering.check_tables(tables, questions, n_counted))
    if paired is not None:
        _check_paired_counts(paired, overall_tables)

    ledger = divide_prediction_budget(len(names), questions, losses is not None, delta, delta_mc)
    shares = iter(ledger.shares)
    n_aside = 0
    if questions.has_target and trials:
        # The answers depend on the threshold, so each claim must hold at all that it might be.
        shares = (share.times(Fraction(1, trials[0].candidates)) for share in ledger.shares)
        n_aside = trials[0].n_aside
    n = n_counted + n_aside
    aim_claims: list[Claim] = []
    rules: tuple[aims.Rule, ...] = ()
    if questions.aims:
        aim_claims, rules = aims.conclude_aims(
            questions, trials, ledger.of_each_claim(stage=0), n, names[0]
        )
    made = _make_prediction_claims(names, confusions, questions, paired, losses, shares)

    confusion = None
    baseline = None
    if overall_tables:
        confusion = overall_tables[0]
        baseline = answering.find_majority_baseline(confusion, questions.classes)
    if baseline is None and losses is not None:
        baseline = losses.baseline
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
        loss=ZERO_ONE_NAME if losses is None else losses.name,
        n=n,
        n_reserved=n_aside,
        stages=(),
        ledger=ledger.shares,
        assumptions=(*_PREDICTION_ASSUMPTIONS, *assumptions),
        fingerprints=dict(fingerprints or {}),
        classifier="single",
        claims=reconcile_claims((*made, *aim_claims)),
        classes=questions.classes,
        confusion=confusion,
        baseline=baseline,
        unit=unit,
        rules=rules,
    ).with_terms()


def divide_prediction_budget(
    n_models: int, questions: Questions, has_losses: bool, delta: float, delta_mc: float
) -> Ledger:
    """Divides δ and δ′ among the claims about one or two models' stored predictions.

    The first shares are those of the models' errors, or with `has_losses` of their mean losses.
    Equal shares for all other claims and for the comparisons follow.
    """
    if questions.aims and n_models > 1:
        raise RpbError("thresholds are chosen for one model at a time: certify each on its own")
    use: Use = "betting_loss" if has_losses else "holdout"
    whole = Ledger.divide(delta, delta_mc, [(0, use, 1)]).shares[0]
    of_each_error = whole.times(Fraction(1, n_models))
    error_shares = [of_each_error]
    n_comparisons = 0
    if n_models > 1:
        # A ledger lists each use only once, so the second error is entered as a further claim.
        error_shares.append(dataclasses.replace(of_each_error, claim="claim", index=1))
        # Each direction has a bound on the advantage. It has a sign test too, but not for a
        # real-valued loss, about whose mean that says nothing.
        n_comparisons = 2 if has_losses else 4
    ledger = Ledger(float(delta), float(delta_mc), tuple(error_shares))
    return ledger.with_claims(stage=0, count=n_models * questions.count + n_comparisons)


def reconcile_claims(made: Sequence[Claim]) -> tuple[Claim, ...]:
    """Tidies claims that all hold together, so that none repeats or seems to contradict another.

    A model that the sign test shows to be the better one has an advantage of at least 0. Of two
    claims about the same thing, such as a target and its metric, the stronger one stays.
    """
    won_tests = {
        claim.classifier: claim for claim in made if claim.metric == "wins" and claim.bound > 0.5
    }
    strongest: dict[tuple, Claim] = {}
    for claim in made:
        if claim.metric == "advantage" and claim.bound < 0 and claim.classifier in won_tests:
            sign_test = won_tests[claim.classifier]
            claim = msgspec.structs.replace(claim, lower=0.0, delta=sign_test.delta)
        subject = (claim.classifier, claim.metric, claim.class_, *(claim.subgroup or {}).items())
        earlier = strongest.get(subject, claim)
        is_lower_bound = claim.upper is None
        choose_stronger = max if is_lower_bound else min
        strongest[subject] = choose_stronger(earlier, claim, key=lambda each: each.bound)
    return tuple(strongest.values())


def _list_classifiers(
    confusions: Mapping[str, Sequence[Confusion]],
    questions: Questions,
    paired: Counts | None,
    losses: PredictedLosses | None,
) -> list[str]:
    """Returns the names of the classifiers. Refuses all but one, or two that can be compared."""
    if losses is None:
        names = list(confusions)
        can_compare = paired is not None
    else:
        names = list(losses.values)
        can_compare = len(names) == 2 and paired is None
    n_expected = 2 if can_compare else 1
    if len(names) != n_expected:
        raise RpbError("give one classifier, or two with the counts of their paired errors")
    if len(names) * (questions.count + 1) > MAX_CLAIMS:
        raise RpbError(
            f"two classifiers make {2 * questions.count + 2} claims, and the limit is "
            f"{MAX_CLAIMS}: ask for fewer metrics or subgroups"
        )
    return names


def _count_predicted_examples(
    names: Sequence[str],
    confusions: Mapping[str, Sequence[Confusion]],
    losses: PredictedLosses | None,
) -> int:
    """Returns how many examples the first classifier was counted on, and checks any losses."""
    if losses is None:
        tables = as_tuple("the tables", confusions[names[0]], Confusion)
        n = max((table.total for table in tables), default=0)
    else:
        n = losses.values[names[0]].total
        for values in losses.values.values():
            check_values(t=0, values=values, expected=n, are_kept=True, has_excess=len(names) > 1)
    as_whole("the number of examples", n)
    return n


def _check_paired_counts(paired: Counts, tables: Sequence[Confusion]) -> None:
    """Refuses paired counts that do not add up to the two classifiers' confusion tables."""
    check_instance("paired", paired, Counts)
    of_pairs = (paired.total, paired.errors, paired.reference_only + paired.both)
    of_tables = (tables[0].total, tables[0].errors, tables[1].errors)
    if of_pairs != of_tables:
        raise RpbError("the paired counts and the confusion tables do not show the same errors")


def _make_prediction_claims(
    names: Sequence[str],
    confusions: Mapping[str, Sequence[Confusion]],
    questions: Questions,
    paired: Counts | None,
    losses: PredictedLosses | None,
    shares: Iterator[Share],
) -> list[Claim]:
    """Bounds each classifier's error, then its other metrics, and then compares two classifiers.

    Each claim spends the next of `shares`, in the order of `divide_prediction_budget`.
    """

    def answer(name: str, asked: Sequence[Question]) -> list[Claim]:
        """Makes a claim about this classifier for each question, each with the next share."""
        with_shares = [(question, next(shares)) for question in asked]
        tables = confusions.get(name, ())
        return answering.answer_questions(
            with_shares, tables, questions.classes, answering.request_exact_tail, classifier=name
        )

    made = []
    for name in names:
        if losses is None:
            made += answer(name, [Question("error")])
        else:
            made.append(_claim_mean_loss(name, losses, next(shares)))
    for name in names:
        made += answer(name, list(questions))
    if len(names) == 1:
        return made

    first, second = names
    if paired is not None:
        swapped = Counts(paired.neither, paired.reference_only, paired.posterior_only, paired.both)
        made += _claim_fewer_errors(first, second, paired, next(shares), next(shares))
        made += _claim_fewer_errors(second, first, swapped, next(shares), next(shares))
    elif losses is not None:
        made.append(_claim_lower_loss(first, second, losses, next(shares)))
        made.append(_claim_lower_loss(second, first, losses, next(shares)))
    return made


def _claim_mean_loss(name: str, losses: PredictedLosses, share: Share) -> Claim:
    """Bounds a model's expected loss from above, by betting."""
    values = losses.values[name]
    request = request_test_set_betting_bound(values.loss, values.total, share.total)
    return Claim(
        metric="error",
        n=values.total,
        estimate=values.mean,
        upper=arithmetic.evaluate({0: request})[0],
        delta=share.total,
        classifier=name,
        loss=losses.name,
    )


def _claim_lower_loss(name: str, versus: str, losses: PredictedLosses, share: Share) -> Claim:
    """Claims by at least how much the expected loss of `name` is below that of `versus`.

    The claim is in the loss's own units, and is negative if `name` may be the worse one.
    """
    values = losses.values[name]
    scale = Terms(losses.name).scale
    request = request_test_set_betting_bound(values.excess, values.total, share.total)
    most_excess = arithmetic.evaluate({0: request})[0]
    return Claim(
        metric="advantage",
        n=values.total,
        estimate=(losses.values[versus].mean - values.mean) * scale,
        lower=round_fraction_down(-Fraction(most_excess) * Fraction(scale)),
        delta=share.total,
        classifier=name,
        versus=versus,
        loss=losses.name,
    )


def _claim_fewer_errors(
    name: str, versus: str, counts: Counts, sign_share: Share, advantage_share: Share
) -> list[Claim]:
    """Makes two claims that compare the errors of `name` with those of `versus`.

    "wins" is a sign test: of the examples on which just one of them errs, `name` is right on at
    least this part. "advantage" says by at least how much its error is the lower one. In `counts`,
    `name` is the posterior and `versus` the reference.
    """
    n = counts.total
    lost = counts.posterior_only
    won = counts.reference_only
    n_decided = lost + won
    delta = advantage_share.total
    bets = place_bets(n, draws=None, delta=delta)
    outcomes = dataclasses.astuple(counts)
    requests = {
        "excess": request_betting_bound(
            outcomes, gamma=1, kl=0, n=n, delta=delta, draws=None, bets=bets
        )
    }
    if n_decided:
        requests["lost"] = answering.request_exact_tail(lost, n_decided, sign_share)
    upper = arithmetic.evaluate(requests)
    wins = Claim(
        metric="wins",
        n=n_decided,
        estimate=won / n_decided if n_decided else None,
        lower=round_fraction_down(1 - Fraction(upper.get("lost", 1))),
        delta=sign_share.total,
        classifier=name,
        versus=versus,
    )
    advantage = Claim(
        metric="advantage",
        n=n,
        estimate=(won - lost) / n,
        lower=-upper["excess"],
        delta=delta,
        classifier=name,
        versus=versus,
    )
    return [wins, advantage]
