"""What a check on new data found, as a record and as tables for a terminal."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from rpb_jax.base.errors import make_printable
from rpb_jax.base.records import to_json
from rpb_jax.certificates import claims
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.findings import Finding
from rpb_jax.certificates.wording import format_percent, get_terms
from rpb_jax.data import Reading
from rpb_jax.data.encoding.profile import ColumnProfile
from rpb_jax.data.spelling import make_column_key

_COLUMNS_SHOWN = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Check:
    """What `check` returns: what new data showed. Printing it gives the tables and the verdict.

    Attributes:
      alarm: Whether the certificate is contradicted: by a finding, or by an alarm of its own.
      findings: One for each claim; without labels, for those that need none.
      false_alarm_rate: How often the findings hold an alarm although all claims are true.
      reading: The account of how the rows were read. Its `profile` describes their columns.
      training_profile: The same columns in training, if the run recorded them.
      earlier_alarms: The certificate's own alarms, in words.
    """

    alarm: bool
    findings: tuple[Finding, ...]
    false_alarm_rate: float
    reading: Reading
    training_profile: dict[str, ColumnProfile]
    earlier_alarms: tuple[str, ...]

    def to_json(self) -> str:
        """All its fields as JSON, for a program."""
        return to_json(self)

    def __str__(self) -> str:
        """The columns that changed, each claim beside what was seen, and the verdict."""
        paragraphs = [
            _describe_column_changes(self.reading, self.training_profile),
            _tabulate_findings(self.findings),
            [*self.earlier_alarms, self._state_outcome()],
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def _state_outcome(self) -> str:
        """The verdict in words: whether the rows contradict a claim, and what follows."""
        if not self.findings:
            return "Without labels, no claim could be tested."
        contradicted = sum(finding.is_alarm for finding in self.findings)
        if contradicted:
            return (
                f"ALARM: these rows contradict {contradicted} of {len(self.findings)} claims, "
                f"which chance alone does in at most {format_percent(self.false_alarm_rate)} of "
                "checks. Unless the rows were picked, or are not independent, the data have "
                "changed or the certificate's assumptions were false: do not rely on it."
            )
        return (
            "These rows contradict no claim. That proves nothing, and changes no bound. A check "
            "raises a false alarm with a probability of at most "
            f"{format_percent(self.false_alarm_rate)}, which adds up over repeated checks."
        )


class _ShareOfCells(NamedTuple):
    """A share of a column's cells, in the new data and in training. None where it is not known."""

    now: float | None
    in_training: float | None

    @property
    def change(self) -> float:
        return abs((self.now or 0) - (self.in_training or 0))

    def __str__(self) -> str:
        if self.now is None:
            return "-"
        if self.in_training is None:
            return f"{self.now:.1%}"
        return f"{self.now:.1%} ({self.in_training:.1%})"


class _ColumnChange(NamedTuple):
    """One column's missing values, unknown categories and numbers out of training's range."""

    name: str
    missing: _ShareOfCells
    unknown: _ShareOfCells
    outside: _ShareOfCells

    @classmethod
    def between(
        cls, name: str, now: ColumnProfile, training: ColumnProfile | None
    ) -> "_ColumnChange":
        """Pairs a column's shares in the new data with those in training, if they are known."""
        return cls(
            name,
            missing=_ShareOfCells(now.gaps, training.gaps if training else None),
            unknown=_ShareOfCells(now.unknown, training.unknown if training else None),
            outside=_ShareOfCells(now.outside, training.outside if training else None),
        )

    @property
    def largest_change(self) -> float:
        return max(self.missing.change, self.unknown.change, self.outside.change)

    @property
    def is_notable(self) -> bool:
        """Whether it has or had missing or unknown values, or has far more numbers out of range."""
        # The range leaves out training's most extreme rows, so some lie outside it anyway.
        usual_outside = 2 * (self.outside.in_training or 0) + 0.01
        is_far_outside = (self.outside.now or 0) > usual_outside
        return is_far_outside or any(self.missing) or any(self.unknown)


def _describe_column_changes(
    reading: Reading, training_profile: dict[str, ColumnProfile]
) -> list[str]:
    """Lines with a table of the notable columns, the most changed first, and a word on the rest."""
    if not reading.profile:
        return []
    # A profile knows a column by its key, and the reader by the name that the file gives it.
    names = {make_column_key(name): name for kind in reading.columns.values() for name in kind}
    columns = [
        _ColumnChange.between(names.get(key, key), now, training_profile.get(key))
        for key, now in reading.profile.items()
    ]
    notable = [column for column in columns if column.is_notable]
    notable.sort(key=lambda column: column.largest_change, reverse=True)
    shown = notable[:_COLUMNS_SHOWN]

    lines = []
    if shown:
        table = [("missing", "unknown categories", "out of range", "column")]
        for column in shown:
            name = make_printable(column.name)
            table.append((str(column.missing), str(column.unknown), str(column.outside), name))
        lines.append("The columns, with the shares in training in brackets:")
        lines += _align_all_but_last_column(table)
    if len(notable) > len(shown):
        lines.append(f"… and {len(notable) - len(shown):,} more, which changed less.")
    else:
        subject = "No other column" if shown else "No column"
        flaws = "missing values or unknown categories"
        if training_profile:
            flaws += ", or unusually many numbers out of training's range"
        lines.append(f"{subject} has {flaws}.")
    if not training_profile:
        lines.append("No shares or ranges of the training data are at hand to compare with.")
    return lines


def _tabulate_findings(findings: Sequence[Finding]) -> list[str]:
    """The lines of a table with each claim's bound beside what was seen; none without findings."""
    if not findings:
        return []
    has_several_classifiers = len({finding.claim.classifier for finding in findings}) > 1
    table = [("", "certified", "seen", "on", "claim")]
    for finding in findings:
        row = (
            "ALARM" if finding.is_alarm else "",
            _format_certified(finding.claim),
            _format_seen(finding),
            f"{finding.n:,}",
            _name_claim(finding.claim, has_several_classifiers),
        )
        table.append(row)
    return _align_all_but_last_column(table)


def _format_certified(claim: Claim) -> str:
    """The claim's bound with its side, such as "at most 5.23%"."""
    if claim.metric == "advantage" and claim.loss is not None:
        return f"at least {get_terms(claim).format_own_lower(claim.lower or 0.0)}"
    return claims.format_claim_with_side(claim)


def _format_seen(finding: Finding) -> str:
    if finding.seen is None:
        return "-"
    return f"{finding.seen:.2%}" if finding.claim.loss is None else f"{finding.seen:.5g}"


def _name_claim(claim: Claim, names_classifier: bool) -> str:
    """What a claim is about in a few words, with any subgroup."""
    text = claims.write_claim_heading(claim)
    for column, value in (claim.subgroup or {}).items():
        text += f", {column} = {value}"
    if names_classifier:
        text = f"{claim.classifier}: {text}"
    return make_printable(text)


def _align_all_but_last_column(table: Sequence[Sequence[str]]) -> list[str]:
    """The table's lines, aligned right. The last column holds the user's names, of any width."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for *cells, name in table:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths[:-1], strict=True)]
        lines.append("  ".join([*aligned, name]))
    return lines
