"""What is certified of a pretrained model from few examples, beside its own test-set bound."""

import functools
from typing import Any

import jax
import numpy as np
from absl import app

import rpb_jax
from experiments import common

SIZES, SAMPLES = (50, 200, 1000), 5
WAYS: dict[str, dict[str, Any]] = {
    "fast": {"preset": "fast"},
    "single": {"preset": "tight", "classifier": "single"},
    "holdout": {"preset": "tight", "method": "holdout"},
}
_PRETRAINED_ON, _DELTA = 500, 0.035
_MODULE = rpb_jax.networks.MLP(10, (100,))


@functools.cache
def _digits() -> tuple[np.ndarray, np.ndarray]:
    digits = rpb_jax.data.load("mnist_sample")
    return np.float32(digits.x.reshape(len(digits.y), -1) / 255), digits.y


@functools.cache
def _weights() -> Any:
    """Those of a small dense network, from the first digits. No sample below has these."""
    first = tuple(part[:_PRETRAINED_ON] for part in _digits())
    settings = {"method": "holdout", "split": (0.99, 0.01), "scaling": "none"}
    return rpb_jax.train(first, _MODULE, **settings).parameters()


def measured(n: int, sample: int) -> dict[str, Any]:
    """Each way's bound on n digits, and the exact binomial bound of the given weights on them."""
    start = _PRETRAINED_ON + sample * max(SIZES)
    x, y = (part[start : start + n] for part in _digits())
    answers = jax.jit(_MODULE.apply)(_weights(), x).argmax(1)
    own = rpb_jax.bounds.binomial_tail_bound(np.sum(answers != y), n=n, delta=_DELTA)
    model = rpb_jax.Model(_MODULE, _weights(), never_saw_data=True)
    made = {
        way: rpb_jax.train((x, y), model, classes=range(10), **settings).certificate
        for way, settings in WAYS.items()
    }
    bounds = {way: certificate.tightest for way, certificate in made.items()}
    return bounds | {"own": float(own), "serves_untouched": made["holdout"].serves_untouched}


def main(_: list[str]) -> None:
    results = common.Results("presets/good_prior")
    for n in SIZES:
        for sample in range(SAMPLES):
            results.entry(f"n = {n}, sample {sample}", functools.partial(measured, n, sample))


if __name__ == "__main__":
    app.run(main)
