"""A classifier with scikit-learn's conventions that certifies itself while it is fitted."""

import numbers
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.base import same_values
from rpb_jax.base.arguments import convert_argument
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.aims import build_decision
from rpb_jax.certificates.decisions import Decision
from rpb_jax.commands.certify import HeldOut, certify_predictions
from rpb_jax.commands.train import train
from rpb_jax.data import doubts, inspection, shuffling
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.foreign import make_dataset_to_inspect
from rpb_jax.data.inputs import is_list_of_texts
from rpb_jax.data.labels import as_labels, find_doubtful_classes
from rpb_jax.data.options import ReadOptions, split_items
from rpb_jax.data.pictures import as_pictures
from rpb_jax.data.readers.frames import doubt_differing_indexes, is_frame, list_column_names
from rpb_jax.data.sample import fingerprint_counted_rows
from rpb_jax.engine.keywords import ModelLike
from rpb_jax.randomness.keys import make_seed_key

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import Tags, _safe_indexing, check_random_state, get_tags, indexable
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

    from rpb_jax.engine import sklearn_models
except ImportError as error:
    raise ImportError(
        "rpb_jax.estimator needs scikit-learn 1.6 or later: pip install 'rpb_jax[sklearn]'"
    ) from error

__all__ = ["CertifiedClassifier"]

# What scikit-learn's `validate_data` is to let through, since a network takes it.
_ARRAY_CHECKS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "allow_nd": True}
# The parameters that only a network has, with their defaults.
_NETWORK_DEFAULTS = {
    "model": None,
    "preset": "tight",
    "classifier": "single",
    "class_weights": None,
}
_SHARE_FITTED_ON = 0.7
_HELD_OUT_ASSUMPTION = (
    "The estimator was fitted on other rows. Any frozen step in it, and the choice of its "
    "settings, are taken to have seen none of these."
)


def _has_probabilities(classifier: "CertifiedClassifier") -> bool:
    """Whether it offers `predict_proba`, which a randomized network does not."""
    if classifier.estimator is None:
        return classifier.classifier == "single"
    return hasattr(classifier.estimator, "predict_proba")


