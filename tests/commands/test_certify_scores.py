"""Thresholds for the scores of a model that was trained elsewhere, and for any estimator."""

import hashlib
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import compose, linear_model, neighbors, pipeline, preprocessing, svm

import rpb_jax
from rpb_jax import RpbError
from rpb_jax.estimator import CertifiedClassifier
from tests.helpers import hold_shuffle, rpb

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
COLUMNS = {"Yes": "p", "No": "q"}


def make_scored_rows(seed=0, n=6000):
    rng = np.random.default_rng(seed)
    p = special.expit(3 * rng.normal(size=n) - 1.5)
    return pd.DataFrame({"label": np.where(rng.random(n) < p, "Yes", "No"), "p": p, "q": 1 - p})


def true_rate(metric, threshold):
    fresh = make_scored_rows(1, 400_000)
    says = fresh.p >= threshold
    is_yes = fresh.label == "Yes"
    rates = {
        "recall": says[is_yes],
        "precision": is_yes[says],
        "false_positive_rate": says[~is_yes],
    }
    return rates[metric].mean()


@pytest.mark.parametrize(
    ("target", "low", "high"),
    [
        ("recall:Yes>=0.9", 0.9, 0.94),
        ("precision:Yes>=0.9", 0.9, 0.95),
        ("false_positive_rate:Yes<=0.02", 0.007, 0.02),
        # The threshold with the fewest errors meets this one, so it is not moved to the limit.
        ("recall:Yes>=0.3", 0.6, 0.85),
    ],
)
def test_a_target_gives_a_threshold_that_meets_it(target, low, high):
    certificate = rpb_jax.certify_predictions(
        make_scored_rows(), score_columns="Yes=p", target=target
    )
    (rule,) = certificate.rules
    assert rule.is_met and low <= true_rate(rule.metric, rule.threshold) <= high
    assert (certificate.claims[-1].lower or certificate.claims[-1].upper) == rule.level


def test_claims_that_depend_on_a_threshold_pay_for_every_candidate(tmp_path):
    settings = {"score_columns": COLUMNS, "target": "recall:Yes>=0.9", "answered_error": 0.05}
    certificate = rpb_jax.certify_predictions(make_scored_rows(), workdir=tmp_path, **settings)
    target, walk = json.loads((tmp_path / "stored_predictions.json").read_text())["trials"]
    error, recall, answered_error, answered = certificate.claims
    candidates = len(target["thresholds"]) + 1
    assert candidates > 20 and error.n == 4800 and recall.delta == pytest.approx(0.0175 / 3)
    mistakes = round(error.estimate * error.n)
    exact = stats.beta.isf(0.0175 / candidates, mistakes + 1, error.n - mistakes)
    assert error.upper == pytest.approx(exact)
    assert answered_error.delta == pytest.approx(recall.delta / candidates)
    hits = round(answered.estimate * answered.n)
    share = answered.delta / len(walk["thresholds"])
    assert answered.lower == pytest.approx(stats.beta.ppf(share, hits, answered.n - hits + 1))


def test_the_list_of_thresholds_comes_from_the_rows_set_aside_alone(monkeypatch, tmp_path):
    hold_shuffle(monkeypatch)

    def listed(name, frame):
        settings = {"score_columns": COLUMNS, "answered_error": 0.05, "workdir": tmp_path / name}
        rpb_jax.certify_predictions(frame, **settings)
        return json.loads((tmp_path / name / "stored_predictions.json").read_text())["trials"][0][
            "thresholds"
        ]

    other = pd.concat([make_scored_rows()[:1200], make_scored_rows(5)[1200:]])
    assert listed("a", make_scored_rows()) == listed("b", other) != listed("c", make_scored_rows(5))


