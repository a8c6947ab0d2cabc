"""The commands' work: launch, probe, record, rules and replay, in that order."""

from samerun.checking.checks import check
from samerun.checking.curing import run_fixed
from samerun.checking.records import record, report

__all__ = ["check", "record", "report", "run_fixed"]
