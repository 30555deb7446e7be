"""How often any claim of a certificate is false, with rare classes, small subgroups and groups.

Each `simulate_` function draws one sample from its seed. It returns, for each way to certify and
each planted fault, whether the result was false.
"""

import collections
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

import rpb_jax
from experiments.bound_studies.outcome import FAULT, Outcome
from rpb_jax import bounds, certificates
from rpb_jax.certificates import Claim, Counts, Evidence, StageEvidence

DELTA = 0.1
BUDGET = dict(zip(("delta", "delta_mc"), certificates.deltas_for(1 - DELTA), strict=True))
N = 400
DRAWS = 10
CLASS_SHARES = {"common": 0.8, "uncommon": 0.18, "rare": 0.02}
SITE_SHARES = {"large": 0.7, "middle": 0.28, "small": 0.02, "empty": 1e-9}
CLASSES = list(CLASS_SHARES)
SITES = list(SITE_SHARES)
METRICS = "error,balanced_error,recall,false_positive_rate"
# For each site and label, the probability of each answer. The right one has at least half.
ANSWER_CHANCES = 0.5 * np.eye(3) + 0.5 * np.random.default_rng(0).dirichlet(
    [3] * 3, (len(SITES), 3)
)
# The joint probability of a site, a label and an answer.
POPULATION = np.einsum(
    "s,c,sca->sca", list(SITE_SHARES.values()), list(CLASS_SHARES.values()), ANSWER_CHANCES
)


def compute_true_value(
    claim: Claim, tables_by_site: Mapping[str, np.ndarray], classes: Sequence[str]
) -> float:
    """Returns the true value of the metric that a claim is about.

    Each site's table has the true weight of each label (rows) and answer (columns). A claim that
    compares two classifiers is taken to be about equally good ones.
    """
    if claim.versus:
        return {"wins": 0.5, "advantage": 0.0}[claim.metric]
    if claim.subgroup:
        table = tables_by_site[claim.subgroup["site"]]
    else:
        table = sum(tables_by_site.values())
    right = table.diagonal()
    labelled = table.sum(1)
    answered = table.sum(0)
    metrics = {
        "error": 1 - right.sum() / table.sum(),
        "balanced_error": 1 - np.mean(right / labelled),
        "recall": right / labelled,
        "precision": np.divide(right, answered, out=np.ones(len(right)), where=answered > 0),
        "false_positive_rate": (answered - right) / (table.sum() - labelled),
    }
    if claim.class_:
        return float(metrics[claim.metric][classes.index(claim.class_)])
    return float(metrics[claim.metric])


def is_claim_false(
    claim: Claim, tables_by_site: Mapping[str, np.ndarray], classes: Sequence[str]
) -> bool:
    """Whether the truth, which `compute_true_value` finds, lies beyond the claim's bound."""
    truth = compute_true_value(claim, tables_by_site, classes)
    if claim.upper is None:
        return truth < claim.lower
    return truth > claim.upper


def _has_false_claim(claims: Sequence[Claim]) -> bool:
    tables_by_site = dict(zip(SITES, POPULATION, strict=True))
    return any(is_claim_false(claim, tables_by_site, CLASSES) for claim in claims)


def simulate_many_claims(seed: int) -> dict[str, bool]:
    """Claims every metric for every class and site, for each kind of classifier."""
    rng = np.random.default_rng([seed, 1])
    sites = rng.choice(len(SITES), N, p=list(SITE_SHARES.values()))
    labels = rng.choice(len(CLASSES), N, p=list(CLASS_SHARES.values()))
    # Each of the draws answers each example, by inverting the distribution function.
    cumulative_chances = ANSWER_CHANCES[sites, labels].cumsum(-1)[:, :-1]
    answers = (rng.random((DRAWS, N, 1)) > cumulative_chances).sum(-1)
    # Precision can be claimed only of one fixed classifier.
    randomized_questions = certificates.questions(METRICS, CLASSES, {"site": SITES})
    fixed_questions = certificates.questions(METRICS + ",precision", CLASSES, {"site": SITES})

    def tabulate(answers: np.ndarray) -> tuple[certificates.Confusion, ...]:
        return certificates.tabulate(labels, answers, len(CLASSES), {"site": (SITES, sites)})

    def certify_run(answers: np.ndarray, **settings: object) -> rpb_jax.Certificate:
        """Certifies one stage with no KL, from the answers of one network or of several draws."""
        is_single = answers.ndim == 1
        questions = fixed_questions if is_single else randomized_questions
        plan = certificates.uninformed(N, **settings, **BUDGET).asking(questions)
        counts = Counts.of(answers != labels, np.zeros(answers.shape, bool))
        stage = StageEvidence(kl=0.0, counts=counts, log_ratio=0.0 if is_single else None)
        return rpb_jax.certify(plan, Evidence((stage,), confusions=tabulate(answers)))

    first, second = answers[:2]
    stored = certificates.certify_tables({"a": tabulate(first)}, fixed_questions, **BUDGET)
    certified = {
        "stored predictions": stored,
        "two classifiers compared": certificates.certify_tables(
            {"a": tabulate(first), "b": tabulate(second)},
            certificates.questions("error", CLASSES),
            paired=Counts.of(first != labels, second != labels),
            **BUDGET,
        ),
        "single network, betting": certify_run(first, classifier="single", inequality="betting"),
        "randomized, betting": certify_run(answers, draws=DRAWS, inequality="betting"),
        "randomized, split_kl": certify_run(answers, draws=DRAWS),
    }
    failed = {name: _has_false_claim(found.claims) for name, found in certified.items()}
    failed[FAULT + "the share is not divided"] = _has_false_claim(_claim_at_whole_delta(stored))
    return failed


