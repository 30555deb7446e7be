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
from rpb_jax.certificates.ledger import Share, compute_joint_confidence
from rpb_jax.certificates.plan import Plan
from rpb_jax.certificates.stream import certify_update
from rpb_jax.certificates.stream_records import BatchEvidence, StreamCertificate
from rpb_jax.certificates.wording import format_percent
from rpb_jax.data import Encoder, Reading
from rpb_jax.data.copies import CopyRule
from rpb_jax.data.messages import warn
from rpb_jax.data.readers import encodings
from rpb_jax.engine.config import METHODS, RunConfig
from rpb_jax.engine.manifests import Manifest, RunManifest
from rpb_jax.engine.pilot import Pilot
from rpb_jax.engine.prediction_record import PredictionRecord
from rpb_jax.training import own_functions
from rpb_jax.training.recipe import Recipe

Upgraded = TypeVar("Upgraded")
# A record as JSON gives it back.
Plain = dict[str, Any]

# The settings that a format's runs were free to choose and did not record.
_UNRECORDED_SETTINGS = {1: ("best_of", "preset", "classes"), 2: ("best_of",)}


def check_version(plain: object, path: pathlib.Path) -> None:
    """Refuses a record of a format that this release does not know."""
    version = _find_format_version(plain)
    if version > FORMAT_VERSION:
        raise RpbError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade rpb_jax"
        )
    if version < 1:
        raise RpbError(f"{path} is damaged: there is no format version {version}")


def convert_record(plain: Any, kind: type[Upgraded]) -> Upgraded:
    """Turns the content of a JSON file of any known format into today's record of this kind."""
    version = _find_format_version(plain)
    if version == 1 and issubclass(kind, Manifest):
        plain = plain | {"by_seed_alone": True}
    if version <= 4 and issubclass(kind, Manifest | PredictionRecord):
        plain = plain | {"copy_rule": as_plain(find_copy_rule(version))}
    if kind is RunManifest and (version == 1 or plain.get("config")):
        plain = plain | {"config": _upgrade_config(plain, version)}
    record: Any = msgspec.convert(plain, kind, str_keys=True)
    if version <= 4 and isinstance(record, PredictionRecord):
        options = _find_guessed_code_page(record.reading) | record.read_options
        record = dataclasses.replace(record, read_options=options)
    if version <= 2 and isinstance(record, BaseCertificate):
        record = record.with_terms()
    return record


def add_guessed_code_page(encoder: Encoder, manifest: RunManifest) -> Encoder:
    """Makes the encoder of a run of formats 1 to 4 remember the code page guessed for its file."""
    if manifest.format_version > 4:
        return encoder
    options = _find_guessed_code_page(manifest.reading) | encoder.read_options
    return dataclasses.replace(encoder, read_options=options)


def find_copy_rule(version: int) -> CopyRule | None:
    """The rule by which an earlier format chose among equal rows; None if it is today's."""
    return CopyRule(keeps_first=True) if version <= 4 else None


def complete_certificate(stated: Any, written: Plain, recomputed: Any) -> Any:
    """Gives a certificate of format 1 the claims, alarms and other fields that it did not state.

    Args:
      stated: The stored certificate as a record, with defaults for what its file lacks. It is
        returned as it is if it has a later format.
      written: Its file as plain data.
      recomputed: What its evidence gives today, which fills in the rest.
    """
    if stated.format_version > 1:
        return stated
    return convert_record(_overlay(as_plain(recomputed), written), type(stated))


def replay_format_1(
    stated: StreamCertificate, empty: StreamCertificate, batches: Sequence[BatchEvidence]
) -> StreamCertificate | None:
    """Certifies a stream's batches as format 1 did; None if the stream has a later format.

    That stated each date's own bounds, and not the lowest so far.
    """
    if stated.format_version > 1:
        return None
    certificate = empty
    for batch in batches:
        stages = []
        for t, stage in enumerate(certificate.stages, 1):
            if t in batch.counts:  # The batch scores this stage, whose earlier bounds are dropped.
                stage = dataclasses.replace(stage, bound=1.0, held_out_bound=1.0, tightest=1.0)
            stages.append(stage)
        certificate = certify_update(dataclasses.replace(certificate, stages=tuple(stages)), batch)
    return certificate


def restrict_to_release(manifest: RunManifest, stated: Evidence, again: Evidence) -> Evidence:
    """Takes out of evidence that was measured `again` what the run's release did not count.

    The result can be compared with the `stated` evidence. Formats after 2 counted everything.
    """
    if manifest.format_version > 2:
        return again
    took_test_rows_as_independent = stated.n_test and not again.n_test
    if took_test_rows_as_independent and stated.fingerprints == again.fingerprints:
        warn(
            "Do not rely on the mean network's bound or on an alarm: the test set has 0 "
            f"independent examples, not {stated.n_test}."
        )
        again = dataclasses.replace(again, mean_network=stated.mean_network, n_test=stated.n_test)
    if stated.baseline is None:
        again = dataclasses.replace(again, baseline=None)
    if stated.confusions == ():
        again = dataclasses.replace(again, confusions=())
    if stated.n_test is None:
        again = dataclasses.replace(again, n_test=None)
    return again


def select_comparable(version: int, decided: Plain) -> Plain:
    """What must still be the same of all that a sweep of this format stored about a run.

    An earlier release's presets decided otherwise than today's, so only its data and loss count.
    """
    if version < FORMAT_VERSION:
        return {name: decided[name] for name in ("fingerprints", "loss")}
    return decided


