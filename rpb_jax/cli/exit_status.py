"""The exit statuses of `rpb`. Success is 0."""

import signal
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rpb_jax.certificates import ComparisonCertificate
    from rpb_jax.certificates.base_certificate import BaseCertificate
    from rpb_jax.certificates.certificate import Certificate

REFUSED = 1
MISUSED = 2
ALARM = 3
# As a shell reports a process that these signals have ended.
INTERRUPTED = 128 + signal.SIGINT
TERMINATED = 128 + signal.SIGTERM
_STATUS_OF_VERDICT = {"not_worse": 0, "worse": 3, "undecided": 4}


def choose_alarm_status(certificates: Iterable["BaseCertificate"]) -> int:
    """`ALARM` if any of these certificates holds evidence against its assumptions, or else 0."""
    return ALARM if any(certificate.alarms for certificate in certificates) else 0


def choose_verdict_status(certificate: "Certificate | ComparisonCertificate") -> int:
    """The status that gates a release: 0 only if the new model is not worse, and without alarm."""
    if certificate.alarms:
        return ALARM
    assert certificate.verdict is not None
    return _STATUS_OF_VERDICT[certificate.verdict]
