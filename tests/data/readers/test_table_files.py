"""Table files in every format, clean and as people save them."""

import bz2
import gzip
import json
import lzma
import re
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rpb_jax import RpbError, RpbWarning, data

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = {
    "net price": [1000.25 + 37.5 * i for i in range(40)],
    "age": [None if i % 3 == 0 else 20 + i for i in range(40)],
    "city": ["Zürich", "São Paulo", "New York", "Oslo"] * 10,
    "kind": ["café", "tea"] * 20,
}
ROWS = [list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]
CLEAN = "".join(",".join("" if c is None else str(c) for c in row) + "\n" for row in ROWS)
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")

SAVES = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": SEMICOLONS,
    "semicolons and points": CLEAN.replace(",", ";"),
    "thousands points": re.sub(r"(?m)^(\d)", r"\1.", SEMICOLONS),
    "money": re.sub(r"(?m)^(\d)([\d.]+)", r'"$\1,\2"', CLEAN),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n \n"),
    "title": "Sales, by city\n\n" + CLEAN,
    "padded title": "Report;;;\nAs of;2024;;\n" + SEMICOLONS,
    "excel hint": "sep=;\n" + SEMICOLONS,
    "stray spaces": CLEAN.replace(",", "\u00a0 , "),
    "header case": "NET_PRICE,Age,CITY,Kind\n" + BODY,
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "gap markers": CLEAN.replace(",,", ",N/A,"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "repeated header": CLEAN.replace("\n1750.25", f"\n{HEADER}\n1750.25"),
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "gzipped": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def assert_as_clean(encoded):
    inputs = {name: values for name, values in COLUMNS.items() if name != "kind"}
    clean = data.from_arrays(inputs, COLUMNS["kind"])
    expected = data.prepare(clean)

    def check(path, **options):
        dataset = data.load(path, label_column="kind", **options)
        sample = data.prepare(dataset)
        assert (sample.fingerprint, sample.encoder) == (expected.fingerprint, expected.encoder)
        np.testing.assert_equal(encoded(sample), encoded(expected))
        np.testing.assert_array_equal(data.row_hashes(dataset), data.row_hashes(clean))
        np.testing.assert_array_equal(
            sample.encoder.encode_inputs(data.load_inputs(path)),
            sample.encoder.encode_inputs(inputs),
        )

    return check


@pytest.mark.parametrize("way", SAVES)
def test_messy_save_equals_the_clean_table(save, assert_as_clean, way):
    assert_as_clean(save(SAVES[way]))


def test_parquet_equals_the_clean_table(tmp_path, assert_as_clean):
    table = pa.table(COLUMNS | {"net price": pa.array(COLUMNS["net price"], pa.float32())})
    pq.write_table(table, tmp_path / "table.parquet")
    assert_as_clean(tmp_path / "table.parquet")


def test_saved_row_numbers_are_no_input(save, assert_as_clean):
    lines = [f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())]
    with pytest.warns(RpbWarning, match="column 1 has no name"):
        assert_as_clean(save("".join(lines)))


def test_training_skips_rows_of_empty_cells(save):
    assert data.load(save("a,label\n1,x\n,\n2,y\n,\n")).y.tolist() == ["x", "y"]


def test_workbook_equals_the_clean_table(tmp_path, assert_as_clean):
    workbook = pytest.importorskip("openpyxl").Workbook()
    sheet = workbook.active
    for row in [["Sales"], [], *ROWS]:
        sheet.append([None, *row])
    workbook.save(tmp_path / "table.xlsx")
    assert_as_clean(tmp_path / "table.xlsx")
    # A stored number has no decimal mark to misread, and the notes are not the table.
    workbook.create_sheet("Notes", 0).append(["made in", "May"])
    workbook.save(tmp_path / "table.xlsx")
    dataset = data.load(tmp_path / "table.xlsx", label_column="kind", decimal=",")
    assert number(dataset, "net price", 0) == 1000.25
    with pytest.raises(RpbError, match="set --sheet to one of 'Notes', 'Sheet'"):
        data.load(tmp_path / "table.xlsx", sheet="Data")


