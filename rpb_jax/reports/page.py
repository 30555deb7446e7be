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
from rpb_jax.certificates.base_certificate import state_assumptions
from rpb_jax.reports import claim_bars, confusions, details, figures, overview, replacement, review
from rpb_jax.reports.pieces import Section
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
_PAGE_MARK = rb"\A" + re.escape(_PAGE_START)
_FIGURE_MARK = rb"\A.{0,200}" + re.escape(figures.SOFTWARE.encode())
_FIGURE_NAME = re.compile(
    r"(\d+_)?(stages|parts|training|data|history|comparison|sweep|answers|labels)\.png"
)


def write_page(target: pathlib.Path, summary: Section | None, subjects: Sequence[Subject]) -> None:
    """Writes a page with any summary of several runs, followed by each subject in full."""
    _render_page(
        target,
        "report.html",
        summary=summary,
        subjects=subjects,
        overview=overview,
        claim_bars=claim_bars,
        confusions=confusions,
        review=review,
        details=details,
        state_assumptions=state_assumptions,
    )


def write_comparison_page(target: pathlib.Path, name: str, stored: StoredComparison) -> None:
    """Writes the page about a comparison of models, whose directory has this name."""
    _render_page(target, "replacement.html", name=name, stored=stored, replacement=replacement)


def _render_page(target: pathlib.Path, template: str, **variables: object) -> None:
    """Fills a template with these variables, and saves the page and its figures."""
    if target.suffix.lower() not in (".html", ".htm"):
        raise RpbError(f"the report is a web page, so {target} must end in .html")
    images: dict[str, bytes] = {}

    def embed_figure(section: Section, prefix: str) -> str:
        """Keeps a section's figure for the folder, and returns it as a data URL."""
        assert section.figure is not None
        png = figures.as_png(section.figure)
        images[prefix + section.file_stem] = png
        return f"data:image/png;base64,{base64.b64encode(png).decode()}"

    page = _TEMPLATES.get_template(template).render(**variables, embed_figure=embed_figure)
    _save_page(target, page, images)


def _save_page(target: pathlib.Path, page: str, images: Mapping[str, bytes]) -> None:
    """Writes the page, and the images by name into a folder beside it.

    Before it writes anything, it refuses to replace a file that no earlier report wrote. It
    removes the earlier figures that this page does not have.
    """
    folder = target.with_name(f"{target.stem}_figures")
    files.check_replaceable(target, _PAGE_MARK, "an earlier report", "move it")
    if images and os.path.lexists(folder) and not folder.is_dir():
        raise RpbError(f"{folder} is no folder for the report's figures: move it")
    earlier_figures = _find_earlier_figures(target, folder)
    new_figures = {folder / f"{name}.png": image for name, image in images.items()}
    for path in sorted(new_figures.keys() - earlier_figures):
        files.check_replaceable(path, _FIGURE_MARK, "a figure of an earlier report", "move it")

    for path, image in new_figures.items():
        with files.open_replacement(path) as file:
            file.write(image)
    for path in earlier_figures - new_figures.keys():
        with contextlib.suppress(OSError):
            path.unlink()
    with files.open_replacement(target) as file:
        file.write(page.encode(errors="replace"))


def _find_earlier_figures(page_path: pathlib.Path, folder: pathlib.Path) -> set[pathlib.Path]:
    """The files in the folder that an earlier report wrote.

    Figures carry a mark. Those of the first release do not, but its page embeds each of them.
    """
    earlier_page = page_path.read_bytes() if page_path.is_file() else b""

    def is_embedded(path: pathlib.Path) -> bool:
        return b"," + base64.b64encode(path.read_bytes()) + b'"' in earlier_page

    found = set()
    for path in folder.glob("*.png"):
        could_be_figure = _FIGURE_NAME.fullmatch(path.name) and path.is_file()
        if could_be_figure and (files.has_mark(path, _FIGURE_MARK) or is_embedded(path)):
            found.add(path)
    return found
