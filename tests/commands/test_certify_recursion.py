"""The arguments of `core.recursion` give a stored run."""

import pickle
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpb_jax
from rpb_jax import RpbError, core
from rpb_jax.posteriors import Gaussian
from tests.helpers import blobs, contents

KEY = jax.random.key(5)
X, Y = blobs(1200)
X = X.astype(np.float64) + 1e-12  # The core narrows these, and a run must know them as given.
SETTINGS = {"ends": (300, 600, 1200), "optimizer": optax.adam(0.05), "steps": 120}


def linear(params, x):
    return x @ params["w"] + params["b"]


def prior(std=0.3):
    return Gaussian.around({"w": np.zeros((4, 3), np.float32), "b": np.zeros(3, np.float32)}, std)


def certify(**changes):
    given = {"key": KEY, "apply": linear, "prior": prior(), "x": X, "y": Y} | SETTINGS
    return rpb_jax.certify_recursion(**given | changes)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recursion")
    return folder, certify(workdir=folder)


def test_it_certifies_as_the_core_does_and_assumes_no_declaration(stored):
    certificate = stored[1].certificate
    in_core = core.recursion(KEY, linear, prior(), X, Y, **SETTINGS)
    assert certificate.tightest == pytest.approx(float(in_core.tightest[-1]), abs=0.04)
    assert [len(stage.evaluate) for stage in stored[1].plan.stages] == in_core.n.tolist()
    assert certificate.confidence == 0.965
    assumed = " ".join(certificate.assumptions)
    assert "The first prior" in assumed and "declare" not in assumed


def test_the_run_verifies_predicts_and_reports(stored, tmp_path):
    folder, run = stored
    model = rpb_jax.Model(linear, prior().mean)
    assert rpb_jax.verify(folder, (X, Y), model) == run.certificate
    x, y = blobs(3000, seed=1)
    labels = run.predict(KEY, x)
    assert np.mean(labels != y) < run.certificate.tightest
    np.testing.assert_array_equal(run.encoder.encode_inputs(x), x)
    for copy in (rpb_jax.load_run(folder, model), pickle.loads(pickle.dumps(run))):
        np.testing.assert_array_equal(copy.predict(KEY, x), labels)
    assert "96.5%" in rpb_jax.report(folder, tmp_path / "page.html").read_text()


class Normalized(nn.Module):
    outputs: int = 3
    slope: float = 1.0

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(x)
        return nn.Dense(self.outputs)(self.slope * x)


def test_a_linen_module_opens_the_run_that_its_apply_made(tmp_path):
    module = Normalized()
    variables = module.init(KEY, X[:1])
    std = jax.tree.map(lambda leaf: np.full_like(leaf, 0.3), variables)
    std["batch_stats"] = jax.tree.map(np.zeros_like, std["batch_stats"])
    run = certify(apply=module.apply, prior=Gaussian.around(variables, std), workdir=tmp_path)
    for model in (module, rpb_jax.Model(module.apply, variables), lambda: module):
        opened = rpb_jax.load_run(tmp_path, model)
        np.testing.assert_array_equal(opened.predict(KEY, X), run.predict(KEY, X))
    assert rpb_jax.verify(tmp_path, (X, Y), module) == run.certificate
    with pytest.raises(RpbError, match="not the one"):
        rpb_jax.load_run(tmp_path, Normalized(slope=2.0)).predict(KEY, X)
    with pytest.raises(RpbError, match="does not fit"):
        rpb_jax.load_run(tmp_path, nn.Dense(3)).predict(KEY, X)


def test_the_same_call_returns_the_run_and_any_other_is_refused(stored):
    folder, run = stored
    before = contents(folder)
    assert certify(workdir=folder, optimizer=optax.adam(0.05)).certificate == run.certificate
    for change in (
        {"key": jax.random.key(6)},
        {"prior": prior(0.2)},
        {"optimizer": optax.adam(0.01)},
        {"steps": [120, 120, 60]},
        {"ends": (200, 600, 1200)},
        {"gamma": 0.4},
        {"apply": lambda params, x: linear(params, 2 * x)},
    ):
        with pytest.raises(RpbError, match=r"holds a run with|not the one"):
            certify(workdir=folder, **change)
    assert contents(folder) == before


