"""`rpb verify` for a comparison: with the pool, it finds the order and the evidence again."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.certificates.comparison import ComparisonCertificate
from rpb_jax.commands.compare import choose_settings, read_pool
from rpb_jax.commands.compare_models import open_models
from rpb_jax.data import inspection
from rpb_jax.engine import comparing
from rpb_jax.engine.comparing import ComparisonRecord, Labels, Queue
from rpb_jax.engine.gathering_labels import LabelReader
from rpb_jax.store import comparisons
from rpb_jax.store.comparisons import StoredComparison
from rpb_jax.store.directory import Directory
from rpb_jax.training.losses import Loss

# Other hardware rounds a network's outputs differently.
_OUTPUT_TOLERANCE = 1e-4


def verify_comparison(
    directory: Directory, data: Any, model: Any, loss: Loss | str, options: Mapping[str, Any]
) -> ComparisonCertificate:
    """`verify`. Among the options may be `old`, `new`, `labels`, `labels_file` and `groups`."""
    stored = comparisons.read(directory)
    if data is None and not options:
        return stored.certificate
    record = stored.record
    options = dict(options)
    old, new = _choose_models(record, options.pop("old", None), options.pop("new", None))
    labels = options.pop("labels", None)
    labels_file = options.pop("labels_file", None)
    label_paths = [] if labels_file is None else [resolve_path(labels_file, "--labels_file")]
    groups = options.pop("groups", None)
    models = open_models(old, new, model)
    settings = choose_settings(models, record, loss, None, None, None)
    if settings.loss.name != record.plan.loss:
        raise RpbError(f"the comparison is about the loss {record.plan.loss!r}: pass it as `loss`")
    pool = read_pool(models, data, groups, options, settings.loss, record, bool(label_paths))
    change = next(comparing.list_changes(record, models, pool), None)
    if change is not None:
        raise RpbError(f"this is not what was compared: {directory} holds {change}")

    settings = settings._replace(classes=record.classes if len(record.classes) > 1 else None)
    again = comparing.start_comparison(models, data, pool, settings, record.copy_rule)
    inspection.announced(again.record.reading)
    if again.record.plan.n != record.plan.n or not _are_alike(again.queue, stored.queue):
        directory.refuse(["the pool gives other disagreements, or another order, than it holds"])
    given = LabelReader(pool, stored.queue, record.classes).gather(labels, label_paths, None)
    directory.refuse(_list_problems(stored, given, settings.loss))
    return stored.certificate.with_doubts(again.doubts)


def _choose_models(record: ComparisonRecord, old: object, new: object) -> tuple[object, object]:
    """The given models, or else the columns and directories that the record names."""
    first, *others = record.models
    needed = [*([first] if old is None else []), *(others if new is None else [])]
    if any(model.given_as is None for model in needed):
        raise RpbError("the models were given in memory: pass them again, as `old` and `new`")
    if old is None:
        old = first.given_as
    if new is None:
        new = {model.name: model.given_as for model in others}
    return old, new


def _are_alike(one: Queue, other: Queue) -> bool:
    if not np.array_equal(one.rows, other.rows):
        return False
    if not np.array_equal(one.positions, other.positions):
        return False
    return all(
        own.shape == its.shape
        and np.allclose(own, its, _OUTPUT_TOLERANCE * (own.ndim - 1), _OUTPUT_TOLERANCE, True)
        for own, its in zip(one.answers, other.answers, strict=True)
    )


def _list_problems(stored: StoredComparison, given: Labels, loss: Loss) -> Iterator[str]:
    """Labels that contradict the stored ones, and evidence that those do not give."""
    labels = stored.labels.values
    # "None of these" may stand for a class that was declared later, which is no class here.
    is_from_pool = ~stored.labels.is_entered & (loss.regression | (labels >= 0))
    is_checked = ~np.isnan(labels) & (is_from_pool | ~np.isnan(given.values))
    wrong = stored.queue.rows[is_checked & (labels != given.values)]
    if len(wrong):
        yield f"it rests on another label for row {wrong[0]} than these data have"
    recounted = comparing.count_evidence(stored.record, stored.queue, labels, loss)
    names = stored.record.plan.candidates
    for name, was, now in zip(names, stored.evidence, recounted, strict=True):
        is_same = np.array_equal(was.positions, now.positions)
        is_same = is_same and np.array_equal(was.labelled, now.labelled)
        # Other hardware may round a loss into the next step of the grid.
        is_same = is_same and np.allclose(was.excess, now.excess, 0, 1)
        if not (is_same and np.allclose(was.saving, now.saving, 0, 1)):
            yield f"the evidence about {name!r} is not what its labels give"
