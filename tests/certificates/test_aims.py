"""Abstaining, label sets and intervals for a hold-out."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import RpbError
from tests.helpers import rpb

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")


def claim(certificate, metric):
    (found,) = (c for c in certificate.claims if c.metric == metric and not c.subgroup)
    return found


def most_mistakes(n, rate, share):
    """The largest k with P(Binomial(n, rate) ≤ k) ≤ share, if there is one."""
    return max(
        np.flatnonzero(stats.binom.cdf(np.arange(n), n, rate) <= share).tolist(), default=None
    )


def blobs(seed, n, gap=1.0):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return rng.normal(size=(n, 2)) + gap * (2 * y[:, None] - 1), y


@pytest.mark.parametrize(
    ("n", "rate", "share"),
    [(31, 0.1, 0.035), (32, 0.1, 0.035), (1000, 0.05, 0.005), (10**5, 0.01, 0.035)],
)
def test_the_order_statistic_allows_as_many_mistakes_as_the_binomial_tail(n, rate, share):
    own = np.linspace(0, 1, n + 2)[1:-1]
    # The error takes the other half of the budget.
    settings = {"scores": {"a": own, "b": 1 - own}, "confidence": 1 - 2 * share}
    certificate = rpb_jax.certify_predictions(["a"] * n, coverage=1 - rate, **settings)
    (rule,) = certificate.rules
    assert (np.sum(own < rule.threshold) if rule.is_met else None) == most_mistakes(n, rate, share)


def test_a_walk_stops_at_the_first_failure_and_at_a_threshold_without_answers():
    settings = {"method": "holdout", "split": (200, 1000), "answered_error": 0.05}
    run = rpb_jax.train(blobs(0, 1200), "linear", confidence=0.86, **settings)

    def concluded(counted, wrong):
        """The certificate for each threshold that the walk might have chosen."""
        places = range(len(wrong))
        counts = {"counted": counted, "wrong": wrong, "sizes": counted}
        walk = dataclasses.replace(
            run.evidence.trials[0], thresholds=tuple(map(float, places)), chosen=None, **counts
        )
        for j in places:
            trials = (dataclasses.replace(walk, chosen=j),)
            yield rpb_jax.certify(run.plan, dataclasses.replace(run.evidence, trials=trials))

    # The fourth tail is 0.0355, and the fifth would pass again.
    walked = list(concluded((150, 200, 300, 400, 600, 800), (1, 3, 7, 12, 18, 45)))
    assert [each.rules[0].is_met for each in walked] == [True] * 3 + [False] * 3
    assert claim(walked[0], "answered_error").delta == pytest.approx(0.035)
    assert not any(each.rules[0].is_met for each in concluded((0, 200), (0, 0)))


def test_the_claims_are_the_levels_and_hold_on_fresh_rows(aimed, loans):
    run = rpb_jax.load_run(aimed)
    fresh = loans(seed=1, n=20_000)
    certificate = run.certificate
    y = fresh.repaid.to_numpy()
    answered = run.answered(fresh)
    sets = run.predict_set(fresh)
    assert claim(certificate, "answered_error").upper == 0.05
    assert 0.015 < np.mean((run.predict(fresh) != y)[answered]) <= 0.05 < certificate.tightest
    assert 0.4 < claim(certificate, "answered").lower <= answered.mean() < 0.95
    assert claim(certificate, "coverage").lower == 0.97
    assert 0.97 <= sets[np.arange(len(y)), run.encoder.encode_labels(y)].mean() < 0.99
    assert sum(each.delta for each in certificate.claims) <= 0.035
    assert "at most 5.00% of its answers" in str(claim(certificate, "answered_error"))


def test_the_served_decision_gives_the_counts_that_were_certified(aimed):
    run = rpb_jax.load_run(aimed)
    table = aimed.parent / "loans.csv"
    dataset = rpb_jax.data.load(table, label_column="repaid", subgroup_columns="region")
    sample = rpb_jax.data.prepare(dataset, encoder=run.encoder)
    start = run.plan.stages[0].evaluate.start
    walk, cover = run.evidence.trials
    x, y = sample.train.take(np.arange(start, run.plan.n))
    logits = np.asarray(run.network.apply(run.posteriors.stages[1].mean, x), np.float64)
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    answered = (scores.max(1) >= run.certificate.rules[0].threshold)[walk.n_aside :]
    errs = (scores.argmax(1) != y)[walk.n_aside :]
    assert (answered.sum(), errs[answered].sum()) == (
        walk.counted[walk.chosen],
        walk.wrong[walk.chosen],
    )
    assert np.sum(scores[np.arange(len(y)), y] < cover.deployed_threshold) == cover.wrong[0]
    assert rpb_jax.verify(aimed, table).rules == run.certificate.rules


def test_evidence_that_does_not_pass_claims_nothing(aimed):
    run = rpb_jax.load_run(aimed)
    walk, cover = run.evidence.trials
    skipping = dataclasses.replace(walk, wrong=(walk.counted[0] // 10, *walk.wrong[1:]))
    one_more = most_mistakes(cover.n, 0.03, claim(run.certificate, "coverage").delta) + 1
    trials = skipping, dataclasses.replace(cover, wrong=(one_more,))
    certificate = rpb_jax.certify(run.plan, dataclasses.replace(run.evidence, trials=trials))
    assert [(rule.is_met, rule.threshold) for rule in certificate.rules] == [(False, None)] * 2
    assert {each.metric for each in certificate.claims} == {"error", "precision"}


def test_a_missed_aim_says_so_and_serves_nothing():
    settings = {"method": "holdout", "answered_error": 0.01, "coverage": 0.999}
    run = rpb_jax.train(blobs(0, 300, gap=2), "linear", **settings)
    assert [each.metric for each in run.certificate.claims] == ["error"]
    walk, cover = run.certificate.rules
    assert 400 < walk.rows_needed < 3000 < cover.rows_needed < 7000
    with pytest.raises(RpbError, match=r"was missed.*about 5,\d00 examples.*would void"):
        run.predict_set(np.zeros((1, 2)))
    hopeless = rpb_jax.train(blobs(0, 3000, gap=0), "linear", method="holdout", answered_error=0.01)
    assert not hopeless.certificate.rules[0].is_met


def test_a_regression_gets_intervals(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(24_000, 2))
    y = 1000 + 30 * x[:, 0] + 10 * rng.normal(size=len(x))
    settings = {"method": "holdout", "loss": "absolute_error:100", "coverage": 0.9}
    run = rpb_jax.train((x[:4000], y[:4000]), "linear", workdir=tmp_path / "run", **settings)
    low, high = run.predict_interval(x[4000:]).T
    assert 0.9 <= np.mean((low <= y[4000:]) & (y[4000:] <= high)) < 0.94
    np.save(tmp_path / "x.npy", x[4000:4005])
    flags = [f"--workdir={tmp_path}/run", f"--dataset={tmp_path}/x.npy"]
    assert rpb("predict", *flags, f"--output={tmp_path}/out.csv") == 0
    assert np.allclose(pd.read_csv(tmp_path / "out.csv").upper, high[:5])
    with pytest.raises(RpbError, match="answered_error needs classes"):
        rpb_jax.train((x, y), answered_error=0.1, **settings)


def test_an_untouched_model_gets_thresholds_of_its_own():
    weights = np.array([[-1, 1], [-1, 1]], np.float32)
    model = rpb_jax.Model(lambda w, x: x @ w, weights, never_saw_data=True)
    settings = {"method": "holdout", "untouched_share": 0.8, "split": (0.9, 0.1), "coverage": 0.95}
    run = rpb_jax.train(blobs(0, 1500), model, **settings)
    assert run.certificate.serves_untouched and claim(run.certificate, "coverage").n == 1500
    x, y = blobs(1, 20_000)
    assert 0.95 <= run.predict_set(x)[np.arange(len(y)), y].mean() < 0.98


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"answered_error": 0.1}, "use --method=holdout"),
        ({"coverage": 0.9, "classifier": "single"}, "use --method=holdout"),
        ({"coverage": 90, "method": "holdout"}, "strictly between 0 and 1, as 0.9"),
    ],
)
def test_aims_are_refused_where_they_do_not_hold(settings, message):
    with pytest.raises(RpbError, match=message):
        rpb_jax.train(blobs(0, 200), **settings)


def test_a_stream_refuses_aims_with_the_way_out(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", **dict(zip("xy", blobs(0, 50), strict=True)))
    flags = [f"--workdir={tmp_path}/stream", f"--dataset={tmp_path}/a.npz", "--coverage=0.9"]
    assert rpb("update", *flags) == 1
    assert "rpb train --method=holdout" in capsys.readouterr().err


def test_predict_marks_abstentions_and_gives_the_sets(aimed, loans, tmp_path, capsys):
    run = rpb_jax.load_run(aimed)
    fresh = loans(seed=2, n=300)
    fresh.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", f"--workdir={aimed}", f"--dataset={tmp_path}/new.csv"]
    assert [rpb(*command, f"--output={tmp_path}/out.csv") for _ in range(2)] == [0, 0]
    assert "Where it does not abstain" in capsys.readouterr().out
    written = pd.read_csv(tmp_path / "out.csv")
    assert list(written) == ["prediction", "answered", "in_set_no", "in_set_yes"]
    assert np.array_equal(written.answered, run.answered(fresh))
    assert np.array_equal(written.iloc[:, 2:], run.predict_set(fresh))
    assert rpb(*command, f"--output={tmp_path}/out.npy") == 1


def test_the_report_opens_with_the_aims_and_draws_the_certified_point(aimed, tmp_path):
    folder = shutil.copytree(aimed, tmp_path / "run")
    page = rpb_jax.report(folder).read_text("utf-8")
    assert page.index("where it does not abstain: at most") < page.index("Wrong on at most")
    assert "Only the diamond is certified" in page
    assert (folder / "report_figures/answers.png").exists() and rpb_jax.report(folder)


def test_the_report_of_a_run_with_a_target_opens_with_it(tmp_path):
    settings = {"method": "holdout", "target": "recall:1>=0.95", "workdir": tmp_path}
    rpb_jax.train(blobs(0, 3000), "linear", **settings)
    page = rpb_jax.report(tmp_path).read_text("utf-8")
    assert page.index("the aim was 95%") < page.index("Wrong on at most")
