"""Brings data and a model together: the encoded sample, and a network that fits its inputs.

The encoder, a network's batch statistics and a regression's units are all fitted on the first
shuffled examples. The sample reserves those, and no stage may be evaluated on them.
"""

import dataclasses
import hashlib
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.arguments import check_instance
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Sample
from rpb_jax.data.sample import ShuffledDataset, count_reserved_units
from rpb_jax.engine import presets, regression
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.model_networks import build_model_network
from rpb_jax.engine.presets import Problem
from rpb_jax.networks import statistics
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.networks.prior_std import count_untrained_layers
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key
from rpb_jax.training import batch_statistics
from rpb_jax.training.losses import Loss

# The most examples that a network's batch statistics are fitted on.
_EXAMPLES_FOR_STATISTICS = 128
# At full size a text's many features would drown the other columns in a hidden layer, which would
# learn its rows by heart. A linear model does better with them as they are.
_TEXT_WEIGHTS = {"mlp": 0.25}


class _EncoderOptions(NamedTuple):
    """The arguments of `data.prepare` that may differ between the encoders of one run."""

    scaling: str
    n_reserved: int | None = None
    bins: int = 0
    label_statistics: bool = False
    text_weight: float = 1.0


class _StatisticsSource(NamedTuple):
    """What a network's batch statistics were fitted on: the first examples of one shuffle."""

    n_examples: int
    shuffle_hash: int


