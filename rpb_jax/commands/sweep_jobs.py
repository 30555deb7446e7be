"""Turns a sweep's grid into the arguments of its runs, and checks them before anything trains."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from rpb_jax.base.arguments import as_whole
from rpb_jax.base.errors import DoubtsError, RpbError, RpbWarning
from rpb_jax.base.records import as_plain
from rpb_jax.commands.sweep_grid import SweepCell, describe_cells
from rpb_jax.data import Dataset
from rpb_jax.engine import inputs
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.keywords import DataLike
from rpb_jax.engine.setup import set_up
from rpb_jax.store import upgrade
from rpb_jax.store.sweeps import Grid, PlannedRun


def plan_sweep_runs(
    data: DataLike, cells: Sequence[SweepCell], seeds: Sequence[int], stored: Grid | None
) -> dict[PlannedRun, Given]:
    """Returns each planned run with what it is given. Refuses what any of them would refuse.

    Args:
      data: The data of every cell that names no `dataset` of its own. Each is read once.
      cells: The settings of each cell of the grid.
      seeds: The seeds of every cell that names no `seed` of its own.
      stored: The grid that the directory holds already, if the sweep is resumed.
    """
    if not seeds:
        raise RpbError("seeds must list at least one seed")
    datasets: dict[tuple, Dataset] = {}
    runs: dict[PlannedRun, Given] = {}
    for cell, texts in zip(cells, describe_cells(cells), strict=True):
        cell_seeds = [cell.varied["seed"]] if "seed" in cell.varied else seeds
        try:
            given = _read_cell_arguments(data, cell, datasets)
            if stored is not None:
                given = given._replace(copy_rule=upgrade.find_copy_rule(stored.format_version))
            decided = _decide_run(
                given.with_settings(seed=cell_seeds[0]), is_stored=stored is not None
            )
            for seed in cell_seeds:
                planned = PlannedRun(texts, as_whole("seed", seed, least=0), decided)
                if planned in runs:
                    raise RpbError(f"the run with seed {seed} is listed twice")
                runs[planned] = given.with_settings(seed=seed)
        except DoubtsError:  # They are about the data, whatever the settings.
            raise
        except RpbError as error:
            where = " ".join(f"{name}={text}" for name, text in texts.items())
            raise RpbError(f"with {where}: {error}" if where else str(error)) from error
    return runs


def drop_unset_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without those that are None, which stands for the default."""
    # For prior_std, None is a value: a σ₀ of its own for each array.
    return {
        name: value for name, value in settings.items() if value is not None or name == "prior_std"
    }


def _read_cell_arguments(data: DataLike, cell: SweepCell, datasets: dict[tuple, Dataset]) -> Given:
    """Reads a cell's data and settings as `train` would. `datasets` keeps what was read."""
    arguments = cell.shared | drop_unset_settings(cell.varied)
    if "config" not in arguments:
        # Also for a table, which `train` would give another preset.
        arguments.setdefault("preset", "fast")
    cell_data = arguments.pop("dataset", data)
    options = inputs.pop_given(arguments, inputs.READ_OPTIONS)
    dataset = _read_dataset_once(cell_data, options, arguments, datasets)
    model = arguments.pop("model", None)
    return inputs.read_train_arguments(dataset, model, arguments, earlier=None)


def _read_dataset_once(
    data: DataLike,
    options: Mapping[str, Any],
    arguments: Mapping[str, Any],
    datasets: dict[tuple, Dataset],
) -> Dataset:
    """Reads the data with these options, unless the cache `datasets` has them already.

    Of the run's other `arguments`, only the user's own model has a say in how data are read.
    """
    never_saw_data = arguments.get("never_saw_data", False)
    model = inputs.as_model(arguments.get("model"), never_saw_data=never_saw_data)
    own_model = None if model.is_built_in else model.definition
    parts = [data, own_model, model.never_saw_data]
    for name in sorted(options):
        parts += [name, options[name]]
    # Arrays cannot be hashed, so objects go by their identity. All of them outlive the sweep.
    key = tuple(part if isinstance(part, str | os.PathLike) else id(part) for part in parts)
    if key not in datasets:
        datasets[key] = inputs.as_dataset(data, options, model=model)
    return datasets[key]


def _decide_run(given: Given, *, is_stored: bool) -> dict[str, Any]:
    """Sets a run up without training, and returns as plain data what all its seeds share.

    That is the hashes of its data and all its settings, by which a later call recognises the run.
    Data in which the inspection finds a sign of invalid sampling or a leak are refused, unless the
    sweep `is_stored` already.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RpbWarning)  # The run itself will give them.
        draft = set_up(given, is_draft=True)
    if draft.sample.doubts and not is_stored:
        raise DoubtsError(draft.sample.doubts)
    manifest = as_plain(draft.manifest)
    decided = {
        name: manifest[name] for name in ("fingerprints", "loss", "learner", "learner_fields")
    }
    return {**decided, **manifest["config"], "model": manifest["model"], "seed": None}
