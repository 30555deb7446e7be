"""`rpb report`: one page about a certificate or a sweep, or one that compares several."""

import dataclasses
import os
import pathlib
from collections.abc import Sequence

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import resolve_path
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.reports import details, figures
from rpb_jax.reports.details import Section
from rpb_jax.reports.page import write_comparison_page, write_page
from rpb_jax.reports.subject import Subject, read_subject
from rpb_jax.reports.sweep import load_sweep
from rpb_jax.store import comparisons, runs
from rpb_jax.store.directory import Directory, Kind

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def report(workdirs: Paths, output: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Checks certificates, and writes one self-contained page about them.

    Its figures are also saved in a folder beside it. An earlier report is replaced, and any other
    file of the same name is refused.

    Args:
      workdirs: The directory of a run, a stream or stored predictions; or several to compare.
        That of several seeds stands for its runs. That of a sweep gives its table and best run,
        and that of a comparison of models its verdict.
      output: The HTML file; by default `report.html` in the directory, or `comparison.html` in
        the first of several.
    """
    return written(workdirs, output)[0]


def written(
    workdirs: Paths, output: str | os.PathLike[str] | None
) -> tuple[pathlib.Path, list[BaseCertificate]]:
    """The page that `report` writes, and all the certificates that it speaks of."""
    is_list = hasattr(workdirs, "__iter__") and not isinstance(workdirs, str | bytes)
    directories = list(map(Directory.at, workdirs if is_list else [workdirs]))  # type: ignore[arg-type]
    if not directories:
        raise RpbError("a report needs at least one directory")
    default = directories[0].path / ("comparison.html" if directories[1:] else "report.html")
    target = default if output is None else resolve_path(output, "output")
    if any(directory.kind is Kind.COMPARISON for directory in directories):
        return target, [_report_comparison(directories, target)]
    with figures.plain_style():
        summary, subjects, certificates = _contents_of(directories)
        write_page(target, summary, subjects)
    return target, certificates


def _report_comparison(directories: Sequence[Directory], target: pathlib.Path) -> BaseCertificate:
    if len(directories) > 1:
        raise RpbError("a comparison of models has a report of its own: name its directory alone")
    stored = comparisons.read(directories[0])
    with figures.plain_style():
        write_comparison_page(target, str(directories[0]), stored)
    return stored.certificate


def _contents_of(
    directories: Sequence[Directory],
) -> tuple[Section | None, list[Subject], list[BaseCertificate]]:
    """A page's summary of several runs, those shown in full, and all certificates."""
    if all(directory.kind is not Kind.SWEEP for directory in directories):
        seeds = [directory.seed_folders() for directory in directories]
        folders = [f for one, found in zip(directories, seeds, strict=True) for f in found or [one]]
        subjects, are_seeds = list(map(read_subject, folders)), seeds == [folders]
        summary = details.comparison(subjects, are_seeds) if folders[1:] else None
        return summary, subjects, [subject.certificate for subject in subjects]
    if directories[1:]:
        raise RpbError("a sweep has a report of its own: name its directory alone")
    sweep = load_sweep(directories[0].path)
    finished = [Directory(row.folder) for row in sweep.rows if row.certificate]
    every: list[BaseCertificate] = [runs.read(directory)[-1] for directory in finished]
    if sweep.best is None:
        return details.sweep(sweep), [], every
    row, certificate = sweep.best
    best = dataclasses.replace(read_subject(Directory(row.folder)), certificate=certificate)
    return details.sweep(sweep), [best], every
