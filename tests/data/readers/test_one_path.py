"""Every command reads its file once, and a table's size has no effect on how it is read."""

import builtins
import csv
import gzip
import io
import os
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from rpb_jax import RpbError, RpbWarning, data
from tests.helpers import rpb

SAVERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "csv.zip": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loans(seed):
    amount = np.random.default_rng(seed).normal(size=100).round(4)
    return pd.DataFrame({"amount": amount, "label": amount > 0, "prediction": amount > 0.3})


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_command_opens_its_file_once(suffix, monkeypatch):
    for seed, name in enumerate(("old", "new")):
        SAVERS[suffix](loans(seed), f"{name}.{suffix}")
    opened = []
    real = io.open

    def counting(file, *arguments, **options):
        opened.append(os.path.basename(str(file)))
        return real(file, *arguments, **options)

    for owner in (builtins, io):
        monkeypatch.setattr(owner, "open", counting)
    quick = "--model=linear", "--epochs=1", "--ignore_columns=prediction"
    for command, workdir, name, *flags in (
        ("train", "run", "old", "--method=holdout", *quick),
        ("verify", "run", "old"),
        ("predict", "run", "new", "--output=answers.csv"),
        ("check", "run", "new"),
        ("certify", "stored", "old"),
        ("verify", "stored", "old"),
        ("check", "stored", "new"),
        ("update", "stream", "old", *quick),
        ("update", "stream", "new"),
    ):
        opened.clear()
        assert rpb(command, f"--workdir={workdir}", f"--dataset={name}.{suffix}", *flags) == 0
        assert opened.count(f"{name}.{suffix}") == 1, command


@pytest.mark.parametrize(
    ("delimiter", "decimal"), [(",", None), (";", None), (";", ","), (";", "."), ("¦", None)]
)
@pytest.mark.parametrize("mark", ".,")
def test_a_numeral_has_one_value_in_a_long_column_and_in_a_short_one(
    save, delimiter, decimal, mark
):
    rng = np.random.default_rng(0)
    values = rng.normal(size=400) * 10.0 ** rng.integers(6, size=400)
    forms = ".0f .2f .3f .5e"
    cells = [format(v, rng.choice(forms.split())).replace(".", mark) for v in values]
    if (delimiter, mark) == (",", ","):  # Only thousands are beyond doubt there.
        cells = [f"{value * 1000:,.0f}" for value in values] + ["1,000,000"]

    def numbers(some):
        text = "a|label\n" + "".join(f'"{cell}"|x\n' for cell in [*some, cells[-1], f"0{mark}5"])
        text = text.replace('"0,5"', "0.5") if delimiter == "," else text
        path = save(text.replace("|", delimiter))
        return data.load(path, delimiter=delimiter, decimal=decimal).x.columns["a"].numbers[:-2]

    in_parts = np.concatenate([numbers(cells[i : i + 80]) for i in range(0, len(cells), 80)])
    np.testing.assert_array_equal(numbers(cells), in_parts)
    assert np.isfinite(in_parts).mean() > 0.2


@pytest.mark.parametrize(
    ("odd", "message"), [("", "row 2, .*may be a fraction"), ("0,5", "row 902, .* ambiguous")]
)
def test_a_decimal_mark_in_doubt_is_refused_in_a_long_column(save, odd, message):
    path = save("a;label\n" + "".join(f"{i}.250;x\n" for i in range(1, 901)) + f"{odd};y\n")
    with pytest.raises(RpbError, match=message):
        data.load(path)


@pytest.fixture(scope="module")
def long_lines():
    """Ten megabytes, which Arrow splits in several blocks, with every kind of odd line."""
    kinds = ['{},"two\nlines{}",a', "{},{},b,", "", '{}, "x, {}",c', "# note", "id,note,label", " "]
    choices = np.random.default_rng(0).choice(
        len(kinds), 30_000, p=[0.3, 0.05, 0.05, 0.45, *[0.05] * 3]
    )
    return ["id,note,label", *(kinds[k].format(i, "." * 400) for i, k in enumerate(choices))]


def test_odd_rows_keep_their_places_in_a_long_file(save, long_lines):
    text = "\n".join(long_lines)
    rows = csv.reader(io.StringIO(text), skipinitialspace=True)
    expected = [(int(row[0]), row[2]) for row in rows if row and row[0].isdigit()]
    dataset = data.load(save(text), ignore_columns="note")
    assert list(zip(dataset.x.columns["id"].numbers, dataset.y, strict=True)) == expected


