"""`rpb sweep`: one experiment under many settings and seeds, in one process or in several."""

import os
import pathlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

from rpb_jax.backend import processes
from rpb_jax.base import files
from rpb_jax.base.arguments import convert_argument
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, check_budget
from rpb_jax.commands.sweep_grid import list_sweep_cells
from rpb_jax.commands.sweep_jobs import drop_unset_settings, plan_sweep_runs
from rpb_jax.commands.train import complete_run, make_store
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs
from rpb_jax.engine.config import RunConfig, normalize_settings
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.keywords import DataLike, ModelLike, TrainKeywords
from rpb_jax.engine.setup import set_up
from rpb_jax.engine.workspace import Progress
from rpb_jax.reports import figures
from rpb_jax.reports.sweep import STAGE_HEADER, Sweep, load_sweep
from rpb_jax.reports.sweep_figures import draw_sweep
from rpb_jax.store import sweeps
from rpb_jax.store.directory import BusyError, Directory, DirectoryKind
from rpb_jax.store.sweeps import Grid, format_setting

# How often the tables and the figure are brought up to date while runs finish.
_SECONDS_BETWEEN_RESULTS = 60


class _Shard(NamedTuple):
    """One of `n_shards` processes that divide a sweep. Its `number` counts from 0."""

    number: int
    n_shards: int


@processes.suspend_users_mesh()
def sweep(
    data: DataLike = "mnist_sample",
    model: ModelLike | None = None,
    *,
    workdir: str | os.PathLike[str],
    vary: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]] = ({},),
    seeds: Sequence[int] | None = None,
    shard: str = "0/1",
    progress: Callable[[Progress], None] | None = None,
    **settings: Unpack[TrainKeywords],
) -> Sweep:
    """Calls `train` for every choice of settings and every seed. The same call resumes it.

    All settings are checked before anything trains. A run that fails even so becomes a row with its
    reason, and is tried again by the next call. More values or seeds may be added later; other data
    or shared settings are refused. The default preset is "fast", also for a table.

    Each bound in the tables holds on its own, but the lowest of many does not. So each run's folder
    holds a certificate with δ/r and δ′/r, where r counts every planned run, and `Sweep.best` has
    that one. There is no best run if runs were added later, since they may have been chosen for the
    results so far. For the same reason a second sweep on the same examples voids the guarantee.

    Args:
      data: As for `train`. They are read once.
      model: As for `train`.
      workdir: Gets a run directory `<settings>/seed_<seed>` for each run, `results.csv` with a line
        for each run, `stages.csv` with one for each stage, the table of their means as `results.md`
        and `results.tex`, and its figure as `results.png` and `results.pdf`.
      vary: The values of each setting, such as `{"stages": [2, 4]}`, of which all combinations are
        run; or a list of settings, such as `[{"stages": 2}, {"method": "holdout"}]`. Any argument
        of `train` may be varied, and `dataset` for its data. Where `method` is varied, a setting
        such as `stages` applies only to the methods that take it.
      seeds: The seeds of every choice that does not name its own `seed`; by default 0 alone.
      shard: "i/n" runs every nth run, from the ith on and counting from 0. Shards may run at the
        same time or in any order, in one directory on a file system with working locks.
      progress: As for `train`.
      **settings: Those of `train` that all runs share.
    """
    directory = Directory.at(workdir)
    own_shard = _parse_shard(shard)
    progress = convert_argument("progress", progress, Callable | None)
    shared = drop_unset_settings({**settings, "model": model})
    if "seed" in shared and seeds is not None:
        raise RpbError("seeds takes the place of seed: give one of them")
    seeds = (
        [shared.pop("seed", 0)]
        if seeds is None
        else convert_argument("seeds", seeds, tuple[int, ...])
    )
    stored = sweeps.read_grid(directory) if directory.kind is DirectoryKind.SWEEP else None
    runs = plan_sweep_runs(data, list_sweep_cells(vary, shared), seeds, stored)
    # How the data are read may differ between machines, so only what was read is compared.
    texts = {
        name: format_setting(value)
        for name, value in shared.items()
        if name not in inputs.READ_OPTIONS
    }
    delta, delta_mc = _choose_sweep_deltas(shared)
    grid = Grid(settings=texts, runs=tuple(runs), delta=delta, delta_mc=delta_mc)
    grid = sweeps.register_grid(directory, grid)

    # In the stored order, so that shards agree even if their commands list the values otherwise.
    given_by_folder = {planned.folder: given for planned, given in runs.items()}
    folders = [run.folder for run in grid.runs if run.folder in given_by_folder]
    last_written = time.monotonic()
    for folder in folders[own_shard.number :: own_shard.n_shards]:
        _train_sweep_run(directory.path / folder, given_by_folder[folder], progress, grid)
        if time.monotonic() - last_written > _SECONDS_BETWEEN_RESULTS:
            _write_sweep_results(directory)
            last_written = time.monotonic()
    return _write_sweep_results(directory)


