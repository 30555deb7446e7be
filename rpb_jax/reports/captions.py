"""What a reader who has not seen the manual needs to know of each figure and table."""

from rpb_jax.certificates.ledger import Claim

_TRIVIAL = " A bound of 1 says nothing, and is not drawn beside a lower one."

RUN_STAGES = (
    "Stage t trains on a chunk of n_train examples, from the posterior before it, and is evaluated "
    "on n_eval examples that this prior never saw. Its excess is its error less γ times that of "
    "its reference, and E_t bounds the true excess. B_t bounds the true error by the paper's "
    "recursion, and tightest by the same evidence at the best γ. The test error is no guarantee."
) + _TRIVIAL

STREAM_STAGES = (
    "Stage t trains on a batch of n_train examples, from the posterior before it. B_t bounds its "
    "true error by the recursion, held_out by the batches after its own, and tightest is the best "
    "that the evidence gives. The test error is no guarantee."
) + _TRIVIAL

PARTS = (
    "Each bar starts from the measured error, and adds what it costs that classifiers were "
    "sampled, that the examples are finitely many, and that training moved away from the prior "
    "(KL). The parts interact, so each is the rise in the bound on top of those below it."
)

TRAINING = "Means over stretches of training. No bound reads them."

DATA_USE = (
    "A stage may be evaluated on its own chunk, since the KL pays for that, but never on what its "
    "prior has learnt from."
)

CLAIMS: dict[Claim, str] = {
    "not_reference_only": "how often it is not the reference alone that errs",
    "posterior_errs": "how often the posterior errs",
    "posterior_only": "how often the posterior errs and the reference does not",
    "bernstein_excess": "the excess loss, by the unexpected Bernstein inequality",
    "reference_test_set": "the reference's error, from examples that it never saw",
    "holdout": "a single network's error, from examples that it never saw",
}


def ledger(delta: float, delta_mc: float) -> str:
    """Introduces the table of shares."""
    return (
        "The guarantee rests on these claims, each of which may fail with the probability that is "
        f"its share. The shares sum to at most δ = {delta} for the sampling of examples and "
        f"δ′ = {delta_mc} for the sampling of classifiers."
    )
