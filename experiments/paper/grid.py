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


def choose_cells(pattern: str, shard: str) -> list[Cell]:
    """The cells that the flags name: seed by seed, so that a part of the grid covers every row."""
    index, _, count = shard.partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        raise app.UsageError(f"--shard must be I/N with 0 <= I < N, not {shard}.")
    grid = itertools.product(SEEDS, common.DATA_DIRS, ROWS)
    cells = [Cell(dataset, row, seed) for seed, dataset, row in grid]
    try:
        matching = [cell for cell in cells if re.search(pattern, cell.name)]
    except re.error as error:
        raise app.UsageError(f"--cells is no regular expression: {error}.") from error
    if not matching:
        raise app.UsageError(f"--cells={pattern} matches no cell; --list shows their names.")
    return matching[int(index) :: int(count)]


def load_published(name: str) -> rpb_jax.data.Dataset:
    """Loads the data set. Refuses a part of it, or the other one, whose files are named alike."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", rpb_jax.RpbWarning)
        try:
            return common.load(name)
        except (rpb_jax.RpbError, rpb_jax.RpbWarning) as error:
            cause = str(error).replace("--data_dir", f"--{common.DATA_DIRS[name].name}")
            raise app.UsageError(cause) from error


def run_cells(dataset: str, cells: list[Cell]) -> None:
    """Sweeps these cells of one data set, and stores the certificate of each that is finished."""
    settings_by_cell = {cell: ROWS[cell.row] | {"seed": cell.seed} for cell in cells}
    workdir = pathlib.Path(_WORKDIRS.value, dataset)
    vary = list(settings_by_cell.values())
    sweep = rpb_jax.sweep(load_published(dataset), workdir=workdir, vary=vary)
    for cell, settings in settings_by_cell.items():
        row = sweep.row(**settings)
        if row.certificate is None:
            print(cell.name, row.reason or "is being run by another process", flush=True)
        else:
            common.write_whole(cell.result, row.certificate.to_json())


def main(_: list[str]) -> int:
    cells = choose_cells(_CELLS.value, _SHARD.value)
    for cell in cells:
        print(cell.name, "done" if cell.result.exists() else "to do", flush=True)
    if _LIST.value:
        return 0
    for dataset in common.DATA_DIRS:
        left = [cell for cell in cells if cell.dataset == dataset and not cell.result.exists()]
        if left:
            run_cells(dataset, left)
    return 0 if all(cell.result.exists() for cell in cells) else 1


if __name__ == "__main__":
    app.run(main)
