"""Ordinary files that are easily misread: each is read rightly, refused, or warned of."""

import datetime
import os
import zipfile

import jax.numpy as jnp
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rpb_jax
from rpb_jax import RpbError, RpbWarning, data
from rpb_jax.data.readers import sources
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
        ("cp1252", ["Genève", "Rome"]),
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
    [
        ("cp1250", ["Łódź", "Płock"]),
        ("cp1254", ["Muğla", "Eskişehir", "Aydın"]),
        ("cp1251", ["М", "Ж"]),
        ("mac_roman", ["très déçu", "à améliorer"]),
        ("cp850", ["Größe", "Prüfung", "Qualität"]),
    ],
)
def test_a_code_page_that_is_in_doubt_needs_the_flag(save, encoding, labels):
    path = save(labelled(labels).encode(encoding))
    for read in (data.load, data.load_inputs):
        with pytest.raises(RpbError, match="--encoding"):
            read(path)
    assert data.load(path, encoding=encoding).y.tolist() == labels


@pytest.mark.parametrize("tag", ["<meta charset=koi8-r>", "<?xml encoding='cp1251'?>"])
def test_a_cell_cannot_name_the_encoding(save, tag):
    labels = [f"{tag}Größe", "Prüfung", "Qualität"]
    assert data.load(save(labelled(labels).encode("cp1252"))).y.tolist() == labels


@pytest.mark.parametrize("given", [None, "cp1251"])
def test_a_run_remembers_its_code_page_for_files_that_are_not_in_unicode(save, given):
    first = save(labelled(["хорошо", "плохо"] * 9).encode("cp1251"))
    encoder = data.prepare(data.load(first, encoding=given)).encoder
    for encoding in ("cp1251", "utf-8", "utf-16"):
        later = save(labelled(["№5", "я"]).encode(encoding), "later.csv")
        assert data.load(later, **data.options_for(later, encoder)).y.tolist() == ["№5", "я"]


def test_a_file_in_two_encodings_is_refused(save):
    for end in ("9,Düsseldorf", "8,Lübeck\n9,Düsseldorf\n"):
        with pytest.raises(RpbError, match="encoding"):
            data.load(save(labelled(["Köln", "München"]).encode() + end.encode("cp1252")))


def test_an_accent_far_down_decides_and_a_later_file_may_be_in_unicode(save):
    labels = ["tea", "water"] * 100_000 + ["café"]
    assert data.load(save(labelled(labels).encode("cp1252"))).y[-1] == "café"
    first = save(labelled(["thé", "café"] * 9).encode("cp1252"))
    encoder = data.prepare(data.load(first)).encoder
    later = save(labelled(["thé"]), "later.csv")
    assert data.load(later, **data.options_for(later, encoder)).y.tolist() == ["thé"]


def test_quotes_within_a_cell_are_never_moved(save):
    path = save('x,label\n1,"plain"\n2,"a \\"b\\", c"\n3,"d\\\\"\n')
    assert data.load(path, quotes="backslash").y.tolist() == ["plain", 'a "b", c', "d\\"]
    for cell in ('"3\\" nail"', '"Big" apple', '"say "hi" twice"'):
        with pytest.raises(RpbError, match=r"row 4: .* after its closing quote.*--quotes"):
            data.load(save(f'x,label\n1,"two\nlines" \n2,{cell}\n'))


@pytest.mark.parametrize(
    "second", ["# Größe,city,label", "\x1aGRÖSSE , City,label", "\ufeffGro\u0308ße,city,_label"]
)
def test_a_second_header_is_left_out_however_it_is_spelled(save, second):
    path = save(f"Größe,city,label\n1,Oslo,a\n{second}\n2,Rome,b\n\x1a")
    assert data.load(path).y.tolist() == ["a", "b"]


@pytest.mark.parametrize("second", ["label,size,city", "size,town,label", "width,city,label"])
def test_a_second_header_with_other_columns_is_refused(save, second):
    rows = ["size,city,label", "1,Oslo,a", second, "2,Rome,b"]
    for path in (save("\n".join(rows)), workbook([row.split(",") for row in rows])):
        with pytest.raises(RpbError, match="row 3 is a second header"):
            data.load(path)


def test_values_that_are_called_as_their_columns_are_no_header(save):
    path = save("adult,deck,survived\nadult,A,survived\nchild,B,survived\nadult,B,died\n")
    assert len(data.load(path, label_column="survived").y) == 3


