"""A classifier's answers by true class: a confusion matrix, or its most frequent mistakes."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from rpb_jax.certificates import Confusion
from rpb_jax.certificates.base_certificate import Rows
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.wording import get_terms
from rpb_jax.reports.subject import Subject

_MOST_CLASSES_IN_A_MATRIX = 10
_MISTAKES_LISTED = 10


class MatrixCell(NamedTuple):
    """A count as text, its share of its row, and whether those answers are right."""

    text: str
    share: float
    is_right: bool


class MatrixRow(NamedTuple):
    """The examples of one true class, with a cell for each answer."""

    true_class: str
    cells: list[MatrixCell]


class ConfusionView(NamedTuple):
    """What is shown of one classifier's confusions: a matrix, or for many classes a list.

    Attributes:
      classifier: Its name; empty for a run.
      answers: The matrix's columns.
      rows: The matrix's rows; none if there are too many classes.
      mistakes: In their place, a table of the most frequent mistakes.
    """

    classifier: str
    answers: Sequence[str] = ()
    rows: Sequence[MatrixRow] = ()
    mistakes: Rows | None = None


def list_confusion_views(subject: Subject) -> list[ConfusionView]:
    """The confusion table of each classifier in the report's subject, as counts of examples."""
    stages = subject.certificate.stages
    draws = stages[-1].draws if stages else 1
    return [
        _make_confusion_view(classifier, table, subject.classes, draws)
        for classifier, table in subject.confusions.items()
    ]


def explain_confusions(subject: Subject) -> str:
    """The caption that says which examples the confusions were counted on."""
    caption = "What was seen, not what is guaranteed."
    certificate = subject.certificate
    if certificate.kind == "predictions":
        return caption
    units = get_terms(certificate).units
    if isinstance(certificate, Certificate) and certificate.serves_untouched:
        n = certificate.claims[0].n
        return f"{caption} Counted for the untouched model, on its {n:,} {units}."
    last = certificate.stages[-1]
    caption += f" Counted on the {last.n_eval:,} {units} that the guarantees were computed from"
    if last.draws > 1:
        caption += f", and averaged over {last.draws} draws of the weights"
    caption += "."
    if last.kl is not None:
        caption += " Training saw them too, which the guarantees allow for."
    return caption


def _make_confusion_view(
    classifier: str, table: Confusion, classes: Sequence[str], draws: int
) -> ConfusionView:
    """Turns a table that holds `draws` outcomes for each example into counts of examples."""
    counts = collections.Counter({(label, answer): n for label, answer, n in table.cells})
    label_names = dict(enumerate(classes)) | {UNKNOWN: "(no declared class)"}
    answer_names = dict(enumerate(classes)) | {len(classes): "(no class)", UNKNOWN: "(no answer)"}

    if len(classes) > _MOST_CLASSES_IN_A_MATRIX:
        mistakes = [pair for pair, _ in counts.most_common() if not _is_right_answer(*pair)]
        listed: Rows = [("true class", "answer", "examples")]
        for label, answer in mistakes[:_MISTAKES_LISTED]:
            examples = _format_example_count(counts[label, answer], draws)
            listed.append((label_names[label], answer_names[answer], examples))
        return ConfusionView(classifier, mistakes=listed)

    # What is no class gets a row or a column only if it occurs.
    given = {answer for _, answer in counts}
    answers = [each for each in answer_names if each in given or each in range(len(classes))]
    rows = []
    for label, name in label_names.items():
        total = sum(counts[label, answer] for answer in answers)
        if label == UNKNOWN and total == 0:
            continue
        cells = []
        for answer in answers:
            n = counts[label, answer]
            text = _format_example_count(n, draws)
            cells.append(MatrixCell(text, n / max(1, total), _is_right_answer(label, answer)))
        rows.append(MatrixRow(name, cells))
    return ConfusionView(classifier, [answer_names[answer] for answer in answers], rows)


def _is_right_answer(label: int, answer: int) -> bool:
    return label == answer and label != UNKNOWN


def _format_example_count(outcomes: int, draws: int) -> str:
    """The mean count over the draws. A small mean gets a decimal, or it might show as 0."""
    examples = outcomes / draws
    if draws > 1 and 0 < examples < 10:
        return f"{examples:,.1f}"
    return f"{examples:,.0f}"
