"""Picks the command, parses its flags, and turns a refusal into one line and an exit status."""

import gc
import importlib
import sys
import types
import warnings
from collections.abc import Sequence

from absl import flags

from rpb_jax.base.errors import AlarmError, DoubtsError, RpbError, make_printable
from rpb_jax.cli import compilation_cache, exit_status, help_text, process, terminal
from rpb_jax.cli.flag_files import expand_flag_files
from rpb_jax.cli.flags import define_flags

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
_HELP_FLAGS = {"-h", "--help", "-help"}
_FULL_HELP_FLAGS = {"--helpfull", "-helpfull"}


def run() -> None:
    """The entry point of `rpb`. It sets up the process, runs the command, and exits."""
    process.stop_at_once_on_ctrl_c()
    process.guard_standard_streams()
    compilation_cache.enable_compilation_cache()
    # Importing and tracing make millions of objects that last, so looking for garbage seldom pays.
    gc.set_threshold(100_000)
    status = main(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status. A refusal is printed, and not raised."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = _run_command(arguments)
        sys.stdout.flush()
    except AlarmError as error:
        return _print_error(str(error), exit_status.ALARM)
    except DoubtsError as error:
        print(f"rpb: error: {error}", file=sys.stderr)  # Its lines are printable already.
        return exit_status.REFUSED
    except process.OutputLostError as error:
        if isinstance(error.__cause__, BrokenPipeError):
            # A reader such as `head` has gone on purpose, and needs no message.
            return exit_status.REFUSED
        return _print_error(str(error), exit_status.REFUSED)
    except RpbError as error:
        return _print_error(str(error), exit_status.REFUSED)
    except MemoryError:
        message = "the memory ran out: use a part of the data, or a .npy file"
        return _print_error(message, exit_status.REFUSED)
    except KeyboardInterrupt:
        return _print_error(process.INTERRUPTED_MESSAGE, exit_status.INTERRUPTED)
    except SystemExit as stop:
        if stop.code != exit_status.TERMINATED:
            raise
        message = "terminated: the same command goes on from here"
        return _print_error(message, exit_status.TERMINATED)
    return status


def import_command(name: str) -> types.ModuleType:
    """The module of one of `COMMANDS`."""
    return importlib.import_module(f"rpb_jax.cli.{name}")


def _run_command(arguments: Sequence[str]) -> int:
    """Prints the help that was asked for, or parses the flags and calls the command's `run`."""
    if not arguments or arguments[0] in {"help", *_HELP_FLAGS, *_FULL_HELP_FLAGS}:
        print(help_text.format_overview({name: import_command(name) for name in COMMANDS}))
        return 0 if arguments else exit_status.MISUSED
    name, *flag_arguments = arguments
    if name not in COMMANDS:
        message = f"there is no command {name!r}: choose from {', '.join(COMMANDS)}"
        return _print_error(message, exit_status.MISUSED)
    if _FULL_HELP_FLAGS.intersection(flag_arguments):
        print(help_text.format_full_help(name, import_command(name)))
        return 0
    if _HELP_FLAGS.intersection(flag_arguments):
        print(help_text.format_help(name, import_command(name)))
        return 0
    try:
        given = _parse_flags(name, flag_arguments)
    except flags.Error as error:
        return _print_error(f"{error} (see `rpb {name} --helpfull`)", exit_status.MISUSED)
    if name != "train":  # That one may have to find its other processes before JAX starts.
        from rpb_jax.base.compiling import get_host_device

        get_host_device()
    with terminal.show_accounts_of_data():
        return import_command(name).run(**given)


def _parse_flags(name: str, arguments: Sequence[str]) -> dict[str, object]:
    """The command's flags that were given or have a default, with their values."""
    values = define_flags(import_command(name).FLAGS)
    _, *positional = values([name, *expand_flag_files(arguments)])
    if positional:
        raise flags.Error(f"unexpected argument {positional[0]!r}: flags look like --name=value")
    return {flag: value for flag, value in values.flag_values_dict().items() if value is not None}


def _print_error(message: str, status: int) -> int:
    """Prints the message as one line on standard error, and passes the status on."""
    print(f"rpb: error: {_as_one_line(message)}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Takes the place of `warnings.showwarning`: one line, without a place in the source."""
    compilation_cache.remove_damaged_program(str(message))
    print(f"rpb: warning: {_as_one_line(str(message))}", file=sys.stderr)


def _as_one_line(message: str) -> str:
    return make_printable(" ".join(message.split()))
