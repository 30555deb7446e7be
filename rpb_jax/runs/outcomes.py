"""From sampled losses to the 0-1 outcomes that are counted."""

import jax
import numpy as np

from rpb_jax.backend.devices import Feed
from rpb_jax.backend.scoring import Scorer
from rpb_jax.errors import RpbError
from rpb_jax.posteriors.gaussian import Gaussian
from rpb_jax.training.losses import Loss


def sampled_losses(
    key: jax.Array,
    scorer: Scorer,
    gaussian: Gaussian,
    feed: Feed,
    positions: range,
    loss: Loss,
    *,
    draw: int = 0,
) -> np.ndarray:
    """The loss of a fresh classifier on each example. Refuses a value outside [0, 1]."""
    losses = scorer.scores(key, gaussian, feed, positions, loss, draw=draw)
    outside = ~((losses >= 0) & (losses <= 1))
    if outside.any():
        raise RpbError(
            f"the loss ({loss.name}) gave {losses[outside][0]}, but only losses in [0, 1] can be "
            "certified: clip or rescale it"
        )
    return losses


def coins(key: jax.Array, positions: range, draw: int = 0) -> np.ndarray:
    """A uniform u in [0, 1) for each position. A draw with loss ℓ counts as an error if u < ℓ.

    A 0-1 loss counts as itself; any other keeps its mean, which fixed thresholds would lower.
    """
    generator = np.random.PCG64([*np.asarray(jax.random.key_data(key)).tolist(), draw])
    return (generator.advance(positions.start).random_raw(len(positions)) >> 11) * 2.0**-53
