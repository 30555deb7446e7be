"""The first step: the many forms in which data, a model and a loss are given, each made one."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.arguments import check_instance, checked
from rpb_jax.base.errors import RpbError, users_code
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Backbone, Dataset, Encoder, doubts
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.dataset import of_arrays, with_inputs
from rpb_jax.data.features.feature_map import FeatureMap, as_feature_map
from rpb_jax.data.inputs import Several, are_several
from rpb_jax.data.options import CELL_OPTIONS, ReadOptions
from rpb_jax.data.readers import sources
from rpb_jax.data.readers.frames import in_order, is_polars
from rpb_jax.engine.config import PLAN_SETTINGS, SETTINGS, RunConfig, normalized
from rpb_jax.networks.building import required_inputs
from rpb_jax.networks.model import Model
from rpb_jax.training.losses import ZERO_ONE, Loss

# The fields of `ReadOptions`, and the arrays that `from_arrays` takes in place of some of them.
READ_OPTIONS = (
    *(field.name for field in dataclasses.fields(ReadOptions)),
    *("groups", "groups_test", "subgroups"),
)
MODEL_OPTIONS = ("frozen", "never_saw_data")
FEATURE_OPTIONS = ("feature_map", "backbone")
PROCESS_OPTIONS = ("coordinator", "num_processes", "process_id", "cluster")


class Given(NamedTuple):
    """What the user gave to `train`, with the data read.

    Attributes:
      dataset: The examples, in their source's order.
      model: The model. Its `definition` is None if the preset is to choose.
      loss: The loss.
      feature_map: What stands in front of the model, if anything.
      config: The settings to start from, in place of a preset's.
      settings: Changes to them.
      plan: The user's own method, which lacks only n and `n_reserved`.
      learner: The user's own `Learner`, or a function that makes one of the network.
      copy_rule: Which rows count, if that is not today's rule: a stored sweep's runs share theirs.
    """

    dataset: Dataset
    model: Model
    loss: Loss
    feature_map: FeatureMap | None
    config: RunConfig | None
    settings: dict[str, Any]
    plan: Callable[..., Plan] | None
    learner: Any
    copy_rule: CopyRule | None = None

    def changed(self, **settings: Any) -> "Given":
        """The same, with these settings too."""
        return self._replace(settings=self.settings | settings)


def read(data: Any, model: Any, arguments: Mapping[str, Any], earlier: Encoder | None) -> Given:
    """Reads the data, and sorts the other arguments of `train`. `earlier` is as in `as_dataset`."""
    settings = normalized(arguments)
    model = as_model(model, **pop_given(settings, MODEL_OPTIONS))
    feature_map, options = declared_feature_map(settings, model), pop_given(settings, READ_OPTIONS)
    data, loss = settings.pop("dataset", data), as_loss(settings.pop("loss", ZERO_ONE))
    config = settings.pop("config", None)
    plan = checked("plan", settings.pop("plan", None), Callable | None)
    learner = settings.pop("learner", None)
    if config is not None:
        check_instance("config", config, RunConfig)
        if "preset" in settings:
            raise RpbError("a config holds its preset's settings already: give one of the two")
    if plan is not None:
        its_own = [name for name in settings if name in PLAN_SETTINGS or name not in SETTINGS]
        plan = functools.partial(plan, **pop_given(settings, tuple(its_own)))
    dataset = as_dataset(data, options, earlier, same_data=True, model=model)
    loss = loss.for_labels(dataset.y.shape[1:])
    return Given(dataset, model, loss, feature_map, config, settings, plan, learner)


def pop_given(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Removes these names from `settings`, and returns those that had a value."""
    values = {name: settings.pop(name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def as_dataset(
    data: Any,
    options: Mapping[str, Any],
    earlier: Encoder | None = None,
    *,
    same_data: bool = False,
    model: Model | None = None,
) -> Dataset:
    """A `Dataset` from anything that `train` takes as `data`. Its doubts are still open.

    Args:
      data: A name, a file, arrays or a `Dataset`.
      options: Fields of `ReadOptions`.
      earlier: The encoder of a run or stream, which remembers the options of its first file.
      same_data: Whether these are the data that it was fitted on, with their test set.
      model: A dict of columns is no table if this model asks for them as separate inputs.
    """
    dataset = _as_read(data, options, earlier, same_data, model)
    return dataset if earlier is None else with_inputs(dataset, earlier.columns or ())


def _as_read(
    data: Any,
    options: Mapping[str, Any],
    earlier: Encoder | None,
    same_data: bool,
    model: Model | None,
) -> Dataset:
    if isinstance(data, str | os.PathLike):
        return sources.read(data, options, earlier, same_data)
    declared = (
        {} if earlier is None else doubts.remembered(earlier.read_options, same_data=same_data)
    )
    if isinstance(data, tuple | list) and len(data) in (2, 4):
        options = declared | dict(options)
        if earlier is not None and earlier.columns is not None:
            about_cells = earlier.read_options.keys() & set(CELL_OPTIONS) - {"label_column"}
            options = {name: earlier.read_options[name] for name in about_cells} | dict(options)
        is_packed = earlier is not None and earlier.packing is not None
        if is_packed or (
            model is not None and are_several(data[0], data[1], required_inputs(model))
        ):
            x, y, x_test, y_test = (*data, None, None)[:4]
            x_test = None if x_test is None else Several.of(x_test, "x_test")
            data = Several.of(x, "x"), y, x_test, y_test
        if is_polars(frame := data[0]) and not options.keys() & set(CELL_OPTIONS):
            # A user's model or feature map has always got such a frame as one array, in its order.
            is_own = model is not None and (callable(model.definition) or model.never_saw_data)
            is_array = is_own if earlier is None else not earlier.columns
            if is_array and np.asarray(frame[:1]).dtype != object:
                names = (earlier and earlier._frame_columns) or tuple(frame.columns)
                arrays = [in_order(x, names) if i % 2 == 0 else x for i, x in enumerate(data)]
                dataset = of_arrays(*arrays, **options)
                return dataclasses.replace(dataset, _frame_columns=names)
        return of_arrays(*data, **options)
    if not isinstance(data, Dataset):
        raise RpbError(
            "data must be a name, a file, a Dataset, (x, y) or (x, y, x_test, y_test), "
            f"not a {type(data).__name__}"
        )
    for name in options.keys() - doubts.OPTIONS:
        raise RpbError(f"{name} says how to read data, but these are read: pass it to data.load")
    whole = declared | dict(data.read_options) | ReadOptions.parse(options).given()
    return data if whole == data.read_options else dataclasses.replace(data, read_options=whole)


def as_model(model: Any, frozen: Any = (), never_saw_data: Any = False) -> Model:
    """A `Model` from anything that `train` takes as `model`, and the settings that belong to it."""
    if isinstance(model, str) and ":" in model:
        model = _imported("model", model)
    model = model if isinstance(model, Model) else Model(model)
    more = Model(None, frozen=checked("frozen", frozen, str | tuple[str, ...])).frozen
    declared = checked("never_saw_data", never_saw_data, bool)
    return dataclasses.replace(
        model, frozen=(*model.frozen, *more), never_saw_data=model.never_saw_data or declared
    )


def given_feature_map(feature_map: Any = None, backbone: Any = None) -> FeatureMap | None:
    """A `FeatureMap` from the user's function or from a backbone's name, if either is given."""
    if backbone is None:
        return None if feature_map is None else as_feature_map(feature_map)
    if feature_map is not None:
        raise RpbError("a backbone is a feature map: give either backbone or feature_map")
    return backbone if isinstance(backbone, Backbone) else Backbone(backbone)


def declared_feature_map(settings: dict[str, Any], model: Model) -> FeatureMap | None:
    """Takes a new run's feature map out of `settings`. The user must vouch for it."""
    given = pop_given(settings, FEATURE_OPTIONS)
    if given and not model.never_saw_data:
        raise RpbError(
            f"the certificate holds only if the {next(iter(given))} was neither trained on these "
            "examples nor chosen by its results on them: declare that with --never_saw_data"
        )
    return given_feature_map(**given)


def as_loss(loss: Any, stored: str | None = None) -> Loss:
    """A `Loss`, or the one that "absolute_error:SCALE" or "package.module:name" names.

    A built-in loss need not be given again: the default gives way to the one of the `stored` name.
    """
    if loss is ZERO_ONE and stored is not None:
        return Loss.named(stored) or loss
    if isinstance(loss, str):
        kind, _, scale = loss.partition(":")
        if kind == "absolute_error" and not scale.isidentifier():
            return Loss.clipped_error(_scale(scale))
    found = _imported("loss", loss) if isinstance(loss, str) and ":" in loss else loss
    if not isinstance(found, Loss):
        raise RpbError(f"loss must name an rpb_jax.Loss or be one, but {loss!r} is {type(found)}")
    return found


def certified_loss(given: Any, name: str) -> Loss:
    """The loss that a certificate calls `name`: the given one, or else a built-in one."""
    if (loss := as_loss(given, name)).name != name:
        raise RpbError(
            f"the certificate is about the loss {name!r}: pass it to count again, as `loss`"
        )
    return loss


def _scale(text: str) -> float:
    try:
        scale = float(text)
    except ValueError:
        raise RpbError(
            "--loss=absolute_error:SCALE needs a number, in the target's units, at which errors "
            f"are clipped, not {text!r}"
        ) from None
    return int(scale) if scale.is_integer() and scale < 1e15 else scale


def _imported(setting: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with users_code(f"--{setting}={name} cannot be imported as module:name"):
        return getattr(importlib.import_module(module), attribute)
