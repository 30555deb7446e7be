"""Nothing that was made for one run passes for another's."""

import dataclasses
import shutil
import types

import jax
import numpy as np
import optax
import pytest

import rpb_jax
from rpb_jax import Loss, Recipe, RpbError, Run, certificates, data, networks
from rpb_jax.posteriors import Gaussian
from rpb_jax.store import run_stores
from tests.helpers import QUICK, blobs, contents, rehash

KEY = jax.random.key(7)


class Stop(Exception):
    pass


def interrupt(workdir, activity="measuring", **settings):
    def stop(progress):
        if progress.activity == activity:
            raise Stop

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop):
        patch.setattr(run_stores, "CHECKPOINT_SECONDS", 0)
        rpb_jax.train(blobs(), workdir=workdir, progress=stop, **QUICK | settings)
    return workdir


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    """Two runs that differ in their seeds alone, and were stopped while they measured."""
    return [interrupt(tmp_path_factory.mktemp("run"), seed=seed) for seed in (0, 1)]


@pytest.fixture
def run(unfinished, tmp_path):
    return shutil.copytree(unfinished[0], tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    ["posteriors/stage_2.npz", "posteriors/frozen.npz", "preprocessing.json", "checkpoint.npz"],
)
def test_a_file_of_another_seed_is_refused_by_name(name, run, unfinished):
    shutil.copy(unfinished[1] / name, run / name)
    before = contents(run)
    with pytest.raises(RpbError, match=f"{name} was made with other data or settings"):
        rpb_jax.train(blobs(), workdir=run, **QUICK)
    assert contents(run) == before


def test_a_stage_that_carries_no_identity_is_refused(run):
    np.savez(run / "posteriors/stage_1.npz", **np.load(run / "posteriors/stage_1.npz"))
    with pytest.raises(RpbError, match=r"stage_1\.npz was made with other"):
        rpb_jax.train(blobs(), workdir=run, **QUICK)


@pytest.mark.parametrize("change", [{"seed": 1}, {"epochs": 6}, {"split": "uniform"}])
def test_a_run_that_lost_its_first_prior_goes_on_only_as_itself(change, run):
    whole = contents(run)
    (run / "posteriors/stage_0.npz").unlink()
    before = contents(run)
    with pytest.raises(RpbError, match=r"stage_0\.npz is missing"):
        rpb_jax.train(blobs(), workdir=run, **QUICK | change)
    assert contents(run) == before
    reports = []
    rpb_jax.train(blobs(), workdir=run, progress=reports.append, **QUICK)
    assert {report.activity for report in reports} == {"measuring"}
    assert contents(run)["posteriors/stage_0.npz"] == whole["posteriors/stage_0.npz"]


def test_verify_refuses_arrays_that_were_not_measured(run_copy):
    name = "posteriors/frozen.npz"
    np.savez(run_copy / name, offsets=np.float32([0, 9, 0]))
    rehash(run_copy, name)
    with pytest.raises(RpbError, match="not measured with its frozen arrays"):
        rpb_jax.verify(run_copy)


