"""How often any claim of a certificate is false, with rare classes, small subgroups and groups."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

import rpb_jax
from experiments.bound_studies.outcome import FAULT, Outcome
from rpb_jax import bounds, certificates
from rpb_jax.certificates import Claim, Counts, Evidence, StageEvidence

DELTA = 0.1
BUDGET = dict(zip(("delta", "delta_mc"), certificates.deltas_for(1 - DELTA), strict=True))
N, DRAWS = 400, 10
CLASSES = {"common": 0.8, "uncommon": 0.18, "rare": 0.02}
SITES = {"large": 0.7, "middle": 0.28, "small": 0.02, "empty": 1e-9}
METRICS = "error,balanced_error,recall,false_positive_rate"
# For each site and label, the law of a classifier's answer.
ANSWERS = 0.5 * np.eye(3) + 0.5 * np.random.default_rng(0).dirichlet([3] * 3, (len(SITES), 3))
POPULATION = np.einsum("s,c,sca->sca", [*SITES.values()], [*CLASSES.values()], ANSWERS)


def true_value(claim: Claim, by_site: Mapping[str, np.ndarray], classes: Sequence[str]) -> float:
    """What the claim is about, given each site's true table. Two classifiers are equally good."""
    if claim.versus:
        return {"wins": 0.5, "advantage": 0.0}[claim.metric]
    table = by_site[claim.subgroup["site"]] if claim.subgroup else sum(by_site.values())
    right, labelled, answered = table.diagonal(), table.sum(1), table.sum(0)
    values = {
        "error": 1 - right.sum() / table.sum(),
        "balanced_error": 1 - np.mean(right / labelled),
        "recall": right / labelled,
        "precision": np.divide(right, answered, out=np.ones(len(right)), where=answered > 0),
        "false_positive_rate": (answered - right) / (table.sum() - labelled),
    }[claim.metric]
    return float(values[classes.index(claim.class_)] if claim.class_ else values)


def is_false(claim: Claim, by_site: Mapping[str, np.ndarray], classes: Sequence[str]) -> bool:
    """Whether the truth lies beyond the claim's bound."""
    truth = true_value(claim, by_site, classes)
    return truth < claim.lower if claim.upper is None else truth > claim.upper


def _any_false(claims: Sequence[Claim]) -> bool:
    by_site = dict(zip(SITES, POPULATION, strict=True))
    return any(is_false(claim, by_site, [*CLASSES]) for claim in claims)


def many_claims(seed: int) -> dict[str, bool]:
    """Whether any claim is false on one sample, for each kind of classifier."""
    rng = np.random.default_rng([seed, 1])
    sites, labels = (rng.choice(len(law), N, p=[*law.values()]) for law in (SITES, CLASSES))
    answers = (rng.random((DRAWS, N, 1)) > ANSWERS[sites, labels].cumsum(-1)[:, :-1]).sum(-1)
    asked, with_precision = (
        certificates.questions(metrics, [*CLASSES], {"site": [*SITES]})
        for metrics in (METRICS, METRICS + ",precision")
    )

    def tables(answers: np.ndarray) -> tuple[certificates.Confusion, ...]:
        return certificates.tabulate(labels, answers, len(CLASSES), {"site": ([*SITES], sites)})

    def trained(answers: np.ndarray, **settings: object) -> rpb_jax.Certificate:
        single = answers.ndim == 1
        plan = certificates.uninformed(N, **settings, **BUDGET)
        counts = Counts.of(answers != labels, np.zeros(answers.shape, bool))
        stage = StageEvidence(0.0, counts, log_ratio=0.0 if single else None)
        evidence = Evidence((stage,), confusions=tables(answers))
        return rpb_jax.certify(plan.asking(with_precision if single else asked), evidence)

    stored = certificates.certify_tables({"a": tables(answers[0])}, with_precision, **BUDGET)
    made = {
        "stored predictions": stored,
        "two classifiers compared": certificates.certify_tables(
            {"a": tables(answers[0]), "b": tables(answers[1])},
            certificates.questions("error", [*CLASSES]),
            paired=Counts.of(*(answers[:2] != labels)),
            **BUDGET,
        ),
        "single network, betting": trained(answers[0], classifier="single", inequality="betting"),
        "randomized, betting": trained(answers, draws=DRAWS, inequality="betting"),
        "randomized, split_kl": trained(answers, draws=DRAWS),
    }
    failed = {name: _any_false(found.claims) for name, found in made.items()}
    return failed | {FAULT + "the share is not divided": _any_false(_undivided(stored))}


def _undivided(certificate: rpb_jax.Certificate) -> list[Claim]:
    """The recalls and precisions again, each at the whole δ."""
    claims = [claim for claim in certificate.claims if claim.lower is not None]
    n = np.array([claim.n for claim in claims])
    hits = np.round(n * [claim.estimate or 0 for claim in claims])
    lower = bounds.binomial_tail_bound(hits, n=n.clip(1), delta=DELTA, side="lower").tolist()
    return [msgspec.structs.replace(c, lower=x) for c, x in zip(claims, lower, strict=True)]


def unequal_groups(seed: int) -> dict[str, bool]:
    """A fixed model on 60 patients with 1 to 30 rows each. Those with many rows are easier."""
    rng = np.random.default_rng([seed, 2])
    sizes = rng.integers(1, 31, 60)
    risks = rng.beta(0.5, np.where(sizes > 15, 1.5, 0.5))
    truth = (0.25 + 0.5) / 2
    errs = [rng.random(size) < risk for size, risk in zip(sizes, risks, strict=True)]

    def fails(wrong: np.ndarray) -> bool:
        table = certificates.tabulate(np.zeros(len(wrong)), wrong, 2)
        asked = certificates.questions("error", ["right", "wrong"])
        return certificates.certify_tables({"model": table}, asked, **BUDGET).tightest < truth

    return {
        "one random row of each group": fails(np.array([rng.choice(rows) for rows in errs])),
        FAULT + "rows are counted as groups": fails(np.concatenate(errs)),
    }


def mean_loss_of_a_group(seed: int) -> dict[str, bool]:
    """Betting on each group's mean loss, where a network errs on all rows of a group or on none.

    The prior errs on half of all groups. The posterior has memorized the sample, and errs on a
    fifth of it.
    """
    rng, n, rows, error = np.random.default_rng([seed, 3]), 300, 20, 0.2
    kl = n * float(bounds.bernoulli_kl(error, 0.5))

    def fails(wrong_rows: np.ndarray) -> bool:
        counts, values = np.bincount(wrong_rows, minlength=rows + 1), np.arange(rows + 1) / rows
        return bool(bounds.betting_bound(counts, values, kl=kl, n=n, delta=DELTA, draws=30) < 0.5)

    return {
        "a group's mean loss under the same weights": fails(rows * rng.binomial(1, error, 30 * n)),
        FAULT + "a group's mean loss under fresh weights for each row": fails(
            rng.binomial(rows, error, 30 * n)
        ),
    }


def run(samples: int) -> dict[str, Outcome]:
    """All of these studies."""
    failed = collections.defaultdict(list)
    studies = many_claims, unequal_groups, mean_loss_of_a_group
    for study, seed in itertools.product(studies, range(samples)):
        for name, fails in study(seed).items():
            failed[name].append(fails)
    return {name: Outcome.of(results, DELTA) for name, results in failed.items()}
