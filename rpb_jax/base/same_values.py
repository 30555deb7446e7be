"""The assumption that new rows have the same values of a column, such as the same schools.

The inspection adds it to a certificate's assumptions, and the guarantee's sentence follows it.
"""

from collections.abc import Iterable

from rpb_jax.base.errors import make_printable

# The assumption up to the column's name. Stored certificates hold these words.
_SAME_VALUES_START = "New rows are drawn as these were, and bring no new value of the column "


def state_same_values_assumptions(columns: Iterable[str]) -> tuple[str, ...]:
    """For each of these columns, the sentence which assumes that new rows bring no new value."""
    return tuple(f'{_SAME_VALUES_START}"{make_printable(name)}".' for name in columns)


def describe_same_values_limit(assumptions: Iterable[str]) -> str:
    """The phrase that limits a guarantee to new rows with the same values of some columns.

    The columns are those of which a certificate's assumptions say that new rows bring no new value.
    If there is none, the phrase is empty.
    """
    quoted_names = [
        assumption.removeprefix(_SAME_VALUES_START).removesuffix(".")
        for assumption in dict.fromkeys(assumptions)
        if assumption.startswith(_SAME_VALUES_START)
    ]
    if not quoted_names:
        return ""
    columns = " and ".join(quoted_names)
    return f"drawn as these were, from the same values of {columns} and no others"
