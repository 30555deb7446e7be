"""What `predict`, `check` and `export` start with: a run or a stream, and a file of inputs."""

import os
from collections.abc import Mapping
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import Encoder, Reading, inspection
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.readers import sources
from rpb_jax.engine.predicting import Predictor
from rpb_jax.run import load_run
from rpb_jax.store import streams
from rpb_jax.store.directory import Directory, Kind


def open_trained(
    source: Any, model: Any = None, *, feature_map: Any = None, backbone: Any = None
) -> Predictor:
    """The `Run` or `Stream` itself, or that of a directory. `load_run` has the other arguments."""
    if isinstance(source, Predictor):
        if any(given is not None for given in (model, feature_map, backbone)):
            raise RpbError("a run in memory has its model and its feature map: leave them out")
        trained = source
    else:
        load = streams.load if Directory.at(source).kind is Kind.STREAM else load_run
        trained = load(source, model, feature_map=feature_map, backbone=backbone)
    if trained.encoder is None:
        raise RpbError("the stream has had no batch yet: run `rpb update` first")
    return trained


def read_inputs(
    path: str | os.PathLike, encoder: Encoder, options: Mapping[str, Any]
) -> tuple[Inputs, Reading]:
    """What the encoder uses of a file, and the account of it."""
    x = encoder.read(sources.read_inputs(path, options, encoder))
    return x, inspection.of_inputs(resolve_path(path).absolute().name, x, encoder)
