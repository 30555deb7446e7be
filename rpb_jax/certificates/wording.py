"""The words and figures of every sentence about a bound.

A printed bound is rounded so that it claims no more than was shown.
"""

import dataclasses
import decimal
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from rpb_jax.base import same_values
from rpb_jax.base.errors import printable
from rpb_jax.certificates.ledger import round_down

ZERO_ONE = "zero_one"
UNTOUCHED = "untouched model"
# The names of `Loss.clipped_error` and of a loss with `clip_at`. Each is divided by its scale.
_SCALE = r"(?P<scale>\d+\.?\d*(?:e[+-]?\d+)?)"
CLIPPED_ERROR = re.compile(f"absolute error clipped at {_SCALE}")
CLIPPED_LOSS = re.compile(rf"(?P<name>.*), clipped to \[0, {_SCALE}\]", re.DOTALL)
# The name of `Loss.from_costs`: the matrix, or its hash.
_COST_MATRIX = re.compile(r"cost matrix (\[\[.*\]\]|[0-9a-f]{16})")


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a bound is about: a loss, averaged over independent units.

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
        has_limit = any(n.fullmatch(self.loss) for n in (CLIPPED_ERROR, CLIPPED_LOSS, _COST_MATRIX))
        name = self.loss if has_limit else name_of_clipped(self.loss, 1)
        return f"expected loss ({printable(name)})"

    @property
    def units(self) -> str:
        """What was drawn independently."""
        return "examples" if self.unit is None else "groups"

    @property
    def population(self) -> str:
        """What the true value is an average over."""
        if self.unit is None:
            return "new examples from the same distribution"
        return (
            f"a random row of a new group ({printable(self.unit)}) from the same distribution, "
            "every group weighing the same"
        )

    def population_under(self, assumptions: Sequence[str]) -> str:
        """The population, narrowed to what a certificate with these assumptions covers."""
        narrowed = same_values.narrowing(assumptions)
        if not narrowed:
            return self.population
        if self.unit is None:
            return f"new rows {narrowed}"
        return (
            f"a random row of a new group ({printable(self.unit)}) {narrowed}, every group "
            "weighing the same"
        )

    @property
    def weighing(self) -> str:
        """The end of a claim's sentence: nothing, unless the units are groups."""
        return "" if self.unit is None else f", counting {self.population}"

    def in_own_units(self, bound: float) -> float:
        """An upper bound in [0, 1], in the loss's own units and rounded up."""
        return abs(round_down(-Fraction(bound) * Fraction(self.scale)))

    def at_most(self, bound: float) -> str:
        """An upper bound in [0, 1], as a figure in the loss's own units."""
        return self.figure(self.in_own_units(bound))

    def figure(self, upper: float) -> str:
        """An upper bound that is in the loss's own units already."""
        return f"{_rounded(upper, decimal.ROUND_CEILING, self._decimals):f}"

    def at_least(self, lower: float) -> str:
        """A lower bound that is in the loss's own units already."""
        return f"{_rounded(lower, decimal.ROUND_FLOOR, self._decimals):f}"

    def seen(self, mean: float) -> str:
        """A measured mean in [0, 1], as a figure in the loss's own units."""
        return f"{mean * self.scale:.{self._decimals}f}"

    @property
    def _decimals(self) -> int:
        return 4 - min(0, math.floor(math.log10(self.scale or 1)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Worded:
    """A record that can be put in words without its certificate. It has the fields of `Terms`."""

    loss: str | None = None
    unit: str | None = None


def terms_of(record: Any) -> Terms:
    """What a certificate, a claim or a `Worded` record is about, from its `loss` and `unit`."""
    return Terms(None if record.loss == ZERO_ONE else record.loss, record.unit)


def name_of_clipped(name: str, limit: float) -> str:
    """The name of a loss that is clipped at this limit, from which `Terms` reads it again."""
    return f"{name}, clipped to [0, {repr(float(limit)).removesuffix('.0')}]"


def classifier_name(t: int, classifier: str) -> str:
    """Names stage t's classifier in a sentence."""
    if classifier == "single":
        return f"the fixed network of stage {t}"
    return f"the randomized classifier of stage {t} (fresh weights for every prediction)"


def quoted(name: object) -> str:
    """A name from the user's data, such as a class, for a sentence."""
    return f'"{printable(str(name))}"'


def rounded_up(bound: float) -> str:
    """An upper bound to four decimals."""
    return str(_rounded(bound, decimal.ROUND_CEILING))


def table_cell(value: float | None) -> str:
    """A measured value for a table, or a dash."""
    return "-" if value is None else f"{value:.4f}"


def percent_up(bound: float | str) -> str:
    """An upper bound in percent, to two decimals."""
    return f"{_rounded(bound, decimal.ROUND_CEILING):.2%}"


def percent_down(bound: float | str) -> str:
    """A lower bound in percent, to two decimals."""
    return f"{_rounded(bound, decimal.ROUND_FLOOR):.2%}"


def percent(confidence: float) -> str:
    """A confidence in percent, with all of its digits."""
    return f"{(decimal.Decimal(str(confidence)) * 100).normalize():f}%"


def _rounded(bound: float | str, direction: str, decimals: int = 4) -> decimal.Decimal:
    exact = decimal.Context(prec=decimal.MAX_PREC)
    return decimal.Decimal(bound).quantize(decimal.Decimal(1).scaleb(-decimals), direction, exact)
