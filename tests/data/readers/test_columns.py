"""Reading a few columns of a table as labels."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rpb_jax import RpbError, data

CLEAN = 'truth,note,guess,sex\n1,"a, b",007,F\n1.0,c,7,\n0,d,1E2,NA\n'
EXPECTED = {"truth": [1, 1, 0], "guess": ["007", "7", "1E2"], "sex": ["F", None, "NA"]}


def read(source):
    columns = data.load_columns(source, list(EXPECTED), with_gaps=["sex"])
    assert len(columns["truth"].values) == 2
    return {name: [values[code] for code in codes] for name, (values, codes) in columns.items()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "Title\n\n" + CLEAN.replace("\n", "\r\n") + "\r\n",
        CLEAN.replace("7,", "7 ,"),
        CLEAN.replace("a, b", "a\nb"),
        CLEAN.replace(",7,", ', "7",'),
        CLEAN.replace("\n0", "\n,,,\n0"),
        CLEAN.replace("\n0", "\nTruth,Note,Guess,Sex\n0"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_few_columns_are_read_with_the_same_care_as_all(save, content):
    assert read(save(content)) == EXPECTED


def test_parquet_and_frames(tmp_path):
    table = pa.table(EXPECTED | {"tags": [[1], [], [2]]})
    pq.write_table(table, tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == read(table) == read(EXPECTED) == EXPECTED


def test_refusals(save, tmp_path):
    with pytest.raises(RpbError, match="row 3, column 'sex': '' is a missing"):
        data.load_columns(save(CLEAN), ["truth", "sex"])
    with pytest.raises(RpbError, match="no column 'label': name one of 'truth', 'note'"):
        data.load_columns(save(CLEAN), ["label"])
    with pytest.raises(RpbError, match="a quote joins"):
        data.load_columns(save('n,note,truth\n1,"a,x\n2,b",y\n'), ["truth"])
    with pytest.raises(RpbError, match="a list of column names"):
        data.load_columns(save(CLEAN), "truth")
    np.save(tmp_path / "x.npy", np.ones(3))
    with pytest.raises(RpbError, match="is no table"):
        data.load_columns(tmp_path / "x.npy", ["truth"])
