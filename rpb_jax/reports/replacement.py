"""The report on a comparison of models: its verdict, and its bounds label by label."""

from collections.abc import Iterator

import numpy as np

from rpb_jax.certificates.base_certificate import Rows
from rpb_jax.certificates.comparison import Candidate, ComparisonCertificate, ComparisonPlan
from rpb_jax.certificates.replacement import Disagreements, trace_bound
from rpb_jax.certificates.verdicts import HEADINGS, format_margin
from rpb_jax.certificates.wording import Terms, percent, percent_down, percent_up, quoted, terms_of
from rpb_jax.reports import figures
from rpb_jax.reports.details import Section
from rpb_jax.reports.overview import Tile
from rpb_jax.store.comparisons import StoredComparison

_MOST_POINTS = 120
_MOST_TRACES = 6
_PROGRESS = (
    "The excess is the new model's true error, or loss, less the old one's. Each point is what the "
    "labels up to it guarantee, and all points hold together. A disagreement without a label "
    "counts against each bound, so labelling may stop anywhere."
)
_METHOD = (
    "The difference of two models' losses is 0 wherever they answer alike, whatever the label. The "
    "pool was put in a random order, which was fixed without any label. The mean difference is "
    "bounded by betting, over every first part of that order at once."
)


def make_tiles(certificate: ComparisonCertificate) -> list[Tile]:
    """The bound on the difference, the labels that it took, any own bound, and the confidence."""
    terms = terms_of(certificate)
    best = next(each for each in certificate.candidates if each.name == certificate.new)
    units = "points, against" if terms.loss is None else "against"
    note = f"{units} a margin of {format_margin(certificate.margin, terms)}"
    if best.verdict == "worse":
        first = Tile("Worse by at least", _format_lower(best.lower, terms), note)
    elif best.upper < 0:
        first = Tile("Better by at least", _format_lower(-best.upper, terms), note)
    else:
        first = Tile("Worse by at most", _format_upper(best.upper, terms), note)
    pool = f"of {best.disagreements:,} disagreements in {certificate.n:,} {terms.units}"
    tiles = [
        first,
        Tile("Labels", f"{best.labels:,}", pool, is_guaranteed=False),
        Tile(
            "Confidence", percent(certificate.confidence), "that the bounds on the difference hold"
        ),
    ]
    if best.own_bound is not None and certificate.joint_confidence is not None:
        figure = percent_up(best.own_bound) if terms.loss is None else terms.at_most(best.own_bound)
        note = f"at {percent(certificate.joint_confidence)} confidence, if nothing has drifted"
        tiles.append(Tile(f"Its own {terms.noun} is at most", figure, note))
    return tiles


def list_findings(stored: StoredComparison) -> Iterator[Section]:
    """The figure, and each candidate's bounds."""
    certificate = stored.certificate
    terms = terms_of(certificate)
    factor = 100 if terms.loss is None else terms.scale
    pairs = zip(certificate.candidates, stored.evidence, strict=True)
    shown = sorted(pairs, key=lambda pair: pair[0].upper)[:_MOST_TRACES]
    traces = [_trace(each.name, own, stored.record.plan, factor) for each, own in shown]
    quantity = "excess error, in points" if terms.loss is None else "excess loss"
    figure = figures.bounds_by_label(traces, certificate.margin * factor / terms.scale, quantity)
    yield Section("The bound, label by label", figure=figure, name="labels", caption=_PROGRESS)
    text = [*certificate.describe_evidence(), *certificate.state_own_bounds()]
    old = quoted(certificate.old)
    caption = f"The bounds are on each model's true {terms.quantity} less that of {old}"
    caption += ", in percentage points." if terms.loss is None else "."
    yield Section("What is guaranteed", text, table=_tabulate(certificate), caption=caption)


def list_details(stored: StoredComparison) -> Iterator[Section]:
    """The method, the shares of δ, the hashes and the settings."""
    certificate = stored.certificate
    shares = stored.record.plan.shares
    ledger = (
        f"Each candidate's upper bound may fail with probability {shares.upper.total:.3g}, and "
        f"its lower bound with {shares.lower.total:.3g}. The shares sum to at most "
        f"{certificate.delta + certificate.delta_mc:.4g}."
    )
    yield Section("Method", [_METHOD, ledger])
    settings = {**stored.record.read_options, "seed": stored.record.seed, **certificate.versions}
    hashes = [f"{name}: {value}" for name, value in certificate.fingerprints.items()]
    yield Section("Hashes (SHA-256)", hashes)
    yield Section("Settings", [", ".join(f"{name} = {value}" for name, value in settings.items())])


def _trace(
    name: str, evidence: Disagreements, plan: ComparisonPlan, factor: float
) -> figures.Trace:
    total = int(evidence.labelled.sum())
    counts = list(range(total + 1))
    if total > _MOST_POINTS:
        counts = [0, *np.unique(np.geomspace(1, total, _MOST_POINTS).round().astype(int)).tolist()]
    shares = plan.shares
    upper = trace_bound(evidence, plan.n, shares.upper.total, plan.bets, counts)
    saving = trace_bound(evidence.swap_models(), plan.n, shares.lower.total, plan.bets, counts)
    return figures.Trace(name, counts, [factor * x for x in upper], [-factor * x for x in saving])


def _tabulate(certificate: ComparisonCertificate) -> Rows:
    terms = terms_of(certificate)

    def row_of(candidate: Candidate) -> tuple[str, ...]:
        return (
            candidate.name,
            HEADINGS[candidate.verdict].lower(),
            _format_lower(candidate.lower, terms),
            _format_upper(candidate.upper, terms),
        )

    return [("model", "verdict", "at least", "at most"), *map(row_of, certificate.candidates)]


def _format_upper(bound: float, terms: Terms) -> str:
    return percent_up(bound).removesuffix("%") if terms.loss is None else terms.figure(bound)


def _format_lower(bound: float, terms: Terms) -> str:
    return percent_down(bound).removesuffix("%") if terms.loss is None else terms.at_least(bound)
