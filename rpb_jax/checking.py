"""Checks a certificate on later rows: its claims if they have labels, and their inputs."""

import dataclasses
import os
import pathlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax import data as data_sets
from rpb_jax import stored_predictions
from rpb_jax.arguments import as_number, as_whole, checked
from rpb_jax.certificates import Claim, aims, claims, tabulate
from rpb_jax.certificates.findings import Finding, Seen, findings
from rpb_jax.certificates.stated import Stated, headline, to_json
from rpb_jax.certificates.wording import percent, terms_of
from rpb_jax.data import (
    Dataset,
    Encoder,
    Examples,
    Reading,
    doubts,
    inspection,
    roles,
    shuffling,
    stored_scores,
)
from rpb_jax.data import stored_predictions as prediction_tables
from rpb_jax.data.dataset import Inputs, given_groups
from rpb_jax.data.encoding.profile import ColumnProfile, profile_of
from rpb_jax.data.frames import column_names, is_frame
from rpb_jax.data.labels import Coded, label_from_text
from rpb_jax.data.messages import Doubt, listing
from rpb_jax.data.options import DEFAULT_LABEL_COLUMN, ReadOptions
from rpb_jax.data.readers import kinds, table_files
from rpb_jax.data.sample import fingerprint_of
from rpb_jax.data.spelling import column_key
from rpb_jax.data.table import Table
from rpb_jax.engine import inputs
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stages import FixedNetwork
from rpb_jax.errors import RpbError, printable
from rpb_jax.keys import seed_key
from rpb_jax.opening import open_trained, read_inputs, training_reading
from rpb_jax.store import layout, prediction_directory, records
from rpb_jax.store.prediction_directory import PredictionRecord
from rpb_jax.streams import Stream, repeats
from rpb_jax.training.losses import ZERO_ONE, Loss

