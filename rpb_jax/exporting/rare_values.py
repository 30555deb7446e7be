"""Keeps rare values, which can name single people, out of an exported file.

Today's encoders store no value that fewer than `FEWEST_HOLDERS` rows or groups have. Those of an
earlier release may, so they are exported only if the user's rows show that they do not.
"""

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import roles
from rpb_jax.data.encoding import anonymity
from rpb_jax.data.encoding.anonymity import FEWEST_HOLDERS
from rpb_jax.data.encoding.categories import CategoricalFeature
from rpb_jax.data.encoding.tables import TableEncoding
from rpb_jax.data.inputs import Inputs
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.table import Table
from rpb_jax.engine.predicting import Predictor


def check_holds_no_rare_value(trained: Predictor, user_rows: Inputs | None) -> None:
    """Refuses an encoder from before the rule on rare values, unless it is shown to keep it."""
    encoding = trained.encoder._encoding
    if trained.encoder.is_anonymous or not isinstance(encoding, TableEncoding):
        return
    group_column = trained.certificate.unit
    for statistic in encoding.statistics:
        # Its counts are of rows, and say nothing of groups.
        if group_column is not None or statistic.fewest_rows < FEWEST_HOLDERS:
            raise _make_rare_values_error(statistic.columns[0], "train again in a new directory")
    for feature in encoding.features:
        if not isinstance(feature, CategoricalFeature) or not feature.categories:
            continue
        if not _are_all_categories_common(feature, user_rows, group_column):
            holders = "rows" if group_column is None else "groups"
            raise _make_rare_values_error(
                feature.name,
                f"show with --dataset that {FEWEST_HOLDERS} {holders} have each of its "
                "categories, or train again in a new directory",
            )


def _are_all_categories_common(
    feature: CategoricalFeature, user_rows: Inputs | None, group_column: str | None
) -> bool:
    """Whether enough of the user's rows, or of their groups, have each of a column's categories."""
    if not isinstance(user_rows, Table):
        return False
    rows = np.arange(len(user_rows))
    if group_column is None:
        holders = rows
    elif make_column_key(group_column) in user_rows.raw.by_key:
        holders = roles.parse_groups(user_rows.raw, make_column_key(group_column)).codes
    else:
        return False
    slots = feature.read_codes(user_rows.columns[feature.name], rows)
    return set(anonymity.find_common_values(slots, holders)) >= set(range(len(feature.categories)))


def _make_rare_values_error(column: str, remedy: str) -> RpbError:
    return RpbError(
        "the run cannot be exported, since an earlier release may have stored rare values of the "
        f"column {column!r}, which can name single people: {remedy}"
    )
