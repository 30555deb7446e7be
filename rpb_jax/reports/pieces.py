"""The pieces that every page is made of. `templates/pieces.html` renders them."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from rpb_jax.certificates.base_certificate import Rows


class Tile(NamedTuple):
    """One large number on the first screen.

    Attributes:
      lead: The words above it.
      figure: The number, as text.
      note: The words below it.
      is_guaranteed: Whether it is certified, and not merely seen.
    """

    lead: str
    figure: str
    note: str
    is_guaranteed: bool = True


class Section(NamedTuple):
    """A heading, with any of these below it in this order.

    Attributes:
      title: The heading.
      text: Paragraphs.
      figure: A plot.
      file_stem: The name, without ".png", under which the plot is also saved beside the page.
      table: Rows of text, the header first.
      caption: A paragraph in small type.
    """

    title: str
    text: Sequence[str] = ()
    figure: Figure | None = None
    file_stem: str = ""
    table: Rows | None = None
    caption: str = ""


def make_settings_section(settings: Mapping[str, object]) -> Section:
    return Section("Settings", [format_settings(settings)])


def format_settings(settings: Mapping[str, object]) -> str:
    """Settings on one line, as in "stages = 2, seed = 0"."""
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def drop_unused_columns(table: Rows, unwanted: Collection[str]) -> Rows:
    """The table without the columns that have one of these headers, or only blanks and dashes."""
    kept = []
    for column in zip(*table, strict=True):
        header, *cells = column
        is_empty = set(cells) <= {"", "-"}
        if header not in unwanted and not is_empty:
            kept.append(column)
    return list(zip(*kept, strict=True))
