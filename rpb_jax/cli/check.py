"""Test every claim on new data, and exit with 3 on an alarm."""

from typing import Any

import rpb_jax
from rpb_jax.cli.exit_status import ALARM
from rpb_jax.cli.flags import (
    NUMBER,
    SWITCH,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.shared_flags import (
    CERTIFIED_LOSS,
    JSON,
    OWN_MODEL,
    READING,
    STORED_COLUMNS,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_json, print_text

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the file of new data, which must be a random sample of new cases.",
        is_required=True,
    ),
    **READING,
    **OWN_MODEL,
    **CERTIFIED_LOSS,
    "labels": Flag(
        SWITCH,
        FlagGroup.CLAIMS,
        "Requires labels, which is the default. --nolabels takes rows without them, and tests "
        "only the claims that need none.",
    ),
    "false_alarm_rate": Flag(
        NUMBER,
        FlagGroup.CLAIMS,
        "Sets the probability of an alarm although all claims hold. The default is 0.01.",
    ),
    "seed": Flag(
        WHOLE,
        FlagGroup.SEEDS,
        "Makes the draws, and the choice of a row of each group, repeatable.",
    ),
    **STORED_COLUMNS,
    **JSON,
}
MAIN_FLAGS = ("workdir", "dataset", "labels", "false_alarm_rate", "model", "json")


def run(workdir: str, dataset: str, json: bool, **given: Any) -> int:
    """Checks the claims, and prints what was seen beside what was certified."""
    result = rpb_jax.check(workdir, dataset, **given)
    if json:
        print_json(result.to_json())
    else:
        print_text(str(result))
    return ALARM if result.alarm else 0
