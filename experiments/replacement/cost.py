"""Measures the time and memory of `rpb compare` on large CSV files of stored answers."""

import pathlib
import tempfile

import numpy as np
import pyarrow as pa
from absl import app, flags

from experiments import command_cost, common
from experiments.command_cost import CLASSES, measure_command

_ROWS = flags.DEFINE_integer("pool_rows", 10_000_000, "The rows of the larger pool.")
_DISAGREEMENT = 0.03
_LABELS = 1000
_VERDICT_STATUSES = (0, 3, 4)


def draw_pool_rows(rng: np.random.Generator, row_numbers: np.ndarray) -> pa.Table:
    """Draws two models' answers, and two columns that a labeller would see."""
    n = len(row_numbers)
    old = command_cost.draw_classes(rng, n)
    new = command_cost.change_classes(rng, old, rate=_DISAGREEMENT)
    columns = {
        "id": row_numbers,
        "amount": rng.lognormal(7, 1, n).round(2),
        "region": rng.integers(20, size=n),
        "old": CLASSES.take(old),
        "new": CLASSES.take(new),
    }
    return pa.table(columns)


def enter_labels(path: pathlib.Path) -> None:
    """Fills in the first labels. What they are does not change the cost."""
    path.write_text(path.read_text().replace(',"",', ',"late",', _LABELS))


def measure_pool(rows: int) -> dict[str, object]:
    """Measures the call that writes the rows to label, and the one that reads their labels."""
    with tempfile.TemporaryDirectory() as folder:
        pool = pathlib.Path(folder, "pool.csv")
        sheet = pathlib.Path(folder, "to_label.csv")
        command_cost.write_large_csv(pool, rows, draw_pool_rows)
        places = [f"--workdir={folder}/comparison", f"--dataset={pool}"]
        shared = ["compare", *places, "--old=old", "--new=new"]
        first = measure_command([*shared, f"--output={sheet}"], _VERDICT_STATUSES)
        enter_labels(sheet)
        later = measure_command([*shared, f"--labels_file={sheet}"], _VERDICT_STATUSES)
        megabytes = round(pool.stat().st_size / 1e6)
    return {
        "rows": rows,
        "megabytes": megabytes,
        "first call": first.to_json(),
        "with labels": later.to_json(),
    }


def main(_: list[str]) -> None:
    results = common.Results("replacement/cost")
    results.read_or_compute("smaller pool", lambda: measure_pool(_ROWS.value // 10))
    results.read_or_compute("larger pool", lambda: measure_pool(_ROWS.value))
    results.read_or_compute("machine", common.describe_machine)


if __name__ == "__main__":
    app.run(main)
