"""A sweep's directory: the runs that were planned, their folders, and how each has fared.

Several shards may work in it at once. Each run has its own folder and lock, and what they share is
written under the directory's lock.
"""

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
from rpb_jax.base.errors import RpbError, encodable
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.base.records import differences, to_json
from rpb_jax.certificates import Evidence, Plan
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.engine.manifests import RunManifest
from rpb_jax.store import runs, upgrade
from rpb_jax.store.directory import CERTIFICATE, EVIDENCE, Directory, Kind
from rpb_jax.training.losses import Loss

RESULTS = "results.csv"
STAGES = "stages.csv"
MARKDOWN = "results.md"
LATEX = "results.tex"
FIGURE = "results.png"
PDF = "results.pdf"
_LONGEST_NAME = 60


@dataclasses.dataclass(frozen=True)
class Planned:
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
        name = "+".join(f"{name}={value}" for name, value in pairs) or "defaults"
        # Some file systems ignore case, and none takes every character.
        if (safe := re.sub(r"[^a-z0-9_.=+-]", "_", name.lower())[:_LONGEST_NAME]) != name:
            safe += "-" + hashlib.sha256(ascii(pairs).encode()).hexdigest()[:10]
        return f"{safe}/seed_{self.seed}"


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
    runs: tuple[Planned, ...]
    is_enlarged: bool = False

    def paying(self, plan: Plan) -> Plan:
        """A run's plan under which it may be picked as the best of all that were planned."""
        return plan.as_one_of(len(self.runs), self.delta, self.delta_mc)


@dataclasses.dataclass(frozen=True)
class Row:
    """How one run of a sweep has fared.

    Attributes:
      settings: Those that are varied, as texts.
      seed: Its seed.
      folder: Its run directory.
      certificate: What holds of it alone, if it has finished. The one in its folder also pays for
        picking it.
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
        return "finished" if self.certificate else "failed" if self.reason else "pending"


def is_plain(value: Any) -> bool:
    """Whether `as_text` tells the setting from all others."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return all(map(is_plain, value))
    return isinstance(value, str | os.PathLike | numbers.Number | np.generic | None)


def as_text(value: Any) -> str:
    """A setting as it is shown and stored. It is the same in every process."""
    if isinstance(value, bool | np.bool_ | None):
        return "default" if value is None else str(value).lower()
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if is_plain(value):
        is_list = isinstance(value, list | tuple)
        return ",".join(map(as_text, value)) if is_list else encodable(str(value))
    if isinstance(value, Mapping):
        return ",".join(f"{as_text(key)}={as_text(item)}" for key, item in value.items())
    return (
        value.name if isinstance(value, Loss) else getattr(value, "__name__", type(value).__name__)
    )


def register(directory: Directory, asked: Grid) -> Grid:
    """Stores the grid, or adds its new runs to the stored one, and returns that."""
    with directory.locked(wait=True):
        if directory.kind is Kind.SWEEP:
            stored = read_grid(directory)
            if (grid := _joined(directory, stored, asked)) is stored:
                return grid
        else:
            directory.refuse_foreign_files(also=(RESULTS, STAGES, MARKDOWN, LATEX, FIGURE, PDF))
            # Whoever deletes the record of a grid has still seen its runs.
            was_used = any(directory.path.glob(f"*/seed_*/{Kind.RUN.manifest}"))
            grid = dataclasses.replace(asked, is_enlarged=was_used)
        directory.write(Kind.SWEEP.manifest, to_json(grid))
    return grid


def read_grid(directory: Directory) -> Grid:
    if directory.kind is not Kind.SWEEP:
        raise RpbError(f"{directory} holds no sweep: there is no {Kind.SWEEP.manifest}")
    return directory.record(Kind.SWEEP.manifest, Grid)


def note_outcome(folder: pathlib.Path, reason: str | None) -> None:
    """Records why the run in this folder failed, or with None that it did not."""
    if reason is None:
        _failure_file(folder).unlink(missing_ok=True)
    else:
        files.write_text(_failure_file(folder), encodable(" ".join(reason.split())) + "\n")


def read_rows(workdir: pathlib.Path, planned: Sequence[Planned]) -> tuple[Row, ...]:
    """Each run's certificate as it is stored, unchecked; or its failure."""

    def outcome(folder: pathlib.Path) -> dict[str, Any]:
        try:
            return {"reason": _failure_file(folder).read_text("utf-8", "replace").strip()}
        except FileNotFoundError:  # Another shard may remove it at any moment.
            pass
        try:
            return (
                {"certificate": _alone(Directory(folder))}
                if (folder / CERTIFICATE).exists()
                else {}
            )
        except RpbError as error:
            return {"reason": str(error)}

    folders = [workdir / run.folder for run in planned]
    pairs = zip(planned, folders, strict=True)
    return tuple(Row(run.settings, run.seed, folder, **outcome(folder)) for run, folder in pairs)


def paid_for(
    folder: pathlib.Path, manifest: RunManifest, evidence: Evidence, own: Certificate
) -> Certificate:
    """A run's certificate that pays for picking it from its sweep, if the stored one does not."""
    folder = folder.resolve()
    if manifest.plan_alone or (above := Directory(folder.parent.parent)).kind is not Kind.SWEEP:
        return own
    grid = read_grid(above)
    if grid.is_enlarged or all(above.path / run.folder != folder for run in grid.runs):
        return own
    return runs.recertified(own, grid.paying(manifest.plan), evidence)


def _alone(directory: Directory) -> Certificate:
    stated = directory.record(CERTIFICATE, Certificate)
    plan = directory.record(Kind.RUN.manifest, RunManifest).plan_alone
    if plan is None:
        return stated
    return runs.recertified(stated, plan, directory.record(EVIDENCE, Evidence))


def _joined(directory: Directory, stored: Grid, asked: Grid) -> Grid:
    known = {run.folder: run.decided for run in stored.runs}
    old, now = ({**g.settings, "delta": (g.delta, g.delta_mc)} for g in (stored, asked))
    pairs: list[tuple[Any, ...]] = [(old, now)]
    pairs += [
        upgrade.comparable(stored, known[r.folder], r.decided)
        for r in asked.runs
        if r.folder in known
    ]
    causes = [
        "other data" if where.startswith("fingerprints") else f"{where} = {was}, not {now}"
        for pair in pairs
        for where, was, now in differences(*pair)
    ]
    data = [each["fingerprints"] for each in known.values()]
    causes += ["other data"] * all(run.decided["fingerprints"] not in data for run in asked.runs)
    for cause in causes:
        raise directory.holding_another(Kind.SWEEP, cause)
    if not (new := [run for run in asked.runs if run.folder not in known]):
        return stored
    return dataclasses.replace(stored, runs=(*stored.runs, *new), is_enlarged=True)


def _failure_file(folder: pathlib.Path) -> pathlib.Path:
    return folder.with_name(f"{folder.name}.failed.txt")
