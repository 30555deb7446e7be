"""The certificate, as it is stored, and its wording."""

import dataclasses
import decimal

import msgspec

from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.ledger import Share
from rpb_jax.certificates.plan import Reference, Span

FORMAT_VERSION = 1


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
      bound: B_t, at the plan's γ.
      tightest: The bound from the same evidence at the best γ.
      test_error: The posterior's error on the test set. It is no guarantee.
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


@dataclasses.dataclass(frozen=True)
class MeanNetworkBound:
    """A separate statement: a test-set bound on the network of the posterior's mean weights."""

    n_test: int
    test_error: float
    bound: float
    confidence: float

    def statement(self) -> str:
        """The statement in words."""
        percent = _percent(self.confidence)
        return (
            f"The network of mean weights is not the certified classifier. As a separate statement "
            f"at {percent} confidence, its error of {self.test_error:.4f} on {self.n_test} test "
            f"examples bounds its own true error by {rounded_up(self.bound)}."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certificate:
    """With probability `confidence`, every stage's true error is at most its bounds.

    `bound`, `tightest` and `test_error` repeat those of the certified stage, the last one.
    `files` holds the SHA-256 of every file of the run directory that the statement rests on.
    """

    format_version: int = FORMAT_VERSION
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

    def to_json(self) -> str:
        """The text of `certificate.json`."""
        return to_json(self)

    def statement(self, stage: int | None = None) -> str:
        """What is guaranteed, of which classifier and at what confidence, in one sentence."""
        t = stage or len(self.stages)
        certified = self.stages[t - 1]
        classifier = "the trained network" if certified.kl is None else randomized_classifier(t)
        return guarantee(classifier, certified.tightest, self.confidence, self.loss)

    def __str__(self) -> str:
        return self.statement()


def to_json(record: object) -> str:
    """Dataclasses and plain data as indented JSON. NumPy's scalars count as Python's."""
    compact = msgspec.json.encode(record, enc_hook=lambda scalar: scalar.item())
    return msgspec.json.format(compact, indent=1).decode() + "\n"


def randomized_classifier(t: int) -> str:
    """Names π_t in a sentence."""
    return f"the randomized classifier of stage {t} (fresh weights for every prediction)"


def guarantee(classifier: str, bound: float, confidence: float, loss: str = "zero_one") -> str:
    """The sentence that states a bound, rounded so that it claims no more than was shown."""
    risk = "error rate" if loss == "zero_one" else f"expected loss ({loss})"
    return (
        f"With {_percent(confidence)} confidence, {classifier} has a true {risk} of at most "
        f"{rounded_up(bound)} on new examples from the same distribution."
    )


def rounded_up(bound: float) -> str:
    """An upper bound to four decimals: rounding to the nearest could print a false one."""
    return str(decimal.Decimal(bound).quantize(decimal.Decimal("0.0001"), decimal.ROUND_CEILING))


def _percent(confidence: float) -> str:
    return f"{(decimal.Decimal(str(confidence)) * 100).normalize():f}%"
