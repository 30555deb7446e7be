"""The core's `init` and `step`, bound to a network and to all that a `Recipe` can ask for."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rpb_jax import core, sampling
from rpb_jax.backend.devices import Devices, with_automatic_axes
from rpb_jax.backend.fixed_layers import LaterLayers
from rpb_jax.core import Batch, Goal, Info, State, surrogates
from rpb_jax.keys import threefry_key
from rpb_jax.networks.network import Network, Units
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Parameterization, Posterior, Variables
from rpb_jax.training import batch_statistics, prior_grid
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe

_AS_THEY_ARE = Units({}, {}, 1.0)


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
      numbers: See `Recipe.make_optimizer`. Unlike the recipe's, they cause no new compiling.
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
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def needs_inputs(self) -> bool:
        """Whether a step needs the inputs themselves, so that features cannot stand in for them."""
        return bool(self.recipe.shift or self.recipe.augment or self.normalizes_batches)

    @property
    def on_batches(self) -> sampling.Network:
        """The network, or with `features` the part of it that follows them."""
        return LaterLayers(self.network, self.features) if self.features else self.network

    @property
    def surrogate(self) -> str | Callable:
        """The recipe's own function; else the loss's own surrogate; else the recipe's named one."""
        named, own = self.recipe.surrogate, self.loss.stand_in()
        return named if callable(named) or own is None else own

    def init(self, prior: Posterior, goal: Goal) -> State:
        """Starts at the prior, with a fresh optimizer."""
        free = self._parameterization(prior)
        state = core.init(prior, goal, optimizer=self._optimizer, parameterization=free)
        return state._replace(optimizer=_without_typed_keys(state.optimizer))

    def step(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        """One update from one batch."""
        if self.devices is None:
            return with_automatic_axes(Trainer._step, self, key, state, prior, batch)
        return self.devices.on_each(Trainer._step, self, key, state, prior, batch)

    def posterior(self, state: State, prior: Posterior) -> Posterior:
        """The distribution that the state stands for: the next stage's prior."""
        return core.posterior_of(state, prior, parameterization=self._parameterization(prior))

    def optimizer_program(self) -> str:
        """The traced program of the optimizer's first update. Refuses one that cannot be used."""

        def first_update(prior: Posterior) -> tuple:
            state = self.init(prior, Goal(1, 1))
            return self._update(state.variables, state, jnp.ones(()))

        return str(jax.make_jaxpr(first_update)(Gaussian(self.network.mean, self.network.mean)))

    def check(self) -> None:
        """Refuses an optimizer or a loss that does not fit the network, before any work."""
        if not isinstance(self.recipe.optimizer, str):
            self.optimizer_program()
        jax.eval_shape(self.loss, *self.loss.arguments(self.network))

    def _step(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        is_point = self.kind == "point"

        def scheduled(gradient: Variables, *_: Any, value: jax.Array) -> tuple:
            updates, optimizer = self._update(gradient, state, value)
            factor = self.recipe.step_factor(state.steps_done, state.goal.steps, point=is_point)
            if factor is not None:
                updates = jax.tree.map(lambda update: factor * update, updates)
            return updates, optimizer

        if self.normalizes_batches and batch.weight is not None:
            batch = batch._replace(x=batch_statistics.without_padding(batch.x, batch.weight))
        if batch.reference is None:
            batch = batch._replace(reference=jnp.zeros(len(batch.y), jnp.float32))
        return core.step(
            threefry_key(key),
            self.on_batches,
            state,
            prior,
            batch,
            optimizer=optax.GradientTransformationExtraArgs(self._optimizer.init, scheduled),  # type: ignore[arg-type]
            parameterization=self._parameterization(prior),
            objective=self._point_objective if is_point else self._objective(),
        )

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
            return _point(self.network.units or _AS_THEY_ARE)
        free = prior.parameterization(self.recipe.parameterization)
        if self.kind == "posterior":
            return free
        return free._replace(kl=functools.partial(prior_grid.least_kl, self.widest_prior_std))

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return self.recipe.make_optimizer(point=self.kind == "point", **self.numbers)

    def _objective(self) -> Callable[..., tuple[jax.Array, Info]]:
        # Offsets are the logarithms of class weights. Without these, training would undo them.
        offsets = self.network.frozen.get("offsets")
        return functools.partial(
            core.objective,
            surrogate=self.surrogate,
            bound=self.recipe.objective,
            loss=self.loss,
            class_weights=None if offsets is None else jnp.exp(offsets - jnp.max(offsets)),
            outputs=self._outputs,
        )

    def _point_objective(
        self,
        key: jax.Array,
        on_batches: sampling.Network,
        point: Gaussian,
        prior: Posterior,
        batch: Batch,
        goal: Goal,
        *,
        kl: jax.Array,
    ) -> tuple[jax.Array, Info]:
        """In place of `core.objective`: the plain loss of one network, and its regularizers."""
        network, regularizers, shares = self.network, goal.regularizers, batch.shares()
        penalty, smoothing, units = jnp.zeros((), jnp.float32), 0.0, network.units or _AS_THEY_ARE
        if regularizers is not None:
            dropout_key, key = jax.random.split(key)
            penalty = regularizers.penalty(units.standard(point.mean), network.example.shape)
            smoothing = regularizers.label_smoothing
            shape = jax.eval_shape(network.apply_parts, point.mean, network.frozen, network.example)
            point = point._replace(mean=regularizers.thinned(dropout_key, point.mean, shape.size))
        outputs = self._outputs(key, on_batches, point, batch.x)
        error = jnp.sum(shares * jax.vmap(self.loss)(outputs.values, batch.y))
        # The network learns the plain probabilities, and the offsets then move its decisions.
        plain = outputs.values - network.frozen.get("offsets", 0)
        stand_in = self.surrogate
        if not callable(stand_in):
            stand_in = functools.partial(surrogates.cross_entropy, smoothing=smoothing)
        risk = jnp.sum(shares * jax.vmap(stand_in)(plain, batch.y).reshape(shares.shape))
        value = risk / units.loss + penalty
        return value, Info(value, risk, kl, error)

    def _outputs(
        self, key: jax.Array, network: sampling.Network, posterior: Posterior, x: jax.Array
    ) -> sampling.Outputs:
        """The core's outputs, after augmenting the inputs and with the batch divided."""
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
            x, rows = part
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


def _point(units: Units) -> Parameterization:
    """A single network: only the mean moves, in standard units, and there is no KL to pay."""
    return Parameterization(
        lambda prior: {"mean": units.standard(prior.mean)},
        lambda variables, prior: prior._replace(
            mean=units.own(variables["mean"]), std=jax.tree.map(jnp.zeros_like, prior.std)
        ),
        lambda *_: jnp.zeros((), jnp.float32),
    )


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
