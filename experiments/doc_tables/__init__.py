"""The tables of measured figures in the README and the manual, made from the stored results.

A page marks the place of a table with the line `<!-- table: NAME -->`. `TABLES` gives each name
the function that lists the table's rows, and each module here has those of one subject.
"""

import re
from collections.abc import Callable, Sequence

from experiments.doc_tables import bounds, comparisons, data, front_page, gpu, speed, validity
from experiments.doc_tables.stored import Rows
from experiments.tables import summary

TABLES: dict[str, Callable[[], Rows]] = {
    "headlines": front_page.tabulate_headlines,
    "paper_cells": bounds.tabulate_paper_cells,
    "presets": bounds.tabulate_presets,
    "streams": bounds.tabulate_streams,
    "pretrained": bounds.tabulate_pretrained,
    "regression_ratios": bounds.tabulate_regression_ratios,
    "unsampled": bounds.tabulate_unsampled,
    "replacement_labels": comparisons.tabulate_labels,
    "refusals": data.tabulate_refusals,
    "gpu": gpu.tabulate_programs,
    "speed": speed.tabulate_baselines,
    "cost": speed.tabulate_commands,
    "verbs": speed.tabulate_verbs,
    "catboost_times": speed.tabulate_catboost_times,
    "release_times": speed.tabulate_release_times,
    "sweeps": speed.tabulate_sweeps,
    "table_ratios": summary.tabulate_ratios,
    "table_bounds": summary.tabulate_bounds_on_tables,
    "validity": validity.tabulate_studies,
}
_MARK_AND_TABLE = re.compile(r"(?P<mark><!-- table: (?P<name>\w+) -->\n)(?:\|.*\n)*")


def fill_tables(page: str) -> str:
    """Returns the page's text, with the table after each mark written anew."""
    return _MARK_AND_TABLE.sub(lambda match: match["mark"] + _format_table(match["name"]), page)


def _format_table(name: str) -> str:
    header, *rows = TABLES[name]()
    rule = ["---"] * len(header)
    return "".join(_format_row(row) for row in (header, rule, *rows))


def _format_row(row: Sequence[object]) -> str:
    cells = " | ".join(_format_cell(value) for value in row)
    return f"| {cells} |\n"


def _format_cell(value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)
