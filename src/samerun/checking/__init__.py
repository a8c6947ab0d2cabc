"""The commands' work: launch, probe, record, rules and replay, in that order."""

from samerun.checking.checks import check
from samerun.checking.records import record, report

__all__ = ["check", "record", "report"]
