"""From data and a model to a certificate, in memory or resumably in a run directory."""

import dataclasses
import hashlib
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rpb_jax import data as data_sets
from rpb_jax.backend.keys import seed_key
from rpb_jax.backend.processes import from_first_process
from rpb_jax.certificates.plan import Plan
from rpb_jax.errors import RpbError
from rpb_jax.networks.network import Model
from rpb_jax.runs import fitting, inputs, measuring, presets, storage, stored_model
from rpb_jax.runs.directory import Manifest
from rpb_jax.runs.job import Job
from rpb_jax.runs.journal import Journal, Progress
from rpb_jax.runs.resuming import train_in
from rpb_jax.runs.run import Run
from rpb_jax.training.losses import ZERO_ONE, Loss
from rpb_jax.training.step import Trainer


def train(
    data: Any = "mnist_sample",
    model: Any = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    preset: str = "fast",
    method: str = "recursive",
    plan: Callable[..., Plan] | None = None,
    seed: int = 0,
    loss: Loss = ZERO_ONE,
    classes: Sequence[Any] | None = None,
    scaling: str | None = None,
    progress: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Run:
    """Trains a classifier and certifies it.

    Args:
      data: A data set's name, a file, a `Dataset`, `(x, y)` or `(x, y, x_test, y_test)`.
      model: A stock model's name, a Flax module, a factory or a `Model`; by default the preset's.
      workdir: Stores the run here. An interrupted run resumes; a finished one is checked and
        returned; one with other settings or data is refused.
      preset: "fast", "tight", "paper" or "neurips": the defaults of model, plan and recipe.
      method: "recursive", "uninformed", "informed", "informed_excess" or "holdout".
      plan: Your own method, called as `plan(n, n_reserved=...)`, in place of `method`.
      seed: Decides the shuffle and every draw.
      loss: The loss to certify.
      classes: The possible labels; by default those that occur.
      scaling: "auto" or "none", as for `data.prepare`. By default inputs are scaled, unless they
        are integer indices or the model brings weights that expect their own scale.
      progress: Is called every few seconds.
      **settings: Arguments of the method, such as `stages`, `gamma`, `draws` and `delta`, and
        fields of `Recipe`, such as `epochs` and `optimizer`.
    """
    key, dataset = seed_key(seed), inputs.as_dataset(data)
    model = model if isinstance(model, Model) else Model(model)

    def prepared(scaling: str) -> data_sets.Sample:
        return data_sets.prepare(
            dataset, seed=seed, classes=classes, scaling=scaling, regression=loss.regression
        )

    used_scaling = scaling or inputs.default_scaling(model, dataset)
    sample = prepared(used_scaling)
    task = _task_of(sample)
    model = inputs.with_default(model, presets.preset_for(preset, task, method))
    network = stored_model.network_for(key, model, sample.encoder)
    if network.brings_weights and scaling is None and used_scaling != "none":
        # Only now is it known that a factory's model brings weights, which expect their own scale.
        used_scaling = "none"
        sample = prepared(used_scaling)
        task, network = _task_of(sample), stored_model.network_for(key, model, sample.encoder)

    defaults = presets.preset_for(preset, task, method)
    recipe, settings = presets.recipe_with(defaults, settings)
    if plan is None:
        planned = presets.plan_with(defaults, task, method, settings)
    else:
        planned = plan(task.n, n_reserved=task.n_reserved, **settings)
    fitting.check_sample(planned, sample)

    trainer = Trainer(network, recipe, loss)
    trainer.check()
    is_stock = isinstance(model.definition, str)
    manifest = Manifest(
        seed=int(seed),
        dataset=sample.name,
        fingerprints=measuring.fingerprints(sample),
        scaling=used_scaling,
        declared_classes=classes is not None,
        model=model.definition if is_stock else network.name,
        stock_model=is_stock,
        loss=loss.name,
        plan=planned,
        recipe=_recipe_record(trainer),
    )
    job = Job(key, manifest, trainer, sample, progress)
    _check_processes_agree(manifest)
    if workdir is None:
        return job.finish(*job.work(Journal(progress, job.total_work)))
    return train_in(pathlib.Path(workdir), job, model)


def _task_of(sample: data_sets.Sample) -> presets.Task:
    return presets.Task(
        sample.name, len(sample.train), sample.n_reserved, sample.encoder.input_shape
    )


def _recipe_record(trainer: Trainer) -> dict[str, Any]:
    """The recipe as plain data. A user's optimizer is known by a hash of what it computes."""
    recipe = trainer.recipe
    record = {field.name: getattr(recipe, field.name) for field in dataclasses.fields(recipe)}
    if not isinstance(recipe.optimizer, str):
        program = trainer.optimizer_program()
        digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", program).encode()).hexdigest()
        record["optimizer"] = f"optax {digest[:12]}"
    return record


def _check_processes_agree(manifest: Manifest) -> None:
    digest = hashlib.sha256(str(storage.as_plain(manifest)).encode()).digest()
    own = np.frombuffer(digest, np.uint8)
    if not np.array_equal(from_first_process(own, own), own):  # type: ignore[arg-type]
        raise RpbError("this process has other data or settings than process 0")
