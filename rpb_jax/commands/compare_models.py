"""Opens the models that `compare` is given as `old` and `new`, and checks them."""

import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.commands.serving import open_trained
from rpb_jax.data import Dataset
from rpb_jax.data.messages import Doubt, itemize, quote
from rpb_jax.data.pool import Pool
from rpb_jax.data.readers import frames
from rpb_jax.data.spelling import make_column_key
from rpb_jax.engine.compared_models import ComparedModel, read_pool_inputs
from rpb_jax.engine.keywords import ModelLike
from rpb_jax.engine.predicting import Predictor
from rpb_jax.store.directory import Directory, DirectoryKind
from rpb_jax.streaming import repeats
from rpb_jax.streaming.state import Stream

_MOST_NEW_MODELS = 100


def open_models(old: object, new: object, model: ModelLike | None) -> tuple[ComparedModel, ...]:
    """Opens the old model and then the candidates, of which `new` is one, or a dict of several.

    `model` is the user's own model, for the directories of runs that have no built-in one.
    """
    if frames.is_frame(new):
        named = list(frames.collect_named_arrays(new, "new").items())
        candidates = [
            _open_compared_model(given, name, model, keeps_name=True) for name, given in named
        ]
    else:
        candidates = [_open_compared_model(new, "new", model)]
    if not 1 <= len(candidates) <= _MOST_NEW_MODELS:
        raise RpbError(f"give from 1 to {_MOST_NEW_MODELS} new models, not {len(candidates)}")
    models = (_open_compared_model(old, "old", model), *candidates)
    names = [each.name for each in models]
    if len(set(names)) < len(names):
        raise RpbError(f"the models must all be different, but they are {itemize(names)}")
    return models


def _open_compared_model(
    given: object, name: str, model: ModelLike | None, *, keeps_name: bool = False
) -> ComparedModel:
    """Opens one model: a run or a stream, its directory, a column's name, or an array of answers.

    A directory or a column is called as it was given, unless it `keeps_name` from a dict.
    """
    if isinstance(given, Predictor):
        return ComparedModel(name, trained=open_trained(given))
    if not isinstance(given, str | os.PathLike):
        if given is None or frames.is_frame(given):
            raise RpbError(f"{name} must be one model: a run, a column's name or its answers")
        return ComparedModel(name, array=given)
    text = make_encodable(os.fspath(given))
    name = name if keeps_name else text
    if isinstance(given, str) and not _is_training_directory(given):
        return ComparedModel(name, column=given)
    directory = Directory.at(given)
    is_trained = directory.kind in (DirectoryKind.RUN, DirectoryKind.STREAM)
    needs_model = is_trained and not _has_built_in_model(directory)
    trained = open_trained(given, model if needs_model else None)
    return ComparedModel(name, trained=trained, workdir=text)


def _is_training_directory(text: str) -> bool:
    """Whether a text names a directory that training wrote. Any other is taken for a column."""
    if not text or "\0" in text or not os.path.isdir(Directory.at(text).path):
        return False
    directory = Directory.at(text)
    return directory.kind in (DirectoryKind.RUN, DirectoryKind.STREAM, DirectoryKind.SWEEP) or bool(
        directory.list_seed_folders()
    )


def _has_built_in_model(directory: Directory) -> bool:
    assert directory.kind is not None
    return bool(directory.read_record(directory.kind.manifest, dict).get("stock_model"))


def check_unambiguous(models: Sequence[ComparedModel], columns: Mapping[str, object]) -> None:
    """Refuses a model's name that is both a run's directory and a key of the pool's `columns`."""
    for model in models:
        if model.workdir is not None and make_column_key(model.workdir) in columns:
            raise RpbError(
                f"{quote(model.workdir)} is both a run's directory and a column of the pool: write "
                f"./{model.workdir} for the run, or rename the column"
            )


def doubt_streams(models: Sequence[ComparedModel], data: object, pool: Pool) -> Iterator[Doubt]:
    """Yields a doubt if a stream among the models has had rows of the pool in a batch.

    The pool is the rows on which the models are compared. A doubt is a reason to refuse them, which
    a declaration in `--assume` can settle.
    """
    for model in models:
        if isinstance(model.trained, Stream):
            encoder = model.trained.encoder
            x = read_pool_inputs(model.trained, data, pool)
            dataset = Dataset(pool.source, x, np.zeros(pool.rows, np.int8))
            hashes = repeats.hash_batch(encoder, dataset, encoder.examples(x))
            for doubt in repeats.find_repeats_of_earlier_batches(model.trained.seen, hashes):
                cause = f"The stream {quote(model.name)} has seen the pool. {doubt.cause}"
                yield doubt._replace(cause=cause, declaration=doubt.declaration or "new_rows")
