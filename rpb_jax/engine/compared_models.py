"""The models of a comparison, each a run or stored answers: their hashes and their answers."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import flatten_by_path
from rpb_jax.certificates.decisions import Decision
from rpb_jax.data import Examples, labels, pool_classes
from rpb_jax.data.encoding.profile import ColumnProfile, profile_columns
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded, Label
from rpb_jax.data.messages import Doubt, itemize, quote
from rpb_jax.data.named_columns import FILE_OPTIONS
from rpb_jax.data.pool import Pool, fingerprint_answers
from rpb_jax.data.readers import sources
from rpb_jax.engine.identity import hash_arrays, hash_encoder, hash_records
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.prediction_counts import encode_one_hot
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.randomness.keys import make_seed_key
from rpb_jax.training.losses import ZERO_ONE, Loss, reads_best_class_only

# How the fingerprint of a run starts, unlike that of stored answers.
WEIGHTS_FINGERPRINT_PREFIX = "weights"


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


class PoolAnswers(NamedTuple):
    """What all models answered on every row of a pool.

    Attributes:
      by_model: Class indices, with −1 for a failure. If the loss reads more than the class, float64
        outputs of shape (rows, outputs), with NaN for a failure.
      doubts: Findings that may void the comparison, unless the user settles them by a declaration.
    """

    by_model: tuple[np.ndarray, ...]
    doubts: tuple[Doubt, ...]


def fingerprint_model(model: ComparedModel, pool: Pool) -> str:
    """Hashes a run's weights, which fix its answers; or else the stored answers."""
    if model.trained is None:
        return fingerprint_answers(pool.answers[model.name])
    return fingerprint_weights(model.trained)


def fingerprint_weights(trained: Predictor) -> str:
    """Hashes the certified classifier and its encoder, alike in memory and from a directory."""
    classifier = trained._get_classifier(stage=None)
    weights: Mapping[str, np.ndarray]
    if isinstance(classifier, FixedNetwork):
        weights = flatten_by_path(classifier.params)
    else:
        weights = classifier.to_arrays()
    frozen = flatten_by_path(trained.network.frozen)
    digest = hash_records(hash_arrays(weights), hash_arrays(frozen), hash_encoder(trained.encoder))
    return f"{WEIGHTS_FINGERPRINT_PREFIX} {digest}"


def find_comparison_classes(
    models: Sequence[ComparedModel], pool: Pool, declared: Sequence[object] | None
) -> tuple[tuple[Label, ...], tuple[Doubt, ...]]:
    """Returns the declared classes, or else the runs', or else the answers'; and any doubts.

    A doubt is a reason to refuse the classes, which the user can settle by a declaration.
    """
    if declared is not None:
        return labels.validate_classes(declared), ()
    run_classes: dict[str, Label] = {}
    for model in models:
        if model.trained is not None:
            for label in model.trained.encoder.classes or ():
                run_classes.setdefault(labels.make_label_key(label), label)
    if run_classes:
        classes = tuple(run_classes.values())
        return classes, tuple(labels.find_doubtful_classes(classes))
    columns = {name: own for name, own in pool.answers.items() if isinstance(own, Coded)}
    classes = pool_classes.find_answered_classes(columns)
    return classes, tuple(pool_classes.doubt_classes(classes))


def check_loss_fits_runs(models: Sequence[ComparedModel], loss: Loss) -> None:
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
) -> PoolAnswers:
    """Gets every model's answer on every row of the pool.

    Args:
      models: The old model and the candidates. A run or a stream predicts once.
      data: The pool as the user gave it, which each run reads in its own way.
      pool: The pool as it was read, with the stored answers.
      classes: The comparison's classes; none for a regression.
      loss: Decides whether the class is enough, or all outputs are needed.
      key: A text from which a randomized classifier's draws are derived.
    """
    has_run = any(model.trained is not None for model in models)
    needs_outputs = loss.regression or (has_run and not reads_best_class_only(loss.name))
    smallest_signed_type = np.min_scalar_type(-len(classes) - 1)
    dtype = np.float64 if needs_outputs else smallest_signed_type
    by_model = []
    doubts: list[Doubt] = []
    for index, model in enumerate(models):
        if model.trained is None:
            answers, raised = _index_stored_answers(model.name, pool, classes)
            doubts += raised
            if needs_outputs and not loss.regression:
                answers = encode_one_hot(answers, len(classes))
        else:
            examples = _read_pool_examples(model.trained, data, pool)
            doubts += _doubt_pool_of_training_rows(model, examples, pool)
            digest = hashlib.sha256(f"{key} model {index}".encode()).digest()
            seed = int.from_bytes(digest[:8])
            # The last entry is for a row on which the run gives no class.
            class_indices = np.array(
                [*_index_run_classes(model, classes, loss), pool_classes.NO_CLASS]
            )
            blocks = model.trained._compute_output_blocks(make_seed_key(seed), examples, stage=None)
            if not needs_outputs:
                blocks = (class_indices[Decision().choose_answers(block)] for block in blocks)
            answers = np.concatenate(list(blocks))
        by_model.append(answers.astype(dtype, copy=False))
    if len({answers.shape for answers in by_model}) > 1:
        shapes = [answers.shape for answers in by_model]
        raise RpbError(f"the models' answers must have one shape, not {itemize(shapes)}")
    return PoolAnswers(tuple(by_model), tuple(doubts))


