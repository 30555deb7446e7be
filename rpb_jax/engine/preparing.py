"""Brings data and a model together: the shuffled sample, and a network that fits its inputs."""

import dataclasses
import hashlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Dataset, Encoder, FeatureMap, Sample
from rpb_jax.data.options import items_of
from rpb_jax.data.sample import Shuffled, fingerprint_of, reserved_count, shuffle
from rpb_jax.data.spelling import column_key
from rpb_jax.engine import inputs, presets, regression
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.presets import Problem
from rpb_jax.errors import RpbError
from rpb_jax.formats import Format
from rpb_jax.keys import Purpose, derive, private_key, seed_key
from rpb_jax.networks import Model, Network, build_network, statistics
from rpb_jax.networks.building import blank_stock_network
from rpb_jax.networks.prior_std import fresh_layers
from rpb_jax.networks.stock import STOCK_MODELS
from rpb_jax.training import Loss, Recipe, batch_statistics
from rpb_jax.training.losses import ZERO_ONE

_EXAMPLES_FOR_STATISTICS = 128
_SHAPE_AN_ENCODER = ("categorical_columns", "text_columns", "date_order", "missing", "image_size")
# At full size a text's many features would drown the other columns in a hidden layer, which would
# learn its rows by heart. A linear model does better with them as they are.
_TEXT_WEIGHTS = {"mlp": 0.25}


class Prepared(NamedTuple):
    """A sample and its network, with the model and the scaling that they were made with."""

    sample: Sample
    network: Network
    model: Model
    scaling: str

    @property
    def is_stock(self) -> bool:
        return isinstance(self.model.definition, str)

    @property
    def model_name(self) -> str:
        return self.model.definition if self.is_stock else self.network.name


