"""The figures of a report's second half, and of a sweep."""

import collections
import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rpb_jax.base.errors import printable
from rpb_jax.certificates import Claim, StreamCertificate
from rpb_jax.certificates.accounting import PARTS, parts_of_bounds
from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.wording import terms_of
from rpb_jax.reports.subject import Curves, Subject
from rpb_jax.reports.sweep import Cell, Sweep

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, SKY, GREY = "#0072B2", "#E69F00", "#009E73", "#56B4E9", "#BBBBBB"
RED = "#D55E00"
_LINES = list(zip((BLUE, ORANGE, GREEN, RED, SKY, "black"), "os^Dv*", strict=True))
_CURVES = [(colour, marker + line) for line in ("-", "--") for colour, marker in _LINES]
SOFTWARE = "rpb_jax report"

# The built-in learner's metrics. Of a user's own learner, the first few are drawn.
_METRICS = {"objective": "objective", "error": "error on the batches", "kl": "KL from the prior"}
_MOST_METRICS = 3


def by_stage(certificate: Certificate | StreamCertificate) -> Figure:
    """Each stage's bounds and test error."""
    figure, (axes,) = _panels(1)
    stages = np.arange(1, len(certificate.stages) + 1)
    for field, label, colour, style in (
        ("bound", "bound $B_t$", BLUE, "o-"),
        ("tightest", "tightest", ORANGE, "s--"),
        ("test_error", "on the test set", GREEN, "^:"),
    ):
        values = np.array([getattr(stage, field) for stage in certificate.stages], float)
        if field != "test_error" and values.min() < 1:
            values[values == 1] = np.nan  # A trivial bound would flatten all the others.
        if np.isfinite(values).any() and (field != "bound" or _has_two_bounds(certificate)):
            # The larger dot still shows where the two bounds are equal.
            size = _dots(stages) * (1.7 if field == "bound" else 1)
            axes.plot(stages, values, style, color=colour, label=label, markersize=size)
    _mark_alarms(axes, [(alarm.stage, alarm.error) for alarm in certificate.alarms if alarm.n])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="stage", ylabel=_quantity(certificate), xlim=(0.5, len(stages) + 0.5))
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    axes.legend()
    return figure


def abstaining(rule: Rule, claims: Sequence[Claim]) -> Figure:
    """The error that was seen against the share that is answered, and the certified point."""
    figure, (axes,) = _panels(1)
    axes.plot(*zip(*sorted(rule.curve), strict=True), color=GREEN, label="seen")
    axes.axhline(rule.level, color=GREY, linestyle="--", label="the aim")
    if rule.is_met:
        own, share = (next(c for c in claims if c.metric == m) for m in (rule.metric, "answered"))
        axes.plot(
            share.estimate or 0, own.estimate or 0, "o", color=GREEN, label="seen at the threshold"
        )
        axes.plot(share.lower or 0, rule.level, "D", color=BLUE, markersize=9, label="certified")
    axes.set(xlabel="share of the examples that it answers", ylabel="error among its answers")
    axes.set(xlim=(0, 1.02), ylim=(0, 1.1 * axes.dataLim.ymax))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def parts(certificate: Certificate) -> Figure | None:
    """What each bound below 1 is made of; None if there is no such bound."""
    sums = parts_of_bounds(certificate)
    sums = {t: stage for t, stage in sums.items() if certificate.stages[t - 1].tightest < 1}
    if not sums:
        return None
    titles = {"bound": "bound $B_t$", "tightest": "tightest"}
    titles = titles if _has_two_bounds(certificate) else {"tightest": ""}
    figure, panels = _panels(len(titles), height=1.5 + 0.3 * len(sums), sharey=True)
    last = "log-ratio" if certificate.classifier == "single" else PARTS[-1]
    names = (PARTS[0] if terms_of(certificate).loss is None else "loss", *PARTS[1:-1], last)
    drawn = {}
    for axes, (field, title) in zip(panels, titles.items(), strict=True):
        levels = np.array([stage[field] for stage in sums.values()])
        levels = np.minimum(np.maximum.accumulate(levels, axis=1), levels[:, -1:])
        widths = np.diff(levels, prepend=0)
        rows = [f"stage {t}" for t in sums]
        for name, colour, width, end in zip(
            names, (GREEN, SKY, ORANGE, BLUE), widths.T, levels.T, strict=True
        ):
            if width.max() > 1e-9:
                drawn[name] = axes.barh(rows, width, left=end - width, color=colour)[0]
        axes.set(title=title, xlabel=_quantity(certificate), ylim=(len(sums) - 0.4, -0.6))
        axes.set_xlim(0, 1.03 * max(stage["bound"][-1] for stage in sums.values()))
    figure.legend(drawn.values(), drawn, loc="outside lower center", ncols=4)
    return figure


