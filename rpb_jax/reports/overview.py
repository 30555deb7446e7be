"""The words of a report's first screen: the task, the large figures, the notes, what was read."""

from collections.abc import Sequence
from typing import NamedTuple

from rpb_jax.base import same_values
from rpb_jax.certificates import Claim, claims
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.base_certificate import (
    get_headline_claim,
    list_remarks,
    state_missed_aims,
)
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.wording import format_percent, get_terms, quote_name
from rpb_jax.reports import review
from rpb_jax.reports.pieces import Tile
from rpb_jax.reports.subject import Subject, SubjectCertificate

_CLASSES_NAMED = 10
_COLUMNS_NAMED = 8
_DECISIVE_INPUTS_NAMED = 3
_SHUFFLED_BY_SEED_ALONE = (
    "This was made by an earlier release, which shuffled by the seed alone. If the file was "
    "sorted, or the data were generated from the same seed, start it again in a new directory."
)


class ReadingSummary(NamedTuple):
    """What was understood of one file or batch: a first line, further lines, and warnings."""

    heading: str
    lines: list[str]
    warnings: tuple[str, ...]


def describe_task(subject: Subject) -> str:
    """Says what is predicted from what, and how much data that rests on."""
    predicted = _describe_predicted(subject)
    data = _describe_sample(subject)
    if subject.encoder is not None:
        inputs = _describe_model_inputs(subject)
        return f"The model predicts {predicted} from {inputs}. It rests on {data}."
    certificate = subject.certificate
    models = list(dict.fromkeys(claim.classifier for claim in certificate.claims))
    names = _join_quoted_names(models, most=2, conjunction="and")
    if isinstance(certificate, Certificate) and certificate.is_pass_fail:
        return f"Each case is a pass or a fail, and a fail is an error: {names}, on {data}."
    if len(models) > 1:
        return (
            f"Two models that were trained elsewhere predict {predicted}. "
            f"Their answers, {names}, were checked on {data}."
        )
    return (
        f"A model that was trained elsewhere predicts {predicted}. "
        f"Its answers, {names}, were checked on {data}."
    )


def list_tiles(subject: Subject) -> list[Tile]:
    """The large figures: any target and aims, each certified error, baseline and confidence."""
    certificate = subject.certificate
    of_other_models = [
        claim
        for claim in certificate.claims[1:]
        if claim.metric in ("error", "loss") and not claim.subgroup
    ]
    tiles = _list_aim_tiles(subject)
    for claim in (get_headline_claim(certificate), *of_other_models):
        tiles.append(Tile(*claims.abbreviate_claim(claim, named=bool(of_other_models))))
    baseline = _make_baseline_tile(certificate)
    if baseline is not None:
        tiles.append(baseline)
    confidence = format_percent(certificate.confidence)
    return [*tiles, Tile("Confidence", confidence, "that all guarantees here hold")]


def list_notes(subject: Subject) -> list[str]:
    """The sentences that a reader should know before acting on the large figures."""
    certificate = subject.certificate
    notes = [*state_missed_aims(certificate), *list_remarks(certificate, subject.target)]
    notes += _state_which_is_better(certificate.claims)
    narrowed = same_values.describe_same_values_limit(certificate.assumptions)
    if narrowed:
        notes.append(f"The guarantees are about new rows {narrowed}.")
    for column in review.list_decisive_inputs(subject)[:_DECISIVE_INPUTS_NAMED]:
        notes.append(
            f"The input {quote_name(column.name)} nearly decides the label alone. Check that it "
            "will be known before the label is."
        )
    if subject.by_seed_alone:
        notes.append(_SHUFFLED_BY_SEED_ALONE)
    warning_count = sum(len(reading.warnings) for reading in subject.readings if reading)
    if warning_count:
        noun = "warning" if warning_count == 1 else "warnings"
        notes.append(f'Reading the data gave {warning_count} {noun}: see "What was read".')
    return notes


def summarize_readings(subject: Subject) -> list[ReadingSummary]:
    """What was read. Of a stream: the first batch, the last, and those that gave warnings."""
    batch_count = len(subject.readings)
    summaries = []
    for number, reading in enumerate(subject.readings, 1):
        if reading is None:
            continue
        if number in (1, batch_count) or reading.warnings:
            heading, *lines = [line.strip() for line in str(reading).splitlines()]
            if batch_count > 1:
                heading = f"Batch {number}. {heading}"
            summaries.append(ReadingSummary(heading, lines, reading.warnings))
    return summaries


def _describe_predicted(subject: Subject) -> str:
    """The possible answers, after the label column's name unless that is the default."""
    if len(subject.classes) > _CLASSES_NAMED:
        answers = f"one of {len(subject.classes):,} classes"
    elif subject.classes:
        answers = _join_quoted_names(subject.classes, most=_CLASSES_NAMED, conjunction="or")
    elif subject.encoder and subject.encoder.label_shape:
        answers = "numbers"
    else:
        answers = "a number"
    if subject.label_column in (None, "label"):
        return answers
    reading = subject.readings[0]
    as_in_file = reading.label if reading else None
    return f'"{as_in_file or subject.label_column}" ({answers})'


