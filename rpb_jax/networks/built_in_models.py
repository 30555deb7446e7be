"""The built-in models, for any input shape and number of classes."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def _cut_normal(key: jax.Array, shape: Sequence[int], dtype: jnp.dtype = jnp.float32) -> jax.Array:
    """Standard deviation 1/√fan_in, cut at two deviations."""
    return jax.random.truncated_normal(key, -2, 2, shape, dtype) / math.sqrt(math.prod(shape[:-1]))


def _uniform(fan_in: int) -> Callable[..., jax.Array]:
    limit = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -limit, limit
    )


class MLP(nn.Module):
    """Dense layers with ReLU on the flattened input. With no hidden layer it is linear."""

    num_classes: int
    hidden: Sequence[int] = (100,)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1).astype(jnp.float32)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width, kernel_init=_cut_normal)(x))
        return nn.Dense(self.num_classes, kernel_init=_cut_normal)(x)


class _Conv(nn.Module):
    """Convolution, bias, ReLU and max pooling."""

    filters: int
    side: int
    pool: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (*(min(self.side, side) for side in x.shape[1:3]), x.shape[-1], self.filters)
        init = _uniform(math.prod(shape[:-1]))
        kernel, bias = self.param("kernel", init, shape), self.param("bias", init, shape[-1:])
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        if self.pool > 1:
            window = tuple(min(self.pool, side) for side in x.shape[1:3])
            x = nn.max_pool(x, window, window)
        # Bias and ReLU commute with the maximum, and after it have a quarter of the work.
        return nn.relu(x + bias)


class CNN(nn.Module):
    """Convolutions without padding, max pooling, one hidden dense layer.

    Inputs are images with channels last; a vector counts as an image one pixel wide. Kernels and
    pooling shrink to fit small images. Weights and biases start uniform in ±1/√fan_in.

    Attributes:
      num_classes: The number of logits.
      filters: The channels of each convolution.
      kernel: The side of the kernels.
      pool_each: Whether 2×2 pooling follows each convolution, or only the last.
      hidden: The width of the dense layer.
    """

    num_classes: int
    filters: Sequence[int] = (16, 32)
    kernel: int = 5
    pool_each: bool = True
    hidden: int = 128

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _as_images(x)
        for index, filters in enumerate(self.filters, 1):
            pool = self.pool_each or index == len(self.filters)
            x = _Conv(filters, self.kernel, 2 if pool else 1, name=f"Conv_{index - 1}")(x)
        x = nn.relu(self._dense(self.hidden, x.reshape(len(x), -1)))
        return self._dense(self.num_classes, x)

    def _dense(self, width: int, x: jax.Array) -> jax.Array:
        init = _uniform(x.shape[-1])
        return nn.Dense(width, kernel_init=init, bias_init=init)(x)


class EdgeMLP(nn.Module):
    """An `MLP` on fixed features of an image: the strength of its edges by place and direction.

    The features have no parameters, so they cost no KL, and few examples teach the network what
    it would need many to learn from pixels.

    Attributes:
      num_classes: The number of logits.
      hidden: The widths of the hidden layers.
      grid: The features are averaged over `grid` × `grid` overlapping cells.
    """

    num_classes: int
    hidden: Sequence[int] = (100,)
    grid: int = 7

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(_as_images(x), -1, 1)
        height, width = x.shape[2:]
        grey = jnp.pad(x.mean(1, keepdims=True), ((0, 0), (0, 0), (1, 1), (1, 1)), "edge")
        down = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
        right = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
        angles = np.linspace(0, 2 * np.pi, 8, endpoint=False, dtype=np.float32)[:, None, None]
        along = np.cos(angles) * right + np.sin(angles) * down
        # Each gradient feeds the two directions next to its own.
        edges = nn.relu(along - math.sqrt(0.5) * jnp.sqrt(down**2 + right**2))

        def pooled(planes: jax.Array) -> jax.Array:
            columns = planes @ _cells(width, self.grid)
            return (columns.swapaxes(2, 3) @ _cells(height, self.grid)).reshape(len(x), -1)

        # The root evens out faint and strong edges.
        features = [_standardised(jnp.sqrt(pooled(edges) + 1e-6)), pooled(x)]
        return MLP(self.num_classes, self.hidden, name="head")(jnp.concatenate(features, -1))


def _as_images(x: jax.Array) -> jax.Array:
    height, width, *_ = (*x.shape[1:], 1, 1)
    return x.reshape(len(x), height, width, -1).astype(jnp.float32)


def _cells(pixels: int, grid: int) -> np.ndarray:
    """Triangular weights of shape (pixel, cell); each cell's sum to 1."""
    cells = min(grid, pixels)
    places = (np.arange(pixels)[:, None] + 0.5) * cells / pixels
    weights = np.maximum(1 - np.abs(places - np.arange(cells) - 0.5), 0)
    return (weights / weights.sum(0)).astype(np.float32)


def _standardised(features: jax.Array) -> jax.Array:
    """Each example on its own."""
    return jax.nn.standardize(features, axis=-1, epsilon=1e-3)


# Stored runs name their model by these keys, so what a key builds can never change.
BUILT_IN_MODELS: dict[str, Callable[..., nn.Module]] = {
    "linear": functools.partial(MLP, hidden=()),
    "mlp": MLP,
    "wide_mlp": functools.partial(MLP, hidden=(512,)),
    "cnn": CNN,
    "edges": EdgeMLP,
    "wide_edges": functools.partial(EdgeMLP, hidden=(512,), grid=10),
    "paper_mlp": functools.partial(MLP, hidden=(600, 600, 600)),
    "paper_cnn": functools.partial(CNN, filters=(32, 64), kernel=3, pool_each=False),
}
