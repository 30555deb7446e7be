"""Where the studies write their results and figures, and how the figures look."""

import json
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import flags
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_RESULTS = flags.DEFINE_string(
    "results_dir", str(_ROOT / "experiments/results/bound_studies"), "Folder for the JSON results."
)
_FIGURES = flags.DEFINE_string("figures_dir", str(_ROOT / "docs/figures"), "Folder for figures.")


def _round_for_json(value: Any) -> Any:
    """Returns a nested value with lists for its arrays, and six significant digits for floats."""
    if isinstance(value, dict):
        return {key: _round_for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_for_json(item) for item in value]
    if hasattr(value, "dtype"):
        return _round_for_json(np.asarray(value).tolist())
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return value


def _prepare_path(folder: str, name: str) -> pathlib.Path:
    """Returns the path of a file in a folder, which is made if it is missing."""
    pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
    return pathlib.Path(folder, name)


def save(name: str, results: dict[str, Any], figure: Figure | None = None) -> None:
    """Writes NAME.json, one top-level entry to a line, and bounds_NAME.png."""
    lines = []
    for key, value in results.items():
        entry = json.dumps(_round_for_json(value), allow_nan=False)
        lines.append(f" {json.dumps(key, ensure_ascii=False)}: {entry}")
    path = _prepare_path(_RESULTS.value, f"{name}.json")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(f"Wrote {path}")
    if figure is not None:
        figure.savefig(_prepare_path(_FIGURES.value, f"bounds_{name}.png"), dpi=110)


def make_panels(count: int) -> tuple[Figure, list[Axes]]:
    """Makes a figure with a row of `count` empty plots."""
    figure = Figure(figsize=(5.2 * count, 4.2), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def draw_curves(panel: Axes, x: ArrayLike, curves: Mapping[str, ArrayLike]) -> None:
    """Draws one line for each curve, told apart by dashes as well as by color."""
    styles = ["-", "--", "-.", ":"]
    for index, (label, y) in enumerate(curves.items()):
        panel.plot(x, y, styles[index % len(styles)], label=label, linewidth=1.8)
