"""A vision transformer and a residual network on the 10,000 embedded digits."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app

import rpb_jax
from experiments import common

WAYS = {
    "fast": {"preset": "fast"},
    "tight": {"preset": "tight", "classifier": "single"},
    "holdout": {"preset": "tight", "method": "holdout"},
}
# These are for ordinary training, with no certificate.
EPOCHS = 20
BATCH_SIZE = 125
ORDINARY_EXAMPLES = 7000


class ViT(nn.Module):
    """One transformer layer on 16 patches and a class token, with the customary starting values."""

    num_classes: int = 10
    width: int = 32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (7, 7), strides=7)(images).reshape(len(images), -1, self.width)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        x = x + nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x))
        x = x[:, 0]  # Only the class token is read from here on.
        dense = functools.partial(nn.Dense, bias_init=nn.initializers.normal(1e-6))
        x = x + dense(self.width)(nn.gelu(dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.num_classes)(nn.LayerNorm()(x))


class ResNet(nn.Module):
    """A stem and two residual blocks, each of which halves the image, with batch normalization."""

    num_classes: int = 10

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = True) -> jax.Array:
        def convolve(x: jax.Array, filters: int, side: int, stride: int) -> jax.Array:
            x = nn.Conv(filters, (side, side), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)

        x = nn.relu(convolve(images, filters=8, side=3, stride=2))
        for filters in (16, 32):
            branch = convolve(
                nn.relu(convolve(x, filters, side=3, stride=2)), filters, side=3, stride=1
            )
            x = nn.relu(convolve(x, filters, side=1, stride=2) + branch)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


def train_ordinarily(model: nn.Module, n: int) -> dict[str, Any]:
    """Returns the test error after training with AdamW on n examples. It has no certificate."""
    sample = rpb_jax.data.prepare(rpb_jax.data.load("mnist_sample"))
    x, y = sample.train.take(np.arange(n))
    x_test, y_test = sample.test.take(np.arange(len(sample.test)))
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.003, EPOCHS * n // BATCH_SIZE))

    @jax.jit
    def take_step(params: Any, statistics: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        """Returns the weights, batch statistics and optimizer's state after one batch."""

        def compute_loss(params: Any) -> Any:
            logits, updated = model.apply(
                {**statistics, "params": params}, x, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated

        gradient, statistics = jax.grad(compute_loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), statistics, state

    statistics = jax.jit(model.init)(jax.random.key(0), x[:1])
    params = statistics.pop("params")  # What is left are the batch statistics, if there are any.
    generator = np.random.default_rng(0)
    state = optimizer.init(params)
    for _ in range(EPOCHS):
        for rows in generator.permutation(n).reshape(-1, BATCH_SIZE):
            params, statistics, state = take_step(params, statistics, state, x[rows], y[rows])
    apply = functools.partial(model.apply, train=False) if statistics else model.apply
    logits = jax.jit(apply)({**statistics, "params": params}, x_test)
    return {"test_error": float(np.mean(np.argmax(logits, 1) != y_test))}


def train_certified(model: nn.Module, way: str) -> dict[str, Any]:
    """Returns the bounds and the test error under one of `WAYS`."""
    return common.summarize_certificate(
        rpb_jax.train("mnist_sample", model, **WAYS[way]).certificate
    )


def main(_: list[str]) -> None:
    """Stores each model's results, with a certificate and under ordinary training."""
    results = common.Results("models")
    for model, ways in ((ViT(), WAYS), (ResNet(), ("fast", "tight"))):
        name = type(model).__name__
        for way in ways:
            results.read_or_compute(f"{name} {way}", functools.partial(train_certified, model, way))
        results.read_or_compute(
            f"{name} ordinary", functools.partial(train_ordinarily, model, ORDINARY_EXAMPLES)
        )


if __name__ == "__main__":
    app.run(main)
