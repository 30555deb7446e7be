"""`rpb compare`: the file to label, the directory, `verify` and `report`."""

import json
import pathlib

import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError
from rpb_jax.data import excerpts, limits
from tests.commands.pools import compare, fill_in, labels_at, make_pool, read_sheet
from tests.helpers import contents, edit_json, read_json, rehash, rpb

POOL, TRUTH = make_pool(lost=0.005, won=0.02)
SHEET = pathlib.Path("to_label.csv")


@pytest.fixture(autouse=True)
def begun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    POOL.to_csv("pool.csv", index=False)
    assert compare(f"--output={SHEET}") == 4


def counted_labels():
    return read_json("c/certificate.json")["candidates"][0]["labels"]


def test_from_the_first_call_to_a_verdict(capsys):
    sheet = read_sheet(SHEET)
    assert list(sheet) == ["row", "label", "ticket", "amount", "town"]
    assert list(sheet.row) == list(rpb_jax.compare("old", "new", data=POOL).to_label)
    assert list(sheet.ticket) == list(POOL.ticket[sheet.row]) and set(sheet.label) == {""}
    assert set(sheet.town) == {"Köln", "Lyon", "'=1+1"}
    capsys.readouterr()
    assert compare() == 4 and "will likely" in capsys.readouterr().out

    fill_in(SHEET, TRUTH, 60).to_csv(SHEET, index=False)
    assert compare(f"--labels_file={SHEET}") == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("Not worse: with 96.5% confidence")
    assert compare("--margin=-0.5", "--json") == 3
    printed = json.loads(capsys.readouterr().out)
    assert printed == read_json("c/certificate.json")
    assert (printed["kind"], printed["verdict"]) == ("comparison", "worse")
    assert compare() == 3 and counted_labels() == 60
    stored = b"".join(contents("c").values())
    assert len(contents("c")) == 4 and POOL.ticket[sheet.row[0]].encode() + b'"' not in stored


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("l.csv", lambda f, p: f.to_csv(p, sep=";", decimal=",", index=False, encoding="cp1252")),
        ("l.txt", lambda f, p: f.to_csv(p, sep="\t", index=False, encoding="utf-16")),
        ("l.csv", lambda f, p: f.assign(note="seen", amount=f.amount.round(1)).to_csv(p)),
        ("l.csv", lambda f, p: f[f.label != ""][["label", "row"]].astype(str).to_csv(p)),
        ("l.csv", lambda f, p: f.assign(label=" " + f.label.str.title()).to_csv(p)),
        ("l.csv", lambda f, p: f.astype({"row": float}).rename(columns=str.upper).to_csv(p)),
        ("l.csv", lambda f, p: f.assign(row=f.row.map("{:,}".format)).to_csv(p)),
        ("l.csv", lambda f, p: f.assign(row=[f"{r:,}".replace(",", ".") for r in f.row]).to_csv(p)),
        ("l.xlsx", lambda f, p: f.to_excel(p, index=False)),
    ],
)
def test_the_file_comes_back_as_people_save_it(name, save):
    sheet = fill_in(SHEET, TRUTH, 40)
    expected = rpb_jax.compare("old", "new", labels_at(TRUTH, sheet.row[:40]), data=POOL)
    save(sheet.sort_values("ticket"), name)
    compare(f"--labels_file={name}")
    assert rpb_jax.verify("c").upper == expected.upper


