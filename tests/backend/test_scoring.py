import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import Recipe, RpbError

# Private: no public name sets the size of a chunk, or shows the outputs of a numbered draw.
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.scoring import Scorer
from tests.helpers import QUICK, blobs
from tests.sampling.cases import KEY, Arrays, first_output, network_of, uneven
from tests.training.learning import fitted, handed


def test_draws_depend_on_position_and_not_on_chunks_or_feeding():
    network, x = network_of("dense")
    source = Arrays(np.tile(x, (300, 1)))
    gaussian = uneven(network)

    def scores(positions, resident=True, chunk_bytes=None, draw=0):
        feed = DeviceExamples(source, resident=resident)
        scorer = Scorer(network, feed.devices, chunk_bytes=chunk_bytes)
        return scorer.score_once(KEY, gaussian, feed, positions, first_output, draw=draw)

    everything = scores(range(300))
    assert len(np.unique(everything)) == 300  # Equal inputs, but a classifier for each.
    assert not np.isin(scores(range(300), draw=1), everything).any()
    np.testing.assert_allclose(scores(range(7, 291), False, 3000), everything[7:291], atol=1e-5)
    assert scores(range(0)).shape == (0,)


def test_draws_from_one_pass_are_those_made_one_by_one():
    network, x = network_of("dense")
    feed = DeviceExamples(Arrays(np.tile(x, (300, 1))))
    scorer = Scorer(network, feed.devices)
    work = (KEY, uneven(network), feed, range(3, 300))
    together = scorer.score_draws(*work, first_output, range(2, 8))
    apart = [scorer.score_once(*work, first_output, draw=draw) for draw in range(2, 8)]
    np.testing.assert_allclose(together, apart, atol=1e-5)


@pytest.mark.slow
def test_one_network_is_scored_without_noise():
    x, y = blobs(1500)
    settings = QUICK | {"stages": None, "method": "holdout", "split": (0.2, 0.8)}
    run = rpb_jax.train((x, y), **settings)
    apply = jax.jit(lambda x: run.network.apply(run.posteriors.stages[-1].mean, x))
    np.testing.assert_allclose(run.predict(x, outputs=True), apply(x), atol=1e-5)

    sample = rpb_jax.data.prepare(rpb_jax.data.from_arrays(x, y), scaling="none")
    held_out, labels = sample.train.take(np.arange(300, 1500))
    errors = np.sum(apply(held_out).argmax(1) != labels)
    assert run.certificate.claims[0].estimate == pytest.approx(errors / 1200)


def test_a_view_of_the_first_examples_refuses_the_others():
    view, whole = handed(*blobs(100), split=(40, 60))
    assert (len(view), len(whole)) == (40, 100)
    inside = np.array([39, 0])
    jax.tree.map(np.testing.assert_array_equal, view.take(inside), whole.take(inside))
    for outside in (40, -1):
        with pytest.raises(RpbError, match="only the first 40"):
            view.take(np.array([0, outside]))
    with pytest.raises(RpbError, match="only the first 40"):
        fitted(network_of("dense")[0], Recipe(), view, range(41))
