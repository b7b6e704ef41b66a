"""The checks, which are functions of the traces, and the run that they all need."""

from mlconform.contracts.script.harness.audit import Audit


def smoke(audit: Audit) -> None:
    audit.unbroken()