def test_labels_add_up_and_can_be_corrected_or_withdrawn(capsys):
    first = fill_in(SHEET, TRUTH, 10)
    first.to_csv(SHEET, index=False)
    compare(f"--labels_file={SHEET}", "--output=more.csv")
    assert list(read_sheet("more.csv").row) == list(first.row[10:])
    fill_in("more.csv", TRUTH, 5).to_csv("more.csv", index=False)
    compare("--labels_file=more.csv")
    assert counted_labels() == 15
    POOL.assign(label=labels_at(TRUTH, first.row[8:20])).to_csv("pool.csv", index=False)
    compare()
    assert counted_labels() == 20

    first.loc[0, "label"] = ""
    first.loc[1, "label"] = "none of these"
    first.to_csv(SHEET, index=False)
    compare(f"--labels_file={SHEET}", "--labels_file=more.csv")
    assert counted_labels() == 19 and "entered before" in capsys.readouterr().err
    assert rpb_jax.verify("c", "pool.csv").candidates[0].counts.both == 1
    first.loc[2, "label"] = "perhaps"
    first.to_csv(SHEET, index=False)
    compare(f"--labels_file={SHEET}", "--classes=no,yes,perhaps")
    assert rpb_jax.verify("c", "pool.csv").candidates[0].counts.both == 2


def test_a_file_in_which_anything_was_entered_is_never_replaced(capsys):
    assert compare(f"--output={SHEET}") == 4
    untouched = SHEET.read_bytes()
    for old, new in ((b'""', b'"yes"'), (b"Lyon", b"Lyon: yes")):
        edited = untouched.replace(old, new, 1)
        SHEET.write_bytes(edited)
        assert compare(f"--output={SHEET}") == 1 and "not replaced" in capsys.readouterr().err
        assert compare(f"--output={SHEET}", f"--labels_file={SHEET}") == 4
        assert SHEET.read_bytes() == edited
    assert compare("--output=pool.csv") == 1 and len(pd.read_csv("pool.csv")) == 4000


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.assign(row=sorted(f.row)), "may be another row's"),
        (lambda f: f.assign(row=f.row + 1)[["row", "label"]], "another pool"),
        (lambda f: f.assign(row=f.row + 4000), "no row of the pool"),
        (lambda f: f.assign(row=["x", *f.row[1:]]), "no row of the pool"),
        (lambda f: f.drop(columns="row"), "no column 'row'"),
        (lambda f: f.rename(columns={"label": "truth"}), "no column 'label'"),
        (lambda f: pd.concat([f, f[:1].assign(label="none of these")]), "two different labels"),
    ],
)
def test_labels_that_may_be_of_other_rows_are_refused(spoil, message, capsys):
    before = contents("c")
    spoil(fill_in(SHEET, TRUTH, 40)).to_csv(SHEET, index=False)
    assert compare(f"--labels_file={SHEET}") == 1
    assert message in capsys.readouterr().err and contents("c") == before


@pytest.mark.parametrize(
    ("pool", "flags", "message"),
    [
        (POOL.sort_values("ticket"), [], "another order"),
        (POOL.sort_values("ticket").assign(old=POOL.old.values, new=POOL.new.values), [], "order"),
        (POOL[:-1], [], "4,000 rows"),
        (POOL.assign(new=POOL.old), [], "other answers"),
        (POOL, ["--seed=1"], "seed = 0"),
        (POOL, ["--confidence=0.9"], "confidence = 0.965"),
        (POOL, ["--group_column=ticket"], "the groups"),
        (POOL, ["--old=new", "--new=old"], "other answers"),
        (POOL.assign(third=POOL.old), ["--new=new,third"], "1 new models"),
    ],
)
def test_another_try_is_refused(pool, flags, message, capsys):
    before = contents("c")
    pool.to_csv("pool.csv", index=False)
    assert compare(*flags) == 1
    assert message in capsys.readouterr().err and contents("c") == before


def test_a_first_call_that_was_cut_off_goes_on_with_the_same_order():
    before = contents("c")
    pathlib.Path("c/certificate.json").unlink()
    assert compare("--seed=1") == 1
    assert compare() == 4 and contents("c") == before


def test_a_pool_without_a_disagreement_gives_a_file_that_can_come_back():
    POOL.assign(new=POOL.old, row=7).to_csv("pool.csv", index=False)
    assert compare("--workdir=d", "--output=none.csv", "--ignore_columns=amount") == 0
    assert list(read_sheet("none.csv")) == ["row", "label", "ticket", "town", "row in the pool"]
    assert compare("--workdir=d", "--labels_file=none.csv") == 0


