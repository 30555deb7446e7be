"""What the certificates of runs, streams and stored predictions share: words, tables and JSON."""

import abc
import dataclasses
import html
import itertools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Self

import msgspec

from rpb_jax.arguments import as_whole
from rpb_jax.certificates import claims
from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import mean_loss
from rpb_jax.certificates.wording import quoted, table_cell, terms_of
from rpb_jax.errors import RpbError, encodable, printable
from rpb_jax.formats import FORMATS, PRESENT, Format

Rows = list[tuple[str, ...]]

_CLAIMS_SHOWN = 40
_WORDED_PARTS = ("mean_network", "baseline")


class Stated(abc.ABC):
    """How the certificates of runs and of streams are stored and shown."""

    format_version: int
    loss: str
    unit: str | None
    confidence: float
    tightest: float
    claims: tuple[Claim, ...]
    alarms: tuple[Alarm, ...]
    baseline: Baseline | None
    stages: tuple[Any, ...]
    # A stream has no aims, and its claims name no class.
    rules: tuple[Rule, ...] = ()
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.format_version not in FORMATS:
            raise RpbError(f"this release knows no format version {self.format_version}")
        if not FORMATS[self.format_version].states_terms:
            vars(self).update(_parts_with_terms(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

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
        missed = missed_aims(self) if stage is None else []
        return " ".join([*map(str, self.alarms), self.guarantee(stage), *missed])

    def _doubted(self, causes: Sequence[str]) -> Self:
        """The certificate with an alarm for each of these doubts about its assumptions."""
        raised = (Alarm(kind="assumption", cause=c, **vars(terms_of(self))) for c in causes)  # type: ignore[arg-type]
        alarms = tuple(dict.fromkeys((*self.alarms, *raised)))
        return dataclasses.replace(typing.cast(Any, self), alarms=alarms)

    def to_json(self) -> str:
        """The text of `certificate.json`."""
        plain = msgspec.to_builtins(self, enc_hook=_python_scalar)
        for alarm in (alarm for alarm in plain["alarms"] if not alarm.get("cause")):
            alarm.pop("cause", None)  # A stream's checksum is of this text, as it was written.
        if not FORMATS[self.format_version].states_terms:
            # A stream's checksum is of this text, so it must be what that release wrote.
            parts = [*plain["claims"], *plain["alarms"], *map(plain.get, _WORDED_PARTS)]
            for names, records in (
                (("loss", "unit"), parts),
                (("best_of", "untouched", "keeps_values"), [plain, plain.get("budget")]),
                (("rules", "model_file"), [plain]),
                (("values", "held_out_values"), plain["stages"]),
            ):
                for record, name in itertools.product(filter(None, records), names):
                    record.pop(name, None)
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
        return claims.guarantee(claim, name, self.confidence, contradicted=bool(self.alarms))

    def _worded(self) -> Self:
        """The certificate in today's format, in which each part names its own loss and unit."""
        parts = _parts_with_terms(self)
        parts["claims"] = tuple(map(claims.in_own_units, parts["claims"]))
        return dataclasses.replace(typing.cast(Any, self), format_version=PRESENT.version, **parts)


def closing_words(certificate: Stated) -> list[str]:
    """What a reader must know, as lines: alarms, remarks, claims, the guarantee, missed aims.

    Args:
      certificate: Of a run, a stream or stored predictions.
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
    return [*lines, certificate.guarantee(), *missed_aims(certificate)]


def missed_aims(certificate: Stated) -> list[str]:
    """A sentence for each aim that was missed. They come last, where no reader overlooks them."""
    return [str(rule) for rule in certificate.rules if not rule.is_met]


def remarks(certificate: Stated) -> list[str]:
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


def stage_table(certificate: Stated) -> Rows:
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


def units_note(certificate: Stated, figures: str = "The stages' losses and bounds") -> list[str]:
    """A line for below the table, if its figures are not in the loss's own units."""
    scale = terms_of(certificate).scale
    return [] if scale == 1 else [f"{figures} are divided by {scale:g}."]


def headline(certificate: Stated, bound: float | None = None) -> Claim:
    """The claim that `tightest` stands for; or the same claim with another stage's `bound`."""
    if bound is None and certificate.claims:
        return claims.in_own_units(certificate.claims[0])
    upper = certificate.tightest if bound is None else bound
    known = {"n": 0, "estimate": None, "delta": 1 - certificate.confidence, "classifier": ""}
    claim = Claim(metric="error", upper=upper, **known, **vars(terms_of(certificate)))  # type: ignore[arg-type]
    return claims.in_own_units(claim)


def in_format(certificate: Any, format: Format) -> Any:
    """A recomputed certificate as a release that wrote this format stated it."""
    stated = list(certificate.claims)
    if not format.states_terms and stated and (first := stated[0]).metric == "loss":
        estimate = first.estimate and first.estimate / terms_of(certificate).scale
        stated[0] = msgspec.structs.replace(
            first, metric="error", upper=certificate.tightest, estimate=estimate
        )
    return dataclasses.replace(certificate, format_version=format.version, claims=tuple(stated))


def lowest_stage(stages: Sequence[Any]) -> int:
    """The stage with the lowest `tightest`, or 0. Of equals the later wins: it saw more data."""
    return min(range(len(stages), 0, -1), key=lambda t: stages[t - 1].tightest, default=0)


def stage_number(stage: int | None, default: int, stages: Sequence[Any]) -> int:
    """The stage that was asked for, if there is such a one."""
    if as_whole("stage", stage or default) > len(stages):
        raise RpbError(f"there is no stage {stage}: the stages are 1 to {len(stages)}")
    return stage or default


def to_json(record: object) -> str:
    """Dataclasses and plain data as indented JSON. NumPy's scalars count as Python's."""
    plain = _encodable(msgspec.to_builtins(record, enc_hook=_python_scalar))
    return msgspec.json.format(msgspec.json.encode(plain), indent=1).decode() + "\n"


def _parts_with_terms(certificate: Stated) -> dict[str, Any]:
    terms = terms_of(certificate)
    parts: dict[str, Any] = {
        # Unless they name the loss, all claims but the first count wrong answers.
        "claims": tuple(
            msgspec.structs.replace(
                claim, loss=claim.loss if index else terms.loss, unit=terms.unit
            )
            for index, claim in enumerate(certificate.claims)
        ),
        "alarms": tuple(dataclasses.replace(alarm, **vars(terms)) for alarm in certificate.alarms),
    }
    if (mean_network := getattr(certificate, "mean_network", None)) is not None:
        parts["mean_network"] = dataclasses.replace(mean_network, **vars(terms))
    return parts


def _python_scalar(scalar: Any) -> Any:
    return scalar.item()


def _encodable(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {_encodable(key): _encodable(value) for key, value in plain.items()}
    if isinstance(plain, list | tuple):
        return list(map(_encodable, plain))
    return encodable(plain) if isinstance(plain, str) else plain
