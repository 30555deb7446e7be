"""`rpb_jax.compare` on stored answers."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import rpb_jax
from rpb_jax import RpbError, RpbWarning, bounds, compare
from rpb_jax.data import limits
from tests.commands.pools import flip, labels_at, make_pool

POOL, TRUTH = make_pool()
OLD = POOL.old.to_numpy()
NEW = POOL.new.to_numpy()


def test_the_bounds_are_those_of_the_pure_function_on_the_stored_order(tmp_path):
    first = compare(OLD, NEW, workdir=tmp_path)
    assert sorted(first.to_label) == list(np.flatnonzero(OLD != NEW)) != list(first.to_label)
    rows = first.to_label
    found = compare(OLD, NEW, labels_at(TRUTH, rows[:50]), workdir=tmp_path)
    assert list(found.to_label) == list(rows[50:])

    excess = (NEW != TRUTH)[rows].astype(float) - (OLD != TRUTH)[rows]
    positions = np.load(tmp_path / "order.npz")["positions"]
    deltas = np.array([claim.delta for claim in found.certificate.claims])
    with jax.enable_x64(True):
        expected = bounds.replacement_bound(
            positions, [excess, -excess], labelled=np.arange(len(rows)) < 50, n=4000, delta=deltas
        )
    assert [found.upper, -found.lower] == pytest.approx(expected.tolist(), abs=1e-12)
    assert deltas[0] > 0.033 and deltas.sum() <= 0.035
    assert first.lower < found.lower < 0 < found.upper < first.upper


@pytest.mark.parametrize(
    ("lost", "won", "verdict"),
    [(0.005, 0.03, "not_worse"), (0.04, 0.002, "worse"), (0.02, 0.015, "undecided")],
)
def test_verdicts(lost, won, verdict):
    pool, truth = make_pool(lost=lost, won=won)
    found = compare(pool.old, pool.new, truth)
    assert lost - won - 0.02 < found.lower < found.upper < lost - won + 0.02
    assert found.verdict == verdict and not len(found.to_label)
    assert str(found).lower().startswith(verdict.replace("_", " "))
    assert found.labels_needed == (None if verdict == "undecided" else 0)


def test_equal_models_need_no_label():
    for answers in (OLD, np.zeros(4000, int)):
        found = compare(answers, answers)
        assert found.verdict == "not_worse" and 0 < found.upper < 0.002
    assert compare(OLD[:20], OLD[:20]).verdict == "undecided"


def test_the_forecast_is_about_right():
    ratios = []
    for seed in range(21):
        pool, truth = make_pool(15_000, seed=seed)
        first = compare(pool.old, pool.new)
        labels = labels_at(truth, first.to_label[: first.labels_needed])
        ratios.append(compare(pool.old, pool.new, labels).upper / 0.005)
    assert 0.7 < np.median(ratios) < 1.3


def test_the_order_depends_on_the_seed_and_the_pool_but_on_no_label():
    def order(pool, **more):
        return list(compare("old", "new", data=pool, **more).to_label)

    plain = order(POOL)
    assert order(POOL.assign(label=labels_at(TRUTH, plain[:9]))) == plain[9:]
    assert order(POOL, margin=0.1, confidence=0.5) == plain
    for other in (order(POOL, seed=1), order(POOL.assign(amount=-POOL.amount))):
        assert other != plain and sorted(other) == sorted(plain)


def test_a_skipped_row_counts_against_both_bounds():
    rows = compare(OLD, NEW).to_label
    honest = compare(OLD, NEW, TRUTH)
    flattering = compare(OLD, NEW, labels_at(TRUTH, rows[(NEW == TRUTH)[rows]]))
    assert flattering.upper == pytest.approx(honest.upper) and flattering.lower < honest.lower


def test_what_is_no_class_is_missing_and_none_of_these_is_an_error_of_both():
    rows = compare(OLD, NEW).to_label
    labels = labels_at(TRUTH, rows[:10])
    labels[rows[:6]] = ["unsure", "yse", " ", "?", "None of these", labels[rows[5]].upper()]
    with pytest.warns(RpbWarning, match="missing: 2 "):
        found = compare(OLD, NEW, labels)
    assert list(found.to_label[:5]) == [*rows[:4], rows[10]]
    counts = found.certificate.candidates[0].counts
    assert (counts.total, counts.both) == (6, 1)


@pytest.mark.parametrize("classes", [["no", "yes"], ["yes", "none of these", "no"]])
def test_declaring_the_classes_changes_no_count(classes):
    declared = compare(OLD, NEW, TRUTH, classes=classes).certificate
    assert declared.candidates == compare(OLD, NEW, TRUTH).certificate.candidates
    assert declared.candidates[0].counts.posterior_only == np.sum((NEW != OLD) & (OLD == TRUTH))


def test_numbers_are_labels_in_any_type():
    old, new, truth = (own == "yes" for own in (OLD, NEW, TRUTH))
    rows = compare(old.astype(int), new).to_label[:30]
    as_floats = np.full(4000, np.nan)
    as_floats[rows] = truth[rows]
    forms = (as_floats, pd.Series(as_floats).astype("Int64"), list(labels_at(truth, rows)))
    forms += (dict(zip(rows, truth[rows], strict=True)),)
    found = [compare(old.astype(int), new, labels).certificate for labels in forms]
    assert found == found[:1] * 4 and found[0].candidates[0].labels == 30


def test_a_missing_answer_stops_the_run_unless_it_is_a_declared_failure():
    old = OLD.astype(object)
    new = OLD.astype(object)
    old[:30] = None
    new[20:35] = None
    with pytest.raises(RpbError, match=r"30 of the answers in 'old'.*expected:old"):
        compare(old, new)
    found = compare(old, new, TRUTH, assume="expected:old,expected:new").certificate
    counts = found.candidates[0].counts
    assert counts.total == 25
    assert counts.reference_only == np.sum(OLD[:20] == TRUTH[:20])


def test_candidates_share_labels_and_divide_delta():
    worse = flip(OLD, np.arange(4000) % 20 == 0)
    candidates = {"worse": worse, "fine": NEW}
    rows = compare(OLD, candidates).to_label
    assert sorted(rows) == list(np.flatnonzero((OLD != NEW) | (worse != OLD)))
    found = compare(OLD, candidates, TRUTH, margin=0.015)
    certificate = found.certificate
    assert [each.verdict for each in certificate.candidates] == ["worse", "not_worse"]
    assert (certificate.new, found.verdict) == ("fine", "not_worse")
    assert certificate.claims[0].delta == pytest.approx(0.035 * 0.95 / 2)
    assert sum(claim.delta for claim in certificate.claims) <= 0.035
    assert pickle.loads(pickle.dumps(found)).certificate == certificate


def test_one_random_row_of_each_group_counts_whether_or_not_it_disagrees():
    groups = np.arange(4000) // 4
    found = compare(OLD, flip(OLD, np.arange(4000) % 4 == 0), groups=groups)
    assert (found.certificate.n, found.certificate.unit) == (1000, "groups")
    assert 200 < len(found.to_label) < 300 and "new group" in str(found)


@pytest.mark.parametrize("is_large", [False, True])
def test_copies_are_refused_or_count_once(is_large, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "is_large", lambda *_: is_large)
    twice = pd.concat([POOL, POOL], ignore_index=True)
    with pytest.raises(RpbError, match="--copies"):
        compare("old", "new", data=twice)
    once = compare("old", "new", data=twice, copies="once", workdir=tmp_path)
    assert once.certificate.n == 4000 and len(once.to_label) == np.sum(OLD != NEW)
    assert rpb_jax.verify(tmp_path, twice) == once.certificate


def test_a_column_that_is_the_same_in_all_rows_makes_no_copies():
    assert compare("old", "new", data=POOL[["old", "new"]].assign(site="A")).certificate.n == 4000


def test_costs_weigh_the_mistakes():
    costs = rpb_jax.Loss.from_costs([[0, 0.1], [1, 0]])
    cautious = np.where(np.arange(4000) % 10 == 0, "yes", OLD)
    assert compare(OLD, cautious, TRUTH).verdict == "worse"
    found = compare(OLD, cautious, TRUTH, loss=costs)

    def mean_cost(answers):
        return np.mean((answers != TRUTH) * np.where(TRUTH == "yes", 1, 0.1))

    assert found.lower < mean_cost(cautious) - mean_cost(OLD) < found.upper < 0.006


def test_a_regression_is_compared_in_its_own_units():
    rng = np.random.default_rng(0)
    truth = rng.normal(100, 20, 1000)
    old = truth + rng.normal(0, 5, 1000)
    new = np.where(np.arange(1000) % 2, old, truth + rng.normal(0, 2, 1000))
    assert len(compare(old, new, loss="absolute_error:50").to_label) == 500
    found = compare(old, new, truth, margin=0, loss="absolute_error:50")
    seen = np.mean(np.abs(new - truth) - np.abs(old - truth))
    assert seen - 1 < found.lower < seen < found.upper < 0
    assert found.verdict == "not_worse" and "is lower than" in str(found)


def test_the_old_bound_is_carried_along_a_chain(tmp_path):
    earlier, truth = make_pool(seed=1)
    old = rpb_jax.certify_predictions(truth, earlier[["new", "old"]], workdir=tmp_path / "old")
    first = compare(OLD, NEW, TRUTH, old_certificate=tmp_path / "old", workdir=tmp_path / "c")
    assert first.certificate.own_bound == pytest.approx(old.claims[1].upper + first.upper)
    assert first.certificate.joint_confidence == 0.93
    assert "no drift" in first.certificate.assumptions[-1]
    assert compare(OLD, NEW, workdir=tmp_path / "c").certificate == first.certificate

    later, _ = make_pool(seed=2)
    second = compare(later.old, later.new, old_certificate=tmp_path / "c").certificate
    assert second.own_bound == pytest.approx(first.certificate.own_bound + second.upper)
    assert second.joint_confidence == 0.895
    with pytest.raises(RpbError, match="already builds on"):
        lower = rpb_jax.certify_predictions(truth, truth)
        compare(OLD, NEW, old_certificate=lower, workdir=tmp_path / "c")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compare(OLD, NEW), "only a difference"),
        (lambda: rpb_jax.certify_predictions(TRUTH, OLD, groups=np.arange(4000)), "counts groups"),
        (lambda: rpb_jax.certify_predictions(TRUTH, {"a": OLD, "b": NEW}), "one of these names"),
        (lambda: rpb_jax.certify_predictions(TRUTH, OLD).with_doubts(["Copies."]), "alarm"),
        (lambda: rpb_jax.certify_predictions([1, 2], [1, 2], loss="absolute_error:1"), "expected"),
    ],
)
def test_a_certificate_about_something_else_is_not_carried(make, message):
    with pytest.raises(RpbError, match=message):
        compare(OLD, NEW, old_certificate=make())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((OLD, NEW[1:]), {}, "one answer for each row"),
        ((OLD, NEW, TRUTH[1:]), {}, "one entry for each"),
        ((OLD, NEW, {4000: "yes"}), {}, "labels by row"),
        ((OLD, NEW), {"margin": 5}, "half a point is 0.005"),
        ((OLD, NEW), {"margin": float("nan")}, "margin must"),
        ((OLD[OLD != NEW], NEW[OLD != NEW]), {}, "differ on every row"),
        ((OLD, np.char.upper(NEW.astype(str))), {}, "differ only in case"),
        ((OLD, np.where(OLD == NEW, NEW, "unsure")), {}, "list the true classes"),
        ((OLD, np.linspace(0, 1, 4000)), {}, "no classes"),
        ((OLD, np.ones((4000, 2))), {}, "argmax"),
        ((OLD, {}), {}, "from 1 to"),
        ((POOL.old, POOL.new[::-1]), {}, "indexes"),
        (("old", "new"), {}, "give them as `data`"),
        (("old", "newer"), {"data": POOL}, "no run's directory, and no column"),
        (("old", "old"), {"data": POOL}, "must all be different"),
        (("old", "new"), {"data": POOL, "subgroup_columns": "town"}, "no meaning"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(RpbError, match=message):
        compare(*arguments, **options)


def test_a_bound_from_a_lucky_start_of_the_order_gives_way_to_that_of_the_whole_pool(tmp_path):
    truth = np.arange(2500) % 2
    old = np.where(np.arange(2500) < 110, 1 - truth, truth)
    new = np.where((np.arange(2500) >= 110) & (np.arange(2500) < 155), 1 - truth, truth)
    found = compare(old, new, truth, seed=628, workdir=tmp_path)

    order = np.load(tmp_path / "order.npz")
    excess = np.where(order["rows"] < 110, -1.0, 1.0)
    certificate = found.certificate
    budget = {"n": 2500, "delta": certificate.claims[0].delta}
    labelled = np.ones(155, bool)
    lowest_cut = bounds.replacement_bound(order["positions"], excess, labelled=labelled, **budget)
    bets = {"bets": certificate.bets.sizes, "weights": certificate.bets.weights}
    whole_pool = bounds.betting_bound([110, 2345, 45], [-1, 0, 1], kl=0, **budget, **bets)
    assert lowest_cut < excess.sum() / 2500 < found.upper
    assert found.upper == pytest.approx(float(whole_pool), abs=1e-4)
    assert "so it is better" in certificate.guarantee()
    assert rpb_jax.verify(tmp_path).upper == found.upper
