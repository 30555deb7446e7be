"""Signs that data may void a certificate. Each yields warnings, and changes nothing."""

import dataclasses
import math
import re
from collections.abc import Container, Iterator

import numpy as np

from rpb_jax.data import dates, hashing, pictures
from rpb_jax.data.cells import Column
from rpb_jax.data.dataset import Dataset, Inputs, Several
from rpb_jax.data.labels import Coded
from rpb_jax.data.messages import listing, quote
from rpb_jax.data.options import items_of
from rpb_jax.data.pictures import Pictures
from rpb_jax.data.spelling import MISSING_INPUTS, column_key, is_marker
from rpb_jax.data.table import RawTable, Table
from rpb_jax.errors import RpbError

# Real columns depend on each other, so a row must be this many times more frequent than chance.
_UNLIKELY, _IMPOSSIBLE = 30, 1e6
# Copies are worth a warning from these shares of the rows on: unlikely ones, and pairs of
# impossible ones. Twice the share of pairs is what they add to the variance of an error rate.
_MANY, _FEW = 0.1, 0.005
_ROWS_SAMPLED, _COLUMNS_SAMPLED, _MOST_OWN_NUMBERS = 4096, 1024, 3
_MOST_CELLS = 2**26  # in which such numbers are looked for

_ROWS_TO_INSPECT = 200_000
_FEWEST_ROWS, _FEWEST_SORTED_ROWS = 50, 20
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid)([\W_]|$))|[a-z]I[Dd]$|(?i:^(patient|subject|participant|person|"
    r"customer|client|user|member|account|household)[\W_]?(id|no|nr|num|number|code)?$)"
)
_PATH = re.compile(r"(?!\w+://)[^\n]{0,200}\w[/\\][^/\\\n]{1,100}\.[a-zA-Z]\w{1,4}")
_TOTAL = re.compile(
    r"(?i)((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt(summe|ergebnis)?|итого|всего|"
    r"合计|总计|合計)( général| general)?:?"
)


def copies(dataset: Dataset, hashes: np.ndarray) -> Iterator[str]:
    """Warns of copies, exact or under numbers of their own. `hashes` are the `row_hashes`.

    Rows of a few common values repeat in any large sample, and are independent all the same. So
    each repeated row is compared with how often it would occur if its columns were independent.
    """
    x, but_for = dataset.x, "exactly"
    if own := _own_numbers(x):
        if isinstance(x, Table):
            x = x.only(tuple(key for key in x.keys if key not in own))
        elif isinstance(x, np.ndarray):
            x = np.delete(x, list(map(int, own)), axis=1)
        hashes = hashing.row_hashes(dataclasses.replace(dataset, x=x))
        but_for = f"but for column {listing(own.values())}"
    rows = np.arange(len(hashes))
    if dataset.groups is not None:  # Within a group, rows may be alike.
        rows = np.unique(hashes + dataset.groups.codes.astype(np.uint64), return_index=True)[1]
    _, first, times = np.unique(hashes[rows], return_index=True, return_counts=True)
    n, repeats = len(rows), len(rows) - len(first)
    if repeats <= 2:
        return
    is_written_twice = len(times) == 1 or (len(times) >= 20 and np.gcd.reduce(times) > 1)
    rng, repeated = np.random.default_rng(0), np.flatnonzero(times > 1)
    judged = rng.permutation(repeated)[:_ROWS_SAMPLED]
    others = rng.permutation(rows)[:_ROWS_SAMPLED]
    expected = n * _chances(x, hashes, rows[first[judged]], others)
    extra, share = times[judged] - 1, len(repeated) / len(judged) / n
    many = np.maximum(extra - _UNLIKELY * expected, 0).sum() * share
    pairs = (extra * (extra + 1) / 2)[extra > _IMPOSSIBLE * expected].sum() * share
    # Without its own number, a row may well be the second one about a place or a product.
    if is_written_twice or (many > _MANY and not own) or pairs > max(_FEW, 2 / n):
        where = "another one" if dataset.groups is None else "one of another group"
        yield (
            f"{repeats:,} of {len(hashes):,} examples repeat {where} {but_for}. If they are copies "
            "(from oversampling, a join or writing twice, say), the examples are not independent "
            "and the certificate is void."
        )


def _columns_of(
    x: Inputs, rows: np.ndarray | slice, keys: Container[str] | None = None
) -> Iterator[tuple[str, Column]]:
    """These rows of a table's columns, or of some entries of an array, by key; or of `keys`."""
    if isinstance(x, Table):
        for key, c in x.columns.items():
            if keys is None or key in keys:
                yield key, dataclasses.replace(c, numbers=c.numbers[rows], codes=c.codes[rows])
    elif not isinstance(x, Pictures):
        for array in x.arrays if isinstance(x, Several) else [x]:
            flat = array.reshape(len(array), -1)
            step = math.ceil(flat.shape[1] / _COLUMNS_SAMPLED)
            for index, entries in enumerate(flat[:, ::step][rows].T):
                name = str(index * step)
                if keys is None or name in keys:
                    yield name, Column.of_numbers(name, entries.astype(np.float64))


def _own_numbers(x: Inputs) -> dict[str, str]:
    """The names, by key, of the few columns in which every row has a value of its own."""
    if not (isinstance(x, Table) or (isinstance(x, np.ndarray) and x.ndim == 2)):
        return {}

    def own_among(rows: slice, keys: Container[str] | None = None) -> Iterator[tuple[str, Column]]:
        columns = _columns_of(x, rows, keys)
        return ((key, c) for key, c in columns if len(np.unique(_values(c))) == len(c.codes))

    width = len(x.keys) if isinstance(x, Table) else x.shape[1]
    if len(x) * width > _MOST_CELLS or width > _COLUMNS_SAMPLED:
        return {}
    # The first rows rule out most columns. Of many that remain, whole numbers and texts go first.
    likely = sorted(own_among(slice(_ROWS_SAMPLED)), key=lambda own: np.any(own[1].numbers % 1 > 0))
    found = {key: column.name for key, column in own_among(slice(None), dict(likely[:16]))}
    return found if len(found) <= min(_MOST_OWN_NUMBERS, width - 2, width // 2) else {}


def _chances(x: Inputs, hashes: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `rows`, the chance that a new row has its inputs, judged from the `others`."""
    if isinstance(x, Pictures):
        return np.zeros(len(rows))
    chances, own_copies = np.ones(len(rows)), _occurrences(hashes[rows], hashes[others])
    for _, column in _columns_of(x, np.concatenate([rows, others])):
        values, sample = np.split(_values(column), [len(rows)])
        seen, codes = _occurrences(values, sample), column.codes[: len(rows)]
        # A value that only its copies have is as rare as its digits or letters make it.
        lengths = np.array([len(column.texts[code]) if code >= 0 else 0 for code in codes])
        rarest = np.where(codes >= 0, 0.5**lengths, _resolution(column.numbers[len(rows) :]))
        is_category = (codes >= 0) & (not column.declared_text) & (lengths < 40)
        seen = seen - own_copies * ~is_category
        chances *= np.maximum(seen / len(others), np.where(is_category, 1 / len(hashes), rarest))
    return chances


def _resolution(numbers: np.ndarray) -> float:
    """The step between a column's values, as a part of the range that most of them lie in."""
    if not (numbers := numbers[np.isfinite(numbers)]).size:
        return 1.0
    fits = (np.allclose(numbers.round(digits), numbers, 1e-7, 0) for digits in range(8))
    unit = 0.1 ** next((digits for digits, does in enumerate(fits) if does), 8)
    step = unit * max(
        1, np.gcd.reduce((numbers / unit).round().clip(-(2**62), 2**62).astype(np.int64))
    )
    return step / (step + 2 * np.subtract(*np.quantile(numbers, [0.75, 0.25])))


def _values(column: Column) -> np.ndarray:
    """A number for each cell, equal only where the cells are. No number is as large as a text's."""
    return np.where(
        column.codes >= 0, (column.codes + 1) * 2.0**200, np.nan_to_num(column.numbers, nan=np.inf)
    )


def _occurrences(values: np.ndarray, sample: np.ndarray) -> np.ndarray:
    sample = np.sort(sample)
    return np.searchsorted(sample, values, "right") - np.searchsorted(sample, values)


def shared_with_test(dataset: Dataset, hashes: np.ndarray) -> Iterator[str]:
    """Test rows or groups that training has too, and test rows whose groups are unknown."""
    if dataset.x_test is None or dataset.y_test is None:
        return
    if dataset.groups is not None and dataset.groups_test is None:
        yield (
            "The test rows have no groups, so they cannot count as independent: the test error is "
            "shown, but no bound or alarm rests on it. Pass groups_test."
        )
    elif dataset.groups is not None and dataset.groups_test is not None:
        known = np.isin(
            hashing.value_hashes(dataset.groups_test), hashing.value_hashes(dataset.groups)
        )
        if known.any():
            yield (
                f"{known.sum():,} of the test set's {len(known):,} groups also occur in training, "
                "so the test error is not that of new groups: keep each group on one side."
            )
    test = dataclasses.replace(dataset, x=dataset.x_test, y=dataset.y_test)
    if isinstance(dataset.x, Table) and isinstance(test.x, Table):
        keys = tuple(key for key in dataset.x.keys if key in test.x.keys)
        if keys != dataset.x.keys:
            return  # The encoder refuses such a test set.
        test = dataclasses.replace(test, x=test.x.only(keys))
    n_test, shared = len(test.y), int(np.isin(hashing.row_hashes(test), hashes).sum())
    # A new row equals a training row about as often as a training row equals another one.
    counts = np.unique(hashes, return_counts=True)[1]
    chance = (counts[counts > 1].sum() + 1) / (len(hashes) + 2)
    spread = math.sqrt(n_test * chance * (1 - chance) * (1 + 2 * n_test / len(hashes)))
    if shared > n_test * chance + 4 * spread + 1:
        yield (
            f"{shared:,} of {n_test:,} test examples are also training examples, so the test "
            "error will look better than it is: remove them from the test set."
        )


def groups_spelled_twice(groups: Coded) -> Iterator[str]:
    """Groups whose names differ only in case, spaces or leading zeros."""
    if not any(isinstance(value, str) for value in groups.values):
        return
    import pyarrow as pa
    import pyarrow.compute as pc

    folded = pc.utf8_lower(pa.array(map(str, groups.values), pa.large_string()))
    for pattern, kept in ((r"(^|[^\d.])0+(\d)", r"\1\2"), (r"(\pL)[ _-]+(\d)|\s+(\D)", r"\1\2\3")):
        folded = pc.replace_substring_regex(folded, pattern, kept)
    codes = np.asarray(folded.dictionary_encode().indices)
    if (times := np.bincount(codes)).max() > 1:
        pair = [groups.values[i] for i in np.flatnonzero(codes == times.argmax())[:2]]
        yield (
            f"{np.sum(times > 1):,} groups have a second spelling, such as {listing(pair)}, and "
            "count as two independent ones. If they are one, the certificate is void: spell each "
            "group in one way."
        )


def looks_like_identifier(name: str) -> bool:
    return _IDENTIFIER.search(name) is not None


def repeated_identifiers(table: Table) -> Iterator[str]:
    """Columns that are no inputs or are named like identifiers, and may say whose row it is."""
    named = (table.options.label_column or "", *items_of(table.options.subgroup_columns))
    for key, (cells, *_) in table.raw.by_key.items():
        is_suspect = key not in table.keys or looks_like_identifier(cells.name)
        if is_suspect and key not in map(column_key, named):
            yield from rows_that_share(table.raw, key)


def rows_that_share(raw: RawTable, key: str) -> Iterator[str]:
    """One such column, if it repeats in the table's first rows."""
    try:
        reader = raw.reader(key).first(_ROWS_TO_INSPECT)
        texts, codes = reader.spelled()
    except RpbError:
        return  # Lists or the like, in a column that is not used.
    name, n = reader.cells.name, len(codes)
    counts = np.bincount(codes)[[not is_marker(text, ("", *MISSING_INPUTS)) for text in texts]]
    if not looks_like_identifier(name) and (len(counts) < 20 or _are_measurements(texts[:20])):
        return
    # A part of a long table shows only a part of its repeats.
    if len(counts) > 1 and counts.sum() - len(counts) > max(2, 0.02 * n * n / len(raw.row_numbers)):
        first = "the first " if n < len(raw.row_numbers) else ""
        yield (
            f"Column {quote(name)} has {len(counts):,} different values in {first}{n:,} rows. If "
            "rows that share one belong to one patient, customer or the like, they are not "
            "independent and the certificate is void: name it in --group_column."
        )


def _are_measurements(texts: tuple[str, ...]) -> bool:
    """Whether cells are fractions or dates, which identify nobody."""
    return any(
        re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", text) or not np.isnan(dates.readings(text)).all()
        for text in texts
    )


def columns_that_give_the_label_away(x: Inputs, y: np.ndarray) -> Iterator[str]:
    """Columns that count the rows, that are the label under other names, or that hold paths."""
    if isinstance(x, np.ndarray) and x.ndim > 2:
        return
    rows = np.arange(0, len(x), max(1, len(x) // 2000))
    labels = np.unique(y[rows], axis=0, return_inverse=True)[1].ravel()
    n_classes, changes = labels.max() + 1, np.count_nonzero(np.diff(labels))
    is_sorted = bool(0 < changes < min(3 * n_classes, len(rows) / 10))
    fix = "pass --ignore_columns" if isinstance(x, Table) else "drop it"
    # Where there is little else to learn from, such a column is what the task is about.
    is_vector, is_wide = getattr(x, "shape", ())[1:] == (1,), len(getattr(x, "keys", ())) > 3
    for _, column in _columns_of(x, rows):
        if column.declared_text:
            yield from _paths_as_text(column)
        elif len(rows) < (_FEWEST_SORTED_ROWS if is_sorted else _FEWEST_ROWS):
            continue
        elif (is_sorted or not is_vector) and _keeps_one_direction(column, dates_too=is_sorted):
            yield (
                f"Column {column.name!r} counts the rows, or at least rises or falls from each to "
                "the next. In a sorted file it gives away the label, which it will not do for new "
                f"examples: {fix}."
            )
        elif is_wide and 1 < n_classes < len(rows) / 10:
            values, which = column.values(np.arange(len(rows)))
            if len(np.unique(which)) == n_classes == len(np.unique(labels * len(values) + which)):
                yield (
                    f"Column {column.name!r} has one value for each class, so it gives the label "
                    f"away. Unless it is known whenever a prediction is needed, {fix}."
                )


def _paths_as_text(column: Column) -> Iterator[str]:
    def is_picture(text: str) -> bool:
        return text.lower().endswith(pictures.SUFFIXES)

    texts = [column.texts[code] for code in column.codes[:100]]
    paths = [text for text in texts if is_picture(text) or _PATH.fullmatch(text)]
    if 2 * len(paths) > len(texts):
        odd = [f" (not {quote(text)})" for text in column.texts if not is_picture(text)]
        yield (
            f"Column {column.name!r} holds paths, such as {quote(paths[0])}, which are read as "
            "text and may give the label away. For pictures, give their folder, or a list of "
            f"pictures' paths alone{''.join(odd[:1])}."
        )


def _keeps_one_direction(column: Column, *, dates_too: bool) -> bool:
    values = column.numbers
    if dates_too and np.isnan(values).all():
        values = column.dates(np.arange(len(values)))[:, 0]
    steps = np.diff(values[~np.isnan(values)])
    # A few steps may go the other way, where files were joined.
    against, along = sorted([np.sum(steps > 0), np.sum(steps < 0)])
    return bool(along > 0.95 * len(values) - 2 and against <= 3 + len(values) / 200)


def rows_of_totals(table: Table) -> Iterator[str]:
    """A last row that is called a total, or that holds the sums of the rows above it."""
    last, causes = len(table) - 1, []
    for cells in table.raw.cells if last >= 3 else ():
        is_text = cells.values is not None and "string" in str(cells.values.type)
        text = cells.values[last].as_py() if is_text else None
        if isinstance(text, str) and _TOTAL.fullmatch(text.strip()):
            above = cells.values[max(0, last - 1000) : last].to_pylist()
            causes += [f"is called {quote(text)}"] * (above.count(text) <= len(above) / 20)
    for column in table.columns.values() if last >= 10 else ():
        above = column.numbers[:last]
        is_sum = math.isclose(column.numbers[last], np.nansum(above), rel_tol=1e-6)
        if is_sum and np.sum(above > 0) >= 10 and column.numbers[last] > np.nanmax(above):
            causes.append(f"holds the sum of column {column.name!r}")
    for cause in causes[:1]:
        yield (
            f"{table.source}, row {table.raw.row_numbers[last]} {cause}, and counts as an example: "
            "remove it, and any other row of totals."
        )
