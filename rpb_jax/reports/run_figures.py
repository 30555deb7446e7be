"""The figures of a report on runs and streams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rpb_jax.certificates import Claim, StreamCertificate
from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.bound_parts import BOUND_PARTS, decompose_bounds
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.wording import get_terms
from rpb_jax.reports.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    SKY,
    escape_mathtext,
    make_panels,
    name_loss_axis,
)
from rpb_jax.reports.subject import Subject, SubjectCertificate, TrainingCurves

# The built-in learner's metrics. Of a user's own learner, the first few are drawn.
_METRIC_TITLES = {
    "objective": "objective",
    "error": "error on the batches",
    "kl": "KL from the prior",
}
_MOST_METRICS_DRAWN = 3
_PART_COLOURS = (GREEN, SKY, ORANGE, BLUE)
_NEGLIGIBLE_PART = 1e-9


class _DataUse(NamedTuple):
    """The positions of the examples that one stage trained on, and that it was evaluated on."""

    trained: range
    evaluated: range


def draw_bounds_by_stage(certificate: SubjectCertificate) -> Figure:
    """Each stage's bounds and test error."""
    figure, (axes,) = make_panels(1)
    stages = certificate.stages
    numbers = np.arange(1, len(stages) + 1)
    dot = _choose_dot_size(len(stages))
    if _has_two_bounds(certificate):
        bounds = _hide_trivial_bounds([stage.bound for stage in stages])
        # The larger dot still shows where the two bounds are equal.
        axes.plot(numbers, bounds, "o-", color=BLUE, label="bound $B_t$", markersize=1.7 * dot)
    tightest = _hide_trivial_bounds([stage.tightest for stage in stages])
    axes.plot(numbers, tightest, "s--", color=ORANGE, label="tightest", markersize=dot)
    test_errors = np.array([stage.test_error for stage in stages], float)
    if np.isfinite(test_errors).any():
        axes.plot(numbers, test_errors, "^:", color=GREEN, label="on the test set", markersize=dot)
    _mark_alarms(axes, [(alarm.stage, alarm.error) for alarm in certificate.alarms if alarm.n])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="stage", ylabel=name_loss_axis(certificate), xlim=(0.5, len(stages) + 0.5))
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    axes.legend()
    return figure


def draw_abstention(rule: Rule, claims: Sequence[Claim]) -> Figure:
    """The error that was seen against the share that is answered, and any certified point."""
    figure, (axes,) = make_panels(1)
    shares_answered, errors = zip(*sorted(rule.curve), strict=True)
    axes.plot(shares_answered, errors, color=GREEN, label="seen")
    axes.axhline(rule.level, color=GREY, linestyle="--", label="the aim")
    if rule.is_met:
        error = next(claim for claim in claims if claim.metric == rule.metric)
        answered = next(claim for claim in claims if claim.metric == "answered")
        seen = (answered.estimate or 0, error.estimate or 0)
        axes.plot(*seen, "o", color=GREEN, label="seen at the threshold")
        axes.plot(answered.bound, rule.level, "D", color=BLUE, markersize=9, label="certified")
    axes.set(xlabel="share of the examples that it answers", ylabel="error among its answers")
    axes.set(xlim=(0, 1.02), ylim=(0, 1.1 * axes.dataLim.ymax))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def draw_parts_of_bounds(certificate: Certificate) -> Figure | None:
    """Stacked bars of what each stage's bounds are made of; None if no bound is below 1."""
    # By stage and by kind of bound: the bound's running total after each of `BOUND_PARTS`.
    totals = {
        t: of_stage
        for t, of_stage in decompose_bounds(certificate).items()
        if certificate.stages[t - 1].tightest < 1
    }
    if not totals:
        return None
    titles = {"tightest": ""}
    if _has_two_bounds(certificate):
        titles = {"bound": "bound $B_t$", "tightest": "tightest"}
    part_names = list(BOUND_PARTS)
    if get_terms(certificate).loss is not None:
        part_names[0] = "loss"
    if certificate.classifier == "single":
        part_names[-1] = "log-ratio"
    row_names = [f"stage {t}" for t in totals]
    largest_bound = max(of_stage["bound"][-1] for of_stage in totals.values())

    figure, panels = make_panels(len(titles), height=1.5 + 0.3 * len(totals), sharey=True)
    legend = {}
    for axes, (kind, title) in zip(panels, titles.items(), strict=True):
        ends = np.array([of_stage[kind] for of_stage in totals.values()])
        # No part may be drawn backwards, or reach beyond the bound itself.
        ends = np.minimum(np.maximum.accumulate(ends, axis=1), ends[:, -1:])
        widths = np.diff(ends, prepend=0)
        for part, (name, colour) in enumerate(zip(part_names, _PART_COLOURS, strict=True)):
            width = widths[:, part]
            if width.max() > _NEGLIGIBLE_PART:
                bars = axes.barh(row_names, width, left=ends[:, part] - width, color=colour)
                legend[name] = bars[0]
        axes.set(title=title, xlabel=name_loss_axis(certificate), ylim=(len(totals) - 0.4, -0.6))
        axes.set_xlim(0, 1.03 * largest_bound)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
    return figure


