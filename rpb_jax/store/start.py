"""What a run or a stream starts from (encoding, frozen arrays, probes), and rebuilding it later."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from rpb_jax.data import Encoder, FeatureMap
from rpb_jax.engine.inputs import as_model
from rpb_jax.engine.preparing import network_for
from rpb_jax.errors import RpbError
from rpb_jax.formats import FORMATS, PRESENT, Format
from rpb_jax.networks import Model, Network
from rpb_jax.posteriors import Posterior, families
from rpb_jax.store import layout, records
from rpb_jax.training import batch_statistics
from rpb_jax.training.losses import Loss
from rpb_jax.trees import by_path, shaped_like

FILES = (layout.PREPROCESSING, layout.FROZEN, layout.PROBE, layout.posterior_file(0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """What both a run and a stream record when they start. It is written first, and never changes.

    Attributes:
      seed: The seed of the shuffle and of all keys.
      model: The model's name.
      stock_model: Whether that names a stock model. Any other is never imported from here.
      loss: The loss's name.
    """

    FILE: ClassVar[str]

    format_version: int = PRESENT.version
    seed: int
    model: str
    stock_model: bool
    loss: str

    @property
    def format(self) -> Format:
        """The rules by which it was started, and so goes on."""
        return FORMATS[self.format_version]


def write(
    workdir: pathlib.Path,
    manifest: Manifest,
    encoder: Encoder,
    network: Network,
    of_loss: Mapping[str, np.ndarray],
    prior: Posterior,
) -> None:
    """Stores the manifest, the encoding, the frozen arrays, the probes, and last of all π_0."""
    families.name_of(prior)  # Refuses a family that has no name, before anything is written.
    probes = {"outputs": starting_at(network, prior).probe()[0], **of_loss}
    records.write_record(workdir / manifest.FILE, manifest)
    records.write_record(workdir / layout.PREPROCESSING, encoder.to_json())
    records.write_arrays(workdir / layout.FROZEN, by_path(network.frozen))
    records.write_arrays(workdir / layout.PROBE, probes)
    records.write_posterior(workdir / layout.posterior_file(0), prior)


def starting_at(network: Network, prior: Posterior) -> Network:
    """The network with π_0's centre as its starting values. A learner may have moved it."""
    return dataclasses.replace(network, mean=jax.tree.map(np.asarray, prior.mean))


def read_encoder(workdir: pathlib.Path, feature_map: FeatureMap | None = None) -> Encoder:
    """The stored preprocessing. A feature map that is handed in must be the recorded one."""
    encoder = Encoder.from_json(records.read_record(workdir / layout.PREPROCESSING, dict))
    return encoder if feature_map is None else encoder.with_feature_map(feature_map)


def check_feature_map(workdir: pathlib.Path, given: FeatureMap | None) -> None:
    """Refuses a given feature map, or else a backbone's files, unless they are as recorded."""
    mapping = read_encoder(workdir, given).mapping
    if mapping is not None and given is None:
        mapping.recorded.check_files()


def rebuild(workdir: pathlib.Path, manifest: Manifest, model: Any, encoder: Encoder) -> Network:
    """The network of a stored run. A user's model must be handed in: no file gets code run."""
    model, name = as_model(model), manifest.model
    if isinstance(asked := model.definition, str | None):
        if not manifest.stock_model:
            raise RpbError(
                f"{workdir} was made with a model of the user's own ({name}): name it with "
                "--model, or pass it as `model`"
            )
        # A preset may have stored "mlp" as "paper_mlp".
        if asked not in (None, name, name.partition("_")[2]):
            raise RpbError(f"{workdir} was made with model = {name}, not {asked}")
        model = Model(name)
    # The stored run says which parameters are frozen, and its weights replace the model's.
    network = network_for(None, dataclasses.replace(model, never_saw_data=True), encoder)
    random = records.read_posterior(workdir / layout.posterior_file(0)).mean.keys()
    network = with_stored_values(workdir, network.with_random(random))
    check_model(workdir, network)
    return network


def with_stored_values(workdir: pathlib.Path, network: Network) -> Network:
    """The network with the stored starting and frozen values in place of its own."""
    arrays = records.read_arrays(workdir / layout.FROZEN)
    if "offsets" in arrays:
        network = network.with_offsets(arrays["offsets"])
    if batch_statistics.FITTED_ON in arrays:
        network = batch_statistics.with_source(network, arrays[batch_statistics.FITTED_ON])
    stored = shaped_like(network.frozen, arrays)
    frozen = jax.tree.map(lambda array, like: array.astype(like.dtype), stored, network.frozen)
    prior = records.read_posterior(workdir / layout.posterior_file(0), network.mean)
    return starting_at(dataclasses.replace(network, frozen=frozen), prior)


def check_model(workdir: pathlib.Path, network: Network) -> None:
    """Refuses a network that gives other outputs on the synthetic inputs than it once did."""
    if not network.matches_probe(
        records.read_arrays(workdir / layout.PROBE).get("outputs", np.zeros(0))
    ):
        raise RpbError(
            f"the model is not the one that {workdir} was made with: its code or its starting "
            "weights have changed"
        )


def read_loss_probes(workdir: pathlib.Path) -> dict[str, np.ndarray]:
    """The `loss_probes` that `write` was given."""
    probes = records.read_arrays(workdir / layout.PROBE)
    return {name: array for name, array in probes.items() if name != "outputs"}


def check_loss(workdir: pathlib.Path, loss: Loss) -> None:
    """Refuses a loss that has the stored name, but computes something else."""
    probes = records.read_arrays(workdir / layout.PROBE)
    if "losses" in probes:
        now = loss.for_labels(np.shape(probes.get("label", 0))).probe(probes["outputs"].shape[-1])
        if not np.allclose(now, probes["losses"], 0, 1e-4, equal_nan=True):
            raise RpbError(
                f"the loss {loss.name!r} is not the one that {workdir} was made with: its "
                "function gives other values now"
            )
