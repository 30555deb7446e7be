"""The core's functions on the paper's networks and on rows of MNIST's shape, divided by rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from experiments.gpu import costs, h100
from rpb_jax import core, networks
from rpb_jax.posteriors import Gaussian

_ROWS = 60_000
_NETWORKS = {
    "linear": networks.MLP(num_classes=10, hidden=()),
    "dense": networks.MLP(num_classes=10, hidden=(600, 600, 600)),
    "convolutional": networks.CNN(num_classes=10, filters=(32, 64), kernel=3, pool_each=False),
}
_TRAINING = {"optimizer": optax.adam(0.01), "steps": 1000}
_KEYS = 8


def _train(key: jax.Array, apply: Callable, prior: Gaussian, x: jax.Array, y: jax.Array) -> Any:
    return core.train_stage(key, apply, prior, x, y, start=0, stop=_ROWS // 2, **_TRAINING)


def _measure(
    key: jax.Array, apply: Callable, prior: Gaussian, x: jax.Array, y: jax.Array, **options: Any
) -> jax.Array:
    """Measures a stage. Any posterior will do that is not the prior itself."""
    posterior = jax.tree.map(lambda leaf: leaf / 2, prior)
    return core.measure_stage(key, apply, posterior, prior, x, y, start=0, **options)


def _recurse(
    key: jax.Array, apply: Callable, prior: Gaussian, x: jax.Array, y: jax.Array, **options: Any
) -> core.Recursion:
    ends = [_ROWS // part for part in (32, 16, 8, 4, 2, 1)]
    return core.recursion(key, apply, prior, x, y, ends=ends, **_TRAINING, **options)


def _measure_keys(key: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
    """Measures a stage with several keys at once, under `vmap`."""
    keys = jax.random.split(key, _KEYS)
    return jax.vmap(lambda own: _measure(own, *arguments, **options))(keys)


# By name: the network, and the function of a key, `apply`, a prior and the rows.
PROGRAMS: dict[str, tuple[str, Callable[..., Any]]] = {
    "train_stage, dense": ("dense", _train),
    "measure_stage, dense": ("dense", _measure),
    "recursion, dense": ("dense", _recurse),
    "train_stage, convolutional": ("convolutional", _train),
    "measure_stage, convolutional": ("convolutional", _measure),
    "recursion, linear": ("linear", _recurse),
    "recursion, linear, on the excess, with betting": (
        "linear",
        functools.partial(_recurse, excess=True, inequality="betting"),
    ),
    "recursion, linear, single network": (
        "linear",
        functools.partial(_recurse, classifier="single"),
    ),
}
BLOCK_BYTES = {"the default": None, "128 MiB": 2**27, "16 MiB": 2**24}
PROGRAMS_UNDER_VMAP = {
    f"8 keys, {network}, {title}": (network, functools.partial(_measure_keys, block_bytes=size))
    for network in ("dense", "convolutional")
    for title, size in BLOCK_BYTES.items()
}


def compile_program(network: str, function: Callable[..., Any], devices: int) -> costs.Cost:
    """The cost of one of `PROGRAMS` on a number of H100s."""
    model = _NETWORKS[network]
    x = jax.ShapeDtypeStruct((_ROWS, 28, 28, 1), np.float32)
    y = jax.ShapeDtypeStruct((_ROWS,), np.int32)
    key = jax.eval_shape(jax.random.key, 0)
    prior = jax.eval_shape(lambda key, x: Gaussian.around(model.init(key, x[:1]), std=0.03), key, x)

    def call(key: jax.Array, prior: Gaussian, x: jax.Array, y: jax.Array) -> Any:
        return function(key, model.apply, prior, x, y)

    shared = h100.place((key, prior), devices)
    rows = h100.place((x, y), devices, by_rows=True)
    with h100.trace_for_gpu():
        lowered = jax.jit(call).lower(*shared, *rows)
    return costs.read_cost(lowered.compile())
