"""A classifier with scikit-learn's conventions that certifies itself while it is fitted."""

import copy
import numbers
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rpb_jax.base import same_values
from rpb_jax.base.arguments import checked
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.aims import decision_of
from rpb_jax.certificates.decisions import Decision
from rpb_jax.commands.certify import HeldOut, certify_predictions
from rpb_jax.commands.train import train
from rpb_jax.data import doubts, inspection, shuffling
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.foreign import as_inspected
from rpb_jax.data.inputs import is_list_of_texts
from rpb_jax.data.labels import as_labels, class_positions, doubts_about
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import ReadOptions, items_of
from rpb_jax.data.pictures import as_pictures
from rpb_jax.data.readers.frames import column_names, is_frame, other_indexes
from rpb_jax.data.sample import fingerprint_with
from rpb_jax.randomness.keys import seed_key

try:
    from sklearn import config_context
    from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
    from sklearn.exceptions import NotFittedError
    from sklearn.pipeline import Pipeline
    from sklearn.utils import _safe_indexing, check_random_state, get_tags, indexable
    from sklearn.utils.metadata_routing import get_routing_for_object
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        "rpb_jax.estimator needs scikit-learn 1.6 or later: pip install 'rpb_jax[sklearn]'"
    ) from error

__all__ = ["CertifiedClassifier"]

_ARRAYS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "allow_nd": True}
# The parameters that only a network has, with their defaults.
_OF_NETWORKS = {"model": None, "preset": "tight", "classifier": "single", "class_weights": None}
_HELD_OUT = (
    "The estimator was fitted on other rows. Any frozen step in it, and the choice of its "
    "settings, are taken to have seen none of these."
)


def _has_probabilities(classifier: "CertifiedClassifier") -> bool:
    if classifier.estimator is None:
        return classifier.classifier == "single"
    return hasattr(classifier.estimator, "predict_proba")


