"""What a check on new data found, as a record and as tables for a terminal."""

import dataclasses
from collections.abc import Iterator, Sequence

from rpb_jax.base.errors import printable
from rpb_jax.base.records import to_json
from rpb_jax.certificates import claims
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.findings import Finding
from rpb_jax.certificates.wording import percent, terms_of
from rpb_jax.data import Reading
from rpb_jax.data.encoding.profile import ColumnProfile

_COLUMNS_SHOWN = 30
_SHARES = {"gaps": "gaps", "unknown": "unknown categories", "outside": "out of range"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """What new data showed. Printing it gives the tables and the verdict.

    Attributes:
      alarm: Whether the certificate is contradicted: by a finding, or by an alarm of its own.
      findings: One for each claim; without labels, for those that need none.
      false_alarm_rate: How often the findings hold an alarm although all claims are true.
      reading: What was understood of the rows. Its `profile` describes their columns.
      training_profile: The same columns in training, if the run recorded them.
      earlier_alarms: The certificate's own, in words.
    """

    alarm: bool
    findings: tuple[Finding, ...]
    false_alarm_rate: float
    reading: Reading
    training_profile: dict[str, ColumnProfile]
    earlier_alarms: tuple[str, ...]

    def to_json(self) -> str:
        """All its fields, for a program."""
        return to_json(self)

    def __str__(self) -> str:
        parts = self._columns(), self._claims(), [*self.earlier_alarms, self._verdict()]
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def _claims(self) -> Iterator[str]:
        rows = [("", "certified", "seen", "on", "claim")] if self.findings else []
        several = len({finding.claim.classifier for finding in self.findings}) > 1
        for finding in self.findings:
            claim, seen = finding.claim, finding.seen
            shown = "-" if seen is None else f"{seen:.2%}" if claim.loss is None else f"{seen:.5g}"
            about = _about(claim, several)
            rows.append(("ALARM" * finding.is_alarm, _bound(claim), shown, f"{finding.n:,}", about))
        return _aligned(rows)

    def _columns(self) -> Iterator[str]:
        def shares(name: str, field: str) -> tuple[float | None, float | None]:
            before = getattr(self.training_profile.get(name), field, None)
            return getattr(self.reading.profile[name], field), before

        def change(name: str) -> float:
            return max(
                abs((now or 0) - (was or 0)) for now, was in (shares(name, f) for f in _SHARES)
            )

        def cell(now: float | None, was: float | None) -> str:
            return "-" if now is None else f"{now:.1%}" + ("" if was is None else f" ({was:.1%})")

        def is_notable(name: str) -> bool:
            # The range leaves out training's most extreme rows, so some lie outside it anyway.
            now, was = shares(name, "outside")
            is_further = (now or 0) > 2 * (was or 0) + 0.01
            return is_further or any((*shares(name, "gaps"), *shares(name, "unknown")))

        notable = list(filter(is_notable, self.reading.profile))
        shown = sorted(notable, key=change, reverse=True)[:_COLUMNS_SHOWN]
        if shown:
            yield "The columns, with the shares in training in brackets:"
            rows = [(*(cell(*shares(name, f)) for f in _SHARES), printable(name)) for name in shown]
            yield from _aligned([(*_SHARES.values(), "column"), *rows])
        if len(notable) > len(shown):
            yield f"… and {len(notable) - len(shown):,} more, which changed less."
        elif self.reading.profile:
            ranges = ", or unusually many numbers out of training's range" * bool(
                self.training_profile
            )
            yield f"No {'other ' * bool(shown)}column has gaps or unknown categories{ranges}."
        if self.reading.profile and not self.training_profile:
            yield "No shares or ranges of the training data are at hand to compare with."

    def _verdict(self) -> str:
        if not self.findings:
            return "Without labels, no claim could be tested."
        if count := sum(finding.is_alarm for finding in self.findings):
            return (
                f"ALARM: these rows contradict {count} of {len(self.findings)} claims, which "
                f"chance alone does in at most {percent(self.false_alarm_rate)} of checks. Unless "
                "the rows were picked, or are not independent, the data have changed or the "
                "certificate's assumptions were false: do not rely on it."
            )
        return (
            "These rows contradict no claim. That proves nothing, and changes no bound. A check "
            f"raises a false alarm with a probability of at most {percent(self.false_alarm_rate)}, "
            "which adds up over repeated checks."
        )


def _bound(claim: Claim) -> str:
    if claim.metric == "advantage" and claim.loss is not None:
        return f"at least {terms_of(claim).at_least(claim.lower or 0.0)}"
    return claims.verdict(claim)


def _about(claim: Claim, is_named: bool) -> str:
    where = "".join(f", {column} = {value}" for column, value in (claim.subgroup or {}).items())
    text = claims.heading(claim) + where
    return printable(f"{claim.classifier}: {text}" if is_named else text)


def _aligned(rows: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """Lines in which every column but the last, which holds the user's names, is aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    return ("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)
