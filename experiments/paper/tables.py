"""Writes Tables 1 to 11 from the stored certificates, beside the paper's values."""

import json
import pathlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import app

from experiments import common
from experiments.paper import grid, published

Record = dict[str, Any]


def _compute_frequency(stage: Record, *outcomes: str) -> float:
    """The share of a stage's draws that had one of these outcomes."""
    return sum(stage["counts"][outcome] for outcome in outcomes) / sum(stage["counts"].values())


COLUMNS: dict[str, Callable[[Record], float | None]] = {
    "train": lambda certificate: certificate["train_error"],
    "test": lambda record: record["test_error"],
    "bound": lambda record: record["bound"],
    "tightest": lambda record: record["tightest"],
    "error": lambda stage: _compute_frequency(stage, "posterior_only", "both"),
    "h* error": lambda stage: _compute_frequency(stage, "reference_only", "both"),
    "h* bound": lambda stage: stage["reference_bound"],
    "excess": lambda stage: stage["empirical_excess"],
    "excess bound": lambda stage: stage["excess_bound"],
    "KL/n": lambda stage: stage["kl"] / stage["n_eval"],
}


def read_cells(dataset: str, row: str) -> list[Record]:
    """The stored certificates of one row of the grid, one for each seed that was run."""
    paths = (grid.Cell(dataset, row, seed).result for seed in grid.SEEDS)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def format_mean(values: Sequence[float | None], in_paper: float | None) -> str:
    """Mean ± deviation, with the paper's value in brackets."""
    known = [value for value in values if value is not None]
    ours = f"{statistics.mean(known):.3f}" if known else "–"
    if len(known) > 1:
        ours += f" ± {statistics.stdev(known):.3f}"
    return ours if in_paper is None else f"{ours} [{in_paper:.3f}]"


def format_table(
    title: str, columns: Sequence[str], rows: Sequence[tuple[str, list[Record], Sequence]]
) -> Iterator[str]:
    """Yields a table's lines. A row has its name, its runs' records and the paper's values."""
    columns = (*columns, "tightest")
    yield f"\n## {title}\n\n| | seeds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|"
    for name, records, in_paper in rows:
        pairs = zip(columns, (*in_paper, None), strict=True)
        cells = [
            format_mean([COLUMNS[column](record) for record in records], value)
            for column, value in pairs
        ]
        yield f"| {name} | {len(records) or 'not run'} | {' | '.join(cells)} |"


def format_all_tables() -> Iterator[str]:
    """Yields the lines of the whole page."""
    yield "# The paper's tables\n\nMean ± standard deviation over seeds, and [the paper's mean]."
    yield "Written by `python -m experiments.paper.tables` from the certificates beside this file."
    rows = [
        (f"{dataset} {row}", read_cells(dataset, row), values)
        for dataset, by_row in published.OVERALL.items()
        for row, values in by_row.items()
    ]
    yield from format_table("Table 1", ("train", "test", "bound"), rows)
    for (number, dataset, row), stages in published.STAGES.items():
        runs = read_cells(dataset, row)
        rows = [
            (f"t = {t + 1}", [run["stages"][t] for run in runs], values)
            for t, values in enumerate(stages)
        ]
        yield from format_table(
            f"Table {number}: {dataset} {row}",
            ("excess", "KL/n", "excess bound", "bound", "test"),
            rows,
        )
    for number, (row, columns, *by_dataset) in published.BASELINES.items():
        rows = [
            (dataset, [run["stages"][-1] for run in read_cells(dataset, row)], values)
            for dataset, values in zip(published.OVERALL, by_dataset, strict=True)
        ]
        yield from format_table(f"Table {number}: {row}", columns, rows)


def main(_: list[str]) -> None:
    path = pathlib.Path(common.RESULTS.value, "paper", "tables.md")
    common.write_whole(path, "\n".join(format_all_tables()) + "\n")
    print(f"Wrote {path}")


if __name__ == "__main__":
    app.run(main)
