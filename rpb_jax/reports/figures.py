"""The figures of a report."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.stream import StreamCertificate
from rpb_jax.reports.subject import PARTS, Subject, parts_of_bounds

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, SKY, GREY = "#0072B2", "#E69F00", "#009E73", "#56B4E9", "#BBBBBB"


def by_stage(certificate: Certificate | StreamCertificate) -> Figure:
    figure, (axes,) = _panels(1)
    stages = np.arange(1, len(certificate.stages) + 1)
    for field, label, colour, style in (
        ("bound", "bound $B_t$", BLUE, "o-"),
        ("tightest", "tightest", ORANGE, "s--"),
        ("test_error", "test error", GREEN, "^:"),
    ):
        values = np.array([getattr(stage, field) for stage in certificate.stages], float)
        if field != "test_error" and values.min() < 1:
            values[values == 1] = np.nan  # A trivial bound would flatten all the others.
        if np.isfinite(values).any():
            # The larger dot still shows where the two bounds are equal.
            size = _dots(stages) * (1.7 if field == "bound" else 1)
            axes.plot(stages, values, style, color=colour, label=label, markersize=size)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="stage", ylabel="error", xlim=(0.5, len(stages) + 0.5))
    axes.set_ylim(0, 1.08 * axes.dataLim.ymax)
    axes.legend()
    return figure


def parts(certificate: Certificate) -> Figure:
    figure, panels = _panels(2, sharey=True)
    sums = parts_of_bounds(certificate)
    for axes, name, title in zip(
        panels, ("bound", "tightest"), ("bound $B_t$", "tightest"), strict=True
    ):
        levels = np.array([stage[name] for stage in sums.values()])
        levels = np.minimum(np.maximum.accumulate(levels, axis=1), levels[:, -1:])
        heights = np.diff(levels, prepend=0)
        for part, colour, height, top in zip(
            PARTS, (GREEN, SKY, ORANGE, BLUE), heights.T, levels.T, strict=True
        ):
            axes.bar(list(map(str, sums)), height, bottom=top - height, color=colour, label=part)
        # Room for four bars at least, so that a single one does not fill the panel.
        margin = 0.6 + max(0, 4 - len(sums)) / 2
        axes.set(title=title, xlabel="stage", xlim=(-margin, len(sums) - 1 + margin))
        axes.set_ylim(0, 1.05 * max(stage["bound"][-1] for stage in sums.values()))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def training_curves(subject: Subject) -> Figure:
    figure, panels = _panels(3)
    titles = {"objective": "objective", "error": "error on the batches", "kl": "KL from the prior"}
    for axes, (field, title) in zip(panels, titles.items(), strict=True):
        done = 0.0
        for name, curve in subject.curves.items():
            steps = [done + point["step"] for point in curve]
            axes.plot(
                steps, [point[field] for point in curve], label=_plain(name.replace("_", " "))
            )
            done = steps[-1]
        axes.set(title=title, xlabel="step")
    panels[2].set_yscale("symlog", linthresh=1)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=8, fontsize=8
    )
    return figure


def data_use(certificate: Certificate | StreamCertificate, *, revisits: bool) -> Figure:
    """Which examples each stage learnt from and was evaluated on."""
    figure, (axes,) = _panels(1)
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
    figure, (axes,) = _panels(1)
    seen = [update.n_seen for update in certificate.history]
    tightest = [update.tightest for update in certificate.history]
    axes.plot(seen, tightest, "o-", color=ORANGE, label="best certificate", markersize=_dots(seen))
    test = np.array([update.test_error for update in certificate.history], float)
    if np.isfinite(test).any():
        axes.plot(seen, test, "^:", color=GREEN, label="its test error", markersize=_dots(seen))
    axes.set(xlabel="examples seen", ylabel="error", ylim=(0, None))
    axes.legend()
    return figure


def comparison(subjects: Sequence[Subject]) -> Figure:
    figure, (axes,) = _panels(1, height=1.4 + 0.7 * len(subjects))
    rows = np.arange(len(subjects))
    for offset, field, label, colour in (
        (-0.27, "bound", "bound $B_T$", BLUE),
        (0, "tightest", "tightest", ORANGE),
        (0.27, "test_error", "test error", GREEN),
    ):
        values = np.array([getattr(subject.certificate, field) for subject in subjects], float)
        axes.barh(rows + offset, values, 0.25, color=colour, label=label)
    axes.set_yticks(rows, [_plain(subject.name[-40:]) for subject in subjects])
    axes.invert_yaxis()
    axes.set_xlabel("error")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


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


def _panels(count: int, *, height: float = 3.6, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, height), layout="constrained")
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
    return text.replace("$", r"\$")