def _describe_sample(subject: Subject) -> str:
    """The number of examples or groups, and their source if it has a name."""
    unit = subject.certificate.unit
    size = f"{subject.n:,} examples" if unit is None else f'{subject.n:,} groups ("{unit}")'
    if subject.dataset in (None, "arrays"):
        return size
    return f"{size} from {subject.dataset}"


def _describe_model_inputs(subject: Subject) -> str:
    """What a model that was trained here sees: named columns, features, or an array."""
    assert subject.encoder is not None
    names = [column.name for column in review.list_inputs(subject)]
    if names:
        count = "the column" if len(names) == 1 else f"{len(names):,} columns:"
        return f"{count} {_join_quoted_names(names, most=_COLUMNS_NAMED, conjunction='and')}"
    if subject.encoder.feature_map is not None:
        return "fixed features of its inputs"
    shape = subject.encoder.input_shape
    if len(shape) == 1:
        # A vector's length here is that after encoding, which the reader would not recognise.
        return "a row of numbers"
    return f"{' × '.join(map(str, shape))} values"


def _join_quoted_names(names: Sequence[str], *, most: int, conjunction: str) -> str:
    """Lists at least one name as in `"a", "b" and 3 more`."""
    items = [f'"{name}"' for name in names[:most]]
    if len(names) > most:
        items.append(f"{len(names) - most:,} more")
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def _list_aim_tiles(subject: Subject) -> list[Tile]:
    """A tile for a run's target and for each other aim, whether it was met or missed.

    An aim is a level for which a threshold was chosen, such as a coverage of 90%. A target is an
    aim about one class, such as its recall. A tile is one large number on the first screen.
    """
    certificate = subject.certificate
    aims: list[tuple[str, str | None, float]] = []
    target = subject.target
    if target is not None and target.label is not None:
        aims.append((target.metric, certificate.classes[target.label], target.level))
    aims += [(rule.metric, rule.class_name, rule.level) for rule in certificate.rules]
    # A target that was missed is among the rules too.
    return [_make_aim_tile(certificate, *aim) for aim in dict.fromkeys(aims)]


def _make_aim_tile(
    certificate: SubjectCertificate, metric: str, class_name: str | None, level: float
) -> Tile:
    """The certified figure for an aim beside its level, or "missed" if nothing is claimed of it.

    An aim is the `level` of a `metric` for which a threshold was chosen. `class_name` is None
    unless the metric is that of one class.
    """
    overall = {(each.metric, each.class_): each for each in certificate.claims if not each.subgroup}
    claim = overall.get((metric, class_name))
    aim = f"the aim was {format_percent(level)}"
    if claim is None:
        for_heading = Claim(
            metric=metric, class_=class_name, n=0, estimate=None, delta=0, classifier=""
        )
        return Tile(claims.write_claim_heading(for_heading), "missed", aim, is_guaranteed=False)
    if metric == "answered_error":
        answered = claims.format_claim_with_side(overall["answered", None])
        note = f"and it answers {answered} of the cases"
    elif Aim(metric, level).is_met_by(claim.bound):
        note = f"{aim}, and is met"
    else:
        note = f"{aim}, and is missed"
    side = "at least" if claim.upper is None else "at most"
    return Tile(
        f"{claims.write_claim_heading(claim)}: {side}", claims.format_claim_bound(claim), note
    )


def _make_baseline_tile(certificate: SubjectCertificate) -> Tile | None:
    """How always giving the best single answer does, if that is known for the certified loss."""
    baseline = certificate.baseline
    terms = get_terms(certificate)
    if baseline is None:
        return None
    if terms.loss is None:
        lead = f"Always answering {quote_name(baseline.label)} is wrong on"
        return Tile(lead, f"{baseline.error:.2%}", f"of these {terms.units}", is_guaranteed=False)
    if baseline.loss is None:
        return None
    lead = f"Always answering {baseline.label} loses"
    note = f"on average on these {terms.units}"
    return Tile(lead, terms.format_mean(baseline.error), note, is_guaranteed=False)


def _state_which_is_better(all_claims: Sequence[Claim]) -> list[str]:
    """The claims that compare two models, as sentences.

    Once one model is shown to be the better, that the other is not needs no saying.
    """
    comparisons = [claim for claim in all_claims if claim.versus]
    winners = set()
    for claim in comparisons:
        if claim.metric == "wins" and (claim.lower or 0) > 0.5:
            winners.add(claim.classifier)
    return [claim.statement() for claim in comparisons if claim.versus not in winners]