def test_json_equals_the_clean_table(save, assert_as_clean):
    rows = [{k: v for k, v in zip(COLUMNS, row, strict=True) if v is not None} for row in ROWS[1:]]
    assert_as_clean(save("\n".join(map(json.dumps, rows)) + "\n\n", "table.jsonl"))
    assert_as_clean(save(json.dumps(rows, indent=1), "table.json"))
    with pytest.raises(RpbError, match="row 2 is no complete JSON"):
        data.load(save('{"a": 1, "label": 0}\n{"a": 2,', "cut.jsonl"))


def test_zipped_table_equals_the_clean_one(tmp_path, assert_as_clean):
    path = tmp_path / "table.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "notes")
        archive.writestr("__MACOSX/._table.csv", "")
        archive.writestr("sales/table.csv", SEMICOLONS)
    assert_as_clean(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("other.csv", CLEAN)
    with pytest.raises(RpbError, match=r"'other\.csv', and only an archive of one table"):
        data.load(path)


def test_parquet_parts_are_one_table(tmp_path, assert_as_clean):
    table = pa.table(COLUMNS)
    folder = tmp_path / "spark.parquet"
    (folder / "_temporary").mkdir(parents=True)
    for name, part in {"part-0": table[:9], "part-1": table[9:], "_temporary/a": table}.items():
        pq.write_table(part, folder / f"{name}.parquet")
    assert_as_clean(folder)
    pq.write_to_dataset(table, tmp_path / "by_kind", partition_cols=["kind"])
    assert data.load(tmp_path / "by_kind", label_column="kind").y[[0, -1]].tolist() == [
        "café",
        "tea",
    ]
    pq.write_table(table.drop_columns("age"), folder / "part-2.parquet")
    with pytest.raises(RpbError, match="differ in the columns 'age'"):
        data.load(folder)


def test_other_folders_are_refused_for_what_they_hold(tmp_path, save):
    save(CLEAN)
    with pytest.raises(RpbError, match=r"no Parquet parts and no IDX files.*name one file"):
        data.load(tmp_path)
    for split in ("train", "test"):
        pq.write_table(pa.table(COLUMNS), tmp_path / f"{split}-00000.parquet")
    with pytest.raises(RpbError, match="both training and test examples"):
        data.load(tmp_path)


def test_a_named_index_is_no_input(tmp_path, assert_as_clean):
    frame = pytest.importorskip("pandas").DataFrame(COLUMNS, index=np.arange(40) ** 2)
    frame.rename_axis("rank").to_parquet(tmp_path / "table.parquet")
    with pytest.warns(RpbWarning, match="'rank' is the index"):
        assert_as_clean(tmp_path / "table.parquet")
    with pytest.warns(RpbWarning, match="'rank' is the index"):
        dataset = data.from_arrays(pq.read_table(tmp_path / "table.parquet"), COLUMNS["kind"])
    assert "rank" not in dataset.x.columns


@pytest.mark.parametrize("delimiter", ", \t")
def test_row_names_of_r_are_no_input(save, delimiter):
    path = save('"a"|"label"\n"1"|0.5|"x"\n"2"|NA|"y"\n'.replace("|", delimiter))
    with pytest.warns(RpbWarning, match="column 1 has no name"):
        dataset = data.load(path)
    assert (tuple(dataset.x.columns), number(dataset, "a", 0), dataset.y.tolist()) == (
        ("a",),
        0.5,
        ["x", "y"],
    )


def test_spaces_delimit_only_where_nothing_else_does(save):
    assert data.load(save("a b label\n1  2 x\n3 4 y\n")).y.tolist() == ["x", "y"]
    assert list(data.load_columns(save("a,old label\n1,b c\n"), ["old label"])) == ["old label"]


def test_quotes_can_be_declared(save):
    path = save('x\titem\tlabel\n1\t"Big\ta\n2\tnut\tb\n3\t12"\tc\n')
    assert data.load(path, quotes="literal").y.tolist() == ["a", "b", "c"]
    assert data.load(path, quotes="csv").y.tolist() == ["c"]
    assert data.load(save('note,label\n"Hi, you\nthere",a\n')).y.tolist() == ["a"]


def test_a_first_row_of_data_is_never_lost(save):
    path = save("4.5,Oslo,yes\n2.5,Rome,no\n1.5,Oslo,yes\n")
    with pytest.raises(RpbError, match="--header_row=0 --label_column=3"):
        data.load(path, label_column="yes")
    assert len(data.load(path, header_row=0, label_column=3).y) == 3


def test_a_regression_reads_its_labels_as_numbers(save, encoded):
    path = save("a;label\n1;1.250\n2;850\n3;0,50\n")
    sample = data.prepare(data.load(path, decimal=","), regression=True)
    assert sorted(encoded(sample)[1]) == [0.5, 850, 1250]
    with pytest.raises(RpbError, match="--decimal"):
        data.prepare(data.load(path), regression=True)


@pytest.mark.parametrize(
    "options", [{"missing": {}}, {"decimal": ";"}, {"date_order": 1}, {"label_column": ["a"]}]
)
def test_options_of_the_wrong_type(save, options):
    with pytest.raises(RpbError, match=f"--{next(iter(options))} must be"):
        data.load(save(CLEAN), **options)


def number(dataset, column, row):
    return dataset.x.columns[column].numbers[row]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1 234,5", 1234.5),
        ("1'234.5", 1234.5),
        ("1,234,567", 1234567),
        ("12,34,567", 1234567),
        ("1,234", 1.234),
        ("−3", -3),
        ("(3)", -3),
        ("12,5 %", 0.125),
        ("1,5E-3", 0.0015),
        ("+.5", 0.5),
        ("－１．５", -1.5),
        ("TRUE", 1),
        ("1.2.3", np.nan),
    ],
)
def test_numerals(save, cell, value):
    np.testing.assert_equal(number(data.load(save(f"a;label\n{cell};x\n")), "a", 0), value)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("cell", ["1.234", "1,234"])
