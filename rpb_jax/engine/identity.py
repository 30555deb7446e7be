"""Hashes that tie stages, checkpoints and evidence to what made them.

A run or a stream has one identity: the hash of all that decides its result. It is computed once,
at the start, and every file carries it. So no file of another run can pass for one of its own.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rpb_jax.base.records import as_plain, to_json
from rpb_jax.base.trees import flatten_by_path
from rpb_jax.certificates.evidence import Measured
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Sample
from rpb_jax.networks.network import Network
from rpb_jax.networks.pinning import Pinned
from rpb_jax.posteriors import Posterior
from rpb_jax.randomness.keys import read_key_words
from rpb_jax.training.losses import Loss

AnyManifest = TypeVar("AnyManifest")

# These fields of a manifest only tell a reader where the data came from.
_DESCRIPTIONS = ("dataset", "reading")


def add_identity(
    manifest: AnyManifest, encoder: Encoder, network: Network, loss: Loss, prior: Posterior
) -> AnyManifest:
    """Returns a new run's or stream's manifest with its `identity` filled in.

    Args:
      manifest: The settings, the plan and the data's fingerprints.
      encoder: The fitted preprocessing.
      network: The model, with its frozen arrays.
      loss: The certified loss.
      prior: π_0.
    """
    decided = as_plain(manifest)
    for name in _DESCRIPTIONS:
        decided.pop(name, None)
    identity = hash_records(
        decided,
        hash_encoder(encoder),
        hash_arrays(flatten_by_path(network.frozen)),
        hash_arrays(prior.to_arrays()),
        _hash_program(network.adapted.apply),
        _hash_program(loss.function),
    )
    return dataclasses.replace(manifest, identity=identity)  # type: ignore[type-var]


def describe_measurement(
    key: jax.Array,
    plan: Plan,
    network: Network,
    sample: Sample,
    loss: Loss,
    distributions: Sequence[Posterior],
) -> Measured:
    """Hashes each argument of `measure`.

    The network and the loss must come from `pinned`, which gives a user's function the
    hash of its traced program.
    """
    order = (sample.seed, sample.by_seed_alone)
    return Measured(
        weights=hash_weights([each.to_arrays() for each in distributions]),
        frozen_arrays=hash_arrays(flatten_by_path(network.frozen)),
        encoder=hash_encoder(sample.encoder),
        model=hash_records(network.name, _hash_program(network.adapted.apply)),
        loss=hash_records(loss.name, _hash_program(loss.function)),
        sample=hash_records(sample.fingerprints, order, hash_subgroups(sample)),
        plan=hash_records(as_plain(plan)),
        key=hash_records(read_key_words(key).tolist()),
    )


def hash_weights(distributions: Sequence[Mapping[str, ArrayLike]]) -> str:
    """Hashes the arrays of π_0 … π_T, and after them those of any deterministic reference."""
    return hash_records(*(hash_arrays(arrays) for arrays in distributions))


def hash_encoder(encoder: Encoder) -> str:
    """Hashes what an encoder makes of inputs and labels, and not where its files lie."""
    stored = encoder.to_json()
    return hash_records(stored["inputs"], stored["classes"])


def hash_subgroups(sample: Sample) -> dict[str, str]:
    """For each subgroup column, hashes which example is in which subgroup."""
    return {
        column: hash_records(coded.values, hash_arrays({"codes": coded.codes}))
        for column, coded in sample.subgroups.items()
    }


def hash_arrays(arrays: Mapping[str, ArrayLike]) -> str:
    """Hashes arrays by name, shape and value. Storing them in a wider type changes nothing."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        if jnp.issubdtype(array.dtype, jnp.floating):
            array = array.astype("<f4", copy=False)
        elif jnp.issubdtype(array.dtype, jnp.integer):
            array = array.astype("<i8", copy=False)
        digest.update(ascii((name, array.shape)).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def hash_records(*records: object) -> str:
    """Hashes anything that JSON can hold."""
    return hashlib.sha256(to_json(records).encode()).hexdigest()


def _hash_program(function: Callable[..., object]) -> str | None:
    """The hash of what a user's function computes. A built-in one is known by its name."""
    return function.digest if isinstance(function, Pinned) else None
