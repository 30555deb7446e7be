"""A certificate's claims as bars, grouped by what they measure.

Bars are part of the page rather than an image, so that they fit a phone and show any script.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rpb_jax.certificates import Claim, claims
from rpb_jax.certificates.base_certificate import get_headline_claim
from rpb_jax.certificates.wording import get_terms
from rpb_jax.reports.subject import SubjectCertificate

_AXIS_ENDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
# More bars than this are folded away, so that the first screen stays one.
_BARS_IN_VIEW = 8
_SUBGROUP_BARS_IN_VIEW = 3 * _BARS_IN_VIEW


class Bar(NamedTuple):
    """One claim, or the baseline.

    Attributes:
      label: Its subgroup or classifier, if the bars beside it have others.
      guarantee: The bound in words, such as "at most 5.23%".
      seen: What was seen on the examples, in words.
      estimate: The same as a number in [0, 1], where a dot is drawn.
      bound: The bar's length, in [0, 1]. The baseline has none.
    """

    label: str
    guarantee: str
    seen: str
    estimate: float | None
    bound: float = 0


class BarBlock(NamedTuple):
    """The bars of one quantity, over one axis.

    Attributes:
      title: The quantity.
      bars: One for each classifier and subgroup.
      more_is_better: Whether the bounds are lower ones, as for recall and precision.
      scale: For a loss, what 1 on the axis is in its own units. None for a rate.
    """

    title: str
    bars: list[Bar]
    more_is_better: bool
    scale: float | None


class BarGroup(NamedTuple):
    """Blocks that are shown together. With a `title` they can be folded, and start `is_open`."""

    title: str
    blocks: list[BarBlock]
    is_open: bool

    @property
    def axis_end(self) -> float:
        """Where the axis of every upper bound ends, so that their lengths can be compared."""
        lengths = []
        for block in self.blocks:
            if not block.more_is_better:
                lengths += [max(bar.bound, bar.estimate or 0) for bar in block.bars]
        longest = max(lengths, default=1)
        return next((end for end in _AXIS_ENDS if longest <= end), 1.0)


def group_overall_claims(certificate: SubjectCertificate) -> list[BarGroup]:
    """The claims about all examples: those on the first screen, and any that are folded away."""
    blocks = _make_bar_blocks(certificate)
    error_bars = blocks[0].bars
    blocks_in_view = _BARS_IN_VIEW // len(error_bars)
    baseline = _make_baseline_bar(certificate)
    if baseline is not None:
        error_bars.append(baseline)
    groups = [BarGroup("", blocks[:blocks_in_view], is_open=True)]
    others = blocks[blocks_in_view:]
    if others:
        groups.append(BarGroup(f"More claims: {_count_bars(others):,}", others, is_open=False))
    return groups


def group_subgroup_claims(certificate: SubjectCertificate) -> list[BarGroup]:
    """The claims within subgroups, with one group of bars for each subgroup column."""
    columns = [column for claim in certificate.claims for column in claim.subgroup or ()]
    groups = []
    for column in dict.fromkeys(columns):
        blocks = _make_bar_blocks(certificate, column)
        count = _count_bars(blocks)
        title = f'By "{column}": {count:,} claims'
        groups.append(BarGroup(title, blocks, is_open=count <= _SUBGROUP_BARS_IN_VIEW))
    return groups


def explain_bars(certificate: SubjectCertificate) -> str:
    """The caption below the bars. If the bounds count groups and not rows, it says so."""
    figure = "claimed" if certificate.alarms else "guaranteed"
    caption = f"A bar ends at the {figure} figure. The dot is what was seen on the examples."
    terms = get_terms(certificate)
    if terms.unit is not None:
        caption += f" All figures are about {terms.describe_population(certificate.assumptions)}."
    return caption


def _count_bars(blocks: Sequence[BarBlock]) -> int:
    return sum(len(block.bars) for block in blocks)


def _make_bar_blocks(certificate: SubjectCertificate, column: str = "") -> list[BarBlock]:
    """One block for each metric and class, the overall error first.

    Without a column, a block has a bar for each classifier on all examples. With one, it has them
    for each of that column's values in turn. Claims that compare two classifiers get no bar.
    """
    has_several_classifiers = len({claim.classifier for claim in certificate.claims}) > 1
    # By the block's title, and then by the column's value.
    sorted_claims: dict[str, dict[str, list[Claim]]] = {}
    for claim in (get_headline_claim(certificate), *certificate.claims[1:]):
        own_column, value = next(iter(claim.subgroup.items())) if claim.subgroup else ("", "")
        if claim.versus is None and own_column == column:
            by_value = sorted_claims.setdefault(claims.write_claim_heading(claim), {})
            by_value.setdefault(value, []).append(claim)

    blocks = []
    for title, by_value in sorted_claims.items():
        block_claims = [claim for of_value in by_value.values() for claim in of_value]
        bars = [_make_claim_bar(claim, has_several_classifiers) for claim in block_claims]
        example = block_claims[-1]
        scale = None if example.loss is None else get_terms(example).scale
        blocks.append(BarBlock(title, bars, more_is_better=example.upper is None, scale=scale))
    return blocks


def _make_claim_bar(claim: Claim, names_classifier: bool) -> Bar:
    """The bar of one claim. With `names_classifier`, its label says whose claim it is."""
    labels = [f"{column} = {value}" for column, value in (claim.subgroup or {}).items()]
    if names_classifier and claim.classifier:
        labels.append(claim.classifier)
    label = ", ".join(labels)

    terms = get_terms(claim)
    bound = claim.bound / terms.scale
    if claim.estimate is None:
        if bound in (0, 1):
            return Bar(label, "nothing is guaranteed", "no example bears on it", estimate=None)
        # A stream of format 1 has a bound, but stored no estimate.
        return Bar(label, claims.format_claim_with_side(claim), "", estimate=None, bound=bound)

    estimate = claim.estimate / terms.scale
    count = f"{claim.n:,}" if claim.unit is None else f"{claim.n:,} groups"
    if claim.loss is None:
        seen = f"seen: {estimate:.2%} of {count}"
    else:
        seen = f"seen: {terms.format_mean(estimate)} on {count}"
    return Bar(label, claims.format_claim_with_side(claim), seen, estimate, bound)


def _make_baseline_bar(certificate: SubjectCertificate) -> Bar | None:
    """The dot of always giving the best single answer, if that is known for the certified loss."""
    baseline = certificate.baseline
    terms = get_terms(certificate)
    if baseline is None:
        return None
    if terms.loss is None:
        label = f'always answering "{baseline.label}"'
        return Bar(label, "", f"seen: {baseline.error:.2%}", baseline.error)
    if baseline.loss is None:
        return None
    label = f"always answering {baseline.label}"
    return Bar(label, "", f"seen: {terms.format_mean(baseline.error)}", baseline.error)
