"""`run.json`: all that a run was started with."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

from rpb_jax.certificates.plan import Plan
from rpb_jax.data import Encoder, Reading
from rpb_jax.engine import measuring
from rpb_jax.engine.config import METHODS, RunConfig
from rpb_jax.engine.pilot import Choices
from rpb_jax.engine.provenance import Origin
from rpb_jax.engine.spec import Begun, Spec
from rpb_jax.store import layout, records, start
from rpb_jax.training import Recipe, own_functions

# These leave no other trace in a manifest, and a stored encoder would ignore them.
_OF_THE_ENCODER = ("classes", "bins", "label_statistics")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunManifest(start.Manifest):
    """The record of a run's start.

    Attributes:
      dataset: The data's name, for the reader; `fingerprints` identify it.
      fingerprints: The hashes of the data.
      scaling: The argument of `prepare`.
      declared_classes: Whether the user declared the classes.
      n_encoded: The first examples that the encoding was fitted on; None for the default slice.
      plan: The plan.
      plan_alone: For a run of a sweep, the plan before it paid for being one of several.
      recipe: The fields of the recipe that was used.
      learner: The name of the user's own learner, if one took the recipe's place.
      choices: What the pilot chose.
      config: The config as it was asked for. Format 1 has none.
      reading: What was understood of the data's source. Formats before 3 have none.
    """

    FILE = layout.RUN_MANIFEST

    dataset: str
    fingerprints: dict[str, str]
    scaling: str
    declared_classes: bool
    n_encoded: int | None = None
    plan: Plan
    plan_alone: Plan | None = None
    recipe: dict[str, Any]
    learner: str | None = None
    choices: Choices = dataclasses.field(default_factory=Choices)
    config: dict[str, Any] | None = None
    reading: Reading | None = None

    @classmethod
    def of(cls, spec: Spec) -> "RunManifest":
        """The record of a run that is ready to start."""
        config, prepared, stock = spec.config, spec.prepared, spec.stock_learner
        asked = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        asked["recipe"] = dataclasses.replace(stock, recipe=config.recipe).record()
        asked["classes"] = None if config.classes is None else prepared.sample.encoder.classes
        return cls(
            format_version=prepared.sample.format_version,
            seed=config.seed,
            model=prepared.model_name,
            stock_model=prepared.is_stock,
            loss=spec.loss.name,
            dataset=prepared.sample.name,
            fingerprints=measuring.fingerprints(prepared.sample),
            scaling=prepared.scaling,
            declared_classes=config.classes is not None,
            n_encoded=spec.n_encoded,
            plan=spec.plan,
            plan_alone=spec.plan_alone,
            recipe=stock.record(),
            learner=None if spec.learner is stock else type(spec.learner).__qualname__,
            choices=spec.choices,
            config=records.as_plain(asked),
            reading=prepared.sample.reading,
        )

    @property
    def origin(self) -> Origin:
        """What decides the order of the examples."""
        return Origin(self.fingerprints["train"], self.seed, self.format)

    def essentials(self) -> dict[str, Any]:
        """What must be the same for a command to go on with this run, the plainest things first."""
        plain = records.as_plain(self)
        config, *_ = plain.pop("config") or {}, plain.pop("dataset"), plain.pop("reading")
        plain["plan"] = plain.pop("plan_alone") or plain["plan"]
        # Settings that the run's release did not have yet were at their defaults.
        plain["recipe"] = records.as_plain(Recipe()) | {"per_stage": {}} | plain["recipe"]
        return {"fingerprints": self.fingerprints, **plain, "pilot": config.get("pilot")}

    def differences(self, now: "RunManifest") -> Iterator[str]:
        """Why a command that gives `now` cannot go on with this run, in the user's terms first."""
        found = list(records.differences(self.essentials(), now.essentials()))
        if self.config is not None and now.config is not None:
            was = records.as_plain(RunConfig()) | self.config
            names = was.keys() - {"recipe", "pilot", "model"} if found else _OF_THE_ENCODER
            asked = [(n, was[n], now.config[n]) for n in was if n in names]
            found = [each for each in asked if each[1] != each[2]] + found
        if self.fingerprints != now.fingerprints:
            yield "other data"
        for where, stored, given in found:
            yield f"{where} = {'the default' if stored is None else stored}, not {given}"

    def begun(self, encoder: Encoder | None) -> Begun:
        """What a command that goes on with this run takes as it is."""
        config = None if self.config is None else self.run_config()
        return Begun(self.origin, config, self.choices, self.plan, self.plan_alone, encoder)

    def run_config(self) -> RunConfig:
        """The config. A run of format 1 stored none, so there it is read off the plan."""
        settings = self._settings_of_plan() if self.config is None else dict(self.config)
        recipe = own_functions.recipe_from_record(settings.pop("recipe", self.recipe))
        return RunConfig(**settings, recipe=recipe)

    def _settings_of_plan(self) -> dict[str, Any]:
        plan, ledger = self.plan, self.plan.ledger
        settings: dict[str, Any] = {"model": self.model, "seed": self.seed, "scaling": self.scaling}
        settings |= {"delta": ledger.delta, "delta_mc": ledger.delta_mc}
        if plan.method not in METHODS:  # The user's own.
            return settings
        first = len(plan.stages[0].train)
        paid = {
            claim: sum(s.delta for s in ledger.shares if s.claim == claim)
            for claim in ("reference_test_set", "bernstein_excess")
        }
        later = sum(
            s.delta for s in ledger.shares if s.stage > 1 and plan.stages[s.stage - 1].gamma
        )
        read_off = {
            "split": [first, plan.n - first]
            if plan.method == "holdout"
            else [len(s.train) for s in plan.stages],
            "gamma": [stage.gamma for stage in plan.stages],
            "shares": [
                sum(s.delta for s in ledger.of_stage(t + 1).values())
                for t in range(len(plan.stages))
            ],
            "reference_share": paid["reference_test_set"] / (later or 1),
            "inequality": "bernstein" if paid["bernstein_excess"] else None,
            "prior_grid": plan.prior_grid,
            "draws": plan.draws,
        }
        accepted = inspect.signature(METHODS[plan.method]).parameters
        return (
            settings | {"method": plan.method} | {n: read_off[n] for n in read_off if n in accepted}
        )