def draw_training_curves(curves: TrainingCurves) -> Figure | None:
    """A panel for each metric that changed during training; None if none did.

    The pieces of training follow each other on one axis, of steps if the learner reported them.
    """
    points = [point for curve in curves.values() if len(curve) > 1 for point in curve]
    metrics = _choose_metrics_to_draw(points)
    if not metrics:
        return None
    has_steps = all("step" in point for point in points)
    figure, panels = make_panels(len(metrics), height=3)
    legend = {}
    for axes, metric in zip(panels, metrics, strict=True):
        start = 0.0
        for name, curve in curves.items():
            positions = []
            for number, point in enumerate(curve, 1):
                step = point.get("step", number) if has_steps else number
                positions.append(start + step)
            (line,) = axes.plot(positions, [point.get(metric, np.nan) for point in curve])
            legend[escape_mathtext(name.replace("_", " "))] = line
            start = positions[-1]
        axes.set_title(_METRIC_TITLES.get(metric, escape_mathtext(metric)), fontsize=10)
        axes.set_xlabel("step" if has_steps else "report")
        if metric == "kl" and axes.dataLim.ymax > 10:
            axes.set_yscale("symlog", linthresh=1)
    if len(legend) > 1:
        figure.legend(
            legend.values(), legend.keys(), loc="outside lower center", ncols=6, fontsize=8
        )
    return figure


def draw_data_use(certificate: SubjectCertificate, *, revisits: bool) -> Figure:
    """Which examples each stage learnt from and was evaluated on.

    `revisits` says whether a stage trained on the earlier chunks too.
    """
    figure, (axes,) = make_panels(1, height=min(3.6, 1.5 + 0.3 * len(certificate.stages)))
    earlier_label = "trained on again" if revisits else "known through the prior"
    for t, use in enumerate(_list_data_uses(certificate), 1):
        bars = [
            (t - 0.2, range(use.trained.start), GREY, earlier_label),
            (t - 0.2, use.trained, ORANGE, "its chunk"),
            (t + 0.2, use.evaluated, GREEN, "evaluated on"),
        ]
        for row, examples, colour, label in bars:
            in_legend = label if t == 1 else None
            axes.barh(row, len(examples), 0.38, examples.start, color=colour, label=in_legend)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="examples, in the order of use", ylabel="stage")
    axes.set_ylim(len(certificate.stages) + 0.6, 0.4)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def draw_stream_history(certificate: StreamCertificate) -> Figure:
    """A stream's best bound after each batch."""
    figure, (axes,) = make_panels(1)
    history = certificate.history
    n_seen = [update.n_seen for update in history]
    dot = _choose_dot_size(len(history))
    tightest = [update.tightest for update in history]
    axes.plot(n_seen, tightest, "o-", color=ORANGE, label="best certificate", markersize=dot)
    test_errors = np.array([update.test_error for update in history], float)
    if np.isfinite(test_errors).any():
        axes.plot(n_seen, test_errors, "^:", color=GREEN, label="on the test set", markersize=dot)
    alarms = [(n_seen[alarm.batch - 1], alarm.error) for alarm in certificate.alarms if alarm.batch]
    _mark_alarms(axes, alarms)
    axes.set(xlabel="examples seen", ylabel=name_loss_axis(certificate))
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    axes.legend()
    return figure


