"""A finished run: its certificate, and the classifier that the certificate is about."""

import dataclasses
import os
import pathlib
import tempfile
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rpb_jax import data as data_sets
from rpb_jax.backend.processes import without_users_mesh
from rpb_jax.certificates import Certificate, Evidence, Plan
from rpb_jax.data import Encoder, Reading, Sample, inspection
from rpb_jax.data.sample import shuffle
from rpb_jax.engine import inputs, measuring, provenance
from rpb_jax.engine.config import RunConfig
from rpb_jax.engine.fitting import REFERENCE
from rpb_jax.engine.predicting import Predictor, loss_probes
from rpb_jax.engine.provenance import Posteriors
from rpb_jax.engine.stages import Classifier, FixedNetwork
from rpb_jax.errors import RpbError, RpbWarning
from rpb_jax.formats import PRESENT
from rpb_jax.keys import seed_key
from rpb_jax.networks import Network
from rpb_jax.posteriors import Posterior
from rpb_jax.store import checks, finished_runs, layout, records, run_directory, start
from rpb_jax.store.run_manifest import RunManifest
from rpb_jax.training.losses import ZERO_ONE, Loss


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What a run needs beyond its public fields, to predict, be saved and be measured again.

    Attributes:
      manifest: What it was started with.
      networks: The networks that were drawn, by stage.
      model: The model as it was handed in.
      loss: The loss, if it is at hand.
      workdir: Its directory, if it has one.
      stored_probes: What that holds of the loss.
    """

    manifest: RunManifest
    networks: Mapping[int, FixedNetwork]
    model: Any
    loss: Loss | None = None
    workdir: pathlib.Path | None = None
    stored_probes: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, repr=False)
class Run(Predictor):
    """What `train` and `load_run` return. It can be pickled if its model can.

    Attributes:
      certificate: What is guaranteed.
      plan: Which examples trained and evaluated each stage, and the shares of δ.
      network: The model as a pure function.
      posteriors: π_0 … π_T.
      encoder: The preprocessing.
      evidence: The counts and KLs; `certify(plan, evidence)` gives the certificate again.
    """

    certificate: Certificate
    plan: Plan
    network: Network
    posteriors: Posteriors
    encoder: Encoder
    evidence: Evidence | None = None
    _record: RunRecord | None = None

    @property
    def config(self) -> RunConfig:
        """The run's settings: `train(data, config=run.config)` repeats it."""
        return self._recorded.manifest.run_config()

    @property
    def reading(self) -> Reading | None:
        """What was understood of its data. Runs of formats 1 and 2 have no such record."""
        return self._recorded.manifest.reading

    @property
    def format_version(self) -> int:  # type: ignore[override]
        """The format whose shuffle and keys the run has."""
        return PRESENT.version if self._record is None else self._record.manifest.format_version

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
        evidence, sample = self._measured(data, key, loss, options)
        for doubt in sample.doubts:
            warnings.warn(doubt, RpbWarning, stacklevel=2)
        return evidence

    def _measured(
        self, data: Any, key: jax.Array | None, loss: Loss | None, options: Mapping[str, Any]
    ) -> tuple[Evidence, Sample]:
        record = self._recorded
        loss = loss or record.loss or Loss.named(record.manifest.loss) or ZERO_ONE
        loss = loss.for_labels(self.encoder.label_shape)
        if loss.name == record.manifest.loss and record.workdir is not None:
            start.check_loss(record.workdir, loss)
        elif loss is ZERO_ONE and record.manifest.loss != ZERO_ONE.name:
            raise RpbError(
                f"the run certifies the loss {record.manifest.loss!r}: pass it as `loss`"
            )
        with checks.reading_again(self._format):
            dataset = inputs.as_dataset(data, options, self.encoder, same_data=True)
            sample = self._sample(dataset, loss)
        key = seed_key(record.manifest.seed) if key is None else key
        plan, network = self.plan, self.network
        return measuring.measure(key, plan, network, sample, self.posteriors, loss=loss), sample

    def save(self, workdir: str | os.PathLike[str]) -> Certificate:
        """Stores the run in a new directory, and returns its certificate with the files' hashes."""
        path, record = records.as_directory(workdir), self._recorded
        assert self.evidence is not None
        stages, reference, _ = self.posteriors
        with records.locked(path):
            layout.refuse_foreign_files(path)
            start.write(
                path, record.manifest, self.encoder, self.network, self._loss_probes(), stages[0]
            )
            for t, posterior in enumerate(stages[1:], 1):
                records.write_posterior(path / layout.posterior_file(t), posterior)
            if reference is not None:
                records.write_posterior(path / layout.weights_file(REFERENCE), reference)
            return run_directory.write_result(
                path,
                record.manifest,
                self.posteriors,
                record.networks,
                self.evidence,
                self.certificate,
            )

    def __repr__(self) -> str:
        return f"<Run: {self.certificate}>"

    def _repr_html_(self) -> str:
        return self.certificate._repr_html_()

    def __reduce__(self) -> tuple[Callable[..., "Run"], tuple]:
        """A pickle holds the files of a run directory, so that later releases open it too."""
        with tempfile.TemporaryDirectory() as folder:
            names = [*self.save(folder).files, layout.CERTIFICATE]
            contents = {name: pathlib.Path(folder, name).read_bytes() for name in names}
        record = self._recorded
        model = None if record.manifest.stock_model else record.model
        function = self.encoder.mapping and self.encoder.mapping.recorded.users_function
        return _from_files, (contents, model, self.certificate.files, function)

    @property
    def _recorded(self) -> RunRecord:
        if self._record is None:
            raise RpbError("this Run was put together by hand: use one from `train` or `load_run`")
        return self._record

    def _classifier(self, stage: int | None) -> Classifier:
        if self.certificate.means_untouched(stage):
            return FixedNetwork(self.posteriors.stages[0].mean)
        last = len(self.plan.stages)
        if not 1 <= (t := last if stage is None else stage) <= last:
            raise RpbError(f"stage must be from 1 to {last}, not {stage}")
        if self.plan.stages[t - 1].deterministic:
            return FixedNetwork(self.posteriors.stages[t].mean)
        is_single = self.plan.classifier == "single"
        return self._recorded.networks[t] if is_single else self.posteriors.stages[t]

    def _loss_probes(self) -> Mapping[str, np.ndarray]:
        record = self._recorded
        return loss_probes(record.loss, self.network) if record.loss else record.stored_probes

    def _loss(self, given: Loss) -> Loss:
        record = self._recorded
        loss = inputs.certified_loss(given, record.manifest.loss, record.loss)
        if record.workdir is not None:
            start.check_loss(record.workdir, loss)
        return loss.for_labels(self.encoder.label_shape)

    def _sample(self, dataset: data_sets.Dataset, loss: Loss) -> Sample:
        """The data as the run saw them, under its stored encoder."""
        manifest = self._recorded.manifest
        shuffled = shuffle(
            dataset,
            seed=manifest.seed,
            classes=self.encoder.classes if manifest.declared_classes else None,
            regression=loss.regression,
            format=manifest.format,
            is_stored=True,
        )
        if shuffled.fingerprint != manifest.fingerprints["train"]:
            raise RpbError(
                f"this is not the data that the run was certified on ({manifest.dataset})"
            )
        sample = shuffled.encoded_as_stored(self.encoder, manifest.n_encoded)
        assert sample.reading is not None
        inspection.announced(sample.reading)
        if sample.test is None and "test" in manifest.fingerprints:
            message = "The test set is absent: the mean network was not measured, nor its error."
            warnings.warn(message, RpbWarning, stacklevel=3)
        return sample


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
      model: The model that it was trained with, unless that is a stock model.
      feature_map: Its feature map, if that is a function of your own.
      backbone: Its backbone, if that is no longer where the run found it.
    """
    path = records.as_directory(workdir)
    manifest, evidence, certificate = finished_runs.read(path)
    plan = manifest.plan
    encoder = start.read_encoder(path, inputs.as_feature_map(feature_map, backbone))
    network = start.rebuild(path, manifest, model, encoder)

    def read(name: str) -> Posterior:
        return records.read_posterior(path / name, network.mean)

    stages = [read(layout.posterior_file(t)) for t in range(len(plan.stages) + 1)]
    reference = read(layout.weights_file(REFERENCE)) if plan.reference_train else None
    networks = {
        t: records.read_network(path, t, network.mean) for t in finished_runs.drawn_stages(plan)
    }
    posteriors = provenance.fitted(
        plan, manifest.origin, stages, reference, own_learner=manifest.learner is not None
    )
    record = RunRecord(manifest, networks, model, None, path, start.read_loss_probes(path))
    return Run(certificate, plan, network, posteriors, encoder, evidence, record)


def _from_files(
    contents: Mapping[str, bytes], model: Any, hashes: dict[str, str], feature_map: Any = None
) -> Run:
    """Pickles name this function: it keeps its name, its module and its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, layout.POSTERIORS).mkdir()
        for name, content in contents.items():
            pathlib.Path(folder, name).write_bytes(content)
        run = load_run(folder, model, feature_map=feature_map)
    return dataclasses.replace(
        run,
        certificate=dataclasses.replace(run.certificate, files=hashes),
        _record=dataclasses.replace(run._recorded, workdir=None),
    )
