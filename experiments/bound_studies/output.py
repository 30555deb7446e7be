"""Where the studies write their results and figures, and how the figures look."""

import json
import pathlib
from typing import Any

import numpy as np
from absl import flags
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_RESULTS = flags.DEFINE_string(
    "results_dir", str(_ROOT / "experiments/results/bound_studies"), "Folder for the JSON results."
)
_FIGURES = flags.DEFINE_string("figures_dir", str(_ROOT / "docs/figures"), "Folder for figures.")


def _plain(value: Any) -> Any:
    """Lists for arrays, and six significant digits for floats."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "dtype"):
        return _plain(np.asarray(value).tolist())
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _path(folder: str, name: str) -> pathlib.Path:
    pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
    return pathlib.Path(folder, name)


def save(name: str, results: dict[str, Any], figure: Figure | None = None) -> None:
    """Writes NAME.json, one top-level entry to a line, and bounds_NAME.png."""
    lines = [
        f" {json.dumps(key, ensure_ascii=False)}: {json.dumps(_plain(value), allow_nan=False)}"
        for key, value in results.items()
    ]
    path = _path(_RESULTS.value, f"{name}.json")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    print(f"Wrote {path}")
    if figure is not None:
        figure.savefig(_path(_FIGURES.value, f"bounds_{name}.png"), dpi=110)


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """A row of plots."""
    figure = Figure(figsize=(5.2 * count, 4.2), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def draw_curves(panel: Axes, x: Any, curves: dict[str, Any]) -> None:
    """One line for each curve, told apart by dashes as well as by color."""
    styles = ["-", "--", "-.", ":"]
    for index, (label, y) in enumerate(curves.items()):
        panel.plot(x, y, styles[index % len(styles)], label=label, linewidth=1.8)
