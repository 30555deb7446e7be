"""Reasons to refuse data, and the declarations with which a user settles them.

New data with an open doubt are refused. A stored run's data cannot be, so there it is an alarm.
"""

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from rpb_jax.base.errors import DoubtsError, RpbError
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import join_items, split_items
from rpb_jax.data.spelling import clean_text, make_column_key

# The options that hold declarations. They apply to data of every kind.
DECLARATION_OPTIONS = ("copies", "assume")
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
_DECLARATIONS_OF_COPIES = {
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
        """As it is written in --assume."""
        return self.name if self.column is None else f"{self.name}:{self.column}"

    @property
    def key(self) -> tuple[str, str | None]:
        """The form in which declarations are compared."""
        if self.column is None:
            return self.name, None
        return self.name, make_column_key(self.column)

    @property
    def sentence(self) -> str:
        """What it declares, as a clause."""
        return _DECLARATIONS[self.name].format(column=f"the column {self.column!r}")


def describe_open_doubts(
    doubts: Iterable[Doubt], options: Mapping[str, str], *, has_classes: bool = False
) -> tuple[str, ...]:
    """Describes each reason to refuse that neither read options nor declared classes settle."""
    still_open = _select_open_doubts(doubts, options, has_classes)
    return tuple(_describe_doubt(doubt, options) for doubt in still_open)


def refuse_open_doubts(
    doubts: Iterable[Doubt],
    options: Mapping[str, str],
    *,
    has_classes: bool = False,
    unusable: Collection[str] = (),
) -> None:
    """Raises one error that lists every reason to refuse the data which the user has not settled.

    Args:
      doubts: All that were raised.
      options: The read options, with the user's declarations.
      has_classes: Whether the classes are declared.
      unusable: Options that the command does not take, and that are therefore not advised.
    """
    still_open = _select_open_doubts(doubts, options, has_classes)
    descriptions = [_describe_doubt(doubt, options, unusable) for doubt in still_open]
    if descriptions:
        raise DoubtsError(descriptions)


def describe_declarations(options: Mapping[str, str]) -> tuple[str, ...]:
    """Says what these read options declare, in sentences for a certificate."""
    clauses = []
    if "copies" in options:
        clauses.append(_DECLARATIONS_OF_COPIES[options["copies"]])
    clauses += [declaration.sentence for declaration in _parse_declarations(options)]
    return tuple(f"The user declares that {clause}." for clause in clauses)


def select_lasting_declarations(options: Mapping[str, str], *, same_data: bool) -> dict[str, str]:
    """Picks from a run's read options the declarations that a later command applies again.

    For the same data, all do. For new data, only those that name a column do, and that equal rows
    are independent draws.
    """
    kept = {name: options[name] for name in DECLARATION_OPTIONS if name in options}
    if same_data:
        return kept
    if kept.get("copies") == "once":
        del kept["copies"]
    if "assume" in kept:
        about_columns = [item for item in split_items(kept["assume"]) if ":" in item]
        kept["assume"] = join_items(about_columns)
    return kept


def _parse_declarations(options: Mapping[str, str]) -> list[_Declaration]:
    """The items of --assume, each once. It refuses one that is unknown or has the wrong form."""
    forms = [
        f"{name}:COLUMN" if "{column}" in clause else name for name, clause in _DECLARATIONS.items()
    ]
    declarations = []
    for item in split_items(options.get("assume")):
        name, _, column = item.strip().partition(":")
        form = f"{name}:COLUMN" if column else name
        if form not in forms:
            raise RpbError(f"--assume takes {', '.join(forms)}, not {options['assume']!r}.")
        declarations.append(_Declaration(name, column or None))
    return list(dict.fromkeys(declarations))


def _select_open_doubts(
    doubts: Iterable[Doubt], options: Mapping[str, str], has_classes: bool
) -> list[Doubt]:
    """The reasons to refuse, each once, that no read option or declaration of classes settles."""
    declared = {declaration.key for declaration in _parse_declarations(options)}
    if options.get("copies") == "independent":
        declared.add(_Declaration("copies").key)
    if has_classes:
        declared.add(_Declaration("classes").key)

    def is_settled(doubt: Doubt) -> bool:
        names = [name for name in (doubt.declaration, doubt.other_declaration) if name]
        return any(_Declaration(name, doubt.column).key in declared for name in names)

    return [doubt for doubt in dict.fromkeys(doubts) if not is_settled(doubt)]


def _describe_doubt(
    doubt: Doubt, options: Mapping[str, str], unusable: Collection[str] = ()
) -> str:
    """Describes a reason to refuse the data: its cause, and each way out with its flag.

    No punctuation touches a flag, so that it can be pasted.
    """
    sentences = [f"{doubt.cause}."]
    for remedy in doubt.remedies:
        if remedy.option not in unusable:
            flag = _format_remedy_flag(remedy.option, remedy.column, options)
            sentences.append(f"{remedy.advice} add {flag} to the command.")
    if doubt.declaration in _DECLARATIONS:
        declaration = _Declaration(doubt.declaration, doubt.column)
        flag = _format_remedy_flag("assume", declaration.item, options)
        sentences.append(f"If {declaration.sentence}, add {flag} to declare that.")
    return " ".join(sentences)


def _format_remedy_flag(option: str, value: str, options: Mapping[str, str]) -> str:
    """The flag that sets an option. A list keeps the items that it has already."""
    if option in ("assume", "ignore_columns"):
        return format_list_flag(option, [*split_items(options.get(option)), value])
    if not value:
        return f"--{option}="
    return f"--{option}={shlex.quote(clean_text(value))}"


def format_list_flag(option: str, items: Sequence[str]) -> str:
    """Writes the flag for a list as a shell takes it, with quotes only where they are needed."""
    texts = []
    for item in map(clean_text, items):
        needs_quotes = "," in item or '"' in item
        texts.append(join_items([item]) if needs_quotes else item)
    return f"--{option}={shlex.quote(','.join(texts))}"