def test_a_hash_before_the_first_name_stays_if_the_column_is_named_so(save):
    path = save("# of rooms,label\n" + "1,a\n2,b\n" * 20)
    assert list(data.load(path).x.columns) == ["of rooms"]
    assert data.load(path, label_column="# of rooms").y.tolist()[:2] == [1, 2]
    rooms = data.from_arrays({"# of rooms": np.sin(range(40))}, [0, 1] * 20)
    encoder = data.prepare(rooms).encoder
    assert len(encoder.encode_inputs(sources.read_source_inputs(path, {}, encoder))) == 40


def test_a_name_over_the_limit_is_the_cause_of_the_refusal(save):
    with pytest.raises(RpbError, match="row 1 has a cell of over 131,072"):
        data.load(save("n" * 140_000 + ",label\n1,a\n"))


def test_long_and_negative_durations_of_an_open_document_are_seconds():
    def row(*cells):
        return f"<t:table-row>{''.join(cells)}</t:table-row>".replace("t:", "table:")

    name = '<t:table-cell office:value-type="string" office:string-value="{}"/>'.format
    time = '<t:table-cell office:value-type="time" office:time-value="{}"/>'.format
    stored = {"PT01H30M00S": 5400, "PT49H00M01.5S": 176401.5, "-PT00H10M00S": -600}
    rows = [row(name("wait"), name("label")), *(row(time(each), name("a")) for each in stored)]
    spaces = 'xmlns:office="o" xmlns:table="urn:oasis:names:tc:opendocument:xmlns:table:1.0"'
    with zipfile.ZipFile("t.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        sheet = f'<table:table table:name="s">{"".join(rows)}</table:table>'
        file.writestr("content.xml", f"<office:body {spaces}>{sheet}</office:body>")
    assert data.load("t.ods").x.columns["wait"].numbers.tolist() == list(stored.values())


def test_a_number_too_large_for_a_duration_is_refused():
    def as_duration(book):
        book.active["A2"].number_format = "[h]:mm:ss"

    with pytest.raises(RpbError, match="'Sheet' has a number in a cell for durations"):
        data.load(workbook([["wait", "label"], [4e9, 0]], as_duration))


def test_parquet_with_views_of_strings_and_a_partition_with_an_underscore():
    table = pa.table({"town": pa.array(["Oslo", None], pa.string_view()), "x": [1, 2]})
    for day in (1, 2):
        os.makedirs(f"parts/_day={day}")
        pq.write_table(table, f"parts/_day={day}/0.parquet")
    assert column("parts", "town") == ["Oslo", None] * 2
    assert column("parts", "_day") == ["1", "1", "2", "2"]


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


def test_a_part_that_was_written_twice_is_found_among_others_of_its_size():
    os.mkdir("parts")
    for name, seed in (("a", 0), ("b", 1), ("c", 0)):
        x = np.random.default_rng(seed).normal(size=40)
        pq.write_table(pa.table({"x": x, "label": [0, 1] * 20}), f"parts/{name}.parquet")
    assert len({entry.stat().st_size for entry in os.scandir("parts")}) == 1
    with pytest.raises(RpbError, match=r"a\.parquet and .*c\.parquet are the same"):
        data.prepare(data.load("parts"))
    assert len(data.prepare(data.load("parts", copies="independent")).train) == 120


@pytest.mark.parametrize(
    "names",
    [("train", "val"), ("train-0", "dev-0"), ("training/a", "testing/a"), ("xTrain", "holdout")],
)
def test_parquet_splits_are_not_merged(names):
    with pytest.raises(RpbError, match="both training and test"):
        data.load(parts(*(f"{name}.parquet" for name in names)))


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
    hours = np.arange(40) * 7 % (24 if kind == "time of day" else 60)
    y = [0, 1] * 20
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
    x = np.random.default_rng(0).normal(size=(90, 2))
    y = np.arange(60) % 2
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


@pytest.mark.parametrize("version", [3, 4])
def test_an_earlier_run_reads_its_file_in_the_code_page_that_was_guessed_then(version, monkeypatch):
    folder = ROOT / f"tests/store/format_{version}"
    source = folder / "data/code_page.csv"
    encoder = rpb_jax.load_run(folder / "code_page").encoder
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1253"})
    dataset = data.load(source, **data.options_for(source, encoder, same_data=True))
    assert set(dataset.y) == set(encoder.classes)