def training_curves(curves: Curves) -> Figure | None:
    """The metrics that changed during training; None if none did."""
    points = [point for curve in curves.values() if len(curve) > 1 for point in curve]
    found = dict.fromkeys(key for point in points for key in point if key != "step")
    keys = list(_METRICS if found.keys() >= _METRICS.keys() else found)
    changing = [key for key in keys if len({point[key] for point in points if key in point}) > 1]
    if not (changing := changing[:_MOST_METRICS]):
        return None
    has_steps = all("step" in point for point in points)
    figure, panels = _panels(len(changing), height=3)
    lines = {}
    for axes, key in zip(panels, changing, strict=True):
        done = 0.0
        for name, curve in curves.items():
            steps = [done + (p.get("step", i) if has_steps else i) for i, p in enumerate(curve, 1)]
            (line,) = axes.plot(steps, [point.get(key, np.nan) for point in curve])
            lines[_plain(name.replace("_", " "))], done = line, steps[-1]
        axes.set_title(_METRICS.get(key, _plain(key)), fontsize=10)
        axes.set_xlabel("step" if has_steps else "report")
        if key == "kl" and axes.dataLim.ymax > 10:
            axes.set_yscale("symlog", linthresh=1)
    if len(lines) > 1:
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, fontsize=8)
    return figure


def data_use(certificate: Certificate | StreamCertificate, *, revisits: bool) -> Figure:
    """Which examples each stage learnt from and was evaluated on."""
    figure, (axes,) = _panels(1, height=min(3.6, 1.5 + 0.3 * len(certificate.stages)))
    for t, (train, evaluate) in enumerate(_spans(certificate), 1):
        first = t == 1
        earlier = "trained on again" if revisits else "known through the prior"
        axes.barh(t - 0.2, train[0], 0.38, color=GREY, label=earlier if first else None)
        axes.barh(
            t - 0.2,
            train[1] - train[0],
            0.38,
            train[0],
            color=ORANGE,
            label="its chunk" if first else None,
        )
        axes.barh(
            t + 0.2,
            evaluate[1] - evaluate[0],
            0.38,
            evaluate[0],
            color=GREEN,
            label="evaluated on" if first else None,
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="examples, in the order of use", ylabel="stage")
    axes.set_ylim(len(certificate.stages) + 0.6, 0.4)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def history(certificate: StreamCertificate) -> Figure:
    """A stream's best bound after each batch."""
    figure, (axes,) = _panels(1)
    seen = [update.n_seen for update in certificate.history]
    tightest = [update.tightest for update in certificate.history]
    axes.plot(seen, tightest, "o-", color=ORANGE, label="best certificate", markersize=_dots(seen))
    test = np.array([update.test_error for update in certificate.history], float)
    if np.isfinite(test).any():
        axes.plot(seen, test, "^:", color=GREEN, label="on the test set", markersize=_dots(seen))
    _mark_alarms(axes, [(seen[a.batch - 1], a.error) for a in certificate.alarms if a.batch])
    axes.set(xlabel="examples seen", ylabel=_quantity(certificate))
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    axes.legend()
    return figure


