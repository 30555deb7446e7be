"""One stateless optimizer step on a stage's objective."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpb_jax.backend import protocols, sampling
from rpb_jax.backend.devices import Devices, with_automatic_axes
from rpb_jax.backend.fixed_layers import LaterLayers
from rpb_jax.backend.keys import threefry_key
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import parameterizations
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Parameterization, Posterior, Variables
from rpb_jax.training import batch_statistics, surrogates
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.objectives import OBJECTIVES
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.regularizers import Regularizers


class Goal(NamedTuple):
    """All that differs between stages. These are arrays, so one compiled step serves them all.

    Attributes:
      n_eval: The size of the stage's evaluation set, n_t, which divides the KL.
      steps: The stage's length, for the schedule.
      gamma: The weight of the reference's loss; 0 trains on the plain loss.
      kl_weight: A factor on the KL.
      delta: The δ in the objective's confidence term.
      regularizers: Those of a single network, if it has any.
    """

    n_eval: float
    steps: float
    gamma: float = 0.0
    kl_weight: float = 1.0
    delta: float = 0.025
    regularizers: Regularizers | None = None


class Batch(NamedTuple):
    """Inputs and labels; `weight` 0 marks padding; `reference` is the reference's loss."""

    x: jax.Array
    y: jax.Array
    weight: jax.Array | None = None
    reference: jax.Array | None = None


class State(NamedTuple):
    """The state of a stage between steps."""

    variables: Variables
    optimizer: optax.OptState
    steps_done: jax.Array
    goal: Goal


