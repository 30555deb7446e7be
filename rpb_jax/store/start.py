"""What a run or a stream starts from (encoding, frozen arrays, probes, π_0), and rebuilding it.

No file holds code. A model or a loss of the user's own must be handed in again, and is recognised
by its probe: the values that it gave on made-up inputs at the start.
"""

import dataclasses
from collections.abc import Mapping, Set
from typing import NamedTuple

import jax
import numpy as np

from rpb_jax.base.errors import RpbError
from rpb_jax.base.records import to_json
from rpb_jax.base.trees import flatten_by_path, unflatten_like
from rpb_jax.data import Encoder
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.engine import inputs
from rpb_jax.engine.keywords import ModelLike
from rpb_jax.engine.manifests import Manifest, RunManifest
from rpb_jax.engine.model_networks import build_model_network
from rpb_jax.engine.workspace import name_stage
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.posteriors import families
from rpb_jax.posteriors.protocol import Posterior
from rpb_jax.store import upgrade
from rpb_jax.store.directory import (
    CERTIFICATE,
    PREPROCESSING,
    Directory,
    DirectoryKind,
    locate_posterior,
    locate_weights,
)
from rpb_jax.training import batch_statistics

FROZEN = locate_weights("frozen")
PROBE = locate_weights("probe")
FILES = (PREPROCESSING, FROZEN, PROBE, locate_posterior(0))
# The array in the probe's file that is the model's. All others are the loss's.
_MODEL_PROBE = "outputs"


class StoredStart(NamedTuple):
    """The fields of a `Predictor` that stay as they were at the start."""

    model: Model
    encoder: Encoder
    network: Network
    loss_probes: dict[str, np.ndarray]
    by_seed_alone: bool


def save_start(
    directory: Directory,
    manifest: Manifest,
    encoder: Encoder,
    network: Network,
    loss_probes: Mapping[str, np.ndarray],
    prior: Posterior,
) -> None:
    """Stores the manifest, the encoding, the frozen arrays, the probes, and last of all π_0.

    The probes are what the model and the loss give on made-up inputs. No code is stored, so they
    are how both are recognised later.
    """
    # Refuses a family that has no name, before anything is written.
    families.get_family_name(prior)
    outputs = _start_at_prior(network, prior).probe()[0]
    kind = DirectoryKind.RUN if isinstance(manifest, RunManifest) else DirectoryKind.STREAM
    directory = directory.with_identity(manifest.identity)
    directory.write(kind.manifest, to_json(manifest))
    directory.write(PREPROCESSING, to_json(encoder.to_json() | {"identity": manifest.identity}))
    directory.write_arrays(FROZEN, flatten_by_path(network.frozen))
    directory.write_arrays(PROBE, {_MODEL_PROBE: outputs, **loss_probes})
    directory.write_posterior(name_stage(0), prior)


def is_saved(directory: Directory) -> bool:
    """Whether `save_start` got to its end. If not, the work may begin anew."""
    return directory.has(locate_posterior(0)) or directory.has(CERTIFICATE)


def check_identity(directory: Directory, manifest: Manifest) -> None:
    """Refuses files that carry the hash of another run or stream than the manifest's.

    π_0 is checked later, by the network's outputs on made-up inputs in `load_starting_values`.
    """
    directory.with_identity(manifest.identity).check_identity([PREPROCESSING, FROZEN, PROBE])


def read_encoder(directory: Directory, feature_map: FeatureMap | None = None) -> Encoder:
    """Reads the stored preprocessing. A feature map that is handed in must be the recorded one.

    A run's encoder gets two things from the manifest's `reading`, the account of how its data were
    read: the text encoding that formats 1 to 4 guessed for the file, and the hash by which those
    data are recognised if they come again.
    """
    encoder = Encoder.from_json(directory.read_record(PREPROCESSING, dict))
    if directory.kind is DirectoryKind.RUN:
        manifest = directory.read_record(DirectoryKind.RUN.manifest, RunManifest)
        encoder = upgrade.add_guessed_code_page(encoder, manifest)
        if manifest.reading is not None:
            encoder = dataclasses.replace(encoder, data_digest=manifest.reading.digest)
    if feature_map is None:
        return encoder
    return encoder.with_feature_map(feature_map)


