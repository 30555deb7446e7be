"""Time and peak memory of each command of `rpb`, on a small table and on a large one."""

import tempfile
from typing import Any

import numpy as np

from experiments.benchmark import cost
from experiments.command_cost import measure_command

_LARGE_ROWS = 10**6
_SHOPS = 50_000


def measure_on_customers() -> dict[str, Any]:
    """Each command on the table of 7,043 customers."""
    with cost.write_customers() as table:
        return _measure_verbs(table)


def measure_on_orders() -> dict[str, Any]:
    """Each command on a million made-up orders, in which one column differs in every row."""
    import pandas as pd

    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(6, _LARGE_ROWS)).round(3)
    shop = rng.integers(_SHOPS, size=_LARGE_ROWS)
    risk_of_shop = rng.normal(size=_SHOPS)
    risk = numbers[0] * numbers[1] + risk_of_shop[shop] + rng.logistic(size=_LARGE_ROWS)
    columns = {f"number {i}": column for i, column in enumerate(numbers)}
    columns["order"] = [f"o{i}" for i in rng.permutation(_LARGE_ROWS)]
    columns["shop"] = [f"s{i}" for i in shop]
    columns["region"] = rng.choice(list("ABCDEFGH"), _LARGE_ROWS)
    columns["label"] = risk > 0
    with tempfile.TemporaryDirectory() as folder:
        table = cost.TableFile(f"{folder}/orders.csv", "label")
        pd.DataFrame(columns).to_csv(table.path, index=False)
        return _measure_verbs(table)


def _measure_verbs(table: cost.TableFile) -> dict[str, Any]:
    """Trains on the table with five claims, uses the run in every way, and feeds a stream."""
    import pandas as pd

    rows = pd.read_csv(table.path)
    half = len(rows) // 2
    costs = {}
    with tempfile.TemporaryDirectory() as folder:

        def measure(title: str, workdir: str, *flags: str) -> None:
            verb = title.split()[0]
            arguments = [verb, f"--workdir={folder}/{workdir}", *flags]
            costs[title] = measure_command(arguments).to_json()

        dataset = f"--dataset={table.path}"
        measure("train", "run", *table.flags, "--metrics=recall,precision")
        measure("predict", "run", dataset, f"--output={folder}/predictions.csv")
        # The model did see these rows, here and for `certify`: fit to time, not to certify.
        measure("check", "run", dataset, "--assume=new_rows")
        measure("verify", "run")
        measure("verify --dataset", "run", dataset)
        measure("report", "run")
        measure("export", "run", f"--output={folder}/model.onnx")

        predictions = pd.read_csv(f"{folder}/predictions.csv")["prediction"]
        answers = cost.TableFile(f"{folder}/answers.csv", table.label)
        rows.assign(prediction=predictions).to_csv(answers.path, index=False)
        stored = ("--prediction_columns=prediction", "--never_saw_data")
        measure("certify", "answers", *answers.flags, *stored)

        batch = cost.TableFile(f"{folder}/batch.csv", table.label)
        rows[:half].to_csv(batch.path, index=False)
        measure("update with the first half", "stream", *batch.flags)
        rows[half:].to_csv(batch.path, index=False)
        measure("update with the second half", "stream", *batch.flags)
    return costs
