"""The inspection of a comparison's pool. It sees no label, since the order may depend on none."""

from collections.abc import Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import clusters, inspection, large_views, readings
from rpb_jax.data.copies import Copies, CopyRule
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.labels import Coded
from rpb_jax.data.options import split_items
from rpb_jax.data.pool import Pool
from rpb_jax.data.prediction_views import add_outputs_to_views
from rpb_jax.data.spelling import make_column_key
from rpb_jax.data.views import View, make_views


def inspect_pool(
    pool: Pool, outcomes: Sequence[np.ndarray], copy_rule: CopyRule | None
) -> tuple[readings.Reading, inspection.Inspection]:
    """Searches the pool for copies and for signs of dependent rows.

    Args:
      pool: The rows on which the models are compared.
      outcomes: What is known of each row in place of its label: an answer, or a disagreement.
      copy_rule: That of a stored comparison, so that the same rows count as then.

    Returns:
      What was understood of the pool, for the user to see; and which rows count, with any doubts.
    """
    no_labels = np.zeros(pool.rows, np.int8)
    views = _list_pool_views(pool, no_labels)
    if pool.options.copies == "once" and not views:
        raise RpbError(
            "--copies=once knows copies by a table's other columns, and there are none: give each "
            "example once."
        )
    if pool.inputs is None:
        raised = (
            () if pool.groups is None else tuple(clusters.find_groups_spelled_twice(pool.groups))
        )
        found = inspection.Inspection(Copies(np.arange(pool.rows)), raised)
        reading = readings.Reading(source=pool.source, form=("in memory",), rows=pool.rows)
        return reading.counting(found, pool.groups), found
    ignored = set(map(make_column_key, split_items(pool.options.ignore_columns)))
    roles = dict.fromkeys(pool.hidden_keys - ignored, "predictions")
    roles |= readings.name_column_roles(pool.label_column, pool.options.group_column, subgroups=())
    dataset = Dataset(
        pool.source,
        pool.inputs,
        no_labels,
        groups=pool.groups,
        read_options=pool.options.given(),
    )
    found = inspection.inspect_dataset(
        dataset,
        is_for_training=False,
        outcomes=outcomes,
        roles=roles,
        copy_rule=copy_rule,
        views=views,
    )
    kinds = dict.fromkeys(_list_labeller_keys(pool), "for the labeller") | roles
    reading = readings.make_reading_of_source(pool.source, pool.inputs, kinds)
    return reading.counting(found, pool.groups), found


def _list_labeller_keys(pool: Pool) -> list[str]:
    """Lists the keys of the columns that a labeller is shown, but for that of the groups."""
    if pool.table is None:
        return []
    keys = pool.table.by_key.keys() - pool.hidden_keys
    if pool.options.group_column:
        keys.discard(make_column_key(pool.options.group_column))
    return sorted(keys)


def _list_pool_views(pool: Pool, no_labels: np.ndarray) -> list[View]:
    """Lists the ways to compare rows in the search for copies: by inputs, and by stored answers."""
    if pool.inputs is None or not pool.has_inputs:
        keys = _list_labeller_keys(pool)
        if pool.table is None or not keys or pool.options.copies == "independent":
            return []
        import pyarrow as pa

        # The table is large, so no column was parsed. Its rows are compared without the answers,
        # as in training, which spares memory.
        views = large_views.make_views_of_large_table(pool.table, keys)
        pa.default_memory_pool().release_unused()  # Or it holds on to what reading has freed.
        return views
    views = make_views(pool.inputs)
    outputs: list[np.ndarray] = []
    for answers in pool.answers.values():
        if isinstance(answers, Coded):
            outputs.append(answers.codes)
        else:
            outputs.extend(answers.T)
    return add_outputs_to_views(views, outputs, scores=None, y=no_labels) if outputs else views
