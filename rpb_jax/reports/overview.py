"""The report's first screen in words and numbers: the task, the headline and the confusions."""

import collections
from typing import NamedTuple

from rpb_jax.certificates import Certificate, Confusion, StreamCertificate
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.summary import remarks
from rpb_jax.certificates.wording import percent, percent_up, rounded_up
from rpb_jax.reports.subject import Subject

_CLASSES_NAMED, _COLUMNS_NAMED = 10, 8
_LARGEST_MATRIX, _CONFUSIONS_LISTED = 10, 10
_FORMAT_1 = (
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
    cases = "new examples" if certificate.unit is None else "new groups, one random row of each"
    errors = [c for c in certificate.claims if (c.metric, c.subgroup) == ("error", None)]
    if certificate.loss != "zero_one":
        note = f"({certificate.loss}) on {cases}"
        made = [Tile("Expected loss at most", rounded_up(certificate.tightest), note)]
    elif len(errors) > 1:
        made = [
            Tile(f'"{c.classifier}" is wrong on at most', percent_up(c.upper or 0), f"of {cases}")
            for c in errors
        ]
    else:
        made = [Tile("Wrong on at most", percent_up(certificate.tightest), f"of {cases}")]
    if certificate.loss == "zero_one" and (baseline := certificate.baseline):
        lead = f'Always answering "{baseline.label}" is wrong on'
        made.append(Tile(lead, f"{baseline.error:.2%}", "of these examples", is_guaranteed=False))
    note = "that all guarantees here hold"
    return [*made, Tile("Confidence", percent(certificate.confidence), note)]


def notes(subject: Subject) -> list[str]:
    """What a reader should know before acting on the headline."""
    comparisons = [claim for claim in subject.certificate.claims if claim.versus]
    # Once one model is shown to be better, that the other is not needs no saying.
    winners = {c.classifier for c in comparisons if c.metric == "wins" and (c.lower or 0) > 0.5}
    verdicts = [c.statement() for c in comparisons if c.versus not in winners]
    earlier = [_FORMAT_1] if subject.format_version == 1 else []
    return [*remarks(subject.certificate), *verdicts, *earlier]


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
    text += f" Counted on the {last.n_eval:,} examples that the guarantees were computed from"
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
