"""Ordinary files that are easily misread: each is read rightly, refused, or warned of."""

import datetime
import glob
import json
import os
import sys
import zipfile

import deltalake
import jax.numpy as jnp
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rpb_jax import RpbError, RpbWarning, data
from tests.helpers import ROOT, read_json

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(path, name):
    values, codes = data.load_columns(path, [name], with_gaps=[name])[name]
    return [values[code] for code in codes]


def labelled(labels):
    return "x,label\n" + "".join(f"{i % 7},{label}\n" for i, label in enumerate(labels))


def workbook(rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save("t.xlsx")
    return "t.xlsx"


def pictures(*folders, count=3):
    for folder in folders:
        os.makedirs(folder)
        rng = np.random.default_rng(list(os.fsencode(folder)))
        for i in range(count):
            Image.fromarray(rng.integers(0, 256, (4, 4), np.uint8)).save(f"{folder}/{i}.png")


def parts(*names):
    for index, name in enumerate(names):
        os.makedirs(os.path.dirname(f"parts/{name}"), exist_ok=True)
        pq.write_table(pa.table({"x": [index, 0.5], "label": [0, 1]}), f"parts/{name}")
    return "parts"


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1252", ["très déçu", "à améliorer", "Côte d’Azur"]),
        ("cp1252", ["São Paulo", "Größe", "España"]),
        ("cp1252", ["£5", "20°C", "m²", *(f"{i} €" for i in range(99))]),
        *(
            (wide, ["да", "北京"])
            for wide in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
    ],
)
def test_unicode_and_western_files_just_work(save, encoding, labels):
    assert data.load(save(labelled(labels * 30).encode(encoding))).y.tolist() == labels * 30


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ["да", "нет"]),
        ("gb18030", ["北京", "上海"]),
        ("cp932", ["東京", "とても良い商品です", "悪い"]),
    ],
)
def test_other_code_pages_are_read_if_the_guess_is_sure(save, encoding, labels):
    assert data.load(save(labelled(labels).encode(encoding))).y.tolist() == labels


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("cp1250", ["Łódź", "Płock"]), ("cp1254", ["Muğla", "Kars"]), ("cp1251", ["М", "Ж"])],
)
def test_a_code_page_that_is_in_doubt_needs_the_flag(save, encoding, labels):
    path = save(labelled(labels).encode(encoding))
    for read in (data.load, data.load_inputs):
        with pytest.raises(RpbError, match="--encoding"):
            read(path)
    assert data.load(path, encoding=encoding).y.tolist() == labels


def test_a_file_in_two_encodings_is_refused(save):
    with pytest.raises(RpbError, match="encoding"):
        data.load(save(labelled(["Köln", "München"]).encode() + "\n9,Düsseldorf".encode("cp1252")))


def test_an_accent_far_down_decides_and_a_later_file_is_judged_afresh(save):
    labels = ["tea", "water"] * 100_000 + ["café"]
    assert data.load(save(labelled(labels).encode("cp1252"))).y[-1] == "café"
    first = save(labelled(["thé", "café"] * 9).encode("cp1252"))
    encoder = data.prepare(data.load(first)).encoder
    later = save(labelled(["thé"]), "later.csv")
    assert data.load(later, **data.options_for(later, encoder)).y.tolist() == ["thé"]


@pytest.mark.parametrize("row", ["#12,Oslo, Norway", "#N/A", "#tag", "# 12"])
def test_a_short_or_long_row_that_starts_with_a_hash_is_refused(save, row):
    for text in (f"#11,Rome\n{row}\n#13,Bern", f"11,Rome\n{row}\n#13,Bern"):
        with pytest.raises(RpbError, match=r"row 3 has . cells where the header has 2"):
            data.load_inputs(save(f"ticket,city\n{text}\n"))


def test_a_comment_is_left_out_and_one_that_may_be_data_gets_a_warning(save):
    assert len(data.load_inputs(save("a,b,c\n1,2,3\n# the end\n"))) == 1
    with pytest.warns(RpbWarning, match="row 3 starts with #"):
        assert len(data.load_inputs(save("a,b,c\n1,2,3\n# 4,5\n"))) == 1


