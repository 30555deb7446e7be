"""Every route serves the function that was measured, and a row's answer depends on it alone."""

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning, data
from rpb_jax.estimator import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings("error::rpb_jax.RpbWarning")
HOLDOUT = {"model": "linear", "method": "holdout"}
X = np.random.default_rng(0).normal(size=(400, 2))
Y = 1 * (X[:, 0] > X[:, 1] + 1)


def encoder_of(x, y, bins=0, **options):
    fitted = data.prepare(data.from_arrays(x, y, **options), bins=bins, n_reserved=len(y) // 2)
    return data.Encoder.from_json(fitted.encoder.to_json())


class Layers(nn.Module):
    outputs: int = 2
    has_bias: bool = True

    @nn.compact
    def __call__(self, x):
        # The hidden layer is as wide as the last, and its name sorts after it.
        hidden = nn.relu(nn.Dense(2, name="z")(x))
        return nn.Dense(self.outputs, use_bias=self.has_bias)(hidden)


@pytest.mark.parametrize("model", [Layers(), Layers(outputs=1), Layers(has_bias=False)])
def test_parameters_hold_the_offsets_or_are_refused(model):
    run = rpb_jax.train((X, Y), model, method="holdout", class_weights={1: 9})
    inputs = run.encoder.encode_inputs(X)
    served = run.predict(X, outputs=True)

    def margins(logits):
        return logits[:, 0] if logits.shape[1] == 1 else np.diff(logits)[:, 0]

    plain = margins(model.apply(run.parameters(with_offsets=False), inputs))
    np.testing.assert_allclose(plain + np.log(9), margins(served), atol=1e-3)
    if model.has_bias:
        whole = model.apply(run.parameters(), inputs)
        np.testing.assert_allclose(margins(whole), margins(served), atol=1e-3)
    else:
        with pytest.raises(RpbError, match="does not end with a bias"):
            run.parameters()


@pytest.mark.parametrize("frequent", [0.3, 99_999_999.0])
@pytest.mark.parametrize("trained", [np.float32, np.float64])
def test_a_number_has_one_encoding_in_both_precisions(frequent, trained):
    x = np.c_[np.where(X[:, 1] > 0, frequent, X[:, 0]), X[:, 1]]
    x[::9, 0] = np.nextafter(x[::9, 0], 1)
    for as_given in (lambda x: x, lambda x: pd.DataFrame(x, columns=["a", "b"])):
        encode = encoder_of(as_given(x.astype(trained)), Y, bins=8).encode_inputs
        narrow = encode(as_given(x.astype(np.float32)))
        wide = encode(as_given(x))
        np.testing.assert_allclose(narrow, wide, atol=1e-4)
        assert any(np.array_equal(column, X[:, 1] > 0) for column in narrow.T)


def test_a_code_is_found_whatever_the_other_cells_and_its_precision():
    encode = encoder_of({"a": ["007", "0.3"] * 200}, Y, categorical_columns="a").encode_inputs
    alone = encode({"a": [7, float(np.float32(0.3))]})
    assert alone.tolist() == encode({"a": ["007", "0.3"]}).tolist()
    assert encode({"a": [7, "007"]}).tolist() == [alone[0].tolist()] * 2


def test_a_text_is_a_text_whatever_the_others_are():
    encode = encoder_of([f"note {i}" for i in range(400)], Y).encode_inputs
    for text in ("12", "photo.png", None):
        np.testing.assert_array_equal(encode([text])[0], encode([text, "a note"])[0])


def test_a_dates_trend_stops_near_the_training_range():
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(400) * 37 % 365, "D")
    encode = encoder_of({"day": days}, Y).encode_inputs
    seen = encode({"day": days})[:, 0]
    with pytest.warns(RpbWarning, match="2 of 2 dates in column 'day' lie outside"):
        far = encode({"day": ["1990-06-01", "2030-06-01"]})[:, 0]
    np.testing.assert_allclose(far, [seen.min(), seen.max()], atol=0.15)


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%Y-%m-%d"])
def test_other_rows_do_not_decide_the_order_of_day_and_month(layout):
    days = pd.date_range("2023-01-01", periods=400).strftime(layout)
    encode = encoder_of({"day": list(days)}, Y).encode_inputs
    with pytest.raises(RpbError, match=r"row [01], column 'day'.*--date_order"):
        encode({"day": ["02/10/2023", "12/31/2023"]})


