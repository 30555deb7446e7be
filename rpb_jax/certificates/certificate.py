"""The certificate, as it is stored, and its wording."""

import abc
import dataclasses
import typing
from collections.abc import Sequence
from typing import Any, Self

import msgspec

from rpb_jax.certificates import checks, claims
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.evidence import Counts
from rpb_jax.certificates.ledger import Share
from rpb_jax.certificates.plan import Reference, Span
from rpb_jax.certificates.wording import ZERO_ONE, Terms, Worded, classifier_name, percent, quoted
from rpb_jax.errors import RpbError, encodable
from rpb_jax.files import FORMAT_VERSION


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
      log_ratio: What a single network pays in place of the KL.
      loss_bets: The plan's bets on the loss, if it has any.
      excess_bets: Its bets on the excess loss, likewise.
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


@dataclasses.dataclass(frozen=True)
class MeanNetworkBound(Worded):
    """A separate statement: a test-set bound on the network of the posterior's mean weights."""

    n_test: int
    test_error: float
    bound: float
    confidence: float

    def statement(self) -> str:
        """The statement in words."""
        terms = self._terms
        return (
            "The network of mean weights is not the certified classifier. As a separate statement "
            f"at {percent(self.confidence)} confidence, its {terms.measured} of "
            f"{terms.seen(self.test_error)} on {self.n_test} test {terms.units} bounds its own "
            f"true {terms.noun} by {terms.at_most(self.bound)}{terms.weighing}."
        )


