"""The figure of a comparison of models: how the bounds close in as labels are added."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rpb_jax.reports.figures import GREY, LINE_COLOURS, escape_mathtext, make_panels

_MOST_LABELS_ON_LINEAR_AXIS = 2000


class BoundTrace(NamedTuple):
    """One candidate's bounds on its excess loss, after each of some numbers of labels."""

    name: str
    label_counts: Sequence[int]
    upper: Sequence[float]
    lower: Sequence[float]


def draw_bounds_by_label(traces: Sequence[BoundTrace], margin: float, quantity: str) -> Figure:
    """Each candidate's upper bound beside the margin. A sole candidate gets its lower bound too."""
    figure, (axes,) = make_panels(1, height=3.4)
    for trace, colour in zip(traces, itertools.cycle(LINE_COLOURS)):
        name = escape_mathtext(textwrap.shorten(trace.name, 30, placeholder="…"))
        counts = trace.label_counts
        axes.plot(counts, trace.upper, color=colour, label=f"“{name}”: at most")
        axes.plot(counts[-1], trace.upper[-1], "o", color=colour, clip_on=False)
        if len(traces) == 1:
            axes.plot(counts, trace.lower, ":", color=colour, label=f"“{name}”: at least")
            axes.plot(counts[-1], trace.lower[-1], ".", color=colour, clip_on=False)
            axes.fill_between(counts, trace.lower, trace.upper, color=colour, alpha=0.1, lw=0)
    axes.axhline(margin, color="black", linestyle="--", linewidth=1.2, label="the margin")
    axes.axhline(0, color=GREY, linewidth=1, zorder=1)
    axes.set_xlabel("labels, in the order in which they were asked for")
    axes.set_ylabel(escape_mathtext(quantity))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    most_labels = max(trace.label_counts[-1] for trace in traces)
    if most_labels > _MOST_LABELS_ON_LINEAR_AXIS:
        axes.set_xscale("symlog", linthresh=10)
    axes.set_xlim(0, max(most_labels, 10))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
