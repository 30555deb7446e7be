"""Stored encoders at prediction time."""

import copy
import json

import numpy as np
import pyarrow as pa
import pytest

from rpb_jax import RpbError, data

# Format 1 as it was released: every later release must read these two.
TABLE = {
    "format_version": 1,
    "inputs": {
        "kind": "table",
        "columns": [
            {"name": "net age", "marks_gaps": True, "mean": 40.0, "scale": 10.0},
            {"name": "city", "marks_gaps": False, "categories": ["Oslo", "Rome"]},
        ],
        "missing": None,
    },
    "classes": ["no", "yes"],
}
IMAGES = {
    "format_version": 1,
    "inputs": {"kind": "pixels", "shape": [2, 3, 1], "mean": [1.0], "scale": [2.0]},
    "classes": [5, -7, 2**62 + 1],
}


def test_table_is_encoded_by_column_name():
    encoder = data.Encoder.from_json(TABLE)
    rows = {
        "extra": [np.inf] * 3,
        "tags": [[1]] * 3,
        "CITY": ["Rome", "oslo", "Bern"],
        "Net_Age": [50, None, 1e9],
    }
    expected = [[1, 0, 0, 1], [0, 1, 1, 0], [10, 0, 0, 0]]
    assert encoder.encode_inputs(rows).tolist() == expected
    assert encoder.encode_inputs(pa.table(rows)).tolist() == expected
    assert encoder.to_json() == TABLE
    with pytest.raises(RpbError, match="lacks the columns 'net age'"):
        encoder.encode_inputs({"city": ["Rome"]})
    with pytest.raises(RpbError, match="takes a table"):
        encoder.encode_inputs(np.zeros((1, 4)))


def test_single_row_of_a_file(tmp_path):
    (tmp_path / "new.csv").write_text("Applicants\ncity;net age;label\nRome;42,5;\n")
    x = data.load_inputs(tmp_path / "new.csv", label_column="label", ignore_columns="id")
    assert data.Encoder.from_json(TABLE).encode_inputs(x).tolist() == [[0.25, 0, 0, 1]]


def test_arrays_fit_by_shape():
    encoder = data.Encoder.from_json(IMAGES)
    pixels = np.arange(6, dtype=np.uint8)
    for shape in [(1, 6), (1, 2, 3), (1, 2, 3, 1)]:
        x = encoder.encode_inputs(pixels.reshape(shape))
        np.testing.assert_array_equal(x, (np.arange(6).reshape(1, 2, 3, 1) - 1) / 2)
    for shape in [(1, 3, 2), (2, 3), (6,)]:
        with pytest.raises(RpbError, match=r"of shape \(n, 2, 3, 1\)"):
            encoder.encode_inputs(pixels.reshape(shape))
    with pytest.raises(RpbError, match="0 to 255"):
        encoder.encode_inputs(pixels[None] / 255)


def test_labels_come_back_as_the_users_own():
    encoder = data.Encoder.from_json(IMAGES)
    assert encoder.encode_labels(["-7", 5.0, 2**62 + 1]).tolist() == [1, 0, 2]
    assert encoder.decode_labels(np.array([2, 1])).tolist() == [2**62 + 1, -7]
    with pytest.raises(RpbError, match="from 0 to 2"):
        encoder.decode_labels(np.array([-1]))


def test_examples_follow_the_given_order():
    encoder = data.Encoder.from_json(TABLE)
    rows = {"city": ["Oslo"] * 3, "net age": [40, 50, 60]}
    x, y = encoder.examples(rows, ["no", "no", "yes"], np.array([2, 0, 1])).take(np.arange(2))
    assert (x[:, 0].tolist(), y.tolist()) == ([2, 0], [1, 0])
    x, y = encoder.examples(rows).take(np.arange(0))
    assert (x.shape, y.dtype) == ((0, 4), np.int32)
    with pytest.raises(RpbError, match="3 inputs but 1 labels"):
        encoder.examples(rows, ["no"])


@pytest.mark.parametrize("scaling", ["auto", "none"])
@pytest.mark.parametrize("y", [[True, False], [0.5, 1.5], np.array([b"a", b"b"])])
def test_json_round_trip(scaling, y):
    x = np.random.default_rng(0).normal(size=(20, 2, 3))
    encoder = data.prepare(data.from_arrays(x, np.tile(y, 10)), scaling=scaling).encoder
    assert data.Encoder.from_json(json.loads(json.dumps(encoder.to_json()))) == encoder


@pytest.mark.parametrize(
    ("record", "damage", "message"),
    [
        (TABLE, lambda r: r.update(format_version=6), "upgrade"),
        (TABLE, lambda r: r.pop("classes"), "classes"),
        (TABLE, lambda r: r.update(classes=["a", "a"]), "different"),
        (TABLE, lambda r: r["inputs"]["columns"][0].update(scale=0), "scale"),
        (TABLE, lambda r: r["inputs"]["columns"].append(3), "columns"),
        (IMAGES, lambda r: r["inputs"].update(kind="audio"), "kind"),
        (IMAGES, lambda r: r["inputs"].update(mean=[float("nan")]), "mean"),
        (IMAGES, lambda r: r["inputs"].update(shape=[-1]), "shape"),
    ],
)
def test_damaged_encoder_is_refused(record, damage, message):
    record = copy.deepcopy(record)
    damage(record)
    with pytest.raises(RpbError, match=message):
        data.Encoder.from_json(record)
