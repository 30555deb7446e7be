"""Flags that several commands share. Each is a keyword of the function behind the command."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from absl import flags

from rpb_jax.data import ReadOptions
from rpb_jax.errors import RpbError

Definitions = Mapping[str, tuple[Callable[..., Any], str]]

TEXT, LIST = flags.DEFINE_string, flags.DEFINE_list
WHOLE, NUMBER, SWITCH = flags.DEFINE_integer, flags.DEFINE_float, flags.DEFINE_bool

READ_OPTIONS: Definitions = {
    field.name: (TEXT, field.metadata["help"]) for field in dataclasses.fields(ReadOptions)
}
_LOSS = (
    "In place of the 0-1 loss: absolute_error:SCALE for regression, with errors clipped at SCALE; "
    "or package.module:name of an rpb_jax.Loss."
)

STORED_COLUMNS: Definitions = {
    "prediction_columns": (
        LIST,
        "The stored predictions, or two to compare (default: prediction).",
    ),
    "score_columns": (TEXT, "In their place, each class's scores, as in Yes=p_yes,No=p_no."),
}
# What `train` and `update` share: the model, the budget and the recipe.
TRAINING: Definitions = {
    "preset": (TEXT, "The defaults: tight (for a table), fast (for other data), paper or neurips."),
    "classifier": (TEXT, "randomized (the default), or single for one fixed network."),
    "confidence": (NUMBER, "The probability that the certificate holds (default: 0.965)."),
    "model": (TEXT, "linear, mlp, cnn, edges, or package.module:factory."),
    "frozen": (LIST, "Paths or patterns of parameters to keep fixed."),
    "backbone": (TEXT, "A pretrained image or text model: its Hugging Face name, or a folder."),
    "never_saw_data": (SWITCH, "Declares that pretrained weights never saw these examples."),
    "loss": (TEXT, _LOSS),
    "classes": (LIST, "The possible labels (default: those that occur)."),
    "scaling": (TEXT, "auto, or none to hand arrays to the model as they are."),
    "inequality": (TEXT, "split_kl, betting, or (not for streams) bernstein."),
    "delta": (NUMBER, "Chance that the data mislead (default: 0.025)."),
    "delta_mc": (NUMBER, "Chance that the draws mislead (default: 0.01)."),
    "draws": (WHOLE, "Classifiers drawn for each example in measuring."),
    "seed": (WHOLE, "Decides the shuffle and every draw, with the data (default: 0)."),
    # Every field of `Recipe` that can be written as text.
    "posterior": (TEXT, "The family of the posteriors: gaussian (the default) or low_rank."),
    "epochs": (WHOLE, "Passes over each stage's training examples."),
    "min_steps": (WHOLE, "Small chunks get more passes, up to this many steps."),
    "batch_size": (WHOLE, "Examples in each step."),
    "optimizer": (TEXT, "adam or sgd."),
    "learning_rate": (NUMBER, "Step size for distributions."),
    "schedule": (TEXT, "cosine, where steps shrink to zero over a stage, or constant."),
    "parameterization": (TEXT, "relative, for steps in units of the prior's spread, or softplus."),
    "prior_std": (NUMBER, "Standard deviation of each weight under the first prior."),
    "prior_scale": (NUMBER, "Or that deviation as a multiple of the starting weights' spread."),
    "objective": (TEXT, "What is minimised: kl, mcallester, quadratic, lambda, bbb."),
    "surrogate": (TEXT, "What stands in for the 0-1 loss: margin, paper or neurips."),
    "excess": (TEXT, "Which stages train on the excess loss: never, later or always."),
    "kl_weight": (NUMBER, "Factor on the KL in training."),
    "kl_discount": (NUMBER, "A further factor on a stage's KL for each stage that follows it."),
    "revisit": (SWITCH, "Train each stage on the earlier chunks too."),
    "sample_activations": (SWITCH, "Train with fresh noise for each example, not each batch."),
    "warm_start": (SWITCH, "Fit one network in a first stage that has no bound."),
    "output_noise": (NUMBER, "How far a warm start's noise may move the outputs; 0 is no limit."),
    "ignore_kl": (SWITCH, "Fit one network in every stage, as suits a stream."),
    "point_learning_rate": (NUMBER, "Step size for single networks."),
    "point_epochs": (WHOLE, "Passes for single networks."),
    "point_min_steps": (WHOLE, "The fewest steps for single networks."),
    "weight_decay": (NUMBER, "AdamW's decay, for single networks."),
    "sparsity": (NUMBER, "Penalty on the length of each input's weights, for single networks."),
    "ridge": (NUMBER, "Penalty on the squared weights, for single networks."),
    "dropout": (NUMBER, "The part of the last hidden layer left out, for single networks."),
    "label_smoothing": (NUMBER, "The part of each label that is spread, for single networks."),
    "shift": (WHOLE, "Move images by up to this many pixels, in training only."),
    "bfloat16": (SWITCH, "Round the operands of training's products, for accelerators."),
}


def define(values: flags.FlagValues, definitions: Definitions) -> None:
    """Defines flags that have no value unless they are given."""
    for name, (define_flag, text) in definitions.items():
        define_flag(name, None, text, flag_values=values)


def define_workdir(values: flags.FlagValues) -> None:
    TEXT("workdir", None, "The run directory.", values, required=True)


def define_data(
    values: flags.FlagValues, default: str | None, text: str, *, required: bool = False
) -> None:
    TEXT("dataset", default, text, values, required=required)
    define(values, READ_OPTIONS)


def define_own_model(values: flags.FlagValues) -> None:
    text = "package.module:factory, if the run was made with a model of your own."
    TEXT("model", None, text, values)
    TEXT("backbone", None, "The run's backbone, if its folder has moved.", values)


def define_loss(values: flags.FlagValues) -> None:
    TEXT("loss", None, _LOSS, values)


def define_json(values: flags.FlagValues) -> None:
    SWITCH("json", False, "Print the certificate alone on standard output, as JSON.", values)


def given(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """The flags among `names` that have a value."""
    return {name: values[name].value for name in names if values[name].value is not None}


def read_options(values: flags.FlagValues) -> dict[str, Any]:
    return given(values, READ_OPTIONS)


def numbers(flag: str, text: str) -> list[float]:
    """The numbers of a comma-separated flag."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise RpbError(f"--{flag}={text} is not a list of numbers with commas") from None
