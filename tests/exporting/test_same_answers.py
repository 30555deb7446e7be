"""Every way of serving gives the answers that were measured, or refuses and says why."""

import json
import re
import unicodedata

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold
from sklearn.svm import SVC

import rpb_jax
from rpb_jax import RpbError, data
from rpb_jax.estimator import CertifiedClassifier
from tests.helpers import blobs, rpb

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
QUICK = {"model": "linear", "method": "holdout", "preset": "tight", "label_statistics": False}
TOWNS = [
    "New York",
    "São\xa0Paulo",
    "Gießen",
    "İzmir",
    "ΟΔΟΣ",
    "서울",
    "Việt Trì",
    "a.b*",
    "Yes",
    "yes",
]
CODES = ["7", "012", "0.3", "-4", "1e3", "none of these"]


def session_of(run, path, *rows):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(rpb_jax.export(run, path, *rows).path, options)


def respell(rng, text):
    changes = [
        str.upper,
        str.lower,
        str.swapcase,
        str.casefold,
        lambda t: unicodedata.normalize(rng.choice(["NFC", "NFD"]), t),
        lambda t: t.replace(" ", rng.choice(["  ", "\xa0", "\n", "\u2003 ", ""])),
        lambda t: rng.choice([" ", "\t", "\u3000", "+", "0", "\ufeff"]) + t,
        lambda t: t + rng.choice([" ", "\xa0", ".0", "0", "x", "\u0301", "00001192", "_0"]),
    ]
    for index in rng.integers(len(changes), size=rng.integers(4)):
        text = changes[index](text)
    return text


@pytest.mark.parametrize("missing", [None, "-4,unknown"])
def test_an_export_answers_as_predict_does_on_any_spelling_or_fails(missing, tmp_path):
    rng = np.random.default_rng(0)
    x = {"town": rng.choice([*TOWNS, ""], 3000), "code": rng.choice([*CODES, ""], 3000)}
    y = np.char.str_len(np.char.add(x["town"], x["code"])) % 3
    run = rpb_jax.train((x, y), categorical_columns="code", missing=missing, **QUICK)
    session = session_of(run, tmp_path / "m.onnx")
    failed = []
    for _ in range(1500):
        town, code = (
            rng.choice([*known, "N/A", "Unknown", "Wien", ""]) for known in (TOWNS, CODES)
        )
        row = {"town": [respell(rng, str(town))], "code": [respell(rng, str(code))]}
        try:
            (found,) = session.run(
                ["outputs"], {n: np.array(cell, object) for n, cell in row.items()}
            )
        except Exception as error:
            assert "has a spelling that this file cannot match" in str(error)
            failed += [(*row["town"], *row["code"])]
        else:
            np.testing.assert_allclose(
                found, run.predict(row, outputs=True), 1e-4, 1e-5, err_msg=str(row)
            )
    # It fails only on a padded "Yes", which fits two categories, on stray marks and odd numerals.
    odd = r"^\s*Yes\s*\||[\ufeff\u0301]|\|[^|]*(_0|[eE]3|[\t\u3000\xa0])[^|]*$"
    assert failed and [cells for cells in failed if not re.search(odd, "|".join(cells))] == []


def test_an_export_takes_a_files_raw_names_and_cells_and_many_categories(tmp_path):
    rng = np.random.default_rng(0)
    shop = rng.integers(600, size=9000)
    rows = pd.DataFrame({"Shop  name ": [f"Café\xa0No {i} " for i in shop], "label": shop % 2})
    rows.to_csv(tmp_path / "t.csv", index=False)
    run = rpb_jax.train(tmp_path / "t.csv", "linear", assume="known:shop name")
    session = session_of(run, tmp_path / "m.onnx", tmp_path / "t.csv")
    [name] = (
        each["name"] for each in json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    )
    (labels,) = session.run(["label"], {name: rows[name].to_numpy(object)})
    assert np.array_equal(labels, run.predict(rows)) and np.mean(labels != rows.label) < 0.05


