"""A stream between two updates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import StreamBudget, StreamCertificate
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.engine import inputs, presets
from rpb_jax.engine.config import AIM_SETTINGS, RECIPE_SETTINGS, normalize_settings
from rpb_jax.engine.keywords import (
    BoundKeywords,
    FeatureMapLike,
    LearnerLike,
    ModelKeywords,
    ModelLike,
    RecipeKeywords,
)
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.posteriors import Posterior
from rpb_jax.streaming.repeats import RowHashes
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.recipe import Recipe

# The settings that make up a stream's budget. Its first batch decides `keeps_values`.
BUDGET_FIELDS = tuple(
    field.name for field in dataclasses.fields(StreamBudget) if field.name != "keeps_values"
)
# An update trains one stage, so it has no use for settings by stage.
_SETTINGS_OF_AN_UPDATE = tuple(name for name in RECIPE_SETTINGS if name != "per_stage")


class StartKeywords(RecipeKeywords, BoundKeywords, ModelKeywords, total=False):
    """The `**settings` of `start`."""

    feature_map: FeatureMapLike | None


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stream(Predictor):
    """All that the next update needs. It holds no example, and predicts as a `Run` does.

    Attributes:
      certificate: The certificate as of the last batch.
      posteriors: π_t by t, for the stages that are still scored, their references and the best.
      networks: The networks drawn from them, if the stream certifies single networks.
      network: None before the first batch, which gives its input shape.
      encoder: The preprocessing, fitted on a slice of the first batch; None before it.
      learner: The user's own learner, or what makes it; None for the built-in one.
      feature_map: The one that the first batch's encoder is to have.
      classes: The labels that were declared; None for those of the first batch.
      scaling: How the inputs are scaled, as for `train`.
      preset: The name of the preset that gives the default model and recipe.
      settings: Its own defaults for the recipe.
      seen: Hashes of its batches, by which rows that are sent again are recognised.
      copy_rule: The rule by which copies were left out of the first batch; None before it.
    """

    certificate: StreamCertificate
    posteriors: Mapping[int, Posterior] = dataclasses.field(default_factory=dict)
    networks: Mapping[int, FixedNetwork] = dataclasses.field(default_factory=dict)
    network: Any = None
    encoder: Any = None
    learner: LearnerLike | None = None
    feature_map: FeatureMap | None = None
    classes: Sequence[Any] | None
    scaling: str | None
    preset: str
    settings: Mapping[str, Any]
    seen: RowHashes = RowHashes()  # noqa: RUF009 (never changed, so safe to share)
    copy_rule: CopyRule | None = None

    def _get_classifier(self, stage: int | None) -> Classifier:
        """Returns the classifier of a stage, by default the best, if the stream still holds it."""
        t = self.certificate.best_stage if stage is None else stage
        held = self.networks if self.certificate.classifier == "single" else self.posteriors
        if t < 1 or t not in held:
            raise RpbError(f"the stream holds no stage {t} to predict with")
        return held[t]


def start(
    model: ModelLike | None = None,
    *,
    horizon: int | None = None,
    preset: str = "fast",
    loss: Loss | str = ZERO_ONE,
    classes: Sequence[Any] | None = None,
    scaling: str | None = None,
    learner: LearnerLike | None = None,
    **settings: Unpack[StartKeywords],
) -> Stream:
    """Declares a stream, before any of its data are seen. Add batches with `update`.

    A stream certifies the error, or another loss, alone: it has no groups, subgroups or aims.

    Args:
      model: As for `train`.
      horizon: The most stages that the stream will have, each with an equal share of δ and δ′.
        With None there is no limit, and stage t gets 1/(t(t+1)).
      preset: Gives the default model, inequality and recipe.
      loss: The loss to certify.
      classes: The possible labels; by default those of the first batch. An example with any other
        label counts as an error.
      scaling: As for `train`.
      learner: As for `train`.
      **settings: `confidence` (or `delta` and `delta_mc`), `classifier`, `inequality`, `draws`,
        `gamma`, `frozen`, `backbone`, `feature_map` and `never_saw_data`, which can never change;
        and fields of `Recipe`, which each update may override.
    """
    remaining = normalize_settings(settings)
    certified_loss = inputs.as_loss(loss)
    full_model = inputs.as_model(model, **inputs.pop_given(remaining, inputs.MODEL_OPTIONS))
    feature_map = inputs.pop_declared_feature_map(remaining, full_model)
    budget_fields = presets.get_stream_budget_defaults(preset) | inputs.pop_given(
        remaining, BUDGET_FIELDS
    )
    certificate = StreamCertificate.empty(StreamBudget(horizon=horizon, **budget_fields))
    return Stream(
        certificate=dataclasses.replace(certificate, loss=certified_loss.name),
        model=full_model,
        loss=certified_loss,
        learner=learner,
        feature_map=feature_map,
        classes=classes,
        scaling=scaling,
        preset=preset,
        settings=read_update_settings(remaining),
    )


def read_update_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings as fields of `Recipe`, and refuses any that an update cannot change.

    A whole `recipe` among them is written out, and a field that is given beside it wins.
    """
    settings = normalize_settings(settings)
    if isinstance(settings.get("recipe"), Recipe):
        recipe = settings.pop("recipe")
        written_out = {name: getattr(recipe, name) for name in _SETTINGS_OF_AN_UPDATE}
        settings = normalize_settings(written_out) | settings

    aims = [name for name in settings if name in AIM_SETTINGS]
    if aims:
        raise RpbError(
            f"--{aims[0]} needs a fixed model and a fixed number of examples, and a stream has "
            "neither: use `rpb train --method=holdout`, or `rpb certify` on fresh rows"
        )
    others = [name for name in settings if name not in _SETTINGS_OF_AN_UPDATE]
    if not others:
        return settings
    if others[0] in (*BUDGET_FIELDS, *inputs.FEATURE_OPTIONS):
        raise RpbError(f"{others[0]} is fixed when a stream starts")
    raise RpbError(f"{others[0]} is no setting of a stream")
