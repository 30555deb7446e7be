"""One experiment under many settings and seeds, in one process or in several shards."""

import itertools
import os
import pathlib
import re
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rpb_jax.backend import processes
from rpb_jax.base import files
from rpb_jax.base.arguments import as_whole, checked
from rpb_jax.base.errors import DoubtsError, RpbError, RpbWarning
from rpb_jax.base.records import as_plain
from rpb_jax.certificates.ledger import DELTA, DELTA_MC, check_budget
from rpb_jax.commands.sweep_grid import Choice, Settings, describe_choices, list_choices
from rpb_jax.commands.train import complete, store_at
from rpb_jax.data import Dataset
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs
from rpb_jax.engine.config import RunConfig, normalized
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.setup import set_up
from rpb_jax.engine.workspace import Progress
from rpb_jax.reports import figures
from rpb_jax.reports.sweep import STAGE_HEADER, Sweep, load_sweep
from rpb_jax.store import sweeps, upgrade
from rpb_jax.store.directory import BusyError, Directory, Kind
from rpb_jax.store.sweeps import Grid, Planned, as_text

_SECONDS_BETWEEN_RESULTS = 60


@processes.without_users_mesh()
def sweep(
    data: Any = "mnist_sample",
    model: Any = None,
    *,
    workdir: str | os.PathLike[str],
    vary: Mapping[str, Sequence[Any]] | Sequence[Settings] = ({},),
    seeds: Sequence[int] | None = None,
    shard: str = "0/1",
    progress: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Sweep:
    """Calls `train` for every choice of settings and every seed. The same call resumes it.

    All settings are checked before anything trains. A run that fails even so becomes a row with its
    reason, and is tried again by the next call.

    Args:
      data: As for `train`. They are read once.
      model: As for `train`.
      workdir: Gets a folder for each run, `results.csv` with a line for each run, `stages.csv`
        with one for each stage, and the table and figure of their means.
      vary: The values of each setting, such as `{"stages": [2, 4]}`, of which all combinations are
        run; or a list of settings, such as `[{"stages": 2}, {"method": "holdout"}]`. Any argument
        of `train` may be varied, and `dataset` for its data. Where `method` is varied, a setting
        such as `stages` applies only to the methods that take it.
      seeds: The seeds of every choice that does not name its own `seed`; by default 0 alone.
      shard: "i/n" runs every nth run, from the ith on and counting from 0. Shards may run at the
        same time or in any order.
      progress: As for `train`.
      **settings: Those of `train` that all runs share.
    """
    directory, (index, count) = Directory.at(workdir), _parsed_shard(shard)
    progress = checked("progress", progress, Callable | None)
    shared = _given(settings | {"model": model})
    if "seed" in shared and seeds is not None:
        raise RpbError("seeds takes the place of seed: give one of them")
    seeds = [shared.pop("seed", 0)] if seeds is None else checked("seeds", seeds, tuple[int, ...])
    stored = sweeps.read_grid(directory) if directory.kind is Kind.SWEEP else None
    jobs = _jobs(data, list_choices(vary, shared), seeds, stored)
    # How the data are read may differ between machines. What was read is compared.
    texts = {n: as_text(value) for n, value in shared.items() if n not in inputs.READ_OPTIONS}
    grid = Grid(settings=texts, runs=tuple(jobs), **_budget(shared))
    grid = sweeps.register(directory, grid)

    # In the stored order, so that shards agree even if their commands list the values otherwise.
    by_folder = {planned.folder: given for planned, given in jobs.items()}
    asked = [run.folder for run in grid.runs if run.folder in by_folder]
    written = time.monotonic()
    for folder in asked[index::count]:
        _run(directory.path / folder, by_folder[folder], progress, grid)
        if time.monotonic() - written > _SECONDS_BETWEEN_RESULTS:
            _write_results(directory)
            written = time.monotonic()
    return _write_results(directory)


def _write_results(directory: Directory) -> Sweep:
    """Under the directory's lock, so that no shard writes an older state over a newer one."""
    with directory.locked(wait=True):
        found = load_sweep(directory.path)
        directory.write(sweeps.RESULTS, found.to_csv())
        directory.write(sweeps.MARKDOWN, found.to_markdown())
        directory.write(sweeps.LATEX, found.to_latex())
        if _may_write(directory.path / sweeps.STAGES, STAGE_HEADER.encode()):
            directory.write(sweeps.STAGES, found.stages_to_csv())
        with figures.plain_style():
            figure = figures.sweep(found)
            with files.replacing(directory.path / sweeps.FIGURE) as file:
                file.write(figures.as_png(figure))
            if _may_write(directory.path / sweeps.PDF, figures.SOFTWARE.encode()):
                with files.replacing(directory.path / sweeps.PDF) as file:
                    file.write(figures.as_pdf(figure))
    return found


def _may_write(path: pathlib.Path, mark: bytes) -> bool:
    """Whether the file is absent, or has the mark that shows that a sweep wrote it.

    Users make files of these names too: LaTeX turns `results.tex` into `results.pdf`.
    """
    if not path.exists() or (path.is_file() and mark in path.read_bytes()):
        return True
    warn(
        f"{path} was not written by the sweep, so it is left as it is. Move it to get the sweep's."
    )
    return False


def _run(
    folder: pathlib.Path, given: Given, progress: Callable[[Progress], None] | None, grid: Grid
) -> None:
    reason, paying = None, None if grid.is_enlarged else grid.paying
    try:
        store = store_at(folder, progress)
        setup = store.resumed(given) or set_up(given, paying=paying)
        with store.opened(setup):
            complete(setup, store)
    except BusyError:
        return  # Another shard has it, and will record how it went.
    except Exception as error:
        # A run holds the user's code, and may fail in any way.
        reason = str(error) if isinstance(error, RpbError) else f"{type(error).__name__}: {error}"
    sweeps.note_outcome(folder, reason)


def _parsed_shard(shard: Any) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(shard))
    if not found or int(found[1]) >= int(found[2]):
        raise RpbError(f"shard must be i/n with 0 <= i < n, such as 0/4, not {shard!r}")
    return int(found[1]), int(found[2])


