"""A finished run: its certificate, and the classifier that the certificate is about."""

import dataclasses
import os
import pathlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax

from rpb_jax.backend.processes import suspend_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence, Measured
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Sample, readings
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.messages import warn
from rpb_jax.data.read_keywords import DataKeywords
from rpb_jax.engine import inputs, measuring, provenance
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.identity import add_identity, describe_measurement
from rpb_jax.engine.keywords import BackboneLike, DataLike, FeatureMapLike, ModelLike
from rpb_jax.engine.manifests import LEARNER_NAMES, RunManifest
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.provenance import Posteriors
from rpb_jax.engine.resuming import restore_sample
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.randomness.keys import read_key_words
from rpb_jax.store import runs, start, upgrade
from rpb_jax.store.directory import CERTIFICATE, POSTERIORS, Directory
from rpb_jax.store.targets import find_run_target
from rpb_jax.training.losses import ZERO_ONE, Loss, compute_loss_probes


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Run(Predictor):
    """What `train` and `load_run` return. It can be pickled if its model can.

    Attributes:
      certificate: What is guaranteed.
      network: The model as a pure function.
      encoder: The preprocessing, which turns raw inputs into the network's.
      posteriors: π_0 … π_T.
      networks: The single networks that were drawn from them, by stage.
      evidence: The counts and KLs; `certify(plan, evidence)` gives the certificate again.
      manifest: All that was decided about it.
      workdir: The directory that it was opened from, if any.
    """

    certificate: Certificate
    network: Network
    encoder: Encoder
    posteriors: Posteriors
    networks: Mapping[int, FixedNetwork]
    evidence: Evidence
    manifest: RunManifest
    workdir: pathlib.Path | None = None

    @classmethod
    def of(
        cls,
        key: jax.Array,
        plan: Plan,
        network: Network,
        sample: Sample,
        posteriors: Posteriors,
        evidence: Evidence,
        *,
        loss: Loss = ZERO_ONE,
        model: ModelLike | None = None,
    ) -> "Run":
        """Makes a run of what `fit` and `measure` gave. It predicts, and can be saved and verified.

        Evidence that was measured with any other argument is refused.

        Args:
          key: The key that `measure` was given.
          plan: As for `measure`.
          network: As for `measure`.
          sample: As for `measure`.
          posteriors: As for `measure`.
          evidence: What `measure` returned.
          loss: As for `measure`.
          model: What the network was built from. Only a pickle needs it.
        """
        network = network.pinned()
        loss = loss.for_labels(sample.encoder.label_shape).pinned(network)
        hashes = describe_measurement(key, plan, network, sample, loss, posteriors.distributions)
        _check_same_arguments(evidence, hashes)
        provenance.check_posteriors(posteriors, plan, sample)
        certificate = certify(plan, evidence)
        manifest = RunManifest.for_sample(
            sample,
            key_words=tuple(read_key_words(key).tolist()),
            model=network.name,
            stock_model=False,
            loss=loss.name,
            n_encoded=sample.n_reserved,
            plan=plan,
            learner=LEARNER_NAMES[posteriors.provenance.trainer],
        )
        manifest = add_identity(manifest, sample.encoder, network, loss, posteriors.stages[0])
        result = runs.collect_result(manifest, posteriors, evidence, certificate)
        return assemble_run(manifest, network, sample.encoder, inputs.as_model(model), loss, result)

    def _repr_html_(self) -> str:
        target = find_run_target(self.manifest, self.certificate.classes)
        return self.certificate._repr_html_(target)

    @property
    def plan(self) -> Plan:
        """Which examples trained and evaluated each stage, and the shares of δ."""
        return self.manifest.plan

    @property
    def config(self) -> RunConfig:
        """The run's settings: `train(data, config=run.config)` repeats it."""
        return self.manifest.restore_config()

    def measure(
        self,
        data: DataLike,
        key: jax.Array | None = None,
        *,
        loss: Loss | None = None,
        **options: Unpack[DataKeywords],
    ) -> Evidence:
        """Measures the posteriors again, on the data that they were trained on.

        Args:
          data: Those data, as for `train`. A file is read as the run read it. The test set
            that comes with them is measured too, whether or not it is the run's.
          key: By default the run's own, which draws the same classifiers again. Another key gives
            a second certificate, and the better of the two does not hold at the stated confidence.
          loss: The loss; by default the run's. A stored run needs a loss of your own again.
          **options: Further options for reading the file.
        """
        if loss is None or loss.name == self.certificate.loss:
            loss = self._find_certified_loss(loss or ZERO_ONE)
        evidence, sample = self._measure_again(data, key, loss, options)
        for doubt in sample.doubts:
            warn(doubt)
        return evidence

    def save(self, workdir: str | os.PathLike[str]) -> Certificate:
        """Stores the run in a new directory, and returns its certificate with the files' hashes."""
        result = runs.RunResult(self.posteriors, self.networks, self.evidence, self.certificate)
        return runs.write_whole_run(Directory.at(workdir), self.manifest, self, result)

    def __reduce__(self) -> tuple[Callable[..., "Run"], tuple]:
        """A pickle holds the files of a run directory, so that later releases open it too."""
        if self.model.is_built_in and not self.manifest.stock_model:
            raise RpbError("a pickle needs the run's model: pass it to Run.of")
        with tempfile.TemporaryDirectory() as folder:
            names = [*self.save(folder).files, CERTIFICATE]
            contents = {name: pathlib.Path(folder, name).read_bytes() for name in names}
        model = None if self.manifest.stock_model else self.model
        mapping = self.encoder.mapping
        feature_map = None if mapping is None else mapping.recorded.users_function
        return _from_files, (contents, model, self.certificate.files, feature_map)

    def _get_classifier(self, stage: int | None) -> Classifier:
        """The posterior or the fixed network of this stage, or by default of the certified one.

        Stage 0 is a pretrained model with its given weights, if the plan tested that.
        """
        if self.certificate.means_untouched(stage):
            return FixedNetwork(self.posteriors.stages[0].mean)
        last = len(self.plan.stages)
        t = last if stage is None else stage
        if not 1 <= t <= last:
            raise RpbError(f"stage must be from 1 to {last}, not {stage}")
        if self.plan.stages[t - 1].deterministic:
            return FixedNetwork(self.posteriors.stages[t].mean)
        is_single = self.plan.classifier == "single"
        return self.networks[t] if is_single else self.posteriors.stages[t]

    def _measure_again(
        self, data: DataLike, key: jax.Array | None, loss: Loss, options: Mapping[str, Any]
    ) -> tuple[Evidence, Sample]:
        """Returns new evidence from the run's own data, and those data as the run saw them."""
        manifest = self.manifest
        with upgrade.explain_earlier_misreading(manifest):
            dataset = inputs.as_dataset(data, options, self.encoder, same_data=True)
            sample = restore_sample(dataset, manifest, self.encoder)
            if sample is None:
                raise RpbError(
                    f"this is not the data that the run was certified on ({manifest.dataset})"
                )
        assert sample.reading is not None
        readings.log_reading(sample.reading)
        if sample.test is None and "test" in manifest.fingerprints:
            warn("The test set is absent: the mean network was not measured, nor its error.")
        key = manifest.key if key is None else key
        evidence = measuring.measure(
            key, self.plan, self.network, sample, self.posteriors, loss=loss
        )
        return evidence, sample