def _has_margins(classifier: "CertifiedClassifier") -> bool:
    return hasattr(classifier.estimator, "decision_function")


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """Trains a network on all the rows given to `fit`, and certifies its error on new ones.

    With `estimator`, it fits that classifier on 70% of the rows, and certifies it on the others.

    The network scales numbers, encodes categories and fills gaps itself. A pipeline step in front
    of this one that was fitted on the same rows, or a search for settings over them, voids the
    certificate: use other rows, or put the pipeline or the search into `estimator`.

    Args:
      model: A built-in model's name, or anything that `train` takes; by default the preset's.
      preset: The defaults of all settings of training.
      classifier: "single" for one fixed network. "randomized" draws fresh weights for every
        prediction, and has no `predict_proba`.
      metrics: What is claimed beside the error, such as "recall" or "precision:Yes".
      confidence: The probability with which all claims hold together.
      class_weights: The weight of each class in training, as for `train`.
      target: What training aims at, as for `train`.
      subgroup_columns: Columns of a frame whose values get claims of their own.
      random_state: The seed. Keeping the best of several seeds voids the certificate.
      settings: Any further keywords of `train`, such as `{"method": "holdout"}`. With `estimator`,
        those of `certify_predictions`, such as `workdir` or `copies`, and `split`, the share that
        is fitted on.
      estimator: Any scikit-learn classifier or pipeline, in place of a network. It is cloned.
      answered_error: The most error among the rows that `answered` marks. It implies a hold-out.
      coverage: How often the sets of `predict_set` are to hold the truth. Likewise.

    Attributes:
      certificate_: The `Certificate`.
      run_: The `Run`; `run_.save(directory)` stores it for `verify` and `report`.
      estimator_: With `estimator`, its fitted clone, in place of `run_`.
      classes_: The labels, sorted.
      n_features_in_: The number of columns.
      feature_names_in_: Their names, if they came in a frame.
    """

    # For pickles that were made before these were parameters.
    estimator: Any = None
    answered_error: float | None = None
    coverage: float | None = None
    _answers_itself = False

    def __init__(
        self,
        model: Any = None,
        *,
        preset: str = "tight",
        classifier: str = "single",
        metrics: str | Sequence[str] = ("error",),
        confidence: float = 0.965,
        class_weights: Any = None,
        target: str | None = None,
        subgroup_columns: str | Sequence[str] | None = None,
        random_state: Any = 0,
        settings: Mapping[str, Any] | None = None,
        estimator: Any = None,
        answered_error: float | None = None,
        coverage: float | None = None,
    ) -> None:
        self.model = model
        self.preset = preset
        self.classifier = classifier
        self.metrics = metrics
        self.confidence = confidence
        self.class_weights = class_weights
        self.target = target
        self.subgroup_columns = subgroup_columns
        self.random_state = random_state
        self.settings = settings
        self.estimator = estimator
        self.answered_error = answered_error
        self.coverage = coverage

    def fit(self, X: Any, y: Any, groups: Any = None, subgroups: Any = None) -> Self:
        """Trains and certifies.

        Args:
          X: Shape (n, ...). An array, a sparse matrix, a frame whose columns may hold text, dates
            and gaps, or a list of texts or pictures.
          y: Shape (n,). The labels.
          groups: Shape (n,). Rows that share a value, such as a patient's visits, are not
            independent, and are split and counted together.
          subgroups: Shape (n,), or a dict or frame of such columns, for claims of their own.
        """
        settings = self._settings()
        # A refit that fails must not leave the last certificate behind.
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        # scikit-learn's checks drop the index of y.
        unpaired = other_indexes(X=X, y=y, groups=groups, subgroups=subgroups)
        doubts.refuse(unpaired, _declarations(settings))
        if _is_read_as_it_is(X) or self.estimator is not None:
            self._check_columns(X, reset=True)
            y = column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y, ensure_min_samples=2, **_ARRAYS)
        as_labels(y, "y")  # Names a missing label, which scikit-learn would trip over.
        check_classification_targets(y)
        if "classes" not in settings and len(np.unique(y)) == 1:
            raise RpbError("y holds one class only: a classifier needs at least two")
        if self.estimator is not None:
            return self._fit_estimator(X, y, groups, subgroups, settings)
        if self.answered_error is not None or self.coverage is not None:
            settings.setdefault("method", "holdout")
        run = train((X, y), groups=groups, subgroups=subgroups, **settings)
        if run.encoder.classes is None:
            raise RpbError("a classifier cannot certify a regression loss: use rpb_jax.train")
        labels = run.encoder.decode_labels(np.arange(len(run.encoder.classes)))
        self.classes_ = np.sort(labels if y.dtype.kind in "US" else labels.astype(y.dtype))
        self._columns = column_names(X) if is_frame(X) else None
        self.run_, self.certificate_ = run, run.certificate
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The certified classifier's label for each row of X, in shape (n,)."""
        check_is_fitted(self)
        if hasattr(self, "estimator_"):
            if self._answers_itself or not self.certificate_.rules:
                return np.ravel(self.estimator_.predict(X))
            return self.classes_[self._decision().answers(self._scores(X))]
        inputs = self._inputs(X)
        is_fixed = self.certificate_.classifier == "single"
        key = None if is_fixed else seed_key(secrets.randbits(64))
        return self.run_.predict(key, inputs).astype(self.classes_.dtype)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (n, classes), in the order of `classes_`.

        What is certified is the most probable class: not their calibration, nor another threshold.
        """
        return self._scores(X)

    @available_if(_has_margins)
    def decision_function(self, X: Any) -> np.ndarray:
        """The margins of `estimator_`. What is certified is `predict`."""
        check_is_fitted(self)
        return self.estimator_.decision_function(X)

    def answered(self, X: Any) -> np.ndarray:
        """Whether it answers each row or abstains, in shape (n,). It needs `answered_error`."""
        return self._decision("answered_error").answered(self._scores(X))

    def predict_set(self, X: Any) -> np.ndarray:
        """Whether each of `classes_` is in each row's set, shaped (n, classes). See `coverage`."""
        return self._decision("coverage").sets(self._scores(X))

    def _fit_estimator(
        self, X: Any, y: np.ndarray, groups: Any, subgroups: Any, settings: dict[str, Any]
    ) -> Self:
        """Fits a clone on a random part of the rows or groups, and certifies it on the rest."""
        for name, usual in _OF_NETWORKS.items():
            if settings.pop(name, usual) != usual:
                raise RpbError(f"{name} is for the network that `estimator` replaces: leave it out")
        if "classes" in settings and {*map(str, settings["classes"])} != {*map(str, np.unique(y))}:
            raise RpbError("with `estimator`, the classes are those that occur: declare no others")
        if isinstance(self.estimator, BaseEstimator) and get_tags(self).input_tags.pairwise:
            raise RpbError(
                "a precomputed kernel or distance ties each row to all the others, also to those "
                "that are held out: pass the rows themselves, and the kernel as a function"
            )
        X, y, groups = indexable(X, y, groups)
        if columns := settings.pop("subgroup_columns", None):
            subgroups = _with_columns(X, columns, subgroups)
        declared = _declarations(settings)
        dataset, classes = as_inspected(X, y, groups, declared), np.unique(y)
        found = inspection.inspect(dataset)
        raised = (*found.doubts, *doubts_about(classes.tolist()), *_find_fitted(self.estimator))
        doubts.refuse(raised, declared, has_classes="classes" in settings)
        share = settings.pop("split", 0.7)
        fitting, testing = _divide(dataset, found.rows, share, settings["seed"])
        fitted = _fitted(self.estimator, X, y, groups, fitting)
        x, aims = _safe_indexing(X, testing), settings.keys() & {"target", "answered_error"}
        answers = np.ravel(fitted.predict(x))
        if aims or "coverage" in settings:
            scores = _scores_of(fitted, x, classes)
            settings["scores"] = dict(zip(classes, scores.T, strict=True))
        if "scores" not in settings or np.any(answers != classes[scores.argmax(axis=1)]):
            for name in aims:
                raise RpbError(
                    f"{name} sets a threshold on the scores, but the estimator has one of its own, "
                    "since it does not always predict the class with the highest: pass the "
                    f"estimator without it, or leave out {name}"
                )
            settings["predictions"] = answers
        settings = {n: value for n, value in settings.items() if n != "copies"}
        copies = doubts.assumptions({n: v for n, v in declared.items() if n == "copies"})
        narrowed = same_values.assume(found.alike_within)
        settings["assumptions"] = (*settings.get("assumptions", ()), *narrowed, *copies)
        settings |= {"groups": _rows_of(groups, testing), "subgroups": _rows_of(subgroups, testing)}
        settings["held_out"] = HeldOut(_HELD_OUT, has_declared_classes="classes" in settings)
        settings["classes"] = classes
        self.certificate_ = certify_predictions(y[testing], **settings)
        self.estimator_, self.classes_, self._answers_itself = fitted, classes, not aims
        if hasattr(fitted, "n_features_in_"):
            self.n_features_in_ = fitted.n_features_in_
        return self

    def _scores(self, X: Any) -> np.ndarray:
        """What the thresholds apply to, in the order of `classes_`."""
        check_is_fitted(self)
        if hasattr(self, "estimator_"):
            return _scores_of(self.estimator_, X, self.classes_)
        inputs = self._inputs(X)
        return self.run_.predict_proba(inputs)[:, self.run_.encoder.encode_labels(self.classes_)]

    def _decision(self, needed: str | None = None) -> Decision:
        check_is_fitted(self)
        return decision_of(self.certificate_.rules, self.certificate_.classes, needed)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, BaseEstimator):
            tags.input_tags = get_tags(self.estimator).input_tags
            return tags
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.non_deterministic = self.classifier != "single"
        return tags

    def _settings(self) -> dict[str, Any]:
        """The keywords of `train`."""
        own = self.get_params(deep=False)
        del own["estimator"]
        further = checked("settings", own.pop("settings"), dict[str, Any] | None) or {}
        seed = own.pop("random_state")
        own["seed"] = (
            seed if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31)
        )
        for name in further.keys() & {*own, "groups", "subgroups"}:
            right = "random_state" if name == "seed" else name
            raise RpbError(f"settings holds {name}: pass it as the argument {right}")
        return {name: value for name, value in own.items() if value is not None} | further

    def _inputs(self, X: Any) -> Any:
        """Rows to predict for, as the kind of input that `fit` was given."""
        check_is_fitted(self)
        is_numeric_frame = is_frame(X) and self.run_.encoder.columns is None
        if _is_read_as_it_is(X) and not is_numeric_frame:
            self._check_columns(X, reset=False)
            return X
        if self._columns is None or self.run_.encoder.columns is None:
            return validate_data(self, X, reset=False, **_ARRAYS)
        rows = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
        return dict(zip(self._columns, rows.T, strict=True))

    def _check_columns(self, X: Any, *, reset: bool) -> None:
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)


