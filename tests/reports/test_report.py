import base64
import html.parser
import json
import math
import re
import shutil
import typing

import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import rpb_jax
from rpb_jax import RpbError, RpbWarning, certificates
from tests.certificates.formulas import upper
from tests.helpers import QUICK, ROOT, blobs, contents, edit_json, rpb, save_npz

HOSTILE = "<script>$\\bad$ 猫"
PAC_BAYES_WORDS = ("γ", "KL", "prior", "posterior", "δ′", "tage", "edger")
ONE_STAGE = {name: value for name, value in QUICK.items() if name != "stages"}


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())
        self.first_screen = self.text.partition("For specialists")[0]
        self.figures = {p.stem for p in path.with_name(f"{path.stem}_figures").glob("*")}
        self.alarms = sum(attrs.get("role") == "alert" for _, attrs in self.tags)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += f" {data}"


def page_of(*workdirs, output=None):
    return Page(rpb_jax.report(workdirs, output))


@pytest.fixture
def drawn(monkeypatch):
    """`drawn(workdir, name)` is the Matplotlib figure behind that image of the report, if any."""
    by_image = {}
    savefig = Figure.savefig

    def remember(figure, file, **options):
        savefig(figure, file, **options)
        by_image[file.getvalue()] = figure

    def find(workdir, name):
        path = workdir / f"report_figures/{name}.png"
        return by_image[path.read_bytes()] if path.exists() else None

    monkeypatch.setattr(Figure, "savefig", remember)
    return find


@pytest.fixture
def predictions(tmp_path):
    """A model that hardly ever finds the rare class."""
    y = np.array([HOSTILE] * 20 + ["good"] * 180)
    answers = np.where(np.arange(200) < 2, HOSTILE, "good")
    rpb_jax.certify_predictions(
        y,
        answers,
        workdir=tmp_path / "predictions",
        metrics=[f"recall:{HOSTILE}"],
        subgroups={"<b>": np.tile(["<i>", "</table>"], 100)},
    )
    return tmp_path / "predictions"


def test_one_page_holds_everything_and_needs_no_other_file(run_copy):
    assert rpb("report", f"--workdir={run_copy}") == 0
    page = Page(run_copy / "report.html")
    certificate = rpb_jax.verify(run_copy)
    for text in (
        'predicts "0", "1" or "2"',
        f"Wrong on at most {math.ceil(certificate.tightest * 1e4) / 1e4:.2%}",
        f"is wrong on {certificate.baseline.error:.2%}",
        certificate.statement(),
        *certificate.assumptions,
    ):
        assert text in page.first_screen
    assert not any(word in page.first_screen for word in ("γ", "KL", "δ", "no better"))
    assert "posterior_only" in page.text and "γ" in page.text and not page.alarms
    links = [attrs[name] for _, attrs in page.tags for name in attrs.keys() & {"src", "href"}]
    assert len(links) == 4 and all(link.startswith("data:image/png") for link in links)
    assert page.figures == {"stages", "parts", "training", "data"}


def test_stored_predictions_show_their_claims_and_names_stay_text(predictions):
    page = page_of(predictions)
    certificate = rpb_jax.verify(predictions)
    recall = certificate.claims[1]
    lower = math.floor(recall.lower * 1e4) / 1e4
    assert f'"{HOSTILE}" that it finds (recall) at least {lower:.2%}' in page.text
    assert f"truly {HOSTILE} good {HOSTILE} 2 18 good 0 180" in page.text
    assert 'no better than always answering the most frequent class, "good"' in page.first_screen
    assert "<b> = </table>:" in page.text and not {"script", "i"} & {tag for tag, _ in page.tags}
    assert not any(word in page.text for word in PAC_BAYES_WORDS) and not page.figures
    ranges = [attrs for _, attrs in page.tags if attrs.get("class") == "range"]
    assert len(ranges) == len(certificate.claims) + 1  # And the baseline.
    assert ranges[2]["width"] == f"{recall.lower:.2%}"


def test_many_classes_and_claims_of_two_models_are_folded_away(tmp_path):
    y = np.arange(600) % 30
    answers = {"new": np.where(y == 7, 8, y), "old": np.where(y > 20, 0, y)}
    rpb_jax.certify_predictions(y, answers, metrics="recall", workdir=tmp_path)
    page = page_of(tmp_path)
    for text in ("one of 30 classes", '"new" has a lower error than "old"', "examples 7 8 20 "):
        assert text in page.first_screen
    assert [attrs for tag, attrs in page.tags if tag == "details"] == [{}]
    assert page.text.count("that it finds") == 30 and "a further claim 64 " in page.text
    assert [attrs for tag, attrs in page.tags if tag == "table"][:2] == [{"class": "mistakes"}] * 2


