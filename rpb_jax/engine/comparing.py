"""The steps of a comparison: fix the order of the rows to label, and count what the labels show.

The pool is the sample of rows that all models answer. The queue is those of its rows on which they
disagree, in the order in which to label them.
"""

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
from rpb_jax.data.prediction_inspection import doubt_picked_rows
from rpb_jax.engine import compared_models
from rpb_jax.engine.compared_models import ComparedModel
from rpb_jax.engine.prediction_counts import compute_stored_losses
from rpb_jax.training.losses import ZERO_ONE, Loss

COMPARISON_DECLARATION = (
    "The user declares that no model named here ever saw the pool's rows, not even without labels: "
    "not in training, distillation or calibration, nor when it was tuned or chosen."
)
_COMPARISON_ASSUMPTIONS = (
    COMPARISON_DECLARATION,
    "The pool's examples are independent draws from one distribution, and so are future ones. None "
    "was picked or dropped for the models' answers.",
    "Each answer was made from its own row alone, and without its label.",
    "The labels are true, and were given without knowing which model said what.",
    "The candidates, the pool, the seed and the confidence were fixed before any result was seen. "
    "Every other try, also on another pool, adds its own chance of failure.",
)


@dataclasses.dataclass(frozen=True)
class ModelRecord:
    """What is stored of one model of a comparison.

    Attributes:
      name: What sentences call it.
      fingerprint: The hash of its weights, or of its stored answers.
      given_as: Its column or its directory; None if it was given in memory.
    """

    name: str
    fingerprint: str
    given_as: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonRecord:
    """What the first call of `compare` fixes. It holds no row.

    Attributes:
      format_version: The version of the format in which it was stored.
      dataset: The pool's name, for the reader; `fingerprint` identifies it.
      read_options: The options that it was read with.
      rows: The number of its rows.
      copy_rule: The rule by which copies were left out, which finds the same rows again.
      input_columns: The keys of the columns that `fingerprint` covers, beside the groups.
      fingerprint: The hash of its rows, without labels and answers.
      models: The old model, and then the candidates.
      seed: Decides the order of the rows, together with the pool and the models.
      classes: The classes; none for a regression.
      plan: What the bounds rest on.
      reading: The account of how the pool was read: its rows, columns and form.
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
        """Computes the certificate from each candidate's evidence."""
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
      answers: For the old model and then each candidate, its `PoolAnswers` on them.
    """

    rows: np.ndarray
    positions: np.ndarray
    answers: tuple[np.ndarray, ...]


class QueueLabels(NamedTuple):
    """The labels of a `Queue`.

    Attributes:
      values: Class indices, −1 for "none of these", or a regression's numbers; NaN where missing.
      is_entered: Whether the user gave each apart from the pool, so that it must be remembered.
    """

    values: np.ndarray
    is_entered: np.ndarray


class ComparisonSettings(NamedTuple):
    """What the user fixes with the first call of `compare`.

    Attributes:
      loss: The loss by which the models are compared.
      classes: The declared classes, or None.
      seed: Decides the order of the rows, together with the pool and the models.
      delta: δ.
      delta_mc: δ′.
    """

    loss: Loss
    classes: Sequence[object] | None
    seed: int
    delta: float
    delta_mc: float


class ComparisonStart(NamedTuple):
    """A new comparison, and in words the doubts about it that the user has not settled."""

    record: ComparisonRecord
    queue: Queue
    doubts: tuple[str, ...]


def start_comparison(
    models: Sequence[ComparedModel],
    data: object,
    pool: Pool,
    settings: ComparisonSettings,
    copy_rule: CopyRule | None = None,
) -> ComparisonStart:
    """Gets the answers, inspects the pool, and fixes the order in which its rows are labelled.

    No label has any part in that: the bounds hold only for an order that is independent of them.

    Args:
      models: The old model, and then the candidates.
      data: The pool as the user gave it, which each run reads in its own way.
      pool: The pool as it was read.
      settings: What the user chose.
      copy_rule: That of a stored comparison that is being verified, so that the same rows count.
    """
    loss = settings.loss
    classes: tuple[Label, ...] = ()
    raised: tuple[Doubt, ...] = ()
    if not loss.regression:
        classes, raised = compared_models.find_comparison_classes(models, pool, settings.classes)
    fingerprint = fingerprint_pool(pool)
    described = describe_models(models, pool)
    hashed = [settings.seed, fingerprint, *(model.fingerprint for model in described)]
    key = hashlib.sha256(json.dumps(["comparison", *hashed]).encode()).hexdigest()

    answers = compared_models.collect_answers(models, data, pool, classes, loss, key)
    old, *candidates = answers.by_model
    differs = np.logical_or.reduce([find_disagreements(old, new) for new in candidates])
    reading, found = inspect_pool(pool, [old, differs], copy_rule)
    raised += (*answers.doubts, *pool.doubts, *found.doubts)
    are_classes = old.ndim == 1  # Real-valued outputs may well differ on every row.
    if are_classes:
        raised += tuple(doubt_picked_rows([model.name for model in models], differs))

    order = shuffling.shuffle_units(found.rows, pool.groups, settings.seed, key).representatives
    positions = np.flatnonzero(differs[order])
    rows = order[positions]
    options = pool.options.given()
    plan = ComparisonPlan(
        old=models[0].name,
        candidates=tuple(model.name for model in models[1:]),
        n=len(order),
        loss=loss.name,
        unit=pool.options.group_column,
        delta=settings.delta,
        delta_mc=settings.delta_mc,
        bets=choose_bets(loss == ZERO_ONE),
        assumptions=(
            *_COMPARISON_ASSUMPTIONS,
            *_list_group_assumptions(pool, len(order)),
            *doubts.describe_declarations(options),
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
    queue = Queue(rows, positions, tuple(of_model[rows] for of_model in answers.by_model))
    return ComparisonStart(record, queue, doubts.describe_open_doubts(raised, options))


def describe_models(models: Sequence[ComparedModel], pool: Pool) -> tuple[ModelRecord, ...]:
    """Returns what is stored of each model: its name, its hash, and where to find it again."""
    return tuple(
        ModelRecord(
            model.name,
            compared_models.fingerprint_model(model, pool),
            model.column or model.workdir,
        )
        for model in models
    )


def list_pool_changes(
    record: ComparisonRecord, models: Sequence[ComparedModel], pool: Pool
) -> Iterator[str]:
    """Says how the pool and the models differ from the stored ones, which changes the order."""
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
    """Returns for each row whether two models' answers differ. Two failures to answer do not.

    The answers are class indices of shape (rows,), or outputs of shape (rows, k) with NaN for a
    failure.
    """
    if one.ndim == 1:
        return one != other
    both_failed = np.isnan(one).any(axis=1) & np.isnan(other).any(axis=1)
    return (one != other).any(axis=1) & ~both_failed


def count_comparison_evidence(
    record: ComparisonRecord, queue: Queue, labels: np.ndarray, loss: Loss
) -> tuple[Disagreements, ...]:
    """Counts for each candidate what the labels show on its disagreements with the old model.

    The queue holds the rows on which any candidate disagrees. `labels` has an entry for each of
    them, with NaN where the label is missing.
    """
    is_labelled = ~np.isnan(labels)
    old_losses, *new_losses = _compute_labelled_losses(record, queue, labels, loss)
    old, *candidates = queue.answers
    evidence = []
    for new, losses in zip(candidates, new_losses, strict=True):
        differs = find_disagreements(old, new)
        counted = differs[is_labelled]
        positions = queue.positions[differs]
        evidence.append(
            tally_disagreements(
                positions, is_labelled[differs], losses[counted], old_losses[counted]
            )
        )
    return tuple(evidence)


def _compute_labelled_losses(
    record: ComparisonRecord, queue: Queue, labels: np.ndarray, loss: Loss
) -> np.ndarray:
    """Computes every model's loss on the queue's labelled rows, in shape (models, labelled rows).

    All models go through the loss in one call, so that it is compiled once.
    """
    is_labelled = ~np.isnan(labels)
    n_models = len(queue.answers)
    if not is_labelled.any():
        return np.zeros((n_models, 0), np.float32)
    known = labels[is_labelled]
    if not loss.regression:
        known = known.astype(np.int32)
    answers = np.concatenate([of_model[is_labelled] for of_model in queue.answers])
    n_classes = len(record.classes) if answers.ndim == 1 else 0
    losses = compute_stored_losses(np.tile(known, n_models), answers, n_classes, loss)
    return losses.reshape(n_models, -1)


def _list_group_assumptions(pool: Pool, n: int) -> list[str]:
    """Returns the assumption that the pool's `n` groups are independent; none without groups."""
    if pool.groups is None:
        return []
    return [
        f"The {pool.rows:,} rows form {n:,} groups by {pool.options.group_column!r}, which are "
        "taken as independent and as new to every model. One random row of each was counted."
    ]
