"""The table of what the package's programs would cost on H100s."""

from collections.abc import Sequence

from experiments.doc_tables.stored import Rows, read_results
from experiments.gpu.costs import Cost, count_waits, find_step

_TRAINING = ("run_steps", "_vmapped")


def tabulate_programs() -> Rows:
    """The programs of all whole runs together, on one GPU and on eight."""
    titles = ("kernels in a step of training", "most memory on a GPU", "waits for the host")
    yield "GPUs", "runs", "programs compiled", *titles
    for devices in (1, 8):
        entries = read_results(f"gpu/h100_x{devices}").values()
        runs = [entry["programs"] for entry in entries if "programs" in entry]
        programs = [program for run in runs for program in run]
        kernels = [_count_kernels_of_step(run) for run in runs]
        peak_bytes = max(_count_bytes(program) for program in programs)
        yield (
            devices,
            len(runs),
            len(programs),
            f"{min(kernels)} to {max(kernels)}",
            f"{peak_bytes / 1e6:,.0f} MB",
            sum(count_waits(program) for program in programs),
        )


def _count_kernels_of_step(programs: Sequence[Cost]) -> int:
    training = [program for program in programs if program["name"] in _TRAINING]
    return find_step(training)["kernels"]


def _count_bytes(program: Cost) -> int:
    return program["argument_bytes"] + program["result_bytes"] + program["temporary_bytes"]
