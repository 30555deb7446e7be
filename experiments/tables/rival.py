"""What a careful user of scikit-learn, or of CatBoost, would do by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import compose, ensemble, impute, linear_model, model_selection, preprocessing
from sklearn.pipeline import Pipeline, make_pipeline

from experiments import common

Predict = Callable[[pd.DataFrame], np.ndarray]

_FITTED_FRACTION = 0.7


def candidates(x: pd.DataFrame, seed: int) -> dict[str, Pipeline]:
    """Logistic regression and boosted trees, each with the preprocessing that suits it."""
    numbers = list(x.select_dtypes("number").columns)
    texts = [name for name in x.columns if name not in numbers]
    scaled = make_pipeline(
        impute.SimpleImputer(strategy="median", add_indicator=True), preprocessing.StandardScaler()
    )

    def encoded(for_numbers: Any) -> compose.ColumnTransformer:
        one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return compose.make_column_transformer((for_numbers, numbers), (one_hot, texts))

    return {
        "logistic": make_pipeline(encoded(scaled), linear_model.LogisticRegression(max_iter=1000)),
        "trees": make_pipeline(
            encoded("passthrough"), ensemble.HistGradientBoostingClassifier(random_state=seed)
        ),
    }


def scikit_learn(x: pd.DataFrame, y: np.ndarray, seed: int, text: str | None) -> Predict:
    """The better of the `candidates` in cross-validation. A column of text is only categories."""
    models = candidates(x, seed)
    accuracy = {
        name: model_selection.cross_val_score(model, x, y, cv=5).mean()
        for name, model in models.items()
    }
    return models[max(accuracy, key=accuracy.__getitem__)].fit(x, y).predict


def catboost(x: pd.DataFrame, y: np.ndarray, seed: int, text: str | None) -> Predict:
    """CatBoost with its default settings, told which columns are categories and which is text."""
    from catboost import CatBoostClassifier

    dates = list(x.select_dtypes(["datetime", "datetimetz"]))
    words = [name for name in x.select_dtypes(exclude=["number", "bool"]) if name not in dates]

    def filled(x: pd.DataFrame) -> pd.DataFrame:
        x = x.assign(**{name: x[name].astype("int64") for name in dates})
        return x.assign(**{name: x[name].astype(object).fillna("").astype(str) for name in words})

    model = CatBoostClassifier(
        random_seed=seed,
        cat_features=[name for name in words if name != text],
        text_features=None if text is None else [text],
        thread_count=common.machine()["cores"],
        verbose=False,
        allow_writing_files=False,
    ).fit(filled(x), y)
    return lambda x: model.predict(filled(x)).ravel()


RIVALS = {"rival": scikit_learn, "catboost": catboost}


def certify(
    x: pd.DataFrame,
    y: np.ndarray,
    x_test: pd.DataFrame,
    y_test: np.ndarray,
    seed: int,
    delta: float,
    rival: str = "rival",
    text: str | None = None,
) -> dict[str, Any]:
    """Fits a rival on 70% of the shuffled rows, and takes Clopper–Pearson on the rest."""
    cut = round(_FITTED_FRACTION * len(y))
    predict = RIVALS[rival](x[:cut], y[:cut], seed, text)
    errors, n = int(np.sum(predict(x[cut:]) != y[cut:])), len(y) - cut
    return {
        "bound": float(stats.beta.isf(delta, errors + 1, n - errors)),
        "test_error": float(np.mean(predict(x_test) != y_test)),
    }
