"""The commands that make a certificate: `train`, `sweep`, `certify` and `update`.

What needs JAX is imported when a command runs, so that `--help` and a mistyped flag do not wait.
"""

import csv
import io
import sys
import time
from typing import TYPE_CHECKING, Any

from absl import flags
from tqdm import tqdm

import rpb_jax
from rpb_jax.cli import common_flags
from rpb_jax.cli.common_flags import LIST, NUMBER, SWITCH, TEXT, WHOLE
from rpb_jax.cli.terminal import say, say_json, status_of
from rpb_jax.data import doubts
from rpb_jax.data.stored_predictions import COLUMN_OPTIONS, FILE_OPTIONS
from rpb_jax.errors import RpbError

if TYPE_CHECKING:
    from rpb_jax.certificates import Certificate, StreamCertificate
    from rpb_jax.engine.journal import Progress

_SECONDS_BETWEEN_LOG_LINES = 30
_LINE = "{desc}: {percentage:.0f}% of the run, about {remaining} left"

_METRICS = LIST, "Claims: error, recall, precision, false_positive_rate, balanced_error."
_TARGET = TEXT, "A claim to aim at, in quotes, such as 'recall:Yes>=0.8'."
_AIMS: common_flags.Definitions = {
    "answered_error": (NUMBER, "Abstain where unsure, so that at most this share of answers err."),
    "coverage": (NUMBER, "Give label sets, or intervals, that hold the truth this often."),
}
_TRAIN: common_flags.Definitions = {
    "metrics": _METRICS,
    **_AIMS,
    "class_weights": (TEXT, "How much each class's mistakes count: balanced, or as in Yes=3,No=1."),
    "target": _TARGET,
    "method": (
        TEXT,
        "recursive, uninformed, informed, informed_excess, or (for a table, by default) holdout.",
    ),
    "stages": (WHOLE, "The number of stages T."),
    "split": (TEXT, "geometric, uniform, or sizes or fractions with commas."),
    "gamma": (TEXT, "The weight of the previous stage, in [0, 1]; or one for each."),
    "shares": (TEXT, "Each stage's weight in delta and delta_mc, with commas."),
    "reference_share": (NUMBER, "The part of a stage's share for a test-set bound on the last."),
    "prior_grid": (SWITCH, "Choose the first prior's variance from a grid."),
    "bins": (WHOLE, "Encode numbers piece by piece over this many bins; 0 only scales them."),
    "label_statistics": (SWITCH, "Encode columns with many values by their mean label too."),
    "untouched_share": (NUMBER, "The part of delta that tests a pretrained model as it is given."),
}
_PROCESSES: common_flags.Definitions = {
    "cluster": (TEXT, "slurm, tpu or gke_tpu: asks it for the next three flags."),
    "coordinator": (TEXT, "HOST:PORT of process 0, to run on several hosts."),
    "num_processes": (WHOLE, "The number of processes."),
    "process_id": (WHOLE, "This process's number, from 0."),
}
_RUN_SETTINGS = (*common_flags.TRAINING, *_TRAIN, *common_flags.READ_OPTIONS)


def _run_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    sources = "mnist_sample, mnist, cifar10, another TFDS name, a file, or a folder of pictures."
    common_flags.define_data(values, "mnist_sample", sources)
    common_flags.define(values, {**common_flags.TRAINING, **_TRAIN})
    LIST("seeds", None, "Several seeds, in place of --seed: one run for each.", values)


def train_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    common_flags.define(values, _PROCESSES)
    SWITCH("keep_best", False, "With --seeds, divide delta so that the best may be used.", values)
    SWITCH("side_by_side", None, "With --seeds, vmap the runs; a single accelerator does.", values)
    common_flags.define_json(values)


def train(values: flags.FlagValues) -> int:
    """Train a classifier and certify it; the same command resumes a broken run."""
    from rpb_jax.backend.processes import is_first_process

    if values.seeds is not None:
        return _train_seeds(values)
    if values.keep_best:
        raise RpbError("--keep_best chooses among the runs of --seeds: pass both")
    if values.side_by_side:
        raise RpbError("--side_by_side is for the runs of --seeds: pass both")
    with ProgressBar() as progress:
        run = rpb_jax.train(
            values.dataset, workdir=values.workdir, progress=progress, **_train_settings(values)
        )
    if not is_first_process():
        return status_of([run.certificate])
    finished_before = f"{values.workdir} holds this run already, and it checks out."
    say(progress.summary() if progress.seconds else finished_before, "", file=sys.stderr)
    _show(run.certificate, as_json=values.json)
    return status_of([run.certificate])


