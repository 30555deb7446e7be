"""Rewrites the tables of measured figures in the README and the manual from the stored results."""

from absl import app

from experiments import common
from experiments.doc_tables import fill_tables


def main(_: list[str]) -> None:
    pages = [common.ROOT / "README.md", *(common.ROOT / "docs").rglob("*.md")]
    for page in pages:
        text = page.read_text(encoding="utf-8")
        page.write_text(fill_tables(text), encoding="utf-8")


if __name__ == "__main__":
    app.run(main)
