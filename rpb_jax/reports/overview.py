"""The report's first screen: the task, the headline, the claims as bars, and the confusions."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from rpb_jax.base import same_values
from rpb_jax.certificates import Claim, Confusion, StreamCertificate, claims
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.base_certificate import headline, missed_aims, remarks
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.confusion import UNKNOWN
from rpb_jax.certificates.wording import percent, quoted, terms_of
from rpb_jax.reports import review
from rpb_jax.reports.subject import Subject

_CLASSES_NAMED = 10
_COLUMNS_NAMED = 8
_DECISIVE_NAMED = 3
_LARGEST_MATRIX = 10
_CONFUSIONS_LISTED = 10
_SHUFFLED_BY_SEED_ALONE = (
    "This was made by an earlier release, which shuffled by the seed alone. If the file was "
    "sorted, or the data were generated from the same seed, start it again in a new directory."
)
_AXIS_ENDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# More bars than this are folded away, so that the first screen stays one.
_BARS_IN_VIEW = 8


class Tile(NamedTuple):
    """One large figure, with the words above and below it."""

    lead: str
    figure: str
    note: str
    is_guaranteed: bool = True


class Bar(NamedTuple):
    """A claim, drawn as long as its bound. The baseline has only an estimate.

    Bars are part of the page rather than an image, so that they fit a phone and show any script.
    """

    label: str
    verdict: str
    seen: str
    estimate: float | None
    bound: float = 0


class Block(NamedTuple):
    """The bars of one quantity. `more_is_better` holds for recall and precision."""

    title: str
    bars: list[Bar]
    more_is_better: bool = False
    # For a loss: what 1 on its axis is in its own units.
    scale: float | None = None


class Part(NamedTuple):
    """The blocks of all examples, or those within the subgroups of one column."""

    title: str
    blocks: list[Block]
    is_open: bool

    @property
    def end(self) -> float:
        """Where the axis of all rates of mistakes ends, so that their lengths can be compared."""
        bars = [bar for block in self.blocks if not block.more_is_better for bar in block.bars]
        largest = max((max(bar.bound, bar.estimate or 0) for bar in bars), default=1)
        return next((end for end in _AXIS_ENDS if largest <= end), 1.0)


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
    target = "numbers" if subject.encoder and subject.encoder.label_shape else "a number"
    if subject.classes:
        target = _listed(subject.classes, _CLASSES_NAMED, "or")
        if len(subject.classes) > _CLASSES_NAMED:
            target = f"one of {len(subject.classes):,} classes"
    if subject.label_column not in (None, "label"):
        reading = subject.readings[0]
        target = f'"{(reading and reading.label) or subject.label_column}" ({target})'
    unit = subject.certificate.unit
    data = f"{subject.n:,} examples" if unit is None else f'{subject.n:,} groups ("{unit}")'
    data += "" if subject.dataset in (None, "arrays") else f" from {subject.dataset}"
    if subject.encoder is not None:
        return f"The model predicts {target} from {_inputs(subject)}. It rests on {data}."
    models = tuple(dict.fromkeys(claim.classifier for claim in subject.certificate.claims))
    names = _listed(models, 2, "and")
    if isinstance(subject.certificate, Certificate) and subject.certificate.is_pass_fail:
        return f"Each case is a pass or a fail, and a fail is an error: {names}, on {data}."
    who, whose = "A model that was trained elsewhere predicts", "Its"
    if len(models) > 1:
        who, whose = "Two models that were trained elsewhere predict", "Their"
    return f"{who} {target}. {whose} answers, {names}, were checked on {data}."


def tiles(subject: Subject) -> list[Tile]:
    """Any target and aims, the certified error, the baseline and the confidence."""
    certificate = subject.certificate
    terms, first = terms_of(certificate), headline(certificate)
    overall = [
        c for c in certificate.claims[1:] if c.metric in ("error", "loss") and not c.subgroup
    ]
    made = [Tile(*claims.in_short(claim, named=bool(overall))) for claim in (first, *overall)]
    if terms.loss is None and (baseline := certificate.baseline):
        lead, note = (
            f"Always answering {quoted(baseline.label)} is wrong on",
            f"of these {terms.units}",
        )
        made.append(Tile(lead, f"{baseline.error:.2%}", note, is_guaranteed=False))
    elif (baseline := certificate.baseline) and baseline.loss is not None:
        lead, note = (
            f"Always answering {baseline.label} loses",
            f"on average on these {terms.units}",
        )
        made.append(Tile(lead, terms.seen(baseline.error), note, is_guaranteed=False))
    note = "that all guarantees here hold"
    return [*_aims(subject), *made, Tile("Confidence", percent(certificate.confidence), note)]


def _aims(subject: Subject) -> Iterator[Tile]:
    """What the user asked for, and whether it is certified."""
    certificate = subject.certificate
    asked = [(rule.metric, rule.class_name, rule.level) for rule in certificate.rules]
    if (target := subject.target) and target.label is not None:
        asked.insert(0, (target.metric, certificate.classes[target.label], target.level))
    overall = {(c.metric, c.class_): c for c in certificate.claims if not c.subgroup}
    for metric, name, level in dict.fromkeys(asked):
        aim = f"the aim was {percent(level)}"
        if (claim := overall.get((metric, name))) is None:
            unclaimed = Claim(
                metric=metric, class_=name, n=0, estimate=None, delta=0, classifier=""
            )
            yield Tile(claims.heading(unclaimed), "missed", aim, is_guaranteed=False)
            continue
        is_met = Aim(metric, level).is_met_by(claim.bound)
        note = aim + (", and is met" if is_met else ", and is missed")
        if metric == "answered_error":
            note = f"and it answers {claims.verdict(overall['answered', None])} of the cases"
        side = "at least" if claim.upper is None else "at most"
        yield Tile(f"{claims.heading(claim)}: {side}", claims.figure(claim), note)


def overall_claims(certificate: Certificate | StreamCertificate) -> list[Part]:
    """The claims about all examples: those on the first screen, and any that are folded away."""
    blocks = _blocks(certificate)
    shown = _BARS_IN_VIEW // len(blocks[0].bars)
    if terms_of(certificate).loss is None and (baseline := certificate.baseline):
        label = f'always answering "{baseline.label}"'
        blocks[0].bars.append(Bar(label, "", f"seen: {baseline.error:.2%}", baseline.error))
    elif (baseline := certificate.baseline) and baseline.loss is not None:
        seen = f"seen: {terms_of(certificate).seen(baseline.error)}"
        blocks[0].bars.append(Bar(f"always answering {baseline.label}", "", seen, baseline.error))
    rest = blocks[shown:]
    folded = [Part(f"More claims: {_count(rest):,}", rest, False)] if rest else []
    return [Part("", blocks[:shown], True), *folded]


def subgroup_claims(certificate: Certificate | StreamCertificate) -> list[Part]:
    """The claims within the subgroups, column by column."""
    parts = []
    for column in dict.fromkeys(key for c in certificate.claims for key in c.subgroup or ()):
        count = _count(blocks := _blocks(certificate, column))
        parts.append(Part(f'By "{column}": {count:,} claims', blocks, count <= 3 * _BARS_IN_VIEW))
    return parts


def weighing(certificate: Certificate | StreamCertificate) -> str:
    """With groups, a sentence on what the bars count, with a space before it."""
    terms = terms_of(certificate)
    population = terms.population_under(certificate.assumptions)
    return "" if terms.unit is None else f" All figures are about {population}."


def notes(subject: Subject) -> list[str]:
    """What a reader should know before acting on the headline."""
    comparisons = [claim for claim in subject.certificate.claims if claim.versus]
    # Once one model is shown to be better, that the other is not needs no saying.
    winners = {c.classifier for c in comparisons if c.metric == "wins" and (c.lower or 0) > 0.5}
    verdicts = [c.statement() for c in comparisons if c.versus not in winners]
    lines = [*missed_aims(subject.certificate), *remarks(subject.certificate), *verdicts]
    narrowed = same_values.narrowing(subject.certificate.assumptions)
    if narrowed:
        lines.append(f"The guarantees are about new rows {narrowed}.")
    lines += [
        f"The input {quoted(each.name)} nearly decides the label alone. Check that it will be "
        "known before the label is."
        for each in review.decisive_inputs(subject)[:_DECISIVE_NAMED]
    ]
    if subject.by_seed_alone:
        lines.append(_SHUFFLED_BY_SEED_ALONE)
    count = sum(len(reading.warnings) for reading in subject.readings if reading)
    if count:
        noun = "warning" if count == 1 else "warnings"
        lines.append(f'Reading the data gave {count} {noun}: see "What was read".')
    return lines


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
    if subject.certificate.kind == "predictions":
        return text
    certificate, last = subject.certificate, subject.certificate.stages[-1]
    units = terms_of(certificate).units
    if isinstance(certificate, Certificate) and certificate.serves_untouched:
        return (
            f"{text} Counted for the untouched model, on its {certificate.claims[0].n:,} {units}."
        )
    text += f" Counted on the {last.n_eval:,} {units} that the guarantees were computed from"
    text += f", and averaged over {last.draws} draws of the weights." if last.draws > 1 else "."
    if last.kl is not None:
        text += " Training saw them too, which the guarantees allow for."
    return text


def _inputs(subject: Subject) -> str:
    assert subject.encoder is not None
    shape = subject.encoder.input_shape
    columns = tuple(each.name for kind in review.inputs(subject).values() for each in kind)
    if columns:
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


def _count(blocks: list[Block]) -> int:
    return sum(len(block.bars) for block in blocks)


def _blocks(certificate: Certificate | StreamCertificate, column: str = "") -> list[Block]:
    """One block for each metric and class, with a bar for each classifier and value of `column`."""
    several = len({claim.classifier for claim in certificate.claims}) > 1
    blocks: dict[str, dict[str, list[Bar]]] = {}
    about: dict[str, Claim] = {}
    for claim in (headline(certificate), *certificate.claims[1:]):
        ((own_column, value),) = (claim.subgroup or {"": ""}).items()
        if claim.versus is None and own_column == column:
            label = ", ".join(
                filter(None, [column and f"{column} = {value}", claim.classifier * several])
            )
            about[title := claims.heading(claim)] = claim
            blocks.setdefault(title, {}).setdefault(value, []).append(_bar(label, claim))
    return [
        Block(
            title,
            [bar for some in by_value.values() for bar in some],
            more_is_better=about[title].upper is None,
            scale=None if about[title].loss is None else terms_of(about[title]).scale,
        )
        for title, by_value in blocks.items()
    ]


def _bar(label: str, claim: Claim) -> Bar:
    terms = terms_of(claim)
    bound = ((claim.lower or 0.0) if claim.upper is None else claim.upper) / terms.scale
    if claim.estimate is None:
        if bound in (0, 1):
            return Bar(label, "nothing is guaranteed", "no example bears on it", None)
        return Bar(label, claims.verdict(claim), "", None, bound)  # A stream of format 1.
    estimate = claim.estimate / terms.scale
    seen = f"{estimate:.2%} of" if claim.loss is None else f"{terms.seen(estimate)} on"
    count = f"{claim.n:,}" + " groups" * (claim.unit is not None)
    return Bar(label, claims.verdict(claim), f"seen: {seen} {count}", estimate, bound)
