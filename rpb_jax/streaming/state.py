"""A stream between two updates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import StreamBudget, StreamCertificate
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.engine import inputs, presets
from rpb_jax.engine.config import AIM_SETTINGS, RECIPE_SETTINGS, normalized
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.posteriors import Posterior
from rpb_jax.streaming.repeats import RowHashes
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe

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
      network: None before the first batch, which gives its input shape.
      encoder: The preprocessing, fitted on a slice of the first batch; None before it.
      feature_map: The one that the first batch's encoder is to have.
      settings: Its own defaults for the recipe.
      seen: What tells a batch that was sent before.
      copy_rule: Finds the rows of the first batch that count; None before it.
    """

    certificate: StreamCertificate
    posteriors: Mapping[int, Posterior] = dataclasses.field(default_factory=dict)
    networks: Mapping[int, FixedNetwork] = dataclasses.field(default_factory=dict)
    network: Any = None
    encoder: Any = None
    learner: Any = None
    feature_map: FeatureMap | None = None
    classes: Sequence[Any] | None
    scaling: str | None
    preset: str
    settings: Mapping[str, Any]
    seen: RowHashes = RowHashes()  # noqa: RUF009 (never changed, so safe to share)
    copy_rule: CopyRule | None = None

    def _classifier(self, stage: int | None) -> Classifier:
        t = self.certificate.best_stage if stage is None else stage
        held = self.networks if self.certificate.classifier == "single" else self.posteriors
        if t < 1 or t not in held:
            raise RpbError(f"the stream holds no stage {t} to predict with")
        return held[t]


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
    model = inputs.as_model(model, **inputs.pop_given(settings, inputs.MODEL_OPTIONS))
    feature_map = inputs.declared_feature_map(settings, model)
    fixed = presets.stream_budget_for(preset) | inputs.pop_given(settings, BUDGET_FIELDS)
    certificate = StreamCertificate.empty(StreamBudget(horizon=horizon, **fixed))
    return Stream(
        certificate=dataclasses.replace(certificate, loss=loss.name),
        model=model,
        loss=loss,
        learner=learner,
        feature_map=feature_map,
        classes=classes,
        scaling=scaling,
        preset=preset,
        settings=recipe_settings(settings),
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
