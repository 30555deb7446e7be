"""Certifies a small transformer on Banking77 with the core alone, on several simulated devices.

The model starts from random weights, and words are hashed, so nothing is fitted outside the stages.
"""

import csv
import functools
import pathlib
import re
import time
import zlib
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from jax.sharding import NamedSharding, PartitionSpec

from experiments import common
from rpb_jax import core
from rpb_jax.posteriors import Gaussian

_FOLDER = flags.DEFINE_string("texts_dir", None, "Banking77's train.csv and test.csv.")
_DEVICES = flags.DEFINE_integer("simulated_devices", 4, "The CPU devices that share the rows.")
_STEPS = flags.DEFINE_integer("transformer_steps", 400, "The steps of the first stage.")

# A text is cut to `_LENGTH` words, and each word's first `_LETTERS` are hashed into `_BUCKETS`.
_BUCKETS = 2048
_LETTERS = 5
_LENGTH = 24
_WIDTH = 32
_BATCH = 128

# Each changes the accounting of the one training recipe.
VARIANTS: dict[str, dict[str, Any]] = {
    "split-kl": {},
    "split-kl, last stage only": {"shares": [0, 0, 1]},
    "one network, betting": {"shares": [0, 0, 1], "inequality": "betting", "classifier": "single"},
}


class Transformer(nn.Module):
    """One block of attention, and the mean over the tokens that are no padding."""

    classes: int

    @nn.compact
    def __call__(self, x: dict[str, jax.Array]) -> jax.Array:
        """Returns the logits for a batch of "tokens", whose "mask" is False at padding."""
        mask = x["mask"]
        start = nn.initializers.normal(0.1)
        hidden = nn.Embed(_BUCKETS, _WIDTH, embedding_init=start, name="words")(x["tokens"])
        hidden += self.param("positions", nn.initializers.zeros, (1, _LENGTH, _WIDTH))
        attention = nn.MultiHeadDotProductAttention(2, out_kernel_init=nn.initializers.zeros)
        hidden += attention(nn.LayerNorm()(hidden), mask=mask[:, None, None, :])
        inner = nn.gelu(nn.Dense(2 * _WIDTH)(nn.LayerNorm()(hidden)))
        hidden += nn.Dense(_WIDTH, kernel_init=nn.initializers.zeros)(inner)
        pooled = jnp.mean(hidden, axis=1, where=mask[..., None])
        return nn.Dense(self.classes, name="head")(nn.LayerNorm()(pooled))


def read_texts(path: pathlib.Path) -> tuple[list[str], list[str]]:
    """The texts and their intents."""
    with path.open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    return [record["text"] for record in records], [record["category"] for record in records]


def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
    """A hash of each word's first letters, and which places hold a word."""
    tokens = np.zeros((len(texts), _LENGTH), np.int32)
    mask = np.zeros((len(texts), _LENGTH), bool)
    for row, text in enumerate(texts):
        # A text without words gets an empty one, since the model takes a mean over the words.
        words = re.findall(r"\w+", text.lower())[:_LENGTH] or [""]
        hashes = [zlib.crc32(word[:_LETTERS].encode()) % _BUCKETS for word in words]
        tokens[row, : len(words)] = hashes
        mask[row, : len(words)] = True
    return {"tokens": tokens, "mask": mask}


def load_rows(name: str, classes: list[str]) -> tuple[dict[str, jax.Array], jax.Array]:
    """A file's rows on the devices. The few that do not divide evenly are dropped at random."""
    texts, intents = read_texts(pathlib.Path(_FOLDER.value, name))
    labels = np.array([classes.index(intent) for intent in intents], np.int32)
    x, y, _ = core.shuffle(jax.random.key(1), tokenize(texts), labels)
    kept = len(labels) - len(labels) % _DEVICES.value
    rows = jax.tree.map(lambda array: np.asarray(array)[:kept], (x, y))
    mesh = jax.make_mesh((_DEVICES.value,), ("rows",))
    return jax.device_put(rows, NamedSharding(mesh, PartitionSpec("rows")))


