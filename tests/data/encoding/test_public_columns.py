"""--public_columns lifts the rule on rare values for the columns that it names, and no others."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, data
from rpb_jax.estimator import CertifiedClassifier
from tests.helpers import contents, rpb

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
N = 1500
RESERVED = 1000
QUICK = {"method": "holdout", "preset": "fast", "epochs": 1}


def pets(seed=0):
    """Breeds and keepers are about equally rare. A breed tells something of the label."""
    rng = np.random.default_rng(seed)
    breeds = rng.integers(300, size=N)
    return pd.DataFrame(
        {
            "Breed": [f"breed {each}" for each in breeds],
            "keeper": [f"person {each}" for each in rng.integers(300, size=N)],
            "weight": rng.normal(size=N),
            "label": (breeds + (rng.uniform(size=N) < 0.25)) % 2,
        }
    )


def prepare_sample(rows, **options):
    dataset = data.from_arrays(rows, None, label_column="label", **options)
    return data.prepare(dataset, n_reserved=RESERVED, label_statistics=True)


def list_stored_categories(encoder):
    columns = encoder.to_json()["inputs"]["columns"]
    return {column["name"]: set(column.get("categories", ())) for column in columns}


def test_rare_values_are_stored_of_public_columns_and_reserved_rows_alone(shuffle):
    rows = pets()
    reserved = rows.iloc[shuffle(N)[:RESERVED]]
    stored = list_stored_categories(prepare_sample(rows, public_columns="breed").encoder)
    assert stored["breed"] == set(reserved.Breed) != set(rows.Breed)
    counts = reserved.keeper.value_counts()
    assert stored["keeper"] == set(counts.index[counts >= 5])


@pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")
def test_new_values_of_a_public_column_are_expected_as_often_as_they_come():
    dataset = data.from_arrays(pets(), None, label_column="label", public_columns="breed")
    data.prepare(dataset, n_reserved=100)


def test_rare_codes_get_a_statistic_only_in_a_public_column():
    rows = pets().drop(columns="keeper")
    rows["Breed"] = rows.Breed.str.removeprefix("breed ").astype(int)

    def n_codes(**options):
        statistics = (
            prepare_sample(rows, **options).encoder.to_json()["inputs"].get("statistics", [])
        )
        return sum(len(each["codes"][0]) for each in statistics)

    assert n_codes() < 100 and n_codes(public_columns="breed") > 270


def test_a_pair_of_public_columns_keeps_the_rule():
    rng = np.random.default_rng(0)
    first, second = rng.integers(12, size=(2, N))
    rows = pd.DataFrame({"a": first.astype(str), "b": second.astype(str), "c": rng.normal(size=N)})
    rows["label"] = (first + second + (rng.uniform(size=N) < 0.25)) % 2
    plain = prepare_sample(rows).encoder
    assert plain.has_statistics and prepare_sample(rows, public_columns="a,b").encoder == plain


@pytest.mark.parametrize(
    ("name", "cause"), [("colour", "no column 'colour'"), ("label", "'label', which is no input")]
)
def test_a_public_column_must_be_an_input(name, cause):
    with pytest.raises(RpbError, match=cause):
        prepare_sample(pets(), public_columns=name)


def test_hidden_values_are_counted_but_not_those_of_identifiers(shuffle):
    rows = pets().rename(columns={"keeper": "keeper_id"})
    rows["email"] = [f"{row}@example.org" for row in range(N)]
    counts = rows.Breed.iloc[shuffle(N)[:RESERVED]].value_counts()
    encoder = prepare_sample(rows).encoder
    assert encoder.hidden_values == {"Breed": (counts < 5).sum()}
    assert not prepare_sample(rows, public_columns="breed").encoder.hidden_values
    assert not data.Encoder.from_json(encoder.to_json()).hidden_values


def test_a_run_keeps_its_public_columns_and_its_export_and_report_name_them(tmp_path):
    pets().to_csv(tmp_path / "pets.csv", index=False)
    source = tmp_path / "pets.csv"
    workdir = tmp_path / "run"
    run = rpb_jax.train(source, "linear", workdir=workdir, public_columns="Breed", **QUICK)
    assert rpb_jax.train(source, workdir=workdir).certificate == run.certificate
    with pytest.raises(RpbError, match="public_columns"):
        rpb_jax.train(source, workdir=workdir, public_columns="Breed,keeper")
    exported = rpb_jax.export(workdir, workdir / "model.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(exported.path).metadata_props}
    assert list(exported.public_columns) == json.loads(metadata["public_columns"]) == ["Breed"]
    assert b"breed 1" in exported.path.read_bytes()
    page = rpb_jax.report(workdir).read_text("utf-8")
    assert "stored however rare: &#39;Breed&#39;" in page
    assert b"person " not in b"".join(contents(workdir).values())


def test_the_account_names_the_flag_before_training(tmp_path, capsys):
    pets().drop(columns="keeper").to_csv(tmp_path / "pets.csv", index=False)
    flags = [f"--dataset={tmp_path / 'pets.csv'}", "--model=linear", "--method=holdout"]
    flags += ["--preset=fast", "--epochs=1"]
    assert rpb("train", f"--workdir={tmp_path / 'plain'}", *flags) == 0
    before_training = capsys.readouterr().err.partition("training stage")[0]
    assert "values of 'Breed'" in before_training and "--public_columns=Breed " in before_training


@pytest.mark.slow
def test_a_stream_and_a_sweep_take_public_columns(tmp_path):
    first, later = (pets(seed).drop(columns="keeper") for seed in (0, 1))
    options = {"label_column": "label", "public_columns": "Breed", "model": "linear", "epochs": 1}
    rpb_jax.streams.update_stored(tmp_path / "stream", (first, None), **options)
    rpb_jax.streams.update_stored(tmp_path / "stream", (later, None), label_column="label")
    rpb_jax.sweep((first, None), workdir=tmp_path / "sweep", vary={"stages": [2]}, **options)
    for kind in ("stream", "sweep"):
        (stored,) = (tmp_path / kind).rglob("preprocessing.json")
        encoder = data.Encoder.from_json(json.loads(stored.read_text("utf-8")))
        assert len(list_stored_categories(encoder)["breed"]) > 50


def test_the_estimator_takes_public_columns():
    rows = pets()
    settings = {"public_columns": ["Breed"], "method": "holdout", "epochs": 1}
    fitted = CertifiedClassifier("linear", preset="fast", settings=settings)
    fitted.fit(rows.drop(columns="label"), rows.label)
    stored = list_stored_categories(fitted.run_.encoder)
    assert len(stored["breed"]) > 50 and not stored["keeper"]
