"""Small files that would expand, and names that are not plain text."""

import gzip
import json
import os
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rpb_jax
from rpb_jax import RpbError, data
from tests.helpers import rpb

TABLE = "x,label\n" + "".join(f"{i * i % 61},{i % 2}\n" for i in range(60))
TRAIN = ("train", "--workdir=run", "--method=holdout", "--model=linear", "--epochs=1")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("corner", ["XFD100", "XFD6000", "XFD1048576", "Z1048576"])
def test_a_far_cell_is_named_before_the_sheet_is_loaded(corner):
    book = openpyxl.Workbook()
    for row in (["x", "label"], [1, 0], [2, 1]):
        book.active.append(row)
    book.create_sheet("Far")[corner] = "note"
    book.save("t.xlsx")
    assert len(data.load("t.xlsx").y) == 2
    with pytest.raises(RpbError, match=f"sheet 'Far' extends to {corner}"):
        data.load("t.xlsx", sheet="Far")


def open_document(*rows):
    spaces = (
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"'
        for n in ("office", "table", "text")
    )
    table = f'<table:table table:name="S">{"".join(rows)}</table:table>'
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        body = f"<office:body><office:spreadsheet>{table}</office:spreadsheet></office:body>"
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}>{body}</office:document-content>",
        )
    return "t.ods"


def test_an_open_document_is_surveyed_too():
    def row(*texts, of_row="", of_first=""):
        cell = (
            '<table:table-cell office:value-type="string" {}><text:p>{}</text:p></table:table-cell>'
        )
        cells = (cell.format(of_first * (i == 0), text) for i, text in enumerate(texts))
        return f"<table:table-row {of_row}>{''.join(cells)}</table:table-row>"

    merged = row("Oslo", "a", of_first='table:number-rows-spanned="2"')
    with pytest.warns(rpb_jax.RpbWarning, match="merged with 'A2'"):
        data.load(open_document(row("city", "label"), merged, row("", "b")))
    repeats = {
        "of_row": 'table:number-rows-repeated="9999"',
        "of_first": 'table:number-columns-repeated="9000"',
    }
    with pytest.raises(RpbError, match="sheet 'S' extends to MHD10000"):
        data.load(open_document(row("city", "label"), row("x", **repeats)))


@pytest.mark.parametrize(("wide_row", "columns"), [(0, 10**6), (150, 10**6), (None, 50_000)])
def test_compressed_text_over_the_limit_is_refused(wide_row, columns):
    wide = "x,label" + "," * columns + "\n"
    rows = [wide] * 4100 if wide_row is None else ["x,label\n"] * wide_row + [wide]
    with gzip.open("t.csv.gz", "wt", compresslevel=1) as file:
        file.writelines(rows)
    with pytest.raises(RpbError, match="over the limit for tables"):
        data.load("t.csv.gz")


@pytest.mark.slow
def test_skipped_columns_do_not_count_towards_the_limit():
    with gzip.open("t.csv.gz", "wt", compresslevel=1) as file:
        file.write("label,prediction" + "".join(f",c{i}" for i in range(1000)) + "\n")
        file.writelines(["0,0" + "," * 1000 + "\n", "1,0" + "," * 1000 + "\n"] * 101_000)
    assert rpb_jax.certify_predictions("t.csv.gz").n == 202_000


def test_a_record_of_many_keys_is_refused(save):
    records = [*[{"label": 0}] * 20_000, dict.fromkeys(range(50_000), 0)]
    with pytest.raises(RpbError, match="over the limit for tables"):
        data.load(save("\n".join(map(json.dumps, records)), "t.jsonl"))


def test_a_long_text_that_repeats_is_measured_as_it_unpacks():
    texts = pa.DictionaryArray.from_arrays([0] * 20_000, ["a" * 2**20])
    options = {"compression": "zstd", "dictionary_pagesize_limit": 2**22, "store_schema": False}
    pq.write_table(pa.table({"x": texts, "label": [0, 1] * 10_000}), "t.parquet", **options)
    for read in (data.load, lambda path: data.load_columns(path, ["x"])):
        with pytest.raises(RpbError, match="20 GiB, over the limit of 16 GiB"):
            read("t.parquet")