def test_a_missed_target_names_the_rule_that_the_other_claims_are_about():
    settings = {"score_columns": COLUMNS, "target": "precision:Yes>=0.9999"}
    certificate = rpb_jax.certify_predictions(make_scored_rows(), **settings)
    (rule,) = certificate.rules
    (error,) = certificate.claims
    assert not rule.is_met and "was missed" in str(rule) and repr(rule.threshold) in str(rule)
    assert 0.3 < rule.threshold < 0.7 and error.upper < 0.2


def test_ties_missing_scores_and_foreign_labels_count_against_the_coverage():
    counts = {0.8: 250, 0.5: 29, 0.3: 1, 0.1: 15, np.nan: 3}
    own = np.repeat([*counts, 0.9], [*counts.values(), 2])
    labels = np.repeat(["a", "stranger"], [298, 2])
    settings = {"scores": {"a": own, "b": 1 - own}, "confidence": 0.93}
    certificate = rpb_jax.certify_predictions(labels, coverage=0.9, **settings)
    # Its share is 0.035, which allows 20 mistakes in 300.
    assert 0.2999 < certificate.rules[0].threshold < 0.3
    assert certificate.claims[1].estimate == pytest.approx(280 / 300)
    assert not rpb_jax.certify_predictions(labels, coverage=0.97, **settings).rules[0].is_met


def test_a_regression_gets_an_interval_from_its_predictions():
    y = np.random.default_rng(0).normal(size=5000)
    certificate = rpb_jax.certify_predictions(y, 0 * y, loss="absolute_error:5", coverage=0.9)
    assert stats.norm.ppf(0.95) < certificate.rules[0].threshold < 1.8


def test_the_command_stores_thresholds_and_a_hash_that_verify_checks(tmp_path, capsys):
    make_scored_rows().to_csv(tmp_path / "scores.csv", index=False)
    (tmp_path / "model.bin").write_bytes(b"weights")
    where = [f"--workdir={tmp_path}/c", f"--dataset={tmp_path}/scores.csv"]
    model = f"--model_file={tmp_path}/model.bin"
    aims = ["--target=recall:Yes>=0.9", "--coverage=0.95", "--answered_error=0.1"]
    assert rpb("certify", *where, "--score_columns=Yes=p,No=q", *aims, model) == 0
    certificate = rpb_jax.verify(tmp_path / "c")
    said = capsys.readouterr().out
    assert all(rule.is_met and repr(rule.threshold) in said for rule in certificate.rules)
    assert certificate.model_file["sha256"] == hashlib.sha256(b"weights").hexdigest()
    assert rpb("verify", *where, model) == rpb("check", *where) == 0
    page = rpb_jax.report(tmp_path / "c").read_text("utf-8")
    assert page.index("(recall): at least") < page.index("Wrong on at most")
    (tmp_path / "model.bin").write_bytes(b"others")
    assert rpb("verify", *where, model) == 1
    make_scored_rows().assign(p=lambda f: f.p * 0.999).to_csv(tmp_path / "scores.csv", index=False)
    assert rpb("verify", *where) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prediction_columns": "guess", "coverage": 0.9}, "name them in --score_columns"),
        ({"score_columns": "p"}, "as in Yes=p_yes"),
        ({"score_columns": "Yes=p,Yes=q"}, "each class once"),
        ({"score_columns": "Maybe=p"}, "but the classes are"),
        ({"score_columns": "Yes=absent"}, "has no column 'absent'"),
        ({"score_columns": "Yes=margin"}, "no probabilities"),
        ({"score_columns": "Yes=guess"}, "No row has a number"),
        ({"score_columns": "Yes=p", "prediction_columns": "guess"}, "serve only a --coverage"),
        ({"score_columns": "Yes=p", "target": "recall:Maybe>=0.5"}, "names no class"),
        ({"score_columns": "Yes=p", "model_file": "."}, "is no file"),
    ],
)
def test_scores_that_cannot_serve_are_refused(settings, message):
    frame = make_scored_rows(n=100).assign(guess="Yes", margin=lambda f: 9 * f.p)
    with pytest.raises(RpbError, match=message):
        rpb_jax.certify_predictions(frame, **settings)