def test_a_holdout_shows_nothing_of_stages_or_divergences(tmp_path):
    rpb_jax.train(blobs(), method="holdout", workdir=tmp_path, **ONE_STAGE)
    page = page_of(tmp_path)
    assert page.figures == {"training"} and "tested on 180 others" in page.text
    assert not any(word in page.text for word in PAC_BAYES_WORDS)


def test_one_bet_on_a_single_network_shows_neither_recursion_nor_sampling(tmp_path, drawn):
    settings = {"inequality": "betting", "classifier": "single", "shares": (0, 0, 1), "gamma": 0}
    certificate = rpb_jax.train(blobs(), workdir=tmp_path, **settings, **QUICK).certificate
    page = page_of(tmp_path)
    assert page.figures == {"parts", "training", "data"} and "log-ratio" in page.text
    assert not any(word in page.text for word in ("γ", "B_t", "δ′"))
    figure = drawn(tmp_path, "parts")
    [axes] = figure.axes
    assert {text.get_text() for text in figure.legends[0].texts} <= {
        "error",
        "confidence",
        "log-ratio",
    }
    assert sum(bar.get_width() for bar in axes.patches) == pytest.approx(certificate.tightest)


def test_a_trivial_bound_does_not_flatten_the_others(tmp_path, drawn):
    settings = {"inequality": "betting", "classifier": "single", "shares": (0, 1, 1), "gamma": 0}
    first, *others = rpb_jax.train(
        blobs(), workdir=tmp_path, **settings, **QUICK
    ).certificate.stages
    rpb_jax.report(tmp_path)
    [axes] = drawn(tmp_path, "stages").axes
    assert first.bound == 1 and max(stage.bound for stage in others) < axes.get_ylim()[1] < 0.5


@pytest.mark.slow
def test_a_regression_has_no_percentages_of_errors_and_no_classes(tmp_path):
    x, _ = blobs()
    loss = rpb_jax.Loss("gap", lambda out, y: jnp.minimum(jnp.abs(out[0] - y), 1), regression=True)
    rpb_jax.train((x, x[:, 0] / 4), loss=loss, workdir=tmp_path, **QUICK)
    text = page_of(tmp_path).first_screen
    assert "predicts a number" in text and "Expected loss at most 0." in text
    assert re.search(r"Always answering -?[\d.]+ loses", text)
    assert not any(word in text for word in ("Wrong", "wrong on", "truly"))


@pytest.mark.slow
def test_an_alarm_stands_out_alone_and_in_a_comparison(run_copy, tmp_path):
    x, y = blobs(300, seed=1)
    data = save_npz(tmp_path / "shifted.npz", *blobs(), x, (y + 1) % 3)
    certificate = rpb_jax.train(data, workdir=tmp_path / HOSTILE, **QUICK).certificate
    with matplotlib.rc_context({"text.usetex": True}):
        page = page_of(run_copy, tmp_path / HOSTILE, output=tmp_path / "both.html")
    alarm = certificate.alarms[0].statement()
    assert page.alarms == 2 and page.text.index(alarm) < page.text.index("Comparison")
    assert page.text.count("What is guaranteed") == page.text.count("What was claimed") == 1
    assert HOSTILE in page.text and "script" not in [tag for tag, _ in page.tags]


@pytest.mark.slow
def test_a_streams_drift_stays_in_its_report(tmp_path):
    settings = ONE_STAGE | {"horizon": 3}
    rpb_jax.streams.update_stored(tmp_path, blobs(200), **settings)
    assert page_of(tmp_path).figures == set()
    x, y = blobs(200, seed=1)
    with pytest.warns(RpbWarning, match="drifted"):
        rpb_jax.streams.update_stored(tmp_path, (x, (y + 1) % 3))
    page = page_of(tmp_path)
    assert page.alarms == 1 and "drifted" in page.first_screen and "deploy" not in page.text
    assert "history" in page.figures


@pytest.mark.slow
def test_directories_of_format_1_are_compared(tmp_path):
    run, stream = (ROOT / f"tests/{kind}/format_1" for kind in ("runs", "streams"))
    assert rpb("report", f"--workdir={run},{stream}", f"--output={tmp_path}/both.html") == 0
    page = Page(tmp_path / "both.html")
    assert page.text.count("shuffled by the seed alone") == 2
    assert page.figures >= {"comparison", "1_parts", "2_history"}


