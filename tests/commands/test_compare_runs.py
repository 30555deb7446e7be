"""Comparisons in which a model is a run."""

import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning, compare
from rpb_jax.data import limits
from tests.commands.pools import read_sheet
from tests.helpers import QUICK, blobs, rpb

X, Y = blobs(2000, seed=5)


def table(n, seed):
    x, y = blobs(n, seed)
    return pd.DataFrame(x, columns=list("abcd")).assign(kind=np.array(["ant", "bee", "fly"])[y])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, seed in (("old", 0), ("new", 1)):
        table(600, seed).to_csv(folder / f"{name}.csv", index=False)
        settings = {"label_column": "kind", "model": "linear", "method": "holdout"}
        rpb_jax.train(folder / f"{name}.csv", workdir=folder / name, **settings)
    table(2000, 2).drop(columns="kind").to_csv(folder / "pool.csv", index=False)
    return folder


def test_two_directories_are_compared_and_the_old_bound_is_carried(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    command = ["compare", "--workdir=c", "--dataset=pool.csv", "--old=old", "--new=new"]
    assert rpb(*command, "--output=l.csv", "--margin=0") == 4
    old = rpb_jax.load_run("old")
    new = rpb_jax.load_run("new")
    pool = table(2000, 2)
    sheet = read_sheet("l.csv")
    assert sorted(sheet.row) == list(np.flatnonzero(old.predict(pool) != new.predict(pool)))

    sheet.assign(kind=pool.kind[sheet.row].values).to_csv("l.csv", index=False)
    assert rpb(*command, "--labels_file=l.csv", "--margin=0.1") == 0
    assert "joint confidence of 93%" in capsys.readouterr().out
    found = rpb_jax.verify("c", "pool.csv")
    assert found.own_bound == pytest.approx(old.certificate.tightest + found.upper)
    assert found.candidates[0].counts.errors == np.sum((new.predict(pool) != pool.kind)[sheet.row])
    assert compare(old, new, data="pool.csv", workdir="c").upper == found.upper
    with pytest.raises(RpbError, match="other answers"):
        compare(new, old, data="pool.csv", workdir="c")

    chained = compare(new, old, data=table(2000, 3), old_certificate="c").certificate
    assert chained.old_bound.bound == found.own_bound
    for certificate in ("c", "new"):
        with pytest.raises(RpbError, match="old_certificate"):
            compare(old, new, data=pool, old_certificate=certificate)


def test_a_run_is_compared_with_a_column_and_under_another_loss(folder):
    run = rpb_jax.load_run(folder / "old")
    pool = table(2000, 2)
    copy = run.predict(pool)
    copy[:7] = np.where(copy[:7] == "ant", "bee", "ant")
    unlabelled = pool.drop(columns="kind").assign(copy=copy)
    assert sorted(compare(run, "copy", data=unlabelled).to_label) == list(range(7))
    costs = rpb_jax.Loss.from_costs(0.5 - np.eye(3) / 2)
    with pytest.warns(RpbWarning, match="no bound of its own"):
        found = compare(run, copy, data=pool, loss=costs).certificate
    assert found.own_bound is None and found.candidates[0].labels == 7


@pytest.mark.parametrize("options", [{}, {"ignore_columns": "a,b,c,d"}])
def test_a_large_pool_in_another_order_is_refused(folder, tmp_path, monkeypatch, options):
    monkeypatch.setattr(limits, "is_large", lambda *_: True)
    runs = (folder / "old", folder / "new")
    pool = table(300, 2).drop(columns="kind")
    compare(*runs, data=pool, workdir=tmp_path, **options)
    with pytest.raises(RpbError, match="another order"):
        compare(*runs, data=pool[::-1], workdir=tmp_path)


def test_the_rows_of_training_are_no_pool(folder):
    seen = pd.read_csv(folder / "new.csv").drop(columns="kind")[::-1]
    with pytest.raises(RpbError, match="was trained on"):
        compare(folder / "old", folder / "new", data=seen)


def test_a_stream_is_a_model_and_its_batches_are_no_pool(tmp_path):
    settings = {"model": "linear", "epochs": 5, "scaling": "none", "learning_rate": 0.3}
    stated = rpb_jax.streams.update_stored(tmp_path, blobs(), **settings)
    found = compare(tmp_path, Y, data=X).certificate
    assert found.old_bound.bound == stated.tightest
    x, y = blobs()
    with pytest.raises(RpbError, match="has seen the pool"):
        compare(tmp_path, np.append(Y, y[:300]), data=np.concatenate([X, x[:300]]))


def test_a_name_that_is_a_run_and_a_column_is_refused(folder, monkeypatch):
    monkeypatch.chdir(folder)
    pool = table(100, 2).assign(old="ant")
    with pytest.raises(RpbError, match="both a run's directory and a column"):
        compare("old", "new", data=pool)
    assert compare("./old", "new", data=pool).certificate.old == "./old"


def test_a_randomized_run_draws_afresh_for_each_model_but_only_once(tmp_path):
    run = rpb_jax.train(blobs(), **QUICK)
    first = compare(run, run, data=X, workdir=tmp_path)
    assert 0 < len(first.to_label) < 1000
    np.savez(tmp_path / "pool.npz", x=X, y=Y)
    assert not len(compare(run, run, data=tmp_path / "pool.npz").to_label)
    found = compare(run, run, Y, data=X, workdir=tmp_path)
    assert found.certificate.candidates[0].labels == len(first.to_label)
    assert found.lower < 0 < found.upper
    run.save(tmp_path / "run")
    again = rpb_jax.verify(tmp_path, X, old=tmp_path / "run", new=run, labels=Y)
    assert again == found.certificate
