"""What a sweep found: its rows, their means over seeds, and what may be said of the best run."""

import collections
import dataclasses
import functools
import os
import pathlib
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rpb_jax.base.errors import RpbError, make_printable
from rpb_jax.certificates.base_certificate import Rows, closing_words, state_scaling
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.reports import table_formats
from rpb_jax.reports.sweep_stages import StageRow, list_stages
from rpb_jax.store import runs, sweeps
from rpb_jax.store.directory import Directory
from rpb_jax.store.sweeps import Grid, Row
from rpb_jax.store.targets import read_run_target

# The fields of a certificate that a sweep averages, each with its header in the table of means.
_FIGURE_HEADERS = {"bound": "B_T", "tightest": "tightest", "test_error": "test"}
# Part of the first line of `stages.csv`, by which an earlier one is recognised.
STAGE_HEADER = ",".join(f'"{name}"' for name in StageRow._fields)


class Spread(NamedTuple):
    """The mean over seeds, and the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        """The spread of the values that are not None; None if there are none."""
        known = [value for value in values if value is not None]
        if not known:
            return None
        deviation = statistics.stdev(known) if len(known) > 1 else None
        return cls(statistics.fmean(known), deviation)

    def __str__(self) -> str:
        if self.deviation is None:
            return f"{self.mean:.4f}"
        return f"{self.mean:.4f} ± {self.deviation:.4f}"


class Cell(NamedTuple):
    """The runs of a sweep that differ in the seed alone.

    Attributes:
      settings: Their varied settings, as text.
      rows: The runs.
      spreads: That of "bound", "tightest" and "test_error"; None where no run has the figure.
    """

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

    The tables give each run's figures at the whole of δ and δ′, for comparing settings. Each holds
    on its own, but the lowest of many does not: use `best` for that.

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
        rows_by_settings = collections.defaultdict(list)
        for row in self.rows:
            rows_by_settings[row.folder.parent].append(row)
        cells = []
        for rows in rows_by_settings.values():
            spreads = {}
            for name in _FIGURE_HEADERS:
                spreads[name] = Spread.of([_get_figure(row, name) for row in rows])
            cells.append(Cell(rows[0].settings, rows, spreads))
        return cells

    @property
    def shown_figures(self) -> list[str]:
        """The keys of `Cell.spreads` that the table and the plot show."""
        certificates = self._certificates
        # A hold-out has no B_T beside its one bound.
        are_holdouts = bool(certificates) and all(each.is_holdout for each in certificates)
        names = ["tightest"] if are_holdouts else ["bound", "tightest"]
        if any(each.test_error is not None for each in certificates):
            names.append("test_error")
        return names

    @functools.cached_property
    def best(self) -> Best | None:
        """The best `row`, with a `certificate` that holds although it was picked.

        That has δ/r and δ′/r, for all r planned runs, and is the one in the run's folder. It is
        None if no run has finished. It is None too if runs were added after the sweep had started,
        since they may have been chosen for the results so far.
        """
        finished = [row for row in self.rows if row.certificate]
        if not finished or self._grid.is_enlarged:
            return None
        bounds = [certificate.tightest for certificate in self._certificates]
        row = finished[bounds.index(min(bounds))]
        manifest, evidence, certificate = runs.read_run_records(Directory(row.folder))
        return Best(row, sweeps.certify_as_picked(row.folder, manifest, evidence, certificate))

    def row(self, seed: int, **settings: object) -> Row:
        """The run with this seed and exactly these varied settings."""
        texts = {name: sweeps.format_setting(value) for name, value in settings.items()}
        for row in self.rows:
            if row.seed == seed and row.settings == texts:
                return row
        raise RpbError(f"the sweep has no run with the seed {seed} and the settings {texts}")

    def table(self) -> Rows:
        """The means over seeds as text, the header first."""
        varied = self.varied
        figures = self.shown_figures
        table = [(*varied, "runs", *(_FIGURE_HEADERS[name] for name in figures))]
        for cell in self.cells:
            settings = [make_printable(cell.settings.get(name, "–")) for name in varied]
            spreads = [str(cell.spreads[name] or "–") for name in figures]
            table.append((*settings, _describe_finished_count(cell.rows), *spreads))
        return table

    def to_markdown(self) -> str:
        """`table` as Markdown: the text of `results.md`."""
        return table_formats.format_markdown(self.table())

    def to_latex(self) -> str:
        """`table` as a LaTeX `tabular`, which needs no package: the text of `results.tex`."""
        return table_formats.format_latex(self.table(), text_columns=len(self.varied))

    def to_csv(self) -> str:
        """The text of `results.csv`: a line for each run.

        After the varied settings come `seed`, `bound`, `tightest`, `test_error`, `status`, the
        `reason` of a failure or else any alarms, and the run's `folder`.
        """
        varied = self.varied
        lines: list[list[object]] = [
            [*varied, "seed", *_FIGURE_HEADERS, "status", "reason", "folder"]
        ]
        for row in self.rows:
            settings = [row.settings.get(name, "") for name in varied]
            figures = [_get_figure(row, name) for name in _FIGURE_HEADERS]
            reason = row.reason or " ".join(_list_alarm_texts(row))
            folder = row.folder.relative_to(self.workdir).as_posix()
            lines.append([*settings, row.seed, *figures, row.status, reason, folder])
        return table_formats.format_safe_csv(lines)

    def stages(self) -> list[tuple[Row, StageRow]]:
        """Every stage of every finished run, with its KL, empirical error, E_t and bounds."""
        pairs = []
        for row in self.rows:
            if row.certificate:
                pairs += [(row, stage) for stage in list_stages(row.certificate)]
        return pairs

    def stages_to_csv(self) -> str:
        """The text of `stages.csv`: the varied settings, the seed and each of `stages`."""
        varied = self.varied
        lines: list[list[object]] = [[*varied, "seed", *StageRow._fields]]
        for row, stage in self.stages():
            settings = [row.settings.get(name, "") for name in varied]
            lines.append([*settings, row.seed, *stage])
        return table_formats.format_safe_csv(lines)

    def remarks(self) -> Iterator[str]:
        """Sentences on what the table shows, the runs that are missing from it, and the best."""
        yield "Means over seeds, ± their standard deviation. A mean is no certificate."
        certificates = self._certificates
        if len({(each.loss, each.unit) for each in certificates}) > 1:
            yield "The runs certify different quantities, each as a part of 1."
        elif certificates:
            yield from state_scaling(certificates[0], "The table's figures")
        for row in self.rows:
            if row.reason:
                yield f"{_name_run(row)} failed: {make_printable(row.reason)}"
            for alarm in _list_alarm_texts(row):
                yield f"{_name_run(row)}: {alarm}"
        pending = sum(row.status == "pending" for row in self.rows)
        if pending:
            yield f"{pending} of {len(self.rows)} runs have not finished yet."
        yield from self._describe_best()

    def __str__(self) -> str:
        lines = [*table_formats.align_columns(self.table(), str.ljust), "", *self.remarks()]
        if self.best is not None:
            row, certificate = self.best
            lines += closing_words(certificate, read_run_target(row.folder, certificate.classes))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Sweep: {_describe_finished_count(self.rows)} runs in {self.workdir}>"

    @property
    def _certificates(self) -> list[Certificate]:
        """Those of the finished runs, each as it holds alone."""
        return [row.certificate for row in self.rows if row.certificate]

    def _describe_best(self) -> Iterator[str]:
        """Which run is the best and what picking it costs, or why none may be picked."""
        if not self._certificates:
            yield "No run has finished."
            return
        if self.best is None:
            yield (
                "Each bound holds on its own, but the lowest is no certificate: runs were added "
                "after the sweep had started."
            )
            return
        row, certificate = self.best
        assert row.certificate is not None
        yield (
            f"The lowest bound is that of {_name_run(row)}, in {row.folder}. To pay for picking "
            f"it, the guarantee below has δ and δ′ divided among all {len(self.rows)} planned runs."
        )
        is_stored_in_folder = bool(certificate.files)
        if is_stored_in_folder:
            return
        yield "The certificate in its folder, from an earlier release, does not pay for that."
        if certificate.serves_untouched != row.certificate.serves_untouched:
            stage = 0 if certificate.serves_untouched else len(certificate.stages)
            yield f"This guarantee is about another classifier than that one: use --stage={stage}."


def load_sweep(workdir: str | os.PathLike[str]) -> Sweep:
    """Opens a sweep, finished or not. Of its runs, only the best is verified.

    Args:
      workdir: The sweep's directory.
    """
    directory = Directory.at(workdir)
    grid = sweeps.read_grid(directory)
    return Sweep(directory.path, sweeps.read_sweep_rows(directory.path, grid.runs), grid)


def _get_figure(row: Row, name: str) -> float | None:
    """A field of the run's certificate; None if the run has not finished."""
    return None if row.certificate is None else getattr(row.certificate, name)


def _list_alarm_texts(row: Row) -> list[str]:
    return [str(alarm) for alarm in row.certificate.alarms] if row.certificate else []


def _describe_finished_count(rows: Sequence[Row]) -> str:
    """How many of these runs have finished: "3" if all have, and otherwise "2 of 3"."""
    finished = sum(row.certificate is not None for row in rows)
    return str(finished) if finished == len(rows) else f"{finished} of {len(rows)}"


def _name_run(row: Row) -> str:
    """A run by its varied settings and its seed, as in "stages=2 seed=0"."""
    settings = {**row.settings, "seed": row.seed}
    return make_printable(" ".join(f"{name}={value}" for name, value in settings.items()))
