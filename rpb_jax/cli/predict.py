"""Predict with the certified classifier: a fresh draw of the weights for each example."""

import pathlib
import secrets

from absl import flags

from rpb_jax.cli import common_flags
from rpb_jax.errors import RpbError


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The file of inputs; labels are ignored.", required=True)
    flags.DEFINE_string("output", None, "The .csv or .npy file to write.", values, required=True)
    common_flags.define_own_model(values)
    flags.DEFINE_bool("outputs", False, "Write the sampled outputs instead of labels.", values)
    stage = "The stage that predicts (default: the certified one)."
    flags.DEFINE_integer("stage", None, stage, flag_values=values)
    seed = "Repeats the draws. Reusing it reuses classifiers (default: fresh entropy)."
    flags.DEFINE_integer("seed", None, seed, flag_values=values)


def run(values: flags.FlagValues) -> None:
    import rpb_jax
    from rpb_jax.backend.keys import seed_key
    from rpb_jax.streams.stored import is_stream

    if pathlib.Path(values.output).resolve() == pathlib.Path(values.dataset).resolve():
        raise RpbError("--output is the file of inputs, which would be lost: choose another")
    load = rpb_jax.streams.load if is_stream(values.workdir) else rpb_jax.load_run
    run = load(values.workdir, common_flags.named_model(values))
    inputs = rpb_jax.data.load_inputs(values.dataset, **common_flags.read_options(values))
    key = seed_key(secrets.randbits(64) if values.seed is None else values.seed)
    labels = run.predict(key, inputs, stage=values.stage, outputs=values.outputs)
    rpb_jax.data.write_predictions(values.output, labels)
    print(f"Wrote {len(labels)} predictions to {values.output}.")
    print(run.certificate.statement(values.stage))
