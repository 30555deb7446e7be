"""The report's first screen in words and numbers: the task, the headline and the confusions."""

import collections
from typing import NamedTuple

from rpb_jax.certificates import Certificate, Confusion, StreamCertificate, claims
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.stated import headline, remarks
from rpb_jax.certificates.wording import percent, quoted, terms_of
from rpb_jax.reports.subject import Subject

_CLASSES_NAMED, _COLUMNS_NAMED = 10, 8
_LARGEST_MATRIX, _CONFUSIONS_LISTED = 10, 10
_SHUFFLED_BY_SEED_ALONE = (
    "This was made by an earlier release, which shuffled by the seed alone. If the file was "
    "sorted, or the data were generated from the same seed, start it again in a new directory."
)


class Tile(NamedTuple):
    """One large figure, with the words above and below it."""

    lead: str
    figure: str
    note: str
    is_guaranteed: bool = True


class Cell(NamedTuple):
    """A count of a confusion matrix, its share of its row, and whether those answers are right."""

    text: str
    share: float
    is_right: bool


class Matrix(NamedTuple):
    """A classifier's confusions: a whole matrix, or for many classes the commonest mistakes."""

    classifier: str
    answers: list[str]
    rows: list[tuple[str, list[Cell]]]
    mistakes: list[tuple[str, ...]]


def task(subject: Subject) -> str:
    """What is predicted from what, and how much data that rests on."""
    target = "a number"
    if subject.classes:
        target = _listed(subject.classes, _CLASSES_NAMED, "or")
        if len(subject.classes) > _CLASSES_NAMED:
            target = f"one of {len(subject.classes):,} classes"
    if subject.label_column not in (None, "label"):
        target = f'"{subject.label_column}" ({target})'
    unit = subject.certificate.unit
    data = f"{subject.n:,} examples" if unit is None else f'{subject.n:,} groups ("{unit}")'
    data += "" if subject.dataset in (None, "arrays") else f" from {subject.dataset}"
    if subject.encoder is not None:
        return f"The model predicts {target} from {_inputs(subject)}. It rests on {data}."
    names = _listed(tuple(subject.confusions), 2, "and")
    who, whose = "A model that was trained elsewhere predicts", "Its"
    if len(subject.confusions) > 1:
        who, whose = "Two models that were trained elsewhere predict", "Their"
    return f"{who} {target}. {whose} answers, {names}, were checked on {data}."


def tiles(certificate: Certificate | StreamCertificate) -> list[Tile]:
    """The certified error, the baseline and the confidence."""
    terms, first = terms_of(certificate), headline(certificate)
    overall = [c for c in certificate.claims[1:] if (c.metric, c.subgroup) == ("error", None)]
    made, cases = [], "new examples" if terms.unit is None else "new groups, one random row of each"
    for claim in (first, *overall):
        lead = "Wrong on" if claim.loss is None else "Expected loss"
        lead = f"{quoted(claim.classifier)} is {lead.lower()}" if overall else lead
        note = f"of {cases}" if claim.loss is None else f"({claim.loss}) on {cases}"
        made.append(Tile(f"{lead} at most", claims.figure(claim), note))
    if terms.loss is None and (baseline := certificate.baseline):
        lead, note = (
            f"Always answering {quoted(baseline.label)} is wrong on",
            f"of these {terms.units}",
        )
        made.append(Tile(lead, f"{baseline.error:.2%}", note, is_guaranteed=False))
    note = "that all guarantees here hold"
    return [*made, Tile("Confidence", percent(certificate.confidence), note)]


def weighing(certificate: Certificate | StreamCertificate) -> str:
    """With groups, a sentence on what the bars count, with a space before it."""
    terms = terms_of(certificate)
    return "" if terms.unit is None else f" All figures are about {terms.population}."


