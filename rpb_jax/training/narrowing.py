"""σ₀ around a warm start, narrowed until its noise hardly moves the network's outputs.

How far noise on a weight moves the outputs depends on what the weight multiplies, which no look at
the weights can tell: inputs near 300 magnify it 300 times. So it is tried on examples that the warm
start was trained on, and that no bound evaluates.
"""

import math

import jax
import numpy as np

from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.processes import from_first_process
from rpb_jax.backend.scoring import Scorer, as_they_are
from rpb_jax.base.trees import by_path, shaped_like
from rpb_jax.networks import Network
from rpb_jax.posteriors import Gaussian
from rpb_jax.randomness.keys import fold_in

_EXAMPLES, _DRAWS, _ROUNDS = 128, 3, 5
# A saturated network hides how large the noise is, and one that is lost tells nothing at all.
_LEAST_FACTOR_IN_A_ROUND = 1 / 64


def narrowed(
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
    scorer, rows = Scorer(network, examples.devices), range(min(_EXAMPLES, len(examples)))
    mean = by_path(start.mean)

    def outputs(changed: dict[str, np.ndarray]) -> np.ndarray:
        params = shaped_like(start.mean, mean | changed)
        found = scorer.fixed_scores(params, examples, rows, as_they_are).astype(np.float64)
        found = from_first_process(found)  # All hosts must agree.
        return found - found.mean(axis=1, keepdims=True) if are_logits else found

    def moves(draws: list[dict[str, np.ndarray]]) -> float:
        distance = math.sqrt(np.mean([(outputs(draw) - clean) ** 2 for draw in draws]))
        return distance if math.isfinite(distance) else math.inf

    clean = outputs({})
    allowed = most * math.sqrt(clean.var(axis=0).mean())
    for _ in range(_ROUNDS if allowed > 0 else 0):
        keys = (fold_in(key, i) for i in range(_DRAWS))
        draws = [by_path(start.sample_with_log_ratio(each, start)[0]) for each in keys]
        if moves(draws) <= allowed:
            break
        effects = np.array([moves([{path: draw[path]} for draw in draws]) for path in mean])
        # Aim lower than is allowed, since the arrays' effects do not add up exactly.
        level = _level(effects, 0.7 * allowed)
        factors = (level / np.maximum(effects, level)).clip(_LEAST_FACTOR_IN_A_ROUND)
        stds = zip(by_path(start.std).items(), factors.astype(np.float32), strict=True)
        start = start._replace(std=shaped_like(start.std, {p: std * by for (p, std), by in stds}))
    return start


def _level(effects: np.ndarray, total: float) -> float:
    """The cap on each effect at which their squares sum to that of `total`, if they reach it."""
    squares = np.sort(effects**2)
    below = np.concatenate([[0], np.cumsum(squares[:-1])])
    return math.sqrt(np.max((total**2 - below) / np.arange(len(squares), 0, -1)))