def _has_margins(classifier: "CertifiedClassifier") -> bool:
    return hasattr(classifier.estimator, "decision_function")


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """Trains a network on all the rows given to `fit`, and certifies its error on new ones.

    With `estimator`, it fits that classifier on a random 70% of the rows or groups, and certifies
    it on the others. It is not fitted again on all rows.

    The certificate is about `predict`, not about `predict_proba`, another threshold or an ensemble.

    The network scales numbers, encodes categories and fills in missing values itself. A pipeline
    step in front of this one that was fitted on the same rows, such as a scaler or PCA, voids the
    certificate. So do resampling of the classes and a search for settings over those rows. Use
    other rows, or put the pipeline or the search into `estimator`. A step that treats each row by
    itself does no harm.

    `fit` takes no `sample_weight`, as weighted rows are no sample of the examples to come. The
    shuffle depends on the names of columns, so a frame and an array give different, equally valid
    fits.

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
      estimator: Any scikit-learn classifier or pipeline, in place of a network. It is cloned, and
        any frozen step in it must come from other data. A final classifier that stays fitted when
        it is cloned is refused, unless `settings={"assume": "fitted_elsewhere"}` declares that it
        never saw these rows. So is a precomputed kernel. A search inside it gets the `groups` if it
        asks for them. A `target` and the two aims below use its probabilities, or else its
        `decision_function`. One with a threshold of its own takes no `target` or `answered_error`.
      answered_error: The most error among the rows that `answered` marks. It implies a hold-out.
      coverage: How often the sets of `predict_set` are to hold the truth. It implies one too.

    Attributes:
      certificate_: The `Certificate`.
      run_: The `Run`; `run_.save(directory)` stores it for `verify` and `report`.
      estimator_: With `estimator`, its fitted clone, in place of `run_`. Unlike `predict`, it does
        not apply the certified thresholds.
      classes_: The labels, sorted.
      n_features_in_: The number of columns.
      feature_names_in_: Their names, if they came in a frame.
    """

    # Defaults for estimators that were pickled before they had these attributes.
    estimator: Any = None
    answered_error: float | None = None
    coverage: float | None = None
    _answers_itself = False  # Whether `estimator_.predict` gives the certified answers.

    def __init__(
        self,
        model: ModelLike | None = None,
        *,
        preset: str = "tight",
        classifier: str = "single",
        metrics: str | Sequence[str] = ("error",),
        confidence: float = 0.965,
        class_weights: str | Mapping[Any, float] | None = None,
        target: str | None = None,
        subgroup_columns: str | Sequence[str] | None = None,
        random_state: int | np.random.RandomState | None = 0,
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

    def fit(self, X: Any, y: Any, groups: ArrayLike | None = None, subgroups: Any = None) -> Self:
        """Trains and certifies.

        Args:
          X: Shape (n, ...). An array, a sparse matrix, a frame whose columns may hold text, dates
            and missing values, or a list of texts or pictures.
          y: Shape (n,). The labels.
          groups: Shape (n,). Rows that share a value, such as a patient's visits, are not
            independent, and are split and counted together.
          subgroups: Shape (n,), or a dict or frame of such columns, for claims of their own.
        """
        settings = self._collect_settings()
        # A refit that fails must not leave the last certificate behind.
        for name in list(vars(self)):
            is_result_of_fit = name.endswith("_") and not name.startswith("_")
            if is_result_of_fit:
                delattr(self, name)
        # This comes first, since scikit-learn's checks drop the pandas index of y.
        unpaired = doubt_differing_indexes(X=X, y=y, groups=groups, subgroups=subgroups)
        doubts.refuse_open_doubts(unpaired, _read_declarations(settings))
        if _is_read_as_it_is(X) or self.estimator is not None:
            self._check_columns(X, reset=True)
            y = column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y, ensure_min_samples=2, **_ARRAY_CHECKS)
        as_labels(y, "y")  # Names a missing label, which scikit-learn would trip over.
        check_classification_targets(y)
        if "classes" not in settings and len(np.unique(y)) == 1:
            raise RpbError("y holds one class only: a classifier needs at least two")
        if self.estimator is None:
            self._fit_network(X, y, groups, subgroups, settings)
        else:
            self._fit_estimator(X, y, groups, subgroups, settings)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns the certified classifier's label for each row of X, in shape (n,)."""
        check_is_fitted(self)
        if hasattr(self, "estimator_"):
            if self._answers_itself or not self.certificate_.rules:
                return np.ravel(self.estimator_.predict(X))
            answers = self._find_decision().choose_answers(self._compute_scores(X))
            return self.classes_[answers]
        inputs = self._read_inputs(X)
        is_fixed = self.certificate_.classifier == "single"
        key = None if is_fixed else make_seed_key(secrets.randbits(64))
        return self.run_.predict(key, inputs).astype(self.classes_.dtype)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns probabilities of shape (n, classes), in the order of `classes_`.

        What is certified is the most probable class: not their calibration, nor another threshold.
        """
        return self._compute_scores(X)

    @available_if(_has_margins)
    def decision_function(self, X: Any) -> np.ndarray:
        """Returns the margins of `estimator_`. What is certified is `predict`."""
        check_is_fitted(self)
        return self.estimator_.decision_function(X)

    def answered(self, X: Any) -> np.ndarray:
        """Whether it answers each row or abstains, in shape (n,). It needs `answered_error`."""
        return self._find_decision("answered_error").is_answered(self._compute_scores(X))

    def predict_set(self, X: Any) -> np.ndarray:
        """Whether each of `classes_` is in each row's set, shaped (n, classes). See `coverage`."""
        return self._find_decision("coverage").build_sets(self._compute_scores(X))

    def _fit_network(
        self, X: Any, y: np.ndarray, groups: Any, subgroups: Any, settings: dict[str, Any]
    ) -> None:
        """Trains and certifies a network with `train`, whose keywords `settings` holds."""
        if self.answered_error is not None or self.coverage is not None:
            settings.setdefault("method", "holdout")
        run = train((X, y), groups=groups, subgroups=subgroups, **settings)
        if run.encoder.classes is None:
            raise RpbError("a classifier cannot certify a regression loss: use rpb_jax.train")
        labels = run.encoder.decode_labels(np.arange(len(run.encoder.classes)))
        is_text = y.dtype.kind in "US"
        self.classes_ = np.sort(labels if is_text else labels.astype(y.dtype))
        self._columns = list_column_names(X) if is_frame(X) else None
        self.run_ = run
        self.certificate_ = run.certificate

    def _fit_estimator(
        self, X: Any, y: np.ndarray, groups: Any, subgroups: Any, settings: dict[str, Any]
    ) -> None:
        """Fits a clone on a random part of the rows or groups, and certifies it on the rest.

        `settings` is changed step by step into the keywords of `certify_predictions`.
        """
        _drop_network_settings(settings)
        classes = np.unique(y)
        has_declared_classes = "classes" in settings
        if has_declared_classes and set(map(str, settings["classes"])) != set(map(str, classes)):
            raise RpbError("with `estimator`, the classes are those that occur: declare no others")
        if isinstance(self.estimator, BaseEstimator) and get_tags(self).input_tags.pairwise:
            raise RpbError(
                "a precomputed kernel or distance ties each row to all the others, also to those "
                "that are held out: pass the rows themselves, and the kernel as a function"
            )
        X, y, groups = indexable(X, y, groups)
        subgroup_columns = settings.pop("subgroup_columns", None)
        if subgroup_columns:
            subgroups = _take_subgroup_columns(X, subgroup_columns, subgroups)

        # All rows are inspected before the split, since copies could fall on both sides of it.
        declared = _read_declarations(settings)
        dataset = make_dataset_to_inspect(X, y, groups, declared)
        found = inspection.inspect_dataset(dataset)
        raised = (
            *found.doubts,
            *find_doubtful_classes(classes.tolist()),
            *sklearn_models.doubt_fitted_parts(self.estimator),
        )
        doubts.refuse_open_doubts(raised, declared, has_classes=has_declared_classes)

        share = settings.pop("split", _SHARE_FITTED_ON)
        fit_rows, test_rows = _split_for_hold_out(dataset, found.rows, share, settings["seed"])
        fitted = sklearn_models.fit_clone(self.estimator, X, y, groups, fit_rows)
        thresholds = [name for name in ("target", "answered_error") if name in settings]
        settings |= _predict_held_out(
            fitted, _safe_indexing(X, test_rows), classes, thresholds, "coverage" in settings
        )

        # The copies have been dealt with, so only the declaration's sentence is passed on.
        settings.pop("copies", None)
        about_copies = {name: value for name, value in declared.items() if name == "copies"}
        settings["assumptions"] = (
            *settings.get("assumptions", ()),
            *same_values.state_same_values_assumptions(found.alike_within),
            *doubts.describe_declarations(about_copies),
        )
        settings["groups"] = sklearn_models.select_rows_of_columns(groups, test_rows)
        settings["subgroups"] = sklearn_models.select_rows_of_columns(subgroups, test_rows)
        settings["held_out"] = HeldOut(_HELD_OUT_ASSUMPTION, has_declared_classes)
        settings["classes"] = classes
        self.certificate_ = certify_predictions(y[test_rows], **settings)
        self.estimator_ = fitted
        self.classes_ = classes
        self._answers_itself = not thresholds
        if hasattr(fitted, "n_features_in_"):
            self.n_features_in_ = fitted.n_features_in_

    def _compute_scores(self, X: Any) -> np.ndarray:
        """Computes the probabilities or margins that thresholds apply to, ordered as `classes_`."""
        check_is_fitted(self)
        if hasattr(self, "estimator_"):
            return sklearn_models.compute_class_scores(self.estimator_, X, self.classes_)
        inputs = self._read_inputs(X)
        columns = self.run_.encoder.encode_labels(self.classes_)
        return self.run_.predict_proba(inputs)[:, columns]

    def _find_decision(self, needed: str | None = None) -> Decision:
        """Returns the certified thresholds, as rules that turn scores into answers or sets.

        `needed` is "answered_error" or "coverage" if a certificate without that threshold is
        refused.
        """
        check_is_fitted(self)
        return build_decision(self.certificate_.rules, self.certificate_.classes, needed)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

    def __sklearn_tags__(self) -> Tags:
        """Tells scikit-learn which inputs it takes, and whether its predictions are random."""
        tags = super().__sklearn_tags__()
        if isinstance(self.estimator, BaseEstimator):
            tags.input_tags = get_tags(self.estimator).input_tags
            return tags
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.non_deterministic = self.classifier != "single"
        return tags

    def _collect_settings(self) -> dict[str, Any]:
        """Joins the parameters and `settings` into the keywords of `train`."""
        parameters = self.get_params(deep=False)
        del parameters["estimator"]
        further = (
            convert_argument("settings", parameters.pop("settings"), dict[str, Any] | None) or {}
        )
        seed = parameters.pop("random_state")
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        parameters["seed"] = seed
        misplaced = further.keys() & {*parameters, "groups", "subgroups"}
        if misplaced:
            name = min(misplaced)
            argument = "random_state" if name == "seed" else name
            raise RpbError(f"settings holds {name}: pass it as the argument {argument}")
        given = {name: value for name, value in parameters.items() if value is not None}
        return given | further

    def _read_inputs(self, X: Any) -> Any:
        """Checks rows to predict for, and returns them as the kind of input that `fit` had."""
        check_is_fitted(self)
        has_named_columns = self.run_.encoder.columns is not None
        is_frame_for_array = is_frame(X) and not has_named_columns
        if _is_read_as_it_is(X) and not is_frame_for_array:
            self._check_columns(X, reset=False)
            return X
        if self._columns is None or not has_named_columns:
            return validate_data(self, X, reset=False, **_ARRAY_CHECKS)
        # It was fitted on a frame, so the array's columns get that frame's names.
        rows = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
        return dict(zip(self._columns, rows.T, strict=True))

    def _check_columns(self, X: Any, *, reset: bool) -> None:
        """Compares a frame's columns with those of `fit`; or with `reset`, remembers them."""
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)


