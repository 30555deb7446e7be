"""Narrows σ₀ around a warm start until its noise hardly moves the network's outputs.

How far noise on a weight moves the outputs depends on what the weight multiplies, which no look at
the weights can tell: inputs near 300 magnify it 300 times. So it is tried on examples that the warm
start was trained on, and that no bound evaluates.
"""

import math

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import broadcast_from_first_process
from rpb_jax.backend.scoring import Scorer, keep_outputs
from rpb_jax.base.trees import flatten_by_path, unflatten_like
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness.keys import fold_in_eagerly

_EXAMPLES_TRIED = 128
_DRAWS_TRIED = 3
_MOST_ROUNDS = 5
# A saturated network hides how large the noise is, and one with NaN outputs tells nothing at all.
# So σ shrinks by no more than this before the noise is tried again.
_LEAST_FACTOR_IN_A_ROUND = 1 / 64
# A round aims at this part of what is allowed, since the arrays' effects do not add up exactly.
_PART_OF_ALLOWED_EFFECT = 0.7

# Arrays of weights, by their paths.
_WeightsByPath = dict[str, np.ndarray]


def narrow_noise(
    key: jax.Array,
    network: Network,
    start: Gaussian,
    examples: DeviceExamples,
    most: float,
    *,
    are_logits: bool,
) -> Gaussian:
    """The distribution with less noise on those arrays of weights that move the outputs most.

    Args:
      key: For the draws.
      network: The model.
      start: A distribution around the warm start.
      examples: Those of the warm start.
      most: How far the noise may move the outputs, as a part of their spread among the examples.
      are_logits: Whether the same change to all of an example's outputs is no change.
    """
    scorer = Scorer(network, examples.devices)
    rows = range(min(_EXAMPLES_TRIED, len(examples)))
    mean = flatten_by_path(start.mean)

    def compute_outputs(changed: _WeightsByPath) -> np.ndarray:
        """The outputs of the warm start, with these arrays in place of its own."""
        params = unflatten_like(start.mean, mean | changed)
        outputs = scorer.score_fixed_network(params, examples, rows, keep_outputs).astype(
            np.float64
        )
        outputs = broadcast_from_first_process(outputs)  # All hosts must agree.
        return outputs - outputs.mean(axis=1, keepdims=True) if are_logits else outputs

    clean = compute_outputs(changed={})
    allowed = most * math.sqrt(clean.var(axis=0).mean())
    if not allowed > 0:  # The outputs are all the same, or NaN.
        return start

    def measure_effect(draws: list[_WeightsByPath]) -> float:
        """The root mean square of how far these draws move the outputs."""
        distance = math.sqrt(np.mean([(compute_outputs(draw) - clean) ** 2 for draw in draws]))
        return distance if math.isfinite(distance) else math.inf

    for _ in range(_MOST_ROUNDS):
        draws = []
        for number in range(_DRAWS_TRIED):
            params, _ = start.sample_with_log_ratio(fold_in_eagerly(key, number), start)
            draws.append(flatten_by_path(params))
        if measure_effect(draws) <= allowed:
            break
        effects = np.zeros(len(mean))
        for index, path in enumerate(mean):
            effects[index] = measure_effect([{path: draw[path]} for draw in draws])
        cap = _find_effect_cap(effects, _PART_OF_ALLOWED_EFFECT * allowed)
        factors = (cap / np.maximum(effects, cap)).clip(_LEAST_FACTOR_IN_A_ROUND)
        start = _scale_stds(start, factors.astype(np.float32))
    return start


def _scale_stds(gaussian: Gaussian, factors: np.ndarray) -> Gaussian:
    """Multiplies each array of standard deviations by its factor, in the order of the leaves."""
    stds = flatten_by_path(gaussian.std)
    scaled = {path: stds[path] * factor for path, factor in zip(stds, factors, strict=True)}
    return gaussian._replace(std=unflatten_like(gaussian.std, scaled))


def _find_effect_cap(effects: np.ndarray, total: float) -> float:
    """The cap at which the capped effects' squares add up to the square of `total`.

    If they stay below that anyway, the result is at least the largest effect. An effect is how far
    the noise on one array of weights moves the outputs.
    """
    squares = np.sort(effects**2)
    # For each k: the k smallest stay as they are, and the others share what is left equally.
    kept = np.concatenate([[0], np.cumsum(squares[:-1])])
    n_capped = np.arange(len(squares), 0, -1)
    return math.sqrt(np.max((total**2 - kept) / n_capped))
