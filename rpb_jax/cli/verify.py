"""Check a certificate against its files; with --dataset, measure again."""

from typing import Any

import rpb_jax
from rpb_jax.cli.flags import JSON, LIST, LOSS, OWN_MODEL, READING, TEXT, WORKDIR, Flag, Flags
from rpb_jax.cli.terminal import say, say_result, status_of

FLAGS: Flags = {
    **WORKDIR,
    "dataset": Flag(TEXT, "The run's data, to measure the counts again."),
    **READING,
    **OWN_MODEL,
    **LOSS,
    "model_file": Flag(
        TEXT, "For stored predictions, a file that must have the hash which they recorded."
    ),
    "old": Flag(TEXT, "For a comparison, the old model's directory, if it has moved."),
    "new": Flag(LIST, "Likewise those of the new models."),
    **JSON,
}


def run(workdir: str, json: bool, dataset: str | None = None, **given: Any) -> int:
    from rpb_jax.certificates import closing_words

    if "new" in given:
        given["new"] = {name: name for name in given["new"]}
    certificate = rpb_jax.verify(workdir, dataset, **given)
    if json:
        say_result(certificate.to_json(), as_json=True)
        return status_of([certificate])
    checked = "its files, every KL" if certificate.kind in ("run", "stream") else "its files"
    say(f"The certificate checks out: {checked} and every bound.")
    if dataset is None:
        say("The counts were taken as stored: only the data can confirm them.")
    else:
        say("Measuring again gave the same counts.")
    say("It assumes:", *(f"- {sentence}" for sentence in certificate.assumptions))
    say(*closing_words(certificate))
    return status_of([certificate])
