"""Puts a report together and writes it, in place of an earlier report but of nothing else.

The template escapes every piece of text.
"""

import base64
import contextlib
import os
import pathlib
import re
from collections.abc import Mapping, Sequence

import jinja2

from rpb_jax.base import files
from rpb_jax.base.errors import RpbError
from rpb_jax.reports import details, figures, overview, replacement, review
from rpb_jax.reports.details import Section
from rpb_jax.reports.subject import Subject
from rpb_jax.store.comparisons import StoredComparison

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
    r"(\d+_)?(stages|parts|training|data|history|comparison|sweep|answers|labels)\.png"
)


def write_page(target: pathlib.Path, summary: Section | None, subjects: Sequence[Subject]) -> None:
    """Writes a page with a summary of several runs, and with those that are shown in full."""
    _render(
        target,
        "report.html",
        summary=summary,
        subjects=subjects,
        overview=overview,
        details=details,
        review=review,
    )


def write_comparison_page(target: pathlib.Path, name: str, stored: StoredComparison) -> None:
    """Writes the page about a comparison of models, whose directory has this name."""
    _render(target, "replacement.html", name=name, stored=stored, replacement=replacement)


def _render(target: pathlib.Path, template: str, **contents: object) -> None:
    if target.suffix.lower() not in (".html", ".htm"):
        raise RpbError(f"the report is a web page, so {target} must end in .html")
    images: dict[str, bytes] = {}

    def image_of(section: Section, prefix: str) -> str:
        """Keeps a section's figure for the folder, and returns it as a URL."""
        assert section.figure is not None
        images[prefix + section.name] = png = figures.as_png(section.figure)
        return f"data:image/png;base64,{base64.b64encode(png).decode()}"

    page = _TEMPLATES.get_template(template).render(**contents, image_of=image_of)
    _write(target, page, images)


def _write(target: pathlib.Path, page: str, images: Mapping[str, bytes]) -> None:
    """Writes the page, and the images by name into a folder beside it. Checks everything first."""
    folder, fix = target.with_name(f"{target.stem}_figures"), "move it"
    files.check_replaceable(target, rb"\A" + re.escape(_PAGE_START), "an earlier report", fix)
    if images and os.path.lexists(folder) and not folder.is_dir():
        raise RpbError(f"{folder} is no folder for the report's figures: move it")
    # The first release did not mark its figures, but its page holds each of them.
    earlier = target.read_bytes() if target.is_file() else b""
    mark = rb"\A.{0,200}" + re.escape(figures.SOFTWARE.encode())
    ours = [
        path
        for path in folder.glob("*.png")
        if _FIGURE_NAME.fullmatch(path.name) and path.is_file()
        if files.has_mark(path, mark)
        or b"," + base64.b64encode(path.read_bytes()) + b'"' in earlier
    ]
    new = {folder / f"{name}.png": image for name, image in images.items()}
    for path in sorted(new.keys() - ours):
        files.check_replaceable(path, mark, "a figure of an earlier report", fix)
    for path, image in new.items():
        with files.replacing(path) as file:
            file.write(image)
    for path in set(ours) - set(new):
        with contextlib.suppress(OSError):
            path.unlink()
    with files.replacing(target) as file:
        file.write(page.encode(errors="replace"))
