"""Measures the time and memory of `rpb compare` on large CSV files of stored answers."""

import pathlib
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
from absl import app, flags

from experiments import common
from experiments.processes import measure_command

_ROWS = flags.DEFINE_integer("pool_rows", 10_000_000, "The rows of the larger pool.")
_BLOCK = 250_000
_CLASSES = pa.array(["repaid", "late", "default"])
_DISAGREEMENT = 0.03
_LABELS = 1000
_VERDICTS = (0, 3, 4)


def write_pool(path: pathlib.Path, rows: int) -> None:
    """In blocks, since a child's peak memory starts from that of this process."""
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for start in range(0, rows, _BLOCK):
            ids = np.arange(start, min(start + _BLOCK, rows))
            old = rng.choice(3, len(ids), p=[0.9, 0.07, 0.03])
            new = (old + (rng.random(len(ids)) < _DISAGREEMENT)) % 3
            columns = {
                "id": ids,
                "amount": rng.lognormal(7, 1, len(ids)).round(2),
                "region": rng.integers(20, size=len(ids)),
                "old": _CLASSES.take(old),
                "new": _CLASSES.take(new),
            }
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def enter_labels(path: pathlib.Path) -> None:
    """Fills in the first labels. What they are does not change the cost."""
    path.write_text(path.read_text().replace(',"",', ',"late",', _LABELS))


def measure_pool(rows: int) -> dict[str, object]:
    """The call that writes the rows to label, and the one that reads their labels."""
    with tempfile.TemporaryDirectory() as folder:
        pool = pathlib.Path(folder, "pool.csv")
        sheet = pathlib.Path(folder, "to_label.csv")
        write_pool(pool, rows)
        places = [f"--workdir={folder}/comparison", f"--dataset={pool}"]
        shared = ["compare", *places, "--old=old", "--new=new"]
        first = measure_command([*shared, f"--output={sheet}"], _VERDICTS)
        enter_labels(sheet)
        later = measure_command([*shared, f"--labels_file={sheet}"], _VERDICTS)
        megabytes = round(pool.stat().st_size / 1e6)
    return {"rows": rows, "megabytes": megabytes, "first call": first, "with labels": later}


def main(_: list[str]) -> None:
    results = common.Results("replacement/cost")
    results.entry("smaller pool", lambda: measure_pool(_ROWS.value // 10))
    results.entry("larger pool", lambda: measure_pool(_ROWS.value))
    results.entry("machine", common.machine)


if __name__ == "__main__":
    app.run(main)
