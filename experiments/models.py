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
EPOCHS, BATCH_SIZE = 20, 125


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
        x = (x + nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x)))[:, 0]
        dense = functools.partial(nn.Dense, bias_init=nn.initializers.normal(1e-6))
        x = x + dense(self.width)(nn.gelu(dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.num_classes)(nn.LayerNorm()(x))


class ResNet(nn.Module):
    """A stem and two residual blocks, each of which halves the image, with batch normalization."""

    num_classes: int = 10

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = True) -> jax.Array:
        def layer(x: jax.Array, filters: int, side: int, stride: int) -> jax.Array:
            x = nn.Conv(filters, (side, side), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)

        x = nn.relu(layer(images, 8, 3, 2))
        for filters in (16, 32):
            branch = layer(nn.relu(layer(x, filters, 3, 2)), filters, 3, 1)
            x = nn.relu(layer(x, filters, 1, 2) + branch)
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


def ordinary(model: nn.Module, n: int) -> dict[str, Any]:
    """The test error after plain training with AdamW on n examples. It has no certificate."""
    sample = rpb_jax.data.prepare(rpb_jax.data.load("mnist_sample"))
    (x, y), test = sample.train.take(np.arange(n)), sample.test.take(np.arange(len(sample.test)))
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.003, EPOCHS * n // BATCH_SIZE))

    @jax.jit
    def step(params: Any, statistics: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            logits, updated = model.apply(
                {**statistics, "params": params}, x, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated

        gradient, statistics = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), statistics, state

    statistics = jax.jit(model.init)(jax.random.key(0), x[:1])
    params, generator = statistics.pop("params"), np.random.default_rng(0)
    state = optimizer.init(params)
    for _ in range(EPOCHS):
        for rows in generator.permutation(n).reshape(-1, BATCH_SIZE):
            params, statistics, state = step(params, statistics, state, x[rows], y[rows])
    apply = functools.partial(model.apply, train=False) if statistics else model.apply
    logits = jax.jit(apply)({**statistics, "params": params}, test[0])
    return {"test_error": float(np.mean(np.argmax(logits, 1) != test[1]))}


def certified(model: nn.Module, **settings: Any) -> dict[str, Any]:
    return common.summary(rpb_jax.train("mnist_sample", model, **settings).certificate)


def main(_: list[str]) -> None:
    results = common.Results("models")
    for model, ways in ((ViT(), WAYS), (ResNet(), ("fast", "tight"))):
        name = type(model).__name__
        for way in ways:
            results.entry(f"{name} {way}", functools.partial(certified, model, **WAYS[way]))
        results.entry(f"{name} ordinary", functools.partial(ordinary, model, 7000))


if __name__ == "__main__":
    app.run(main)