def _jobs(
    data: Any,
    choices: list[Choice],
    seeds: Sequence[int],
    stored: Grid | None,
) -> dict[Planned, Given]:
    """What each planned run is given. Refuses a setting that one of them would refuse."""
    if not seeds:
        raise RpbError("seeds must list at least one seed")
    datasets: dict[tuple, Dataset] = {}
    jobs: dict[Planned, Given] = {}
    for choice, texts in zip(choices, describe_choices(choices), strict=True):
        own_seeds = [choice.varied["seed"]] if "seed" in choice.varied else seeds
        arguments = choice.shared | _given(choice.varied)
        if "config" not in arguments:
            arguments.setdefault("preset", "fast")  # For a table too.
        try:
            dataset = _read(arguments.pop("dataset", data), arguments, datasets)
            given = inputs.read(dataset, arguments.pop("model", None), arguments, None)
            if stored is not None:
                given = given._replace(copy_rule=upgrade.copy_rule_of(stored.format_version))
            decided = _decided(given.changed(seed=own_seeds[0]), stored is not None)
            for seed in own_seeds:
                planned = Planned(texts, as_whole("seed", seed, least=0), decided)
                if planned in jobs:
                    raise RpbError(f"the run with seed {seed} is listed twice")
                jobs[planned] = given.changed(seed=seed)
        except RpbError as error:
            where = " ".join(f"{name}={text}" for name, text in texts.items())
            raise RpbError(f"with {where}: {error}" if where else str(error)) from error
    return jobs


def _read(data: Any, arguments: dict[str, Any], known: dict[tuple, Dataset]) -> Dataset:
    """Takes the options for reading out of `arguments`, and reads data that are not yet known."""
    options = inputs.pop_given(arguments, inputs.READ_OPTIONS)
    declared = arguments.get("never_saw_data", False)
    model = inputs.as_model(arguments.get("model"), never_saw_data=declared)
    # Only a user's own model has a say in how data are read. All of these outlive the sweep.
    own = None if model.is_built_in else model.definition
    sources = data, own, model.never_saw_data, *itertools.chain(*sorted(options.items()))
    key = tuple(each if isinstance(each, str | os.PathLike) else id(each) for each in sources)
    if key not in known:
        known[key] = inputs.as_dataset(data, options, model=model)
    return known[key]


def _decided(given: Given, is_stored: bool) -> dict[str, Any]:
    """Decides all of a run that needs no training, and gives what its seeds have in common."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RpbWarning)  # The run itself will give them.
        draft = set_up(given, is_draft=True)
    if draft.sample.doubts and not is_stored:
        raise DoubtsError(draft.sample.doubts)
    manifest = as_plain(draft.manifest)
    compared = ("fingerprints", "loss", "learner", "learner_fields")
    about = {name: manifest[name] for name in compared}
    return about | manifest["config"] | {"model": manifest["model"], "seed": None}


def _budget(shared: Settings) -> dict[str, Any]:
    """The δ and δ′ of the whole sweep: those that its runs share, or else the defaults."""
    given = vars(shared.get("config", RunConfig())) | normalized(shared)
    budget = {"delta": given["delta"] or DELTA, "delta_mc": given["delta_mc"] or DELTA_MC}
    check_budget(**budget)
    return {name: float(value) for name, value in budget.items()}


def _given(settings: Settings) -> dict[str, Any]:
    # For prior_std, None is a value: a σ₀ of its own for each array.
    return {n: value for n, value in settings.items() if value is not None or n == "prior_std"}
