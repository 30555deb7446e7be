"""Add a batch to a stream and certify again; the first call starts the stream."""

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.cli.common_flags import NUMBER, SWITCH, WHOLE

_SETTINGS: common_flags.Definitions = {
    "horizon": (WHOLE, "The most stages the stream will have (default: no limit)."),
    "gamma": (NUMBER, "The weight of the previous stage in B_t."),
    "score_only": (SWITCH, "Tighten the bounds and train no new stage."),
    "max_scored": (WHOLE, "Retire all but this many newest stages (default: 32)."),
    **common_flags.TRAINING,
}


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The file with the new batch.", required=True)
    common_flags.define(values, _SETTINGS)
    common_flags.define_json(values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.cli.table import show

    rpb_jax.streams.update_stored(
        values.workdir,
        values.dataset,
        announce=lambda certificate: show(certificate, as_json=values.json),
        **common_flags.given(values, _SETTINGS),
        **common_flags.read_options(values),
    )
