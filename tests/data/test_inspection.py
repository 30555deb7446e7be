"""Rows that are not independent or give their label away, and the account of what was read."""

import html

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import rpb_jax
from rpb_jax import RpbError, data
from rpb_jax.estimator import CertifiedClassifier
from tests import stand_ins
from tests.helpers import rpb

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning", "ignore:.*rows of empty cells")
COPIES = r"examples repeat (another one|one of another group)"


def noise(n, width=6, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(n, width)).round(3)).add_prefix("x")
    return rows.assign(label=rng.integers(2, size=n))


def as_frame(rows, folder, **options):
    data.prepare(data.from_arrays(rows, None, label_column="label", **options))


def as_array(rows, folder):
    data.prepare(data.from_arrays(rows.drop(columns="label").to_numpy(), rows.label.to_numpy()))


def as_file(rows, folder, **options):
    rows.to_csv(folder / "t.csv", index=False)
    data.prepare(data.load(folder / "t.csv", **options))


def as_predictions(rows, folder, **options):
    rows.assign(prediction=1 * (rows.x0 > 0)).to_parquet(folder / "t.parquet")
    rpb_jax.certify_predictions(folder / "t.parquet", **options)


def as_later_batch(rows, folder):
    first = noise(60, seed=9).reindex(columns=rows.columns).fillna({"number": 0.5})
    stream = rpb_jax.streams.start("linear", epochs=1)
    for batch in (first, rows):
        batch = batch.drop(columns="label"), batch.label
        stream, _ = rpb_jax.streams.update(jax.random.key(0), stream, batch)


TRAINING = [as_frame, as_array, as_file, as_later_batch]


@pytest.mark.parametrize("route", [*TRAINING, as_predictions])
def test_a_few_copies_of_measured_rows_are_refused_with_or_without_a_number(route, tmp_path):
    rows = noise(1000)
    route(rows, tmp_path)
    copied = pd.concat([rows, rows[:20]], ignore_index=True)
    with pytest.raises(RpbError, match=f"20 of 1,020 {COPIES} exactly"):
        route(copied, tmp_path)
    with pytest.raises(RpbError, match=f"{COPIES} but for column"):
        route(copied.assign(number=np.random.default_rng(0).permutation(1020)), tmp_path)


@pytest.mark.parametrize("route", [as_frame, as_array, as_predictions])
def test_rows_of_few_values_repeat_by_chance_but_not_each_twice(route, tmp_path):
    rows = (noise(3000, 8) > 0.8).astype(int).assign(x1=lambda f: f.x0 | f.x1)
    route(rows, tmp_path)
    with pytest.raises(RpbError, match=COPIES):
        route(pd.concat([rows, rows]), tmp_path)


def test_oversampled_rows_of_small_whole_numbers_are_refused(tmp_path):
    rows = (noise(2000, 8) * 1.5).round()
    as_frame(rows, tmp_path)
    with pytest.raises(RpbError, match=COPIES):
        as_frame(pd.concat([rows, rows[:400]]), tmp_path)


def test_copied_texts_and_pictures_are_refused(tmp_path):
    texts = [f"Order {i} has still not arrived at my home" for i in range(300)]
    with pytest.raises(RpbError, match=COPIES):
        data.prepare(data.from_arrays(texts + texts[:10], [0, 1] * 155))
    paths = sorted(stand_ins.write_pictures(tmp_path, 40).glob("*/*"))
    with pytest.raises(RpbError, match=COPIES):
        data.prepare(data.from_arrays(paths + paths[:4], [0, 1] * 22))


@pytest.mark.parametrize("route", [as_frame, as_predictions])
def test_copies_count_across_groups_and_not_within_them(route, tmp_path):
    rows = pd.concat([noise(200)] * 2)
    route(rows.assign(patient=rows.index), tmp_path, group_column="patient")
    with pytest.raises(RpbError, match="one of another group"):
        route(rows.assign(patient=range(400)), tmp_path, group_column="patient")


@pytest.mark.parametrize("route", [as_file, as_predictions])
@pytest.mark.parametrize("other", ["P{:04}", "p{}", "P-{}"])
def test_a_group_under_two_spellings_is_refused(route, other, tmp_path):
    names = [*map("P{}".format, range(100)), *map(other.format, range(100))]
    with pytest.raises(RpbError, match="100 groups have a second spelling"):
        route(noise(200).assign(patient=names), tmp_path, group_column="patient")
    apart = [f"{i // 20}-{i % 20}" for i in range(200)]
    route(noise(200).assign(patient=apart), tmp_path, group_column="patient")


@pytest.mark.parametrize("route", TRAINING)
@pytest.mark.parametrize(
    "number", [np.arange(300) + (np.arange(300) > 100), -10 * np.arange(300), np.arange(300) % 200]
)
def test_a_column_that_rises_or_falls_is_refused(route, number, tmp_path):
    with pytest.raises(RpbError, match=r"Column '(number|6)' numbers the rows"):
        route(noise(300).sort_values("label").assign(number=number), tmp_path)


