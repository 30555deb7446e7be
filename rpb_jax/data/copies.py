"""Which rows count where some are copies of others, and when the data are refused for that."""

import dataclasses
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple, TypeVar

import numpy as np

from rpb_jax.data import clusters, hashing, overlap, shuffling
from rpb_jax.data.dataset import Dataset
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import Doubt, itemize, quote
from rpb_jax.data.options import split_items
from rpb_jax.data.repeats import Repeats, have_repeats, select_impossible
from rpb_jax.data.table import Table
from rpb_jax.data.views import View, make_views

_GivenSplit = TypeVar("_GivenSplit")

_MOST_REPEATS_SHOWN = 5  # of the commonest rows, and of the classes
_MOST_CLASSES_WITH_SHARES = (
    100  # More labels are taken for measurements, which have no shares to show.
)
_TOO_FEW_TO_BOUND = 6  # rows of a test set
_CAUSES = "from oversampling, a join, repeated measurements or writing twice"
_WITHOUT_COPIES = (
    "give the file without the copies, as it was before they were made (removing every repeated "
    "row would make common rows rare)"
)
_NO_ROWS = np.zeros(0, int)
# Which copy is kept depends on the data alone, and not on the seed of a run.
_SEED_OF_CHOICE = 0


@dataclasses.dataclass(frozen=True)
class CopyRule:
    """What a result stores in order to count the same rows again.

    Rows that were left out for being too unlikely are listed, so that a later release may judge
    chance otherwise. The random choice under --copies=once belongs to the format.

    Attributes:
      keeps_first: The rule of formats 1 to 4. --copies=once kept the first of the rows with equal
        inputs and label, and without it every row counted.
      left_out: The positions of the copies that were left out though nothing was declared.
      test_left_out: Those in the test set.
      test_digest: A hash of that test set, if it had any.
    """

    keeps_first: bool = False
    left_out: tuple[int, ...] = ()
    test_left_out: tuple[int, ...] = ()
    test_digest: str | None = None


class Copies(NamedTuple):
    """What the search for copies found.

    Attributes:
      rows: Those that count.
      test_rows: Those of the test set that count.
      doubts: Why today's rule would refuse the data, or a stored choice of rows.
      digest: A hash of the rows that count, in any order; None if nothing could be compared.
      rule: Finds these rows again.
      hashes: The `row_hashes` of all rows, if they could be compared.
    """

    rows: np.ndarray
    test_rows: np.ndarray = _NO_ROWS
    doubts: tuple[Doubt, ...] = ()
    digest: str | None = None
    rule: CopyRule = CopyRule()
    hashes: np.ndarray = _NO_ROWS

    def have_digest(self, digest: str | None) -> bool:
        """Whether these are the rows of an earlier `digest`, by any rule that it may have had."""
        # The rows that count, all rows, and one of each, as `CopyRule.keeps_first` counted them.
        choices = (self.hashes[self.rows], self.hashes, np.unique(self.hashes))
        return any(hashing.compute_hex_digest(hashes) == digest for hashes in choices)


class _RowSelection(NamedTuple):
    """The rows of training, or of a test set.

    Attributes:
      declared: Those that count by the user's declaration: all, or one of each.
      left_out: The handful of copies among them.
      doubts: The reasons to refuse the rows that remain.
      hashes: The `row_hashes` of all rows.
    """

    declared: np.ndarray
    left_out: np.ndarray
    doubts: tuple[Doubt, ...]
    hashes: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """The rows that count."""
        return self.declared[~np.isin(self.declared, self.left_out)]