_COLUMNS_SHOWN = 30
_WITHOUT_LABELS = "answered"  # The one metric that needs none.
_SHARES = {"gaps": "gaps", "unknown": "unknown categories", "outside": "out of range"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """What later rows showed. Printing it gives the tables and the verdict.

    Attributes:
      alarm: Whether the certificate is contradicted: by a finding, or by an alarm of its own.
      findings: One for each claim; without labels, for those that need none.
      false_alarm_rate: How often the findings hold an alarm although all claims are true.
      reading: What was understood of the rows. Its `profile` describes their columns.
      training_profile: The same columns in training, if the run recorded them.
      earlier_alarms: The certificate's own, in words.
    """

    alarm: bool
    findings: tuple[Finding, ...]
    false_alarm_rate: float
    reading: Reading
    training_profile: dict[str, ColumnProfile]
    earlier_alarms: tuple[str, ...]

    def to_json(self) -> str:
        """All its fields, for a program."""
        return to_json(self)

    def __str__(self) -> str:
        parts = self._columns(), self._claims(), [*self.earlier_alarms, self._verdict()]
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def _claims(self) -> Iterator[str]:
        rows = [("", "certified", "seen", "on", "claim")] if self.findings else []
        several = len({finding.claim.classifier for finding in self.findings}) > 1
        for finding in self.findings:
            claim, seen = finding.claim, finding.seen
            shown = "-" if seen is None else f"{seen:.2%}" if claim.loss is None else f"{seen:.5g}"
            about = _about(claim, several)
            rows.append(("ALARM" * finding.is_alarm, _bound(claim), shown, f"{finding.n:,}", about))
        return _aligned(rows)

    def _columns(self) -> Iterator[str]:
        def shares(name: str, field: str) -> tuple[float | None, float | None]:
            before = getattr(self.training_profile.get(name), field, None)
            return getattr(self.reading.profile[name], field), before

        def change(name: str) -> float:
            return max(
                abs((now or 0) - (was or 0)) for now, was in (shares(name, f) for f in _SHARES)
            )

        def cell(now: float | None, was: float | None) -> str:
            return "-" if now is None else f"{now:.1%}" + ("" if was is None else f" ({was:.1%})")

        def is_notable(name: str) -> bool:
            # The range leaves out training's most extreme rows, so some lie outside it anyway.
            now, was = shares(name, "outside")
            is_further = (now or 0) > 2 * (was or 0) + 0.01
            return is_further or any((*shares(name, "gaps"), *shares(name, "unknown")))

        notable = list(filter(is_notable, self.reading.profile))
        shown = sorted(notable, key=change, reverse=True)[:_COLUMNS_SHOWN]
        if shown:
            yield "The columns, with the shares in training in brackets:"
            rows = [(*(cell(*shares(name, f)) for f in _SHARES), printable(name)) for name in shown]
            yield from _aligned([(*_SHARES.values(), "column"), *rows])
        if len(notable) > len(shown):
            yield f"… and {len(notable) - len(shown):,} more, which changed less."
        elif self.reading.profile:
            ranges = ", or unusually many numbers out of training's range" * bool(
                self.training_profile
            )
            yield f"No {'other ' * bool(shown)}column has gaps or unknown categories{ranges}."
        if self.reading.profile and not self.training_profile:
            yield "No shares or ranges of the training data are at hand to compare with."

    def _verdict(self) -> str:
        if not self.findings:
            return "Without labels, no claim could be tested."
        if count := sum(finding.is_alarm for finding in self.findings):
            return (
                f"ALARM: these rows contradict {count} of {len(self.findings)} claims, which "
                f"chance alone does in at most {percent(self.false_alarm_rate)} of checks. Unless "
                "the rows were picked, or are not independent, the data have changed or the "
                "certificate's assumptions were false: do not rely on it."
            )
        return (
            "These rows contradict no claim. That proves nothing, and changes no bound. A check "
            f"raises a false alarm with a probability of at most {percent(self.false_alarm_rate)}, "
            "which adds up over repeated checks."
        )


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
    """Tests every claim of a certificate on later rows. It changes nothing that is stored.

    The rows must be a random sample of new cases, and not those that someone chose to review.

    Args:
      certified: The directory of a run, a stream or stored predictions; or a `Run` or a `Stream`.
      data: The later rows, as for `train`, or with `labels=False` their inputs alone. For stored
        predictions, as for `certify_predictions`. A file is read as the certified one was.
      model: The model of a directory, unless that is a stock model.
      labels: False says that the rows have none, and tests only the claims that need none.
      false_alarm_rate: The probability of an alarm if all claims are true. They divide it equally.
      seed: Repeats a randomized classifier's draws, and the choice of one row of each group.
      loss: The certified loss, unless that is a stock loss.
      feature_map: As for `load_run`.
      backbone: As for `load_run`.
      **options: Further options for reading the rows, and `groups`, `subgroups`, `scores`,
        `score_columns` or `prediction_columns`.
    """
    if not 0 < as_number("false_alarm_rate", false_alarm_rate) < 1:
        raise RpbError(f"false_alarm_rate must lie strictly between 0 and 1: {false_alarm_rate}")
    seed = secrets.randbits(62) if seed is None else as_whole("seed", seed, least=0)
    has_labels, earlier = checked("labels", labels, bool | None) is not False, None
    if not isinstance(certified, Predictor) and layout.holds_predictions(
        path := records.as_directory(certified)
    ):
        if any(given is not None for given in (model, feature_map, backbone)):
            raise RpbError(f"{path} is about stored predictions: give no model")
        record, certificate = prediction_directory.read(path)
        if has_labels:
            reading, seen = _of_predictions(record, certificate, data, loss, seed, options)
        else:
            reading, seen = _of_scores(record, certificate, data, seed, options)
    else:
        trained = open_trained(certified, model, feature_map=feature_map, backbone=backbone)
        certificate, earlier = trained.certificate, training_reading(certified, trained)
        if has_labels:
            _check_labelled(data, trained.encoder, options)
            reading, seen = _of_examples(trained, data, loss, seed, earlier, options)
        else:
            reading, seen = _of_inputs(trained, data, seed, earlier, options)
    made = (headline(certificate), *certificate.claims[1:])
    made = made if has_labels else tuple(c for c in made if c.metric == _WITHOUT_LABELS)
    decision = aims.decision_of(certificate.rules, certificate.classes)
    found = findings(made, seen, certificate.classes, decision, false_alarm_rate) if made else ()
    return Check(
        alarm=bool(certificate.alarms) or any(finding.is_alarm for finding in found),
        findings=found,
        false_alarm_rate=false_alarm_rate,
        reading=inspection.announced(reading),
        training_profile=_profile(earlier),
        earlier_alarms=tuple(map(str, certificate.alarms)),
    )


def _profile(reading: Reading | None) -> dict[str, ColumnProfile]:
    return {} if reading is None else reading.profile


def _check_labelled(data: Any, encoder: Encoder, options: Mapping[str, Any]) -> None:
    """Refuses inputs alone, so that a file which has lost its labels does not pass untested."""
    label = options.get("label_column") or encoder.label_column or DEFAULT_LABEL_COLUMN
    names: Sequence[Any] | None = None
    if is_frame(data) and encoder.packing is None:
        names = column_names(data)
    elif not isinstance(data, str | os.PathLike):
        names = None if isinstance(data, Dataset | tuple) else ()
    elif (kind := kinds.kind_of(data)) in kinds.TABLES:
        settings = ReadOptions.parse(data_sets.options_for(data, encoder, options))
        names = table_files.column_names(pathlib.Path(data).expanduser(), settings)
    elif kind == "npy" and "labels_file" not in options:
        names = ()
    if names is not None and column_key(label) not in (column_key(str(n)) for n in names):
        column = f" (no column {label!r})" * bool(encoder.columns)
        raise RpbError(
            f"the rows have no labels{column}: give them, or pass --nolabels (labels=False) to "
            "test only the claims that need none"
        )


def _of_inputs(
    trained: Predictor, data: Any, seed: int, earlier: Reading | None, options: Mapping[str, Any]
) -> tuple[Reading, dict[str, Seen]]:
    """The account of rows without labels, and their scores if a claim needs no more."""
    certificate, encoder, options = trained.certificate, trained.encoder, dict(options)
    groups = options.pop("groups", None)
    if isinstance(data, str | os.PathLike):
        x, reading = read_inputs(data, encoder, options)
    elif options:
        raise RpbError(f"{next(iter(options))} has no meaning for inputs in memory: leave it out")
    else:
        x = encoder._used(data)
        reading = inspection.of_inputs("arrays", x, encoder)
    examples = encoder.examples(x)
    reading = dataclasses.replace(reading, profile=profile_of(examples, _profile(earlier)))
    if not any(claim.metric == _WITHOUT_LABELS for claim in certificate.claims):
        return reading, {}
    examples = examples.at(_one_of_each(certificate, x, groups, seed))
    return reading, _unlabelled(
        certificate, trained._scores(trained._outputs(None, examples, None))
    )


def _of_scores(
    record: PredictionRecord, certificate: Stated, data: Any, seed: int, options: Mapping[str, Any]
) -> tuple[Reading, dict[str, Seen]]:
    """The same for a table of stored scores."""
    if not any(claim.metric == _WITHOUT_LABELS for claim in certificate.claims):
        raise RpbError("every claim about these stored predictions needs labels: give them")
    options = stored_predictions.remembered_options(record, data, options) | dict(options)
    columns = stored_scores.columns_named(options.pop("score_columns", None))
    groups, x = options.pop("groups", None), data_sets.load_inputs(data, **options)
    if not isinstance(x, Table):
        raise RpbError("without labels, give the scores as a table")
    keys = {x.raw.key_of(name, "score_columns"): "scores" for name in columns.values()}
    numbers = stored_scores.from_table(x.raw, columns, x.options)
    stored_predictions.check_lone_score(numbers, record.questions)
    scores = stored_scores.by_class(numbers, list(map(label_from_text, certificate.classes)))
    reading = inspection.of_source(x.source, x, keys)
    return reading, _unlabelled(certificate, scores[_one_of_each(certificate, x, groups, seed)])


def _one_of_each(certificate: Stated, x: Inputs, groups: Any, seed: int) -> np.ndarray:
    """All rows of inputs; or one of each group, if the certificate is about groups."""
    rows, key = np.arange(len(x)), column_key(certificate.unit or "")
    if certificate.unit is None:
        return rows
    if groups is not None:
        coded = given_groups(groups, x, "groups")
    elif isinstance(x, Table) and key in x.raw.by_key:
        coded = roles.groups_in(x.raw, key, x.options)
    else:
        raise _needs_groups(certificate)
    return shuffling.shuffled(rows, coded, seed, "check").representatives


def _needs_groups(certificate: Stated) -> RpbError:
    return RpbError(
        f"the certificate is about groups ({certificate.unit}): give those of these rows"
    )


def _unlabelled(certificate: Stated, scores: np.ndarray) -> dict[str, Seen]:
    unknown = np.full(len(scores), -1)
    return {headline(certificate).classifier: Seen(np.ones(len(scores)), (), unknown, scores)}


def _trained_on(
    trained: Predictor, dataset: Dataset, examples: Examples, digests: Sequence[str | None]
) -> Iterator[Doubt]:
    """Rows that are known to be those of training, by their hashes."""
    encoder = trained.encoder
    if isinstance(trained, Stream):
        hashes = repeats.hashes_of(encoder, dataset, examples)
        yield from (Doubt(d.cause, "new_rows") for d in repeats.came_before(trained.seen, hashes))
        return
    own = fingerprint_of(dataset, trained._format, regression=encoder.classes is None)
    if digests[0] == digests[1] or own == trained.certificate.fingerprints["train"]:
        cause = "These are the rows that the run was trained on, and they show nothing of new ones"
        yield Doubt(f"{cause}: give later rows", "new_rows")


def _of_examples(
    trained: Predictor,
    data: Any,
    loss: Loss | str,
    seed: int,
    earlier: Reading | None,
    options: Mapping[str, Any],
) -> tuple[Reading, dict[str, Seen]]:
    """The account of labelled rows, and what the certified classifier does on one of each unit."""
    certificate, encoder = trained.certificate, trained.encoder
    if is_frame(data) and encoder.packing is None:
        data = data, None
        options = {"label_column": encoder.label_column or DEFAULT_LABEL_COLUMN, **options}
    dataset = inputs.as_dataset(data, options, encoder)
    if certificate.unit is None and dataset.groups is not None:
        raise RpbError("the certificate is about single rows, so give no groups")
    if certificate.unit is not None and dataset.groups is None:
        raise _needs_groups(certificate)
    dataset = dataclasses.replace(dataset, x=encoder._used(dataset.x), x_test=None, y_test=None)
    found = inspection.inspect(dataset, is_for_training=False)
    every = encoder.examples(dataset.x, dataset.y)
    counted, digests = every.at(found.rows), (found.digest, earlier.digest if earlier else None)
    raised = (*_trained_on(trained, dataset, counted, digests), *found.doubts)
    doubts.refuse(raised, dataset.read_options, has_classes=True)
    reading = inspection.of_examples(dataset, encoder, found)
    reading = dataclasses.replace(reading, profile=profile_of(counted, _profile(earlier)))
    rows = found.rows
    if dataset.groups is not None:
        rows = shuffling.shuffled(rows, dataset.groups, seed, "check").representatives
    examples = every.at(rows)
    is_fixed = isinstance(trained._classifier(None), FixedNetwork)
    key, y = None if is_fixed else seed_key(seed), examples.labels
    outputs = trained._outputs(key, examples, None)
    tables: tuple = ()
    if encoder.classes is not None:
        answers = np.where(np.isnan(outputs).any(axis=1), -1, outputs.argmax(axis=1))
        subgroups = {n: Coded(c.values, c.codes[rows]) for n, c in dataset.subgroups.items()}
        tables = tabulate(y, answers, len(encoder.classes), _as_claimed(certificate, subgroups))
    if certificate.loss == ZERO_ONE.name:
        losses = ((answers != y) | (y < 0)).astype(np.float32)
    else:
        own = trained._loss(inputs.as_loss(loss))
        losses = own.in_range(own.on_rows(outputs, y))
    scores = trained._scores(outputs) if certificate.rules else None
    return reading, {headline(certificate).classifier: Seen(losses, tables, y, scores)}


def _of_predictions(
    record: PredictionRecord,
    certificate: Stated,
    data: Any,
    loss: Loss | str,
    seed: int,
    options: Mapping[str, Any],
) -> tuple[Reading, dict[str, Seen]]:
    loss = inputs.certified_loss(loss, record.loss)
    columns, classes = stored_predictions.read_like(record, data, options, loss)
    reading, rows, doubted = prediction_tables.inspected(columns, classes, are_declared=True)
    for doubt in doubted:
        raise RpbError(doubt)
    outcomes = stored_predictions.decided(
        prediction_tables.outcomes_of(columns, classes, seed, rows),
        aims.decision_of(certificate.rules, certificate.classes),
    )
    y, subgroups = outcomes.labels, _as_claimed(certificate, outcomes.subgroups)
    losses = stored_predictions.losses_of(outcomes, len(classes), loss)
    seen = {}
    for name, own, answers in zip(
        record.models, losses, outcomes.predictions.values(), strict=True
    ):
        tables = tabulate(y, answers, len(classes), subgroups) if classes else ()
        seen[name] = Seen(own, tables, y, stored_predictions.scores_of(outcomes))
    return reading, seen


def _as_claimed(certificate: Stated, subgroups: Mapping[str, Coded]) -> dict[str, Coded]:
    """The subgroups under the names that the claims give their columns."""
    given = {column_key(name): column for name, column in subgroups.items()}
    wanted = dict.fromkeys(name for claim in certificate.claims for name in claim.subgroup or ())
    if absent := [name for name in wanted if column_key(name) not in given]:
        raise RpbError(f"some claims are about subgroups: give those of {listing(absent)} too")
    return {name: given[column_key(name)] for name in wanted}


def _bound(claim: Claim) -> str:
    if claim.metric == "advantage" and claim.loss is not None:
        return f"at least {terms_of(claim).at_least(claim.lower or 0.0)}"
    return claims.verdict(claim)


def _about(claim: Claim, is_named: bool) -> str:
    where = "".join(f", {column} = {value}" for column, value in (claim.subgroup or {}).items())
    text = claims.heading(claim) + where
    return printable(f"{claim.classifier}: {text}" if is_named else text)


def _aligned(rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """Lines in which every column but the last, which holds the user's names, is aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return ("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)
