"""`rpb verify` for a comparison: with the pool, it finds the order and the evidence again."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.certificates.comparison import ComparisonCertificate
from rpb_jax.certificates.replacement import Disagreements
from rpb_jax.commands.compare_models import open_models
from rpb_jax.commands.compare_settings import choose_comparison_settings, read_pool_for_models
from rpb_jax.data import readings
from rpb_jax.engine import comparing
from rpb_jax.engine.comparing import ComparisonRecord, Queue, QueueLabels
from rpb_jax.engine.gathering_labels import LabelReader
from rpb_jax.engine.keywords import ModelLike
from rpb_jax.store import comparisons
from rpb_jax.store.comparisons import StoredComparison
from rpb_jax.store.directory import Directory
from rpb_jax.training.losses import Loss

# Other hardware rounds a network's outputs differently.
_OUTPUT_TOLERANCE = 1e-4


def verify_comparison(
    directory: Directory,
    data: Any,
    model: ModelLike | None,
    loss: Loss | str,
    options: Mapping[str, Any],
) -> ComparisonCertificate:
    """Returns the directory's certificate if it checks out. The arguments are those of `verify`.

    The bounds are always recomputed from the stored evidence. With the pool, the answers, the order
    and the evidence are found again too. Beside options for reading it, `options` may hold `old`,
    `new`, `labels`, `labels_file` and `groups`, as for `compare`.
    """
    stored = comparisons.read_comparison(directory)
    if data is None and not options:
        return stored.certificate
    record = stored.record
    options = dict(options)
    old, new = _recall_models(record, options.pop("old", None), options.pop("new", None))
    labels = options.pop("labels", None)
    labels_file = options.pop("labels_file", None)
    label_paths = [] if labels_file is None else [resolve_path(labels_file, "--labels_file")]
    groups = options.pop("groups", None)
    models = open_models(old, new, model)
    settings = choose_comparison_settings(
        models, record, loss, classes=None, confidence=None, seed=None
    )
    if settings.loss.name != record.plan.loss:
        raise RpbError(f"the comparison is about the loss {record.plan.loss!r}: pass it as `loss`")
    pool = read_pool_for_models(
        models, data, groups, options, settings.loss, record, needs_all_columns=bool(label_paths)
    )
    change = next(comparing.list_pool_changes(record, models, pool), None)
    if change is not None:
        raise RpbError(f"this is not what was compared: {directory} holds {change}")

    # A single class cannot be declared, and is found in the answers again.
    classes = record.classes if len(record.classes) > 1 else None
    settings = settings._replace(classes=classes)
    again = comparing.start_comparison(models, data, pool, settings, record.copy_rule)
    readings.log_reading(again.record.reading)
    if again.record.plan.n != record.plan.n or not _are_queues_alike(again.queue, stored.queue):
        directory.refuse_if_any(
            ["the pool gives other disagreements, or another order, than it holds"]
        )
    given = LabelReader(pool, stored.queue, record.classes).gather(
        labels, label_paths, earlier=None
    )
    directory.refuse_if_any(_list_label_problems(stored, given, settings.loss))
    return stored.certificate.with_doubts(again.doubts)


def _recall_models(record: ComparisonRecord, old: object, new: object) -> tuple[object, object]:
    """Returns `old` and `new`. One that is None becomes the columns or directories on record."""
    recorded_old, *recorded_new = record.models
    recalled = []
    if old is None:
        old = recorded_old.given_as
        recalled.append(recorded_old)
    if new is None:
        new = {model.name: model.given_as for model in recorded_new}
        recalled += recorded_new
    if any(model.given_as is None for model in recalled):
        raise RpbError("the models were given in memory: pass them again, as `old` and `new`")
    return old, new


def _are_queues_alike(one: Queue, other: Queue) -> bool:
    """Whether both have the same rows in the same order, and the same answers up to rounding.

    A queue holds the rows on which the models disagree, in the order in which to label them.
    """
    if not np.array_equal(one.rows, other.rows):
        return False
    if not np.array_equal(one.positions, other.positions):
        return False
    pairs = zip(one.answers, other.answers, strict=True)
    return all(_are_answers_alike(first, second) for first, second in pairs)


def _are_answers_alike(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether class indices are equal, or a matrix of outputs is equal up to rounding."""
    if one.shape != other.shape:
        return False
    relative = 0.0 if one.ndim == 1 else _OUTPUT_TOLERANCE
    return np.allclose(one, other, rtol=relative, atol=_OUTPUT_TOLERANCE, equal_nan=True)


def _list_label_problems(stored: StoredComparison, given: QueueLabels, loss: Loss) -> Iterator[str]:
    """Says where the stored labels are not the `given` ones, or do not give the stored evidence.

    A label that came from the pool must be there again. One that was entered is compared only if it
    is given again.
    """
    labels = stored.labels.values
    is_from_pool = ~stored.labels.is_entered
    if not loss.regression:
        # "None of these" may stand for a class that was declared later, which is no class here.
        is_from_pool &= labels >= 0
    is_compared = ~np.isnan(labels) & (is_from_pool | ~np.isnan(given.values))
    wrong_rows = stored.queue.rows[is_compared & (labels != given.values)]
    if len(wrong_rows):
        yield f"it rests on another label for row {wrong_rows[0]} than these data have"
    recounted = comparing.count_comparison_evidence(stored.record, stored.queue, labels, loss)
    names = stored.record.plan.candidates
    for name, was, now in zip(names, stored.evidence, recounted, strict=True):
        if not _is_same_evidence(was, now):
            yield f"the evidence about {name!r} is not what its labels give"


def _is_same_evidence(one: Disagreements, other: Disagreements) -> bool:
    """Whether both are equal up to one step of the losses' grid, as other hardware may round."""
    return (
        np.array_equal(one.positions, other.positions)
        and np.array_equal(one.labelled, other.labelled)
        and np.allclose(one.excess, other.excess, rtol=0, atol=1)
        and np.allclose(one.saving, other.saving, rtol=0, atol=1)
    )
