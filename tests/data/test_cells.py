"""Labels, category codes and dates keep their meaning."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rpb_jax import RpbError, RpbWarning, data

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*repeat another one")

N = 600
Y = np.arange(N) % 2
DAYS = [datetime.date(2023, 1, 1) + datetime.timedelta(i) for i in range(N)]


def stored_encoder(dataset, **settings):
    record = data.prepare(dataset, **settings).encoder.to_json()
    return data.Encoder.from_json(json.loads(json.dumps(record)))


def as_csv(cells, name="a"):
    return f"{name},label\n" + "".join(f'"{cell}",{i % 2}\n' for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    "labels",
    [
        np.float32([0.1, 0.2]),
        np.array([" <=50K", " >50K"]),
        np.array(["1E2", "100", "007", "7", "NA", "true", "1"]),
        np.array([2**63 + 1, 2**63], np.uint64),
    ],
)
def test_labels_come_back_as_they_were_given(labels):
    y = np.resize(labels, N)
    encoder = stored_encoder(data.from_arrays(np.arange(N), y))
    assert len(encoder.classes) == len(labels)
    np.testing.assert_array_equal(encoder.decode_labels(encoder.encode_labels(y)), y, strict=True)


def test_labels_match_across_formats():
    floats = data.from_arrays(np.arange(4), np.float32([0.1, 0.2] * 2))
    assert stored_encoder(floats).encode_labels(["0.2", 0.1]).tolist() == [1, 0]
    assert sorted(data.prepare(floats, classes=[0.1, 0.2]).train.labels) == [0, 0, 1, 1]
    spaced = stored_encoder(data.from_arrays(np.arange(4), [" no", " yes", "1", "1.0"]))
    assert spaced.encode_labels(["yes", 1]).tolist() == [1, 2]
    stray = stored_encoder(data.from_arrays(np.arange(3), [" a", "a", "b "]))
    assert stray.classes == ("a", "b ") and stray.encode_labels([" a", "b"]).tolist() == [0, 1]


def test_na_is_a_class_where_the_source_or_the_user_says_so(save, tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "label": ["NA", "EU"]}), tmp_path / "t.parquet")
    assert data.load(tmp_path / "t.parquet").y.tolist() == ["NA", "EU"]
    assert data.load(save("a,label\n1,NA\n2,EU\n"), missing="").y.tolist() == ["NA", "EU"]


def test_measurements_in_a_file_are_no_classes(save):
    path = save("a,label\n" + "".join(f"1,{i / 10:.2f}\n" for i in range(100)))
    with pytest.raises(RpbError, match="look like measurements"):
        data.prepare(data.load(path))


@pytest.mark.parametrize("in_file", [False, True])
def test_codes_keep_their_identity(save, in_file):
    codes = ["007", "7", "1E2", "100", "1.1", "1.10", str(2**60), str(2**60 + 1), "NA", ""]
    column = {"a": codes * 60}
    dataset = (
        data.load(save(as_csv(column["a"])), categorical_columns="a")
        if in_file
        else data.from_arrays(column, Y, categorical_columns="a")
    )
    encoder = stored_encoder(dataset, n_reserved=N)
    encoded = encoder.encode_inputs({"a": codes})
    np.testing.assert_array_equal(encoded @ encoded.T, np.eye(10))
    np.testing.assert_array_equal(encoder.encode_inputs({"a": [7.0, None]}), encoded[[1, 9]])


def test_na_beside_empty_cells_is_a_category_and_alone_it_is_the_gap(save):
    both = stored_encoder(data.load(save(as_csv(["EU", "NA", ""] * 200))))
    assert both.encode_inputs({"a": ["EU", "NA", None]}).tolist() == np.eye(3).tolist()
    from_r = data.prepare(data.load(save(as_csv(["EU", "NA"] * 300))))
    with_nulls = data.prepare(data.from_arrays({"a": ["EU", None] * 300}, Y))
    assert (from_r.fingerprint, from_r.encoder) == (with_nulls.fingerprint, with_nulls.encoder)


def test_a_number_finds_the_code_whose_spelling_it_lost(save):
    dataset = data.load(save(as_csv(["01", "2.50"] * 300)), categorical_columns="a")
    assert stored_encoder(dataset).encode_inputs({"a": [2.5, 1]}).tolist() == [[0, 1], [1, 0]]


def test_pandas_types(tmp_path):
    pd = pytest.importorskip("pandas")
    values = np.arange(N) % 3
    bands = pd.cut(values, [-1, 0, 1, 2])
    frame = pd.DataFrame({"code": pd.Categorical(values), "span": bands.astype("interval")})
    frame["wait"] = pd.to_timedelta(np.arange(N) % 7, unit="s").as_unit("s")
    frame.assign(label=Y).to_parquet(tmp_path / "t.parquet")
    encoder = stored_encoder(data.load(tmp_path / "t.parquet"))
    assert encoder == stored_encoder(data.from_arrays(frame, Y))
    code, span, _ = encoder.to_json()["inputs"]["columns"]
    assert code["categories"] == ["0", "1", "2"]
    assert span["categories"] == ["(-1, 0]", "(0, 1]", "(1, 2]"]
    other = frame.assign(
        code=pd.arrays.SparseArray(values), span=bands, wait=frame["wait"].dt.as_unit("ns")
    )
    np.testing.assert_array_equal(encoder.encode_inputs(other), encoder.encode_inputs(frame))
    assert data.from_arrays(values, bands).y[0] == "(-1, 0]"


def test_far_more_unknown_categories_than_in_training_get_a_warning():
    encoder = stored_encoder(data.from_arrays({"city": ["Oslo", "Rome"] * 300}, Y))
    encoder.encode_inputs({"city": ["Oslo"] * 95 + ["Bern"] * 5})
    with pytest.warns(RpbWarning, match="50 of 100 cells of column 'city' are unknown.*'Roma'"):
        encoder.encode_inputs({"city": ["Oslo", "Roma"] * 50})
    tail = {"word": [f"w{i}" for i in np.random.default_rng(0).zipf(1.3, N)]}
    stored_encoder(data.from_arrays(tail, Y)).encode_inputs(tail)


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("1970-02-03", 33),
        ("1970/2/3", 33),
        ("3.2.1970", 33),
        ("03-Feb-70", 33),
        ("03FEB1970", 33),
        ("Tuesday, February 3rd, 1970", 33),
        ("1970-02", 31),
        ("1970-02-03T06:00:00Z", 33.25),
        ("1970-02-03 08:00:00.000+02:00", 33.25),
        ("2/2/1970 6:00 PM", 32.75),
        ("2/2/1970 12:00 AM", 32),
        ("1970-02-30", np.nan),
        ("1.2.10", np.nan),
        ("12 Main 2020", np.nan),
    ],
)
@pytest.mark.filterwarnings("ignore:.*repeat another one")
def test_spellings_of_a_date(text, days):
    for order in ("dmy", "mdy"):
        dataset = data.from_arrays({"a": [text] * N}, Y, date_order=order)
        (stored,) = data.prepare(dataset).encoder.to_json()["inputs"]["columns"]
        np.testing.assert_equal(stored["mean"] if stored.get("kind") == "date" else np.nan, days)


@pytest.mark.parametrize("layout", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y"])
def test_dates_are_numbers_in_every_spelling(save, shuffle, encoded, layout):
    typed = data.prepare(data.from_arrays({"a": DAYS}, Y))
    path = save(as_csv(day.strftime(layout) for day in DAYS))
    np.testing.assert_array_equal(encoded(data.prepare(data.load(path)))[0], encoded(typed)[0])
    order = "mdy" if layout.startswith("%m") else "dmy"
    x = typed.encoder.encode_inputs(data.load_inputs(path, date_order=order))
    np.testing.assert_array_equal(x[shuffle(N)], encoded(typed)[0])
    assert x.shape[1] == 5 and np.all(np.diff(x[:, 0]) > 0)
    np.testing.assert_allclose(x[7:, [2, 4]], x[:-7, [2, 4]], atol=1e-6)
    np.testing.assert_allclose(x[365:, [1, 3]], x[:-365, [1, 3]], atol=0.01)


def test_timestamps_have_the_fingerprint_of_their_text(save):
    times = [datetime.datetime(2024, 1, 1) + datetime.timedelta(hours=6 * i) for i in range(N)]
    typed = data.prepare(data.from_arrays({"a": times}, Y))
    assert data.prepare(data.load(save(as_csv(times)))).fingerprint == typed.fingerprint
    assert typed.train.input_shape == (7,)


def test_day_and_month_in_doubt_are_refused(save):
    encoder = stored_encoder(data.from_arrays({"a": DAYS}, Y))
    path = save(as_csv(["1/2/2024"]))
    with pytest.raises(RpbError, match=r"row 2, column 'a': the date '1/2/2024'.*--date_order"):
        encoder.encode_inputs(data.load_inputs(path))
    np.testing.assert_array_equal(
        encoder.encode_inputs(data.load_inputs(path, date_order="mdy")),
        encoder.encode_inputs({"a": ["2024-01-02"]}),
    )


def test_later_rows_never_settle_the_order_of_day_and_month(save, shuffle):
    cells = np.full(N, "01/02/2024")
    cells[shuffle(N)[-1]] = "31/12/2024"
    with pytest.raises(RpbError, match="may have the day or the month first"):
        data.prepare(data.load(save(as_csv(cells))))
    cells[shuffle(N)[0]] = "12/31/2024"
    with pytest.raises(RpbError, match="'31/12/2024' does not have the order mdy"):
        data.prepare(data.load(save(as_csv(cells))))


def test_a_cell_that_is_no_date_is_a_gap():
    encoder = stored_encoder(data.from_arrays({"a": DAYS}, Y))
    with pytest.warns(RpbWarning, match="'45000' is not a date and counts as missing"):
        assert not encoder.encode_inputs({"a": [45000, None]}).any()
