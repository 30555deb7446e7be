"""The steps of a comparison: fix the order of the rows to label, and count what the labels show."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.certificates.comparison import (
    ComparisonCertificate,
    ComparisonPlan,
    OldBound,
    certify_comparison,
)
from rpb_jax.certificates.replacement import Disagreements, choose_bets, tally_disagreements
from rpb_jax.data import Reading, doubts, shuffling
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import Doubt, quote
from rpb_jax.data.pool import Pool, fingerprint_pool
from rpb_jax.data.pool_inspection import inspect_pool
from rpb_jax.data.stored_predictions import doubt_picked_rows
from rpb_jax.engine import compared_models
from rpb_jax.engine.compared_models import ComparedModel
from rpb_jax.engine.stored_predictions import compute_losses
from rpb_jax.training.losses import ZERO_ONE, Loss

DECLARATION = (
    "The user declares that no model named here ever saw the pool's rows, not even without labels: "
    "not in training, distillation or calibration, nor when it was tuned or chosen."
)
_ASSUMPTIONS = (
    DECLARATION,
    "The pool's examples are independent draws from one distribution, and so are future ones. None "
    "was picked or dropped for the models' answers.",
    "Each answer was made from its own row alone, and without its label.",
    "The labels are true, and were given without knowing which model said what.",
    "The candidates, the pool, the seed and the confidence were fixed before any result was seen. "
    "Every other try, also on another pool, adds its own chance of failure.",
)


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    """One model of a comparison: its name, its hash, and its column or directory if it has one."""

    name: str
    fingerprint: str
    given_as: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonRecord:
    """What the first call fixes. It holds no row.

    Attributes:
      dataset: The pool's name, for the reader; `fingerprint` identifies it.
      read_options: The options that it was read with.
      rows: The number of its rows.
      copy_rule: Finds those that count again, where some are copies.
      input_columns: The keys of the columns that `fingerprint` covers, beside the groups.
      fingerprint: The hash of its rows, without labels and answers.
      models: The old model, and then the candidates.
      seed: Keys the order, together with the pool and the models.
      classes: The classes; none for a regression.
      plan: What the bounds rest on.
      reading: What was understood of the source.
    """

    format_version: int = FORMAT_VERSION
    dataset: str
    read_options: dict[str, str]
    rows: int
    copy_rule: CopyRule
    input_columns: tuple[str, ...]
    fingerprint: str
    models: tuple[ModelRecord, ...]
    seed: int
    classes: tuple[Label, ...]
    plan: ComparisonPlan
    reading: Reading

    def certify(
        self, evidence: Sequence[Disagreements], margin: float, old_bound: OldBound | None
    ) -> ComparisonCertificate:
        """The certificate that this evidence gives."""
        fingerprints = {"pool": self.fingerprint}
        fingerprints |= {f"model {model.name}": model.fingerprint for model in self.models}
        return certify_comparison(
            self.plan, evidence, margin=margin, old_bound=old_bound, fingerprints=fingerprints
        )


class Queue(NamedTuple):
    """The rows on which any candidate disagrees with the old model, in the order to label them.

    Attributes:
      rows: Their numbers in the pool as it was given.
      positions: Their places in the shuffled pool.
      answers: For the old model and then each candidate, its `Answers` on them.
    """

    rows: np.ndarray
    positions: np.ndarray
    answers: tuple[np.ndarray, ...]


class Labels(NamedTuple):
    """The labels of a `Queue`.

    Attributes:
      values: Class indices, −1 for "none of these", or a regression's numbers; NaN where missing.
      is_entered: Whether the user gave each apart from the pool, so that it must be remembered.
    """

    values: np.ndarray
    is_entered: np.ndarray


class Settings(NamedTuple):
    """What the user fixes with the first call. `budget` is δ and δ′."""

    loss: Loss
    classes: Sequence[object] | None
    seed: int
    budget: tuple[float, float]


class Start(NamedTuple):
    """A new comparison, and in words the doubts about it that the user has not settled."""

    record: ComparisonRecord
    queue: Queue
    doubts: tuple[str, ...]


def start_comparison(
    models: Sequence[ComparedModel],
    data: object,
    pool: Pool,
    settings: Settings,
    copy_rule: CopyRule | None = None,
) -> Start:
    """Gets the answers, inspects the pool and shuffles it. No label has any part in that.

    `copy_rule` is that of a stored comparison, which is being made again.
    """
    loss = settings.loss
    classes: tuple[Label, ...] = ()
    raised: tuple[Doubt, ...] = ()
    if not loss.regression:
        classes, raised = compared_models.find_classes(models, pool, settings.classes)
    fingerprint = fingerprint_pool(pool)
    described = describe_models(models, pool)
    hashed = [settings.seed, fingerprint, *(model.fingerprint for model in described)]
    key = hashlib.sha256(json.dumps(["comparison", *hashed]).encode()).hexdigest()

    answers = compared_models.collect_answers(models, data, pool, classes, loss, key)
    old, *candidates = answers.by_model
    differs = np.logical_or.reduce([find_disagreements(old, new) for new in candidates])
    reading, found = inspect_pool(pool, [old, differs], copy_rule)
    raised += (*answers.doubts, *pool.doubts, *found.doubts)
    if old.ndim == 1:
        raised += tuple(doubt_picked_rows([model.name for model in models], differs))

    order = shuffling.shuffled(found.rows, pool.groups, settings.seed, key).representatives
    positions = np.flatnonzero(differs[order])
    rows = order[positions]
    options = pool.options.given()
    plan = ComparisonPlan(
        old=models[0].name,
        candidates=tuple(model.name for model in models[1:]),
        n=len(order),
        loss=loss.name,
        unit=pool.options.group_column,
        delta=settings.budget[0],
        delta_mc=settings.budget[1],
        bets=choose_bets(loss == ZERO_ONE),
        assumptions=(
            *_ASSUMPTIONS,
            *_assume_groups(pool, len(order)),
            *doubts.assumptions(options),
            *reading.assumptions,
        ),
    )
    record = ComparisonRecord(
        dataset=pool.source,
        read_options=options,
        rows=pool.rows,
        copy_rule=found.copies.rule,
        input_columns=pool.input_columns,
        fingerprint=fingerprint,
        models=described,
        seed=settings.seed,
        classes=classes,
        plan=plan,
        reading=reading,
    )
    queue = Queue(rows, positions, tuple(own[rows] for own in answers.by_model))
    return Start(record, queue, doubts.unsettled(raised, options))


def describe_models(models: Sequence[ComparedModel], pool: Pool) -> tuple[ModelRecord, ...]:
    """What is stored of each model."""
    return tuple(
        ModelRecord(
            model.name,
            compared_models.fingerprint_model(model, pool),
            model.column or model.workdir,
        )
        for model in models
    )


def list_changes(
    record: ComparisonRecord, models: Sequence[ComparedModel], pool: Pool
) -> Iterator[str]:
    """How the pool and the models differ from the stored ones. Each would give another order."""
    if (pool.groups is None) != (record.plan.unit is None):
        yield f"the groups {record.plan.unit!r}, not {pool.options.group_column!r}"
    if pool.rows != record.rows:
        yield f"a pool of {record.rows:,} rows, not {pool.rows:,}"
    if fingerprint_pool(pool) != record.fingerprint:
        yield "another pool, or one whose rows were in another order"
    if len(models) != len(record.models):
        yield f"{len(record.models) - 1} new models, not {len(models) - 1}"
    for stored, now in zip(record.models, describe_models(models, pool), strict=False):
        if stored.fingerprint != now.fingerprint:
            yield f"other answers than {quote(now.name)} has now, or the same in another order"


def find_disagreements(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where two models' `Answers` differ in anything that the loss reads. Two failures do not."""
    if one.ndim == 1:
        return one != other
    both_failed = np.isnan(one).any(axis=1) & np.isnan(other).any(axis=1)
    return (one != other).any(axis=1) & ~both_failed


