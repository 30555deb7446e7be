"""What a regression takes from its targets: the units to train in, and the baseline to beat."""

import jax
import numpy as np

from rpb_jax.base import compiling
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.claims import Baseline
from rpb_jax.certificates.wording import CLIPPED_ERROR, Terms
from rpb_jax.networks import Network
from rpb_jax.networks.units import in_units
from rpb_jax.training.losses import Loss

# The best constant is sought among so many quantiles of so many targets.
_CANDIDATES, _ROWS = 257, 4096
# A normal distribution's standard deviation, over its mean distance from the median.
_DEVIATIONS_PER_DISTANCE = 1.25
# As a part of the scale, on average. It is a fifth of what rounding losses up adds.
_NEGLIGIBLE_ROUNDING = 2.5e-5


def standardized(network: Network, loss: Loss, targets: np.ndarray) -> Network:
    """The network, started in the units of these targets, which no bound may be evaluated on.

    It stays as it is unless the loss takes each output for a prediction of the target.
    """
    rows = targets.reshape(len(targets), -1)
    outputs, stand_in = loss.arguments(network)[0], loss.stand_in()
    if stand_in is None or outputs.shape != rows.shape[1:]:
        return network
    centre = np.median(rows, axis=0)
    spread = _DEVIATIONS_PER_DISTANCE * np.abs(rows - centre).mean(0, dtype=np.float64)
    answers = np.stack(np.broadcast_arrays(rows, centre, np.float32(0)))
    each = compiling.jit(compiling.Runs.ONCE)(jax.vmap(jax.vmap(stand_in), (0, None)))
    exact, constant, zero = np.asarray(each(answers, targets), np.float64).reshape(3, -1).mean(1)
    if not exact <= min(constant, zero) < np.inf:
        return network
    spread = np.where(spread > 0, spread, 1).astype(np.float32)
    return in_units(network, centre, spread, (constant - exact) or 1)


def check_precision(loss: Loss, targets: np.ndarray) -> None:
    """Refuses targets whose rounding to float32 would change a clipped error in a printed digit."""
    if targets.dtype.kind in "fiu" and CLIPPED_ERROR.fullmatch(loss.name):
        moves = np.abs(targets.astype(np.float32).astype(np.float64) - targets)
        if np.minimum(moves / Terms(loss.name).scale, 1).mean() > _NEGLIGIBLE_ROUNDING:
            raise RpbError(
                f"the targets have more digits than float32 holds, and rounding moves them by up "
                f"to {moves.max():.3g}, which matters to the {loss.name}: subtract a constant"
            )


def baseline(
    network: Network, loss: Loss, targets: np.ndarray, label: str | None = None
) -> Baseline | None:
    """The best constant answer on these targets, or the one that `label` spells.

    There is none for classes, for several outputs, or where the loss refuses such an answer.
    """
    if not loss.regression or targets.ndim > 1 or loss.arguments(network)[0].size > 1:
        return None
    return best_constant(loss, targets, label)


def best_constant(loss: Loss, targets: np.ndarray, label: str | None = None) -> Baseline | None:
    """`baseline`, for a loss of one output and one target."""
    if label is None:
        some = targets[:: -(-len(targets) // _ROWS)]
        candidates = np.quantile(some, np.linspace(0, 1, _CANDIDATES), method="nearest")
        losses = loss.on_rows(np.repeat(candidates, len(some))[:, None], np.tile(some, _CANDIDATES))
        best = candidates[losses.reshape(_CANDIDATES, -1).mean(1, dtype=np.float64).argmin()]
        label = np.format_float_positional(best, trim="-")
    losses = loss.on_rows(np.full((len(targets), 1), float(label), targets.dtype), targets)
    is_valid = np.all((losses >= 0) & (losses <= 1))
    return Baseline(label, float(losses.mean(dtype=np.float64)), loss.name) if is_valid else None