def test_a_row_of_errors_is_a_row():
    path = workbook([["x", "label"], [1, "a"], ["#N/A", "#DIV/0!"], ["#REF!", "b"]])
    for read in (data.load, lambda path: data.load_columns(path, ["label"])):
        with pytest.raises(RpbError, match=r"row 3, column 'label'.*missing"):
            read(path)
    assert len(data.load_inputs(path)) == 3 and column(path, "x") == [1, None, None]


def test_merged_cells_have_the_value_that_the_sheet_shows():
    rows = [[None, "Title"], [None, "city", "zone", "label"], [None, "Oslo", "n", 0]]
    rows += [[None, None, "n", 1], [None, "Rome", None, 1]]
    path = workbook(rows, lambda b: [b.active.merge_cells(r) for r in ("B1:D1", "B3:B4")])
    assert column(path, "city") == ["Oslo", "Oslo", "Rome"]
    with pytest.warns(RpbWarning, match="merged with 'B5'"):
        data.load(workbook(rows, lambda book: book.active.merge_cells("B5:C5")))


def test_formulas_without_results_are_refused_unless_they_are_ignored():
    path = workbook([["x", "double", "label"], *([i, f"=A{i}*2", i % 2] for i in range(2, 6))])
    with pytest.raises(RpbError, match="'double' holds formulas without saved results: open"):
        data.load(path)
    assert len(data.load(path, ignore_columns="double").y) == 4
    # XlsxWriter saves a result of 0 for each.
    with zipfile.ZipFile(path) as book, zipfile.ZipFile("zeros.xlsx", "w") as zeros:
        for name in book.namelist():
            content = book.read(name).replace(b"<v />", b"<v>0</v>").replace(b"<v/>", b"<v>0</v>")
            zeros.writestr(name, content.replace(b"<v></v>", b"<v>0</v>"))
    with pytest.raises(RpbError, match="without saved results"):
        data.load("zeros.xlsx")


def test_a_second_sheet_with_the_table_is_named():
    def add(book):
        book.create_sheet("Notes").append(["about", "it"])
        book.copy_worksheet(book.active).title = "All"

    path = workbook([["x", "label"], [1, 0], [2, 1]], add)
    with pytest.raises(RpbError, match=r"sheets 'Sheet', 'All': .*--sheet"):
        data.load(path)
    data.load(path, sheet="all")


@pytest.mark.parametrize(("name", "cause"), [("Total", "is called 'Total'"), ("", "holds the sum")])
def test_a_row_of_totals_is_named(save, name, cause):
    rows = [f"{'ab'[i % 3 > 0]},{i * 7 % 40},{i % 2}" for i in range(40)]
    path = save("\n".join(["shop,sales,label", *rows, f"{name},780,20"]))
    with pytest.raises(RpbError, match=f"row 42 {cause}"):
        data.prepare(data.load(path))


def test_parquet_parts_are_known_by_their_content():
    folder = parts("a.parquet", "b.parq", "c.parquet.gzip", "000000_0", "_temporary/0/e.parquet")
    open("parts/_SUCCESS", "w").close()
    assert len(data.load(folder).y) == 8
    with pytest.raises(RpbError, match=r"'_d\.parquet' beside"):
        data.load(parts("_d.parquet"))


@pytest.mark.parametrize(
    "names",
    [("train", "val"), ("train-0", "dev-0"), ("training/a", "testing/a"), ("xTrain", "holdout")],
)
def test_parquet_splits_are_not_merged(names):
    with pytest.raises(RpbError, match="both training and test"):
        data.load(parts(*(f"{name}.parquet" for name in names)))


