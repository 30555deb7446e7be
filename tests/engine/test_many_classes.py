"""With many classes, rows go through `predict` and `check` in blocks. The answers are the same."""

import csv

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax.engine import predicting
from tests.helpers import QUICK, blobs, rpb, save_npz

X, Y = blobs(700, seed=3)


@pytest.fixture
def small_blocks(monkeypatch):
    """Calling it makes a block 256 rows of three classes."""
    # Private: real blocks would need millions of outputs.
    return lambda: monkeypatch.setattr(predicting, "_OUTPUTS_IN_A_BLOCK", 1024)


def test_a_randomized_classifier_draws_and_loses_the_same(small_blocks):
    loss = rpb_jax.Loss.from_costs([[0, 0.2, 1], [0.5, 0, 0.5], [1, 0.2, 0]])
    run = rpb_jax.train(blobs(), loss=loss, **QUICK)
    outputs = run.predict(jax.random.key(1), X, outputs=True)
    findings = rpb_jax.check(run, (X, Y), seed=1).findings
    small_blocks()
    np.testing.assert_allclose(run.predict(jax.random.key(1), X, outputs=True), outputs, atol=1e-5)
    assert rpb_jax.check(run, (X, Y), seed=1).findings == findings


def test_abstentions_sets_and_files_are_the_same(small_blocks, tmp_path):
    aims = {"method": "holdout", "answered_error": 0.08, "coverage": 0.9}
    run = rpb_jax.train(blobs(2000), "linear", workdir=tmp_path / "run", **aims)
    expected = np.c_[run.predict(X), run.answered(X), run.predict_set(X)]
    findings = rpb_jax.check(run, (X, Y)).findings
    small_blocks()
    assert rpb_jax.check(run, (X, Y)).findings == findings
    flags = f"--workdir={tmp_path / 'run'}", f"--dataset={save_npz(tmp_path / 'x.npz', X)}"
    assert rpb("predict", *flags, f"--output={tmp_path / 'out.csv'}") == 0
    _, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    written = [[int(row[0]), *(cell == "True" for cell in row[1:])] for row in rows]
    np.testing.assert_array_equal(written, expected)
