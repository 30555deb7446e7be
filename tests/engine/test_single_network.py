"""One drawn network: that what predicts is what was measured, and what `verify` recomputes."""

import shutil

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import RpbError, data, streams
from rpb_jax.networks import MLP
from tests.helpers import QUICK, blobs, by_path, edit_json, rehash

SINGLE = {**QUICK, "classifier": "single"}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("single")
    rpb_jax.train(blobs(), workdir=workdir, metrics="recall,precision", **SINGLE)
    return workdir


def test_the_network_that_predicts_is_the_one_that_was_counted(workdir):
    run = rpb_jax.load_run(workdir)
    x, y = data.prepare(data.from_arrays(*blobs()), scaling="none").train.take(np.arange(300, 600))
    labels = run.predict(x)
    assert run.certificate.stages[-1].counts.errors == np.sum(labels != y)
    assert run.certificate.stages[-1].counts.reference_error == np.mean(
        run.predict(x, stage=2) != y
    )
    (recall,) = (c for c in run.certificate.claims if (c.metric, c.class_) == ("recall", "1"))
    assert (recall.n, recall.estimate) == (
        np.sum(y == 1),
        pytest.approx(np.mean(labels[y == 1] == 1)),
    )
    np.testing.assert_array_equal(run.predict(jax.random.key(7), x), labels)
    np.testing.assert_array_equal([run.predict(row[None])[0] for row in x], labels)


def test_its_parameters_and_probabilities_are_the_users_own_models(workdir):
    run = rpb_jax.load_run(workdir)
    x = blobs(50, seed=3)[0]
    expected = jax.nn.softmax(MLP(3, ()).apply(run.parameters(), x))
    np.testing.assert_allclose(run.predict_proba(x), expected, atol=1e-5)
    mean = run.posteriors.stages[-1].mean["Dense_0"]["kernel"]
    assert not np.allclose(run.parameters()["params"]["Dense_0"]["kernel"], mean, atol=1e-3)


def test_a_randomized_classifier_names_the_way_out(finished_run):
    run = rpb_jax.load_run(finished_run)
    x = blobs()[0]
    for call in (lambda: run.predict(x), lambda: run.predict_proba(x), run.parameters):
        with pytest.raises(RpbError, match="--classifier=single"):
            call()


def test_verify_recomputes_the_log_ratio_and_the_draw(workdir, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "ratio")
    edit_json(copy / "evidence.json", lambda e: e["stages"][2].update(log_ratio=0.0))
    rehash(copy, "evidence.json")
    with pytest.raises(RpbError, match=r"stage 3 log_ratio is 0\.0 .* but the weights give"):
        rpb_jax.verify(copy)

    copy = shutil.copytree(workdir, tmp_path / "draw")
    name = "posteriors/network_3.npz"
    run = rpb_jax.load_run(copy)
    np.savez(copy / name, **by_path(run.posteriors.stages[3].mean))
    rehash(copy, name)
    with pytest.raises(RpbError, match="not the one that its seed draws"):
        rpb_jax.verify(copy)
    assert run.certificate == rpb_jax.verify(workdir, blobs())


@pytest.mark.parametrize("inequality", ["split_kl", "betting"])
@pytest.mark.parametrize("method", ["recursive", "uninformed", "informed", "informed_excess"])
def test_every_method_certifies_a_single_network(method, inequality):
    settings = {**SINGLE, "method": method, "inequality": inequality, "point_learning_rate": 0.3}
    run = rpb_jax.train(blobs(), **settings | {"stages": 3 if method == "recursive" else None})
    x, y = blobs(20_000, seed=9)
    assert np.mean(run.predict(x) != y) < run.certificate.tightest < 0.6


def test_a_stream_of_single_networks_is_stored_and_verified(tmp_path):
    settings = {"epochs": 5, "learning_rate": 0.3, "scaling": "none", "inequality": "betting"}
    streams.update_stored(tmp_path, blobs(200), "linear", classifier="single", **settings)
    x, y = blobs(200, seed=1)
    before = streams.load(tmp_path).predict(x)
    certificate = streams.update_stored(tmp_path, (x, y))
    assert certificate.stages[0].held_out_errors == np.sum(before != y)
    assert streams.verify(tmp_path) == certificate
    edit_json(tmp_path / "batches/batch_2.json", lambda b: b.update(fingerprint="of another draw"))
    rehash(tmp_path, "batches/batch_2.json")
    with pytest.raises(RpbError, match="stage 2 log_ratio"):
        streams.verify(tmp_path)
