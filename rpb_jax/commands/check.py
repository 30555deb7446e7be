"""`rpb check`: tests a certificate's claims on new data, and compares their inputs."""

import dataclasses
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpb_jax.base.arguments import as_number, as_whole, checked
from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.certificates import aims
from rpb_jax.certificates.base_certificate import BaseCertificate, headline
from rpb_jax.certificates.decisions import Decision, Marks
from rpb_jax.certificates.findings import findings
from rpb_jax.certificates.outcomes import Outcomes, zero_one_losses
from rpb_jax.commands.serving import open_trained, read_inputs
from rpb_jax.data import (
    Dataset,
    Examples,
    Reading,
    doubts,
    inspection,
    roles,
    shuffling,
    stored_outcomes,
    stored_predictions,
)
from rpb_jax.data.copies import Copies
from rpb_jax.data.dataset import given_groups
from rpb_jax.data.encoding.profile import profile_of
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.labels import Coded, label_from_text
from rpb_jax.data.messages import Doubt, listing
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN
from rpb_jax.data.parsing import parse
from rpb_jax.data.readers import sources
from rpb_jax.data.readers.frames import is_frame
from rpb_jax.data.sample import fingerprint_of
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import NoLabelsError, RawTable, Table
from rpb_jax.engine import inputs
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stored_predictions import (
    PredictionRecord,
    check_lone_score,
    outcomes_of,
    read_like,
    remembered_options,
)
from rpb_jax.randomness.keys import seed_key
from rpb_jax.reports.check import Check
from rpb_jax.store import predictions
from rpb_jax.store.directory import Directory, Kind
from rpb_jax.streaming import repeats
from rpb_jax.streaming.state import Stream
from rpb_jax.training.losses import ZERO_ONE, Loss

_WITHOUT_LABELS = "answered"  # The one metric that needs none.


def check(
    certified: Any,
    data: Any,
    model: Any = None,
    *,
    labels: bool | None = None,
    false_alarm_rate: float = 0.01,
    seed: int | None = None,
    loss: Loss | str = ZERO_ONE,
    feature_map: Any = None,
    backbone: Any = None,
    **options: Any,
) -> Check:
    """Tests every claim of a certificate on new data. It changes nothing that is stored.

    The rows must be a random sample of new cases, and not those that someone chose to review.

    Args:
      certified: The directory of a run, a stream or stored predictions; or a `Run` or a `Stream`.
      data: The new data, as for `train`, or with `labels=False` their inputs alone. For stored
        predictions, as for `certify_predictions`. A file is read as the certified one was.
      model: The model of a directory, unless that is a built-in model.
      labels: False says that the rows have none, and tests only the claims that need none.
      false_alarm_rate: The probability of an alarm if all claims are true. They divide it equally.
      seed: Repeats a randomized classifier's draws, and the choice of one row of each group.
      loss: The certified loss, unless that is a built-in loss.
      feature_map: As for `load_run`.
      backbone: As for `load_run`.
      **options: Further options for reading the rows, and `groups`, `subgroups`, `scores`,
        `score_columns` or `prediction_columns`.
    """
    if not 0 < as_number("false_alarm_rate", false_alarm_rate) < 1:
        raise RpbError(f"false_alarm_rate must lie strictly between 0 and 1: {false_alarm_rate}")
    seed = secrets.randbits(62) if seed is None else as_whole("seed", seed, least=0)
    has_labels, profile = checked("labels", labels, bool | None) is not False, {}
    directory = None if isinstance(certified, Predictor) else Directory.at(certified)
    if directory and directory.kind is Kind.PREDICTIONS:
        if any(given is not None for given in (model, feature_map, backbone)):
            raise RpbError(f"{directory} is about stored predictions: give no model")
        record, certificate = predictions.read(directory)
        if has_labels:
            reading, seen = _of_predictions(record, certificate, data, loss, seed, options)
        else:
            reading, seen = _of_scores(record, certificate, data, seed, options)
    else:
        trained = open_trained(certified, model, feature_map=feature_map, backbone=backbone)
        certificate = trained.certificate
        profile = trained.reading.profile if trained.reading else {}
        if has_labels:
            reading, examples, seen = _of_examples(trained, data, loss, seed, options)
        else:
            reading, examples, seen = _of_inputs(trained, data, seed, options)
        reading = dataclasses.replace(reading, profile=profile_of(examples, profile))
    made = (headline(certificate), *certificate.claims[1:])
    made = made if has_labels else tuple(c for c in made if c.metric == _WITHOUT_LABELS)
    found = findings(made, seen, certificate.classes, false_alarm_rate) if made else ()
    return Check(
        alarm=bool(certificate.alarms) or any(finding.is_alarm for finding in found),
        findings=found,
        false_alarm_rate=false_alarm_rate,
        reading=inspection.announced(reading),
        training_profile=profile,
        earlier_alarms=tuple(map(str, certificate.alarms)),
    )


