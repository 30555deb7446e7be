"""`certify_recursion`: the arguments of `core.recursion`, turned into those of `train`."""

import dataclasses
import functools
import glob
import inspect
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax import core
from rpb_jax.base.arrays import is_key, is_traced
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree, flatten_by_path
from rpb_jax.certificates import methods
from rpb_jax.certificates.plan import Plan, Span
from rpb_jax.commands.train import train
from rpb_jax.core.losses import PerExample, evaluate_loss, zero_one
from rpb_jax.core.settings import RecursionSettings, read_settings
from rpb_jax.data.inputs import SeveralInputs
from rpb_jax.engine import inputs
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.workspace import Progress
from rpb_jax.networks.model import Model
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.randomness.keys import read_key_words
from rpb_jax.run import Run
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recursion_learner import RecursionLearner, RestoringApply, RowFormat

# The keywords of `train` that describe the rows, and leave the recursion as it is.
_ABOUT_THE_ROWS = ("groups", "subgroups", "copies", "assume")
# A run divides its work by itself.
_ABOUT_THE_DEVICES = ("block_bytes", "axis_name")


def certify_recursion(
    key: jax.Array,
    apply: Callable[[PyTree, PyTree], jax.Array],
    prior: Posterior,
    x: PyTree,
    y: PyTree,
    *,
    workdir: str | os.PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **arguments: Any,
) -> Run:
    """Does what `core.recursion` does, and gives a run that verifies, predicts and reports.

    The rows are inspected and shuffled, and the posteriors trained and measured, as by `train`. So
    the chunks and draws are other ones than the core's, and the bound differs by chance. The
    inputs stay unscaled. The certificate assumes that the prior and all other arguments were
    chosen without these rows.

    To open the run again, give `load_run` or `verify` the linen module whose `apply` this was, or
    `Model(apply, prior.mean)`, or the run's own `model`.

    Args:
      key: A JAX key, which becomes the run's seed.
      apply: `apply(params, x)` gives the model's outputs for a batch of inputs.
      prior: π_0, a distribution over `params` that depends on none of these rows.
      x: The inputs: an array, or a PyTree of arrays, with one example a row.
      y: Their labels, as one array.
      workdir: Stores the run here. The same call resumes it, or checks and returns it.
      progress: As for `train`.
      **arguments: The keywords of `core.recursion`, such as `ends`, `optimizer` and `steps`; and
        `groups`, `subgroups`, `copies`, `assume` and `metrics`, as for `train`. An inequality of
        your own is refused, since `verify` could not compute it again.
    """
    about_rows = inputs.pop_given(arguments, _ABOUT_THE_ROWS)
    metrics = arguments.pop("metrics", None)
    keywords = _add_defaults(arguments)
    if is_traced((key, prior, x, y, keywords)):
        raise RpbError("certify_recursion stores a run: call it outside jit, vmap and shard_map")
    if callable(keywords["inequality"]):
        raise RpbError(
            "verify could not compute an inequality of your own again: name one of "
            "split_kl, bernstein and betting, or call core.recursion"
        )
    settings = read_settings(apply, prior, x, y, **keywords)
    if not _is_one_array(settings.y):
        raise RpbError("a stored run takes its labels as one array: stack them along a last axis")
    if any(is_key(leaf) for leaf in jax.tree.leaves((settings.x, settings.y))):
        raise RpbError("a stored run holds numbers, not JAX's keys: pass their jax.random.key_data")

    model = RestoringApply(apply, RowFormat.from_rows(settings.x))
    random_prior, frozen_paths = _split_prior(settings.prior)
    # As they were given, and not as the core has narrowed them, so that `verify` knows them again.
    x = _as_numpy(x, like=settings.x)
    labels = _as_numpy(y, like=settings.y)
    outputs = _describe_outputs(model, settings)
    classes = _list_classes(outputs, labels, keywords["loss"])
    learner = functools.partial(
        RecursionLearner,
        model=model,
        prior=random_prior,
        labels=RowFormat.from_rows(settings.y),
        stages=tuple(settings.get_training_keywords(index) for index in range(len(settings.ends))),
        longest_chunk=int(np.diff(settings.ends, prepend=0).max()),
    )
    dataset = inputs.as_dataset((_as_run_inputs(x), labels), about_rows)
    high_word, low_word = read_key_words(key).tolist()
    seed = (high_word << 32) | low_word
    return train(
        dataclasses.replace(dataset, classes=classes),
        Model(model, settings.prior.mean, frozen_paths, never_saw_data=True),
        workdir=workdir,
        progress=progress,
        config=RunConfig(seed=seed, scaling="none"),
        loss=_as_run_loss(keywords["loss"], settings, outputs, has_classes=classes is not None),
        plan=functools.partial(_make_recursion_plan, settings),
        learner=learner,
        metrics=metrics,
    )


