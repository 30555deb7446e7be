"""Opens a run or a stream, and a file of inputs for it: to predict, to check or to export."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

from rpb_jax.data import Encoder, Reading, inspection, load_inputs, options_for
from rpb_jax.data.dataset import Inputs
from rpb_jax.engine.predicting import Predictor
from rpb_jax.errors import RpbError
from rpb_jax.run import Run, load_run
from rpb_jax.store import layout, records
from rpb_jax.streams import stored


def open_trained(
    source: Any, model: Any = None, *, feature_map: Any = None, backbone: Any = None
) -> Predictor:
    """The `Run` or `Stream` itself, or that of a directory. `load_run` has the other arguments."""
    if isinstance(source, Predictor):
        if any(given is not None for given in (model, feature_map, backbone)):
            raise RpbError("a run in memory has its model and its feature map: leave them out")
        trained = source
    else:
        load = stored.load if layout.is_stream(records.as_directory(source)) else load_run
        trained = load(source, model, feature_map=feature_map, backbone=backbone)
    if trained.encoder is None:
        raise RpbError("the stream has had no batch yet: run `rpb update` first")
    return trained


def training_reading(source: Any, trained: Predictor) -> Reading | None:
    """The account of the data that its encoder was fitted on. A stream keeps that on disk alone."""
    if isinstance(trained, Run):
        return trained.reading
    if source is trained:
        return None
    return stored.readings(records.as_directory(source), trained.certificate)[0]


def read_inputs(
    path: str | os.PathLike, encoder: Encoder, options: Mapping[str, Any]
) -> tuple[Inputs, Reading]:
    """What the encoder uses of a file, and the account of it."""
    x = encoder._used(load_inputs(path, **options_for(path, encoder, options)))
    return x, inspection.of_inputs(pathlib.Path(path).absolute().name, x, encoder)