def _of_inputs(
    trained: Predictor, data: Any, seed: int, options: Mapping[str, Any]
) -> tuple[Reading, Examples, dict[str, Outcomes]]:
    """The account of rows without labels, and their scores if a claim needs no more."""
    certificate, encoder, options = trained.certificate, trained.encoder, dict(options)
    groups = options.pop("groups", None)
    if isinstance(data, str | os.PathLike):
        x, reading = read_inputs(data, encoder, options)
    elif options:
        raise RpbError(f"{next(iter(options))} has no meaning for inputs in memory: leave it out")
    else:
        x = encoder.read(data)
        reading = inspection.of_inputs("arrays", x, encoder)
    examples = encoder.examples(x)
    if not any(claim.metric == _WITHOUT_LABELS for claim in certificate.claims):
        return reading, examples, {}
    units = examples.at(_one_of_each(certificate, x, groups, seed))
    return reading, examples, _unlabelled(certificate, trained.answered(units))


def _of_scores(
    record: PredictionRecord,
    certificate: BaseCertificate,
    data: Any,
    seed: int,
    options: Mapping[str, Any],
) -> tuple[Reading, dict[str, Outcomes]]:
    """The same for a table of stored scores."""
    if not any(claim.metric == _WITHOUT_LABELS for claim in certificate.claims):
        raise RpbError("every claim about these stored predictions needs labels: give them")
    options = remembered_options(record, data, options) | dict(options)
    columns = stored_predictions.score_columns_named(options.pop("score_columns", None))
    groups, raw = options.pop("groups", None), sources.load_inputs(data, **options)
    if not isinstance(raw, RawTable):
        raise RpbError("without labels, give the scores as a table")
    numbers, x = stored_predictions.scores_in(raw, columns), parse(raw, ())
    check_lone_score(numbers, record.questions)
    scores = stored_outcomes.scores_by_class(
        numbers, list(map(label_from_text, certificate.classes))
    )
    kinds = dict.fromkeys(map(column_key, columns.values()), "scores")
    reading = inspection.of_source(raw.source, x, kinds)
    decision = aims.decision_of(certificate.rules, certificate.classes)
    is_answered = decision.answered(scores[_one_of_each(certificate, x, groups, seed)])
    return reading, _unlabelled(certificate, is_answered)


def _one_of_each(certificate: BaseCertificate, x: Inputs, groups: Any, seed: int) -> np.ndarray:
    """All rows of inputs; or one of each group, if the certificate is about groups."""
    rows, key = np.arange(len(x)), column_key(certificate.unit or "")
    if certificate.unit is None:
        return rows
    if groups is not None:
        coded = given_groups(groups, len(x), "groups")
    elif isinstance(x, Table) and key in x.raw.by_key:
        coded = roles.groups_in(x.raw, key)
    else:
        raise _needs_groups(certificate)
    return shuffling.shuffled(rows, coded, seed, "check").representatives


def _needs_groups(certificate: BaseCertificate) -> RpbError:
    return RpbError(
        f"the certificate is about groups ({certificate.unit}): give those of these rows"
    )


def _unlabelled(certificate: BaseCertificate, is_answered: np.ndarray) -> dict[str, Outcomes]:
    """The outcomes of rows without labels, each of which counts as wrong."""
    is_wrong = np.ones_like(is_answered)
    marks = Marks(is_wrong=is_wrong, is_answered=is_answered, is_covered=~is_wrong)
    return {headline(certificate).classifier: Outcomes(is_wrong.astype(float), marks=marks)}


def _trained_on(
    trained: Predictor, dataset: Dataset, examples: Examples, copies: Copies
) -> Iterator[Doubt]:
    """Rows that are known to be those of training, by their hashes."""
    encoder = trained.encoder
    if isinstance(trained, Stream):
        hashes = repeats.hashes_of(encoder, dataset, examples)
        for doubt in repeats.came_before(trained.seen, hashes):
            yield doubt._replace(declaration=doubt.declaration or "new_rows")
        return
    own = fingerprint_of(dataset, encoder.cell_rules, regression=encoder.classes is None)
    has_digest = trained.reading is not None and copies.have_digest(trained.reading.digest)
    if has_digest or own == trained.certificate.fingerprints["train"]:
        cause = "These are the rows that the run was trained on, and they show nothing of new ones"
        yield Doubt(f"{cause}: give new rows", "new_rows")


