"""A stream between two updates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rpb_jax.certificates import StreamBudget, StreamCertificate
from rpb_jax.data import Encoder, FeatureMap
from rpb_jax.engine import inputs, presets
from rpb_jax.engine.config import AIM_SETTINGS, RECIPE_SETTINGS, normalized
from rpb_jax.engine.predicting import Predictor, loss_probes
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.errors import RpbError
from rpb_jax.formats import PRESENT
from rpb_jax.networks import Model, Network
from rpb_jax.posteriors import Posterior
from rpb_jax.streams.repeats import Seen
from rpb_jax.training import Recipe
from rpb_jax.training.losses import ZERO_ONE, Loss

BUDGET_FIELDS = tuple(
    field.name for field in dataclasses.fields(StreamBudget) if field.name != "keeps_values"
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stream(Predictor):
    """All that the next update needs. It holds no example, and predicts as a `Run` does.

    Attributes:
      certificate: The certificate as of the last batch.
      posteriors: π_t by t, for the stages that are still scored, their references and the best.
      networks: The networks drawn from them, if the stream certifies single networks.
      network: The Bayesian network; None before the first batch, which gives its input shape.
      encoder: The preprocessing, fitted on a slice of the first batch; None before it.
      feature_map: The one that the first batch's encoder is to have.
      stored_probes: What its directory holds of the loss, which may not be at hand.
      format_version: The format whose keys and presets the stream was started with.
    """

    certificate: StreamCertificate
    posteriors: Mapping[int, Posterior]
    networks: Mapping[int, FixedNetwork] = dataclasses.field(default_factory=dict)
    network: Network | None = None
    encoder: Encoder | None = None
    model: Model
    loss: Loss
    learner: Any = None
    feature_map: FeatureMap | None = None
    classes: Sequence[Any] | None
    scaling: str | None
    preset: str
    settings: Mapping[str, Any]
    seen: Seen
    stored_probes: Mapping[str, np.ndarray] | None = None
    format_version: int = PRESENT.version

    def __repr__(self) -> str:
        return f"<Stream: {self.certificate}>"

    def _repr_html_(self) -> str:
        return self.certificate._repr_html_()

    def _classifier(self, stage: int | None) -> Classifier:
        t = self.certificate.best_stage if stage is None else stage
        held = self.networks if self.certificate.classifier == "single" else self.posteriors
        if t < 1 or t not in held:
            raise RpbError(f"the stream holds no stage {t} to predict with")
        return held[t]

    def _loss_probes(self) -> Mapping[str, np.ndarray]:
        assert self.network is not None
        return self.stored_probes or loss_probes(self.loss, self.network)

    def _loss(self, given: Loss) -> Loss:
        assert self.encoder is not None
        loss = inputs.certified_loss(given, self.certificate.loss, self.loss)
        return loss.for_labels(self.encoder.label_shape)


def start(
    model: Any = None,
    *,
    horizon: int | None = None,
    preset: str = "fast",
    loss: Loss = ZERO_ONE,
    classes: Sequence[Any] | None = None,
    scaling: str | None = None,
    learner: Any = None,
    **settings: Any,
) -> Stream:
    """Declares a stream, before any of its data are seen.

    Args:
      model: As for `train`.
      horizon: The most stages that the stream will have, or None for no limit.
      preset: Gives the default model, inequality and recipe.
      loss: The loss to certify.
      classes: The possible labels; by default those of the first batch. Any other is an error.
      scaling: As for `train`.
      learner: As for `train`.
      **settings: `confidence` (or `delta` and `delta_mc`), `classifier`, `inequality`, `draws`,
        `gamma`, `frozen`, `backbone`, `feature_map` and `never_saw_data`, which can never change;
        and fields of `Recipe`, which each update may override.
    """
    settings, loss = normalized(settings), inputs.as_loss(loss)
    model = inputs.as_model(model, **inputs.taken(settings, inputs.MODEL_OPTIONS))
    feature_map = inputs.declared_feature_map(settings, model)
    fixed = presets.stream_budget_for(preset) | inputs.taken(settings, BUDGET_FIELDS)
    certificate = StreamCertificate.empty(StreamBudget(horizon=horizon, **fixed))
    return Stream(
        certificate=dataclasses.replace(certificate, loss=loss.name),
        posteriors={},
        model=model,
        loss=loss,
        learner=learner,
        feature_map=feature_map,
        classes=classes,
        scaling=scaling,
        preset=preset,
        settings=recipe_settings(settings),
        seen=Seen(),
    )


def recipe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `Recipe`, with a whole `recipe` written out. Any other setting is refused."""
    settings = normalized(settings)
    if isinstance(settings.get("recipe"), Recipe):
        recipe = settings.pop("recipe")
        whole = {name: getattr(recipe, name) for name in RECIPE_SETTINGS if name != "per_stage"}
        settings = normalized(whole) | settings
    for name in settings.keys() & set(AIM_SETTINGS):
        raise RpbError(
            f"--{name} needs a fixed model and a fixed number of examples, and a stream has "
            "neither: use `rpb train --method=holdout`, or `rpb certify` on fresh rows"
        )
    for name in settings.keys() - (set(RECIPE_SETTINGS) - {"per_stage"}):
        is_fixed = name in (*BUDGET_FIELDS, *inputs.FEATURE_OPTIONS)
        raise RpbError(
            f"{name} is {'fixed when a stream starts' if is_fixed else 'no setting of a stream'}"
        )
    return settings
