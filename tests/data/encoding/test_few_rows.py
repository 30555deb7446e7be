"""A row that comes alone is encoded as it is among many."""

import warnings

import numpy as np
import pandas as pd
import pytest

from rpb_jax import RpbError, RpbWarning, data

N = 400
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "Plan_Name": RNG.choice(["basic", "Basic", " gold", "NA", "007", "7.0"], N),
        "age": RNG.integers(18, 90, N),
        "gain": RNG.choice([0, 0, 0, 0.1, np.nan, *RNG.normal(size=12)], N),
        "city": pd.Categorical(RNG.choice(["Oslo", "2024-01-01T00:00:00"], N)),
    }
)
ODD_CELLS = [None, np.nan, np.inf, 1e39, 2**60, True, 7, 0.1, np.float32(0.1), "", "7", "GOLD", "?"]


def outcome(encoder, x, rows):
    """The first rows' inputs, or the refusal."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RpbWarning)
        try:
            return encoder.encode_inputs(x)[:rows].tolist()
        except RpbError as error:
            return str(error)


@pytest.fixture(scope="module")
def encoder():
    dataset = data.from_arrays(FRAME, np.arange(N) % 2)
    return data.prepare(dataset, n_reserved=300, bins=8).encoder


def test_a_few_rows_get_the_inputs_and_refusals_that_many_get(encoder):
    first = FRAME[:1]
    frames = [FRAME[i : i + 1] for i in range(40)] + [FRAME[:30], FRAME[:30].astype(object)]
    frames += [first.assign(gain=pd.Series([0.1], first.index, t)) for t in ("f4", "f8", "Float32")]
    frames += [first.drop(columns="age"), first.assign(AGE=1), first[:0], first.assign(other=None)]
    for few in frames:
        many = dict(pd.concat([few] * 100).items())
        assert outcome(encoder, few, len(few)) == outcome(encoder, many, len(few))
    for few in (first.to_dict("list") | {name: [cell]} for name in FRAME for cell in ODD_CELLS):
        many = {name: cells * 100 for name, cells in few.items()}
        assert outcome(encoder, few, 1) == outcome(encoder, many, 1)


def test_declared_markers_are_gaps_in_a_single_row_too(tmp_path):
    FRAME.assign(label=np.arange(N) % 2)[["age", "label"]].drop_duplicates().to_csv(
        tmp_path / "t.csv", index=False
    )
    dataset = data.load(tmp_path / "t.csv", label_column="label", missing="20")
    encode = data.prepare(dataset).encoder.encode_inputs
    np.testing.assert_array_equal(encode({"age": [20]}), encode({"age": [None]}))
