"""A finished run: its certificate, and the classifier that the certificate is about."""

import dataclasses
import os
import pathlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import jax

from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.base.errors import RpbError
from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate
from rpb_jax.certificates.evidence import Evidence, Measured
from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Sample, inspection
from rpb_jax.data.features.feature_map import FeatureMap
from rpb_jax.data.messages import warn
from rpb_jax.engine import inputs, measuring, provenance
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.identity import add_identity, describe_measurement
from rpb_jax.engine.manifests import LEARNER_NAMES, RunManifest
from rpb_jax.engine.predicting import Predictor
from rpb_jax.engine.provenance import Posteriors
from rpb_jax.engine.resuming import stored_sample
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.networks.model import Model
from rpb_jax.networks.network import Network
from rpb_jax.randomness.keys import words_of
from rpb_jax.store import runs, start, upgrade
from rpb_jax.store.directory import CERTIFICATE, POSTERIORS, Directory
from rpb_jax.training.losses import ZERO_ONE, Loss, probes_of


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Run(Predictor):
    """What `train` and `load_run` return. It can be pickled if its model can.

    Attributes:
      certificate: What is guaranteed.
      posteriors: π_0 … π_T.
      networks: The single networks that were drawn from them, by stage.
      evidence: The counts and KLs; `certify(plan, evidence)` gives the certificate again.
      manifest: All that was decided about it.
      workdir: The directory that it was opened from, if any.
    """

    certificate: Certificate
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
        model: Any = None,
    ) -> "Run":
        """The run that `fit` and `measure` have made. It predicts, and can be saved and verified.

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
        given = describe_measurement(key, plan, network, sample, loss, posteriors.distributions)
        _check_same_arguments(evidence, given)
        provenance.check_posteriors(posteriors, plan, sample)
        certificate = certify(plan, evidence)
        manifest = RunManifest.of(
            sample,
            key_words=tuple(words_of(key).tolist()),
            model=network.name,
            stock_model=False,
            loss=loss.name,
            n_encoded=sample.n_reserved,
            plan=plan,
            learner=LEARNER_NAMES[posteriors.provenance.trainer],
        )
        manifest = add_identity(manifest, sample.encoder, network, loss, posteriors.stages[0])
        result = runs.Result.of(manifest, posteriors, evidence, certificate)
        return finished_run(manifest, network, sample.encoder, inputs.as_model(model), loss, result)

    @property
    def plan(self) -> Plan:
        """Which examples trained and evaluated each stage, and the shares of δ."""
        return self.manifest.plan

    @property
    def config(self) -> RunConfig:
        """The run's settings: `train(data, config=run.config)` repeats it."""
        return self.manifest.run_config()

    def measure(
        self, data: Any, key: jax.Array | None = None, *, loss: Loss | None = None, **options: Any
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
        is_another = loss is not None and loss.name != self.certificate.loss
        loss = loss if is_another else self._certified_loss(loss or ZERO_ONE)
        evidence, sample = self._measured(data, key, loss, options)
        for doubt in sample.doubts:
            warn(doubt)
        return evidence

    def save(self, workdir: str | os.PathLike[str]) -> Certificate:
        """Stores the run in a new directory, and returns its certificate with the files' hashes."""
        result = runs.Result(self.posteriors, self.networks, self.evidence, self.certificate)
        return runs.write_whole(Directory.at(workdir), self.manifest, self, result)

    def __reduce__(self) -> tuple[Callable[..., "Run"], tuple]:
        """A pickle holds the files of a run directory, so that later releases open it too."""
        if self.model.is_built_in and not self.manifest.stock_model:
            raise RpbError("a pickle needs the run's model: pass it to Run.of")
        with tempfile.TemporaryDirectory() as folder:
            names = [*self.save(folder).files, CERTIFICATE]
            contents = {name: pathlib.Path(folder, name).read_bytes() for name in names}
        model = None if self.manifest.stock_model else self.model
        function = self.encoder.mapping and self.encoder.mapping.recorded.users_function
        return _from_files, (contents, model, self.certificate.files, function)

    def _classifier(self, stage: int | None) -> Classifier:
        if self.certificate.means_untouched(stage):
            return FixedNetwork(self.posteriors.stages[0].mean)
        last = len(self.plan.stages)
        if not 1 <= (t := last if stage is None else stage) <= last:
            raise RpbError(f"stage must be from 1 to {last}, not {stage}")
        if self.plan.stages[t - 1].deterministic:
            return FixedNetwork(self.posteriors.stages[t].mean)
        is_single = self.plan.classifier == "single"
        return self.networks[t] if is_single else self.posteriors.stages[t]

    def _measured(
        self, data: Any, key: jax.Array | None, loss: Any, options: Mapping[str, Any]
    ) -> tuple[Evidence, Sample]:
        """`measure`, and the data as the run saw them."""
        manifest = self.manifest
        with upgrade.reading_again(manifest):
            dataset = inputs.as_dataset(data, options, self.encoder, same_data=True)
            if (sample := stored_sample(dataset, manifest, self.encoder)) is None:
                raise RpbError(
                    f"this is not the data that the run was certified on ({manifest.dataset})"
                )
        assert sample.reading is not None
        inspection.announced(sample.reading)
        if sample.test is None and "test" in manifest.fingerprints:
            warn("The test set is absent: the mean network was not measured, nor its error.")
        key = manifest.key if key is None else key
        evidence = measuring.measure(
            key, self.plan, self.network, sample, self.posteriors, loss=loss
        )
        return evidence, sample


@without_users_mesh()
def load_run(
    workdir: str | os.PathLike[str],
    model: Any = None,
    *,
    feature_map: Any = None,
    backbone: Any = None,
) -> Run:
    """Opens a finished run, after the checks of `verify` that need no data.

    Args:
      workdir: The run directory.
      model: The model that it was trained with, unless that is a built-in model.
      feature_map: Its feature map, if that is a function of your own.
      backbone: Its backbone, if that is no longer where the run found it.
    """
    return open_run(Directory.at(workdir), model, inputs.given_feature_map(feature_map, backbone))


def open_run(directory: Directory, model: Any, feature_map: FeatureMap | None = None) -> Run:
    """`load_run`, for arguments that are in their one form."""
    manifest, evidence, certificate = runs.read(directory)
    fields = start.read(directory, manifest, model, feature_map)
    posteriors, networks = runs.read_weights(directory, manifest, fields["network"].mean)
    return Run(
        **fields,
        certificate=certificate,
        reading=manifest.reading,
        posteriors=posteriors,
        networks=networks,
        evidence=evidence,
        manifest=manifest,
        workdir=directory.path,
    )


def finished_run(
    manifest: RunManifest,
    network: Network,
    encoder: Encoder,
    model: Model,
    loss: Loss,
    result: runs.Result,
) -> Run:
    """The run that has just ended with this result."""
    return Run(
        **result._asdict(),
        manifest=manifest,
        network=network,
        encoder=encoder,
        model=model,
        loss=loss,
        loss_probes=probes_of(loss, network),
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
    contents: Mapping[str, bytes], model: Any, hashes: dict[str, str], feature_map: Any = None
) -> Run:
    """Pickles name this function: it keeps its name, its module and its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, POSTERIORS).mkdir()
        for name, content in contents.items():
            pathlib.Path(folder, name).write_bytes(content)
        run = load_run(folder, model, feature_map=feature_map)
    certificate = dataclasses.replace(run.certificate, files=hashes)
    return dataclasses.replace(run, certificate=certificate, workdir=None)
