"""Brings data and a model together: the encoded sample, and a network that fits its inputs."""

import dataclasses
import hashlib
import math
from typing import Any

import jax
import numpy as np

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Sample
from rpb_jax.data.sample import Shuffled, reserved_count
from rpb_jax.engine import presets, regression
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.presets import Problem
from rpb_jax.networks import statistics
from rpb_jax.networks.building import blank_network, build_network
from rpb_jax.networks.built_in_models import BUILT_IN_MODELS
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.networks.prior_std import fresh_layers
from rpb_jax.randomness.keys import Purpose, derive, private_key, seed_key
from rpb_jax.training import batch_statistics
from rpb_jax.training.batch_statistics import FITTED_ON
from rpb_jax.training.losses import Loss

_EXAMPLES_FOR_STATISTICS = 128
# At full size a text's many features would drown the other columns in a hidden layer, which would
# learn its rows by heart. A linear model does better with them as they are.
_TEXT_WEIGHTS = {"mlp": 0.25}


class Preparer:
    """Makes the samples and networks that a new run or stream needs while it is being decided.

    A preset, a pilot and the run itself may each need an encoder that is fitted on other first
    rows. Each is fitted once, and a user's model is built once for each shape of input.

    Args:
      key: The run's key.
      shuffled: The data, in their random order.
      model: The model; the config names it if that is left to the preset.
      loss: The loss.
      scaling: The setting of that name.

    Attributes:
      plain: The sample under the plainest encoding, fitted on the default slice.
      scaling: What that setting has come to.
    """

    def __init__(
        self, key: jax.Array, shuffled: Shuffled, model: Model, loss: Loss, scaling: str | None
    ) -> None:
        regression.check_precision(loss, shuffled.dataset.y)
        self._key, self._shuffled, self._model, self._loss = private_key(key), shuffled, model, loss
        self._scaling, self.scaling = scaling, scaling or _usual_scaling(shuffled, model)
        self._samples: dict[tuple, Sample] = {}
        self._networks: dict[tuple, Network] = {}
        self.plain = self._sample()

    def problem(self) -> Problem:
        """What a preset is told."""
        plain, model = self.plain, self._model
        brings_own = not model.is_built_in or model.params is not None
        problem = Problem.of(plain.encoder, len(plain.train), plain.name, own_model=brings_own)
        if model.is_built_in:
            return problem
        layers = fresh_layers(self._network(model, plain.encoder))
        return dataclasses.replace(problem, fresh_layers=layers)

    def built_in_model(self, config: RunConfig) -> str | None:
        """The full name of the config's model; None if the user's own takes its place."""
        is_built_in = self._model.is_built_in
        return presets.built_in_model_in(config.preset, config.model) if is_built_in else None

    def prepare(self, config: RunConfig, n_encoded: int | None = None) -> tuple[Network, Sample]:
        """The network with its starting weights, and the sample.

        Args:
          config: Decides the model and the encoding.
          n_encoded: How many first examples no bound will use; None for the default slice.
        """
        name = self.built_in_model(config)
        model = dataclasses.replace(self._model, definition=name or self._model.definition)
        sample = self._sample(
            n_reserved=n_encoded,
            bins=config.bins,
            label_statistics=config.label_statistics,
            text_weight=self._shuffled.mapping and _TEXT_WEIGHTS.get(name or ""),
        )
        network = self._network(model, self._shuffled.with_inputs(sample).encoder)
        if network.brings_weights and self._scaling is None and self.scaling != "none":
            # Only now is it known that a factory's model brings weights, with their own scale.
            self.scaling = "none"
            return self.prepare(config, n_encoded)
        if statistics.are_unfitted(network):
            n = min(_EXAMPLES_FOR_STATISTICS, n_encoded or max(1, len(sample.train) // 10))
            key, x = derive(self._key, Purpose.INITIALISE, 2), sample.train.take(np.arange(n))[0]
            prior = config.recipe.first_prior(network)
            network = batch_statistics.frozen_on(key, network, prior, x, _mark(sample))
            sample = sample.reserving(n)
        if self._scaling == "none":
            return network, sample
        return _in_target_units(network, sample, self._loss, n_encoded)

    def _sample(self, **options: Any) -> Sample:
        options = {name: value for name, value in options.items() if value}
        options["scaling"] = self.scaling
        if (asked := tuple(options.items())) not in self._samples:
            self._samples[asked] = self._shuffled.encoded(**options)
        return self._samples[asked]

    def _network(self, model: Model, encoder: Encoder) -> Network:
        name = model.definition if model.is_built_in else None
        if (
            asked := (name, encoder.input_shape, encoder.input_dtype, encoder.packing)
        ) not in self._networks:
            self._networks[asked] = network_for(self._key, model, encoder)
        return self._networks[asked]


def as_begun(
    network: Network, sample: Sample, loss: Loss, scaling: str | None, n_encoded: int | None
) -> tuple[Network, Sample]:
    """Restores a regression's units and the reserved examples, which are not stored."""
    if (source := network.frozen.get(batch_statistics.FITTED_ON)) is not None:
        sample = sample.reserving(int(source[0]))
    if scaling == "none":
        return network, sample
    started, sample = _in_target_units(network, sample, loss, n_encoded)
    return dataclasses.replace(network, units=started.units), sample


def network_for(
    key: jax.Array | None, model: Model, encoder: Encoder, *, is_new: bool = True
) -> Network:
    """The network of a model, which may be a built-in model's name, for these inputs and classes.

    Pass no key if stored weights will replace the starting ones: a built-in model then draws none.
    Unless the run `is_new`, its model is taken as it was when the run began.
    """
    classes = None if encoder.classes is None else len(encoder.classes)
    is_blank, key = key is None, derive(seed_key(0) if key is None else key, Purpose.INITIALISE)
    if not isinstance(name := model.definition, str):
        shape, dtype = encoder.input_shape, encoder.input_dtype
        return build_network(
            key, model, shape, classes, dtype, packing=encoder.packing, for_training=is_new
        )
    if encoder.packing is not None:
        raise RpbError(
            f"x is several arrays, but the built-in model {name} takes one: join them, or pass "
            "a model of your own"
        )
    if name not in BUILT_IN_MODELS:
        raise RpbError(
            f"a model is one of {', '.join(BUILT_IN_MODELS)} or package.module:factory, "
            f"not {name!r}"
        )
    outputs = math.prod(encoder.label_shape)
    if model.frozen or model.params is not None:
        model = dataclasses.replace(model, definition=BUILT_IN_MODELS[name](classes or outputs))
        return build_network(key, model, encoder.input_shape, classes, encoder.input_dtype)
    network = blank_network(name, encoder.input_shape, classes, encoder.input_dtype, outputs)
    return network if is_blank else dataclasses.replace(network, mean=network.restarted(key))


def model_assumption(network: Network, *, is_declared: bool = True) -> str:
    """What a certificate takes on trust about the model, and what the user has declared."""
    sentence = f"Nothing in the code of the model ({network.name}) was fitted on these examples."
    if network.brings_weights and is_declared:
        sentence = (
            f"The user declares that the weights which came with the model ({network.name}) were "
            "made without any of these examples, and so was its code."
        )
    if (source := network.frozen.get(batch_statistics.FITTED_ON)) is None:
        return sentence
    return (
        f"{sentence} Its batch statistics were fitted on the first {source[0]:,} shuffled "
        "examples, on which no stage is evaluated, and then frozen."
    )


def check_sample(plan: Plan, network: Network, sample: Sample, loss: Loss) -> None:
    """Refuses arguments of the wrong kind, and a plan that was made for other data."""
    for value, kind in ((plan, Plan), (network, Network), (sample, Sample), (loss, Loss)):
        check_instance(kind.__name__.lower(), value, kind)
    if plan.n != len(sample.train):
        raise RpbError(f"the plan is for {plan.n} examples, but there are {len(sample.train)}")
    if plan.n_reserved < sample.n_reserved:
        raise RpbError(
            f"preprocessing was fitted on {sample.n_reserved} examples, but the plan keeps only "
            f"{plan.n_reserved} out of evaluation: pass n_reserved=sample.n_reserved"
        )
    _check_statistics(plan, network, sample)
    if plan.untouched and plan.untouched.start < (seen := seen_by_model(plan, network, sample)):
        raise RpbError(
            f"the untouched model would be tested from example {plan.untouched.start} on, but its "
            f"scaling, statistics or offsets may have seen the first {seen}"
        )


def seen_by_model(plan: Plan, network: Network, sample: Sample) -> int:
    """How many first examples the network and its encoder may depend on before any training."""
    is_as_given = network.brings_weights and not network.frozen.keys() & {"offsets", FITTED_ON}
    return sample.n_reserved if is_as_given else plan.n_reserved


def _check_statistics(plan: Plan, network: Network, sample: Sample) -> None:
    """Refuses a network whose statistics may have seen examples that the plan evaluates on."""
    if (source := network.frozen.get(batch_statistics.FITTED_ON)) is None:
        return
    if source[1] != _mark(sample):
        raise RpbError(
            "the network's batch statistics were fitted on other data or in another order, and "
            "may have seen these evaluation examples: build the network anew"
        )
    if plan.n_reserved < source[0]:
        raise RpbError(
            f"the network's batch statistics were fitted on {source[0]} examples, but the plan "
            f"keeps only {plan.n_reserved} out of evaluation: pass n_reserved={source[0]}"
        )


def _usual_scaling(shuffled: Shuffled, model: Model) -> str:
    """Inputs are scaled, unless a model of the user's own expects them as they are."""
    source = shuffled.dataset.x if shuffled.mapping is None else shuffled.mapping.recorded
    dtype = np.dtype(getattr(source, "dtype", float))
    are_indices = dtype.kind in "iu" and dtype != np.uint8
    # With a feature map, the declaration is no sign that the model brings weights.
    brings_weights = model.never_saw_data and shuffled.feature_map is None
    return "none" if not model.is_built_in and (are_indices or brings_weights) else "auto"


def _in_target_units(
    network: Network, sample: Sample, loss: Loss, n_encoded: int | None
) -> tuple[Network, Sample]:
    """A regression's fresh network, started from the first targets, which the sample reserves."""
    if not loss.regression or network.brings_weights:
        return network, sample
    n = reserved_count(n_encoded, len(sample.train))
    started = regression.standardized(network, loss.pinned(network), sample.train.first(n).labels)
    return started, sample if started is network else sample.reserving(n)


def _mark(sample: Sample) -> int:
    digest = hashlib.sha256(f"{sample.fingerprint} {sample.seed}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