def _train_seeds(values: flags.FlagValues) -> int:
    from rpb_jax.certificates.stated import to_json

    with ProgressBar() as progress:
        result = rpb_jax.train_seeds(
            values.dataset,
            seeds=_seeds(values),
            keep_best=values.keep_best,
            side_by_side=values.side_by_side,
            workdir=values.workdir,
            progress=progress,
            **_train_settings(values),
        )
    certificates = {seed: run.certificate for seed, run in result.runs.items()}
    if values.json:
        say_json(to_json(certificates))
    else:
        say(*str(result).split("\n"))
    return status_of(certificates.values())


def _seeds(values: flags.FlagValues) -> Any:
    return values.seeds and [int(seed) if seed.isdigit() else seed for seed in values.seeds]


def _train_settings(values: flags.FlagValues) -> dict[str, Any]:
    names = [name for name in (*_RUN_SETTINGS, *_PROCESSES) if name in values]
    return {n: _setting(n, value) for n, value in common_flags.given(values, names).items()}


def _setting(name: str, value: Any) -> Any:
    """A flag's value as the keyword of `train` takes it."""
    if name not in ("split", "gamma", "shares") or (name == "split" and value.isalpha()):
        return value
    numbers = common_flags.numbers(name, value)
    return numbers[0] if name == "gamma" and len(numbers) == 1 else numbers


def sweep_flags(values: flags.FlagValues) -> None:
    _run_flags(values)
    text = "NAME=A,B,C: a flag and its values. Repeat it to run all combinations of several."
    flags.DEFINE_multi_string("vary", None, text, values)
    TEXT("shard", "0/1", "I/N runs every Nth run, from the Ith on and counting from 0.", values)
    SWITCH("json", False, "Print the rows and the best run's certificate alone, as JSON.", values)


def sweep(values: flags.FlagValues) -> int:
    """Train under many settings and seeds, and tabulate the bounds; the same command resumes."""
    from rpb_jax.certificates.stated import to_json

    vary: dict[str, list[Any]] = {}
    for text in values.vary or ():
        name, choices = _varied(values, text)
        if vary.setdefault(name, choices) is not choices or values[name].present:
            raise RpbError(f"--{name} is varied, and given once more: leave one of them out")
    if "seed" in vary and values.seeds is not None:
        raise RpbError("--seeds varies the seed already: leave one of them out")
    with ProgressBar() as progress:
        found = rpb_jax.sweep(
            values.dataset,
            workdir=values.workdir,
            vary=vary,
            seeds=_seeds(values),
            shard=values.shard,
            progress=progress,
            **_train_settings(values),
        )
    say(progress.summary(), f"The results are in {found.workdir}.", "", file=sys.stderr)
    if values.json:
        rows = [vars(row) | {"folder": str(row.folder), "status": row.status} for row in found.rows]
        best = found.best and {**found.best._asdict(), "row": found.rows.index(found.best.row)}
        say_json(to_json({"rows": rows, "best": best}))
    else:
        say(*str(found).split("\n"))
    if all(row.reason for row in found.rows):
        raise RpbError("every run failed")
    return status_of(row.certificate for row in found.rows if row.certificate)


def _varied(values: flags.FlagValues, text: str) -> tuple[str, list[Any]]:
    """The flag that one `--vary` names, and its values. A value with commas stands in quotes."""
    name, _, listed = text.partition("=")
    if (name := name.strip().removeprefix("--")) not in ("dataset", *_RUN_SETTINGS) or not listed:
        raise RpbError(f"--vary={text} must name a flag of a run and values, as in stages=2,4,6")
    try:
        texts = next(csv.reader([listed], skipinitialspace=True, strict=True))
        return name, [_setting(name, values[name].parser.parse(each)) for each in texts]
    except (csv.Error, ValueError) as error:
        raise RpbError(f"--vary={text} has a value that --{name} does not take ({error})") from None


_CERTIFY: common_flags.Definitions = {
    **common_flags.STORED_COLUMNS,
    "metrics": _METRICS,
    "target": _TARGET,
    **_AIMS,
    "model_file": (TEXT, "The model's file, whose hash the certificate records."),
    "confidence": common_flags.TRAINING["confidence"],
    "classes": common_flags.TRAINING["classes"],
    "loss": common_flags.TRAINING["loss"],
    "seed": (WHOLE, "Chooses one row of each group, with the data (default: 0)."),
    "never_saw_data": (SWITCH, "Says what running this command declares anyway."),
    **{
        name: common_flags.READ_OPTIONS[name]
        for name in (*COLUMN_OPTIONS, *FILE_OPTIONS, *doubts.OPTIONS)
    },
}


