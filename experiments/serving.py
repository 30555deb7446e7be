"""Abstaining and label sets on Banking77, beside MAPIE; and exports of the benchmark's tables."""

import functools
import json
import pathlib
import tempfile
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from absl import app, flags
from sklearn import linear_model

import rpb_jax
from experiments import common, pretrained
from experiments.tables import sources

_TABLES_WITHOUT_TEXT = [table for table, source in sources.TABLES.items() if not source.text]
_EXPORTED = flags.DEFINE_list("exported_tables", _TABLES_WITHOUT_TEXT, "The tables.")
ANSWERED_ERROR = 0.02
COVERAGE = 0.98
_HOLDOUT: dict[str, Any] = {"preset": "tight", "method": "holdout"}
# What MAPIE may choose from: inverse strengths of the penalty, and levels of confidence.
_RIVAL_PENALTIES = (0.01, 0.1, 1.0)
_RIVAL_LEVELS = np.linspace(0.96, 0.998, 153).tolist()


def _train_on_banking(seed: int, **aim: float) -> rpb_jax.Run:
    """Trains a hold-out on Banking77. `aim` is the `answered_error` or `coverage` to certify."""
    return rpb_jax.train(
        pretrained.load_banking(),
        seed=seed,
        backbone=pretrained.MINILM,
        never_saw_data=True,
        **_HOLDOUT,
        **aim,
    )


def measure_abstaining(seed: int) -> dict[str, Any]:
    """Returns the share of texts that a run answers, certified and tested, and their error."""
    dataset = pretrained.load_banking()
    run = _train_on_banking(seed, answered_error=ANSWERED_ERROR)
    answered = run.answered(dataset.x_test)
    errs = run.predict(dataset.x_test) != dataset.y_test
    share = next(claim for claim in run.certificate.claims if claim.metric == "answered")
    return {
        "certified_share": share.lower,
        "test_share": float(answered.mean()),
        "test_error": float(errs[answered].mean()),
    }


def measure_label_sets(seed: int) -> dict[str, Any]:
    """Returns the coverage and mean size of our label sets on the test file, and MAPIE's size.

    MAPIE gets the same split, and the penalty and level that give its smallest sets with at least
    our coverage.
    """
    from mapie.classification import SplitConformalClassifier

    dataset = pretrained.load_banking()
    run = _train_on_banking(seed, coverage=COVERAGE)
    sample = rpb_jax.data.prepare(dataset, seed=seed, encoder=run.encoder)
    assert sample.test is not None
    x, y = sample.train.take(np.arange(len(sample.train)))
    x_test, y_test = sample.test.take(np.arange(len(sample.test)))
    test_rows = np.arange(len(y_test))
    sets = run.predict_set(dataset.x_test)
    coverage = sets[test_rows, y_test].mean()

    cut = run.plan.stages[0].train.stop
    rival_sizes = []
    for penalty in _RIVAL_PENALTIES:
        model = linear_model.LogisticRegression(C=penalty, max_iter=300).fit(x[:cut], y[:cut])
        rival = SplitConformalClassifier(model, _RIVAL_LEVELS).conformalize(x[cut:], y[cut:])
        _, rival_sets = rival.predict_set(x_test)  # In the shape (rows, classes, levels).
        coverage_by_level = rival_sets[test_rows, y_test].mean(axis=0)
        size_by_level = rival_sets.sum(axis=1).mean(axis=0)
        rival_sizes.append(float(size_by_level[coverage_by_level >= coverage].min()))
    return {
        "coverage": float(coverage),
        "size": float(sets.sum(1).mean()),
        "mapie_size": min(rival_sizes),
    }


def measure_export(table: str) -> dict[str, Any]:
    """Counts the rows of a table on which a run's ONNX file answers otherwise than the run.

    The file is made without the rows, and is then handed all of them as a server would.
    """
    x, y = sources.read(table)
    declared = sources.TABLES[table].declarations()
    run = rpb_jax.train(sources.split_table(table, seed=0), **_HOLDOUT, **declared)
    with tempfile.TemporaryDirectory() as folder:
        path = rpb_jax.export(run, pathlib.Path(folder, "model.onnx")).path
        session = onnxruntime.InferenceSession(path)
    inputs = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    feeds = {each["name"]: _convert_column(x[each["name"]], each["kind"]) for each in inputs}
    served_labels = session.run(None, feeds)[0]
    return {"rows": len(y), "differing": int(np.sum(served_labels != run.predict(x)))}


def _convert_column(column: pd.Series, kind: str) -> np.ndarray:
    """Returns a column as the ONNX file takes it: text, seconds since 1970, or numbers."""
    if kind == "categories":
        return column.astype(object).fillna("").astype(str).to_numpy(object)
    if kind == "dates":
        column = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    return pd.to_numeric(column, errors="coerce").to_numpy(float)


def main(_: list[str]) -> None:
    """Stores the results on Banking77, if its folder is named, and those of the exports."""
    results = common.Results("serving")
    if pretrained.BANKING.value:
        for seed in range(pretrained.SEEDS.value):
            results.read_or_compute(
                f"abstaining seed {seed}", functools.partial(measure_abstaining, seed)
            )
            results.read_or_compute(
                f"label_sets seed {seed}", functools.partial(measure_label_sets, seed)
            )
    for table in _EXPORTED.value:
        results.read_or_compute(f"export {table}", functools.partial(measure_export, table))


if __name__ == "__main__":
    app.run(main)