def search_for_copies(
    dataset: Dataset, rule: CopyRule | None = None, views: Sequence[View] | None = None
) -> Copies:
    """Looks for copies among the rows, in the test set, and between the two.

    Args:
      dataset: The examples, with the user's declarations.
      rule: That of a stored result, whose rows then count in place of today's.
      views: How the rows are compared; by default by their inputs. Without any, all rows count.
    """
    if views is None:
        has_inputs = not isinstance(dataset.x, Table) or bool(dataset.x.columns)
        views = make_views(dataset.x) if has_inputs else ()
    if not views:
        every = np.arange(len(dataset.y))
        train = _RowSelection(declared=every, left_out=_NO_ROWS, doubts=(), hashes=_NO_ROWS)
    else:
        train = _select_by_current_rule(dataset, views)
    test_set = _extract_test_set(dataset)
    test = None
    if test_set is not None and views:
        test = _select_test_rows(test_set, views[0], train, lacks_groups=dataset.lacks_test_groups)
    test_digest = None if test is None else _hash_in_order(test.hashes)

    if rule is not None:
        train = _select_as_stored(dataset, train, rule.keeps_first, rule.left_out)
        # Any other test set than the stored one follows today's rule.
        follows_stored_rule = rule.keeps_first or rule.test_digest == test_digest
        if test_set is not None and test is not None and follows_stored_rule:
            test = _select_as_stored(test_set, test, rule.keeps_first, rule.test_left_out)
    else:
        rule = CopyRule(
            left_out=tuple(train.left_out.tolist()),
            test_left_out=() if test is None else tuple(test.left_out.tolist()),
            test_digest=test_digest,
        )

    doubts = (*train.doubts, *overlap.find_shared_groups(dataset))
    if test is not None:
        doubts += test.doubts
    n_test = 0 if dataset.y_test is None else len(dataset.y_test)
    return Copies(
        rows=train.rows,
        test_rows=np.arange(n_test) if test is None else test.rows,
        doubts=doubts,
        digest=hashing.compute_hex_digest(train.hashes[train.rows]) if views else None,
        rule=rule,
        hashes=train.hashes,
    )


def shrink_last_chunk(
    split: _GivenSplit, dataset: Dataset, n: int
) -> _GivenSplit | tuple[float, ...]:
    """Fits the chunks' sizes that the user gave to the n rows, or groups, that count.

    If the sizes add up to all of them, but a handful of copies were left out unasked, the last
    chunk shrinks by those. Any other split is returned as it is.
    """
    if not isinstance(split, list | tuple) or "copies" in dataset.read_options:
        return split
    n_given = len(dataset.y if dataset.groups is None else dataset.groups.values)
    are_sizes = all(isinstance(size, Real) for size in split)
    if n == n_given or not are_sizes or sum(split) != n_given:
        return split
    return (*split[:-1], split[-1] - (n_given - n))


def _select_by_current_rule(dataset: Dataset, views: Sequence[View]) -> _RowSelection:
    """Decides which rows count, by the user's declaration and by what chance explains.

    Under --copies=once, one row of each set with equal inputs counts, unless that would merge
    independent rows. Then, in each view, too many unexplained repeats give a doubt. A handful of
    them count once, unless they are declared independent.

    A view is one way to compare rows, the first being by all inputs. A doubt is a reason to refuse
    the data.
    """
    declaration = dataset.read_options.get("copies")
    hashes = hashing.mix_in_labels(views[0].hashes, dataset.y)
    rows = np.arange(len(hashes))
    if declaration == "once":
        exact, *views = views
        repeats = Repeats.among(exact, rows, dataset.y, dataset.groups)
        rows = _keep_one_of_each(exact.hashes, rows, hashes, dataset.groups)
        lost = repeats.count_lost()
        if lost:
            return _RowSelection(rows, _NO_ROWS, (_make_doubt_against_once(repeats, lost),), hashes)

    left_out = _NO_ROWS
    for view in views:
        remaining = rows[~np.isin(rows, left_out)] if len(left_out) else rows
        if not have_repeats(view.hashes[remaining]):
            continue
        repeats = Repeats.among(view, remaining, dataset.y, dataset.groups)
        if repeats.are_too_many():
            return _RowSelection(
                rows, left_out, (_make_copies_doubt(dataset, views, repeats),), hashes
            )
        if declaration == "independent":
            continue
        copied = remaining[np.isin(view.hashes[remaining], repeats.find_copies())]
        if dataset.groups is not None:
            copied = _select_with_one_label(view.hashes, copied, dataset.y)
        kept = _keep_one_of_each(view.hashes, copied, hashes, dataset.groups)
        left_out = np.union1d(left_out, np.setdiff1d(copied, kept))
    return _RowSelection(rows, left_out, doubts=(), hashes=hashes)


