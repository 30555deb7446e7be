"""What a reader who has not seen the manual needs to know of each figure and table."""

from rpb_jax.certificates.ledger import Use

# The columns of a table of stages. Only those that a table has are explained under it.
COLUMNS = {
    "n_train": "the examples that stage t trains on",
    "n_eval": "those that it is evaluated on, which its prior never saw",
    "error": "its error on them",
    "loss": "its mean loss on them",
    "excess": "that less γ times the loss of its reference",
    "KL": "how far training moved it from its prior",
    "KL/n": "how far training moved it from its prior, for each of those examples",
    "E_t": "the bound on the true excess",
    "B_t": "the bound by the paper's recursion",
    "held_out": "the bound from the batches after its own",
    "tightest": "the lowest bound that the evidence gives",
    "test": "what it showed on the test set, which is no guarantee",
}

USES: dict[Use, str] = {
    "not_reference_only": "how often it is not the reference alone that errs",
    "posterior_errs": "how often the posterior errs",
    "posterior_only": "how often the posterior errs and the reference does not",
    "bernstein_excess": "the excess loss, by the unexpected Bernstein inequality",
    "betting_loss": "the loss, by betting",
    "betting_excess": "the excess loss, by betting",
    "reference_test_set": "the reference's loss, from examples that it never saw",
    "holdout": "one fixed classifier's loss, from examples that it never saw",
    "claim": "one of the other guarantees above",
}

STAGES = "A stage without a bound of its own has the trivial one, 1, which is not drawn."
PARTS = (
    "Each bar starts from what was measured, and adds what it costs that the sample is finite "
    "(confidence) and any other cost that is not zero, such as that of moving away from the prior. "
    "The parts interact, so each is the rise in the bound on top of those before it."
)
TRAINING = "What the learner reported while it trained. No bound reads it."
DATA_USE = (
    "A stage may be evaluated on its own chunk, since the bound pays for that, but never on what "
    "its prior has learnt from."
)
LEDGER = (
    "The guarantees rest on the inequalities below, each of which may fail with the probability "
    "that is its share."
)
COMPARISON = (
    "Each certificate holds on its own. To pick the best of r on the same data, each must be "
    "allowed to fail only 1/r as often, and all must be fixed before any is evaluated."
)
