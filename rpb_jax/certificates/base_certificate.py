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
from rpb_jax.base.errors import RpbError, make_printable
from rpb_jax.base.records import to_json
from rpb_jax.certificates import claims
from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.asking import Aim
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.evidence import compute_measured_loss
from rpb_jax.certificates.wording import format_percent, format_table_cell, get_terms, quote_name

# A table of texts, the header first.
Rows = list[tuple[str, ...]]
CertificateKind = Literal["run", "stream", "predictions", "comparison"]

# Certificates of earlier formats do not state their kind, and keep the text that they have.
FIRST_FORMAT_WITH_KIND = 5
_CLAIMS_SHOWN = 40
# Phrases of the stored assumptions, each with the words of the same meaning that a reader is shown.
_PLAINER_PHRASES = {
    "the filling of gaps": "the filling of missing values",
    "on which no stage is evaluated": "from which no bound is computed",
}


class BaseCertificate(abc.ABC):
    """How a certificate of any kind is stored and shown.

    Each kind is a frozen dataclass that has the fields below. `Certificate` describes them.
    """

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

    @property
    def is_holdout(self) -> bool:
        """Whether one network was trained and then tested, so that no PAC-Bayes term applies."""
        return len(self.stages) == 1 and self.stages[0].kl is None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        """Pickles the certificate as its JSON, so that no record inside is named by its module."""
        return _from_json, (type(self), self.to_json())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads an earlier release's pickle, whose claims may lack their loss and their unit."""
        vars(self).update(state)
        vars(self).update(vars(self.with_terms()))

    @abc.abstractmethod
    def guarantee(self, stage: int | None = None) -> str:
        """What is certified of a stage, in one sentence."""

    @abc.abstractmethod
    def _give_advice(self) -> Iterator[str]:
        """Sentences on which run and stage may be used."""

    @abc.abstractmethod
    def _tabulate_own_columns(self) -> Rows:
        """The printed table's columns that differ between runs and streams, the header first."""

    def statement(self, stage: int | None = None) -> str:
        """Any alarm; what is guaranteed, of which classifier and how surely; and any missed aim.

        Args:
          stage: By default the stage that `tightest` is about.
        """
        sentences = [*map(str, self.alarms), self.guarantee(stage)]
        if stage is None:
            sentences += state_missed_aims(self)
            sentences += self.state_verdict()
        return " ".join(sentences)

    def state_verdict(self) -> list[str]:
        """The sentence that follows the guarantee, if two models were held against a margin."""
        return []

    def with_doubts(self, causes: Sequence[str]) -> Self:
        """The certificate with an alarm for each of these doubts about its assumptions.

        Each cause is a sentence on something in the data that speaks against an assumption.
        """
        terms = get_terms(self)
        raised = [
            Alarm(kind="assumption", cause=cause, loss=terms.loss, unit=terms.unit)
            for cause in causes
        ]
        without_repeats = tuple(dict.fromkeys((*self.alarms, *raised)))
        return dataclasses.replace(typing.cast(Any, self), alarms=without_repeats)

    def with_terms(self) -> Self:
        """The certificate with its loss and unit copied into its claims, alarms and mean network.

        Each of those is put in words on its own, and so needs both. The unit is the group column,
        or None without groups. Claims on a loss are also converted from [0, 1] to that loss's own
        units.
        """
        terms = get_terms(self)
        own_claims = []
        for index, claim in enumerate(self.claims):
            # Unless they name the loss, all claims but the first count wrong answers.
            loss = terms.loss if index == 0 else claim.loss
            with_terms = msgspec.structs.replace(claim, loss=loss, unit=terms.unit)
            own_claims.append(claims.convert_claim_to_own_units(with_terms))
        parts: dict[str, Any] = {
            "claims": tuple(own_claims),
            "alarms": tuple(dataclasses.replace(alarm, **vars(terms)) for alarm in self.alarms),
        }
        mean_network = getattr(self, "mean_network", None)
        if mean_network is not None:
            parts["mean_network"] = dataclasses.replace(mean_network, **vars(terms))
        return dataclasses.replace(typing.cast(Any, self), **parts)

    def to_json(self) -> str:
        """The text of `certificate.json`, without the empty fields that its format did not have."""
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

    def _repr_html_(self, target: Aim | None = None) -> str:
        """For a notebook: `closing_words` and the table of stages, with all text escaped."""
        parts = []
        for line in closing_words(self, target):
            if line == self.guarantee():
                parts.append(f"<p>{_enclose_in_tag('strong', line)}</p>")
            else:
                parts.append(_enclose_in_tag("p", line))
        table = tabulate_certificate(self)
        if table:
            parts.append(_format_html_table(table))
            parts += [_enclose_in_tag("p", line) for line in state_table_units(self)]
        return f"<div>{''.join(parts)}</div>"

    def _state_guarantee(self, name: str, bound: float) -> str:
        """The sentence that guarantees this bound, in [0, 1], of the classifier with this name."""
        claim = _make_overall_claim(self, bound)
        return claims.state_claim_as_guarantee(
            claim, name, self.confidence, self.assumptions, contradicted=bool(self.alarms)
        )


