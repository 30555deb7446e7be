"""Decides a run's config: the user's own or a preset's, with the user's changes."""

import dataclasses
from typing import Any, NamedTuple

from rpb_jax.base.errors import RpbError
from rpb_jax.data import readings
from rpb_jax.data.table import Table
from rpb_jax.engine import presets
from rpb_jax.engine.config import PLAN_SETTINGS, RunConfig
from rpb_jax.engine.inputs import Given
from rpb_jax.engine.preparing import Preparer

# With any of these settings the user has chosen a method.
_METHOD_CHOICES = {"preset", "method", "classifier"}
_TABLE_DEFAULTS_NOTE = (
    "A table is trained with --preset=tight --method=holdout, which gives the lowest bound. For "
    "Recursive PAC-Bayes, pass --preset=fast."
)


class EarlySettings(NamedTuple):
    """The fields of `RunConfig` that are needed before a preset can be asked for the others.

    A preset is told the method and the size and shape of the sample, which these decide.
    """

    seed: int
    sample_size: int | None
    classes: tuple[Any, ...] | None
    scaling: str | None
    method: str


def add_table_defaults(given: Given) -> Given:
    """Gives a table the preset and method with the lowest bound, if the user has chosen neither."""
    if _has_chosen_method(given) or not _is_table(given) or not _allows_holdout(given):
        return given
    readings.LOG.debug("%s", _TABLE_DEFAULTS_NOTE)
    return given.with_settings(preset="tight", method="holdout")


def read_early_settings(given: Given) -> EarlySettings:
    """Takes each early setting from the user's keywords, or else their config or the defaults."""
    names = EarlySettings._fields
    changes = {name: value for name, value in given.settings.items() if name in names}
    config = dataclasses.replace(given.config or RunConfig(), **changes)  # This checks the values.
    return EarlySettings(*(getattr(config, name) for name in names))


def decide_config(given: Given, preparer: Preparer, method: str) -> RunConfig:
    """The user's config, or else the preset's for these data, with the user's changes."""
    if given.config is not None:
        return apply_user_settings(given.config, given)
    preset_name = given.settings.get("preset", "fast")
    preset_config = presets.make_preset_config(preset_name, preparer.describe_problem(), method)
    return apply_user_settings(preset_config, given)


def apply_user_settings(config: RunConfig, given: Given) -> RunConfig:
    """The config with the user's settings and model. Its pilot leaves alone what they decided.

    The pilot is the trial training on the first examples, which chooses settings that are left
    open.
    """
    settings = dict(given.settings)
    if isinstance(given.model.definition, str):
        settings["model"] = presets.expand_model_name(config.preset, given.model.definition)
    config = config.with_settings(**settings)
    if config.pilot is None:
        return config
    decided = []
    if given.plan is not None:
        decided.append("plan")
    if given.model.frozen:
        decided.append("model")
    return dataclasses.replace(config, pilot=config.pilot.keeping(decided))


def _has_chosen_method(given: Given) -> bool:
    has_own_parts = any(part is not None for part in (given.config, given.plan, given.learner))
    return has_own_parts or not _METHOD_CHOICES.isdisjoint(given.settings)


def _is_table(given: Given) -> bool:
    """Whether the inputs are named columns. A plain list of texts is held as one, but is none."""
    x = given.dataset.x
    if not isinstance(x, Table):
        return False
    is_list_of_texts = x.raw.options.text_columns and not given.dataset.read_options
    return not is_list_of_texts


def _allows_holdout(given: Given) -> bool:
    """Whether the hold-out method accepts the user's settings and this many examples."""
    settings = {name: value for name, value in given.settings.items() if name in PLAN_SETTINGS}
    try:
        RunConfig(method="holdout").with_settings(**settings).plan(len(given.dataset.x))
    except RpbError:
        return False
    return True
