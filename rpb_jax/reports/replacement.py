"""The report on a comparison of models: its verdict, and its bounds label by label."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from rpb_jax.certificates.base_certificate import Rows
from rpb_jax.certificates.comparison import ComparisonCertificate, ComparisonPlan
from rpb_jax.certificates.replacement import Disagreements, trace_bound
from rpb_jax.certificates.verdicts import VERDICT_HEADINGS, format_margin
from rpb_jax.certificates.wording import (
    Terms,
    format_percent,
    format_percent_down,
    format_percent_up,
    get_terms,
    quote_name,
)
from rpb_jax.reports.pieces import Section, Tile, make_settings_section
from rpb_jax.reports.replacement_figure import BoundTrace, draw_bounds_by_label
from rpb_jax.store.comparisons import StoredComparison

_MOST_POINTS = 120
_MOST_TRACES = 6
_ON_PROGRESS = (
    "The excess is the new model's true error, or loss, less the old one's. Each point is what the "
    "labels up to it guarantee, and all points hold together. A disagreement without a label "
    "counts against each bound, so labelling may stop anywhere."
)
_ON_METHOD = (
    "The difference of two models' losses is 0 wherever they answer alike, whatever the label. The "
    "pool was put in a random order, which was fixed without any label. The mean difference is "
    "bounded by betting, over every first part of that order at once."
)


def make_tiles(certificate: ComparisonCertificate) -> list[Tile]:
    """The large figures: the difference, the labels that it took, the confidence, any own bound."""
    terms = get_terms(certificate)
    best = next(each for each in certificate.candidates if each.name == certificate.new)
    units = "points, against" if terms.loss is None else "against"
    note = f"{units} a margin of {format_margin(certificate.margin, terms)}"
    if best.verdict == "worse":
        first = Tile("Worse by at least", _format_lower_difference(best.lower, terms), note)
    elif best.upper < 0:
        first = Tile("Better by at least", _format_lower_difference(-best.upper, terms), note)
    else:
        first = Tile("Worse by at most", _format_upper_difference(best.upper, terms), note)
    pool = f"of {best.disagreements:,} disagreements in {certificate.n:,} {terms.units}"
    tiles = [
        first,
        Tile("Labels", f"{best.labels:,}", pool, is_guaranteed=False),
        Tile(
            "Confidence",
            format_percent(certificate.confidence),
            "that the bounds on the difference hold",
        ),
    ]
    if best.own_bound is not None and certificate.joint_confidence is not None:
        figure = (
            format_percent_up(best.own_bound)
            if terms.loss is None
            else terms.format_bound(best.own_bound)
        )
        note = (
            f"at {format_percent(certificate.joint_confidence)} confidence, if nothing has drifted"
        )
        tiles.append(Tile(f"Its own {terms.noun} is at most", figure, note))
    return tiles


def list_findings(stored: StoredComparison) -> Iterator[Section]:
    """The sections on the first screen: the figure, and each candidate's bounds."""
    certificate = stored.certificate
    terms = get_terms(certificate)
    figure = _draw_progress(stored)
    yield Section(
        "The bound, label by label", figure=figure, file_stem="labels", caption=_ON_PROGRESS
    )
    text = [*certificate.describe_evidence(), *certificate.state_own_bounds()]
    old = quote_name(certificate.old)
    caption = f"The bounds are on each model's true {terms.quantity} less that of {old}"
    caption += ", in percentage points." if terms.loss is None else "."
    table = _tabulate_candidates(certificate)
    yield Section("What is guaranteed", text, table=table, caption=caption)


def list_details(stored: StoredComparison) -> Iterator[Section]:
    """The sections for specialists: the method, the shares of δ, the hashes and the settings."""
    certificate = stored.certificate
    shares = stored.record.plan.shares
    ledger = (
        f"Each candidate's upper bound may fail with probability {shares.upper.total:.3g}, and "
        f"its lower bound with {shares.lower.total:.3g}. The shares sum to at most "
        f"{certificate.delta + certificate.delta_mc:.4g}."
    )
    yield Section("Method", [_ON_METHOD, ledger])
    settings = {**stored.record.read_options, "seed": stored.record.seed, **certificate.versions}
    hashes = [f"{name}: {value}" for name, value in certificate.fingerprints.items()]
    yield Section("Hashes (SHA-256)", hashes)
    yield make_settings_section(settings)


def _draw_progress(stored: StoredComparison) -> Figure:
    """The figure of the bounds label by label, for the candidates with the lowest upper bounds."""
    certificate = stored.certificate
    terms = get_terms(certificate)
    if terms.loss is None:
        quantity = "excess error, in points"
        axis_scale = 100.0
    else:
        quantity = "excess loss"
        axis_scale = terms.scale
    with_evidence = zip(certificate.candidates, stored.evidence, strict=True)
    best_first = sorted(with_evidence, key=lambda pair: pair[0].upper)
    traces = [
        _trace_candidate(candidate.name, evidence, stored.record.plan, axis_scale)
        for candidate, evidence in best_first[:_MOST_TRACES]
    ]
    return draw_bounds_by_label(traces, certificate.margin * axis_scale / terms.scale, quantity)


def _trace_candidate(
    name: str, evidence: Disagreements, plan: ComparisonPlan, axis_scale: float
) -> BoundTrace:
    """A candidate's bounds, times `axis_scale`, after each label or at some points among many."""
    total = int(evidence.labelled.sum())
    if total <= _MOST_POINTS:
        counts = list(range(total + 1))
    else:
        spaced = np.geomspace(1, total, _MOST_POINTS).round().astype(int)
        counts = [0, *np.unique(spaced).tolist()]
    shares = plan.shares
    upper = trace_bound(evidence, plan.n, shares.upper.total, plan.bets, counts)
    # An upper bound on the old model's excess is, negated, a lower bound on the new one's.
    swapped = trace_bound(evidence.swap_models(), plan.n, shares.lower.total, plan.bets, counts)
    return BoundTrace(
        name,
        counts,
        upper=[axis_scale * bound for bound in upper],
        lower=[-axis_scale * bound for bound in swapped],
    )


def _tabulate_candidates(certificate: ComparisonCertificate) -> Rows:
    """A row for each new model: its verdict, and both bounds on its excess over the old one."""
    terms = get_terms(certificate)
    table: Rows = [("model", "verdict", "at least", "at most")]
    for candidate in certificate.candidates:
        verdict = VERDICT_HEADINGS[candidate.verdict].lower()
        lower = _format_lower_difference(candidate.lower, terms)
        upper = _format_upper_difference(candidate.upper, terms)
        table.append((candidate.name, verdict, lower, upper))
    return table


def _format_upper_difference(bound: float, terms: Terms) -> str:
    """An upper bound on a difference, in percentage points or in the loss's own units."""
    return (
        format_percent_up(bound).removesuffix("%")
        if terms.loss is None
        else terms.format_own_upper(bound)
    )


def _format_lower_difference(bound: float, terms: Terms) -> str:
    """Formats a lower bound on a difference, rounding down.

    A difference of error rates becomes percentage points. One of losses is in the loss's own units
    already, and stays in them.
    """
    if terms.loss is None:
        return format_percent_down(bound).removesuffix("%")
    return terms.format_own_lower(bound)
