"""A sweep's directory: the runs that were planned, their folders, and how each has fared.

Several shards may work in it at once. Each run has its own folder and lock, and what they share is
written under the directory's lock.
"""

import contextlib
import dataclasses
import hashlib
import numbers
import os
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError, make_encodable
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.base.records import find_changed_entries, to_json
from rpb_jax.certificates import Evidence, Plan
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.engine.manifests import RunManifest
from rpb_jax.store import runs, upgrade
from rpb_jax.store.directory import CERTIFICATE, EVIDENCE, Directory, DirectoryKind
from rpb_jax.training.losses import Loss

RESULTS = "results.csv"
STAGES = "stages.csv"
MARKDOWN = "results.md"
LATEX = "results.tex"
FIGURE = "results.png"
PDF = "results.pdf"
_LONGEST_FOLDER_NAME = 60


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    """One run of a sweep.

    Attributes:
      settings: Those that are varied, as texts.
      seed: Its seed.
      decided: The hashes of its data, and all its settings as `run.json` has them.
    """

    settings: dict[str, str]
    seed: int
    decided: dict[str, Any]

    def __hash__(self) -> int:
        return hash(self.folder)

    @property
    def folder(self) -> str:
        """Where it is stored, within the sweep's directory."""
        pairs = sorted(self.settings.items())
        full_name = "+".join(f"{name}={value}" for name, value in pairs) or "defaults"
        # Some file systems ignore case, and none takes every character.
        safe_name = re.sub(r"[^a-z0-9_.=+-]", "_", full_name.lower())[:_LONGEST_FOLDER_NAME]
        if safe_name != full_name:  # A hash keeps apart the names that have become equal.
            safe_name += "-" + hashlib.sha256(ascii(pairs).encode()).hexdigest()[:10]
        return f"{safe_name}/seed_{self.seed}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    """`sweep.json`: all that a sweep set out to run. It is stored before any run starts.

    Attributes:
      settings: Those that all runs share, as texts.
      delta: The δ with which the best run's bound may fail.
      delta_mc: Its δ′.
      runs: Every run that was ever planned here.
      is_enlarged: Whether runs were added when the results of others may have been seen.
    """

    format_version: int = FORMAT_VERSION
    settings: dict[str, str]
    delta: float
    delta_mc: float
    runs: tuple[PlannedRun, ...]
    is_enlarged: bool = False

    def share_budget(self, plan: Plan) -> Plan:
        """Gives a run's plan its part of the sweep's δ and δ′, so that the best may be picked."""
        return plan.as_one_of(len(self.runs), self.delta, self.delta_mc)


@dataclasses.dataclass(frozen=True)
class Row:
    """How one run of a sweep has fared.

    Attributes:
      settings: Those that are varied, as texts.
      seed: Its seed.
      folder: Its run directory.
      certificate: What holds of it alone, if it has finished. The one in its folder is looser,
        and holds even if the run is picked as the best.
      reason: Why it failed, if it did.
    """

    settings: dict[str, str]
    seed: int
    folder: pathlib.Path
    certificate: Certificate | None = None
    reason: str | None = None

    @property
    def status(self) -> str:
        """One of "finished", "failed" and "pending"."""
        if self.certificate:
            return "finished"
        return "failed" if self.reason else "pending"


def is_plain_setting(value: object) -> bool:
    """Whether a setting is a text, a path, a number, None or a list of such values.

    The text of such a setting tells it from all others, which that of a function does not.
    """
    is_named_tuple = hasattr(value, "_fields")
    if isinstance(value, list | tuple) and not is_named_tuple:
        return all(is_plain_setting(item) for item in value)
    return isinstance(value, str | os.PathLike | numbers.Number | np.generic | None)


def format_setting(value: object) -> str:
    """Writes a setting as it is shown and stored. The text is the same in every process."""
    if value is None:
        return "default"
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if isinstance(value, list | tuple) and is_plain_setting(value):
        return ",".join(format_setting(item) for item in value)
    if is_plain_setting(value):
        return make_encodable(str(value))
    if isinstance(value, Mapping):
        return ",".join(
            f"{format_setting(key)}={format_setting(item)}" for key, item in value.items()
        )
    if isinstance(value, Loss):
        return value.name
    return getattr(value, "__name__", type(value).__name__)


def register_grid(directory: Directory, asked: Grid) -> Grid:
    """Stores the grid, or adds its new runs to the stored one, and returns what is then stored."""
    with directory.lock(wait=True):
        if directory.kind is DirectoryKind.SWEEP:
            stored = read_grid(directory)
            _check_same_sweep(directory, stored, asked)
            stored_folders = {run.folder for run in stored.runs}
            new_runs = [run for run in asked.runs if run.folder not in stored_folders]
            if not new_runs:
                return stored
            grid = dataclasses.replace(stored, runs=(*stored.runs, *new_runs), is_enlarged=True)
        else:
            directory.refuse_foreign_files(also=(RESULTS, STAGES, MARKDOWN, LATEX, FIGURE, PDF))
            # Whoever deletes the record of a grid has still seen its runs.
            was_used = any(directory.path.glob(f"*/seed_*/{DirectoryKind.RUN.manifest}"))
            grid = dataclasses.replace(asked, is_enlarged=was_used)
        directory.write(DirectoryKind.SWEEP.manifest, to_json(grid))
    return grid


def read_grid(directory: Directory) -> Grid:
    """Reads what a sweep set out to run. Refuses a directory that holds no sweep."""
    if directory.kind is not DirectoryKind.SWEEP:
        raise RpbError(f"{directory} holds no sweep: there is no {DirectoryKind.SWEEP.manifest}")
    return directory.read_record(DirectoryKind.SWEEP.manifest, Grid)


def note_outcome(folder: pathlib.Path, reason: str | None) -> None:
    """Records why the run in this folder failed, or with None that it did not."""
    if reason is None:
        _locate_failure(folder).unlink(missing_ok=True)
    else:
        one_line = " ".join(reason.split())
        files.write_text(_locate_failure(folder), make_encodable(one_line) + "\n")


def read_sweep_rows(workdir: pathlib.Path, planned: Sequence[PlannedRun]) -> tuple[Row, ...]:
    """Reads how each planned run has fared. Its certificate is taken as stored, unchecked."""
    return tuple(_read_outcome(run, workdir / run.folder) for run in planned)


def certify_as_picked(
    folder: pathlib.Path, manifest: RunManifest, evidence: Evidence, own: Certificate
) -> Certificate:
    """Returns a certificate of a run that holds even if it was picked as the best of its sweep.

    That is the run's `own`, if its plan has only its part of the sweep's δ already. Otherwise it is
    computed from the evidence. The run's own is also returned where there is no other: outside a
    sweep, or in one that was enlarged.
    """
    folder = folder.resolve()
    sweep = Directory(folder.parent.parent)
    if manifest.plan_alone or sweep.kind is not DirectoryKind.SWEEP:
        return own
    grid = read_grid(sweep)
    was_planned = any(sweep.path / run.folder == folder for run in grid.runs)
    if grid.is_enlarged or not was_planned:
        return own
    return runs.recertify(own, grid.share_budget(manifest.plan), evidence)


def _read_outcome(run: PlannedRun, folder: pathlib.Path) -> Row:
    """Reads why a run failed, or else its certificate. A pending run has neither."""
    row = Row(run.settings, run.seed, folder)
    # Another shard may remove the file at any moment, so it is opened without asking first.
    with contextlib.suppress(FileNotFoundError):
        reason = _locate_failure(folder).read_text("utf-8", "replace").strip()
        return dataclasses.replace(row, reason=reason)
    if not (folder / CERTIFICATE).exists():
        return row
    try:
        return dataclasses.replace(row, certificate=_read_certificate_alone(Directory(folder)))
    except RpbError as error:
        return dataclasses.replace(row, reason=str(error))


def _read_certificate_alone(directory: Directory) -> Certificate:
    """The certificate that a sweep's run would have with the whole of δ to itself."""
    stated = directory.read_record(CERTIFICATE, Certificate)
    plan = directory.read_record(DirectoryKind.RUN.manifest, RunManifest).plan_alone
    if plan is None:
        return stated
    return runs.recertify(stated, plan, directory.read_record(EVIDENCE, Evidence))


