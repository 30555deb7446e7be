"""Runs and streams whose inputs go through a feature map."""

import csv
import pickle
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import rpb_jax
from rpb_jax import RpbError, data, presets
from tests.helpers import ROOT, rpb
from tests.stand_ins import write_pictures

X = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
Y = np.hypot(*X.T) > 1.2
QUICK = {"model": "linear", "stages": 2, "never_saw_data": True}


def squares(points):
    """No line separates the classes, but one separates their squares."""
    return points**2


ANOTHER = rpb_jax.FeatureMap(lambda points: points**4, name="squares")


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    path = tmp_path_factory.mktemp("rings") / "run"
    rpb_jax.train((X, Y), feature_map=squares, workdir=path, **QUICK)
    return path


def test_a_feature_map_must_be_vouched_for(workdir):
    with pytest.raises(RpbError, match="declare that with --never_saw_data"):
        rpb_jax.train((X, Y), feature_map=squares)
    assumptions = rpb_jax.verify(workdir).assumptions
    assert any("'squares'" in text and "never_saw_data" in text for text in assumptions)


def test_a_stored_run_predicts_from_raw_inputs(workdir):
    run = rpb_jax.load_run(workdir, feature_map=squares)
    key = jax.random.key(0)
    assert run.certificate.tightest < 0.35
    assert np.mean(run.predict(key, X) != Y) < 0.2
    copy = pickle.loads(pickle.dumps(run))
    np.testing.assert_array_equal(copy.predict(key, X), run.predict(key, X))
    with pytest.raises(RpbError, match="pass that as feature_map"):
        rpb_jax.load_run(workdir).predict(key, X)


def test_the_default_model_can_bend_around_an_own_maps_features():
    radius = np.hypot(*X.T)
    ring = (radius > 0.8) & (radius < 1.6)  # No line separates it, even among the squares.
    run = rpb_jax.train((X, ring), feature_map=squares, never_saw_data=True, stages=2)
    assert np.mean(run.predict(jax.random.key(0), X) != ring) < 0.25


@pytest.mark.parametrize("preset", [presets.fast, presets.tight])
def test_numbers_keep_their_bins_beside_a_text(preset):
    def bins(table, **options):
        encoder = data.prepare(data.from_arrays(table, Y, **options)).encoder
        return preset(presets.Problem.of(encoder, len(Y), "table")).bins

    notes = [f"note {i}" for i in range(len(Y))]
    assert bins({"x": X[:, 0], "note": notes}, text_columns="note") == bins({"x": X[:, 0]}) > 0


def test_verify_and_resuming_notice_another_feature_map(workdir):
    certificate = rpb_jax.verify(workdir, (X, Y), feature_map=squares)
    again = rpb_jax.train((X, Y), feature_map=squares, workdir=workdir, **QUICK)
    assert again.certificate == certificate
    with pytest.raises(RpbError, match="not the feature map"):
        rpb_jax.verify(workdir, feature_map=ANOTHER)
    for other in (ANOTHER, None):
        with pytest.raises(RpbError, match=r"feature.map"):
            rpb_jax.train((X, Y), feature_map=other, workdir=workdir, **QUICK)


def test_a_run_computes_each_example_once_even_without_a_cache(cache):
    sizes = []

    def counted(points):
        sizes.append(int(np.isin(points[:, 0], X[:, 0]).sum()))
        return points**2

    cache.parent.write_text("a file where the folder should be")
    with pytest.warns(rpb_jax.RpbWarning, match="not cached"):
        rpb_jax.train((X, Y), feature_map=counted, **QUICK)
    assert sum(sizes) == len(X) + 2  # Two are also computed alone.


def test_a_stream_knows_a_repeated_batch_whose_features_round_differently(tmp_path, cache):
    def update(rows, function):
        feature_map = rpb_jax.FeatureMap(function, name="squares")
        options = {"feature_map": feature_map, "never_saw_data": True}
        return rpb_jax.streams.update_stored(
            tmp_path / "s", (X[rows], Y[rows]), "linear", **options
        )

    update(slice(200), squares)
    shutil.rmtree(cache)
    with pytest.raises(RpbError, match="sent again"):
        update(slice(200), lambda points: points**2 * 1.00001)
    with pytest.raises(RpbError, match="not the feature map"):
        update(slice(200, 400), lambda points: points**4)
    assert len(update(slice(200, 400), squares).history) == 2


@pytest.mark.slow
def test_a_tokenizer_gives_an_own_model_indices():
    class Bag(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(128, 2, rngs=rngs)

        def __call__(self, tokens):
            return self.embed(tokens).sum(axis=-2)

    def letters(texts):
        return np.array([[ord(c) % 128 for c in text.ljust(6)[:6]] for text in texts])

    texts = [f"{word}{i}" for i in range(150) for word in ("yes", "no")]
    run = rpb_jax.train(
        (texts, [1, 0] * 150), Bag, feature_map=letters, never_saw_data=True, stages=2
    )
    assert run.encoder.encode_inputs(["ab"]).tolist() == [[97, 98, 32, 32, 32, 32]]
    assert run.certificate.tightest < 0.2


@pytest.mark.slow
def test_commands_on_a_folder_of_pictures(tmp_path):
    folder = write_pictures(tmp_path / "set", 200)
    new = write_pictures(tmp_path / "new", 6, 1)
    run = f"--workdir={tmp_path / 'run'}"
    output = tmp_path / "out.csv"
    assert rpb("train", run, f"--dataset={folder}", "--image_size=4", "--stages=2") == 0
    assert rpb("verify", run, f"--dataset={folder}") == 0
    for source, count in ((new, 6), (new / "red" / "000.png", 1)):
        assert rpb("predict", run, f"--dataset={source}", f"--output={output}", "--seed=0") == 0
        rows = list(csv.DictReader(output.read_text().splitlines()))
        assert len(rows) == count
        assert all(row["file"].startswith(str(new / row["prediction"])) for row in rows)


@pytest.mark.slow
def test_the_core_imports_no_pytorch():
    code = (
        "import sys, rpb_jax; from rpb_jax import *; data.prepare(data.from_arrays(['a', 'b'], "
        "[0, 1])); assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
