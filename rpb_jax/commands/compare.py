"""`rpb compare`: whether a new model may replace an old one, from labels where they disagree.

The pool is the sample of rows that all models answer. Only some of them need a label.
"""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.base import files
from rpb_jax.base.errors import DoubtsError
from rpb_jax.certificates import verdicts
from rpb_jax.certificates.comparison import ComparisonCertificate, ComparisonPlan
from rpb_jax.certificates.replacement import Disagreements, forecast_cut
from rpb_jax.certificates.verdicts import Verdict
from rpb_jax.certificates.wording import get_terms
from rpb_jax.commands.compare_models import doubt_streams, open_models
from rpb_jax.commands.compare_old_bound import find_old_bound
from rpb_jax.commands.compare_settings import (
    check_same_comparison,
    choose_comparison_settings,
    read_declared_classes,
    read_pool_for_models,
)
from rpb_jax.data import doubts, label_files, readings
from rpb_jax.data.named_columns import TableKeywords
from rpb_jax.data.pool import Pool
from rpb_jax.data.read_keywords import TextList
from rpb_jax.data.readers import frames
from rpb_jax.engine import comparing
from rpb_jax.engine.compared_models import ComparedModel
from rpb_jax.engine.comparing import ComparisonRecord
from rpb_jax.engine.gathering_labels import LabelReader
from rpb_jax.engine.keywords import ModelLike
from rpb_jax.store import comparisons
from rpb_jax.store.directory import Directory, with_versions
from rpb_jax.training.losses import ZERO_ONE, Loss

_PathLike = str | os.PathLike[str]

# Half a percentage point of error, or the same part of another loss's range.
_DEFAULT_MARGIN = 0.005


