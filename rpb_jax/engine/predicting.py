"""Predictions of a certified classifier on raw inputs, for runs and streams alike."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.backend.scoring import Scorer, as_they_are
from rpb_jax.base.arguments import checked
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.certificates import aims
from rpb_jax.certificates.decisions import Decision, probabilities
from rpb_jax.data import Examples, Reading
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.networks import Network, folding
from rpb_jax.networks.model import Model
from rpb_jax.randomness.keys import Purpose, derive, private_key
from rpb_jax.training.loop import NAN_ADVICE
from rpb_jax.training.losses import (
    ZERO_ONE,
    Loss,
    check_probes,
    has_own_decision,
    reads_best_class_only,
)

# Up to this many rows go to a fixed network one by one, which spares the set-up of a chunk.
_FEW_ROWS = 8
# 16 MB of outputs, on which the cost of a call is negligible.
_OUTPUTS_IN_A_BLOCK = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Predictor(abc.ABC):
    """What a `Run` and a `Stream` have in common, and the methods with which they predict.

    Attributes:
      certificate: What is guaranteed.
      network: The model as a pure function.
      encoder: The preprocessing.
      model: The model as it was handed in.
      loss: The certified loss if that is at hand, and otherwise the default.
      loss_probes: The certified loss's values on made-up outputs, by which it is recognised.
      by_seed_alone: See `data.Sample`.
      reading: What was understood of the data that the encoder was fitted on, if that was kept.
    """

    certificate: Any
    network: Any
    encoder: Any
    model: Model
    loss: Loss = ZERO_ONE
    loss_probes: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    by_seed_alone: bool = False
    reading: Reading | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.certificate}>"

    def _repr_html_(self) -> str:
        return self.certificate._repr_html_()

    def predict(
        self, key: Any = None, x: Any = None, *, stage: int | None = None, outputs: bool = False
    ) -> np.ndarray:
        """Your own labels for raw inputs, from the certified classifier.

        One fixed network needs no key: call `predict(x)`. A randomized classifier draws fresh
        weights for every row: call `predict(key, x)` with a fresh key each time. The network of
        its mean weights is not what was certified.

        Args:
          key: A JAX key, for a randomized classifier.
          x: Inputs of the kind that it was trained on, one example a row.
          stage: The stage that predicts; by default the certified one.
          outputs: Gives the outputs instead of labels, for a loss with a decision of its own.
        """
        key, x = (None, key) if x is None else (key, x)
        blocks = self._output_blocks(key, x, stage)
        return np.concatenate([self._predictions(block, outputs) for block in blocks])

    def _predictions(self, values: np.ndarray, outputs: bool) -> np.ndarray:
        if outputs or self.encoder.classes is None:
            return values[:, 0] if values.shape[1] == 1 else values
        if self._has_own_decision:
            raise RpbError(
                f"the loss {self.certificate.loss!r} decides otherwise than for the largest "
                "output, so no label can be given for it: ask for the outputs (--outputs), and "
                "apply its rule to them"
            )
        return self.encoder.decode_labels(values.argmax(1))

    def predict_proba(self, x: Any, *, stage: int | None = None) -> np.ndarray:
        """One fixed network's probabilities, shaped (row, class), in `encoder.classes`' order.

        The certificate is about each row's most probable class, not about their calibration.
        """
        self._fixed(stage, "probabilities")
        if self.encoder.classes is None:
            raise RpbError("a regression has no classes, and so no probabilities")
        return probabilities(self._outputs(None, x, stage))

    def answered(self, x: Any) -> np.ndarray:
        """Whether it answers each row or abstains, in shape (n,), for a run with `answered_error`.

        `predict` has a label for every row, and that claim is about those marked True here.
        """
        return self._decide(self._decision("answered_error").answered, x)

    def predict_set(self, x: Any) -> np.ndarray:
        """Whether each class is in each row's set, for a run with `coverage`.

        The shape is (n, classes), in `encoder.classes`' order. A set may be empty.
        """
        if self.encoder.classes is None:
            raise RpbError("a regression has no sets of classes: call predict_interval")
        return self._decide(self._decision("coverage").sets, x)

    def predict_interval(self, x: Any) -> np.ndarray:
        """Each row's interval, in shape (n, 2), for a regression with `coverage`."""
        if self.encoder.classes is not None:
            raise RpbError("a classifier has no intervals: call predict_set")
        return self._decision("coverage").intervals(self._outputs(None, x, None))

    def parameters(self, stage: int | None = None, *, with_offsets: bool | None = None) -> PyTree:
        """One fixed network as a plain PyTree, for `model.apply(parameters, inputs)`.

        The inputs are `encoder.encode_inputs(x)`.

        Args:
          stage: By default the certified one.
          with_offsets: A target or class weights add `network.frozen["offsets"]` to the model's
            logits. They go into the bias of its last layer, so that `apply` alone is the
            certified classifier. False leaves them for you to add.
        """
        params = self._fixed(stage, "one set of parameters").params
        offsets = self.network.frozen.get("offsets")
        is_wanted = checked("with_offsets", with_offsets, bool | None) is not False
        if is_wanted and offsets is not None and np.ptp(offsets) > 0:
            return folding.with_offsets_in_bias(self.network, params)
        return self.network.variables(params)

    @functools.cached_property
    def _has_own_decision(self) -> bool:
        """Whether the certified loss is about other answers than the largest outputs."""
        if self.encoder.classes is None or reads_best_class_only(self.certificate.loss):
            return False
        probed = self.loss_probes.get("losses")
        return probed is None or has_own_decision(probed, len(self.encoder.classes))

    @abc.abstractmethod
    def _classifier(self, stage: int | None) -> Classifier:
        """The classifier of this stage, or of the certified one."""

    def _certified_loss(self, given: Loss | str) -> Loss:
        """The given loss, if it is the certified one. The default gives way to one at hand."""
        loss = inputs.certified_loss(
            self.loss if given is ZERO_ONE else given, self.certificate.loss
        )
        check_probes(loss, self.network, self.loss_probes)
        return loss.for_labels(self.encoder.label_shape)

    def _decision(self, needed: str | None = None) -> Decision:
        return aims.decision_of(self.certificate.rules, self.certificate.classes, needed)

    def _decide(self, rule: Callable[[np.ndarray], np.ndarray], x: Any) -> np.ndarray:
        """Applies one method of a `Decision` to the certified network's scores on raw inputs."""
        blocks = self._output_blocks(None, x, None)
        return np.concatenate([rule(self._scores(block)) for block in blocks])

    def _scores(self, outputs: np.ndarray) -> np.ndarray:
        """What the certificate's thresholds apply to."""
        return outputs if self.encoder.classes is None else probabilities(outputs)

    @functools.cached_property
    def _on_device(self) -> dict[int | None, PyTree]:
        """Parameters by stage, and the network under -1, kept there between calls."""
        return {-1: jax.device_put(self.network)}

    def _fixed(self, stage: int | None, wanted: str) -> FixedNetwork:
        if not isinstance(classifier := self._classifier(stage), FixedNetwork):
            raise RpbError(
                f"a randomized classifier has no {wanted}: train with --classifier=single"
            )
        return classifier

    def _outputs(self, key: Any, x: Any, stage: int | None) -> np.ndarray:
        """All the model's outputs for raw inputs, or for `Examples` of its encoder."""
        return np.concatenate(list(self._output_blocks(key, x, stage)))

    def _output_blocks(self, key: Any, x: Any, stage: int | None) -> Iterator[np.ndarray]:
        """The same outputs in blocks of rows, so that memory does not grow as rows times classes.

        A row's draw depends on its position in the whole, and not on its block.
        """
        stage = None if stage is None else checked("stage", stage, int)
        classifier = self._classifier(stage)
        if key is None and not isinstance(classifier, FixedNetwork):
            raise RpbError(
                "a randomized classifier needs a key: call predict(jax.random.key(seed), x), or "
                "train with --classifier=single"
            )
        with without_users_mesh():
            examples = x if isinstance(x, Examples) else self.encoder.examples_to_predict(x)
            outputs_at = self._output_function(key, classifier, stage, examples)
        n = len(examples)
        width = len(self.encoder.classes or ()) or math.prod(self.encoder.label_shape)
        size = max(1, _OUTPUTS_IN_A_BLOCK >> (width - 1).bit_length())
        lost = []
        for start in range(0, max(n, 1), size):
            with without_users_mesh():
                block = outputs_at(range(start, min(start + size, n)))
            lost.append(start + np.flatnonzero(np.isnan(block).any(1)))
            yield block
        _warn_of_lost_rows(np.concatenate(lost))

    def _output_function(
        self, key: Any, classifier: Classifier, stage: int | None, examples: Examples
    ) -> Callable[[range], np.ndarray]:
        """Returns the function that gives the outputs at a range of the examples' positions."""
        if isinstance(classifier, FixedNetwork) and len(examples) <= _FEW_ROWS:
            return lambda positions: self._row_by_row(classifier, stage, examples, positions)
        self.network.check_unchanged()
        devices = Devices.all()
        scorer = Scorer(self.network, devices)
        rows = DeviceExamples(examples, devices, resident=False)
        if isinstance(classifier, FixedNetwork):
            return functools.partial(
                scorer.fixed_scores, classifier.params, rows, score=as_they_are
            )
        key = derive(key if self.by_seed_alone else private_key(key), Purpose.PREDICT)
        return functools.partial(scorer.scores, key, classifier, rows, score=as_they_are)

    def _row_by_row(
        self, fixed: FixedNetwork, stage: int | None, examples: Examples, positions: range
    ) -> np.ndarray:
        if stage not in self._on_device:
            self.network.check_unchanged()
            self._on_device[stage] = jax.device_put(fixed.params)
        network, params = self._on_device[-1], self._on_device[stage]
        rows = examples.take(np.array(positions))[0]
        return np.stack([np.asarray(_apply(network, params, row)) for row in rows])


def _warn_of_lost_rows(lost: np.ndarray) -> None:
    if lost.size:
        warn(
            f"The model's outputs are NaN on {lost.size} rows, from row {lost[0]} on (counted "
            f"from 0). Their labels mean nothing, and count as its errors. {NAN_ADVICE}"
        )


@jax.jit
def _apply(network: Network, params: PyTree, example: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return network.apply_parts(params, network.frozen, example)
