"""Add a batch to a stream and certify again; the first call starts the stream."""

from typing import Any

from absl import flags

from rpb_jax.cli import common_flags


def define_flags(values: flags.FlagValues) -> None:
    integer = flags.DEFINE_integer
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The file with the new batch.", required=True)
    integer(
        "horizon",
        None,
        "The most stages the stream will have (default: no limit).",
        flag_values=values,
    )
    flags.DEFINE_float(
        "gamma", None, "The weight of the previous stage in B_t.", flag_values=values
    )
    flags.DEFINE_bool("score_only", False, "Tighten the bounds and train no new stage.", values)
    integer(
        "max_scored",
        None,
        "Retire all but this many newest stages (default: 32).",
        flag_values=values,
    )
    common_flags.define_training(values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.cli.table import describe

    def announce(certificate: Any) -> None:
        print(describe(certificate), flush=True)

    rpb_jax.streams.update_stored(
        values.workdir,
        rpb_jax.data.load(values.dataset, **common_flags.read_options(values)),
        common_flags.model_to_train(values),
        announce=announce,
        **common_flags.given(values, ("horizon", "gamma", "score_only", "max_scored")),
        **common_flags.training_settings(values),
    )
