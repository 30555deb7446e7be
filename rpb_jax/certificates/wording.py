"""The words and figures of every sentence about a bound.

A printed bound is rounded so that it claims no more than was shown.
"""

import dataclasses
import decimal
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol

from rpb_jax.base import same_values
from rpb_jax.base.errors import make_printable
from rpb_jax.certificates.ledger import round_fraction_down

# The name of the loss that counts wrong answers.
ZERO_ONE_NAME = "zero_one"
# What sentences and claims call a pretrained model with its weights as they were given.
UNTOUCHED = "untouched model"
# The names of `Loss.clipped_error` and of a loss with `clip_at`. Such a loss is divided by its
# scale to lie in [0, 1], and its name is the only place where a certificate keeps that scale.
_SCALE = r"(?P<scale>\d+\.?\d*(?:e[+-]?\d+)?)"
CLIPPED_ERROR = re.compile(f"absolute error clipped at {_SCALE}")
CLIPPED_LOSS = re.compile(rf"(?P<name>.*), clipped to \[0, {_SCALE}\]", re.DOTALL)
# The name of `Loss.from_costs`: the matrix, or its hash.
_COST_MATRIX = re.compile(r"cost matrix (\[\[.*\]\]|[0-9a-f]{16})")
_NAMES_THAT_STATE_A_LIMIT = (CLIPPED_ERROR, CLIPPED_LOSS, _COST_MATRIX)
_DECIMALS = 4


@dataclasses.dataclass(frozen=True)
class Terms:
    """The words and number formats for what a bound is about: a loss, averaged over units.

    Bounds are computed for a loss in [0, 1]. A reader sees them in the loss's own units, which are
    those numbers times `scale`.

    Attributes:
      loss: The loss's name; None for a rate of wrong answers.
      unit: The group column; None if each example is a unit.
    """

    loss: str | None = None
    unit: str | None = None

    @property
    def scale(self) -> float:
        """What a loss of 1 is in the loss's own units."""
        name = self.loss or ""
        clipped = CLIPPED_ERROR.fullmatch(name) or CLIPPED_LOSS.fullmatch(name)
        return float(clipped["scale"]) if clipped else 1.0

    @property
    def noun(self) -> str:
        """The quantity in short, as for an axis."""
        return "error" if self.loss is None else "expected loss"

    @property
    def measured(self) -> str:
        """What the quantity is called when it is measured on a sample."""
        return "error" if self.loss is None else "mean loss"

    @property
    def quantity(self) -> str:
        """The quantity in full.

        A loss of the user's own is stated as clipped even if no example reached its limit: no
        sample can show that a rare example would not.
        """
        if self.loss is None:
            return "error rate"
        states_limit = any(pattern.fullmatch(self.loss) for pattern in _NAMES_THAT_STATE_A_LIMIT)
        name = self.loss if states_limit else name_clipped_loss(self.loss, limit=1)
        return f"expected loss ({make_printable(name)})"

    @property
    def units(self) -> str:
        """The plural for what was drawn independently: "examples" or "groups"."""
        return "examples" if self.unit is None else "groups"

    @property
    def population(self) -> str:
        """What the true value is an average over."""
        if self.unit is None:
            return "new examples from the same distribution"
        return (
            f"a random row of a new group ({make_printable(self.unit)}) from the same "
            "distribution, every group weighing the same"
        )

    def describe_population(self, assumptions: Sequence[str]) -> str:
        """The population, narrowed to what a certificate with these assumptions covers."""
        narrowed = same_values.describe_same_values_limit(assumptions)
        if not narrowed:
            return self.population
        if self.unit is None:
            return f"new rows {narrowed}"
        return (
            f"a random row of a new group ({make_printable(self.unit)}) {narrowed}, every group "
            "weighing the same"
        )

    @property
    def weighing(self) -> str:
        """The end of a claim's sentence that says how groups are weighed; empty without groups."""
        return "" if self.unit is None else f", counting {self.population}"

    def to_own_units(self, bound: float) -> float:
        """Converts an upper bound in [0, 1] to the loss's own units, rounding up."""
        # Rounding the negative down rounds up, and `abs` also turns −0.0 into 0.0.
        return abs(round_fraction_down(-Fraction(bound) * Fraction(self.scale)))

    def format_bound(self, bound: float) -> str:
        """Formats an upper bound in [0, 1] in the loss's own units, rounding up."""
        return self.format_own_upper(self.to_own_units(bound))

    def format_own_upper(self, upper: float) -> str:
        """Formats an upper bound that is in the loss's own units already, rounding up."""
        return f"{_round_to_decimals(upper, decimal.ROUND_CEILING, self._decimals):f}"

    def format_own_lower(self, lower: float) -> str:
        """Formats a lower bound that is in the loss's own units already, rounding down."""
        return f"{_round_to_decimals(lower, decimal.ROUND_FLOOR, self._decimals):f}"

    def format_mean(self, mean: float) -> str:
        """Formats a measured mean in [0, 1] in the loss's own units, to the nearest."""
        return f"{mean * self.scale:.{self._decimals}f}"

    @property
    def _decimals(self) -> int:
        """The decimals to print: four, and one more for each power of ten of a scale below 1."""
        exponent = math.floor(math.log10(self.scale or 1))
        return _DECIMALS + max(0, -exponent)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordWithTerms:
    """A record that is put in words without its certificate, and so has the fields of `Terms`."""

    loss: str | None = None
    unit: str | None = None