def _is_read_as_it_is(X: Any) -> bool:
    """Whether the inputs are a table, texts or pictures, which scikit-learn would make numbers."""
    return is_frame(X) or is_list_of_texts(X) or bool(as_pictures(X))


def _read_declarations(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the settings `copies` and `assume` as checked texts, as far as they are given."""
    return ReadOptions.parse(
        {name: settings.get(name) for name in doubts.DECLARATION_OPTIONS}
    ).given()


def _drop_network_settings(settings: dict[str, Any]) -> None:
    """Removes the settings that only a network has, and refuses any that is not at its default."""
    for name, default in _NETWORK_DEFAULTS.items():
        if settings.pop(name, default) != default:
            raise RpbError(f"{name} is for the network that `estimator` replaces: leave it out")


def _split_for_hold_out(
    dataset: Dataset, rows: np.ndarray, share: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Splits `rows` at random into a `share` to fit on, and the rest. A group stays together.

    As for a run, the shuffle depends on a hash of the data as well as on the seed.
    """
    units = shuffling.shuffle_units(
        rows, dataset.groups, int(seed), fingerprint_counted_rows(dataset, rows)
    )
    n_fitted_units = round(convert_argument("split", share, float) * len(units))
    if not 0 < n_fitted_units < len(units):
        raise RpbError(f"a split of {share} leaves none of {len(units)} samples to fit or to test")
    cut = units.rows_before(n_fitted_units)
    return units.rows[:cut], units.rows[cut:]


def _predict_held_out(
    fitted: Any, X: Any, classes: np.ndarray, thresholds: Sequence[str], has_coverage: bool
) -> dict[str, Any]:
    """Returns the `predictions` or the `scores` for `certify_predictions`, or both.

    Args:
      fitted: The fitted estimator.
      X: The rows that were held out.
      classes: All classes, sorted.
      thresholds: Those of "target" and "answered_error" that are asked for. They work only if the
        scores decide the answers.
      has_coverage: Whether a coverage is asked for, which needs scores but leaves the answers.
    """
    answers = np.ravel(fitted.predict(X))
    if not thresholds and not has_coverage:
        return {"predictions": answers}
    scores = sklearn_models.compute_class_scores(fitted, X, classes)
    by_class = dict(zip(classes, scores.T, strict=True))
    has_own_threshold = np.any(answers != classes[scores.argmax(axis=1)])
    if not has_own_threshold:
        return {"scores": by_class}
    if thresholds:
        raise RpbError(
            f"{thresholds[0]} sets a threshold on the scores, but the estimator has one of its "
            "own, since it does not always predict the class with the highest: pass the "
            f"estimator without it, or leave out {thresholds[0]}"
        )
    return {"scores": by_class, "predictions": answers}


def _take_subgroup_columns(X: Any, names: str | Sequence[str], subgroups: Any) -> dict[str, Any]:
    """Returns the frame's columns of these names. Refuses them beside an argument `subgroups`."""
    names = split_items(names) if isinstance(names, str) else names
    has_columns = is_frame(X) and set(names) <= set(list_column_names(X))
    if subgroups is not None or not has_columns:
        raise RpbError("subgroup_columns must name columns of a frame, in place of subgroups")
    return {name: X[name] for name in names}
