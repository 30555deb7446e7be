"""Puts a report together. The template escapes every piece of text."""

import base64
import os
import pathlib
from collections.abc import Sequence

import jinja2
import matplotlib.style

from rpb_jax.errors import RpbError
from rpb_jax.reports import claim_bars, details, overview
from rpb_jax.reports import output as report_files
from rpb_jax.reports.details import Section
from rpb_jax.reports.subject import read_subject
from rpb_jax.store.records import as_directory

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rpb_jax.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def report(workdirs: Paths, output: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Checks certificates, and writes one self-contained page about them.

    Its figures are also saved in a folder beside it. An earlier report is replaced, and any other
    file of the same name is refused.

    Args:
      workdirs: The directory of a run, a stream or stored predictions; or several to compare.
      output: The HTML file; by default `report.html` in the directory, or `comparison.html` in
        the first of several.
    """
    is_list = hasattr(workdirs, "__iter__") and not isinstance(workdirs, str | bytes)
    paths = list(map(as_directory, workdirs if is_list else [workdirs]))  # type: ignore[arg-type]
    if not paths:
        raise RpbError("a report needs at least one directory")
    if not isinstance(output, str | os.PathLike | None):
        raise RpbError(f"output must be a path, not {output!r}")
    target = pathlib.Path(output or paths[0] / ("comparison.html" if paths[1:] else "report.html"))
    if target.suffix.lower() not in (".html", ".htm"):
        raise RpbError(f"the report is a web page, so {target} must end in .html")
    report_files.earlier_page(target)
    subjects = [read_subject(path) for path in paths]
    images: dict[str, bytes] = {}

    def image_of(section: Section, prefix: str) -> str:
        """Keeps a section's figure for the folder, and returns it as a URL."""
        assert section.figure is not None
        images[prefix + section.name] = png = report_files.as_png(section.figure)
        return f"data:image/png;base64,{base64.b64encode(png).decode()}"

    # The user's own settings might send their names through TeX.
    with matplotlib.style.context("default"):
        page = _TEMPLATES.get_template("report.html").render(
            subjects=subjects,
            overview=overview,
            claim_bars=claim_bars,
            details=details,
            image_of=image_of,
        )
    report_files.write(target, page, images)
    return target