class Preparer:
    """Makes the samples and networks that deciding a run, or a stream's start, asks for.

    The data are inspected, hashed and shuffled once, and a user's model is built once. A preset,
    a pilot and the run itself may each need an encoder of their own, fitted on other first rows.
    If the run or stream `is_stored`, its data are not refused, and its `encoder` serves them all.
    """

    def __init__(
        self,
        dataset: Dataset,
        model: Model,
        loss: Loss,
        format: Format,
        feature_map: FeatureMap | None = None,
        *,
        encoder: Encoder | None = None,
        is_stored: bool = False,
    ) -> None:
        if encoder is not None:
            _check_same_cells(encoder, dataset)
            encoder = encoder.with_feature_map(feature_map)
        self._encoder, self._is_stored = encoder, is_stored
        self.model, self.loss, self.format = model, loss.for_labels(dataset.y.shape[1:]), format
        self.dataset, self.feature_map = dataset, feature_map
        self._shuffled: Shuffled | None = None
        self._samples: dict[tuple, Sample] = {}
        self._networks: dict[tuple, Network] = {}

    @classmethod
    def taken_from(
        cls,
        settings: dict[str, Any],
        data: Any,
        model: Any,
        format: Format,
        *,
        encoder: Encoder | None = None,
        is_stored: bool = False,
    ) -> "Preparer":
        """For what `train`'s arguments name. It removes the `settings` that it uses."""
        model = inputs.as_model(model, **inputs.taken(settings, inputs.MODEL_OPTIONS))
        feature_map = inputs.declared_feature_map(settings, model)
        options = inputs.taken(settings, inputs.READ_OPTIONS)
        data, loss = settings.pop("dataset", data), settings.pop("loss", ZERO_ONE)
        dataset = inputs.as_dataset(
            data, options, encoder, same_data=True, model=model, format=format
        )
        loss = inputs.as_loss(loss)
        return cls(dataset, model, loss, format, feature_map, encoder=encoder, is_stored=is_stored)

    def fingerprint(self) -> str:
        """The hash of the data, before any config is known."""
        return fingerprint_of(self.dataset, self.format, regression=self.loss.regression)

    def shuffled(self, config: RunConfig) -> Shuffled:
        """The data in their random order. The first config's seed and classes hold for all."""
        if self._shuffled is None:
            self._shuffled = shuffle(
                self.dataset,
                seed=config.seed,
                classes=config.classes,
                regression=self.loss.regression,
                format=self.format,
                feature_map=self.feature_map,
                is_stored=self._is_stored,
            )
            if self.format.standardizes_targets:
                regression.check_precision(self.loss, self._shuffled.dataset.y)
        return self._shuffled

    def sample(self, config: RunConfig, **options: Any) -> Sample:
        """The shuffled examples under a plain encoding, or one with these options of `prepare`."""
        if self._encoder is not None:
            return self.shuffled(config).encoded_as_stored(self._encoder, options.get("n_reserved"))
        options = {name: value for name, value in options.items() if value}
        if self.shuffled(config).mapping is None:
            options.pop("text_weight", None)  # It would change nothing, but be encoded again.
        options["scaling"] = self._scaling(config)
        if (asked := tuple(sorted(options.items()))) not in self._samples:
            self._samples[asked] = self.shuffled(config).encoded(**options)
        return self._samples[asked]

    def problem(self, config: RunConfig) -> Problem:
        """What a preset is told. Of the config, only what shapes the plain sample is used."""
        is_own = not isinstance(self.model.definition, str | None) or self.model.params is not None
        sample = self.sample(config)
        return Problem.of(sample.encoder, len(sample.train), sample.name, own_model=is_own)

    def fresh_layers(self, config: RunConfig) -> int:
        """See `Problem`. It is 0 for a stock model."""
        if isinstance(self.model.definition, str | None):
            return 0
        key = private_key(seed_key(config.seed), self.format)
        return fresh_layers(self._network(key, self.model, self.sample(config).encoder))

    def prepare(self, key: jax.Array, config: RunConfig, n_reserved: int | None = None) -> Prepared:
        """The sample, and the network with its starting weights."""
        model, name = self.model, None
        if isinstance(model.definition, str | None):
            name = presets.stock_model_in(config.preset, model.definition or config.model)
            model = dataclasses.replace(model, definition=name)
        options = encoding_options(config, name, self.format)
        sample = self.sample(config, n_reserved=n_reserved, **options)
        sample = self.shuffled(config).with_inputs(sample)
        own_key = private_key(key, self.format)
        network = self._network(own_key, model, sample.encoder)
        if network.brings_weights and config.scaling is None and self._scaling(config) != "none":
            # Only now is it known that a factory's model brings weights, with their own scale.
            return self.prepare(key, dataclasses.replace(config, scaling="none"), n_reserved)
        network, sample = _with_statistics(own_key, network, sample, config.recipe, n_reserved)
        if self.format.standardizes_targets and config.scaling != "none":
            network, sample = in_target_units(network, sample, self.loss, n_reserved)
        return Prepared(sample, network, model, self._scaling(config))

    def _network(self, key: jax.Array, model: Model, encoder: Encoder) -> Network:
        if isinstance(model.definition, str):
            return network_for(key, model, encoder)
        words = np.asarray(jax.random.key_data(key)).tobytes()
        asked = words, encoder.input_shape, encoder.input_dtype, encoder.packing, encoder.classes
        if asked not in self._networks:
            self._networks[asked] = network_for(key, model, encoder)
        return self._networks[asked]

    def _scaling(self, config: RunConfig) -> str:
        is_own = not isinstance(self.model.definition, str | None)
        mapping = (self._encoder or self.shuffled(config)).mapping
        source = self.dataset.x if mapping is None else mapping.recorded
        dtype = np.dtype(getattr(source, "dtype", float))
        indices = dtype.kind in "iu" and dtype != np.uint8
        # With a feature map, the declaration is no sign that the model brings weights.
        as_given = is_own and (indices or (self.model.never_saw_data and not self.feature_map))
        return config.scaling or ("none" if as_given else "auto")


def _check_same_cells(encoder: Encoder, dataset: Dataset) -> None:
    """Refuses options that would have given another encoder, and that no fingerprint shows."""
    for name in _SHAPE_AN_ENCODER if encoder.format.stores_read_options else ():
        was, now = encoder.read_options.get(name), dataset.read_options.get(name)
        if {*map(column_key, items_of(was))} != {*map(column_key, items_of(now))}:
            raise RpbError(f"the directory was begun with {name} = {was}, not {now}")


