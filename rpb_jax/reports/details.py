"""The report's second half, for specialists: only the sections that apply to a certificate."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from rpb_jax.certificates import StreamCertificate
from rpb_jax.certificates.base_certificate import Rows, stage_table, units_note
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.ledger import EVENTS, Use
from rpb_jax.certificates.wording import percent, terms_of
from rpb_jax.reports import figures
from rpb_jax.reports.subject import Subject
from rpb_jax.reports.sweep import FIGURES, Spread, Sweep

# What a reader who has not seen the manual needs to know of each figure and table.
# The columns of a table of stages. Only those that a table has are explained under it.
_COLUMNS = {
    "n_train": "the examples that stage t trains on",
    "n_eval": "those that it is evaluated on, which its prior never saw",
    "error": "its error on them",
    "loss": "its mean loss on them",
    "excess": "that less γ times the loss of its reference",
    "KL": "how far training moved it from its prior",
    "KL/n": "how far training moved it from its prior, for each of those examples",
    "E_t": "the bound on the true excess",
    "B_t": "the bound by the paper's recursion",
    "held_out": "the bound from the batches after its own",
    "tightest": "the lowest bound that the evidence gives",
    "test": "what it showed on the test set, which is no guarantee",
}

USES: dict[Use, str] = {
    "not_reference_only": "how often it is not the reference alone that errs",
    "posterior_errs": "how often the posterior errs",
    "posterior_only": "how often the posterior errs and the reference does not",
    "bernstein_excess": "the excess loss, by the unexpected Bernstein inequality",
    "betting_loss": "the loss, by betting",
    "betting_excess": "the excess loss, by betting",
    "reference_test_set": "the reference's loss, from examples that it never saw",
    "holdout": "one fixed classifier's loss, from examples that it never saw",
    "claim": "one of the other guarantees above",
}

_STAGES = "A stage without a bound of its own has the trivial one, 1, which is not drawn."
_PARTS = (
    "Each bar starts from what was measured, and adds what it costs that the sample is finite "
    "(confidence) and any other cost that is not zero, such as that of moving away from the prior. "
    "The parts interact, so each is the rise in the bound on top of those before it."
)
_TRAINING = "What the learner reported while it trained. No bound reads it."
_DATA_USE = (
    "A stage may be evaluated on its own chunk, since the bound pays for that, but never on what "
    "its prior has learnt from."
)
_LEDGER = (
    "The guarantees rest on the inequalities below, each of which may fail with the probability "
    "that is its share."
)
_BY_VALUES = (
    "The mean loss is bounded by betting on its values, which are rounded up to a fine grid."
)
_UNTOUCHED = (
    "The model's weights were also tested as they were given, as stage 0, with shares of their own "
    "that were fixed beforehand. Whichever of the two has the lower bound is certified."
)
_CERTIFIED_POINT = (
    "Only the diamond is certified: its error is no higher, and the share that it answers no "
    "lower. Moving the threshold voids that."
)
_BY_THRESHOLDS = (
    "The thresholds were chosen on the same examples. That of a set or an interval is an order "
    "statistic. Any other comes from a list that a fifth of the examples, 5,000 at most, fixed: "
    "the others tested its thresholds in order, up to the first that failed."
)
_COMPARISON = (
    "Each certificate holds on its own. To pick the best of r on the same data, each must be "
    "allowed to fail only 1/r as often, and all must be fixed before any is evaluated."
)


class Section(NamedTuple):
    """A heading with any of: paragraphs, a figure and its file's name, a table, and a caption."""

    title: str
    text: Sequence[str] = ()
    figure: Figure | None = None
    name: str = ""
    table: Rows | None = None
    caption: str = ""


