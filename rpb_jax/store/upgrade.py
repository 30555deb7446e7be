"""All that is known of earlier formats. Their records become today's as they are read.

Nothing on disk is changed, so the hashes still hold. Three traces go further: a manifest's
`by_seed_alone`, a `copy_rule` that `keeps_first`, and an encoder's `cell_rules`. A record that was
upgraded may be stored again under its old number, so each step here must leave an upgraded record
as it is.
"""

import contextlib
import dataclasses
import inspect
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from rpb_jax.base.errors import RpbError
from rpb_jax.base.files import FORMAT_VERSION
from rpb_jax.base.records import as_plain
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.evidence import Evidence
from rpb_jax.certificates.ledger import Share, joint_confidence
from rpb_jax.certificates.plan import Plan
from rpb_jax.certificates.stream import certify_update
from rpb_jax.certificates.stream_records import BatchEvidence, StreamCertificate
from rpb_jax.certificates.wording import percent
from rpb_jax.data import Encoder, Reading
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.messages import warn
from rpb_jax.data.readers import encodings
from rpb_jax.engine.config import METHODS, RunConfig
from rpb_jax.engine.manifests import Manifest, RunManifest
from rpb_jax.engine.pilot import Pilot
from rpb_jax.engine.stored_predictions import PredictionRecord
from rpb_jax.training import own_functions
from rpb_jax.training.recipe import Recipe

Record = TypeVar("Record")
Plain = dict[str, Any]


def check_version(plain: Any, path: pathlib.Path) -> None:
    """Refuses a record of a format that this release does not know."""
    if (version := _version(plain)) > FORMAT_VERSION:
        raise RpbError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade rpb_jax"
        )
    if version < 1:
        raise RpbError(f"{path} is damaged: there is no format version {version}")


def upgraded(plain: Any, kind: type[Record]) -> Record:
    """Today's record for the content of a JSON file."""
    version = _version(plain)
    if version == 1 and issubclass(kind, Manifest):
        plain = plain | {"by_seed_alone": True}
    if version <= 4 and issubclass(kind, Manifest | PredictionRecord):
        plain = plain | {"copy_rule": as_plain(copy_rule_of(version))}
    if kind is RunManifest and (version == 1 or plain.get("config")):
        plain = plain | {"config": _config(plain, version)}
    record: Any = msgspec.convert(plain, kind, str_keys=True)
    if version <= 4 and isinstance(record, PredictionRecord):
        options = _guessed_code_page(record.reading) | record.read_options
        record = dataclasses.replace(record, read_options=options)
    if version <= 2 and isinstance(record, BaseCertificate):
        record = record.with_terms()
    return record


def add_guessed_code_page(encoder: Encoder, manifest: RunManifest) -> Encoder:
    """The encoder of a run, remembering the code page that was guessed for the run's file."""
    if manifest.format_version > 4:
        return encoder
    options = _guessed_code_page(manifest.reading) | encoder.read_options
    return dataclasses.replace(encoder, read_options=options)


def copy_rule_of(version: int) -> CopyRule | None:
    """The rule by which an earlier format chose the rows that count; None if it is today's."""
    return CopyRule(keeps_first=True) if version <= 4 else None


def completed(stated: Any, written: Plain, recomputed: Any) -> Any:
    """A certificate with the claims, alarms and other fields that format 1 did not state."""

    def overlaid(under: Any, over: Any) -> Any:
        if isinstance(under, dict) and isinstance(over, dict):
            return under | {name: overlaid(under.get(name), over[name]) for name in over}
        if isinstance(under, list) and isinstance(over, list) and len(under) == len(over):
            return list(map(overlaid, under, over))
        return over

    if stated.format_version > 1:
        return stated
    return upgraded(overlaid(as_plain(recomputed), written), type(stated))


def replayed_as_then(
    stated: StreamCertificate, empty: StreamCertificate, batches: Sequence[BatchEvidence]
) -> StreamCertificate | None:
    """What a stream of format 1 stated: each date's own bounds, and not the lowest so far."""
    if stated.format_version > 1:
        return None
    certificate = empty
    for batch in batches:
        stages = tuple(
            dataclasses.replace(stage, bound=1.0, held_out_bound=1.0, tightest=1.0)
            if t in batch.counts
            else stage
            for t, stage in enumerate(certificate.stages, 1)
        )
        certificate = certify_update(dataclasses.replace(certificate, stages=stages), batch)
    return certificate


def counted_as_then(manifest: RunManifest, stated: Evidence, again: Evidence) -> Evidence:
    """Evidence from measuring again, without what the run's release did not count."""
    if manifest.format_version > 2:
        return again
    if stated.n_test and not again.n_test and stated.fingerprints == again.fingerprints:
        warn(
            "Do not rely on the mean network's bound or on an alarm: the test set has 0 "
            f"independent examples, not {stated.n_test}."
        )
        mean_network = {"mean_network": stated.mean_network, "n_test": stated.n_test}
        again = dataclasses.replace(again, **mean_network)  # type: ignore[arg-type]
    lacking: Plain = {"baseline": None, "confusions": (), "n_test": None}
    return dataclasses.replace(
        again, **{n: v for n, v in lacking.items() if getattr(stated, n) == v}
    )