class Info(NamedTuple):
    """Diagnostics of a step, in float32 and before its update. No certificate reads them."""

    objective: jax.Array
    risk: jax.Array
    kl: jax.Array
    error: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainer:
    """The pure functions of a stage: `init`, `step` and `posterior`. It can pass through `jit`.

    Attributes:
      network: What is trained.
      recipe: How.
      loss: The loss that will be certified.
      kind: "posterior"; "posterior_and_prior_std", where the prior's one σ follows the posterior;
        or "point", a single network fitted by its plain loss.
      devices: Divides each batch among these; by default the step runs where its arguments are.
      widest_prior_std: The limit of the prior's σ, where it follows the posterior.
      revision: Any text that changes when a function in the recipe does, so that `jit` notices.
      features: If not 0, batches hold so many outputs of the network's fixed leading layers.
      normalizes_batches: Whether a single network's batch normalization uses each batch's own
        statistics in place of the frozen ones.
    """

    network: Network
    recipe: Recipe = dataclasses.field(metadata={"static": True})
    loss: Loss = dataclasses.field(default=ZERO_ONE, metadata={"static": True})
    kind: Literal["posterior", "posterior_and_prior_std", "point"] = dataclasses.field(
        default="posterior", metadata={"static": True}
    )
    devices: Devices | None = dataclasses.field(default=None, metadata={"static": True})
    widest_prior_std: float = dataclasses.field(default=math.inf, metadata={"static": True})
    revision: str = dataclasses.field(default="", metadata={"static": True})
    normalizes_batches: bool = dataclasses.field(default=False, metadata={"static": True})
    features: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def needs_inputs(self) -> bool:
        """Whether a step needs the inputs themselves, so that features cannot stand in for them."""
        return bool(self.recipe.shift or self.recipe.augment or self.normalizes_batches)

    @property
    def on_batches(self) -> protocols.Network:
        """The network, or with `features` the part of it that follows them."""
        return LaterLayers(self.network, self.features) if self.features else self.network

    def init(self, prior: Posterior, goal: Goal) -> State:
        """Starts at the prior, with a fresh optimizer."""
        variables = self._parameterization(prior).start(prior)
        goal = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), goal)
        optimizer = _without_typed_keys(self._optimizer.init(variables))
        return State(variables, optimizer, jnp.zeros((), jnp.int32), goal)

    def step(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        """One update from one batch."""
        if self.devices is None:
            return with_automatic_axes(Trainer._step, self, key, state, prior, batch)
        return self.devices.on_each(Trainer._step, self, key, state, prior, batch)

    def _step(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        gradient, info = jax.grad(self._objective, has_aux=True)(
            state.variables, threefry_key(key), prior, state.goal, batch
        )
        updates, optimizer = self._update(gradient, state, info.objective)
        factor = self.recipe.step_factor(
            state.steps_done, state.goal.steps, point=self.kind == "point"
        )
        if factor is not None:
            updates = jax.tree.map(lambda update: factor * update, updates)
        variables = optax.apply_updates(state.variables, updates)
        return State(variables, optimizer, state.steps_done + 1, state.goal), info

    def posterior(self, state: State, prior: Posterior) -> Posterior:
        """The distribution that the state stands for: the next stage's prior."""
        return self._parameterization(prior).posterior(state.variables, prior)

    def optimizer_program(self) -> str:
        """The traced program of the optimizer's first update. Refuses one that cannot be used."""

        def first_update(prior: Posterior) -> tuple:
            state = self.init(prior, Goal(1, 1))
            return self._update(state.variables, state, jnp.ones(()))

        try:
            return str(jax.make_jaxpr(first_update)(Gaussian(self.network.mean, self.network.mean)))
        except (TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise RpbError(
                "the optimizer cannot be used: it gets gradients, `value` and parameters "
                f"like {{'mean': ..., 'std': ...}} alone ({cause})"
            ) from error

    def check(self) -> None:
        """Refuses an optimizer or a loss that does not fit the network, before any work."""
        if not isinstance(self.recipe.optimizer, str):
            self.optimizer_program()
        network, label = self.network, np.float32(0) if self.loss.regression else np.int32(0)
        outputs = jax.eval_shape(network.apply_parts, network.mean, network.frozen, network.example)
        jax.eval_shape(self.loss, outputs, label)

    def _update(self, gradient: Variables, state: State, value: jax.Array) -> tuple:
        def typed(like: jax.ShapeDtypeStruct, leaf: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf

        layout = jax.eval_shape(self._optimizer.init, state.variables)
        updates, optimizer = optax.with_extra_args_support(self._optimizer).update(
            gradient, jax.tree.map(typed, layout, state.optimizer), state.variables, value=value
        )
        return updates, _without_typed_keys(optimizer)

    def _parameterization(self, prior: Any) -> Parameterization:
        if self.kind == "point":
            return parameterizations.POINT
        return prior.parameterization(self.recipe.parameterization)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return self.recipe.make_optimizer(point=self.kind == "point")

    def _objective(
        self, variables: Variables, key: jax.Array, prior: Posterior, goal: Goal, batch: Batch
    ) -> tuple[jax.Array, Info]:
        posterior = self._parameterization(prior).posterior(variables, prior)
        if self.normalizes_batches and batch.weight is not None:
            batch = batch._replace(x=batch_statistics.without_padding(batch.x, batch.weight))
        weight = jnp.ones(len(batch.y), jnp.float32) if batch.weight is None else batch.weight
        weight = weight / jnp.sum(weight)
        if self.kind == "point":
            return self._point_objective(key, posterior, goal, batch._replace(weight=weight))
        outputs = self._outputs(key, posterior, batch.x)
        error = jnp.sum(weight * jax.vmap(self.loss)(outputs.values, batch.y))
        if (offsets := self.network.frozen.get("offsets")) is not None:
            # Offsets are the logarithms of class weights. Without these, training would undo them.
            weight *= jnp.exp(offsets - jnp.max(offsets))[batch.y]
            weight /= jnp.sum(weight)

        surrogate = surrogates.surrogate_for(self.recipe.surrogate, self.loss)
        losses = jax.vmap(surrogate.loss)(outputs, batch.y)

        # With γ = 0 only the middle event has weight, and the plain loss takes its place.
        gamma = jnp.asarray(goal.gamma)
        reference = 0 * losses if batch.reference is None else batch.reference
        events = jnp.where(
            gamma > 0,
            jax.vmap(surrogate.events, (0, 0, None))(losses, reference, gamma),
            surrogate.plain(losses, outputs.values.shape[-1])[:, None],
        )
        risks = jnp.sum(weight[:, None] * events, axis=0)
        kl = self._kl(variables, posterior, prior)
        confidence = jnp.log(2 * jnp.sqrt(goal.n_eval) / goal.delta)
        epsilon = (goal.kl_weight * kl + confidence) / goal.n_eval
        steps = jnp.stack([gamma, 1 - gamma, gamma])
        named = self.recipe.objective
        bound = jax.vmap(named, (0, None)) if callable(named) else OBJECTIVES[named]
        objective = jnp.sum(steps * bound(risks, epsilon)) - gamma
        return objective, Info(objective, jnp.sum(steps * risks) - gamma, kl, error)

    def _point_objective(
        self, key: jax.Array, point: Posterior, goal: Goal, batch: Batch
    ) -> tuple[jax.Array, Info]:
        assert isinstance(point, Gaussian) and batch.weight is not None
        network, regularizers = self.network, goal.regularizers
        penalty, smoothing = jnp.zeros((), jnp.float32), 0.0
        if regularizers is not None:
            dropout_key, key = jax.random.split(key)
            penalty = regularizers.penalty(point.mean, network.example.shape)
            smoothing = regularizers.label_smoothing
            shape = jax.eval_shape(network.apply_parts, point.mean, network.frozen, network.example)
            point = point._replace(mean=regularizers.thinned(dropout_key, point.mean, shape.size))
        outputs = self._outputs(key, point, batch.x)
        error = jnp.sum(batch.weight * jax.vmap(self.loss)(outputs.values, batch.y))
        # The network learns the plain probabilities, and the offsets then move its decisions.
        plain = outputs.values - network.frozen.get("offsets", 0)
        if self.loss.regression or self.loss.surrogate or callable(self.recipe.surrogate):
            surrogate = surrogates.surrogate_for(self.recipe.surrogate, self.loss)
            losses = jax.vmap(surrogate.loss)(sampling.Outputs(plain), batch.y)
        else:
            smoothed = functools.partial(surrogates.cross_entropy, smoothing=smoothing)
            losses = jax.vmap(smoothed)(plain, batch.y)
        risk = jnp.sum(batch.weight * losses)
        return risk + penalty, Info(risk + penalty, risk, 0 * risk, error)

    def _kl(self, variables: Variables, posterior: Posterior, prior: Posterior) -> jax.Array:
        if self.kind == "posterior":
            return self._parameterization(prior).kl(variables, posterior, prior)
        assert isinstance(posterior, Gaussian) and isinstance(prior, Gaussian)
        best = jnp.sqrt(parameterizations.best_prior_variance(posterior, prior.mean))
        std = jnp.minimum(best, self.widest_prior_std)
        fitted = Gaussian(prior.mean, jax.tree.map(lambda _: std, prior.std))
        return parameterizations.training_kl(posterior, fitted)

    def _outputs(self, key: jax.Array, posterior: Posterior, x: jax.Array) -> sampling.Outputs:
        platform = jax.default_backend() if self.devices is None else self.devices.platform
        options: dict[str, Any] = {"platform": platform, "bfloat16": self.recipe.bfloat16}
        if self.recipe.shift and x.ndim >= 3:
            shift_key, key = jax.random.split(key)
            x = _shifted(shift_key, x, self.recipe.shift)
        if self.recipe.augment is not None:
            augment_key, key = jax.random.split(key)
            x = jax.vmap(self.recipe.augment)(jax.random.split(augment_key, len(x)), x)
        if self.normalizes_batches:
            values = batch_statistics.outputs(self.network, posterior.mean, x, platform)
            return sampling.Outputs(values)

        def on_device(posterior: Posterior, part: tuple) -> sampling.Outputs:
            network, (x, rows) = self.on_batches, part
            if self.kind == "point":
                values = sampling.point_outputs(network, posterior.mean, x, **options)
                return sampling.Outputs(values)
            return sampling.training_outputs(
                key,
                network,
                posterior,
                x,
                rows,
                sample_activations=self.recipe.sample_activations,
                **options,
            )

        arguments = posterior, (x, np.arange(len(x), dtype=np.uint32))
        if self.devices is None:
            return on_device(*arguments)
        return self.devices.over_examples(on_device, *arguments)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _without_typed_keys(optimizer: optax.OptState) -> optax.OptState:
    """An optimizer's random keys as plain words, which a checkpoint can hold."""
    return jax.tree.map(
        lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, optimizer
    )


def _shifted(key: jax.Array, images: jax.Array, most: int) -> jax.Array:
    """Moves each image by up to `most` pixels each way, repeating its edge."""
    margins = [(0, 0), (most, most), (most, most)] + [(0, 0)] * (images.ndim - 3)
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * most + 1, jnp.int32)
    corners = jnp.pad(corners, ((0, 0), (0, images.ndim - 3)))
    crop = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, images.shape[1:]))
    return crop(jnp.pad(images, margins, mode="edge"), corners)
