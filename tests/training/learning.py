"""Ways to call the built-in learner as a learner of one's own would."""

import jax
import numpy as np

import rpb_jax
from rpb_jax import certificates, data
from rpb_jax.networks import MLP, build_network
from rpb_jax.posteriors import Gaussian
from rpb_jax.training import GradientLearner, StageLog, StageTask

KEY = jax.random.key(0)


class Keeper:
    """A learner that learns nothing, and keeps the examples of each stage."""

    def __init__(self):
        self.examples = []

    def initial(self, key):
        return Gaussian.around(np.zeros(1, np.float32), 1)

    def fit(self, key, prior, examples, stage):
        self.examples.append(examples)
        return prior


def handed(x, y, **settings):
    """The examples that a learner is handed in each stage; by default there is only one."""
    sample = data.prepare(data.from_arrays(x, y), scaling="none")
    keeper = Keeper()
    plan = certificates.recursive(len(y), n_reserved=sample.n_reserved, **settings or {"stages": 1})
    rpb_jax.fit(KEY, plan, build_network(KEY, MLP(3, ()), (4,), 3), sample, keeper)
    return keeper.examples


class Log(StageLog):
    def report(self, done, curve=()):
        self.curve = curve


def fitted(network, recipe, examples, chunk=None, **task):
    """One stage's posterior from the recipe's first prior, and its training metrics."""
    learner = GradientLearner(network, recipe)
    log = Log()
    task = {"chunk": chunk or range(len(examples)), "n_eval": 1000, "log": log} | task
    return learner.fit(KEY, learner.initial(KEY), examples, StageTask(number=1, **task)), log.curve


def recorder(seen):
    """An `augment` that appends each example to the list, and leaves it as it is."""

    def augment(key, example):
        jax.debug.callback(lambda example: seen.append(np.array(example)), example)
        return example

    return augment
