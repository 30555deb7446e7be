"""Clones, fits and scores a user's scikit-learn classifier, for `CertifiedClassifier`.

This module needs scikit-learn, so only `rpb_jax.estimator` imports it.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import check_is_fitted

from rpb_jax.base.errors import RpbError
from rpb_jax.data.labels import find_class_positions
from rpb_jax.data.messages import Doubt


def fit_clone(estimator: Any, X: Any, y: np.ndarray, groups: Any, rows: np.ndarray) -> Any:
    """Fits a clone of the estimator on these rows. A search in it gets their groups if it asks."""
    cloned = _clone_unfitted(estimator)
    x_rows = _safe_indexing(X, rows)
    if groups is None or not get_routing_for_object(cloned).consumes("fit", ["groups"]):
        return cloned.fit(x_rows, y[rows])
    with config_context(enable_metadata_routing=True):
        return cloned.fit(x_rows, y[rows], groups=_safe_indexing(groups, rows))


def doubt_fitted_parts(estimator: Any) -> Iterator[Doubt]:
    """Yields a doubt for each predictor in the estimator that stays fitted when it is cloned.

    A doubt is a reason to refuse, which the user can settle by a declaration. Such a predictor, as
    in a `FrozenEstimator`, may have seen the rows that are held out. The search goes through the
    estimator's parameters, and through lists and dicts among them. It skips transformers and the
    steps in front of a pipeline's last one, which may be frozen.
    """
    while isinstance(estimator, Pipeline):
        _, estimator = estimator.steps[-1]
    if isinstance(estimator, Mapping):  # Such as parameters, or the grid of a search.
        estimator = list(estimator.values())
    if isinstance(estimator, list | tuple):
        for part in estimator:
            yield from doubt_fitted_parts(part)
        return
    is_estimator = hasattr(estimator, "get_params") and not isinstance(estimator, type)
    if not is_estimator:
        return
    if hasattr(estimator, "predict") and _stays_fitted(estimator):
        yield Doubt(
            f"The estimator holds a {type(estimator).__name__} that stays fitted when it is "
            "cloned, so it may have seen the rows that are held out: pass it unfitted",
            declaration="fitted_elsewhere",
        )
        return
    is_transformer = hasattr(estimator, "transform") and not is_classifier(estimator)
    if not is_transformer:
        yield from doubt_fitted_parts(estimator.get_params(deep=False))


def compute_class_scores(fitted: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    """Returns a fitted classifier's probabilities, or else its margins, in shape (rows, classes).

    The columns follow `classes`. A class that it was not fitted on gets the lowest possible score.
    """
    if hasattr(fitted, "predict_proba"):
        known_scores = np.asarray(fitted.predict_proba(X), np.float64)
        lowest = 0.0
    elif len(classes) > 2 and _scores_pairs_of_classes(fitted):
        raise RpbError(
            "a threshold needs a score for each class: pass decision_function_shape='ovr'"
        )
    elif hasattr(fitted, "decision_function"):
        known_scores = np.asarray(fitted.decision_function(X), np.float64)
        lowest = -np.inf
        if known_scores.ndim == 1:  # Of two classes, it gives only the second's margin.
            known_scores = np.column_stack([-known_scores, known_scores])
    else:
        raise RpbError("a threshold needs an estimator with predict_proba or decision_function")
    if known_scores.shape[1] != len(fitted.classes_):
        raise RpbError("a threshold needs one score for each class from the estimator")
    scores = np.full((len(known_scores), len(classes)), lowest)
    known_columns = find_class_positions(np.array(list(fitted.classes_)), classes.tolist())
    scores[:, known_columns] = known_scores
    return scores


def select_rows_of_columns(columns: Any, rows: np.ndarray) -> Any:
    """Returns some rows of an array, a frame or a dict of columns. None stays None."""
    if columns is None:
        return None
    if isinstance(columns, Mapping):
        return {name: select_rows_of_columns(column, rows) for name, column in columns.items()}
    return _safe_indexing(columns, rows)


def _clone_unfitted(estimator: Any) -> Any:
    """Returns a copy whose `fit` starts anew."""
    try:
        return clone(estimator)
    except RuntimeError as error:
        # CatBoost copies its `cat_features`, and so fails a check of `clone`, also in a pipeline.
        # A deep copy does as well, unless its `fit` would go on from what it has learnt.
        parameters = estimator.get_params()
        if any(value for name, value in parameters.items() if name.endswith("warm_start")):
            raise RpbError("the estimator cannot be cloned: turn its warm_start off") from error
        return copy.deepcopy(estimator)


def _stays_fitted(estimator: Any) -> bool:
    """Whether a clone of the estimator is fitted already."""
    try:
        cloned = clone(estimator)
    except RuntimeError:  # It is copied and fitted anew: see `_clone_unfitted`.
        return False
    if cloned is estimator:
        return True
    # A fixed rule needs no fit, and scikit-learn would call it fitted.
    if not isinstance(cloned, BaseEstimator) or not get_tags(cloned).requires_fit:
        return False
    try:
        check_is_fitted(cloned)
    except NotFittedError:
        return False
    return True


def _scores_pairs_of_classes(fitted: Any) -> bool:
    """Whether its margins are "one versus one", with a column for each pair of classes."""
    parameters = getattr(fitted, "best_estimator_", fitted).get_params()
    return any(
        name.endswith("decision_function_shape") and value == "ovo"
        for name, value in parameters.items()
    )
