"""`certify` with a margin, and with columns of pass or fail."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import RpbError, RpbWarning, certify_predictions
from tests.helpers import edit_json, read_json, rpb


def make_graded_rows(n=400, seed=0):
    rng = np.random.default_rng(seed)
    draw = rng.random(n)
    columns = {"new": draw > 0.1, "old": np.where(draw > 0.3, "PASS", "Fail")}
    return pd.DataFrame(columns | {"topic": rng.choice(["maths", "law"], n), "id": np.arange(n)})


def test_passes_give_the_exact_tail_with_no_label_and_no_baseline():
    passed = make_graded_rows().new
    certificate = certify_predictions(passed=passed)
    exact = stats.binomtest(int((~passed).sum()), 400, alternative="less").proportion_ci(0.965)
    assert certificate.tightest == pytest.approx(exact.high, abs=1e-7)
    assert (certificate.baseline, certificate.confusion, certificate.classes) == (None, None, ())
    assert certify_predictions(passed=np.ones(100, int)).tightest < 0.04
    with pytest.warns(RpbWarning, match="missing"):
        assert certify_predictions(passed=["pass", None, "0", "1"]).claims[0].estimate == 0.5


def test_passes_are_stored_verified_checked_and_reported(tmp_path, capsys):
    path = tmp_path / "graded.csv"
    workdir = tmp_path / "out"
    make_graded_rows().to_csv(path, index=False)
    flags = [f"--workdir={workdir}", f"--dataset={path}"]
    assert rpb("certify", *flags, "--passed_columns=new,old", "--subgroup_columns=topic") == 0
    assert rpb("verify", *flags) == 0
    shown = "".join(capsys.readouterr())
    assert '"new" has a lower error than "old"' in shown
    page = rpb_jax.report(workdir).read_text(encoding="utf-8")
    for text in (shown, page.partition("</style>")[2]):
        assert not any(word in text.lower() for word in ("always answering", "classes", "a number"))
    rows = make_graded_rows()
    assert rpb_jax.verify(workdir, passed=rows[["new", "old"]], subgroups=rows.topic)
    assert not rpb_jax.check(workdir, make_graded_rows(seed=1)).alarm
    assert rpb_jax.check(
        workdir, make_graded_rows(seed=1).assign(new=make_graded_rows(seed=2).old)
    ).alarm


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"passed": [0.2, 0.9]}, "neither a pass nor a fail"),
        ({"passed": [None, None]}, "is empty"),
        ({"passed": [0, 1], "metrics": "recall"}, "error rate alone"),
        ({"passed": [0, 1], "data": [0, 1]}, "no meaning beside passed"),
        ({"passed": [0, 1], "margin": 0.01}, "two columns"),
        ({"data": make_graded_rows(), "passed_columns": "new", "label_column": "id"}, "no meaning"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(RpbError, match=message):
        certify_predictions(**arguments)


def test_a_margin_gives_the_verdicts_of_compare_and_may_be_chosen_afterwards(tmp_path, capsys):
    rows = make_graded_rows().assign(label=1, new=lambda f: f.new.astype(int))
    rows.assign(old=(rows.old == "PASS").astype(int)).to_csv(tmp_path / "s.csv", index=False)

    def certify(name, columns, *flags):
        given = [f"--workdir={tmp_path / name}", f"--dataset={tmp_path / 's.csv'}", "--classes=0,1"]
        status = rpb("certify", *given, f"--prediction_columns={columns}", *flags)
        return status, capsys.readouterr().out.splitlines()[-1].partition(":")[0]

    assert certify("a", "new,old", "--margin=0.005") == (0, "Not worse")
    assert certify("b", "old,new")[0] == 0
    assert certify("b", "old,new", "--margin=0.005") == (3, "Worse")
    assert certify("b", "old,new", "--margin=0.2") == (4, "Undecided")
    assert read_json(tmp_path / "b/certificate.json")["verdict"] == "undecided"
    assert "Undecided: with" in rpb_jax.report(tmp_path / "b").read_text(encoding="utf-8")
    edit_json(tmp_path / "b/certificate.json", lambda c: c.update(verdict="not_worse"))
    with pytest.raises(RpbError, match="verdict"):
        rpb_jax.verify(tmp_path / "b")
