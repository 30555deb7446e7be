"""Predict with the certified classifier: its fixed network or, if randomized, fresh draws."""

from typing import Any

from rpb_jax.cli.exit_status import choose_alarm_status
from rpb_jax.cli.flags import (
    SWITCH,
    TEXT,
    WHOLE,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.shared_flags import (
    OVERWRITE,
    OWN_MODEL,
    READING,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_lines

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the file of inputs. Any labels in it are ignored.",
        is_required=True,
    ),
    **READING,
    "output": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the .csv or .npy file to write. A run that abstains, or gives sets or intervals, "
        "needs a .csv file.",
        is_required=True,
    ),
    **OVERWRITE,
    "id_column": Flag(TEXT, FlagGroup.COLUMNS, "Copies this column in front of the predictions."),
    **OWN_MODEL,
    "outputs": Flag(
        SWITCH, FlagGroup.FILES, "Writes the model's logits in place of labels.", default=False
    ),
    "class_names": Flag(
        SWITCH,
        FlagGroup.FILES,
        "Names the columns of --outputs by class, as in prediction_yes, and not by number.",
        default=False,
    ),
    "stage": Flag(
        WHOLE,
        FlagGroup.MODEL,
        "Predicts with another stage than the certified one. 0 is a pretrained model as it was "
        "given.",
    ),
    "seed": Flag(
        WHOLE,
        FlagGroup.SEEDS,
        "Makes a randomized classifier's draws repeatable; by default they are fresh. Never reuse "
        "a seed in production, or row i of every call meets the same classifier.",
    ),
}
MAIN_FLAGS = ("workdir", "dataset", "output", "overwrite", "id_column", "outputs", "model")
# The claims about the columns that aims add to the predictions.
_METRICS_OF_AIMS = ("answered_error", "answered", "coverage")


def run(workdir: str, output: str, stage: int | None = None, **given: Any) -> int:
    """Writes the predictions, and prints what is guaranteed of them."""
    from rpb_jax.certificates.base_certificate import state_met_target
    from rpb_jax.commands.predict import predict_file
    from rpb_jax.store.targets import read_run_target

    n, certificate = predict_file(workdir, output=output, stage=stage, **given)
    print_lines(f"Wrote {n} predictions to {output}.")
    if stage is None:  # The thresholds are those of the certified classifier alone.
        met_target = state_met_target(certificate, read_run_target(workdir, certificate.classes))
        rules = [rule for rule in certificate.rules if rule.is_met]
        claims = [claim for claim in certificate.claims if claim.metric in _METRICS_OF_AIMS]
        print_lines(*met_target, *rules, *claims)
    print_lines(certificate.statement(stage))
    return choose_alarm_status([certificate])
