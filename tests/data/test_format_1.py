"""A run on a table, made by the release that wrote format 1. Its files are never regenerated.

The table has all that is now read differently: a named index, the labels 1E2 and 100, the codes
007 and 7, the category NA, and dates.
"""

import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import data
from tests.helpers import rpb

pytestmark = pytest.mark.filterwarnings("ignore:.*is the index of the saved frame")

FOLDER = pathlib.Path(__file__).parent / "format_1"


def read_json(name):
    return json.loads((FOLDER / name).read_text())


@pytest.fixture
def table(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.read_csv(FOLDER / "table.csv", dtype=str, keep_default_na=False)
    frame.set_index("visit").to_parquet(tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


@pytest.fixture
def workdir(tmp_path):
    return shutil.copytree(FOLDER / "run", tmp_path / "run")


def test_the_released_fingerprint_and_classes_are_found_again(table):
    run = rpb_jax.load_run(FOLDER / "run")
    new = data.prepare(data.load(table))
    again = run.measure(table)
    assert again.fingerprints == read_json("run/run.json")["fingerprints"] != new.fingerprints
    assert set(again.assumptions) <= set(read_json("run/certificate.json")["assumptions"])
    assert run.encoder.classes == (0.5, 20, 100) and "visit" in run.encoder.columns
    assert len(new.encoder.classes) == 4 and "visit" not in new.encoder.columns


def test_it_measures_again_and_predicts_as_it_did(table, workdir):
    rpb_jax.verify(workdir, table)
    run = rpb_jax.load_run(workdir)
    expected = read_json("expected.json")
    for inputs in (data.load_inputs(table), data.load_inputs(FOLDER / "table.csv")):
        np.testing.assert_array_equal(run.encoder.encode_inputs(inputs)[:8], expected["inputs"])
        assert run.predict(jax.random.key(0), inputs).tolist() == expected["predictions"]


@pytest.mark.slow
def test_it_resumes(table, workdir):
    for name in ("certificate.json", "evidence.json"):
        (workdir / name).unlink()
    settings = {"method": "uninformed", "epochs": 30, "min_steps": 30, "learning_rate": 0.05}
    run = rpb_jax.train(table, model="linear", workdir=workdir, **settings)
    released = read_json("run/certificate.json")["tightest"]
    assert run.certificate.tightest == pytest.approx(released, abs=1e-3)


def test_the_command_predicts_each_row_beside_its_id(workdir, save, tmp_path, capsys):
    new = save("Ref,visit,size,code,region,day\n007,1,0.1,x,EU,\n,,,,,\n1E2,2,3,7,AS,\n")
    output = save("my,own\n1,2\n", "out.csv")
    flags = [f"--workdir={workdir}", f"--dataset={new}", f"--output={output}", "--id_column=ref"]
    assert rpb("predict", *flags) == 1
    assert "--overwrite" in capsys.readouterr().err and output.read_text() == "my,own\n1,2\n"
    assert rpb("predict", *flags, "--overwrite") == 0
    ids = [line.split(",")[0] for line in output.read_text().splitlines()]
    assert ids == ["ref", '"007"', '""', '"1E2"']
    assert rpb("predict", *flags, "--outputs", "--class_names") == 0
    assert output.read_text().startswith('"ref","prediction_0.5","prediction_20.0",')
