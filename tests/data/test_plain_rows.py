import warnings

import numpy as np
import pandas as pd
import pytest

from rpb_jax import RpbError, data
from rpb_jax.data.encoding import plain_rows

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


def outcome(encoder, x):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            return encoder.encode_inputs(x).tolist(), [str(each.message) for each in heard]
        except RpbError as error:
            return str(error)


@pytest.fixture(scope="module")
def encoder():
    dataset = data.from_arrays(FRAME, np.arange(N) % 2)
    return data.prepare(dataset, n_reserved=300, bins=8).encoder


def test_the_short_cut_changes_no_input_warning_or_refusal(encoder, monkeypatch):
    plain = FRAME[(FRAME.city == "Oslo") & FRAME.Plan_Name.isin(["basic", "Basic"])]
    first = plain[:1]
    cases = [FRAME[i : i + 1] for i in range(40)] + [plain[:30], plain[:30].to_dict("list")]
    cases += [first.to_dict("list") | {name: [cell]} for name in FRAME for cell in ODD_CELLS]
    cases += [first.assign(gain=pd.Series([0.1], first.index, t)) for t in ("f4", "f8", "Float32")]
    cases += [first.drop(columns="age"), first.assign(AGE=1), first[:0], first.assign(other=None)]
    taken = sum(encoder._plain_rows.encode(x) is not None for x in cases)
    assert 10 < taken < len(cases) - 10
    quickly = [outcome(encoder, x) for x in cases]
    monkeypatch.setattr(plain_rows, "_MOST_ROWS", 0)
    assert quickly == [outcome(encoder, x) for x in cases]


def test_declared_markers_of_gaps_take_the_usual_way(tmp_path):
    FRAME.assign(label=np.arange(N) % 2)[["age", "label"]].drop_duplicates().to_csv(
        tmp_path / "t.csv", index=False
    )
    dataset = data.load(tmp_path / "t.csv", label_column="label", missing="20")
    encode = data.prepare(dataset).encoder.encode_inputs
    np.testing.assert_array_equal(encode({"age": [20]}), encode({"age": [None]}))