def test_any_pipeline_is_split_fitted_and_certified(loans):
    frame = loans(n=6000)
    fresh = loans(seed=3, n=20_000)
    encode = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["Branch Name", "code"]),
        ("passthrough", ["gain"]),
    )
    inner = pipeline.make_pipeline(encode, linear_model.LogisticRegression())
    aims = {"target": "recall:yes>=0.95", "coverage": 0.95, "subgroup_columns": "region"}
    fitted = CertifiedClassifier(estimator=inner, **aims).fit(frame.iloc[:, :-1], frame.repaid)
    fitted = pickle.loads(pickle.dumps(fitted))
    y = fresh.repaid.to_numpy()
    answers = fitted.predict(fresh.iloc[:, :-1])
    certificate = fitted.certificate_
    assert not hasattr(inner, "classes_") and certificate.n == 1800
    assert np.mean(answers[y == "yes"] == "yes") >= 0.95
    assert np.mean(answers != y) <= certificate.tightest < 0.3
    assert (
        fitted.predict_set(fresh.iloc[:, :-1])[np.arange(len(y)), 1 * (y == "yes")].mean() >= 0.95
    )
    assert sum(bool(each.subgroup) for each in certificate.claims) == 3


def test_an_estimator_that_memorizes_is_tested_on_other_rows_and_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(400), 5)
    x = rng.normal(size=(400, 3))[groups]
    y = rng.integers(2, size=400)[groups]
    nearest = CertifiedClassifier(estimator=neighbors.KNeighborsClassifier(1))
    assert nearest.fit(x[::5], y[::5]).certificate_.tightest > 0.5
    assert nearest.fit(x, y, groups=groups).certificate_.tightest > 0.5
    assert nearest.certificate_.n == 120


def test_margins_serve_as_scores_and_networks_take_the_aims_too():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=5000)
    x = rng.normal(size=(5000, 2)) + y[:, None] * 1.5
    for settings in ({"estimator": svm.LinearSVC()}, {"model": "linear", "preset": "fast"}):
        fitted = CertifiedClassifier(answered_error=0.08, **settings).fit(x[:4000], y[:4000])
        answered = fitted.answered(x[4000:])
        assert 0.3 < answered.mean() < 0.9
        assert np.mean((fitted.predict(x[4000:]) != y[4000:])[answered]) < 0.08
        assert hasattr(fitted, "predict_proba") == ("model" in settings)
    with pytest.raises(RpbError, match="model is for the network"):
        CertifiedClassifier("mlp", estimator=svm.LinearSVC()).fit(x, y)


class CopiesItsColumns(linear_model.LogisticRegression):
    """As CatBoost does, which `clone` refuses."""

    def __init__(self, columns=(), warm_start=False):
        super().__init__(warm_start=warm_start)
        self.columns = list(columns)


def test_an_estimator_that_clone_refuses_is_copied_unless_it_may_remember():
    x = make_scored_rows()[["p"]]
    y = make_scored_rows().label
    given = CopiesItsColumns(["p"])
    fitted = CertifiedClassifier(estimator=given).fit(x, y)
    assert fitted.certificate_.tightest < 0.2 and not hasattr(given, "coef_")
    with pytest.raises(RpbError, match="warm_start"):
        CertifiedClassifier(estimator=CopiesItsColumns(["p"], warm_start=True)).fit(x, y)


def test_a_model_that_is_always_wrong_misses_its_aim():
    scores = {"a": np.full(200, 0.1), "b": np.full(200, 0.9)}
    labels = np.array(["a"] * 200)
    found = rpb_jax.certify_predictions(
        labels, scores=scores, classes=["a", "b"], answered_error=0.1
    )
    assert (found.rules[0].is_met, found.rules[0].rows_needed) == (False, None)
