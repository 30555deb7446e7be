"""A certificate on the terminal: the table of stages, and what it means."""

from rpb_jax.certificates import Certificate, StreamCertificate, tables


def describe(certificate: Certificate | StreamCertificate) -> str:
    """The table, then any remark, and last the guarantee."""
    rows = tables.stage_rows(certificate)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    if isinstance(certificate, StreamCertificate):
        batches, n = len(certificate.history), certificate.history[-1].n_seen
        lines += [
            "",
            f"After batch {batches} and {n} examples, deploy stage {certificate.best_stage}.",
        ]
    elif certificate.mean_network is not None:
        lines += ["", certificate.mean_network.statement()]
    return "\n".join([*lines, "", certificate.statement()])
