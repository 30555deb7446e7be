"""Predict with the certified classifier: its fixed network or, if randomized, fresh draws."""

from typing import Any

from rpb_jax.cli.flags import (
    OVERWRITE,
    OWN_MODEL,
    READING,
    SWITCH,
    TEXT,
    WHOLE,
    WORKDIR,
    Flag,
    Flags,
)
from rpb_jax.cli.terminal import say, status_of

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(TEXT, "The file of inputs; labels are ignored.", is_required=True),
    **READING,
    "output": Flag(TEXT, "The .csv or .npy file to write.", is_required=True),
    **OVERWRITE,
    "id_column": Flag(TEXT, "A column to copy next to the predictions."),
    **OWN_MODEL,
    "outputs": Flag(SWITCH, "Write the outputs instead of labels.", False),
    "class_names": Flag(
        SWITCH, "With --outputs, name the columns by class instead of by number.", False
    ),
    "stage": Flag(
        WHOLE, "The stage that predicts (default: the certified one); 0 is an untouched model."
    ),
    "seed": Flag(
        WHOLE, "Repeats a randomized classifier's draws; never reuse it (default: fresh entropy)."
    ),
}
_ABOUT_MARKS = ("answered_error", "answered", "coverage")


def run(output: str, stage: int | None = None, **given: Any) -> int:
    from rpb_jax.commands.predict import predict_file

    n, certificate = predict_file(output=output, stage=stage, **given)
    say(f"Wrote {n} predictions to {output}.")
    if stage is None:
        about_marks = (claim for claim in certificate.claims if claim.metric in _ABOUT_MARKS)
        say(*(rule for rule in certificate.rules if rule.is_met), *about_marks)
    say(certificate.statement(stage))
    return status_of([certificate])
