"""Show that a new model is no worse than an old one, with labels only where they disagree."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import rpb_jax
from rpb_jax.cli.flags import (
    JSON,
    LIST,
    NUMBER,
    OWN_MODEL,
    READING,
    REPEATED,
    TEXT,
    TRAINING,
    WHOLE,
    WORKDIR,
    Flag,
    Flags,
)
from rpb_jax.cli.terminal import say, show, status_of_verdict
from rpb_jax.data.pool import OPTIONS

if TYPE_CHECKING:
    from rpb_jax.commands.compare import Comparison

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(TEXT, "The pool: rows that neither model has seen.", is_required=True),
    "old": Flag(
        TEXT, "The old model: a run's directory, or a column of answers.", is_required=True
    ),
    "new": Flag(LIST, "The new model, likewise; or several, with commas.", is_required=True),
    "margin": Flag(NUMBER, "By how much it may be worse (default: 0.005, half a point)."),
    "output": Flag(TEXT, "A .csv file for the rows to label, in order."),
    "labels_file": Flag(REPEATED, "That file with labels filled in. Repeat it for several."),
    "old_certificate": Flag(
        TEXT,
        "The directory of the old model's certificate, for a bound on the new one's own error.",
    ),
    "classes": Flag(LIST, "The possible labels (default: those that the models answer)."),
    **{name: TRAINING[name] for name in ("confidence", "loss")},
    "seed": Flag(WHOLE, "Decides the order, with the pool and the answers (default: 0)."),
    "model": OWN_MODEL["model"],
    **{name: READING[name] for name in OPTIONS},
    "ignore_columns": READING["ignore_columns"]._replace(
        help="Comma-separated columns that a labeller must not see."
    ),
    **JSON,
}


def run(dataset: str, old: str, new: list[str], json: bool, **given: Any) -> int:
    from rpb_jax.engine.comparing import DECLARATION

    if len(set(new)) < len(new):
        raise rpb_jax.RpbError(f"--new names a model twice: {','.join(new)}")
    comparison = rpb_jax.compare(old, {name: name for name in new}, data=dataset, **given)
    lines = [DECLARATION, *_advise(comparison, given.get("output"), given.get("labels_file", []))]
    say(*lines, file=sys.stderr if json else None)
    show(comparison.certificate, as_json=json)
    return status_of_verdict(comparison.certificate)


def _advise(comparison: "Comparison", output: str | None, labels_files: list[str]) -> Iterator[str]:
    """What was written, and what to do next."""
    from rpb_jax.base.files import resolve_path
    from rpb_jax.data.label_files import MOST_ROWS

    remaining = len(comparison.to_label)
    if output is not None:
        if any(resolve_path(output).samefile(resolve_path(file)) for file in labels_files):
            yield f"{output} holds your labels, and stays as it is."
        elif remaining > MOST_ROWS:
            yield f"Wrote the first {MOST_ROWS:,} of {remaining:,} rows to label to {output}."
        else:
            yield f"Wrote the {remaining:,} rows to label to {output}."
    if comparison.verdict != "undecided":
        return
    if not remaining:
        yield "No label is missing. A verdict needs a wider margin, or a fresh and larger pool."
    elif comparison.labels_needed is None:
        yield (
            f"The {remaining:,} labels that are missing will likely bring no verdict, unless one "
            "model is clearly the better: that needs a wider margin, or a larger pool."
        )
    else:
        yield (
            f"A verdict will likely need about {comparison.labels_needed:,} of the {remaining:,} "
            "labels that are missing. That is a forecast, and no guarantee."
        )
    if remaining and output is None and not labels_files:
        yield "--output=to_label.csv writes the rows to label."
    elif remaining:
        yield "Label from the top, as many as you like, and call again with --labels_file."
