"""Add a batch to a stream and certify again; the first call starts the stream."""

import functools
from typing import Any

import rpb_jax
from rpb_jax.cli.exit_status import choose_alarm_status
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
    AIMS,
    JSON,
    READING,
    TRAINING,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_certificate

# A stream takes no aims. They are flags here so that their refusal can say what to do.
_REFUSED_AIM = Flag(
    NUMBER, FlagGroup.CLAIMS, "Is refused for a stream: use `rpb train --method=holdout`."
)
FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the file with the new batch. Every example must enter the stream exactly once.",
        is_required=True,
    ),
    **READING,
    "horizon": Flag(
        WHOLE,
        FlagGroup.STAGES,
        "Sets the most stages that the stream will have, each with an equal share of the "
        "probability of failure. By default there is no limit, and stage t gets 1/(t(t+1)).",
    ),
    "gamma": Flag(
        NUMBER,
        FlagGroup.STAGES,
        "Sets the weight of the previous stage's bound in B_t, from 0 to 1.",
    ),
    "score_only": Flag(
        SWITCH,
        FlagGroup.STAGES,
        "Uses the batch to tighten the existing bounds, and trains no new stage. Decide on it "
        "before you look at the batch.",
    ),
    "max_scored": Flag(
        WHOLE,
        FlagGroup.STAGES,
        "Scores only this many of the newest stages on each batch; the others keep their bounds. "
        "The default is 32.",
    ),
    **TRAINING,
    **dict.fromkeys(AIMS, _REFUSED_AIM),
    **JSON,
}
MAIN_FLAGS = (
    "workdir",
    "dataset",
    "label_column",
    "ignore_columns",
    "classes",
    "horizon",
    "score_only",
    "preset",
    "classifier",
    "model",
    "confidence",
)


def run(workdir: str, dataset: str, json: bool, **given: Any) -> int:
    """Adds the batch, and prints every stage's bounds and which stage to deploy."""
    announce = functools.partial(print_certificate, as_json=json)
    certificate = rpb_jax.streams.update_stored(workdir, dataset, announce=announce, **given)
    return choose_alarm_status([certificate])