def encoding_options(config: RunConfig, stock_model: str | None, format: Format) -> dict[str, Any]:
    """The arguments of `data.prepare` that a run's settings and its model decide."""
    weight = _TEXT_WEIGHTS.get(stock_model or "", 1.0) if format.suits_wide_tables else 1.0
    return {"bins": config.bins, "label_statistics": config.label_statistics, "text_weight": weight}


def network_for(key: jax.Array | None, model: Model, encoder: Encoder) -> Network:
    """The network of a model, which may be a stock model's name, for these inputs and classes.

    Pass no key if stored weights will replace the starting ones: a stock model then draws none.
    """
    classes = None if encoder.classes is None else len(encoder.classes)
    is_blank, key = key is None, derive(seed_key(0) if key is None else key, Purpose.INITIALISE)
    if not isinstance(name := model.definition, str):
        shape, dtype = encoder.input_shape, encoder.input_dtype
        return build_network(key, model, shape, classes, dtype, packing=encoder.packing)
    if encoder.packing is not None:
        raise RpbError(
            f"x is several arrays, but the stock model {name} takes one: join them, or pass a "
            "model of your own"
        )
    if name not in STOCK_MODELS:
        raise RpbError(
            f"a model is one of {', '.join(STOCK_MODELS)} or package.module:factory, not {name!r}"
        )
    outputs = math.prod(encoder.label_shape)
    if model.frozen or model.params is not None:
        model = dataclasses.replace(model, definition=STOCK_MODELS[name](classes or outputs))
        return build_network(key, model, encoder.input_shape, classes, encoder.input_dtype)
    network = blank_stock_network(name, encoder.input_shape, classes, encoder.input_dtype, outputs)
    return network if is_blank else dataclasses.replace(network, mean=network.restarted(key))


def model_assumption(network: Network) -> str:
    """What a certificate takes on trust about the model."""
    sentence = f"Nothing in the code of the model ({network.name}) was fitted on these examples."
    if network.brings_weights:
        sentence = (
            f"The user declares that the weights which came with the model ({network.name}) were "
            "made without any of these examples, and so was its code."
        )
    return sentence + _about_statistics(network)


def _with_statistics(
    key: jax.Array, network: Network, sample: Sample, recipe: Recipe, n_unused: int | None
) -> tuple[Network, Sample]:
    """The network with any batch statistics fitted on first rows, which the sample then reserves.

    Args:
      key: The run's key.
      network: As it was built.
      sample: The shuffled examples.
      recipe: Gives π_0, whose networks are run.
      n_unused: How many first examples no bound will use, or None if that is still open.
    """
    if not (sample.format.fits_batch_statistics and statistics.are_unfitted(network)):
        return network, sample
    n = min(_EXAMPLES_FOR_STATISTICS, n_unused or max(1, len(sample.train) // 10))
    network = batch_statistics.frozen_on(
        derive(key, Purpose.INITIALISE, 2),
        network,
        recipe.first_prior(network),
        sample.train.take(np.arange(n))[0],
        _mark(sample),
    )
    return network, dataclasses.replace(sample, n_reserved=max(sample.n_reserved, n))


def in_target_units(
    network: Network, sample: Sample, loss: Loss, n_unused: int | None
) -> tuple[Network, Sample]:
    """A regression's fresh network, started from the first targets, which the sample reserves."""
    if not loss.regression or network.brings_weights:
        return network, sample
    n = reserved_count(n_unused, len(sample.train))
    started = regression.standardized(network, loss.pinned(network), sample.train.first(n).labels)
    if started is network:
        return network, sample
    return started, dataclasses.replace(sample, n_reserved=max(sample.n_reserved, n))


def check_statistics(plan: Plan, network: Network, sample: Sample) -> None:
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


def _about_statistics(network: Network) -> str:
    """A sentence for the certificate, with a space before it; empty without fitted statistics."""
    if (source := network.frozen.get(batch_statistics.FITTED_ON)) is None:
        return ""
    return (
        f" Its batch statistics were fitted on the first {source[0]:,} shuffled examples, on which "
        "no stage is evaluated, and then frozen."
    )


def _mark(sample: Sample) -> int:
    digest = hashlib.sha256(f"{sample.fingerprint} {sample.seed}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
