"""The HTML of a report. Every piece of text is escaped where it enters."""

import base64
import html
import io
import os
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from rpb_jax import files
from rpb_jax.certificates import tables
from rpb_jax.certificates.certificate import Certificate, rounded_up
from rpb_jax.errors import RpbError
from rpb_jax.reports import captions, figures
from rpb_jax.reports.subject import Subject, read_subject

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 58rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
.guarantee { font-size: 1.15rem; background: #f0f7fb; border-left: 4px solid #0072B2;
             padding: 1rem }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e5e5e5 }
th:first-child, td:first-child { text-align: left }
.caption { font-size: .9rem; color: #555 }
img { max-width: 100%; height: auto }
"""

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def report(workdirs: Paths, output: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Checks runs or streams, and writes a page about them with its figures in a folder beside it.

    Args:
      workdirs: One directory, or several to compare.
      output: The HTML file; by default `report.html` in the directory, or `comparison.html` in
        the first of several.
    """
    paths = [
        pathlib.Path(p)
        for p in ([workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs)
    ]
    if not paths:
        raise RpbError("a report needs at least one directory")
    target = pathlib.Path(output or paths[0] / ("comparison.html" if paths[1:] else "report.html"))
    if target.suffix.lower() not in (".html", ".htm"):
        raise RpbError(f"the report is a web page, so {target} must end in .html")
    subjects = [read_subject(path) for path in paths]
    page = _Page(target.with_name(f"{target.stem}_figures"))
    body = list(page.comparison(subjects)) if paths[1:] else []
    for number, subject in enumerate(subjects, 1):
        body += page.section(subject, prefix=f"{number}_" if paths[1:] else "")
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Certificate report</title><style>{_STYLE}</style><h1>Certificate report</h1>"
    )
    files.write_text(target, "\n".join([head, *body, "</html>\n"]))
    return target


class _Page:
    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder

    def comparison(self, subjects: Sequence[Subject]) -> Iterator[str]:
        yield _tag("h2", "Comparison")
        rows = [("run", "method", "stages", "confidence", "bound", "tightest", "test")]
        for subject in subjects:
            c = subject.certificate
            bounds = (rounded_up(c.bound), rounded_up(c.tightest), tables.number(c.test_error))
            rows.append((subject.name, c.method, str(len(c.stages)), str(c.confidence), *bounds))
        yield _table(rows)
        yield self._image("comparison", figures.comparison(subjects), "Bounds and test errors")
        yield _tag(
            "p",
            "Each certificate holds on its own. To pick the best of r runs on the same data, each "
            "needs δ/r and δ′/r, and all must be fixed before any is evaluated.",
        )

    def section(self, subject: Subject, prefix: str) -> Iterator[str]:
        certificate = subject.certificate

        def image(name: str, figure: Figure, description: str) -> str:
            return self._image(prefix + name, figure, description)

        yield _tag("h2", subject.name)
        yield f'<p class="guarantee">{html.escape(certificate.statement())}</p>'
        if isinstance(certificate, Certificate) and certificate.mean_network is not None:
            yield _tag("p", certificate.mean_network.statement())
        yield _tag("h3", "Bounds by stage")
        yield image("stages", figures.by_stage(certificate), "Bounds and test error by stage")
        yield _table(tables.stage_rows(certificate))
        if isinstance(certificate, Certificate):
            yield _caption(captions.RUN_STAGES)
            yield _tag("h3", "What the bounds are made of")
            yield image("parts", figures.parts(certificate), "The parts of each stage's bounds")
            yield _caption(captions.PARTS)
        else:
            yield _caption(captions.STREAM_STAGES)
            yield _tag("h3", "The certificate after each batch")
            yield image("history", figures.history(certificate), "The best bound by examples seen")
        if subject.curves:
            yield _tag("h3", "Training")
            yield image("training", figures.training_curves(subject), "Training curves")
            yield _caption(captions.TRAINING)
        yield _tag("h3", "Which data trained and which evaluated each stage")
        use = figures.data_use(certificate, revisits=bool(subject.settings.get("revisit")))
        yield image("data", use, "Training and evaluation examples by stage")
        yield _caption(captions.DATA_USE)
        yield _tag("h3", "Ledger")
        yield _tag("p", captions.ledger(certificate.delta, certificate.delta_mc))
        yield _table(tables.ledger_rows(certificate))
        if isinstance(certificate, Certificate):
            claims = dict.fromkeys(share.claim for share in certificate.ledger)
            yield _caption(" ".join(f"{name} bounds {captions.CLAIMS[name]}." for name in claims))
        yield _tag("h3", "Assumptions")
        yield f"<ul>{''.join(_tag('li', sentence) for sentence in certificate.assumptions)}</ul>"
        yield _tag("h3", "Settings")
        settings = {**subject.settings, **certificate.versions}
        yield _tag("p", ", ".join(f"{name} = {value}" for name, value in settings.items()))

    def _image(self, name: str, figure: Figure, description: str) -> str:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=130)
        with files.replacing(self._folder / f"{name}.png") as file:
            file.write(png.getvalue())
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return f'<p><img alt="{html.escape(description)}" src="{source}"></p>'


def _tag(name: str, text: Any) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _caption(text: str) -> str:
    return f'<p class="caption">{html.escape(text)}</p>'


def _table(rows: Iterable[Sequence[str]]) -> str:
    lines = [
        f"<tr>{''.join(_tag('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(rows)
    ]
    return f'<div class="table"><table>{"".join(lines)}</table></div>'