def _index_stored_answers(
    name: str, pool: Pool, classes: Sequence[Label]
) -> tuple[np.ndarray, list[Doubt]]:
    """Returns a model's stored answers as in `PoolAnswers`, and a doubt if some are missing.

    An answer is missing if it is none of the classes, or for a regression no finite number. A doubt
    is a reason to refuse the data, which the user can settle by a declaration.
    """
    stored = pool.answers[name]
    if isinstance(stored, Coded):
        answers = pool_classes.index_answers(stored, classes)
        has_failed = answers == pool_classes.NO_CLASS
        expected = f"among the classes ({itemize(classes, most=4)})"
    else:
        has_failed = np.asarray(~np.isfinite(stored).all(axis=1))
        answers = np.where(has_failed[:, None], np.nan, stored)
        expected = "a number"
    if has_failed.all():
        raise RpbError(f"no answer in {quote(name)} is {expected}")
    return answers, list(pool_classes.doubt_failures(name, has_failed, expected))


def read_pool_inputs(trained: Predictor, data: object, pool: Pool) -> Inputs:
    """Reads the pool's inputs as this run does when it predicts."""
    if isinstance(data, str | os.PathLike):
        given = pool.options.given()
        options = {name: given[name] for name in (*FILE_OPTIONS, "assume") if name in given}
        data = sources.read_source_inputs(data, options, trained.encoder)
    return trained.encoder.read(data)


def _read_pool_examples(trained: Predictor, data: object, pool: Pool) -> Examples:
    """Reads and encodes the pool for this run, which must find as many rows as the others."""
    examples = trained.encoder.examples_to_predict(read_pool_inputs(trained, data, pool))
    if len(examples) != pool.rows:
        raise RpbError(f"one model reads {len(examples):,} rows of the pool, another {pool.rows:,}")
    return examples


def _index_run_classes(model: ComparedModel, classes: Sequence[Label], loss: Loss) -> np.ndarray:
    """Returns, for each of a run's outputs, the index of its class among the comparison's."""
    assert model.trained is not None
    own = model.trained.encoder.classes or ()
    places = labels.find_class_positions(labels.make_label_array(own), classes)
    if loss != ZERO_ONE and not np.array_equal(places, np.arange(len(classes))):
        raise RpbError(
            f"the loss knows classes by their order, and those of {quote(model.name)} are "
            f"{itemize(own)}, not {itemize(classes)}"
        )
    return places


def _doubt_pool_of_training_rows(
    model: ComparedModel, examples: Examples, pool: Pool
) -> Iterator[Doubt]:
    """Yields a doubt if the pool seems to be the data that this run was trained on.

    A doubt is a reason to refuse data, which a declaration in `--assume` can settle. The training
    data's hashes cover their labels, which the pool of rows to compare on lacks. So the pool is
    judged by its number of rows, together with its file's name or the ranges of its columns.
    """
    assert model.trained is not None
    reading = model.trained.reading
    if reading is None or not reading.rows <= pool.rows <= reading.rows_found:
        return
    ranges = _list_ranges(reading.profile)
    has_same_ranges = bool(ranges) and ranges == _list_ranges(profile_columns(examples))
    has_same_file_name = pool.source != "arrays" and reading.source == pool.source
    if has_same_ranges or has_same_file_name:
        yield Doubt(
            f"The pool seems to be the rows that {quote(model.name)} was trained on, and they show "
            "nothing of new ones: give rows that neither model has seen",
            declaration="new_rows",
        )


def _list_ranges(profile: dict[str, ColumnProfile]) -> dict[str, tuple[float | None, ...]]:
    """Returns the least and the greatest value of each column of numbers."""
    return {
        name: (column.low, column.high)
        for name, column in profile.items()
        if column.low is not None
    }