def draw_subjects(subjects: Sequence[Subject]) -> Figure:
    """A bar for each directory's certified bound, with a dot for its test error."""
    figure, (axes,) = make_panels(1, height=1.2 + 0.5 * len(subjects))
    certificates = [subject.certificate for subject in subjects]
    rows = np.arange(len(subjects))
    bounds = np.array([each.tightest for each in certificates])
    has_alarm = np.array([bool(each.alarms) for each in certificates])
    if not has_alarm.all():
        axes.barh(rows[~has_alarm], bounds[~has_alarm], 0.6, color=BLUE, label="certified")
    if has_alarm.any():
        label = "contradicted by an alarm"
        axes.barh(rows[has_alarm], bounds[has_alarm], 0.6, color=RED, hatch="//", label=label)
    test_errors = np.array([each.test_error for each in certificates], float)
    if np.isfinite(test_errors).any():
        label = "on the test set"
        axes.plot(test_errors, rows, "o", color="white", markeredgecolor="black", label=label)
    axes.set_yticks(rows, [escape_mathtext(subject.short_name) for subject in subjects])
    axes.invert_yaxis()
    quantities = dict.fromkeys(name_loss_axis(each) for each in certificates)
    axes.set_xlabel(" or ".join(quantities))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def _has_two_bounds(certificate: SubjectCertificate) -> bool:
    """Whether B_t differs from the tightest bound at any stage."""
    return any(stage.bound != stage.tightest for stage in certificate.stages)


def _hide_trivial_bounds(bounds: Sequence[float]) -> np.ndarray:
    """The bounds with NaN in place of 1, which would flatten the others, if there are others."""
    shown = np.array(bounds, float)
    if shown.min() < 1:
        shown[shown == 1] = np.nan
    return shown


def _choose_dot_size(dot_count: int) -> float:
    return 6 if dot_count <= 30 else 2


def _mark_alarms(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    """Draws a cross at each (x, y) where an alarm saw more error than was certified."""
    if points:
        x, y = zip(*points, strict=True)
        axes.plot(x, y, "X", color=RED, markersize=12, label="ALARM: what was seen")


def _choose_metrics_to_draw(points: Sequence[dict[str, float]]) -> list[str]:
    """The first few metrics that take more than one value. The built-in learner's go first."""
    reported = dict.fromkeys(name for point in points for name in point if name != "step")
    is_built_in = reported.keys() >= _METRIC_TITLES.keys()
    changing = []
    for name in _METRIC_TITLES if is_built_in else reported:
        values = {point[name] for point in points if name in point}
        if len(values) > 1:
            changing.append(name)
    return changing[:_MOST_METRICS_DRAWN]


def _list_data_uses(certificate: SubjectCertificate) -> list[_DataUse]:
    """The examples of each stage. A stream's are counted in the order in which they came."""
    uses = []
    if isinstance(certificate, Certificate):
        for stage in certificate.stages:
            span = stage.evaluate
            evaluated = range(span.start, span.stop) if span else range(0)
            uses.append(_DataUse(range(stage.train.start, stage.train.stop), evaluated))
        return uses
    for stream_stage in certificate.stages:
        trained = range(stream_stage.n_before, stream_stage.n_before + stream_stage.n_train)
        end = trained.stop + stream_stage.n_held_out
        uses.append(_DataUse(trained, range(end - stream_stage.n_eval, end)))
    return uses
