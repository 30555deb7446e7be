"""What a run or a stream starts from (encoding, frozen arrays, probes, π_0), and rebuilding it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.base.trees import by_path, shaped_like
from rpb_jax.data import Encoder
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.engine import inputs
from rpb_jax.engine.manifests import Manifest, RunManifest
from rpb_jax.engine.preparing import network_for
from rpb_jax.engine.workspace import stage_name
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import families
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.store import upgrade
from rpb_jax.store.directory import (
    CERTIFICATE,
    PREPROCESSING,
    Directory,
    Kind,
    posterior_file,
    weights_file,
)
from rpb_jax.training import batch_statistics

FROZEN, PROBE = weights_file("frozen"), weights_file("probe")
FILES = (PREPROCESSING, FROZEN, PROBE, posterior_file(0))


def write(
    directory: Directory,
    manifest: Manifest,
    encoder: Encoder,
    network: Network,
    loss_probes: Mapping[str, np.ndarray],
    prior: Posterior,
) -> None:
    """Stores the manifest, the encoding, the frozen arrays, the probes, and last of all π_0."""
    families.name_of(prior)  # Refuses a family that has no name, before anything is written.
    outputs = _starting_at(network, prior).probe()[0]
    kind = Kind.RUN if isinstance(manifest, RunManifest) else Kind.STREAM
    directory = directory.with_identity(manifest.identity)
    directory.write(kind.manifest, to_json(manifest))
    directory.write(PREPROCESSING, to_json(encoder.to_json() | {"identity": manifest.identity}))
    directory.write_arrays(FROZEN, by_path(network.frozen))
    directory.write_arrays(PROBE, {"outputs": outputs, **loss_probes})
    directory.write_posterior(stage_name(0), prior)


def is_written(directory: Directory) -> bool:
    """Whether `write` got to its end. If not, the work may begin anew."""
    return directory.has(posterior_file(0)) or directory.has(CERTIFICATE)


def check_identity(directory: Directory, manifest: Manifest) -> None:
    """Refuses files of another start than the manifest's. The probe tells whether π_0 is right."""
    directory.with_identity(manifest.identity).check_identity([PREPROCESSING, FROZEN, PROBE])


def read_encoder(directory: Directory, feature_map: FeatureMap | None = None) -> Encoder:
    """The stored preprocessing. A feature map that is handed in must be the recorded one."""
    encoder = Encoder.from_json(directory.record(PREPROCESSING, dict))
    if directory.kind is Kind.RUN:
        manifest = directory.record(Kind.RUN.manifest, RunManifest)
        encoder = upgrade.add_guessed_code_page(encoder, manifest)
        if manifest.reading is not None:
            encoder = dataclasses.replace(encoder, data_digest=manifest.reading.digest)
    return encoder if feature_map is None else encoder.with_feature_map(feature_map)


def read(
    directory: Directory, manifest: Manifest, model: Any, feature_map: FeatureMap | None
) -> dict[str, Any]:
    """The fields of a `Predictor` that stay as they were at the start."""
    check_identity(directory, manifest)
    model = inputs.as_model(model)
    encoder = read_encoder(directory, feature_map)
    built = built_network(directory, manifest, model, encoder)
    return {
        "model": model,
        "encoder": encoder,
        "network": with_stored_values(directory, built),
        "loss_probes": read_loss_probes(directory),
        "by_seed_alone": manifest.by_seed_alone,
    }


def read_loss_probes(directory: Directory) -> dict[str, np.ndarray]:
    return {name: array for name, array in directory.arrays(PROBE).items() if name != "outputs"}


def built_network(
    directory: Directory,
    manifest: Manifest,
    model: Model,
    encoder: Encoder,
    key: jax.Array | None = None,
) -> Network:
    """The model with its own weights. A user's must be handed in: no file gets code run."""
    name = manifest.model
    if model.is_built_in:
        if not manifest.stock_model:
            raise RpbError(
                f"{directory} was made with a model of the user's own ({name}): name it with "
                "--model, or pass it as `model`"
            )
        # A preset may have stored "mlp" as "paper_mlp".
        if model.definition not in (None, name, name.partition("_")[2]):
            raise RpbError(f"{directory} was made with model = {name}, not {model.definition}")
        model = dataclasses.replace(model, definition=name)
    model = dataclasses.replace(model, never_saw_data=True)
    return network_for(key, model, encoder, is_new=False)


def with_stored_values(directory: Directory, network: Network) -> Network:
    """The network as it started. Refuses one that now gives other outputs on the probe."""
    arrays = directory.arrays(FROZEN)
    network = network.with_random(directory.posterior(stage_name(0)).mean.keys())
    if "offsets" in arrays:
        network = network.with_offsets(arrays["offsets"])
    if batch_statistics.FITTED_ON in arrays:
        network = batch_statistics.with_source(network, arrays[batch_statistics.FITTED_ON])
    stored = shaped_like(network.frozen, arrays)
    frozen = jax.tree.map(lambda array, like: array.astype(like.dtype), stored, network.frozen)
    prior = directory.posterior(stage_name(0), network.mean)
    network = _starting_at(dataclasses.replace(network, frozen=frozen), prior)
    if not network.matches_probe(directory.arrays(PROBE).get("outputs", np.zeros(0))):
        raise RpbError(
            f"the model is not the one that {directory} was made with: its code or its starting "
            "weights have changed"
        )
    return network


def _starting_at(network: Network, prior: Posterior) -> Network:
    """The network with π_0's centre as its starting values. A learner may have moved it."""
    return dataclasses.replace(network, mean=jax.tree.map(np.asarray, prior.mean))