def _write_sweep_results(directory: Directory) -> Sweep:
    """Writes the tables and the figure of all runs so far, and returns the sweep.

    It holds the directory's lock, so that no shard writes an older state over a newer one.
    """
    with directory.lock(wait=True):
        found = load_sweep(directory.path)
        directory.write(sweeps.RESULTS, found.to_csv())
        directory.write(sweeps.MARKDOWN, found.to_markdown())
        directory.write(sweeps.LATEX, found.to_latex())
        if _may_sweep_write(directory.path / sweeps.STAGES, STAGE_HEADER.encode()):
            directory.write(sweeps.STAGES, found.stages_to_csv())
        with figures.use_default_style():
            figure = draw_sweep(found)
            with files.open_replacement(directory.path / sweeps.FIGURE) as file:
                file.write(figures.as_png(figure))
            if _may_sweep_write(directory.path / sweeps.PDF, figures.SOFTWARE.encode()):
                with files.open_replacement(directory.path / sweeps.PDF) as file:
                    file.write(figures.as_pdf(figure))
    return found


def _may_sweep_write(path: pathlib.Path, mark: bytes) -> bool:
    """Whether the file is absent, or contains the bytes `mark` that every sweep writes into it.

    Users make files of these names too: LaTeX turns `results.tex` into `results.pdf`.
    """
    if not path.exists() or (path.is_file() and mark in path.read_bytes()):
        return True
    warn(
        f"{path} was not written by the sweep, so it is left as it is. Move it to get the sweep's."
    )
    return False


def _train_sweep_run(
    folder: pathlib.Path, given: Given, progress: Callable[[Progress], None] | None, grid: Grid
) -> None:
    """Trains or resumes one run of the grid. A failure is noted in its folder, and not raised."""
    # A run's δ is divided among all planned runs, so that the best may be picked. That does not
    # hold once runs were added later.
    paying = None if grid.is_enlarged else grid.share_budget
    reason = None
    try:
        store = make_store(folder, progress)
        setup = store.resume(given) or set_up(given, paying=paying)
        with store.open(setup):
            complete_run(setup, store)
    except BusyError:
        return  # Another shard has it, and will record how it went.
    except RpbError as error:
        reason = str(error)
    except Exception as error:
        # A run holds the user's code, and may fail in any way.
        reason = f"{type(error).__name__}: {error}"
    sweeps.note_outcome(folder, reason)


def _parse_shard(shard: object) -> _Shard:
    """Parses a text such as "0/4"."""
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(shard))
    if not match or int(match[1]) >= int(match[2]):
        raise RpbError(f"shard must be i/n with 0 <= i < n, such as 0/4, not {shard!r}")
    return _Shard(number=int(match[1]), n_shards=int(match[2]))


def _choose_sweep_deltas(shared: Mapping[str, Any]) -> tuple[float, float]:
    """Returns the δ and δ′ of the whole sweep: those that its runs share, or else the defaults.

    They are the probabilities of failure that are divided among the runs.
    """
    config = shared.get("config", RunConfig())
    settings = vars(config) | normalize_settings(shared)
    delta = settings["delta"] or DELTA
    delta_mc = settings["delta_mc"] or DELTA_MC
    check_budget(delta, delta_mc)
    return float(delta), float(delta_mc)
