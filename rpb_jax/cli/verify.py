"""Check a certificate against its files; with --dataset, measure again."""

from typing import Any

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.errors import RpbError


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The run's data, to measure the counts again.")
    common_flags.define_own_model(values)
    common_flags.define_loss(values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.streams.stored import is_stream

    options, dataset = common_flags.read_options(values), None
    if values.dataset is not None:
        dataset = rpb_jax.data.load(values.dataset, **options)
    elif options:
        raise RpbError(f"--{next(iter(options))} is for measuring again, which needs --dataset")
    model, loss = common_flags.named_model(values), common_flags.loss_setting(values)
    certificate: Any
    if not is_stream(values.workdir):
        certificate = rpb_jax.verify(values.workdir, dataset, model, **loss)
    elif dataset is not None:
        raise RpbError("a stream cannot be measured again: leave --dataset out")
    elif model is not None:
        certificate = rpb_jax.streams.load(values.workdir, model).certificate
    else:
        certificate = rpb_jax.streams.verify(values.workdir)
    print("The certificate checks out: its files, every KL and every bound.")
    if dataset is None:
        print("The counts were taken as stored: only the data can confirm them.")
    else:
        print("Measuring again gave the same counts.")
    print("It assumes:", *(f"- {sentence}" for sentence in certificate.assumptions), sep="\n")
    print(certificate.statement())
