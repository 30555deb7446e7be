"""Claims from confusion tables, for every kind of classifier."""

import dataclasses
import json
import math

import msgspec
import numpy as np
import pytest
from scipy import stats

from rpb_jax import Certificate, RpbError, certificates, certify
from rpb_jax.certificates import (
    Confusion,
    Counts,
    Evidence,
    StageEvidence,
    Tally,
    certify_tables,
    questions,
    tabulate,
)
from tests.certificates.formulas import betting, raised

CLASSES = ["No", "Yes", "Rare"]
SITES = ["a", "b", "empty"]
ALL = "error,balanced_error,recall,precision,false_positive_rate"
N = 600
_rng = np.random.default_rng(0)
Y = _rng.choice(3, N, p=[0.8, 0.19, 0.01])
ANSWERS = np.where(_rng.random((3, N)) < 0.8, Y, _rng.integers(3, size=(3, N)))
SITE = _rng.choice(2, N, p=[0.95, 0.05])


def tables(answers=ANSWERS[0]):
    return tabulate(Y, answers, 3, {"site": (SITES, SITE)})


def run(plan, metrics, answers=ANSWERS[0], **measured):
    errors = int((answers != Y).sum())
    stage = StageEvidence(counts=Counts(answers.size - errors, errors), **measured)
    plan = plan.asking(questions(metrics, CLASSES, {"site": SITES}))
    return certify(plan, Evidence((stage,), confusions=tables(answers)))


def scipy_bound(events, delta):
    k = int(events.sum())
    n = len(events)
    return 1.0 if k == n else stats.beta.ppf(1 - delta, k + 1, n - k)


def find(certificate, metric, label=None):
    return next(c for c in certificate.claims if (c.metric, c.class_) == (metric, label))


def wide_bets(n):
    """The bets for one network on n examples, without a guess of its error."""
    return certificates.uninformed(n, classifier="single", inequality="betting").stages[0].loss_bets


@pytest.mark.parametrize("source", ["holdout", "predictions"])
def test_exact_claims_are_scipys_at_their_shares(source):
    if source == "holdout":
        certificate = run(certificates.holdout(2 * N, split="uniform"), ALL, kl=None)
    else:
        certificate = certify_tables({"m": tables()}, questions(ALL, CLASSES, {"site": SITES}))
    assert len(certificate.claims) == 44 and certificate.claims[0].upper == certificate.tightest
    assert certificate.claims[0].delta == pytest.approx(0.0175)
    assert 0.0349999 < sum(claim.delta for claim in certificate.claims) <= 0.035
    for claim in certificate.claims:
        rows = SITES.index(claim.subgroup["site"]) == SITE if claim.subgroup else np.ones(N, bool)
        y = Y[rows]
        answer = ANSWERS[0, rows]
        c = CLASSES.index(claim.class_ or "No")
        parts = {
            "error": [answer != y],
            "balanced_error": [answer[y == label] != label for label in range(3)],
            "recall": [answer[y == c] != c],
            "precision": [y[answer == c] != c],
            "false_positive_rate": [answer[y != c] == c],
        }[claim.metric]
        bound = np.mean([scipy_bound(events, claim.delta / len(parts)) for events in parts])
        expected = (1 - bound, None) if claim.metric in ("recall", "precision") else (None, bound)
        assert (claim.lower, claim.upper) == pytest.approx(expected, abs=1e-9)
        assert claim.n == sum(map(len, parts)) and (claim.estimate is None) == (claim.n == 0)
        assert ("says nothing" in claim.statement()) == (claim.n == 0)


def test_a_randomized_classifiers_claims_count_examples_and_pay_the_kl():
    plan = certificates.uninformed(N, draws=3)
    claim = find(run(plan, "recall:Yes", ANSWERS, kl=4.0), "recall", "Yes")
    n = int((Y == 1).sum())
    missed = (ANSWERS[:, Y == 1] != 1).sum()
    bound = raised(missed, kl=4, n=n, m=3 * n, d=0.025 / 14, d_mc=0.01 / 14)
    assert (claim.n, claim.lower) == (n, pytest.approx(1 - bound))


def test_a_single_networks_precision_pays_the_log_ratio():
    plan = certificates.uninformed(N, classifier="single", inequality="betting")
    claim = find(run(plan, "precision:Yes", kl=9.0, log_ratio=2.0), "precision", "Yes")
    right = Y[ANSWERS[0] == 1] == 1
    bets = wide_bets(len(right))
    bound = betting(Counts(right.sum(), (~right).sum()), bets, kl=2, d=0.035 / 14)
    assert claim.lower == pytest.approx(1 - bound)
    assert f"At least {math.floor(claim.lower * 1e4) / 100:.2f}%" in claim.statement()


