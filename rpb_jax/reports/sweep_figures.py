"""The figure of a sweep: curves against a numeric setting, or else a row for each choice."""

import collections
import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rpb_jax.reports.figures import LINE_COLOURS, escape_mathtext, make_panels, name_loss_axis
from rpb_jax.reports.pieces import format_settings
from rpb_jax.reports.sweep import Cell, Sweep

_PANEL_TITLES = {"bound": "$B_T$", "tightest": "tightest", "test_error": "on the test set"}
# One for each of `LINE_COLOURS`. Once those are used up, they come again with dashed lines.
_MARKERS = "os^Dv*"
_MOST_CURVES = 2 * len(LINE_COLOURS)
_RATIO_FOR_LOG_AXIS = 8
_MOST_NAMED_TICKS = 8
# The characters of tick labels that fit side by side across the figure.
_TICK_CHARACTERS = 48


def draw_sweep(sweep: Sweep) -> Figure:
    """The means over seeds of the bounds and of any test error, with their standard deviations."""
    cells = sweep.cells
    titles = {name: _PANEL_TITLES[name] for name in sweep.shown_figures}
    quantities = [name_loss_axis(row.certificate) for row in sweep.rows if row.certificate]
    quantity = " or ".join(dict.fromkeys(quantities))
    x_setting = _find_numeric_setting(cells, sweep.varied)
    if x_setting is None:
        return _draw_sweep_rows(cells, titles, quantity)
    return _draw_sweep_curves(cells, titles, quantity, x_setting)


def _find_numeric_setting(cells: Sequence[Cell], varied: Sequence[str]) -> str | None:
    """The first setting that takes several numbers and nothing else, and leaves few curves."""
    for name in varied:
        values = {cell.settings.get(name, "") for cell in cells}
        is_numeric = len(values) > 1 and all(_is_finite_numeral(value) for value in values)
        if is_numeric and len(_group_into_curves(cells, name)) <= _MOST_CURVES:
            return name
    return None


def _is_finite_numeral(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _group_into_curves(cells: Sequence[Cell], x_setting: str) -> dict[str, list[Cell]]:
    """The cells that differ in this setting alone, under a label that lists their other ones."""
    curves = collections.defaultdict(list)
    for cell in cells:
        others = {name: value for name, value in cell.settings.items() if name != x_setting}
        curves[format_settings(others)].append(cell)
    return curves


def _draw_sweep_rows(cells: Sequence[Cell], titles: Mapping[str, str], quantity: str) -> Figure:
    """One row for each cell, with a dot for each figure that `titles` names."""
    figure, (axes,) = make_panels(1, height=1.4 + 0.4 * len(cells))
    rows = np.arange(len(cells))
    middle = (len(titles) - 1) / 2
    for index, (name, title) in enumerate(titles.items()):
        means, deviations = _collect_spreads(cells, name)
        axes.errorbar(
            means,
            rows + 0.22 * (index - middle),
            xerr=deviations,
            label=title,
            fmt=_MARKERS[index],
            color=LINE_COLOURS[index],
            capsize=2,
            markersize=5,
        )
    labels = [textwrap.fill(format_settings(cell.settings), 40, max_lines=2) for cell in cells]
    axes.set_yticks(rows, [escape_mathtext(label) for label in labels])
    axes.set(xlabel=quantity, ylim=(len(cells) - 0.5, -0.5))
    axes.set_xlim(left=0)
    figure.legend(loc="outside lower center", ncols=len(titles))
    return figure


def _draw_sweep_curves(
    cells: Sequence[Cell], titles: Mapping[str, str], quantity: str, x_setting: str
) -> Figure:
    """One panel for each figure that `titles` names, with curves against `x_setting`."""
    curves = _group_into_curves(cells, x_setting)
    ticks = {cell.settings[x_setting]: float(cell.settings[x_setting]) for cell in cells}

    def x_of(cell: Cell) -> float:
        return ticks[cell.settings[x_setting]]

    figure, panels = make_panels(len(titles), height=3.1 + 0.12 * len(curves), sharey=True)
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for index, (label, curve) in enumerate(curves.items()):
            curve = sorted(curve, key=x_of)
            means, deviations = _collect_spreads(curve, name)
            style = index % len(LINE_COLOURS)
            line = "-" if index < len(LINE_COLOURS) else "--"
            axes.errorbar(
                [x_of(cell) for cell in curve],
                means,
                deviations,
                fmt=_MARKERS[style] + line,
                color=LINE_COLOURS[style],
                capsize=3,
                label=escape_mathtext(label),
            )
        _lay_out_x_axis(axes, ticks, len(panels))
        axes.set(title=title, xlabel=escape_mathtext(x_setting))
    panels[0].set_ylabel(quantity)
    panels[0].set_ylim(bottom=0)
    has_labels = any(label for label in curves)
    if has_labels:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _lay_out_x_axis(axes: Axes, ticks: Mapping[str, float], panel_count: int) -> None:
    """Chooses a linear or a log axis, and marks a few values as the user wrote them."""
    smallest = min(ticks.values())
    if smallest > 0 and max(ticks.values()) >= _RATIO_FOR_LOG_AXIS * smallest:
        axes.set_xscale("log")
    if len(ticks) <= _MOST_NAMED_TICKS:
        axes.set_xticks(list(ticks.values()), list(ticks.keys()))
        axes.minorticks_off()
        if sum(len(text) for text in ticks) > _TICK_CHARACTERS / panel_count:
            axes.tick_params(axis="x", labelrotation=45)


def _collect_spreads(cells: Sequence[Cell], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's mean and deviation of one figure, with NaN where it has none."""
    spreads = [cell.spreads[name] for cell in cells]
    means = [spread.mean if spread else None for spread in spreads]
    deviations = [spread.deviation if spread else None for spread in spreads]
    return np.array(means, float), np.array(deviations, float)
