"""Compiles the core and the presets' programs for H100s, and stores what each would cost."""

import functools
import pathlib

import jax
from absl import app, flags

from experiments import common
from experiments.gpu import core_programs, h100, preset_programs

_COMPILER = flags.DEFINE_string(
    "cuda_compiler", str(common.ROOT / "build/cuda"), "The folder that `make cuda-compiler` fills."
)
_DEVICES = flags.DEFINE_integer("gpus", 1, "How many H100s to compile for.", lower_bound=1)


def main(_: list[str]) -> None:
    """Compiles each preset's run and each of the core's programs, and stores their costs."""
    devices = _DEVICES.value
    h100.load_compiler(pathlib.Path(_COMPILER.value), devices)
    results = common.Results(f"gpu/h100_x{devices}")
    results.read_or_compute("versions", lambda: {"jax": jax.__version__})
    for preset, data in preset_programs.RUNS:
        compile_run = functools.partial(preset_programs.compile_run, preset, data)
        results.read_or_compute(f"{preset}, {data}", compile_run)
    programs = core_programs.PROGRAMS
    if devices == 1:
        results.read_or_compute("fast, table, 8 seeds side by side", preset_programs.compile_seeds)
        programs = programs | core_programs.PROGRAMS_UNDER_VMAP
    for name, (network, function) in programs.items():
        compile_program = functools.partial(
            core_programs.compile_program, network, function, devices
        )
        results.read_or_compute(name, compile_program)


if __name__ == "__main__":
    app.run(main)
