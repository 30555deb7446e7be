"""The `Learner` and the model that let a stored run do what `core.recursion` was asked to do."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.base.trees import PyTree, flatten_by_path, merge_trees
from rpb_jax.core.objectives import Info
from rpb_jax.core.training import train_stage
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import Gaussian, Posterior
from rpb_jax.training.learner import Curve, StageTask

# As many as the built-in learner stores for a stage.
_POINTS_OF_A_CURVE = 40


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The structure, shapes and types that a user's inputs or labels have, but for their rows.

    A run holds them as float32 or int32, and several arrays as a flat tuple or dict.
    """

    one_row: PyTree

    @classmethod
    def from_rows(cls, rows: PyTree) -> "RowFormat":
        """The format of an array with a first axis over rows, or of a PyTree of such arrays."""

        def describe(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype))

        return cls(jax.tree.map(describe, rows))

    def restore(self, held: PyTree) -> PyTree:
        """Gives rows that a run holds the user's structure, shapes and types again."""
        formats = flatten_by_path(self.one_row)
        if isinstance(held, dict):
            arrays = held
        else:
            in_order = held if isinstance(held, tuple) else (held,)
            arrays = dict(zip(formats, in_order, strict=True))
        leaves = [
            arrays[path].reshape(-1, *row.shape).astype(row.dtype) for path, row in formats.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(self.one_row), leaves)


class RestoringApply:
    """A user's `apply(params, x)` as a run's model: it gets `x` in the user's own format."""

    def __init__(self, apply: Callable[[PyTree, PyTree], jax.Array], inputs: RowFormat) -> None:
        """Takes its `__name__` from the function, or from the object whose method that is."""
        self.apply = apply
        self.inputs = inputs
        module = getattr(apply, "__self__", None)  # Of a Flax module's `apply`.
        named = apply if module is None else module
        self.__name__ = getattr(named, "__name__", type(named).__name__)

    def __call__(self, params: PyTree, *held: PyTree) -> jax.Array:
        return self.apply(params, self.inputs.restore(held[0] if len(held) == 1 else held))


@dataclasses.dataclass(frozen=True)
class RecursionLearner:
    """Trains each stage with `core.train_stage`, on its own chunk, as `core.recursion` does.

    Attributes:
      network: The run's network, which holds the frozen leaves.
      model: The user's function. A run knows it by its outputs, as it does the prior by its arrays.
      prior: π_0 over the random leaves.
      labels: The format of the user's labels.
      stages: For each stage, the keywords of `train_stage` that do not depend on its rows.
      longest_chunk: Chunks are repeated to this length, so that all stages share one program.
    """

    network: Network
    model: RestoringApply = dataclasses.field(compare=False)
    prior: Posterior = dataclasses.field(compare=False)
    labels: RowFormat = dataclasses.field(compare=False)
    stages: tuple[Mapping[str, Any], ...]
    longest_chunk: int

    def initial(self, key: jax.Array) -> Posterior:
        """The user's π_0."""
        return self.prior

    def fit(
        self, key: jax.Array, prior: Posterior, examples: DeviceExamples, stage: StageTask
    ) -> Posterior:
        """Trains one stage from its prior. `Learner.fit` describes the arguments."""
        # There is no state within a stage, but a request to terminate is honoured here.
        stage.log.checkpoint(state=())
        positions = np.resize(stage.chunk, max(self.longest_chunk, len(stage.chunk)))
        x, y = examples.take(positions)
        packing = self.network.packing
        held = x if packing is None else packing.unpack(jnp.asarray(x))
        posterior, info = train_stage(
            key,
            self.model.apply,
            self._add_frozen_leaves(prior),
            self.model.inputs.restore(held),
            self.labels.restore(y),
            start=0,
            stop=len(stage.chunk),
            n_eval=stage.n_eval,
            **self.stages[stage.number - 1],
        )
        stage.log.report(done=1.0, curve=_average_diagnostics(info))
        return posterior.split_frozen()[0] if isinstance(posterior, Gaussian) else posterior

    def work(self, stage: StageTask) -> float:
        """The examples that the stage's steps go through."""
        settings = self.stages[stage.number - 1]
        return settings["steps"] * settings["batch_size"]

    def _add_frozen_leaves(self, prior: Posterior) -> Posterior:
        """The prior over all leaves, as the user's `apply` needs it. A run keeps some apart."""
        if not isinstance(prior, Gaussian):
            return prior
        frozen = self.network.frozen["params"]
        no_spread = jax.tree.map(lambda _: 0, frozen)
        return Gaussian.around(merge_trees(prior.mean, frozen), merge_trees(prior.std, no_spread))


def _average_diagnostics(info: Info) -> Curve:
    """The means of a stage's diagnostics over a few runs of consecutive steps."""
    curves = {name: np.asarray(values, np.float64) for name, values in info._asdict().items()}
    steps = np.arange(len(info.objective))
    points = []
    for run in np.array_split(steps, min(len(steps), _POINTS_OF_A_CURVE)):
        means = {name: curve[run].mean() for name, curve in curves.items()}
        points.append({"step": int(run[-1]) + 1} | means)
    return points