def notes(subject: Subject) -> list[str]:
    """What a reader should know before acting on the headline."""
    comparisons = [claim for claim in subject.certificate.claims if claim.versus]
    # Once one model is shown to be better, that the other is not needs no saying.
    winners = {c.classifier for c in comparisons if c.metric == "wins" and (c.lower or 0) > 0.5}
    verdicts = [c.statement() for c in comparisons if c.versus not in winners]
    earlier = [] if subject.format.hashes_keys else [_SHUFFLED_BY_SEED_ALONE]
    doubts = sum(len(reading.warnings) for reading in subject.readings if reading)
    warned = f'Reading the data gave {doubts} warning{"s" * (doubts > 1)}: see "What was read".'
    return [*remarks(subject.certificate), *verdicts, *earlier, *[warned] * (doubts > 0)]


def readings(subject: Subject) -> list[tuple[str, list[str], tuple[str, ...]]]:
    """A heading, lines and warnings; of a stream, for its first, last and doubtful batches."""
    last, shown = len(subject.readings), []
    for number, reading in enumerate(subject.readings, 1):
        if reading is not None and (number in (1, last) or reading.warnings):
            first, *lines = map(str.strip, str(reading).splitlines())
            shown.append((f"Batch {number}. " * (last > 1) + first, lines, reading.warnings))
    return shown


def matrices(subject: Subject) -> list[Matrix]:
    """The confusions of each classifier, as counts of examples."""
    stages = subject.certificate.stages
    draws = stages[-1].draws if stages else 1
    return [
        _matrix(name, table, subject.classes, draws) for name, table in subject.confusions.items()
    ]


def matrix_caption(subject: Subject) -> str:
    """Which examples the confusions were counted on."""
    text = "What was seen, not what is guaranteed."
    if not subject.certificate.stages:
        return text
    last = subject.certificate.stages[-1]
    units = terms_of(subject.certificate).units
    text += f" Counted on the {last.n_eval:,} {units} that the guarantees were computed from"
    text += f", and averaged over {last.draws} draws of the weights." if last.draws > 1 else "."
    if last.kl is not None:
        text += " Training saw them too, which the guarantees allow for."
    return text


def _inputs(subject: Subject) -> str:
    assert subject.encoder is not None
    columns, shape = subject.encoder.columns, subject.encoder.input_shape
    if columns is not None:
        counted = "the column" if len(columns) == 1 else f"{len(columns):,} columns:"
        return f"{counted} {_listed(columns, _COLUMNS_NAMED, 'and')}"
    if subject.encoder.feature_map is not None:
        return "fixed features of its inputs"
    # A vector's length here is that after encoding, which the reader would not recognise.
    return "a row of numbers" if len(shape) == 1 else f"{' × '.join(map(str, shape))} values"


def _listed(names: tuple[str, ...], most: int, conjunction: str) -> str:
    quoted = [f'"{name}"' for name in names[:most]]
    *first, last = quoted + [f"{len(names) - most:,} more"] * (len(names) > most)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _matrix(classifier: str, table: Confusion, classes: tuple[str, ...], draws: int) -> Matrix:
    counts = collections.Counter({(label, answer): n for label, answer, n in table.cells})
    totals: collections.Counter[int] = collections.Counter()
    for label, _, n in table.cells:
        totals[label] += n
    label_names = dict(enumerate(classes)) | {UNKNOWN: "(no declared class)"}
    answer_names = dict(enumerate(classes)) | {len(classes): "(no class)", UNKNOWN: "(no answer)"}

    def cell(label: int, answer: int) -> Cell:
        n = counts[label, answer]
        text = f"{n / draws:,.1f}" if draws > 1 and 0 < n < 10 * draws else f"{n / draws:,.0f}"
        return Cell(text, n / max(1, totals[label]), label == answer != UNKNOWN)

    if len(classes) > _LARGEST_MATRIX:
        wrong = [pair for pair, _ in counts.most_common() if not cell(*pair).is_right]
        mistakes = [
            (label_names[label], answer_names[answer], cell(label, answer).text)
            for label, answer in wrong[:_CONFUSIONS_LISTED]
        ]
        return Matrix(classifier, [], [], [("true class", "answer", "examples"), *mistakes])
    given = {answer for _, answer in counts}
    answers = [a for a in answer_names if a in given or a in range(len(classes))]
    labels = [label for label in label_names if totals[label] or label != UNKNOWN]
    rows = [(label_names[label], [cell(label, a) for a in answers]) for label in labels]
    return Matrix(classifier, [answer_names[a] for a in answers], rows, [])
