"""The names of the files in the directory of a run, a stream, a sweep or stored predictions."""

import pathlib

from rpb_jax.errors import RpbError

RUN_MANIFEST = "run.json"
STREAM_MANIFEST = "stream.json"
SWEEP_MANIFEST = "sweep.json"
PREDICTIONS = "stored_predictions.json"
CERTIFICATE = "certificate.json"
EVIDENCE = "evidence.json"
PREPROCESSING = "preprocessing.json"
METRICS = "metrics.jsonl"
CHECKPOINT = "checkpoint.npz"
PENDING = "pending.json"
LOCK = ".lock"
POSTERIORS = "posteriors"
BATCHES = "batches"
FROZEN = f"{POSTERIORS}/frozen.npz"
PROBE = f"{POSTERIORS}/probe.npz"

_OURS = (
    RUN_MANIFEST,
    STREAM_MANIFEST,
    PREDICTIONS,
    CERTIFICATE,
    EVIDENCE,
    PREPROCESSING,
    METRICS,
    CHECKPOINT,
    PENDING,
    POSTERIORS,
    BATCHES,
)


def weights_file(name: str) -> str:
    """Where the distribution of this name is kept."""
    return f"{POSTERIORS}/{name}.npz"


def posterior_file(t: int) -> str:
    """Where π_t is kept."""
    return weights_file(f"stage_{t}")


def network_file(t: int) -> str:
    """Where the one network that was drawn from π_t is kept."""
    return weights_file(f"network_{t}")


def is_stream(workdir: pathlib.Path) -> bool:
    """Whether the directory holds a stream rather than a run."""
    return (workdir / STREAM_MANIFEST).exists() and not (workdir / RUN_MANIFEST).exists()


def holds_predictions(workdir: pathlib.Path) -> bool:
    """Whether the directory is of `rpb certify`, rather than a run's or a stream's."""
    return (workdir / PREDICTIONS).exists()


def holds_sweep(workdir: pathlib.Path) -> bool:
    """Whether the directory is a sweep's. A run's may hold a user's file of that name."""
    return (workdir / SWEEP_MANIFEST).exists() and not (workdir / CERTIFICATE).exists()


def seed_folders(workdir: pathlib.Path) -> list[pathlib.Path]:
    """The runs of a directory that `train_seeds` filled, in the order of their seeds."""
    is_run = any((workdir / name).exists() for name in (CERTIFICATE, RUN_MANIFEST, STREAM_MANIFEST))
    found = [] if is_run else [path.parent for path in workdir.glob(f"seed_*/{RUN_MANIFEST}")]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def holding_another(workdir: pathlib.Path, what: str) -> RpbError:
    """The refusal of a directory that was begun with other data or settings."""
    return RpbError(
        f"{workdir} holds {what}: choose another directory. (Settings that are chosen after seeing "
        "a result need new examples.)"
    )


def refuse_predictions(workdir: pathlib.Path) -> None:
    """Refuses a directory of `rpb certify` where a model is needed."""
    if holds_predictions(workdir):
        raise RpbError(
            f"{workdir} holds a certificate of stored predictions (`rpb certify`) and no model: "
            "only `verify` and `report` work on it, so choose another directory"
        )


def refuse_foreign_files(workdir: pathlib.Path, also: tuple[str, ...] = ()) -> None:
    """Refuses to start in a directory where anything has a name that we might write."""
    refuse_predictions(workdir)
    for path in (workdir / name for name in (*_OURS, *also)):
        is_empty_folder = path.is_dir() and not path.suffix and not any(path.iterdir())
        if (path.exists() or path.is_symlink()) and not is_empty_folder:
            raise RpbError(
                f"{workdir} holds {path.name}, which is of something else and might be "
                "overwritten: choose another directory"
            )