def test_a_run_whose_network_was_replaced_is_not_saved(finished_run, tmp_path):
    run = rpb_jax.load_run(finished_run)
    shifted = dataclasses.replace(run, network=run.network.with_offsets([0, 9, 0]))
    with pytest.raises(RpbError, match="not measured with its frozen arrays"):
        shifted.save(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def wrong(outputs, label):
    return outputs.argmax() != label


@pytest.fixture(scope="module")
def steps():
    sample = data.prepare(data.from_arrays(*blobs()))
    plan = certificates.recursive(600, stages=2, n_reserved=sample.n_reserved)
    network = networks.build_network(KEY, networks.MLP(3, ()), (4,), 3)
    given = {"key": KEY, "plan": plan, "network": network, "sample": sample}
    given["posteriors"] = rpb_jax.fit(**given, recipe=Recipe(epochs=3))
    given["loss"] = Loss("mistakes", wrong)
    return given | {"evidence": rpb_jax.measure(**given)}


def refitted(given):
    arguments = (given[name] for name in ("key", "plan", "network", "sample"))
    return rpb_jax.fit(*arguments, Recipe(epochs=3, learning_rate=0.01))


@pytest.mark.parametrize(
    ("argument", "other", "named"),
    [
        ("posteriors", refitted, "weights"),
        ("network", lambda given: given["network"].with_offsets([0, 9, 0]), "frozen arrays"),
        ("key", lambda _: jax.random.key(8), "key"),
        ("loss", lambda _: Loss("mistakes", lambda out, y: out.argmin() != y), "loss"),
        ("sample", lambda _: data.prepare(data.from_arrays(*blobs()), scaling="none"), "encoder"),
        ("plan", lambda given: given["plan"].as_one_of(2, 0.025, 0.01), "plan"),
    ],
)
def test_run_of_takes_only_what_was_measured(argument, other, named, steps):
    assert Run.of(**steps).evidence.identity
    with pytest.raises(RpbError, match=f"pass the {named} that `measure` had"):
        Run.of(**steps | {argument: other(steps)})


def test_posteriors_remember_how_many_examples_their_preprocessing_saw(steps):
    dataset = data.from_arrays(*blobs())
    network = steps["network"]
    wide, narrow = (data.prepare(dataset, n_reserved=n) for n in (200, 20))
    plans = [certificates.recursive(600, split=(300, 300), n_reserved=n) for n in (200, 20)]
    posteriors = rpb_jax.fit(KEY, plans[0], network, wide, Recipe(epochs=1))
    with pytest.raises(RpbError, match="preprocessing that saw 200 examples"):
        rpb_jax.measure(KEY, plans[1], network, narrow, posteriors)


@pytest.mark.parametrize("is_finished", [True, False])
def test_other_subgroups_are_refused(is_finished, tmp_path):
    halves = np.arange(600) % 2
    thirds = np.arange(600) % 3
    rpb_jax.train(blobs(), workdir=tmp_path, subgroups={"site": halves}, **QUICK)
    if not is_finished:
        (tmp_path / "certificate.json").unlink()
    for other in ({"sex": halves}, {"site": thirds}, {"site": 1 - halves}, None):
        with pytest.raises(RpbError, match="subgroups"):
            rpb_jax.train(blobs(), workdir=tmp_path, subgroups=other, **QUICK)
    run = rpb_jax.train(blobs(), workdir=tmp_path, subgroups={"site": halves}, **QUICK)
    assert sum(claim.subgroup is not None for claim in run.certificate.claims) == 2


START = {"std": 0.1}


class Unmoved:
    """Centres π_0 away from the network's start, and learns nothing."""

    def __init__(self, network, setting):
        self.network = network
        self.setting = setting

    def initial(self, key):
        return Gaussian.around(jax.tree.map(lambda w: w + 1, self.network.mean), START["std"])

    def fit(self, key, prior, examples, stage):
        return prior


def train_unmoved(workdir, setting, examples=None, **settings):
    def learner(network):
        return Unmoved(network, setting)

    examples = examples or blobs()
    return rpb_jax.train(examples, "linear", workdir=workdir, learner=learner, stages=2, **settings)


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: rate,
        lambda rate: np.full(3, rate),
        lambda rate: optax.adam(rate),
        lambda rate: optax.sgd(optax.cosine_decay_schedule(rate, 10)),
        lambda rate: {"nested": [types.SimpleNamespace(rate=rate), object()]},
    ],
    ids=["number", "array", "optimizer", "schedule", "nested"],
)
def test_a_learner_is_known_by_its_fields(make, tmp_path):
    first = train_unmoved(tmp_path, make(0.1))
    assert train_unmoved(tmp_path, make(0.1)).certificate == first.certificate
    with pytest.raises(RpbError, match="learner that had another value of 'setting'"):
        train_unmoved(tmp_path, make(0.2))


@pytest.mark.parametrize("is_regression", [False, True])
def test_a_learner_is_known_by_its_first_prior(is_regression, tmp_path, monkeypatch):
    x = blobs()[0]
    settings = (
        {"examples": (x, 50 + 9 * x[:, 0]), "loss": "absolute_error:30"} if is_regression else {}
    )
    first = train_unmoved(tmp_path, None, **settings)
    assert train_unmoved(tmp_path, None, **settings).certificate == first.certificate
    monkeypatch.setitem(START, "std", 0.2)
    with pytest.raises(RpbError, match="another first prior"):
        train_unmoved(tmp_path, None, **settings)


def test_keep_best_refuses_a_directory_with_other_seeds(tmp_path):
    settings = QUICK | {"workdir": tmp_path, "keep_best": True}
    rpb_jax.train_seeds(blobs(), seeds=(0, 1), **settings)
    with pytest.raises(RpbError, match="also holds 'seed_1'"):
        rpb_jax.train_seeds(blobs(), seeds=(0, 2), **settings)
    assert rpb_jax.train_seeds(blobs(), seeds=(1, 0), **settings).confidence == 0.965
