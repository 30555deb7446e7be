"""A model that is good as it is given gets a share of its own."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rpb_jax
from rpb_jax import Model, RpbError, certificates
from tests.helpers import blobs

X, Y = blobs(50)
GOOD = np.eye(4, 3, dtype=np.float32)
POOR = np.eye(4, 3, k=1, dtype=np.float32)
HOLDOUT = {"preset": "tight", "method": "holdout"}
SINGLE = {"preset": "tight", "classifier": "single"}


def linear(params, x):
    return x @ params["w"]


def given(weights):
    return Model(linear, {"w": weights}, never_saw_data=True)


@pytest.mark.parametrize("settings", [HOLDOUT, SINGLE])
def test_with_few_examples_it_is_certified_and_served_as_it_was_given(settings, tmp_path):
    run = rpb_jax.train((X, Y, *blobs(300, 1)), given(GOOD), workdir=tmp_path, **settings)
    certificate = run.certificate
    errors = np.sum((X @ GOOD).argmax(1) != Y)
    assert certificate.tightest == pytest.approx(
        stats.beta.isf(0.8 * 0.035, errors + 1, 50 - errors)
    )
    assert certificate.tightest < 1.05 * stats.beta.isf(0.035, errors + 1, 50 - errors)
    assert certificate.tightest < certificate.stages[-1].tightest <= certificate.bound
    assert (
        certificate.claims[0].classifier == "untouched model" and certificate.confusion.total == 50
    )
    assert "the untouched model (its weights as given) has" in str(certificate)
    fresh, truth = blobs(300, 1)
    assert certificate.test_error == pytest.approx(np.mean((fresh @ GOOD).argmax(1) != truth))
    for each in (run, rpb_jax.load_run(tmp_path, given(GOOD)), pickle.loads(pickle.dumps(run))):
        assert np.array_equal(each.parameters()["w"], GOOD)
        np.testing.assert_allclose(each.predict(fresh, outputs=True), fresh @ GOOD, atol=1e-6)
    trained = len(certificate.stages)
    assert not np.array_equal(run.parameters(trained)["w"], GOOD)
    assert "untouched" not in certificate.guarantee(trained)
    assert rpb_jax.verify(tmp_path, (X, Y, fresh, truth), given(GOOD)) == certificate
    assert "Counted for the untouched model" in rpb_jax.report(tmp_path).read_text(encoding="utf-8")


def test_a_poor_one_gives_way_to_the_trained_network_which_has_paid_for_the_test():
    x, y = blobs()
    run = rpb_jax.train((x, y), given(POOR), **HOLDOUT)
    certificate = run.certificate
    counts = run.certificate.stages[0].counts
    assert not certificate.serves_untouched and certificate.untouched.tightest > 0.8
    assert certificate.tightest == pytest.approx(
        stats.beta.isf(0.035 / 2, counts.errors + 1, counts.total - counts.errors)
    )
    assert np.mean(run.predict(x) != y) < 0.1 < 0.8 < np.mean(run.predict(x, stage=0) != y)
    assert "untouched" in certificate.guarantee(0) and "untouched" not in certificate.guarantee()


def test_its_other_claims_are_its_own_and_have_their_own_shares():
    run = rpb_jax.train((X, Y), given(GOOD), metrics="recall:0,precision:1", **SINGLE)
    _, recall, precision = run.certificate.claims
    found = np.sum((X @ GOOD).argmax(1)[Y == 0] == 0)
    n = np.sum(Y == 0)
    assert (recall.n, precision.classifier) == (n, "untouched model")
    assert recall.lower == pytest.approx(stats.beta.ppf(0.035 * 0.8 / 4, found, n - found + 1))
    assert sum(share.total for share in run.plan.ledger.shares) <= 0.035


@pytest.mark.parametrize("fitting", [{"scaling": "auto"}, {"class_weights": "balanced"}])
def test_it_is_tested_on_no_row_that_fitted_its_scaling_or_offsets(fitting):
    run = rpb_jax.train((X, Y), given(GOOD), **HOLDOUT, **fitting)
    assert run.plan.untouched.start == run.plan.n_reserved == 25
    early = dataclasses.replace(run.plan, untouched=certificates.Span(24, 50))
    with pytest.raises(RpbError, match="may have seen the first 25"):
        sample = rpb_jax.data.prepare(
            rpb_jax.data.from_arrays(X, Y), scaling=fitting.get("scaling", "none"), n_reserved=25
        )
        rpb_jax.measure(jax.random.key(0), early, run.network, sample, run.posteriors)


def test_a_real_valued_loss_is_tested_by_its_values():
    model = Model(linear, {"w": np.eye(4, 1, dtype=np.float32)}, never_saw_data=True)
    run = rpb_jax.train((X, X[:, 0] + 0.5), model, loss="absolute_error:2", **HOLDOUT)
    assert run.certificate.serves_untouched and 0.5 < run.certificate.claims[0].upper < 0.65


def test_a_test_set_that_contradicts_it_raises_the_alarm():
    fresh, truth = blobs(300, 1)
    run = rpb_jax.train((X, Y, fresh, (truth + 1) % 3), given(GOOD), **HOLDOUT)
    assert "the untouched model was certified" in run.certificate.statement()


@pytest.mark.parametrize(
    "settings",
    [
        {"model": given(GOOD), "classifier": "single", "stages": 2},
        {"model": given(GOOD), "preset": "tight"},
        {"model": given(GOOD), "untouched_share": 0, **HOLDOUT},
        {"model": lambda key: (linear, {"w": jax.random.normal(key, (4, 3))}), **HOLDOUT},
        {"model": "linear", "feature_map": jnp.tanh, "never_saw_data": True, **HOLDOUT},
    ],
)
def test_other_presets_randomized_classifiers_and_fresh_weights_get_no_share(settings):
    run = rpb_jax.train((X, Y), epochs=1, **settings)
    assert run.plan.untouched is None and min(s.stage for s in run.plan.ledger.shares) == 1 + (
        run.plan.stages[0].evaluate is None
    )
    with pytest.raises(RpbError, match="stage must be"):
        run.predict(jax.random.key(0), X, stage=0)


@pytest.mark.parametrize("settings", [{"model": given(GOOD)}, {"model": "linear", **HOLDOUT}])
def test_a_share_that_is_asked_for_and_cannot_be_used_is_refused(settings):
    with pytest.raises(RpbError, match="untouched_share is for"):
        rpb_jax.train((X, Y), untouched_share=0.5, **settings)