def _is_read_as_it_is(X: Any) -> bool:
    """Whether the inputs are a table, texts or pictures, which scikit-learn would make numbers."""
    return is_frame(X) or is_list_of_texts(X) or bool(as_pictures(X))


def _unfitted(estimator: Any) -> Any:
    """A copy whose `fit` starts anew."""
    try:
        return clone(estimator)
    except RuntimeError as error:
        # CatBoost copies its `cat_features`, and so fails a check of `clone`, also in a pipeline.
        if any(v for name, v in estimator.get_params().items() if name.endswith("warm_start")):
            raise RpbError("the estimator cannot be cloned: turn its warm_start off") from error
        return copy.deepcopy(estimator)


def _find_fitted(estimator: Any) -> Iterator[Doubt]:
    """Predictors inside an estimator that stay fitted when it is cloned, as a frozen one does.

    The steps in front of a pipeline's last one are not looked at: they may be frozen.
    """
    while isinstance(estimator, Pipeline):
        estimator = estimator.steps[-1][1]
    if isinstance(estimator, Mapping):  # Such as the grid of a search.
        estimator = list(estimator.values())
    if isinstance(estimator, list | tuple):
        for part in estimator:
            yield from _find_fitted(part)
        return
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        return
    if hasattr(estimator, "predict") and _stays_fitted(estimator):
        yield Doubt(
            f"The estimator holds a {type(estimator).__name__} that stays fitted when it is "
            "cloned, so it may have seen the rows that are held out: pass it unfitted",
            "fitted_elsewhere",
        )
    elif not hasattr(estimator, "transform") or is_classifier(estimator):
        yield from _find_fitted(estimator.get_params(deep=False))


