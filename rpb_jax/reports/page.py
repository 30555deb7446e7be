"""Puts a report together and writes it, in place of an earlier report but of nothing else.

The template escapes every piece of text.
"""

import base64
import contextlib
import dataclasses
import os
import pathlib
import re
from collections.abc import Mapping, Sequence

import jinja2

from rpb_jax import files
from rpb_jax.certificates.stated import Stated
from rpb_jax.errors import RpbError
from rpb_jax.reports import details, figures, overview
from rpb_jax.reports.details import Section
from rpb_jax.reports.subject import Subject, read_subject
from rpb_jax.reports.sweep import load_sweep
from rpb_jax.store import finished_runs, layout
from rpb_jax.store.records import as_directory

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rpb_jax.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
# How every report starts, since the first release.
_PAGE_START = (
    b'<!doctype html><html lang="en"><meta charset="utf-8">'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">'
    b"<title>Certificate report</title>"
)
_FIGURE_NAME = re.compile(
    r"(\d+_)?(stages|parts|training|data|history|comparison|sweep|answers)\.png"
)


def report(workdirs: Paths, output: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Checks certificates, and writes one self-contained page about them.

    Its figures are also saved in a folder beside it. An earlier report is replaced, and any other
    file of the same name is refused.

    Args:
      workdirs: The directory of a run, a stream or stored predictions; or several to compare.
        That of several seeds stands for its runs. That of a sweep gives its table and best run.
      output: The HTML file; by default `report.html` in the directory, or `comparison.html` in
        the first of several.
    """
    return written(workdirs, output)[0]


def written(
    workdirs: Paths, output: str | os.PathLike[str] | None
) -> tuple[pathlib.Path, list[Stated]]:
    """The page that `report` writes, and all the certificates that it speaks of."""
    is_list = hasattr(workdirs, "__iter__") and not isinstance(workdirs, str | bytes)
    paths = list(map(as_directory, workdirs if is_list else [workdirs]))  # type: ignore[arg-type]
    if not paths:
        raise RpbError("a report needs at least one directory")
    if not isinstance(output, str | os.PathLike | None):
        raise RpbError(f"output must be a path, not {output!r}")
    target = pathlib.Path(output or paths[0] / ("comparison.html" if paths[1:] else "report.html"))
    if target.suffix.lower() not in (".html", ".htm"):
        raise RpbError(f"the report is a web page, so {target} must end in .html")
    _earlier_page(target)
    images: dict[str, bytes] = {}

    def image_of(section: Section, prefix: str) -> str:
        """Keeps a section's figure for the folder, and returns it as a URL."""
        assert section.figure is not None
        images[prefix + section.name] = png = figures.as_png(section.figure)
        return f"data:image/png;base64,{base64.b64encode(png).decode()}"

    with figures.plain_style():
        summary, subjects, certificates = _contents_of(paths)
        page = _TEMPLATES.get_template("report.html").render(
            summary=summary,
            subjects=subjects,
            overview=overview,
            details=details,
            image_of=image_of,
        )
    _write(target, page, images)
    return target, certificates


def _contents_of(
    paths: Sequence[pathlib.Path],
) -> tuple[Section | None, list[Subject], list[Stated]]:
    """A page's summary of several runs, those shown in full, and all certificates."""
    if not any(map(layout.holds_sweep, paths)):
        seeds = [layout.seed_folders(path) for path in paths]
        folders = [f for path, found in zip(paths, seeds, strict=True) for f in found or [path]]
        subjects, are_seeds = list(map(read_subject, folders)), seeds == [folders]
        summary = details.comparison(subjects, are_seeds) if folders[1:] else None
        return summary, subjects, [subject.certificate for subject in subjects]
    if paths[1:]:
        raise RpbError("a sweep has a report of its own: name its directory alone")
    sweep = load_sweep(paths[0])
    every: list[Stated] = [
        finished_runs.read(row.folder).certificate for row in sweep.rows if row.certificate
    ]
    if sweep.best is None:
        return details.sweep(sweep), [], every
    row, certificate = sweep.best
    best = dataclasses.replace(read_subject(row.folder), certificate=certificate)
    return details.sweep(sweep), [best], every


def _earlier_page(target: pathlib.Path) -> bytes:
    """The report that `target` holds, or nothing if it is free. Refuses any other file."""
    if not _is_taken(target):
        return b""
    if not (page := _contents(target)).startswith(_PAGE_START):
        raise _foreign(target)
    return page


def _write(target: pathlib.Path, page: str, images: Mapping[str, bytes]) -> None:
    """Writes the page, and the images by name into a folder beside it. Checks everything first."""
    folder, earlier = target.with_name(f"{target.stem}_figures"), _earlier_page(target)
    if images and _is_taken(folder) and not folder.is_dir():
        raise _foreign(folder)
    ours = [path for path in folder.glob("*.png") if _is_our_figure(path, earlier)]
    new = {folder / f"{name}.png": image for name, image in images.items()}
    for path in new:
        if _is_taken(path) and path not in ours:
            raise _foreign(path)
    for path, image in new.items():
        with files.replacing(path) as file:
            file.write(image)
    for path in set(ours) - set(new):
        with contextlib.suppress(OSError):
            path.unlink()
    with files.replacing(target) as file:
        file.write(page.encode(errors="replace"))


def _is_our_figure(path: pathlib.Path, earlier_page: bytes) -> bool:
    if not _FIGURE_NAME.fullmatch(path.name) or not (image := _contents(path)):
        return False
    # The first release did not mark its figures, but its page holds each of them.
    return (
        figures.SOFTWARE.encode() in image[:200]
        or b"," + base64.b64encode(image) + b'"' in earlier_page
    )


def _is_taken(path: pathlib.Path) -> bool:
    try:
        path.lstat()
    except OSError:  # Any cause but absence comes up again in writing.
        return False
    return True


def _contents(path: pathlib.Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:
        return b""


def _foreign(path: pathlib.Path) -> RpbError:
    return RpbError(
        f"{path} is not part of an earlier report, and would be overwritten: move it, or choose "
        "another --output"
    )
