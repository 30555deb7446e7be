"""The `fast` preset on MNIST with one ingredient changed at a time."""

import functools
from typing import Any

from absl import app

import rpb_jax
from experiments import common

CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "pixels in place of edge features": {"model": "mlp"},
    "each stage trains on its own chunk only": {"revisit": False},
    "the same KL weight in every stage": {"kl_discount": 1.0},
    "no minimum number of steps": {"min_steps": 0},
    "constant learning rate": {"schedule": "constant"},
    "one weight draw for each batch": {"sample_activations": False},
    "prior_std 0.03 for all weights": {"prior_std": 0.03},
    "bounded cross-entropy as surrogate": {"surrogate": "neurips"},
    "trained on the excess loss": {"excess": "later"},
    "objective mcallester": {"objective": "mcallester"},
    "objective quadratic": {"objective": "quadratic"},
    "objective bbb": {"objective": "bbb"},
    "10 draws": {"draws": 10},
    "inequality bernstein": {"inequality": "bernstein"},
    "a quarter of each share for the reference": {"reference_share": 0.25},
}


def changed(dataset: rpb_jax.data.Dataset, change: dict[str, Any]) -> dict[str, Any]:
    return common.summary(rpb_jax.train(dataset, **change).certificate)


def main(_: list[str]) -> None:
    results = common.Results("presets/ingredients")
    for name, change in CHANGES.items():
        results.entry(name, functools.partial(changed, common.load("mnist"), change))


if __name__ == "__main__":
    app.run(main)