def test_a_model_that_memorises_coin_tosses_gets_no_false_bound():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 400)).astype(np.float32)
    y = rng.random(300) < 0.5
    model = nn.Dense(2)
    first = Gaussian.around(model.init(KEY, x[:1]), 0.05)
    settings = {"ends": (150, 300), "optimizer": optax.adam(0.1), "steps": [300, 1]}
    run = rpb_jax.certify_recursion(KEY, model.apply, first, x, y, kl_weight=1e-4, **settings)
    assert run.certificate.train_error < 0.35 and run.certificate.tightest > 0.5
    assert run.predict(KEY, x).dtype == bool


class Halves(NamedTuple):
    left: jax.Array
    right: jax.Array


@pytest.mark.slow
def test_nested_inputs_frozen_leaves_and_one_network(tmp_path):
    x = {"parts": Halves(X[:, :2], X[:, 2:]), "keep": np.ones(len(X), bool)}

    def apply(params, x):
        assert x["keep"].dtype == bool and x["keep"].ndim == 1
        joined = jnp.concatenate([x["parts"].left, x["parts"].right], axis=1)
        return linear(params, joined[:, params["order"]] * params["gain"])

    def first(gain):
        mean = prior().mean | {"order": np.arange(4), "gain": np.float32(gain)}
        return Gaussian.around(mean, {"w": 0.3, "b": 0.1, "order": 0, "gain": 0})

    accounting = {"classifier": "single", "inequality": "betting", "shares": (0, 1)}
    given = {"apply": apply, "x": x, "ends": (600, 1000), "workdir": tmp_path} | accounting
    run = certify(prior=first(2), **given)
    assert run.certificate.tightest < 0.15 and run.plan.stages[-1].train.stop == 1000
    answers = apply(run.parameters(), x).argmax(1)
    np.testing.assert_array_equal(run.predict(x), answers)
    assert rpb_jax.verify(tmp_path, (x, Y), run.model) == run.certificate
    with pytest.raises(RpbError, match="other starting weights"):
        certify(prior=first(3), **given)


@pytest.mark.slow
def test_a_loss_on_a_sequence_of_outputs(tmp_path):
    tokens = np.random.default_rng(0).integers(5, size=(1200, 8)).astype(np.uint8)

    def mistakes(outputs, targets):
        return 8 * (1 - jax.nn.softmax(outputs)[jnp.arange(8), targets]).mean()

    run = certify(
        apply=lambda table, x: table[x],
        prior=Gaussian.around(np.zeros((5, 5), np.float32), 1.0),
        x=tokens,
        y=(tokens + 1) % 5,
        loss=mistakes,
        clip_at=8,
        inequality="betting",
        workdir=tmp_path,
    )
    assert "mistakes, clipped to [0, 8]" in run.certificate.guarantee()
    assert run.certificate.claims[0].upper < 2
    rpb_jax.verify(tmp_path, (tokens, (tokens + 1) % 5), run.model, loss=run.loss)


def test_groups_and_claims_are_those_of_train():
    run = certify(groups=np.arange(1200) // 2, ends=(300, 600), metrics="recall:1")
    assert (run.certificate.n, run.certificate.claims[1].metric) == (600, "recall")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inequality": lambda *_, **__: 0.0}, "inequality of your own"),
        ({"epochs": 3}, "epochs"),
        ({"x": jax.random.split(KEY, 1200), "apply": lambda p, x: p["b"][None]}, "key_data"),
        ({"y": {"a": Y, "b": Y}, "loss": lambda out, y: out[0]}, "labels as one array"),
        ({"x": np.repeat(X[:40], 30, 0), "y": np.repeat(Y[:40], 30)}, "copies"),
    ],
)
def test_what_a_stored_run_cannot_take_is_refused(change, cause):
    with pytest.raises(RpbError, match=cause):
        certify(**change)


def test_it_is_refused_under_a_transformation():
    with pytest.raises(RpbError, match="outside jit"):
        jax.vmap(lambda key: certify(key=key))(jax.random.split(KEY))
