"""A finished run: its certificate, and the classifier that the certificate is about."""

import dataclasses
import os
import pathlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpb_jax.backend.devices import Devices, Feed
from rpb_jax.backend.keys import Purpose, derive
from rpb_jax.backend.scoring import Scorer
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder
from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.networks.network import Network
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.runs import directory, fitting, integrity, storage, stored_model
from rpb_jax.runs.fitting import Posteriors
from rpb_jax.training.losses import reads_best_class_only


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """What `train` and `load_run` return."""

    certificate: Certificate
    plan: Plan
    network: Network
    posteriors: Posteriors
    encoder: Encoder

    def predict(
        self, key: jax.Array, x: Any, *, stage: int | None = None, outputs: bool = False
    ) -> np.ndarray:
        """Your own labels for raw inputs, from the certified randomized classifier.

        Every row gets its own draw of the weights. Pass a fresh key to every call: a reused key
        reuses the draws. The network of the mean weights is not what was certified.

        Args:
          key: A JAX key.
          x: Inputs of the kind that the run was trained on.
          stage: The stage whose posterior predicts; by default the last.
          outputs: Gives the sampled outputs instead of labels, for a loss with its own decision.
        """
        last = len(self.plan.stages)
        if stage is not None and not 1 <= stage <= last:
            raise RpbError(f"stage must be from 1 to {last}, not {stage}")
        posterior = self.posteriors.stages[stage or last]
        return predict_with(
            key, self.network, posterior, self.encoder, x, self.certificate.loss, outputs
        )

    def __repr__(self) -> str:
        return f"<Run: {self.certificate}>"


def predict_with(
    key: jax.Array,
    network: Network,
    posterior: Gaussian,
    encoder: Encoder,
    x: Any,
    loss: str,
    outputs: bool,
) -> np.ndarray:
    """The labels that a fresh classifier for each row gives; for a regression, its outputs."""
    outputs = outputs or encoder.classes is None
    if not (outputs or reads_best_class_only(loss)):
        warnings.warn(
            "These labels are each row's largest output. The certificate is about the loss "
            f"{loss!r}, and covers them only if that loss decides in the same way; otherwise ask "
            "for the outputs (--outputs) and apply its rule.",
            RpbWarning,
            stacklevel=3,
        )
    examples, devices = encoder.examples(x), Devices.all()
    predictions = Scorer(network, devices).scores(
        derive(key, Purpose.PREDICT),
        posterior,
        Feed(examples, devices, resident=False),
        range(len(examples)),
        _outputs if outputs else _best_class,
    )
    return predictions if outputs else encoder.decode_labels(predictions)


def load_run(workdir: str | os.PathLike[str], model: Any = None) -> Run:
    """Opens a finished run, after the checks of `verify` that need no data.

    Args:
      workdir: The run directory.
      model: The model that it was trained with, unless that is a stock model.
    """
    path = pathlib.Path(workdir)
    manifest, certificate = integrity.check_files(path)
    encoder = Encoder.from_json(storage.read_record(path / directory.PREPROCESSING, dict))
    first = directory.weights_file(fitting.stage_name(0))
    network = stored_model.rebuild(
        path, manifest.model, manifest.stock_model, model, encoder, first
    )

    def read(name: str) -> Gaussian:
        return directory.read_weights(path / directory.weights_file(name), network.mean)

    plan = manifest.plan
    posteriors = Posteriors(
        stages=tuple(read(fitting.stage_name(t)) for t in range(len(plan.stages) + 1)),
        reference=read(fitting.REFERENCE) if plan.reference_train else None,
        provenance=fitting.provenance(plan, manifest.fingerprints["train"], manifest.seed),
    )
    return Run(certificate, plan, network, posteriors, encoder)


def _best_class(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.argmax(outputs)


def _outputs(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return outputs[0] if len(outputs) == 1 else outputs