def _check_same_sweep(directory: Directory, stored: Grid, asked: Grid) -> None:
    """Refuses a grid with other shared settings or data than the stored one, or a changed run."""
    found = list(find_changed_entries(_collect_shared(stored), _collect_shared(asked)))
    stored_runs = {run.folder: run.decided for run in stored.runs}
    for run in asked.runs:
        if run.folder in stored_runs:
            was = upgrade.select_comparable(stored.format_version, stored_runs[run.folder])
            found += find_changed_entries(was, _keep_fields_of(was, run.decided))
    if found:
        where, was, now = found[0]
        cause = "other data" if where.startswith("fingerprints") else f"{where} = {was}, not {now}"
        raise directory.make_mismatch_error(DirectoryKind.SWEEP, cause)
    stored_data = [decided["fingerprints"] for decided in stored_runs.values()]
    if not any(run.decided["fingerprints"] in stored_data for run in asked.runs):
        raise directory.make_mismatch_error(DirectoryKind.SWEEP, "other data")


def _collect_shared(grid: Grid) -> dict[str, object]:
    """What all runs of a sweep share."""
    return {**grid.settings, "delta": (grid.delta, grid.delta_mc)}


def _keep_fields_of(stored: Any, now: Any) -> Any:
    """Cuts the plain data `now` down to the fields that `stored` has, at every depth.

    So a setting that came after the sweep was stored is not compared.
    """
    if not (isinstance(stored, dict) and isinstance(now, dict)):
        return now
    return {name: _keep_fields_of(stored[name], now.get(name)) for name in stored}


def _locate_failure(folder: pathlib.Path) -> pathlib.Path:
    """The file beside a run's folder that says why it failed."""
    return folder.with_name(f"{folder.name}.failed.txt")