def restore_start(
    directory: Directory,
    manifest: Manifest,
    model: ModelLike | None,
    feature_map: FeatureMap | None,
) -> StoredStart:
    """Rebuilds the encoder and the network. Refuses another model or feature map than they had."""
    check_identity(directory, manifest)
    model = inputs.as_model(model)
    encoder = read_encoder(directory, feature_map)
    network = rebuild_network(directory, manifest, model, encoder)
    return StoredStart(
        model=model,
        encoder=encoder,
        network=load_starting_values(directory, network),
        loss_probes=read_loss_probes(directory),
        by_seed_alone=manifest.by_seed_alone,
    )


def read_loss_probes(directory: Directory) -> dict[str, np.ndarray]:
    """The values that the certified loss had on made-up outputs."""
    probes = directory.read_arrays(PROBE)
    probes.pop(_MODEL_PROBE, None)
    return probes


def rebuild_network(
    directory: Directory,
    manifest: Manifest,
    model: Model,
    encoder: Encoder,
    key: jax.Array | None = None,
) -> Network:
    """Builds the stored result's model again, with its own weights and not yet the stored ones.

    A built-in model is found by its name in the manifest. A user's must be handed in, so that no
    file gets code run. `key` draws the weights, as for `build_model_network`.
    """
    name = manifest.model
    if model.is_built_in:
        if not manifest.stock_model:
            raise RpbError(
                f"{directory} was made with a model of the user's own ({name}): name it with "
                "--model, or pass it as `model`"
            )
        short_name = name.partition("_")[2]  # A preset may have stored "mlp" as "paper_mlp".
        if model.definition not in (None, name, short_name):
            raise RpbError(f"{directory} was made with model = {name}, not {model.definition}")
        model = dataclasses.replace(model, definition=name)
    # The user declared this at the start, if it was needed.
    model = dataclasses.replace(model, never_saw_data=True)
    return build_model_network(key, model, encoder, is_new=False)


def load_starting_values(directory: Directory, network: Network) -> Network:
    """Gives a rebuilt network its stored frozen arrays, and the centre of π_0 as its weights.

    Refuses a network that then gives other outputs on the probe, a few made-up inputs, than it did
    at the start.
    """
    arrays = directory.read_arrays(FROZEN)
    # First the network gets the stored structure: which weights are random, and what was added.
    random_paths = directory.read_posterior(name_stage(0)).mean.keys()
    if _are_paths_of_variables(random_paths, network):
        network = network.with_variables_as_params()
    network = network.with_random(random_paths)
    if "offsets" in arrays:
        network = network.with_offsets(arrays["offsets"])
    if batch_statistics.FITTED_ON in arrays:
        network = batch_statistics.record_statistics_source(
            network, arrays[batch_statistics.FITTED_ON]
        )

    stored = unflatten_like(network.frozen, arrays)
    frozen = jax.tree.map(lambda array, like: array.astype(like.dtype), stored, network.frozen)
    prior = directory.read_posterior(name_stage(0), network.mean)
    network = _start_at_prior(dataclasses.replace(network, frozen=frozen), prior)
    stored_outputs = directory.read_arrays(PROBE).get(_MODEL_PROBE, np.zeros(0))
    if not network.matches_probe(stored_outputs):
        raise RpbError(
            f"the model is not the one that {directory} was made with: its code or its starting "
            "weights have changed"
        )
    return network


def _are_paths_of_variables(paths: Set[str], network: Network) -> bool:
    """Whether stored weights are named as a linen module's variables, such as "params/kernel".

    They are if the run got `module.apply` as a plain function, as `certify_recursion` does.
    """
    params = flatten_by_path(network.all_params(network.mean))
    if paths <= params.keys():
        return False
    return paths <= flatten_by_path(network.variables(network.mean)).keys()


def _start_at_prior(network: Network, prior: Posterior) -> Network:
    """The network with π_0's centre as its starting values. A learner may have moved it."""
    return dataclasses.replace(network, mean=jax.tree.map(np.asarray, prior.mean))
