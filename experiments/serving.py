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

_EXPORTED = flags.DEFINE_list(
    "exported_tables", [t for t, source in sources.TABLES.items() if not source.text], "The tables."
)
ANSWERED_ERROR, COVERAGE = 0.02, 0.98
_HOLDOUT: dict[str, Any] = {"preset": "tight", "method": "holdout"}


def _banking_run(seed: int, **aim: float) -> tuple[rpb_jax.Run, rpb_jax.data.Dataset]:
    declared = {"backbone": pretrained.MINILM, "never_saw_data": True}
    dataset = pretrained.banking()
    return rpb_jax.train(dataset, seed=seed, **_HOLDOUT, **declared, **aim), dataset


def abstaining(seed: int) -> dict[str, Any]:
    run, dataset = _banking_run(seed, answered_error=ANSWERED_ERROR)
    answered, errs = run.answered(dataset.x_test), run.predict(dataset.x_test) != dataset.y_test
    share = next(claim for claim in run.certificate.claims if claim.metric == "answered")
    return {
        "certified_share": share.lower,
        "test_share": float(answered.mean()),
        "test_error": float(errs[answered].mean()),
    }


def label_sets(seed: int) -> dict[str, Any]:
    """MAPIE gets the same split, the best of three penalties, and the level that matches ours."""
    from mapie.classification import SplitConformalClassifier

    run, dataset = _banking_run(seed, coverage=COVERAGE)
    sample = rpb_jax.data.prepare(dataset, seed=seed, encoder=run.encoder)
    assert sample.test is not None
    (x, y), (x_test, y_test) = (e.take(np.arange(len(e))) for e in (sample.train, sample.test))
    sets, rows = run.predict_set(dataset.x_test), np.arange(len(y_test))
    reached, cut, sizes = sets[rows, y_test].mean(), run.plan.stages[0].train.stop, []
    for c in (0.01, 0.1, 1.0):
        fitted = linear_model.LogisticRegression(C=c, max_iter=300).fit(x[:cut], y[:cut])
        rival = SplitConformalClassifier(fitted, np.linspace(0.96, 0.998, 153).tolist())
        theirs = rival.conformalize(x[cut:], y[cut:]).predict_set(x_test)[1]
        coverages, means = theirs[rows, y_test].mean(axis=0), theirs.sum(axis=1).mean(axis=0)
        sizes.append(float(means[coverages >= reached].min()))
    return {"coverage": float(reached), "size": float(sets.sum(1).mean()), "mapie_size": min(sizes)}


def exported(table: str) -> dict[str, Any]:
    """The export is made without the rows, and is then handed all of them as a server would."""
    x, y = sources.read(table)
    declared = sources.TABLES[table].declarations()
    run = rpb_jax.train(sources.divided(table, 0), **_HOLDOUT, **declared)
    with tempfile.TemporaryDirectory() as folder:
        path = rpb_jax.export(run, pathlib.Path(folder, "model.onnx")).path
        session = onnxruntime.InferenceSession(path)
    inputs = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    feeds = {each["name"]: _as_input(x[each["name"]], each["kind"]) for each in inputs}
    return {"rows": len(y), "differing": int(np.sum(session.run(None, feeds)[0] != run.predict(x)))}


def _as_input(column: pd.Series, kind: str) -> np.ndarray:
    if kind == "categories":
        return column.astype(object).fillna("").astype(str).to_numpy(object)
    if kind == "dates":
        column = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    return pd.to_numeric(column, errors="coerce").to_numpy(float)


def main(_: list[str]) -> None:
    results = common.Results("serving")
    for seed in range(pretrained.SEEDS.value if pretrained.BANKING.value else 0):
        for study in (abstaining, label_sets):
            results.entry(f"{study.__name__} seed {seed}", functools.partial(study, seed))
    for table in _EXPORTED.value:
        results.entry(f"export {table}", functools.partial(exported, table))


if __name__ == "__main__":
    app.run(main)
