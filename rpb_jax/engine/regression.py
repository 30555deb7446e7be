"""What a regression takes from its targets: the units to train in, and the baseline to beat."""

import math

import jax
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.wording import CLIPPED_ERROR, Terms
from rpb_jax.networks import Network
from rpb_jax.networks.units import scale_last_layer
from rpb_jax.training.losses import Loss

# The best constant answer is sought among this many quantiles, of at most this many targets.
_CONSTANTS_TRIED = 257
_TARGETS_TRIED = 4096
# A normal distribution's standard deviation, over its mean distance from the median.
_DEVIATIONS_PER_DISTANCE = 1.25
# As a part of the scale, on average. It is a fifth of what rounding losses up adds.
_NEGLIGIBLE_ROUNDING = 2.5e-5


def start_in_target_units(network: Network, loss: Loss, targets: np.ndarray) -> Network:
    """Makes the network start at the centre of these targets, and train at their spread.

    No bound may be evaluated on these targets. The same network is returned unless the loss takes
    each output for a prediction of the target.
    """
    rows = targets.reshape(len(targets), -1)
    outputs = loss.arguments(network)[0]
    training_loss = loss.stand_in()
    if training_loss is None or outputs.shape != rows.shape[1:]:
        return network
    centre = np.median(rows, axis=0)
    spread = _DEVIATIONS_PER_DISTANCE * np.abs(rows - centre).mean(0, dtype=np.float64)

    # Three answers are tried on every row: its own target, the centre, and zero.
    answers = np.stack(np.broadcast_arrays(rows, centre, np.float32(0)))
    loss_of_answers = jax.vmap(jax.vmap(training_loss), in_axes=(0, None))
    losses = compiling.jit(compiling.Runs.ONCE)(loss_of_answers)(answers, targets)
    at_target, at_centre, at_zero = np.asarray(losses, np.float64).reshape(3, -1).mean(1)
    is_lowest_at_target = at_target <= min(at_centre, at_zero) < np.inf
    if not is_lowest_at_target:
        return network
    spread = np.where(spread > 0, spread, 1).astype(np.float32)
    loss_unit = at_centre - at_target
    return scale_last_layer(network, centre, spread, loss_unit or 1)


def check_precision(loss: Loss, targets: np.ndarray) -> None:
    """Refuses targets whose rounding to float32 would change a clipped error in a printed digit."""
    if targets.dtype.kind not in "fiu" or not CLIPPED_ERROR.fullmatch(loss.name):
        return
    moves = np.abs(targets.astype(np.float32).astype(np.float64) - targets)
    changes_of_loss = np.minimum(moves / Terms(loss.name).scale, 1)
    if changes_of_loss.mean() > _NEGLIGIBLE_ROUNDING:
        raise RpbError(
            f"the targets have more digits than float32 holds, and rounding moves them by up "
            f"to {moves.max():.3g}, which matters to the {loss.name}: subtract a constant"
        )


def measure_baseline(
    network: Network, loss: Loss, targets: np.ndarray, label: str | None = None
) -> Baseline | None:
    """Measures a constant answer on these targets: the best one, or the number `label`.

    Returns None for classes, for several outputs, or where the loss refuses such an answer.
    """
    if not loss.regression or targets.ndim > 1 or loss.arguments(network)[0].size > 1:
        return None
    return measure_constant(loss, targets, label)


def measure_constant(loss: Loss, targets: np.ndarray, label: str | None = None) -> Baseline | None:
    """Measures a constant answer under a loss of one output and one target.

    The answer is the number that `label` spells, or by default the best that is found. Returns None
    if any of its losses is outside [0, 1].
    """
    if label is None:
        label = np.format_float_positional(_search_constant(loss, targets), trim="-")
    answers = np.full((len(targets), 1), float(label), targets.dtype)
    losses = loss.on_rows(answers, targets)
    if not np.all((losses >= 0) & (losses <= 1)):
        return None
    return Baseline(label, float(losses.mean(dtype=np.float64)), loss.name)


def _search_constant(loss: Loss, targets: np.ndarray) -> np.floating:
    """The quantile of the targets with the lowest mean loss on an evenly spaced part of them."""
    stride = math.ceil(len(targets) / _TARGETS_TRIED)
    tried = targets[::stride]
    constants = np.quantile(tried, np.linspace(0, 1, _CONSTANTS_TRIED), method="nearest")
    # Every constant is paired with every target.
    answers = np.repeat(constants, len(tried))[:, None]
    losses = loss.on_rows(answers, np.tile(tried, _CONSTANTS_TRIED))
    mean_losses = losses.reshape(_CONSTANTS_TRIED, -1).mean(1, dtype=np.float64)
    return constants[mean_losses.argmin()]
