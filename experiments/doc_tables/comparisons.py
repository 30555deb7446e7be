"""Tables about comparisons of two models: the labels that they need."""

from experiments.doc_tables.stored import Rows, read_results


def tabulate_labels() -> Rows:
    """The labels that a verdict needs, beside the random rows that a paired test needs."""
    yield (
        "old model, then new",
        "pool",
        "errors",
        "disagree",
        "margin, points",
        "labels, 50%",
        "random rows, 50%",
        "labels, 90%",
        "random rows, 90%",
    )
    for name, case in read_results("replacement/real_data").items():
        needs: list[str] = []
        for labels, random_rows in zip(case["labels"], case["random_rows"], strict=True):
            needs += _format_needs(labels, random_rows)
        yield (
            name,
            f"{case['rows']:,}",
            f"{case['old_error']:.2%}, {case['new_error']:.2%}",
            f"{case['disagreement']:.2%}",
            f"{100 * case['margin']:.1f}",
            *needs,
        )


def _format_needs(labels: int | None, random_rows: int) -> tuple[str, str]:
    """Writes the cells of the two methods. `labels` is None if all of the pool's were too few."""
    if labels is None:
        return "more than the pool has", f"{random_rows:,}"
    if labels == 0:
        return "none", f"{random_rows:,}"
    return f"{labels:,}", f"{random_rows:,} ({random_rows / labels:.1f}×)"