def comparison(subjects: Sequence[Subject]) -> Figure:
    """The certified bound and the test error of each subject."""
    figure, (axes,) = _panels(1, height=1.2 + 0.5 * len(subjects))
    certificates = [subject.certificate for subject in subjects]
    rows, bounds = np.arange(len(subjects)), np.array([c.tightest for c in certificates])
    test = np.array([c.test_error for c in certificates], float)
    alarmed = np.array([bool(c.alarms) for c in certificates])
    for chosen, label, colour, hatch in (
        (~alarmed, "certified", BLUE, None),
        (alarmed, "contradicted by an alarm", RED, "//"),
    ):
        if chosen.any():
            axes.barh(rows[chosen], bounds[chosen], 0.6, color=colour, hatch=hatch, label=label)
    if np.isfinite(test).any():
        axes.plot(test, rows, "o", color="white", markeredgecolor="black", label="on the test set")
    axes.set_yticks(rows, [_plain(subject.short_name) for subject in subjects])
    axes.invert_yaxis()
    axes.set_xlabel(" or ".join(dict.fromkeys(map(_quantity, certificates))))
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def sweep(found: Sweep) -> Figure:
    """The means over seeds of both bounds and of the test error, with their deviations."""
    cells = found.cells
    titles = {"bound": "$B_T$", "tightest": "tightest"}
    if any(cell.spreads["test_error"] for cell in cells):
        titles["test_error"] = "on the test set"
    quantities = {_quantity(row.certificate): None for row in found.rows if row.certificate}
    quantity = " or ".join(quantities)
    along = _find_axis(cells, found.varied)
    if along is None:
        return _sweep_as_rows(cells, titles, quantity)
    return _sweep_as_curves(cells, titles, quantity, along)


def _find_axis(cells: Sequence[Cell], varied: Sequence[str]) -> str | None:
    """The first setting that is a number in every cell, and leaves few enough curves."""
    for name in varied:
        places = _as_numbers([cell.settings.get(name, "") for cell in cells])
        if places and len(places) > 1 and len(_group_curves(cells, name)) <= len(_CURVES):
            return name
    return None


def _group_curves(cells: Sequence[Cell], along: str) -> dict[str, list[Cell]]:
    """The cells that differ in this setting alone, under the label of their curve."""
    curves = collections.defaultdict(list)
    for cell in cells:
        others = {name: value for name, value in cell.settings.items() if name != along}
        curves[_label(others)].append(cell)
    return curves


