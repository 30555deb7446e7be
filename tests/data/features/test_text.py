"""Columns of text, by hashed n-grams or by a function."""

import zlib

import numpy as np
import pytest

from rpb_jax import RpbError, data

TEXTS = [f"{word} film, number {i}" for i in range(20) for word in ("a fine", "an awful")]
LABELS = ["good", "bad"] * 20
AGES = [20 + i * 7 % 31 for i in range(40)]


def lengths(texts):
    return np.array([[len(text), text.count("0")] for text in texts], float)


def test_hashed_ngrams_are_as_stored_runs_expect():
    sample = data.prepare(data.from_arrays(TEXTS, LABELS))
    expected = np.zeros(4096)
    for ngram in ("hi", "!", "hi !", "#<hi", "#hi>", "#<hi>", "#<!>"):
        code = zlib.crc32(ngram.encode())
        expected[code // 2 % 4096] += (-1) ** code * 16 / np.sqrt(7)
    encoded = sample.encoder.encode_inputs(["Hi!", ""])
    np.testing.assert_allclose(encoded, [expected, 0 * expected], rtol=1e-6)


def test_text_stands_beside_other_columns(tmp_path, restored):
    lines = (f'"{t}",{age},{y}' for t, age, y in zip(TEXTS, AGES, LABELS, strict=True))
    (tmp_path / "reviews.csv").write_text("\n".join(["Review,age,label", *lines]))
    encoder = data.prepare(data.load(tmp_path / "reviews.csv", text_columns="review")).encoder
    assert encoder.columns == ("age", "review") and restored(encoder) == encoder
    encoded = restored(encoder).encode_inputs({"review": TEXTS, "age": AGES})
    alone = data.prepare(data.from_arrays(TEXTS, LABELS)).encoder.encode_inputs(TEXTS)
    np.testing.assert_array_equal(encoded[:, 1:], alone)
    assert np.corrcoef(encoded[:, 0], AGES)[0, 1] > 0.999
    with pytest.raises(RpbError, match="lacks the columns 'review'"):
        encoder.encode_inputs({"age": AGES})


def test_each_column_gets_its_own_features():
    frame = {"title": [text[:9] for text in TEXTS], "body": TEXTS}
    dataset = data.from_arrays(frame, LABELS, text_columns=["title", "body"])
    encoder = data.prepare(dataset, feature_map=lengths, scaling="none").encoder
    encoded = encoder.encode_inputs({"title": ["ab", None], "body": ["100", "x"]})
    np.testing.assert_array_equal(encoded, [[3, 2, 2, 0], [1, 0, 0, 0]])


def test_a_text_is_never_read_as_a_number_or_a_gap(tmp_path):
    odd = ["1,000", "1.000,5", "007", "None", "1e999", "2020-01-02"]
    dataset = data.from_arrays({"note": odd + TEXTS[6:]}, LABELS, text_columns="note")
    encoder = data.prepare(dataset, feature_map=lengths, scaling="none").encoder
    (tmp_path / "new.csv").write_text("\n".join(["note,id", *(f'"{text}",1' for text in odd)]))
    for inputs in (odd, {"note": odd}, data.load_inputs(tmp_path / "new.csv")):
        np.testing.assert_array_equal(encoder.encode_inputs(inputs), lengths(odd))


def test_a_table_needs_its_text_columns_named():
    frame = {"review": TEXTS, "age": AGES}
    with pytest.raises(RpbError, match="--text_columns, among 'age', 'review'"):
        data.prepare(data.from_arrays(frame, LABELS), feature_map=lengths)
    with pytest.raises(RpbError, match="no column 'body'"):
        data.from_arrays(frame, LABELS, text_columns="body")
