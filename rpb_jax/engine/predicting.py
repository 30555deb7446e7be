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
from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.backend.scoring import Scorer, keep_outputs
from rpb_jax.base.arguments import convert_argument
from rpb_jax.base.errors import RpbError
from rpb_jax.base.trees import PyTree
from rpb_jax.certificates import aims
from rpb_jax.certificates.decisions import Decision, compute_class_probabilities
from rpb_jax.data import Examples, Reading
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.networks import Network, folding
from rpb_jax.networks.model import Model
from rpb_jax.randomness.keys import Purpose, derive_key, derive_private_key
from rpb_jax.training.divergence import NAN_ADVICE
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
      by_seed_alone: Whether the shuffle and the random keys come from the seed alone, as in format
        1. Later formats mix in a hash of the data.
      reading: The account of how the encoder's data were read (rows, columns and form), if it was
        kept.
    """

    # `Run` and `Stream` each give these three their own types.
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
        """Returns the certified classifier's label for each row, spelt as in the training data.

        One fixed network needs no key: call `predict(x)`. A randomized classifier draws fresh
        weights for every row: call `predict(key, x)` with a fresh key each time. The network of
        its mean weights is not what was certified.

        Args:
          key: A JAX key, for a randomized classifier.
          x: Inputs of the kind that it was trained on, one example a row.
          stage: The stage that predicts; by default the certified one.
          outputs: Gives the model's outputs instead of labels. That is required if the certified
            loss picks its answer otherwise than by the largest output, such as by a threshold.

        Returns:
          A label for each row. For a regression, or with `outputs`, the model's outputs: in shape
          (n,) if it has one, and otherwise (n, outputs).
        """
        if x is None:  # It was called as `predict(x)`.
            x = key
            key = None
        blocks = self._compute_output_blocks(key, x, stage)
        return np.concatenate([self._to_predictions(block, outputs) for block in blocks])

    def _to_predictions(self, values: np.ndarray, outputs: bool) -> np.ndarray:
        """Turns the model's outputs into labels, unless it is a regression or `outputs` is set."""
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
        self._get_fixed_network(stage, "probabilities")
        if self.encoder.classes is None:
            raise RpbError("a regression has no classes, and so no probabilities")
        return compute_class_probabilities(self._compute_outputs(key=None, x=x, stage=stage))

    def answered(self, x: Any) -> np.ndarray:
        """Whether it answers each row or abstains, in shape (n,), for a run with `answered_error`.

        `predict` has a label for every row, and that claim is about those marked True here.
        """
        return self._apply_rule(self._make_decision("answered_error").is_answered, x)

    def predict_set(self, x: Any) -> np.ndarray:
        """Whether each class is in each row's set, for a run with `coverage`.

        The shape is (n, classes), in `encoder.classes`' order. A set may be empty.
        """
        if self.encoder.classes is None:
            raise RpbError("a regression has no sets of classes: call predict_interval")
        return self._apply_rule(self._make_decision("coverage").build_sets, x)

    def predict_interval(self, x: Any) -> np.ndarray:
        """Each row's interval, in shape (n, 2), for a regression with `coverage`."""
        if self.encoder.classes is not None:
            raise RpbError("a classifier has no intervals: call predict_set")
        return self._make_decision("coverage").build_intervals(
            self._compute_outputs(key=None, x=x, stage=None)
        )

    def parameters(self, stage: int | None = None, *, with_offsets: bool | None = None) -> PyTree:
        """One fixed network as a plain PyTree, for `model.apply(parameters, inputs)`.

        The inputs are `encoder.encode_inputs(x)`.

        Args:
          stage: By default the certified one.
          with_offsets: A target or class weights add `network.frozen["offsets"]` to the model's
            logits. They go into the bias of its last layer, so that `apply` alone is the
            certified classifier. False leaves them for you to add.
        """
        params = self._get_fixed_network(stage, "one set of parameters").params
        offsets = self.network.frozen.get("offsets")
        wants_offsets = convert_argument("with_offsets", with_offsets, bool | None) is not False
        # Equal offsets change no decision.
        if wants_offsets and offsets is not None and np.ptp(offsets) > 0:
            return folding.fold_offsets_into_bias(self.network, params)
        return self.network.variables(params)

    @functools.cached_property
    def _has_own_decision(self) -> bool:
        """Whether the certified loss is about other answers than the largest outputs."""
        if self.encoder.classes is None or reads_best_class_only(self.certificate.loss):
            return False
        probed = self.loss_probes.get("losses")
        return probed is None or has_own_decision(probed, len(self.encoder.classes))

    @abc.abstractmethod
    def _get_classifier(self, stage: int | None) -> Classifier:
        """The classifier of this stage, or of the certified one."""

    def _find_certified_loss(self, given: Loss | str) -> Loss:
        """Finds the certified loss: the given one, or if none was given its own or a built-in one.

        Refuses a loss with another name, or one that gives other values on the made-up outputs than
        those stored in `loss_probes`.
        """
        if given is ZERO_ONE:
            given = self.loss
        loss = inputs.find_certified_loss(given, self.certificate.loss)
        check_probes(loss, self.network, self.loss_probes)
        return loss.for_labels(self.encoder.label_shape)

    def _make_decision(self, needed: str | None = None) -> Decision:
        """The certificate's thresholds, as rules that turn scores into answers, sets or intervals.

        `needed` is "answered_error" or "coverage" if a certificate without that threshold is
        refused.
        """
        return aims.build_decision(self.certificate.rules, self.certificate.classes, needed)

    def _apply_rule(self, rule: Callable[[np.ndarray], np.ndarray], x: Any) -> np.ndarray:
        """Applies one method of a `Decision` to the certified network's scores on raw inputs."""
        blocks = self._compute_output_blocks(key=None, x=x, stage=None)
        return np.concatenate([rule(self._to_scores(block)) for block in blocks])

    def _to_scores(self, outputs: np.ndarray) -> np.ndarray:
        """What the certificate's thresholds apply to: probabilities, or a regression's outputs."""
        return outputs if self.encoder.classes is None else compute_class_probabilities(outputs)

    @functools.cached_property
    def _network_on_device(self) -> Network:
        """Kept there between calls, for predicting few rows quickly."""
        return jax.device_put(self.network)

    @functools.cached_property
    def _params_on_device(self) -> dict[int | None, PyTree]:
        """Likewise the parameters of each stage that has predicted; None is the certified one."""
        return {}

    def _get_fixed_network(self, stage: int | None, wanted: str) -> FixedNetwork:
        """The stage's one fixed network. A refusal says what was `wanted` of a randomized one."""
        classifier = self._get_classifier(stage)
        if not isinstance(classifier, FixedNetwork):
            raise RpbError(
                f"a randomized classifier has no {wanted}: train with --classifier=single"
            )
        return classifier

    def _compute_outputs(self, key: jax.Array | None, x: Any, stage: int | None) -> np.ndarray:
        """All the model's outputs for raw inputs, or for `Examples` of its encoder."""
        return np.concatenate(list(self._compute_output_blocks(key, x, stage)))

    def _compute_output_blocks(
        self, key: jax.Array | None, x: Any, stage: int | None
    ) -> Iterator[np.ndarray]:
        """Yields the model's outputs in blocks of rows, so that memory does not grow with the rows.

        `x` has raw inputs, or `Examples` of the encoder. `key` may be None for one fixed network,
        and a `stage` of None is the certified one. After the last block it warns of any NaN.

        A row's draw depends on its position in the whole, and not on its block.
        """
        stage = None if stage is None else convert_argument("stage", stage, int)
        classifier = self._get_classifier(stage)
        if key is None and not isinstance(classifier, FixedNetwork):
            raise RpbError(
                "a randomized classifier needs a key: call predict(jax.random.key(seed), x), or "
                "train with --classifier=single"
            )
        with suspend_users_mesh():
            examples = x if isinstance(x, Examples) else self.encoder.examples_to_predict(x)
            compute_outputs = self._make_output_function(key, classifier, stage, examples)
        n = len(examples)
        block_rows = self._count_rows_in_block()
        nan_rows = []
        # Without any row there is still one block, which has the outputs' width.
        for start in range(0, max(n, 1), block_rows):
            with suspend_users_mesh():
                block = compute_outputs(range(start, min(start + block_rows, n)))
            nan_rows.append(start + np.flatnonzero(np.isnan(block).any(1)))
            yield block
        _warn_of_nan_rows(np.concatenate(nan_rows))

    def _count_rows_in_block(self) -> int:
        """The largest power of two of rows whose outputs fit into a block, and at least 1."""
        if self.encoder.classes:
            width = len(self.encoder.classes)
        else:
            width = math.prod(self.encoder.label_shape)
        return max(1, _OUTPUTS_IN_A_BLOCK >> (width - 1).bit_length())

    def _make_output_function(
        self, key: jax.Array | None, classifier: Classifier, stage: int | None, examples: Examples
    ) -> Callable[[range], np.ndarray]:
        """Returns the function that gives the outputs at a range of the examples' positions."""
        if isinstance(classifier, FixedNetwork) and len(examples) <= _FEW_ROWS:
            return lambda positions: self._compute_row_by_row(
                classifier, stage, examples, positions
            )
        self.network.check_unchanged()
        devices = Devices.all()
        scorer = Scorer(self.network, devices)
        rows = DeviceExamples(examples, devices, resident=False)
        if isinstance(classifier, FixedNetwork):
            return functools.partial(
                scorer.score_fixed_network, classifier.params, rows, score=keep_outputs
            )
        assert key is not None
        key = derive_key(key if self.by_seed_alone else derive_private_key(key), Purpose.PREDICT)
        return functools.partial(scorer.score_once, key, classifier, rows, score=keep_outputs)

    def _compute_row_by_row(
        self, fixed: FixedNetwork, stage: int | None, examples: Examples, positions: range
    ) -> np.ndarray:
        """A fixed network's outputs at these positions, with one call for each row."""
        if stage not in self._params_on_device:
            self.network.check_unchanged()
            self._params_on_device[stage] = jax.device_put(fixed.params)
        network = self._network_on_device
        params = self._params_on_device[stage]
        rows = examples.take(np.array(positions))[0]
        return np.stack([np.asarray(_apply_to_one_row(network, params, row)) for row in rows])


def _warn_of_nan_rows(rows: np.ndarray) -> None:
    if rows.size:
        warn(
            f"The model's outputs are NaN on {rows.size} rows, from row {rows[0]} on (counted "
            f"from 0). Their labels mean nothing, and count as its errors. {NAN_ADVICE}"
        )


@jax.jit
def _apply_to_one_row(network: Network, params: PyTree, example: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return network.apply_parts(params, network.frozen, example)