class Preparer:
    """Makes the samples and networks that a new run or stream needs while it is being decided.

    A preset, a pilot and the run itself may each need an encoder that is fitted on other first
    rows. Each encoder is fitted once, and a model is built once for each shape of input. Those
    two caches are all that changes in a preparer.

    Args:
      key: The run's key.
      shuffled: The data, in their random order.
      model: The model; the config names it if that is left to the preset.
      loss: The loss to certify.
      scaling: The user's setting of that name, or None to let the inputs and the model decide.

    Attributes:
      plain_sample: The sample under the plainest encoding, fitted on the default slice.
    """

    def __init__(
        self,
        key: jax.Array,
        shuffled: ShuffledDataset,
        model: Model,
        loss: Loss,
        scaling: str | None,
    ) -> None:
        """Checks the targets' precision, and encodes the data once in the plainest way."""
        regression.check_precision(loss, shuffled.dataset.y)
        self._key = derive_private_key(key)
        self._shuffled = shuffled
        self._model = model
        self._loss = loss
        self._asked_scaling = scaling
        self._expected_scaling = scaling or _guess_scaling(shuffled, model)
        self._samples: dict[_EncoderOptions, Sample] = {}
        self._networks: dict[tuple, Network] = {}
        self.plain_sample = self._encode(_EncoderOptions(self._expected_scaling))

    def describe_problem(self) -> Problem:
        """Describes the size and shape of the task, for a preset."""
        sample = self.plain_sample
        model = self._model
        is_own = not model.is_built_in or model.params is not None
        problem = Problem.of(sample.encoder, len(sample.train), sample.name, own_model=is_own)
        if model.is_built_in:
            return problem
        network = self._build(model, sample.encoder)
        return dataclasses.replace(problem, fresh_layers=count_untrained_layers(network))

    def name_built_in_model(self, config: RunConfig) -> str | None:
        """The full name of the config's model; None if the user's own takes its place."""
        if not self._model.is_built_in:
            return None
        return presets.expand_model_name(config.preset, config.model)

    def choose_scaling(self, network: Network) -> str:
        """The scaling of this network's inputs: the user's, or none for weights that it brings."""
        if self._asked_scaling is None and network.brings_weights:
            return "none"
        return self._expected_scaling

    def prepare(self, config: RunConfig, n_encoded: int | None = None) -> tuple[Network, Sample]:
        """Returns the network with its starting weights, and the sample that is encoded for it.

        Args:
          config: Decides the model and the encoding.
          n_encoded: How many first examples may be fitted on; None for the default slice.
        """
        network, sample = self._encode_and_build(config, n_encoded, self._expected_scaling)
        # Only once a factory has been called is it known whether its model brings weights.
        scaling = self.choose_scaling(network)
        if scaling != self._expected_scaling:
            network, sample = self._encode_and_build(config, n_encoded, scaling)
        if statistics.are_unfitted(network):
            network, sample = self._fit_batch_statistics(network, sample, config, n_encoded)
        if self._asked_scaling == "none":
            return network, sample
        return _fit_target_units(network, sample, self._loss, n_encoded)

    def _encode_and_build(
        self, config: RunConfig, n_encoded: int | None, scaling: str
    ) -> tuple[Network, Sample]:
        """Encodes the sample as the config says, and builds the config's model for it."""
        model = self._model
        text_weight = 1.0
        name = self.name_built_in_model(config)
        if name:
            model = dataclasses.replace(model, definition=name)
            if self._shuffled.mapping is not None:
                text_weight = _TEXT_WEIGHTS.get(name, 1.0)
        options = _EncoderOptions(
            scaling, n_encoded or None, config.bins, config.label_statistics, text_weight
        )
        sample = self._encode(options)
        network = self._build(model, self._shuffled.require_inputs(sample).encoder)
        return network, sample

    def _fit_batch_statistics(
        self, network: Network, sample: Sample, config: RunConfig, n_encoded: int | None
    ) -> tuple[Network, Sample]:
        """Fits and freezes the network's batch statistics on first examples, and reserves those."""
        n_available = n_encoded or max(1, len(sample.train) // 10)
        n = min(_EXAMPLES_FOR_STATISTICS, n_available)
        key = derive_key(self._key, Purpose.INITIALISE, stage=2)
        x = sample.train.take(np.arange(n))[0]
        prior = config.recipe.first_prior(network)
        network = batch_statistics.freeze_statistics(key, network, prior, x, _hash_shuffle(sample))
        return network, sample.reserving(n)

    def _encode(self, options: _EncoderOptions) -> Sample:
        if options not in self._samples:
            self._samples[options] = self._shuffled.fit_and_encode(**options._asdict())
        return self._samples[options]

    def _build(self, model: Model, encoder: Encoder) -> Network:
        name = model.definition if model.is_built_in else None
        cache_key = (name, encoder.input_shape, encoder.input_dtype, encoder.packing)
        if cache_key not in self._networks:
            self._networks[cache_key] = build_model_network(self._key, model, encoder)
        return self._networks[cache_key]


def restore_units_and_reserved(
    network: Network, sample: Sample, loss: Loss, scaling: str | None, n_encoded: int | None
) -> tuple[Network, Sample]:
    """Restores a regression's units and the count of reserved examples, which are not stored.

    The units are the centre and the spread of the first targets, by which the outputs are scaled.
    The reserved examples are those first ones, on which no stage may be evaluated.

    Args:
      network: A stored run's or stream's network, with its stored starting weights.
      sample: Its data under its stored encoder.
      loss: Its loss.
      scaling: The user's setting of that name.
      n_encoded: How many first examples its encoder was fitted on; None for the default slice.
    """
    source = _read_statistics_source(network)
    if source is not None:
        sample = sample.reserving(source.n_examples)
    if scaling == "none":
        return network, sample
    in_units, sample = _fit_target_units(network, sample, loss, n_encoded)
    return dataclasses.replace(network, units=in_units.units), sample


def state_model_assumption(network: Network, *, is_declared: bool = True) -> str:
    """Returns the certificate's assumption that the model is independent of the examples.

    With `is_declared`, it cites the user's declaration about any weights that came with the model.
    """
    if network.brings_weights and is_declared:
        sentence = (
            f"The user declares that the weights which came with the model ({network.name}) were "
            "made without any of these examples, and so was its code."
        )
    else:
        sentence = (
            f"Nothing in the code of the model ({network.name}) was fitted on these examples."
        )
    source = _read_statistics_source(network)
    if source is None:
        return sentence
    return (
        f"{sentence} Its batch statistics were fitted on the first {source.n_examples:,} shuffled "
        "examples, on which no stage is evaluated, and then frozen."
    )


def check_sample(plan: Plan, network: Network, sample: Sample, loss: Loss) -> None:
    """Refuses a plan for other data, or one that evaluates on examples which were fitted on."""
    check_instance("plan", plan, Plan)
    check_instance("network", network, Network)
    check_instance("sample", sample, Sample)
    check_instance("loss", loss, Loss)
    if plan.n != len(sample.train):
        raise RpbError(f"the plan is for {plan.n} examples, but there are {len(sample.train)}")
    if plan.n_reserved < sample.n_reserved:
        raise RpbError(
            f"preprocessing was fitted on {sample.n_reserved} examples, but the plan keeps only "
            f"{plan.n_reserved} out of evaluation: pass n_reserved=sample.n_reserved"
        )
    _check_batch_statistics(plan, network, sample)
    n_seen = count_seen_by_model(plan, network, sample)
    if plan.untouched and plan.untouched.start < n_seen:
        raise RpbError(
            f"the untouched model would be tested from example {plan.untouched.start} on, but its "
            f"scaling, statistics or offsets may have seen the first {n_seen}"
        )


def count_seen_by_model(plan: Plan, network: Network, sample: Sample) -> int:
    """How many first examples the network and its encoder may depend on before any training.

    A network that is just as the user gave it depends on none, so only its encoder's count. Any
    other may depend on all that the plan reserves.
    """
    was_fitted = "offsets" in network.frozen or batch_statistics.FITTED_ON in network.frozen
    is_as_given = network.brings_weights and not was_fitted
    return sample.n_reserved if is_as_given else plan.n_reserved


def _check_batch_statistics(plan: Plan, network: Network, sample: Sample) -> None:
    """Refuses a network whose statistics may have seen examples that the plan evaluates on."""
    source = _read_statistics_source(network)
    if source is None:
        return
    if source.shuffle_hash != _hash_shuffle(sample):
        raise RpbError(
            "the network's batch statistics were fitted on other data or in another order, and "
            "may have seen these evaluation examples: build the network anew"
        )
    n = source.n_examples
    if plan.n_reserved < n:
        raise RpbError(
            f"the network's batch statistics were fitted on {n} examples, but the plan "
            f"keeps only {plan.n_reserved} out of evaluation: pass n_reserved={n}"
        )


def _read_statistics_source(network: Network) -> _StatisticsSource | None:
    """What the network's batch statistics were fitted on; None if none were fitted here."""
    stored = network.frozen.get(batch_statistics.FITTED_ON)
    if stored is None:
        return None
    return _StatisticsSource(n_examples=int(stored[0]), shuffle_hash=int(stored[1]))


def _hash_shuffle(sample: Sample) -> int:
    """A number that tells these data in this order from others, and fits into an int32."""
    digest = hashlib.sha256(f"{sample.fingerprint} {sample.seed}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def _guess_scaling(shuffled: ShuffledDataset, model: Model) -> str:
    """The default scaling: "auto", unless the user's own model expects its inputs as they are."""
    if model.is_built_in:
        return "auto"
    source = shuffled.dataset.x if shuffled.mapping is None else shuffled.mapping.recorded
    dtype = np.dtype(getattr(source, "dtype", float))
    are_indices = dtype.kind in "iu" and dtype != np.uint8
    # With a feature map, the declaration is no sign that the model brings weights.
    brings_weights = model.never_saw_data and shuffled.feature_map is None
    return "none" if are_indices or brings_weights else "auto"


def _fit_target_units(
    network: Network, sample: Sample, loss: Loss, n_encoded: int | None
) -> tuple[Network, Sample]:
    """Starts a regression's network in the units of the first targets, and reserves those.

    The units are the targets' centre and spread. To reserve examples keeps them out of evaluation.
    A classifier, and a network that brings its weights, stay as they are.
    """
    if not loss.regression or network.brings_weights:
        return network, sample
    n = count_reserved_units(n_encoded, len(sample.train))
    targets = sample.train.first(n).labels
    in_units = regression.start_in_target_units(network, loss.pinned(network), targets)
    if in_units is network:  # The loss does not take the outputs for predictions of the targets.
        return network, sample
    return in_units, sample.reserving(n)