def test_the_labeller_sees_lists_and_is_told_of_a_column_that_cannot_be_shown():
    pool = POOL.assign(chat=[["Hello"]] * 4000)
    pool.to_parquet("pool.parquet")
    rpb_jax.compare("old", "new", data="pool.parquet", output="chats.csv")
    assert set(read_sheet("chats.csv").chat) == {"['Hello']"}
    with pytest.warns(rpb_jax.RpbWarning, match="lacks the columns 'mixed'"):
        rpb_jax.compare("old", "new", data=POOL.assign(mixed=[[1], "a"] * 2000), output="m.csv")


def test_a_long_file_is_refused_for_a_customer_with_several_rows(monkeypatch, capsys):
    # Private: nothing else makes a quick table count as a long one.
    monkeypatch.setattr(excerpts, "_MOST_CELLS", 1000)
    monkeypatch.setattr(limits, "is_large", lambda *_: True)
    pool = make_pool(6000)[0].rename(columns={"ticket": "customer_id"})
    pool.to_csv("pool.csv", index=False)
    assert compare("--workdir=d", "--output=long.csv", "--margin=0.1") == 0
    sheet = read_sheet("long.csv")
    assert list(sheet.customer_id) == list(pool.customer_id[sheet.row])
    pool.iloc[np.arange(6000) % 2000].assign(amount=pool.amount.values).to_csv("pool.csv")
    assert compare("--workdir=e") == 1
    assert "--group_column=customer_id" in capsys.readouterr().err


def test_verify_notices_what_was_changed():
    fill_in(SHEET, TRUTH, 40).to_csv(SHEET, index=False)
    compare(f"--labels_file={SHEET}")
    POOL.to_parquet("pool.parquet")
    assert rpb("verify", "--workdir=c", "--dataset=pool.parquet", f"--labels_file={SHEET}") == 0
    with pytest.raises(RpbError, match="not what was compared"):
        rpb_jax.verify("c", POOL[::-1])
    with pytest.raises(RpbError, match="another label"):
        rpb_jax.verify("c", POOL, labels=POOL.new)

    stated = pathlib.Path("c/certificate.json").read_bytes()
    edit_json("c/certificate.json", lambda c: c.update(upper=c["upper"] - 0.001))
    with pytest.raises(RpbError, match="upper is"):
        rpb_jax.verify("c")
    pathlib.Path("c/certificate.json").write_bytes(stated)

    order = dict(np.load("c/order.npz"))
    np.savez("c/order.npz", **order | {"rows": order["rows"][::-1]})
    with pytest.raises(RpbError, match="not the file that was certified"):
        rpb_jax.verify("c")
    rehash(pathlib.Path("c"), "order.npz")
    with pytest.raises(RpbError, match="another order"):
        rpb_jax.verify("c", POOL)


def test_the_report_shows_the_verdict_and_keeps_names_as_text():
    named = POOL.rename(columns={"new": "<b>$x^$"})
    found = rpb_jax.compare("old", "<b>$x^$", TRUTH, data=named, workdir="d")
    page = rpb_jax.report("d").read_text(encoding="utf-8")
    assert "Not worse: with 96.5%" in page and f"{found.certificate.candidates[0].labels}<" in page
    assert "<b>$" not in page and pathlib.Path("d/report_figures/labels.png").exists()


def test_other_commands_refuse_the_directory_and_it_refuses_theirs(capsys):
    before = contents("c")
    for name, *flags in (["predict", "--output=p.csv"], ["check"]):
        assert rpb(name, "--workdir=c", "--dataset=pool.csv", *flags) == 1
        assert "a comparison of models" in capsys.readouterr().err
    with pytest.raises(RpbError, match="a comparison of models"):
        rpb_jax.certify_predictions([0, 1], [0, 1], workdir="c")
    assert contents("c") == before
    rpb_jax.certify_predictions([0, 1], [0, 1], workdir="d")
    assert compare("--workdir=d") == 1 and "stored predictions" in capsys.readouterr().err
