"""A certificate on the terminal: the table of stages, and what it means."""

from rpb_jax.certificates import Certificate, StreamCertificate, closing_words, stated
from rpb_jax.cli.terminal import say, say_json


def show(certificate: Certificate | StreamCertificate, *, as_json: bool = False) -> None:
    """Prints the table, any remark, and last the guarantee; or the certificate's JSON alone."""
    if as_json:
        say_json(certificate.to_json())
        return
    rows = stated.stage_table(certificate)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    lines += stated.units_note(certificate)
    if isinstance(certificate, Certificate) and certificate.mean_network is not None:
        lines += ["", certificate.mean_network.statement()]
    say(*lines, "", *closing_words(certificate))