def count_evidence(
    record: ComparisonRecord, queue: Queue, labels: np.ndarray, loss: Loss
) -> tuple[Disagreements, ...]:
    """Each candidate's evidence, from the queue's label `values`."""
    is_labelled = ~np.isnan(labels)
    old_losses, *new_losses = _score_models(record, queue, labels, loss)
    old, *candidates = queue.answers
    evidence = []
    for new, own_losses in zip(candidates, new_losses, strict=True):
        differs = find_disagreements(old, new)
        counted = differs[is_labelled]
        positions = queue.positions[differs]
        evidence.append(
            tally_disagreements(
                positions, is_labelled[differs], own_losses[counted], old_losses[counted]
            )
        )
    return tuple(evidence)


def _score_models(
    record: ComparisonRecord, queue: Queue, labels: np.ndarray, loss: Loss
) -> np.ndarray:
    """Each model's losses on the labelled rows. One call for all compiles the loss once."""
    is_labelled = ~np.isnan(labels)
    n_models = len(queue.answers)
    if not is_labelled.any():
        return np.zeros((n_models, 0), np.float32)
    known = labels[is_labelled] if loss.regression else labels[is_labelled].astype(np.int32)
    answers = np.concatenate([own[is_labelled] for own in queue.answers])
    n_classes = len(record.classes) if answers.ndim == 1 else 0
    return compute_losses(np.tile(known, n_models), answers, n_classes, loss).reshape(n_models, -1)


def _assume_groups(pool: Pool, n: int) -> list[str]:
    if pool.groups is None:
        return []
    return [
        f"The {pool.rows:,} rows form {n:,} groups by {pool.options.group_column!r}, which are "
        "taken as independent and as new to every model. One random row of each was counted."
    ]
