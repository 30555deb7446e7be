"""A Delta Lake table gives the rows of its current version, in the order of its parts' paths."""

import datetime
import glob
import json
import os
import pathlib
import shutil
import sys

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rpb_jax import RpbError, data
from rpb_jax.data.readers import table_files

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(path, name):
    values, codes = data.load_columns(path, [name], with_gaps=[name])[name]
    return [values[code] for code in codes]


def append(columns, path="lake", **options):
    deltalake.write_deltalake(path, pa.table(columns), mode="append", **options)


def commit(*actions):
    version = deltalake.DeltaTable("lake").version() + 1
    pathlib.Path(f"lake/_delta_log/{version:020}.json").write_text(
        "\n".join(map(json.dumps, actions))
    )


def first_action(kind):
    lines = pathlib.Path(f"lake/_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def test_rows_and_fingerprint_are_those_of_its_parts_as_plain_parquet():
    noon = datetime.datetime(2024, 5, 1, 12, tzinfo=datetime.UTC)
    for start, n in ((0, 20_000), (20_000, 6), (30_000, 600)):
        x = np.arange(start, start + n)
        columns = {"x": np.sin(x), "label": x % 2, "site": np.array(["a b", "c/d", "e"])[x % 3]}
        append(columns | {"when": [noon] * n}, partition_by=["label", "site", "when"])
    shutil.copytree("lake", "plain", ignore=shutil.ignore_patterns("_delta_log"))
    deltalake.DeltaTable("lake").create_checkpoint()
    lake = data.load("lake")
    plain = data.load("plain")
    assert lake.y.tolist() == plain.y.tolist()
    assert np.array_equal(data.row_hashes(lake), data.row_hashes(plain))


def test_replaced_parts_are_left_out_however_the_table_is_named():
    append({"x": [7.0], "_p": ["a"]}, "outer/lake", partition_by="_p")
    table = pa.table({"x": [1, 0.5, 3], "_p": ["a", "a", "b"]})
    deltalake.write_deltalake("outer/lake", table, mode="overwrite")
    for name in ("outer/lake", "outer", os.path.abspath("outer/lake"), "outer/lake/_p=a/.."):
        assert column(name, "x") == [1, 0.5, 3]
        assert column(name, "_p") == ["a", "a", "b"]
    assert column("outer/lake/_p=a", "x") == [1, 0.5]


def test_texts_are_read_after_an_update_and_a_new_column():
    append({"town": ["Oslo", "Rome"], "n": [1, 2]})
    deltalake.DeltaTable("lake").update(updates={"town": "'Bern'"}, predicate="n = 2")
    append({"town": ["Graz"], "n": [3], 'a "zone"': ["south"]}, schema_mode="merge")
    rows = zip(column("lake", "town"), column("lake", 'a "zone"'), strict=True)
    assert dict(rows) == {"Oslo": None, "Bern": None, "Graz": "south"}


def test_columns_that_swapped_their_names():
    mapping = {"delta.columnMapping.mode": "name"}
    append({"guess": [0, 0], "label": [1, 2], "p": ["a", "a"]}, configuration=mapping)
    about = first_action("metaData")
    schema = json.loads(about["schemaString"])
    schema["fields"][0]["name"] = "label"
    schema["fields"][1]["name"] = "guess"
    commit({"metaData": about | {"schemaString": json.dumps(schema)}})
    assert data.load("lake").y.tolist() == [0, 0]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_part_elsewhere_comes_last_with_the_partition_that_the_log_gives_it(scheme):
    append({"x": [1], "p": ["here"]}, partition_by="p")
    pq.write_table(pa.table({"x": [2, 3]}), "a.parquet")
    part = {"path": scheme + os.path.abspath("a.parquet"), "size": os.path.getsize("a.parquet")}
    part |= {"partitionValues": {"p": "there"}, "modificationTime": 0, "dataChange": True}
    commit({"add": part})
    assert column("lake", "x") == [1, 2, 3]
    assert column("lake", "p") == ["here", "there", "there"]


def test_rows_that_a_deletion_vector_marks_are_left_out():
    append({"x": [1, 2, 3], "p": ["a b"] * 3}, partition_by="p")
    part = first_action("add")
    append({"x": [4], "p": ["c"]})
    features = {f"{who}Features": ["deletionVectors"] for who in ("reader", "writer")}
    first_row = "^Bg9^0rr910000000000iXQKl0rr91000005c8Xg00000"
    vector = {"storageType": "i", "pathOrInlineDv": first_row, "sizeInBytes": 34, "cardinality": 1}
    commit(
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features},
        {"remove": {"path": part["path"], "dataChange": True}},
        {"add": part | {"deletionVector": vector}},
    )
    for _ in range(20):  # A plain query gives another order in one of four tries.
        assert column("lake", "x") == [2, 3, 4]
    assert column("lake", "p") == ["a b", "a b", "c"]
    with pytest.raises(RpbError, match="can only be read whole"):
        column("lake/p=c", "x")


def test_a_lost_part_an_empty_table_and_a_missing_library_are_named(monkeypatch):
    for x in (1, 2):
        append({"x": [x]})
    os.remove(glob.glob("lake/*.parquet")[0])
    with pytest.raises(RpbError, match=r"Delta Lake log .* cannot be followed"):
        column("lake", "x")
    deltalake.DeltaTable("lake").delete()
    with pytest.raises(RpbError, match="has no rows"):
        column("lake", "x")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(RpbError, match="the extra `delta`"):
        column("lake", "x")


@pytest.mark.parametrize("name", ["lake", "parts", "t.parquet", "t.csv"])
def test_a_scan_shows_each_row_in_its_place(name):
    x = np.arange(180_000 if name == "t.csv" else 30_000)
    table = pa.table({"x": x, "p": (x % 3).astype(str)})
    append(table, partition_by="p")
    pq.write_to_dataset(table, "parts", partition_cols=["p"])
    pq.write_table(table, "t.parquet")
    pathlib.Path("t.csv").write_text("x,p\n\nx,p\n" + "".join(f"{i:020},{i % 3}\n" for i in x))
    blocks = {}
    table_files.scan_table_file(pathlib.Path(name), data.ReadOptions(), blocks.__setitem__)
    whole = table_files.read_table_file(pathlib.Path(name), [data.ReadOptions()]).arrow
    assert sum(map(len, blocks.values())) == len(x)
    for first_row, block in blocks.items():
        assert block == whole.slice(first_row, len(block)).cast(block.schema)