def closing_words(certificate: BaseCertificate, target: Aim | None = None) -> list[str]:
    """What a reader must know of a certificate, as lines.

    First comes any alarm, or else a target that was met. Then come remarks, the further claims,
    the guarantee, and any aim that was missed.

    Args:
      certificate: Of a run, a stream, stored predictions or a comparison.
      target: A run's target, which its certificate records only if it was missed.
    """
    lines = [str(alarm) for alarm in certificate.alarms]
    lines += state_met_target(certificate, target)
    lines += list_remarks(certificate, target)
    baseline = certificate.baseline
    if baseline and baseline.loss is not None:
        terms = get_terms(certificate)
        lines.append(
            f"Always answering {baseline.label} has a mean loss of "
            f"{terms.format_mean(baseline.error)} on these {terms.units}."
        )
    lines += _state_further_claims(certificate.claims[1:])
    lines.append(certificate.guarantee())
    lines += state_missed_aims(certificate)
    lines += certificate.state_verdict()
    return lines


def state_missed_aims(certificate: BaseCertificate) -> list[str]:
    """A sentence for each aim that was missed. They come last, where no reader overlooks them.

    An aim is a level that the user asked to have certified, such as a coverage of 90%.
    """
    return [str(rule) for rule in certificate.rules if not rule.is_met]


def state_assumptions(certificate: BaseCertificate) -> list[str]:
    """The certificate's assumptions, in words that need no knowledge of stages."""
    sentences = []
    for sentence in certificate.assumptions:
        for stored, shown in _PLAINER_PHRASES.items():
            sentence = sentence.replace(stored, shown)
        sentences.append(sentence)
    return sentences


def state_met_target(certificate: BaseCertificate, target: Aim | None = None) -> list[str]:
    """A line with the claim that meets the target; none if it was missed or there is an alarm.

    A target is a level for a metric of one class, such as its recall. A run passes its own as
    `target`. That of stored predictions is found among their certificate's rules.
    """
    target = target or _find_target_in_rules(certificate)
    if target is None or target.label is None or certificate.alarms:
        return []
    class_name = certificate.classes[target.label]
    for claim in certificate.claims:
        is_about_target = claim.metric == target.metric and claim.class_ == class_name
        if is_about_target and not claim.subgroup and target.is_met_by(claim.bound):
            confidence = format_percent(certificate.confidence)
            return [
                f"The target of {format_percent(target.level)} is met, with {confidence} "
                f"confidence. {claim}"
            ]
    return []


def list_remarks(certificate: BaseCertificate, target: Aim | None = None) -> list[str]:
    """Sentences on whether the bound beats the baseline, and on which run and stage may be used.

    A classifier that met its target has traded error for that on purpose, so its error is not held
    against the baseline.
    """
    advice = list(certificate._give_advice())
    if state_met_target(certificate, target):
        return advice
    return [*_warn_of_baseline(certificate), *advice]


def tabulate_certificate(certificate: BaseCertificate) -> Rows:
    """The sizes, evidence and bounds of a hold-out or of each stage; no rows if it has neither."""
    if not certificate.stages:
        return []
    if certificate.is_holdout:
        return _tabulate_holdout(certificate)
    measured = "error" if get_terms(certificate).loss is None else "loss"
    own_header, *own_rows = certificate._tabulate_own_columns()
    table = [("t", "n_train", "n_eval", measured, *own_header)]
    for t, (stage, own_cells) in enumerate(zip(certificate.stages, own_rows, strict=True), 1):
        mean = compute_measured_loss(stage.counts, stage.values) if stage.n_eval else None
        table.append(
            (str(t), str(stage.n_train), str(stage.n_eval), format_table_cell(mean), *own_cells)
        )
    return table


def state_table_units(certificate: BaseCertificate) -> list[str]:
    """A line for below `tabulate_certificate`, if that is not in the loss's own units."""
    if certificate.is_holdout:
        return []
    return state_scaling(certificate, "The stages' losses and bounds")


def state_scaling(certificate: BaseCertificate, figures: str) -> list[str]:
    """A line that says by what these `figures`, in [0, 1], were divided; or none if by 1."""
    scale = get_terms(certificate).scale
    return [] if scale == 1 else [f"{figures} are divided by {scale:g}."]


