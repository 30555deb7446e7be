"""The core's `init` and `update`, bound to a network and to all that a `Recipe` can ask for."""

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
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.fixed_layers import LaterLayers
from rpb_jax.core import Batch, Goal, Info, State, surrogates
from rpb_jax.core.training import update
from rpb_jax.networks.network import Network, TargetUnits
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Parameterization, Posterior, Variables
from rpb_jax.training import batch_statistics, own_functions, prior_grid
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.regularizers import Regularizers

_AS_THEY_ARE = TargetUnits({}, {}, 1.0)
_OPTIMIZERS_NUMBERS = ("learning_rate", "point_learning_rate", "weight_decay")
# These settings reach the step as arrays, or not at all. Runs that differ in no others share one
# compiled step. A setting that is not listed here is compiled in, which is always right.
_NOT_COMPILED = (
    *("epochs", "point_epochs", "min_steps", "point_min_steps", "revisit", "output_noise"),
    *("kl_weight", "kl_discount", "prior_std", "prior_scale", *Regularizers._fields),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecipeStep:
    """The pure functions of a stage: `init`, `step` and `posterior`. It can pass through `jit`.

    Attributes:
      network: What is trained.
      recipe: How.
      loss: The loss that will be certified.
      devices: They divide each batch among them.
      kind: "posterior"; "posterior_and_prior_std", where the prior's one σ follows the posterior;
        or "point", a single network fitted by its plain loss.
      widest_prior_std: The limit of the prior's σ, where it follows the posterior.
      revision: Any text that changes when a function in the recipe does, so that `jit` notices.
      features: If not 0, batches hold so many outputs of the network's fixed leading layers.
      normalizes_batches: Whether a single network's batch normalization uses each batch's own
        statistics in place of the frozen ones.
      numbers: See `Recipe.make_optimizer`. Unlike the recipe's, they cause no new compiling.
    """

    network: Network
    recipe: Recipe = dataclasses.field(metadata={"static": True})
    loss: Loss = dataclasses.field(metadata={"static": True})
    devices: Devices = dataclasses.field(metadata={"static": True})
    kind: Literal["posterior", "posterior_and_prior_std", "point"] = dataclasses.field(
        default="posterior", metadata={"static": True}
    )
    widest_prior_std: float = dataclasses.field(default=math.inf, metadata={"static": True})
    revision: str = dataclasses.field(default="", metadata={"static": True})
    normalizes_batches: bool = dataclasses.field(default=False, metadata={"static": True})
    features: int = dataclasses.field(default=0, metadata={"static": True})
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, network: Network, recipe: Recipe, loss: Loss, devices: Devices, *, point: bool
    ) -> "RecipeStep":
        """The step of a distribution or a single network, as alike for all recipes as can be."""
        names = [name for name in _OPTIMIZERS_NUMBERS if not callable(getattr(recipe, name))]
        defaults = {name: getattr(Recipe, name) for name in (*names, *_NOT_COMPILED)}
        return cls(
            network,
            dataclasses.replace(recipe, **defaults),
            loss,
            devices,
            kind="point" if point else "posterior",
            revision=str(own_functions.described(recipe, network, loss)),
            normalizes_batches=point and batch_statistics.are_used_in_training(network),
            numbers={name: np.float32(getattr(recipe, name)) for name in names},
        )

    @property
    def needs_inputs(self) -> bool:
        """Whether a step needs the inputs themselves, so that features cannot stand in for them."""
        return bool(self.recipe.shift or self.recipe.augment or self.normalizes_batches)

    @property
    def on_batches(self) -> sampling.PerExampleModel:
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
        return self.devices.on_each(RecipeStep._step, self, key, state, prior, batch)

    def posterior(self, state: State, prior: Posterior) -> Posterior:
        """The distribution that the state stands for: the next stage's prior."""
        return core.posterior_of(state, prior, parameterization=self._parameterization(prior))

    def _step(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        is_point = self.kind == "point"

        def scheduled(gradient: Variables, *_: Any, value: jax.Array) -> tuple:
            updates, optimizer = self._update(gradient, state, value)
            factor = self.recipe.step_factor(state.steps_done, state.goal.steps, point=is_point)
            if factor is not None:
                updates = jax.tree.map(lambda change: factor * change, updates)
            return updates, optimizer

        if self.normalizes_batches and batch.weight is not None:
            batch = batch._replace(x=batch_statistics.without_padding(batch.x, batch.weight))
        return update(
            key,
            self.on_batches,
            state,
            prior,
            batch,
            optimizer=optax.GradientTransformationExtraArgs(self._optimizer.init, scheduled),  # type: ignore[arg-type]
            parameterization=self._parameterization(prior),
            objective=self._point_objective if is_point else self._objective(),
            shards=self.devices.shards,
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
        on_batches: sampling.PerExampleModel,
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
        self, key: jax.Array, network: sampling.PerExampleModel, posterior: Posterior, x: jax.Array
    ) -> sampling.Outputs:
        """The core's outputs, after augmenting the inputs and with the batch divided."""
        platform = self.devices.platform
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

        def on_device(part: tuple) -> sampling.Outputs:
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

        rows = np.arange(len(x), dtype=np.uint32)
        return self.devices.shards.map_rows(on_device, (x, rows))


def _point(units: TargetUnits) -> Parameterization:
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