def comparable(grid: Any, stored: Plain, now: Plain) -> tuple[Plain, Plain]:
    """What must be the same in a sweep's run, as it was stored and as it is decided now.

    Settings that came later are left out, and so is all that an earlier release's presets decided.
    """

    def known(stored: Any, now: Any) -> Any:
        are_records = isinstance(stored, dict) and isinstance(now, dict)
        return {name: known(stored[name], now.get(name)) for name in stored} if are_records else now

    if grid.format_version < FORMAT_VERSION:
        stored = {name: stored[name] for name in ("fingerprints", "loss")}
    return stored, known(stored, now)


def doubts_about(manifest: RunManifest, folder: pathlib.Path) -> list[str]:
    """Where the release that made a run stated more than it had shown."""
    plan, folder = manifest.plan, folder.resolve()
    # `--keep_best` left no trace but a δ of its own, which a user may also have given.
    if manifest.format_version == 2 and folder.name == f"seed_{manifest.seed}":
        runs = len(list(folder.parent.glob("seed_*/run.json")))
        if runs > 1 and (manifest.config or {}).get("delta"):
            joint = max(0, joint_confidence([(plan.ledger.delta, plan.ledger.delta_mc)] * runs))
            warn(
                f"{folder} is one of {runs} seeds. If it was picked as the best of them, its "
                f"certificate holds with {percent(joint)} confidence, not with the one it states."
            )
    if plan.first_evaluated >= (n_read := manifest.choices.n_read):
        return []
    cause = f"Its plan evaluates on some of the {n_read} examples that its pilot read."
    return [f"{cause} Train again in a new directory."]


@contextlib.contextmanager
def reading_again(record: Any) -> Iterator[None]:
    """Adds to a refusal of a record's data that an earlier release may have misread them."""
    try:
        yield
    except RpbError as error:
        if record.format_version > 2:
            raise
        raise RpbError(
            f"{str(error).rstrip('.')}. If this is the same file, it now reads differently: the "
            "earlier release misread some files, and then its certificate is about other rows. "
            "Make it again in a new directory"
        ) from error


def _guessed_code_page(reading: Reading | None) -> dict[str, str]:
    """As a read option. Formats 3 and 4 named it only in their account of what was read."""
    form = "" if reading is None else " ".join(reading.form)
    guessed = re.match(r"text in (\S+) \(or say otherwise", form)
    return {"encoding": encodings.unless_unicode(guessed[1])} if guessed else {}


def _version(plain: Any) -> int:
    version = plain.get("format_version") if isinstance(plain, dict) else None
    return version if isinstance(version, int) else FORMAT_VERSION


def _config(manifest: Plain, version: int) -> Plain:
    """The run's config, with the default of each setting that came later, in whatever format.

    A setting that it still leaves out was not recorded, and is never compared.
    """
    stored = manifest.get("config") or _config_of_format_1(manifest)
    unrecorded = {1: ("best_of", "preset", "classes"), 2: ("best_of",)}.get(version, ())
    config = {n: v for n, v in as_plain(RunConfig()).items() if n not in unrecorded} | stored
    recipe = _without_hashes(config["recipe"]) if version <= 3 else config["recipe"]
    config["recipe"] = as_plain(Recipe()) | {"per_stage": {}} | recipe
    if config["pilot"] is not None:
        config["pilot"] = as_plain(Pilot()) | config["pilot"]
    return config


def _without_hashes(recipe: Any) -> Any:
    """Those of a user's functions were of programs that today's code does not trace."""
    if isinstance(recipe, dict):
        return {name: _without_hashes(value) for name, value in recipe.items()}
    return recipe.split()[0] if own_functions.is_description(recipe) else recipe


def _config_of_format_1(manifest: Plain) -> Plain:
    """It stored none, so it is read off the plan."""
    plan = msgspec.convert(manifest["plan"], Plan)
    config = {name: manifest[name] for name in ("model", "seed", "scaling", "recipe")}
    config |= {"delta": plan.ledger.delta, "delta_mc": plan.ledger.delta_mc}
    if plan.method not in METHODS:  # The user's own.
        return config

    def spent(is_meant: Callable[[Share], Any]) -> float:
        return sum(share.delta for share in plan.ledger.shares if is_meant(share))

    sizes = [len(stage.train) for stage in plan.stages]
    later = spent(lambda share: share.stage > 1 and plan.stages[share.stage - 1].gamma)
    read_off = {
        "stages": len(sizes),
        "split": [sizes[0], plan.n - sizes[0]] if plan.method == "holdout" else sizes,
        "gamma": [stage.gamma for stage in plan.stages],
        "shares": [
            sum(share.delta for share in plan.ledger.of_stage(t + 1).values())
            for t in range(len(sizes))
        ],
        "reference_share": spent(lambda share: share.claim == "reference_test_set") / (later or 1),
        "inequality": "bernstein" if spent(lambda s: s.claim == "bernstein_excess") else None,
        "prior_grid": as_plain(plan.prior_grid),
        "draws": plan.draws,
    }
    accepted = inspect.signature(METHODS[plan.method]).parameters
    return config | {"method": plan.method} | {n: read_off[n] for n in read_off if n in accepted}