def _stays_fitted(estimator: Any) -> bool:
    try:
        cloned = clone(estimator)
    except RuntimeError:  # See `_unfitted`.
        return False
    if cloned is estimator:
        return True
    # A fixed rule, which needs no fit, counts as fitted for scikit-learn.
    if not isinstance(cloned, BaseEstimator) or not get_tags(cloned).requires_fit:
        return False
    try:
        check_is_fitted(cloned)
    except NotFittedError:
        return False
    return True


def _declarations(settings: Mapping[str, Any]) -> dict[str, str]:
    return ReadOptions.parse({name: settings.get(name) for name in doubts.OPTIONS}).given()


def _fitted(estimator: Any, X: Any, y: np.ndarray, groups: Any, rows: np.ndarray) -> Any:
    """A copy that is fitted on these rows. A search inside it gets their groups, if it asks."""
    copied, arguments = _unfitted(estimator), (_safe_indexing(X, rows), y[rows])
    if groups is None or not get_routing_for_object(copied).consumes("fit", ["groups"]):
        return copied.fit(*arguments)
    with config_context(enable_metadata_routing=True):
        return copied.fit(*arguments, groups=_safe_indexing(groups, rows))


def _divide(
    dataset: Dataset, rows: np.ndarray, share: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of these rows, those to fit on and the others. The order depends on the data, as a run's."""
    units = shuffling.shuffled(rows, dataset.groups, int(seed), fingerprint_with(dataset, rows))
    cut = round(checked("split", share, float) * len(units))
    if not 0 < cut < len(units):
        raise RpbError(f"a split of {share} leaves none of {len(units)} samples to fit or to test")
    return units.rows[: units.rows_before(cut)], units.rows[units.rows_before(cut) :]


def _rows_of(columns: Any, rows: np.ndarray) -> Any:
    """Some rows of a vector, a frame or a dict of columns."""
    if isinstance(columns, Mapping):
        return {name: _rows_of(column, rows) for name, column in columns.items()}
    return None if columns is None else _safe_indexing(columns, rows)


def _with_columns(X: Any, names: str | Sequence[str], subgroups: Any) -> dict[str, Any]:
    names = items_of(names) if isinstance(names, str) else names
    if subgroups is not None or not is_frame(X) or not set(names) <= set(column_names(X)):
        raise RpbError("subgroup_columns must name columns of a frame, in place of subgroups")
    return {name: X[name] for name in names}


def _scores_of(fitted: Any, X: Any, classes: np.ndarray) -> np.ndarray:
    """Its probabilities, or else its margins. A class that it was not fitted on has the least."""
    if hasattr(fitted, "predict_proba"):
        own, least = np.asarray(fitted.predict_proba(X), np.float64), 0.0
    elif len(classes) > 2 and any(
        name.endswith("decision_function_shape") and value == "ovo"
        for name, value in getattr(fitted, "best_estimator_", fitted).get_params().items()
    ):
        raise RpbError(
            "a threshold needs a score for each class: pass decision_function_shape='ovr'"
        )
    elif hasattr(fitted, "decision_function"):
        own, least = np.asarray(fitted.decision_function(X), np.float64), -np.inf
        own = np.column_stack([-own, own]) if own.ndim == 1 else own
    else:
        raise RpbError("a threshold needs an estimator with predict_proba or decision_function")
    if own.shape[1] != len(fitted.classes_):
        raise RpbError("a threshold needs one score for each class from the estimator")
    scores = np.full((len(own), len(classes)), least)
    scores[:, class_positions(np.array(list(fitted.classes_)), classes.tolist())] = own
    return scores
