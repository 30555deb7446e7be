"""What certificates of every kind share: words, tables and JSON."""

import abc
import dataclasses
import html
import json
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

import msgspec

from rpb_jax.base.arguments import as_whole
from rpb_jax.base.errors import RpbError, printable
from rpb_jax.base.records import to_json
from rpb_jax.certificates import claims
from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import mean_loss
from rpb_jax.certificates.wording import quoted, table_cell, terms_of

Rows = list[tuple[str, ...]]
CertificateKind = Literal["run", "stream", "predictions", "comparison"]

# Certificates of earlier formats do not state their kind, and keep the text that they have.
FIRST_FORMAT_WITH_KIND = 5
_CLAIMS_SHOWN = 40


class BaseCertificate(abc.ABC):
    """How a certificate of any kind is stored and shown."""

    format_version: int
    kind: CertificateKind
    loss: str
    unit: str | None
    confidence: float
    tightest: float
    claims: tuple[Claim, ...]
    alarms: tuple[Alarm, ...]
    assumptions: tuple[str, ...]
    baseline: Baseline | None
    stages: tuple[Any, ...]
    # A stream has no aims, and its claims name no class.
    rules: tuple[Rule, ...] = ()
    classes: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        """A pickle holds the stored text, so that no record inside is named by its module."""
        return _from_json, (type(self), self.to_json())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Released pickles hold the fields themselves, and their parts may not name their terms."""
        vars(self).update(state)
        vars(self).update(vars(self.with_terms()))

    @abc.abstractmethod
    def guarantee(self, stage: int | None = None) -> str:
        """What is certified of a stage, in one sentence."""

    @abc.abstractmethod
    def _advice(self) -> Iterator[str]:
        """Sentences on which run and stage may be used."""

    @abc.abstractmethod
    def _own_columns(self) -> Rows:
        """The columns of `stage_table` that differ between runs and streams, the header first."""

    def statement(self, stage: int | None = None) -> str:
        """Any alarm; what is guaranteed, of which classifier and how surely; and any missed aim.

        Args:
          stage: By default the stage that `tightest` is about.
        """
        ending = [*missed_aims(self), *self.state_verdict()] if stage is None else []
        return " ".join([*map(str, self.alarms), self.guarantee(stage), *ending])

    def state_verdict(self) -> list[str]:
        """The sentence that follows the guarantee, if two models were held against a margin."""
        return []

    def with_doubts(self, causes: Sequence[str]) -> Self:
        """The certificate with an alarm for each of these doubts about its assumptions."""
        raised = (Alarm(kind="assumption", cause=c, **vars(terms_of(self))) for c in causes)  # type: ignore[arg-type]
        alarms = tuple(dict.fromkeys((*self.alarms, *raised)))
        return dataclasses.replace(typing.cast(Any, self), alarms=alarms)

    def with_terms(self) -> Self:
        """The certificate with each part naming its loss and unit, and in that loss's units."""
        terms, replace = terms_of(self), msgspec.structs.replace
        # Unless they name the loss, all claims but the first count wrong answers.
        named = (
            replace(claim, loss=claim.loss if index else terms.loss, unit=terms.unit)
            for index, claim in enumerate(self.claims)
        )
        parts: dict[str, Any] = {
            "claims": tuple(map(claims.in_own_units, named)),
            "alarms": tuple(dataclasses.replace(alarm, **vars(terms)) for alarm in self.alarms),
        }
        if (mean_network := getattr(self, "mean_network", None)) is not None:
            parts["mean_network"] = dataclasses.replace(mean_network, **vars(terms))
        return dataclasses.replace(typing.cast(Any, self), **parts)

    def to_json(self) -> str:
        """The text of `certificate.json`."""
        plain = json.loads(to_json(self))
        # A field that an older file does not have may be absent already.
        for alarm in plain.get("alarms", ()):
            if not alarm.get("cause"):
                alarm.pop("cause", None)
        if self.format_version < FIRST_FORMAT_WITH_KIND:
            plain.pop("kind", None)
            if plain.get("margin") is None:
                plain.pop("margin", None)
                plain.pop("verdict", None)
        return to_json(plain)

    def __str__(self) -> str:
        return self.statement()

    def _repr_html_(self) -> str:
        """For a notebook: the closing words and the table of stages, with all text escaped."""

        def tagged(tag: str, text: str) -> str:
            return f"<{tag}>{html.escape(text)}</{tag}>"

        parts = [
            f"<p>{tagged('strong', line)}</p>" if line == self.guarantee() else tagged("p", line)
            for line in closing_words(self)
        ]
        if table := stage_table(self):
            rows = [
                "".join(tagged("td" if index else "th", cell) for cell in row)
                for index, row in enumerate(table)
            ]
            parts.append(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
            parts += [tagged("p", line) for line in units_note(self)]
        return f"<div>{''.join(parts)}</div>"

    def _guarantee(self, name: str, bound: float) -> str:
        claim = headline(self, bound)
        return claims.guarantee(
            claim, name, self.confidence, self.assumptions, contradicted=bool(self.alarms)
        )


def closing_words(certificate: BaseCertificate) -> list[str]:
    """What a reader must know, as lines: alarms, remarks, claims, the guarantee, missed aims.

    Args:
      certificate: Of a run, a stream, stored predictions or a comparison.
    """
    others = certificate.claims[1:]
    several = len({claim.classifier for claim in others}) > 1
    lines = [
        f"  {printable(claim.classifier)}: {claim}"
        if several and not claim.versus
        else f"  {claim}"
        # A comparison is what two columns were given for, so it is never cut off.
        for index, claim in enumerate(others)
        if index < _CLAIMS_SHOWN or claim.versus
    ]
    if hidden := len(others) - len(lines):
        lines.append(f"  … and {hidden} more, in the certificate's claims and its report.")
    if lines:
        lines.insert(0, "These claims hold together with the guarantee below:")
    if (baseline := certificate.baseline) and baseline.loss is not None:
        terms = terms_of(certificate)
        seen = f"a mean loss of {terms.seen(baseline.error)} on these {terms.units}"
        lines.insert(0, f"Always answering {baseline.label} has {seen}.")
    lines = [*map(str, certificate.alarms), *remarks(certificate), *lines]
    return [
        *lines,
        certificate.guarantee(),
        *missed_aims(certificate),
        *certificate.state_verdict(),
    ]


def missed_aims(certificate: BaseCertificate) -> list[str]:
    """A sentence for each aim that was missed. They come last, where no reader overlooks them."""
    return [str(rule) for rule in certificate.rules if not rule.is_met]


def remarks(certificate: BaseCertificate) -> list[str]:
    """Whether the bound is no better than the baseline, and which run and stage may be used."""
    lines, baseline, terms = [], certificate.baseline, terms_of(certificate)
    if baseline and terms.loss is None and certificate.tightest >= baseline.error:
        lines.append(
            "The certified error is no better than always answering the most frequent class, "
            f"{quoted(baseline.label)}, which errs on {baseline.error:.2%} of these {terms.units}."
        )
    elif baseline and baseline.loss is not None and certificate.tightest >= baseline.error:
        lines.append(f"The certified loss is no better than always answering {baseline.label}.")
    return [*lines, *certificate._advice()]


def stage_table(certificate: BaseCertificate) -> Rows:
    """Every stage's sizes, evidence and bounds as text, the header first; or no rows at all."""
    if not certificate.stages:
        return []
    mean = "error" if terms_of(certificate).loss is None else "loss"
    (header, *rows) = certificate._own_columns()
    return [("t", "n_train", "n_eval", mean, *header)] + [
        (
            *map(str, (t, stage.n_train, stage.n_eval)),
            table_cell(mean_loss(stage.counts, stage.values) if stage.n_eval else None),
            *row,
        )
        for t, (stage, row) in enumerate(zip(certificate.stages, rows, strict=True), 1)
    ]


def units_note(
    certificate: BaseCertificate, figures: str = "The stages' losses and bounds"
) -> list[str]:
    """A line for below the table, if its figures are not in the loss's own units."""
    scale = terms_of(certificate).scale
    return [] if scale == 1 else [f"{figures} are divided by {scale:g}."]


def headline(certificate: BaseCertificate, bound: float | None = None) -> Claim:
    """The claim that `tightest` stands for; or the same claim with another stage's `bound`."""
    if bound is None and certificate.claims:
        return claims.in_own_units(certificate.claims[0])
    upper = certificate.tightest if bound is None else bound
    known = {"n": 0, "estimate": None, "delta": 1 - certificate.confidence, "classifier": ""}
    claim = Claim(metric="error", upper=upper, **known, **vars(terms_of(certificate)))  # type: ignore[arg-type]
    return claims.in_own_units(claim)


def lowest_stage(stages: Sequence[Any]) -> int:
    """The stage with the lowest `tightest`, or 0. Of equals the later wins: it saw more data."""
    return min(range(len(stages), 0, -1), key=lambda t: stages[t - 1].tightest, default=0)


def stage_number(stage: int | None, default: int, stages: Sequence[Any]) -> int:
    """The stage that was asked for, if there is such a one."""
    if as_whole("stage", stage or default) > len(stages):
        raise RpbError(f"there is no stage {stage}: the stages are 1 to {len(stages)}")
    return stage or default


def _from_json(kind: type[BaseCertificate], text: str) -> BaseCertificate:
    """Pickles name this function: it keeps its name, its module and its arguments."""
    return msgspec.json.decode(text, type=kind)
