"""Brings data and a model together: the shuffled sample, and a network that fits its inputs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from rpb_jax import data
from rpb_jax.data import Dataset, Encoder, FeatureMap, Sample
from rpb_jax.data.features.mapping import InputMapping
from rpb_jax.engine import first_statistics, inputs, presets
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.problem import Problem
from rpb_jax.errors import RpbError
from rpb_jax.keys import Purpose, derive, private_key, seed_key
from rpb_jax.networks import Model, Network, build_network
from rpb_jax.networks.prior_std import fresh_layers
from rpb_jax.networks.stock import STOCK_MODELS
from rpb_jax.training import Loss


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


@dataclasses.dataclass(frozen=True)
class Ingredients:
    """What a run, or the first batch of a stream, is made from."""

    dataset: Dataset
    model: Model
    loss: Loss
    format_version: int
    feature_map: FeatureMap | None = None
    # Holding the last sample keeps its features, which are then computed once for the whole run.
    _last: list[Sample] = dataclasses.field(default_factory=list, init=False)
    # The user's model is built once, though the preset, the pilot and the run all ask for it.
    _built: dict[tuple, Network] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def _mapping(self) -> InputMapping | None:
        return InputMapping.choose(self.dataset, self.feature_map, self.format_version)

    @classmethod
    def taken_from(
        cls, settings: dict[str, Any], data: Any, model: Any, loss: Any, format_version: int
    ) -> "Ingredients":
        """The ingredients that `train`'s arguments name. It removes the `settings` that it uses."""
        model = inputs.as_model(model, **inputs.taken(settings, inputs.MODEL_OPTIONS))
        feature_map = inputs.declared_feature_map(settings, model)
        options = inputs.taken(settings, inputs.READ_OPTIONS)
        data = settings.pop("dataset", data)
        dataset = inputs.as_dataset(data, options, model=model, format_version=format_version)
        return cls(dataset, model, inputs.as_loss(loss), format_version, feature_map)

    def sample(self, config: RunConfig, n_reserved: int | None = None) -> Sample:
        """The shuffled examples, with an encoding fitted on the first `n_reserved` of them."""
        sample = data.prepare(
            self.dataset,
            seed=config.seed,
            classes=config.classes,
            scaling=self._scaling(config),
            regression=self.loss.regression,
            n_reserved=n_reserved,
            bins=config.bins,
            format_version=self.format_version,
            feature_map=self._mapping,
        )
        self._last[:] = [sample]
        return sample

    def problem(self, config: RunConfig) -> Problem:
        """What a preset is told. Of the config, only what shapes the plain sample is used."""
        is_own = not isinstance(self.model.definition, str | None) or self.model.params is not None
        sample = self.sample(dataclasses.replace(config, bins=0))
        return Problem.of(sample.encoder, len(sample.train), sample.name, own_model=is_own)

    def fresh_layers(self, config: RunConfig) -> int:
        """See `Problem`. It is 0 for a stock model."""
        if isinstance(self.model.definition, str | None):
            return 0
        key = private_key(seed_key(config.seed), self.format_version)
        return fresh_layers(self._network(key, self.model, self.sample(config).encoder))

    def prepare(self, key: jax.Array, config: RunConfig, n_reserved: int | None = None) -> Prepared:
        """The sample, and the network with its starting weights."""
        sample, model = self.sample(config, n_reserved), self.model
        if isinstance(model.definition, str | None):
            name = presets.stock_model_in(config.preset, model.definition or config.model)
            model = dataclasses.replace(model, definition=name)
        own_key = private_key(key, self.format_version)
        network = self._network(own_key, model, sample.encoder)
        if network.brings_weights and config.scaling is None and self._scaling(config) != "none":
            # Only now is it known that a factory's model brings weights, with their own scale.
            return self.prepare(key, dataclasses.replace(config, scaling="none"), n_reserved)
        network, sample = first_statistics.fit(own_key, network, sample, config.recipe, n_reserved)
        return Prepared(sample, network, model, self._scaling(config))

    def _network(self, key: jax.Array, model: Model, encoder: Encoder) -> Network:
        if isinstance(model.definition, str):
            return network_for(key, model, encoder)
        words = np.asarray(jax.random.key_data(key)).tobytes()
        asked = words, encoder.input_shape, encoder.input_dtype, encoder.packing, encoder.classes
        if asked not in self._built:
            self._built[asked] = network_for(key, model, encoder)
        return self._built[asked]

    def _scaling(self, config: RunConfig) -> str:
        is_own = not isinstance(self.model.definition, str | None)
        source = self.dataset.x if self._mapping is None else self._mapping.recorded
        dtype = np.dtype(getattr(source, "dtype", float))
        indices = dtype.kind in "iu" and dtype != np.uint8
        # With a feature map, the declaration is no sign that the model brings weights.
        as_given = is_own and (indices or (self.model.never_saw_data and not self.feature_map))
        return config.scaling or ("none" if as_given else "auto")


def network_for(key: jax.Array, model: Model, encoder: Encoder) -> Network:
    """The network of a model, which may be a stock model's name, for these inputs and classes."""
    classes = None if encoder.classes is None else len(encoder.classes)
    key = derive(key, Purpose.INITIALISE)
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
    if model.frozen or model.params is not None:
        model = dataclasses.replace(model, definition=STOCK_MODELS[name](classes or 1))
        return build_network(key, model, encoder.input_shape, classes, encoder.input_dtype)
    network = _stock_network(name, encoder.input_shape, classes, encoder.input_dtype)
    return dataclasses.replace(network, mean=network.restarted(key))


def model_assumption(network: Network) -> str:
    """What a certificate takes on trust about the model."""
    sentence = f"Nothing in the code of the model ({network.name}) was fitted on these examples."
    if network.brings_weights:
        sentence = (
            f"The user declares that the weights which came with the model ({network.name}) were "
            "made without any of these examples, and so was its code."
        )
    return sentence + first_statistics.assumption(network)


@functools.lru_cache(maxsize=8)
def _stock_network(
    name: str, shape: tuple[int, ...], classes: int | None, dtype: np.dtype
) -> Network:
    """Shared between runs, so that they share their compiled programs."""
    return build_network(seed_key(0), STOCK_MODELS[name](classes or 1), shape, classes, dtype)
