"""The core's `init` and `update`, bound to a network and to all that a `Recipe` can ask for."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from rpb_jax import core, sampling
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.fixed_layers import LaterLayers
from rpb_jax.core import Batch, Goal, Info, State, surrogates
from rpb_jax.core.training import update_on_shard
from rpb_jax.networks.network import Network, TargetUnits
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.posteriors.protocol import Parameterization, Posterior, Variables
from rpb_jax.training import batch_statistics, own_functions, prior_grid
from rpb_jax.training.losses import Loss
from rpb_jax.training.recipe import Recipe
from rpb_jax.training.regularizers import Regularizers

# For a network whose weights need no conversion to the units of a regression's target.
_UNCHANGED_UNITS = TargetUnits({}, {}, 1.0)
# These settings reach the optimizer as arrays, unless they are functions.
_OPTIMIZER_NUMBERS = ("learning_rate", "point_learning_rate", "weight_decay")
# These settings reach the step as arrays, or not at all. Runs that differ in no others share one
# compiled step. A setting that is not listed here is compiled in, which is always right.
_NOT_COMPILED = (
    "epochs",
    "point_epochs",
    "min_steps",
    "point_min_steps",
    "revisit",
    "output_noise",
    "kl_weight",
    "kl_discount",
    "prior_std",
    "prior_scale",
    *Regularizers._fields,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecipeStep:
    """The pure functions of a stage: `init`, `step` and `posterior`. It can pass through `jit`.

    Attributes:
      network: The model that is trained.
      recipe: The settings that are compiled in. `of` resets the others to their defaults.
      loss: The loss that will be certified.
      devices: They divide each batch among them.
      kind: What is trained: a "posterior"; "posterior_and_prior_std", where the prior's one σ
        follows the posterior; or a "point", which is a single network fitted by its plain loss.
      widest_prior_std: The limit of the prior's σ, where it follows the posterior.
      revision: Any text that changes when a function in the recipe does, so that `jit` notices.
      normalizes_batches: Whether a single network's batch normalization uses each batch's own
        statistics in place of the frozen ones.
      n_features: If not 0, a batch holds this many outputs of the network's fixed leading layers
        for each example, in place of its input.
      optimizer_numbers: The learning rates and the weight decay, by their names in `Recipe`. They
        are traced, so other values need no new compiling.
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
    n_features: int = dataclasses.field(default=0, metadata={"static": True})
    optimizer_numbers: dict[str, ArrayLike] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, network: Network, recipe: Recipe, loss: Loss, devices: Devices, *, point: bool
    ) -> "RecipeStep":
        """The step that trains a distribution, or with `point` a single network.

        Settings that need not be compiled in are taken out of the recipe, so that as many recipes
        as possible share one compiled step.
        """
        traced = [name for name in _OPTIMIZER_NUMBERS if not callable(getattr(recipe, name))]
        defaults = {name: getattr(Recipe, name) for name in (*traced, *_NOT_COMPILED)}
        return cls(
            network,
            dataclasses.replace(recipe, **defaults),
            loss,
            devices,
            kind="point" if point else "posterior",
            revision=str(own_functions.describe_own_functions(recipe, network, loss)),
            normalizes_batches=point and batch_statistics.are_used_in_training(network),
            optimizer_numbers={name: np.float32(getattr(recipe, name)) for name in traced},
        )

    @property
    def needs_inputs(self) -> bool:
        """Whether a step needs the inputs themselves, so that features cannot stand in for them."""
        return bool(self.recipe.shift or self.recipe.augment or self.normalizes_batches)

    @property
    def model_on_batches(self) -> sampling.PerExampleModel:
        """What is applied to a batch: the network, or with `n_features` its later layers."""
        return LaterLayers(self.network, self.n_features) if self.n_features else self.network

    @property
    def surrogate(self) -> str | Callable:
        """The recipe's own function; else the loss's own surrogate; else the recipe's named one."""
        surrogate_of_loss = self.loss.stand_in()
        if callable(self.recipe.surrogate) or surrogate_of_loss is None:
            return self.recipe.surrogate
        return surrogate_of_loss

    @property
    def _is_point(self) -> bool:
        return self.kind == "point"

    @property
    def _units(self) -> TargetUnits:
        return self.network.units or _UNCHANGED_UNITS

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return self.recipe.make_optimizer(point=self._is_point, **self.optimizer_numbers)

    def init(self, prior: Posterior, goal: Goal) -> State:
        """Starts at the prior, with a fresh optimizer."""
        parameterization = self._choose_parameterization(prior)
        state = core.init(prior, goal, optimizer=self._optimizer, parameterization=parameterization)
        return state._replace(optimizer=_unwrap_optimizer_keys(state.optimizer))

    def step(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        """Makes one update from one batch, which the devices divide among them."""
        return self.devices.run_on_each(RecipeStep._step_on_device, self, key, state, prior, batch)

    def posterior(self, state: State, prior: Posterior) -> Posterior:
        """The distribution that the state stands for: the next stage's prior."""
        parameterization = self._choose_parameterization(prior)
        return core.posterior_of(state, prior, parameterization=parameterization)

    def _step_on_device(
        self, key: jax.Array, state: State, prior: Posterior, batch: Batch
    ) -> tuple[State, Info]:
        """One device's part of `step`: the core's update, with this recipe's ingredients."""

        def update(
            gradient: Variables, *_: object, value: jax.Array
        ) -> tuple[optax.Updates, optax.OptState]:
            # The schedule needs the whole state, of which optax passes only parts.
            return self._compute_updates(gradient, state, value)

        if self.normalizes_batches and batch.weight is not None:
            batch = batch._replace(x=batch_statistics.fill_padding(batch.x, batch.weight))
        optimizer = optax.GradientTransformationExtraArgs(self._optimizer.init, update)  # type: ignore[arg-type]
        return update_on_shard(
            key,
            self.model_on_batches,
            state,
            prior,
            batch,
            optimizer=optimizer,
            parameterization=self._choose_parameterization(prior),
            objective=self._choose_objective(),
            shards=self.devices.shards,
        )

    def _compute_updates(
        self, gradient: Variables, state: State, value: jax.Array
    ) -> tuple[optax.Updates, optax.OptState]:
        """The optimizer's updates, scaled by the recipe's schedule, and its next state.

        `value` is that of the objective, which some optimizers ask for.
        """
        layout = jax.eval_shape(self._optimizer.init, state.variables)
        optimizer_state = _wrap_optimizer_keys(state.optimizer, layout)
        optimizer = optax.with_extra_args_support(self._optimizer)
        updates, optimizer_state = optimizer.update(
            gradient, optimizer_state, state.variables, value=value
        )
        optimizer_state = _unwrap_optimizer_keys(optimizer_state)
        factor = self.recipe.step_factor(state.steps_done, state.goal.steps, point=self._is_point)
        if factor is not None:
            updates = jax.tree.map(lambda change: factor * change, updates)
        return updates, optimizer_state

    def _choose_parameterization(self, prior: Posterior) -> Parameterization:
        """How the trained variables stand for a posterior, and which KL they pay."""
        if self._is_point:
            return _parameterize_point(self._units)
        parameterization = prior.parameterization(self.recipe.parameterization)  # type: ignore[attr-defined]
        if self.kind == "posterior":
            return parameterization
        least_kl = functools.partial(prior_grid.compute_least_kl, self.widest_prior_std)
        return parameterization._replace(kl=least_kl)

    def _choose_objective(self) -> Callable[..., tuple[jax.Array, Info]]:
        """What is minimised: the plain loss for a single network, and otherwise a bound."""
        if self._is_point:
            return self._compute_point_objective
        # Offsets are the logarithms of class weights. Unweighted training would undo them.
        offsets = self.network.frozen.get("offsets")
        class_weights = None if offsets is None else jnp.exp(offsets - jnp.max(offsets))
        return functools.partial(
            core.objective,
            surrogate=self.surrogate,
            bound=self.recipe.objective,
            loss=self.loss,
            class_weights=class_weights,
            outputs=self._compute_outputs,
        )

    def _compute_point_objective(
        self,
        key: jax.Array,
        model: sampling.PerExampleModel,
        point: Gaussian,
        prior: Posterior,
        batch: Batch,
        goal: Goal,
        *,
        kl: jax.Array,
    ) -> tuple[jax.Array, Info]:
        """In place of `core.objective`: the plain loss of one network, plus its penalties.

        The network's weights are `point.mean`. `prior` is not used, and `kl` is only reported.
        """
        network = self.network
        regularizers = goal.regularizers
        shares = batch.shares()
        penalty = jnp.zeros((), jnp.float32)
        smoothing = 0.0
        if regularizers is not None:
            standard_weights = self._units.convert_to_standard(point.mean)
            penalty = regularizers.compute_penalty(standard_weights, network.example.shape)
            smoothing = regularizers.label_smoothing
            output = jax.eval_shape(
                network.apply_parts, point.mean, network.frozen, network.example
            )
            point = point._replace(mean=regularizers.apply_dropout(key, point.mean, output.size))

        outputs = self._compute_outputs(key, model, point, batch.x)
        error = jnp.sum(shares * jax.vmap(self.loss)(outputs.values, batch.y))
        # The network learns the plain probabilities, and the offsets then move its decisions.
        plain_outputs = outputs.values - network.frozen.get("offsets", 0)
        surrogate = self.surrogate
        if not callable(surrogate):
            surrogate = functools.partial(surrogates.cross_entropy, smoothing=smoothing)
        losses = jax.vmap(surrogate)(plain_outputs, batch.y).reshape(shares.shape)
        risk = jnp.sum(shares * losses)
        value = risk / self._units.loss + penalty
        return value, Info(value, risk, kl, error)

    def _compute_outputs(
        self, key: jax.Array, model: sampling.PerExampleModel, posterior: Posterior, x: jax.Array
    ) -> sampling.Outputs:
        """The outputs for a batch's augmented inputs, with the rows divided among the devices.

        They are those of the mean network for a point, and otherwise drawn from the posterior.
        """
        platform = self.devices.platform
        bfloat16 = self.recipe.bfloat16
        if self.recipe.shift and x.ndim >= 3:
            shift_key, key = jax.random.split(key)
            x = _shift_images(shift_key, x, self.recipe.shift)
        if self.recipe.augment is not None:
            augment_key, key = jax.random.split(key)
            x = jax.vmap(self.recipe.augment)(jax.random.split(augment_key, len(x)), x)
        if self.normalizes_batches:
            values = batch_statistics.apply_with_batch_statistics(
                self.network, posterior.mean, x, platform
            )
            return sampling.Outputs(values)

        def compute_on_device(part: tuple[jax.Array, jax.Array]) -> sampling.Outputs:
            own_x, own_rows = part
            if self._is_point:
                values = sampling.compute_point_outputs(
                    model, posterior.mean, own_x, platform=platform, bfloat16=bfloat16
                )
                return sampling.Outputs(values)
            return sampling.draw_training_outputs(
                key,
                model,
                posterior,
                own_x,
                own_rows,
                sample_activations=self.recipe.sample_activations,
                platform=platform,
                bfloat16=bfloat16,
            )

        rows = np.arange(len(x), dtype=np.uint32)
        return self.devices.shards.map_rows(compute_on_device, (x, rows))


def _parameterize_point(units: TargetUnits) -> Parameterization:
    """For a single network: only the mean moves, in standard units, and there is no KL to pay."""

    def start(prior: Gaussian) -> Variables:
        return {"mean": units.convert_to_standard(prior.mean)}

    def make_point(variables: Variables, prior: Gaussian) -> Gaussian:
        mean = units.convert_to_target(variables["mean"])
        return prior._replace(mean=mean, std=jax.tree.map(jnp.zeros_like, prior.std))

    def pay_no_kl(*_: object) -> jax.Array:
        return jnp.zeros((), jnp.float32)

    return Parameterization(start, make_point, pay_no_kl)


def _is_random_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _unwrap_optimizer_keys(state: optax.OptState) -> optax.OptState:
    """An optimizer's state with its random keys as plain integers, which a checkpoint can hold."""

    def unwrap(leaf: jax.Array) -> jax.Array:
        return jax.random.key_data(leaf) if _is_random_key(leaf) else leaf

    return jax.tree.map(unwrap, state)


def _wrap_optimizer_keys(state: optax.OptState, layout: optax.OptState) -> optax.OptState:
    """Undoes `_unwrap_optimizer_keys`. `layout` has the shapes and types of the original state."""

    def wrap(like: jax.ShapeDtypeStruct, leaf: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_random_key(like) else leaf

    return jax.tree.map(wrap, layout, state)


def _shift_images(key: jax.Array, images: jax.Array, most: int) -> jax.Array:
    """Moves each image at random by up to `most` pixels each way, repeating its edge.

    `images` has shape (examples, height, width, ...).
    """
    channel_axes = images.ndim - 3
    # Each image is padded on all four sides, and a piece of its old size is cut out.
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * most + 1, jnp.int32)
    corners = jnp.pad(corners, ((0, 0), (0, channel_axes)))
    margins = [(0, 0), (most, most), (most, most)] + [(0, 0)] * channel_axes
    padded = jnp.pad(images, margins, mode="edge")

    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, corner, images.shape[1:])

    return jax.vmap(crop)(padded, corners)
