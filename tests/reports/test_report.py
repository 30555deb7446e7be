import html.parser
import typing

import numpy as np
import pytest

import rpb_jax
from rpb_jax.certificates.ledger import Claim
from rpb_jax.reports import captions, figures
from rpb_jax.reports.subject import parts_of_bounds
from tests.certificates.formulas import upper
from tests.helpers import QUICK, ROOT, blobs, edit_json, rpb


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_one_page_holds_everything_and_needs_no_other_file(run_copy):
    assert rpb("report", f"--workdir={run_copy}") == 0
    page, certificate = Page(run_copy / "report.html"), rpb_jax.verify(run_copy)
    for sentence in (certificate.statement(), *certificate.assumptions, "posterior_only"):
        assert sentence in page.text
    links = [
        value for _, attrs in page.tags for name, value in attrs.items() if name in ("src", "href")
    ]
    assert len(links) == 4 and all(link.startswith("data:image/png") for link in links)
    saved = {path.stem for path in (run_copy / "report_figures").glob("*.png")}
    assert saved == {"stages", "parts", "training", "data"}


def test_runs_and_streams_are_compared_and_names_stay_text(run_copy, tmp_path):
    named = run_copy.rename(tmp_path / "<script>$\\bad$")
    output = tmp_path / "both.html"
    assert (
        rpb("report", f"--workdir={named},{ROOT / 'tests/streams/format_1'}", f"--output={output}")
        == 0
    )
    page = Page(output)
    assert "script" not in [tag for tag, _ in page.tags]
    assert "<script>" in page.text and "after each batch" in page.text and "Comparison" in page.text


def test_a_certificate_that_does_not_check_out_gets_no_report(run_copy):
    edit_json(run_copy / "certificate.json", lambda c: c.update(tightest=0.001))
    assert rpb("report", f"--workdir={run_copy}") == 1
    assert not (run_copy / "report.html").exists()


def test_the_parts_add_up_to_the_bound(finished_run):
    certificate = rpb_jax.verify(finished_run)
    first = certificate.stages[0]
    error, sampled, confident, bound = parts_of_bounds(certificate)[1]["bound"]
    assert (error, bound) == (first.counts.posterior_error, first.bound)
    assert sampled == pytest.approx(upper(error, np.log(3 / 0.01) / 600), abs=1e-6)
    assert confident == pytest.approx(
        upper(sampled, np.log(2 * 600**0.5 * 3 / 0.025) / 600), abs=1e-6
    )


def test_every_claim_is_explained():
    assert tuple(captions.CLAIMS) == typing.get_args(Claim)


def test_a_stage_without_a_bound_does_not_flatten_the_figure():
    certificate = rpb_jax.train(blobs(), shares=(0, 0, 1), gamma=0.0, **QUICK).certificate
    assert [stage.bound for stage in certificate.stages[:2]] == [1, 1]
    [axes] = figures.by_stage(certificate).axes
    assert certificate.bound < axes.get_ylim()[1] < 0.5