class _NamesLossAndUnit(Protocol):
    @property
    def loss(self) -> str | None: ...

    @property
    def unit(self) -> str | None: ...


def get_terms(record: _NamesLossAndUnit) -> Terms:
    """The terms of a certificate, a claim or any other record with a `loss` and a `unit`.

    Terms are the words and number formats for its bounds. The unit is the group column, or None.
    """
    loss = None if record.loss == ZERO_ONE_NAME else record.loss
    return Terms(loss, record.unit)


def name_clipped_loss(name: str, limit: float) -> str:
    """The name of a loss that is clipped at this limit, from which `Terms` reads it again."""
    exact_limit = repr(float(limit)).removesuffix(".0")
    return f"{name}, clipped to [0, {exact_limit}]"


def name_stage_classifier(t: int, classifier: str) -> str:
    """Names stage t's classifier in a sentence. `classifier` is "single" or "randomized"."""
    if classifier == "single":
        return f"the fixed network of stage {t}"
    return f"the randomized classifier of stage {t} (fresh weights for every prediction)"


def quote_name(name: object) -> str:
    """Puts a name from the user's data in quotes, with any control characters escaped."""
    return f'"{make_printable(str(name))}"'


def format_rounded_up(bound: float) -> str:
    """Formats an upper bound to four decimals, rounding up."""
    return str(_round_to_decimals(bound, decimal.ROUND_CEILING))


def format_table_cell(value: float | None) -> str:
    """Formats a measured value to four decimals, and None as a dash."""
    return "-" if value is None else f"{value:.4f}"


def format_percent_up(bound: float | str) -> str:
    """Formats an upper bound, a float or a decimal numeral, as in "5.23%", rounding up."""
    return f"{_round_to_decimals(bound, decimal.ROUND_CEILING):.2%}"


def format_percent_down(bound: float | str) -> str:
    """Formats a lower bound, a float or a decimal numeral, as in "5.23%", rounding down."""
    return f"{_round_to_decimals(bound, decimal.ROUND_FLOOR):.2%}"


def format_percent(confidence: float) -> str:
    """Formats a confidence or a level in percent with all of its digits, as in "96.5%"."""
    in_percent = decimal.Decimal(str(confidence)) * 100
    return f"{in_percent.normalize():f}%"


def _round_to_decimals(
    bound: float | str, direction: str, decimals: int = _DECIMALS
) -> decimal.Decimal:
    """Rounds the exact value of `bound` in one of `decimal`'s directions."""
    unlimited_digits = decimal.Context(prec=decimal.MAX_PREC)
    last_place = decimal.Decimal(1).scaleb(-decimals)
    return decimal.Decimal(bound).quantize(last_place, direction, unlimited_digits)
