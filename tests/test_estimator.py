import dataclasses
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

import rpb_jax
from rpb_jax import RpbError, presets
from rpb_jax.estimator import CertifiedClassifier
from tests.helpers import QUICK, blobs

RECIPE = {name: value for name, value in QUICK.items() if name != "model"}


def quick(settings=RECIPE, **parameters):
    return CertifiedClassifier("linear", preset="fast", settings=settings, **parameters)


@pytest.fixture(scope="module")
def fitted():
    """Its classes are declared in another order than the sorted one."""
    x, y = blobs()
    settings = RECIPE | {"classes": ["c", "a", "b"]}
    return quick(settings, metrics="precision:a").fit(x, np.array(["a", "b", "c"])[y])


def test_the_certified_network_is_the_one_that_predicts(fitted):
    x, y = blobs(300, seed=1)
    labels = fitted.predict(x)
    probabilities = fitted.predict_proba(x)
    assert fitted.classes_.tolist() == ["a", "b", "c"] and fitted.n_features_in_ == 4
    assert np.array_equal(labels, fitted.classes_[probabilities.argmax(1)])
    assert np.array_equal(labels, fitted.run_.predict(x))
    assert np.mean(labels != fitted.classes_[y]) < fitted.certificate_.tightest < 0.3
    assert [claim.metric for claim in fitted.certificate_.claims] == ["error", "precision"]
    assert np.array_equal(fitted.predict(sparse.coo_array(x)), labels)


def test_it_is_cloned_pickled_and_stored(fitted, tmp_path):
    x, _ = blobs(300, seed=1)
    joblib.dump(fitted, tmp_path / "model.joblib")
    for copy in (pickle.loads(pickle.dumps(fitted)), joblib.load(tmp_path / "model.joblib")):
        assert copy.certificate_ == fitted.certificate_
        assert np.array_equal(copy.predict_proba(x), fitted.predict_proba(x))
    copy.run_.save(tmp_path / "run")
    assert rpb_jax.verify(tmp_path / "run").claims == fitted.certificate_.claims
    assert clone(fitted).get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(x)


def test_a_failed_refit_leaves_no_certificate(fitted):
    copy = pickle.loads(pickle.dumps(fitted)).set_params(confidence=2)
    with pytest.raises(RpbError, match="confidence"):
        copy.fit(*blobs())
    assert not hasattr(copy, "certificate_")
    with pytest.raises(RpbError, match="random_state"):
        quick({"seed": 1}).fit(*blobs())
    with pytest.raises(RpbError, match=r"y\[1\]: the label is missing"):
        quick().fit(pd.DataFrame({"x": [1, 2, 3]}), ["a", None, "b"])


@pytest.mark.slow
def test_the_defaults_take_a_frame_with_text_gaps_and_groups():
    rng = np.random.default_rng(0)
    plan = rng.choice(["basic", "plus", None], 400)
    frame = pd.DataFrame({"plan": plan, "Age": np.where(plan == "plus", np.nan, rng.random(400))})
    y = pd.Series(plan == "plus")
    customers = pd.Series(np.arange(400) // 2, name="customer")
    model = CertifiedClassifier(subgroup_columns="plan").fit(frame, y, groups=customers)
    certificate = model.certificate_
    assert (certificate.n, certificate.unit, certificate.classifier) == (200, "customer", "single")
    assert {"plan": "(missing)"} in [claim.subgroup for claim in certificate.claims]
    assert model.run_.config.preset == "tight" and certificate.tightest < 0.15
    assert model.feature_names_in_.tolist() == ["plan", "Age"]
    assert model.predict(frame).dtype == bool and model.score(frame, y) > 0.95
    with pytest.warns(UserWarning, match="feature names"):
        assert np.array_equal(model.predict(frame.to_numpy()), model.predict(frame))


def test_a_randomized_classifier_draws_afresh_and_has_no_probabilities():
    model = quick(classifier="randomized").fit(*blobs())
    unclear = np.zeros((300, 4), np.float32)
    assert not np.array_equal(model.predict(unclear), model.predict(unclear))
    assert not hasattr(model, "predict_proba")


# The default's path, two stages and one drawn network, without its search for settings.
PILOT = presets.tight(presets.Problem(n=100, input_shape=(4,))).pilot
CHEAP = CertifiedClassifier("linear", settings={"pilot": dataclasses.replace(PILOT, effort="none")})
EXCEPTIONS = {
    "check_classifier_data_not_an_array": (
        "the shuffle is keyed by a hash of the data, which covers a frame's column names, so a "
        "frame and an array of the same numbers give two different, equally valid, fits"
    )
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rpb_jax.RpbWarning")
@parametrize_with_checks([CHEAP], expected_failed_checks=lambda _: EXCEPTIONS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