def test_a_file_without_a_header_must_keep_its_width(tmp_path):
    rows = pd.DataFrame({"label": Y, "a": X[:, 0], "b": X[:, 1], "group": np.arange(400) // 2})

    def saved(frame):
        frame.to_csv(tmp_path / "t.csv", header=False, index=False)
        return tmp_path / "t.csv"

    options = {"header_row": 0, "label_column": 1, "group_column": 4}
    encode = data.prepare(data.load(saved(rows), **options)).encoder.encode_inputs
    assert encode(data.load_inputs(saved(rows), header_row=0)).shape == (400, 2)
    with pytest.raises(RpbError, match="only 3 columns, where the training file had 4"):
        encode(data.load_inputs(saved(rows.drop(columns="label")), header_row=0))
    with pytest.raises(RpbError, match="5 columns, where the training file had 4"):
        encode(data.load_inputs(saved(rows.reset_index()), header_row=0))


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": nn.Dense(2)}, {"feature_map": np.tanh, "never_saw_data": True}],
    ids=["built in", "own model", "feature map"],
)
def test_polars_columns_are_matched_by_name(settings, tmp_path):
    frame = pl.DataFrame(X, schema=["b", "a"])
    run = rpb_jax.train((frame, Y), workdir=tmp_path, **HOLDOUT | settings)
    own = {name: settings[name] for name in settings.keys() - {"never_saw_data"}}
    for each in (run, rpb_jax.load_run(tmp_path, **own)):
        for later in (frame.select("a", "b"), frame.to_pandas()[["a", "b"]], X, X.tolist()):
            np.testing.assert_array_equal(each.predict(later), run.predict(frame))
        with pytest.raises(RpbError, match="lacks the columns 'b'"):
            each.predict(frame.rename({"b": "c"}))
    rpb_jax.verify(tmp_path, (frame.select("a", "b"), Y), **own)


def test_polars_is_a_table_like_any_other():
    columns = {"a": X[:, 0], "city": ["Oslo", "Rome"] * 200, "label": Y}
    frames = pl.DataFrame(columns), pd.DataFrame(columns)
    datasets = (data.from_arrays(frame, None, label_column="label") for frame in frames)
    assert len({data.prepare(dataset).fingerprint for dataset in datasets}) == 1
    scored = frames[0].with_columns(prediction=pl.col("label"))
    assert rpb_jax.certify_predictions(scored, subgroup_columns="city").n == 400
    x = frames[0].drop("label")
    fitted = CertifiedClassifier("linear", preset="fast").fit(x, frames[0]["label"])
    np.testing.assert_array_equal(fitted.predict(x), fitted.predict(x.to_pandas()))


class Reader(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(2)(nn.Embed(10, 4)(tokens).mean(1))


def test_a_token_past_the_vocabulary_is_named():
    tokens = np.random.default_rng(0).integers(10, size=(200, 8))
    labels = tokens[:, 0] % 2
    cause = "NaN .* past its vocabulary"
    run = rpb_jax.train((tokens, labels), Reader(), method="holdout")
    tokens[3::10, 1] = 10
    with pytest.warns(RpbWarning, match=f"20 rows, from row 3 on .*{cause}"):
        run.predict(tokens)
    for preset in ("fast", "tight"):
        with pytest.raises(RpbError, match=cause):
            rpb_jax.train((tokens, labels), Reader(), method="holdout", preset=preset)
    with pytest.warns(RpbWarning, match=cause):
        rpb_jax.streams.update(jax.random.key(0), rpb_jax.streams.start(Reader()), (tokens, labels))
