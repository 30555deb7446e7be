"""What a classifier did on each example, and the one way in which that is counted.

Stages, the untouched model, the mean network, streams, stored predictions and `check` all come
through here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rpb_jax.certificates.confusion import UNKNOWN, Confusion, tabulate
from rpb_jax.certificates.decisions import Marks
from rpb_jax.certificates.evidence import Counts, LossValues, Tally


class Outcomes(NamedTuple):
    """One classifier on n independent examples. Losses and answers may have a row for each draw.

    Attributes:
      losses: The certified loss, in [0, 1].
      answers: Class indices, as for `tabulate`.
      labels: Shape (n,). Class indices, −1 for no class; or a regression's targets.
      n_classes: The number of classes. With 0 the answers are not tabulated.
      subgroups: For each column, its values and every example's index among them.
      marks: What the certificate's thresholds made of each example, if it has any.
    """

    losses: np.ndarray
    answers: np.ndarray | None = None
    labels: np.ndarray = np.zeros(0)
    n_classes: int = 0
    subgroups: Mapping[str, tuple[Sequence[object], np.ndarray]] = {}
    marks: Marks | None = None

    def tabulate_answers(self) -> tuple[Confusion, ...]:
        """Counts the confusion tables, overall and by subgroup. Without classes there are none."""
        if not self.n_classes:
            return ()
        assert self.answers is not None
        return tabulate(self.labels, self.answers, self.n_classes, self.subgroups)

    def tally(
        self,
        reference: np.ndarray | None = None,
        *,
        coins: np.ndarray | float = 0.0,
        gamma: float = 0.0,
        keeps_values: bool = False,
    ) -> Tally:
        """Counts the outcomes, beside the losses of a reference on the same examples and draws.

        Args:
          reference: Its losses. None is a reference that never errs.
          coins: A uniform u in [0, 1) for each loss ℓ, which counts as an error if u < ℓ. So a 0-1
            loss counts as itself, and any other keeps its mean.
          gamma: The weight of the reference in the values of the excess loss.
          keeps_values: Whether the losses' values are counted too.
        """
        posterior_errs = coins < self.losses
        reference_errs = np.less(coins, 0 if reference is None else reference)
        return Tally(
            counts=Counts.of(posterior_errs, reference_errs),
            values=LossValues.of(self.losses, reference, gamma) if keeps_values else None,
            confusions=self.tabulate_answers(),
        )


def compute_zero_one_losses(labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Returns 1 where the answer is not the label or the label is no class, and 0 elsewhere."""
    return ((answers != labels) | (labels == UNKNOWN)).astype(np.float32)
