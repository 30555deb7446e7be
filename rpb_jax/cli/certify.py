"""Certify a model that was trained elsewhere, from its predictions on rows it never saw."""

import sys
from typing import Any

import rpb_jax
from rpb_jax.cli.exit_status import choose_alarm_status, choose_verdict_status
from rpb_jax.cli.flags import (
    LIST,
    NUMBER,
    SWITCH,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.shared_flags import (
    CLAIMS,
    JSON,
    READING,
    STORED_COLUMNS,
    TRAINING,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_certificate, print_lines
from rpb_jax.data import doubts
from rpb_jax.data.named_columns import COLUMN_OPTIONS, FILE_OPTIONS

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names a table with the true labels and the model's predictions, on rows that the model "
        "never saw.",
        is_required=True,
    ),
    **STORED_COLUMNS,
    "passed_columns": Flag(
        LIST,
        FlagGroup.COLUMNS,
        "Names a column of pass or fail, or two to compare, in place of labels and predictions.",
    ),
    "margin": Flag(
        NUMBER,
        FlagGroup.CLAIMS,
        "Asks whether the first of two columns is worse than the second by at most this much. The "
        "exit status is then that of `rpb compare`.",
    ),
    **CLAIMS,
    "model_file": Flag(
        TEXT, FlagGroup.MODEL, "Names the model's file, whose SHA-256 the certificate records."
    ),
    **{name: TRAINING[name] for name in ("confidence", "classes", "loss")},
    "seed": Flag(
        WHOLE,
        FlagGroup.SEEDS,
        "Chooses the row of each group, and the rows that are set aside for thresholds, together "
        "with the data. The default is 0.",
    ),
    "never_saw_data": Flag(
        SWITCH,
        FlagGroup.MODEL,
        "Declares that the model never saw these rows, as running this command does anyway.",
    ),
    **{
        name: READING[name]
        for name in (*COLUMN_OPTIONS, *FILE_OPTIONS, *doubts.DECLARATION_OPTIONS)
    },
    **JSON,
}
MAIN_FLAGS = (
    "workdir",
    "dataset",
    "label_column",
    "prediction_columns",
    "score_columns",
    "passed_columns",
    "group_column",
    "metrics",
    "target",
    "confidence",
)


def run(dataset: str, json: bool, **given: Any) -> int:
    """Certifies the predictions, and prints what that declares and what is certified."""
    from rpb_jax.commands.certify import PREDICTIONS_DECLARATION

    certificate = rpb_jax.certify_predictions(dataset, **given)
    print_lines(PREDICTIONS_DECLARATION, file=sys.stderr if json else sys.stdout)
    print_certificate(certificate, as_json=json)
    if "margin" in given:
        return choose_verdict_status(certificate)
    return choose_alarm_status([certificate])