def test_a_later_row_never_changes_an_earlier_value(save, delimiter, cell):
    values = set()
    for later in ("7", "2.5", "2,5", "1.000.000", "1,000,000", "5.678", "5,678"):
        text = f'a|label\n"{cell}"|x\n"{later}"|y\n'.replace("|", delimiter)
        try:
            values.add(number(data.load(save(text)), "a", 0))
        except RpbError as error:
            assert re.search(r"row [23], column 'a': '[\d.,]+'.*--decimal", str(error))
    assert len(values) == 1


def test_decimal_settles_an_ambiguous_number(save):
    path = save("a;label\n1.234;x\n850;y\n")
    with pytest.raises(RpbError, match="--decimal"):
        data.load(path)
    assert number(data.load(path, decimal=","), "a", 0) == 1234
    assert number(data.load(path, decimal="."), "a", 0) == 1.234


def test_declared_layout(save):
    path = save("1 да\n2  нет\n".encode("koi8-r"))
    dataset = data.load(path, header_row=0, label_column=2, delimiter="space", encoding="koi8-r")
    assert dataset.y.tolist() == ["да", "нет"]
    assert data.load(save("label,old\na,label\n1,x\n"), header_row=2).y.tolist() == ["x"]


def test_declared_columns_and_test_file(save):
    train = save("id,zip,label\n" + "".join(f"{i},{i % 2},{i % 3}\n" for i in range(96)))
    test = save("label;zip;id\n0;1;7\n", "test.csv")
    dataset = data.load(train, ignore_columns="ID", categorical_columns=["zip"], test_file=test)
    sample = data.prepare(dataset)
    [column] = sample.encoder.to_json()["inputs"]["columns"]
    assert column["name"] == "zip" and "categories" in column
    assert len(sample.test) == 1


