"""Reasons to refuse data, and the declarations with which a user settles them.

New data with an open doubt are refused. A stored run's data cannot be, so there it is an alarm.
"""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import items_of, joined
from rpb_jax.data.spelling import clean_text, column_key

# The options that hold declarations. They apply to data of every kind.
OPTIONS = ("copies", "assume")
# The options that new data for a trained model cannot change.
FIXED_BY_TRAINING = ("group_column", "ignore_columns")
# What each item of --assume declares. Those with a {column} are written as in known:COLUMN.
_DECLARATIONS = {
    "independent": (
        "rows that share a value of {column} are drawn independently, as new ones will be"
    ),
    "known": "{column} will be known for new examples, and will say as much about their labels",
    "expected": "the missing, unreadable or unknown values of {column} are to be expected",
    "distinct_groups": "groups whose names differ only in case, spaces or zeros are different ones",
    "same_order": "all arguments list the rows in one order, whatever their indexes say",
    "new_rows": "rows that equal earlier ones are new, independent examples all the same",
    "random_sample": "the rows were not picked for the models' answers",
    "no_totals": "the last rows are examples, and no totals or averages",
    "missing_at_random": "the rows without a label, which are left out, are a random part of all",
    "fitted_elsewhere": "the encoder or the fitted classifier that was given never saw these rows",
}
_COPIES = {
    "once": (
        "equal rows, as told by their inputs, are copies of one example, which counts once, and "
        "that new examples are drawn as the different rows were"
    ),
    "independent": "equal rows are independent draws, and no copies",
}


class _Declaration(NamedTuple):
    """An item of --assume, and the column that it names, if any."""

    name: str
    column: str | None = None

    @property
    def item(self) -> str:
        return self.name if self.column is None else f"{self.name}:{self.column}"

    @property
    def key(self) -> tuple[str, str | None]:
        """The form in which declarations are compared."""
        return self.name, self.column and column_key(self.column)

    @property
    def sentence(self) -> str:
        return _DECLARATIONS[self.name].format(column=f"the column {self.column!r}")


def unsettled(
    doubts: Iterable[Doubt], options: Mapping[str, str], *, has_classes: bool = False
) -> tuple[str, ...]:
    """In words, the doubts that neither these read options nor declared classes settle."""
    return tuple(_describe(doubt, options) for doubt in _still_open(doubts, options, has_classes))


def refuse(
    doubts: Iterable[Doubt],
    options: Mapping[str, str],
    *,
    has_classes: bool = False,
    unusable: Collection[str] = (),
) -> None:
    """Raises one error that lists every doubt which is not settled.

    Args:
      doubts: All that were raised.
      options: The read options, with the user's declarations.
      has_classes: Whether the classes are declared.
      unusable: Options that the command does not take, and that are therefore not advised.
    """
    still_open = _still_open(doubts, options, has_classes)
    descriptions = [_describe(doubt, options, unusable) for doubt in still_open]
    if descriptions:
        raise DoubtsError(descriptions)


def assumptions(options: Mapping[str, str]) -> tuple[str, ...]:
    """What these read options declare, in sentences for a certificate."""
    declared = [_COPIES[options["copies"]]] if "copies" in options else []
    declared += [declaration.sentence for declaration in _declarations(options)]
    return tuple(f"The user declares that {each}." for each in declared)


def remembered(options: Mapping[str, str], *, same_data: bool) -> dict[str, str]:
    """The declarations that apply again.

    For other data, those about columns do, and that equal rows are independent draws.
    """
    kept = {name: options[name] for name in OPTIONS if name in options}
    if same_data:
        return kept
    if kept.get("copies") == "once":
        del kept["copies"]
    if "assume" in kept:
        kept["assume"] = joined(item for item in items_of(kept["assume"]) if ":" in item)
    return kept


def _declarations(options: Mapping[str, str]) -> list[_Declaration]:
    """The items of --assume, each once."""
    forms = [name + ":COLUMN" if "{" in text else name for name, text in _DECLARATIONS.items()]
    found = []
    for item in items_of(options.get("assume")):
        name, _, column = item.strip().partition(":")
        form = f"{name}:COLUMN" if column else name
        if form not in forms:
            raise RpbError(f"--assume takes {', '.join(forms)}, not {options['assume']!r}.")
        found.append(_Declaration(name, column or None))
    return list(dict.fromkeys(found))


def _still_open(
    doubts: Iterable[Doubt], options: Mapping[str, str], has_classes: bool
) -> list[Doubt]:
    declared = {declaration.key for declaration in _declarations(options)}
    if options.get("copies") == "independent":
        declared.add(("copies", None))
    if has_classes:
        declared.add(("classes", None))

    def is_settled(doubt: Doubt) -> bool:
        names = filter(None, (doubt.declaration, doubt.other_declaration))
        return any(_Declaration(name, doubt.column).key in declared for name in names)

    return [doubt for doubt in dict.fromkeys(doubts) if not is_settled(doubt)]


def _describe(doubt: Doubt, options: Mapping[str, str], unusable: Collection[str] = ()) -> str:
    """The cause, and each way out with its flag. No mark touches a flag, so it can be pasted."""
    sentences = [f"{doubt.cause}."]
    for remedy in doubt.remedies:
        if remedy.option not in unusable:
            flag = _flag(remedy.option, remedy.column, options)
            sentences.append(f"{remedy.advice} add {flag} to the command.")
    if doubt.declaration in _DECLARATIONS:
        declaration = _Declaration(doubt.declaration, doubt.column)
        flag = _flag("assume", declaration.item, options)
        sentences.append(f"If {declaration.sentence}, add {flag} to declare that.")
    return " ".join(sentences)


def _flag(option: str, value: str, options: Mapping[str, str]) -> str:
    """The flag that sets an option. A list keeps the items that it has already."""
    if option in ("assume", "ignore_columns"):
        return flag_for(option, [*items_of(options.get(option)), value])
    return f"--{option}={shlex.quote(clean_text(value)) if value else ''}"


def flag_for(option: str, items: Sequence[str]) -> str:
    """The flag for a list, as a shell takes it, and with quotes only where they are needed."""
    cleaned = map(clean_text, items)
    texts = (joined([item]) if "," in item or '"' in item else item for item in cleaned)
    return f"--{option}={shlex.quote(','.join(texts))}"
