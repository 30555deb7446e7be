"""What a careful user of scikit-learn would do by hand."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import compose, ensemble, impute, linear_model, model_selection, preprocessing
from sklearn.pipeline import Pipeline, make_pipeline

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


def certify(
    x: pd.DataFrame,
    y: np.ndarray,
    x_test: pd.DataFrame,
    y_test: np.ndarray,
    seed: int,
    delta: float,
) -> dict[str, Any]:
    """Picks a model by cross-validation on 70% of shuffled rows; Clopper–Pearson on the rest."""
    cut = round(_FITTED_FRACTION * len(y))
    models = candidates(x, seed)
    accuracy = {
        name: model_selection.cross_val_score(model, x[:cut], y[:cut], cv=5).mean()
        for name, model in models.items()
    }
    best = max(accuracy, key=accuracy.__getitem__)
    model = models[best].fit(x[:cut], y[:cut])
    errors, n = int(np.sum(model.predict(x[cut:]) != y[cut:])), len(y) - cut
    return {
        "bound": float(stats.beta.isf(delta, errors + 1, n - errors)),
        "test_error": float(np.mean(model.predict(x_test) != y_test)),
        "model": best,
    }
