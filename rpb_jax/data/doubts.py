"""Reasons to refuse data, and the declarations with which a user settles them.

New data with an open doubt are refused. A stored run's data cannot be, so there it is an alarm.
"""

import shlex
from collections.abc import Iterable, Mapping

from rpb_jax.base.errors import RpbError
from rpb_jax.data.messages import Doubt
from rpb_jax.data.options import items_of, joined
from rpb_jax.data.spelling import column_key

# The options that hold declarations. They apply to data of every kind.
OPTIONS = ("copies", "assume")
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
}
_COPIES = {
    "once": (
        "equal rows are copies of one example, which counts once, and that new examples are "
        "drawn as the different rows were"
    ),
    "independent": "equal rows are independent draws, and no copies",
}


def unsettled(
    doubts: Iterable[Doubt], options: Mapping[str, str], *, has_classes: bool = False
) -> tuple[str, ...]:
    """In words, the doubts that neither these read options nor declared classes settle."""
    declared = {(name, column and column_key(column)) for name, column in _assumed(options)}
    declared |= {("copies", None)} if options.get("copies") == "independent" else set()
    declared |= {("classes", None)} if has_classes else set()
    return tuple(
        _in_words(doubt)
        for doubt in doubts
        if (doubt.declaration, doubt.column and column_key(doubt.column)) not in declared
    )


def refuse(
    doubts: Iterable[Doubt], options: Mapping[str, str], *, has_classes: bool = False
) -> None:
    """Raises for the first doubt that is not settled."""
    for doubt in unsettled(doubts, options, has_classes=has_classes):
        raise RpbError(doubt)


def assumptions(options: Mapping[str, str]) -> tuple[str, ...]:
    """What these read options declare, in sentences for a certificate."""
    declared = [_COPIES[options["copies"]]] if "copies" in options else []
    declared += [_sentence(name, column) for name, column in _assumed(options)]
    return tuple(f"The user declares that {each}." for each in declared)


def remembered(options: Mapping[str, str], *, same_data: bool) -> dict[str, str]:
    """The declarations that apply again. For other data, those about copies and columns do."""
    kept = {name: options[name] for name in OPTIONS if name in options}
    if same_data or "assume" not in kept:
        return kept
    return kept | {"assume": joined(item for item in items_of(kept["assume"]) if ":" in item)}


def _assumed(options: Mapping[str, str]) -> list[tuple[str, str | None]]:
    items = [item.strip().partition(":")[::2] for item in items_of(options.get("assume"))]
    forms = {name: name + ":COLUMN" * ("{" in text) for name, text in _DECLARATIONS.items()}
    for name, column in items:
        if forms.get(name) != name + ":COLUMN" * bool(column):
            raise RpbError(
                f"--assume takes {', '.join(forms.values())}, not {options['assume']!r}."
            )
    return list(dict.fromkeys((name, column or None) for name, column in items))


def _in_words(doubt: Doubt) -> str:
    cause, name, column = doubt
    if name not in _DECLARATIONS:
        return f"{cause}."
    item = name if column is None else f"{name}:{column}"
    flag = shlex.quote(joined([item]) if "," in item else item)
    return f"{cause}. If {_sentence(name, column)}, declare that with --assume={flag}."


def _sentence(name: str, column: str | None) -> str:
    return _DECLARATIONS[name].format(column=f"the column {column!r}")
