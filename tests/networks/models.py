"""Models with every way in which a weight can meet more than one input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class Sequence(nn.Module):
    """An embedding, LayerNorm, attention and a dense layer over tokens, then a head."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.LayerNorm()(nn.Embed(5, 4)(tokens))
        x = x + nn.MultiHeadDotProductAttention(2, dropout_rate=0.5)(x)
        return nn.Dense(3, name="head")(nn.Dense(4, name="each")(x).mean(1))


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer = nn.Dense(4, name="twice")
        return nn.Dense(3, name="head")(layer(jnp.tanh(layer(x))))


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        kernel = self.param("tied", nn.initializers.normal(0.5), (4, 4))
        return nn.Dense(3, name="head")(x @ kernel @ kernel.T)


class ReadsChild(nn.Module):
    @nn.compact
    def __call__(self, x):
        child = nn.Dense(3, name="child")
        return child(x) - x @ child.variables["params"]["kernel"]


class Scanned(nn.Module):
    """The kernel appears once in the program, but inside a loop."""

    @nn.compact
    def __call__(self, x):
        kernel = self.param("looped", nn.initializers.normal(0.5), (4, 4))
        return jax.lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ kernel), x)[:, :3]


class HiddenInJit(nn.Module):
    @nn.compact
    def __call__(self, x):
        once, twice = (
            self.param(n, nn.initializers.normal(0.5), (4, 4)) for n in ("once", "twice")
        )
        return jax.jit(lambda a, b: (a.T @ (x @ b @ b).T).T[:, :3])(once, twice)


class Tiled(nn.Module):
    """One product, in which the kernel meets two copies of the input."""

    @nn.compact
    def __call__(self, x):
        both = nn.Dense(3, name="tiled")(jnp.stack([x, x], 1))
        return both[:, 0] + both[:, 1]


class WeightTimesWeight(nn.Module):
    @nn.compact
    def __call__(self, x):
        left = self.param("left", nn.initializers.normal(0.5), (4,))
        return x[:, :3] * (left @ self.param("right", nn.initializers.normal(0.5), (4,)))


class HalfPrecision(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, dtype=jnp.bfloat16)(x)


class Regularised(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(x))
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=False)(nn.relu(x)))


class RegularisedNnx(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, num_classes, rngs=rngs)])
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.relu(self.norm(self.layers[0](x)))))


class TiedNnx(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.second = nnx.Linear(4, 4, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.second(self.first(x)))
