"""`rpb report`: one page about a certificate or a sweep, or one that compares several."""

import dataclasses
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.reports import figures
from rpb_jax.reports.page import write_comparison_page, write_page
from rpb_jax.reports.subject import read_subject
from rpb_jax.reports.summaries import summarize_subjects, summarize_sweep
from rpb_jax.reports.sweep import load_sweep
from rpb_jax.store import comparisons, runs
from rpb_jax.store.directory import Directory, DirectoryKind

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class WrittenReport(NamedTuple):
    """A page that was written, and all the certificates that it speaks of."""

    path: pathlib.Path
    certificates: Sequence[BaseCertificate]


def report(workdirs: Paths, output: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Checks certificates as `verify` does, and writes one self-contained page about them.

    Its figures are also saved in a folder beside it. An earlier report is replaced, and any other
    file of the same name is refused.

    Args:
      workdirs: The directory of a run, a stream or stored predictions; or several to compare.
        That of several seeds stands for its runs. That of a sweep gives its table and best run,
        and that of a comparison of models its verdict; each of these two must stand alone.
      output: The HTML file; by default `report.html` in the directory, or `comparison.html` in
        the first of several.

    Returns:
      The path of the page.
    """
    return write_report(workdirs, output).path


def write_report(workdirs: Paths, output: str | os.PathLike[str] | None) -> WrittenReport:
    """Does what `report` does, and returns the certificates too."""
    directories = _list_directories(workdirs)
    is_single = len(directories) == 1
    if output is None:
        target = directories[0].path / ("report.html" if is_single else "comparison.html")
    else:
        target = resolve_path(output, "output")

    kinds = {directory.kind for directory in directories}
    if DirectoryKind.COMPARISON in kinds and not is_single:
        raise RpbError("a comparison of models has a report of its own: name its directory alone")
    if DirectoryKind.SWEEP in kinds and not is_single:
        raise RpbError("a sweep has a report of its own: name its directory alone")
    with figures.use_default_style():
        if DirectoryKind.COMPARISON in kinds:
            return _report_comparison(directories[0], target)
        if DirectoryKind.SWEEP in kinds:
            return _report_sweep(directories[0], target)
        return _report_directories(directories, target)


def _list_directories(workdirs: Paths) -> list[Directory]:
    """One path or several, as directories. `Directory.at` refuses what is no path."""
    if isinstance(workdirs, str | bytes) or not isinstance(workdirs, Iterable):
        return [Directory.at(workdirs)]
    directories = [Directory.at(path) for path in workdirs]
    if not directories:
        raise RpbError("a report needs at least one directory")
    return directories


def _report_comparison(directory: Directory, target: pathlib.Path) -> WrittenReport:
    stored = comparisons.read_comparison(directory)
    write_comparison_page(target, str(directory), stored)
    return WrittenReport(target, [stored.certificate])


def _report_sweep(directory: Directory, target: pathlib.Path) -> WrittenReport:
    """Verifies every finished run, and writes the sweep's summary with its best run in full."""
    sweep = load_sweep(directory.path)
    certificates = []
    for row in sweep.rows:
        if row.certificate:
            _, _, certificate = runs.read_run_records(Directory(row.folder))
            certificates.append(certificate)
    subjects = []
    if sweep.best is not None:
        best = read_subject(Directory(sweep.best.row.folder))
        subjects.append(dataclasses.replace(best, certificate=sweep.best.certificate))
    write_page(target, summarize_sweep(sweep), subjects)
    return WrittenReport(target, certificates)


def _report_directories(directories: Sequence[Directory], target: pathlib.Path) -> WrittenReport:
    """Writes each directory in full, after a summary if there are several.

    A directory of seeds stands for its runs.
    """
    subjects = []
    for directory in directories:
        folders = directory.list_seed_folders() or [directory]
        subjects += [read_subject(folder) for folder in folders]
    summary = None
    if len(subjects) > 1:
        summary = summarize_subjects(subjects, are_seeds=len(directories) == 1)
    write_page(target, summary, subjects)
    return WrittenReport(target, [subject.certificate for subject in subjects])
