"""What was fitted before the estimator saw its rows, and what it says that the user declared."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from rpb_jax import RpbError
from rpb_jax.estimator import CertifiedClassifier

X = np.random.default_rng(0).normal(size=(200, 3))
Y = np.arange(200) % 2
TREE = DecisionTreeClassifier(random_state=0)
FROZEN = FrozenEstimator(DecisionTreeClassifier(random_state=0).fit(X, Y))


def declarations(estimator, **settings):
    model = CertifiedClassifier(estimator=estimator, settings=settings).fit(X, Y)
    return [sentence for sentence in model.certificate_.assumptions if "user" in sentence]


@pytest.mark.parametrize(
    "estimator",
    [
        FROZEN,
        make_pipeline(StandardScaler(), FROZEN),
        CalibratedClassifierCV(FROZEN),
        VotingClassifier([("new", TREE), ("old", FROZEN)]),
        GridSearchCV(Pipeline([("last", TREE)]), {"last": [TREE, FROZEN]}),
    ],
)
def test_a_classifier_that_stays_fitted_needs_a_declaration(estimator):
    with pytest.raises(RpbError, match=r"stays fitted.*--assume=fitted_elsewhere"):
        declarations(estimator)
    (declared,) = declarations(estimator, assume="fitted_elsewhere")
    assert "never saw these rows" in declared


def test_nothing_is_declared_for_the_user():
    step = FrozenEstimator(LinearDiscriminantAnalysis().fit(X + 1, Y))
    assert declarations(make_pipeline(step, TREE)) == []
    assert declarations(DecisionTreeClassifier().fit(X, Y)) == []
    assert declarations(TREE, classes=[0, 1]) == ["The 2 classes were declared by the user."]
