"""Check a certificate against its files; with --dataset, measure again."""

from typing import Any

import rpb_jax
from rpb_jax.cli.exit_status import choose_alarm_status
from rpb_jax.cli.flags import (
    LIST,
    TEXT,
    Flag,
    FlagGroup,
    Flags,
)
from rpb_jax.cli.shared_flags import (
    CERTIFIED_LOSS,
    JSON,
    OWN_MODEL,
    READING,
    WORKDIR,
)
from rpb_jax.cli.terminal import print_json, print_lines

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        FlagGroup.FILES,
        "Names the data that were certified, to measure the counts again. Without it, the counts "
        "are taken as stored.",
    ),
    **READING,
    **OWN_MODEL,
    **CERTIFIED_LOSS,
    "model_file": Flag(
        TEXT,
        FlagGroup.MODEL,
        "Names a file that must have the SHA-256 which a certificate of stored predictions "
        "recorded.",
    ),
    "old": Flag(
        TEXT, FlagGroup.MODEL, "Names the directory of a comparison's old model, if it has moved."
    ),
    "new": Flag(
        LIST,
        FlagGroup.MODEL,
        "Names the directories of a comparison's new models, with commas, if they have moved.",
    ),
    **JSON,
}
MAIN_FLAGS = ("workdir", "dataset", "model", "model_file", "json")


def run(workdir: str, json: bool, dataset: str | None = None, **given: Any) -> int:
    """Verifies the directory, and prints what was checked, assumed and certified."""
    from rpb_jax.certificates.base_certificate import closing_words, state_assumptions
    from rpb_jax.store.targets import read_run_target

    if "new" in given:
        given["new"] = {name: name for name in given["new"]}
    certificate = rpb_jax.verify(workdir, dataset, **given)
    if json:
        print_json(certificate.to_json())
        return choose_alarm_status([certificate])
    has_kl = certificate.kind in ("run", "stream") and not certificate.is_holdout
    checked = "its files, every KL" if has_kl else "its files"
    print_lines(f"The certificate checks out: {checked} and every bound.")
    if dataset is None:
        print_lines("The counts were taken as stored: only the data can confirm them.")
    else:
        print_lines("Measuring again gave the same counts.")
    print_lines("It assumes:", *(f"- {sentence}" for sentence in state_assumptions(certificate)))
    print_lines(*closing_words(certificate, read_run_target(workdir, certificate.classes)))
    return choose_alarm_status([certificate])
