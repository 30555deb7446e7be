"""Picks the command, parses its flags, and turns a refusal into one line and an exit status."""

import contextlib
import gc
import glob
import importlib
import os
import pathlib
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from absl import flags

from rpb_jax.base.errors import AlarmError, DoubtsError, RpbError, printable
from rpb_jax.base.files import resolve_path
from rpb_jax.cli import terminal

# Each is a module of this package. It is imported only once Ctrl-C is handled.
COMMANDS = (
    "train",
    "sweep",
    "certify",
    "compare",
    "verify",
    "predict",
    "check",
    "export",
    "update",
    "report",
)
_HELP = {"-h", "--help", "-help", "help"}
_REFUSED, _MISUSED = 1, 2
_DAMAGED_PROGRAM = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


def run() -> None:
    """The entry point of `rpb`."""
    terminal.stop_at_once_on_ctrl_c()
    terminal.guard_streams()
    _cache_compilations()
    # Importing and tracing make millions of objects that last, so looking for garbage seldom pays.
    gc.set_threshold(100_000)
    status = main(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _run_command(arguments)
        sys.stdout.flush()
    except AlarmError as error:
        return _fail(str(error), terminal.ALARM)
    except DoubtsError as error:
        print(f"rpb: error: {error}", file=sys.stderr)  # Its lines are printable already.
        return _REFUSED
    except RpbError as error:
        # A reader such as `head` has gone on purpose, and needs no message.
        is_quiet = isinstance(error.__cause__, BrokenPipeError)
        return (
            _REFUSED
            if is_quiet and isinstance(error, terminal.OutputLostError)
            else _fail(str(error), _REFUSED)
        )
    except MemoryError:
        return _fail("the memory ran out: use a part of the data, or a .npy file", _REFUSED)
    except KeyboardInterrupt:
        return _fail(terminal.INTERRUPTED_MESSAGE, terminal.INTERRUPTED)
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise
        return _fail("terminated: the same command goes on from here", 128 + signal.SIGTERM)
    return status


def flags_of(name: str) -> flags.FlagValues:
    """A command's flags, not yet parsed."""
    from rpb_jax.cli.flags import defined

    return defined(_module(name).FLAGS)


def _run_command(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in _HELP:
        print(_overview())
        return 0 if arguments else _MISUSED
    name, *rest = arguments
    if name not in COMMANDS:
        return _fail(f"there is no command {name!r}: choose from {', '.join(COMMANDS)}", _MISUSED)
    values = flags_of(name)
    if _HELP.intersection(rest) - {"help"}:
        print(_help(name, values))
        return 0
    try:
        if extra := values([name, *_without_flag_files(rest)])[1:]:
            raise flags.Error(f"unexpected argument {extra[0]!r}: flags look like --name=value")
    except flags.Error as error:
        return _fail(f"{error} (see `rpb {name} --help`)", _MISUSED)
    if name != "train":  # That one may have to find its other processes before JAX starts.
        from rpb_jax.base.compiling import host_device

        host_device()
    with terminal.showing_what_is_read():
        given = {n: value for n, value in values.flag_values_dict().items() if value is not None}
        return _module(name).run(**given)


def _without_flag_files(arguments: Iterable[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    """The arguments with the lines of each --flagfile, which absl reads in one encoding only."""
    for argument in (arguments := iter(arguments)):
        flag, has_value, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        name = str(resolve_path(name if has_value else next(arguments, "")))
        if not os.path.isfile(name):  # A pipe can be read only once; absl names an absent file.
            yield f"--flagfile={name}"
        elif name not in above:
            yield from _without_flag_files(_flags_in(pathlib.Path(name)), (*above, name))


def _flags_in(path: pathlib.Path) -> list[str]:
    from rpb_jax.data import doubts, limits
    from rpb_jax.data.messages import Notes
    from rpb_jax.data.readers import files

    try:
        with open(path, "rb") as file:
            text = b"".join(files.text(file, path, None, notes := Notes(), limits.MAX_LINE_BYTES))
        doubts.refuse(notes.doubts, {})
    except (RpbError, OSError) as error:
        raise flags.Error(f"--flagfile={path} cannot be read: save it as UTF-8") from error
    lines = text.decode().split("\n")
    return [line.strip() for line in lines if line.strip() and not line.startswith(("#", "//"))]


def _module(command: str) -> Any:
    return importlib.import_module(f"rpb_jax.cli.{command}")


def _overview() -> str:
    lines = [f"  rpb {name:<8} {_module(name).__doc__}" for name in COMMANDS]
    head = "Train a classifier and certify its true error with Recursive PAC-Bayes."
    return "\n".join([head, "", *lines, "", "`rpb COMMAND --help` lists a command's flags."])


def _help(name: str, values: flags.FlagValues) -> str:
    lines = [f"rpb {name}: {_module(name).__doc__}", ""]
    for flag in (values[flag_name] for flag_name in values):
        default = "" if flag.default in (None, False) else f" Default: {flag.default}."
        text = flags.text_wrap(flag.help + default, 100, indent=" " * 6)
        lines += [f"  --{flag.name}", text]
    return "\n".join([*lines, "  --flagfile", "      A file of further flags, one on each line."])


def _fail(message: str, status: int) -> int:
    print(f"rpb: error: {printable(' '.join(message.split()))}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if damaged := _DAMAGED_PROGRAM.match(str(message)):  # JAX would never replace it.
        folder = pathlib.Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", os.devnull))
        for entry in folder.glob(f"{glob.escape(damaged[1])}-*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()
    print(f"rpb: warning: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def _cache_compilations() -> None:
    """Keeps compiled programs between commands, unless the user has configured JAX's cache."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
        cache = pathlib.Path(home, "rpb_jax", "compiled")
        cache.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(cache, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")