def test_a_delta_lake_log_is_followed_or_refused(monkeypatch):
    def write(x, **options):
        table = pa.table({"x": x, "p": ["a b"] * len(x)})
        deltalake.write_deltalake("lake", table, partition_by="p", **options)

    write([7.0])
    write([1, 0.5], mode="overwrite")
    (partition,) = glob.glob("lake/p=*")
    assert column("lake", "x") == column(partition, "x") == [1, 0.5]
    assert column("lake", "p") == ["a b"] * 2
    # A checkpoint stands for the first versions.
    log = deltalake.DeltaTable("lake")
    log.create_checkpoint()
    os.remove(f"lake/_delta_log/{0:020}.json")
    assert column("lake", "x") == [1, 0.5]
    with monkeypatch.context() as patch, pytest.raises(RpbError, match="the extra `delta`"):
        patch.setitem(sys.modules, "deltalake", None)
        column("lake", "x")

    (path,) = log.get_add_actions().column("path").to_pylist()
    features = {f"{who}Features": ["deletionVectors"] for who in ("reader", "writer")}
    vector = {"storageType": "i", "pathOrInlineDv": "^Bg9^0rr910000000000iXQKl0rr91000005c8Xg00000"}
    part = {"path": path, "partitionValues": {"p": "a b"}, "size": 1, "modificationTime": 0}
    part |= {"dataChange": True, "stats": '{"numRecords": 2}'}
    actions = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features},
        {"remove": {"path": path, "dataChange": True}},
        {"add": part | {"deletionVector": vector | {"sizeInBytes": 34, "cardinality": 1}}},
    ]
    with open(f"lake/_delta_log/{2:020}.json", "w") as file:
        file.write("\n".join(map(json.dumps, actions)))
    with pytest.raises(RpbError, match=r"Delta Lake log .* deletes single rows"):
        column("lake", "x")


def test_a_delta_table_that_has_lost_a_part_is_refused():
    for x in (1, 2):
        deltalake.write_deltalake("lake", pa.table({"x": [x]}), mode="append")
    os.remove(glob.glob("lake/*.parquet")[0])
    with pytest.raises(RpbError, match=r"Delta Lake log .* cannot be followed"):
        column("lake", "x")


def test_the_same_instants_are_one_table_with_one_fingerprint():
    utc = pd.date_range("2024-01-01", periods=20, freq="7h", tz="UTC")
    os.mkdir("parts")
    zoned = {"parts/a": utc, "parts/b": utc.tz_convert("Asia/Tokyo"), "c": utc.as_unit("ns")}
    for name, times in zoned.items():
        frame = pd.DataFrame({"t": times, "label": [0, 1] * 10})
        frame.to_parquet(f"{name}.parquet")
        frame.to_csv(f"{name[-1]}.csv", index=False)
    paths = [f"{name}.parquet" for name in zoned] + ["a.csv", "b.csv"]
    assert len({data.prepare(data.load(path)).fingerprint for path in paths}) == 1
    assert len(set(column("parts", "t"))) == 20


def test_int96_times_do_not_wrap_around():
    ends = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1), None]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"end": ends}), "t.parquet", **options)
    assert [end and end[:10] for end in column("t.parquet", "end")] == [
        "9999-12-31",
        "1500-01-01",
        None,
    ]


@pytest.mark.parametrize("kind", ["duration", "time of day"])
def test_durations_and_times_of_day_are_seconds_in_every_source(kind, encoded):
    hours, y = np.arange(40) * 7 % (24 if kind == "time of day" else 60), [0, 1] * 20
    spans = hours.astype("m8[h]")
    cells = spans.tolist() if kind == "duration" else [datetime.time(hour) for hour in hours]
    pd.DataFrame({"a": cells, "label": y}).to_csv("t.csv", index=False)
    datasets = [data.from_arrays({"a": each}, y) for each in (3600 * hours, cells, spans)]
    datasets += map(data.load, ["t.csv", workbook([["a", "label"], *zip(cells, y, strict=True)])])
    assert len({data.prepare(dataset).fingerprint for dataset in datasets}) == 1


def test_times_of_day_as_people_type_them():
    encode = data.prepare(
        data.from_arrays({"a": np.arange(40) * 7 % 24 * 3600}, [0, 1] * 20)
    ).encoder.encode_inputs
    typed = ["9:30", "12:05 am", "9:30 PM", "-1 days +23:00:00"]
    np.testing.assert_array_equal(encode({"a": typed}), encode({"a": [34200, 300, 77400, -3600]}))