def test_declared_gap_markers_stay_with_the_encoder(save):
    rows = "".join(f"{i if i % 2 else '-999.0'},NA,{i % 7}\n" for i in range(14))
    sample = data.prepare(data.load(save("a,region,label\n" + rows), missing="-999"))
    encoder = data.Encoder.from_json(sample.encoder.to_json())
    marked, gap = encoder.encode_inputs({"a": [-999, None], "region": ["NA", "NA"]})
    np.testing.assert_array_equal(marked, gap)
    assert marked[0] == 0 and marked[-1] == 1


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1.0", "-2"], [1, -2]),
        (["9007199254740993", "9007199254740992"], [9007199254740993, 9007199254740992]),
        (["007", "7"], ["007", "7"]),
        (["TRUE", "false"], [True, False]),
        (["none", "10%"], ["none", "10%"]),
        (["0,5", "2"], [0.5, 2.0]),
        (["1E2", "100", "2E1"], ["1E2", "100", "2E1"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["true", "1.0", "unsure"], ["true", "1.0", "unsure"]),
        (["1" * 30, "1" * 29 + "2"], ["1" * 30, "1" * 29 + "2"]),
        (["1.000000000000000000e+00", "0.000000000000000000e+00"], [1, 0]),
    ],
)
def test_labels_keep_their_meaning(save, cells, labels):
    y = data.load(save("a;label\n" + "".join(f"1;{cell}\n" for cell in cells))).y.tolist()
    assert y == labels and list(map(type, y)) == list(map(type, labels))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n\n", "no rows"),
        ("a,label\n", "no rows of data"),
        ("a,b\n1,2\n", "no column 'label': set --label_column to one of 'a', 'b'"),
        ("label\n1\n", "no column of inputs"),
        ("a,A,label\n1,2,x\n", "two columns named"),
        ("Title\na,label\n1,x\n\n2,\n", "row 5, column 'label': '' is a missing"),
        ("a,label\n1,x\n-inf,y\n", "row 3, column 'a': -inf is infinite"),
        ("a,b,label\n1,2,x\n1,2", "row 3 has 2 cells where the header has 3"),
        ("a,label\n1,x\n1,5,y\n", "row 3 has 3 cells"),
        ('a,label\n1,"x\n2,y\n', "row 2: a quote is never closed"),
        ('x\titem\tlabel\n1\t"Big\ta\n2\tnut\tb\n3\t12"\tb\n', "row 2: a quote joins.*line 4"),
        ('x,item,label\n1,"Big,a\n3,12" pipe,b\n', "row 2: a quote joins.*line 3"),
        ("4.5,Oslo,yes\n2.5,Rome,no\n", "no column 'label'.*--header_row"),
        ("a,label\n1,5,x\n2,5,y\n", "row 2 has 3 cells"),
        ("a,label\n1,NA\n", "'NA' is a missing.*--missing="),
        (b"PK\x03\x04\x14\x00\x00\x00", "is binary"),
        (gzip.compress(CLEAN.encode())[:-20], "cannot be read"),
    ],
)
def test_bad_tables_get_one_clear_line(save, content, message):
    with pytest.raises(RpbError, match=message) as error:
        data.load(save(content))
    assert "\n" not in str(error.value)


def test_bad_parquet(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"a": [1.5], "tags": [[1, 2]], "label": [0]}), path)
    with pytest.raises(RpbError, match=r"'tags' holds lists.*--ignore_columns"):
        data.load(path)
    assert number(data.load(path, ignore_columns="tags"), "a", 0) == 1.5
    pq.write_table(pa.table({"a": ["word"], "label": [0]}), path, compression="none")
    whole = path.read_bytes()
    for damaged in (whole[:-10], whole.replace(b"word", b"w\xa9rd")):
        path.write_bytes(damaged)
        with pytest.raises(RpbError, match="no complete Parquet"):
            data.load(path)


def test_tables_over_the_limit_are_refused(save, tmp_path):
    gaps = dict.fromkeys(["kind", *map(str, range(200))], pa.nulls(10**6, pa.int8()))
    pq.write_table(pa.table(gaps), tmp_path / "table.parquet")
    for path in (save("kind" + ",a" * 100_000 + "\n"), tmp_path / "table.parquet"):
        with pytest.raises(RpbError, match="over the limit"):
            data.load(path, label_column="kind")


def test_a_cut_off_last_label_gets_a_warning(save):
    with pytest.warns(RpbWarning, match="'te' occurs once"):
        data.prepare(data.load(save(CLEAN[:-2]), label_column="kind"))
