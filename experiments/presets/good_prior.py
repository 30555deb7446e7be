"""What is certified of a pretrained model from few examples, beside its own test-set bound."""

import functools
from typing import Any

import jax
import numpy as np
from absl import app

import rpb_jax
from experiments import common

SIZES = (50, 200, 1000)
SAMPLES = 5
WAYS: dict[str, dict[str, Any]] = {
    "fast": {"preset": "fast"},
    "single": {"preset": "tight", "classifier": "single"},
    "holdout": {"preset": "tight", "method": "holdout"},
}
_PRETRAINING_DIGITS = 500
_DELTA = 0.035
_MODULE = rpb_jax.networks.MLP(num_classes=10, hidden=(100,))


@functools.cache
def _load_digits() -> tuple[np.ndarray, np.ndarray]:
    """Returns the embedded digits as rows of pixels in [0, 1], and their labels."""
    digits = rpb_jax.data.load("mnist_sample")
    return np.float32(digits.x.reshape(len(digits.y), -1) / 255), digits.y


def _take_digits(start: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = _load_digits()
    return x[start : start + n], y[start : start + n]


@functools.cache
def _pretrain() -> Any:
    """Returns the weights of a small dense network that is trained on the first digits."""
    digits = _take_digits(start=0, n=_PRETRAINING_DIGITS)
    run = rpb_jax.train(digits, _MODULE, method="holdout", split=(0.99, 0.01), scaling="none")
    return run.parameters()


def measure_sample(n: int, sample: int) -> dict[str, Any]:
    """Returns each way's bound on n digits, and the pretrained model's own binomial bound on them.

    Samples with different numbers share no digit with each other, or with the pretraining.
    """
    x, y = _take_digits(_PRETRAINING_DIGITS + sample * max(SIZES), n)
    weights = _pretrain()
    answers = jax.jit(_MODULE.apply)(weights, x).argmax(1)
    own = rpb_jax.bounds.binomial_tail_bound(np.sum(answers != y), n=n, delta=_DELTA)
    model = rpb_jax.Model(_MODULE, weights, never_saw_data=True)
    certificates = {
        way: rpb_jax.train((x, y), model, classes=range(10), **settings).certificate
        for way, settings in WAYS.items()
    }
    bounds = {way: certificate.tightest for way, certificate in certificates.items()}
    serves_untouched = certificates["holdout"].serves_untouched
    return bounds | {"own": float(own), "serves_untouched": serves_untouched}


def main(_: list[str]) -> None:
    """Stores the bounds for each size and each sample."""
    results = common.Results("presets/good_prior")
    for n in SIZES:
        for sample in range(SAMPLES):
            results.read_or_compute(
                f"n = {n}, sample {sample}", functools.partial(measure_sample, n, sample)
            )


if __name__ == "__main__":
    app.run(main)
