"""What a careful user of scikit-learn, or of CatBoost, would do by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import compose, ensemble, impute, linear_model, model_selection, preprocessing
from sklearn.pipeline import Pipeline, make_pipeline

from experiments import common
from experiments.tables.sources import Split

Predict = Callable[[pd.DataFrame], np.ndarray]

_FITTED_FRACTION = 0.7


def make_candidates(x: pd.DataFrame, seed: int) -> dict[str, Pipeline]:
    """Logistic regression and boosted trees, each with the preprocessing that suits it."""
    numbers = list(x.select_dtypes("number").columns)
    texts = [name for name in x.columns if name not in numbers]
    scaled = make_pipeline(
        impute.SimpleImputer(strategy="median", add_indicator=True), preprocessing.StandardScaler()
    )

    def make_encoder(for_numbers: Pipeline | str) -> compose.ColumnTransformer:
        one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return compose.make_column_transformer((for_numbers, numbers), (one_hot, texts))

    return {
        "logistic": make_pipeline(
            make_encoder(scaled), linear_model.LogisticRegression(max_iter=1000)
        ),
        "trees": make_pipeline(
            make_encoder("passthrough"), ensemble.HistGradientBoostingClassifier(random_state=seed)
        ),
    }


def fit_scikit_learn(x: pd.DataFrame, y: np.ndarray, seed: int, text: str | None) -> Predict:
    """Fits the candidate that is better in cross-validation. It takes text for categories."""
    models = make_candidates(x, seed)
    accuracy = {
        name: model_selection.cross_val_score(model, x, y, cv=5).mean()
        for name, model in models.items()
    }
    best = max(accuracy, key=lambda name: accuracy[name])
    return models[best].fit(x, y).predict


def fit_catboost(x: pd.DataFrame, y: np.ndarray, seed: int, text: str | None) -> Predict:
    """CatBoost with its default settings, told which columns are categories and which is text."""
    from catboost import CatBoostClassifier

    dates = list(x.select_dtypes(["datetime", "datetimetz"]))
    words = [name for name in x.select_dtypes(exclude=["number", "bool"]) if name not in dates]

    def convert_columns(x: pd.DataFrame) -> pd.DataFrame:
        """CatBoost takes dates as numbers, and categories as strings with no missing value."""
        x = x.assign(**{name: x[name].astype("int64") for name in dates})
        return x.assign(**{name: x[name].astype(object).fillna("").astype(str) for name in words})

    model = CatBoostClassifier(
        random_seed=seed,
        cat_features=[name for name in words if name != text],
        text_features=None if text is None else [text],
        thread_count=common.describe_machine()["cores"],
        verbose=False,
        allow_writing_files=False,
    ).fit(convert_columns(x), y)
    return lambda x: model.predict(convert_columns(x)).ravel()


RIVALS = {"rival": fit_scikit_learn, "catboost": fit_catboost}


def certify_rival(
    data: Split, seed: int, delta: float, rival: str, text: str | None
) -> dict[str, Any]:
    """Fits a rival on 70% of the shuffled rows, and takes Clopper–Pearson on the rest.

    `rival` is one of `RIVALS`, and `text` names any column of free text.
    """
    cut = round(_FITTED_FRACTION * len(data.y))
    predict = RIVALS[rival](data.x[:cut], data.y[:cut], seed, text)
    errors = int(np.sum(predict(data.x[cut:]) != data.y[cut:]))
    n_held_out = len(data.y) - cut
    return {
        "bound": float(stats.beta.isf(delta, errors + 1, n_held_out - errors)),
        "test_error": float(np.mean(predict(data.x_test) != data.y_test)),
    }