def test_true_beside_one_is_refused(save):
    with pytest.raises(RpbError, match="'0', 'False' differ only"):
        data.prepare(data.load(save(labelled(["True", "False", 1, 0]))))


def test_minus_one_marks_unlabelled_examples_unless_it_is_one_of_two_or_declared():
    x, y = np.random.default_rng(0).normal(size=(90, 2)), np.arange(60) % 2
    for y_test in (np.full(30, -1), np.arange(30) % 3 - 1):
        with pytest.warns(RpbWarning, match="test set is left out"):
            assert data.prepare(data.from_arrays(x[:60], y, x[60:], y_test)).test is None
    three = data.from_arrays(x, np.arange(90) % 3 - 1)
    with pytest.raises(RpbError, match="label -1 often marks unlabelled"):
        data.prepare(three)
    data.prepare(three, classes=[-1, 0, 1])
    assert len(data.prepare(data.from_arrays(x[:60], 2 * y - 1, x[60:], [-1] * 30)).test) == 30


def test_arrays_without_axes_are_their_numbers():
    y = list(jnp.array([0, 1]))
    assert data.from_arrays([1.0, 2.0], y).y.tolist() == [0, 1]
    assert data.from_arrays({"x": y, "y": y}, None, label_column="y").y.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/pets/Train", "archive/pets/valid"),
    ],
)
def test_folders_of_splits_are_not_the_classes(train, test):
    pictures(*(f"data/{split}/{name}" for split in (train, test) for name in ("cat", "dog")))
    dataset = data.load("data")
    assert dataset.y.tolist() == dataset.y_test.tolist() == ["cat"] * 3 + ["dog"] * 3


def test_other_folders_that_hold_the_same_subfolders_are_refused_or_named():
    pictures(*(f"{top}/{name}" for top in ("a/val", "a/test", "b/1", "b/2") for name in "xy"))
    with pytest.raises(RpbError, match="splits 'test', 'val'"):
        data.load("a")
    with pytest.raises(RpbError, match=r"folders 1, 2 have .* 'x', 'y'.*--classes"):
        data.prepare(data.load("b", image_size=4))


def test_a_test_folder_without_classes_is_left_out():
    pictures("pets/train/cat", "pets/train/dog", "pets/test/images")
    with pytest.warns(RpbWarning, match=r"test set is left out.*none of its labels"):
        assert data.prepare(data.load("pets", image_size=4)).test is None


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("u2", 0, 255), ("u2", 0, 4095), ("f4", 300, 3000), ("f4", -1000, 0), ("f4", 0, 1.01)],
)
def test_deep_pictures_that_lose_their_contrast_get_a_warning(dtype, low, high):
    Image.fromarray(np.linspace(low, high, 64).astype(dtype).reshape(8, 8)).save("a.tif")
    with pytest.warns(RpbWarning, match="16 or 32 bits"):
        data.load_inputs("a.tif").open(0)
    full = np.linspace(0, 65535 if dtype == "u2" else 1, 64)
    Image.fromarray(full.astype(dtype).reshape(8, 8)).save("a.tif")
    assert data.load_inputs("a.tif").open(0).getextrema()[0] == (0, 255)


@pytest.mark.parametrize("word", ["किताब", "புலி"])
def test_combining_marks_stay_in_their_word_in_new_runs(word):
    texts = data.from_arrays([f"text {i}" for i in range(10)], [0, 1] * 5)
    of_format_2 = read_json(ROOT / "tests/store/format_2/text/preprocessing.json")
    for version in (2, 3):
        stored = data.prepare(texts).encoder.to_json()
        if version == 2:
            stored["feature_map"] = of_format_2["feature_map"] | {"text_columns": ["text"]}
        whole, apart = data.Encoder.from_json(stored).encode_inputs([word, " ".join(word)])
        assert np.array_equal(whole, apart) == (version == 2)