def _claim_at_whole_delta(certificate: rpb_jax.Certificate) -> list[Claim]:
    """Plants a fault: bounds each recall and precision again, with all of δ for each."""
    claims = [claim for claim in certificate.claims if claim.lower is not None]
    n = np.array([claim.n for claim in claims])
    hits = np.round(n * [claim.estimate or 0 for claim in claims])
    lowers = bounds.binomial_tail_bound(hits, n=n.clip(1), delta=DELTA, side="lower").tolist()
    return [
        msgspec.structs.replace(claim, lower=lower)
        for claim, lower in zip(claims, lowers, strict=True)
    ]


def simulate_unequal_groups(seed: int) -> dict[str, bool]:
    """Certifies a fixed model on 60 patients with 1 to 30 rows. Those with many are easier."""
    rng = np.random.default_rng([seed, 2])
    sizes = rng.integers(1, 31, 60)
    risks = rng.beta(0.5, np.where(sizes > 15, 1.5, 0.5))
    true_risk = (0.25 + 0.5) / 2  # The means of the two beta distributions.
    errors_by_group = [rng.random(size) < risk for size, risk in zip(sizes, risks, strict=True)]

    def is_false(errors: np.ndarray) -> bool:
        table = certificates.tabulate(np.zeros(len(errors)), errors, n_classes=2)
        questions = certificates.questions("error", ["right", "wrong"])
        certificate = certificates.certify_tables({"model": table}, questions, **BUDGET)
        return certificate.tightest < true_risk

    one_row_each = np.array([rng.choice(errors) for errors in errors_by_group])
    return {
        "one random row of each group": is_false(one_row_each),
        FAULT + "rows are counted as groups": is_false(np.concatenate(errors_by_group)),
    }


def simulate_group_means(seed: int) -> dict[str, bool]:
    """Bets on each group's mean loss, where a network errs on all rows of a group or on none.

    Every network errs on half of all groups. The posterior has memorized the sample, and errs on
    a fifth of it.
    """
    rng = np.random.default_rng([seed, 3])
    groups = 300
    rows = 20
    draws = 30
    true_risk = 0.5
    sample_error = 0.2
    kl = groups * float(bounds.bernoulli_kl(sample_error, true_risk))

    def is_false(wrong_rows: np.ndarray) -> bool:
        counts = np.bincount(wrong_rows, minlength=rows + 1)
        mean_losses = np.arange(rows + 1) / rows
        bound = bounds.betting_bound(counts, mean_losses, kl=kl, n=groups, delta=DELTA, draws=draws)
        return bool(bound < true_risk)

    with_same_weights = rows * rng.binomial(1, sample_error, draws * groups)
    with_fresh_weights = rng.binomial(rows, sample_error, draws * groups)
    return {
        "a group's mean loss under the same weights": is_false(with_same_weights),
        FAULT + "a group's mean loss under fresh weights for each row": is_false(
            with_fresh_weights
        ),
    }


def measure_claims(samples: int) -> dict[str, Outcome]:
    """Runs each of these simulations on `samples` data sets."""
    failed = collections.defaultdict(list)
    for simulate in (simulate_many_claims, simulate_unequal_groups, simulate_group_means):
        for seed in range(samples):
            for title, is_false in simulate(seed).items():
                failed[title].append(is_false)
    return {title: Outcome.from_failures(each, DELTA) for title, each in failed.items()}