def _select_with_one_label(inputs: np.ndarray, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Those of the rows whose equals all have their label.

    Groups already say which rows measure one thing again. So where a few of them share inputs and
    not labels, no group is a copy of another.
    """
    if not len(rows):
        return rows
    first = np.unique(hashing.mix_in_labels(inputs[rows], y[rows]), return_index=True)[1]
    distinct, n_labels = np.unique(inputs[rows[first]], return_counts=True)
    return rows[np.isin(inputs[rows], distinct[n_labels == 1])]


def _keep_one_of_each(
    inputs: np.ndarray, rows: np.ndarray, hashes: np.ndarray, groups: Coded | None
) -> np.ndarray:
    """Of these rows, a random one of each set with equal `inputs`; with groups, a group's rows.

    The first would not do: in a sorted file it has the lowest label. The choice is keyed by the
    `hashes` of all rows. Without groups it picks the same examples in any order of the rows.
    `inputs` has one hash for each row.
    """
    if not len(rows):
        return rows
    key = f"copies {hashing.compute_hex_digest(hashes)}"
    if groups is None:
        ranks = np.empty(len(rows), int)
        ranks[np.argsort(hashes[rows], kind="stable")] = shuffling.draw_permutation(
            len(rows), _SEED_OF_CHOICE, key
        )
    else:
        # One rank for a whole group, so that a repeated group is kept or dropped as a whole.
        _, first, which = np.unique(groups.codes[rows], return_index=True, return_inverse=True)
        by_appearance = np.argsort(np.argsort(first))
        ranks = shuffling.draw_permutation(len(first), _SEED_OF_CHOICE, key)[by_appearance[which]]
    distinct, sets = np.unique(inputs[rows], return_inverse=True)
    lowest = np.full(len(distinct), len(rows))
    np.minimum.at(lowest, sets, ranks)
    return rows[ranks == lowest[sets]]


def _extract_test_set(dataset: Dataset) -> Dataset | None:
    """The test set with the columns of training; None if there is none that an encoder takes."""
    x = dataset.x_test
    if x is None or dataset.y_test is None:
        return None
    if isinstance(dataset.x, Table) and isinstance(x, Table):
        if dataset.x.columns.keys() - x.columns.keys():
            return None
        x = x.select_columns(dataset.x.columns)
    return dataclasses.replace(dataset, x=x, y=dataset.y_test, groups=dataset.groups_test)


def _select_test_rows(
    test_set: Dataset, training: View, train: _RowSelection, *, lacks_groups: bool
) -> _RowSelection:
    """Decides which test rows count: as for training, but also without copies of training rows.

    More than a handful of those give a doubt.

    Args:
      test_set: The test examples, in the place of a data set's training examples.
      training: The view of all inputs of the training rows.
      train: Which of those count.
      lacks_groups: Whether the test rows form unknown groups. No bound or alarm then rests on
        them, so their own repeats do no harm.
    """
    views = make_views(test_set.x)
    test = _select_by_current_rule(test_set, views)
    own_doubts = () if lacks_groups else test.doubts
    doubts = [doubt._replace(cause=f"In the test set, {doubt.cause}") for doubt in own_doubts]
    rows = test.rows
    inputs = views[0].hashes[rows]
    # Rows of a few common values show an overlap only together with their labels.
    shared = list(overlap.find_shared_rows(train.hashes[train.rows], test.hashes[rows]))
    if len(rows) > _TOO_FEW_TO_BOUND:
        shared += overlap.find_shared_rows(training.hashes[train.rows], inputs)
    test = test._replace(doubts=(*doubts, *shared[:1]))
    if shared or are_declared_new(test_set):
        return test
    in_training = np.intersect1d(training.hashes, inputs, return_indices=True)[1]
    impossible = select_impossible(training, in_training, len(rows))
    copied = rows[np.isin(inputs, training.hashes[impossible])]
    if len(copied) == len(rows):  # Too few to be refused, and a test set cannot be empty.
        return test
    return test._replace(left_out=np.union1d(test.left_out, copied))


def are_declared_new(dataset: Dataset) -> bool:
    """Whether the user has declared rows that equal earlier ones to be independent of them."""
    options = dataset.read_options
    assumed = [item.strip() for item in split_items(options.get("assume"))]
    return options.get("copies") == "independent" or "new_rows" in assumed


def _select_as_stored(
    dataset: Dataset, today: _RowSelection, keeps_first: bool, left_out: Sequence[int]
) -> _RowSelection:
    """The rows that a stored result counted, with a reason to refuse if today's rule differs.

    Args:
      dataset: The result's data.
      today: What today's rule selects of them.
      keeps_first: That of the result's `CopyRule`.
      left_out: The copies that it lists for these rows.
    """
    declaration = dataset.read_options.get("copies")
    if declaration == "independent":
        return today
    stored = today._replace(left_out=np.array(left_out, int))
    if keeps_first and declaration == "once":
        first = _keep_first_of_each(hashing.row_hashes(dataset), dataset.groups)
        stored = stored._replace(declared=first)
    n_stored = len(stored.rows)
    n_today = len(today.rows)
    is_far_off = abs(n_stored - n_today) > clusters.count_tolerated_repeats(n_stored)
    is_borne_out = np.isin(left_out, today.left_out).all() and not is_far_off
    if today.doubts or is_borne_out:
        return stored
    doubt = Doubt(
        f"The certificate counted {n_stored:,} rows, but by their inputs, and under `certify` "
        f"their predictions and scores, these are {n_today:,} different examples: give the data "
        "with all their columns, or make the certificate again in a new directory"
    )
    return stored._replace(doubts=(doubt,))


def _keep_first_of_each(hashes: np.ndarray, groups: Coded | None) -> np.ndarray:
    """The rows to keep: the first with each hash, and its copies within its own group."""
    _, first_rows, hash_codes = np.unique(hashes, return_index=True, return_inverse=True)
    units = np.arange(len(hash_codes)) if groups is None else groups.codes
    unit_of_first_copy = units[first_rows[hash_codes]]
    return np.flatnonzero(units == unit_of_first_copy)


def _hash_in_order(hashes: np.ndarray) -> str:
    """One hash of the hashes of some rows, which also depends on their order."""
    return hashing.compute_hex_digest(hashing.mix_in_numbers(hashes, np.arange(len(hashes))))


def _make_copies_doubt(dataset: Dataset, views: Sequence[View], repeats: Repeats) -> Doubt:
    """Makes the reason to refuse rows that repeat more often than chance explains.

    It advises only what would work for these data. `views` are all ways to compare the rows, and
    `repeats` are the equal rows under one of them.
    """
    view = repeats.view
    disregarded = [f"column {itemize(view.own_numbers)}"] if view.own_numbers else []
    if view.disregards_outputs:
        disregarded.append("their predictions")
    likeness = f"but for {' and '.join(disregarded)}" if disregarded else "exactly"
    other = "another one" if dataset.groups is None else "one of another group"

    # With "independent" this doubt is settled, and nobody reads its advice.
    is_declared = "copies" in dataset.read_options
    may_be_independent = True
    if view.disregards_outputs:
        remedy = "give each case once, or name its column with --group_column in the command"
    elif view.own_numbers and not repeats.count_lost():
        remedy = f"leave out {itemize(view.own_numbers)} and add --copies=once to count each once"
    elif not is_declared and not view.own_numbers and _would_accept_once(dataset, views):
        remedy = "add --copies=once to count each once"
    else:
        remedy = _WITHOUT_COPIES
        may_be_independent = len(repeats.times) == 1 or not repeats.is_written_twice()
    advice = f"If they are copies ({_CAUSES}), {remedy}"
    if may_be_independent:
        advice += ". If each was drawn by itself, add --copies=independent to count them all"
    return Doubt(
        f"{repeats.count:,} of {len(dataset.y):,} examples repeat {other} {likeness}, which chance "
        f"does not explain. {_describe_repeats(repeats)} {advice}",
        declaration="copies",
    )


def _would_accept_once(dataset: Dataset, views: Sequence[View]) -> bool:
    """Whether the data would pass under --copies=once."""
    as_once = dataclasses.replace(dataset, read_options={"copies": "once"})
    return not _select_by_current_rule(as_once, views).doubts


def _make_doubt_against_once(repeats: Repeats, lost: int) -> Doubt:
    """Makes the reason to refuse --copies=once: it would merge about `lost` independent rows."""
    return Doubt(
        f"--copies=once would drop {repeats.count:,} of {len(repeats.rows):,} rows, but about "
        f"{lost:,} examples among them may be equal by chance. {_describe_repeats(repeats)} "
        f"Leave the flag out, and {_WITHOUT_COPIES}"
    )


def _describe_repeats(repeats: Repeats) -> str:
    """How often the commonest rows occur, and what counting them once does to the classes."""
    commonest = np.sort(repeats.times[repeats.times > 1])[::-1][:_MOST_REPEATS_SHOWN]
    subject = "rows occur" if len(commonest) > 1 else "row occurs"
    sentence = f"The commonest {subject} {', '.join(f'{times:,}' for times in commonest)} times."
    if repeats.classes is None or len(repeats.classes.values) > _MOST_CLASSES_WITH_SHARES:
        return sentence
    values, codes = repeats.classes
    with_repeats = np.bincount(codes) / len(codes)
    without = np.bincount(codes, 1 / repeats.times[repeats.sets]) / len(repeats.times)
    most_changed = np.argsort(-np.abs(with_repeats - without), kind="stable")[:_MOST_REPEATS_SHOWN]
    shares = ", ".join(
        f"{quote(values[code])} {with_repeats[code]:.1%} and {without[code]:.1%}"
        for code in np.sort(most_changed)
    )
    return f"{sentence} The classes' shares with and without the repeats: {shares}."