def _add_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns all keywords of `core.recursion` that a run has a use for, given or by default."""
    try:
        # The five stand for key, apply, prior, x and y.
        bound = inspect.signature(core.recursion).bind(None, None, None, None, None, **arguments)
    except TypeError as error:
        raise RpbError(f"certify_recursion takes core.recursion's arguments: {error}") from error
    bound.apply_defaults()
    return {name: value for name, value in bound.kwargs.items() if name not in _ABOUT_THE_DEVICES}


def _split_prior(prior: Posterior) -> tuple[Posterior, list[str]]:
    """The prior over its random leaves, and patterns that match exactly the frozen ones."""
    if not isinstance(prior, Gaussian):
        return prior, []
    random, frozen = Gaussian.around(*prior).split_frozen()
    return random, [glob.escape(path) for path in flatten_by_path(frozen)]


def _is_one_array(tree: PyTree) -> bool:
    return jax.tree_util.all_leaves([tree])


def _as_numpy(given: PyTree, *, like: PyTree) -> PyTree:
    """What was given, as a NumPy array for each leaf of `like`. A list of rows becomes one."""
    return jax.tree.map(lambda _, leaf: np.asarray(leaf), like, given)


def _as_run_inputs(x: PyTree) -> np.ndarray | SeveralInputs:
    """The inputs as `train` takes them: one array, or `SeveralInputs`."""
    if _is_one_array(x):
        return x
    return SeveralInputs.of(tuple(x) if isinstance(x, list) else x, "x")


def _describe_outputs(model: RestoringApply, settings: RecursionSettings) -> jax.ShapeDtypeStruct:
    """The shape and type of the model's outputs for one row."""
    one_row = jax.tree.map(lambda row: jnp.zeros((1, *row.shape), row.dtype), model.inputs.one_row)
    outputs = jax.eval_shape(model.apply, settings.prior.mean, one_row)
    return jax.ShapeDtypeStruct(outputs.shape[1:], outputs.dtype)


def _list_classes(
    outputs: jax.ShapeDtypeStruct, labels: np.ndarray, loss: PerExample
) -> tuple[int, ...] | None:
    """The classes that the model gives scores of, or None if the labels are no classes."""
    gives_scores = outputs.ndim == 1 and outputs.size > 1 and labels.ndim == 1
    if loss is zero_one or (gives_scores and labels.dtype.kind in "biu"):
        is_boolean = labels.dtype == bool and outputs.size == 2
        return (False, True) if is_boolean else tuple(range(outputs.size))
    if labels.dtype.kind in "iu" and not np.array_equal(labels.astype(np.float32), labels):
        raise RpbError(
            "a stored run holds labels that are no classes in float32: keep them smaller"
        )
    return None


def _as_run_loss(
    loss: PerExample,
    settings: RecursionSettings,
    outputs: jax.ShapeDtypeStruct,
    *,
    has_classes: bool,
) -> Loss:
    """The user's loss, for the flat outputs and the labels that a run holds."""
    if loss is zero_one and settings.clip_at is None:
        return ZERO_ONE
    labels = RowFormat.from_rows(settings.y)

    def evaluate(flat_outputs: jax.Array, label: jax.Array) -> jax.Array:
        shaped = flat_outputs.reshape(outputs.shape)
        return evaluate_loss("loss", loss, shaped, labels.restore(jnp.asarray(label))[0])

    name = getattr(loss, "__name__", "")
    if not name.isidentifier() or name == ZERO_ONE.name:
        name = "own loss"
    return Loss(
        name,
        evaluate,
        regression=not has_classes,
        clip_at=None if settings.clip_at is None else _as_written(settings.clip_at),
    )


def _make_recursion_plan(settings: RecursionSettings, n: int, *, n_reserved: int) -> Plan:
    """The recursion's plan for the n examples that count: fewer than the rows, if some repeat."""
    *ends, last_end = settings.ends.tolist()
    if ends and ends[-1] >= n:
        raise RpbError(f"ends must leave the last stage some of the {n} independent examples")
    plan = methods.recursive(
        n,
        split=np.diff([0, *ends, n]).tolist(),
        gamma=[_as_written(gamma) for gamma in settings.gamma],
        shares=[_as_written(share) for share in settings.shares],
        inequality=str(settings.inequality),
        classifier=settings.classifier,
        draws=settings.draws,
        delta=_as_written(settings.delta),
        delta_mc=_as_written(settings.delta_mc),
        n_reserved=n_reserved,
    )
    # The last stage is evaluated up to n, but trains only up to its own end.
    *earlier, last = plan.stages
    last = dataclasses.replace(last, train=Span(last.train.start, min(last_end, n)))
    return dataclasses.replace(plan, stages=(*earlier, last))


def _as_written(number: jax.typing.ArrayLike) -> float:
    """The shortest decimal that gives this number, so that a float32's 0.025 is stated as 0.025."""
    return float(str(np.asarray(number)))