class PoolKeywords(TableKeywords, total=False):
    """The `**options` of `compare`."""

    ignore_columns: TextList | None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. With several candidates, its figures are those of the best.

    Attributes:
      certificate: What is guaranteed, with the result for each candidate.
      to_label: The rows that still lack a label, as positions in the pool, in the order to label.
      labels_needed: About how many of those will bring a verdict; a forecast, and no guarantee. It
        is 0 if there is one already, and None if the pool seems too small for one.
    """

    certificate: ComparisonCertificate
    to_label: np.ndarray
    labels_needed: int | None

    @property
    def upper(self) -> float:
        """The new model's true error, or expected loss, less the old one's is at most this."""
        return self.certificate.upper

    @property
    def lower(self) -> float:
        """That difference is at least this."""
        return self.certificate.lower

    @property
    def verdict(self) -> Verdict:
        """One of "not_worse" (`upper` ≤ margin), "worse" (`lower` > margin) and "undecided"."""
        return self.certificate.verdict

    def __str__(self) -> str:
        return str(self.certificate)

    def __repr__(self) -> str:
        return f"<Comparison: {self}>"

    def _repr_html_(self) -> str:
        return self.certificate._repr_html_()


@suspend_users_mesh()
def compare(
    old: Any,
    new: Any,
    labels: Any = None,
    margin: float | None = None,
    *,
    data: Any = None,
    workdir: _PathLike | None = None,
    output: _PathLike | None = None,
    labels_file: _PathLike | Sequence[_PathLike] | None = None,
    old_certificate: Any = None,
    groups: ArrayLike | None = None,
    classes: Sequence[Any] | None = None,
    loss: Loss | str = ZERO_ONE,
    confidence: float | None = None,
    seed: int | None = None,
    model: ModelLike | None = None,
    **options: Unpack[PoolKeywords],
) -> Comparison:
    """Bounds by how much a new model is worse than an old one, with labels only where they differ.

    Calling this declares that no model saw the pool's rows, not even without their labels. Label
    the rows of `to_label` in order and call again, as often as you like: the bounds hold whenever
    you stop, and whichever rows you skip, since a disagreement without a label counts against each
    of them. Label without seeing which model said what.

    The pool must be a random sample, with the rows on which the models agree. Every comparison has
    its own chance of failure, so name all candidates in the first call. One that was changed after
    a look at the pool needs a fresh pool.

    Args:
      old: The old model: its answers, one for each row of the pool; or, with `data`, the name of
        their column, a `Run`, a `Stream` or the directory of one. A missing answer is refused,
        since it may have been lost; with `assume="expected:NAME"` it counts as that model's error.
      new: The new model, likewise; or a dict of up to 100 candidates by name. They share the labels
        and divide δ. The verdict is on the best, and "worse" only if all are.
      labels: One for each row of the pool, with None where it is missing; or a dict of labels by
        row. "none of these" is an error of both models, and anything else but a class is missing.
      margin: By how much the new model may be worse. It may be chosen afterwards. By default the
        last one that `workdir` was given, or 0.005; another loss has it in its own units.
      data: The pool: a table, its file, or other inputs that the runs take. Labels in it count too.
      workdir: Stores the order, the labels and the certificate here, for `verify` and `report`.
        Later calls keep its settings, and another pool or model is refused.
      output: A .csv file for the rows to label, 100,000 at most: their `row` in the pool, counted
        from 0, an empty label, and the pool's other columns without the models' answers. One in
        which anything was entered is not replaced.
      labels_file: That file as it came back, in any order and format; or several. It replaces the
        stored labels of the rows that it lists, so it can correct or withdraw one, which voids the
        earlier bounds. Two different labels for one row are refused.
      old_certificate: The old model's certificate or its directory: a run, a stream, stored
        predictions or an earlier comparison. With it the new model gets a bound of its own, for
        which the two chances of failure add up. It must be about the same loss, groups and
        distribution. A run brings its own.
      groups: Shape (n,). Rows that share a value are not independent, and one of each counts.
      classes: The possible labels; by default those of the runs, or those among the answers.
      loss: Another loss than 0-1, as for `certify_predictions`; by default the old run's.
      confidence: The probability with which all bounds hold together (default: 0.965). Of the
        chance of failure, 95% goes to "not worse" and the rest to "worse".
      seed: Decides the order, together with the pool and the answers (default: 0).
      model: The model of the runs' directories, unless that is a built-in model.
      **options: For a table: `label_column`, `group_column`, `ignore_columns`, which a labeller is
        not shown, and the options of `data.load` that say how a file is written. For any pool,
        `copies` and `assume`.
    """
    directory = None if workdir is None else Directory.at(workdir)
    label_paths = _resolve_label_paths(labels_file)
    output_path = _choose_file_to_label(output, label_paths, data)
    models = open_models(old, new, model)
    with contextlib.nullcontext() if directory is None else directory.lock():
        stored = None if directory is None else comparisons.read_if_finished(directory)
        record = None if stored is None else stored.record
        settings = choose_comparison_settings(models, record, loss, classes, confidence, seed)
        is_for_labeller = output_path is not None or bool(label_paths)
        pool = read_pool_for_models(
            models, data, groups, options, settings.loss, record, is_for_labeller
        )
        _check_pandas_indexes(models, pool, data=data, labels=labels, groups=groups)
        if output_path is not None:
            label_files.check_label_output(output_path, pool)
        if directory is not None and stored is not None:
            record = stored.record
            queue = stored.queue
            check_same_comparison(directory, record, models, pool, settings)
        else:
            record, queue, open_doubts = comparing.start_comparison(models, data, pool, settings)
            open_doubts += doubts.describe_open_doubts(
                doubt_streams(models, data, pool), record.read_options
            )
            if open_doubts:
                raise DoubtsError(open_doubts)
        readings.log_reading(record.reading)

        terms = get_terms(record.plan)
        earlier = None if stored is None else stored.certificate
        if margin is None:
            margin = _DEFAULT_MARGIN * terms.scale if earlier is None else earlier.margin
        margin = verdicts.check_margin(margin, terms)
        earlier_bound = None if earlier is None else earlier.old_bound
        old_bound = find_old_bound(models[0], old_certificate, terms, earlier_bound)
        reader = LabelReader(pool, queue, record.classes, read_declared_classes(classes))
        earlier_labels = None if stored is None else stored.labels
        known = reader.gather(labels, label_paths, earlier_labels)
        evidence = comparing.count_comparison_evidence(record, queue, known.values, settings.loss)
        certificate = with_versions(record.certify(evidence, margin, old_bound))
        if directory is not None:
            if stored is None:
                comparisons.write_comparison_start(directory, record, queue)
            certificate = comparisons.write_comparison_result(
                directory, known, evidence, certificate
            )

    lacks_label = np.isnan(known.values)
    if output_path is not None:
        label_files.write_rows_to_label(output_path, pool, queue.rows[lacks_label])
    needed = _forecast_labels(record, certificate, evidence, queue.positions[lacks_label])
    return Comparison(certificate, queue.rows[lacks_label], needed)


def _resolve_label_paths(given: _PathLike | Sequence[_PathLike] | None) -> list[pathlib.Path]:
    if given is None:
        return []
    paths = given if isinstance(given, list | tuple) else [given]
    return [files.resolve_path(path, "--labels_file") for path in paths]


def _choose_file_to_label(
    output: _PathLike | None, label_paths: Sequence[pathlib.Path], data: Any
) -> pathlib.Path | None:
    """Returns the path for the rows to label; None if there is none, or if it is being labelled.

    The same file may be given as `output` and among `label_paths`, and then stays as it is.
    """
    if output is None:
        return None
    path = files.resolve_path(output, "--output")
    files.check_not_an_input(path, [data])
    is_in_use = path.exists() and any(each.exists() and each.samefile(path) for each in label_paths)
    return None if is_in_use else path


def _check_pandas_indexes(models: Sequence[ComparedModel], pool: Pool, **others: object) -> None:
    """Refuses pandas columns whose indexes disagree, since rows are paired by their position.

    The models' arrays of answers are compared with each other and with the arguments in `others`.
    """
    answers = {each.name: each.array for each in models}
    unpaired = frames.doubt_differing_indexes(answers=answers, **others)
    doubts.refuse_open_doubts(unpaired, pool.options.given())


def _forecast_labels(
    record: ComparisonRecord,
    certificate: ComparisonCertificate,
    evidence: Sequence[Disagreements],
    unlabelled_positions: np.ndarray,
) -> int | None:
    """Estimates how many more labels will bring a verdict; None if the pool seems too small.

    `unlabelled_positions` are the places in the shuffled pool of the disagreements without a label.
    """
    if certificate.verdict != "undecided":
        return 0
    margin = certificate.margin / get_terms(record.plan).scale
    cut = _forecast_verdict_cut(record.plan, evidence, margin)
    if cut is None or not len(unlabelled_positions):
        return None
    return max(1, int(np.searchsorted(unlabelled_positions, cut)))


def _forecast_verdict_cut(
    plan: ComparisonPlan, evidence: Sequence[Disagreements], margin: float
) -> int | None:
    """Estimates how far into the shuffled pool the labels must reach for a verdict, or gives None.

    "Not worse" needs to be shown for one candidate, and "worse" for all.
    `margin` is scaled as if the loss lay in [0, 1].
    """
    delta = plan.shares.upper.total
    cuts = [forecast_cut(each, plan.n, delta, plan.bets, margin) for each in evidence]
    reachable = [cut for cut in cuts if cut is not None]
    if reachable:
        return min(reachable)
    delta = plan.shares.lower.total
    cuts = [
        forecast_cut(each.swap_models(), plan.n, delta, plan.bets, -margin) for each in evidence
    ]
    reachable = [cut for cut in cuts if cut is not None]
    return max(reachable) if len(reachable) == len(cuts) else None
