"""The README's headline figures, each of which the page of results has with its method."""

import statistics

from experiments.doc_tables import bounds
from experiments.doc_tables.stored import Rows, read_results
from experiments.paper import published
from experiments.tables import summary

_COMPARISON = "flights: CatBoost on 50,000 rows, then 100,000"


def tabulate_headlines() -> Rows:
    """One figure from each of the main studies, beside what it is to be compared with."""
    yield "", "rpb_jax", "compared with"

    reproduced = statistics.mean(run["bound"] for run in bounds.read_paper_runs("mnist", "T6"))
    in_paper = published.OVERALL["mnist"]["T6"][-1]
    title = "bound on MNIST, with the paper's network and recipe for T = 6"
    yield title, f"{reproduced:.3f}", f"{in_paper:.3f} in the paper"

    tuned = statistics.mean(run["holdout"] for run in bounds.read_preset_runs("tight", "mnist"))
    yield "bound on MNIST, with a hold-out and a network that was tuned on MNIST", tuned, None

    _, over_catboost, *_ = summary.tabulate_ratios()
    title = "bound on 24 public tables, as a ratio"
    yield title, over_catboost[-1], "1 for CatBoost with a hold-out"

    comparison = read_results("replacement/real_data")[_COMPARISON]
    title = "labels to show that a retrained model of flight delays is no worse"
    yield title, comparison["labels"][0], f"{comparison['random_rows'][0]:,} random rows"

    benchmark = read_results("benchmark")
    networks = (benchmark["dense"], benchmark["convolutional"])
    for part, work in (("training_step", "training"), ("measuring_draw", "measuring")):
        speedups = [f"{network[part]['speedup']['pytorch']:.3g}×" for network in networks]
        title = f"speed of {work} the paper's dense and convolutional networks"
        yield title, " and ".join(speedups), "plain PyTorch"
