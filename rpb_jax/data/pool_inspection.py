"""The inspection of a comparison's pool. It sees no label, since the order may depend on none."""

from collections.abc import Sequence

import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.data import clusters, inspection, large_views, outcome_views
from rpb_jax.data.copies import Copies, CopyRule
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.labels import Coded
from rpb_jax.data.options import items_of
from rpb_jax.data.pool import Pool
from rpb_jax.data.spelling import column_key
from rpb_jax.data.views import View, views_of


def inspect_pool(
    pool: Pool, outcomes: Sequence[np.ndarray], copy_rule: CopyRule | None
) -> tuple[inspection.Reading, inspection.Inspection]:
    """The pool's account, and which of its rows count.

    Args:
      pool: The pool.
      outcomes: What is known of each row in place of its label: an answer, or a disagreement.
      copy_rule: That of a stored comparison, whose rows then count.
    """
    no_labels = np.zeros(pool.rows, np.int8)
    views = _list_views(pool, no_labels)
    if pool.options.copies == "once" and not views:
        raise RpbError(
            "--copies=once knows copies by a table's other columns, and there are none: give each "
            "example once."
        )
    if pool.inputs is None:
        raised = () if pool.groups is None else tuple(clusters.groups_spelled_twice(pool.groups))
        found = inspection.Inspection(Copies(np.arange(pool.rows)), raised)
        reading = inspection.Reading(source=pool.source, form=("in memory",), rows=pool.rows)
        return reading.counting(found, pool.groups), found
    ignored = set(map(column_key, items_of(pool.options.ignore_columns)))
    roles = dict.fromkeys(pool.hidden_keys - ignored, "predictions")
    roles |= inspection.kinds_of(pool.label_column, pool.options.group_column, ())
    dataset = Dataset(
        pool.source, pool.inputs, no_labels, groups=pool.groups, read_options=pool.options.given()
    )
    found = inspection.inspect(
        dataset,
        is_for_training=False,
        outcomes=outcomes,
        roles=roles,
        copy_rule=copy_rule,
        views=views,
    )
    kinds = dict.fromkeys(_list_other_keys(pool), "for the labeller") | roles
    reading = inspection.of_source(pool.source, pool.inputs, kinds)
    return reading.counting(found, pool.groups), found


def _list_other_keys(pool: Pool) -> list[str]:
    if pool.table is None:
        return []
    group = column_key(pool.options.group_column or pool.label_column)
    return sorted(pool.table.by_key.keys() - {*pool.hidden_keys, group})


def _list_views(pool: Pool, no_labels: np.ndarray) -> list[View]:
    """How the rows are compared: by their other columns, and by any stored answers."""
    if pool.inputs is None or not pool.has_inputs:
        keys = _list_other_keys(pool)
        if pool.table is None or not keys or pool.options.copies == "independent":
            return []
        import pyarrow as pa

        # A large table goes by its inputs alone, as in training, which spares memory.
        views = large_views.views_of(pool.table, keys)
        pa.default_memory_pool().release_unused()  # Or it holds on to what reading has freed.
        return views
    views = views_of(pool.inputs)
    vectors: list[np.ndarray] = []
    for answers in pool.answers.values():
        vectors += [answers.codes] if isinstance(answers, Coded) else list(answers.T)
    return outcome_views.with_outputs(views, vectors, None, no_labels) if vectors else views
