"""The built-in models, for any input shape and number of classes."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.base.trees import PyTree
from rpb_jax.randomness.keys import make_host_generator

# The edges of an image are measured in this many directions.
_EDGE_DIRECTIONS = 8


def _draw_truncated_normal(
    key: jax.Array, shape: Sequence[int], dtype: jnp.dtype = jnp.float32
) -> jax.Array:
    """A kernel's starting weights: normal with a deviation of 1/√fan_in, cut at two deviations."""
    fan_in = math.prod(shape[:-1])
    return jax.random.truncated_normal(key, -2, 2, shape, dtype) / math.sqrt(fan_in)


def draw_dense_start(key: jax.Array, like: PyTree) -> PyTree:
    """Starting weights for the dense layers `like`, distributed as `MLP` draws them.

    They are drawn in NumPy: compiling `MLP.init` would be a tenth of a run on a small table.
    """
    generator = np.random.Generator(make_host_generator(key))

    def draw(leaf: np.ndarray) -> np.ndarray:
        """Zeros for a bias. For a kernel, normal draws within two deviations, over √fan_in."""
        is_bias = leaf.ndim == 1
        if is_bias:
            return np.zeros(leaf.shape, np.float32)
        kept = np.zeros(0, np.float32)
        while len(kept) < leaf.size:
            drawn = generator.standard_normal(leaf.size - len(kept), np.float32)
            kept = np.append(kept, drawn[np.abs(drawn) < 2])
        return kept.reshape(leaf.shape) / math.sqrt(len(leaf))

    return jax.tree.map(draw, like)


def _make_uniform_initializer(fan_in: int) -> Callable[..., jax.Array]:
    """A Flax initializer that draws uniformly in ±1/√fan_in, for a layer's kernel and its bias."""
    limit = 1 / math.sqrt(fan_in)

    def draw(key: jax.Array, shape: Sequence[int], dtype: jnp.dtype = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return draw


class MLP(nn.Module):
    """Dense layers with ReLU on the flattened input. With no hidden layer it is linear.

    Weights start normal with a deviation of 1/√fan_in, cut at two deviations, and biases at 0.

    Attributes:
      num_classes: The number of logits.
      hidden: The widths of the hidden layers.
    """

    num_classes: int
    hidden: Sequence[int] = (100,)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1).astype(jnp.float32)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width, kernel_init=_draw_truncated_normal)(x))
        return nn.Dense(self.num_classes, kernel_init=_draw_truncated_normal)(x)


class _ConvBlock(nn.Module):
    """Convolution without padding, bias, ReLU and max pooling, on images with channels last.

    Attributes:
      filters: The number of output channels.
      side: The side of the kernel, which shrinks to fit a smaller image.
      pool: The side of the pooling window, likewise; 1 for no pooling.
    """

    filters: int
    side: int
    pool: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps images of shape (n, height, width, channels) to ones with `filters` channels."""
        _, height, width, channels = x.shape
        kernel_shape = (min(self.side, height), min(self.side, width), channels, self.filters)
        init = _make_uniform_initializer(fan_in=math.prod(kernel_shape[:-1]))
        kernel = self.param("kernel", init, kernel_shape)
        bias = self.param("bias", init, (self.filters,))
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
        """The logits, of shape (n, num_classes), for a batch of images or vectors."""
        x = _reshape_to_images(x)
        for index, filters in enumerate(self.filters):
            is_last = index == len(self.filters) - 1
            pool = 2 if self.pool_each or is_last else 1
            x = _ConvBlock(filters, self.kernel, pool, name=f"Conv_{index}")(x)
        x = nn.relu(self._apply_dense(self.hidden, x.reshape(len(x), -1)))
        return self._apply_dense(self.num_classes, x)

    def _apply_dense(self, width: int, x: jax.Array) -> jax.Array:
        """A new dense layer of this width, applied to `x`."""
        init = _make_uniform_initializer(fan_in=x.shape[-1])
        return nn.Dense(width, kernel_init=init, bias_init=init)(x)


class EdgeMLP(nn.Module):
    """An `MLP` on fixed features of an image: the strength of its edges by place and direction.

    The features have no parameters, so they cost no KL, and few examples teach the network what
    it would need many to learn from pixels. They are the edges in 8 directions and the brightness
    of each channel. Inputs are images with channels last.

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
        """The logits, of shape (n, num_classes), for a batch of images."""
        images = jnp.moveaxis(_reshape_to_images(x), -1, 1)
        edges = _average_over_cells(_measure_edges(images), self.grid)
        # The root evens out faint and strong edges. Each example is standardized on its own.
        edges = jax.nn.standardize(jnp.sqrt(edges + 1e-6), axis=-1, epsilon=1e-3)
        brightness = _average_over_cells(images, self.grid)
        features = jnp.concatenate([edges, brightness], -1)
        return MLP(self.num_classes, self.hidden, name="head")(features)


def _reshape_to_images(x: jax.Array) -> jax.Array:
    """A batch as float32 of shape (n, height, width, channels). Missing axes get the length 1."""
    height = x.shape[1] if x.ndim > 1 else 1
    width = x.shape[2] if x.ndim > 2 else 1
    return x.reshape(len(x), height, width, -1).astype(jnp.float32)


def _measure_edges(images: jax.Array) -> jax.Array:
    """From images (n, channels, height, width), the strength of the edge at each pixel.

    The result has the shape (n, directions, height, width), and is made from the grey image.
    """
    grey = jnp.pad(images.mean(1, keepdims=True), ((0, 0), (0, 0), (1, 1), (1, 1)), "edge")
    down = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    right = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
    angles = np.linspace(0, 2 * np.pi, _EDGE_DIRECTIONS, endpoint=False, dtype=np.float32)
    angles = angles[:, None, None]
    along = np.cos(angles) * right + np.sin(angles) * down
    # √½ is cos 45°, so each gradient feeds only the two directions next to its own.
    return nn.relu(along - math.sqrt(0.5) * jnp.sqrt(down**2 + right**2))


def _average_over_cells(planes: jax.Array, grid: int) -> jax.Array:
    """Averages (n, planes, height, width) over a grid of cells, into a vector for each of n."""
    n, _, height, width = planes.shape
    by_column = planes @ _compute_cell_weights(width, grid)
    by_cell = by_column.swapaxes(2, 3) @ _compute_cell_weights(height, grid)
    return by_cell.reshape(n, -1)


def _compute_cell_weights(pixels: int, grid: int) -> np.ndarray:
    """Weights of shape (pixels, cells) that average a line of pixels over overlapping cells.

    There are `grid` cells, or fewer if there are fewer pixels. A cell's weights sum to 1, and fall
    linearly from its centre to its neighbours'.
    """
    cells = min(grid, pixels)
    pixel_centres = (np.arange(pixels)[:, None] + 0.5) * cells / pixels
    weights = np.maximum(1 - np.abs(pixel_centres - np.arange(cells) - 0.5), 0)
    return (weights / weights.sum(0)).astype(np.float32)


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