def test_half_an_emoji_is_replaced(save):
    half = "\ud83d"
    records = [{"x": i % 7, half: half * (i % 3), "label": ["a", half][i % 2]} for i in range(60)]
    save("\n".join(map(json.dumps, records)), "t.jsonl")
    assert rpb(*TRAIN, "--dataset=t.jsonl") == 0
    assert rpb_jax.verify("run", "t.jsonl").classes == ("a", "\ufffd")
    x = {half: [half, "b", "c"] * 20}
    y = ["a", half] * 30
    rpb_jax.train((x, y), "linear", method="holdout", workdir="frame")
    assert rpb_jax.verify("frame", (x, y)).classes == ("\\ud83d", "a")


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_are_escaped(save):
    table = save(TABLE, os.fsdecode(b"caf\xe9.csv"))
    test = save(TABLE.replace(",", "5,").replace("x5", "x"), os.fsdecode(b"th\xe9.csv"))
    assert rpb(*TRAIN, f"--dataset={table}", f"--test_file={test}") == 0
    assert rpb_jax.load_run("run").reading.source == "caf\\xe9.csv"
    for i in range(40):
        folder = b"pets/\xe9%d" % (i % 2)
        os.makedirs(folder, exist_ok=True)
        Image.new("L", (4, 4), i).save(os.fsdecode(folder + b"/caf\xe9%d.png" % i))
    assert rpb(*TRAIN, "--workdir=pics", "--dataset=pets", "--image_size=4") == 0
    assert rpb("predict", "--workdir=pics", "--dataset=pets", "--output=p.csv") == 0
    with open("p.csv", encoding="utf-8") as file:
        assert file.read().splitlines()[1].startswith('"pets/\\xe90/caf\\xe90.png","\\xe9')
    assert rpb("report", "--workdir=pics") == 0


@pytest.mark.parametrize("hide", ["\x1b[8m", "\x9b8m", "\u202e", "\n"])
def test_no_name_steers_the_terminal(hide, capsys):
    labels = ["no", f"yes{hide}!"] * 30
    table = {f"site{hide}!": [f"north{hide}!"] * 60, "label": labels, "prediction": labels}
    pq.write_table(pa.table(table | {f"who{hide}!": range(60)}), "t.parquet")
    flags = "--metrics=recall", f"--subgroup_columns=site{hide}!", f"--group_column=who{hide}!"
    for extra in ((), ("--json",)):
        assert rpb("certify", "--workdir=run", "--dataset=t.parquet", *flags, *extra) == 0
    assert rpb("verify", "--workdir=run") == 0
    assert rpb("verify", f"--workdir=absent{hide}!") == 1
    shown = "".join(capsys.readouterr()) + "".join(map(str, rpb_jax.verify("run").claims))
    assert f"{hide}!" not in shown and f"yes{ascii(hide)[1:-1]}!" in shown


@pytest.mark.parametrize("member", ["licenses.csv", "licensed_drivers/table.csv"])
def test_a_table_is_not_taken_for_a_licence(member):
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr(member, TABLE)
        archive.writestr("LICENSE.txt", "Free to use.")
    assert len(data.load("t.zip").y) == 60


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "utf-8"])
def test_a_flag_file_as_windows_writes_it(save, encoding, capsys):
    save(TABLE, "é.csv")
    save(
        "--dataset=é.csv\r\n\r\n# a note\r\n--flagfile=flags.txt\r\n".encode(encoding), "flags.txt"
    )
    assert rpb(*TRAIN, "--flagfile", "flags.txt") == 0
    assert rpb_jax.load_run("run").reading.source == "é.csv"
    assert rpb(*TRAIN, "--flagfile=absent.txt") == 2
    assert "absent.txt" in capsys.readouterr().err
