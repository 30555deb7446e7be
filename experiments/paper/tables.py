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


def _frequency(stage: Record, *outcomes: str) -> float:
    return sum(stage["counts"][outcome] for outcome in outcomes) / sum(stage["counts"].values())


COLUMNS: dict[str, Callable[[Record], float | None]] = {
    "train": lambda certificate: certificate["train_error"],
    "test": lambda record: record["test_error"],
    "bound": lambda record: record["bound"],
    "tightest": lambda record: record["tightest"],
    "error": lambda stage: _frequency(stage, "posterior_only", "both"),
    "h* error": lambda stage: _frequency(stage, "reference_only", "both"),
    "h* bound": lambda stage: stage["reference_bound"],
    "excess": lambda stage: stage["empirical_excess"],
    "excess bound": lambda stage: stage["excess_bound"],
    "KL/n": lambda stage: stage["kl"] / stage["n_eval"],
}


def stored(dataset: str, row: str) -> list[Record]:
    paths = (grid.Cell(dataset, row, seed).result for seed in grid.SEEDS)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def entry(values: Sequence[float | None], in_paper: float | None) -> str:
    """Mean ± deviation, with the paper's value in brackets."""
    known = [value for value in values if value is not None]
    ours = f"{statistics.mean(known):.3f}" if known else "–"
    ours += f" ± {statistics.stdev(known):.3f}" if len(known) > 1 else ""
    return ours if in_paper is None else f"{ours} [{in_paper:.3f}]"


def table(
    title: str, columns: Sequence[str], rows: Sequence[tuple[str, list[Record], Sequence]]
) -> Iterator[str]:
    columns = (*columns, "tightest")
    yield f"\n## {title}\n\n| | seeds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|"
    for name, records, in_paper in rows:
        pairs = zip(columns, (*in_paper, None), strict=True)
        cells = [
            entry([COLUMNS[column](record) for record in records], value) for column, value in pairs
        ]
        yield f"| {name} | {len(records) or 'not run'} | {' | '.join(cells)} |"


def all_tables() -> Iterator[str]:
    yield "# The paper's tables\n\nMean ± standard deviation over seeds, and [the paper's mean]."
    yield "Written by `python -m experiments.paper.tables` from the certificates beside this file."
    rows = [
        (f"{dataset} {row}", stored(dataset, row), values)
        for dataset, by_row in published.OVERALL.items()
        for row, values in by_row.items()
    ]
    yield from table("Table 1", ("train", "test", "bound"), rows)
    for (number, dataset, row), stages in published.STAGES.items():
        runs = stored(dataset, row)
        rows = [
            (f"t = {t + 1}", [run["stages"][t] for run in runs], values)
            for t, values in enumerate(stages)
        ]
        yield from table(
            f"Table {number}: {dataset} {row}",
            ("excess", "KL/n", "excess bound", "bound", "test"),
            rows,
        )
    for number, (row, columns, *by_dataset) in published.BASELINES.items():
        rows = [
            (dataset, [run["stages"][-1] for run in stored(dataset, row)], values)
            for dataset, values in zip(published.OVERALL, by_dataset, strict=True)
        ]
        yield from table(f"Table {number}: {row}", columns, rows)


def main(_: list[str]) -> None:
    path = pathlib.Path(common.RESULTS.value, "paper", "tables.md")
    common.write_whole(path, "\n".join(all_tables()) + "\n")
    print(f"Wrote {path}")


if __name__ == "__main__":
    app.run(main)