def _of_examples(
    trained: Predictor,
    data: Any,
    loss: Loss | str,
    seed: int,
    options: Mapping[str, Any],
) -> tuple[Reading, Examples, dict[str, Outcomes]]:
    """The account of labelled rows, and what the certified classifier does on one of each unit."""
    certificate, encoder = trained.certificate, trained.encoder
    if is_frame(data) and encoder.packing is None:
        data = data, None
        options = {"label_column": encoder.label_column or DEFAULT_LABEL_COLUMN, **options}
    # Inputs alone are refused, so that a file which has lost its labels does not pass untested.
    try:
        if not isinstance(data, Dataset | tuple | str | os.PathLike):
            raise NoLabelsError
        dataset = inputs.as_dataset(data, options, encoder)
    except NoLabelsError as error:
        label = options.get("label_column") or encoder.label_column or DEFAULT_LABEL_COLUMN
        column = f" (no column {label!r})" * bool(encoder.columns)
        raise RpbError(
            f"the rows have no labels{column}: give them, or pass --nolabels (labels=False) to "
            "test only the claims that need none"
        ) from error
    if certificate.unit is None and dataset.groups is not None:
        raise RpbError("the certificate is about single rows, so give no groups")
    if certificate.unit is not None and dataset.groups is None:
        raise _needs_groups(certificate)
    dataset = dataclasses.replace(dataset, x=encoder.read(dataset.x), x_test=None, y_test=None)
    found = inspection.inspect(dataset, is_for_training=False)
    every = encoder.examples(dataset.x, dataset.y)
    counted = every.at(found.rows)
    raised = (*_trained_on(trained, dataset, counted, found.copies), *found.doubts)
    doubts.refuse(raised, dataset.read_options, has_classes=True, unusable=doubts.FIXED_BY_TRAINING)
    reading = inspection.of_examples(dataset, encoder, found)
    rows = found.rows
    if dataset.groups is not None:
        rows = shuffling.shuffled(rows, dataset.groups, seed, "check").representatives

    subgroups = {name: Coded(c.values, c.codes[rows]) for name, c in dataset.subgroups.items()}
    subgroups = _as_claimed(certificate, subgroups)
    seen = _outcomes_on(trained, every.at(rows), loss, seed)._replace(subgroups=subgroups)
    return reading, counted, {headline(certificate).classifier: seen}


def _outcomes_on(trained: Predictor, examples: Examples, loss: Loss | str, seed: int) -> Outcomes:
    """What the certified classifier does on each example. Its outputs are never all in memory."""
    own_loss = None if trained.certificate.loss == ZERO_ONE.name else trained._certified_loss(loss)
    losses_of = own_loss and own_loss.compile_for_rows()
    decision = trained._decision()
    answers, losses, marks = [], [], []
    done = 0
    for outputs in trained._output_blocks(seed_key(seed), examples, None):
        labels = examples.labels[done : done + len(outputs)]
        done += len(outputs)
        answers.append(Decision().answers(outputs))
        if own_loss and losses_of:
            losses.append(own_loss.in_range(losses_of(outputs, labels)))
        else:
            losses.append(zero_one_losses(labels, answers[-1]))
        if trained.certificate.rules:
            marks.append(decision.mark(trained._scores(outputs), labels))
    return Outcomes(
        losses=np.concatenate(losses),
        answers=np.concatenate(answers),
        labels=examples.labels,
        n_classes=len(trained.encoder.classes or ()),
        marks=Marks(*map(np.concatenate, zip(*marks, strict=True))) if marks else None,
    )


def _of_predictions(
    record: PredictionRecord,
    certificate: BaseCertificate,
    data: Any,
    loss: Loss | str,
    seed: int,
    options: Mapping[str, Any],
) -> tuple[Reading, dict[str, Outcomes]]:
    loss = inputs.certified_loss(loss, record.loss)
    columns, classes = read_like(record, data, options, loss)
    reading, rows, doubted, _ = stored_outcomes.inspected(columns, classes, are_declared=True)
    if doubted:
        raise DoubtsError(doubted)
    kept = stored_outcomes.counted_rows(columns, classes, seed, rows)
    kept = kept._replace(subgroups=_as_claimed(certificate, kept.subgroups))
    decision = aims.decision_of(certificate.rules, certificate.classes)
    seen = outcomes_of(kept, len(classes), loss, decision).values()
    return reading, dict(zip(record.models, seen, strict=True))


def _as_claimed(certificate: BaseCertificate, subgroups: Mapping[str, Coded]) -> dict[str, Coded]:
    """The subgroups under the names that the claims give their columns."""
    given = {column_key(name): column for name, column in subgroups.items()}
    wanted = dict.fromkeys(name for claim in certificate.claims for name in claim.subgroup or ())
    if absent := [name for name in wanted if column_key(name) not in given]:
        raise RpbError(f"some claims are about subgroups: give those of {listing(absent)} too")
    return {name: given[column_key(name)] for name in wanted}
