"""Flags that several commands share. Each is a keyword of the function behind the command."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from absl import flags

from rpb_jax.base.errors import RpbError
from rpb_jax.data.options import ReadOptions

TEXT, LIST, REPEATED = flags.DEFINE_string, flags.DEFINE_list, flags.DEFINE_multi_string
WHOLE, NUMBER, SWITCH = flags.DEFINE_integer, flags.DEFINE_float, flags.DEFINE_bool


class Flag(NamedTuple):
    """One flag. Unless it has a default or is given, the command's function is not passed it."""

    define: Callable[..., Any]
    help: str
    default: Any = None
    is_required: bool = False


class _GrowingList(flags.Flag[str]):
    """Comma-separated items. Given again, as a refusal advises, it adds to them."""

    def parse(self, argument: str | None) -> None:
        super().parse(",".join(filter(None, [self.value, argument])))


def _define_growing_list(
    name: str, default: None, help: str, *, flag_values: flags.FlagValues, required: bool
) -> None:
    flag = _GrowingList(flags.ArgumentParser(), flags.ArgumentSerializer(), name, default, help)
    flags.DEFINE_flag(flag, flag_values, required=required)


Flags = Mapping[str, Flag]

WORKDIR: Flags = {"workdir": Flag(TEXT, "The run directory.", is_required=True)}
JSON: Flags = {"json": Flag(SWITCH, "Print the result alone on standard output, as JSON.", False)}
READING: Flags = {
    field.name: Flag(
        _define_growing_list if field.name in ("assume", "ignore_columns") else TEXT,
        field.metadata["help"],
    )
    for field in dataclasses.fields(ReadOptions)
}
OWN_MODEL: Flags = {
    "model": Flag(TEXT, "package.module:factory, if the run was made with a model of your own."),
    "backbone": Flag(TEXT, "The run's backbone, if its folder has moved."),
}
OVERWRITE: Flags = {"overwrite": Flag(SWITCH, "Replace --output whatever it holds.", False)}
LOSS: Flags = {
    "loss": Flag(
        TEXT,
        "In place of the 0-1 loss: absolute_error:SCALE for regression, with errors clipped at "
        "SCALE; or package.module:name of an rpb_jax.Loss.",
    )
}
STORED_COLUMNS: Flags = {
    "prediction_columns": Flag(
        LIST, "The stored predictions, or two to compare (default: prediction)."
    ),
    "score_columns": Flag(TEXT, "In their place, each class's scores, as in Yes=p_yes,No=p_no."),
}
# What `train` and `update` share: the model, the budget and the recipe.
TRAINING: Flags = {
    "preset": Flag(
        TEXT, "The defaults: tight (for a table), fast (for other data), paper or neurips."
    ),
    "classifier": Flag(TEXT, "randomized (the default), or single for one fixed network."),
    "confidence": Flag(NUMBER, "The probability that the certificate holds (default: 0.965)."),
    "model": Flag(TEXT, "linear, mlp, cnn, edges, or package.module:factory."),
    "frozen": Flag(LIST, "Paths or patterns of parameters to keep fixed."),
    "backbone": Flag(TEXT, "A pretrained image or text model: its Hugging Face name, or a folder."),
    "never_saw_data": Flag(SWITCH, "Declares that pretrained weights never saw these examples."),
    **LOSS,
    "classes": Flag(LIST, "The possible labels (default: those that occur)."),
    "scaling": Flag(TEXT, "auto, or none to hand arrays to the model as they are."),
    "inequality": Flag(TEXT, "split_kl, betting, or (not for streams) bernstein."),
    "delta": Flag(NUMBER, "Chance that the data mislead (default: 0.025)."),
    "delta_mc": Flag(NUMBER, "Chance that the draws mislead (default: 0.01)."),
    "draws": Flag(WHOLE, "Classifiers drawn for each example in measuring."),
    "seed": Flag(WHOLE, "Decides the shuffle and every draw, with the data (default: 0)."),
    # Every field of `Recipe` that can be written as text.
    "posterior": Flag(TEXT, "The family of the posteriors: gaussian (the default) or low_rank."),
    "epochs": Flag(WHOLE, "Passes over each stage's training examples."),
    "min_steps": Flag(WHOLE, "Small chunks get more passes, up to this many steps."),
    "batch_size": Flag(WHOLE, "Examples in each step."),
    "optimizer": Flag(TEXT, "adam or sgd."),
    "learning_rate": Flag(NUMBER, "Step size for distributions."),
    "schedule": Flag(TEXT, "cosine, where steps shrink to zero over a stage, or constant."),
    "parameterization": Flag(
        TEXT, "relative, for steps in units of the prior's spread, or softplus."
    ),
    "prior_std": Flag(NUMBER, "Standard deviation of each weight under the first prior."),
    "prior_scale": Flag(NUMBER, "Or that deviation as a multiple of the starting weights' spread."),
    "objective": Flag(TEXT, "What is minimised: kl, mcallester, quadratic, lambda, bbb."),
    "surrogate": Flag(TEXT, "What stands in for the 0-1 loss: margin, paper or neurips."),
    "excess": Flag(TEXT, "Which stages train on the excess loss: never, later or always."),
    "kl_weight": Flag(NUMBER, "Factor on the KL in training."),
    "kl_discount": Flag(NUMBER, "A further factor on a stage's KL for each stage that follows it."),
    "revisit": Flag(SWITCH, "Train each stage on the earlier chunks too."),
    "sample_activations": Flag(SWITCH, "Train with fresh noise for each example, not each batch."),
    "warm_start": Flag(SWITCH, "Fit one network in a first stage that has no bound."),
    "output_noise": Flag(
        NUMBER, "How far a warm start's noise may move the outputs; 0 is no limit."
    ),
    "ignore_kl": Flag(SWITCH, "Fit one network in every stage, as suits a stream."),
    "point_learning_rate": Flag(NUMBER, "Step size for single networks."),
    "point_epochs": Flag(WHOLE, "Passes for single networks."),
    "point_min_steps": Flag(WHOLE, "The fewest steps for single networks."),
    "weight_decay": Flag(NUMBER, "AdamW's decay, for single networks."),
    "sparsity": Flag(NUMBER, "Penalty on the length of each input's weights, for single networks."),
    "ridge": Flag(NUMBER, "Penalty on the squared weights, for single networks."),
    "dropout": Flag(NUMBER, "The part of the last hidden layer left out, for single networks."),
    "label_smoothing": Flag(NUMBER, "The part of each label that is spread, for single networks."),
    "shift": Flag(WHOLE, "Move images by up to this many pixels, in training only."),
    "bfloat16": Flag(SWITCH, "Round the operands of training's products, for accelerators."),
}
AIMS: Flags = {
    "answered_error": Flag(
        NUMBER, "Abstain where unsure, so that at most this share of answers err."
    ),
    "coverage": Flag(NUMBER, "Give label sets, or intervals, that hold the truth this often."),
}
CLAIMS: Flags = {
    "metrics": Flag(LIST, "Claims: error, recall, precision, false_positive_rate, balanced_error."),
    "target": Flag(TEXT, "A claim to aim at, in quotes, such as 'recall:Yes>=0.8'."),
    **AIMS,
}
# What decides a run of `train` or `sweep`.
RUN: Flags = {
    **TRAINING,
    **READING,
    **CLAIMS,
    "class_weights": Flag(
        TEXT, "How much each class's mistakes count: balanced, or as in Yes=3,No=1."
    ),
    "method": Flag(
        TEXT,
        "recursive, uninformed, informed, informed_excess, or (for a table, by default) holdout.",
    ),
    "sample_size": Flag(WHOLE, "Use a random subset of this many examples, or groups."),
    "stages": Flag(WHOLE, "The number of stages T."),
    "split": Flag(TEXT, "geometric, uniform, or sizes or fractions with commas."),
    "gamma": Flag(TEXT, "The weight of the previous stage, in [0, 1]; or one for each."),
    "shares": Flag(TEXT, "Each stage's weight in delta and delta_mc, with commas."),
    "reference_share": Flag(
        NUMBER, "The part of a stage's share for a test-set bound on the last."
    ),
    "prior_grid": Flag(SWITCH, "Choose the first prior's variance from a grid."),
    "bins": Flag(WHOLE, "Encode numbers piece by piece over this many bins; 0 only scales them."),
    "label_statistics": Flag(SWITCH, "Encode columns with many values by their mean label too."),
    "untouched_share": Flag(
        NUMBER, "The part of delta that tests a pretrained model as it is given."
    ),
}
RUNS: Flags = {
    **WORKDIR,
    "dataset": Flag(
        TEXT,
        "mnist_sample, mnist, cifar10, another TFDS name, a file, or a folder of pictures.",
        "mnist_sample",
    ),
    **RUN,
    "seeds": Flag(LIST, "Several seeds, in place of --seed: one run for each."),
}


def defined(table: Flags) -> flags.FlagValues:
    """The flags of a table, ready to be parsed."""
    values = flags.FlagValues()
    for name, flag in table.items():
        flag.define(name, flag.default, flag.help, flag_values=values, required=flag.is_required)
    return values


def run_setting(name: str, value: Any) -> Any:
    """The value of one of `RUNS`, as the keyword of `train` takes it."""
    if name == "seeds":
        return [int(seed) if seed.isdigit() else seed for seed in value]
    if name not in ("split", "gamma", "shares") or (name == "split" and value.isalpha()):
        return value
    try:
        numbers = [float(part) for part in value.split(",")]
    except ValueError:
        raise RpbError(f"--{name}={value} is not a list of numbers with commas") from None
    return numbers[0] if name == "gamma" and len(numbers) == 1 else numbers
