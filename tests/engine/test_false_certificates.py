"""Ways in which an honest user could get a false certificate, each with the right value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpb_jax
from rpb_jax import Loss, RpbError, streams

# Private: nothing public shows the keys that measuring draws its classifiers with.
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key
from tests.helpers import QUICK, blobs

KEY = jax.random.key(0)
NO_STAGES = {name: value for name, value in QUICK.items() if name != "stages"}
knob = {"cost": 0.0, "sign": 1.0}


@pytest.mark.parametrize("seed", range(3))
def test_labels_drawn_from_the_runs_own_seed_are_not_sorted_by_the_shuffle(seed):
    y = np.random.default_rng(seed).random(2000) < 0.1
    x = np.random.default_rng(99).normal(size=(2000, 4)).astype("f")
    run = rpb_jax.train((x, y.astype(int)), classes=[0, 1, 2], seed=seed, **QUICK)
    assert min(stage.tightest for stage in run.certificate.stages) > 0.1


def test_sorted_files_give_no_more_false_hold_out_bounds_than_allowed():
    rng = np.random.default_rng(1)
    x = np.zeros((2000, 4), "f")
    false = 0
    for _ in range(20):
        x[:, 0] = rng.normal(size=2000)
        y = np.sort(rng.random(2000) < 0.1).astype(int)
        run = rpb_jax.train(
            (x, y), method="holdout", classes=[0, 1, 2], point_learning_rate=0.3, **NO_STAGES
        )
        false += run.certificate.tightest < 0.1
    assert false <= 3  # At 3.5% each, four or more have a chance of 0.5%.


def test_no_key_is_within_three_splits_of_the_users():
    def words(key):
        return tuple(np.asarray(jax.random.key_data(key)).tolist())

    users = set()
    frontier = KEY[None]
    for _ in range(3):
        frontier = jax.vmap(lambda key: jax.random.split(key, 16))(frontier).ravel()
        users |= set(map(tuple, np.asarray(jax.random.key_data(frontier)).tolist()))

    def derived(root):
        return {words(derive_key(root, purpose, t)) for purpose in Purpose for t in range(3)}

    def ours(fingerprint=""):
        return derived(derive_private_key(KEY, fingerprint))

    assert derived(KEY) <= users
    assert not ours() & users
    assert not ours("some data") & (users | ours() | ours("other data"))


@pytest.mark.slow
def test_inputs_too_small_to_square_do_not_certify_random_labels():
    rng = np.random.default_rng(0)
    x = 1e-23 * np.eye(200, dtype="f")
    y = rng.integers(2, size=200)
    model = rpb_jax.Model(lambda w, x: 1e23 * (x @ w), np.zeros((200, 2), "f"), never_saw_data=True)
    run = rpb_jax.train((x, y), model, method="uninformed", prior_std=1.0, epochs=20)
    assert run.certificate.tightest > 0.5


def reads_a_global(outputs, label):
    return jnp.maximum(jnp.argmax(outputs) != label, knob["cost"])


@pytest.mark.slow
def test_a_loss_that_reads_a_global_is_measured_as_it_is_now(monkeypatch, tmp_path):
    loss = Loss("with a floor", reads_a_global)
    assert rpb_jax.train(blobs(), loss=loss, workdir=tmp_path, **QUICK).certificate.tightest < 0.5
    stream, _ = streams.update(KEY, streams.start("linear", loss=loss, epochs=1), blobs())
    monkeypatch.setitem(knob, "cost", 0.75)
    assert rpb_jax.train(blobs(), loss=loss, **QUICK).certificate.tightest > 0.75
    with pytest.raises(RpbError, match="gives other values now"):
        rpb_jax.train(blobs(), loss=loss, workdir=tmp_path, **QUICK)
    with pytest.raises(RpbError, match="gives other values now"):
        rpb_jax.verify(tmp_path, blobs(), loss=loss)
    with pytest.raises(RpbError, match="something else than in earlier batches"):
        streams.update(KEY, stream, blobs(seed=1))


def test_a_cost_matrix_that_is_changed_later_stays_as_it_was_named():
    costs = 1 - np.eye(3)
    loss = Loss.from_costs(costs)
    costs[:] = 0
    assert loss(jnp.array([1.0, 0, 0]), 2) == 1


class ReadsAGlobal(nn.Module):
    @nn.compact
    def __call__(self, x):
        return knob["sign"] * nn.Dense(3)(x)


@pytest.mark.slow
def test_a_model_that_reads_a_global_is_measured_as_it_is_now(monkeypatch):
    run = rpb_jax.train(blobs(), **{**QUICK, "model": ReadsAGlobal()})
    assert run.certificate.tightest < 0.5
    monkeypatch.setitem(knob, "sign", -1.0)
    assert run.measure(blobs()).train_error > 0.9
    with pytest.raises(RpbError, match="has changed since it was certified"):
        run.predict(KEY, blobs()[0])


def test_a_test_error_far_above_the_bound_raises_a_stored_alarm(tmp_path):
    x_test, y_test = blobs(300, seed=1)
    run = rpb_jax.train((*blobs(), x_test, (y_test + 1) % 3), workdir=tmp_path, **QUICK)
    for certificate in (run.certificate, rpb_jax.verify(tmp_path)):
        assert (certificate.alarms[0].stage, certificate.alarms[0].n) == (3, 300)
        assert "Do not rely" in str(certificate)


def test_test_rows_that_are_training_rows_are_refused():
    x, y = blobs()
    with pytest.raises(rpb_jax.RpbError, match="training"):
        rpb_jax.train((x, y, x[:300], y[:300]), **QUICK)


@pytest.mark.slow
def test_a_start_wider_than_the_prior_grid_costs_little():
    def bound(prior_std):
        settings = {"method": "uninformed", "prior_grid": True, "prior_std": prior_std}
        return rpb_jax.train(blobs(), **NO_STAGES, **settings).certificate.tightest

    assert bound(5.0) < bound(0.3) + 0.03 < 0.6
