"""From confusion tables to claims: counts each question's mistakes, and bounds their rate."""

import collections
from collections.abc import Callable, Sequence
from fractions import Fraction

from rpb_jax.base.errors import RpbError
from rpb_jax.certificates import arithmetic
from rpb_jax.certificates.arithmetic import BoundRequest
from rpb_jax.certificates.asking import Question, Questions
from rpb_jax.certificates.claims import Baseline, Claim
from rpb_jax.certificates.confusion import Confusion
from rpb_jax.certificates.ledger import Share, round_fraction_down, round_fraction_up
from rpb_jax.certificates.metrics import CLAIMABLE_METRICS, MistakeCount, TableSums

# Requests an upper bound on a rate of mistakes, given the mistakes, the examples and a share.
RateInequality = Callable[[int, int, Share], BoundRequest]


def answer_questions(
    asked: Sequence[tuple[Question, Share]],
    tables: Sequence[Confusion],
    classes: Sequence[str],
    inequality: RateInequality,
    *,
    classifier: str,
    draws: int = 1,
) -> list[Claim]:
    """Makes a claim for each question, from the confusion tables.

    A claim is about a part of the examples, such as a class within a subgroup. Given which examples
    lie in that part, they are an independent sample of it, so the usual inequalities hold there. A
    metric that averages several rates divides its share equally among them.

    Args:
      asked: The questions, each with its share.
      tables: The confusion tables. A subgroup without one is empty.
      classes: The names of the classes.
      inequality: What bounds a rate of mistakes.
      classifier: The name that the claims carry.
      draws: The outcomes that the tables hold for each example.
    """
    sums_by_subgroup = {table.subgroup: TableSums(table, len(classes)) for table in tables}
    empty = TableSums(Confusion(), len(classes))
    rates_by_question = []
    requests = {}
    for index, (question, share) in enumerate(asked):
        sums = sums_by_subgroup.get(question.subgroup, empty)
        rates = CLAIMABLE_METRICS[question.metric].count_rates(sums, question.label)
        rates_by_question.append(rates)
        share_of_rate = share.times(Fraction(1, len(rates)))
        for part, rate in enumerate(rates):
            if rate.outcomes % draws:
                raise RpbError(f"a confusion table does not hold {draws} draws for each example")
            n = rate.outcomes // draws
            if n:
                requests[index, part] = inequality(rate.mistakes, n, share_of_rate)
    upper_bounds = arithmetic.evaluate(requests)

    claims = []
    for index, (question, share) in enumerate(asked):
        rates = rates_by_question[index]
        # A rate without examples has the trivial bound.
        bounds = [Fraction(upper_bounds.get((index, part), 1)) for part in range(len(rates))]
        mean_bound = Fraction(sum(bounds), len(bounds))
        is_lower = CLAIMABLE_METRICS[question.metric].is_lower
        claim = Claim(
            metric=question.metric,
            class_=None if question.label is None else classes[question.label],
            subgroup=None if question.subgroup is None else dict([question.subgroup]),
            n=sum(rate.outcomes for rate in rates) // draws,
            estimate=_estimate_metric(rates, is_lower=is_lower),
            lower=round_fraction_down(1 - mean_bound) if is_lower else None,
            upper=None if is_lower else round_fraction_up(mean_bound),
            delta=share.total,
            classifier=classifier,
        )
        claims.append(claim)
    return claims


def _estimate_metric(rates: Sequence[MistakeCount], *, is_lower: bool) -> float | None:
    """Averages the rates of mistakes that have examples; None if none has.

    For a metric that `is_lower`, such as recall, it returns 1 minus that mean.
    """
    observed = [Fraction(rate.mistakes, rate.outcomes) for rate in rates if rate.outcomes]
    if not observed:
        return None
    mean = sum(observed) / len(observed)
    return float(1 - mean if is_lower else mean)


def count_mistakes(
    question: Question, tables: Sequence[Confusion], n_classes: int
) -> Sequence[MistakeCount]:
    """Counts each rate of mistakes that the question's metric averages, within its subgroup."""
    matching = [table for table in tables if table.subgroup == question.subgroup]
    table = matching[0] if matching else Confusion()
    return CLAIMABLE_METRICS[question.metric].count_rates(
        TableSums(table, n_classes), question.label
    )


def request_exact_tail(mistakes: int, n: int, share: Share) -> BoundRequest:
    """Requests the exact binomial tail: the `RateInequality` of a network that saw no example."""
    return arithmetic.request_binomial_tail(mistakes, n, share.total)


def find_majority_baseline(table: Confusion, classes: Sequence[str]) -> Baseline | None:
    """Finds the most frequent class in a table, and the error of always answering it."""
    by_label = TableSums(table, len(classes)).by_label
    class_counts = {name: by_label[label] for label, name in enumerate(classes)}
    return Baseline.of(class_counts, table.total)


def check_tables(tables: Sequence[Confusion], asked: Questions, outcomes: int) -> Confusion:
    """Refuses tables whose counts do not fit `outcomes`, and returns the table of all examples."""
    by_subgroup = {table.subgroup: table for table in tables}
    if None not in by_subgroup or len(by_subgroup) < len(tables):
        raise RpbError("claims need one confusion table of all examples, and one for each subgroup")
    overall = by_subgroup[None]
    if overall.total != outcomes:
        raise RpbError(f"the confusion table sums to {overall.total}, not to {outcomes}")

    n_classes = len(asked.classes)
    total_by_column: collections.Counter[str] = collections.Counter()
    for table in tables:
        # A prediction equal to `n_classes` stands for an answer that is no class.
        if any(label >= n_classes or predicted > n_classes for label, predicted, _ in table.cells):
            raise RpbError(f"a confusion table has more than the {n_classes} classes")
        if table.subgroup is not None:
            column, _ = table.subgroup
            total_by_column[column] += table.total
    for column, total in total_by_column.items():
        if total > outcomes:
            raise RpbError(f"the tables of {column} hold {total} outcomes, of {outcomes} in all")
    return overall
