"""Opens a run or a stream, for what works on either: predicting, checking and exporting."""

from typing import Any

from rpb_jax.data import Reading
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