def test_rising_dates_are_refused_only_if_the_labels_are_in_order_too(tmp_path):
    rows = noise(300)
    days = pd.date_range("2020-01-01", periods=300)
    as_file(rows.assign(day=days, hour=np.arange(300) % 24), tmp_path)
    with pytest.raises(RpbError, match="'day' numbers the rows"):
        as_file(rows.sort_values("label").assign(day=days), tmp_path)


def test_the_label_under_other_names_and_in_paths(tmp_path):
    rows = noise(300)
    names = rows.label.map({0: "cats", 1: "dogs"})
    with pytest.raises(RpbError, match="'kind' has one value for each class"):
        as_frame(rows.assign(kind=names), tmp_path)
    paths = [f"{name}/{i:03}.png" for i, name in enumerate(names)]
    with pytest.raises(RpbError, match="'picture' holds paths"):
        as_file(rows.assign(picture=paths), tmp_path, text_columns="picture")
    with pytest.raises(RpbError, match="holds paths"):
        data.prepare(data.from_arrays(["cats/a.heic", *paths[1:]], names))


def test_indexes_that_disagree_are_refused_by_every_route():
    rows = noise(60)
    x = rows[["x0"]]
    y = rows.label
    mixed = rows.label.sample(frac=1, random_state=0)
    for call in (
        lambda: data.from_arrays(x, mixed),
        lambda: data.from_arrays(x, y, x, mixed),
        lambda: data.from_arrays(x, y, groups=mixed),
        lambda: data.from_arrays(x, y, subgroups={"site": mixed}),
        lambda: data.from_arrays({"a": rows.x0, "b": mixed}, y.to_numpy()),
        lambda: rpb_jax.certify_predictions(y, mixed),
        lambda: rpb_jax.certify_predictions(y, {"a": y, "b": mixed}),
        lambda: rpb_jax.certify_predictions(rows.assign(prediction=y), subgroups=mixed),
        lambda: CertifiedClassifier("linear", preset="fast").fit(x, mixed),
    ):
        with pytest.raises(RpbError, match=r"indexes of .* disagree"):
            call()
    # Predictions that were put into a new series have lost their index, and keep their order.
    rpb_jax.certify_predictions(mixed[:40], pd.Series(mixed[:40].to_numpy()))


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_real_clean_tables_get_no_warning(name, tmp_path):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    for route in (as_file, as_array):
        route(frame.rename(columns={"target": "label"}), tmp_path)


@pytest.fixture
def messy(tmp_path):
    rows = noise(90, 2).assign(city=["Genève", "Rome", "Oslo"] * 30, day="2024-05-01", ref="r")
    lines = rows.assign(prediction=rows.label).to_csv(sep=";", index=False).splitlines()
    lines = ["Loans", *lines[:9], "", lines[0], ";;;;;;", *lines[9:], "# the end"]
    (tmp_path / "loans.csv").write_text("\n".join(lines), "cp1252")
    return tmp_path / "loans.csv", rows.label.value_counts()


def test_every_command_says_what_it_read_and_the_report_shows_it(messy, tmp_path, capsys):
    path, counts = messy
    rows = (
        "Rows: 95 found, 90 used, 5 left out (above the header: 1, blank: 2, the header again: 1, "
        "comments: 1)."
    )
    label = f"Label 'label': 2 classes, '0' ({counts[0]}), '1' ({counts[1]})."
    kinds = (
        "Columns: 2 numbers ('x0', 'x1'), 1 category ('city'), 1 date ('day'), 2 ignored "
        "('ref', 'prediction')."
    )
    model = "--model=linear", "--epochs=1", "--ignore_columns=ref,prediction"
    for command, workdir, flags, lines in (
        ("train", "run", ("--stages=1", "--json", *model), (rows, label, kinds)),
        ("verify", "run", (), (rows, label, kinds)),
        ("predict", "run", (f"--output={tmp_path}/p.csv",), ("95 found, 91 used", "3 ignored")),
        ("update", "stream", model, (rows, label, kinds)),
        ("certify", "scored", (), (rows, label, "1 prediction ('prediction'), 5 ignored")),
        ("verify", "scored", (), (rows, label)),
    ):
        assert rpb(command, f"--workdir={tmp_path / workdir}", f"--dataset={path}", *flags) == 0
        shown = [capsys.readouterr().err]
        if command in ("train", "update", "certify"):
            shown.append(html.unescape(rpb_jax.report(tmp_path / workdir).read_text("utf-8")))
        for line in (
            "Read 'loans.csv': text in cp1252",
            "split at ';', the header in row 2",
            *lines,
        ):
            assert all(line in text for text in shown), (command, line)
    assert rpb_jax.load_run(tmp_path / "run").reading.rows == 90


def test_a_reviewer_sees_the_warnings_and_what_was_declared(tmp_path):
    rows = pd.concat([noise(100)] * 2)
    data = rows.drop(columns="label"), ["typo", *rows.label.map({0: "no", 1: "yes"})[1:]]
    with pytest.warns(rpb_jax.RpbWarning, match="occurs once"):
        rpb_jax.train(data, "linear", method="holdout", workdir=tmp_path, copies="independent")
    page = rpb_jax.report(tmp_path).read_text("utf-8")
    assert "Reading the data gave 1 warning" in page and "occurs once" in page
    assert "equal rows are independent draws" in page
