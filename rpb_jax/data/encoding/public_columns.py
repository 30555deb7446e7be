"""The columns that are exempt from the rule on rare values, and those that might gain from it."""

from collections.abc import Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import clusters
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.categories import MAX_CATEGORIES, CategoricalFeature
from rpb_jax.data.encoding.feature import Feature, Fitting
from rpb_jax.data.messages import quote
from rpb_jax.data.options import split_items
from rpb_jax.data.table import Column, Table

# Fewer hidden values, or a smaller share of the rows, are not worth the user's thought.
_FEWEST_HIDDEN_VALUES = 20
_MATERIAL_SHARE = 0.01


def find_public_keys(table: Table) -> frozenset[str]:
    """The keys of the columns that --public_columns names. They must be inputs."""
    keys = set()
    for name in split_items(table.raw.options.public_columns):
        key = table.raw.find_key(name, "public_columns")
        if key not in table.columns:
            raise RpbError(
                f"--public_columns names {quote(name)}, which is no input: leave it out."
            )
        keys.add(key)
    return frozenset(keys)


def count_hidden_values(
    table: Table, features: Sequence[Feature], fitting: Fitting
) -> dict[str, int]:
    """Counts the values that are too rare to be stored, by the name of each column with many such.

    A column that looks like an identifier is never among them: the rule is there to protect it.
    """
    hidden = {}
    for feature in features:
        if not isinstance(feature, CategoricalFeature) or feature.name in fitting.public:
            continue
        if len(feature.categories) >= MAX_CATEGORIES and not fitting.has_statistics:
            continue  # It has no room for more.
        column = table.columns[feature.name]
        count = _count_rare_values(column, fitting.reserved)
        if count >= _FEWEST_HIDDEN_VALUES and not _may_identify_rows(column):
            hidden[column.name] = count
    return hidden


def _count_rare_values(column: Column, reserved: anonymity.Reserved) -> int:
    """How many values are too rare to be stored; 0 if hardly any row has one of them."""
    is_filled = column.is_filled(reserved.rows)
    _, values = column.list_spellings(reserved.rows[is_filled])
    common = anonymity.find_common_values(values, reserved.units[is_filled])
    rare = values[~np.isin(values, common)]
    if len(rare) < _MATERIAL_SHARE * len(reserved.rows):
        return 0
    return len(np.unique(rare))


def _may_identify_rows(column: Column) -> bool:
    """Whether it is named like an identifier, or its values have fewer than two rows on average."""
    values = column.identities[column.is_filled()]
    are_mostly_unique = 2 * len(np.unique(values)) > len(values)
    return are_mostly_unique or clusters.looks_like_identifier(column.name)
