"""Storing what a model starts from, and rebuilding the same network later."""

import dataclasses
import functools
import pathlib
from typing import Any

import jax
import numpy as np

from rpb_jax.backend.keys import Purpose, derive, seed_key
from rpb_jax.backend.trees import by_path, shaped_like
from rpb_jax.data import Encoder
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model, Network, build_network
from rpb_jax.networks.stock import STOCK_MODELS
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.runs import directory, storage

# Relative to the largest output: above rounding on other hardware, below a change of code.
_PROBE_TOLERANCE = 1e-3


def network_for(key: jax.Array, model: Model, encoder: Encoder) -> Network:
    """The network of a model, which may be a stock model's name, for these inputs and classes."""
    classes = None if encoder.classes is None else len(encoder.classes)
    key = derive(key, Purpose.INITIALISE)
    if not isinstance(name := model.definition, str):
        return build_network(key, model, encoder.input_shape, classes, encoder.input_dtype)
    if name not in STOCK_MODELS:
        raise RpbError(
            f"a model is one of {', '.join(STOCK_MODELS)} or package.module:factory, not {name!r}"
        )
    if model.frozen or model.params is not None:
        model = dataclasses.replace(model, definition=STOCK_MODELS[name](classes or 1))
        return build_network(key, model, encoder.input_shape, classes, encoder.input_dtype)
    network = _stock_network(name, encoder.input_shape, classes, encoder.input_dtype)
    return dataclasses.replace(network, mean=network.restarted(key))


@functools.lru_cache(maxsize=8)
def _stock_network(
    name: str, shape: tuple[int, ...], classes: int | None, dtype: np.dtype
) -> Network:
    """Shared between runs, so that they share their compiled programs."""
    return build_network(seed_key(0), STOCK_MODELS[name](classes or 1), shape, classes, dtype)


def write_start(workdir: pathlib.Path, network: Network, prior: Gaussian, first: str) -> None:
    """Stores the frozen arrays, the probe's outputs, and last of all π_0, as `first`."""
    storage.write_arrays(workdir / directory.FROZEN, by_path(network.frozen))
    storage.write_arrays(workdir / directory.PROBE, {"outputs": network.probe()[0]})
    storage.write_gaussian(workdir / first, prior)


def with_stored_start(workdir: pathlib.Path, network: Network, first: str) -> Network:
    """The network with the stored starting and frozen values in place of its own."""
    stored = shaped_like(network.frozen, storage.read_arrays(workdir / directory.FROZEN))
    frozen = jax.tree.map(lambda array, like: array.astype(like.dtype), stored, network.frozen)
    mean = directory.read_weights(workdir / first, network.mean).mean
    return dataclasses.replace(network, mean=mean, frozen=frozen)


def check_unchanged(workdir: pathlib.Path, network: Network) -> None:
    """Refuses a network that gives other outputs on the synthetic inputs than it once did."""
    stored = storage.read_arrays(workdir / directory.PROBE).get("outputs", np.zeros(0))
    now = network.probe()[0]
    tolerance = _PROBE_TOLERANCE * np.max(np.abs(now), where=np.isfinite(now), initial=0)
    if stored.shape != now.shape or not np.allclose(stored, now, 0, tolerance, equal_nan=True):
        raise RpbError(
            f"the model is not the one that {workdir} was made with: its code or its starting "
            "weights have changed"
        )


def rebuild(
    workdir: pathlib.Path,
    name: str,
    is_stock: bool,
    model: Any,
    encoder: Encoder,
    first: str,
) -> Network:
    """The network of a stored run. A user's model must be handed in: no file gets code run."""
    model = model if isinstance(model, Model) else Model(model)
    if isinstance(asked := model.definition, str | None):
        if not is_stock:
            raise RpbError(
                f"{workdir} was made with a model of the user's own ({name}): name it with "
                "--model, or pass it as `model`"
            )
        # A preset may have stored "mlp" as "paper_mlp".
        if asked not in (None, name, name.partition("_")[2]):
            raise RpbError(f"{workdir} was made with model = {name}, not {asked}")
        model = Model(name)
    # The stored run says which parameters are frozen, and its weights replace the model's.
    network = network_for(seed_key(0), dataclasses.replace(model, never_saw_data=True), encoder)
    random = storage.read_gaussian(workdir / first).mean.keys()
    network = with_stored_start(workdir, network.with_random(random), first)
    check_unchanged(workdir, network)
    return network