@pytest.mark.parametrize("delimiter", ",; ¦")
@pytest.mark.parametrize("row", ['{}|"a\nb\n"|x', '{}| "a""\n""|"|x', '{}|"\n\n"|x', '{}|5"|x'])
def test_a_long_file_is_never_cut_inside_a_quote(save, delimiter, row):
    rows = (row.format(i).replace("\n", "." * 500 + "\n") for i in range(9000))
    padded = (row.replace('5"', "5" * 500 + '"') for row in rows)
    path = save("\n".join(["id|note|label", *padded]).replace("|", delimiter))
    dataset = data.load(path, delimiter=delimiter, quotes="csv", ignore_columns="note")
    assert dataset.x.columns["id"].numbers.tolist() == list(range(9000))


def test_empty_lines_of_one_long_column_are_rows_until_only_such_follow(save):
    rows = "1\n" + "\n" * 2_500_000
    assert len(data.load_inputs(save("amount\n" + "2\n" * 100 + rows * 2))) == 2_500_102


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("1,2", " has 2 cells"),
        ("1,2,a,b", " has 4 cells"),
        (("x" * 100_000 + ",") * 60, " has 61 cells"),
        ("1,2,", ", column 'label'"),
        ("1," + "x" * 131_073 + ",a", ": a quote is never closed or a cell is over 131,072"),
        ("1,\0,a", " is binary"),
    ],
    ids=["short", "long", "longer than a block", "no label", "long cell", "binary"],
)
def test_a_broken_row_far_down_is_refused_with_its_line(save, long_lines, broken, message):
    above = "\n".join(long_lines[:25_000])
    with pytest.raises(RpbError, match=f"row {above.count(chr(10)) + 2}{message}"):
        data.load(save("\n".join([above, broken, *long_lines[25_000:]])), ignore_columns="note")


@pytest.mark.parametrize("rows_below", [0, 10, 3_000_000])
@pytest.mark.parametrize("opening", ['1,"a', '"1,a', '# a,b,"c', '1,a,"b'])
def test_an_open_quote_never_swallows_rows(save, opening, rows_below):
    with pytest.raises(RpbError, match="row 4: a quote is never closed"):
        data.load(save(f"x,label,\n1,a\n\n{opening}\n" + "2,b\n" * rows_below))


@pytest.mark.parametrize(
    ("rows", "cause"), [("1,a\n" * 500, "is never closed"), ("1,5\n" * 9 + '2,12"\n3,c\n', "joins")]
)
def test_a_stray_quote_in_the_header_swallows_no_rows(save, rows, cause):
    with pytest.raises(RpbError, match=f"row 1: a quote {cause}"):
        data.load(save('label,"x\n' + rows))


def test_a_row_just_within_the_limits_is_read_among_short_ones(save):
    header = ",".join(f"c{i}" for i in range(100)) + ",label\n"
    short = "1," * 100 + "a\n"
    path = save(header + short * 5000 + ("x" * 131_072 + ",") * 100 + "b\n" + short)
    assert data.load(path).y[-3:].tolist() == ["a", "b", "a"]


@pytest.mark.parametrize("packed", [bytes, lambda text: gzip.compress(text, 1)])
def test_a_line_over_the_limit_is_named(save, packed):
    with pytest.raises(RpbError, match="row 3 is over the limit of 16 MiB a line"):
        data.load(save(packed(b"x,label\n1,a\n" + b"2" * 19 * 2**20 + b",b\n")))


@pytest.mark.parametrize("name", ["new.xlsx", "new.zip"])
def test_new_inputs_are_found_on_a_sheet_below_notes(name):
    loans(0).to_csv("old.csv", index=False)
    flags = "--model=linear", "--epochs=1", "--method=holdout", "--ignore_columns=prediction"
    assert rpb("train", "--workdir=run", "--dataset=old.csv", *flags) == 0
    book = openpyxl.Workbook()
    book.active.append(["Exported", "in May"])
    sheet = book.create_sheet("Loans")
    for row in (["id", "amount"], ["a", 1.5], ["b", -2]):
        sheet.append(row)
    book.save("new.xlsx")
    with zipfile.ZipFile("new.zip", "w") as archive:
        archive.write("new.xlsx")
    predict = "predict", "--workdir=run", f"--dataset={name}", "--output=p.csv", "--id_column=id"
    assert rpb(*predict) == 0 and pd.read_csv("p.csv").id.tolist() == ["a", "b"]


def test_a_cell_below_the_headers_last_delimiter_gets_a_warning(save):
    with pytest.warns(RpbWarning, match="row 4: a cell without a name is left out"):
        assert len(data.load(save("label,x,\na,1\nb,2\nc,3,5\n")).y) == 3


def test_a_row_of_empty_cells_gets_an_output_and_a_warning(save):
    with pytest.warns(RpbWarning, match=r"rows of empty cells \(2\)"):
        assert len(data.load_inputs(save("a,b\n1,2\n,\n\n,\n"))) == 3
