"""Writes a report's page and figures, in place of an earlier report but of nothing else."""

import base64
import contextlib
import io
import pathlib
import re
import warnings
from collections.abc import Mapping

from matplotlib.figure import Figure

from rpb_jax import files
from rpb_jax.errors import RpbError

# How every report starts, since the first release.
_PAGE_START = (
    b'<!doctype html><html lang="en"><meta charset="utf-8">'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">'
    b"<title>Certificate report</title>"
)
_SOFTWARE = "rpb_jax report"
_FIGURE_NAME = re.compile(r"(\d+_)?(stages|parts|training|data|history|comparison)\.png")


def as_png(figure: Figure) -> bytes:
    """The figure as an image that is marked as a report's."""
    png = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is still legible in the page's own text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(png, format="png", dpi=150, metadata={"Software": _SOFTWARE})
    return png.getvalue()


def earlier_page(target: pathlib.Path) -> bytes:
    """The report that `target` holds, or nothing if it is free. Refuses any other file."""
    if not _is_taken(target):
        return b""
    if not (page := _contents(target)).startswith(_PAGE_START):
        raise _foreign(target)
    return page


def write(target: pathlib.Path, page: str, images: Mapping[str, bytes]) -> None:
    """Writes the page, and the images by name into a folder beside it. Checks everything first."""
    folder, earlier = target.with_name(f"{target.stem}_figures"), earlier_page(target)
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
        _SOFTWARE.encode() in image[:200] or b"," + base64.b64encode(image) + b'"' in earlier_page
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
