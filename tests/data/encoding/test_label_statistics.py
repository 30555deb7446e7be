"""Label statistics: what they know, whose labels they may see, and how they are stored."""

import json

import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError, data
from tests.helpers import hold_shuffle

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
N = 9000
FIRST = 5400


def shops(seed=0, n=N, kinds=400):
    """A label that each of many shops mostly decides, and a column of noise."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(kinds, size=n)
    y = (np.random.default_rng(1).random(kinds) < 0.5)[shop] ^ (rng.random(n) < 0.05)
    return {"shop": [f"shop {i}" for i in shop], "size": rng.normal(size=n)}, y, shop


def prepare_sample(x, y, regression=False, n_reserved=FIRST, **options):
    settings = {
        "n_reserved": n_reserved,
        "bins": 8,
        "label_statistics": True,
        "regression": regression,
    }
    return data.prepare(data.from_arrays(x, y, **options), **settings)


def statistics(sample):
    return [each["columns"] for each in sample.encoder.to_json()["inputs"].get("statistics", ())]


def means(examples, positions):
    x, y = examples.take(np.asarray(positions))
    return x[:, -2], y


@pytest.fixture
def rows_stay_in_order(monkeypatch):
    hold_shuffle(monkeypatch)


def test_hundreds_of_categories_are_learnt_stored_and_measured_again(tmp_path):
    x, y, _ = shops()
    settings = {"preset": "tight", "method": "holdout"}
    run = rpb_jax.train((x, y), workdir=tmp_path, **settings)
    without = rpb_jax.train((x, y), label_statistics=False, **settings)
    assert run.certificate.tightest < 0.13 < 0.25 < without.certificate.tightest
    assert any("label statistics" in sentence for sentence in run.certificate.assumptions)
    assert rpb_jax.verify(tmp_path, (x, y)).tightest == run.certificate.tightest
    fresh, labels, _ = shops(seed=5)
    answers = rpb_jax.load_run(tmp_path).predict(fresh)
    assert np.array_equal(answers, run.predict(fresh))
    assert np.mean(answers != labels) < run.certificate.tightest
    # What was measured, on the first rows too, is what predicts.
    assert run.certificate.train_error == pytest.approx(np.mean(run.predict(x) != y))


def test_whole_numbers_are_codes_only_if_their_size_does_not_say_as_much():
    x, y, shop = shops()
    assert statistics(prepare_sample({"shop": shop * 7, "size": x["size"]}, y)) == [["shop"]]
    smooth = np.random.default_rng(0).random(N) < shop / 400
    assert statistics(prepare_sample({"shop": shop, "size": x["size"]}, smooth)) == []
    assert statistics(prepare_sample({"shop": shop + 0.5}, y)) == []


def test_a_pair_of_columns_gets_a_statistic_if_neither_tells_anything_alone():
    rng = np.random.default_rng(0)
    month = rng.integers(12, size=N)
    day = rng.integers(20, size=N)
    stormy = (rng.random((12, 20)) < 0.5)[month, day]
    sample = prepare_sample({"month": month, "day": day.astype(str), "other": day[::-1]}, stormy)
    assert statistics(sample) == [["day", "month"]]
    inputs, labels = means(sample.train, range(FIRST, N))
    assert abs(np.corrcoef(inputs, labels)[0, 1]) > 0.95


def test_a_regression_and_many_classes_get_statistics():
    x, _, shop = shops()
    prices = np.random.default_rng(2).normal(1e6, 1e3, size=400)[shop]
    inputs, labels = means(
        prepare_sample(x, prices, regression=True, assume="known:shop").train, range(FIRST, N)
    )
    assert np.corrcoef(inputs, labels)[0, 1] > 0.95
    sample = prepare_sample(x, shop % 7, assume="known:shop")
    inputs, labels = sample.train.take(np.arange(FIRST, N))
    assert len(set(zip(inputs[:, -8:-1].argmax(1).tolist(), labels.tolist(), strict=True))) < 15


def test_noise_and_the_default_slice_get_none():
    x, y, _ = shops()
    assert statistics(prepare_sample(x, np.random.default_rng(3).permutation(y))) == []
    dataset = data.from_arrays(*shops(kinds=30)[:2])
    assert statistics(data.prepare(dataset, label_statistics=True)) == []


def test_later_rows_leave_the_encoder_as_it_is(rows_stay_in_order):
    x, y, _ = shops()
    other, _, _ = shops(seed=9, kinds=5000)
    changed = {name: [*x[name][:FIRST], *other[name][FIRST:]] for name in x}
    flipped = np.r_[y[:FIRST], ~y[FIRST:]]
    sample = prepare_sample(x, y)
    assert (
        statistics(sample)
        and sample.encoder.to_json() == prepare_sample(changed, flipped).encoder.to_json()
    )
    y[FIRST - 1] ^= True
    assert sample.encoder.to_json() != prepare_sample(x, y).encoder.to_json()


def test_a_row_is_trained_on_without_its_own_label_and_measured_with_all(rows_stay_in_order):
    x, y, _ = shops()
    before = prepare_sample(x, y)
    y[7] ^= True
    after = prepare_sample(x, y)
    assert means(after.rows, [7])[0] == pytest.approx(means(before.rows, [7])[0], abs=0.02)
    assert abs(means(after.train, [7])[0] - means(before.train, [7])[0]) > 0.3
    later = np.arange(FIRST, N)
    assert np.array_equal(after.rows.take(later)[0], after.train.take(later)[0])
    assert np.array_equal(after.train.take(np.arange(N))[0], after.encoder.encode_inputs(x))


def test_the_rows_of_a_group_tell_nothing_about_each_other():
    x, y, shop = shops(n=27000, kinds=2000)
    assert statistics(prepare_sample(x, y, n_reserved=18000)) == [["shop"]]
    assert statistics(prepare_sample(x, y, n_reserved=1400, groups=shop)) == []


def test_gaps_are_a_value_and_unknown_values_are_average():
    x, y, shop = shops()
    x["shop"] = [None if i < 20 else name for i, name in zip(shop, x["shop"], strict=True)]
    encoder = prepare_sample(x, y | (shop < 20)).encoder
    gap, unknown = encoder.encode_inputs({"shop": [None, "new"], "size": [0.0, 0.0]})[:, -2]
    assert abs(gap) > 2 and unknown == 0


@pytest.mark.parametrize(
    "damage", [{"columns": ["size"]}, {"inputs": [0.5]}, {"cells": [[3, 1]]}, {"codes": []}]
)
def test_a_damaged_statistic_is_refused(damage):
    encoder = prepare_sample(*shops()[:2]).encoder
    record = json.loads(json.dumps(encoder.to_json()))
    assert data.Encoder.from_json(record) == encoder
    record["inputs"]["statistics"][0] |= damage
    with pytest.raises(RpbError, match="damaged"):
        data.Encoder.from_json(record)


def test_the_pilot_drops_a_statistic_that_only_repeats_another_column(tmp_path):
    rng = np.random.default_rng(0)
    shop = rng.integers(400, size=N)
    level = rng.normal(size=400)[shop]
    x = {"shop": shop * 7, "level": level, "size": rng.normal(size=N)}
    y = (level > 0).astype(int) + (level + x["size"] > 0)
    assert statistics(prepare_sample(x, y))
    run = rpb_jax.train((x, y), preset="tight", method="holdout", workdir=tmp_path)
    assert not statistics(run) and rpb_jax.verify(tmp_path, (x, y))
