"""Test every claim on new data, and exit with 3 on an alarm."""

from typing import Any

import rpb_jax
from rpb_jax.cli.flags import (
    JSON,
    LOSS,
    NUMBER,
    OWN_MODEL,
    READING,
    STORED_COLUMNS,
    SWITCH,
    TEXT,
    WHOLE,
    WORKDIR,
    Flag,
    Flags,
)
from rpb_jax.cli.terminal import ALARM, say_result

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(TEXT, "The file of new data.", is_required=True),
    **READING,
    **OWN_MODEL,
    **LOSS,
    "labels": Flag(SWITCH, "--nolabels tests only the claims that need no labels."),
    "false_alarm_rate": Flag(NUMBER, "The chance of an alarm if all claims hold (default: 0.01)."),
    "seed": Flag(WHOLE, "Repeats the draws, and the choice of a row of each group."),
    **STORED_COLUMNS,
    **JSON,
}


def run(workdir: str, dataset: str, json: bool, **given: Any) -> int:
    found = rpb_jax.check(workdir, dataset, **given)
    say_result(found.to_json() if json else str(found), as_json=json)
    return ALARM if found.alarm else 0
