"""The first step: data, a model and a loss may be given in many forms, and get one each."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpb_jax.base.arguments import check_instance, convert_argument
from rpb_jax.base.errors import RpbError, wrap_user_errors
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Backbone, Dataset, Encoder, doubts
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.dataset import add_input_columns, make_dataset_from_arrays
from rpb_jax.data.features.feature_map import FeatureMap, as_feature_map
from rpb_jax.data.inputs import SeveralInputs, are_several
from rpb_jax.data.options import CELL_OPTIONS, ReadOptions
from rpb_jax.data.readers import sources
from rpb_jax.data.readers.frames import is_polars, stack_columns
from rpb_jax.engine.config import PLAN_SETTINGS, SETTINGS, RunConfig, normalize_settings
from rpb_jax.engine.keywords import BackboneLike, DataLike, FeatureMapLike, LearnerLike, ModelLike
from rpb_jax.networks.building import list_required_inputs
from rpb_jax.networks.model import Model
from rpb_jax.training.losses import ZERO_ONE, Loss

# The fields of `ReadOptions`, and the arrays that `from_arrays` takes in place of some of them.
READ_OPTIONS = (
    *(field.name for field in dataclasses.fields(ReadOptions)),
    "groups",
    "groups_test",
    "subgroups",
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
      copy_rule: Which of several equal rows count; None for today's rule. The runs of a stored
        sweep keep the rule that it began with.
    """

    dataset: Dataset
    model: Model
    loss: Loss
    feature_map: FeatureMap | None
    config: RunConfig | None
    settings: dict[str, Any]
    plan: Callable[..., Plan] | None
    learner: LearnerLike | None
    copy_rule: CopyRule | None = None

    def with_settings(self, **settings: Any) -> "Given":
        """Returns a copy in which these settings are added or replaced."""
        return self._replace(settings=self.settings | settings)


class _Arrays(NamedTuple):
    """Examples in memory, in any of the forms that `from_arrays` takes."""

    x: Any
    y: Any
    x_test: Any = None
    y_test: Any = None


def read_train_arguments(
    data: DataLike, model: ModelLike | None, arguments: Mapping[str, Any], earlier: Encoder | None
) -> Given:
    """Reads the data, and sorts the other arguments of `train` by what they are for.

    Args:
      data: As for `train`.
      model: As for `train`.
      arguments: The keywords of `train`, but for those about its directory and its processes.
      earlier: The encoder of a run that is resumed, which remembers how its file was read.
    """
    settings = normalize_settings(arguments)
    model = as_model(model, **pop_given(settings, MODEL_OPTIONS))
    feature_map = pop_declared_feature_map(settings, model)
    options = pop_given(settings, READ_OPTIONS)
    data = settings.pop("dataset", data)
    loss = as_loss(settings.pop("loss", ZERO_ONE))
    config = settings.pop("config", None)
    plan = convert_argument("plan", settings.pop("plan", None), Callable | None)
    learner = settings.pop("learner", None)
    if config is not None:
        check_instance("config", config, RunConfig)
        if "preset" in settings:
            raise RpbError("a config holds its preset's settings already: give one of the two")
    if plan is not None:
        # The user's own method gets the settings of the plan, and any that we do not know.
        for_plan = [name for name in settings if name in PLAN_SETTINGS or name not in SETTINGS]
        plan = functools.partial(plan, **pop_given(settings, for_plan))
    dataset = as_dataset(data, options, earlier, same_data=True, model=model)
    loss = loss.for_labels(dataset.y.shape[1:])
    return Given(dataset, model, loss, feature_map, config, settings, plan, learner)