def test_unknown_labels_and_outputs_count_against_every_claim():
    def estimates(labels, answers):
        made = certify_tables({"m": tabulate(labels, answers, 2)}, questions(ALL, ["A", "B"]))
        return [find(made, m, "A").estimate for m in ("recall", "precision", "false_positive_rate")]

    labels = [0, 0, 1, 1]
    answers = [0, 0, 1, 1]
    assert estimates(labels, answers) == [1, 1, 0]
    assert estimates([*labels, 0, 1], [*answers, -1, -1]) == [2 / 3, 1 / 2, 1 / 3]
    assert estimates([*labels, 7, -1], [*answers, 0, 1]) == [1, 2 / 3, 1 / 2]
    assert estimates([*labels, 0, 1], [*answers, 2, 5]) == [2 / 3, 1, 0]
    assert tabulate([-1], [-1], 2)[0].errors == 1


def test_tables_of_draws_add_up():
    total = sum((Tally(confusions=tables(answers)) for answers in ANSWERS), Tally())
    assert total.confusions == tables(ANSWERS)
    with pytest.raises(RpbError, match="an index for each"):
        tabulate(Y, Y, 3, {"site": (SITES, [0])})


def test_two_classifiers_are_compared_in_both_directions():
    better = np.where(np.arange(N) % 2, Y, ANSWERS[1])
    paired = Counts.of(better != Y, ANSWERS[0] != Y)
    asked = questions("error", CLASSES)
    both = {"new": tables(better), "old": tables()}
    certificate = certify_tables(both, asked, paired=paired)
    new, old, wins, advantage, loses, deficit = certificate.claims
    assert (new.classifier, old.classifier, new.delta) == ("new", "old", old.delta)
    assert sum(claim.delta for claim in certificate.claims) <= 0.035
    test = stats.binomtest(paired.reference_only, wins.n, alternative="greater")
    assert wins.lower == pytest.approx(test.proportion_ci(1 - wins.delta).low)
    assert test.pvalue < wins.delta and '"new" has a lower' in str(wins) and "not" in str(loses)
    bets = wide_bets(N)
    assert -advantage.lower == pytest.approx(betting(paired, bets, kl=0, d=0.035 / 8, gamma=1))
    assert 0 < advantage.lower < advantage.estimate < -deficit.lower
    with pytest.raises(RpbError, match="same errors"):
        certify_tables(both, asked, paired=Counts(N))


def test_the_stored_certificate_has_the_fixed_fields_and_loads_again():
    certificate = run(certificates.uninformed(N, inequality="betting"), "recall:Yes", kl=1.0)
    stored = json.loads(certificate.to_json())
    assert msgspec.convert(stored, Certificate) == certificate
    expected = {"metric": "recall", "class": "Yes", "subgroup": {"site": "a"}, "upper": None}
    assert expected.items() <= stored["claims"][3].items()
    assert certificate.baseline.label == "No"
    assert certificate.baseline.error == pytest.approx(np.mean(Y != 0))


def test_the_error_alone_keeps_the_whole_budget():
    plan = certificates.holdout(100)
    assert plan.asking(questions("error", CLASSES)).ledger == plan.ledger


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("precision", CLASSES), "--classifier=single"),
        (("recall:Maybe", CLASSES), "the classes are 'No'"),
        (("f1", CLASSES), "a metric must be"),
        (("error:Yes", CLASSES), "all classes"),
        (("recall", ()), "with classes"),
        (("error", CLASSES, {"id": range(100_000)}), "limit is 2000; id has 100000 values"),
        ((5, CLASSES), "must be a list"),
    ],
)
def test_refused_questions(arguments, cause):
    with pytest.raises(RpbError, match=cause):
        certificates.uninformed(N).asking(questions(*arguments))


def test_claims_without_shares_or_with_other_tables_are_refused():
    plan = certificates.uninformed(N)
    asked = questions("recall", CLASSES)
    with pytest.raises(RpbError, match="its own share"):
        dataclasses.replace(plan, questions=asked)
    for confusions, cause in (
        ((), "one confusion table"),
        (tables(ANSWERS), "sums to 1800"),
        ((Confusion(((3, 0, N),)),), "more than the 3 classes"),
    ):
        with pytest.raises(RpbError, match=cause):
            certify(
                plan.asking(asked),
                Evidence((StageEvidence(1.0, Counts(N)),), confusions=confusions),
            )
