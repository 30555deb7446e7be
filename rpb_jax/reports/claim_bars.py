"""The picture of the claims, as bars that the template draws.

They are part of the page rather than an image, so that they fit a phone and show any script.
"""

from typing import NamedTuple

from rpb_jax.certificates import Certificate, Claim, StreamCertificate, claims
from rpb_jax.certificates.stated import headline
from rpb_jax.certificates.wording import terms_of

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
    # For a loss: what 1 on its axis is in its own units.
    scale: float | None = None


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
    shown = _BARS_IN_VIEW // len(blocks[0].bars)
    if terms_of(certificate).loss is None and (baseline := certificate.baseline):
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
    blocks: dict[str, dict[str, list[Bar]]] = {}
    about: dict[str, Claim] = {}
    for claim in (headline(certificate), *certificate.claims[1:]):
        ((own_column, value),) = (claim.subgroup or {"": ""}).items()
        if claim.versus is None and own_column == column:
            label = ", ".join(
                filter(None, [column and f"{column} = {value}", claim.classifier * several])
            )
            about[title := claims.heading(claim)] = claim
            blocks.setdefault(title, {}).setdefault(value, []).append(_bar(label, claim))
    return [
        Block(
            title,
            [bar for some in by_value.values() for bar in some],
            more_is_better=about[title].upper is None,
            scale=None if about[title].loss is None else terms_of(about[title]).scale,
        )
        for title, by_value in blocks.items()
    ]


def _bar(label: str, claim: Claim) -> Bar:
    terms = terms_of(claim)
    bound = ((claim.lower or 0.0) if claim.upper is None else claim.upper) / terms.scale
    if claim.estimate is None:
        if bound in (0, 1):
            return Bar(label, "nothing is guaranteed", "no example bears on it", None)
        return Bar(label, claims.verdict(claim), "", None, bound)  # A stream of format 1.
    estimate = claim.estimate / terms.scale
    seen = f"{estimate:.2%} of" if claim.loss is None else f"{terms.seen(estimate)} on"
    count = f"{claim.n:,}" + " groups" * (claim.unit is not None)
    return Bar(label, claims.verdict(claim), f"seen: {seen} {count}", estimate, bound)
