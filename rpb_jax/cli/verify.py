"""Check a certificate against its files; with --dataset, measure again."""

import pathlib
from typing import Any

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.cli.terminal import say, say_json
from rpb_jax.errors import RpbError
from rpb_jax.store.layout import is_stream


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The run's data, to measure the counts again.")
    common_flags.define_own_model(values)
    common_flags.define_loss(values)
    common_flags.define_json(values)


def run(values: flags.FlagValues) -> None:
    from rpb_jax.certificates import closing_words

    certificate = _verified(values)
    if values.json:
        say_json(certificate.to_json())
        return
    checked = "its files, every KL" if certificate.stages else "its files"
    print(f"The certificate checks out: {checked} and every bound.")
    if values.dataset is None:
        print("The counts were taken as stored: only the data can confirm them.")
    else:
        print("Measuring again gave the same counts.")
    say("It assumes:", *(f"- {sentence}" for sentence in certificate.assumptions))
    say(*closing_words(certificate))


def _verified(values: flags.FlagValues) -> Any:
    import rpb_jax

    options = common_flags.read_options(values)
    if not is_stream(pathlib.Path(values.workdir)):
        given = common_flags.given(values, ["loss", "backbone"])
        return rpb_jax.verify(values.workdir, values.dataset, values.model, **given, **options)
    if values.dataset is not None or options:
        raise RpbError("a stream cannot be measured again: leave --dataset and its options out")
    certificate = rpb_jax.streams.verify(values.workdir)
    if values.model is not None or values.backbone is not None:
        rpb_jax.streams.load(values.workdir, values.model, backbone=values.backbone)
    return certificate
