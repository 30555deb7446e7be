"""The ONNX file: that it is the certified classifier, and what is refused."""

import json

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import rpb_jax
from rpb_jax import RpbError, streams
from tests.helpers import BUILT_IN_MODELS, ROOT, rpb

pytestmark = pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
BRIEF = {"method": "holdout", "epochs": 1}


def served(path, feeds):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def feeds_of(frame):
    feeds = {name: frame[name].to_numpy(float) for name in ("Income", "gain", "code")}
    feeds |= {name: frame[name].fillna("").to_numpy(object) for name in ("Branch Name", "region")}
    return feeds | {"opened": (frame.opened - np.datetime64(0, "s")).dt.total_seconds().to_numpy()}


def arrays(n=200, shape=(4,)):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, *shape)), rng.integers(3, size=n)


def test_a_table_model_answers_as_predict_does_at_any_batch_size(aimed, loans, tmp_path):
    run = rpb_jax.load_run(aimed)
    fresh = loans(seed=4)
    path = tmp_path / "model.onnx"
    assert len(run.encoder.to_json()["inputs"]["statistics"]) >= 2
    fresh.loc[:200, "region"] = " NORTH   "
    fresh.loc[100:300, "Branch Name"] = "new"
    fresh.loc[200:400, "opened"] = None
    fresh.loc[300:500, "code"] = 5
    assert rpb("export", f"--workdir={aimed}", f"--output={path}") == 0
    onnx.checker.check_model(path, full_check=True)
    found = served(path, feeds_of(fresh))
    assert next(iter(found)) == "label" and np.array_equal(found["label"], run.predict(fresh))
    assert np.allclose(found["probabilities"], run.predict_proba(fresh), atol=1e-4)
    assert np.array_equal(found["answered"], run.answered(fresh))
    assert np.array_equal(found["label_set"], run.predict_set(fresh))
    for n in (0, 1):
        assert served(path, feeds_of(fresh[:n]))["label"].tolist() == found["label"][:n].tolist()
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert metadata["certificate"] == run.certificate.to_json()
    kinds = {each["name"]: each["kind"] for each in json.loads(metadata["inputs"])}
    assert (kinds["Income"], kinds["region"], kinds["opened"]) == ("numbers", "categories", "dates")
    done = rpb_jax.export(aimed, path, aimed.parent / "loans.csv")
    assert (done.rows, done.near_ties, set(done.inputs)) == (6000, 0, feeds_of(fresh).keys())


def test_no_built_in_model_is_left_out():
    with pytest.raises(RpbError, match=f"one of {', '.join(BUILT_IN_MODELS)} or"):
        rpb_jax.train(arrays(), "another", **BRIEF)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] if "_" in n else []) for n in BUILT_IN_MODELS]
)
def test_every_built_in_model_is_exported_for_pictures(name, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(120, 16, 17, 3), dtype=np.uint8)
    y = arrays(120)[1]
    run = rpb_jax.train((x, y), name, **BRIEF)
    rpb_jax.export(run, tmp_path / "m.onnx")
    found = served(tmp_path / "m.onnx", {"x": x.astype(float)})
    assert np.allclose(found["outputs"], run.predict(x, outputs=True), atol=1e-4)


def test_offsets_a_drawn_network_and_bins_of_an_array_are_in_the_file(tmp_path):
    x, y = arrays(600)
    x[::7, 1] = np.nan
    run = rpb_jax.train((x, y > 0), classifier="single", stages=2, class_weights={False: 3})
    rpb_jax.export(run, tmp_path / "m.onnx", x)
    labels = served(tmp_path / "m.onnx", {"x": x})["label"]
    assert labels.dtype == bool and np.array_equal(labels, run.predict(x)) and labels.mean() < 0.5


def test_a_regression_and_a_stream_are_exported(tmp_path):
    x, y = arrays(400)
    run = rpb_jax.train((x, 50 + x[:, 0]), loss="absolute_error:3", coverage=0.8, **BRIEF)
    rpb_jax.export(run, tmp_path / "m.onnx")
    assert np.allclose(served(tmp_path / "m.onnx", {"x": x})["interval"], run.predict_interval(x))
    streams.update_stored(tmp_path / "s", (x, y), model="linear", classifier="single")
    rpb_jax.export(tmp_path / "s", tmp_path / "m.onnx")
    labels = served(tmp_path / "m.onnx", {"x": x})["label"]
    assert np.array_equal(labels, streams.load(tmp_path / "s").predict(x))


