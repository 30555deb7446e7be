"""What `predict`, `check` and `export` start with: a run or a stream, and a file of inputs."""

import os
from collections.abc import Mapping
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.data import Encoder, Reading, readings
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.readers import sources
from rpb_jax.engine.keywords import BackboneLike, FeatureMapLike, ModelLike
from rpb_jax.engine.predicting import Predictor
from rpb_jax.run import load_run
from rpb_jax.store import streams
from rpb_jax.store.directory import Directory, DirectoryKind


def open_trained(
    source: Predictor | str | os.PathLike[str],
    model: ModelLike | None = None,
    *,
    feature_map: FeatureMapLike | None = None,
    backbone: BackboneLike | None = None,
) -> Predictor:
    """Opens the run or the stream in a directory, or passes on one that is in memory already.

    The other arguments are those of `load_run`, and only for a directory. A stream that has had
    no batch is refused, since it cannot predict.
    """
    if isinstance(source, Predictor):
        if any(given is not None for given in (model, feature_map, backbone)):
            raise RpbError("a run in memory has its model and its feature map: leave them out")
        trained = source
    elif Directory.at(source).kind is DirectoryKind.STREAM:
        trained = streams.load(source, model, feature_map=feature_map, backbone=backbone)
    else:
        trained = load_run(source, model, feature_map=feature_map, backbone=backbone)
    if trained.encoder is None:
        raise RpbError("the stream has had no batch yet: run `rpb update` first")
    return trained


def read_inputs_file(
    path: str | os.PathLike[str], encoder: Encoder, options: Mapping[str, Any]
) -> tuple[Inputs, Reading]:
    """Reads the inputs that the encoder needs from a file, with an account of how it was read."""
    x = encoder.read(sources.read_source_inputs(path, options, encoder))
    file_name = resolve_path(path).absolute().name
    return x, readings.make_reading_of_inputs(file_name, x, encoder)
