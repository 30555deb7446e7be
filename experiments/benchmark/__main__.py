"""Runs the benchmark, or parts of it, and replaces their stored results. Keep the machine idle."""

import torch
from absl import app, flags

from experiments import common
from experiments.benchmark import cost, speed

_ALL = ("dense", "convolutional", "inverses", "start_up", "growth", "whole_run", "fashion_memory")
_PARTS = flags.DEFINE_list("parts", list(_ALL), "The parts to run; whole_run needs dense's result.")


def paper_run(dataset: str, *more: str, **options: bool) -> dict:
    folder = common.DATA_DIRS[dataset].value
    where = () if folder is None else (f"--data_dir={folder}",)
    return cost.train(f"--dataset={dataset}", *cost.PAPER_FLAGS, *where, *more, **options)


def main(_: list[str]) -> None:
    if unknown := set(_PARTS.value) - set(_ALL):
        raise app.UsageError(f"There is no part {unknown.pop()}: choose from {', '.join(_ALL)}.")
    results = common.Results("benchmark")
    machine = common.machine() | {"torch": torch.__version__}
    for part in _PARTS.value:
        if part in speed.CASES:
            result = speed.compare(part) | {"matrix_gflops": speed.matrix_product_rate() / 1e9}
        elif part == "whole_run":
            result = paper_run("mnist", keep_certificate=True)
            others = speed.extrapolated_run(results.read()["dense"], result["certificate"])
            speedup = {name: spent / result["seconds"] for name, spent in others.items()}
            result = {"speedup": speedup, "extrapolated_seconds": others, **result}
        elif part == "fashion_memory":
            result = paper_run("fashion_mnist", "--epochs=2")
        else:
            result = {"inverses": speed.inverses, "start_up": cost.start_up, "growth": cost.growth}[
                part
            ]()
        results.write(part, result | {"machine": machine})


if __name__ == "__main__":
    app.run(main)
