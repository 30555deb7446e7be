"""The models of a comparison, each a run or stored answers: their hashes and their answers."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import by_path
from rpb_jax.certificates.decisions import Decision
from rpb_jax.data import Examples, labels, pool_classes
from rpb_jax.data.encoding.profile import ColumnProfile, profile_of
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, listing, quote
from rpb_jax.data.pool import Pool, fingerprint_answers
from rpb_jax.data.readers import sources
from rpb_jax.data.stored_predictions import FILE_OPTIONS
from rpb_jax.engine.identity import hash_arrays, hash_encoder, hash_records
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.engine.stored_predictions import encode_one_hot
from rpb_jax.randomness.keys import seed_key
from rpb_jax.training.losses import ZERO_ONE, Loss, reads_best_class_only

# How the fingerprint of a run starts, unlike that of stored answers.
OF_WEIGHTS = "weights"


@dataclasses.dataclass(frozen=True)
class ComparedModel:
    """A model as the user gave it. It has exactly one of `trained`, `column` and `array`.

    Attributes:
      name: What sentences call it.
      trained: A run or a stream.
      column: The pool's column with its answers.
      array: Its answers.
      workdir: The directory that `trained` was opened from, if any.
    """

    name: str
    trained: Predictor | None = None
    column: str | None = None
    array: object = None
    workdir: str | None = None


class Answers(NamedTuple):
    """What all models answered on every row of a pool.

    Attributes:
      by_model: Class indices, with −1 for a failure. If the loss reads more than the class, float64
        outputs of shape (rows, outputs), with NaN for a failure.
      doubts: What may void the comparison.
    """

    by_model: tuple[np.ndarray, ...]
    doubts: tuple[Doubt, ...]


def fingerprint_model(model: ComparedModel, pool: Pool) -> str:
    """A hash of a run's weights, which fix its answers; or else of the stored answers."""
    if model.trained is None:
        return fingerprint_answers(pool.answers[model.name])
    return fingerprint_weights(model.trained)


def fingerprint_weights(trained: Predictor) -> str:
    """A hash of the certified classifier, which is the same in memory and in a directory."""
    classifier = trained._classifier(None)
    weights = (
        by_path(classifier.params)
        if isinstance(classifier, FixedNetwork)
        else classifier.to_arrays()
    )
    parts = hash_arrays(weights), hash_arrays(by_path(trained.network.frozen))
    return f"{OF_WEIGHTS} {hash_records(*parts, hash_encoder(trained.encoder))}"


def find_classes(
    models: Sequence[ComparedModel], pool: Pool, declared: Sequence[object] | None
) -> tuple[tuple[Label, ...], tuple[Doubt, ...]]:
    """The declared classes; or those of the runs; or those in the answers, with any doubts."""
    if declared is not None:
        return labels.checked_classes(declared), ()
    of_runs: dict[str, Label] = {}
    for model in models:
        if model.trained is not None:
            for label in model.trained.encoder.classes or ():
                of_runs.setdefault(labels.label_key(label), label)
    if of_runs:
        return tuple(of_runs.values()), tuple(labels.doubts_about(list(of_runs.values())))
    columns = {name: own for name, own in pool.answers.items() if isinstance(own, Coded)}
    classes = pool_classes.classes_in_answers(columns)
    return classes, tuple(pool_classes.doubt_classes(classes))


def check_task(models: Sequence[ComparedModel], loss: Loss) -> None:
    """Refuses a run whose answers this loss cannot judge."""
    for model in models:
        if model.trained is None:
            continue
        encoder = model.trained.encoder
        if (encoder.classes is None) != loss.regression:
            task = "a regression" if encoder.classes is None else "a classifier"
            raise RpbError(
                f"{quote(model.name)} is {task}, which the loss {loss.name!r} is not for: give "
                "the --loss of both models"
            )
        if encoder.label_shape:
            raise RpbError(
                f"{quote(model.name)} has arrays as labels: a comparison needs one a row"
            )
        if reads_best_class_only(loss.name) and model.trained._has_own_decision:
            raise RpbError(
                f"{quote(model.name)} decides by the loss {model.trained.certificate.loss!r}, and "
                "not for its largest output: pass that as --loss"
            )


