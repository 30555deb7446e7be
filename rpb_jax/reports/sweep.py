"""What a sweep found: its rows, their means over seeds, and what may be said of the best run."""

import collections
import csv
import dataclasses
import functools
import io
import os
import pathlib
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rpb_jax.base.errors import RpbError, printable
from rpb_jax.certificates.base_certificate import Rows, closing_words, units_note
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.data.predictions import inert
from rpb_jax.reports.sweep_stages import StageRow, list_stages
from rpb_jax.store import runs, sweeps
from rpb_jax.store.directory import Directory
from rpb_jax.store.sweeps import Grid, Row

FIGURES = ("bound", "tightest", "test_error")
STAGE_HEADER = ",".join(f'"{name}"' for name in StageRow._fields)
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_LATEX |= {"[": "{[}", "*": "{*}", "–": "--"} | {sign: "\\" + sign for sign in "&%$#_{}"}


class Spread(NamedTuple):
    """The mean over seeds, and the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        if not (known := [value for value in values if value is not None]):
            return None
        return cls(statistics.fmean(known), statistics.stdev(known) if known[1:] else None)

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.deviation is None else f" ± {self.deviation:.4f}")


class Cell(NamedTuple):
    """The runs with one choice of settings, and the spread of each of `FIGURES` among them."""

    settings: dict[str, str]
    rows: list[Row]
    spreads: dict[str, Spread | None]


class Best(NamedTuple):
    """The run with the lowest bound, and its certificate after paying for having been picked."""

    row: Row
    certificate: Certificate


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` and `load_sweep` return. Printing it gives the table and the best run.

    Attributes:
      workdir: Its directory.
      rows: Every planned run, with its `settings`, `seed`, `folder` and `status`, and the
        `certificate` that holds of it alone or the `reason` of its failure.
    """

    workdir: pathlib.Path
    rows: tuple[Row, ...]
    _grid: Grid

    @property
    def varied(self) -> list[str]:
        """The names of the settings that are varied."""
        return list(dict.fromkeys(name for row in self.rows for name in row.settings))

    @property
    def cells(self) -> list[Cell]:
        """For each choice of `settings`, its `rows`, and the `spreads` of their figures."""
        groups = collections.defaultdict(list)
        for row in self.rows:
            groups[row.folder.parent].append(row)
        return [
            Cell(rows[0].settings, rows, {name: Spread.of(_each(rows, name)) for name in FIGURES})
            for rows in groups.values()
        ]

    @property
    def best(self) -> Best | None:
        """The best `row`, with a `certificate` that holds although it was picked.

        That has δ/r and δ′/r, for all r planned runs, and is the one in the run's folder. It is
        None if no run has finished, or if picking cannot be paid for: printing says why.
        """
        return None if isinstance(self._picked, str) else self._picked

    def row(self, seed: int, **settings: Any) -> Row:
        """The run with this seed and exactly these varied settings."""
        texts = {name: sweeps.as_text(value) for name, value in settings.items()}
        for row in self.rows:
            if (row.seed, row.settings) == (seed, texts):
                return row
        raise RpbError(f"the sweep has no run with the seed {seed} and the settings {texts}")

    def table(self) -> Rows:
        """The means over seeds as text, the header first."""
        has_test = any(cell.spreads["test_error"] for cell in self.cells)
        titles = {"bound": "B_T", "tightest": "tightest"} | (
            {"test_error": "test"} if has_test else {}
        )
        return [(*self.varied, "runs", *titles.values())] + [
            (
                *(printable(cell.settings.get(name, "–")) for name in self.varied),
                _finished_of(cell.rows),
                *(str(cell.spreads[name] or "–") for name in titles),
            )
            for cell in self.cells
        ]

    def to_markdown(self) -> str:
        """`table` as Markdown."""
        header, *rows = (
            [re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", c) for c in r] for r in self.table()
        )
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def to_latex(self) -> str:
        """`table` as a LaTeX `tabular`, which needs no package."""
        escapes, varied = str.maketrans(_LATEX), len(self.varied)
        header, *rows = ([cell.translate(escapes) for cell in row] for row in self.table())
        header[varied + 1] = "$B_T$"
        first, *others = (" & ".join(row) + r" \\" for row in (header, *rows))
        start = rf"\begin{{tabular}}{{{'l' * varied}{'r' * (len(header) - varied)}}}"
        return "\n".join(
            [start, r"\hline", first, r"\hline", *others, r"\hline", "\\end{tabular}\n"]
        )

    def to_csv(self) -> str:
        """The text of `results.csv`: a line for each run."""
        lines: list[list] = [[*self.varied, "seed", *FIGURES, "status", "reason", "folder"]]
        for row in self.rows:
            folder = row.folder.relative_to(self.workdir).as_posix()
            notes = row.reason or " ".join(
                map(str, row.certificate.alarms if row.certificate else ())
            )
            figures = [getattr(row.certificate, name, None) for name in FIGURES]
            settings = [row.settings.get(name, "") for name in self.varied]
            lines.append([*settings, row.seed, *figures, row.status, notes, folder])
        return _as_csv(lines)

    def stages(self) -> list[tuple[Row, StageRow]]:
        """Every stage of every finished run, with its KL, empirical error, E_t and bounds."""
        return [
            (row, stage)
            for row in self.rows
            if row.certificate
            for stage in list_stages(row.certificate)
        ]

    def stages_to_csv(self) -> str:
        """The text of `stages.csv`: a line for each of `stages`."""
        varied = self.varied
        lines: list[list] = [[*varied, "seed", *StageRow._fields]]
        for row, stage in self.stages():
            lines.append([*(row.settings.get(name, "") for name in varied), row.seed, *stage])
        return _as_csv(lines)

    def remarks(self) -> Iterator[str]:
        """What the table shows, the runs that are missing from it, and which is the best."""
        yield "Means over seeds, ± their standard deviation. A mean is no certificate."
        certificates = [row.certificate for row in self.rows if row.certificate]
        if len({(each.loss, each.unit) for each in certificates}) > 1:
            yield "The runs certify different quantities, each as a part of 1."
        elif certificates:
            yield from units_note(certificates[0], "The table's figures")
        for row in self.rows:
            if row.reason:
                yield f"{_name(row)} failed: {printable(row.reason)}"
            yield from (f"{_name(row)}: {a}" for a in getattr(row.certificate, "alarms", ()))
        if pending := sum(row.status == "pending" for row in self.rows):
            yield f"{pending} of {len(self.rows)} runs have not finished yet."
        if isinstance(picked := self._picked, str):
            yield picked
            return
        row, certificate = picked
        assert row.certificate is not None
        yield (
            f"The lowest bound is that of {_name(row)}, in {row.folder}. To pay for picking it, "
            f"the guarantee below has δ and δ′ divided among all {len(self.rows)} planned runs."
        )
        if not certificate.files:
            yield "The certificate in its folder, from an earlier release, does not pay for that."
        if (
            not certificate.files
            and certificate.serves_untouched != row.certificate.serves_untouched
        ):
            stage = 0 if certificate.serves_untouched else len(certificate.stages)
            yield f"This guarantee is about another classifier than that one: use --stage={stage}."

    def __str__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        closing = closing_words(self.best.certificate) if self.best else []
        return "\n".join([*lines, "", *self.remarks(), *closing])

    def __repr__(self) -> str:
        return f"<Sweep: {_finished_of(self.rows)} runs in {self.workdir}>"

    @functools.cached_property
    def _picked(self) -> Best | str:
        """The best run, or why there is none."""
        finished = [row for row in self.rows if row.certificate]
        if not finished:
            return "No run has finished."
        caution = "Each bound holds on its own, but the lowest is no certificate:"
        if self._grid.is_enlarged:
            return f"{caution} runs were added after the sweep had started."
        row = min(finished, key=lambda row: getattr(row.certificate, "tightest"))  # noqa: B009
        return Best(row, sweeps.paid_for(row.folder, *runs.read(Directory(row.folder))))


def load_sweep(workdir: str | os.PathLike[str]) -> Sweep:
    """Opens a sweep, finished or not. Of its runs, only the best is verified.

    Args:
      workdir: The sweep's directory.
    """
    grid = sweeps.read_grid(directory := Directory.at(workdir))
    return Sweep(directory.path, sweeps.read_rows(directory.path, grid.runs), grid)


def _as_csv(lines: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    # Texts are quoted, so that a spreadsheet that splits at semicolons finds no formula in one.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [inert(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )
    return text.getvalue()


def _each(rows: Sequence[Row], figure: str) -> list[float | None]:
    return [getattr(row.certificate, figure, None) for row in rows]


def _finished_of(rows: Sequence[Row]) -> str:
    finished = sum(row.certificate is not None for row in rows)
    return str(finished) if finished == len(rows) else f"{finished} of {len(rows)}"


def _name(row: Row) -> str:
    pairs = {**row.settings, "seed": row.seed}.items()
    return printable(" ".join(f"{name}={value}" for name, value in pairs))