def _label(settings: dict[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def _sweep_as_rows(cells: Sequence[Cell], titles: dict[str, str], quantity: str) -> Figure:
    figure, (axes,) = _panels(1, height=1.4 + 0.4 * len(cells))
    rows = np.arange(len(cells))
    offsets = 0.22 * (np.arange(len(titles)) - (len(titles) - 1) / 2)
    for name, offset, (colour, marker) in zip(titles, offsets, _LINES, strict=False):
        means, deviations = _spreads(cells, name)
        style: dict[str, Any] = {"fmt": marker, "color": colour, "capsize": 2, "markersize": 5}
        axes.errorbar(means, rows + offset, xerr=deviations, label=titles[name], **style)
    labels = [_plain(textwrap.fill(_label(cell.settings), 40, max_lines=2)) for cell in cells]
    axes.set_yticks(rows, labels)
    axes.set(xlabel=quantity, ylim=(len(cells) - 0.5, -0.5))
    axes.set_xlim(left=0)
    figure.legend(loc="outside lower center", ncols=len(titles))
    return figure


def _sweep_as_curves(
    cells: Sequence[Cell], titles: dict[str, str], quantity: str, along: str
) -> Figure:
    curves = _group_curves(cells, along)
    places = {cell.settings[along]: float(cell.settings[along]) for cell in cells}
    figure, panels = _panels(len(titles), height=3.1 + 0.12 * len(curves), sharey=True)
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for (label, curve), (colour, style) in zip(curves.items(), _CURVES, strict=False):
            curve.sort(key=lambda cell: places[cell.settings[along]])
            x = [places[cell.settings[along]] for cell in curve]
            means, deviations = _spreads(curve, name)
            axes.errorbar(
                x, means, deviations, fmt=style, color=colour, capsize=3, label=_plain(label)
            )
        if max(places.values()) >= 8 * min(places.values()) > 0:
            axes.set_xscale("log")
        if len(places) <= 8:
            axes.set_xticks(list(places.values()), list(places))
            axes.minorticks_off()
            if sum(map(len, places)) > 48 / len(panels):
                axes.tick_params(axis="x", labelrotation=45)
        axes.set(title=title, xlabel=_plain(along))
    panels[0].set_ylabel(quantity)
    panels[0].set_ylim(bottom=0)
    if any(curves):
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


class Trace(NamedTuple):
    """One candidate's bounds on its excess loss after each of some numbers of labels."""

    name: str
    labels: Sequence[int]
    upper: Sequence[float]
    lower: Sequence[float]


def bounds_by_label(traces: Sequence[Trace], margin: float, quantity: str) -> Figure:
    """How the bounds close in as labels are added, beside the margin."""
    figure, (axes,) = _panels(1, height=3.4)
    for trace, (colour, _) in zip(traces, itertools.cycle(_LINES)):
        name = _plain(textwrap.shorten(trace.name, 30, placeholder="…"))
        axes.plot(trace.labels, trace.upper, color=colour, label=f"“{name}”: at most")
        axes.plot(trace.labels[-1], trace.upper[-1], "o", color=colour, clip_on=False)
        if len(traces) == 1:
            axes.plot(trace.labels, trace.lower, ":", color=colour, label=f"“{name}”: at least")
            axes.plot(trace.labels[-1], trace.lower[-1], ".", color=colour, clip_on=False)
            axes.fill_between(trace.labels, trace.lower, trace.upper, color=colour, alpha=0.1, lw=0)
    axes.axhline(margin, color="black", linestyle="--", linewidth=1.2, label="the margin")
    axes.axhline(0, color=GREY, linewidth=1, zorder=1)
    most = max(trace.labels[-1] for trace in traces)
    axes.set(xlabel="labels, in the order in which they were asked for", ylabel=_plain(quantity))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if most > 2000:
        axes.set_xscale("symlog", linthresh=10)
    axes.set_xlim(0, max(most, 10))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def plain_style() -> contextlib.AbstractContextManager:
    """Draw under this: the user's own settings might send their names through TeX."""
    return matplotlib.style.context("default")


def as_png(figure: Figure) -> bytes:
    """The figure as an image that is marked as a report's."""
    return _save(figure, format="png", dpi=150, metadata={"Software": SOFTWARE})


def as_pdf(figure: Figure) -> bytes:
    """The figure for a paper, marked like `as_png`. It has no date, so it is the same each time."""
    # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        return _save(figure, format="pdf", metadata={"Creator": SOFTWARE, "CreationDate": None})


def _save(figure: Figure, **options: Any) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is still legible in the page's own text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(content, **options)
    return content.getvalue()


def _as_numbers(texts: Sequence[str]) -> dict[str, float] | None:
    try:
        numbers = {text: float(text) for text in texts}
    except ValueError:
        return None
    return numbers if np.isfinite(list(numbers.values())).all() else None


def _spreads(cells: Sequence[Cell], name: str) -> np.ndarray:
    """Shape (2, cells): the means and the deviations, with NaN where there is none."""
    return np.array([cell.spreads[name] or (None, None) for cell in cells], float).T


def _has_two_bounds(certificate: Certificate | StreamCertificate) -> bool:
    return any(stage.bound != stage.tightest for stage in certificate.stages)


def _quantity(certificate: Certificate | StreamCertificate) -> str:
    terms = terms_of(certificate)
    return terms.noun + f" / {terms.scale:g}" * (terms.scale != 1)


def _mark_alarms(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    if points:
        x, y = zip(*points, strict=True)
        axes.plot(x, y, "X", color=RED, markersize=12, label="ALARM: what was seen")


def _spans(certificate: Certificate | StreamCertificate) -> list[tuple[tuple[int, int], ...]]:
    if isinstance(certificate, Certificate):
        return [
            (
                (s.train.start, s.train.stop),
                (s.evaluate.start, s.evaluate.stop) if s.evaluate else (0, 0),
            )
            for s in certificate.stages
        ]
    return [
        (
            (stage.n_before, stage.n_before + stage.n_train),
            (end - stage.n_eval, end),
        )
        for stage in certificate.stages
        for end in [stage.n_before + stage.n_train + stage.n_held_out]
    ]


def _panels(count: int, *, height: float = 3.2, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7.5, height), layout="constrained")
    panels = list(itertools.chain(*figure.subplots(1, count, sharey=sharey, squeeze=False)))
    for axes in panels:
        axes.set_axisbelow(True)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _dots(points: Sequence | np.ndarray) -> float:
    return 6 if len(points) <= 30 else 2


def _plain(text: str) -> str:
    """Keeps Matplotlib from reading a user's text as mathematics."""
    return printable(text).replace("$", r"\$")
