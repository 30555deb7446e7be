"""The settings of a call of `compare`, and the reading of its pool.

What a call leaves out is taken from the stored comparison, and what it gives must agree with that.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base.arguments import as_whole
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import deltas_for
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, compute_confidence
from rpb_jax.commands.compare_models import check_unambiguous
from rpb_jax.data import doubts
from rpb_jax.data import labels as labelling
from rpb_jax.data import pool as pools
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import itemize
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.pool import Pool
from rpb_jax.data.readers import frames, kinds
from rpb_jax.engine import comparing, inputs
from rpb_jax.engine.compared_models import ComparedModel, check_loss_fits_runs
from rpb_jax.engine.comparing import ComparisonRecord, ComparisonSettings
from rpb_jax.store.directory import Directory, DirectoryKind
from rpb_jax.training.losses import ZERO_ONE, Loss


def choose_comparison_settings(
    models: Sequence[ComparedModel],
    record: ComparisonRecord | None,
    loss: Loss | str,
    classes: Sequence[Any] | None,
    confidence: float | None,
    seed: int | None,
) -> ComparisonSettings:
    """Checks the given settings. One that is None becomes the `record`'s or the default."""
    if confidence is not None:
        delta, delta_mc = deltas_for(confidence)
    elif record is not None:
        delta = record.plan.delta
        delta_mc = record.plan.delta_mc
    else:
        delta = DELTA
        delta_mc = DELTA_MC
    if seed is None:
        seed = 0 if record is None else record.seed
    chosen = _choose_comparison_loss(models[0], loss, record)
    check_loss_fits_runs(models, chosen)
    if chosen.regression and classes is not None:
        raise RpbError("a regression has no classes: declare none")
    return ComparisonSettings(
        loss=chosen,
        classes=read_declared_classes(classes) or None,
        seed=as_whole("seed", seed, least=0),
        delta=delta,
        delta_mc=delta_mc,
    )


def read_pool_for_models(
    models: Sequence[ComparedModel],
    data: Any,
    groups: Any,
    options: Mapping[str, Any],
    loss: Loss,
    record: ComparisonRecord | None,
    needs_all_columns: bool,
) -> Pool:
    """Reads the pool with the given options, and with those that a stored `record` remembers.

    The pool is the rows on which the models are compared. `data` and `groups` are as for `compare`.
    `needs_all_columns` keeps every column even of a large table, as a labeller's file needs them.
    """
    given = ReadOptions.parse(options).given()
    unknown = given.keys() - set(pools.POOL_OPTIONS)
    if unknown:
        raise RpbError(f"--{min(unknown)} has no meaning for a comparison: leave it out")
    remembered = {} if record is None else _recall_pool_options(record, data, groups)
    encoders = [each.trained.encoder for each in models if each.trained is not None]
    request = pools.PoolRequest(
        columns={each.name: each.column for each in models if each.column is not None},
        arrays={each.name: each.array for each in models if each.array is not None},
        encoder=encoders[0] if encoders else None,
        is_regression=loss.regression,
        needs_all_columns=needs_all_columns,
        input_columns=None if record is None else record.input_columns,
    )
    pool = pools.read_pool(data, groups, ReadOptions(**(remembered | given)), request)
    if pool.table is not None:
        check_unambiguous(models, pool.table.by_key)
    return pool


def read_declared_classes(classes: Sequence[Any] | None) -> tuple[Label, ...]:
    """Checks the argument `classes`, a list or an array. None gives no classes."""
    if classes is None:
        return ()
    is_array = hasattr(classes, "tolist")
    return labelling.validate_classes(np.ravel(classes) if is_array else classes)


def check_same_comparison(
    directory: Directory,
    record: ComparisonRecord,
    models: Sequence[ComparedModel],
    pool: Pool,
    settings: ComparisonSettings,
) -> None:
    """Refuses another pool, other models or other settings than the directory's `record` has."""
    changes = list(_list_changed_settings(record, settings))
    changes += comparing.list_pool_changes(record, models, pool)
    if changes:
        raise RpbError(
            f"{directory} holds {DirectoryKind.COMPARISON.words} with {changes[0]}: give the same "
            "pool, models and settings. Anything else is another try, which needs a new directory "
            "and a fresh pool"
        )


def _recall_pool_options(record: ComparisonRecord, data: Any, groups: Any) -> dict[str, str]:
    """Returns those of the record's options for reading that apply to the pool as it comes now."""
    usable = {*pools.POOL_COLUMN_OPTIONS, *doubts.DECLARATION_OPTIONS}
    if isinstance(data, str | os.PathLike):
        usable |= set(kinds.list_usable_options(data))
    elif frames.is_frame(data):
        usable.add("missing")
    else:
        usable.remove("group_column")
    if groups is not None:
        usable.discard("group_column")
    return {name: value for name, value in record.read_options.items() if name in usable}


def _choose_comparison_loss(
    old: ComparedModel, given: Loss | str, record: ComparisonRecord | None
) -> Loss:
    """Returns the given loss. If that is the default, the `record`'s or the old run's is taken."""
    loss = inputs.as_loss(given, None if record is None else record.plan.loss)
    if old.trained is None:
        return loss
    certified = old.trained.certificate.loss
    if given is ZERO_ONE and (record is None or record.plan.loss == certified):
        loss = inputs.as_loss(old.trained.loss, certified)
    # The name alone does not show that the run's bound is about this function.
    return old.trained._find_certified_loss(loss) if loss.name == certified else loss


def _list_changed_settings(record: ComparisonRecord, settings: ComparisonSettings) -> Iterator[str]:
    """Says in words which settings differ from the stored ones, such as "seed = 0, not 1"."""
    plan = record.plan
    confidence = compute_confidence(settings.delta, settings.delta_mc)
    pairs = {
        "loss": (plan.loss, settings.loss.name),
        "confidence": (compute_confidence(plan.delta, plan.delta_mc), confidence),
        "seed": (record.seed, settings.seed),
    }
    for name, (was, now) in pairs.items():
        if was != now:
            yield f"{name} = {was}, not {now}"
    # Under the 0-1 loss a class that comes later is one that both models get wrong.
    if settings.classes is not None and settings.loss != ZERO_ONE:
        declared = [
            labelling.make_label_key(name) for name in read_declared_classes(settings.classes)
        ]
        stored = [labelling.make_label_key(name) for name in record.classes]
        if declared != stored:
            yield f"the classes {itemize(record.classes)}"
