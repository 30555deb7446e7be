"""Picks the command, parses its flags, and turns a refusal into one line and an exit status."""

import os
import pathlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from absl import flags

from rpb_jax.cli import predict, report, train, update, verify
from rpb_jax.errors import RpbError

COMMANDS: dict[str, Any] = {
    "train": train,
    "verify": verify,
    "predict": predict,
    "update": update,
    "report": report,
}
_HELP = {"-h", "--help", "-help", "help"}
_REFUSED, _MISUSED, _INTERRUPTED = 1, 2, 130


def run() -> None:
    """The entry point of `rpb`."""
    _cache_compilations()
    for stream in (sys.stdout, sys.stderr):
        # A user's label or a Greek letter must not end a run on a terminal that lacks it.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(main(sys.argv[1:]))
    except BrokenPipeError:
        # The reader, such as `head`, has gone; the flush at exit would fail once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_REFUSED)


def main(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    if not arguments or arguments[0] in _HELP:
        print(_overview())
        return 0 if arguments else _MISUSED
    name, *rest = arguments
    if name not in COMMANDS:
        return _fail(f"there is no command {name!r}: choose from {', '.join(COMMANDS)}", _MISUSED)
    command, values = COMMANDS[name], flags.FlagValues()
    command.define_flags(values)
    if _HELP.intersection(rest) - {"help"}:
        print(_help(name, values))
        return 0
    try:
        if extra := values([name, *rest])[1:]:
            raise flags.Error(f"unexpected argument {extra[0]!r}: flags look like --name=value")
    except flags.Error as error:
        return _fail(f"{error} (see `rpb {name} --help`)", _MISUSED)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command.run(values)
    except RpbError as error:
        return _fail(str(error), _REFUSED)
    except KeyboardInterrupt:
        return _fail("interrupted: the same command goes on from here", _INTERRUPTED)
    return 0


def _summary(command: Any) -> str:
    return command.__doc__.splitlines()[0]


def _overview() -> str:
    lines = [f"  rpb {name:<8} {_summary(command)}" for name, command in COMMANDS.items()]
    head = "Train a classifier and certify its true error with Recursive PAC-Bayes."
    return "\n".join([head, "", *lines, "", "`rpb COMMAND --help` lists a command's flags."])


def _help(name: str, values: flags.FlagValues) -> str:
    lines = [f"rpb {name}: {_summary(COMMANDS[name])}", ""]
    for flag in (values[flag_name] for flag_name in values):
        default = "" if flag.default in (None, False) else f" Default: {flag.default}."
        text = flags.text_wrap(flag.help + default, 100, indent=" " * 6)
        lines += [f"  --{flag.name}", text]
    return "\n".join(lines)


def _fail(message: str, status: int) -> int:
    print(f"rpb: error: {' '.join(message.split())}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"rpb: warning: {message}", file=sys.stderr)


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
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
