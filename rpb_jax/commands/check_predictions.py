"""`rpb check` for stored predictions: what the models did on new data, with or without labels."""

from collections.abc import Mapping
from typing import Any

from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.certificates import aims
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.commands import check_rows
from rpb_jax.commands.check_rows import Observation
from rpb_jax.data import readings
from rpb_jax.data.labels import parse_label_text
from rpb_jax.data.parsing import parse_columns
from rpb_jax.data.prediction_inspection import inspect_predictions
from rpb_jax.data.prediction_rows import choose_counted_rows
from rpb_jax.data.prediction_scores import parse_score_columns, read_scores, stack_scores
from rpb_jax.data.readers import sources
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import RawTable
from rpb_jax.engine import inputs
from rpb_jax.engine.prediction_counts import check_lone_score, find_prediction_outcomes
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.engine.prediction_recount import read_as_recorded, recall_read_options
from rpb_jax.training.losses import Loss


def observe_predictions(
    record: PredictionRecord,
    certificate: BaseCertificate,
    data: Any,
    loss: Loss | str,
    seed: int,
    options: Mapping[str, Any],
) -> Observation:
    """Reads and inspects new labels and predictions, and applies the certified thresholds.

    `data`, `loss`, `seed` and `options` are those of `check`.
    """
    loss = inputs.find_certified_loss(loss, record.loss)
    columns, classes = read_as_recorded(record, data, options, loss)
    inspected = inspect_predictions(columns, classes, has_declared_classes=True)
    if inspected.doubts:
        raise DoubtsError(inspected.doubts)
    rows = choose_counted_rows(columns, classes, seed, inspected.rows)
    rows = rows._replace(subgroups=check_rows.select_claimed_subgroups(certificate, rows.subgroups))
    decision = aims.build_decision(certificate.rules, certificate.classes)
    outcomes = find_prediction_outcomes(rows, len(classes), loss, decision).values()
    return Observation(inspected.reading, dict(zip(record.models, outcomes, strict=True)))


def observe_scores(
    record: PredictionRecord,
    certificate: BaseCertificate,
    data: Any,
    seed: int,
    options: Mapping[str, Any],
) -> Observation:
    """Reads a table of new scores without labels, and finds on which rows the model answers.

    `data`, `seed` and `options` are those of `check`.
    """
    if not check_rows.has_claim_without_labels(certificate):
        raise RpbError("every claim about these stored predictions needs labels: give them")
    options = {**recall_read_options(record, data, options), **options}
    score_columns = parse_score_columns(options.pop("score_columns", None))
    groups = options.pop("groups", None)
    raw = sources.load_inputs(data, **options)
    if not isinstance(raw, RawTable):
        raise RpbError("without labels, give the scores as a table")
    by_class = read_scores(raw, score_columns)
    table = parse_columns(raw, keys=())
    check_lone_score(by_class, record.questions)
    scores = stack_scores(by_class, [parse_label_text(name) for name in certificate.classes])

    roles = dict.fromkeys(map(make_column_key, score_columns.values()), "scores")
    reading = readings.make_reading_of_source(raw.source, table, roles)
    decision = aims.build_decision(certificate.rules, certificate.classes)
    rows = check_rows.choose_unlabelled_rows(certificate, table, groups, seed)
    is_answered = decision.is_answered(scores[rows])
    return Observation(reading, check_rows.make_unlabelled_outcomes(certificate, is_answered))