@suspend_users_mesh()
def load_run(
    workdir: str | os.PathLike[str],
    model: ModelLike | None = None,
    *,
    feature_map: FeatureMapLike | None = None,
    backbone: BackboneLike | None = None,
) -> Run:
    """Opens a finished run, after the checks of `verify` that need no data.

    Args:
      workdir: The run directory.
      model: The model that it was trained with, unless that is a built-in model.
      feature_map: Its feature map, if that is a function of your own.
      backbone: Its backbone, if that is no longer where the run found it.
    """
    directory = Directory.at(workdir)
    return open_run(directory, model, inputs.as_optional_feature_map(feature_map, backbone))


def open_run(
    directory: Directory, model: ModelLike | None, feature_map: FeatureMap | None = None
) -> Run:
    """Checks the finished run in a directory, and rebuilds its encoder, network and weights."""
    manifest, evidence, certificate = runs.read_run_records(directory)
    stored = start.restore_start(directory, manifest, model, feature_map)
    like = stored.network.mean
    posteriors = runs.read_posteriors(directory, manifest, like)
    networks = {t: directory.read_network(t, like) for t in manifest.plan.drawn_stages}
    return Run(
        **stored._asdict(),
        certificate=certificate,
        reading=manifest.reading,
        posteriors=posteriors,
        networks=networks,
        evidence=evidence,
        manifest=manifest,
        workdir=directory.path,
    )


def assemble_run(
    manifest: RunManifest,
    network: Network,
    encoder: Encoder,
    model: Model,
    loss: Loss,
    result: runs.RunResult,
) -> Run:
    """Makes the `Run` of a training that has just ended with this result.

    `model` is what the user handed in, and `network` is that model as a pure function. The run also
    keeps the loss's values on made-up outputs (`loss_probes`), to recognise the loss later; whether
    its shuffle came from the seed without a hash of the data (`by_seed_alone`); and the account of
    how its data were read (`reading`).
    """
    return Run(
        **result._asdict(),
        manifest=manifest,
        network=network,
        encoder=encoder,
        model=model,
        loss=loss,
        loss_probes=compute_loss_probes(loss, network),
        by_seed_alone=manifest.by_seed_alone,
        reading=manifest.reading,
    )


def _check_same_arguments(evidence: Evidence, given: Measured) -> None:
    """Refuses evidence that `measure` did not make from the arguments with these hashes."""
    if evidence.measured is None:
        raise RpbError("the evidence does not say what was measured: call `measure` again")
    changed = evidence.measured.differences(given)
    if "sample" in changed:
        raise RpbError("the evidence is of another sample: pass the one that `measure` had")
    if changed:
        raise RpbError(
            f"the evidence is about another classifier or plan: pass the {' and '.join(changed)} "
            "that `measure` had, or measure again"
        )


def _from_files(
    contents: Mapping[str, bytes],
    model: ModelLike | None,
    hashes: dict[str, str],
    feature_map: FeatureMapLike | None = None,
) -> Run:
    """Unpickles a run. Pickles name this function, so it keeps its name, module and arguments.

    Args:
      contents: The files of the run's directory, by their names.
      model: Its model, unless that is a built-in model.
      hashes: The `files` of its certificate when it was pickled: none, if it was never stored.
      feature_map: Its feature map, if that is a function of the user's own.
    """
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, POSTERIORS).mkdir()
        for name, content in contents.items():
            pathlib.Path(folder, name).write_bytes(content)
        run = load_run(folder, model, feature_map=feature_map)
    certificate = dataclasses.replace(run.certificate, files=hashes)
    return dataclasses.replace(run, certificate=certificate, workdir=None)
