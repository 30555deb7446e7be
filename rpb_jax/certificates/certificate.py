"""The certificate of a run or of stored predictions, as it is stored.

Pickles name these classes by this module, and stored files hold the names of their fields.
"""

import dataclasses
from collections.abc import Iterator
from typing import Self

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.certificates import verdicts
from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.base_certificate import (
    FIRST_FORMAT_WITH_KIND,
    BaseCertificate,
    CertificateKind,
    Rows,
    resolve_stage,
)
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import Counts, LossValues
from rpb_jax.certificates.ledger import Share
from rpb_jax.certificates.plan import Reference, Span
from rpb_jax.certificates.wording import (
    UNTOUCHED,
    RecordWithTerms,
    format_percent,
    format_rounded_up,
    format_table_cell,
    get_terms,
    name_stage_classifier,
    quote_name,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageCertificate:
    """One stage: its part of the plan, its evidence and its bounds.

    Attributes:
      n_train: The size of its chunk.
      n_eval: The number of examples that it was evaluated on, n_t.
      draws: The pairs of classifiers drawn for each of them.
      kl: KL(π_t‖π_{t-1}); None for a deterministic stage.
      gamma: The plan's γ.
      reference: What its loss was compared with.
      train: Its chunk, as positions in the shuffled data.
      evaluate: Its evaluation examples, likewise.
      counts: The outcomes; None if it was not evaluated.
      empirical_excess: The mean of ℓ − γℓ′ over the counts.
      excess_bound: E_t, the bound on the true excess loss.
      reference_bound: The bound on the reference's error that B_t builds on.
      bound: B_t = E_t + γ·B_{t−1} at the plan's γ, the paper's equation (3).
      tightest: The bound from the same evidence at the best γ.
      test_error: The posterior's error on the test set. It is no guarantee.
      log_ratio: What a single network pays in place of the KL.
      loss_bets: The plan's bets on the loss, if it has any.
      excess_bets: Its bets on the excess loss, likewise.
      values: The values of a real-valued loss, if the bets are on those and not on `counts`.
    """

    n_train: int
    n_eval: int
    draws: int
    kl: float | None
    gamma: float
    reference: Reference
    train: Span
    evaluate: Span | None
    counts: Counts | None
    empirical_excess: float | None = None
    excess_bound: float | None = None
    reference_bound: float | None = None
    bound: float
    tightest: float
    test_error: float | None
    log_ratio: float | None = None
    loss_bets: Bets | None = None
    excess_bets: Bets | None = None
    values: LossValues | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class UntouchedBound:
    """The test of the model's given weights, before any training.

    Attributes:
      evaluate: The examples that it was tested on, as positions in the shuffled data.
      counts: Its outcomes on them.
      values: The values of a real-valued loss, if the bets are on those and not on `counts`.
      loss_bets: Those bets. Without them the bound is the exact binomial tail.
      tightest: Its bound.
      test_error: Its error on the test set. It is no guarantee.
      is_certified: Whether its bound is below the last stage's, so that it takes that one's place.
    """

    evaluate: Span
    counts: Counts
    values: LossValues | None = None
    loss_bets: Bets | None = None
    tightest: float
    test_error: float | None
    is_certified: bool


@dataclasses.dataclass(frozen=True)
class MeanNetworkBound(RecordWithTerms):
    """A separate statement: a test-set bound on the network of the posterior's mean weights.

    It has a δ + δ′ of its own, and does not hold together with the rest of the certificate.

    Attributes:
      n_test: The number of test examples.
      test_error: The network's error on them, or its mean loss as a part of 1.
      bound: The bound on its true error, or expected loss.
      confidence: The probability with which that holds.
    """

    n_test: int
    test_error: float
    bound: float
    confidence: float

    def statement(self) -> str:
        """Returns the statement in words."""
        terms = get_terms(self)
        return (
            "The network of mean weights is not the certified classifier. As a separate statement "
            f"at {format_percent(self.confidence)} confidence, its {terms.measured} of "
            f"{terms.format_mean(self.test_error)} on {self.n_test} test {terms.units} bounds its "
            f"own true {terms.noun} by {terms.format_bound(self.bound)}{terms.weighing}."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certificate(BaseCertificate):
    """With probability `confidence`, all claims and the bounds of all stages hold together.

    Attributes:
      kind: "run", or "predictions" for a model that was trained elsewhere.
      tightest: The certified error, or expected loss as a part of 1. The certified classifier is
        the last stage's, unless `serves_untouched`.
      bound: The last stage's B_T, which is never lower.
      test_error: The certified classifier's error on the test set. It is no guarantee.
      train_error: Its error on all examples. It is no guarantee either.
      method: The name of the plan's method.
      delta: δ, the probability with which the sampling of examples may mislead.
      delta_mc: δ′, likewise for the sampling of classifiers.
      loss: The name of the certified loss.
      n: The number of examples, or of groups.
      n_reserved: How many of them, the first, were read beforehand and are used by no bound.
      prior_index: π_0's index in the plan's prior grid, if it has one.
      mean_network: A separate statement on the network of mean weights, from the test set.
      fingerprints: Hashes of the data.
      stages: Every stage's evidence and bounds. A certificate of stored predictions has none.
      best_stage: The stage with the lowest bound. It may be used in place of the last.
      classifier: "randomized", or "single" for a classifier that always answers the same.
      claims: The guarantees about that classifier. The first is `tightest`, in its loss's units.
      alarms: Evidence that contradicts the certificate. If there is any, do not rely on it.
      ledger: The shares of δ and δ′.
      classes: The names of the classes, by index.
      confusion: The certified classifier's outcomes on its evaluation examples, over all draws.
      baseline: How always giving the best single answer does on the same examples.
      unit: The group column, if what is certified is the error on a random row of a new group.
      best_of: The number of runs, this one among them, of which the best may be used.
        `confidence` is the probability that all of them hold, and `delta` this run's part alone.
      untouched: The bound on the model's given weights, if they were tested.
      rules: For each aim that chose a threshold, how to decide; or that it was missed.
      model_file: The name and SHA-256 of the file that the user says gave stored predictions.
      margin: For two columns of stored predictions, by how much the first model may be worse.
      verdict: Whether it is "not_worse" by that margin, "worse", or "undecided"; None without one.
      assumptions: What is taken on trust, in sentences.
      files: The SHA-256 of every file of the run directory that the statement rests on.
    """

    format_version: int = FORMAT_VERSION
    kind: CertificateKind = "run"
    method: str
    delta: float
    delta_mc: float
    confidence: float
    bound: float
    tightest: float
    train_error: float | None
    test_error: float | None
    loss: str
    n: int
    n_reserved: int
    prior_index: int | None = None
    stages: tuple[StageCertificate, ...]
    ledger: tuple[Share, ...]
    mean_network: MeanNetworkBound | None = None
    assumptions: tuple[str, ...]
    fingerprints: dict[str, str]
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    best_stage: int = 0
    classifier: str = "randomized"
    claims: tuple[Claim, ...] = ()
    alarms: tuple[Alarm, ...] = ()
    classes: tuple[str, ...] = ()
    confusion: Confusion | None = None
    baseline: Baseline | None = None
    unit: str | None = None
    best_of: int = 1
    untouched: UntouchedBound | None = None
    rules: tuple[Rule, ...] = ()
    model_file: dict[str, str] | None = None
    margin: float | None = None
    verdict: verdicts.Verdict | None = None

    def __post_init__(self) -> None:
        # Here and not where files are read, since pickles of these formats come this way too.
        if self.format_version < FIRST_FORMAT_WITH_KIND and not self.stages:
            object.__setattr__(self, "kind", "predictions")

    @property
    def is_pass_fail(self) -> bool:
        """Whether it was made from columns of pass or fail, which have no labels and no classes."""
        return self.kind == "predictions" and get_terms(self).loss is None and not self.classes

    def with_margin(self, margin: float | None) -> Self:
        """Returns the certificate with the verdict on its first model against its second.

        The margin is only compared with the bounds, so it may be chosen afterwards.
        """
        if margin is None:
            return self
        leads = self._list_advantages()
        if not leads:
            raise RpbError("--margin compares two models: give two columns, the new one first")
        margin = verdicts.check_margin(margin, get_terms(self))
        verdict = verdicts.decide(leads[0], leads[1], margin)
        return dataclasses.replace(self, margin=margin, verdict=verdict)

    def state_verdict(self) -> list[str]:
        """Returns the sentence after the guarantee, if two models were held against a margin."""
        if self.margin is None:
            return []
        leads = self._list_advantages()
        return [verdicts.state_verdict(self, leads[0], leads[1], self.margin)]

    def _list_advantages(self) -> list[Claim]:
        """Returns the first model's lead over the second and the reverse; none for one model."""
        return [claim for claim in self.claims if claim.metric == "advantage"]

    @property
    def serves_untouched(self) -> bool:
        """Whether the certified classifier is the model as it was given, and not a trained one."""
        return self.untouched is not None and self.untouched.is_certified

    def means_untouched(self, stage: int | None) -> bool:
        """Whether this `stage` argument stands for the untouched model, which is stage 0.

        That is the user's model before any training. None stands for the certified classifier.
        """
        if stage is None:
            return self.serves_untouched
        return stage == 0 and self.untouched is not None

    def guarantee(self, stage: int | None = None) -> str:
        """States in one sentence what is certified of a stage, by default the certified one."""
        if self.kind == "predictions":
            name = f"the model behind {quote_name(self.claims[0].classifier)}"
            if any(rule.class_name is not None for rule in self.rules):
                name += ", with its threshold,"
            return self._state_guarantee(name, self.tightest)
        if self.untouched is not None and self.means_untouched(stage):
            name = f"the {UNTOUCHED} (its weights as given)"
            return self._state_guarantee(name, self.untouched.tightest)
        t = resolve_stage(stage, len(self.stages), self.stages)
        chosen = self.stages[t - 1]
        if chosen.kl is None:
            return self._state_guarantee("the trained network", chosen.tightest)
        classifier = "randomized" if chosen.log_ratio is None else "single"
        return self._state_guarantee(name_stage_classifier(t, classifier), chosen.tightest)

    def _give_advice(self) -> Iterator[str]:
        """Says how to apply the thresholds, and which run and which classifier may be used."""
        met = [rule for rule in self.rules if rule.is_met]
        for rule in met:
            yield str(rule)
        if any(rule.metric == "answered_error" for rule in met):
            yield "The claims that do not speak of abstaining count every row as answered."
        if self.best_of > 1:
            yield (
                f"This is one of {self.best_of} runs of which the best may be used. The stated "
                "confidence is that with which all of them hold."
            )
        if self.untouched is not None:
            yield self._describe_untouched(self.untouched)
        if self._has_lower_earlier_stage() and not self.alarms:
            yield self._describe_best_stage()

    def _describe_untouched(self, untouched: UntouchedBound) -> str:
        """Says whether the given weights or the trained ones are certified, and the other bound."""
        terms = get_terms(self)
        if untouched.is_certified:
            return (
                f"Training did not lower the bound, so the {UNTOUCHED} is what is certified and "
                f"what predicts. It was tested on {len(untouched.evaluate):,} {terms.units}. "
                f"The trained network's bound is {terms.format_bound(self.stages[-1].tightest)} "
                f"(--stage={len(self.stages)})."
            )
        bound = terms.format_bound(untouched.tightest)
        return f"The {UNTOUCHED} was tested too, and its bound is no lower: {bound} (--stage=0)."

    def _has_lower_earlier_stage(self) -> bool:
        """Whether a stage before the last has a lower bound than the certified classifier."""
        is_earlier = 0 < self.best_stage < len(self.stages)
        return is_earlier and self.stages[self.best_stage - 1].tightest < self.tightest

    def _describe_best_stage(self) -> str:
        """Says that an earlier stage has a lower bound, and how to use it in place of the last."""
        t = self.best_stage
        bound = get_terms(self).format_bound(self.stages[t - 1].tightest)
        text = (
            f"Stage {t} has a lower bound, {bound}, and may be used in place of the last "
            f"(predict --stage={t})."
        )
        if len(self.claims) > 1:
            text += " The other claims are not about it."
        return text

    def _tabulate_own_columns(self) -> Rows:
        """Returns a run's columns of the table of stages, the header first."""
        rows: Rows = [("excess", "KL/n", "E_t", "B_t", "tightest", "test")]
        for stage in self.stages:
            kl_per_example = None
            if stage.kl is not None and stage.n_eval:
                kl_per_example = stage.kl / stage.n_eval
            row = (
                format_table_cell(stage.empirical_excess),
                format_table_cell(kl_per_example),
                "-" if stage.excess_bound is None else format_rounded_up(stage.excess_bound),
                format_rounded_up(stage.bound),
                format_rounded_up(stage.tightest),
                format_table_cell(stage.test_error),
            )
            rows.append(row)
        return rows