class Own(nn.Module):
    sorts: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.gelu(nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3,), strides=2)(x)))
        x = nn.LayerNorm()(nn.avg_pool(x, (2,), padding="SAME"))
        x = x + nn.MultiHeadDotProductAttention(2)(x)
        x = jnp.sort(x, axis=1) if self.sorts else x
        return nn.Dense(3)(nn.silu(x).mean(axis=1))


def test_a_model_of_ones_own_is_exported_if_it_converts(tmp_path):
    x, y = arrays(shape=(8, 2))
    assert rpb_jax.export(rpb_jax.train((x, y), Own(), **BRIEF), tmp_path / "m.onnx", x).rows == 200
    with pytest.raises(RpbError, match="uses the operation sort: serve it with `rpb predict`"):
        rpb_jax.export(rpb_jax.train((x, y), Own(sorts=True), **BRIEF), tmp_path / "n.onnx")


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (arrays()[0], {"stages": 1, "epochs": 1}, "randomized.*--classifier=single"),
        ([f"some words {i}" for i in range(200)], BRIEF | {"model": "linear"}, "hashed n-grams"),
    ],
)
def test_what_cannot_be_expressed_is_refused(x, settings, message, tmp_path):
    with pytest.raises(RpbError, match=message):
        rpb_jax.export(rpb_jax.train((x, arrays()[1]), **settings), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(10, 3), (86_400, 86_000), (2**32, 1)],
    ids=["clipping", "seconds in a day", "key of a pair"],
)
def test_a_file_that_differs_from_predict_is_not_written(right, wrong, tmp_path, monkeypatch):
    session = onnxruntime.InferenceSession

    def with_a_wrong_constant(content, *arguments):
        model = onnx.load_from_string(content)
        for tensor in model.graph.initializer:
            value = onnx.numpy_helper.to_array(tensor)
            if value.shape == () and value.item() == right:
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(np.full_like(value, wrong), tensor.name)
                )
        return session(model.SerializeToString(), *arguments)

    rng = np.random.default_rng(0)
    a, b = rng.integers(12, size=(2, 1500))
    x = {"a": a, "b": b, "size": rng.normal(size=1500), "day": (a + 18_000).astype("datetime64[D]")}
    y = (rng.random((12, 12)) < 0.5)[a, b]
    run = rpb_jax.train((x, y), label_statistics=True, **BRIEF)
    rpb_jax.export(run, tmp_path / "right.onnx")
    monkeypatch.setattr(onnxruntime, "InferenceSession", with_a_wrong_constant)
    with pytest.raises(RpbError, match=r"cannot be exported.*outputs differ"):
        rpb_jax.export(run, tmp_path / "wrong.onnx")
    assert not (tmp_path / "wrong.onnx").exists()


@pytest.mark.parametrize(("name", "rows"), [("messy_table", "loans.csv"), ("target", None)])
def test_a_run_of_an_earlier_release_is_exported(name, rows, tmp_path):
    folder = ROOT / "tests/store/format_2"
    rows = rows and folder / "data" / rows
    assert rpb_jax.export(folder / name, tmp_path / "m.onnx", rows).near_ties == 0


def test_the_patterns_for_numerals_fit_the_runtimes_memory(tmp_path, capfd):
    x = {"size": np.array(["38", "40", "XL"] * 200, object), "price": np.sin(np.arange(600))}
    run = rpb_jax.train((x, x["price"] > 0), "linear", preset="fast", **BRIEF)
    served(rpb_jax.export(run, tmp_path / "m.onnx").path, x)
    assert "out of memory" not in capfd.readouterr().err


def test_another_file_is_not_replaced_unasked(aimed, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"somebody's own model")
    with pytest.raises(RpbError, match="--overwrite"):
        rpb_jax.export(aimed, path)
    assert path.read_bytes() == b"somebody's own model"
    assert rpb_jax.export(aimed, path, overwrite=True).made_up_rows == 1000
