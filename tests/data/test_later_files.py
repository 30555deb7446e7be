"""Reading a file for an existing run, and writing its predictions."""

import csv
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rpb_jax import RpbError, data
from tests.helpers import QUICK_FLAGS, rpb

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*rows of empty cells")

GERMAN = "Prices\nid\tprice\tlabel\n" + "".join(f"r{i}\t{i + 1}.311\t{i % 2}\n" for i in range(30))
OPTIONS = {"decimal": ",", "delimiter": "tab", "header_row": "2", "ignore_columns": "id"}


def encoder_of(path, **options):
    return data.Encoder.from_json(data.prepare(data.load(path, **options)).encoder.to_json())


def read_for(encoder, path, **given):
    return encoder.encode_inputs(data.load_inputs(path, **data.options_for(path, encoder, given)))


@pytest.mark.parametrize(
    "content", ["New\nprice\tid\n7.311\tr\n", "price;x\n7.311;1.5\n", "price\n7.311,0\n"]
)
def test_a_later_file_is_read_as_the_first(save, content):
    encoder = encoder_of(save(GERMAN), **OPTIONS)
    assert encoder.read_options == OPTIONS | {"label_column": "label"}
    assert read_for(encoder, save(content)) == encoder.encode_inputs({"price": [7311]})


def test_the_decimal_mark_needs_no_merging_and_can_be_overridden(save):
    encoder = encoder_of(save(GERMAN), **OPTIONS)
    path = save("price\n7.311\n", "new.tsv")
    assert encoder.encode_inputs(data.load_inputs(path)) == encoder.encode_inputs({"price": [7311]})
    assert read_for(encoder, path, decimal=".") == encoder.encode_inputs({"price": [7.311]})


def test_only_options_that_fit_are_applied(save, tmp_path):
    path = save(GERMAN)
    test = save("Test\nid\tprice\tlabel\nr\t5\t1\n", "test.tsv")
    encoder = encoder_of(path, **OPTIONS, test_file=test)
    assert data.options_for(path, encoder, same_data=True) == encoder.read_options
    assert "test_file" not in data.options_for(path, encoder)
    batch = tmp_path / "batch.parquet"
    pq.write_table(pa.table({"price": [1.5], "label": [0]}), batch)
    assert data.load(batch, **data.options_for(batch, encoder)).y.tolist() == [0]
    assert data.options_for("mnist_sample", encoder) == {}


def test_columns_without_names_must_keep_their_places(save):
    rows = "".join(f"{i % 2},{i},r{i}\n" for i in range(30))
    encoder = encoder_of(save(rows), header_row=0, label_column=1, ignore_columns=3)
    assert read_for(encoder, save(",7,r\n")) == encoder.encode_inputs({"2": [7]})
    with pytest.raises(RpbError, match="keep every column in its place"):
        read_for(encoder, save("7,8\n"))


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ('a\n1\n""\n2\n', [1, None, 2]),
        ("a\n1\n\n2\n\n", [1, None, 2]),
        ("a,b\n1,2\n,\n\n3,4\n,\n", [1, None, 3, None]),
        ('a,note,note,tags\n1.5,"1,5",,inf\n', [1.5]),
    ],
)
def test_each_row_is_kept_and_unused_columns_do_not_matter(save, content, numbers):
    encoder = data.prepare(data.from_arrays({"a": np.arange(40)}, np.arange(40) % 2)).encoder
    expected = encoder.encode_inputs({"a": numbers})
    np.testing.assert_array_equal(read_for(encoder, save(content)), expected, strict=True)


def test_predictions_are_text_and_never_formulas(tmp_path):
    labels = np.array(["=1+1", "a;=b", 'é"', "-x", " =1", "-1"], object)
    data.write_predictions(tmp_path / "p.npy", labels)
    assert np.load(tmp_path / "p.npy", allow_pickle=False).tolist() == labels.tolist()
    data.write_predictions(tmp_path / "p.csv", labels)
    lines = (tmp_path / "p.csv").read_text("utf-8").splitlines()
    assert lines == ["prediction", '"\'=1+1"', '"a;=b"', '"é"""', '"\'-x"', '"\' =1"', '"-1"']
    data.write_predictions(tmp_path / "p.csv", np.array([-1, 2]))
    assert (tmp_path / "p.csv").read_text() == "prediction\n-1\n2\n"
    with pytest.raises(RpbError, match=r"\.npy or \.csv"):
        data.write_predictions(tmp_path / "p.xlsx", labels)


def test_outputs_are_numbered_or_named_by_class(tmp_path):
    path = tmp_path / "p.csv"
    outputs = np.float32([[0.1, -2]])
    data.write_predictions(path, outputs)
    assert path.read_text() == "prediction_0,prediction_1\n0.1,-2.0\n"
    data.write_predictions(path, outputs, ids={"=id": ["=A1"]}, classes=["no", "a,b"])
    assert list(csv.reader(path.read_text().splitlines())) == [
        ["'=id", "prediction_no", "prediction_a,b"],
        ["'=A1", "0.1", "-2.0"],
    ]


def test_only_predictions_may_be_replaced(save, tmp_path, capsys):
    table = save("id,a,label\n" + "".join(f"r{i},{i},{i % 2}\n" for i in range(40)), "rows.csv")
    where = f"--workdir={tmp_path / 'run'}", f"--dataset={table}"
    assert rpb("train", *where, "--ignore_columns=id", *QUICK_FLAGS, "--scaling=auto") == 0

    def predict(path, *flags):
        return rpb("predict", *where, f"--output={path}", *flags)

    for name in ("p.csv", "p.npy"):
        data.write_predictions(tmp_path / name, [1, 2])
        assert predict(tmp_path / name) == 0
    data.write_predictions(tmp_path / "p.csv", [1], ids={"id": ["a"]})
    assert predict(tmp_path / "p.csv", "--id_column=id") == 0
    np.save(tmp_path / "labels.npy", [1, 2])
    for path in (tmp_path / "labels.npy", save(GERMAN), save("truth,prediction\n1,1\n", "b.csv")):
        before = path.read_bytes()
        assert predict(path) == 1 and "--overwrite" in capsys.readouterr().err
        assert path.read_bytes() == before


def test_failed_write_keeps_the_old_predictions(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "p.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(RpbError, match="No space left"):
        data.write_predictions(tmp_path / "p.csv", np.arange(3))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
