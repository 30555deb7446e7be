"""The piecewise-linear encoding of numbers."""

import json

import numpy as np
import pytest

from rpb_jax import RpbError, data


def fit_encoder(values, bins, columns=1):
    """The encoder of a table with these numbers, and the stored form of its first column."""
    table = {f"x{i}": np.array(values, float) for i in range(columns)}
    dataset = data.from_arrays(table, np.arange(len(values)) % 2)
    encoder = data.prepare(dataset, bins=bins, n_reserved=len(values)).encoder
    return encoder, encoder.to_json()["inputs"]["columns"][0]


def encode_values(encoder, values):
    return encoder.encode_inputs({"x0": np.array(values, float)})


def test_ramps_rise_across_their_quantile_bins():
    values = np.append(np.arange(101.0), np.nan)
    encoder, stored = fit_encoder(values, 4)
    assert stored["edges"] == [4.5, 25.5, 50.5, 74.5, 95.5]  # None is one row's value.
    low, middle, high, gap = encode_values(encoder, [-7, 60, 1e30, np.nan])
    # The score and the gap indicator come first. Four ramps have a height of 3/√4 each.
    np.testing.assert_allclose((middle - low)[2:], [1.5, 1.5, 1.5 * 9.5 / 24, 0], atol=1e-6)
    np.testing.assert_allclose((high - low)[2:], 1.5, atol=1e-6)
    assert gap.tolist() == [0, 1, 0, 0, 0, 0]
    np.testing.assert_allclose(encode_values(encoder, values)[:, 2:].mean(0), 0, atol=1e-3)


def test_a_spiky_column_keeps_its_bins_and_marks_its_frequent_values():
    encoder, stored = fit_encoder(np.r_[np.zeros(5000), np.arange(1.0, 301), [77.0] * 20], 8)
    assert len(stored["edges"]) >= 8
    assert stored["spikes"] == [0, 77]
    assert encode_values(encoder, [0, 76, 77])[:, -2:].tolist() == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("values", "bins"), [(range(100), 0), ([0, 1] * 50, 8), (range(10), 8), ([np.nan] * 50, 8)]
)
def test_where_bins_add_nothing_the_score_stands_alone(values, bins):
    assert set(fit_encoder(values, bins)[1]) == {"name", "marks_gaps", "mean", "scale"}


def test_wide_data_get_fewer_bins_or_none():
    values = np.random.default_rng(0).normal(size=400)
    stored = [fit_encoder(values, 24, columns)[1] for columns in (10, 100, 384)]
    assert [len(each.get("centers", ())) for each in stored] == [24, 6, 0]


def test_a_stored_feature_comes_back_unless_it_is_damaged():
    encoder, stored = fit_encoder(np.random.default_rng(0).normal(size=200), 8)
    record = json.loads(json.dumps(encoder.to_json()))
    assert data.Encoder.from_json(record) == encoder
    for change in ({"edges": stored["edges"][::-1]}, {"centers": [0.5]}):
        record["inputs"]["columns"] = [stored | change]
        with pytest.raises(RpbError, match="damaged"):
            data.Encoder.from_json(record)
