"""Plans, evidence, and the pure function that turns the two into a certificate."""

from rpb_jax.certificates.aims import Rule
from rpb_jax.certificates.alarms import Alarm
from rpb_jax.certificates.asking import questions
from rpb_jax.certificates.base_certificate import closing_words
from rpb_jax.certificates.bets import Bets
from rpb_jax.certificates.certificate import StageCertificate
from rpb_jax.certificates.chunks import chunk_sizes
from rpb_jax.certificates.claims import Claim
from rpb_jax.certificates.comparison import Candidate, ComparisonCertificate, OldBound
from rpb_jax.certificates.confusion import Confusion, tabulate
from rpb_jax.certificates.evidence import (
    Counts,
    Evidence,
    LossValues,
    StageEvidence,
    Tally,
)
from rpb_jax.certificates.ledger import Ledger, Share, deltas_for
from rpb_jax.certificates.methods import (
    holdout,
    informed,
    informed_excess,
    recursive,
    uninformed,
)
from rpb_jax.certificates.plan import Plan, PriorGrid, Span, Stage
from rpb_jax.certificates.prediction_claims import certify_tables
from rpb_jax.certificates.stream import certify_update
from rpb_jax.certificates.stream_records import (
    BatchEvidence,
    StreamBudget,
    StreamCertificate,
    StreamStage,
)

__all__ = [
    "Alarm",
    "BatchEvidence",
    "Bets",
    "Candidate",
    "Claim",
    "ComparisonCertificate",
    "Confusion",
    "Counts",
    "Evidence",
    "Ledger",
    "LossValues",
    "OldBound",
    "Plan",
    "PriorGrid",
    "Rule",
    "Share",
    "Span",
    "Stage",
    "StageCertificate",
    "StageEvidence",
    "StreamBudget",
    "StreamCertificate",
    "StreamStage",
    "Tally",
    "certify_tables",
    "certify_update",
    "chunk_sizes",
    "closing_words",
    "deltas_for",
    "holdout",
    "informed",
    "informed_excess",
    "questions",
    "recursive",
    "tabulate",
    "uninformed",
]