class Everyday(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(10, 8)(tokens.astype(jnp.int32)).mean(axis=1)
        h = jnp.multiply(*jnp.split(nn.remat(nn.Dense)(8)(h), 2, axis=-1))
        h = jnp.pad(jnp.stack([h, jnp.tanh(h)], axis=-1), ((0, 0), (2, 2), (0, 0)), mode="reflect")
        return nn.Dense(2)(h[:, np.array([0, 2, 7])].reshape(len(tokens), -1))


def test_embeddings_split_stack_remat_and_reflect_padding_are_exported(tmp_path):
    x = np.random.default_rng(0).integers(10, size=(300, 5))
    run = rpb_jax.train((x, 1 * (x[:, 0] > 4)), Everyday(), method="holdout", epochs=2)
    x[0, 0] = 10
    x[1, 0] = -1
    (found,) = session_of(run, tmp_path / "m.onnx").run(["outputs"], {"x": x.astype(float)})
    np.testing.assert_allclose(found, run.predict(x, outputs=True), atol=1e-4)
    assert np.isnan(found).any(axis=1).tolist() == [True] + [False] * 299


@pytest.mark.parametrize("shape", [(16, 16, 1), (256,)])
@pytest.mark.parametrize("white", [1, 255])
def test_pixels_on_another_scale_are_refused(shape, white, tmp_path):
    levels = np.random.default_rng(0).integers(256, size=(200, *shape)).astype(np.uint8)
    own, other = (levels / 255, levels) if white == 1 else (levels, levels / 255)
    run = rpb_jax.train((own, np.arange(200) % 2), "linear", method="holdout")
    session = session_of(run, tmp_path / "m.onnx")
    assert np.array_equal(session.run(["label"], {"x": own * 1.0})[0], run.predict(own * 1.0))
    for predict in (run.predict, lambda x: session.run(None, {"x": x * 1.0})):
        with pytest.raises(Exception, match=f"another scale.*from 0 to {white}"):
            predict(other[:1])


@pytest.mark.parametrize(
    ("column", "cells", "cause"),
    [
        ("Income", lambda rows: rows.Income.map("{} a year".format), "no number"),
        ("opened", lambda rows: rows.opened.dt.strftime("week %W"), "no date"),
        ("gain", lambda rows: np.nan, "empty"),
        ("region", lambda rows: rows.region.str[0], "unknown categories"),
    ],
)
def test_a_column_that_is_lost_is_refused_unless_that_is_expected(
    aimed, loans, column, cells, cause
):
    run = rpb_jax.load_run(aimed)
    rows = loans(seed=1, n=200)
    changed = rows.assign(**{column: cells(rows)})
    with pytest.raises(RpbError, match=f"'{column}' are {cause}.*--assume=expected:{column}"):
        run.predict(changed)
    assert len(run.predict(data.load_inputs(changed, assume=f"expected:{column}"))) == 200
    few = rows.astype({column: object})
    few.loc[:3, column] = changed[column][:4]
    assert len(run.predict(few)) == 200


def test_labels_are_refused_under_a_loss_that_decides_otherwise(tmp_path):
    losses = {
        "triage": lambda out, y: (jax.nn.softmax(out)[1] > 0.3) != (y == 1),
        "wrong": lambda out, y: jnp.argmax(out) != y,
        "doubt": lambda out, y: 1 - jax.nn.softmax(out)[y],
    }
    x, y = blobs()
    for name, function in losses.items():
        loss = rpb_jax.Loss(name, function)
        run = rpb_jax.train((x, y), "linear", method="holdout", loss=loss, workdir=tmp_path / name)
        rpb_jax.load_run(tmp_path / name).save(tmp_path / name / "copy")
        for each in (run, rpb_jax.load_run(tmp_path / name / "copy")):
            if name == "triage":
                with pytest.raises(RpbError, match=r"'triage' decides otherwise.*--outputs"):
                    each.predict(x)
            else:
                assert np.array_equal(each.predict(x), each.predict(x, outputs=True).argmax(1))


def test_an_estimator_keeps_its_own_threshold():
    x, y = blobs(1000)
    own = FixedThresholdClassifier(LogisticRegression(), threshold=0.05)
    plain, with_sets = (
        CertifiedClassifier(estimator=own, coverage=c).fit(x, y == 1) for c in (None, 0.9)
    )
    assert np.array_equal(with_sets.predict(x), plain.estimator_.predict(x))
    assert with_sets.certificate_.claims[0].estimate == plain.certificate_.claims[0].estimate
    with pytest.raises(RpbError, match="has one of its own"):
        CertifiedClassifier(estimator=own, answered_error=0.1).fit(x, y == 1)


def test_an_estimators_groups_margins_and_layout():
    x, y = blobs()
    search = GridSearchCV(SVC(), {"C": [0.1, 1]}, cv=GroupKFold(2))
    one, other = (
        CertifiedClassifier(estimator=search).fit(each, y, groups=np.arange(600) // 3)
        for each in (x, np.asfortranarray(x))
    )
    assert one.certificate_ == other.certificate_ and one.decision_function(x).shape == (600, 3)
    for refused, cause in (
        (SVC(decision_function_shape="ovo"), "ovr"),
        (SVC(kernel="precomputed"), "kernel"),
    ):
        with pytest.raises(RpbError, match=cause):
            CertifiedClassifier(estimator=refused, coverage=0.9).fit(x, y)


def test_every_command_that_meets_an_alarm_exits_with_3(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = blobs()
    x_test, y_test = blobs(300, seed=1)
    np.savez("d.npz", x=x, y=y, x_test=x_test, y_test=(y_test + 1) % 3)
    flags = "--dataset=d.npz", "--model=linear", "--method=holdout"
    for command in (
        ("train", "--workdir=run", *flags),
        ("train", "--workdir=seeds", "--seeds=0,1", *flags),
        ("sweep", "--workdir=sweep", *flags),
        ("verify", "--workdir=run"),
        ("predict", "--workdir=run", "--dataset=d.npz", "--output=p.csv"),
        ("report", "--workdir=run"),
        ("report", "--workdir=sweep"),
        ("export", "--workdir=run", "--output=m.onnx"),
    ):
        assert rpb(*command) == 3 and "ALARM" in "".join(capsys.readouterr())
    assert (tmp_path / "p.csv").exists() and (tmp_path / "run/report.html").exists()
    assert not (tmp_path / "m.onnx").exists()


def test_a_missed_aim_is_said_last(tmp_path):
    x, y = blobs(1000)
    noisy = np.where(np.random.default_rng(0).random(1000) < 0.3, (y + 1) % 3, y)
    for aim in ({"target": "precision:1>=0.99"}, {"answered_error": 0.01}):
        certificate = rpb_jax.train((x, noisy), "linear", method="holdout", **aim).certificate
        last = rpb_jax.certificates.closing_words(certificate)[-1]
        assert "was missed" in last and str(certificate).endswith(last)


def test_the_share_that_stored_scores_answer_is_checked_without_labels(tmp_path):
    rng = np.random.default_rng(0)
    risk = rng.beta(0.3, 0.3, 3000)
    rows = pd.DataFrame({"label": 1 * (rng.random(3000) < risk), "risk": risk})
    rpb_jax.certify_predictions(rows, score_columns="1=risk", answered_error=0.08, workdir=tmp_path)
    alarms = [
        rpb_jax.check(tmp_path, pd.DataFrame({"risk": rng.beta(a, a, 500)}), labels=False).alarm
        for a in (0.3, 5)
    ]
    assert alarms == [False, True]
    with pytest.raises(RpbError, match="no probabilities"):
        rpb_jax.check(tmp_path, rows.assign(risk=100 * risk))


def test_claims_that_hold_together_do_not_contradict_or_repeat_each_other():
    y = np.arange(3080) % 2
    counts = [80, 46, 243, 2711]
    models = {"a": y ^ np.repeat([1, 0, 1, 0], counts), "b": y ^ np.repeat([0, 1, 1, 0], counts)}
    of_b = {c.metric: c for c in rpb_jax.certify_predictions(y, models, confidence=0.95).claims}
    assert of_b["wins"].lower > 0.5 and of_b["advantage"].lower == 0
    scores = {1: np.random.default_rng(0).normal(y, 0.4)}
    aimed = rpb_jax.certify_predictions(
        y, scores=scores, target="recall:1>=0.8", metrics="recall:1"
    )
    assert [claim.lower >= 0.8 for claim in aimed.claims if claim.metric == "recall"] == [True]