def find_overstatements(manifest: RunManifest, folder: pathlib.Path) -> list[str]:
    """Says where the release that made a run stated more than it had shown.

    Returns a sentence for each certain case, which the certificate must carry as an alarm. Of a
    case that is only possible, it warns.
    """
    _warn_if_best_of_seeds(manifest, folder.resolve())
    n_read = manifest.choices.n_read
    if manifest.plan.first_evaluated >= n_read:
        return []
    cause = f"Its plan evaluates on some of the {n_read} examples that its pilot read."
    return [f"{cause} Train again in a new directory."]


@contextlib.contextmanager
def explain_earlier_misreading(record: Manifest | PredictionRecord) -> Iterator[None]:
    """Adds to any refusal of the record's data that formats 1 and 2 may have misread them."""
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


def _warn_if_best_of_seeds(manifest: RunManifest, folder: pathlib.Path) -> None:
    """Warns of a run of format 2 that `--keep_best` may have picked among several seeds.

    That left no trace but a δ of the run's own, which a user may also have given.
    """
    if manifest.format_version != 2 or folder.name != f"seed_{manifest.seed}":
        return
    n_runs = len(list(folder.parent.glob("seed_*/run.json")))
    has_own_delta = (manifest.config or {}).get("delta")
    if n_runs > 1 and has_own_delta:
        ledger = manifest.plan.ledger
        joint = max(0, compute_joint_confidence([(ledger.delta, ledger.delta_mc)] * n_runs))
        warn(
            f"{folder} is one of {n_runs} seeds. If it was picked as the best of them, its "
            f"certificate holds with {format_percent(joint)} confidence, not with the one it "
            "states."
        )


def _overlay(under: Any, over: Any) -> Any:
    """The plain data `over`, with the fields that it lacks taken from `under`, at every depth."""
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {name: _overlay(under.get(name), over[name]) for name in over}
    if isinstance(under, list) and isinstance(over, list) and len(under) == len(over):
        return [_overlay(below, above) for below, above in zip(under, over, strict=True)]
    return over


def _find_guessed_code_page(reading: Reading | None) -> dict[str, str]:
    """The read option for the code page that was guessed for a file, if one was.

    A code page is a text encoding such as cp1252. Formats 3 and 4 named it only in `reading`, their
    account of how the file was read.
    """
    if reading is None:
        return {}
    guessed = re.match(r"text in (\S+) \(or say otherwise", " ".join(reading.form))
    return {"encoding": encodings.prefer_unicode(guessed[1])} if guessed else {}


def _find_format_version(plain: object) -> int:
    """The format of a JSON file. One that states none is taken as of today's."""
    version = plain.get("format_version") if isinstance(plain, dict) else None
    return version if isinstance(version, int) else FORMAT_VERSION


def _upgrade_config(manifest: Plain, version: int) -> Plain:
    """The run's config, with the default of each setting that came later, in whatever format.

    A setting that it still leaves out was not recorded, and is never compared.
    """
    stored = manifest.get("config") or _infer_config_of_format_1(manifest)
    defaults = as_plain(RunConfig())
    for name in _UNRECORDED_SETTINGS.get(version, ()):
        del defaults[name]
    config = defaults | stored
    recipe = config["recipe"]
    if version <= 3:
        recipe = _drop_function_hashes(recipe)
    config["recipe"] = as_plain(Recipe()) | {"per_stage": {}} | recipe
    if config["pilot"] is not None:
        config["pilot"] = as_plain(Pilot()) | config["pilot"]
    return config


def _drop_function_hashes(recipe: Any) -> Any:
    """A stored recipe, or a part of one, without the hashes of the user's own functions.

    Formats up to 3 hashed other programs than today's code traces, so those can never match.
    """
    if isinstance(recipe, dict):
        return {name: _drop_function_hashes(value) for name, value in recipe.items()}
    return recipe.split()[0] if own_functions.is_description(recipe) else recipe


def _infer_config_of_format_1(manifest: Plain) -> Plain:
    """Reads a config off the manifest and its plan, since format 1 stored none."""
    plan = msgspec.convert(manifest["plan"], Plan)
    config = {name: manifest[name] for name in ("model", "seed", "scaling", "recipe")}
    config["delta"] = plan.ledger.delta
    config["delta_mc"] = plan.ledger.delta_mc
    if plan.method not in METHODS:  # The user's own.
        return config
    config["method"] = plan.method
    accepted = inspect.signature(METHODS[plan.method]).parameters
    for name, value in _infer_method_arguments(plan).items():
        if name in accepted:
            config[name] = value
    return config


def _infer_method_arguments(plan: Plan) -> Plain:
    """The arguments with which a built-in method makes this plan of format 1, if it takes them."""

    def sum_deltas(is_counted: Callable[[Share], object]) -> float:
        return sum(share.delta for share in plan.ledger.shares if is_counted(share))

    sizes = [len(stage.train) for stage in plan.stages]
    stage_deltas = [
        sum(share.delta for share in plan.ledger.of_stage(t).values())
        for t in range(1, len(sizes) + 1)
    ]
    # Only a later stage with a γ above 0 has a reference.
    delta_with_reference = sum_deltas(
        lambda share: share.stage > 1 and plan.stages[share.stage - 1].gamma
    )
    delta_of_references = sum_deltas(lambda share: share.claim == "reference_test_set")
    delta_of_bernstein = sum_deltas(lambda share: share.claim == "bernstein_excess")
    return {
        "stages": len(sizes),
        "split": [sizes[0], plan.n - sizes[0]] if plan.method == "holdout" else sizes,
        "gamma": [stage.gamma for stage in plan.stages],
        "shares": stage_deltas,
        "reference_share": delta_of_references / (delta_with_reference or 1),
        "inequality": "bernstein" if delta_of_bernstein else None,
        "prior_grid": as_plain(plan.prior_grid),
        "draws": plan.draws,
    }
