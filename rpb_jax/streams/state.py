"""A stream between two updates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rpb_jax.certificates.stream import StreamBudget, StreamCertificate
from rpb_jax.data import Encoder
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model, Network
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.runs.run import predict_with
from rpb_jax.streams.repeats import Seen
from rpb_jax.training.losses import ZERO_ONE, Loss

BUDGET_FIELDS = tuple(field.name for field in dataclasses.fields(StreamBudget))


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stream:
    """All that the next update needs. It holds no example.

    Attributes:
      certificate: The certificate as of the last batch.
      posteriors: π_t by t, for the stages that are still scored, their references and the best.
      network: The Bayesian network; None before the first batch, which gives its input shape.
      encoder: The preprocessing, fitted on a slice of the first batch; None before it.
    """

    certificate: StreamCertificate
    posteriors: Mapping[int, Gaussian]
    network: Network | None = None
    encoder: Encoder | None = None
    model: Model
    loss: Loss
    classes: Sequence[Any] | None
    scaling: str | None
    preset: str
    settings: Mapping[str, Any]
    seen: Seen

    def predict(
        self, key: jax.Array, x: Any, *, stage: int | None = None, outputs: bool = False
    ) -> np.ndarray:
        """As `Run.predict`, by default from the stage with the lowest bound."""
        t = self.certificate.best_stage if stage is None else stage
        if t < 1 or t not in self.posteriors or self.network is None or self.encoder is None:
            raise RpbError(f"the stream holds no stage {t} to predict with")
        return predict_with(
            key, self.network, self.posteriors[t], self.encoder, x, self.certificate.loss, outputs
        )

    def __repr__(self) -> str:
        return f"<Stream: {self.certificate}>"


def start(
    model: Any = None,
    *,
    horizon: int | None = None,
    preset: str = "fast",
    loss: Loss = ZERO_ONE,
    classes: Sequence[Any] | None = None,
    scaling: str | None = None,
    **settings: Any,
) -> Stream:
    """Declares a stream, before any of its data are seen.

    Args:
      model: As for `train`.
      horizon: The most stages that the stream will have, or None for no limit.
      preset: Gives the default model and recipe.
      loss: The loss to certify.
      classes: The possible labels; by default those of the first batch. Any other is an error.
      scaling: As for `train`.
      **settings: `delta`, `delta_mc`, `draws` and `gamma`, which can never change, and fields of
        `Recipe`, which each update may override.
    """
    fixed = {name: settings.pop(name) for name in BUDGET_FIELDS if name in settings}
    certificate = StreamCertificate.empty(StreamBudget(horizon=horizon, **fixed))
    return Stream(
        certificate=dataclasses.replace(certificate, loss=loss.name),
        posteriors={},
        model=model if isinstance(model, Model) else Model(model),
        loss=loss,
        classes=classes,
        scaling=scaling,
        preset=preset,
        settings=settings,
        seen=Seen(),
    )