def make_optimizer(mean_rate: float, steps: int) -> optax.GradientTransformation:
    """Adam. The means move in units of σ, and need larger steps than the logarithms of σ."""
    rates = {"mean": mean_rate, "std": 0.01}
    parts = {
        name: optax.adam(optax.cosine_decay_schedule(rate, steps)) for name, rate in rates.items()
    }
    return optax.partition(parts, {"mean": "mean", "std": "std"})


def compute_cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    """The surrogate of the first stage: the cross-entropy with a smoothed label."""
    target = optax.smooth_labels(jax.nn.one_hot(label, len(logits)), 0.1)
    return optax.softmax_cross_entropy(logits, target)


def make_prior(model: Transformer) -> Gaussian:
    """A wide σ₀ for the words and the head, and a narrow one for the block between them."""
    params = jax.device_get(model.init(jax.random.key(0), tokenize([""])))["params"]
    std = dict.fromkeys(params, 0.003) | {"words": 0.03, "head": 0.03}
    return Gaussian.around({"params": params}, {"params": std})


def measure_variant(accounting: dict[str, Any]) -> dict[str, Any]:
    """Trains and certifies three stages, and tests the last on the test set."""
    started = time.process_time()
    # The set of labels is part of the task.
    _, test_intents = read_texts(pathlib.Path(_FOLDER.value, "test.csv"))
    classes = sorted(set(test_intents))
    model = Transformer(len(classes))
    x, y = load_rows("train.csv", classes)
    later_steps = _STEPS.value // 4
    later_optimizer = make_optimizer(mean_rate=0.02, steps=later_steps)
    result = core.recursion(
        jax.random.key(2),
        model.apply,
        make_prior(model),
        x,
        y,
        ends=[len(y) * 6 // 10, len(y) * 7 // 10, len(y)],
        # The first stage learns a prior, and hardly minds its KL.
        kl_weight=[0.001, 0.3, 1.0],
        objective=[
            functools.partial(core.objective, surrogate=compute_cross_entropy, bound="bbb"),
            None,
            None,
        ],
        optimizer=[
            make_optimizer(mean_rate=0.4, steps=_STEPS.value),
            later_optimizer,
            later_optimizer,
        ],
        steps=[_STEPS.value, later_steps, later_steps],
        batch_size=_BATCH,
        **accounting,
    )
    result = jax.device_get(result)
    last = jax.tree.map(lambda stacked: stacked[-1], result.posteriors)
    if result.networks is not None:
        # The certificate is about one drawn network, which is a Gaussian without noise.
        network = jax.tree.map(lambda stacked: stacked[-1], result.networks)
        last = Gaussian.around(network, std=0)
    x_test, y_test = load_rows("test.csv", classes)
    right, wrong, _, _ = core.measure_stage(
        jax.random.key(3), model.apply, last, prior=None, x=x_test, y=y_test, start=0
    ).tolist()
    by_stage = ("n", "kl", "counts", "excess_bound", "bound", "tightest")
    found = {name: getattr(result, name) for name in by_stage}
    if found["counts"].ndim > 2:  # Those of betting are of thousands of values.
        del found["counts"]
    return {name: values.tolist() for name, values in found.items()} | {
        "test_error": wrong / (right + wrong),
        "weights": sum(leaf.size for leaf in jax.tree.leaves(last.mean)),
        "devices": _DEVICES.value,
        "processor_seconds": time.process_time() - started,
    }


def main(_: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICES.value)
    results = common.Results("core_transformer")
    for name, accounting in VARIANTS.items():
        results.read_or_compute(name, functools.partial(measure_variant, accounting))


if __name__ == "__main__":
    flags.mark_flag_as_required("texts_dir")
    app.run(main)