def test_a_certificate_that_does_not_check_out_gets_no_report(run_copy):
    edit_json(run_copy / "certificate.json", lambda c: c.update(tightest=0.001))
    assert rpb("report", f"--workdir={run_copy}") == 1
    assert not (run_copy / "report.html").exists()


@pytest.mark.parametrize("name", ["report.html", "report_figures", "report_figures/parts.png"])
def test_a_file_that_is_no_report_is_never_replaced(run_copy, name):
    (run_copy / name).parent.mkdir(exist_ok=True)
    (run_copy / name).write_text("<!doctype html><title>Certificate report</title>")
    before = contents(run_copy)
    with pytest.raises(RpbError, match=f"{name} (exists and is not|is no folder)"):
        rpb_jax.report(run_copy)
    assert contents(run_copy) == before


def test_a_released_report_is_replaced_and_only_its_own_figures_go(predictions):
    folder = predictions / "report_figures"
    figure = b"\x89PNG as the release drew it"
    folder.mkdir()
    for name, image in (("stages", figure), ("my_copy", figure), ("data", b"mine")):
        (folder / f"{name}.png").write_bytes(image)
    (predictions / "report.html").write_text(
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
        'content="width=device-width, initial-scale=1"><title>Certificate report</title>'
        f'<img src="data:image/png;base64,{base64.b64encode(figure).decode()}">'
    )
    for _ in range(2):
        page = page_of(predictions)
        assert page.figures == {"my_copy", "data"} and "What is guaranteed" in page.text


@pytest.mark.slow
def test_figures_are_replaced_after_their_page_was_deleted(tmp_path):
    workdir = shutil.copytree(ROOT / "tests/data/format_1/run", tmp_path / "run")
    rpb_jax.report(workdir).unlink()
    assert "parts" in page_of(workdir).figures


def test_any_learners_metrics_are_drawn_or_left_out(run_copy, drawn):
    def figure_of(points):
        lines = (json.dumps({"name": "_stage $1", **point}) + "\n" for point in points)
        (run_copy / "metrics.jsonl").write_text("".join(lines))
        rpb_jax.report(run_copy)
        return drawn(run_copy, "training")

    assert figure_of([]) is None and figure_of([{}, {}]) is None
    own = figure_of({"$\\bad$": x, "flat": 1, "note": "text"} for x in (3, float("nan"), 1))
    [axes] = own.axes
    assert np.array_equal(axes.lines[0].get_xydata(), [[1, 3], [2, np.nan], [3, 1]], True)
    (run_copy / "metrics.jsonl").write_text("{broken")
    with pytest.warns(RpbWarning, match="no training curves"):
        assert "training" not in page_of(run_copy).figures


def test_the_parts_are_those_of_the_bound(run_copy, drawn):
    rpb_jax.report(run_copy)
    first = rpb_jax.verify(run_copy).stages[0]
    bars = drawn(run_copy, "parts").axes[0].containers
    error, sampled, confident, bound = np.cumsum([part[0].get_width() for part in bars])
    assert (error, bound) == pytest.approx((first.counts.posterior_error, first.bound))
    assert sampled == pytest.approx(upper(error, np.log(3 / 0.01) / 600), abs=1e-6)
    assert confident == pytest.approx(
        upper(sampled, np.log(2 * 600**0.5 * 3 / 0.025) / 600), abs=1e-6
    )


@pytest.mark.slow
def test_every_inequality_is_explained(tmp_path):
    text = ""
    for name, settings in {
        "split_kl": {"stages": 2},
        "bernstein": {"stages": 2, "inequality": "bernstein", "reference_share": 0.2},
        "betting": {"stages": 2, "inequality": "betting"},
        "claims": {"stages": 2, "metrics": "recall"},
    }.items():
        rpb_jax.train(blobs(), workdir=tmp_path / name, **ONE_STAGE, **settings)
        text += page_of(tmp_path / name).text
    uses = typing.get_args(typing.get_type_hints(certificates.Share)["claim"])
    # A hold-out's report has no ledger.
    assert [use for use in uses if f" {use} bounds " not in text] == ["holdout"]


@pytest.mark.parametrize("arguments", [(None,), ([],), ([3],), ("a", 3), ("a", "a.pdf")])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(RpbError):
        rpb_jax.report(*arguments)
