"""The assumption that new rows have the same values of a column, such as the same schools.

The inspection adds it to a certificate's assumptions, and the guarantee's sentence follows it.
"""

from collections.abc import Iterable

from rpb_jax.base.errors import printable

# Stored certificates hold these words.
_START = "New rows are drawn as these were, and bring no new value of the column "


def assume(columns: Iterable[str]) -> tuple[str, ...]:
    """For each column, the assumption in a sentence."""
    return tuple(f'{_START}"{printable(name)}".' for name in columns)


def narrowing(assumptions: Iterable[str]) -> str:
    """The words that narrow a guarantee to what these assumptions cover; empty if none does."""
    found = (each for each in dict.fromkeys(assumptions) if each.startswith(_START))
    names = [each.removeprefix(_START).removesuffix(".") for each in found]
    if not names:
        return ""
    return f"drawn as these were, from the same values of {' and '.join(names)} and no others"