def pop_given(settings: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Removes these names from `settings`, and returns those that had a value."""
    values = {name: settings.pop(name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def as_dataset(
    data: DataLike,
    options: Mapping[str, Any],
    earlier: Encoder | None = None,
    *,
    same_data: bool = False,
    model: Model | None = None,
) -> Dataset:
    """Makes a `Dataset` of anything that `train` takes as `data`.

    Doubtful data are not refused yet: that happens when they are inspected.

    Args:
      data: A name, a file, arrays or a `Dataset`.
      options: Fields of `ReadOptions`.
      earlier: The encoder of a run or stream, which remembers the options of its first file.
      same_data: Whether these are the data that it was fitted on, with their test set.
      model: A dict of columns is no table if this model asks for them as separate inputs.
    """
    if isinstance(data, str | os.PathLike):
        dataset = sources.read_labelled_source(data, options, earlier, same_data)
    elif isinstance(data, tuple | list) and len(data) in (2, 4):
        options = _recall_declarations(earlier, same_data) | dict(options)
        dataset = _read_arrays(_Arrays(*data), options, earlier, model)
    elif isinstance(data, Dataset):
        dataset = _add_declarations(data, options, _recall_declarations(earlier, same_data))
    else:
        raise RpbError(
            "data must be a name, a file, a Dataset, (x, y) or (x, y, x_test, y_test), "
            f"not a {type(data).__name__}"
        )
    if earlier is None:
        return dataset
    return add_input_columns(dataset, earlier.columns or ())


def _recall_declarations(earlier: Encoder | None, same_data: bool) -> dict[str, Any]:
    """What the user declared about an encoder's first data, as far as it holds for these too.

    The declarations are the options `copies` and `assume`. `same_data` says whether the data at
    hand are those first data again.
    """
    if earlier is None:
        return {}
    return doubts.select_lasting_declarations(earlier.read_options, same_data=same_data)


def _add_declarations(
    dataset: Dataset, options: Mapping[str, Any], recalled: dict[str, Any]
) -> Dataset:
    """Adds declarations to a data set that is read already. Refuses any option for reading.

    The declarations are the options `copies` and `assume`. `recalled` has those of earlier data.
    """
    for_reading = [name for name in options if name not in doubts.DECLARATION_OPTIONS]
    if for_reading:
        raise RpbError(
            f"{for_reading[0]} says how to read data, but these are read: pass it to data.load"
        )
    read_options = recalled | dict(dataset.read_options) | ReadOptions.parse(options).given()
    if read_options == dataset.read_options:
        return dataset
    return dataclasses.replace(dataset, read_options=read_options)


def _read_arrays(
    arrays: _Arrays, options: dict[str, Any], earlier: Encoder | None, model: Model | None
) -> Dataset:
    """Makes a `Dataset` of examples in memory, in the form that encoder or model expects."""
    if earlier is not None and earlier.columns is not None:
        options = _recall_cell_options(earlier) | options
    if _has_several_inputs(arrays, earlier, model):
        x_test = None if arrays.x_test is None else SeveralInputs.of(arrays.x_test, "x_test")
        arrays = arrays._replace(x=SeveralInputs.of(arrays.x, "x"), x_test=x_test)
    if not _is_frame_for_array(arrays.x, options, earlier, model):
        return make_dataset_from_arrays(*arrays, **options)

    columns = tuple(arrays.x.columns)
    if earlier is not None and earlier._frame_columns:
        columns = earlier._frame_columns
    x = stack_columns(arrays.x, columns)
    x_test = None if arrays.x_test is None else stack_columns(arrays.x_test, columns)
    dataset = make_dataset_from_arrays(x, arrays.y, x_test, arrays.y_test, **options)
    return dataclasses.replace(dataset, _frame_columns=columns)


def _recall_cell_options(earlier: Encoder) -> dict[str, str]:
    """How the cells of an encoder's first table were read. The labels may now come apart."""
    return {
        name: value
        for name, value in earlier.read_options.items()
        if name in CELL_OPTIONS and name != "label_column"
    }


def _has_several_inputs(arrays: _Arrays, earlier: Encoder | None, model: Model | None) -> bool:
    """Whether `x` is a tuple or dict of arrays that the model takes as separate inputs."""
    if earlier is not None and earlier.packing is not None:
        return True
    return model is not None and are_several(arrays.x, arrays.y, list_required_inputs(model))


def _is_frame_for_array(
    x: Any, options: Mapping[str, Any], earlier: Encoder | None, model: Model | None
) -> bool:
    """Whether `x` is a polars frame of numbers that is taken as one array, and not as a table.

    A user's own model or feature map gets it so, in the frame's order of columns, unless an option
    speaks of its columns or cells.
    """
    if not is_polars(x) or any(name in CELL_OPTIONS for name in options):
        return False
    if earlier is not None:
        expects_array = not earlier.columns
    else:
        expects_array = model is not None and (callable(model.definition) or model.never_saw_data)
    return expects_array and np.asarray(x[:1]).dtype != object


def as_model(
    model: ModelLike | None, frozen: str | Sequence[str] = (), never_saw_data: bool = False
) -> Model:
    """Makes a `Model` of anything that `train` takes as `model`.

    `frozen` and `never_saw_data` add to what the model says of itself.
    """
    if isinstance(model, str) and ":" in model:
        model = _import_by_name("model", model)
    if not isinstance(model, Model):
        model = Model(model)
    patterns = convert_argument("frozen", frozen, str | tuple[str, ...])
    if isinstance(patterns, str):
        patterns = (patterns,)
    is_declared = convert_argument("never_saw_data", never_saw_data, bool)
    return dataclasses.replace(
        model,
        frozen=(*model.frozen, *patterns),
        never_saw_data=model.never_saw_data or is_declared,
    )


def as_optional_feature_map(
    feature_map: FeatureMapLike | None = None, backbone: BackboneLike | None = None
) -> FeatureMap | None:
    """Makes a `FeatureMap` of the user's function or of a backbone's name; None without either."""
    if backbone is None:
        return None if feature_map is None else as_feature_map(feature_map)
    if feature_map is not None:
        raise RpbError("a backbone is a feature map: give either backbone or feature_map")
    return backbone if isinstance(backbone, Backbone) else Backbone(backbone)


def pop_declared_feature_map(settings: dict[str, Any], model: Model) -> FeatureMap | None:
    """Removes a new run's feature map or backbone from `settings`, and returns it.

    It is refused unless the user has declared, on the model, that it never saw the data.
    """
    given = pop_given(settings, FEATURE_OPTIONS)
    if given and not model.never_saw_data:
        name = next(iter(given))
        raise RpbError(
            f"the certificate holds only if the {name} was neither trained on these "
            "examples nor chosen by its results on them: declare that with --never_saw_data"
        )
    return as_optional_feature_map(**given)


def as_loss(loss: Loss | str, stored: str | None = None) -> Loss:
    """Returns a `Loss`, or the one that "absolute_error:SCALE" or "package.module:name" names.

    Args:
      loss: What the user gave.
      stored: The name of a stored run's loss. If that is a built-in loss, the user need not give
        it again: it takes the place of the default.
    """
    if loss is ZERO_ONE and stored is not None:
        return Loss.named(stored) or ZERO_ONE
    found: object = loss
    if isinstance(loss, str):
        before_colon, colon, after_colon = loss.partition(":")
        # A module of the user's may be called absolute_error too.
        if before_colon == "absolute_error" and not after_colon.isidentifier():
            return Loss.clipped_error(_parse_error_scale(after_colon))
        if colon:
            found = _import_by_name("loss", loss)
    if not isinstance(found, Loss):
        raise RpbError(f"loss must name an rpb_jax.Loss or be one, but {loss!r} is {type(found)}")
    return found


def find_certified_loss(given: Loss | str, name: str) -> Loss:
    """Finds the loss that a certificate calls `name`: the given one, or else a built-in one."""
    loss = as_loss(given, name)
    if loss.name != name:
        raise RpbError(
            f"the certificate is about the loss {name!r}: pass it to count again, as `loss`"
        )
    return loss


def _parse_error_scale(text: str) -> float:
    """Reads the SCALE of "absolute_error:SCALE". A whole number becomes an int, to print as one."""
    try:
        scale = float(text)
    except ValueError:
        raise RpbError(
            "--loss=absolute_error:SCALE needs a number, in the target's units, at which errors "
            f"are clipped, not {text!r}"
        ) from None
    is_short_integer = scale.is_integer() and scale < 1e15
    return int(scale) if is_short_integer else scale


def _import_by_name(setting: str, name: str) -> Any:
    """Imports what a setting names as "package.module:name", from the working directory too."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with wrap_user_errors(f"--{setting}={name} cannot be imported as module:name"):
        return getattr(importlib.import_module(module), attribute)
