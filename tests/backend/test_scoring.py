import jax
import numpy as np
import pytest

from rpb_jax import RpbError
from rpb_jax.backend import scoring
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.scoring import Scorer
from tests.sampling.cases import KEY, Arrays, first_output, network_of, uneven


def both(outputs, label):
    return {"outputs": outputs, "label": label}


def test_draws_depend_on_position_and_not_on_chunks_or_feeding():
    network, x = network_of("dense")
    source, devices, gaussian = Arrays(np.tile(x, (300, 1))), Devices.all(), uneven(network)

    def scores(positions, resident=True, chunk_bytes=None, draw=0):
        scorer = Scorer(network, devices, chunk_bytes=chunk_bytes)
        feed = DeviceExamples(source, devices, resident=resident)
        return scorer.scores(KEY, gaussian, feed, positions, first_output, draw=draw)

    everything = scores(range(300))
    assert len(np.unique(everything)) == 300  # Equal inputs, but a classifier for each.
    assert not np.isin(scores(range(300), draw=1), everything).any()
    np.testing.assert_allclose(scores(range(7, 291), False, 3000), everything[7:291], atol=1e-5)


def test_draws_from_one_pass_are_those_made_one_by_one(monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_DRAWS", 4)
    network, x = network_of("dense")
    devices = Devices.all()
    work = (
        KEY,
        uneven(network),
        DeviceExamples(Arrays(np.tile(x, (300, 1))), devices),
        range(3, 300),
    )
    together = Scorer(network, devices).scores_of_draws(*work, first_output, range(2, 8))
    apart = [Scorer(network, devices).scores(*work, first_output, draw=d) for d in range(2, 8)]
    np.testing.assert_allclose(together, apart, atol=1e-5)


@pytest.mark.parametrize("positions", [range(5, 1500), range(0)])
def test_one_network_is_scored_without_noise(positions):
    network, _ = network_of("dense")
    x, devices = np.random.default_rng(0).normal(size=(1500, 4)).astype("f"), Devices.all()
    feed = DeviceExamples(Arrays(x), devices)
    scores = Scorer(network, devices).fixed_scores(network.mean, feed, positions, both)
    assert scores["label"].tolist() == list(positions)
    expected = np.asarray(jax.jit(network.apply)(network.mean, x))[positions]
    np.testing.assert_allclose(scores["outputs"], expected, atol=1e-5)


@pytest.mark.parametrize("resident", [True, False])
def test_a_view_of_the_first_examples_refuses_the_others(resident):
    feed = DeviceExamples(
        Arrays(np.arange(10, dtype="f")[:, None]), Devices.all(), resident=resident
    )
    view, inside = feed.first(4), np.array([3, 0])
    assert (len(view), len(feed)) == (4, 10)
    assert view.take(inside)[1].tolist() == view.batch(inside)[1].tolist() == [3, 0]
    assert (view.pool(inside)[0][0] is feed.pool(inside)[0][0]) == resident
    for read in (view.take, view.pool, view.batch):
        for outside in (4, -1):
            with pytest.raises(RpbError, match="only the first 4"):
                read(np.array([0, outside]))
    with pytest.raises(RpbError, match="no first 5"):
        view.first(5)
