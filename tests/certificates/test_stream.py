import math

import pytest

from rpb_jax import RpbError
from rpb_jax.certificates import (
    BatchEvidence,
    Counts,
    StreamBudget,
    StreamCertificate,
    certify_update,
)
from tests.certificates.formulas import raised, three_events, upper

SECOND = Counts(395, 10, 55, 40)


def two_batches(**budget):
    certificate = StreamCertificate.empty(StreamBudget(**budget))
    certificate = certify_update(
        certificate, BatchEvidence(n=1000, kl=50.0, counts={1: Counts(800, 200)})
    )
    return certify_update(
        certificate, BatchEvidence(n=500, kl=2.0, counts={1: Counts(405, 95), 2: SECOND})
    )


@pytest.mark.parametrize(("horizon", "w1", "w2"), [(None, 1 / 2, 1 / 6), (4, 1 / 4, 1 / 4)])
def test_bounds_pay_for_every_stage_and_every_size(horizon, w1, w2):
    first, second = two_batches(horizon=horizon).stages
    d_mc = 0.01 * w1 * 1000 / (1500 * 1501)
    assert first.bound == pytest.approx(
        raised(295, kl=50, n=1500, m=1500, d=0.025 * w1 / 2, d_mc=d_mc)
    )
    assert first.held_out_bound == pytest.approx(
        upper(0.19, math.log(2 * math.sqrt(500) / (0.025 * w1 / 2)) / 500)
    )
    u = three_events(SECOND, kl=2, n=500, d=0.025 * w2 / 4, d_mc=0.01 * w2 / 3 / 501)
    assert second.bound == pytest.approx((sum(u) - 1 + first.bound) / 2)
    assert second.held_out_bound == 1  # It has seen all that it was scored on.


def test_the_best_stage_is_named_and_history_kept():
    certificate = two_batches()
    assert certificate.tightest == min(stage.tightest for stage in certificate.stages)
    assert certificate.stages[certificate.best_stage - 1].tightest == certificate.tightest
    assert [update.n_seen for update in certificate.history] == [1000, 1500]


def test_a_retired_stage_keeps_its_bound_and_never_returns():
    before = two_batches()
    after = certify_update(before, BatchEvidence(n=500, kl=None, counts={2: SECOND}))
    assert after.stages[0].retired
    assert after.stages[0].tightest == before.stages[0].tightest
    assert after.stages[1].tightest < before.stages[1].tightest
    with pytest.raises(RpbError, match="retired"):
        certify_update(after, BatchEvidence(n=500, kl=None, counts={1: Counts(500)}))


def test_refusals():
    with pytest.raises(RpbError, match="horizon of 1"):
        two_batches(horizon=1)
    with pytest.raises(RpbError, match="sum to 499"):
        certify_update(two_batches(), BatchEvidence(n=500, kl=None, counts={1: Counts(499)}))
    with pytest.raises(RpbError, match="only the first"):
        certify_update(two_batches(), BatchEvidence(n=5, n_reserved=1, kl=None, counts={}))
    with pytest.raises(RpbError, match="horizon"):
        StreamBudget(horizon=0)
