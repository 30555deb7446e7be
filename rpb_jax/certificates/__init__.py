"""Plans, evidence, and the pure function that turns the two into a certificate."""

from rpb_jax.certificates.accounting import certify
from rpb_jax.certificates.certificate import Certificate, StageCertificate
from rpb_jax.certificates.evidence import Counts, Evidence, StageEvidence
from rpb_jax.certificates.ledger import Ledger, Share
from rpb_jax.certificates.methods import holdout, informed, informed_excess, recursive, uninformed
from rpb_jax.certificates.plan import Plan, PriorGrid, Span, Stage
from rpb_jax.certificates.splits import chunk_sizes
from rpb_jax.certificates.stream import (
    BatchEvidence,
    StreamBudget,
    StreamCertificate,
    StreamStage,
    certify_update,
)

__all__ = [
    "BatchEvidence",
    "Certificate",
    "Counts",
    "Evidence",
    "Ledger",
    "Plan",
    "PriorGrid",
    "Share",
    "Span",
    "Stage",
    "StageCertificate",
    "StageEvidence",
    "StreamBudget",
    "StreamCertificate",
    "StreamStage",
    "certify",
    "certify_update",
    "chunk_sizes",
    "holdout",
    "informed",
    "informed_excess",
    "recursive",
    "uninformed",
]
