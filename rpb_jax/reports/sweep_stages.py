"""A row for each stage of a run, with what a paper's table shows of it."""

from typing import NamedTuple

from rpb_jax.certificates.bound_parts import Branch, find_tightest_branches
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import compute_measured_loss


class StageRow(NamedTuple):
    """One stage of one run, at the whole of δ and δ′. What the stage lacks is None.

    Attributes:
      stage: t, counted from 1.
      n_train: The size of its chunk.
      n_eval: n_t, the examples that it was evaluated on.
      gamma_t: The γ of B_t, if it has a reference.
      kl: KL(π_t‖π_{t−1}).
      log_ratio: What a single network pays in place of the KL.
      empirical_error: The mean loss of its draws on those examples.
      empirical_excess: The same for the excess loss.
      excess_bound: E_t.
      bound: B_t.
      tightest: The lowest bound from the same evidence.
      branch: What gave `tightest`: the "plain" bound on the stage's own loss, or the "recursive"
        one, which builds on the reference's bound.
      test_error: Its error on the test set.
    """

    stage: int
    n_train: int
    n_eval: int
    gamma_t: float | None
    kl: float | None
    log_ratio: float | None
    empirical_error: float | None
    empirical_excess: float | None
    excess_bound: float | None
    bound: float
    tightest: float
    branch: Branch | None
    test_error: float | None


def list_stages(certificate: Certificate) -> list[StageRow]:
    """The rows of all of a run's stages."""
    branches = find_tightest_branches(certificate)
    return [
        StageRow(
            stage=t,
            n_train=stage.n_train,
            n_eval=stage.n_eval,
            gamma_t=None if stage.reference == "none" else stage.gamma,
            kl=stage.kl,
            log_ratio=stage.log_ratio,
            empirical_error=compute_measured_loss(stage.counts, stage.values)
            if stage.counts
            else None,
            empirical_excess=stage.empirical_excess,
            excess_bound=stage.excess_bound,
            bound=stage.bound,
            tightest=stage.tightest,
            branch=branches[t - 1],
            test_error=stage.test_error,
        )
        for t, stage in enumerate(certificate.stages, 1)
    ]
