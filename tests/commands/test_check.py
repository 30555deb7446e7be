"""Checking a certificate on later rows."""

import json

import numpy as np
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import RpbError, streams
from tests.helpers import rpb

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")


def alarms(check):
    return {
        (f.claim.metric, *(f.claim.subgroup or {}).values()) for f in check.findings if f.is_alarm
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def blobs(seed, n, gap=1.0):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return rng.normal(size=(n, 2)) + gap * (2 * y[:, None] - 1), y


def test_rows_like_those_of_training_raise_no_alarm_and_nothing_changes(
    aimed, loans, tmp_path, capsys
):
    fresh = loans(seed=1)
    before = contents(aimed)
    fresh.to_csv(tmp_path / "new.csv", index=False)
    assert rpb("check", f"--workdir={aimed}", f"--dataset={tmp_path}/new.csv") == 0
    assert "proves nothing" in capsys.readouterr().out and contents(aimed) == before
    run = rpb_jax.load_run(aimed)
    found = rpb_jax.check(aimed, fresh)
    assert [finding.claim for finding in found.findings] == list(run.certificate.claims)
    seen = {f.claim.metric: f.seen for f in found.findings if not f.claim.subgroup}
    answers = run.predict(fresh)
    answered = run.answered(fresh)
    assert seen["precision"] == pytest.approx(np.mean(fresh.repaid[answers == "yes"] == "yes"))
    assert seen["answered"] == pytest.approx(answered.mean())
    assert seen["answered_error"] == pytest.approx(np.mean((answers != fresh.repaid)[answered]))


def test_a_change_in_one_subgroup_raises_its_alarm_and_the_status_3(aimed, loans, tmp_path, capsys):
    fresh = loans(seed=1)
    fresh.loc[(fresh.region == "South") & (fresh.index % 2 == 0), "repaid"] = "no"
    fresh.to_csv(tmp_path / "new.csv", index=False)
    assert rpb("check", f"--workdir={aimed}", f"--dataset={tmp_path}/new.csv", "--json") == 3
    printed = json.loads(capsys.readouterr().out)
    assert printed["alarm"] and any(finding["is_alarm"] for finding in printed["findings"])
    found = alarms(rpb_jax.check(aimed, fresh))
    assert {("precision", "South"), ("coverage",), ("answered_error",)} <= found
    assert not found & {("precision", "North"), ("answered",)}


def test_without_labels_it_compares_the_columns_with_those_of_training(
    aimed, loans, tmp_path, capsys
):
    fresh = loans(seed=1, n=1000).drop(columns="repaid")
    fresh.loc[:299, "region"] = "West"
    fresh.loc[:99, "gain"] = 99
    fresh.loc[:499, "Income"] = None
    fresh.to_csv(tmp_path / "new.csv", index=False)
    command = ["check", f"--workdir={aimed}", f"--dataset={tmp_path}/new.csv"]
    assert rpb(*command) == 1 and "--nolabels" in capsys.readouterr().err
    assert rpb(*command, "--nolabels") == 0 and "30.0% (0.0%)" in capsys.readouterr().out
    found = rpb_jax.check(aimed, fresh, labels=False)
    assert [finding.claim.metric for finding in found.findings] == ["answered"]
    now = found.reading.profile
    before = found.training_profile
    assert (now["region"].unknown, now["gain"].outside) == (0.3, 0.1)
    assert now["income"].gaps > 0.5 and 0.08 < before["income"].gaps < 0.12


def store_predictions(tmp_path, labels, predictions, **settings):
    rpb_jax.certify_predictions(labels, predictions, workdir=tmp_path, **settings)
    return lambda *data, **options: rpb_jax.check(tmp_path, data, **options)


def outcomes(**counts):
    """Labels and predictions from counts such as `yn=3`: three of class y that were answered n."""
    pairs = np.repeat([list(pair) for pair in counts], list(counts.values()), axis=0)
    return pairs[:, 0], pairs[:, 1]


def test_a_lower_precision_is_found_where_the_error_has_not_risen(tmp_path):
    check = store_predictions(
        tmp_path, *outcomes(yy=900, ny=100, yn=400, nn=2600), metrics="precision:y"
    )
    found = check(*outcomes(yy=800, ny=200, yn=100, nn=2900))
    assert found.findings[1].claim.lower > 0.87 and alarms(found) == {("precision",)}


def test_the_alarm_starts_exactly_where_the_binomial_tail_says(tmp_path):
    check = store_predictions(tmp_path, *outcomes(yy=450, nn=450, yn=100), metrics="recall:n")
    bound = rpb_jax.verify(tmp_path).tightest
    first = int(np.argmax(stats.binom.sf(np.arange(500) - 1, 500, bound) <= 0.05 / 2))
    found = [check(*outcomes(yy=500 - e, yn=e), false_alarm_rate=0.05) for e in (first - 1, first)]
    assert [each.alarm for each in found] == [False, True]
    assert (found[0].findings[1].n, found[0].findings[1].seen) == (0, None)


def test_a_balanced_error_counts_an_empty_class_as_faultless(tmp_path):
    check = store_predictions(
        tmp_path, *outcomes(yy=800, yn=200, nn=800, ny=200), metrics="balanced_error"
    )
    assert ("balanced_error",) not in alarms(check(*outcomes(yy=600, yn=400)))
    assert ("balanced_error",) in alarms(check(*outcomes(yy=60, yn=40, nn=6000, ny=2000)))


def test_comparisons_are_tested_too(tmp_path):
    y = np.arange(2000) % 2
    wrong = np.random.default_rng(0).random((2, 2000)) < [[0.1], [0.2]]
    good, bad = y ^ wrong
    check = store_predictions(tmp_path, y, {"one": good, "other": bad})
    assert not check(y, {"one": good, "other": bad}).alarm
    found = check(y, {"one": good, "other": good[::-1] ^ 1})
    assert alarms(found) == {("wins",), ("advantage",)} and "lead over" in str(found)


def test_a_real_valued_loss_is_tested_in_its_own_units(tmp_path):
    y = np.random.default_rng(0).normal(size=3000)
    check = store_predictions(tmp_path, y, 0 * y, loss="absolute_error:5", coverage=0.9)
    assert not check(y[::-1] * 1.02, 0 * y).alarm
    found = check(y * 1.3, 0 * y)
    assert alarms(found) == {("loss",), ("coverage",)}
    assert found.findings[0].seen == pytest.approx(np.abs(1.3 * y).clip(0, 5).mean(), rel=1e-5)


def test_groups_count_once_and_must_be_given():
    x, y = blobs(0, 900)
    groups = np.arange(900) // 3
    run = rpb_jax.train((x, y), "linear", method="holdout", groups=groups)
    assert rpb_jax.check(run, blobs(1, 900), groups=groups).findings[0].n == 300
    with pytest.raises(RpbError, match="about groups"):
        rpb_jax.check(run, blobs(1, 900))


def test_a_randomized_stream_is_checked_and_prints_its_newest_error(tmp_path):
    for seed in range(2):
        certificate = streams.update_stored(tmp_path, blobs(seed, 600), model="linear")
    said = " ".join(rpb_jax.certificates.closing_words(certificate))
    assert f"On the newest batch, stage 1 had the error {certificate.history[-1].error:.4f}" in said
    assert not rpb_jax.check(tmp_path, blobs(5, 2000)).alarm
    drifted = [rpb_jax.check(tmp_path, blobs(5, 2000, gap=0.2), seed=s) for s in (1, 1, 2)]
    assert drifted[0].alarm and drifted[0] == drifted[1] != drifted[2]
    assert (
        rpb_jax.check(tmp_path, 3 * blobs(5, 2000)[0], labels=False).reading.profile["0"].outside
        > 0.2
    )
