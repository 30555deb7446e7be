"""Sweeps the paper's grid, or a part of it. Finished cells are skipped and broken ones resumed."""

import itertools
import pathlib
import re
import warnings
from typing import Any, NamedTuple

from absl import app, flags

import rpb_jax
from experiments import common

_CELLS = flags.DEFINE_string("cells", "", "A regular expression for the cells' names.")
_SHARD = flags.DEFINE_string("shard", "0/1", "I/N: of the chosen cells, every Nth from the Ith on.")
_WORKDIRS = flags.DEFINE_string("workdirs", "runs/paper", "Folder for the cells' run directories.")
_LIST = flags.DEFINE_bool("list", False, "Only list the chosen cells and whether they are done.")

ROWS: dict[str, dict[str, Any]] = {
    "uninformed": {"preset": "paper", "method": "uninformed"},
    "informed": {"preset": "paper", "method": "informed"},
    "informed_excess": {"preset": "paper", "method": "informed_excess"},
    "T2": {"preset": "paper", "stages": 2},
    "T4": {"preset": "paper", "stages": 4},
    "T6": {"preset": "paper", "stages": 6},
    "neurips_T8": {"preset": "neurips", "stages": 8},
}
SEEDS = range(5)


class Cell(NamedTuple):
    """One run. There is no flag that shortens it, so a stored cell is always a full one."""

    dataset: str
    row: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.row}_seed{self.seed}"

    @property
    def result(self) -> pathlib.Path:
        return pathlib.Path(common.RESULTS.value, "paper", f"{self.name}.json")


def chosen(pattern: str, shard: str) -> list[Cell]:
    """Seed by seed, so that a part of the grid covers every row first."""
    index, _, count = shard.partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        raise app.UsageError(f"--shard must be I/N with 0 <= I < N, not {shard}.")
    cells = (
        Cell(d, row, seed) for seed, d, row in itertools.product(SEEDS, common.DATA_DIRS, ROWS)
    )
    try:
        matching = [cell for cell in cells if re.search(pattern, cell.name)]
    except re.error as error:
        raise app.UsageError(f"--cells is no regular expression: {error}.") from error
    if not matching:
        raise app.UsageError(f"--cells={pattern} matches no cell; --list shows their names.")
    return matching[int(index) :: int(count)]


def published_data(name: str) -> rpb_jax.data.Dataset:
    """Refuses a part of the data set, or the other one, which has the same file names."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", rpb_jax.RpbWarning)
        try:
            return common.load(name)
        except (rpb_jax.RpbError, rpb_jax.RpbWarning) as error:
            cause = str(error).replace("--data_dir", f"--{common.DATA_DIRS[name].name}")
            raise app.UsageError(cause) from error


def main(_: list[str]) -> int:
    cells = chosen(_CELLS.value, _SHARD.value)
    for cell in cells:
        print(cell.name, "done" if cell.result.exists() else "to do", flush=True)
    left = [cell for cell in cells if not (_LIST.value or cell.result.exists())]
    for dataset in dict.fromkeys(cell.dataset for cell in left):
        runs = {c: ROWS[c.row] | {"seed": c.seed} for c in left if c.dataset == dataset}
        workdir = pathlib.Path(_WORKDIRS.value, dataset)
        found = rpb_jax.sweep(published_data(dataset), workdir=workdir, vary=list(runs.values()))
        for cell, settings in runs.items():
            row = found.row(**settings)
            if row.certificate is None:
                print(cell.name, row.reason or "is being run by another process", flush=True)
            else:
                common.write_whole(cell.result, row.certificate.to_json())
    return int(not all(cell.result.exists() for cell in left))


if __name__ == "__main__":
    app.run(main)
