"""What all figures share: their colours, their empty panels, and how they are saved."""

import contextlib
import io
import warnings
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rpb_jax.base.errors import make_printable
from rpb_jax.certificates.base_certificate import BaseCertificate
from rpb_jax.certificates.wording import get_terms

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
SKY = "#56B4E9"
GREY = "#BBBBBB"
LINE_COLOURS = (BLUE, ORANGE, GREEN, RED, SKY, "black")

# In every figure's metadata. By this mark, a later report knows that it may replace the file.
SOFTWARE = "rpb_jax report"
_WIDTH_IN_INCHES = 7.5


def use_default_style() -> contextlib.AbstractContextManager[None]:
    """A context with Matplotlib's default style, in which all figures are drawn and saved.

    The user's own settings might send the names in their data through TeX.
    """
    return matplotlib.style.context("default")


def make_panels(
    count: int, *, height: float = 3.2, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure of the page's width and this height in inches, with empty axes side by side."""
    figure = Figure(figsize=(_WIDTH_IN_INCHES, height), layout="constrained")
    panels = list(figure.subplots(1, count, sharey=sharey, squeeze=False)[0])
    for axes in panels:
        axes.set_axisbelow(True)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def name_loss_axis(certificate: BaseCertificate) -> str:
    """The label of an axis from 0 to 1 for a certificate's bounds, such as "expected loss / 20"."""
    terms = get_terms(certificate)
    return terms.noun if terms.scale == 1 else f"{terms.noun} / {terms.scale:g}"


def escape_mathtext(text: str) -> str:
    """Keeps Matplotlib from reading a user's text as mathematics."""
    return make_printable(text).replace("$", r"\$")


def as_png(figure: Figure) -> bytes:
    """The figure as an image that is marked as a report's."""
    return _render_figure(figure, format="png", dpi=150, metadata={"Software": SOFTWARE})


def as_pdf(figure: Figure) -> bytes:
    """The figure for a paper, marked like `as_png`. It has no date, so it is the same each time."""
    metadata = {"Creator": SOFTWARE, "CreationDate": None}
    # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        return _render_figure(figure, format="pdf", metadata=metadata)


def _render_figure(figure: Figure, **savefig_options: Any) -> bytes:
    """Returns the bytes that `savefig` writes with these options."""
    content = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is still legible in the page's own text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(content, **savefig_options)
    return content.getvalue()
