"""A classifier with scikit-learn's conventions that certifies itself while it is fitted."""

import numbers
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from rpb_jax.api import train
from rpb_jax.arguments import checked
from rpb_jax.data.dataset import is_list_of_texts
from rpb_jax.data.frames import column_names, is_frame, warn_of_other_indexes
from rpb_jax.data.labels import as_labels
from rpb_jax.data.pictures import as_pictures
from rpb_jax.errors import RpbError
from rpb_jax.keys import seed_key

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        "rpb_jax.estimator needs scikit-learn 1.6 or later: pip install 'rpb_jax[sklearn]'"
    ) from error

__all__ = ["CertifiedClassifier"]

_ARRAYS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "allow_nd": True}


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """Trains a network on all the rows given to `fit`, and certifies its error on new ones.

    It scales numbers, encodes categories and fills gaps itself. A pipeline step that was fitted on
    the same rows, or a search for settings over them, voids the certificate: use other rows.

    Args:
      model: A stock model's name, or anything that `train` takes; by default the preset's.
      preset: The defaults of all settings of training.
      classifier: "single" for one fixed network. "randomized" draws fresh weights for every
        prediction, and has no `predict_proba`.
      metrics: What is claimed beside the error, such as "recall" or "precision:Yes".
      confidence: The probability with which all claims hold together.
      class_weights: The weight of each class in training, as for `train`.
      target: What training aims at, as for `train`.
      subgroup_columns: Columns of a frame whose values get claims of their own.
      random_state: The seed. Keeping the best of several seeds voids the certificate.
      settings: Any further keywords of `train`, such as `{"method": "holdout"}`.

    Attributes:
      certificate_: The `Certificate`.
      run_: The `Run`; `run_.save(directory)` stores it for `verify` and `report`.
      classes_: The labels, sorted.
      n_features_in_: The number of columns.
      feature_names_in_: Their names, if they came in a frame.
    """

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
        warn_of_other_indexes(X=X, y=y)  # scikit-learn's checks drop the index of y.
        if _is_read_as_it_is(X):
            self._check_columns(X, reset=True)
            y = column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y, ensure_min_samples=2, **_ARRAYS)
        as_labels(y, "y")  # Names a missing label, which scikit-learn would trip over.
        check_classification_targets(y)
        if "classes" not in settings and len(np.unique(y)) == 1:
            raise RpbError("y holds one class only: a classifier needs at least two")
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
        inputs = self._inputs(X)
        is_fixed = self.certificate_.classifier == "single"
        key = None if is_fixed else seed_key(secrets.randbits(64))
        return self.run_.predict(key, inputs).astype(self.classes_.dtype)

    @available_if(lambda self: self.classifier == "single")
    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (n, classes), in the order of `classes_`.

        What is certified is the most probable class: not their calibration, nor another threshold.
        """
        inputs = self._inputs(X)
        return self.run_.predict_proba(inputs)[:, self.run_.encoder.encode_labels(self.classes_)]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "run_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.non_deterministic = self.classifier != "single"
        return tags

    def _settings(self) -> dict[str, Any]:
        """The keywords of `train`."""
        own = self.get_params(deep=False)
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