def get_headline_claim(certificate: BaseCertificate) -> Claim:
    """The claim on the overall error or loss, which `tightest` stands for, in its own units."""
    if certificate.claims:
        return claims.convert_claim_to_own_units(certificate.claims[0])
    return _make_overall_claim(certificate, certificate.tightest)


def find_best_stage(stages: Sequence[Any]) -> int:
    """The stage with the lowest `tightest`, counted from 1; or 0 if there is no stage.

    Of equals the later wins, since it saw more data.
    """
    latest_first = range(len(stages), 0, -1)
    return min(latest_first, key=lambda t: stages[t - 1].tightest, default=0)


def resolve_stage(stage: int | None, default: int, stages: Sequence[Any]) -> int:
    """The stage that was asked for, or `default` for None or 0. Refuses one that does not exist."""
    chosen = stage or default
    if as_whole("stage", chosen) > len(stages):
        raise RpbError(f"there is no stage {stage}: the stages are 1 to {len(stages)}")
    return chosen


def _make_overall_claim(certificate: BaseCertificate, bound: float) -> Claim:
    """A claim that the error or loss is at most `bound`, in [0, 1], only to be put in words."""
    terms = get_terms(certificate)
    claim = Claim(
        metric="error",
        upper=bound,
        n=0,
        estimate=None,
        delta=1 - certificate.confidence,
        classifier="",
        loss=terms.loss,
        unit=terms.unit,
    )
    return claims.convert_claim_to_own_units(claim)


def _find_target_in_rules(certificate: BaseCertificate) -> Aim | None:
    """The target that a rule says was met. Of all aims, only a target names a class."""
    for rule in certificate.rules:
        if rule.is_met and rule.class_name is not None:
            return Aim(rule.metric, rule.level, certificate.classes.index(rule.class_name))
    return None


def _tabulate_holdout(certificate: BaseCertificate) -> Rows:
    """One row on the trained network, in the loss's own units, with any test set's result."""
    (stage,) = certificate.stages
    terms = get_terms(certificate)
    measured = "error" if terms.loss is None else "loss"
    cells = {
        "n_train": str(stage.n_train),
        "n_eval": str(stage.n_eval),
        measured: terms.format_mean(compute_measured_loss(stage.counts, stage.values)),
        "bound": terms.format_bound(stage.tightest),
    }
    if stage.test_error is not None:
        cells["test"] = terms.format_mean(stage.test_error)
    return [tuple(cells.keys()), tuple(cells.values())]


def _warn_of_baseline(certificate: BaseCertificate) -> list[str]:
    """A sentence if the bound is no better than always giving the best single answer; or none."""
    baseline = certificate.baseline
    if baseline is None or certificate.tightest < baseline.error:
        return []
    terms = get_terms(certificate)
    if terms.loss is None:
        return [
            "The certified error is no better than always answering the most frequent class, "
            f"{quote_name(baseline.label)}, which errs on {baseline.error:.2%} of these "
            f"{terms.units}."
        ]
    if baseline.loss is not None:
        return [f"The certified loss is no better than always answering {baseline.label}."]
    return []


def _state_further_claims(further: Sequence[Claim]) -> list[str]:
    """A heading and an indented line for each claim, up to `_CLAIMS_SHOWN`; or no lines at all."""
    if not further:
        return []
    has_several_classifiers = len({claim.classifier for claim in further}) > 1
    lines = []
    for index, claim in enumerate(further):
        if claim.versus:  # A comparison is what two columns were given for: it is never cut off.
            lines.append(f"  {claim}")
        elif index < _CLAIMS_SHOWN:
            owner = f"{make_printable(claim.classifier)}: " if has_several_classifiers else ""
            lines.append(f"  {owner}{claim}")
    hidden = len(further) - len(lines)
    if hidden:
        lines.append(f"  … and {hidden} more, in the certificate's claims and its report.")
    return ["These claims hold together with the guarantee below:", *lines]


def _format_html_table(table: Rows) -> str:
    """The rows as an HTML table whose header is the first row, with all text escaped."""
    rows = []
    for index, row in enumerate(table):
        tag = "th" if index == 0 else "td"
        cells = "".join(_enclose_in_tag(tag, cell) for cell in row)
        rows.append(f"<tr>{cells}</tr>")
    return f"<table>{''.join(rows)}</table>"


def _enclose_in_tag(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _from_json(kind: type[BaseCertificate], text: str) -> BaseCertificate:
    """Pickles name this function: it keeps its name, its module and its arguments."""
    return msgspec.json.decode(text, type=kind)
