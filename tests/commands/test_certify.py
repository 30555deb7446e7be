import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import RpbError, RpbWarning, certify_predictions
from tests.helpers import contents, edit_json, rpb

DECLARATION = (
    "The user declares that no model named here ever saw these rows: not in training, nor in "
    "preprocessing, tuning, or the choice of a threshold, a prompt or the model itself."
)
METRICS = "recall,precision,false_positive_rate"


def table(n=400, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.random(n) < 0.2
    columns = {"truth": y, "a": y ^ (rng.random(n) < 0.05), "b": y ^ (rng.random(n) < 0.25)}
    named = {name: np.where(column, "Yes", "No") for name, column in columns.items()}
    return pd.DataFrame({**named, "sex": rng.choice(["F", "M"], n), "ward": np.arange(n) // 2})


@pytest.fixture
def command(tmp_path):
    """Certifies a file that can only be read with its options."""
    path = tmp_path / "scored.txt"
    path.write_text("exported today\n" + table().to_csv(sep="|", index=False))
    flags = ["--label_column=truth", "--prediction_columns=a,b", "--subgroup_columns=sex"]
    flags += ["--delimiter=|", "--header_row=2", "--group_column=ward", "--metrics=recall:Yes"]
    return ["certify", f"--workdir={tmp_path / 'out'}", f"--dataset={path}", *flags]


def test_every_claim_is_scipys_exact_interval_at_its_share():
    rows = table()
    certificate = certify_predictions(
        rows.truth, rows.a, metrics=METRICS, subgroups=rows.sex, confidence=0.9
    )
    assert len(certificate.claims) == 3 * 7 and certificate.confidence == 0.9
    assert 0.0999 < sum(claim.delta for claim in certificate.claims) <= 0.1
    for claim in certificate.claims:
        part = rows[rows.sex == claim.subgroup["sex"]] if claim.subgroup else rows
        is_class = part.truth == claim.class_
        is_answer = part.a == claim.class_
        events = {
            "error": part.truth != part.a,
            "recall": is_answer[is_class],
            "precision": is_class[is_answer],
            "false_positive_rate": is_answer[~is_class],
        }[claim.metric]
        side = "less" if claim.lower is None else "greater"
        test = stats.binomtest(int(events.sum()), len(events), alternative=side)
        low, high = test.proportion_ci(1 - claim.delta, method="exact")
        assert (claim.n, claim.estimate) == (len(events), pytest.approx(events.mean()))
        slack = claim.upper - high if claim.lower is None else low - claim.lower
        assert -1e-11 < slack < 1e-7


def test_two_models_are_compared_by_the_exact_sign_test():
    rows = table()
    certificate = certify_predictions(rows[["truth"]], {"worse": rows.b, "better": rows.a})
    claims = {(c.metric, c.classifier): c for c in certificate.claims}
    wrong_a = rows.a != rows.truth
    wrong_b = rows.b != rows.truth
    wins = claims["wins", "better"]
    test = stats.binomtest(
        int((wrong_b & ~wrong_a).sum()), int((wrong_a != wrong_b).sum()), alternative="greater"
    )
    assert wins.lower == pytest.approx(test.proportion_ci(1 - wins.delta).low, abs=1e-7)
    assert claims["wins", "worse"].lower < 0.5 < wins.lower
    assert 0.08 < claims["advantage", "better"].lower < wrong_b.mean() - wrong_a.mean()


@pytest.mark.parametrize(
    "answers",
    [
        [0, 1, 1, 1],
        [0.0, 1.0, 1.0, 1.0],
        ["0", "1", "1.0", " 1"],
        [False, True, True, True],
        np.array([[0], [1], [1], [1]], np.float32),
    ],
)
def test_a_class_is_the_same_however_it_is_typed(answers):
    certificate = certify_predictions(["0", "1", "1", "0"], answers)
    assert certificate.confusion.cells == ((0, 0, 1), (0, 1, 1), (1, 1, 2))


def test_a_missing_or_foreign_prediction_is_an_error():
    y = ["a", "b", "a", "b", "a"]
    answers = ["a", "b", None, "I cannot say", "NA"]
    with pytest.warns(RpbWarning) as caught:
        certificate = certify_predictions(y, answers)
    assert [str(w.message)[:6] for w in caught] == ["1 of 5", "2 of 5"]
    assert (certificate.n, certificate.claims[0].estimate) == (5, 0.6)


def test_a_label_outside_the_declared_classes_is_an_error_even_if_it_is_predicted():
    with pytest.warns(RpbWarning):
        certificate = certify_predictions(
            [0, 1, 2, 2], {"a": [0, 1, 2, None], "b": [0, 0, 0, 0]}, classes=[0, 1]
        )
    assert [claim.estimate for claim in certificate.claims[:2]] == [0.5, 0.75]


def test_groups_count_once_by_a_row_that_the_seed_and_the_data_choose():
    """Every group's first row is wrong and its other three are right, but one huge group's."""
    groups = np.concatenate([np.repeat(np.arange(400), 4), np.full(5000, 400)])
    y = np.arange(len(groups)) % 2
    answers = np.where((np.arange(len(y)) % 4 == 0) | (groups == 400), 1 - y, y)
    one, again, other = (certify_predictions(y, answers, groups=groups, seed=s) for s in (0, 0, 1))
    assert one == again and (one.n, one.unit) == (401, "groups")
    assert 0.17 < one.claims[0].estimate < 0.33
    assert one.confusion != other.confusion
    answers[-1] ^= 1
    assert abs(certify_predictions(y, answers, groups=groups).confusion.errors - 100) < 35
    assert certify_predictions(y, answers, groups=groups).confusion != one.confusion


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0, 1, 1], [0.1, 0.9, 1.0]), {}, "holds probabilities"),
        (([0, 1, 1], ["0", "0,50", "NA"]), {}, "holds probabilities"),
        ((np.arange(500) % 2, np.linspace(0, 1, 500)), {}, "holds probabilities"),
        (([0, 1, 1], np.full((3, 2), 0.5)), {}, r"shape \(3, 2\).*probabilities"),
        (([0, 1], [[0.2, 0.8], [0.6, 0.4]]), {}, "probabilities"),
        (([0, 1, 1], [-2.5, 3.1, 0.3]), {}, "No prediction.*scores"),
        ((["No", "Yes"], [0, 1]), {}, "No prediction.*'No', 'Yes'"),
        (([0, 1], [None, None]), {}, "No prediction"),
        (([0, 1, None], [0, 1, 1]), {}, "missing"),
        ((np.eye(2), [0, 1]), {}, "one-hot"),
        (([0, 1, 1], [0, 1]), {}, "2 values for 3 rows"),
        (([0, 1], dict.fromkeys("abc", (0, 1))), {}, "give one, or two"),
        (([0, 1],), {}, "labels and predictions"),
        (([0, 1], 3), {}, "single value"),
        (([0, 1], [0, 1]), {"groups": [1]}, "1 values for 2 rows"),
        (([0, 1], [0, 1]), {"never_saw_data": False}, "never saw"),
        (([0, 1], [0, 1]), {"confidence": 95}, "between 0 and 1"),
        (([0, 1], [0, 1]), {"seed": "x"}, "seed must be"),
        (([0, 1], [0, 1]), {"label_column": "y"}, "these are arrays"),
        (([0, 1], [0, 1]), {"metrics": "recall:2"}, "names no class"),
        ((np.arange(3000) % 2,) * 2, {"subgroups": np.arange(3000)}, "the limit is 2000"),
        ((table(),), {"label_column": "truth"}, "no column 'prediction'"),
        ((table(),), {"label_column": "a", "prediction_columns": "A"}, "must all be different"),
        ((table(),), {"label_column": "truth", "sheet": "1"}, "--sheet has no meaning"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(RpbError, match=message):
        certify_predictions(*arguments, **options)


def test_the_command_declares_stores_and_shows_the_result_again(command, tmp_path, capsys):
    assert rpb(*command) == 0
    first = capsys.readouterr().out
    stored = contents(tmp_path / "out")
    assert DECLARATION in first and '"a" has a lower error than "b"' in first
    assert rpb(*command, "--never_saw_data") == 0 and capsys.readouterr().out == first
    assert rpb(*command, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(stored["certificate.json"])
    assert DECLARATION in printed["assumptions"] and printed["n"] == 200
    for flag, cause in (("--confidence=0.9", "confidence = 0.965"), ("--metrics=error", "metrics")):
        assert rpb(*command, flag) == 1 and cause in capsys.readouterr().err
    assert contents(tmp_path / "out") == stored
    (tmp_path / "out/certificate.json").unlink()  # As if killed between the two files.
    assert rpb(*command) == 0 and contents(tmp_path / "out") == stored


def test_verify_counts_again_in_any_format_and_notices_other_data(command, tmp_path):
    assert rpb(*command) == 0 and rpb("verify", *command[1:3]) == 0
    rows = table()
    workdir = tmp_path / "out"
    rows.to_parquet(tmp_path / "same.parquet")
    certificate = rpb_jax.verify(workdir, tmp_path / "same.parquet")
    assert rpb_jax.verify(workdir, rows) == certificate
    arrays = rows.truth.to_numpy(), rows[["a", "b"]]
    assert rpb_jax.verify(workdir, arrays, groups=rows.ward, subgroups=rows.sex) == certificate
    with pytest.raises(RpbError, match="pass the same ones"):
        rpb_jax.verify(workdir, arrays)
    rows.loc[7, "b"] = "Yes" if rows.b[7] == "No" else "No"
    with pytest.raises(RpbError, match="not the data"):
        rpb_jax.verify(workdir, rows)


def test_verify_notices_a_changed_bound_and_changed_counts(tmp_path):
    y = np.arange(100) % 2
    for name, answers in (("true", y * 0), ("flattering", y)):
        certify_predictions(y, answers, workdir=tmp_path / name)
    edited = shutil.copytree(tmp_path / "true", tmp_path / "edited")
    edit_json(edited / "certificate.json", lambda c: c["claims"][0].update(upper=0.01))
    with pytest.raises(RpbError, match="claim 1 upper"):
        rpb_jax.verify(edited)

    forged = tmp_path / "flattering"
    record = "stored_predictions.json"
    fingerprint = rpb_jax.verify(tmp_path / "true").fingerprints["predictions"]
    edit_json(forged / record, lambda r: r.update(fingerprint=fingerprint))
    with pytest.raises(RpbError, match="not the file that was certified"):
        rpb_jax.verify(forged)
    hashes = {record: hashlib.sha256((forged / record).read_bytes()).hexdigest()}
    edit_json(
        forged / "certificate.json",
        lambda c: c.update(files=hashes, fingerprints={"predictions": fingerprint}),
    )
    assert rpb_jax.verify(forged).tightest < 0.05
    with pytest.raises(RpbError, match="its record has confusions"):
        rpb_jax.verify(forged, (y, y * 0))


def test_commands_that_need_a_model_refuse_the_directory(tmp_path, data_file, capsys):
    certify_predictions([0, 1], [0, 1], workdir=tmp_path)
    before = contents(tmp_path)
    for name, *flags in (["predict", f"--output={tmp_path}/p.csv"], ["update"], ["train"]):
        assert rpb(name, f"--workdir={tmp_path}", f"--dataset={data_file}", *flags) == 1
        assert "certificate of stored predictions" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["certificate.json", "stored_predictions.json", "run.json"])
def test_a_file_of_something_else_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(RpbError, match="another directory"):
        certify_predictions([0, 1], [0, 1], workdir=tmp_path)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}
