"""`rpb compare`: whether a new model may replace an old one, from labels where they disagree."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.base import files
from rpb_jax.base.arguments import as_whole
from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.certificates import deltas_for, verdicts
from rpb_jax.certificates.comparison import ComparisonCertificate
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, confidence_of
from rpb_jax.certificates.replacement import Disagreements, forecast_cut
from rpb_jax.certificates.verdicts import Verdict
from rpb_jax.certificates.wording import terms_of
from rpb_jax.commands.compare_models import (
    check_unambiguous,
    doubt_streams,
    find_old_bound,
    open_models,
)
from rpb_jax.data import doubts, inspection, label_files
from rpb_jax.data import labels as labelling
from rpb_jax.data import pool as pools
from rpb_jax.data.labels import Label
from rpb_jax.data.messages import listing
from rpb_jax.data.options import ReadOptions
from rpb_jax.data.pool import Pool
from rpb_jax.data.readers import frames, kinds
from rpb_jax.engine import comparing, inputs
from rpb_jax.engine.compared_models import ComparedModel, check_task
from rpb_jax.engine.comparing import ComparisonRecord, Settings
from rpb_jax.engine.gathering_labels import LabelReader
from rpb_jax.store import comparisons
from rpb_jax.store.directory import Directory, Kind, with_versions
from rpb_jax.training.losses import ZERO_ONE, Loss

Path = str | os.PathLike[str]

_DEFAULT_MARGIN = 0.005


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


@without_users_mesh()
def compare(
    old: Any,
    new: Any,
    labels: Any = None,
    margin: float | None = None,
    *,
    data: Any = None,
    workdir: Path | None = None,
    output: Path | None = None,
    labels_file: Path | Sequence[Path] | None = None,
    old_certificate: Any = None,
    groups: Any = None,
    classes: Sequence[Any] | None = None,
    loss: Loss | str = ZERO_ONE,
    confidence: float | None = None,
    seed: int | None = None,
    model: Any = None,
    **options: Any,
) -> Comparison:
    """Bounds by how much a new model is worse than an old one, with labels only where they differ.

    Calling this declares that no model saw the pool's rows, not even without their labels. Label
    the rows of `to_label` in order and call again, as often as you like: the bounds hold whenever
    you stop, and whichever rows you skip.

    Args:
      old: The old model: its answers, one for each row of the pool; or, with `data`, the name of
        their column, a `Run`, a `Stream` or the directory of one.
      new: The new model, likewise; or a dict of several candidates by name, which divide δ.
      labels: One for each row of the pool, with None where it is missing; or a dict of labels by
        row. Anything but a class or "none of these" counts as missing.
      margin: By how much the new model may be worse. It may be chosen afterwards. By default the
        last one that `workdir` was given, or 0.005; another loss has it in its own units.
      data: The pool: a table, its file, or other inputs that the runs take. Labels in it count too.
      workdir: Stores the order, the labels and the certificate here, for `verify` and `report`.
        Later calls keep its settings, and another pool or model is refused.
      output: A .csv file for the rows to label. One in which anything was entered is not replaced.
      labels_file: That file as it came back, in any order and format; or several.
      old_certificate: The old model's certificate or its directory: a run, a stream, stored
        predictions or an earlier comparison. With it the new model gets a bound of its own. A run
        brings its own.
      groups: Shape (n,). Rows that share a value are not independent, and one of each counts.
      classes: The possible labels; by default those of the runs, or those among the answers.
      loss: Another loss than 0-1, as for `certify_predictions`; by default the old run's.
      confidence: The probability with which all bounds hold together (default: 0.965).
      seed: Keys the order, together with the pool and the answers (default: 0).
      model: The model of the runs' directories, unless that is a built-in model.
      **options: For a table: `label_column`, `group_column`, `ignore_columns`, which a labeller is
        not shown, and the options of `data.load` that say how a file is written. For any pool,
        `copies` and `assume`.
    """
    directory = None if workdir is None else Directory.at(workdir)
    label_paths = _resolve_paths(labels_file)
    output_path = _choose_output(output, label_paths, data)
    models = open_models(old, new, model)
    with contextlib.nullcontext() if directory is None else directory.locked():
        stored = None if directory is None else comparisons.read_if_finished(directory)
        record = None if stored is None else stored.record
        settings = choose_settings(models, record, loss, classes, confidence, seed)
        is_for_labeller = output_path is not None or bool(label_paths)
        pool = read_pool(models, data, groups, options, settings.loss, record, is_for_labeller)
        _check_pairing(models, pool, data=data, labels=labels, groups=groups)
        if output_path is not None:
            label_files.check_output(output_path, pool)
        if directory is not None and stored is not None:
            record, queue = stored.record, stored.queue
            _check_unchanged(directory, record, models, pool, settings)
        else:
            record, queue, open_doubts = comparing.start_comparison(models, data, pool, settings)
            open_doubts += doubts.unsettled(doubt_streams(models, data, pool), record.read_options)
            if open_doubts:
                raise DoubtsError(open_doubts)
        inspection.announced(record.reading)

        terms = terms_of(record.plan)
        earlier = None if stored is None else stored.certificate
        if margin is None:
            margin = _DEFAULT_MARGIN * terms.scale if earlier is None else earlier.margin
        margin = verdicts.check_margin(margin, terms)
        earlier_bound = None if earlier is None else earlier.old_bound
        old_bound = find_old_bound(models[0], old_certificate, terms, earlier_bound)
        reader = LabelReader(pool, queue, record.classes, _read_classes(classes))
        known = reader.gather(labels, label_paths, None if stored is None else stored.labels)
        evidence = comparing.count_evidence(record, queue, known.values, settings.loss)
        certificate = with_versions(record.certify(evidence, margin, old_bound))
        if directory is not None:
            if stored is None:
                comparisons.write_start(directory, record, queue)
            certificate = comparisons.write_result(directory, known, evidence, certificate)

    is_open = np.isnan(known.values)
    if output_path is not None:
        label_files.write_rows_to_label(output_path, pool, queue.rows[is_open])
    needed = _forecast_labels(record, certificate, evidence, queue.positions[is_open])
    return Comparison(certificate, queue.rows[is_open], needed)


def choose_settings(
    models: Sequence[ComparedModel],
    record: ComparisonRecord | None,
    loss: Loss | str,
    classes: Sequence[Any] | None,
    confidence: float | None,
    seed: int | None,
) -> Settings:
    """The given settings. One that is left out is the stored one, or else the default."""
    budget = (DELTA, DELTA_MC) if record is None else (record.plan.delta, record.plan.delta_mc)
    if confidence is not None:
        budget = deltas_for(confidence)
    if seed is None:
        seed = 0 if record is None else record.seed
    chosen = _choose_loss(models[0], loss, record)
    check_task(models, chosen)
    if chosen.regression and classes is not None:
        raise RpbError("a regression has no classes: declare none")
    return Settings(chosen, _read_classes(classes) or None, as_whole("seed", seed, least=0), budget)


def read_pool(
    models: Sequence[ComparedModel],
    data: Any,
    groups: Any,
    options: Mapping[str, Any],
    loss: Loss,
    record: ComparisonRecord | None,
    needs_all_columns: bool,
) -> Pool:
    """Reads the pool with the given options, and with those that a stored comparison remembers."""
    given = ReadOptions.parse(options).given()
    unknown = given.keys() - set(pools.OPTIONS)
    if unknown:
        raise RpbError(f"--{min(unknown)} has no meaning for a comparison: leave it out")
    remembered = {} if record is None else _remember_options(record, data, groups)
    request = pools.Request(
        columns={each.name: each.column for each in models if each.column is not None},
        arrays={each.name: each.array for each in models if each.array is not None},
        encoder=next((each.trained.encoder for each in models if each.trained), None),
        is_regression=loss.regression,
        needs_all_columns=needs_all_columns,
        input_columns=None if record is None else record.input_columns,
    )
    pool = pools.read_pool(data, groups, ReadOptions(**remembered | given), request)
    if pool.table is not None:
        check_unambiguous(models, pool.table.by_key)
    return pool


def _remember_options(record: ComparisonRecord, data: Any, groups: Any) -> dict[str, str]:
    usable = {*pools.COLUMN_OPTIONS, *doubts.OPTIONS}
    if isinstance(data, str | os.PathLike):
        usable |= set(kinds.usable_options(data))
    elif frames.is_frame(data):
        usable.add("missing")
    else:
        usable.remove("group_column")
    if groups is not None:
        usable.discard("group_column")
    return {name: value for name, value in record.read_options.items() if name in usable}


def _choose_loss(old: ComparedModel, given: Loss | str, record: ComparisonRecord | None) -> Loss:
    """The given loss. The default gives way to the stored comparison's, or to the old run's."""
    loss = inputs.as_loss(given, None if record is None else record.plan.loss)
    if old.trained is None:
        return loss
    certified = old.trained.certificate.loss
    if given is ZERO_ONE and (record is None or record.plan.loss == certified):
        loss = inputs.as_loss(old.trained.loss, certified)
    # The name alone does not show that the run's bound is about this function.
    return old.trained._certified_loss(loss) if loss.name == certified else loss


def _read_classes(classes: Sequence[Any] | None) -> tuple[Label, ...]:
    if classes is None:
        return ()
    return labelling.checked_classes(np.ravel(classes) if hasattr(classes, "tolist") else classes)


def _resolve_paths(given: Path | Sequence[Path] | None) -> list[pathlib.Path]:
    if given is None:
        return []
    paths = given if isinstance(given, list | tuple) else [given]
    return [files.resolve_path(path, "--labels_file") for path in paths]


def _choose_output(
    output: Path | None, label_paths: Sequence[pathlib.Path], data: Any
) -> pathlib.Path | None:
    """The file to write. None if it is the one being labelled, which then stays as it is."""
    if output is None:
        return None
    path = files.resolve_path(output, "--output")
    files.check_not_an_input(path, [data])
    is_in_use = path.exists() and any(each.exists() and each.samefile(path) for each in label_paths)
    return None if is_in_use else path


def _check_pairing(models: Sequence[ComparedModel], pool: Pool, **others: object) -> None:
    """Refuses pandas columns whose indexes disagree, since rows are paired by their position."""
    answers = {each.name: each.array for each in models}
    unpaired = frames.other_indexes(answers=answers, **others)
    doubts.refuse(unpaired, pool.options.given())


def _check_unchanged(
    directory: Directory,
    record: ComparisonRecord,
    models: Sequence[ComparedModel],
    pool: Pool,
    settings: Settings,
) -> None:
    changes = [*_list_new_settings(record, settings), *comparing.list_changes(record, models, pool)]
    if changes:
        raise RpbError(
            f"{directory} holds {Kind.COMPARISON.words} with {changes[0]}: give the same pool, "
            "models and settings. Anything else is another try, which needs a new directory and "
            "a fresh pool"
        )


def _list_new_settings(record: ComparisonRecord, settings: Settings) -> Iterator[str]:
    plan = record.plan
    pairs = {
        "loss": (plan.loss, settings.loss.name),
        "confidence": (confidence_of(plan.delta, plan.delta_mc), confidence_of(*settings.budget)),
        "seed": (record.seed, settings.seed),
    }
    for name, (was, now) in pairs.items():
        if was != now:
            yield f"{name} = {was}, not {now}"
    # Under the 0-1 loss a class that comes later is one that both models get wrong.
    if settings.classes is not None and settings.loss != ZERO_ONE:
        declared = _read_classes(settings.classes)
        if list(map(labelling.label_key, declared)) != list(
            map(labelling.label_key, record.classes)
        ):
            yield f"the classes {listing(record.classes)}"


def _forecast_labels(
    record: ComparisonRecord,
    certificate: ComparisonCertificate,
    evidence: Sequence[Disagreements],
    open_positions: np.ndarray,
) -> int | None:
    """How many more labels will likely show one candidate to be not worse, or all to be worse."""
    if certificate.verdict != "undecided":
        return 0
    plan = record.plan
    goal = certificate.margin / terms_of(plan).scale
    cuts = [forecast_cut(own, plan.n, plan.shares.upper.total, plan.bets, goal) for own in evidence]
    cut = min((each for each in cuts if each is not None), default=None)
    if cut is None:
        delta = plan.shares.lower.total
        cuts = [
            forecast_cut(own.swap_models(), plan.n, delta, plan.bets, -goal) for own in evidence
        ]
        cut = None if None in cuts else max(each or 0 for each in cuts)
    if cut is None or not len(open_positions):
        return None
    return max(1, int(np.searchsorted(open_positions, cut)))
