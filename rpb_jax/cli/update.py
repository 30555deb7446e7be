"""Add a batch to a stream and certify again; the first call starts the stream."""

import functools
from typing import Any

import rpb_jax
from rpb_jax.cli.flags import (
    AIMS,
    JSON,
    NUMBER,
    READING,
    SWITCH,
    TEXT,
    TRAINING,
    WHOLE,
    WORKDIR,
    Flag,
    Flags,
)
from rpb_jax.cli.terminal import show, status_of

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(TEXT, "The file with the new batch.", is_required=True),
    **READING,
    "horizon": Flag(WHOLE, "The most stages the stream will have (default: no limit)."),
    "gamma": Flag(NUMBER, "The weight of the previous stage in B_t."),
    "score_only": Flag(SWITCH, "Tighten the bounds and train no new stage."),
    "max_scored": Flag(WHOLE, "Retire all but this many newest stages (default: 32)."),
    **TRAINING,
    **dict.fromkeys(AIMS, Flag(NUMBER, "Not for a stream: see `rpb train --method=holdout`.")),
    **JSON,
}


def run(workdir: str, dataset: str, json: bool, **given: Any) -> int:
    announce = functools.partial(show, as_json=json)
    return status_of([rpb_jax.streams.update_stored(workdir, dataset, announce=announce, **given)])