def collect_answers(
    models: Sequence[ComparedModel],
    data: object,
    pool: Pool,
    classes: Sequence[Label],
    loss: Loss,
    key: str,
) -> Answers:
    """Runs each run once, with fresh draws from `key`, and matches all answers with the classes."""
    has_run = any(model.trained is not None for model in models)
    needs_outputs = loss.regression or (has_run and not reads_best_class_only(loss.name))
    index_type = np.min_scalar_type(-len(classes) - 1)
    by_model = []
    doubts: list[Doubt] = []
    for index, model in enumerate(models):
        if model.trained is None:
            answers = _read_answers(model.name, pool, classes, doubts)
            if needs_outputs and not loss.regression:
                answers = encode_one_hot(answers, len(classes))
        else:
            examples = _read_examples(model.trained, data, pool)
            doubts += _doubt_novelty(model, examples, pool)
            seed = int.from_bytes(hashlib.sha256(f"{key} model {index}".encode()).digest()[:8])
            places = np.array([*_place_classes(model, classes, loss), pool_classes.NO_CLASS])
            blocks = model.trained._output_blocks(seed_key(seed), examples, None)
            if not needs_outputs:
                blocks = (places[Decision().answers(block)] for block in blocks)
            answers = np.concatenate(list(blocks))
        by_model.append(answers.astype(np.float64 if needs_outputs else index_type, copy=False))
    if len({answers.shape for answers in by_model}) > 1:
        shapes = [answers.shape for answers in by_model]
        raise RpbError(f"the models' answers must have one shape, not {listing(shapes)}")
    return Answers(tuple(by_model), tuple(doubts))


def _read_answers(
    name: str, pool: Pool, classes: Sequence[Label], doubts: list[Doubt]
) -> np.ndarray:
    stored = pool.answers[name]
    if isinstance(stored, Coded):
        answers = pool_classes.index_answers(stored, classes)
        has_failed = answers == pool_classes.NO_CLASS
        expected = f"among the classes ({listing(classes, 4)})"
    else:
        has_failed = np.asarray(~np.isfinite(stored).all(axis=1))
        answers = np.where(has_failed[:, None], np.nan, stored)
        expected = "a number"
    if has_failed.all():
        raise RpbError(f"no answer in {quote(name)} is {expected}")
    doubts += pool_classes.doubt_failures(name, has_failed, expected)
    return answers


def read_inputs(trained: Predictor, data: object, pool: Pool) -> Inputs:
    """The pool as this run reads it when it predicts."""
    if isinstance(data, str | os.PathLike):
        given = pool.options.given()
        options = {name: given[name] for name in (*FILE_OPTIONS, "assume") if name in given}
        data = sources.read_inputs(data, options, trained.encoder)
    return trained.encoder.read(data)


def _read_examples(trained: Predictor, data: object, pool: Pool) -> Examples:
    examples = trained.encoder.examples_to_predict(read_inputs(trained, data, pool))
    if len(examples) != pool.rows:
        raise RpbError(f"one model reads {len(examples):,} rows of the pool, another {pool.rows:,}")
    return examples


def _place_classes(model: ComparedModel, classes: Sequence[Label], loss: Loss) -> np.ndarray:
    """For each of a run's outputs, the index of its class among the comparison's."""
    assert model.trained is not None
    own = model.trained.encoder.classes or ()
    places = labels.class_positions(labels.label_array(own), classes)
    if loss != ZERO_ONE and not np.array_equal(places, np.arange(len(classes))):
        raise RpbError(
            f"the loss knows classes by their order, and those of {quote(model.name)} are "
            f"{listing(own)}, not {listing(classes)}"
        )
    return places


def _doubt_novelty(model: ComparedModel, examples: Examples, pool: Pool) -> Iterator[Doubt]:
    """A pool that is a run's training data. Without labels, its size, name and ranges tell."""
    assert model.trained is not None
    reading = model.trained.reading
    if reading is None or not reading.rows <= pool.rows <= reading.rows_found:
        return
    ranges = _list_ranges(reading.profile)
    has_same_ranges = bool(ranges) and ranges == _list_ranges(profile_of(examples))
    if has_same_ranges or reading.source == pool.source != "arrays":
        yield Doubt(
            f"The pool seems to be the rows that {quote(model.name)} was trained on, and they show "
            "nothing of new ones: give rows that neither model has seen",
            "new_rows",
        )


def _list_ranges(profile: dict[str, ColumnProfile]) -> dict[str, tuple[float | None, ...]]:
    return {name: (c.low, c.high) for name, c in profile.items() if c.low is not None}
