"""What a report shows a reviewer: the inputs, and the hashes of the data and the model."""

import hashlib
import html
import re

import numpy as np
import pandas as pd

import rpb_jax


def test_a_report_lists_every_input_marks_a_decisive_one_and_shows_the_hashes(tmp_path):
    names = [*(f"Bill_AMT{number}" for number in range(11)), "<b>Paid</b>"]
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 12)), columns=names)
    rows.assign(Note="x", Late=rows.Bill_AMT9 > 0).to_csv(tmp_path / "t.csv", index=False)
    settings = {"label_column": "late", "ignore_columns": "note", "method": "holdout"}
    run = rpb_jax.train(tmp_path / "t.csv", "linear", workdir=tmp_path / "run", **settings)
    page = rpb_jax.report(tmp_path / "run").read_text("utf-8")
    assert list(map(html.unescape, re.findall("<bdi>(.*?)</bdi>", page))) == [*names, "Note"]
    assert re.findall(r"<bdi>(\w+)</bdi> <b>nearly decides", page) == ["Bill_AMT9"]
    assert '"Late"' in html.unescape(page) and "<b>Paid" not in page
    weights = (tmp_path / "run/posteriors/stage_1.npz").read_bytes()
    assert hashlib.sha256(weights).hexdigest() in page
    assert run.certificate.fingerprints["train"] in page


def test_a_report_of_stored_predictions_says_whether_a_file_ties_them_to_a_model(tmp_path):
    labels = np.arange(100) % 2
    (tmp_path / "model.bin").write_bytes(b"weights")
    for name, file in (("tied", tmp_path / "model.bin"), ("loose", None)):
        made = rpb_jax.certify_predictions(labels, labels, workdir=tmp_path / name, model_file=file)
        page = rpb_jax.report(tmp_path / name).read_text("utf-8")
        assert made.fingerprints["predictions"] in page
        assert (f"<dd>{hashlib.sha256(b'weights').hexdigest()}" in page) == (name == "tied")
        assert ("No file of the model was named" in page) == (name == "loose")