def certify_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    TEXT(
        "dataset", None, "A table with the true labels and the predictions.", values, required=True
    )
    common_flags.define(values, _CERTIFY)
    common_flags.define_json(values)


def certify(values: flags.FlagValues) -> int:
    """Certify a model that was trained elsewhere, from its predictions on rows it never saw."""
    from rpb_jax.stored_predictions import DECLARATION, certify_predictions

    settings = common_flags.given(values, _CERTIFY)
    certificate = certify_predictions(values.dataset, workdir=values.workdir, **settings)
    print(DECLARATION, file=sys.stderr if values.json else sys.stdout)
    _show(certificate, as_json=values.json)
    return status_of([certificate])


_UPDATE: common_flags.Definitions = {
    "horizon": (WHOLE, "The most stages the stream will have (default: no limit)."),
    "gamma": (NUMBER, "The weight of the previous stage in B_t."),
    "score_only": (SWITCH, "Tighten the bounds and train no new stage."),
    "max_scored": (WHOLE, "Retire all but this many newest stages (default: 32)."),
    **common_flags.TRAINING,
    **dict.fromkeys(_AIMS, (NUMBER, "Not for a stream: see `rpb train --method=holdout`.")),
}


def update_flags(values: flags.FlagValues) -> None:
    common_flags.define_workdir(values)
    common_flags.define_data(values, None, "The file with the new batch.", required=True)
    common_flags.define(values, _UPDATE)
    common_flags.define_json(values)


def update(values: flags.FlagValues) -> int:
    """Add a batch to a stream and certify again; the first call starts the stream."""
    updated = rpb_jax.streams.update_stored(
        values.workdir,
        values.dataset,
        announce=lambda certificate: _show(certificate, as_json=values.json),
        **common_flags.given(values, _UPDATE),
        **common_flags.read_options(values),
    )
    return status_of([updated])


def _show(certificate: "Certificate | StreamCertificate", *, as_json: bool = False) -> None:
    """Prints the table, any remark, and last the guarantee; or the certificate's JSON alone."""
    from rpb_jax.certificates import Certificate, closing_words, stated

    if as_json:
        say_json(certificate.to_json())
        return
    rows = stated.stage_table(certificate)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    lines += stated.units_note(certificate)
    if isinstance(certificate, Certificate) and certificate.mean_network is not None:
        lines += ["", certificate.mean_network.statement()]
    say(*lines, "", *closing_words(certificate))


class ProgressBar:
    """Progress on standard error: a bar on a terminal, and a line now and then in a log.

    It is a listener for `train`. `seconds` has the time spent in each phase.
    """

    def __init__(self) -> None:
        self._started = self._last_call = self._last_line = time.monotonic()
        self._bar: tqdm | None = None
        self.seconds: dict[str, float] = {}

    def __call__(self, progress: "Progress") -> None:
        now, phase = time.monotonic(), progress.activity.split()[0]
        self.seconds[phase] = self.seconds.get(phase, 0) + now - self._last_call
        self._last_call = now
        if self._bar is None or progress.done < self._bar.n:  # The next of several runs.
            self.__exit__()
            # The pace is taken from the first report on: before it lie loading and compiling.
            self._bar = tqdm(
                total=progress.total,
                initial=progress.done,
                file=sys.stderr if sys.stderr.isatty() else io.StringIO(),
                bar_format=_LINE + " |{bar}|" * sys.stderr.isatty(),
                smoothing=0,
                leave=False,
            )
        is_new = progress.activity != self._bar.desc
        self._bar.set_description_str(progress.activity, refresh=False)
        self._bar.n = min(progress.done, progress.total)
        if sys.stderr.isatty():
            self._bar.refresh()
        elif is_new or now - self._last_line > _SECONDS_BETWEEN_LOG_LINES:
            print(str(self._bar).removesuffix(", about ? left"), file=sys.stderr, flush=True)
            self._last_line = now

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def summary(self) -> str:
        """How long the run took, and its phases."""
        phases = (f"{phase} {tqdm.format_interval(spent)}" for phase, spent in self.seconds.items())
        return (
            f"Took {tqdm.format_interval(time.monotonic() - self._started)} ({', '.join(phases)})."
        )
