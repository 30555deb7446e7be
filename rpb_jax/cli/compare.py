"""Show that a new model is no worse than an old one, with labels only where they disagree."""

import sys
from typing import TYPE_CHECKING, Any

import rpb_jax
from rpb_jax.cli.exit_status import choose_verdict_status
from rpb_jax.cli.flags import (
    LIST,
    NUMBER,
    REPEATED,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.shared_flags import (
    JSON,
    OWN_MODEL,
    READING,
    TRAINING,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_certificate, print_lines
from rpb_jax.data.pool import POOL_OPTIONS

if TYPE_CHECKING:
    from rpb_jax.commands.compare import Comparison

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the pool: a file of rows that neither model has seen.",
        is_required=True,
    ),
    "old": Flag(
        TEXT,
        FlagGroup.MODEL,
        "Names the old model: the directory of a run or a stream, or a column of its answers.",
        is_required=True,
    ),
    "new": Flag(
        LIST,
        FlagGroup.MODEL,
        "Names the new model in the same way as --old; or several candidates, with commas.",
        is_required=True,
    ),
    "margin": Flag(
        NUMBER,
        FlagGroup.CLAIMS,
        "Sets by how much the new model's error may exceed the old one's. The default is 0.005, "
        "half a percentage point.",
    ),
    "output": Flag(
        TEXT,
        FlagGroup.FILES,
        "Writes the rows to label to this .csv file, in the order in which to label them.",
    ),
    "labels_file": Flag(
        REPEATED,
        FlagGroup.FILES,
        "Names the file of --output with labels filled in. Repeat it for the files of several "
        "labellers.",
    ),
    "old_certificate": Flag(
        TEXT,
        FlagGroup.CLAIMS,
        "Names the directory of the old model's certificate, for a bound on the new model's own "
        "error.",
    ),
    "classes": Flag(
        LIST,
        FlagGroup.CLAIMS,
        "Lists the possible labels, with commas. By default they are those that the models answer.",
    ),
    **{name: TRAINING[name] for name in ("confidence", "loss")},
    "seed": Flag(
        WHOLE,
        FlagGroup.SEEDS,
        "Decides the order of the rows, together with the pool and the answers. The default is 0.",
    ),
    "model": OWN_MODEL["model"],
    **{name: READING[name] for name in POOL_OPTIONS},
    "ignore_columns": READING["ignore_columns"]._replace(
        help="Lists the columns that a labeller must not see, with commas."
    ),
    **JSON,
}
MAIN_FLAGS = (
    "workdir",
    "dataset",
    "old",
    "new",
    "margin",
    "output",
    "labels_file",
    "label_column",
    "confidence",
)


def run(dataset: str, old: str, new: list[str], json: bool, **given: Any) -> int:
    """Compares the models, and prints what to label next and the verdict so far."""
    from rpb_jax.engine.comparing import COMPARISON_DECLARATION

    if len(set(new)) < len(new):
        raise rpb_jax.RpbError(f"--new names a model twice: {','.join(new)}")
    comparison = rpb_jax.compare(old, {name: name for name in new}, data=dataset, **given)
    output = given.get("output")
    labels_files = given.get("labels_file", [])
    lines = [COMPARISON_DECLARATION]
    if output is not None:
        lines.append(_describe_file_to_label(output, labels_files, len(comparison.to_label)))
    if comparison.verdict == "undecided":
        has_file = output is not None or bool(labels_files)
        lines += _advise_on_labelling(comparison, has_file_to_label=has_file)
    print_lines(*lines, file=sys.stderr if json else sys.stdout)
    print_certificate(comparison.certificate, as_json=json)
    return choose_verdict_status(comparison.certificate)


def _describe_file_to_label(output: str, labels_files: list[str], remaining: int) -> str:
    """Says what became of `--output`, when `remaining` rows still lack a label."""
    from rpb_jax.base.files import resolve_path
    from rpb_jax.data.label_files import MOST_ROWS_TO_LABEL

    if any(resolve_path(output).samefile(resolve_path(file)) for file in labels_files):
        return f"{output} holds your labels, and stays as it is."
    if remaining > MOST_ROWS_TO_LABEL:
        return f"Wrote the first {MOST_ROWS_TO_LABEL:,} of {remaining:,} rows to label to {output}."
    return f"Wrote the {remaining:,} rows to label to {output}."


def _advise_on_labelling(comparison: "Comparison", *, has_file_to_label: bool) -> list[str]:
    """For an undecided comparison: how many labels a verdict may need, and how to give them.

    `has_file_to_label` says whether the user has named a file to enter labels in already.
    """
    remaining = len(comparison.to_label)
    if remaining == 0:
        return ["No label is missing. A verdict needs a wider margin, or a fresh and larger pool."]
    if comparison.labels_needed is None:
        forecast = (
            f"The {remaining:,} labels that are missing will likely bring no verdict, unless one "
            "model is clearly the better: that needs a wider margin, or a larger pool."
        )
    else:
        forecast = (
            f"A verdict will likely need about {comparison.labels_needed:,} of the {remaining:,} "
            "labels that are missing. That is a forecast, and no guarantee."
        )
    if has_file_to_label:
        next_step = "Label from the top, as many as you like, and call again with --labels_file."
    else:
        next_step = "--output=to_label.csv writes the rows to label."
    return [forecast, next_step]
