"""What a user of CatBoost would run: python catboost_process.py TABLE.csv LABEL [TEXT_COLUMN].

It fits CatBoost with its default settings on 70% of the shuffled rows, saves the model, and prints
the exact binomial bound from the rest. It is run by its path, so that it does not import JAX.
"""

import json
import sys

import pandas as pd
from catboost import CatBoostClassifier
from scipy import special

_FITTED_FRACTION = 0.7
# What the presets spend by default: δ = 0.025 and δ′ = 0.01.
_DELTA = 0.035


def certify(path: str, label: str, text: str | None = None) -> float:
    """The bound on the error of the model that is fitted."""
    x = pd.read_csv(path).sample(frac=1, random_state=0)
    y = x.pop(label).astype(str).to_numpy()
    words = list(x.select_dtypes(exclude=["number", "bool"]))
    x[words] = x[words].fillna("").astype(str)
    model = CatBoostClassifier(
        cat_features=[name for name in words if name != text],
        text_features=None if text is None else [text],
        verbose=False,
        allow_writing_files=False,
    )
    cut = round(_FITTED_FRACTION * len(y))
    model.fit(x[:cut], y[:cut])
    model.save_model("model.cbm")
    errors = int((model.predict(x[cut:]).ravel() != y[cut:]).sum())
    return float(special.betainccinv(errors + 1, len(y) - cut - errors, _DELTA))


if __name__ == "__main__":
    print(json.dumps({"bound": certify(*sys.argv[1:])}))