class Stated(abc.ABC):
    """How the certificates of runs and of streams are stored and shown."""

    format_version: int
    loss: str
    unit: str | None
    confidence: float
    tightest: float
    claims: tuple[Claim, ...]
    alarms: tuple[Alarm, ...]

    def __post_init__(self) -> None:
        if self.format_version < 3:  # Its parts were stored without their loss and unit.
            vars(self).update(_parts_with_terms(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @abc.abstractmethod
    def guarantee(self, stage: int | None = None) -> str:
        """What is certified of a stage, in one sentence."""

    def statement(self, stage: int | None = None) -> str:
        """Any alarm, then what is guaranteed, of which classifier and at what confidence.

        Args:
          stage: By default the stage that `tightest` is about.
        """
        return " ".join([*map(str, self.alarms), self.guarantee(stage)])

    def to_json(self) -> str:
        """The text of `certificate.json`."""
        plain = msgspec.to_builtins(self, enc_hook=_python_scalar)
        if self.format_version < 3:
            plain.pop("best_of", None)
            for part in (*plain["claims"], *plain["alarms"], plain.get("mean_network")):
                for name in ("loss", "unit") if part else ():
                    del part[name]
        return to_json(plain)

    def __str__(self) -> str:
        return self.statement()

    def _repr_html_(self) -> str:
        from rpb_jax.certificates.summary import as_html  # That module imports this one.

        return as_html(typing.cast(Any, self))

    def _guarantee(self, name: str, bound: float) -> str:
        claim = headline(self, bound)
        return claims.guarantee(claim, name, self.confidence, contradicted=bool(self.alarms))

    def _worded(self) -> Self:
        """The certificate in today's format, in which each part names its own loss and unit."""
        parts = _parts_with_terms(self)
        parts["claims"] = tuple(map(claims.in_own_units, parts["claims"]))
        return dataclasses.replace(typing.cast(Any, self), format_version=FORMAT_VERSION, **parts)


def terms_of(certificate: Stated) -> Terms:
    """What a certificate's `tightest`, and the bounds of its stages, are about."""
    return Terms(None if certificate.loss == ZERO_ONE else certificate.loss, certificate.unit)


def headline(certificate: Stated, bound: float | None = None) -> Claim:
    """The claim that `tightest` stands for; or the same claim with another stage's `bound`."""
    if bound is None and certificate.claims:
        return claims.in_own_units(certificate.claims[0])
    upper = certificate.tightest if bound is None else bound
    known = {"n": 0, "estimate": None, "delta": 1 - certificate.confidence, "classifier": ""}
    claim = Claim(metric="error", upper=upper, **known, **vars(terms_of(certificate)))  # type: ignore[arg-type]
    return claims.in_own_units(claim)


def in_format(certificate: Any, version: int) -> Any:
    """A recomputed certificate as a release that wrote this format stated it."""
    stated = list(certificate.claims)
    if version < 3 and stated and (first := stated[0]).metric == "loss":
        estimate = first.estimate and first.estimate / terms_of(certificate).scale
        stated[0] = msgspec.structs.replace(
            first, metric="error", upper=certificate.tightest, estimate=estimate
        )
    return dataclasses.replace(certificate, format_version=version, claims=tuple(stated))


def _parts_with_terms(certificate: Stated) -> dict[str, Any]:
    terms = terms_of(certificate)
    parts: dict[str, Any] = {
        # All claims but the first count wrong answers, whatever the loss is.
        "claims": tuple(
            msgspec.structs.replace(claim, loss=None if index else terms.loss, unit=terms.unit)
            for index, claim in enumerate(certificate.claims)
        ),
        "alarms": tuple(dataclasses.replace(alarm, **vars(terms)) for alarm in certificate.alarms),
    }
    if (mean_network := getattr(certificate, "mean_network", None)) is not None:
        parts["mean_network"] = dataclasses.replace(mean_network, **vars(terms))
    return parts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certificate(Stated):
    """With probability `confidence`, all claims and the bounds of all stages hold together.

    Attributes:
      tightest: The certified error of the last stage, or its expected loss as a part of 1.
      bound: That stage's B_T, which is never lower.
      test_error: Its error on the test set. It is no guarantee.
      stages: Every stage's evidence and bounds. A certificate of stored predictions has none.
      best_stage: The stage with the lowest bound. It may be used in place of the last.
      classifier: "randomized", or "single" for a classifier that always answers the same.
      claims: The guarantees about the last stage. The first is `tightest`, in its loss's units.
      alarms: Evidence that contradicts the certificate. If there is any, do not rely on it.
      ledger: The shares of δ and δ′.
      classes: The names of the classes, by index.
      confusion: The last stage's outcomes on its evaluation examples, over all draws.
      baseline: The error of always answering the most frequent class, on the same examples.
      unit: The group column, if what is certified is the error on a random row of a new group.
      best_of: The number of runs, this one among them, of which the best may be used.
        `confidence` is the probability that all of them hold, and `delta` this run's part alone.
      assumptions: What is taken on trust, in sentences.
      files: The SHA-256 of every file of the run directory that the statement rests on.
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
    best_stage: int = 0
    classifier: str = "randomized"
    claims: tuple[Claim, ...] = ()
    alarms: tuple[Alarm, ...] = ()
    classes: tuple[str, ...] = ()
    confusion: Confusion | None = None
    baseline: Baseline | None = None
    unit: str | None = None
    best_of: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        # Format 1 did not store it.
        object.__setattr__(self, "best_stage", self.best_stage or lowest_stage(self.stages))

    def guarantee(self, stage: int | None = None) -> str:
        """What is certified of a stage, by default the last, in one sentence."""
        if not self.stages:
            name, bound = f"the model behind {quoted(self.claims[0].classifier)}", self.tightest
        else:
            t = stage_number(stage, len(self.stages), self.stages)
            is_fitted, bound = self.stages[t - 1].kl is None, self.stages[t - 1].tightest
            kind = "randomized" if self.stages[t - 1].log_ratio is None else "single"
            name = "the trained network" if is_fitted else classifier_name(t, kind)
        return self._guarantee(name, bound)


def lowest_stage(stages: Sequence[Any]) -> int:
    """The stage with the lowest `tightest`, or 0. Of equals the later wins: it saw more data."""
    return min(range(len(stages), 0, -1), key=lambda t: stages[t - 1].tightest, default=0)


def stage_number(stage: int | None, default: int, stages: Sequence[Any]) -> int:
    """The stage that was asked for, if there is such a one."""
    if checks.whole("stage", stage or default) > len(stages):
        raise RpbError(f"there is no stage {stage}: the stages are 1 to {len(stages)}")
    return stage or default


def to_json(record: object) -> str:
    """Dataclasses and plain data as indented JSON. NumPy's scalars count as Python's."""
    plain = _encodable(msgspec.to_builtins(record, enc_hook=_python_scalar))
    return msgspec.json.format(msgspec.json.encode(plain), indent=1).decode() + "\n"


def _python_scalar(scalar: Any) -> Any:
    return scalar.item()


def _encodable(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {_encodable(key): _encodable(value) for key, value in plain.items()}
    if isinstance(plain, list | tuple):
        return list(map(_encodable, plain))
    return encodable(plain) if isinstance(plain, str) else plain
