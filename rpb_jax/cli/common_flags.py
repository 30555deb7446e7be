"""Flags that several commands share, and the objects that they stand for."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Any

from absl import flags

from rpb_jax.data import ReadOptions
from rpb_jax.errors import RpbError

_READ_OPTIONS = dataclasses.fields(ReadOptions)

# The recipe's fields that are flags. Each defaults to the preset's value.
_RECIPE: dict[str, tuple[Any, str]] = {
    "epochs": (flags.DEFINE_integer, "Passes over each stage's training examples."),
    "min_steps": (flags.DEFINE_integer, "Small chunks get more passes, up to this many steps."),
    "batch_size": (flags.DEFINE_integer, "Examples in each step."),
    "optimizer": (flags.DEFINE_string, "adam or sgd."),
    "learning_rate": (flags.DEFINE_float, "Step size for distributions."),
    "point_learning_rate": (flags.DEFINE_float, "Step size for single networks."),
    "prior_std": (flags.DEFINE_float, "Standard deviation of each weight under the first prior."),
    "objective": (
        flags.DEFINE_string,
        "What is minimised: kl, mcallester, quadratic, lambda, bbb.",
    ),
    "kl_weight": (flags.DEFINE_float, "Factor on the KL in training."),
    "shift": (flags.DEFINE_integer, "Move images by up to this many pixels, in training only."),
}


def define_workdir(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The run directory.", values, required=True)


def define_data(
    values: flags.FlagValues, default: str | None, text: str, *, required: bool = False
) -> None:
    flags.DEFINE_string("dataset", default, text, values, required=required)
    for field in _READ_OPTIONS:
        flags.DEFINE_string(field.name, None, field.metadata["help"], values)


def define_own_model(values: flags.FlagValues) -> None:
    text = "package.module:factory, if the run was made with a model of your own."
    flags.DEFINE_string("model", None, text, values)


def define_loss(values: flags.FlagValues) -> None:
    text = "package.module:name of an rpb_jax.Loss to certify in place of the 0-1 loss."
    flags.DEFINE_string("loss", None, text, values)


def define_training(values: flags.FlagValues) -> None:
    """What `train` and `update` share: the model, the budget and the recipe."""
    string = flags.DEFINE_string
    string("preset", None, "Defaults: fast (the default), tight, paper or neurips.", values)
    string("model", None, "linear, mlp, cnn, edges, or package.module:factory.", values)
    flags.DEFINE_list("frozen", None, "Paths or patterns of parameters to keep fixed.", values)
    declaration = "Declares that weights which come with the model never saw these examples."
    flags.DEFINE_bool("never_saw_data", False, declaration, values)
    define_loss(values)
    flags.DEFINE_list("classes", None, "The possible labels (default: those that occur).", values)
    string("scaling", None, "auto, or none to hand arrays to the model as they are.", values)
    integer, number = flags.DEFINE_integer, flags.DEFINE_float
    number("delta", None, "Chance that the data mislead (default: 0.025).", flag_values=values)
    number("delta_mc", None, "Chance that the draws mislead (default: 0.01).", flag_values=values)
    integer("draws", None, "Classifiers drawn for each example in measuring.", flag_values=values)
    integer("seed", None, "Decides the shuffle and every draw (default: 0).", flag_values=values)
    for name, (define, text) in _RECIPE.items():
        define(name, None, text, flag_values=values)


def given(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """The flags among `names` that have a value."""
    return {name: values[name].value for name in names if values[name].value is not None}


def read_options(values: flags.FlagValues) -> dict[str, Any]:
    return given(values, (field.name for field in _READ_OPTIONS))


def training_settings(values: flags.FlagValues) -> dict[str, Any]:
    """The keyword arguments that the flags of `define_training` stand for, but for the model."""
    names = ("preset", "classes", "scaling", "delta", "delta_mc", "draws", "seed", *_RECIPE)
    return given(values, names) | loss_setting(values)


def model_to_train(values: flags.FlagValues) -> Any:
    from rpb_jax.networks import Model

    model = named_model(values)
    model = model if isinstance(model, Model) else Model(model)
    return dataclasses.replace(
        model,
        frozen=(*model.frozen, *(values.frozen or ())),
        never_saw_data=model.never_saw_data or values.never_saw_data,
    )


def named_model(values: flags.FlagValues) -> Any:
    """What --model names: a stock model's name, an imported object, or None."""
    name = values.model
    return _imported("model", name) if name and ":" in name else name


def loss_setting(values: flags.FlagValues) -> dict[str, Any]:
    if values.loss is None:
        return {}
    from rpb_jax.training import Loss

    if not isinstance(loss := _imported("loss", values.loss), Loss):
        raise RpbError(f"--loss must name an rpb_jax.Loss, but {values.loss} is {type(loss)}")
    return {"loss": loss}


def numbers(flag: str, text: str) -> list[float]:
    """The numbers of a comma-separated flag."""
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise RpbError(f"--{flag}={text} is not a list of numbers with commas") from None


def _imported(flag: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        # The module is the user's code, and may fail in any way.
        cause = f"{type(error).__name__}: {error}"
        raise RpbError(f"--{flag}={name} cannot be imported as module:name ({cause})") from error
