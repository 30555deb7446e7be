"""The piecewise-linear encoding of numbers."""

import json

import numpy as np
import pytest

from rpb_jax.data.encoding import numbers
from rpb_jax.data.table import Column
from rpb_jax.errors import RpbError


def encoded(feature, values):
    out = np.full((len(values), feature.width), np.nan, np.float32)
    feature.write(Column.of_numbers("x", np.array(values, float)), np.arange(len(values)), out)
    return out


def test_ramps_rise_across_their_quantile_bins():
    fitted = np.append(np.arange(101.0), np.nan)
    feature = numbers.fit_numeric("x", fitted, 4)
    assert feature.edges == (0, 25, 50, 75, 100)
    low, middle, high, gap = encoded(feature, [-7, 60, 1e30, np.nan])
    # The score and the gap indicator come first. Four ramps have a height of 3/√4 each.
    np.testing.assert_allclose((middle - low)[2:], [1.5, 1.5, 0.6, 0], atol=1e-6)
    np.testing.assert_allclose((high - low)[2:], 1.5, atol=1e-6)
    assert gap.tolist() == [0, 1, 0, 0, 0, 0]
    np.testing.assert_allclose(encoded(feature, fitted)[:, 2:].mean(0), 0, atol=1e-3)


def test_a_spiky_column_keeps_its_bins_and_marks_its_frequent_values():
    feature = numbers.fit_numeric("x", np.r_[np.zeros(5000), np.arange(1.0, 301), [77.0] * 20], 8)
    assert len(feature.edges) >= 8
    assert feature.spikes == (0, 77)
    assert encoded(feature, [0, 76, 77])[:, -2:].tolist() == [[1, 0], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("values", "bins"), [(range(100), 0), ([0, 1] * 50, 8), (range(10), 8), ([np.nan] * 50, 8)]
)
def test_where_bins_add_nothing_the_score_stands_alone(values, bins):
    feature = numbers.fit_numeric("x", np.array(values, float), bins)
    assert set(feature.to_json()) == {"name", "marks_gaps", "mean", "scale"}


def test_wide_data_get_fewer_bins_or_none():
    assert [numbers.bins_for_each(24, columns) for columns in (10, 100, 384)] == [24, 6, 0]


def test_a_stored_feature_comes_back_unless_it_is_damaged():
    feature = numbers.fit_numeric("x", np.random.default_rng(0).normal(size=200), 8)
    record = json.loads(json.dumps(feature.to_json()))
    assert numbers.numeric_from_json(record) == feature
    for change in ({"edges": record["edges"][::-1]}, {"centers": [0.5]}):
        with pytest.raises(RpbError, match="damaged"):
            numbers.numeric_from_json(record | change)
