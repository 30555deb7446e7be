"""What is said of a hold-out, and of a target that was met."""

import dataclasses
import re

import numpy as np
import onnx
import pandas as pd
import pytest

import rpb_jax
from rpb_jax.certificates import closing_words
from tests.helpers import rpb

MET = "The target of 80% is met, with 96.5% confidence. It finds at least "
BASELINE_REMARK = "no better than always answering"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A rare class that is so hard to find that a high recall costs more errors than it saves."""
    rng = np.random.default_rng(0)
    is_rare = rng.random(4000) < 0.15
    risk = is_rare + rng.normal(size=4000)
    path = tmp_path_factory.mktemp("target") / "table.csv"
    pd.DataFrame({"risk": risk, "label": np.where(is_rare, "yes", "no")}).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def train_command(table):
    """The command of a finished run, which prints its result again."""
    command = (
        "train",
        f"--workdir={table.parent / 'run'}",
        f"--dataset={table}",
        "--preset=fast",
        "--method=holdout",
        "--model=linear",
        "--target=recall:yes>=0.8",
    )
    assert rpb(*command) == 0
    return command


@pytest.fixture
def run(table, train_command):
    trained = rpb_jax.load_run(table.parent / "run")
    assert trained.certificate.tightest > trained.certificate.baseline.error
    return trained


def capture_output(capsys, *command):
    capsys.readouterr()
    assert rpb(*command) == 0
    return capsys.readouterr().out


def test_a_holdout_prints_its_sizes_its_error_and_its_bound_alone(run, train_command, capsys):
    header, row = capture_output(capsys, *train_command).splitlines()[2:4]
    assert header.split() == ["n_train", "n_eval", "error", "bound"]
    n_train, n_eval, error, bound = map(float, row.split())
    (stage,) = run.certificate.stages
    assert (n_train, n_eval) == (stage.n_train, stage.n_eval)
    assert error == pytest.approx(run.certificate.claims[0].estimate, abs=5e-5)
    assert run.certificate.tightest <= bound < run.certificate.tightest + 1e-4


def test_the_report_of_a_holdout_on_a_table_speaks_of_no_stage(run):
    page = rpb_jax.report(run.workdir).read_text(encoding="utf-8")
    words = re.sub(r'base64,[^"]*', "", page).replace(str(run.workdir), "")
    assert "from which no bound is computed" in words and "the aim was 80%, and is met" in words
    for unwanted in ("stage", "ledger", "gaps", BASELINE_REMARK):
        assert unwanted not in words.lower()


def test_a_met_target_is_said_first_and_the_baseline_is_not(run, train_command, table, capsys):
    workdir = f"--workdir={run.workdir}"
    exported = table.with_name("model.onnx")
    first = [
        capture_output(capsys, *train_command),
        capture_output(capsys, "export", workdir, f"--output={exported}"),
        {each.key: each.value for each in onnx.load(exported).metadata_props}["guarantee"],
        run._repr_html_().removeprefix("<div><p>"),
    ]
    output = f"--output={table.with_name('answers.csv')}"
    later = [
        capture_output(capsys, "verify", workdir),
        capture_output(capsys, "predict", workdir, f"--dataset={table}", output),
    ]
    assert all(text.startswith(MET) for text in first)
    for text in first + later:
        assert text.count(MET) == 1 and BASELINE_REMARK not in text


def test_each_seed_says_that_it_met_the_target(table, train_command, tmp_path, capsys):
    _, _, *settings = train_command
    printed = capture_output(capsys, "train", f"--workdir={tmp_path}", *settings, "--seeds=0,2")
    assert printed.count(MET) == 2


def test_verifying_a_holdout_speaks_of_no_kl_and_no_stage(run, capsys):
    printed = capture_output(capsys, "verify", f"--workdir={run.workdir}")
    assert "checks out: its files and every bound" in printed and "stage" not in printed


def test_a_holdouts_alarm_speaks_of_no_stage(table):
    rows = pd.read_csv(table)
    x, y = rows[["risk"]].to_numpy(), rows.label.to_numpy(str)
    contradicting = (x[:3000], y[:3000], x[3000:], np.full(1000, "yes"))
    (alarm,) = rpb_jax.train(contradicting, "linear", method="holdout").certificate.alarms
    assert "the classifier was certified at" in str(alarm)


def test_a_check_spells_a_column_as_its_file_does(run, table):
    rows = pd.read_csv(table).rename(columns={"risk": "Risk"})
    checked = rpb_jax.check(run, rows.assign(Risk=rows.Risk + 100))
    assert "%)  Risk\n" in str(checked)


def test_only_a_target_that_stored_scores_met_is_said_to_be(table):
    def certify_at(level):
        target = f"recall:yes>={level}"
        return rpb_jax.certify_predictions(table, score_columns="yes=risk", target=target)

    met = certify_at(0.8)
    assert closing_words(met)[0].startswith(MET)
    assert BASELINE_REMARK not in " ".join(closing_words(met))
    assert BASELINE_REMARK in " ".join(closing_words(dataclasses.replace(met, rules=())))
    for certificate in (certify_at(0.9999), met.with_doubts(["The rows are copies."])):
        assert "is met," not in " ".join(closing_words(certificate))
