"""A table for a terminal, or as Markdown, LaTeX or CSV. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from rpb_jax.certificates.base_certificate import Rows
from rpb_jax.data.output_files import escape_formula

_MARKDOWN_SIGNS = re.compile(r"([\\`*_\[\]<>|&$~])")
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "–": "--",
        # At the start of a row, these two would be read as options of the line break before it.
        "[": "{[}",
        "*": "{*}",
        **{sign: "\\" + sign for sign in "&%$#_{}"},
    }
)


def align_columns(table: Rows, pad: Callable[[str, int], str]) -> list[str]:
    """The table's lines for a terminal. `pad` is `str.ljust` or `str.rjust`."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(pad, row, widths)).rstrip() for row in table]


def format_markdown(table: Rows) -> str:
    """The table, whose first row is its header, as Markdown."""
    rows = [[_MARKDOWN_SIGNS.sub(r"\\\1", cell) for cell in row] for row in table]
    rows.insert(1, ["---"] * len(table[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def format_latex(table: Rows, *, text_columns: int) -> str:
    """The table as a `tabular` that needs no package.

    The first `text_columns` are aligned left, and the others right. A header "B_T" is a formula.
    """
    rows = [[cell.translate(_LATEX_ESCAPES) for cell in row] for row in table]
    if "B_T" in table[0]:
        rows[0][table[0].index("B_T")] = "$B_T$"
    header, *body = [" & ".join(row) + r" \\" for row in rows]
    alignment = "l" * text_columns + "r" * (len(table[0]) - text_columns)
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def format_safe_csv(rows: Sequence[Sequence[object]]) -> str:
    """Texts and numbers as CSV, in which no spreadsheet finds a formula."""
    text = io.StringIO()
    # Texts are quoted, so that a spreadsheet that splits at semicolons finds no formula in one.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(escape_formula(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue()
