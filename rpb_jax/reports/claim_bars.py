"""The picture of the claims, as bars that the template draws.

They are part of the page rather than an image, so that they fit a phone and show any script.
"""

from typing import NamedTuple

from rpb_jax.certificates import Certificate, Claim, StreamCertificate
from rpb_jax.certificates.wording import percent_down, percent_up, rounded_up

_TITLES = {
    "error": "Wrong answers",
    "balanced_error": "Wrong answers, every class weighing the same (balanced error)",
    "recall": 'Cases of "{}" that it finds (recall)',
    "precision": 'Answers "{}" that are right (precision)',
    "false_positive_rate": 'Other cases that it takes for "{}" (false positives)',
}
_AXIS_ENDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# More bars than this are folded away, so that the first screen stays one.
_BARS_IN_VIEW = 8


class Bar(NamedTuple):
    """A claim, drawn as long as its bound. The baseline has only an estimate."""

    label: str
    verdict: str
    seen: str
    estimate: float | None
    bound: float = 0


class Block(NamedTuple):
    """The bars of one quantity. `more_is_better` holds for recall and precision."""

    title: str
    bars: list[Bar]
    more_is_better: bool = False
    is_percent: bool = True


class Part(NamedTuple):
    """The blocks of all examples, or those within the subgroups of one column."""

    title: str
    blocks: list[Block]
    is_open: bool

    @property
    def end(self) -> float:
        """Where the axis of all rates of mistakes ends, so that their lengths can be compared."""
        bars = [bar for block in self.blocks if not block.more_is_better for bar in block.bars]
        largest = max((max(bar.bound, bar.estimate or 0) for bar in bars), default=1)
        return next((end for end in _AXIS_ENDS if largest <= end), 1.0)


def overall(certificate: Certificate | StreamCertificate) -> list[Part]:
    """The claims about all examples: those on the first screen, and any that are folded away."""
    blocks = _blocks(certificate)
    if certificate.loss != "zero_one" or not blocks:
        blocks[:1] = [_headline(certificate)]
    shown = _BARS_IN_VIEW // len(blocks[0].bars)
    if certificate.loss == "zero_one" and (baseline := certificate.baseline):
        label = f'always answering "{baseline.label}"'
        blocks[0].bars.append(Bar(label, "", f"seen: {baseline.error:.2%}", baseline.error))
    rest = blocks[shown:]
    folded = [Part(f"More claims: {_count(rest):,}", rest, False)] if rest else []
    return [Part("", blocks[:shown], True), *folded]


def within_subgroups(certificate: Certificate | StreamCertificate) -> list[Part]:
    """The claims within the subgroups, column by column."""
    parts = []
    for column in dict.fromkeys(key for c in certificate.claims for key in c.subgroup or ()):
        count = _count(blocks := _blocks(certificate, column))
        parts.append(Part(f'By "{column}": {count:,} claims', blocks, count <= 3 * _BARS_IN_VIEW))
    return parts


def _count(blocks: list[Block]) -> int:
    return sum(len(block.bars) for block in blocks)


def _blocks(certificate: Certificate | StreamCertificate, column: str = "") -> list[Block]:
    """One block for each metric and class, with a bar for each classifier and value of `column`."""
    several = len({claim.classifier for claim in certificate.claims}) > 1
    bars: dict[tuple[str, str | None], dict[str, list[Bar]]] = {}
    for claim in certificate.claims:
        ((own_column, value),) = (claim.subgroup or {"": ""}).items()
        if claim.versus is None and own_column == column:
            label = ", ".join(
                filter(None, [column and f"{column} = {value}", claim.classifier * several])
            )
            by_value = bars.setdefault((claim.metric, claim.class_), {})
            by_value.setdefault(value, []).append(_bar(label, claim))
    return [
        Block(
            _TITLES[metric].format(name),
            [bar for some in by_value.values() for bar in some],
            more_is_better=metric in ("recall", "precision"),
        )
        for (metric, name), by_value in bars.items()
    ]


def _bar(label: str, claim: Claim) -> Bar:
    if claim.estimate is None:
        return Bar(label, "nothing is guaranteed", "no example bears on it", None)
    if (bound := claim.upper) is not None:
        verdict = f"at most {percent_up(bound)}"
    else:
        bound = claim.lower or 0.0
        verdict = f"at least {percent_down(bound)}"
    seen = f"seen: {claim.estimate:.2%} of {claim.n:,}"
    return Bar(label, verdict, seen, claim.estimate, bound)


def _headline(certificate: Certificate | StreamCertificate) -> Block:
    """The certified bound, where it is of another loss or an earlier format stored no claim."""
    bound = certificate.tightest
    estimate = certificate.claims[0].estimate if certificate.claims else None
    title, verdict = _TITLES["error"], percent_up(bound)
    if certificate.loss != "zero_one":
        title, verdict = f"Expected loss ({certificate.loss})", rounded_up(bound)
    seen = "" if estimate is None else f"seen: {estimate:.4f}"
    bar = Bar("", f"at most {verdict}", seen, estimate, bound)
    return Block(title, [bar], is_percent=certificate.loss == "zero_one")
