"""Certify a model that was trained elsewhere, from its predictions on rows it never saw."""

import sys
from typing import Any

import rpb_jax
from rpb_jax.cli.flags import (
    CLAIMS,
    JSON,
    LIST,
    NUMBER,
    READING,
    STORED_COLUMNS,
    SWITCH,
    TEXT,
    TRAINING,
    WHOLE,
    WORKDIR,
    Flag,
    Flags,
)
from rpb_jax.cli.terminal import say, show, status_of, status_of_verdict
from rpb_jax.data import doubts
from rpb_jax.data.stored_predictions import COLUMN_OPTIONS, FILE_OPTIONS

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(TEXT, "A table with the true labels and the predictions.", is_required=True),
    **STORED_COLUMNS,
    "passed_columns": Flag(LIST, "Or a column of pass or fail, or two, and then no labels."),
    "margin": Flag(NUMBER, "By how much the first of two may be worse; exits as compare does."),
    **CLAIMS,
    "model_file": Flag(TEXT, "The model's file, whose hash the certificate records."),
    **{name: TRAINING[name] for name in ("confidence", "classes", "loss")},
    "seed": Flag(WHOLE, "Chooses one row of each group, with the data (default: 0)."),
    "never_saw_data": Flag(SWITCH, "Says what running this command declares anyway."),
    **{name: READING[name] for name in (*COLUMN_OPTIONS, *FILE_OPTIONS, *doubts.OPTIONS)},
    **JSON,
}


def run(dataset: str, json: bool, **given: Any) -> int:
    from rpb_jax.commands.certify import DECLARATION

    certificate = rpb_jax.certify_predictions(dataset, **given)
    say(DECLARATION, file=sys.stderr if json else None)
    show(certificate, as_json=json)
    return status_of_verdict(certificate) if "margin" in given else status_of([certificate])
