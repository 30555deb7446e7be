"""The last words of every command, and a certificate in a notebook."""

import html

from rpb_jax.certificates import tables
from rpb_jax.certificates.certificate import Certificate, terms_of
from rpb_jax.certificates.stream_records import StreamCertificate
from rpb_jax.certificates.wording import quoted
from rpb_jax.errors import printable

_CLAIMS_SHOWN = 40


def closing_words(certificate: Certificate | StreamCertificate) -> list[str]:
    """What a reader must know, as lines: alarms, remarks, claims, and last the one guarantee.

    Args:
      certificate: Of a run, a stream or stored predictions.
    """
    others = certificate.claims[1:]
    several = len({claim.classifier for claim in others}) > 1
    claims = [
        f"  {printable(claim.classifier)}: {claim}"
        if several and not claim.versus
        else f"  {claim}"
        # A comparison is what two columns were given for, so it is never cut off.
        for index, claim in enumerate(others)
        if index < _CLAIMS_SHOWN or claim.versus
    ]
    if hidden := len(others) - len(claims):
        claims.append(f"  … and {hidden} more, in the certificate's claims and its report.")
    if claims:
        claims.insert(0, "These claims hold together with the guarantee below:")
    return [*map(str, certificate.alarms), *remarks(certificate), *claims, certificate.guarantee()]


def remarks(certificate: Certificate | StreamCertificate) -> list[str]:
    """Whether the bound is no better than the baseline, and which run and stage may be used."""
    lines, baseline, t = [], certificate.baseline, certificate.best_stage
    terms = terms_of(certificate)
    if baseline and terms.loss is None and certificate.tightest >= baseline.error:
        lines.append(
            "The certified error is no better than always answering the most frequent class, "
            f"{quoted(baseline.label)}, which errs on {baseline.error:.2%} of these {terms.units}."
        )
    if isinstance(certificate, Certificate) and certificate.best_of > 1:
        lines.append(
            f"This is one of {certificate.best_of} runs of which the best may be used. The stated "
            "confidence is that with which all of them hold."
        )
    if certificate.alarms or not t:
        return lines
    if isinstance(certificate, StreamCertificate):
        batches, n = len(certificate.history), certificate.history[-1].n_seen
        lines.append(f"After batch {batches} and {n} examples, deploy stage {t}.")
    elif t < len(certificate.stages):
        line = f"Stage {t} has a lower bound, {terms.at_most(certificate.stages[t - 1].tightest)}, "
        line += f"and may be used in place of the last (--stage={t})."
        lines.append(line + " The other claims are not about it." * (len(certificate.claims) > 1))
    return lines


def as_html(certificate: Certificate | StreamCertificate) -> str:
    """The closing words and the table of stages, with all text escaped."""

    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(text)}</{tag}>"

    *lines, guarantee = closing_words(certificate)
    parts = [*(tagged("p", line) for line in lines), f"<p>{tagged('strong', guarantee)}</p>"]
    if certificate.stages:
        rows = [
            "".join(tagged("td" if index else "th", cell) for cell in row)
            for index, row in enumerate(tables.stage_rows(certificate))
        ]
        parts.append(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>")
        parts += [tagged("p", line) for line in tables.units_note(certificate)]
    return f"<div>{''.join(parts)}</div>"