def sections(subject: Subject) -> Iterator[Section]:
    """How the guarantees were computed, stage by stage and share by share."""
    certificate = subject.certificate
    yield Section("Method", _method(certificate) + [_BY_THRESHOLDS] * bool(certificate.rules))
    if any(stage.kl is not None for stage in certificate.stages):
        yield from _stages(certificate)
    if training := figures.training_curves(subject.curves):
        yield Section("Training", figure=training, name="training", caption=_TRAINING)
    if len(certificate.stages) > 1:
        use = figures.data_use(certificate, revisits=bool(subject.settings.get("revisit")))
        title = "Which data trained and which evaluated each stage"
        yield Section(title, figure=use, name="data", caption=_DATA_USE)
    yield _ledger(certificate)
    settings = {**subject.settings, **certificate.versions}
    yield Section("Settings", [", ".join(f"{name} = {value}" for name, value in settings.items())])


def abstaining(certificate: Certificate | StreamCertificate) -> Iterator[Section]:
    """For the first screen: the error against the share that is answered, if that was an aim."""
    for rule in (rule for rule in certificate.rules if rule.curve):
        caption = "The line is what was seen at other thresholds, and is no guarantee. "
        caption += _CERTIFIED_POINT if rule.is_met else "No point on it is certified."
        figure = figures.abstaining(rule, certificate.claims)
        yield Section("What abstaining buys", figure=figure, name="answers", caption=caption)


def sweep(found: Sweep) -> Section:
    """A sweep's means over seeds, and what is to be said of its runs."""
    title = f"The sweep in {found.workdir}"
    return Section(
        title, (), figures.sweep(found), "sweep", found.table(), " ".join(found.remarks())
    )


def comparison(subjects: Sequence[Subject], are_seeds: bool) -> Section:
    """Several certificates side by side, with their mean if they differ in the seed alone."""
    header = ("", "directory", "certified", "B_T", "test", "confidence", "method", "loss", "groups")
    rows: Rows = [
        (
            "ALARM" if c.alarms else "",
            subject.short_name,
            terms.at_most(c.tightest),
            "-" if c.bound == c.tightest else terms.at_most(c.bound),
            "-" if c.test_error is None else terms.seen(c.test_error),
            percent(c.confidence),
            c.method,
            c.loss,
            c.unit or "",
        )
        for subject in subjects
        for c, terms in [(subject.certificate, terms_of(subject.certificate))]
    ]
    is_error = all(subject.certificate.loss == "zero_one" for subject in subjects)
    table = _without_empty_columns([header, *rows], also=["loss"] * is_error)
    figure = figures.comparison(subjects)
    text, caption = [], _COMPARISON
    if are_seeds:
        certificates = [subject.certificate for subject in subjects]
        bound, tightest = (Spread.of([getattr(c, n) for c in certificates]) for n in FIGURES[:2])
        text = [
            f"Over these {len(subjects)} seeds, B_T is {bound} and the certified bound {tightest} "
            "(mean ± standard deviation)."
        ]
        text += units_note(certificates[0], "These means")
        if all(getattr(each, "best_of", 1) >= len(subjects) for each in certificates):
            caption = "These certificates hold together, so the best of them may be used."
    return Section("Comparison", text, figure, "comparison", table, caption)


def _method(certificate: Certificate | StreamCertificate) -> list[str]:
    if isinstance(certificate, StreamCertificate):
        return [
            f"A stream of {len(certificate.history):,} batches. Each stage trains on one batch, "
            "starting from the stage before, and is scored on that batch and the later ones. The "
            "bounds of all stages and dates hold together."
        ]
    tails = "Each rate is bounded by the exact binomial tail (Clopper–Pearson)."
    if any(share.claim == "betting_loss" for share in certificate.ledger):
        tails = _BY_VALUES + " Any rate of mistakes is bounded by the exact binomial tail."
    if certificate.kind == "predictions":
        compared = any(claim.metric == "wins" for claim in certificate.claims)
        return [tails] + [
            "Which model is better is the exact sign test on the examples where just one errs. "
            "The difference of their errors is bounded by betting."
        ] * compared
    last, untouched = certificate.stages[-1], [_UNTOUCHED] * (certificate.untouched is not None)
    if last.kl is None:
        fitted = f"One network was trained on {last.n_train:,} {terms_of(certificate).units}"
        return [f"{fitted}, and tested on {last.n_eval:,} others. {tails}", *untouched]
    text = [
        f"A PAC-Bayes bound (method: {certificate.method}). Training moves a distribution over "
        "the weights from a prior to a posterior, and the bound pays for how far it moved."
    ]
    if last.log_ratio is not None:
        text.append(
            "One network was drawn from the last posterior, once. In place of the KL it pays its "
            f"own log-ratio of posterior to prior density, {last.log_ratio:.2f}."
        )
    if last.values is not None:
        text.append(_BY_VALUES)
    if certificate.mean_network is not None:
        text.append(certificate.mean_network.statement())
    return text + untouched


def _stages(certificate: Certificate | StreamCertificate) -> Iterator[Section]:
    stages = certificate.stages
    bounded = sum(stage.tightest < 1 for stage in stages)
    unused = ["B_t"] * all(stage.bound == stage.tightest for stage in stages)
    if isinstance(certificate, Certificate):
        # At γ = 0 the excess is the error itself.
        if all(stage.reference == "none" or not stage.gamma for stage in certificate.stages):
            unused += ["excess", "E_t"]
    elif not any(stage.n_held_out for stage in certificate.stages):
        unused.append("held_out")
    table = _without_empty_columns(stage_table(certificate), also=unused)
    terms = [f"{name}: {_COLUMNS[name]}." for name in table[0] if name in _COLUMNS]
    terms += units_note(certificate)
    caption = " ".join(terms + [_STAGES] * (1 < bounded < len(stages)))
    figure = figures.by_stage(certificate) if bounded > 1 else None
    yield Section("Bounds by stage", (), figure, "stages", table, caption)
    if isinstance(certificate, StreamCertificate):
        if len(certificate.history) > 1:
            history = figures.history(certificate)
            yield Section("The certificate after each batch", figure=history, name="history")
    elif parts := figures.parts(certificate):
        title = "What the bounds are made of"
        yield Section(title, figure=parts, name="parts", caption=_PARTS)


def _ledger(certificate: Certificate | StreamCertificate) -> Section:
    both = (
        f"The shares sum to at most δ = {certificate.delta:.4g} for the sampling of examples and "
        f"δ′ = {certificate.delta_mc:.4g} for the sampling of classifiers."
    )
    joined = f"The shares sum to at most {certificate.delta + certificate.delta_mc:.4g}."
    if isinstance(certificate, StreamCertificate):
        weights = map(certificate.budget.weight, range(1, len(certificate.stages) + 1))
        shares = [
            (t, "all, at all dates", certificate.delta * w, certificate.delta_mc * w)
            for t, w in enumerate(weights, 1)
        ]
        is_sampled, caption = certificate.budget.inequality == "split_kl", ""
    else:
        shares = [(s.stage, s.claim, s.delta, s.delta_mc) for s in certificate.ledger]
        uses = dict.fromkeys(share.claim for share in certificate.ledger)
        is_sampled = bool(uses.keys() & {*EVENTS, "bernstein_excess"})
        caption = " ".join(f"{use} bounds {USES[use]}." for use in uses)
    # Elsewhere no step samples classifiers, and δ′ joins δ.
    is_sampled &= certificate.classifier == "randomized"
    rows: Rows = [("stage", "inequality", *(["δ", "δ′"] if is_sampled else ["share"]))]
    for (t, use, delta, delta_mc), count in collections.Counter(shares).items():
        amounts = (delta, delta_mc) if is_sampled else (delta + delta_mc,)
        name = use if count == 1 else f"{use}, each of {count:,}"
        rows.append((str(t), name, *(f"{amount:.3g}" for amount in amounts)))
    has_one_stage = len(certificate.stages) < 2 and len({t for t, *_ in shares}) < 2
    table = _without_empty_columns(rows, also=["stage"] * has_one_stage)
    text = f"{_LEDGER} {both if is_sampled else joined}"
    return Section("Ledger", [text], table=table, caption=caption)


def _without_empty_columns(rows: Rows, also: Sequence[str]) -> Rows:
    columns = [
        column
        for column in zip(*rows, strict=True)
        if column[0] not in also and set(column[1:]) - {"", "-"}
    ]
    return list(zip(*columns, strict=True))
